//! What all of an engine's steps have come to, for those who explain a run.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use ebbtide_ir::{Bytes, Culprit, Floor, Pass};
use ebbtide_residency::{Absence, Stream};
use parking_lot::RwLock;

use super::kind::Kind;
use super::scale::Scale;
use super::{Engine, FloorOp, floor};
use crate::Measurements;

/// Figures for all steps so far.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Totals {
    /// How many have ended, well or badly.
    pub steps: u64,
    /// Offloaded or recomputed.
    pub moved: Bytes,
    /// The time that compute waited for copies. On a GPU, asking would block the host, so each step
    /// is taken to wait as long for each byte as the last recorded one did.
    pub stall_seconds: f64,
    /// The time of reruns and their checksums. Only recorded steps are timed, in the same way.
    pub rerun_seconds: f64,
    /// The time spent in the planner.
    pub planning_seconds: f64,
    /// The most that has counted against a budget.
    pub peak: Bytes,
    /// What that would have been, had nothing moved.
    pub unmanaged_peak: Bytes,
    /// The highest floor without new gradients, and what sets it.
    pub floor: Option<(Bytes, FloorOp)>,
    /// Whether an activation that had to leave could not, as when the tier is full.
    pub has_failed_to_offload: bool,
    /// The largest storage that could not move for each reason, in the latest recorded step.
    pub culprits: Vec<Culprit>,
    /// From the latest recorded step that had any.
    pub checkpointing: Option<Checkpointing>,
    stall_seconds_per_byte: f64,
    rerun_seconds_per_byte: f64,
}

/// A step in which the program itself ran forward ops again in backward.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Checkpointing {
    /// The time of those ops.
    pub seconds: f64,
    /// What it would otherwise have saved.
    pub bytes: Bytes,
    /// The time of the forward pass.
    pub forward_seconds: f64,
    /// The time of the backward pass, without those ops.
    pub backward_seconds: f64,
    /// What the step offloaded all the same.
    pub offloaded: Bytes,
}

/// Adds up the time of calls from any thread.
#[derive(Clone, Default)]
pub(super) struct Timer(Arc<Calls>);

#[derive(Default)]
struct Calls {
    microseconds: AtomicU64,
    /// Each call holds it for reading.
    running: RwLock<()>,
}

impl Timer {
    pub(super) fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let (_running, started) = (self.0.running.read(), Instant::now());
        let result = work();
        (self.0.microseconds).fetch_add(started.elapsed().as_micros() as u64, Relaxed);
        result
    }
}

impl Engine {
    /// Figures for all steps so far. It waits for nothing.
    pub fn totals(&self) -> Totals {
        Totals {
            planning_seconds: self.config.planning.0.microseconds.load(Relaxed) as f64 / 1e6,
            ..self.state.lock().totals.clone()
        }
    }

    /// Whether the planner is running, on any thread.
    pub fn is_planning(&self) -> bool {
        self.config.planning.0.running.is_locked()
    }

    /// Follows the size of the storages that are offloaded or dropped.
    pub fn absence(&self) -> Absence {
        self.pager.residency().absence()
    }

    /// A recorded step has been waited for already.
    pub(super) fn add_to_totals(&self, measured: &mut Measurements, is_recorded: bool) {
        let (offloaded, recomputed) = (measured.offloaded, measured.recomputed);
        let is_on_host = || self.pager.residency().device().current_stream() == Stream::Host;
        let copied = offloaded + measured.tried;
        let stalled = (copied > Bytes::ZERO && (is_recorded || is_on_host()))
            .then(|| measured.stall_seconds());
        let rerun = (recomputed > Bytes::ZERO && is_recorded).then(|| measured.rerun_seconds());

        let totals = &mut self.state.lock().totals;
        totals.steps += 1;
        totals.has_failed_to_offload |= measured.fault.is_some();
        totals.moved += offloaded + recomputed;
        totals.stall_seconds += priced(&mut totals.stall_seconds_per_byte, stalled, copied);
        totals.rerun_seconds += priced(&mut totals.rerun_seconds_per_byte, rerun, recomputed);
        totals.peak = totals.peak.max(measured.peak);
        totals.unmanaged_peak = totals.unmanaged_peak.max(measured.unmanaged_peak);
    }

    pub(super) fn note_floor(&self, kind: &Kind, scale: Scale, peak: Bytes) {
        let Some(Floor { bytes, op }) = kind.floor_at(scale, false) else {
            return;
        };
        let (bytes, highest) = (
            bytes.min(peak),
            self.state.lock().totals.floor.as_ref().map(|it| it.0),
        );
        if Some(bytes) > highest {
            let op = floor::set_by(&kind.trace, op);
            self.state.lock().totals.floor = Some((bytes, op));
        }
    }

    pub(super) fn note_recording(&self, kind: &Kind, offloaded: Bytes) {
        let bytes = kind.guide.recomputed_bytes;
        let mut checkpointing = Checkpointing {
            bytes,
            offloaded,
            ..Checkpointing::default()
        };
        for op in kind.trace.ops() {
            *match op.origin.as_ref().map(|it| &it.pass) {
                Some(Pass::Forward) => &mut checkpointing.forward_seconds,
                Some(Pass::Recomputed) => &mut checkpointing.seconds,
                _ => &mut checkpointing.backward_seconds,
            } += op.seconds;
        }
        let totals = &mut self.state.lock().totals;
        totals.culprits.clone_from(&kind.guide.culprits);
        if bytes > Bytes::ZERO {
            totals.checkpointing = Some(checkpointing);
        }
    }
}

/// The time that these bytes took: as measured, or else at the rate that was last measured.
fn priced(seconds_per_byte: &mut f64, measured: Option<f64>, bytes: Bytes) -> f64 {
    if let Some(seconds) = measured {
        *seconds_per_byte = seconds / bytes.0 as f64;
    }
    *seconds_per_byte * bytes.0 as f64
}
