//! A step time that no plan without reruns can beat.

use ebbtide_ir::{Bytes, Limits, Trace};

use crate::gap::find_gaps;

/// A lower bound, in seconds, on the simulated time of any plan that only offloads.
///
/// Whatever exceeds the budget at an op must have been saved before that op starts. Unless it is
/// never needed again, it must also be loaded after the op ends. Compute hides only so much of
/// either, and a stall before one op is distinct from a stall after that op or any later one.
pub fn offload_bound(trace: &Trace, limits: &Limits) -> f64 {
    let copy_seconds = |bytes: Bytes| bytes.0 as f64 / limits.link_bytes_per_second;
    let total = trace.unmanaged_seconds();
    let (mut elapsed, mut save_stall, mut stall) = (0.0, 0.0_f64, 0.0_f64);
    let memory = trace.unmanaged_profile().into_iter().zip(unneeded(trace));
    for (op, (live, unneeded)) in trace.ops().iter().zip(memory) {
        let excess = live.saturating_sub(limits.budget);
        save_stall = save_stall.max(copy_seconds(excess) - elapsed);
        elapsed += op.seconds;
        let load_stall = copy_seconds(excess.saturating_sub(unneeded)) - (total - elapsed);
        stall = stall.max(save_stall + load_stall.max(0.0));
    }
    total + stall
}

/// The movable bytes at each op that are still alive, but past their last use.
fn unneeded(trace: &Trace) -> impl Iterator<Item = Bytes> {
    let mut changes = vec![(Bytes::ZERO, Bytes::ZERO); trace.ops().len() + 1];
    for gap in find_gaps(trace).iter().filter(|gap| !gap.ends_in_use) {
        changes[gap.start].0 += gap.bytes;
        changes[gap.end].1 += gap.bytes;
    }
    (changes.into_iter()).scan(Bytes::ZERO, |sum, (added, removed)| {
        *sum = *sum + added - removed;
        Some(*sum)
    })
}
