//! Proposes reruns by raising the price of memory until the step fits.

use std::ops::Range;

use ebbtide_ir::{Bytes, StorageId};

use super::expand::expand;
use super::search::{Estimate, Judge};
use super::{Recipes, Selection, blocks};
use crate::cut::{Role, Tradeoff};
use crate::occupancy::Occupancy;

/// Rung `n` is the cheapest choice at the price `2^(n / RUNGS_PER_DOUBLING)` times the lowest.
const RUNGS_PER_DOUBLING: usize = 8;
const STRIDE: usize = 2 * RUNGS_PER_DOUBLING;
const TOP: usize = 7 * STRIDE;
/// The lowest price, as a share of the typical one.
const LOWEST: f64 = 1.0 / 64.0;

/// A storage with more readers than this, such as a mask, does not make them one change.
const MOST_LINKED_READERS: usize = 8;

/// Ever leaner choices, under one limit on the length of a chain.
pub(super) struct Ladder<'a> {
    recipes: &'a Recipes<'a>,
    tradeoff: Tradeoff,
    /// Each is solved when it is first needed.
    rungs: Vec<Option<Selection>>,
}

/// Connected ops on which the selection in hand and a rung differ: part of a layer, as a rule.
struct Change {
    ops: Vec<usize>,
    seconds_per_byte: f64,
    freed: Bytes,
    freed_during: Range<usize>,
}

impl<'a> Ladder<'a> {
    pub fn new(recipes: &'a Recipes, chain_limit: Bytes) -> Self {
        let walls = blocks::walls(recipes, chain_limit);
        let role = |storage: StorageId| recipes.roles[storage.index()];
        let may_rerun = |op: usize| recipes.is_candidate[op] && !walls[op];
        Self {
            recipes,
            tradeoff: Tradeoff::new(recipes.trace, 0..walls.len(), role, may_rerun),
            rungs: vec![None; TOP + 1],
        }
    }

    pub fn into_rungs(self) -> impl Iterator<Item = Selection> {
        self.rungs.into_iter().flatten()
    }

    /// The selection with the best estimate on a link of this speed.
    pub fn climb(&mut self, judge: &Judge, bytes_per_second: f64) -> Selection {
        let assess = |selection: Selection| {
            let workload = expand(self.recipes, &selection).workload;
            (judge.estimate(&workload, bytes_per_second), selection)
        };
        let mut current = assess(vec![false; self.recipes.plain.op_count()]);
        let mut best = (current.0.score, current.1.clone());
        // Long strides while they fall short, then halved ones around the rung that is enough.
        let (mut rung, mut stride, mut is_narrowing) = (0, STRIDE, false);
        while !current.0.fits() && rung + stride <= TOP {
            let next = match self.step(&current.0, &current.1, rung + stride) {
                Some(selection) => Some(assess(selection)),
                None => None,
            };
            if let Some((estimate, selection)) = &next
                && estimate.score < best.0
            {
                best = (estimate.score, selection.clone());
            }
            let is_too_far = next
                .as_ref()
                .is_some_and(|(estimate, _)| estimate.fits() || estimate.score > current.0.score);
            if is_too_far && stride > 1 {
                (stride, is_narrowing) = (stride / 2, true);
                continue;
            }
            current = next.unwrap_or(current);
            if best.0.is_out_of_reach_of(&current.0) {
                break;
            }
            rung += stride;
            stride = match is_narrowing && stride > 1 {
                true => stride / 2,
                false => {
                    is_narrowing = false;
                    1 << (rung | STRIDE).trailing_zeros()
                }
            };
        }
        best.1
    }

    /// Takes over a rung's changes, cheapest first, where they relieve an op that is still short.
    fn step(&mut self, estimate: &Estimate, current: &Selection, rung: usize) -> Option<Selection> {
        let target = self.rungs[rung].get_or_insert_with(|| {
            let doublings = rung as f64 / RUNGS_PER_DOUBLING as f64;
            let price = self.tradeoff.typical_price() * LOWEST * doublings.exp2();
            let mut selection = vec![false; current.len()];
            (self.tradeoff.solve(price).ops.iter()).for_each(|&op| selection[op] = true);
            selection
        });
        let mut changes = changes(self.recipes, current, target);
        changes.sort_by(|a, b| a.seconds_per_byte.total_cmp(&b.seconds_per_byte));
        let mut short = Occupancy::new(&estimate.shortfall, Bytes::ZERO);
        let mut next = None;
        for change in changes {
            if short
                .first_full(change.freed_during.clone(), Bytes::ZERO)
                .is_some()
            {
                short.free(change.freed_during, change.freed);
                let next = next.get_or_insert_with(|| current.clone());
                change.ops.iter().for_each(|&op| next[op] = target[op]);
            }
        }
        next
    }
}

fn changes(recipes: &Recipes, current: &Selection, target: &Selection) -> Vec<Change> {
    let trace = recipes.trace;
    let placement = super::expand::place(recipes, target).0;
    let mut is_pending: Vec<_> = current.iter().zip(target).map(|(a, b)| a != b).collect();
    let mut is_counted = vec![false; trace.storages().len()];
    let is_stored = |storage: StorageId, selection: &Selection| {
        let is_read = || (recipes.readers[storage.index()].iter()).any(|&reader| selection[reader]);
        !selection[recipes.producer(storage)]
            && (recipes.roles[storage.index()] == Role::Wanted || is_read())
    };

    let mut changes = Vec::new();
    for &first in &recipes.candidates {
        if !std::mem::take(&mut is_pending[first]) {
            continue;
        }
        let (mut ops, mut visited) = (vec![first], 0);
        let (mut seconds, mut freed) = (0.0, 0_i64);
        let (mut from, mut until) = (first + 1, 0);
        while let Some(&index) = ops.get(visited) {
            visited += 1;
            let op = &trace.ops()[index];
            seconds += op.rerun_seconds() * if target[index] { 1.0 } else { -1.0 };
            until = until.max(placement[index].unwrap_or(0) as usize);
            let inputs = op.reads.iter().map(|input| (input, Role::Ingredient));
            let results = op.creates.iter().map(|result| (result, Role::Wanted));
            for (&storage, counts) in inputs.chain(results) {
                let (role, readers) = (
                    recipes.roles[storage.index()],
                    &recipes.readers[storage.index()],
                );
                let is_linked = role == Role::Ingredient && readers.len() <= MOST_LINKED_READERS;
                if !(is_linked || role == Role::Wanted && counts == role)
                    || std::mem::replace(&mut is_counted[storage.index()], true)
                {
                    continue;
                }
                let change =
                    i64::from(is_stored(storage, current)) - i64::from(is_stored(storage, target));
                freed += change * trace.bytes(storage).0 as i64;
                if let Some(gap) = &recipes.drop_gaps[storage.index()] {
                    from = from.max(gap.start);
                }
                if is_linked {
                    let linked = readers.iter().copied().chain([recipes.producer(storage)]);
                    ops.extend(linked.filter(|&op| std::mem::take(&mut is_pending[op])));
                }
            }
        }
        if freed > 0 {
            changes.push(Change {
                ops,
                seconds_per_byte: seconds / freed as f64 * (1.0 + 1e-6 * scatter(first)),
                freed: Bytes(freed as u64),
                freed_during: from..until.max(from),
            });
        }
    }
    changes
}

/// A number in `0..1` that spreads ties evenly over the layers, so that the link always has work.
fn scatter(op: usize) -> f64 {
    (op as f64 * std::f64::consts::GOLDEN_RATIO).fract()
}
