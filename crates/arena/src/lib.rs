//! A RAM allocator for tensors whose resident size follows its live blocks.
//!
//! `malloc` either keeps freed tensors, so that offloading frees nothing, or unmaps them, and the
//! page faults slow a step badly. This arena does neither. It hands out best-fit ranges of one
//! large reservation, and backs them with 2 MiB huge pages. When a block lands where no page is,
//! an idle page is *moved* there, which costs about a twentieth of a fault. So the gaps between
//! blocks take no memory, except within the pages that they share with live blocks.
//!
//! Idle pages stay only while steps reuse them, and make way as the rest of the process grows.
//! A block can also be [parked](Arena::watch): a file then stands in for its memory, at its address.
//! One that is [paged](Arena::page) keeps that copy while it is back, until it is written.
//!
//! ```
//! let arena = ebbtide_arena::Arena::with_capacity(1 << 30)?;
//! let block = arena.allocate(3 << 20).expect("there is room");
//! assert_eq!(arena.usage().allocated, 3 << 20);
//! // SAFETY: the block came from this arena, and is not used again.
//! unsafe { arena.free(block) };
//! assert_eq!(arena.usage().allocated, 0);
//! # Ok::<(), std::io::Error>(())
//! ```

#![allow(unsafe_code)]

mod arena;
mod demand;
mod estimate;
mod global;
mod guard;
mod keeper;
mod lifetimes;
mod map_count;
mod mapping;
mod outside;
mod overhead;
mod pagemap;
mod pages;
mod resident;
mod signal;
mod spare;
mod watcher;

pub use arena::{Arena, ArenaUsage, Lease, PagedBlock};
pub use keeper::ProcessMemory;
pub use lifetimes::Life;
pub use overhead::Overhead;
pub use resident::ResidentMemory;
