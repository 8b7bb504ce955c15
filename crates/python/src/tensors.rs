//! Finds the C++ tensor behind a `torch.Tensor`.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

/// For each tensor, the one pointer that an `at::Tensor` consists of. It lives as long as the object.
pub(crate) fn implementations(
    py: Python<'_>,
    tensors: &[Bound<'_, PyAny>],
) -> PyResult<Vec<usize>> {
    static GUARD: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    // A subclass or a mode could answer for a temporary that it has made of the tensor.
    let guard = GUARD
        .import(py, "torch._C", "DisableTorchFunction")?
        .call0()?;
    guard.call_method0("__enter__")?;
    let pointers = (tensors.iter())
        .map(|tensor| tensor.getattr("_cdata")?.extract())
        .collect();
    guard.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
    pointers
}
