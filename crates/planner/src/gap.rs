//! The stretches of a step during which a storage could be off the device.

use std::ops::Range;

use ebbtide_ir::{Bytes, OpIdx, StorageId, Trace};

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

/// Every gap of every storage that is worth moving, by storage and then in order of time.
pub(crate) fn find_gaps(trace: &Trace) -> Vec<Gap> {
    let mut reads = vec![Vec::new(); trace.storages().len()];
    for (index, op) in trace.ops().iter().enumerate() {
        for storage in &op.reads {
            reads[storage.index()].push(OpIdx::new(index));
        }
    }
    let (mut gaps, mut uses) = (Vec::new(), Vec::new());
    for (index, (storage, reads)) in trace.storages().iter().zip(reads).enumerate() {
        if !storage.movable || storage.bytes == Bytes::ZERO {
            continue;
        }
        let id = StorageId::new(index);
        let holds = (storage.held.iter()).map(|hold| Use::new(hold.first, hold.last, true));
        uses.extend(holds.chain(reads.into_iter().map(|op| Use::new(op, op, false))));
        // Stable, so that a hold comes before a read by its first op.
        uses.sort_by_key(|usage| usage.ops.start);

        let (born, gone) = (
            trace.created_by(id).index(),
            trace.dies_after(id).index() + 1,
        );
        let mut gap = Gap {
            storage: id,
            bytes: storage.bytes,
            start: born + 1,
            end: gone,
            settled: born + 1,
            ends_in_use: false,
            host_copy_survives: false,
        };
        for Use { ops, may_write } in uses.drain(..) {
            if gap.start < ops.start {
                gaps.push(Gap {
                    end: ops.start,
                    ends_in_use: true,
                    host_copy_survives: !may_write && ops.end < gone,
                    ..gap
                });
            }
            gap.start = gap.start.max(ops.end);
            if may_write {
                gap.settled = ops.end;
            }
        }
        if gap.start < gone {
            gaps.push(gap);
        }
    }
    gaps
}

/// A read or a hold.
struct Use {
    ops: Range<usize>,
    may_write: bool,
}

impl Use {
    fn new(first: OpIdx, last: OpIdx, may_write: bool) -> Self {
        let ops = first.index()..last.index() + 1;
        Self { ops, may_write }
    }
}
