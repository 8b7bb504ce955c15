// Saved-variable hooks with no Python in them: they report each save, use and death.
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/engine.h>

#include "shim.h"

namespace ebbtide {
namespace {

using torch::autograd::Engine;
using torch::autograd::SavedVariableHooks;

bool is_parameter(const at::TensorBase& tensor) { return tensor.requires_grad() && tensor.is_leaf(); }

class Save final : public SavedVariableHooks {
 public:
  Save(std::shared_ptr<Step> step, bool needs_ops) : step_(std::move(step)), needs_ops_(needs_ops) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    version_ = tensor._version();
    abi::Storage storage = storage_on(step_->device, tensor);
    bool is_managed = storage.key && storage.bytes >= std::max<uint64_t>(step_->min_bytes, 1) &&
                      !is_parameter(tensor) && !(tensor.is_view() && is_parameter(tensor._base()));
    // An alias shares the storage and the version counter, and nothing else. So it makes no cycle
    // through its grad_fn, and each reference to the storage but the saves' is the program's.
    held_ = is_managed || !tensor.is_leaf() ? tensor.tensor_data() : tensor;
    if (!is_managed) {
      step_.reset();
      return;
    }
    if (tensor.is_leaf()) leaf_ = WeakImpl(tensor.getIntrusivePtr());
    if (needs_ops_) step_->needs_ops = true;
    key_ = storage.key;
    raise_if(rust->saved(step_->listener, storage));
  }

  at::Tensor call_unpack_hook() override {
    // Autograd leaves this check to the hooks, once there are any.
    TORCH_CHECK(held_._version() == version_,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: [", held_.toString(), "] is at version ", held_._version(),
                "; expected version ", version_, " instead");
    if (!key_) return held_;
    if (at::Tensor rebound = rebound_leaf(); rebound.defined()) return rebound;
    TORCH_CHECK(!step_->is_inherited(),
                "ebbtide: this graph was made under a session in the parent process, and cannot "
                "be differentiated in a forked child; run the forward pass in the child");
    // The alias comes first: it keeps the storage from being evicted once it is back.
    at::Tensor alias = held_.tensor_data();
    raise_if(rust->used(step_->listener, key_));
    return alias;
  }

  // The tensor is dropped after this body, with no lock held: dropping it can wait for the GIL.
  ~Save() override {
    if (key_ && !step_->is_inherited()) step_->latch(rust->save_dropped(step_->listener, key_));
  }

 private:
  using WeakImpl = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  // With no hooks autograd holds a leaf itself, and so sees a later `leaf.data = other`.
  at::Tensor rebound_leaf() const {
    if (!leaf_ || leaf_->expired()) return {};
    if (leaf_->_unsafe_get_target()->unsafe_storage().unsafeGetStorageImpl() == key_) return {};
    return at::Tensor(leaf_->lock());
  }

  std::shared_ptr<Step> step_;
  const bool needs_ops_;
  at::Tensor held_;
  std::optional<WeakImpl> leaf_;
  int64_t version_ = 0;
  void* key_ = nullptr;
};

// Takes the parameters of `execute` from the header, because they differ between versions.
template <class>
struct ExecutingThrough;
template <class Result, class... Parameters>
struct ExecutingThrough<Result (Engine::*)(Parameters...)> : Engine {
  Result execute(Parameters... parameters) override { return previous.execute(parameters...); }
  Engine& previous = Engine::get_default_engine();
};

// Autograd asks the default engine for hooks. This one answers, and passes all else on.
struct HookingEngine final : ExecutingThrough<decltype(&Engine::execute)> {
  std::unique_ptr<SavedVariableHooks> get_default_saved_variable_hooks() override {
    // Checkpointing's hooks and the user's own come first.
    if (auto theirs = previous.get_default_saved_variable_hooks()) return theirs;
    std::shared_ptr<Step> step = Step::current();
    // A dispatch mode, such as the compiler's tracer, would see the alias being made.
    if (!step || is_skipping() || c10::impl::TorchDispatchModeTLS::any_modes_set()) return nullptr;
    bool is_python = is_python_function_saving();
    if (is_python && !hookable_function) {
      step->has_python_saves = true;
      return nullptr;
    }
    return make_save(std::move(step), is_python);
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return previous.make_anomaly_metadata();
  }

#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  std::vector<std::unique_ptr<torch::autograd::NodeCreationHook>> get_node_creation_hooks() override {
    return previous.get_node_creation_hooks();
  }
#endif
};

void install_engine() {
  static HookingEngine* engine = new HookingEngine;
  torch::autograd::set_default_engine_stub([]() -> Engine& { return *engine; });
}

}  // namespace

std::unique_ptr<SavedVariableHooks> make_save(std::shared_ptr<Step> step, bool needs_ops) {
  return std::make_unique<Save>(std::move(step), needs_ops);
}

}  // namespace ebbtide
