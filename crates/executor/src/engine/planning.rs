//! From a recorded step to the plan that later steps replay, and its correction.

use std::sync::Arc;

use ebbtide_ir::{Bytes, Guide, Limits, Plan, Trace};
use ebbtide_planner::PlanError;

use super::{EngineConfig, Warning, Watch};
use crate::Measurements;

/// Stands in for the link's speed until a copy has been timed, when a plan seldom has any.
const UNMEASURED_LINK: f64 = 1e9;

/// How far op times or the link may be from a plan's figures before it is made again.
const TOLERANCE: f64 = 1.25;

/// Fragmentation is planned for in steps of this, so that corrections soon end.
const MARGIN_STEP: Bytes = Bytes::mib(2);

/// What a plan is made from.
#[derive(Clone)]
pub(super) struct Basis {
    pub(super) trace: Arc<Trace>,
    pub(super) guide: Arc<Guide>,
    pub(super) floor: Bytes,
    pub(super) gradients: Bytes,
    /// Kept out of the planner's budget, for fragmentation.
    margin: Bytes,
    link: f64,
    /// Paging and first calls distort warmup's times, so the first replay is timed again.
    pub(super) has_replay_times: bool,
}

pub(super) struct Planned {
    pub(super) basis: Basis,
    pub(super) plan: Arc<Plan>,
    /// What the pager holds a step to: the budget, or the floor if that is higher.
    pub(super) limit: Bytes,
    pub(super) watch: Watch,
}

fn margin_for(measured: &Measurements) -> Bytes {
    Bytes(measured.fragmentation.0.next_multiple_of(MARGIN_STEP.0))
}

fn differ(a: f64, b: f64) -> bool {
    a.max(b) > a.min(b) * TOLERANCE
}

impl Basis {
    pub(super) fn new(
        trace: Trace,
        guide: Guide,
        measured: &Measurements,
        link: Option<f64>,
    ) -> Self {
        Self {
            floor: trace.floor().map_or(Bytes::ZERO, |floor| floor.bytes),
            trace: Arc::new(trace),
            guide: Arc::new(guide),
            gradients: measured.gradients,
            margin: margin_for(measured),
            link: link.unwrap_or(UNMEASURED_LINK),
            has_replay_times: false,
        }
    }

    pub(super) fn floor_warning(&self, budget: Bytes) -> Option<Warning> {
        let floor = self.trace.floor().filter(|floor| floor.bytes > budget)?;
        let name = self.trace.ops()[floor.op.index()].name.clone();
        Some(Warning::BelowFloor {
            budget,
            floor: floor.bytes,
            op: floor.op,
            name,
        })
    }

    pub(super) fn plan(self, config: &EngineConfig) -> Result<Planned, PlanError> {
        let limits = Limits {
            budget: config.budget.saturating_sub(self.margin).max(self.floor),
            host_cap: Some(config.host_cap),
            link_bytes_per_second: self.link,
        };
        let plan_for = |limits| ebbtide_planner::plan(&*config.planner, &self.trace, &limits);
        let plan = match plan_for(limits) {
            // The pool still keeps the cap, and says so when it turns a storage away.
            Err(PlanError::HostCapTooSmall { .. }) => plan_for(Limits {
                host_cap: None,
                ..limits
            }),
            outcome => outcome,
        }?;
        // With no op events, new gradients cannot be told from the rest, so they must fit too.
        let fits =
            plan.schedule().is_empty() && plan.peak_bytes() + self.gradients <= limits.budget;
        Ok(Planned {
            limit: if self.floor > config.budget {
                self.floor + self.margin
            } else {
                config.budget
            },
            watch: if fits { Watch::Saves } else { Watch::Ops },
            plan: Arc::new(plan),
            basis: self,
        })
    }
}

impl Planned {
    pub(super) fn wants_op_times(&self) -> bool {
        self.watch == Watch::Ops && !self.basis.has_replay_times
    }

    /// This plan in the light of a step that followed it, or `None` if that taught nothing.
    pub(super) fn corrected(
        &self,
        config: &EngineConfig,
        measured: &mut Measurements,
        link: Option<f64>,
    ) -> Result<Option<Self>, PlanError> {
        let mut basis = self.basis.clone();
        basis.margin = basis.margin.max(margin_for(measured));
        let mut is_stale = basis.margin != self.basis.margin;
        if self.wants_op_times() {
            let assumed = &self.basis;
            basis.trace = Arc::new(retimed(&assumed.trace, measured));
            basis.link = link.unwrap_or(assumed.link);
            basis.has_replay_times = true;
            is_stale |= differ(basis.link, assumed.link)
                || differ(
                    basis.trace.unmanaged_seconds(),
                    assumed.trace.unmanaged_seconds(),
                );
        } else if !is_stale {
            return Ok(None);
        }
        if is_stale {
            return basis.plan(config).map(Some);
        }
        Ok(Some(Self {
            basis,
            plan: Arc::clone(&self.plan),
            ..*self
        }))
    }
}

fn retimed(trace: &Trace, measured: &mut Measurements) -> Trace {
    let mut ops = trace.ops().to_vec();
    for (op, seconds) in ops.iter_mut().zip(measured.op_seconds(trace.ops().len())) {
        op.seconds = seconds.max(0.0);
    }
    Trace::new(trace.storages().to_vec(), ops, trace.backward_from())
        .expect("only times have changed")
}
