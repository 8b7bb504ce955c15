//! The arena's address range, and the system calls that give it memory.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

/// The size of a huge page: the unit in which memory is taken, moved and returned.
pub(crate) const PAGE: usize = 2 << 20;

/// Address space that costs nothing until opened, even under strict overcommit.
pub(crate) struct Mapping {
    unaligned: usize,
    size: usize,
}

impl Mapping {
    pub(crate) fn reserve(size: usize) -> io::Result<Self> {
        // SAFETY: a new mapping, at an address of the kernel's choosing, touches nothing else.
        let start = unsafe {
            mm::mmap_anonymous(
                ptr::null_mut(),
                size + PAGE,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )
        }?;
        let mapping = Self {
            unaligned: start.expose_provenance(),
            size,
        };
        mapping.use_huge_pages(0..size, true);
        Ok(mapping)
    }

    pub(crate) fn address(&self, offset: usize) -> NonNull<u8> {
        NonNull::new(self.pointer(offset).cast()).expect("nothing is mapped at zero")
    }

    pub(crate) fn addresses(&self, range: &Range<usize>) -> Range<usize> {
        self.pointer(range.start).addr()..self.pointer(range.end).addr()
    }

    pub(crate) fn offset_of(&self, address: usize) -> Option<usize> {
        address
            .checked_sub(self.pointer(0).addr())
            .filter(|&offset| offset < self.size)
    }

    /// Makes a range usable. The kernel refuses what it would refuse `malloc`.
    pub(crate) fn open(&self, range: Range<usize>) -> io::Result<()> {
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the range is inside this mapping, and only gains access.
        Ok(unsafe { mm::mprotect(self.pointer(range.start), range.len(), access) }?)
    }

    /// Gives a page's memory back to the system.
    ///
    /// # Safety
    ///
    /// No live block may touch the page.
    pub(crate) unsafe fn discard(&self, page: usize) {
        // SAFETY: the caller's promise is the same, and huge pages are made of the system's.
        unsafe { self.discard_range(page * PAGE..(page + 1) * PAGE) };
    }

    /// Gives a range's memory back to the system.
    ///
    /// # Safety
    ///
    /// The range must be whole pages of the system's, and no live block may touch it.
    pub(crate) unsafe fn discard_range(&self, range: Range<usize>) {
        let start = self.pointer(range.start);
        // SAFETY: the caller promises that nobody needs these bytes. A failure only costs memory.
        let _ = unsafe { mm::madvise(start, range.len(), Advice::LinuxDontNeed) };
    }

    /// Puts one new mapping with no memory in place of whatever a range has.
    ///
    /// # Safety
    ///
    /// The range must be whole pages of the system's, whose bytes nobody needs.
    pub(crate) unsafe fn renew(&self, range: Range<usize>, is_huge: bool) -> io::Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { renew(self.addresses(&range)) }?;
        self.use_huge_pages(range, is_huge);
        Ok(())
    }

    /// Moves one open page's memory to the address of another, here or elsewhere. Linux before 5.7 cannot.
    ///
    /// # Safety
    ///
    /// Neither page may hold bytes that anyone needs.
    pub(crate) unsafe fn move_page(&self, from: usize, to: usize) -> io::Result<()> {
        let (source, target) = (
            self.pointer(from * PAGE),
            ptr::with_exposed_provenance_mut(to),
        );
        let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
        // SAFETY: the caller gives up both pages' bytes, and both addresses stay mapped.
        let Err(error) = (unsafe { mm::mremap_fixed(source, PAGE, PAGE, flags, target) }) else {
            return Ok(());
        };
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE,
        );
        // SAFETY: a failed move may have unmapped its target. This fills that gap and no other.
        if unsafe { mm::mmap_anonymous(target, PAGE, access, flags) }
            .is_ok_and(|filled| filled == target)
        {
            // SAFETY: this advice changes no contents.
            let _ = unsafe { mm::madvise(target, PAGE, Advice::LinuxHugepage) };
        }
        Err(error.into())
    }

    pub(crate) fn use_huge_pages(&self, range: Range<usize>, are_wanted: bool) {
        let advice = match are_wanted {
            true => Advice::LinuxHugepage,
            false => Advice::LinuxNoHugepage,
        };
        // SAFETY: this advice changes no contents. Without it the arena is slower, but correct.
        let _ = unsafe { mm::madvise(self.pointer(range.start), range.len(), advice) };
    }

    fn pointer(&self, offset: usize) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.unaligned.next_multiple_of(PAGE) + offset)
    }
}

/// Puts a new mapping with no memory at these addresses, which may be another allocator's.
///
/// # Safety
///
/// As for [`Mapping::renew`].
pub(crate) unsafe fn renew(addresses: Range<usize>) -> io::Result<()> {
    let start = ptr::with_exposed_provenance_mut(addresses.start);
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: the caller gives up the range's bytes.
    unsafe { mm::mmap_anonymous(start, addresses.len(), access, flags) }?;
    Ok(())
}

/// Gives back the pages that have been read through a mapping of a file. Linux before 5.4 cannot.
pub(crate) fn page_out(addresses: &Range<usize>) {
    let start = ptr::with_exposed_provenance_mut(addresses.start);
    // SAFETY: this advice changes no contents, whatever is mapped there.
    let _ = unsafe { mm::madvise(start, addresses.len(), Advice::LinuxPageOut) };
}

/// Gives writable pages memory of their own, as a write would. Linux before 5.14 cannot.
pub(crate) fn populate(addresses: &Range<usize>) {
    let start = ptr::with_exposed_provenance_mut(addresses.start);
    // SAFETY: this advice changes no contents, whatever is mapped there.
    let _ = unsafe { mm::madvise(start, addresses.len(), Advice::LinuxPopulateWrite) };
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `reserve` mapped, and blocks end with their arena.
        let _ = unsafe {
            mm::munmap(
                ptr::with_exposed_provenance_mut(self.unaligned),
                self.size + PAGE,
            )
        };
    }
}
