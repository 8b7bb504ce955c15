//! Decides which idle pages stay: those that steps use again, and that nothing else needs room from.

use std::time::Instant;

use crate::demand::Demand;
use crate::estimate::Estimate;
use crate::mapping::Mapping;
use crate::outside::Outside;
use crate::pages::Pages;
use crate::resident::ResidentMemory;

/// Less than this is not worth a thread.
const SMALLEST_WATCHED: usize = 16 << 20;

/// A reading of the process's resident memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessMemory {
    /// All but the idle pages.
    pub in_use: usize,
    /// The part of that which is mapped from files, such as code.
    pub of_files: usize,
    /// The arena's pages that hold no block, and are kept for reuse.
    pub idle: usize,
    /// What the last step took outside the arena, as for a NumPy array, and is now free again.
    pub taken_in_last_step: usize,
}

/// It lives for as long as the arena has a lease.
pub(crate) struct Keeper {
    pub(crate) demand: Demand,
    pub(crate) outside: Outside,
    pub(crate) estimate: Estimate,
    /// Idle pages may not take the process above this.
    pub(crate) cap: Option<usize>,
    process: ResidentMemory,
}

impl Keeper {
    pub(crate) fn new() -> Self {
        Self {
            demand: Demand::new(),
            outside: Outside::default(),
            estimate: Estimate::new(Instant::now()),
            cap: None,
            process: ResidentMemory::default(),
        }
    }

    /// A block has come or gone.
    pub(crate) fn note(&mut self, pages: &mut Pages, mapping: &Mapping) {
        let in_use = pages.bytes_in_use();
        pages.keep_idle(mapping, self.demand.most_idle(in_use));
        self.keep_cap(pages, mapping);
        self.demand.note(in_use, pages.bytes_idle());
        self.outside.note(in_use);
    }

    /// Makes way for the rest of the process, and gives the size of that.
    pub(crate) fn look(&mut self, pages: &mut Pages, mapping: &Mapping) -> i64 {
        let Some(level) = self.level(pages) else {
            return 0;
        };
        (self.estimate).sample(level, pages.landings, Instant::now());
        pages.keep_idle(mapping, self.outside.sample(level, pages.bytes_in_use()));
        self.keep_cap(pages, mapping);
        level
    }

    /// The size of the rest of the process, less the arena's pages that are yet to be touched.
    pub(crate) fn level(&mut self, pages: &Pages) -> Option<i64> {
        Some(level_outside(self.process.bytes()?, pages))
    }

    /// What the process will have once its blocks are filled, apart from idle pages.
    pub(crate) fn taken(&self, pages: &Pages) -> usize {
        self.estimate.bytes() + pages.bytes_in_use() + pages.guests
    }

    pub(crate) fn resident_files(&mut self) -> usize {
        (self.process.in_all_and_of_files()).map_or(0, |[_, of_files]| of_files)
    }

    fn keep_cap(&self, pages: &mut Pages, mapping: &Mapping) {
        if let Some(cap) = self.cap {
            pages.keep_idle(mapping, cap.saturating_sub(self.taken(pages)));
        }
    }

    /// Returns the pages that have long been idle, if that is due. Says whether it was.
    pub(crate) fn review(&mut self, pages: &mut Pages, mapping: &Mapping) -> bool {
        let needed = self.demand.review(pages.bytes_idle(), Instant::now());
        needed.map(|it| pages.keep_idle(mapping, it)).is_some()
    }

    /// Gives the size of the rest of the process.
    pub(crate) fn begin_step(&mut self, pages: &mut Pages, mapping: &Mapping) -> i64 {
        let level = self.look(pages, mapping);
        self.outside.begin_step();
        self.demand.begin_step(pages.bytes_in_use());
        level
    }

    pub(crate) fn end_step(&mut self, pages: &mut Pages, mapping: &Mapping) {
        pages.keep_idle(mapping, self.outside.end_step(pages.bytes_in_use()));
        self.demand.end_step(pages.bytes_resident());
        self.review(pages, mapping);
    }

    pub(crate) fn read(&mut self, pages: &Pages) -> Option<ProcessMemory> {
        let [process, of_files] = self.process.in_all_and_of_files()?;
        let level = level_outside(process, pages);
        Some(ProcessMemory {
            in_use: process.saturating_sub(pages.bytes_idle()),
            of_files,
            idle: pages.bytes_idle(),
            taken_in_last_step: self.outside.taken_in_last_step(level),
        })
    }

    /// A step is watched with no idle pages too, to learn what it takes beside its tensors.
    pub(crate) fn wants_watcher(&self, pages: &Pages) -> bool {
        let at_stake = match self.demand.is_in_step() {
            true => pages.bytes_resident(),
            false => pages.bytes_idle(),
        };
        at_stake >= SMALLEST_WATCHED || self.cap.is_some()
    }
}

fn level_outside(process: usize, pages: &Pages) -> i64 {
    process as i64 - (pages.bytes_resident() + pages.guests) as i64
}
