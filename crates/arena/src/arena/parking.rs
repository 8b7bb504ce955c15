//! Takes a block's memory away while any thread may go on using its address.
//!
//! Out, the block is write-protected while it is copied to a file. If no write came, writers are
//! held up while a private mapping of that file replaces its pages. From then on the kernel serves
//! every use. In, the file is read into spare pages. Writers are held up again while the pages that
//! they wrote through the mapping are copied over those, and the spare pages replace the mapping.
//!
//! A paged block comes back write-protected, so its copy is known to be right until the first write.
//! A system call cannot write such a block. So one whose address the program has comes back open,
//! and a hash says whether it has changed.

use std::ops::Range;
use std::os::fd::AsFd;
use std::{io, ptr, slice};

use ebbtide_residency::{DeviceError, DeviceMemory, HostView, Parked, RawMemory, Watched};
use twox_hash::XxHash3_128;

use super::claims::Handle;
use super::{Arena, LARGE_ALIGNMENT};
use crate::guard::Guard;
use crate::mapping;
use crate::pagemap::written_pages;
use crate::pages::{pages_of, part_on};
use crate::spare::Spare;

/// How a write to a block that has a copy is found out.
enum Watch {
    Guard(Guard),
    Hash(u128),
}

struct WatchedBlock {
    /// It goes before the handle.
    watch: Watch,
    handle: Handle,
}

struct ParkedBlock {
    /// The pages that a load fills. They count as the block's.
    landing: Option<Spare>,
    /// Once it is back, if its copy is still right. Before that, the hash that it left with.
    watch: Option<Watch>,
    handle: Handle,
}

impl Arena {
    /// Whether there is a block of this size at this address, and it is whole pages of the system's.
    pub fn may_park(&self, address: usize, size: usize) -> bool {
        self.contains(address)
            && self.extent(address, size).is_some()
            && (self.lock().blocks.get(&address)).is_some_and(|block| block.size == size)
    }

    /// Begins to park a block, or refuses. The tier must give views of files.
    ///
    /// # Safety
    ///
    /// No system call may write the block until it is back, and no thread that has blocked
    /// `SIGSEGV`. Each copy must end before the memory that was lent to it is given up, the view
    /// must be of the block's copy, and only a block whose bytes nobody needs may be discarded.
    pub unsafe fn watch(&self, address: usize, size: usize) -> Option<Box<dyn Watched>> {
        watch(
            self.contains(address)
                .then(|| self.claim(address, size, false))??,
        )
    }

    /// The same for a block that is [paged](Self::page), of the size that was given for it.
    ///
    /// # Safety
    ///
    /// As for [`Self::watch`], and that lasts while it is back and watched, unless it is
    /// [exposed](Self::expose). What this gives must be dropped before a guest is freed.
    pub unsafe fn watch_paged(&self, address: usize, size: usize) -> Option<Box<dyn Watched>> {
        watch(self.claim(address, size, true)?)
    }
}

fn watch(handle: Handle) -> Option<Box<dyn Watched>> {
    // SAFETY: the block is whole pages, and the claim keeps other guards and blocks off them.
    let watch = Watch::Guard(unsafe { Guard::watching(handle.pages.clone()) }.ok()?);
    Some(Box::new(WatchedBlock { watch, handle }))
}

/// # Safety
///
/// The range must be readable, and nothing may write it meanwhile.
unsafe fn hash(start: usize, size: usize) -> u128 {
    // SAFETY: the caller promises it.
    XxHash3_128::oneshot(unsafe {
        slice::from_raw_parts(ptr::with_exposed_provenance(start), size)
    })
}

impl Watched for WatchedBlock {
    fn memory(&self) -> DeviceMemory {
        // SAFETY: the handle keeps the range, and a copy that a write has spoiled is never used.
        DeviceMemory::Raw(unsafe { RawMemory::new(self.handle.pages.start, self.handle.size) })
    }

    fn is_unwritten(&self) -> bool {
        let is_noticed = matches!(&self.watch, Watch::Guard(guard) if !guard.is_unwritten());
        !is_noticed && self.handle.has_owner()
    }

    fn park(self: Box<Self>, copy: HostView) -> Option<Box<dyn Parked>> {
        let (HostView::File { file, offset }, true) = (copy, self.is_unwritten()) else {
            return None;
        };
        let Handle { pages, size, .. } = &self.handle;
        let mut mapped = Spare::of_file(file.as_fd(), offset, pages.len()).ok()?;
        let held = match &self.watch {
            Watch::Guard(guard) => guard.hold().then_some(None)?,
            // SAFETY: the handle keeps the range, which has no other guard, and writers are held up.
            Watch::Hash(known) => unsafe {
                let guard = Guard::holding(pages.clone()).ok()?;
                (hash(pages.start, *size) == *known).then_some(Some(guard))?
            },
        };
        // SAFETY: the file has the block's bytes, and no write gets by until the guard goes.
        unsafe { mapped.move_over(pages.clone()) }.ok()?;
        drop(held);
        let Self { watch, mut handle } = *self;
        let watch = Some(watch).filter(|watch| matches!(watch, Watch::Hash(_)));
        handle.set_file(Some(file));
        handle.count_as_absent();
        Some(Box::new(ParkedBlock {
            landing: None,
            watch,
            handle,
        }))
    }
}

impl ParkedBlock {
    /// After a failure halfway the block still reads right, and the pages that have moved count as
    /// written in the next try.
    fn replace_mapping(&mut self) -> io::Result<Option<Watch>> {
        let Handle { pages, size, .. } = &self.handle;
        let landing = self.landing.as_mut().expect("there has been a load");
        // SAFETY: the handle keeps the range, and the guard that watched it has gone.
        let guard = unsafe { Guard::holding(pages.clone()) }?;
        let written = written_pages(pages.clone());
        for &page in &written {
            let from = ptr::with_exposed_provenance::<u8>(page);
            let to = ptr::with_exposed_provenance_mut(landing.start() + (page - pages.start));
            // SAFETY: the two ranges are of one size, the load has ended, and writers are held up.
            unsafe { ptr::copy_nonoverlapping(from, to, LARGE_ALIGNMENT) };
        }
        let keeps_copy = self.handle.is_paged && written.is_empty();
        let hashed = match self.watch.take() {
            _ if !keeps_copy || !self.handle.is_exposed() => None,
            // SAFETY: the load has ended, and nobody else knows the address.
            None => Some(Watch::Hash(unsafe { hash(landing.start(), *size) })),
            known => known,
        };
        let stays_guarded = keeps_copy && hashed.is_none();
        if stays_guarded {
            landing.make_read_only()?;
        }
        // Each huge page may be a mapping of its own, and most kernels move only one at a time.
        // SAFETY: the landing now has the block's bytes.
        let mut move_part = |part: Range<usize>| unsafe { landing.move_over(part) };
        pages_of(pages).try_for_each(|page| move_part(part_on(page, pages)))?;
        Ok(match stays_guarded {
            true => guard.into_watch().map(Watch::Guard),
            false => hashed,
        })
    }
}

impl Parked for ParkedBlock {
    fn allocate(&mut self) -> Result<DeviceMemory, DeviceError> {
        assert!(self.landing.is_none(), "a block has one load at a time");
        let landing = Spare::like(&self.handle.pages).map_err(cannot_return)?;
        let start = self.landing.insert(landing).start();
        // SAFETY: the landing is new, and its pages lie as the block's do. Only the load knows its
        // address, and that ends before the landing goes.
        unsafe {
            self.handle.count_as_landing(start);
            Ok(DeviceMemory::Raw(RawMemory::new(start, self.handle.size)))
        }
    }

    fn free(&mut self) {
        if self.landing.take().is_some() {
            self.handle.count_as_absent();
        }
    }

    fn move_in(&mut self) -> Result<(), DeviceError> {
        self.watch = self.replace_mapping().map_err(cannot_return)?;
        self.landing = None;
        self.handle.count_as_landed();
        self.handle.set_file(None);
        Ok(())
    }

    fn into_watched(self: Box<Self>) -> Option<Box<dyn Watched>> {
        let Self { watch, handle, .. } = *self;
        let watch = watch?;
        Some(Box::new(WatchedBlock { watch, handle }))
    }

    fn is_copy_current(&self, bytes: Range<usize>) -> bool {
        let first = bytes.start / LARGE_ALIGNMENT * LARGE_ALIGNMENT;
        let [start, end] = [first, bytes.end.next_multiple_of(LARGE_ALIGNMENT)]
            .map(|offset| self.handle.pages.start + offset);
        self.handle.has_owner() && written_pages(start..end).is_empty()
    }

    fn discard(self: Box<Self>) {
        // SAFETY: the caller of `watch` promises that nobody needs the bytes.
        if unsafe { mapping::renew(self.handle.pages.clone()) }.is_ok() {
            self.handle.set_file(None);
        }
    }
}

fn cannot_return(error: io::Error) -> DeviceError {
    DeviceError(format!(
        "cannot bring an offloaded tensor back into RAM: {error}; free some memory, or raise vm.max_map_count"
    ))
}
