//! What a user learns about a step.

use ebbtide_ir::{Bytes, OpIdx};

/// Figures for the last step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes copied to the host tier.
    pub offloaded_bytes: u64,
    /// Bytes dropped and computed again.
    pub recomputed_bytes: u64,
    /// Bytes copied only to try a recipe. They count nowhere else.
    pub trial_bytes: u64,
    /// The most that counted against the budget at once.
    pub peak_resident_bytes: u64,
    /// What that would have been with no session.
    pub unmanaged_peak_bytes: u64,
    /// The lowest budget that the latest traced step can keep.
    pub floor_bytes: u64,
    /// The time that compute waited for copies.
    pub stall_seconds: f64,
    /// Whether the step followed a plan to its end.
    pub replayed: bool,
    /// How many times so far a plan has replaced an earlier one.
    pub replans: u64,
}

/// A promise that a step could not keep. Each kind is given once; its results are still right.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "the messages say what each variant and field is"
)]
pub enum Warning {
    #[error(
        "the budget of {budget} is below this step's floor of {floor}, set by {op} ({name}): its \
         operands and the tensors that the program still holds cannot move; raise the budget to \
         {} MiB or shrink the batch",
        floor.0.div_ceil(Bytes::mib(1).0)
    )]
    BelowFloor {
        budget: Bytes,
        floor: Bytes,
        op: OpIdx,
        name: String,
    },
    #[error(
        "a step peaked at {peak}, over its budget of {budget}, because no plan foresaw what it allocated; leave that much headroom"
    )]
    Overshoot { budget: Bytes, peak: Bytes },
    #[error("activations stay on the device, which may exceed the budget: {cause}")]
    CouldNotOffload { cause: String },
}
