//! Reads the device's memory at each entry, to find what a limit leaves for the step.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_arena::Arena;
use ebbtide_executor::Ceiling;
use ebbtide_host::Capacity;
use ebbtide_ir::Bytes;
use ebbtide_libtorch::{TorchCache, UNSEEN_RAM};
use ebbtide_residency::BlockCache;

use crate::Error;
use crate::memory_limit::MemoryLimit;
use crate::ranks::LocalRanks;
use crate::set_aside::SetAside;

/// The automatic limit leaves one part in this many of what the process could get.
const MEMORY_PER_RESERVE: u64 = 10;
/// Asking the system takes longer than a small step does, so its answer is reused for this long.
const ANSWER_LIFE: Duration = Duration::from_secs(1);

pub(crate) struct Gauge {
    limit: MemoryLimit,
    memory: Memory,
    resolved: Option<(Instant, Limits)>,
    set_aside: SetAside,
}

pub(crate) struct Reading {
    /// If all state stays where it is.
    pub(crate) ceiling: Ceiling,
    /// The part of its `in_use` that is only set aside.
    pub(crate) set_aside: Bytes,
    /// What to raise unless state can move.
    pub(crate) too_low: Option<Error>,
}

pub(crate) enum Memory {
    Ram(LocalRanks),
    Gpu(Arc<TorchCache>),
}

/// What the process has of a device's memory.
#[derive(Clone, Copy)]
struct Footprint {
    in_use: Bytes,
    /// Kept by the allocator for reuse.
    cached: Bytes,
    /// Taken during the last step by what is no tensor, and free again.
    passing: Bytes,
}

#[derive(Clone, Copy)]
struct Limits {
    asked: Bytes,
    /// No more than a GPU will give. RAM can be overcommitted, so there it is what was asked for.
    held: Bytes,
}

impl Gauge {
    pub(crate) fn new(limit: MemoryLimit, memory: Memory) -> Self {
        Self {
            limit,
            memory,
            resolved: None,
            set_aside: SetAside::default(),
        }
    }

    /// For a step that starts now.
    pub(crate) fn read(&mut self) -> Result<Reading, Error> {
        let mut footprint = self.memory.footprint()?;
        let Limits { asked, held: limit } = self.resolve(footprint)?;
        if footprint.in_use >= asked
            && let (Memory::Ram(..), Ok(arena)) = (&self.memory, Arena::global())
        {
            arena.return_fragments();
            footprint = self.memory.footprint()?;
        }
        let mut in_use = footprint.in_use;
        let too_low = (in_use >= asked && self.limit != MemoryLimit::Automatic).then_some(
            Error::LimitTooLow {
                limit: asked,
                in_use,
            },
        );
        let set_aside = self.set_aside.after(footprint.passing);
        if let Memory::Ram(..) = self.memory {
            in_use += UNSEEN_RAM + set_aside;
        }
        let ceiling = Ceiling { limit, in_use };
        self.trim_cache(ceiling.room());
        Ok(Reading {
            ceiling,
            set_aside,
            too_low,
        })
    }

    /// In RAM, pages that the allocator keeps for reuse count toward the limit too.
    pub(crate) fn trim_cache(&self, most: Bytes) {
        if let (Memory::Ram(..), Ok(arena)) = (&self.memory, Arena::global()) {
            arena.keep_idle(most.0 as usize);
        }
    }

    pub(crate) fn is_automatic(&self) -> bool {
        self.limit == MemoryLimit::Automatic
    }

    /// What is in use apart from paged state on a GPU, with what the last step took in passing.
    pub(crate) fn in_use(&self) -> Option<Bytes> {
        let footprint = self.memory.footprint().ok()?;
        Some(footprint.in_use + footprint.passing)
    }

    /// The most that the process could have.
    pub(crate) fn attainable(&self) -> Option<Bytes> {
        let footprint = self.memory.footprint().ok()?;
        let free = self.memory.capacity().ok()?.free;
        Some(footprint.in_use + footprint.cached + free)
    }

    fn resolve(&mut self, footprint: Footprint) -> Result<Limits, Error> {
        if let Some((_, limits)) = self.resolved.filter(|(at, _)| at.elapsed() < ANSWER_LIFE) {
            return Ok(limits);
        }
        let asked = match self.limit {
            MemoryLimit::Size(size) => size,
            MemoryLimit::Fraction(_) => self.limit.within(self.memory.capacity()?.total),
            MemoryLimit::Automatic => {
                let free = self.memory.capacity()?.free;
                automatic_limit(footprint.in_use, footprint.cached, free)
            }
        };
        let held = match &self.memory {
            Memory::Ram(..) => asked,
            Memory::Gpu(cache) => asked.min(cache.memory()?.attainable),
        };
        let limits = Limits { asked, held };
        self.resolved = Some((Instant::now(), limits));
        Ok(limits)
    }
}

/// The reserve gives way when the weights alone come near it, or nothing would be left for steps.
fn automatic_limit(in_use: Bytes, cached: Bytes, free: Bytes) -> Bytes {
    let unused = cached + free;
    let reserve = ((in_use + unused).0 / MEMORY_PER_RESERVE).min(unused.0 / 2);
    in_use + unused - Bytes(reserve)
}

impl Memory {
    fn footprint(&self) -> Result<Footprint, Error> {
        Ok(match self {
            Self::Ram(_) => {
                let process = Arena::global().ok().and_then(Arena::process_memory);
                let process = process.ok_or(Error::UnknownMemory)?;
                Footprint {
                    in_use: Bytes(process.in_use as u64),
                    cached: Bytes(process.idle as u64),
                    passing: Bytes(process.taken_in_last_step as u64),
                }
            }
            Self::Gpu(cache) => {
                let in_use = cache.allocated().saturating_sub(cache.paged_state());
                Footprint {
                    in_use,
                    cached: cache.reserved().saturating_sub(in_use),
                    passing: Bytes::ZERO,
                }
            }
        })
    }

    /// This process's share: ranks have a GPU each, and one host between them.
    fn capacity(&self) -> Result<Capacity, Error> {
        match self {
            Self::Ram(ranks) => {
                let host = Capacity::of_host().ok_or(Error::UnknownMemory)?;
                Ok(Capacity {
                    total: ranks.divide(host.total),
                    free: ranks.divide(host.free),
                })
            }
            Self::Gpu(cache) => {
                let memory = cache.memory()?;
                Ok(Capacity {
                    total: memory.total,
                    free: memory.attainable.saturating_sub(cache.reserved()),
                })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_automatic_limit_holds_still_as_the_process_grows_and_always_leaves_room() {
        let limit =
            |in_use, cached, free| automatic_limit(Bytes(in_use), Bytes(cached), Bytes(free)).0;
        assert_eq!(limit(100, 0, 900), 900);
        assert_eq!(limit(300, 600, 100), 900);
        assert_eq!(limit(940, 0, 60), 970);
    }
}
