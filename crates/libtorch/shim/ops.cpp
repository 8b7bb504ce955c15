// Reports ops and new gradients, through RecordFunction.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_map>

#include "shim.h"

namespace ebbtide {
namespace {

using Storages = c10::SmallVector<abi::Storage, 8>;

struct Operator {
  // Made of other ops, which are reported in its place.
  bool is_composite;
  bool has_autocast;
  bool is_view;
};

// The outermost range on this thread whose insides are not reported.
struct Opaque {
  const at::RecordFunction* call = nullptr;
  bool is_op = false;
  bool is_reported = false;
  // The leaf that this range gives its first gradient.
  const at::Tensor* leaf = nullptr;
};
thread_local Opaque opaque;

const Operator* find_operator(const at::RecordFunction& call) {
  // An operator's name lives in its schema, so the address stands for the operator.
  static thread_local std::unordered_map<const char*, Operator> known;
  if (auto found = known.find(call.name()); found != known.end()) return &found->second;
  std::optional<c10::OperatorName> name = call.operator_name();
  auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!handle) return nullptr;
  const auto& results = handle->schema().returns();
  auto is_alias = [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  };
  return &(known[call.name()] = {
               handle->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd),
               handle->hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU) ||
                   handle->hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA),
               !results.empty() && std::ranges::all_of(results, is_alias),
           });
}

void for_each_tensor(const auto& values, auto&& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      visit(value.toTensor());
    } else if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) {
        if (item.isTensor()) visit(item.toTensor());
      }
    }
  }
}

// Autocast makes its casts and then calls the op again, with itself turned off.
bool is_autocast_on(c10::Device device) {
  auto key = device.is_cpu() ? c10::DispatchKey::AutocastCPU : c10::DispatchKey::AutocastCUDA;
  return !c10::impl::tls_is_dispatch_key_excluded(key);
}

void begin_operator(Step& step, const at::RecordFunction& call, const Operator& op) {
  if (op.is_composite || (op.has_autocast && is_autocast_on(step.device))) return;
  // A mode or a subclass redispatches to plain calls, and those are reported.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Python)) return;
  if (op.is_view) {
    opaque = {.call = &call, .is_op = true};
    return;
  }
  Storages inputs;
  bool has_tensors = false, has_subclass = false;
  for_each_tensor(call.inputs(), [&](const at::Tensor& tensor) {
    has_tensors |= tensor.defined();
    has_subclass |= tensor.unsafeGetTensorImpl()->is_python_dispatch();
    if (auto storage = storage_on(step.device, tensor); storage.key) inputs.push_back(storage);
  });
  if (has_subclass || (has_tensors && inputs.empty())) return;
  opaque = {.call = &call, .is_op = true, .is_reported = true};
  step.latch(rust->op_begin(step.listener, call.name(), inputs.data(), inputs.size()));
}

// Which ops accumulate a gradient depends on whether there is one yet, so none is reported.
void begin_node(Step& step, const at::RecordFunction& call) {
  forget_python_saves();
  auto node = torch::autograd::get_current_node();
  if (auto* accumulator = dynamic_cast<torch::autograd::AccumulateGrad*>(node.get())) {
    const at::Tensor& leaf = accumulator->variable;
    opaque = {.call = &call, .leaf = leaf.defined() && !leaf.grad().defined() ? &leaf : nullptr};
  } else if (node && step.skips(*node)) {
    opaque = {.call = &call};
  }
}

void end_opaque(Step& step, const at::RecordFunction& call, Opaque range) {
  if (range.is_reported) {
    Storages outputs;
    for_each_tensor(call.outputs(), [&](const at::Tensor& tensor) {
      outputs.push_back(storage_on(step.device, tensor));
    });
    step.latch(rust->op_end(step.listener, outputs.data(), outputs.size()));
  } else if (range.leaf) {
    const at::Tensor& gradient = range.leaf->grad();
    abi::Storage storage = storage_on(step.device, gradient);
    // A gradient that shares its storage, as with DDP's buckets, is no new block.
    if (storage.key && gradient.storage().use_count() == 1) {
      step.latch(rust->gradient_kept(step.listener, storage));
    }
  }
}

// RecordFunction swallows exceptions, so errors here are latched.
std::unique_ptr<at::ObserverContext> on_begin(const at::RecordFunction& call) {
  if (opaque.is_op) return nullptr;
  std::shared_ptr<Step> step = Step::current();
  if (!step) return nullptr;
  if (opaque.call || is_skipping()) {
    // A GPU announces no allocation, so its allocator is read at each op that is not reported.
    if (!step->device.is_cpu()) step->latch(rust->allocating(step->listener, 0));
    return nullptr;
  }
  step->latch(guarded([&] {
    if (step->has_python_saves && !c10::impl::TorchDispatchModeTLS::any_modes_set()) {
      adopt_python_saves(step, call);
    }
    if (const Operator* op = find_operator(call)) {
      begin_operator(*step, call, *op);
    } else if (std::string_view(call.name()).starts_with("autograd::engine::evaluate_function")) {
      begin_node(*step, call);
    } else if (may_hook_python_function(call)) {
      hookable_function = &call;
    }
  }));
  return nullptr;
}

void on_end(const at::RecordFunction& call, at::ObserverContext*) {
  if (&call == hookable_function) hookable_function = nullptr;
  if (&call != opaque.call) return;
  Opaque range = std::exchange(opaque, {});
  if (std::shared_ptr<Step> step = Step::current()) {
    step->latch(guarded([&] { end_opaque(*step, call, range); }));
  }
}

}  // namespace

at::RecordFunctionCallback op_watcher() {
  return at::RecordFunctionCallback(on_begin, on_end)
      .needsInputs(true)
      .needsOutputs(true)
      .scopes({at::RecordScope::FUNCTION});
}

}  // namespace ebbtide
