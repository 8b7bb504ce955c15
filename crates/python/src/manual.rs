//! Handles for `ebbtide.activation_memory`. Every call that may wait releases the GIL.

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ebbtide::ir::{Bytes, StorageKey};
use ebbtide::manual;
use ebbtide_libtorch::manual::{self as shim, TensorRef, TensorSlot};
use ebbtide_libtorch::{Shim, ShimError};
use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::errors::from_session;
use crate::tensors::implementations;

/// Lends a `torch.Tensor` to `work`, which runs without the GIL.
#[allow(unsafe_code)]
fn with_tensor<T: Send>(
    tensor: &Bound<'_, PyAny>,
    work: impl FnOnce(TensorRef<'_>) -> Result<T, ebbtide::Error> + Send,
) -> PyResult<T> {
    let mut implementation = implementations(tensor.py(), std::slice::from_ref(tensor))?[0];
    // SAFETY: an `at::Tensor` is one pointer to its implementation, which the Python object keeps
    // alive.
    let borrowed = unsafe { TensorRef::new((&raw mut implementation).cast()) };
    tensor
        .py()
        .detach(move || work(borrowed))
        .map_err(from_session)
}

fn from_shim(error: ShimError) -> PyErr {
    from_session(error.into())
}

#[allow(unsafe_code)]
fn load(library: &Path) -> PyResult<Shim> {
    // SAFETY: `_shim.py` gives a library compiled from our sources, for the torch that it imported.
    unsafe { Shim::load(library) }.map_err(from_shim)
}

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct Draws(shim::Draws);

#[pymethods]
impl Draws {
    #[new]
    fn new(library: PathBuf) -> PyResult<Self> {
        shim::Draws::new(load(&library)?)
            .map(Self)
            .map_err(from_shim)
    }

    fn record<'py>(&self, first_call: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.0.record(|| first_call.call0()).map_err(from_shim)?
    }

    fn repeat<'py>(&self, rerun: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.0.repeat(|| rerun.call0()).map_err(from_shim)?
    }

    fn skip(&self) -> PyResult<()> {
        self.0.skip().map_err(from_shim)
    }
}

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct Binding(shim::Binding);

type Follow = fn(Shim, TensorRef<'_>) -> Result<shim::Binding, ShimError>;

#[allow(unsafe_code)]
impl Binding {
    fn new(library: &Path, tensor: &Bound<'_, PyAny>, follow: Follow) -> PyResult<Self> {
        let shim = load(library)?;
        with_tensor(tensor, |tensor| Ok(follow(shim, tensor)?)).map(Self)
    }

    fn object<'py>(
        &self,
        py: Python<'py>,
        tensor: Option<TensorRef<'_>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        // SAFETY: this thread holds the GIL, and the shim gives a new reference.
        (tensor.map(|tensor| unsafe { take_object(py, self.0.python_object(tensor)) })).transpose()
    }
}

#[allow(unsafe_code)]
unsafe fn take_object(
    py: Python<'_>,
    object: Result<*mut c_void, ShimError>,
) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: the caller has it from the shim, as a new reference.
    unsafe { Bound::from_owned_ptr_or_err(py, object.map_err(from_shim)?.cast()) }
}

#[pymethods]
impl Binding {
    #[staticmethod]
    fn of_save(library: PathBuf, tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::new(&library, tensor, shim::Binding::of_save)
    }

    #[staticmethod]
    fn of_input(library: PathBuf, tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::new(&library, tensor, shim::Binding::of_input)
    }

    #[staticmethod]
    fn of_weight(library: PathBuf, tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::new(&library, tensor, shim::Binding::of_weight)
    }

    #[staticmethod]
    fn of_version(library: PathBuf, tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::new(&library, tensor, shim::Binding::of_version)
    }

    fn version(&self) -> u32 {
        self.0.version()
    }

    fn set_version(&self, version: u32) {
        self.0.set_version(version);
    }

    fn rebound<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.object(py, self.0.rebound())
    }

    fn first_data<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.object(py, self.0.first_data())
    }

    fn rebound_at(&self) -> Option<u64> {
        self.0.rebound_at()
    }

    fn is_functions_input(&self) -> bool {
        self.0.is_functions_input()
    }

    #[allow(unsafe_code)]
    fn envoy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: this thread holds the GIL, and the shim gives a new reference.
        unsafe { take_object(py, self.0.python_envoy()) }
    }
}

/// A Python function that is called, and may be dropped, from within an op.
struct Listener(Option<Py<PyAny>>);

impl Listener {
    fn call(&self, storage: usize, is_hidden_update: bool) -> Result<(), String> {
        let function = self.0.as_ref().expect("only dropping takes it");
        within_an_op(|py| match function.call1(py, (storage, is_hidden_update)) {
            Ok(_) => Ok(()),
            Err(error) => Err(error.to_string()),
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        within_an_op(|_| drop(self.0.take()));
    }
}

/// Torch releases the GIL for an op without telling PyO3, which may believe that it is still held.
#[allow(unsafe_code)]
fn within_an_op<T>(work: impl FnOnce(Python<'_>) -> T) -> T {
    struct Held(ffi::PyGILState_STATE);
    impl Drop for Held {
        fn drop(&mut self) {
            // SAFETY: this is the state that the same thread was given below.
            unsafe { ffi::PyGILState_Release(self.0) };
        }
    }
    // SAFETY: the interpreter has started, since it made the listener.
    let _held = Held(unsafe { ffi::PyGILState_Ensure() });
    // SAFETY: the GIL is held until `work` has returned. `attach` would panic as Python shuts down.
    unsafe { Python::attach_unchecked(work) }
}

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct WriteWatch(shim::WriteWatch);

#[pymethods]
impl WriteWatch {
    #[new]
    fn new(library: PathBuf, storage: usize, before_write: Py<PyAny>) -> PyResult<Self> {
        let listener = Listener(Some(before_write));
        let call = move |is_hidden_update| Ok(listener.call(storage, is_hidden_update)?);
        let watch = shim::WriteWatch::new(load(&library)?, StorageKey(storage), call);
        watch.map(Self).map_err(from_shim)
    }

    fn was_read(&self) -> bool {
        self.0.was_read()
    }
}

#[pyfunction]
pub(crate) fn load_shim(library: PathBuf) -> PyResult<()> {
    load(&library).map(drop)
}

#[pyfunction]
pub(crate) fn swapped_bytes() -> u64 {
    ebbtide::swapped_bytes()
}

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct Allowance(manual::Allowance);

#[pymethods]
impl Allowance {
    #[new]
    fn new(cap: u64) -> Self {
        Self(Bytes(cap).into())
    }

    fn charged(&self) -> u64 {
        self.0.charged().0
    }
}

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct Lender(manual::Lender);

fn no_memory(cause: impl std::fmt::Display) -> PyErr {
    PyRuntimeError::new_err(format!(
        "cannot get host memory for the pool ({cause}); ask for less"
    ))
}

#[pymethods]
impl Lender {
    #[new]
    fn new(allowance: &Allowance, largest_slab: u64, gpu: Option<usize>) -> PyResult<Self> {
        let lender = manual::Lender::new(allowance.0.clone(), Bytes(largest_slab), gpu);
        lender.map(Self).map_err(no_memory)
    }

    fn lend(&self, py: Python<'_>, bytes: u64) -> PyResult<Option<Loan>> {
        let loan = py.detach(|| self.0.lend(Bytes(bytes)));
        Ok(loan.map_err(no_memory)?.map(Loan))
    }

    fn take_back(&self, loan: &Loan) {
        self.0.take_back(&loan.0);
    }

    fn trim(&self, py: Python<'_>) {
        py.detach(|| self.0.trim());
    }
}

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct Loan(manual::Loan);

#[pymethods]
impl Loan {
    fn address(&self) -> usize {
        self.0.address()
    }
}

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct Swapper(Arc<manual::Swapper>);

#[pymethods]
impl Swapper {
    #[new]
    fn new(library: PathBuf, allowance: Option<&Allowance>) -> PyResult<Self> {
        let shim = load(&library)?;
        Ok(Self(match allowance {
            Some(allowance) => manual::Swapper::new(shim, Some(allowance.0.clone())),
            None => manual::Swapper::shared(shim),
        }))
    }

    fn hold(&self, tensor: &Bound<'_, PyAny>, is_input: bool) -> PyResult<Option<Swapped>> {
        Ok(with_tensor(tensor, |tensor| self.0.hold(tensor, is_input))?.map(Swapped))
    }

    fn start_offload(&self, py: Python<'_>) {
        py.detach(|| self.0.queue().start_offload());
    }

    fn finish_offload(&self, py: Python<'_>) {
        py.detach(|| self.0.queue().finish_offload());
    }

    fn trim(&self, py: Python<'_>) {
        py.detach(|| self.0.trim());
    }

    fn take_warnings(&self, py: Python<'_>) -> Vec<String> {
        py.detach(|| self.0.take_warnings())
    }
}

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct Swapped(manual::Swapped);

#[pymethods]
impl Swapped {
    fn schedule(&self, py: Python<'_>, group: Option<&SwapGroup>) {
        py.detach(|| self.0.schedule(group.map(|group| &group.0)));
    }

    #[allow(unsafe_code)]
    fn unpack_into(&self, empty: &Bound<'_, PyAny>) -> PyResult<()> {
        with_tensor(empty, |empty| {
            // SAFETY: `_saved.py` unpacks only into new, empty tensors.
            self.0.unpack(unsafe { TensorSlot::new(empty) })
        })
    }

    fn is_in_session(&self) -> bool {
        self.0.is_in_session()
    }

    fn is_resized(&self) -> bool {
        self.0.hold().is_resized()
    }

    fn is_shared_only_by(&self, holds: u32) -> bool {
        self.0.hold().is_shared_only_by(holds)
    }
}

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct SwapGroup(manual::SwapGroup);

#[pymethods]
impl SwapGroup {
    #[new]
    fn new() -> Self {
        Self(manual::SwapGroup::default())
    }

    fn start_offload(&self, py: Python<'_>) {
        py.detach(|| self.0.start_offload());
    }

    fn finish_offload(&self, py: Python<'_>) {
        py.detach(|| self.0.finish_offload());
    }

    fn start_load(&self, py: Python<'_>) {
        py.detach(|| self.0.start_load());
    }
}
