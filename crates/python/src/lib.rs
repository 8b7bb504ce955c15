//! `ebbtide._native`. The typed package in python/ebbtide hides it, and `_native.pyi` describes it.
//!
//! It links no libtorch, so that one wheel serves every torch and the command line needs none.

mod audit;
mod blocks;
mod cli;
mod errors;
mod locator;
mod manual;
mod messages;
mod planning;
mod session;
mod tensors;
mod usage;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;
    use pyo3::types::{PyDict, PyTuple};

    #[pymodule_export]
    use crate::audit::Audit;
    #[pymodule_export]
    use crate::blocks::{call_block, wants_blocks};
    #[pymodule_export]
    use crate::cli::run_cli;
    #[pymodule_export]
    use crate::manual::{
        Allowance, Binding, Draws, Lender, Loan, SwapGroup, Swapped, Swapper, WriteWatch,
        load_shim, swapped_bytes,
    };
    #[pymodule_export]
    use crate::planning::Trace;
    #[pymodule_export]
    use crate::session::{Config, Scope, Session};
    #[pymodule_export]
    use crate::usage::{begin_update, count_state, end_update};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn shim_sources() -> Vec<(&'static str, &'static str)> {
        ebbtide_libtorch::SHIM_SOURCES.to_vec()
    }

    #[pyfunction]
    fn is_state_paged() -> bool {
        ebbtide_libtorch::is_state_paged()
    }

    #[pyfunction]
    fn call_skipping<'py>(
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyAny>> {
        ebbtide::skip_offload(|| function.call(args, Some(kwargs)))
    }
}
