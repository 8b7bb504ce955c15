// Chooses the saves that get a hook: those that may move. All others are plain autograd's.
//
// Autograd asks for a hook without saying for which tensor. But it has just read that tensor's
// version, through a virtual method, and so that is where the tensor is examined.
#include <ATen/core/VariableHooksInterface.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/engine.h>

#include "shim.h"

namespace ebbtide {
namespace {

using at::impl::VariableHooksInterface;
using torch::autograd::Engine;
using torch::autograd::SavedVariable;
using torch::autograd::SavedVariableHooks;

int64_t (*plain_version)(const VariableHooksInterface*, const at::TensorBase&);
constinit thread_local Candidate last_examined;
// The tensor whose version was read last, and the one that hooks were last asked for. They are only compared.
struct Sighting {
  const c10::TensorImpl* tensor = nullptr;
  size_t node_owners = 0;
  bool may_begin_step = false, is_on_gpu = false;
};
constinit thread_local Sighting last_read, being_saved;
thread_local bool is_saved_with_the_gil = false;
thread_local bool has_read_a_version = false;
thread_local bool saves_plainly = false;

// A dispatch mode, such as the compiler's tracer, would see a hook make its alias.
bool may_hook() { return !saves_plainly && !c10::impl::TorchDispatchModeTLS::any_modes_set(); }

int64_t read_version(const VariableHooksInterface* self, const at::TensorBase& tensor) {
  has_read_a_version = true;
  last_read = {tensor.unsafeGetTensorImpl(), tensor.defined() ? count_node_owners(tensor) : 0};
  last_read.may_begin_step = tensor.defined() && may_begin_step(tensor) && !saves_plainly;
  last_read.is_on_gpu = last_read.may_begin_step && tensor.is_cuda();
  std::shared_ptr<Step> step = Step::current();
  last_examined = step && tensor.defined() && may_hook() ? examine(*step, tensor) : Candidate{};
  return plain_version(self, tensor);
}

struct WrappingEngine : Engine {
  Engine& previous = Engine::get_default_engine();
};

// Adds one forwarded virtual to a class. Its parameters come from the header, because they differ
// between versions.
#define EBBTIDE_FORWARD(method, Name, Base)                                          \
  template <class>                                                                   \
  struct Name##With;                                                                 \
  template <class Result, class... Parameters>                                       \
  struct Name##With<Result (Engine::*)(Parameters...)> : Base {                      \
    Result method(Parameters... parameters) override {                               \
      return previous.method(std::forward<Parameters>(parameters)...);               \
    }                                                                                \
  };                                                                                 \
  using Name = Name##With<decltype(&Engine::method)>

// `thread_main` is protected, and runs only on the threads of an engine that itself executes.
EBBTIDE_FORWARD(execute, Executing, WrappingEngine);
EBBTIDE_FORWARD(execute_with_graph_task, Resuming, Executing);
EBBTIDE_FORWARD(thread_init, Starting, Resuming);
EBBTIDE_FORWARD(thread_on_exception, Failing, Starting);
EBBTIDE_FORWARD(make_anomaly_metadata, Explaining, Failing);
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
EBBTIDE_FORWARD(get_node_creation_hooks, ForwardingEngine, Explaining);
#else
using ForwardingEngine = Explaining;
#endif

// Autograd asks the default engine for hooks. This one answers, and passes all else on.
struct HookingEngine final : ForwardingEngine {
  std::unique_ptr<SavedVariableHooks> get_default_saved_variable_hooks() override {
    Candidate candidate = std::exchange(last_examined, {});
    if (saves_plainly) return nullptr;
    Sighting sighting = last_read;
    // A save that begins a step has not been examined for it, and so stays plain.
    if (note_save_for_finder(std::exchange(last_read.may_begin_step, false), sighting.is_on_gpu)) {
      candidate = {sighting.tensor};
    }
    being_saved = sighting;
    // Checkpointing's hooks and the user's own come first.
    if (auto theirs = previous.get_default_saved_variable_hooks()) {
      is_saved_with_the_gil = holds_the_gil();
      return theirs;
    }
    if (auto manual = make_region_save()) return manual;
    if (!may_hook()) return nullptr;
    if (auto collector = make_rerun_save()) return collector;
    std::shared_ptr<Step> step = Step::current();
    if (!step) return nullptr;
    abi::Place place = count_block_save();
    return admit(*step, candidate) ? make_save(step->shared_from_this(), place, candidate) : nullptr;
  }
};

SavedVariable save_plainly(const at::Tensor& tensor, bool is_output, bool is_inplace_on_view) {
  auto plainly = set_for_now(saves_plainly, true);
  return {tensor, is_output, is_inplace_on_view};
}

void install_hooks() {
  intercept(at::impl::GetVariableHooks(), &VariableHooksInterface::_version, read_version, plain_version);
  // The engine comes first, because it keeps the trial save from the program's hooks.
  static HookingEngine* engine = new HookingEngine;
  torch::autograd::set_default_engine_stub([]() -> Engine& { return *engine; });
  at::Tensor leaf = new_leaf();
  has_read_a_version = false;
  save_plainly(leaf, false, false);
  expect_of_torch(has_read_a_version, "saves tensors for backward");
}

}  // namespace

bool is_saving_input(const at::Tensor& tensor) {
  return being_saved.tensor == tensor.unsafeGetTensorImpl() &&
         (tensor.is_leaf() || count_node_owners(tensor) > being_saved.node_owners);
}

bool is_function_saving() { return is_saved_with_the_gil; }

void remove_hook(SavedVariable& saved) {
  std::optional<at::Tensor> input;
  if (!has_our_hook(saved, input)) return;
  if (input) {
    saved = save_plainly(*input, /*is_output=*/false, false);
    return;
  }
  // A result is unpacked with the node that it was saved for, which the new save does not keep.
  auto placeholder = torch::autograd::impl::grad_accumulator(new_leaf());
  at::Tensor result = saved.unpack(placeholder);
  saved = save_plainly(result, /*is_output=*/true, result.grad_fn() != placeholder);
}

}  // namespace ebbtide
