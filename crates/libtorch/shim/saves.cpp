// Saved-variable hooks with no Python in them: they report each save, use and death.
#include <ATen/SequenceNumber.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include "shim.h"

namespace ebbtide {
namespace {

using torch::autograd::Engine;
using torch::autograd::SavedVariableHooks;

// Autograd holds an op's input itself, and so sees a later `input.data = other`. Of a result it
// holds an alias. A result has the newest node, and a tensor with no Python object has no `.data`.
// A view's node may be the newest too, because it is made again when its base has been written.
bool is_rebindable_input(const at::Tensor& tensor) {
  if (tensor.is_leaf()) return true;
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() &&
         (tensor.is_view() || tensor.grad_fn()->sequence_nr() + 1 != at::sequence_number::peek());
}

bool is_same_view(const c10::TensorImpl& a, const c10::TensorImpl& b) {
  return a.unsafe_storage().is_alias_of(b.unsafe_storage()) && a.dtype() == b.dtype() &&
         a.storage_offset() == b.storage_offset() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

// Torch's own formulas write through the dispatcher alone, if at all.
bool is_custom_code_unpacking() {
  auto node = torch::autograd::get_current_node();
  if (!node || holds_the_gil()) return true;
  auto& custom = *node;
  return std::string_view(typeid(custom).name()).find("generated") == std::string_view::npos;
}

class Save final : public SavedVariableHooks {
 public:
  Save(std::shared_ptr<Step> step, abi::Place place) : step_(std::move(step)), place_(place) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    version_ = tensor._version();
    abi::Storage storage = managed_storage(tensor);
    if (!storage.key && tensor.is_leaf()) {
      held_ = tensor;
    } else {
      // An alias shares the storage and the version counter, and nothing else. So it makes no
      // cycle through its grad_fn, and any other reference to the storage is the program's.
      held_ = tensor.tensor_data();
      if (is_dense(tensor) && is_rebindable_input(tensor)) input_.emplace(tensor.getIntrusivePtr());
    }
    // What a skipped region saves may vary, so it is not counted.
    bool is_counted = !is_skipping();
    step_->saves += is_counted;
    if (storage.key) {
      key_ = storage.key;
      raise_if(rust->saved(step_->listener, storage, step_->saves_left_out.exchange(0), place_));
    } else {
      std::exchange(step_, nullptr)->saves_left_out += is_counted;
    }
  }

  at::Tensor call_unpack_hook() override {
    // Autograd leaves this check to the hooks, once there are any.
    TORCH_CHECK(held_._version() == version_,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: [", held_.toString(), "] is at version ", held_._version(),
                "; expected version ", version_, " instead");
    at::Tensor result = key_ ? restore() : held_;
    if (input_ && !input_->expired() &&
        !is_same_view(*input_->_unsafe_get_target(), *held_.unsafeGetTensorImpl())) {
      if (at::Tensor rebound(input_->lock()); rebound.defined()) return rebound.tensor_data();
    }
    return result;
  }

  // The tensor is dropped after this body, with no lock held: dropping it can wait for the GIL.
  ~Save() override {
    if (key_ && !step_->is_inherited()) step_->latch(rust->save_dropped(step_->listener, key_));
  }

 private:
  // Null for a weight, and for what can never move.
  abi::Storage managed_storage(const at::Tensor& tensor) const {
    if (is_parameter(tensor) || (tensor.is_view() && is_parameter(tensor._base()))) return {};
    abi::Storage storage = storage_on(step_->device, tensor);
    if (!is_dense(tensor) && tensor.device() == step_->device) {
      auto elements = tensor.sym_numel().maybe_as_int().value_or(0);
      step_->report_unmovable({tensor.unsafeGetTensorImpl(), uint64_t(elements * tensor.element_size())},
                              abi::Obstacle::kNotDense);
    } else if (is_skipping()) {
      step_->report_unmovable(storage, abi::Obstacle::kSkipped);
    } else if (storage.bytes < step_->min_bytes) {
      step_->report_unmovable(storage, abi::Obstacle::kSmall);
    } else {
      return storage;
    }
    return {};
  }

  at::Tensor restore() {
    TORCH_CHECK(!step_->is_inherited(),
                "ebbtide: this graph was made under a session in the parent process, and cannot "
                "be differentiated in a forked child; run the forward pass in the child");
    // The alias comes first: it keeps the storage from being evicted once it is back.
    at::Tensor alias = held_.tensor_data();
    reload_ran_out_of_memory = false;
    abi::Error error = rust->used(step_->listener, key_, step_->saves_left_out.exchange(0));
    TORCH_CHECK_WITH(OutOfMemoryError, !(error && reload_ran_out_of_memory), error);
    raise_if(error);
    if (is_custom_code_unpacking()) {
      raise_if(rust->overwriting(step_->listener, storage_on(step_->device, alias), false));
    }
    report_end_of_backward();
    return alias;
  }

  // Outside a backward pass there is no later chance.
  void report_end_of_backward() {
    auto report = [step = step_] { raise_if(rust->backward_ended(step->listener)); };
    int pass = torch::autograd::get_current_graph_task_id();
    if (pass == -1) return report();
    if (step_->awaited_backward.exchange(pass) != pass) {
      Engine::get_default_engine().queue_callback(report);
    }
  }

  std::shared_ptr<Step> step_;
  const abi::Place place_;
  at::Tensor held_;
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> input_;
  int64_t version_ = 0;
  void* key_ = nullptr;
};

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
    // Checkpointing's hooks and the user's own come first.
    if (auto theirs = previous.get_default_saved_variable_hooks()) return theirs;
    if (auto manual = make_region_save()) return manual;
    // A dispatch mode, such as the compiler's tracer, would see the alias being made.
    if (c10::impl::TorchDispatchModeTLS::any_modes_set()) return nullptr;
    if (auto collector = make_rerun_save()) return collector;
    std::shared_ptr<Step> step = Step::current();
    if (!step) return nullptr;
    abi::Place place = count_block_save();
    if (holds_the_gil()) {
      step->has_python_saves = true;
      if (!hookable_function) return nullptr;
    }
    return make_save(std::move(step), place);
  }
};

void install_engine() {
  static HookingEngine* engine = new HookingEngine;
  torch::autograd::set_default_engine_stub([]() -> Engine& { return *engine; });
}

}  // namespace

std::unique_ptr<SavedVariableHooks> make_save(std::shared_ptr<Step> step, abi::Place place) {
  return std::make_unique<Save>(std::move(step), place);
}

}  // namespace ebbtide
