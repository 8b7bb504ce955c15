//! The framework's side of residency.

use ebbtide_ir::{Bytes, StorageKey};

use crate::{BlockCache, Cotenant, DeviceMemory, Parking, Reruns};

/// Where compute runs, and so what must wait for a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// On the calling thread: a wait blocks it.
    Host,
    /// On a queue with this driver handle, which may be null: a wait is queued there.
    Native(usize),
}

/// A reading of the device's allocator. It covers weights too: only changes matter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The bytes in live allocations.
    pub allocated: Bytes,
    /// The most that `allocated` can have been since the last reading.
    pub peak: Bytes,
    /// Memory that live allocations keep from other use, beyond their own bytes.
    pub fragmentation: Bytes,
    /// Memory that steps have taken outside the allocator. Unlike the rest it is not a level of
    /// which only changes matter: it counts against every step.
    pub overhead: Bytes,
}

impl Usage {
    /// A reading with no fragmentation and no overhead.
    pub fn new(allocated: Bytes, peak: Bytes) -> Self {
        Self {
            allocated,
            peak,
            ..Self::default()
        }
    }
}

/// A failure in the framework, in its own words.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

/// What a framework implements so that its storages can move.
///
/// Calls name only storages that are bound and not yet forgotten. None of them may send events.
pub trait Device: Send + Sync {
    /// Whether only saves for backward and pins can reach the storage, and it still has this size.
    fn may_move(&self, storage: StorageKey, bytes: Bytes) -> bool;

    /// Lends a resident storage's memory to a copy. The loan must not make [`Self::may_move`] false.
    fn memory(&self, storage: StorageKey) -> DeviceMemory;

    /// Points a freed storage at new, uninitialised memory. It never evicts.
    fn allocate(&self, storage: StorageKey, bytes: Bytes) -> Result<(), DeviceError>;

    /// Frees a storage's memory and leaves it pointing at none.
    fn free(&self, storage: StorageKey);

    /// Reads the allocator, and starts a new interval for [`Usage::peak`].
    fn usage(&self) -> Usage;

    /// Lowers [`Usage::fragmentation`] if it can, at some cost in time. Memory is short.
    fn return_fragments(&self) {}

    /// Whether the framework announces allocations. If not, a step with no plan keeps headroom.
    fn announces_allocations(&self) -> bool;

    /// Whether this is a forked child, in which the parent's storages must be left alone.
    fn is_inherited(&self) -> bool {
        false
    }

    /// The stream on which the calling thread issues compute now.
    fn current_stream(&self) -> Stream {
        Stream::Host
    }

    /// The stream that orders the storage's allocation, its writes and its freeing.
    fn owner_stream(&self, _storage: StorageKey) -> Stream {
        self.current_stream()
    }

    /// The allocator's cache, if a request can find no block although the budget has room for it.
    fn cache(&self) -> Option<&dyn BlockCache> {
        None
    }

    /// What pages other blocks of that cache, if anything may.
    fn cotenant(&self) -> Option<&dyn Cotenant> {
        None
    }

    /// The framework's way to offload what the program can reach. Without it those storages stay.
    fn parking(&self) -> Option<&dyn Parking> {
        None
    }

    /// The framework's way to run ops again, if it has one. Without it everything is offloaded.
    fn reruns(&self) -> Option<&dyn Reruns> {
        None
    }
}
