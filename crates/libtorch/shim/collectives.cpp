// Ranks plan alone, so a collective in one rank's rerun would be matched by nothing, or by the
// wrong thing. An observer cannot stop an op. A kernel in front of the backend's can.
#include <torch/library.h>

#include "shim.h"

namespace ebbtide {
namespace {

constexpr auto kGuardKey = c10::DispatchKey::BackendSelect;

void refuse_in_reruns(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  TORCH_CHECK(!is_rerunning_block(), "it calls the collective ", op.schema().name());
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kGuardKey), stack);
}

void guard_namespace(const char* name) {
  // Leaked, because the kernels go with it.
  auto* library = new torch::Library(torch::Library::IMPL, name, kGuardKey, __FILE__, __LINE__);
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    auto handle = op.getNamespace() == name ? c10::Dispatcher::singleton().findSchema(op) : std::nullopt;
    if (!handle || handle->hasKernelForDispatchKey(kGuardKey)) continue;
    library->impl(c10::toString(op).c_str(), torch::CppFunction::makeFromBoxedFunction<refuse_in_reruns>());
  }
}

}  // namespace

void guard_collectives() {
  static std::once_flag once;
  std::call_once(once, [] {
    for (const char* name : {"c10d", "_c10d_functional", "symm_mem"}) guard_namespace(name);
  });
}

}  // namespace ebbtide
