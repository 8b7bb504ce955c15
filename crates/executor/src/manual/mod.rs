//! When storages move that the user has chosen to swap.
//!
//! A [`SwapGroup`] moves when its owner says so, and a [`SwapQueue`] by itself. Like a schedule,
//! both are advice: a storage that the program can reach stays, and a use brings back whatever
//! has not been loaded.

mod group;
mod queue;
mod unbudgeted;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use ebbtide_ir::{ActionKind, Bytes, StorageKey};
use ebbtide_residency::{BufferId, Location, ResidencyManager};

pub use group::SwapGroup;
pub use queue::{SwapQueue, Ticket};
pub use unbudgeted::Unbudgeted;

use crate::pager::{Exit, Pager};

static SWAPPED: AtomicU64 = AtomicU64::new(0);

/// The size of all the copies to the host that groups and queues have started in this process.
pub fn total_swapped() -> Bytes {
    Bytes(SWAPPED.load(Relaxed))
}

/// Whoever moves a storage: a session's pager, or [`Unbudgeted`].
pub trait Mover: Send + Sync {
    /// The layer that moves the bytes.
    fn residency(&self) -> &ResidencyManager;

    /// Makes a move if it can. A fault is the mover's to report.
    fn try_move(&self, action: ActionKind, id: BufferId);
}

impl Mover for Pager {
    fn residency(&self) -> &ResidencyManager {
        Pager::residency(self)
    }

    fn try_move(&self, action: ActionKind, id: BufferId) {
        self.attempt(action, id, Exit::Evict);
    }
}

/// A saved storage. It keeps nothing alive, and does nothing once the storage has died.
#[derive(Clone)]
pub struct Swappable {
    mover: Weak<dyn Mover>,
    id: BufferId,
}

impl Swappable {
    /// `None` unless the mover has been told that the storage is saved.
    pub fn find(mover: &Arc<dyn Mover>, storage: StorageKey) -> Option<Self> {
        Some(Self {
            mover: Arc::downgrade(mover),
            id: mover.residency().lookup(storage)?,
        })
    }

    fn is_same(&self, other: &Self) -> bool {
        self.id == other.id && self.mover.ptr_eq(&other.mover)
    }

    /// A forked child hears of no deaths among its parent's storages, and ends none of their copies.
    fn mover(&self) -> Option<Arc<dyn Mover>> {
        (self.mover.upgrade()).filter(|it| !it.residency().device().is_inherited())
    }

    fn locate(&self) -> Option<(Location, Bytes)> {
        self.mover()?.residency().locate(self.id)
    }

    fn is_at(&self, place: Location) -> bool {
        self.locate().is_some_and(|(location, _)| location == place)
    }

    fn is_copying(&self) -> bool {
        self.mover()
            .is_some_and(|mover| mover.residency().is_copying(self.id))
    }

    /// Says whether the storage was at `from`, and no longer is.
    fn leave(&self, from: Location, action: ActionKind) -> bool {
        let Some(mover) = self.mover().filter(|_| self.is_at(from)) else {
            return false;
        };
        mover.try_move(action, self.id);
        !self.is_at(from)
    }

    fn start_offload(&self) {
        if self.leave(Location::Device, ActionKind::CopyD2H) {
            SWAPPED.fetch_add(self.locate().map_or(0, |(_, bytes)| bytes.0), Relaxed);
        }
    }

    fn finish_offload(&self) {
        self.leave(Location::Both, ActionKind::ReleaseDevice);
    }

    /// Says whether it started one.
    fn start_load(&self) -> bool {
        self.leave(Location::Host, ActionKind::CopyH2D)
    }
}
