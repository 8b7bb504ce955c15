//! Handles to a session and its settings.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;

use ebbtide::{DeviceId, Mode, OffloadConfig, OffloadSession, Step};
use ebbtide_libtorch::Shim;
use pyo3::prelude::*;

use crate::errors::from_session;
use crate::planning::PythonPlanner;

thread_local! {
    /// A step stays on its thread, which a Python object need not.
    static STEP: RefCell<Option<Step>> = const { RefCell::new(None) };
}

#[derive(FromPyObject)]
enum PlannerArgument {
    Name(String),
    Function(Py<PyAny>),
}

/// The fields of the Python `OffloadConfig`, in the forms that Rust takes.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    budget_mb: Option<f64>,
    host_cap_mb: f64,
    planner: Option<PlannerArgument>,
    spill_dir: Option<PathBuf>,
    strict: bool,
    min_storage_bytes: u64,
    /// A CUDA index, or -1 for the CPU.
    device: Option<i64>,
}

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct Config(OffloadConfig);

#[pymethods]
impl Config {
    #[new]
    fn new(settings: Settings) -> PyResult<Self> {
        let mut config = OffloadConfig::new()
            .max_offload_activation_mb(settings.host_cap_mb)
            .strict(settings.strict)
            .min_storage_bytes(settings.min_storage_bytes);
        if let Some(mib) = settings.budget_mb {
            config = config.max_resident_activation_mb(mib);
        }
        if let Some(folder) = settings.spill_dir {
            config = config.spill_dir(folder);
        }
        if let Some(index) = settings.device {
            config = config.device(usize::try_from(index).map_or(DeviceId::Cpu, DeviceId::Cuda));
        }
        config = match settings.planner {
            Some(PlannerArgument::Name(name)) => config.planner_name(name),
            Some(PlannerArgument::Function(build)) => {
                config.planner(Arc::new(PythonPlanner(build)))
            }
            None => config,
        };
        config.validate().map_err(from_session)?;
        Ok(Self(config))
    }
}

#[derive(IntoPyObject)]
struct Stats {
    offloaded_bytes: u64,
    recomputed_bytes: u64,
    trial_bytes: u64,
    peak_resident_bytes: u64,
    unmanaged_peak_bytes: u64,
    floor_bytes: u64,
    stall_seconds: f64,
    replayed: bool,
    replans: u64,
    unmovable_bytes: UnmovableBytes,
}

#[derive(IntoPyObject)]
struct UnmovableBytes {
    held: u64,
    small: u64,
    skipped: u64,
    tagged: u64,
    not_dense: u64,
    tier_refused: u64,
}

#[pyclass(frozen, module = "ebbtide._native")]
pub(crate) struct Session(OffloadSession);

#[pymethods]
impl Session {
    #[new]
    #[allow(unsafe_code)]
    fn new(config: &Config, shim: PathBuf) -> PyResult<Self> {
        // SAFETY: `_shim.py` compiled this library from our sources, for the torch that it imported.
        let shim = unsafe { Shim::load(&shim) }.map_err(|error| from_session(error.into()))?;
        OffloadSession::with_shim(config.0.clone(), shim)
            .map(Self)
            .map_err(from_session)
    }

    fn enter(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.enter().map(|step| STEP.set(Some(step))))
            .map_err(from_session)
    }

    /// Ends this thread's step, and gives its warnings.
    #[staticmethod]
    fn finish(py: Python<'_>) -> PyResult<Vec<String>> {
        py.detach(|| STEP.take().map_or(Ok(Vec::new()), Step::finish))
            .map_err(from_session)
    }

    #[staticmethod]
    fn abandon(py: Python<'_>) {
        py.detach(|| STEP.set(None));
    }

    fn will_replay(&self) -> bool {
        self.0.mode() == Mode::Replay
    }

    fn stats(&self, py: Python<'_>) -> Stats {
        let stats = py.detach(|| self.0.stats());
        let ebbtide::UnmovableBytes {
            held,
            small,
            skipped,
            tagged,
            not_dense,
            tier_refused,
            ..
        } = stats.unmovable_bytes;
        Stats {
            offloaded_bytes: stats.offloaded_bytes,
            recomputed_bytes: stats.recomputed_bytes,
            trial_bytes: stats.trial_bytes,
            peak_resident_bytes: stats.peak_resident_bytes,
            unmanaged_peak_bytes: stats.unmanaged_peak_bytes,
            floor_bytes: stats.floor_bytes,
            stall_seconds: stats.stall_seconds,
            replayed: stats.replayed,
            replans: stats.replans,
            unmovable_bytes: UnmovableBytes {
                held,
                small,
                skipped,
                tagged,
                not_dense,
                tier_refused,
            },
        }
    }

    fn save_trace(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.save_trace(path)).map_err(from_session)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}
