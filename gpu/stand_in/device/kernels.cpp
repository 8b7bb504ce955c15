// Every CUDA kernel is replaced by one that queues the CPU's kernel on the current stream.
//
// The host must know the results' layouts at once, so it first rehearses the call on zeros.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "driver.h"

namespace stand_in {
namespace {

// The clock that timed events read: a kernel's time follows the bytes that it touches.
constexpr double kLaunchSeconds = 5e-6, kSecondsPerByte = 1e-9;

// Kernels that threw, as one does when an index is poison.
std::atomic<size_t> failed_kernels = 0;

// A GPU's kernel is no part of the thread that happens to run it here.
struct Unseen {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::default_included_set,
      c10::default_excluded_set | c10::python_ks | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  c10::AutoGradMode grad_mode{false};
  at::DisableRecordFunctionGuard no_observers;
};

void launch_cpu_code(c10::Device device, size_t bytes, std::function<void()> kernel) {
  launch(current_stream(device), kLaunchSeconds + bytes * kSecondsPerByte, [kernel = std::move(kernel)] {
    Unseen unseen;
    try {
      kernel();
    } catch (const std::exception&) {
      ++failed_kernels;
    }
  });
}

void synchronize(c10::Device device) { stand_in_reach(end_of(current_stream(device))); }

// A view that, like a real kernel's pointer, does not keep the memory alive. RAM goes by value.
at::Tensor operand(const at::Tensor& tensor) {
  if (tensor.is_cuda()) {
    TORCH_CHECK(tensor.numel() == 0 || tensor.storage().data(), "a kernel was given an evicted storage");
    return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
  }
  at::Tensor copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

at::Tensor understudy(const at::Tensor& tensor, bool needs_values) {
  if (!tensor.is_cuda()) return operand(tensor);
  at::Tensor copy = at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  if (size_t bytes = copy.storage().nbytes()) {
    needs_values ? std::memcpy(copy.data_ptr(), tensor.data_ptr(), bytes) : std::memset(copy.data_ptr(), 0, bytes);
  }
  return copy;
}

c10::IValue with_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(with_tensors(item, change));
  return list;
}

c10::Stack on_cpu(c10::Stack values, const std::function<at::Tensor(const at::Tensor&)>& change) {
  for (c10::IValue& value : values) {
    value = value.isDevice()      ? c10::Device(c10::kCPU)
            : value.isGenerator() ? c10::IValue()
                                  : with_tensors(value, change);
  }
  return values;
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    with_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  }
  return tensors;
}

c10::Device device_of(const c10::Stack& arguments) {
  std::optional<c10::Device> device;
  for (const at::Tensor& tensor : tensors_in(arguments)) {
    if (!tensor.is_cuda()) continue;
    TORCH_CHECK(!device || device == tensor.device(), "expected all tensors to be on one device");
    device = tensor.device();
  }
  for (const c10::IValue& value : arguments) {
    if (value.isDevice()) device = value.toDevice();
  }
  return resolved(device.value_or(c10::kCUDA));
}

bool depends_on_values(const c10::OperatorHandle& op, const c10::Stack& arguments) {
  if (op.schema().name() != "aten::index") {
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  }
  return std::ranges::any_of(tensors_in(arguments[1]), [](auto& index) { return index.dtype() == at::kBool; });
}

// Runs a CPU kernel that draws from `generator`, if there is one, and gives the results.
c10::Stack call(const c10::OperatorHandle& op, const c10::Stack& arguments, std::optional<at::Generator> generator) {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  auto trade_states = [&] {
    if (!generator) return;
    at::Tensor state = cpu.get_state();
    cpu.set_state(generator->get_state());
    generator->set_state(state);
  };
  trade_states();
  auto trade_back = c10::make_scope_exit(trade_states);
  c10::Stack stack = arguments;
  op.callBoxed(stack);
  return stack;
}

std::optional<at::Generator> generator_of(const c10::OperatorHandle& op, const c10::Stack& arguments) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return {};
  auto given = std::ranges::find_if(arguments, &c10::IValue::isGenerator);
  return given != arguments.end() ? given->toGenerator() : generators[current_device];
}

// The arguments that the call writes, which take the sizes that the rehearsal gave them, and new tensors.
c10::Stack make_results(const c10::FunctionSchema& schema, const c10::Stack& arguments, c10::Stack rehearsed) {
  for (size_t index = 0; index < rehearsed.size(); ++index) {
    c10::IValue& result = rehearsed[index];
    const c10::AliasInfo* alias = schema.returns()[index].alias_info();
    if (!alias) {
      result = with_tensors(result, [](const at::Tensor& like) {
        return at::Tensor(at::detail::empty_strided_generic(like.sizes(), like.strides(), &Allocator::get(),
                                                            c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                                            like.scalar_type()));
      });
      continue;
    }
    auto written = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& argument) {
      return argument.alias_info() && *argument.alias_info() == *alias;
    });
    at::Tensor target = arguments.at(written - schema.arguments().begin()).toTensor();
    if (target.sizes() != result.toTensor().sizes()) target.resize_(result.toTensor().sizes());
    result = target;
  }
  return rehearsed;
}

void queue_cpu_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  Unseen unseen;
  c10::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  c10::Device device = device_of(arguments);
  c10::DeviceGuard guard(device);
  bool needs_values = depends_on_values(op, arguments);
  if (needs_values) synchronize(device);

  // As on a GPU, the generator advances when the kernel is issued.
  std::optional<at::Generator> generator = generator_of(op, arguments), before;
  if (generator) before = generator->clone();
  auto understudies = on_cpu(arguments, [&](auto& tensor) { return understudy(tensor, needs_values); });
  c10::Stack results = make_results(op.schema(), arguments, call(op, understudies, generator));
  stack->insert(stack->end(), results.begin(), results.end());

  c10::Stack operands = on_cpu(arguments, operand);
  std::vector<at::Tensor> targets = tensors_in(on_cpu(results, operand));
  size_t bytes = 0;
  for (const auto& tensors : {tensors_in(operands), targets}) {
    for (const at::Tensor& tensor : tensors) bytes += tensor.nbytes();
  }
  launch_cpu_code(device, bytes, [=] {
    std::vector<at::Tensor> made = tensors_in(call(op, operands, before));
    for (size_t index = 0; index < targets.size(); ++index) {
      if (made.at(index).data_ptr() != targets[index].data_ptr()) targets[index].copy_(made[index]);
    }
  });
}

// Views and resizes touch no bytes, and their CPU kernels use the storage's own allocator.
void change_layout(const c10::OperatorHandle& op, c10::Stack* stack) {
  c10::DeviceGuard guard(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// A copy to RAM or between devices blocks the host, as one with pageable memory does.
at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool) {
  Unseen unseen;
  if (from.is_cuda() && from.device() != to.device()) {
    synchronize(from.device());
    return to.copy_(operand(from));
  }
  launch_cpu_code(to.device(), 2 * to.nbytes(), [to = operand(to), from = operand(from)] { to.copy_(from); });
  return to;
}

template <class T>
using Maybe = std::optional<T>;

at::Tensor empty(at::IntArrayRef sizes, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device> device,
                 Maybe<bool>, Maybe<at::MemoryFormat> format) {
  c10::DeviceGuard guard(resolved(device.value_or(c10::kCUDA)));
  return at::detail::empty_generic(sizes, &Allocator::get(), c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, Maybe<at::ScalarType> dtype,
                         Maybe<at::Layout>, Maybe<at::Device> device, Maybe<bool>) {
  c10::DeviceGuard guard(resolved(device.value_or(c10::kCUDA)));
  return at::detail::empty_strided_generic(sizes, strides, &Allocator::get(),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  Allocator::get().recordStream(tensor.storage().data_ptr(), stream);
}

}  // namespace

// An op that is made of others on a GPU stays so, and the shim sees the ops that it would see there.
void replace_kernels() {
  // Never destroyed, or the real kernels would come back.
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    // The CPU's fused attention takes the place of the GPU's.
    bool is_borrowed = name.name.starts_with("aten::_scaled_dot_product_flash_attention_for_cpu");
    if (!op || !(op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) || is_borrowed)) continue;
    const auto& returns = op->schema().returns();
    bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
    bool is_layout = is_view || name.name == "aten::resize_" || name.name == "aten::set_";
    library.impl(c10::toString(name).c_str(), is_layout ? torch::CppFunction::makeFromBoxedFunction<change_layout>()
                                                        : torch::CppFunction::makeFromBoxedFunction<queue_cpu_kernel>());
  }
  library.impl("copy_", copy);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", record_stream);
}

}  // namespace stand_in
