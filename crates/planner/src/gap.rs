//! The stretches of a step during which a storage could be off the device.

use std::ops::Range;

use ebbtide_ir::{Bytes, OpIdx, StorageId, Trace};

use crate::lists::Lists;

/// The ops `start..end`, none of which needs `storage` on the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gap {
    pub storage: StorageId,
    pub bytes: Bytes,
    pub start: usize,
    pub end: usize,
    /// The first op that cannot change the bytes any more: a save may start just before it.
    /// Gaps of one storage that agree on this can share a host copy.
    pub settled: usize,
    /// Whether op `end` needs the storage. If not, it dies during the gap's last op.
    pub ends_in_use: bool,
    /// Whether a host copy is still there after op `end`, which a hold or death would discard.
    pub host_copy_survives: bool,
}

impl Gap {
    pub fn ops(&self) -> Range<usize> {
        self.start..self.end
    }

    /// The ops that begin with a host copy in place, if its save starts just before op `first`.
    pub fn host_ops(&self, first: usize) -> Range<usize> {
        first..self.end + usize::from(self.ends_in_use)
    }
}

/// A range of ops that needs a storage on the device.
#[derive(Clone, Debug)]
pub(crate) struct Use {
    pub ops: Range<usize>,
    pub may_write: bool,
}

impl Use {
    pub fn read(op: usize) -> Self {
        Self {
            ops: op..op + 1,
            may_write: false,
        }
    }

    fn hold(first: OpIdx, last: OpIdx) -> Self {
        Self {
            ops: first.index()..last.index() + 1,
            may_write: true,
        }
    }

    /// Uses go in order of time, and a hold comes before a read by its first op.
    pub fn order(&self) -> (usize, bool) {
        (self.ops.start, !self.may_write)
    }
}

/// Each storage's uses, in order. One that cannot move counts as held for its whole life.
pub(crate) fn find_uses(trace: &Trace) -> Lists<Use> {
    let mut uses = Vec::new();
    for (index, storage) in trace.storages().iter().enumerate() {
        let id = StorageId::new(index);
        if !storage.movable {
            uses.push((index, Use::hold(trace.created_by(id), trace.dies_after(id))));
        }
        uses.extend((storage.held.iter()).map(|hold| (index, Use::hold(hold.first, hold.last))));
    }
    for (index, op) in trace.ops().iter().enumerate() {
        uses.extend((op.reads.iter()).map(|storage| (storage.index(), Use::read(index))));
    }
    let mut uses = Lists::group(trace.storages().len(), uses);
    uses.sort_each_by_key(Use::order);
    uses
}

/// One stay of a storage in memory: from its creation or a rerun, to its end or a drop.
pub(crate) struct Incarnation {
    pub storage: StorageId,
    pub bytes: Bytes,
    pub ops: Range<usize>,
    /// A drop, unlike a death, leaves a host copy in place.
    pub ends_in_drop: bool,
}

impl Incarnation {
    /// A storage's life as the trace has it.
    pub fn original(trace: &Trace, storage: StorageId) -> Self {
        Self {
            storage,
            bytes: trace.bytes(storage),
            ops: trace.created_by(storage).index()..trace.dies_after(storage).index() + 1,
            ends_in_drop: false,
        }
    }

    /// Appends the gaps between `uses`, which must be in order and within this incarnation.
    pub fn push_gaps(&self, uses: &[Use], gaps: &mut Vec<Gap>) {
        if self.bytes == Bytes::ZERO {
            return;
        }
        let Range {
            start: born,
            end: gone,
        } = self.ops;
        let mut gap = Gap {
            storage: self.storage,
            bytes: self.bytes,
            start: born + 1,
            end: gone,
            settled: born + 1,
            ends_in_use: false,
            host_copy_survives: false,
        };
        for Use { ops, may_write } in uses {
            if gap.start < ops.start {
                gaps.push(Gap {
                    end: ops.start,
                    ends_in_use: true,
                    host_copy_survives: !may_write && (ops.end < gone || self.ends_in_drop),
                    ..gap
                });
            }
            gap.start = gap.start.max(ops.end);
            if *may_write {
                gap.settled = gap.settled.max(ops.end);
            }
        }
        if gap.start < gone {
            gaps.push(gap);
        }
    }
}

/// Every gap of every storage that is worth moving, by storage and then in order of time.
pub(crate) fn find_gaps(trace: &Trace, uses: &Lists<Use>) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for index in 0..trace.storages().len() {
        Incarnation::original(trace, StorageId::new(index)).push_gaps(&uses[index], &mut gaps);
    }
    gaps
}
