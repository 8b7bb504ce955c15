//! One kind of step: its trace, and a plan for each size at which it has run.

use std::sync::Arc;

use ebbtide_ir::{ActionKind, Bytes, Floor, Guide, Limits, OpIdx, Plan, Trace, check};
use ebbtide_planner::{PlanError, simulate};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::scale::Scale;
use super::{EngineConfig, Warning};
use crate::Measurements;

/// Stands in for the link's speed until a copy has been timed, when a plan seldom has any.
const UNMEASURED_LINK: f64 = 1e9;

/// How far op times or the link may be from a plan's figures before it is made again.
const TIME_TOLERANCE: f64 = 1.25;
/// The same for the peak and the floor.
const MEMORY_TOLERANCE: f64 = 1.1;
/// New recipes cost a step of trials, so a plan with reruns gives way only to one this much faster.
const WORTHWHILE_GAIN: f64 = 1.01;

/// Enough for sizes that vary tenfold.
const MOST_PLANS: usize = 48;

/// The margin grows in steps of this, so that corrections soon end.
const MARGIN_STEP: Bytes = Bytes::mib(2);

pub(super) struct Kind {
    pub(super) trace: Arc<Trace>,
    pub(super) guide: Arc<Guide>,
    pub(super) gradients: Bytes,
    pub(super) peak: Bytes,
    pub(super) held: Bytes,
    floor: Option<Floor>,
    /// Kept out of the planner's budget, for fragmentation and overhead.
    margin: Bytes,
    link: f64,
    plans: Mutex<FxHashMap<Scale, Timed>>,
    /// The plan that was followed before this kind was corrected, if it reruns ops.
    proven: Option<Arc<Plan>>,
    /// Op times as last measured, over the trace's. A small drift is not worth a new plan.
    pace: Mutex<f64>,
}

/// A plan, and how long a step that follows it should take.
#[derive(Clone)]
pub(super) struct Timed {
    pub(super) plan: Arc<Plan>,
    pub(super) seconds: f64,
}

fn margin_for(waste: Bytes) -> Bytes {
    Bytes(waste.0.next_multiple_of(MARGIN_STEP.0))
}

fn offloads(plan: &Plan) -> bool {
    plan.host_bytes() > Bytes::ZERO
}

fn rerunnable_ops(trace: &Trace) -> usize {
    let ops = trace.ops().iter();
    ops.filter(|op| op.rerunnable == Some(true)).count()
}

fn differ(a: f64, b: f64, tolerance: f64) -> bool {
    a.max(b) > a.min(b) * tolerance
}

/// The saved bytes that the program does not let go of before backward.
fn held_through_forward(trace: &Trace) -> Bytes {
    let is_held = |storage: &&ebbtide_ir::Storage| {
        let backward = trace.backward_from();
        storage
            .held
            .first()
            .is_some_and(|hold| hold.first.index() < backward && backward <= hold.last.index())
    };
    trace
        .storages()
        .iter()
        .filter(is_held)
        .map(|storage| storage.bytes)
        .sum()
}

impl Kind {
    pub(super) fn new(
        (trace, guide): (Trace, Guide),
        measured: &mut Measurements,
        link: Option<f64>,
    ) -> Self {
        // A trace has median times, which leave out the interruptions that every step suffers.
        let measured_seconds: f64 = measured.op_seconds(trace.ops().len()).iter().sum();
        let pace =
            Some(measured_seconds / trace.unmanaged_seconds()).filter(|pace| pace.is_finite());
        Self {
            floor: trace.floor(),
            peak: trace.unmanaged_peak(),
            held: held_through_forward(&trace),
            trace: Arc::new(trace),
            guide: Arc::new(guide),
            gradients: measured.gradients,
            margin: margin_for(measured.waste),
            link: link.unwrap_or(UNMEASURED_LINK),
            plans: Mutex::default(),
            proven: None,
            pace: Mutex::new(pace.unwrap_or(1.0)),
        }
    }

    pub(super) fn pace(&self) -> f64 {
        *self.pace.lock()
    }

    pub(super) fn floor(&self) -> Bytes {
        self.floor.map_or(Bytes::ZERO, |floor| floor.bytes)
    }

    /// The warning for a step of this kind whose floor is `floor`.
    pub(super) fn floor_warning(&self, budget: Bytes, floor: Bytes) -> Option<Warning> {
        let op = self.floor.filter(|_| floor > budget)?.op;
        let name = self.trace.ops()[op.index()].name.clone();
        Some(Warning::BelowFloor {
            budget,
            floor,
            op,
            name,
        })
    }

    /// What the pager holds a step to: the budget, or the floor if that is surely higher.
    pub(super) fn limit(&self, config: &EngineConfig, scale: Scale) -> Bytes {
        let floor = scale.apply(self.floor()).min(self.floor());
        if floor > config.budget {
            floor + self.margin
        } else {
            config.budget
        }
    }

    pub(super) fn has_plan(&self, scale: Scale) -> bool {
        self.plans.lock().contains_key(&scale)
    }

    /// Larger tensors under one budget call for the same moves as the traced ones under a smaller
    /// budget. So a plan for any scale is made from the trace itself, and checked against it.
    pub(super) fn plan(&self, config: &EngineConfig, scale: Scale) -> Result<Timed, PlanError> {
        if let Some(timed) = self.plans.lock().get(&scale) {
            return Ok(timed.clone());
        }
        let budget = scale.undo(config.budget.saturating_sub(self.margin));
        let limits = Limits::new(budget.max(self.floor()), self.link)
            .with_host_cap(Some(scale.undo(config.host_cap)));
        let plan_for = |limits| ebbtide_planner::plan(&*config.planner, &self.trace, &limits);
        let plan = match plan_for(limits) {
            // The pool still keeps the cap, and says so when it turns a storage away.
            Err(PlanError::HostCapTooSmall { .. }) => plan_for(limits.with_host_cap(None)),
            outcome => outcome,
        }?;
        let time = |plan| Timed {
            seconds: simulate(&self.trace, &plan, &limits).step_seconds * scale.factor(),
            plan: Arc::new(plan),
        };
        let new = time(plan);
        let timed = (self.proven.as_ref())
            .and_then(|proven| check(&self.trace, proven.schedule().clone(), &limits).ok())
            .map(time)
            .filter(|old| old.seconds <= new.seconds * WORTHWHILE_GAIN)
            .filter(|old| !offloads(&old.plan) || offloads(&new.plan))
            .unwrap_or(new);
        let mut plans = self.plans.lock();
        if plans.len() == MOST_PLANS {
            let furthest = plans
                .keys()
                .copied()
                .max_by_key(|other| other.distance(scale));
            plans.retain(|other, _| Some(*other) != furthest);
        }
        plans.insert(scale, timed.clone());
        Ok(timed)
    }

    /// The most that a step of this size adds when nothing moves, with its new gradients.
    pub(super) fn plain_need(&self, scale: Scale) -> Bytes {
        scale.apply(self.peak) + self.gradients + self.margin
    }

    /// The same kind, with ops that no plan may rerun.
    pub(super) fn banning(&self, banned: &[OpIdx]) -> Self {
        let mut ops = self.trace.ops().to_vec();
        for op in banned {
            ops[op.index()].rerunnable = Some(false);
        }
        let storages = self.trace.storages().to_vec();
        let trace = Trace::new(storages, ops, self.trace.backward_from());
        Self {
            trace: Arc::new(trace.expect("whether an op may be rerun never invalidates a trace")),
            ..self.unplanned()
        }
    }

    fn unplanned(&self) -> Self {
        Self {
            trace: Arc::clone(&self.trace),
            guide: Arc::clone(&self.guide),
            plans: Mutex::default(),
            proven: None,
            pace: Mutex::new(self.pace()),
            ..*self
        }
    }

    /// Prefers the plan that has been followed so far, while it is still safe and about as fast.
    pub(super) fn succeeding(self, followed: &Arc<Plan>) -> Self {
        let mut actions = followed.schedule().ops.iter().flat_map(|op| &op.before);
        let reruns = actions.any(|action| action.kind == ActionKind::Recompute);
        Self {
            proven: reruns.then(|| Arc::clone(followed)),
            ..self
        }
    }

    /// What to plan from instead, after a step that followed this kind at `scale` and may have
    /// been recorded `afresh`, and at which scale. It is `None` if this kind is still right.
    pub(super) fn corrected(
        &self,
        afresh: Option<Self>,
        scale: Scale,
        measured: &Measurements,
    ) -> Option<(Self, Scale)> {
        // Each change means a new plan and new trials, so it allows for some more growth.
        let margin = match margin_for(measured.waste) {
            needed if needed > self.margin => margin_for(measured.waste + Bytes(needed.0 / 8)),
            _ => self.margin,
        };
        let sizes_differ =
            |old, new: Bytes| differ(scale.apply(old).0 as f64, new.0 as f64, MEMORY_TOLERANCE);
        let seconds = self.trace.unmanaged_seconds() * scale.factor();
        if let Some(new) = afresh.as_ref().filter(|_| seconds > 0.0) {
            *self.pace.lock() = new.pace() * new.trace.unmanaged_seconds() / seconds;
        }
        let is_outdated_by = |new: &Self| {
            differ(seconds, new.trace.unmanaged_seconds(), TIME_TOLERANCE)
                || differ(self.link, new.link, TIME_TOLERANCE)
                || sizes_differ(self.peak, new.peak)
                || sizes_differ(self.floor(), new.floor())
                || rerunnable_ops(&new.trace) < rerunnable_ops(&self.trace)
        };
        match afresh.filter(is_outdated_by) {
            Some(new) => Some((Self { margin, ..new }, Scale::default())),
            None => (margin > self.margin).then(|| {
                (
                    Self {
                        margin,
                        ..self.unplanned()
                    },
                    scale,
                )
            }),
        }
    }
}
