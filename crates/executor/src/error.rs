//! What can go wrong in a step.

use ebbtide_ir::OpIdx;
use ebbtide_planner::PlanError;
use ebbtide_residency::ResidencyError;

use crate::Warning;

/// A step's failure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ExecutorError {
    /// Sessions do not nest.
    #[error("an ebbtide session is already active on this thread; leave it before entering one")]
    ThreadIsBusy,
    /// A session runs one step at a time.
    #[error(
        "this ebbtide session is in a step on another thread; give each thread its own session"
    )]
    SessionIsBusy,
    /// The step is not the one that was traced.
    #[error(
        "the step departed from its trace: {0}; turn `strict` off to have such steps paged on demand"
    )]
    Departed(#[from] Departure),
    /// What is otherwise a warning, under `strict`.
    #[error(transparent)]
    Strict(Warning),
    /// A storage that is needed could not be brought back.
    #[error(transparent)]
    Residency(#[from] ResidencyError),
    /// The planner failed, or its schedule is unsafe.
    #[error(transparent)]
    Plan(#[from] PlanError),
}

/// The first way in which a step differed from its trace.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "the messages say what each variant and field is"
)]
pub enum Departure {
    #[error("{op} ({name}) makes {} ops, but the trace has {traced}", op.index() + 1)]
    OpBeyondTrace {
        op: OpIdx,
        name: String,
        traced: usize,
    },
    #[error("{op} ({name}) gave {actual} outputs, but {traced} in the trace")]
    OutputCount {
        op: OpIdx,
        name: String,
        traced: usize,
        actual: usize,
    },
    #[error("it saved a tensor where the trace, after {saves} saves, has no more or has a use")]
    ExtraSave { saves: u64 },
    #[error("after {saves} saves it saved or used another tensor than the trace does")]
    OtherTensor { saves: u64 },
    #[error("it ended with {missing} of the trace's saves and uses still to come")]
    EndedEarly { missing: usize },
}
