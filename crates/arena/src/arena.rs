//! Where each block goes.

use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use range_alloc::RangeAllocator;
use rustc_hash::FxHashMap;

use crate::mapping::{Mapping, PAGE};
use crate::pages::Pages;

/// Smaller blocks live apart, so that they do not pin the pages between large ones.
const LARGE_BLOCK: usize = 64 << 10;
/// What vector instructions need.
const SMALL_ALIGNMENT: usize = 64;
/// What direct I/O needs.
const LARGE_ALIGNMENT: usize = 4096;

/// The allocator. Blocks of 64 KiB or more start on a 4 KiB boundary, and others on a 64-byte one.
pub struct Arena {
    mapping: Mapping,
    // std's lock, unlike parking_lot's, can be released in a forked child.
    state: Mutex<State>,
}

pub(crate) struct State {
    small: Zone,
    large: Zone,
    /// The size asked for, by offset.
    blocks: FxHashMap<usize, usize>,
    pages: Pages,
    allocated: usize,
    peak: usize,
    leases: usize,
}

struct Zone {
    space: RangeAllocator<usize>,
    alignment: usize,
    open_until: usize,
}

/// A reading of an arena, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArenaUsage {
    /// The size of the live blocks.
    pub allocated: usize,
    /// The most that `allocated` has been since the last reading.
    pub peak: usize,
    /// The unused parts of the pages that live blocks touch.
    pub fragmentation: usize,
}

/// While any lease lives, idle pages are kept for reuse. Otherwise they go back to the system.
pub struct Lease<'a>(&'a Arena);

impl Zone {
    fn new(range: Range<usize>, alignment: usize) -> Self {
        Self {
            open_until: range.start,
            space: RangeAllocator::new(range),
            alignment,
        }
    }
}

impl State {
    fn zone_for(&mut self, size: usize) -> &mut Zone {
        if size < LARGE_BLOCK {
            &mut self.small
        } else {
            &mut self.large
        }
    }
}

impl Arena {
    /// Reserves address space, and no memory, for about `capacity` bytes of blocks.
    pub fn with_capacity(capacity: usize) -> io::Result<Self> {
        let small_end = (capacity / 4).next_multiple_of(PAGE).max(PAGE);
        let end = small_end + capacity.next_multiple_of(PAGE).max(PAGE);
        let state = State {
            small: Zone::new(0..small_end, SMALL_ALIGNMENT),
            large: Zone::new(small_end..end, LARGE_ALIGNMENT),
            blocks: FxHashMap::default(),
            pages: Pages::default(),
            allocated: 0,
            peak: 0,
            leases: 0,
        };
        Ok(Self {
            mapping: Mapping::reserve(end)?,
            state: Mutex::new(state),
        })
    }

    /// An uninitialised block, valid until it is freed or the arena is dropped.
    ///
    /// It is `None` if `size` is zero, or more than the arena or the system has.
    pub fn allocate(&self, size: usize) -> Option<NonNull<u8>> {
        let mut state = self.lock();
        let zone = state.zone_for(size);
        if size == 0 || size > zone.space.initial_range().len() {
            return None;
        }
        let block = zone
            .space
            .allocate_range(size.next_multiple_of(zone.alignment))
            .ok()?;
        let end = block.end.next_multiple_of(PAGE);
        if end > zone.open_until {
            if self.mapping.open(zone.open_until..end).is_err() {
                zone.space.free_range(block);
                return None;
            }
            zone.open_until = end;
        }
        state.pages.occupy(&self.mapping, &block);
        state.blocks.insert(block.start, size);
        state.allocated += size;
        state.peak = state.peak.max(state.allocated);
        Some(self.mapping.address(block.start))
    }

    /// Frees a block.
    ///
    /// # Safety
    ///
    /// `block` must be a live block of this arena, and nothing may use it afterwards.
    pub unsafe fn free(&self, block: NonNull<u8>) {
        let offset = self
            .mapping
            .offset_of(block.addr().get())
            .expect("the block is this arena's");
        let mut state = self.lock();
        let size = state.blocks.remove(&offset).expect("the block is live");
        let zone = state.zone_for(size);
        let block = offset..offset + size.next_multiple_of(zone.alignment);
        zone.space.free_range(block.clone());
        state.pages.vacate(&block);
        state.allocated -= size;
        state.pages.shed(&self.mapping, 0);
        if state.leases == 0 {
            state.pages.return_idle(&self.mapping);
        }
    }

    /// Whether an address is in the arena's range. It takes no lock.
    pub fn contains(&self, address: usize) -> bool {
        self.mapping.offset_of(address).is_some()
    }

    /// Takes a reading, and starts a new interval for its peak.
    pub fn usage(&self) -> ArenaUsage {
        let mut state = self.lock();
        let allocated = state.allocated;
        let peak = std::mem::replace(&mut state.peak, allocated);
        ArenaUsage {
            allocated,
            peak,
            fragmentation: state.pages.bytes_in_use() - allocated,
        }
    }

    /// Keeps idle pages for reuse, until the lease is dropped.
    pub fn lease(&self) -> Lease<'_> {
        self.lock().leases += 1;
        Lease(self)
    }

    /// The memory that holds no block, and is kept for reuse.
    pub fn idle_bytes(&self) -> usize {
        self.lock().pages.bytes_idle()
    }

    /// Returns idle memory to the system, until at most this much is left.
    pub fn keep_idle(&self, most_bytes: usize) {
        self.lock().pages.keep_idle(&self.mapping, most_bytes);
    }

    pub(crate) fn resident_bytes(&self) -> usize {
        self.lock().pages.bytes_resident()
    }

    /// Returns this much memory to the system, now or as blocks are freed.
    pub(crate) fn shed(&self, bytes: usize) {
        self.lock().pages.shed(&self.mapping, bytes);
    }

    /// Locks the arena for a fork. Idle pages go first, or the child would keep a copy of them.
    pub(crate) fn lock_for_fork(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        state.pages.return_idle(&self.mapping);
        state
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.leases -= 1;
        if state.leases == 0 {
            state.pages.return_idle(&self.0.mapping);
        }
    }
}
