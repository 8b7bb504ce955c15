//! Runs a call of a module as a block. `_blocks/call.py` has the other side.

use std::sync::Arc;

use ebbtide::blocks::{self, DeviceError, RecipeError};
use ebbtide_libtorch::blocks::{BlockBody, BlockInputs, BlockOffer};
use ebbtide_libtorch::manual::{TensorRef, TensorSlot};
use pyo3::exceptions::{PyException, PyMemoryError};
use pyo3::prelude::*;

use crate::errors::from_session;

/// `torch.Tensor`s, each with the pointer that an `at::Tensor` consists of.
struct Tensors<'py>(Vec<(Bound<'py, PyAny>, usize)>);

impl<'py> Tensors<'py> {
    fn new(tensors: Vec<Bound<'py, PyAny>>) -> PyResult<Self> {
        let locate = |tensor: Bound<'py, PyAny>| {
            let implementation = tensor.getattr("_cdata")?.extract()?;
            Ok((tensor, implementation))
        };
        tensors
            .into_iter()
            .map(locate)
            .collect::<PyResult<_>>()
            .map(Self)
    }

    #[allow(unsafe_code)]
    fn lend(&self) -> Vec<TensorRef<'_>> {
        let pointers = self
            .0
            .iter()
            .map(|(_, pointer)| std::ptr::from_ref(pointer));
        // SAFETY: the objects keep their implementations alive, and the shim never assigns to these.
        (pointers.map(|pointer| unsafe { TensorRef::new(pointer.cast_mut().cast()) })).collect()
    }
}

struct Call(Py<PyAny>);

impl Call {
    #[allow(unsafe_code)]
    fn call_again(&self, py: Python<'_>, inputs: &BlockInputs) -> PyResult<()> {
        let blanks = self.0.bind(py).call_method0("blanks")?;
        for (index, blank) in Tensors::new(blanks.extract()?)?
            .lend()
            .into_iter()
            .enumerate()
        {
            // SAFETY: `blanks` makes new, empty tensors, which the shim changes in place.
            (inputs.lend(index, unsafe { TensorSlot::new(blank) }))
                .map_err(|error| from_session(error.into()))?;
        }
        self.0.call_method1(py, "run_again", (blanks,)).map(drop)
    }
}

impl BlockBody for Call {
    #[allow(unsafe_code)]
    fn rerun(&self, inputs: &BlockInputs) -> Result<(), RecipeError> {
        Python::attach(|py| {
            self.call_again(py, inputs).map_err(|error| {
                let cause = DeviceError(error.to_string());
                if error.is_instance_of::<PyMemoryError>(py) {
                    return RecipeError::OutOfMemory(cause);
                }
                if error.is_instance_of::<PyException>(py) {
                    return RecipeError::Failed(cause);
                }
                // No exception gets out of a rerun, so Ctrl-C is made to strike again after it.
                // SAFETY: it may be called at any time.
                unsafe { pyo3::ffi::PyErr_SetInterrupt() };
                RecipeError::Interrupted(cause)
            })
        })
    }
}

/// The call stays open on Rust's stack, so that no exception can keep it from being closed.
#[pyfunction]
pub(crate) fn call_block<'py>(
    call: &Bound<'py, PyAny>,
    name: &str,
    inputs: Vec<Bound<'py, PyAny>>,
    state: Vec<Bound<'py, PyAny>>,
    weights: Vec<Bound<'py, PyAny>>,
    run: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (inputs, state, weights) = (
        Tensors::new(inputs)?,
        Tensors::new(state)?,
        Tensors::new(weights)?,
    );
    let offer = BlockOffer {
        name,
        inputs: &inputs.lend(),
        state: &state.lend(),
        weights: Some(&weights.lend()),
    };
    let body = Arc::new(Call(call.clone().unbind()));
    let running = blocks::begin(offer, body).map_err(from_session)?;
    let is_captured = running
        .as_ref()
        .is_some_and(|running| running.is_captured());
    let (result, outputs) = run.call1((is_captured,))?.extract()?;
    if let Some(running) = running {
        (running.end(&Tensors::new(outputs)?.lend()))
            .map_err(|error| from_session(error.into()))?;
    }
    Ok(result)
}
