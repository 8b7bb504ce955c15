//! The pager's recipes under their lock, and the pins that keep their inputs.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::thread::ThreadId;

use ebbtide_ir::{Bytes, StorageKey, StorageRef};
use ebbtide_residency::{BufferId, Recipe, Reruns};
use parking_lot::ReentrantMutexGuard;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Pager;
use crate::recipes::{CallId, Check, Custody, Graph, OpTag, Verdicts};

#[derive(Default)]
pub(super) struct Recipes {
    pub(super) graph: Graph,
    pub(super) verdicts: Verdicts,
    /// The storages that are waiting for a rerun.
    pub(super) checks: FxHashMap<StorageKey, Check>,
    /// The storages whose rerun gave other bytes.
    pub(super) lost: FxHashMap<BufferId, OpTag>,
    /// The call whose op is running for the first time on each thread.
    pub(super) capturing: SmallVec<[(ThreadId, CallId); 1]>,
    pub(super) recomputed: Bytes,
    pub(super) tried: Bytes,
    /// What the write barrier has copied since the last step ended.
    pub(super) preserved: Bytes,
    is_watching_writes: bool,
}

/// Pins at once, and unpins only when it is dropped: freeing a storage can wait for a lock of the
/// program's, such as Python's, so it must happen with none of ours held.
pub(super) struct Keeper<'a> {
    pager: &'a Pager,
    reruns: &'a dyn Reruns,
    unpinned: SmallVec<[StorageKey; 8]>,
    unreserved: SmallVec<[StorageKey; 8]>,
    discarded: SmallVec<[Arc<dyn Recipe>; 2]>,
}

impl<'a> Keeper<'a> {
    /// `None` if the device cannot rerun.
    pub(super) fn new(pager: &'a Pager) -> Option<Self> {
        Some(Self {
            reruns: pager.residency.device().reruns()?,
            pager,
            unpinned: SmallVec::new(),
            unreserved: SmallVec::new(),
            discarded: SmallVec::new(),
        })
    }

    pub(super) fn reruns(&self) -> &'a dyn Reruns {
        self.reruns
    }

    /// Takes over the pin that a new storage came with.
    pub(super) fn adopt(&mut self, storage: StorageRef) -> StorageRef {
        self.unpinned.push(storage.key);
        storage
    }

    /// Waits until no other thread is running a call again, and keeps any from starting.
    pub(super) fn exclude_reruns(&self) -> ReentrantMutexGuard<'a, ()> {
        let lock = &self.pager.rerunning;
        let mut guard = lock.try_lock();
        if guard.is_none() {
            self.reruns.stand_aside(&mut || guard = Some(lock.lock()));
        }
        guard.unwrap_or_else(|| lock.lock())
    }

    /// Locks the recipes. The pager's state and the residency layer may be used meanwhile.
    pub(super) fn lock(&self) -> Locked<'a> {
        Locked {
            recipes: self.pager.recipes.lock(),
            reruns: self.reruns,
        }
    }
}

/// A pinned storage is bound like a saved one, so that it can be offloaded too.
impl Custody for Keeper<'_> {
    fn is_saved(&self, storage: StorageKey) -> bool {
        self.pager.residency.lookup(storage).is_some()
    }

    fn pin(&mut self, storage: StorageRef, is_saved: bool) {
        self.reruns.pin(storage);
        if !is_saved {
            let id = self.pager.residency.bind(storage);
            self.pager.state.lock().victims.note_pin(id, storage);
        }
    }

    fn unpin(&mut self, storage: StorageKey, is_saved: bool) {
        if !is_saved {
            self.pager.forget(storage);
        }
        self.unpinned.push(storage);
    }

    fn reserve(&mut self, storage: StorageKey) {
        self.reruns.reserve(storage);
    }

    fn unreserve(&mut self, storage: StorageKey) {
        self.unreserved.push(storage);
    }

    fn discard(&mut self, recipe: Arc<dyn Recipe>) {
        self.discarded.push(recipe);
    }
}

impl Drop for Keeper<'_> {
    fn drop(&mut self) {
        (self.unreserved.iter()).for_each(|&storage| self.reruns.unreserve(storage));
        (self.unpinned.iter()).for_each(|&storage| self.reruns.unpin(storage));
    }
}

/// Keeps the write barrier up for as long as there is a recipe.
pub(super) struct Locked<'a> {
    recipes: parking_lot::MutexGuard<'a, Recipes>,
    reruns: &'a dyn Reruns,
}

impl Deref for Locked<'_> {
    type Target = Recipes;

    fn deref(&self) -> &Recipes {
        &self.recipes
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Recipes {
        &mut self.recipes
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let has_recipes = !self.graph.is_empty();
        if std::mem::replace(&mut self.is_watching_writes, has_recipes) != has_recipes {
            self.reruns.watch_writes(has_recipes);
        }
    }
}
