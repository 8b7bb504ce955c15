//! The device's end of a copy.

use std::sync::Arc;

use parking_lot::Mutex;

/// Bytes in RAM that safe code can lend to a copy.
pub type SharedBytes = Arc<Mutex<Vec<u8>>>;

/// A storage's memory, lent to one copy.
#[derive(Debug)]
pub enum DeviceMemory {
    /// The whole of a vector. A copy locks it while it runs.
    Shared(SharedBytes),
    /// Memory that a framework's allocator owns.
    Raw(RawMemory),
}

/// An address range whose maker has promised that one copy may use it.
#[derive(Debug)]
pub struct RawMemory {
    address: usize,
    len: usize,
}

impl RawMemory {
    /// Lends `len` bytes at `address` to one copy.
    ///
    /// # Safety
    ///
    /// The range must be memory of the kind that the tier it is given to copies: RAM for a disk,
    /// the GPU's for CUDA. Until that copy's fence has been waited for, the range must stay
    /// allocated, nothing else may write it, and nothing may read what a load is filling.
    #[allow(
        unsafe_code,
        reason = "does nothing unsafe: it collects the promise that tiers rely on"
    )]
    pub unsafe fn new(address: usize, len: usize) -> Self {
        Self { address, len }
    }

    /// The first byte's address.
    pub fn address(&self) -> usize {
        self.address
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.len
    }
}
