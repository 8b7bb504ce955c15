//! The time that getting past one op must add, whatever the plan.

use std::ops::Range;

use ebbtide_ir::{Bytes, Limits, OpIdx, StorageId, Trace};
use rustc_hash::FxHashSet;

use crate::cut::{Choice, Role, Tradeoff};
use crate::host;
use crate::workload::Workload;

const MAX_PRICES: usize = 16;

/// The least time that reruns and stalls add within `span`, given the memory at its op `at`.
///
/// Only storages that begin and end within the span count, so the results for spans that do not
/// overlap may be added.
pub(super) fn added_seconds(
    trace: &Trace,
    plain: &Workload,
    limits: &Limits,
    span: Range<usize>,
    at: usize,
) -> f64 {
    let (mut idle, mut never_loaded) = (Bytes::ZERO, Bytes::ZERO);
    let mut wanted = FxHashSet::default();
    for gap in plain.gaps.iter().filter(|gap| gap.ops().contains(&at)) {
        idle += gap.bytes;
        let is_due = span.end == plain.op_count() || gap.ends_in_use && gap.end < span.end;
        if is_due && trace.created_by(gap.storage).index() >= span.start {
            wanted.insert(gap.storage);
            if !gap.ends_in_use {
                never_loaded += gap.bytes;
            }
        }
    }
    let role = |storage: StorageId| match trace.dies_after(storage).index() < at {
        true => Role::Ingredient,
        false if wanted.contains(&storage) => Role::Wanted,
        false => Role::Given,
    };
    let may_rerun = |op| trace.is_rerunnable(OpIdx::new(op));
    let moment = Moment {
        room: limits.budget.saturating_sub(plain.used[at] - idle).0 as f64,
        never_loaded: never_loaded.0 as f64,
        host_cap: host::cap(limits).0 as f64,
        speed: limits.link_bytes_per_second,
        seconds_before: plain.seconds[span.start..at].iter().sum(),
        seconds_after: plain.seconds[at + 1..span.end].iter().sum(),
    };
    moment.least_added(&Tradeoff::new(trace, span.start..at, role, may_rerun))
}

struct Moment {
    /// Device memory beside what the op pins.
    room: f64,
    never_loaded: f64,
    host_cap: f64,
    speed: f64,
    seconds_before: f64,
    seconds_after: f64,
}

impl Moment {
    /// Each price that is tried rules out more, so the result is valid whenever this stops.
    fn least_added(&self, tradeoff: &Tradeoff) -> f64 {
        let mut choices = vec![tradeoff.store_all()];
        loop {
            let most = choices[0].stored.min(self.room + self.host_cap);
            let (stored, added) = minimize(0.0..most, |stored| self.added(&choices, stored));
            let leaner = choices.partition_point(|choice| choice.stored > stored + 0.5);
            if leaner == 0 || choices.len() > MAX_PRICES {
                return added;
            }
            let fuller = &choices[leaner - 1];
            let price = match choices.get(leaner) {
                Some(leaner) => fuller.break_even(leaner),
                None => (4.0 * fuller.price).max(tradeoff.typical_price() / 4.0),
            };
            let is_known = |choice: &Choice| (choice.price - price).abs() <= 1e-3 * price;
            if !price.is_finite() || choices.iter().any(is_known) {
                return added;
            }
            choices.insert(leaner, tradeoff.solve(price));
        }
    }

    /// The least that a plan adds if it has `stored` bytes on the device or the host. Convex.
    fn added(&self, choices: &[Choice], stored: f64) -> f64 {
        let reruns = (choices.iter())
            .map(|choice| choice.least_total - choice.price * stored)
            .fold(0.0, f64::max);
        let offloaded = stored - self.room;
        let late_saves = offloaded / self.speed - self.seconds_before;
        let late_loads = (offloaded - self.never_loaded) / self.speed - self.seconds_after;
        // Loads can hide behind the reruns.
        late_saves.max(0.0) + reruns.max(late_loads)
    }
}

/// The rightmost point at which a convex function is least, and its value there.
fn minimize(mut range: Range<f64>, function: impl Fn(f64) -> f64) -> (f64, f64) {
    // Enough to narrow any range to neighbouring floats.
    for _ in 0..100 {
        let third = (range.end - range.start) / 3.0;
        match function(range.start + third) < function(range.end - third) {
            true => range.end -= third,
            false => range.start += third,
        }
    }
    (range.end, function(range.start).min(function(range.end)))
}
