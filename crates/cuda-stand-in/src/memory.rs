//! The memory that queued work may touch. Device memory is ordinary memory at its real address.

#![allow(unsafe_code, reason = "work names memory by address")]

use std::collections::BTreeMap;
use std::{ptr, slice};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Device,
    Pinned,
}

/// An address, and the space that it must be in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place(pub(crate) Space, pub(crate) usize);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    Fill { to: Place, len: usize, byte: u8 },
    Copy { from: Place, to: Place, len: usize },
    Kernel(Kernel),
}

/// A framework's function, to be called once. It must not call the driver.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    pub(crate) run: extern "C" fn(usize),
    pub(crate) argument: usize,
    pub(crate) seconds: f64,
}

struct Region {
    space: Space,
    len: usize,
    /// `None` for memory that the driver's caller owns.
    _backing: Option<Vec<u8>>,
}

#[derive(Default)]
pub(crate) struct Memory {
    regions: BTreeMap<usize, Region>,
}

impl Memory {
    pub(crate) fn allocate(&mut self, space: Space, len: usize) -> usize {
        let mut backing = vec![0; len.max(1)];
        let address = backing.as_mut_ptr() as usize;
        self.insert(address, space, len, Some(backing));
        address
    }

    /// # Safety
    ///
    /// The range must stay writable until it is released.
    pub(crate) unsafe fn pin(&mut self, address: usize, len: usize) {
        self.insert(address, Space::Pinned, len, None);
    }

    /// Whether a region began there.
    pub(crate) fn release(&mut self, address: usize) -> bool {
        self.regions.remove(&address).is_some()
    }

    pub(crate) fn pinned_bytes(&self) -> usize {
        self.bytes_in(Space::Pinned)
    }

    pub(crate) fn bytes_in(&self, space: Space) -> usize {
        let regions = (self.regions.values()).filter(|region| region.space == space);
        regions.map(|region| region.len).sum()
    }

    pub(crate) fn allows(&self, work: Work) -> bool {
        match work {
            Work::Fill { to, len, .. } => self.holds(to, len),
            Work::Copy { from, to, len } => self.holds(from, len) && self.holds(to, len),
            Work::Kernel(_) => true,
        }
    }

    /// Does the work, unless its memory has gone since it was queued.
    pub(crate) fn run(&mut self, work: Work) -> Result<(), Work> {
        if !self.allows(work) {
            return Err(work);
        }
        // SAFETY: every range is inside a region, and a region is writable while it is listed.
        unsafe {
            match work {
                Work::Fill { to, len, byte } => ptr::write_bytes(to.1 as *mut u8, byte, len),
                Work::Copy { from, to, len } => ptr::copy(from.1 as *const u8, to.1 as _, len),
                Work::Kernel(kernel) => (kernel.run)(kernel.argument),
            }
        }
        Ok(())
    }

    pub(crate) fn read(&self, from: Place, len: usize) -> Vec<u8> {
        assert!(self.holds(from, len), "{from:?} does not hold {len} bytes");
        // SAFETY: the range is inside a region, and `&self` keeps work from running.
        unsafe { slice::from_raw_parts(from.1 as *const u8, len) }.to_vec()
    }

    fn insert(&mut self, address: usize, space: Space, len: usize, backing: Option<Vec<u8>>) {
        let region = Region {
            space,
            len,
            _backing: backing,
        };
        self.regions.insert(address, region);
    }

    fn holds(&self, Place(space, address): Place, len: usize) -> bool {
        let nearest = self.regions.range(..=address).next_back();
        nearest.is_some_and(|(start, region)| {
            region.space == space && address + len <= start + region.len
        })
    }
}
