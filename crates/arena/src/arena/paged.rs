//! The blocks that are *paged*: long-lived ones, such as weights, that go to a file and come back.
//!
//! Whoever pages a block hears of its end, and the arena's readings count it wherever it is. So a
//! budget for the other blocks need not know. A *guest* is a block of another allocator's, which is
//! paged where it lies, so that its address stays good.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::{Arena, Block, LARGE_ALIGNMENT, LARGE_BLOCK, State};
use crate::keeper::Keeper;
use crate::mapping::PAGE;
use crate::pagemap::written_pages;
use crate::{mapping, signal};

/// Pages that have been read through mappings are returned once there are this many bytes of them.
const MOST_MAPPED_READS: usize = 2 << 20;
const MOST_FOREIGN_READS: usize = 64;
/// No block is this young.
const NEVER: u64 = u64::MAX;

/// A block that is paged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PagedBlock {
    /// Where it starts.
    pub address: usize,
    /// How much of it moves: all, or the whole pages within a guest.
    pub size: usize,
    /// Whether it has been [exposed](Arena::expose).
    pub is_exposed: bool,
    /// Whether it is a guest whose bytes outlast it.
    pub is_lasting: bool,
    /// Whether the call that gave this began to page it.
    pub is_new: bool,
}

/// What is read through a mapping of a file becomes resident, and nothing announces it.
#[derive(Default)]
pub(super) struct MappedReads {
    /// The least that the process has had of files since they were last returned.
    level: usize,
    /// Ranges of the program's own that it has read of late.
    foreign: VecDeque<Range<usize>>,
}

/// Choosing blocks.
impl Arena {
    /// The number that the next block will have. Later ones have higher numbers.
    pub fn next_serial(&self) -> u64 {
        self.lock().next_serial
    }

    /// Pages a block if it can be parked, has at least this size, and has a number below `before`.
    /// It also gives one that is paged already.
    pub fn page(&self, address: usize, smallest: usize, before: u64) -> Option<PagedBlock> {
        self.mark(
            address,
            self.lock().blocks.get_mut(&address)?,
            smallest,
            before,
        )
    }

    /// The block at an address, if it is paged.
    pub fn paged(&self, address: usize) -> Option<PagedBlock> {
        self.page(address, 0, 0)
    }

    /// [Pages](Self::page) every block that it can, and gives them all, the oldest first.
    pub fn page_all(&self, smallest: usize, before: u64) -> Vec<PagedBlock> {
        let state = &mut *self.lock();
        let mark = |(&address, block): (&usize, &mut Block)| {
            Some((block.serial, self.mark(address, block, smallest, before)?))
        };
        let mut blocks: Vec<_> = state.blocks.iter_mut().filter_map(mark).collect();
        blocks.sort_unstable_by_key(|&(serial, _)| serial);
        blocks.into_iter().map(|(_, block)| block).collect()
    }

    fn mark(
        &self,
        address: usize,
        block: &mut Block,
        smallest: usize,
        before: u64,
    ) -> Option<PagedBlock> {
        let (_, size) = self.extent(address, block.size)?;
        (block.is_paged || block.size >= smallest && block.serial < before).then(|| PagedBlock {
            address,
            size,
            is_exposed: block.is_exposed,
            is_lasting: block.is_lasting,
            is_new: !std::mem::replace(&mut block.is_paged, true),
        })
    }

    /// Lets a block of another allocator's be paged, if it is large enough and overlaps no other.
    /// Says whether it is now a guest. The bytes of one that `is_lasting` are left as they are when
    /// it is freed.
    ///
    /// # Safety
    ///
    /// It must be live, and private memory that is writable. Its end must be told to
    /// [`Self::free_unless_paged`] before its allocator hears of it.
    pub unsafe fn take_guest(&self, address: usize, size: usize, is_lasting: bool) -> bool {
        let state = &mut *self.lock();
        let last_before = state.guests.range(..address + size).next_back();
        let is_apart =
            !self.contains(address) && last_before.is_none_or(|(_, &end)| end <= address);
        let Some((pages, _)) = self.extent(address, size).filter(|_| is_apart) else {
            return false;
        };
        state.guests.insert(address, address + size);
        (state.mapped_reads.foreign).retain(|it| it.end <= pages.start || pages.end <= it.start);
        let block = state.enter(address, size);
        (block.serial, block.is_lasting) = (0, is_lasting);
        state.pages.guests += pages.len();
        self.keeping(state, |keeper, _, _| keeper.estimate.lower(pages.len()));
        true
    }

    /// Keeps a block from ever being paged, as when a load is about to fill it.
    pub fn never_page(&self, address: usize) {
        (self.lock().blocks.entry(address)).and_modify(|block| block.serial = NEVER);
    }

    /// The same, unless the blocks that are kept so would then come to more than `most` bytes. Says
    /// whether it is kept.
    pub fn keep_resident(&self, address: usize, most: usize) -> bool {
        let State { blocks, kept, .. } = &mut *self.lock();
        let Some(block) = blocks.get_mut(&address) else {
            return false;
        };
        if !block.is_kept && block.size >= LARGE_BLOCK && *kept + block.size <= most {
            (block.is_kept, block.serial) = (true, NEVER);
            *kept += block.size;
        }
        block.is_kept
    }

    /// Ends the paging of a block, which may be paged again.
    pub fn stop_paging(&self, address: usize) {
        (self.lock().blocks.entry(address)).and_modify(|block| block.is_paged = false);
    }

    /// Notes that the program has a block's address. Says whether that is news of a paged block.
    pub fn expose(&self, address: usize) -> bool {
        (self.lock().blocks.get_mut(&address))
            .is_some_and(|block| !std::mem::replace(&mut block.is_exposed, true) && block.is_paged)
    }

    /// Frees a block of the arena's, or forgets a guest. Says whether its own allocator should now
    /// free it, as it should any other. It does nothing for one that is paged, and gives `None`.
    ///
    /// # Safety
    ///
    /// The block must be live, and nothing may use it afterwards, not even through what watched it.
    pub unsafe fn free_unless_paged(&self, address: usize) -> Option<bool> {
        let state = &mut *self.lock();
        match state.blocks.get(&address) {
            None => Some(true),
            Some(block) if block.is_paged => None,
            Some(_) if self.contains(address) => {
                self.let_go(state, address);
                Some(false)
            }
            // SAFETY: the caller's promise is the same.
            Some(_) => Some(unsafe { self.dismiss(state, address) }),
        }
    }
}

/// Holding the process to a size.
impl Arena {
    /// What the process will have once its blocks are filled, apart from idle pages. It needs a lease.
    pub fn taken(&self) -> usize {
        let state = &mut *self.lock();
        let now = Instant::now();
        if (state.keeper.as_mut()).is_some_and(|it| it.estimate.take_turn_for_sample(now)) {
            state.return_mapped_reads();
            self.keeping(state, Keeper::look);
        }
        self.allow_for_unfilled(state);
        (state.keeper.as_ref()).map_or(0, |keeper| keeper.taken(&state.pages))
    }

    /// The size of the live blocks, as in a [reading](Self::usage), and what was last known to be
    /// [taken](Self::taken). It changes nothing, and asks the system nothing.
    pub fn allocated_and_taken(&self) -> [usize; 2] {
        let state = self.lock();
        let taken = (state.keeper.as_ref()).map_or(0, |keeper| keeper.taken(&state.pages));
        [state.allocated, taken]
    }

    /// The part of what is taken that is in no block.
    pub fn taken_outside(&self) -> usize {
        (self.lock().keeper.as_ref()).map_or(0, |keeper| keeper.estimate.bytes())
    }

    /// While there is a cap, idle pages never take the process above it, and pages that are read
    /// through the mappings of paged blocks are soon returned.
    pub fn set_cap(&self, cap: Option<usize>) {
        self.keeping(&mut self.lock(), |keeper, pages, mapping| {
            keeper.cap = cap;
            keeper.note(pages, mapping);
        });
    }

    /// Gives memory to a huge page's worth of a paged block, from `offset` on, and says where the
    /// rest starts. It leaves a block alone that is moving or has a copy.
    pub fn back_paged(&self, address: usize, offset: usize) -> Option<usize> {
        let state = self.lock();
        let block = state.blocks.get(&address).filter(|it| it.is_paged)?;
        let (pages, _) = self.extent(address, block.size)?;
        let (start, next) = (pages.start + offset, offset + PAGE);
        if start >= pages.end || state.claims.contains_key(&address) {
            return None;
        }
        let piece = start..pages.end.min(start + PAGE);
        // Memory that a forked child shares would be copied.
        if written_pages(piece.clone()).len() * rustix::param::page_size() < piece.len() {
            mapping::populate(&piece);
        }
        (next < pages.len()).then_some(next)
    }

    /// Has the pages of a mapped file of the program's returned too, after this read of them.
    pub fn note_mapped_read(&self, address: usize, size: usize) {
        let pages = address / LARGE_ALIGNMENT * LARGE_ALIGNMENT..address + size;
        let state = &mut *self.lock();
        self.keeping(state, |keeper, _, _| keeper.estimate.note_work(size));
        let foreign = &mut state.mapped_reads.foreign;
        foreign.truncate(MOST_FOREIGN_READS - 1);
        foreign.push_front(pages);
    }

    /// Has `malloc` give back what it keeps, and starts the estimate of the process afresh.
    pub fn trim_outside(&self) {
        #[cfg(target_env = "gnu")]
        // SAFETY: it frees only what is free.
        unsafe {
            libc::malloc_trim(0)
        };
        self.keeping(&mut self.lock(), |keeper, pages, mapping| {
            if pages.landings == 0 {
                keeper.estimate.forget();
            }
            keeper.look(pages, mapping)
        });
    }

    /// The same, once what has been read through these mappings of files has been returned. That is
    /// not expected of the next step.
    pub fn measure_afresh(&self, mappings: impl Iterator<Item = Range<usize>>) {
        mappings.for_each(|addresses| mapping::page_out(&addresses));
        self.trim_outside();
        self.keeping(&mut self.lock(), |keeper, _, _| {
            keeper.outside.forget_peak()
        });
    }

    /// The blocks that are paged out, and have taken memory by being written all the same.
    pub fn written_while_away(&self) -> Vec<usize> {
        let away: Vec<_> = (self.lock().claims.iter())
            .filter(|(_, claim)| claim.is_paged && claim.is_absent)
            .map(|(&address, claim)| (address, claim.pages.clone()))
            .collect();
        let written = away
            .into_iter()
            .filter(|(_, pages)| !written_pages(pages.clone()).is_empty());
        written.map(|(address, _)| address).collect()
    }
}

impl State {
    pub(super) fn return_mapped_reads(&mut self) {
        let Some(keeper) = self.keeper.as_mut().filter(|keeper| keeper.cap.is_some()) else {
            return;
        };
        // Paged blocks stay protected for long, and the program may install another handler meanwhile.
        if !self.claims.is_empty() {
            let _ = signal::put_on_top();
        }
        let MappedReads { level, foreign } = &mut self.mapped_reads;
        let now = keeper.resident_files();
        if now <= *level + MOST_MAPPED_READS {
            *level = now.min(*level);
            return;
        }
        let parked = self.claims.values().filter(|claim| claim.file.is_some());
        (parked.map(|claim| &claim.pages).chain(&*foreign)).for_each(mapping::page_out);
        *level = keeper.resident_files();
    }
}
