//! The vocabulary that ebbtide's crates share. It knows nothing of tensors or devices.

mod event;
mod guide;
mod schedule;
mod trace;
mod units;

pub use event::{Event, StorageKey, StorageRef};
pub use guide::{Anchor, AnchorKind, Guide, OpGuide};
pub use schedule::{Action, ActionKind, Limits, OpActions, Phase, ResidencySchedule};
pub use trace::{Floor, Hold, Op, Storage, Trace, TraceError};
pub use units::{Bytes, OpIdx, StorageId};
