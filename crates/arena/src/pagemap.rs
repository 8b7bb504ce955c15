//! What the kernel says of single pages: which have been written, and which have no memory.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::param::page_size;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_A_FILE: u64 = 1 << 61;
const MAPPED_ONCE: u64 = 1 << 56;

const PAGES_AT_ONCE: usize = 8192;

pub(crate) struct Pagemap(File);

impl Pagemap {
    /// `None` if the system will not say.
    pub(crate) fn open() -> Option<Self> {
        Self::if_truthful(File::open("/proc/self/pagemap").ok()?)
    }

    /// A sandbox may answer with zeros, and this thread's stack is surely written.
    fn if_truthful(file: File) -> Option<Self> {
        let pagemap = Self(file);
        let stack = (&raw const pagemap).addr();
        let entry = pagemap.entries(stack..stack + page_size())?.next()?;
        is_written(entry).then_some(pagemap)
    }

    fn entries(&self, addresses: Range<usize>) -> Option<impl Iterator<Item = u64> + use<>> {
        let mut entries = vec![[0; 8]; addresses.len() / page_size()];
        let offset = (addresses.start / page_size() * 8) as u64;
        (self.0.read_exact_at(entries.as_flattened_mut(), offset)).ok()?;
        Some(entries.into_iter().map(u64::from_ne_bytes))
    }

    /// How much of these anonymous pages has no memory.
    ///
    /// One that has only been read maps the kernel's page of zeros, which everyone shares. After a
    /// fork, that cannot be told from a page that is shared with the child.
    pub(crate) fn absent_bytes(&self, addresses: Range<usize>, has_forked: bool) -> usize {
        let backed = PRESENT | if has_forked { 0 } else { MAPPED_ONCE };
        let piece = PAGES_AT_ONCE * page_size();
        let entries = (addresses.clone().step_by(piece))
            .filter_map(|start| self.entries(start..addresses.end.min(start + piece)));
        entries.flatten().filter(|it| it & backed != backed).count() * page_size()
    }
}

fn is_written(entry: u64) -> bool {
    entry & SWAPPED != 0 || entry & (PRESENT | OF_A_FILE) == PRESENT
}

/// The pages of a private mapping that may have been written: all, if the system will not say.
pub(crate) fn written_pages(addresses: Range<usize>) -> Vec<usize> {
    pages_by(Pagemap::open(), addresses)
}

fn pages_by(pagemap: Option<Pagemap>, addresses: Range<usize>) -> Vec<usize> {
    let pages = addresses.clone().step_by(page_size());
    match pagemap.and_then(|it| it.entries(addresses)) {
        Some(entries) => (pages.zip(entries))
            .filter_map(|(address, entry)| is_written(entry).then_some(address))
            .collect(),
        None => pages.collect(),
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;
    use crate::spare::Spare;

    #[test]
    fn only_written_pages_count_unless_the_system_will_not_say() {
        let page = page_size();
        let file = File::open(std::env::current_exe().unwrap()).unwrap();
        let mapped = Spare::of_file(file.as_fd(), 0, 3 * page).unwrap();
        let [first, second, third, end] = [0, 1, 2, 3].map(|it| mapped.start() + it * page);
        // SAFETY: both pages are mapped, and private.
        unsafe { (second as *mut u8).write_volatile((first as *const u8).read_volatile()) };
        assert_eq!(written_pages(first..end), [second]);
        let liar = Pagemap::if_truthful(File::open("/dev/zero").unwrap());
        assert_eq!(pages_by(liar, first..end), [first, second, third]);
    }
}
