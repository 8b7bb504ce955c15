//! The session, and the step that runs in it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use ebbtide_executor::CurrentPlan;
use ebbtide_libtorch::Shim;
use parking_lot::Mutex;

use crate::active::{self, Activation};
use crate::config::Settings;
use crate::runtime::{RunningStep, Runtime};
use crate::{Error, Mode, OffloadConfig, Stats};

/// Holds training steps to a memory budget. A clone is another handle to the same session.
///
/// Its memory and files are returned by [`Self::close`], or when the last handle goes.
#[derive(Clone)]
pub struct OffloadSession(Arc<Shared>);

struct Shared {
    shim: Shim,
    settings: Settings,
    stage: Mutex<Stage>,
}

enum Stage {
    Unused,
    Open(Arc<Runtime>),
    Closed(Stats, Option<CurrentPlan>),
}

/// A running step, on the thread that entered it.
///
/// Dropping it unfinished, as a panic or an early return does, abandons the step: its partial
/// trace is discarded, and the next step starts as this one did.
#[must_use = "a step that is dropped is abandoned; call `finish`"]
pub struct Step {
    running: RunningStep,
    runtime: Arc<Runtime>,
    _activation: Activation,
}

impl OffloadSession {
    /// A session for a program built on tch.
    #[cfg(feature = "tch")]
    pub fn new(config: OffloadConfig) -> Result<Self, Error> {
        Self::with_shim(config, Shim::linked()?)
    }

    /// A session over a shim that was loaded at run time, for the Python module.
    #[doc(hidden)]
    pub fn with_shim(config: OffloadConfig, shim: Shim) -> Result<Self, Error> {
        let settings = config.into_settings()?;
        Ok(Self(Arc::new(Shared {
            shim,
            settings,
            stage: Mutex::new(Stage::Unused),
        })))
    }

    /// The session that is entered on this thread.
    pub fn get_active() -> Option<Self> {
        active::get()
    }

    /// Runs one step, usually a forward and a backward pass, under the budget.
    pub fn step<T>(&self, step: impl FnOnce() -> T) -> Result<T, Error> {
        let entered = self.enter()?;
        let result = step();
        entered.finish()?;
        Ok(result)
    }

    /// Starts a step, for code that does not fit in a closure.
    pub fn enter(&self) -> Result<Step, Error> {
        let runtime = self.open()?;
        let running = runtime.begin_step()?;
        Ok(Step {
            running,
            runtime,
            _activation: Activation::new(self.clone()),
        })
    }

    /// How the next step will start.
    pub fn mode(&self) -> Mode {
        self.runtime()
            .map_or(Mode::Warmup, |runtime| runtime.engine.mode())
    }

    /// Figures for the last step. On a GPU it waits for that step's work.
    pub fn stats(&self) -> Stats {
        if let Stage::Closed(stats, _) = *self.0.stage.lock() {
            return stats;
        }
        self.runtime()
            .map(|runtime| runtime.engine.stats())
            .unwrap_or_default()
    }

    /// Writes the trace of the current plan, compressed if the name ends in `.gz`.
    pub fn save_trace(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let trace = self.runtime().and_then(|runtime| runtime.engine.trace());
        let missing = || {
            if matches!(*self.0.stage.lock(), Stage::Closed(..)) {
                Error::Closed
            } else {
                Error::NoTrace
            }
        };
        Ok(trace.ok_or_else(missing)?.save(path)?)
    }

    /// Returns the session's memory and files, once no running step or live graph needs them.
    pub fn close(&self) {
        let closed = Stage::Closed(self.stats(), self.current_plan());
        // Dropped outside the lock: that waits for copies.
        let _previous = std::mem::replace(&mut *self.0.stage.lock(), closed);
    }

    pub(crate) fn current_plan(&self) -> Option<CurrentPlan> {
        if let Stage::Closed(_, plan) = &*self.0.stage.lock() {
            return plan.clone();
        }
        self.runtime()?.engine.current_plan()
    }

    pub(crate) fn budget(&self) -> ebbtide_ir::Bytes {
        self.0.settings.engine.budget
    }

    pub(crate) fn shim(&self) -> Shim {
        self.0.shim
    }

    pub(crate) fn runtime(&self) -> Option<Arc<Runtime>> {
        match &*self.0.stage.lock() {
            Stage::Open(runtime) => Some(Arc::clone(runtime)),
            Stage::Unused | Stage::Closed(..) => None,
        }
    }

    fn open(&self) -> Result<Arc<Runtime>, Error> {
        let mut stage = self.0.stage.lock();
        let runtime = match &*stage {
            Stage::Unused => Arc::new(Runtime::new(self.0.shim, &self.0.settings)?),
            Stage::Open(runtime) => return Ok(Arc::clone(runtime)),
            Stage::Closed(..) => return Err(Error::Closed),
        };
        *stage = Stage::Open(Arc::clone(&runtime));
        Ok(runtime)
    }
}

impl fmt::Debug for OffloadSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let budget = format_args!("{}", self.0.settings.engine.budget);
        f.debug_struct("OffloadSession")
            .field("budget", &budget)
            .field("mode", &self.mode())
            .finish_non_exhaustive()
    }
}

impl Step {
    /// Ends the step, and plans if it was a warmup.
    ///
    /// It returns the warnings that the step gave, which also go to `tracing`. A session gives
    /// each kind once.
    pub fn finish(self) -> Result<Vec<String>, Error> {
        self.runtime.finish_step(self.running)?;
        let warnings = self.runtime.take_warnings();
        for warning in &warnings {
            tracing::warn!("{warning}");
        }
        Ok(warnings)
    }
}
