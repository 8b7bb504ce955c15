// What the shim's parts share. The shim reports and obeys; every decision is made in Rust.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "abi.h"

namespace ebbtide {

inline const abi::Callbacks* rust = nullptr;

// One entry into a session. Its saves keep it alive, and through it the Rust listener.
class Step {
 public:
  Step(const void* listener, c10::Device device, uint64_t min_bytes, bool watches_ops);
  ~Step();

  // The step that the calling thread works for: its own, or the one whose backward it runs.
  static std::shared_ptr<Step> current();

  // A forked child has the step's memory, but not its threads or its driver.
  bool is_inherited() const;

  // Keeps an error from a place that cannot throw, for `leave` to give.
  void latch(abi::Error error);
  std::string latched();

  // Backward nodes are numbered as they are made, so a range of numbers marks a skipped region's.
  void skip_nodes(uint64_t first, uint64_t end);
  bool skips(const torch::autograd::Node& node);

  void report_unmovable(abi::Storage storage, abi::Obstacle obstacle);

  const void* const listener;
  const c10::Device device;
  const uint64_t min_bytes;
  const bool watches_ops;
  // Such saves are reported only while ops are watched.
  std::atomic<bool> has_python_saves = false;
  std::atomic<uint64_t> saves = 0;
  std::atomic<uint64_t> saves_left_out = 0;

 private:
  const uint64_t forks_;
  std::mutex mutex_;
  std::string error_;
  std::vector<std::pair<uint64_t, uint64_t>> skipped_;
};

// step.cpp
bool is_skipping();

// ops.cpp
at::RecordFunctionCallback op_watcher();

// saves.cpp
std::unique_ptr<torch::autograd::SavedVariableHooks> make_save(std::shared_ptr<Step> step);

// python.cpp
bool is_python_function_saving();
bool may_hook_python_function(const at::RecordFunction& call);
void adopt_python_saves(const std::shared_ptr<Step>& step, const at::RecordFunction& call);
void forget_python_saves();
bool has_weak_references(PyObject* object);

// Whether a Python Function that may be hooked at once is running on this thread.
inline thread_local const at::RecordFunction* hookable_function = nullptr;

// While set, allocations are reloads, for which Rust has already made room.
inline thread_local bool is_reloading = false;
// Set when a reload finds the device full, so that the error can keep its type through Rust.
inline thread_local bool reload_ran_out_of_memory = false;

inline c10::Device device_of(int32_t index) {
  return index == abi::kCpu ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, index);
}

inline bool is_parameter(const at::TensorBase& tensor) {
  return tensor.requires_grad() && tensor.is_leaf();
}

inline bool is_dense(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return typeid(impl) == typeid(c10::TensorImpl) && !impl.is_python_dispatch();
}

// The storage of an ordinary dense tensor on `device`, or a null key for anything else.
inline abi::Storage storage_on(c10::Device device, const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!is_dense(tensor) || !impl.unsafe_storage() || impl.unsafe_storage().device() != device) {
    return {};
  }
  c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
  return {storage, storage->nbytes()};
}

inline abi::Error keep_message(const char* text) {
  static thread_local std::string message;
  message = text;
  return message.c_str();
}

// Turns an exception into an error that can cross the border.
template <class Work>
abi::Error guarded(Work&& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    return keep_message(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return keep_message(error.what());
  } catch (...) {
    return "libtorch threw an exception of an unknown type";
  }
}

// Rust's frames are gone by now, so its error may become an exception.
inline void raise_if(abi::Error error) { TORCH_CHECK(!error, "ebbtide: ", error); }

}  // namespace ebbtide
