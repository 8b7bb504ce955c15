//! Later steps: a plan's actions run ahead of need, over the pager that catches what they miss.

mod backlog;
mod clock;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbtide_ir::{AnchorKind, Event, Guide, Plan};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::{Departure, Executor, ExecutorError, Pager};
use backlog::Backlog;
use clock::{Clock, Phases};

/// Follows a checked plan for as long as the step follows its guide.
pub struct ReplayExecutor {
    pager: Arc<Pager>,
    plan: Arc<Plan>,
    guide: Arc<Guide>,
    times_ops: bool,
    has_saved: AtomicBool,
    state: Mutex<Result<Following, Departure>>,
}

struct Following {
    clock: Clock,
    backlog: Backlog,
}

impl ReplayExecutor {
    /// An executor for the step that `pager` has just begun.
    pub fn new(pager: Arc<Pager>, plan: Arc<Plan>, guide: Arc<Guide>) -> Self {
        pager.set_following_plan(true);
        let state = Mutex::new(Ok(Following {
            clock: Clock::new(&guide),
            backlog: Backlog::default(),
        }));
        Self {
            pager,
            plan,
            guide,
            times_ops: false,
            has_saved: AtomicBool::new(false),
            state,
        }
    }

    /// Also times each op, into the step's measurements.
    pub fn timing_ops(self, times_ops: bool) -> Self {
        Self { times_ops, ..self }
    }

    /// Says whether the step followed the plan to its end.
    pub fn finish(&self) -> Result<(), Departure> {
        let state = self.state.lock();
        state
            .as_ref()
            .map_err(Clone::clone)?
            .clock
            .end_step(&self.guide)
    }

    pub(crate) fn has_saved(&self) -> bool {
        self.has_saved.load(Relaxed)
    }

    /// Moves the clock, then runs the actions that it passed, outside the lock.
    fn advance(
        &self,
        tick: impl FnOnce(&mut Clock) -> Result<Phases, Departure>,
    ) -> Result<(), Departure> {
        let mut state = self.state.lock();
        let Ok(Following { clock, backlog }) = &mut *state else {
            return Ok(());
        };
        let phases = match tick(clock) {
            Ok(phases) => phases,
            Err(departure) => {
                *state = Err(departure.clone());
                drop(state);
                self.pager.set_following_plan(false);
                return Err(departure);
            }
        };
        let lists = phases.filter_map(|phase| {
            let op = self.plan.schedule().ops.get(phase / 2)?;
            Some(if phase % 2 == 0 {
                &op.before
            } else {
                &op.after
            })
        });
        let due: SmallVec<[_; 8]> = lists
            .flatten()
            .filter_map(|action| Some((action.kind, clock.buffer(action.storage)?)))
            .collect();
        if due.is_empty() && backlog.is_empty() {
            return Ok(());
        }
        let mut backlog = std::mem::take(backlog);
        drop(state);

        backlog.run(&self.pager, &due);
        if let Ok(following) = &mut *self.state.lock() {
            std::mem::swap(&mut following.backlog, &mut backlog);
            following.backlog.append(backlog);
        }
        Ok(())
    }

    fn follow(&self, event: Event<'_>) -> Result<(), Departure> {
        let guide = &*self.guide;
        let lookup = |key| self.pager.residency().lookup(key);
        match event {
            Event::OpBegin { name, .. } => {
                let mut traced = None;
                self.advance(|clock| {
                    clock
                        .begin_op(guide, name)
                        .inspect(|_| traced = clock.running_op())
                })?;
                if let Some(op) = traced.filter(|_| self.times_ops) {
                    self.pager.time_op(op);
                }
                Ok(())
            }
            Event::OpEnd { outputs } => {
                let buffers: SmallVec<[_; 4]> =
                    outputs.iter().map(|&output| lookup(output?.key)).collect();
                self.advance(|clock| clock.end_op(guide, &buffers))
            }
            Event::Saved(storage) => {
                let buffer = lookup(storage.key);
                self.advance(|clock| clock.anchor(guide, AnchorKind::Save(storage.bytes), buffer))
            }
            Event::Used(key) => {
                let buffer = lookup(key);
                self.advance(|clock| clock.anchor(guide, AnchorKind::Use, buffer))
            }
            _ => Ok(()),
        }
    }
}

impl Executor for ReplayExecutor {
    fn on_event(&self, event: Event<'_>) -> Result<(), ExecutorError> {
        // The plan goes first, so that the pager finds nothing to do. But a save must be bound
        // before the plan can name it.
        if let Event::Saved(_) = event {
            self.has_saved.store(true, Relaxed);
            self.pager.handle(event)?;
            return Ok(self.follow(event)?);
        }
        let followed = self.follow(event);
        self.pager.handle(event)?;
        Ok(followed?)
    }
}
