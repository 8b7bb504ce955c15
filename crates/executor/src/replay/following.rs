//! Turns the clock's position into the plan's actions on this step's buffers.

use std::collections::BTreeMap;
use std::sync::Arc;

use ebbtide_ir::{Action, ActionKind, Plan};
use ebbtide_residency::BufferId;
use smallvec::SmallVec;

use super::backlog::Backlog;
use super::clock::{Clock, Phases};

pub(super) type Due = SmallVec<[(ActionKind, BufferId); 8]>;

pub(super) struct Following {
    plan: Arc<Plan>,
    pub(super) clock: Clock,
    pub(super) backlog: Backlog,
}

impl Following {
    pub(super) fn new(plan: Arc<Plan>, clock: Clock) -> Self {
        Self {
            plan,
            clock,
            backlog: Backlog::default(),
        }
    }

    pub(super) fn due_in(&self, phases: Phases) -> Due {
        let bound = |action: &Action| Some((action.kind, self.clock.buffer(action.storage)?));
        self.actions_in(phases).filter_map(bound).collect()
    }

    /// The actions that put each storage where this plan would have it by now.
    pub(super) fn catching_up(&self) -> Due {
        use ActionKind::{CopyD2H, CopyH2D, Drop, Recompute, ReleaseDevice, ReleaseHost};
        let mut latest: BTreeMap<_, _> = self
            .clock
            .bound()
            .map(|(storage, buffer)| (storage, (CopyH2D, buffer)))
            .collect();
        for action in self
            .actions_in(self.clock.phases_run())
            .filter(|action| action.kind != ReleaseHost)
        {
            latest
                .entry(action.storage)
                .and_modify(|(kind, _)| *kind = action.kind);
        }
        let whose_latest_is = |kinds: &'static [ActionKind]| {
            latest
                .values()
                .copied()
                .filter(|(kind, _)| kinds.contains(kind))
        };
        // Every save starts before the first release waits, and the last saved is needed first.
        let saves = whose_latest_is(&[CopyD2H, ReleaseDevice]).map(|(_, buffer)| (CopyD2H, buffer));
        let releases = whose_latest_is(&[ReleaseDevice, Drop]);
        saves
            .chain(releases)
            .chain(whose_latest_is(&[CopyH2D, Recompute]).rev())
            .collect()
    }

    fn actions_in(&self, phases: Phases) -> impl Iterator<Item = &Action> {
        let list = |phase: usize| {
            let op = self.plan.schedule().ops.get(phase / 2)?;
            Some(if phase.is_multiple_of(2) {
                &op.before
            } else {
                &op.after
            })
        };
        phases.filter_map(list).flatten()
    }
}
