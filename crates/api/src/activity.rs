//! What a session is doing at this moment, for a thread that tells the user.

use ebbtide_ir::Bytes;

use crate::state::StateKeeper;
use crate::{DeviceId, OffloadSession};

/// It may be asked for on any thread, also while a step runs.
pub struct Activity {
    /// All that has been copied away so far.
    pub written: Bytes,
    /// The device that memory has had to leave, if any has.
    pub crowded_device: Option<DeviceId>,
    /// The ops that the running step has traced.
    pub traced_ops: usize,
    /// Whether the planner is running.
    pub is_planning: bool,
}

impl OffloadSession {
    /// What it is doing at this moment.
    #[doc(hidden)]
    pub fn activity(&self) -> Activity {
        let runtime = self.runtime();
        let activations = (runtime.as_ref())
            .map(|it| (it.device.id(), it.engine.total_written_bytes()))
            .filter(|&(_, written)| written > Bytes::ZERO);
        let state = (self.state().and_then(StateKeeper::running_pager))
            .map(|(device, pager)| (device, pager.figures()))
            .filter(|(_, figures)| figures.written + figures.away > Bytes::ZERO)
            .map(|(device, figures)| (device, figures.written));
        Activity {
            written: activations.iter().chain(&state).map(|it| it.1).sum(),
            crowded_device: activations.or(state).map(|it| it.0),
            traced_ops: runtime.as_ref().map_or(0, |it| it.engine.traced_ops()),
            is_planning: runtime.is_some_and(|it| it.engine.is_planning()),
        }
    }
}
