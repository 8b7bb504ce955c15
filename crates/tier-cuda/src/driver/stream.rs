//! Streams: the framework's, and the tier's own.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::sys::{CUevent_wait_flags, CUstreamCaptureStatus};
use cudarc::driver::{result, sys};
use ebbtide_residency::{Direction, RawMemory, Stream};

use super::{Context, Current, Event, PinnedRange, failed};
use crate::CudaError;

/// A borrowed, live stream. Zero is the context's default stream.
#[derive(Clone, Copy)]
pub(crate) struct StreamHandle<'a>(usize, PhantomData<&'a CopyStream>);

impl StreamHandle<'_> {
    /// A framework's stream, which its `Device` keeps alive during the call that names it.
    pub(crate) fn of(stream: Stream) -> Result<Self, CudaError> {
        match stream {
            Stream::Native(handle) => Ok(Self(handle, PhantomData)),
            Stream::Host => Err(CudaError::NotOnGpu),
        }
    }

    pub(super) fn raw(self) -> sys::CUstream {
        self.0 as sys::CUstream
    }

    /// Holds the stream's later work until the event completes. The host does not wait.
    pub(crate) fn wait_for(self, _: &Current, event: &Event) -> Result<(), CudaError> {
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both handles are alive.
        unsafe { result::stream::wait_event(self.raw(), event.raw, flags) }
            .map_err(failed("cuStreamWaitEvent"))
    }

    pub(crate) fn refuse_capture(self, _: &Current) -> Result<(), CudaError> {
        // SAFETY: the stream is alive.
        let status = unsafe { result::stream::is_capturing(self.raw()) };
        match status.map_err(failed("cuStreamIsCapturing"))? {
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
            _ => Err(CudaError::Capturing),
        }
    }
}

/// An owned stream that does not serialise with the default one.
pub(crate) struct CopyStream {
    context: Arc<Context>,
    handle: usize,
}

impl CopyStream {
    pub(crate) fn new(current: &Current) -> Result<Self, CudaError> {
        let raw =
            result::stream::create(StreamKind::NonBlocking).map_err(failed("cuStreamCreate"))?;
        Ok(Self {
            context: Arc::clone(current.context),
            handle: raw as usize,
        })
    }

    pub(crate) fn handle(&self) -> StreamHandle<'_> {
        StreamHandle(self.handle, PhantomData)
    }

    /// Starts a copy. The caller must hold on to `host` until the copy has ended.
    pub(crate) fn copy(
        &self,
        _: &Current,
        direction: Direction,
        device: RawMemory,
        host: &PinnedRange,
    ) -> Result<(), CudaError> {
        let len = device.size();
        if len != host.len {
            return Err(CudaError::SizeMismatch {
                device: len as u64,
                host: host.len as u64,
            });
        }
        let device = device.address() as sys::CUdeviceptr;
        let (host, stream) = (host.start(), self.handle().raw());
        // SAFETY: both ends hold `len` bytes. The maker of the `RawMemory` keeps the device's end
        // allocated until the copy is waited for, and `CopyQueue` holds `host` until it has ended.
        let (call, status) = unsafe {
            match direction {
                Direction::Save => (
                    "cuMemcpyDtoHAsync",
                    sys::cuMemcpyDtoHAsync_v2(host, device, len, stream),
                ),
                Direction::Load => (
                    "cuMemcpyHtoDAsync",
                    sys::cuMemcpyHtoDAsync_v2(device, host, len, stream),
                ),
            }
        };
        status.result().map_err(failed(call))
    }

    pub(crate) fn synchronize(&self, _: &Current) -> Result<(), CudaError> {
        // SAFETY: `self` owns the stream.
        unsafe { result::stream::synchronize(self.handle().raw()) }
            .map_err(failed("cuStreamSynchronize"))
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            // SAFETY: `self` owns the stream, and no handle outlives it.
            let _ = unsafe { result::stream::destroy(self.handle().raw()) };
        }
    }
}
