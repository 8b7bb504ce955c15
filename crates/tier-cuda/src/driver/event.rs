//! A marker in a stream.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUresult};

use super::library::call;
use super::{Context, Current, StreamHandle};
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
        let mut raw = ptr::null_mut();
        // SAFETY: the out pointer is valid.
        unsafe { call!(current.driver(), cuEventCreate(&mut raw, flags as u32)) }?;
        Ok(Self {
            raw,
            context: Arc::clone(current.context),
        })
    }

    pub(crate) fn record(&self, current: &Current, stream: StreamHandle) -> Result<(), CudaError> {
        // SAFETY: `self` owns the event, and a `StreamHandle` names a live stream.
        unsafe { call!(current.driver(), cuEventRecord(self.raw, stream.raw())) }
    }

    pub(crate) fn is_complete(&self, current: &Current) -> Result<bool, CudaError> {
        // SAFETY: `self` owns the event.
        match unsafe { (current.driver().cuEventQuery)(self.raw) } {
            CUresult::CUDA_SUCCESS => Ok(true),
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => Err(CudaError::driver("cuEventQuery", code)),
        }
    }

    pub(crate) fn synchronize(&self, current: &Current) -> Result<(), CudaError> {
        // SAFETY: `self` owns the event.
        unsafe { call!(current.driver(), cuEventSynchronize(self.raw)) }
    }

    /// The time between two complete timing events.
    pub(crate) fn seconds_since(&self, current: &Current, start: &Self) -> Result<f64, CudaError> {
        let (driver, mut milliseconds) = (current.driver(), 0.0);
        // SAFETY: both events are alive, and the out pointer is valid.
        unsafe {
            call!(
                driver,
                cuEventElapsedTime(&mut milliseconds, start.raw, self.raw)
            )
        }?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(current) = self.context.enter() {
            // SAFETY: `self` owns the event. The driver keeps what queued waits still need.
            let _ = unsafe { call!(current.driver(), cuEventDestroy_v2(self.raw)) };
        }
    }
}
