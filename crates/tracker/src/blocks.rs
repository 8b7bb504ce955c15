//! Turns calls of blocks into ops that a plan may rerun.
//!
//! A call is recorded as an op that reads the block's inputs and makes nothing, followed by the
//! ops inside it. Folding hands it some of what those ops save: then it creates these storages,
//! and running it again costs as much as all those ops. Planners need know nothing more.

use std::ops::RangeInclusive;

use ebbtide_ir::{Bytes, Guide, OpIdx, StorageId, Trace};

use crate::RerunCosts;

/// An estimate for entering a block again and for the copies of its state.
const CALL_SECONDS: f64 = 300e-6;

/// A call that can be made again.
pub(crate) struct Block {
    /// Its own op, then those inside it.
    pub(crate) ops: RangeInclusive<usize>,
    /// A rerun works on copies of its inputs.
    pub(crate) input_bytes: Bytes,
    /// What it made and saved, apart from what it returned.
    pub(crate) saves: Vec<StorageId>,
}

/// Which of a block's saves come back by a rerun of the whole block.
#[derive(Clone, Copy, PartialEq)]
enum Share {
    /// Those that no op can make again. A plan that wants the others too pays for them twice.
    Rest,
    All,
}

/// The distinct ways to see a step, with the one that leaves a plan most choices first.
pub(crate) fn views(
    unfolded: (Trace, Guide),
    blocks: &[Block],
    costs: RerunCosts,
) -> Vec<(Trace, Guide)> {
    if blocks.is_empty() {
        return vec![unfolded];
    }
    let folded = [Share::Rest, Share::All].map(|share| fold(&unfolded, blocks, share, costs));
    let mut views = Vec::new();
    for view in folded.into_iter().chain([unfolded]) {
        if !views.contains(&view) {
            views.push(view);
        }
    }
    views
}

fn fold(
    (trace, guide): &(Trace, Guide),
    blocks: &[Block],
    share: Share,
    costs: RerunCosts,
) -> (Trace, Guide) {
    let (mut storages, mut ops) = (trace.storages().to_vec(), trace.ops().to_vec());
    let (mut guide, mut levels) = (guide.clone(), trace.unmanaged_profile());
    for block in blocks {
        let [first, last] = [block.ops.start(), block.ops.end()].map(|&op| OpIdx::new(op));
        let is_result = |&id: &StorageId| {
            trace.created_by(id) >= first
                && trace.dies_after(id) > last
                && trace.recipe_ends_at(id).is_none_or(|end| end > last)
                && (share == Share::All || !trace.is_rerunnable(trace.created_by(id)))
        };
        let results: Vec<_> = block.saves.iter().copied().filter(is_result).collect();
        if results.is_empty() {
            continue;
        }
        for &id in &results {
            let maker = trace.created_by(id).index();
            ops[maker].creates.retain(|created| *created != id);
            (ops[maker].rerunnable, ops[maker].rerun_overhead_seconds) = (Some(false), 0.0);
            for output in &mut guide.ops[maker].outputs {
                output.take_if(|output| *output == id);
            }
            // Until the call has returned, nobody knows whether it can be made again.
            let hold = &mut storages[id.index()].held[0];
            (hold.first, hold.last) = (first, hold.last.max(last));
        }
        let inner_seconds: f64 = (ops[block.ops.clone()].iter().skip(1))
            .map(|op| op.seconds)
            .sum();
        let checks = costs.of(results.iter().map(|id| &storages[id.index()]));
        let op = &mut ops[first.index()];
        op.creates.extend_from_slice(&results);
        (op.rerunnable, op.rerun_overhead_seconds) =
            (Some(true), CALL_SECONDS + inner_seconds + checks);
        guide.ops[first.index()].outputs = results.into_iter().map(Some).collect();
        let highest = levels[block.ops.clone()].iter().copied().max();
        levels[first.index()] = highest.unwrap_or_default() + block.input_bytes;
    }
    let trace = crate::recorder::with_levels(storages, ops, trace.backward_from(), levels);
    (trace, guide)
}
