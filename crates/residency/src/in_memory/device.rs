//! The smallest framework: storages are vectors, and the program says which it holds.

use ebbtide_ir::{Bytes, StorageKey, StorageRef};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{Device, DeviceError, DeviceMemory, RecipeId, SharedBytes, Usage};

/// Fills fresh and freed memory, so that a missing wait shows as wrong bytes.
const POISON: u8 = 0xDD;

/// A [`Device`] over vectors. Methods panic on a key that is not a live storage's.
#[derive(Default)]
pub struct InMemoryDevice {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    storages: FxHashMap<StorageKey, Storage>,
    /// Reused as an allocator reuses addresses.
    spare_keys: Vec<StorageKey>,
    usage: Usage,
}

#[derive(Default)]
struct Storage {
    memory: Option<SharedBytes>,
    held: bool,
    recipe: Option<Vec<u8>>,
}

impl State {
    fn storage(&mut self, key: StorageKey) -> &mut Storage {
        self.storages.get_mut(&key).expect("the storage is alive")
    }

    fn swap(&mut self, key: StorageKey, contents: Option<Vec<u8>>) {
        let taken = Bytes(contents.as_ref().map_or(0, Vec::len) as u64);
        let memory = contents.map(|contents| SharedBytes::new(contents.into()));
        if let Some(old) = std::mem::replace(&mut self.storage(key).memory, memory) {
            let mut old = old.lock();
            old.fill(POISON);
            self.usage.allocated -= Bytes(old.len() as u64);
        }
        self.usage.allocated += taken;
        self.usage.peak = self.usage.peak.max(self.usage.allocated);
    }
}

impl InMemoryDevice {
    /// Allocates a storage that the program does not hold.
    pub fn create(&self, contents: Vec<u8>) -> StorageRef {
        let mut state = self.state.lock();
        let unused = StorageKey(state.storages.len());
        let key = state.spare_keys.pop().unwrap_or(unused);
        let bytes = Bytes(contents.len() as u64);
        state.storages.insert(key, Storage::default());
        state.swap(key, Some(contents));
        StorageRef { key, bytes }
    }

    /// Frees a storage for good.
    pub fn destroy(&self, key: StorageKey) {
        let mut state = self.state.lock();
        state.swap(key, None);
        state.storages.remove(&key);
        state.spare_keys.push(key);
    }

    /// Says whether the program can reach a storage, which then may not move.
    pub fn set_held(&self, key: StorageKey, held: bool) {
        self.state.lock().storage(key).held = held;
    }

    /// Gives a storage a recipe, which produces `contents`.
    pub fn set_recipe(&self, key: StorageKey, contents: Vec<u8>) {
        self.state.lock().storage(key).recipe = Some(contents);
    }

    /// Whatever is in a storage's memory, or `None` if it has none.
    pub fn read(&self, key: StorageKey) -> Option<Vec<u8>> {
        let memory = self.state.lock().storage(key).memory.clone();
        memory.map(|memory| memory.lock().clone())
    }

    /// Overwrites a resident storage in place.
    pub fn write(&self, key: StorageKey, contents: &[u8]) {
        self.resident(key).lock().copy_from_slice(contents);
    }

    /// The bytes in resident storages.
    pub fn allocated(&self) -> Bytes {
        self.state.lock().usage.allocated
    }

    fn resident(&self, key: StorageKey) -> SharedBytes {
        let memory = self.state.lock().storage(key).memory.clone();
        memory.expect("the storage is resident")
    }
}

impl Device for InMemoryDevice {
    fn may_move(&self, storage: StorageKey, _bytes: Bytes) -> bool {
        !self.state.lock().storage(storage).held
    }

    fn memory(&self, storage: StorageKey) -> DeviceMemory {
        DeviceMemory::Shared(self.resident(storage))
    }

    fn allocate(&self, storage: StorageKey, bytes: Bytes) -> Result<(), DeviceError> {
        self.state
            .lock()
            .swap(storage, Some(vec![POISON; bytes.0 as usize]));
        Ok(())
    }

    fn free(&self, storage: StorageKey) {
        self.state.lock().swap(storage, None);
    }

    fn usage(&self) -> Usage {
        let usage = &mut self.state.lock().usage;
        let reading = *usage;
        usage.peak = usage.allocated;
        reading
    }

    fn announces_allocations(&self) -> bool {
        true
    }

    fn recipe(&self, storage: StorageKey) -> Option<RecipeId> {
        let has_recipe = self.state.lock().storage(storage).recipe.is_some();
        has_recipe.then_some(RecipeId(storage.0 as u64))
    }

    fn rerun(&self, storage: StorageKey, _recipe: RecipeId) -> Result<(), DeviceError> {
        let mut state = self.state.lock();
        let contents = state.storage(storage).recipe.clone();
        state.swap(storage, contents);
        Ok(())
    }
}
