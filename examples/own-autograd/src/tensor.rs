//! Matrices of `f32` that never change, and the heap that counts their bytes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};

/// Counts the bytes of every buffer that exists.
#[derive(Default)]
pub struct Heap {
    live: AtomicUsize,
    peak: AtomicUsize,
    recent_peak: AtomicUsize,
    storages_made: AtomicUsize,
}

impl Heap {
    /// A buffer of `len` zeros.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Arc<RwLock<Buffer>> {
        let (values, heap) = (vec![0.0; len], Arc::clone(self));
        let bytes = size_of_val(&*values);
        let live = self.live.fetch_add(bytes, Relaxed) + bytes;
        self.peak.fetch_max(live, Relaxed);
        self.recent_peak.fetch_max(live, Relaxed);
        Arc::new(RwLock::new(Buffer { values, heap }))
    }

    /// The bytes in use now.
    pub fn live(&self) -> usize {
        self.live.load(Relaxed)
    }

    /// The most that has ever been in use.
    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    /// The most that has been in use since the last call.
    pub fn take_recent_peak(&self) -> usize {
        self.recent_peak.swap(self.live(), Relaxed)
    }
}

/// One allocation.
pub struct Buffer {
    /// Row by row.
    pub values: Vec<f32>,
    heap: Arc<Heap>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        (self.heap.live).fetch_sub(size_of_val(&*self.values), Relaxed);
    }
}

/// What a tensor's clones share. Its buffer can be taken away, and another put in.
pub struct Storage {
    /// Never given to another storage.
    pub id: usize,
    /// The number of values.
    pub len: usize,
    buffer: Mutex<Option<Arc<RwLock<Buffer>>>>,
}

impl Storage {
    /// Panics if it has none.
    pub fn buffer(&self) -> Arc<RwLock<Buffer>> {
        let buffer = self.buffer.lock().unwrap().clone();
        buffer.expect("the storage is resident")
    }

    /// Gives the buffer that it had.
    pub fn replace(&self, buffer: Option<Arc<RwLock<Buffer>>>) -> Option<Arc<RwLock<Buffer>>> {
        std::mem::replace(&mut self.buffer.lock().unwrap(), buffer)
    }
}

/// Rows, then columns.
pub type Shape = [usize; 2];

/// A matrix.
#[derive(Clone)]
pub struct Tensor {
    /// Where its values are.
    pub storage: Arc<Storage>,
    /// Its size.
    pub shape: Shape,
}

impl Tensor {
    /// A matrix with `value(index)` at each index, row by row.
    pub fn from_fn(heap: &Arc<Heap>, shape: Shape, mut value: impl FnMut(usize) -> f32) -> Self {
        let len = shape[0] * shape[1];
        let buffer = heap.allocate(len);
        for (index, slot) in buffer.write().unwrap().values.iter_mut().enumerate() {
            *slot = value(index);
        }
        let id = heap.storages_made.fetch_add(1, Relaxed);
        let buffer = Mutex::new(Some(buffer));
        let storage = Arc::new(Storage { id, len, buffer });
        Self { storage, shape }
    }

    /// Lends its values to `work`.
    pub fn read<T>(&self, work: impl FnOnce(&[f32]) -> T) -> T {
        work(&self.storage.buffer().read().unwrap().values)
    }
}
