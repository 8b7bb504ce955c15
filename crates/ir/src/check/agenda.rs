//! What a schedule's reruns will do to each storage. This decides what outlives its death.

use crate::{ActionKind, Op, ResidencySchedule, StorageId, Trace};

#[derive(Clone, Copy, PartialEq)]
enum Touch {
    Read,
    Restore,
}

/// For each storage, the `Recompute` actions still to come that touch it, the next one last.
pub(super) struct Agenda(Vec<Vec<Touch>>);

impl Agenda {
    pub fn new(trace: &Trace, schedule: &ResidencySchedule) -> Self {
        let mut touches = vec![Vec::new(); trace.storages().len()];
        for action in schedule.ops.iter().flat_map(|op| &op.before).rev() {
            // An unknown storage is refused when the replay gets there.
            if action.kind == ActionKind::Recompute && action.storage.index() < touches.len() {
                let op = &trace.ops()[trace.created_by(action.storage).index()];
                for (storages, touch) in [(&op.reads, Touch::Read), (&op.creates, Touch::Restore)] {
                    (storages.iter()).for_each(|storage| touches[storage.index()].push(touch));
                }
            }
        }
        Self(touches)
    }

    /// Moves past the next `Recompute`, which names a result of `op`.
    pub fn advance(&mut self, op: &Op) {
        for storage in op.reads.iter().chain(&op.creates) {
            self.0[storage.index()].pop();
        }
    }

    /// Whether a rerun reads the storage before any restores it.
    pub fn will_read(&self, storage: StorageId) -> bool {
        self.0[storage.index()].last() == Some(&Touch::Read)
    }

    pub fn will_restore(&self, storage: StorageId) -> bool {
        self.0[storage.index()].contains(&Touch::Restore)
    }
}
