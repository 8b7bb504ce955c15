//! How much larger a step's tensors are than its trace's.

use ebbtide_ir::Bytes;

/// Scales are powers of this, so that a few plans serve every size.
const RUNG: f64 = 1.05;
/// About a thousandfold either way.
const FURTHEST_RUNG: f64 = 140.0;

/// The default is the traced size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Scale(i32);

impl Scale {
    /// The smallest scale that is at least `ratio`.
    pub(super) fn covering(ratio: f64) -> Self {
        Self(ratio.log(RUNG).ceil().clamp(-FURTHEST_RUNG, FURTHEST_RUNG) as i32)
    }

    /// A plan for one rung more is good enough, which stops a wavering estimate from thrashing.
    pub(super) fn serves(self, wanted: Self) -> bool {
        (wanted.0..=wanted.0 + 1).contains(&self.0)
    }

    pub(super) fn distance(self, other: Self) -> u32 {
        self.0.abs_diff(other.0)
    }

    pub(super) fn factor(self) -> f64 {
        RUNG.powi(self.0)
    }

    /// A size in the trace, as it is in the step.
    pub(super) fn apply(self, traced: Bytes) -> Bytes {
        Bytes((traced.0 as f64 * self.factor()) as u64)
    }

    /// A size in the step, as it would be in the trace.
    pub(super) fn undo(self, actual: Bytes) -> Bytes {
        Bytes((actual.0 as f64 / self.factor()) as u64)
    }
}
