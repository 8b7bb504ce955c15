//! What replay expects to see, so that it can tell where in the trace a step is.

use smallvec::SmallVec;

use crate::{Bytes, StorageId};

/// The landmarks of a traced step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guide {
    /// One per op of the trace.
    pub ops: Vec<OpGuide>,
    /// Every save and use, in order. Op numbers shift between steps; these do not.
    pub anchors: Vec<Anchor>,
}

/// What replay expects of one op.
#[derive(Clone, Debug, PartialEq)]
pub struct OpGuide {
    /// The op's name.
    pub name: String,
    /// The storage of each output: `None` for one that the trace does not hold.
    pub outputs: SmallVec<[Option<StorageId>; 2]>,
}

/// A save or a use, and where among the ops it happened.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Anchor {
    /// What happened.
    pub kind: AnchorKind,
    /// To which storage: `None` for one that the trace does not hold, such as a frozen weight.
    pub storage: Option<StorageId>,
    /// How many ops had begun by then.
    pub ops_begun: usize,
}

/// The two events that anchor replay's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnchorKind {
    /// A storage of this size was saved for backward.
    Save(Bytes),
    /// A saved storage was used.
    Use,
}
