//! A step whose reruns are decided, as the planning of its copies sees it.

use ebbtide_ir::{Bytes, StorageId, Trace};

use crate::gap::{Gap, find_gaps, find_uses};

/// A schedule can release nothing in the middle of a chain of reruns, so an op and the reruns
/// before it count as one op here.
#[derive(Clone, Default)]
pub(crate) struct Workload {
    pub seconds: Vec<f64>,
    /// The most memory in use during each op, if nothing is offloaded.
    pub used: Vec<Bytes>,
    pub gaps: Vec<Gap>,
    /// Storages to drop, each after an op.
    pub drops: Vec<(usize, StorageId)>,
    /// Storages to recompute, each before an op, in the order in which they run.
    pub reruns: Vec<(usize, StorageId)>,
    pub rerun_seconds: f64,
}

impl Workload {
    /// The step with no reruns.
    pub fn new(trace: &Trace) -> Self {
        Self {
            seconds: trace.ops().iter().map(|op| op.seconds).collect(),
            used: trace.unmanaged_profile(),
            gaps: find_gaps(trace, &find_uses(trace)),
            ..Self::default()
        }
    }

    pub fn op_count(&self) -> usize {
        self.used.len()
    }

    /// The bytes at each op that are in one of the gaps that `counts`.
    pub fn idle(&self, counts: impl Fn(&Gap) -> bool) -> Vec<Bytes> {
        let mut changes = vec![0_i64; self.op_count() + 1];
        for gap in self.gaps.iter().filter(|gap| counts(gap)) {
            changes[gap.start] += gap.bytes.0 as i64;
            changes[gap.end] -= gap.bytes.0 as i64;
        }
        changes.pop();
        let mut sum = 0;
        let running_sum = |change| {
            sum += change;
            Bytes(sum as u64)
        };
        changes.into_iter().map(running_sum).collect()
    }

    /// The first of the ops that use the most memory.
    pub fn peak_op(&self, ops: std::ops::Range<usize>) -> Option<usize> {
        ops.rev().max_by_key(|&op| self.used[op])
    }
}
