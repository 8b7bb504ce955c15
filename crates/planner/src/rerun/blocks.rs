//! Finds where chains of reruns should stop. A trace does not mark its layers.

use ebbtide_ir::{Bytes, StorageId};

use super::Recipes;
use crate::cut::Role;

/// The ops that must not be rerun, if no chain is to restore much more than `limit` at once.
///
/// The forward ops are split into blocks at the places that the fewest bytes cross, which in a
/// residual network are the ends of layers. An op whose result a later block reads is a wall.
pub(super) fn walls(recipes: &Recipes, limit: Bytes) -> Vec<bool> {
    let op_count = recipes.plain.op_count();
    let spans: Vec<_> = forward_spans(recipes).collect();
    let mut changes = vec![(Bytes::ZERO, Bytes::ZERO); op_count];
    for &(producer, last_reader, bytes) in &spans {
        changes[producer].0 += bytes;
        changes[last_reader].1 += bytes;
    }

    let mut ends = Vec::new();
    let (mut crossing, mut total, mut block_start) = (Bytes::ZERO, Bytes::ZERO, Bytes::ZERO);
    // The narrowest place since the block was half full: its width, its op, and the total there.
    let mut narrowest: Option<(Bytes, usize, Bytes)> = None;
    for (op, (added, removed)) in changes.into_iter().enumerate() {
        crossing = crossing + added - removed;
        if recipes.is_candidate[op] {
            total += recipes.wanted_bytes(op);
        }
        if total - block_start > limit
            && let Some((_, end, total_there)) = narrowest.take()
        {
            ends.push(end);
            block_start = total_there;
        }
        if 2 * (total - block_start).0 > limit.0
            && narrowest.is_none_or(|(width, ..)| crossing <= width)
        {
            narrowest = Some((crossing, op, total));
        }
    }

    let mut walls = vec![false; op_count];
    for (producer, last_reader, _) in spans {
        let end = ends.get(ends.partition_point(|&end| end < producer));
        walls[producer] |= end.is_some_and(|&end| end < last_reader);
    }
    walls
}

/// For each storage through which a chain can pass: its op, its last reader and its size.
fn forward_spans<'a>(recipes: &'a Recipes) -> impl Iterator<Item = (usize, usize, Bytes)> + 'a {
    let chained = (0..recipes.roles.len()).filter(|&index| recipes.roles[index] != Role::Given);
    chained.map(StorageId::new).filter_map(|storage| {
        let last_reader = *recipes.readers[storage.index()].last()?;
        Some((
            recipes.producer(storage),
            last_reader,
            recipes.trace.bytes(storage),
        ))
    })
}
