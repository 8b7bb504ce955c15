//! The step's life cycle, the same for every framework.

mod config;
mod planning;
mod report;
mod step;

use std::mem::{Discriminant, discriminant};
use std::sync::Arc;

use ebbtide_ir::{Bytes, Event, Trace};
use ebbtide_residency::{Device, ResidencyManager, Tier};
use parking_lot::Mutex;

pub use config::EngineConfig;
pub use report::{Stats, Warning};
pub use step::{Step, Watch};

use crate::{Executor, ExecutorError, Measurements, Pager, ReplayExecutor, WarmupExecutor};
use planning::{Basis, Planned};

/// How the next step will start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Traced, and paged on demand.
    Warmup,
    /// Following a plan.
    Replay,
}

/// Traces a step, plans, replays, and traces again when a step departs from its trace.
///
/// Keep it alive for as long as any storage that was saved under it: backward may come later.
pub struct Engine {
    pager: Arc<Pager>,
    config: EngineConfig,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// From entry until the step's planning is over, which is after `running` has gone.
    is_busy: bool,
    running: Option<Running>,
    planned: Option<Arc<Planned>>,
    plan_is_stale: bool,
    stats: Stats,
    /// Stalls are added up only when asked for, because that waits for the device.
    last_step: Option<Arc<Mutex<Measurements>>>,
    warned: Vec<Discriminant<Warning>>,
    warnings: Vec<Warning>,
}

#[derive(Clone)]
enum Running {
    Warmup(Arc<WarmupExecutor>),
    Replay(Arc<ReplayExecutor>, Arc<Planned>),
}

impl State {
    fn current_plan(&self) -> Option<&Arc<Planned>> {
        self.planned.as_ref().filter(|_| !self.plan_is_stale)
    }
}

/// Frees the engine for the next step, even if a user's planner panics.
struct Leaving<'a>(&'a Engine);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        self.0.state.lock().is_busy = false;
    }
}

impl Engine {
    /// An engine whose first step will be a warmup.
    pub fn new(device: Arc<dyn Device>, tier: Arc<dyn Tier>, config: EngineConfig) -> Self {
        let pager = Arc::new(Pager::new(ResidencyManager::new(
            device,
            tier,
            config.host_cap,
        )));
        Self {
            pager,
            config,
            state: Mutex::default(),
        }
    }

    /// Starts a step on this thread. Its events may come from any thread.
    pub fn enter(self: &Arc<Self>) -> Result<Step, ExecutorError> {
        Step::begin(self)
    }

    /// Handles an event, in a step or between steps.
    ///
    /// After an error from [`Event::Used`], the storage must not be read.
    pub fn on_event(&self, event: Event<'_>) -> Result<(), ExecutorError> {
        let running = self.state.lock().running.clone();
        let outcome = match &running {
            Some(Running::Warmup(executor)) => executor.on_event(event),
            Some(Running::Replay(executor, _)) => executor.on_event(event),
            None => self.pager.handle(event).map(drop).map_err(Into::into),
        };
        match outcome {
            Err(ExecutorError::Departed(_)) if !self.config.strict => Ok(()),
            outcome => outcome,
        }
    }

    /// How the next step will start.
    pub fn mode(&self) -> Mode {
        if self.state.lock().current_plan().is_some() {
            Mode::Replay
        } else {
            Mode::Warmup
        }
    }

    /// Figures for the last step. On a GPU it waits for that step's work.
    pub fn stats(&self) -> Stats {
        let state = self.state.lock();
        let (stats, last_step) = (state.stats, state.last_step.clone());
        drop(state);
        Stats {
            stall_seconds: last_step.map_or(0.0, |step| step.lock().stall_seconds()),
            ..stats
        }
    }

    /// The trace of the latest plan.
    pub fn trace(&self) -> Option<Arc<Trace>> {
        let state = self.state.lock();
        state
            .planned
            .as_ref()
            .map(|planned| Arc::clone(&planned.basis.trace))
    }

    /// The warnings given since the last call.
    pub fn take_warnings(&self) -> Vec<Warning> {
        std::mem::take(&mut self.state.lock().warnings)
    }

    fn begin_step(&self) -> Result<Watch, ExecutorError> {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.is_busy, true) {
            return Err(ExecutorError::SessionIsBusy);
        }
        let planned = state.current_plan().cloned();
        drop(state);

        let pager = Arc::clone(&self.pager);
        pager.begin_step(
            planned
                .as_ref()
                .map_or(self.config.budget, |planned| planned.limit),
        );
        let watch = planned.as_ref().map_or(Watch::Ops, |planned| planned.watch);
        let running = match planned {
            None => Running::Warmup(Arc::new(WarmupExecutor::new(pager))),
            Some(planned) => {
                let replay = ReplayExecutor::new(
                    pager,
                    Arc::clone(&planned.plan),
                    Arc::clone(&planned.basis.guide),
                );
                Running::Replay(
                    Arc::new(replay.timing_ops(planned.wants_op_times())),
                    planned,
                )
            }
        };
        self.state.lock().running = Some(running);
        Ok(watch)
    }

    fn abandon_step(&self) {
        let _leaving = Leaving(self);
        let (_, measured) = self.stop_running();
        self.pager.residency().sync_all_transfers();
        self.publish(measured, false);
    }

    fn finish_step(&self) -> Result<(), ExecutorError> {
        let _leaving = Leaving(self);
        let (running, mut measured) = self.stop_running();
        self.pager.residency().wait_for_transfers();
        let outcome = match running {
            Running::Warmup(warmup) => self.finish_warmup(&warmup, &mut measured).map(|()| false),
            Running::Replay(replay, planned) => {
                self.finish_replay(&replay, &planned, &mut measured)
            }
        };
        self.publish(measured, matches!(outcome, Ok(true)));
        outcome.map(drop)
    }

    fn stop_running(&self) -> (Running, Measurements) {
        let running = self.state.lock().running.take();
        running
            .zip(self.pager.end_step())
            .expect("a `Step` ends once")
    }

    fn finish_warmup(
        &self,
        warmup: &WarmupExecutor,
        measured: &mut Measurements,
    ) -> Result<(), ExecutorError> {
        let residency = self.pager.residency();
        residency.sync_all_transfers();
        let (trace, guide) = warmup.finish(measured);
        let basis = Basis::new(trace, guide, measured, residency.tier().bytes_per_second());
        self.state.lock().stats.floor_bytes = basis.floor.0;
        if let Some(warning) = basis.floor_warning(self.config.budget) {
            self.warn_or_fail(warning)?;
        }
        self.review(measured, basis.floor)?;

        let planned = basis.plan(&self.config)?;
        // A little spare keeps replay from growing the pool again when its blocks fall otherwise.
        let host_bytes = planned.plan.host_bytes();
        residency.pool().trim(host_bytes + Bytes(host_bytes.0 / 4));
        self.adopt(planned, true);
        Ok(())
    }

    /// Says whether the step followed the plan to its end.
    fn finish_replay(
        &self,
        replay: &ReplayExecutor,
        planned: &Planned,
        measured: &mut Measurements,
    ) -> Result<bool, ExecutorError> {
        if planned.watch == Watch::Saves {
            // Unwatched gradients were counted, so take off as much as the trace accounts for.
            let traced = planned.plan.peak_bytes();
            for peak in [&mut measured.peak, &mut measured.unmanaged_peak] {
                *peak = peak
                    .saturating_sub(planned.basis.gradients)
                    .max(traced.min(*peak));
            }
        }
        let followed = replay.finish();
        match &followed {
            Err(departure) if self.config.strict => return Err(departure.clone().into()),
            // A step that saved nothing, such as an evaluation, says nothing about the plan.
            Err(_) if !replay.has_saved() && !planned.basis.guide.anchors.is_empty() => {}
            Err(_) => self.state.lock().plan_is_stale = true,
            Ok(()) => {
                let link = self.pager.residency().tier().bytes_per_second();
                if let Some(corrected) = planned.corrected(&self.config, measured, link)? {
                    let differs = corrected.plan.schedule() != planned.plan.schedule();
                    self.adopt(corrected, differs);
                }
            }
        }
        self.review(measured, planned.basis.floor)?;
        Ok(followed.is_ok())
    }

    /// Reports what kept a step from holding its budget, other than its floor.
    fn review(&self, measured: &Measurements, floor: Bytes) -> Result<(), ExecutorError> {
        let budget = self.config.budget;
        if let Some(fault) = &measured.fault {
            return self.warn_or_fail(Warning::CouldNotOffload {
                cause: fault.to_string(),
            });
        }
        if measured.peak > budget && floor <= budget {
            let overshoot = Warning::Overshoot {
                budget,
                peak: measured.peak,
            };
            if self.pager.residency().device().announces_allocations() {
                return self.warn_or_fail(overshoot);
            }
            // Here even a budget that a plan can keep may be overshot before there is one.
            self.warn(overshoot);
        }
        Ok(())
    }

    fn adopt(&self, planned: Planned, is_new: bool) {
        let mut state = self.state.lock();
        let replaced = state.planned.replace(Arc::new(planned));
        state.plan_is_stale = false;
        state.stats.replans += u64::from(is_new && replaced.is_some());
    }

    fn publish(&self, measured: Measurements, replayed: bool) {
        let mut state = self.state.lock();
        state.stats = Stats {
            offloaded_bytes: measured.offloaded.0,
            recomputed_bytes: measured.recomputed.0,
            peak_resident_bytes: measured.peak.0,
            unmanaged_peak_bytes: measured.unmanaged_peak.0,
            replayed,
            ..state.stats
        };
        state.last_step = Some(Arc::new(Mutex::new(measured)));
    }

    fn warn_or_fail(&self, warning: Warning) -> Result<(), ExecutorError> {
        if self.config.strict {
            return Err(ExecutorError::Strict(warning));
        }
        self.warn(warning);
        Ok(())
    }

    fn warn(&self, warning: Warning) {
        let mut state = self.state.lock();
        if !state.warned.contains(&discriminant(&warning)) {
            state.warned.push(discriminant(&warning));
            state.warnings.push(warning);
        }
    }
}
