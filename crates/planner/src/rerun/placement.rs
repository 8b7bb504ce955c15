//! Places each rerun just before the first op that needs it, and works out the memory that follows.

use ebbtide_ir::{Bytes, OpIdx, StorageId};

use super::{Recipes, Selection};
use crate::gap::{Incarnation, Use};
use crate::workload::Workload;

/// The reruns of a selection that something needs.
#[derive(Clone)]
pub(super) struct Placement {
    /// For each op that is rerun, the op before which that happens.
    pub before: Vec<Option<u32>>,
    /// The same, from the last op to the first, each named by a result that it restores.
    reruns: Vec<(usize, StorageId)>,
    pub seconds: f64,
}

impl Placement {
    pub fn selection(&self) -> Selection {
        self.before.iter().map(Option::is_some).collect()
    }

    pub fn workload(&self, recipes: &Recipes) -> Workload {
        let mut reruns: Vec<_> = self.reruns.iter().rev().copied().collect();
        reruns.sort_by_key(|&(at, _)| at);
        let mut books = Books {
            recipes,
            placement: &self.before,
            freed_by_op: recipes.freed.clone(),
            freed_by_rerun: vec![Bytes::ZERO; self.before.len()],
            uses: Vec::new(),
            workload: Workload {
                gaps: Vec::with_capacity(2 * recipes.plain.gaps.len()),
                reruns,
                rerun_seconds: self.seconds,
                ..Workload::default()
            },
        };
        books.follow_storages();
        books.add_up()
    }
}

/// Goes from the last op to the first, since a rerun is due when the first of its readers is.
pub(super) fn place(recipes: &Recipes, selected: &[bool]) -> Placement {
    let trace = recipes.trace;
    let mut placement = vec![None; selected.len()];
    let (mut reruns, mut seconds) = (Vec::new(), 0.0);
    for &op in recipes.candidates.iter().rev().filter(|&&op| selected[op]) {
        let results = &trace.ops()[op].creates;
        let due = |result: StorageId| {
            let gap = recipes.drop_gaps[result.index()].as_ref();
            let absent_from = gap.map_or(trace.dies_after(result).index() + 1, |gap| gap.start);
            let reads = rerun_reads(recipes, &placement, result).map(|(at, _)| at);
            (reads.filter(|&at| at >= absent_from))
                .chain(gap.map(|gap| gap.end))
                .min()
        };
        let Some(first_due) = results.iter().filter_map(|&result| due(result)).min() else {
            continue;
        };
        let recipe_ends = results
            .iter()
            .filter_map(|&result| trace.recipe_ends_at(result));
        let at = recipe_ends.map(OpIdx::index).fold(first_due, usize::min);
        let is_restored = |&&result: &&StorageId| {
            is_absent(recipes, result, at) && (results.len() == 1 || due(result).is_some())
        };
        if let Some(&result) = results.iter().find(is_restored) {
            placement[op] = Some(at as u32);
            reruns.push((at, result));
            seconds += trace.ops()[op].rerun_seconds();
        }
    }
    Placement {
        before: placement,
        reruns,
        seconds,
    }
}

/// The reruns that read a storage: the op before which each runs, and the op that it repeats.
fn rerun_reads<'a>(
    recipes: &'a Recipes,
    placement: &'a [Option<u32>],
    storage: StorageId,
) -> impl Iterator<Item = (usize, usize)> + 'a {
    let readers = recipes.readers[storage.index()].iter();
    readers.filter_map(|&reader| Some((placement[reader]? as usize, reader)))
}

/// Whether a rerun before op `at` finds the storage dead, or could find it dropped.
fn is_absent(recipes: &Recipes, storage: StorageId, at: usize) -> bool {
    match &recipes.drop_gaps[storage.index()] {
        Some(gap) => gap.start < at,
        None => recipes.trace.dies_after(storage).index() < at,
    }
}

struct Books<'a> {
    recipes: &'a Recipes<'a>,
    placement: &'a [Option<u32>],
    freed_by_op: Vec<Bytes>,
    freed_by_rerun: Vec<Bytes>,
    /// Those of the storage in hand, by ops and by reruns.
    uses: Vec<Use>,
    workload: Workload,
}

impl Books<'_> {
    fn follow_storages(&mut self) {
        let Recipes { trace, gaps, .. } = self.recipes;
        let mut is_touched = vec![false; trace.storages().len()];
        for &(_, result) in &self.workload.reruns {
            let op = &trace.ops()[self.recipes.producer(result)];
            for operand in op.reads.iter().chain(&op.creates) {
                is_touched[operand.index()] = true;
            }
        }
        let mut copied = 0;
        for index in (0..is_touched.len()).filter(|&index| is_touched[index]) {
            self.workload.gaps.extend(gaps.span(copied..index));
            self.follow(StorageId::new(index));
            copied = index + 1;
        }
        self.workload
            .gaps
            .extend(gaps.span(copied..is_touched.len()));
    }

    /// Notes when a storage that reruns touch is freed, and finds its gaps.
    fn follow(&mut self, storage: StorageId) {
        let recipes = self.recipes;
        let mut life = Incarnation::original(recipes.trace, storage);
        let (bytes, producer, gone) = (life.bytes, life.ops.start, life.ops.end);

        self.uses.clear();
        self.uses.extend_from_slice(&recipes.uses[storage.index()]);
        let mut last_read = None;
        for (at, reader) in rerun_reads(recipes, self.placement, storage) {
            self.uses.push(Use::read(at));
            last_read = last_read.max(Some((at, reader)));
        }
        if last_read.is_some() {
            self.uses.sort_unstable_by_key(Use::order);
        }
        let mut uses = self.uses.as_slice();

        let rerun_at = self.placement[producer].map(|at| at as usize);
        let restored_at = rerun_at.filter(|&at| is_absent(recipes, storage, at));
        if let Some(at) = restored_at {
            if let Some(gap) = &recipes.drop_gaps[storage.index()] {
                (life.ops.end, life.ends_in_drop) = (gap.start, true);
                self.freed_by_op[gap.start - 1] += bytes;
                self.workload.drops.push((gap.start - 1, storage));
            }
            let earlier;
            (earlier, uses) = uses.split_at(uses.partition_point(|usage| usage.ops.start < at));
            life.push_gaps(earlier, &mut self.workload.gaps);
            (life.ops, life.ends_in_drop) = (at..gone, false);
        }

        let is_revived = life.ops.is_empty();
        let late_read = last_read.filter(|&(at, _)| at >= gone);
        if let Some((at, reader)) = late_read {
            life.ops.end = at + 1;
            self.freed_by_rerun[reader] += bytes;
            if !is_revived {
                self.freed_by_op[gone - 1] -= bytes;
            }
        }
        // The rerun makes a copy that nothing reads.
        if rerun_at.is_some() && (restored_at.is_none() || is_revived && late_read.is_none()) {
            self.freed_by_rerun[producer] += bytes;
        }
        life.push_gaps(uses, &mut self.workload.gaps);
    }

    fn add_up(self) -> Workload {
        let (recipes, mut workload) = (self.recipes, self.workload);
        let ops = recipes.trace.ops();
        workload.seconds = recipes.plain.seconds.clone();
        workload.used.reserve(ops.len());
        let mut reruns = workload.reruns.iter().peekable();
        let mut live = Bytes::ZERO;
        for (index, op) in ops.iter().enumerate() {
            let mut most = Bytes::ZERO;
            while let Some(&(_, result)) = reruns.next_if(|&&(at, _)| at == index) {
                let rerun = recipes.producer(result);
                live += recipes.created[rerun];
                most = most.max(live + ops[rerun].scratch_bytes);
                live -= self.freed_by_rerun[rerun];
                workload.seconds[index] += ops[rerun].rerun_seconds();
            }
            live += recipes.created[index];
            workload.used.push(most.max(live + op.scratch_bytes));
            live -= self.freed_by_op[index];
        }
        workload
    }
}
