//! Which pages have memory, so that the arena holds no more than its blocks ever touched at once.

use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::mapping::{Mapping, PAGE};

/// Each address that a page is moved to becomes a mapping, of the 65,530 that a process may have.
const MOST_MOVE_TARGETS: usize = 16_384;

#[derive(Default)]
pub(crate) struct Pages {
    /// The number of live blocks on each page that has any.
    users: FxHashMap<usize, u32>,
    /// Pages that have memory and no block.
    idle: BTreeSet<usize>,
    move_targets: FxHashSet<usize>,
    cannot_move: bool,
    /// Memory to return as soon as pages fall idle.
    owed: usize,
}

fn pages_of(block: &Range<usize>) -> Range<usize> {
    block.start / PAGE..block.end.div_ceil(PAGE)
}

impl Pages {
    pub(crate) fn bytes_in_use(&self) -> usize {
        self.users.len() * PAGE
    }

    pub(crate) fn bytes_idle(&self) -> usize {
        self.idle.len() * PAGE
    }

    pub(crate) fn bytes_resident(&self) -> usize {
        (self.users.len() + self.idle.len()) * PAGE
    }

    /// Counts a block that has not been handed out yet, and finds memory for its pages.
    pub(crate) fn occupy(&mut self, mapping: &Mapping, block: &Range<usize>) {
        let mut empty = Vec::new();
        for page in pages_of(block) {
            let users = self.users.entry(page).or_default();
            *users += 1;
            if *users == 1 && !self.idle.remove(&page) {
                empty.push(page);
            }
        }
        for page in empty {
            let Some(donor) = self.idle.pop_last() else {
                return;
            };
            let has_mappings_left =
                self.move_targets.len() < MOST_MOVE_TARGETS || self.move_targets.contains(&page);
            if has_mappings_left && !self.cannot_move {
                self.move_targets.insert(page);
                // SAFETY: the donor was idle, and the only block on `page` is the new one.
                match unsafe { mapping.move_page(donor, page) } {
                    Ok(()) => continue,
                    Err(_) => self.cannot_move = true,
                }
            }
            // SAFETY: the donor was idle. `page` will fault instead, so the total is the same.
            unsafe { mapping.discard(donor) };
        }
    }

    pub(crate) fn vacate(&mut self, block: &Range<usize>) {
        for page in pages_of(block) {
            let users = self.users.get_mut(&page).expect("the block was counted");
            *users -= 1;
            if *users == 0 {
                self.users.remove(&page);
                self.idle.insert(page);
            }
        }
    }

    /// Adds to what is owed, and returns as much of it as is idle.
    pub(crate) fn shed(&mut self, mapping: &Mapping, bytes: usize) {
        self.owed = (self.owed + bytes).min(self.bytes_resident());
        while self.owed >= PAGE
            && let Some(page) = self.idle.pop_last()
        {
            // SAFETY: an idle page has no block.
            unsafe { mapping.discard(page) };
            self.owed -= PAGE;
        }
    }

    pub(crate) fn return_idle(&mut self, mapping: &Mapping) {
        self.keep_idle(mapping, 0);
    }

    pub(crate) fn keep_idle(&mut self, mapping: &Mapping, most_bytes: usize) {
        while self.bytes_idle() > most_bytes
            && let Some(page) = self.idle.pop_last()
        {
            // SAFETY: an idle page has no block.
            unsafe { mapping.discard(page) };
        }
    }
}
