//! Streams: the framework's, and the tier's own.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_wait_flags, CUstream_flags, CUstreamCaptureStatus};
use ebbtide_residency::{Direction, RawMemory, Stream};

use super::library::call;
use super::{Context, Current, Event, PinnedRange};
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
    pub(crate) fn wait_for(self, current: &Current, event: &Event) -> Result<(), CudaError> {
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT as u32;
        // SAFETY: both handles are alive.
        unsafe {
            call!(
                current.driver(),
                cuStreamWaitEvent(self.raw(), event.raw, flags)
            )
        }
    }

    pub(crate) fn refuse_capture(self, current: &Current) -> Result<(), CudaError> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and the out pointer is valid.
        unsafe {
            call!(
                current.driver(),
                cuStreamIsCapturing(self.raw(), &mut status)
            )
        }?;
        match status {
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
        let (mut raw, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the out pointer is valid.
        unsafe { call!(current.driver(), cuStreamCreate(&mut raw, flags as u32)) }?;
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
        current: &Current,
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
        let (driver, host, stream) = (current.driver(), host.start(), self.handle().raw());
        // SAFETY: both ends hold `len` bytes. The maker of the `RawMemory` keeps the device's end
        // allocated until the copy is waited for, and `CopyQueue` holds `host` until it has ended.
        unsafe {
            match direction {
                Direction::Save => call!(driver, cuMemcpyDtoHAsync_v2(host, device, len, stream)),
                Direction::Load => call!(driver, cuMemcpyHtoDAsync_v2(device, host, len, stream)),
            }
        }
    }

    pub(crate) fn synchronize(&self, current: &Current) -> Result<(), CudaError> {
        // SAFETY: `self` owns the stream.
        unsafe { call!(current.driver(), cuStreamSynchronize(self.handle().raw())) }
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        if let Ok(current) = self.context.enter() {
            // SAFETY: `self` owns the stream, and no handle outlives it.
            let _ = unsafe { call!(current.driver(), cuStreamDestroy_v2(self.handle().raw())) };
        }
    }
}
