// Saves made by Python Functions.
//
// A hooked save comes back as a new tensor, without the class and attributes that a Function's
// backward may read. A hook must be chosen before the tensor is seen, so these saves get none at
// first. An op that consumes the Function's result leads to its saves, and each that is a plain
// tensor is adopted once the program can no longer tag it.
// That needs Python's headers; without them, they all stay resident.
#if defined(EBBTIDE_PYTHON) && __has_include(<Python.h>)
#define EBBTIDE_ADOPTS
#include <torch/csrc/autograd/python_function.h>
#elif defined(EBBTIDE_PYTHON)
extern "C" int PyGILState_Check();
#endif

#include <deque>

#include "shim.h"

namespace ebbtide {

// Torch's own ops release the GIL before they run.
bool holds_the_gil() {
#ifdef EBBTIDE_PYTHON
  return PyGILState_Check();
#else
  return false;
#endif
}

#ifdef EBBTIDE_ADOPTS
namespace {

using NodePointer = decltype(torch::autograd::AutogradMeta::grad_fn_);

// Functions with saves that the program still holds. Older ones than these are given up on.
constexpr size_t kMostWaiting = 16;
thread_local std::deque<NodePointer> waiting;
thread_local uint64_t saves_at_last_try = 0;

// Needs the GIL.
bool is_plain(const at::Tensor& tensor) {
  PyObject* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (!object) return true;
  if (std::string_view(Py_TYPE(object)->tp_name) != "Tensor") return false;
  auto attributes =
      pybind11::reinterpret_steal<pybind11::object>(PyObject_GenericGetDict(object, nullptr));
  if (!attributes) throw pybind11::error_already_set();
  return PyDict_Size(attributes.ptr()) == 0;
}

bool is_in_reach(const at::Tensor& tensor) {
  auto* slot = tensor.unsafeGetTensorImpl()->pyobj_slot();
  PyObject* object = slot->load_pyobj();
  return object && (!slot->has_unique_reference() || has_weak_references(object));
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

NodePointer python_node_of(const c10::IValue& input) {
  if (!input.isTensor() || !input.toTensor().defined()) return nullptr;
  // The getter would make a new node for a view that has gone stale.
  auto* meta = torch::autograd::impl::get_autograd_meta(input.toTensor());
  auto* node = meta ? meta->grad_fn_.get() : nullptr;
  // By name, because the type itself is in libtorch_python, which the shim does not link.
  bool is_python = node && std::string_view(typeid(*node).name()) == "N5torch8autograd6PyNodeE";
  return is_python ? meta->grad_fn_ : nullptr;
}

// Needs the GIL. Says whether every save is settled, one way or the other.
bool adopt(const std::shared_ptr<Step>& step, const NodePointer& node) {
  bool is_settled = true;
  for (auto& saved : context_of(static_cast<torch::autograd::PyNode&>(*node)).saved_variables) {
    std::optional<at::Tensor> tensor = saved.get_raw_data();
    if (!tensor || !tensor->defined() || is_parameter(*tensor) || !is_dense(*tensor)) continue;
    if (!is_plain(*tensor)) {
      step->report_unmovable(storage_on(step->device, *tensor), abi::Obstacle::kTagged);
    } else if (is_in_reach(*tensor)) {
      is_settled = false;
    } else if (!guarded([&] { saved.unpack(node); })) {
      // One that fails to unpack has been written since, and stays for backward to say so.
      saved.register_hooks(make_save(step));
    }
  }
  return is_settled;
}

}  // namespace

bool has_weak_references(PyObject* object) {
  Py_ssize_t offset = Py_TYPE(object)->tp_weaklistoffset;
  return offset != 0 && *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset);
}

// Frozen ones too. The object lives as long as the tensor, and reading its type needs no GIL.
bool is_module_weight(const at::TensorBase& tensor) {
  PyObject* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  return object && std::string_view(Py_TYPE(object)->tp_name) == "Parameter";
}

// No op consumes the result of the Function through which checkpointing saves its inputs, so it
// cannot be adopted. It saves nothing else, so its inputs tell whether hooks are safe.
bool may_hook_python_function(const at::RecordFunction& call) {
  if (std::string_view(call.name()) != "_NoopSaveInputs" || !PyGILState_Check()) return false;
  return std::ranges::all_of(call.inputs(), [](const c10::IValue& input) {
    return !input.isTensor() || is_plain(input.toTensor());
  });
}

void adopt_python_saves(const std::shared_ptr<Step>& step, const at::RecordFunction& call) {
  // Trying again only after a save keeps the GIL off most ops, and the order the same each step.
  bool is_worth_trying = step->saves != saves_at_last_try;
  auto consider = [&](const c10::IValue& input) {
    NodePointer node = python_node_of(input);
    if (!node || step->skips(*node) || std::ranges::count(waiting, node)) return;
    waiting.push_back(std::move(node));
    is_worth_trying = true;
  };
  for (const c10::IValue& input : call.inputs()) {
    if (input.isList()) std::ranges::for_each(input.toListRef(), consider);
    consider(input);
  }
  if (waiting.empty() || !is_worth_trying) return;

  pybind11::gil_scoped_acquire_simple gil;
  // Dropping a node can run Python code, and that can come back here.
  for (NodePointer& node : std::exchange(waiting, {})) {
    if (node.use_count() > 1 && !adopt(step, node)) waiting.push_back(std::move(node));
  }
  saves_at_last_try = step->saves;
  while (waiting.size() > kMostWaiting) {
    NodePointer oldest = std::move(waiting.front());
    waiting.pop_front();
  }
}

void forget_python_saves() { std::exchange(waiting, {}); }
#else
bool has_weak_references(PyObject*) { return false; }
bool is_module_weight(const at::TensorBase&) { return false; }
bool may_hook_python_function(const at::RecordFunction&) { return false; }
void adopt_python_saves(const std::shared_ptr<Step>&, const at::RecordFunction&) {}
void forget_python_saves() {}
#endif

}  // namespace ebbtide
