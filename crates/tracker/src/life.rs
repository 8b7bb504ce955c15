//! When one storage is in the program's reach, and when it dies.

use ebbtide_ir::{Bytes, Hold, OpIdx, Storage};
use smallvec::SmallVec;

/// Positions are op numbers. One may lie just past the last op, until the step has ended.
pub(crate) struct Life {
    pub(crate) created: usize,
    /// No op returned it, so it may be a weight.
    adopted: bool,
    holds: SmallVec<[(usize, usize); 2]>,
    stage: Stage,
    was_out_of_reach: bool,
    pub(crate) was_used: bool,
    pub(crate) is_swapped: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    NeverSaved,
    HeldSince(usize),
    OutOfReach,
    DiedAfter(usize),
}

impl Life {
    pub(crate) fn new(created: usize, adopted: bool) -> Self {
        Self {
            created,
            adopted,
            holds: SmallVec::new(),
            stage: Stage::NeverSaved,
            was_out_of_reach: false,
            was_used: false,
            is_swapped: false,
        }
    }

    pub(crate) fn is_saved(&self) -> bool {
        matches!(self.stage, Stage::HeldSince(_) | Stage::OutOfReach)
    }

    /// What was adopted and never let go is no activation that a plan could move. What the user
    /// swaps is measured as scratch memory, while it takes any.
    pub(crate) fn belongs_in_trace(&self) -> bool {
        (!self.adopted || self.was_out_of_reach) && !self.is_swapped
    }

    pub(crate) fn hold(&mut self, op: usize) {
        self.stage = match self.stage {
            Stage::NeverSaved => Stage::HeldSince(self.created),
            Stage::OutOfReach => Stage::HeldSince(op),
            stage => stage,
        };
    }

    pub(crate) fn let_go(&mut self, after_op: usize) {
        self.was_out_of_reach = true;
        self.end_hold(after_op);
    }

    pub(crate) fn die(&mut self, after_op: usize) {
        self.end_hold(after_op);
        self.stage = Stage::DiedAfter(after_op);
    }

    pub(crate) fn into_storage(mut self, bytes: Bytes, last_op: usize) -> Storage {
        self.end_hold(last_op);
        let mut storage = Storage::new(bytes);
        let died = match self.stage {
            Stage::NeverSaved => {
                storage.movable = false;
                return storage;
            }
            Stage::DiedAfter(op) => op,
            Stage::HeldSince(_) | Stage::OutOfReach => last_op,
        };
        let held = &mut storage.held;
        for (first, last) in self.holds {
            let [first, last] = [first, last].map(|op| OpIdx::new(op.min(last_op)));
            match held.last_mut() {
                Some(previous) if first <= previous.last => previous.last = previous.last.max(last),
                _ => held.push(Hold { first, last }),
            }
        }
        let died = OpIdx::new(died);
        storage.freed_after = held
            .last()
            .is_none_or(|hold| hold.last < died)
            .then_some(died);
        storage
    }

    fn end_hold(&mut self, after_op: usize) {
        if let Stage::HeldSince(first) = self.stage {
            self.holds.push((first, after_op.max(first)));
            self.stage = Stage::OutOfReach;
        }
    }
}
