//! Where each block goes.

mod claims;
mod paged;
mod parking;
mod unfilled;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use range_alloc::RangeAllocator;
use rustc_hash::FxHashMap;

use self::claims::Claim;
use self::paged::MappedReads;
pub use self::paged::PagedBlock;
use crate::keeper::{Keeper, ProcessMemory};
use crate::lifetimes::{Life, Lifetimes};
use crate::map_count::MapCount;
use crate::mapping::{Mapping, PAGE};
use crate::pages::Pages;
use crate::watcher::Watcher;

/// Smaller blocks live apart, so that they do not pin the pages between large ones.
const LARGE_BLOCK: usize = 64 << 10;
/// What vector instructions need.
const SMALL_ALIGNMENT: usize = 64;
/// What direct I/O needs.
const LARGE_ALIGNMENT: usize = 4096;

/// The allocator. Blocks of 64 KiB or more start on a 4 KiB boundary, and others on a 64-byte one.
pub struct Arena(Arc<Shared>);

pub(crate) struct Shared {
    mapping: Mapping,
    // std's lock, unlike parking_lot's, can be released in a forked child.
    state: Mutex<State>,
}

pub(crate) struct State {
    small: Zone,
    large: Zone,
    /// By address. Those outside the mapping are guests: another allocator's, and paged.
    blocks: FxHashMap<usize, Block>,
    /// The blocks that are parked or watched, by address.
    claims: FxHashMap<usize, Claim>,
    /// The end of each guest, by its start.
    guests: BTreeMap<usize, usize>,
    next_serial: u64,
    mapped_reads: MappedReads,
    lifetimes: Lifetimes,
    map_count: MapCount,
    pages: Pages,
    allocated: usize,
    /// The part of that which is paged out.
    paged_out: usize,
    /// The size of the blocks that are [kept](Arena::keep_resident).
    kept: usize,
    peak: usize,
    leases: usize,
    has_forked: bool,
    /// `None` while there is no lease.
    keeper: Option<Keeper>,
    watcher: Option<Watcher>,
}

#[derive(Clone, Copy)]
struct Block {
    /// As it was asked for.
    size: usize,
    serial: u64,
    /// Its range is whole huge pages.
    is_apart: bool,
    is_paged: bool,
    is_kept: bool,
    /// All its pages have been seen to have memory.
    is_filled: bool,
    /// The program has its address, and may give it to a system call.
    is_exposed: bool,
    /// Its bytes may be read after it has been freed.
    is_lasting: bool,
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
    /// The size of the live blocks that are not parked. [Paged](Arena::page) ones always count.
    pub allocated: usize,
    /// The most that `allocated` has been since the last reading.
    pub peak: usize,
    /// The unused parts of the pages that live blocks touch.
    pub fragmentation: usize,
}

/// While any lease lives, the idle pages that will be reused are kept. Otherwise none is.
pub struct Lease<'a>(&'a Arena);

impl Zone {
    fn new(range: Range<usize>, alignment: usize) -> Self {
        Self {
            open_until: range.start,
            space: RangeAllocator::new(range),
            alignment,
        }
    }

    fn gaps(&self) -> Vec<Range<usize>> {
        let (mut gaps, mut start) = (Vec::new(), self.space.initial_range().start);
        for blocks in self.space.allocated_ranges() {
            gaps.push(start..blocks.start);
            start = blocks.end;
        }
        gaps.push(start..self.space.initial_range().end);
        gaps
    }
}

impl State {
    /// For a forked child, which has neither its parent's threads nor its steps.
    pub(crate) fn leave_parent(&mut self) {
        // The thread can be neither joined nor detached here.
        std::mem::forget(self.watcher.take());
        if let Some(keeper) = &mut self.keeper {
            keeper.demand.abandon_steps();
            keeper.cap = None;
        }
    }

    fn enter(&mut self, address: usize, size: usize) -> &mut Block {
        let block = Block {
            size,
            serial: self.next_serial,
            is_apart: false,
            is_paged: false,
            is_kept: false,
            is_filled: false,
            is_exposed: false,
            is_lasting: false,
        };
        self.next_serial += 1;
        self.blocks.entry(address).insert_entry(block).into_mut()
    }

    fn strike(&mut self, address: usize) -> Block {
        let block = self.blocks.remove(&address).expect("the block is live");
        self.kept -= if block.is_kept { block.size } else { 0 };
        block
    }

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
            claims: FxHashMap::default(),
            guests: BTreeMap::new(),
            next_serial: 0,
            mapped_reads: MappedReads::default(),
            lifetimes: Lifetimes::default(),
            map_count: MapCount::default(),
            pages: Pages::default(),
            allocated: 0,
            paged_out: 0,
            kept: 0,
            peak: 0,
            has_forked: false,
            leases: 0,
            keeper: None,
            watcher: None,
        };
        Ok(Self(Arc::new(Shared {
            mapping: Mapping::reserve(end)?,
            state: Mutex::new(state),
        })))
    }

    /// An uninitialised block, valid until it is freed or the arena is dropped.
    ///
    /// It is `None` if `size` is zero, or more than the arena or the system has.
    pub fn allocate(&self, size: usize) -> Option<NonNull<u8>> {
        self.allocate_for(size, Life::Short)
    }

    /// The same, placed to suit how long it will live.
    pub fn allocate_for(&self, size: usize, life: Life) -> Option<NonNull<u8>> {
        let mut state = self.lock();
        let is_apart = size >= PAGE
            && rustix::param::page_size() <= LARGE_ALIGNMENT
            && state.lifetimes.is_likely_to_last(size, life)
            && state.pages.may_split();
        let zone = state.zone_for(size);
        if size == 0 || size > zone.space.initial_range().len() {
            return None;
        }
        let range = match is_apart {
            true => (zone.space).allocate_range_aligned(size.next_multiple_of(PAGE), PAGE),
            false => (zone.space).allocate_range(size.next_multiple_of(zone.alignment)),
        };
        let range = range.ok()?;
        let block = range.start..range.start + size.next_multiple_of(zone.alignment);
        let end = block.end.next_multiple_of(PAGE);
        if end > zone.open_until {
            if self.0.mapping.open(zone.open_until..end).is_err() {
                zone.space.free_range(range);
                return None;
            }
            zone.open_until = end;
        }
        if is_apart {
            state.lifetimes.note_birth(size);
            // SAFETY: the rest of its last page is its own, and its size is whole small pages.
            unsafe { state.pages.occupy_apart(&self.0.mapping, &block) };
        } else {
            state.pages.occupy(&self.0.mapping, &block);
        }
        let address = self.0.mapping.address(block.start);
        state.enter(address.addr().get(), size).is_apart = is_apart;
        self.count(&mut state, size);
        Some(address)
    }

    fn count(&self, state: &mut State, size: usize) {
        state.allocated += size;
        state.peak = state.peak.max(state.allocated);
        self.keeping(state, |keeper, pages, mapping| {
            keeper.estimate.note_work(size);
            keeper.note(pages, mapping);
        });
    }

    /// Frees a block.
    ///
    /// # Safety
    ///
    /// `block` must be a live block of this arena, and nothing may use it afterwards.
    pub unsafe fn free(&self, block: NonNull<u8>) {
        self.let_go(&mut self.lock(), block.addr().get());
    }

    fn let_go(&self, state: &mut State, address: usize) {
        match state.claims.contains_key(&address) {
            true => self.disown(state, address),
            false => self.release(state, address),
        }
    }

    fn release(&self, state: &mut State, address: usize) {
        let offset = (self.0.mapping.offset_of(address)).expect("the block is this arena's");
        let Block { size, is_apart, .. } = state.strike(address);
        let zone = state.zone_for(size);
        let block = offset..offset + size.next_multiple_of(zone.alignment);
        if is_apart {
            zone.space
                .free_range(offset..offset + size.next_multiple_of(PAGE));
            state.lifetimes.note_death(size);
        } else {
            zone.space.free_range(block.clone());
        }
        state.pages.vacate(&self.0.mapping, &block);
        state.allocated -= size;
        state.pages.shed(&self.0.mapping, 0);
        if self.keeping(state, Keeper::note).is_none() {
            state.pages.return_idle(&self.0.mapping);
        }
    }

    /// Whether an address is in the arena's range. It takes no lock.
    pub fn contains(&self, address: usize) -> bool {
        self.0.mapping.offset_of(address).is_some()
    }

    /// Takes a reading, and starts a new interval for its peak.
    pub fn usage(&self) -> ArenaUsage {
        let mut state = self.lock();
        let allocated = state.allocated;
        let peak = std::mem::replace(&mut state.peak, allocated);
        ArenaUsage {
            allocated,
            peak,
            fragmentation: state.pages.bytes_in_use() + state.paged_out - allocated,
        }
    }

    /// Keeps idle pages for reuse, until the lease is dropped.
    pub fn lease(&self) -> Lease<'_> {
        let mut state = self.lock();
        state.leases += 1;
        let keeper = state.keeper.get_or_insert_with(Keeper::new);
        keeper.demand.forget_last_step();
        Lease(self)
    }

    /// Returns idle memory to the system, until at most this much is left.
    pub fn keep_idle(&self, most_bytes: usize) {
        self.lock().pages.keep_idle(&self.0.mapping, most_bytes);
    }

    /// Returns the unused parts of the pages that large blocks touch. Blocks that later land on
    /// those pages are slower to fill, so this is for when memory is short.
    pub fn return_fragments(&self) {
        if rustix::param::page_size() > LARGE_ALIGNMENT {
            return;
        }
        let State { large, pages, .. } = &mut *self.lock();
        // SAFETY: these are the zone's gaps, and its alignment is a multiple of the system's page.
        unsafe { pages.split(&self.0.mapping, &large.gaps()) };
    }

    /// Reads the process's memory. It is `None` without a lease, or without `/proc`.
    pub fn process_memory(&self) -> Option<ProcessMemory> {
        self.keeping(&mut self.lock(), |keeper, pages, _| keeper.read(pages))?
    }

    /// The size of the rest of the process.
    pub(crate) fn read_outside(&self) -> i64 {
        self.keeping(&mut self.lock(), Keeper::look).unwrap_or(0)
    }

    /// Gives the size of the rest of the process.
    pub(crate) fn begin_step(&self) -> i64 {
        (self.keeping(&mut self.lock(), Keeper::begin_step)).unwrap_or(0)
    }

    pub(crate) fn end_step(&self) {
        self.keeping(&mut self.lock(), Keeper::end_step);
    }

    /// Returns this much memory to the system, now or as blocks are freed.
    pub(crate) fn shed(&self, bytes: usize) {
        self.lock().pages.shed(&self.0.mapping, bytes);
    }

    /// Locks the arena for a fork. Idle pages go first, or the child would keep a copy of them.
    pub(crate) fn lock_for_fork(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        state.pages.return_idle(&self.0.mapping);
        state.has_forked = true;
        state
    }

    /// Has the keeper act, if there is one, and gives it a watcher once it wants one.
    fn keeping<T>(
        &self,
        state: &mut State,
        act: impl FnOnce(&mut Keeper, &mut Pages, &Mapping) -> T,
    ) -> Option<T> {
        let keeper = state.keeper.as_mut()?;
        let result = act(keeper, &mut state.pages, &self.0.mapping);
        if state.watcher.is_none() && keeper.wants_watcher(&state.pages) {
            state.watcher = Watcher::start(&self.0);
        }
        Some(result)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

impl Shared {
    /// Says whether the calling thread is still the watcher.
    pub(crate) fn look_as_watcher(&self) -> bool {
        let state = &mut *self.lock();
        let is_watcher = state.watcher.as_ref().is_some_and(Watcher::is_this_thread);
        if is_watcher {
            state.return_mapped_reads();
        }
        let Some(keeper) = state.keeper.as_mut().filter(|_| is_watcher) else {
            return false;
        };
        keeper.look(&mut state.pages, &self.mapping);
        if keeper.review(&mut state.pages, &self.mapping) && !keeper.wants_watcher(&state.pages) {
            state.watcher = None;
        }
        state.watcher.is_some()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.leases -= 1;
        if state.leases > 0 {
            return;
        }
        state.pages.return_idle(&self.0.0.mapping);
        state.keeper = None;
        let watcher = state.watcher.take();
        drop(state);
        if let Some(watcher) = watcher {
            watcher.join();
        }
    }
}
