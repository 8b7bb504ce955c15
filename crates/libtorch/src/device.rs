//! libtorch's side of residency.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbtide_arena::{Arena, Overhead};
use ebbtide_ir::{Bytes, StorageKey, StorageRef};
use ebbtide_residency::{Device, DeviceError, DeviceMemory, RawMemory, Reruns, Stream, Usage};
use parking_lot::{Mutex, MutexGuard};

use crate::reruns::{Shared, TorchReruns};
use crate::saves::{Saved, Saves};
use crate::{EventSink, Shim, ShimError, abi, ram};

/// Where a model trains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceId {
    /// In RAM.
    Cpu,
    /// On the CUDA device with this index.
    Cuda(usize),
}

impl DeviceId {
    pub(crate) fn index(self) -> i32 {
        match self {
            Self::Cpu => abi::CPU,
            Self::Cuda(index) => i32::try_from(index).unwrap_or(i32::MAX),
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

/// A [`Device`] over the storages that autograd has saved on one torch device.
pub struct TorchDevice {
    shim: Shim,
    id: DeviceId,
    memory: Memory,
    min_bytes: Bytes,
    pub(crate) reruns: TorchReruns,
    is_watching_ops: AtomicBool,
    moves_any_block: bool,
}

enum Memory {
    Ram(&'static Arena, Mutex<Overhead<'static>>),
    Cuda {
        last_reading: Mutex<abi::DeviceUsage>,
    },
}

impl TorchDevice {
    /// A device on which storages under `min_bytes` never move.
    ///
    /// # Safety
    ///
    /// The device's methods swap and lend torch's memory with no further check. So only an
    /// engine may call them, fed by the events of [`Shim::observe`] for this device,
    /// and with a tier for this kind of memory.
    pub unsafe fn new(shim: Shim, id: DeviceId, min_bytes: Bytes) -> Result<Self, ShimError> {
        let memory = match id {
            DeviceId::Cpu => {
                ram::arena().map(|arena| Memory::Ram(arena, Overhead::new(arena).into()))?
            }
            DeviceId::Cuda(_) => Memory::Cuda {
                last_reading: Mutex::default(),
            },
        };
        let device = Self {
            shim,
            id,
            memory,
            min_bytes,
            reruns: TorchReruns(Arc::new(Shared {
                shim,
                id,
                saves: Mutex::default(),
                sink: Mutex::default(),
                fingerprints: Mutex::default(),
                has_rerun_a_block: AtomicBool::new(false),
            })),
            is_watching_ops: AtomicBool::new(true),
            moves_any_block: false,
        };
        // This fails if torch has no such device.
        device.stream()?;
        Ok(device)
    }

    /// Also moves RAM from before the arena, which frees memory though no budget counts it.
    pub fn moving_any_block(mut self) -> Self {
        self.moves_any_block = true;
        self
    }

    /// Which device this is.
    pub fn id(&self) -> DeviceId {
        self.id
    }

    /// On a GPU, what torch has allocated, and what it has cached beyond that.
    pub fn allocated_and_cached(&self) -> Result<(Bytes, Bytes), ShimError> {
        let mut now = abi::DeviceUsage::default();
        (self.shim.0.device_usage)(self.id.index(), &mut now).check()?;
        let cached = now.reserved.saturating_sub(now.allocated);
        Ok((Bytes(now.allocated), Bytes(cached)))
    }

    pub(crate) fn begin_step(&self, sink: &Arc<dyn EventSink>, watch_ops: bool) {
        *self.reruns.0.sink.lock() = Some(Arc::downgrade(sink));
        self.is_watching_ops.store(watch_ops, Relaxed);
        self.saves().forget_unsaved();
        if let Memory::Ram(_, overhead) = &self.memory {
            overhead.lock().begin_step();
        }
    }

    pub(crate) fn end_step(&self) {
        if let Memory::Ram(_, overhead) = &self.memory {
            overhead.lock().end_step();
        }
    }

    pub(crate) fn begin_op(&self, inputs: &[StorageRef]) {
        if self.id != DeviceId::Cpu {
            let stream = self.stream().ok();
            self.saves().begin_op(inputs, stream);
        }
    }

    pub(crate) fn end_op(&self, outputs: &[Option<StorageRef>]) {
        if self.id != DeviceId::Cpu {
            self.saves().end_op(outputs);
        }
    }

    pub(crate) fn add_save(&self, storage: StorageRef) {
        let stream = self.stream().ok();
        self.saves().add(storage, stream);
    }

    /// Calls `died` if that was the storage's last save, while its stream can still be asked for.
    pub(crate) fn remove_save<T>(&self, key: StorageKey, died: impl FnOnce() -> T) -> Option<T> {
        let is_last = self.saves().remove_one(key);
        is_last.then(died).inspect(|_| self.saves().remove_pin(key))
    }

    pub(crate) fn min_bytes(&self) -> Bytes {
        self.min_bytes
    }

    fn saves(&self) -> MutexGuard<'_, Saves> {
        self.reruns.0.saves.lock()
    }

    fn saved(&self, key: StorageKey) -> (abi::Key, Saved) {
        (abi::key(key), self.saves().get(key))
    }

    fn stream(&self) -> Result<abi::Stream, ShimError> {
        self.shim.current_stream(self.id)
    }

    fn to_residency(&self, stream: abi::Stream) -> Stream {
        if self.id == DeviceId::Cpu {
            Stream::Host
        } else {
            Stream::Native(stream.handle)
        }
    }

    fn cuda_usage(&self, last_reading: &Mutex<abi::DeviceUsage>) -> Usage {
        let mut now = *last_reading.lock();
        // A failed reading leaves the last one standing.
        let _ = (self.shim.0.device_usage)(self.id.index(), &mut now);
        let last = std::mem::replace(&mut *last_reading.lock(), now);
        let spans_a_block = self.reruns.0.has_rerun_a_block.swap(false, Relaxed);
        let is_within_one_op = self.is_watching_ops.load(Relaxed) && !spans_a_block;
        let peak = cuda_peak_between(last, now, is_within_one_op);
        Usage::new(Bytes(now.allocated), Bytes(peak))
    }
}

/// The allocator's own peak belongs to the user, so it is read and never reset.
fn cuda_peak_between(last: abi::DeviceUsage, now: abi::DeviceUsage, is_within_one_op: bool) -> u64 {
    let known = last.allocated.max(now.allocated);
    if now.highest > last.highest {
        return now.highest;
    }
    // As if nothing had been freed first: close for one op, and far too high for many.
    let bound = last.allocated + now.ever_allocated.saturating_sub(last.ever_allocated);
    if is_within_one_op {
        bound.min(now.highest).max(known)
    } else {
        known
    }
}

impl Device for TorchDevice {
    fn may_move(&self, storage: StorageKey, bytes: Bytes) -> bool {
        let key = abi::key(storage);
        // Held across the call, or a save that is dropped meanwhile would hide a reference.
        let saves = self.saves();
        let (strong, weak) = saves.references(storage);
        let is_unreachable = bytes >= self.min_bytes
            && saves.is_on_one_stream(storage)
            // SAFETY: a bound storage is alive: its last save or pin waits for it to be forgotten.
            && unsafe { (self.shim.0.is_unreachable)(key, bytes.0, strong, weak) };
        drop(saves);
        match self.memory {
            // A block from before the arena is not counted, so moving it would gain nothing.
            Memory::Ram(arena, _) if !self.moves_any_block => {
                // SAFETY: as above.
                is_unreachable && arena.contains(unsafe { (self.shim.0.address)(key) })
            }
            _ => is_unreachable,
        }
    }

    fn memory(&self, storage: StorageKey) -> DeviceMemory {
        let (key, saved) = self.saved(storage);
        // SAFETY: the manager lends only a resident storage that the program cannot reach, and
        // waits for the copy before it frees the memory or lets a use or a death go on.
        DeviceMemory::Raw(unsafe {
            RawMemory::new((self.shim.0.address)(key), saved.bytes.0 as usize)
        })
    }

    fn allocate(&self, storage: StorageKey, _bytes: Bytes) -> Result<(), DeviceError> {
        let (key, saved) = self.saved(storage);
        // SAFETY: the storage is alive, and nobody reads it until the manager has filled it.
        Ok(unsafe { (self.shim.0.allocate)(key, saved.stream.id) }.check()?)
    }

    fn free(&self, storage: StorageKey) {
        let (key, saved) = self.saved(storage);
        // SAFETY: the storage is alive, and only a use, which restores it first, can reach it.
        // The memory is freed whatever the status says.
        let _ = unsafe { (self.shim.0.free)(key, saved.stream.id) };
    }

    fn usage(&self) -> Usage {
        match &self.memory {
            Memory::Ram(arena, overhead) => {
                let usage = arena.usage();
                let bytes = |count: usize| Bytes(count as u64);
                let mut reading = Usage::new(bytes(usage.allocated), bytes(usage.peak));
                reading.fragmentation = bytes(usage.fragmentation);
                reading.overhead = bytes(overhead.lock().bytes());
                reading
            }
            Memory::Cuda { last_reading } => self.cuda_usage(last_reading),
        }
    }

    fn announces_allocations(&self) -> bool {
        self.id == DeviceId::Cpu
    }

    fn current_stream(&self) -> Stream {
        // Waiting on the host is right for any stream.
        self.stream()
            .map_or(Stream::Host, |stream| self.to_residency(stream))
    }

    fn owner_stream(&self, storage: StorageKey) -> Stream {
        self.to_residency(self.saved(storage).1.stream)
    }

    fn reruns(&self) -> Option<&dyn Reruns> {
        Some(&self.reruns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cuda_peak_is_exact_when_it_is_a_record_and_bounded_otherwise() {
        let reading = |allocated, highest, ever_allocated| abi::DeviceUsage {
            allocated,
            highest,
            ever_allocated,
            reserved: 0,
        };
        let last = reading(10, 50, 100);
        assert_eq!(cuda_peak_between(last, reading(12, 60, 200), true), 60);
        assert_eq!(cuda_peak_between(last, reading(12, 50, 108), true), 18);
        assert_eq!(cuda_peak_between(last, reading(12, 50, 900), true), 50);
        assert_eq!(cuda_peak_between(last, reading(12, 50, 900), false), 12);
        // The user has reset the statistics.
        assert_eq!(cuda_peak_between(last, reading(12, 12, 0), true), 12);
    }
}
