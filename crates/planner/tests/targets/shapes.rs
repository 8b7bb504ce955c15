//! Turns an idealised trace into the shapes that a session records.

use ebbtide_ir::{Bytes, Hold, OpIdx, Storage, StorageId, Trace};
use fastrand::Rng;

/// Temporaries and small storages stay put, and the program holds a saved storage until its last
/// use in forward and during each use in backward.
pub fn as_recorded(trace: &Trace) -> Trace {
    let mut storages = trace.storages().to_vec();
    for (index, op) in trace.ops().iter().enumerate() {
        let at = OpIdx::new(index);
        for id in op.reads.iter().chain(&op.creates) {
            let storage = &mut storages[id.index()];
            match storage.held.last_mut() {
                Some(hold) if index < trace.backward_from() => hold.last = at,
                _ => storage.held.push(Hold {
                    first: at,
                    last: at,
                }),
            }
            storage.movable = storage.held[0].first.index() < trace.backward_from()
                && index >= trace.backward_from()
                && storage.bytes >= Bytes(1 << 16);
        }
    }
    for storage in storages.iter_mut().filter(|storage| !storage.movable) {
        storage.held.clear();
    }
    Trace::new(storages, trace.ops().to_vec(), trace.backward_from()).unwrap()
}

/// Adds noisy times, scratch, rerun overheads, ops with no recipe, and holds that linger.
pub fn roughened(recorded: &Trace, share_rerunnable: f64) -> Trace {
    let (mut rng, backward_from) = (Rng::with_seed(1), recorded.backward_from());
    let (mut storages, mut ops) = (recorded.storages().to_vec(), recorded.ops().to_vec());
    for (index, op) in ops.iter_mut().enumerate() {
        let created: Bytes = op.creates.iter().map(|&id| recorded.bytes(id)).sum();
        op.seconds *= 0.7 + 0.6 * rng.f64();
        op.rerun_overhead_seconds = 2e-6 + 0.1 * op.seconds;
        op.scratch_bytes = Bytes(if rng.bool() { created.0 / 4 } else { 0 });
        op.rerunnable = Some(index < backward_from && rng.f64() < share_rerunnable);
    }
    for hold in storages
        .iter_mut()
        .filter_map(|storage| storage.held.first_mut())
    {
        hold.last = OpIdx::new((hold.last.index() + rng.usize(0..6)).min(backward_from - 1));
    }
    Trace::new(storages, ops, backward_from).unwrap()
}

/// Runs `passes` copies of a step, with `in_flight` forward passes ahead of each backward pass.
/// One in flight is gradient accumulation, and more is a pipeline stage.
pub fn repeated(step: &Trace, passes: usize, in_flight: usize) -> Trace {
    let (forward, backward) = (
        0..step.backward_from(),
        step.backward_from()..step.ops().len(),
    );
    let mut order = Vec::new();
    for turn in 0..passes + in_flight - 1 {
        if turn < passes {
            order.extend(forward.clone().map(|op| (turn, op)));
        }
        if let Some(pass) = (turn + 1).checked_sub(in_flight) {
            order.extend(backward.clone().map(|op| (pass, op)));
        }
    }

    let mut positions = vec![vec![OpIdx(0); step.ops().len()]; passes];
    let mut ops = Vec::new();
    for (pass, index) in order {
        positions[pass][index] = OpIdx::new(ops.len());
        let mut op = step.ops()[index].clone();
        let renamed = |id: &StorageId| StorageId::new(pass * step.storages().len() + id.index());
        op.reads = op.reads.iter().map(renamed).collect();
        op.creates = op.creates.iter().map(renamed).collect();
        op.rerunnable = Some(step.is_rerunnable(OpIdx::new(index)));
        ops.push(op);
    }
    let moved = |storage: &Storage, positions: &[OpIdx]| {
        let mut storage = storage.clone();
        for hold in &mut storage.held {
            (hold.first, hold.last) = (positions[hold.first.index()], positions[hold.last.index()]);
        }
        storage.freed_after = storage.freed_after.map(|op| positions[op.index()]);
        storage
    };
    let storages = (positions.iter()).flat_map(|positions| {
        step.storages()
            .iter()
            .map(|storage| moved(storage, positions))
    });
    Trace::new(storages.collect(), ops, in_flight * step.backward_from()).unwrap()
}

/// The forward pass alone, as when a graph outlives its step: what was saved stays to the end.
pub fn without_backward(recorded: &Trace) -> Trace {
    let ops = recorded.ops()[..recorded.backward_from()].to_vec();
    let created = ops.iter().map(|op| op.creates.len()).sum();
    let mut storages = recorded.storages()[..created].to_vec();
    for storage in storages.iter_mut().filter(|storage| storage.movable) {
        storage.held.truncate(1);
        storage.freed_after = Some(OpIdx::new(ops.len() - 1));
    }
    Trace::new(storages, ops, recorded.backward_from()).unwrap()
}
