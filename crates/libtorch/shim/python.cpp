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
extern "C" void* PyEval_SaveThread();
extern "C" void PyEval_RestoreThread(void*);
#endif

#include <c10/util/ScopeExit.h>

#include <map>
#include <numeric>
#include <span>
#include <unordered_set>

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

void without_the_gil(void (*work)(void*), void* context) {
#ifdef EBBTIDE_PYTHON
  if (holds_the_gil()) {
    auto* thread = PyEval_SaveThread();
    work(context);
    return PyEval_RestoreThread(thread);
  }
#endif
  work(context);
}

#ifdef EBBTIDE_ADOPTS
namespace {

using NodePointer = decltype(torch::autograd::AutogradMeta::grad_fn_);

// Nodes have one kind of pointer in some versions and another in others.
template <class Node>
std::weak_ptr<Node> weaken(const std::shared_ptr<Node>& node) {
  return node;
}
template <class Node>
c10::weak_intrusive_ptr<Node> weaken(const c10::intrusive_ptr<Node>& node) {
  return c10::weak_intrusive_ptr<Node>(node);
}

// A Function with saves that the program may still hold.
struct Waiting {
  decltype(weaken(NodePointer())) node;
  uint64_t since;
  // Unknown until it has been tried once.
  std::optional<std::vector<size_t>> unsettled;
};

// It is tried again once it is this many times older than the wait, which keeps the cost per op flat.
constexpr uint64_t kAgePerWait = 4;
// By when each is due. Time passes with saves and Functions, so the order is the same each step.
thread_local std::multimap<uint64_t, Waiting> waiting;
thread_local std::unordered_set<uint64_t> nodes_seen;
// Unpacking a view can run ops, which must not start on the same save again.
thread_local bool is_adopting = false;

// Needs the GIL.
bool is_plain(const at::Tensor& tensor) {
  PyObject* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (!object) return true;
  // A subclass may have the same name, but not the same base too.
  PyTypeObject* type = Py_TYPE(object);
  if (std::string_view(type->tp_name) != "Tensor" ||
      std::string_view(type->tp_base->tp_name) != "torch._C.TensorBase") {
    return false;
  }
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

NodePointer python_node_of(const at::Tensor& input) {
  if (!input.defined()) return nullptr;
  // The getter would make a new node for a view that has gone stale.
  auto* meta = torch::autograd::impl::get_autograd_meta(input);
  auto* node = meta ? meta->grad_fn_.get() : nullptr;
  // By name, because the type itself is in libtorch_python, which the shim does not link.
  bool is_python = node && std::string_view(typeid(*node).name()) == "N5torch8autograd6PyNodeE";
  return is_python ? meta->grad_fn_ : nullptr;
}

// Needs the GIL. Says whether the save is settled, one way or the other.
bool adopt(const std::shared_ptr<Step>& step, const NodePointer& node,
           std::span<torch::autograd::SavedVariable> saves_from_here) {
  torch::autograd::SavedVariable& saved = saves_from_here.front();
  std::optional<at::Tensor> tensor = saved.get_raw_data();
  if (!tensor || !tensor->defined() || is_parameter(*tensor) || !is_dense(*tensor)) return true;
  if (!is_plain(*tensor)) {
    if (is_module_weight(*tensor)) return true;
    step->report_unmovable(storage_on(step->device, *tensor), abi::Obstacle::kTagged);
  } else if (is_in_reach(*tensor)) {
    return false;
  } else if (!guarded([&] { saved.unpack(node); })) {
    // One that fails to unpack has been written since, and stays for backward to say so.
    // Autograd asks for no hooks for a `None`.
    auto count = std::ranges::count_if(saves_from_here, [](const auto& later) {
      std::optional<at::Tensor> data = later.get_raw_data();
      return !data || data->defined();
    });
    saved.register_hooks(make_save(step, place_of_function_save(node->sequence_nr(), count)));
  }
  return true;
}

// Needs the GIL. Says whether all its saves are settled.
bool adopt(const std::shared_ptr<Step>& step, Waiting& function) {
  NodePointer node = function.node.lock();
  if (!node) return true;
  auto& saves = context_of(static_cast<torch::autograd::PyNode&>(*node)).saved_variables;
  if (!function.unsettled) {
    function.unsettled.emplace(saves.size());
    std::iota(function.unsettled->begin(), function.unsettled->end(), 0);
  }
  std::erase_if(*function.unsettled, [&](size_t index) {
    return index >= saves.size() || adopt(step, node, std::span(saves).subspan(index));
  });
  return function.unsettled->empty();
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

void adopt_python_saves(const std::shared_ptr<Step>& step, c10::ArrayRef<const c10::IValue> results) {
  if (std::exchange(is_adopting, true)) return;
  auto done = c10::make_scope_exit([] { is_adopting = false; });
  auto now = [&] { return step->saves + nodes_seen.size(); };
  for_each_tensor(results, [&](const at::Tensor& input) {
    NodePointer node = python_node_of(input);
    if (!node || step->skips(*node) || !nodes_seen.insert(node->sequence_nr()).second) return;
    waiting.emplace(now(), Waiting{weaken(node), now()});
  });
  uint64_t began = now();
  if (waiting.empty() || waiting.begin()->first > began) return;

  pybind11::gil_scoped_acquire_simple gil;
  while (!waiting.empty() && waiting.begin()->first <= began) {
    Waiting function = std::move(waiting.extract(waiting.begin()).mapped());
    if (adopt(step, function)) continue;
    uint64_t due = now() + 1 + (now() - function.since) / kAgePerWait;
    waiting.emplace(due, std::move(function));
  }
}

void forget_python_saves() {
  waiting.clear();
  forget_function_ends();
  if (!nodes_seen.empty()) nodes_seen = {};
}
#else
bool has_weak_references(PyObject*) { return false; }
bool is_module_weight(const at::TensorBase&) { return false; }
bool may_hook_python_function(const at::RecordFunction&) { return false; }
void adopt_python_saves(const std::shared_ptr<Step>&, c10::ArrayRef<const c10::IValue>) {}
void forget_python_saves() { forget_function_ends(); }
#endif

}  // namespace ebbtide
