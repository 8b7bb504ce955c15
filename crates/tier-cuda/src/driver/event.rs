//! A marker in a stream.

use std::sync::Arc;

use cudarc::driver::sys::{CUevent_flags, CUresult};
use cudarc::driver::{DriverError, result, sys};

use super::{Context, Current, StreamHandle, failed};
use crate::CudaError;

/// What an event is for.
#[derive(Clone, Copy)]
pub(crate) enum EventKind {
    /// Waits only, which makes it much cheaper to record.
    Ordering,
    /// It notes the time too.
    Timing,
}

/// An owned event. Waits and queries refer to its latest recording at the time of the call.
pub(crate) struct Event {
    context: Arc<Context>,
    pub(super) raw: sys::CUevent,
}

// SAFETY: the driver's event calls are thread-safe.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub(crate) fn new(current: &Current, kind: EventKind) -> Result<Self, CudaError> {
        let flags = match kind {
            EventKind::Ordering => CUevent_flags::CU_EVENT_DISABLE_TIMING,
            EventKind::Timing => CUevent_flags::CU_EVENT_DEFAULT,
        };
        Ok(Self {
            raw: result::event::create(flags).map_err(failed("cuEventCreate"))?,
            context: Arc::clone(current.context),
        })
    }

    pub(crate) fn record(&self, _: &Current, stream: StreamHandle) -> Result<(), CudaError> {
        // SAFETY: `self` owns the event, and a `StreamHandle` names a live stream.
        unsafe { result::event::record(self.raw, stream.raw()) }.map_err(failed("cuEventRecord"))
    }

    pub(crate) fn is_complete(&self, _: &Current) -> Result<bool, CudaError> {
        // SAFETY: `self` owns the event.
        match unsafe { result::event::query(self.raw) } {
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            status => status.map(|()| true).map_err(failed("cuEventQuery")),
        }
    }

    pub(crate) fn synchronize(&self, _: &Current) -> Result<(), CudaError> {
        // SAFETY: `self` owns the event.
        unsafe { result::event::synchronize(self.raw) }.map_err(failed("cuEventSynchronize"))
    }

    /// The time between two complete timing events.
    pub(crate) fn seconds_since(&self, _: &Current, start: &Self) -> Result<f64, CudaError> {
        let elapsed_time = self.context.driver.event_elapsed_time;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the out pointer is valid.
        unsafe { elapsed_time(&mut milliseconds, start.raw, self.raw) }
            .result()
            .map_err(failed("cuEventElapsedTime"))?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            // SAFETY: `self` owns the event. The driver keeps what queued waits still need.
            let _ = unsafe { result::event::destroy(self.raw) };
        }
    }
}
