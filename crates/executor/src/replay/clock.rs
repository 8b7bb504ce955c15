//! Where in its trace a step is.
//!
//! The clock ticks with ops, and is set again at every save and use. Between two of those, ops
//! may come and go without harm: one that is not in the trace leaves the clock where it is.

use std::ops::Range;

use ebbtide_ir::{AnchorKind, Guide, OpIdx, StorageId};
use ebbtide_residency::BufferId;

use crate::Departure;

/// How many missing ops the clock steps over. It catches up with more at the next save or use.
const LOOKAHEAD: usize = 8;

/// Lists of actions, numbered in running order: `2 * op` is before an op, and `2 * op + 1` after.
pub(super) type Phases = Range<usize>;

pub(super) struct Clock {
    ops_begun: usize,
    anchors_seen: usize,
    phases_run: usize,
    running: Running,
    /// This step's buffer for each storage of the trace.
    buffers: Vec<Option<BufferId>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Running {
    Nothing,
    Traced(OpIdx),
    Untraced,
}

impl Clock {
    pub(super) fn new(guide: &Guide) -> Self {
        let outputs = guide.ops.iter().flat_map(|op| op.outputs.iter().copied());
        let highest = outputs
            .chain(guide.anchors.iter().map(|anchor| anchor.storage))
            .flatten()
            .max();
        let buffers = vec![None; highest.map_or(0, |id| id.index() + 1)];
        Self {
            ops_begun: 0,
            anchors_seen: 0,
            phases_run: 0,
            running: Running::Nothing,
            buffers,
        }
    }

    pub(super) fn buffer(&self, storage: StorageId) -> Option<BufferId> {
        *self.buffers.get(storage.index())?
    }

    pub(super) fn running_op(&self) -> Option<OpIdx> {
        match self.running {
            Running::Traced(op) => Some(op),
            Running::Nothing | Running::Untraced => None,
        }
    }

    pub(super) fn begin_op(&mut self, guide: &Guide, name: &str) -> Result<Phases, Departure> {
        let next_anchor = guide.anchors.get(self.anchors_seen);
        let traced = guide.ops.len();
        if next_anchor.is_none() && self.ops_begun == traced {
            return Err(Departure::OpBeyondTrace {
                op: OpIdx::new(traced),
                name: name.into(),
                traced,
            });
        }
        let mut candidates =
            (self.ops_begun..next_anchor.map_or(traced, |anchor| anchor.ops_begun)).take(LOOKAHEAD);
        let Some(op) = candidates.find(|&op| guide.ops[op].name == name) else {
            self.running = Running::Untraced;
            return Ok(Phases::default());
        };
        self.running = Running::Traced(OpIdx::new(op));
        self.ops_begun = op + 1;
        Ok(self.run_until(2 * op + 1))
    }

    /// Binds the outputs first, because the actions after the op may name them.
    pub(super) fn end_op(
        &mut self,
        guide: &Guide,
        outputs: &[Option<BufferId>],
    ) -> Result<Phases, Departure> {
        let Running::Traced(op) = std::mem::replace(&mut self.running, Running::Nothing) else {
            return Ok(Phases::default());
        };
        let expected = &guide.ops[op.index()];
        if outputs.len() != expected.outputs.len() {
            let (traced, actual) = (expected.outputs.len(), outputs.len());
            return Err(Departure::OutputCount {
                op,
                name: expected.name.clone(),
                traced,
                actual,
            });
        }
        for (&storage, &buffer) in expected.outputs.iter().zip(outputs) {
            if let (Some(storage), Some(buffer)) = (storage, buffer) {
                self.buffers[storage.index()].get_or_insert(buffer);
            }
        }
        Ok(self.run_until(2 * self.ops_begun))
    }

    pub(super) fn anchor(
        &mut self,
        guide: &Guide,
        kind: AnchorKind,
        buffer: Option<BufferId>,
    ) -> Result<Phases, Departure> {
        let position = self.anchors_seen + 1;
        let other = Departure::OtherAnchor {
            position,
            traced: guide.anchors.len(),
        };
        let Some(anchor) = guide.anchors.get(self.anchors_seen) else {
            return Err(other);
        };
        let bound = anchor
            .storage
            .map(|storage| &mut self.buffers[storage.index()]);
        match (anchor.kind, kind, bound) {
            (AnchorKind::Save(traced), AnchorKind::Save(actual), _) if traced != actual => {
                return Err(Departure::SaveSize {
                    position,
                    traced,
                    actual,
                });
            }
            (AnchorKind::Save(_), AnchorKind::Save(_), Some(bound)) => *bound = buffer,
            (AnchorKind::Use, AnchorKind::Use, Some(bound)) if *bound != buffer => {
                return Err(other);
            }
            (traced, actual, _) if traced != actual => return Err(other),
            _ => {}
        }
        self.anchors_seen = position;
        self.ops_begun = anchor.ops_begun;
        let between_ops = 2 * self.ops_begun;
        let end = match (self.running, kind) {
            // A use comes before the op that reads it, and needs what that op's actions load.
            (Running::Nothing, AnchorKind::Use) => between_ops + 1,
            (Running::Nothing, AnchorKind::Save(_)) => between_ops,
            _ => between_ops.saturating_sub(1),
        };
        Ok(self.run_until(end))
    }

    pub(super) fn end_step(&self, guide: &Guide) -> Result<(), Departure> {
        let (traced, actual) = (guide.anchors.len(), self.anchors_seen);
        if actual < traced {
            Err(Departure::EndedEarly { traced, actual })
        } else {
            Ok(())
        }
    }

    fn run_until(&mut self, end: usize) -> Phases {
        let start = self.phases_run;
        self.phases_run = end.max(start);
        start..self.phases_run
    }
}
