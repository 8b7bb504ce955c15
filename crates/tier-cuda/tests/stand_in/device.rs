//! A framework in miniature, whose allocator behaves as PyTorch's does on CUDA.

use std::collections::HashMap;

use ebbtide_cuda_stand_in::Compute;
use ebbtide_ir::{Bytes, StorageKey, StorageRef};
use ebbtide_residency::{Device, DeviceError, DeviceMemory, Stream, Usage};
use parking_lot::Mutex;

use crate::rig::{BLOCK, lend};

const POISON: u8 = 0xFF;

#[derive(Clone, Copy)]
struct Block {
    address: usize,
    owner: usize,
}

#[derive(Default)]
struct State {
    current_stream: usize,
    storages_made: usize,
    live: HashMap<StorageKey, Block>,
    /// By owner: only that stream may reuse a block, and it may do so at once.
    freed: HashMap<usize, Vec<usize>>,
}

/// Every storage is one block. Freeing it queues a kernel on its owner that poisons it.
pub struct StreamOrderedDevice {
    gpu: Compute,
    state: Mutex<State>,
}

impl StreamOrderedDevice {
    pub fn new(gpu: Compute) -> Self {
        Self {
            gpu,
            state: Mutex::default(),
        }
    }

    pub fn set_current_stream(&self, stream: usize) {
        self.state.lock().current_stream = stream;
    }

    pub fn create(&self) -> StorageRef {
        let mut state = self.state.lock();
        state.storages_made += 1;
        let (key, bytes) = (StorageKey(state.storages_made), Bytes(BLOCK as u64));
        drop(state);
        self.allocate(key, bytes).unwrap();
        StorageRef { key, bytes }
    }

    /// Queues a kernel that overwrites the storage.
    pub fn fill(&self, storage: StorageKey, byte: u8) {
        let state = self.state.lock();
        let block = state.live[&storage].address;
        self.gpu.fill(state.current_stream, block, BLOCK, byte);
    }

    /// Queues a kernel that reads the storage, and returns where it will put what it saw.
    pub fn read(&self, storage: StorageKey) -> usize {
        let state = self.state.lock();
        let (block, output) = (state.live[&storage].address, self.gpu.allocate(BLOCK));
        self.gpu.copy(state.current_stream, block, output, BLOCK);
        output
    }
}

impl Device for StreamOrderedDevice {
    fn may_move(&self, _: StorageKey, _: Bytes) -> bool {
        true
    }

    fn memory(&self, storage: StorageKey) -> DeviceMemory {
        lend(self.state.lock().live[&storage].address, BLOCK)
    }

    fn allocate(&self, storage: StorageKey, _: Bytes) -> Result<(), DeviceError> {
        let mut state = self.state.lock();
        let owner = state.current_stream;
        let reused = state.freed.entry(owner).or_default().pop();
        let address = reused.unwrap_or_else(|| self.gpu.allocate(BLOCK));
        state.live.insert(storage, Block { address, owner });
        Ok(())
    }

    fn free(&self, storage: StorageKey) {
        let mut state = self.state.lock();
        if let Some(Block { address, owner }) = state.live.remove(&storage) {
            self.gpu.fill(owner, address, BLOCK, POISON);
            state.freed.entry(owner).or_default().push(address);
        }
    }

    fn usage(&self) -> Usage {
        let allocated = Bytes((self.state.lock().live.len() * BLOCK) as u64);
        Usage::new(allocated, allocated)
    }

    fn announces_allocations(&self) -> bool {
        false
    }

    fn current_stream(&self) -> Stream {
        Stream::Native(self.state.lock().current_stream)
    }

    fn owner_stream(&self, storage: StorageKey) -> Stream {
        Stream::Native(self.state.lock().live[&storage].owner)
    }
}
