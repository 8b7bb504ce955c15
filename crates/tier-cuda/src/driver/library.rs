//! Checks the driver's library up front, because cudarc panics at the first call it cannot find.

use std::error::Error;

use cudarc::driver::sys::{CUevent, CUresult};
use libloading::Library;

use crate::CudaError;

/// The names that the driver has on Linux, in the order in which cudarc tries them.
const NAMES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];

/// Every function that this crate reaches through cudarc.
const CALLS: [&str; 22] = [
    "cuInit",
    "cuDeviceGet",
    "cuDevicePrimaryCtxRetain",
    "cuDevicePrimaryCtxRelease_v2",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuStreamCreate",
    "cuStreamDestroy_v2",
    "cuStreamIsCapturing",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventQuery",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuMemHostRegister_v2",
    "cuMemHostUnregister",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyHtoDAsync_v2",
];

type EventElapsedTime = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;

/// A loaded driver that has every function this crate calls.
pub(super) struct Driver {
    /// cudarc binds only this call's second version, which needs CUDA 12.8.
    pub(super) event_elapsed_time: EventElapsedTime,
    _library: Library,
}

impl Driver {
    pub(super) fn load() -> Result<Self, CudaError> {
        Self::load_either(NAMES)
    }

    fn load_either([first, second]: [&str; 2]) -> Result<Self, CudaError> {
        // SAFETY: the driver's initialisers may run at any time, on any thread.
        let library = unsafe { Library::new(first).or_else(|_| Library::new(second)) }
            .map_err(|error| CudaError::NoDriver(error.source().unwrap_or(&error).to_string()))?;
        for call in CALLS {
            // SAFETY: the address is not used.
            unsafe { library.get::<*const ()>(call) }.map_err(|_| CudaError::OldDriver(call))?;
        }
        let call = "cuEventElapsedTime";
        // SAFETY: the type is the one in cuda.h, and `Self` keeps the library loaded.
        let event_elapsed_time = *unsafe { library.get::<EventElapsedTime>(call) }
            .map_err(|_| CudaError::OldDriver(call))?;
        Ok(Self {
            event_elapsed_time,
            _library: library,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(names: [&str; 2]) -> String {
        Driver::load_either(names).err().unwrap().to_string()
    }

    #[test]
    fn a_missing_driver_is_an_error_with_the_remedy() {
        let message = refusal(["libabsent.so", "libabsent.so.1"]);
        assert!(message.contains("libabsent.so.1"), "{message}");
        assert!(message.contains("install NVIDIA's driver"), "{message}");
    }

    #[test]
    fn a_missing_function_is_an_error_with_the_remedy() {
        let message = refusal(["libabsent.so", "libc.so.6"]);
        assert!(message.contains("has no cuInit; update it"), "{message}");
    }
}
