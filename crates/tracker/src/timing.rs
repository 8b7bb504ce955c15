//! Takes the noise out of one step's op times, so that plans do not chase it.

use std::hash::BuildHasher;

use ebbtide_ir::StorageRef;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// With fewer, there is no telling which is the odd one out.
const FEWEST_ALIKE: usize = 3;

/// A time that a trace accepts: finite, and not negative.
pub(crate) fn usable(seconds: f64) -> f64 {
    if seconds.is_finite() {
        seconds.max(0.0)
    } else {
        0.0
    }
}

/// Ops with the same name and operands of the same sizes, between ops of which that holds too.
/// An op's time runs until the next starts, so its neighbours are part of what it is.
#[derive(Default)]
pub(crate) struct Likeness(Vec<u64>);

impl Likeness {
    pub(crate) fn begin_op(&mut self, name: &str, inputs: &[StorageRef]) {
        self.0.push(FxBuildHasher.hash_one(name));
        self.add_operands(inputs.iter());
    }

    pub(crate) fn add_operands<'a>(&mut self, operands: impl Iterator<Item = &'a StorageRef>) {
        if let Some(hash) = self.0.last_mut() {
            operands.for_each(|operand| *hash = FxBuildHasher.hash_one((*hash, operand.bytes)));
        }
    }

    /// Gives each op the median time of its like: first calls and interruptions are not its cost.
    pub(crate) fn steady(&self, measured: &[f64]) -> Vec<f64> {
        let measured = measured.iter().copied().take(self.0.len());
        let mut seconds: Vec<_> = measured.map(usable).collect();
        let mut alike = FxHashMap::<_, Vec<usize>>::default();
        for op in 0..seconds.len() {
            let neighbourhood = &self.0[op.saturating_sub(1)..(op + 2).min(self.0.len())];
            alike.entry(neighbourhood).or_default().push(op);
        }
        for mut ops in alike.into_values().filter(|ops| ops.len() >= FEWEST_ALIKE) {
            ops.sort_by(|&a, &b| seconds[a].total_cmp(&seconds[b]));
            let median = seconds[ops[ops.len() / 2]];
            ops.into_iter().for_each(|op| seconds[op] = median);
        }
        seconds
    }
}
