// Saves made by Python Functions.
//
// A hooked save comes back as a new tensor, without the class and attributes that a Function's
// backward may read. A hook must be chosen before the tensor is seen, so these saves get none at
// first. Once an op consumes the Function's result, those that are plain tensors are adopted.
// That needs Python's headers; without them, they all stay resident.
#if defined(EBBTIDE_PYTHON) && __has_include(<Python.h>)
#define EBBTIDE_ADOPTS
#include <torch/csrc/autograd/python_function.h>
#elif defined(EBBTIDE_PYTHON)
extern "C" int PyGILState_Check();
#endif

#include "shim.h"

namespace ebbtide {

// Torch's own ops release the GIL before they run.
bool is_python_function_saving() {
#ifdef EBBTIDE_PYTHON
  return PyGILState_Check();
#else
  return false;
#endif
}

#ifdef EBBTIDE_ADOPTS
namespace {

// Needs the GIL.
bool is_plain(const at::Tensor& tensor) {
  PyObject* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (!object) return true;
  if (std::string_view(Py_TYPE(object)->tp_name) != "Tensor") return false;
  auto attributes = pybind11::reinterpret_steal<pybind11::object>(PyObject_GenericGetDict(object, nullptr));
  if (!attributes) throw pybind11::error_already_set();
  return PyDict_Size(attributes.ptr()) == 0;
}

// The function's Python object is a field in some versions and a method in others.
template <class Node>
THPFunction& context_of(Node& node) {
  if constexpr (requires { node.obj; }) {
    return *reinterpret_cast<THPFunction*>(node.obj);
  } else {
    return *reinterpret_cast<THPFunction*>(node.pyobj());
  }
}

}  // namespace

// No op consumes the result of the Function through which checkpointing saves its inputs, so it
// cannot be adopted. It saves nothing else, so its inputs tell whether hooks are safe.
bool may_hook_python_function(const at::RecordFunction& call) {
  if (std::string_view(call.name()) != "_NoopSaveInputs" || !PyGILState_Check()) return false;
  return std::ranges::all_of(call.inputs(), [](const c10::IValue& input) {
    return !input.isTensor() || is_plain(input.toTensor());
  });
}

void adopt_python_saves(const std::shared_ptr<Step>& step, const at::Tensor& consumed) {
  // The getter would make a new node for a view that has gone stale.
  auto* meta = torch::autograd::impl::get_autograd_meta(consumed);
  if (!meta || !meta->grad_fn_) return;
  auto node = meta->grad_fn_;
  // By name, because the type itself is in libtorch_python, which the shim does not link.
  if (std::string_view(typeid(*node).name()) != "N5torch8autograd6PyNodeE" || step->skips(*node)) return;

  pybind11::gil_scoped_acquire_simple gil;
  for (auto& saved : context_of(static_cast<torch::autograd::PyNode&>(*node)).saved_variables) {
    std::optional<at::Tensor> tensor = saved.get_raw_data();
    if (!tensor || !tensor->defined() || !is_plain(*tensor)) continue;
    if (storage_on(step->device, *tensor).bytes < std::max<uint64_t>(step->min_bytes, 1)) continue;
    if (tensor->is_leaf() && tensor->requires_grad()) continue;
    // One that has been written since must stay as it is, for backward to raise autograd's error.
    if (guarded([&] { saved.unpack(node); })) continue;
    saved.register_hooks(make_save(step, true));
  }
}
#else
bool may_hook_python_function(const at::RecordFunction&) { return false; }
void adopt_python_saves(const std::shared_ptr<Step>&, const at::Tensor&) {}
#endif

}  // namespace ebbtide
