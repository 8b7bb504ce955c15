//! libtorch's side of residency.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use ebbtide_arena::{Arena, Overhead};
use ebbtide_host::Process;
use ebbtide_ir::{Bytes, StorageKey, StorageRef};
use ebbtide_residency::{
    BlockCache, Cotenant, Device, DeviceError, DeviceMemory, Parking, RawMemory, Reruns, Stream,
    Usage,
};
use parking_lot::Mutex;

use crate::abi::{DeviceUsage, StorageFacts};
use crate::cache::TorchCache;
use crate::gate::GateLease;
use crate::parking::TorchParking;
use crate::reruns::TorchReruns;
use crate::state::gpu::Card;
use crate::storages::{Backend, Storages};
use crate::{EventSink, Shim, ShimError, abi, ledger, ram, usage};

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
    storages: Arc<Storages>,
    memory: Memory,
    min_bytes: Bytes,
    reruns: TorchReruns,
    parking: TorchParking,
    /// As the latest step began.
    can_park: AtomicBool,
    /// From a step that watches ops until one that does not, and that finds nothing parked on a GPU.
    gate: Mutex<Option<GateLease>>,
    moves_any_block: bool,
    process: Process,
}

enum Memory {
    Ram(&'static Arena, Mutex<Overhead<'static>>),
    /// A GPU that no budget applies to.
    Unwatched,
    Cuda {
        cache: Arc<TorchCache>,
        /// The most that has been requested at once since the last reading.
        peak: AtomicU64,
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
        let arena = (id == DeviceId::Cpu).then(ram::arena).transpose()?;
        let memory = arena.map_or(Memory::Unwatched, |it| {
            Memory::Ram(it, Overhead::new(it).into())
        });
        let storages = Arc::new(Storages::new(Backend { shim, id }));
        // This fails if torch has no such device.
        storages.backend.stream()?;
        Ok(Self {
            reruns: TorchReruns::new(Arc::clone(&storages)),
            parking: TorchParking {
                storages: Arc::clone(&storages),
                arena,
            },
            can_park: AtomicBool::new(false),
            storages,
            memory,
            min_bytes,
            gate: Mutex::default(),
            moves_any_block: false,
            process: Process::current(),
        })
    }

    /// Has a GPU's allocator report its requests, which a budget needs.
    pub fn watching_allocations(mut self) -> Result<Self, ShimError> {
        if let Memory::Unwatched = self.memory {
            let (cache, peak) = (
                TorchCache::watch(self.shim(), self.id())?.into(),
                AtomicU64::new(0),
            );
            self.memory = Memory::Cuda { cache, peak };
        }
        Ok(self)
    }

    /// Also moves RAM from before the arena, which frees memory though no budget counts it.
    pub fn moving_any_block(mut self) -> Self {
        self.moves_any_block = true;
        self
    }

    /// Whether a GPU's storage points at a copy on the host. Any key will do.
    pub fn is_parked(&self, key: StorageKey) -> bool {
        ledger::inspect_if_made(self.shim(), key).is_some_and(|it| it.points_elsewhere())
    }

    /// Which device this is.
    pub fn id(&self) -> DeviceId {
        self.storages.backend.id
    }

    /// Torch's allocator, if this is a GPU whose allocations are watched.
    pub fn gpu_cache(&self) -> Option<&Arc<TorchCache>> {
        match &self.memory {
            Memory::Ram(..) | Memory::Unwatched => None,
            Memory::Cuda { cache, .. } => Some(cache),
        }
    }

    /// Says how much RAM the budget already leaves for what steps take beside their tensors.
    pub fn set_aside(&self, bytes: Bytes) {
        if let Memory::Ram(_, overhead) = &self.memory {
            overhead.lock().set_aside(bytes.0 as usize);
        }
    }

    pub(crate) fn begin_step(
        &self,
        sink: &Arc<dyn EventSink>,
        watches_ops: bool,
    ) -> Result<(), ShimError> {
        let mut gate = self.gate.lock();
        let needs_gate =
            watches_ops || (gate.is_some() && ledger::lose_sight_of_all(self.shim(), sink));
        *gate = needs_gate
            .then(|| GateLease::new(self.shim()))
            .transpose()?;
        (self.can_park).store(watches_ops && self.parking.is_possible(), Relaxed);
        *self.reruns.sink.lock() = Some(Arc::downgrade(sink));
        self.storages.saves().forget_unsaved();
        if let Memory::Ram(_, overhead) = &self.memory {
            overhead.lock().begin_step();
        }
        Ok(())
    }

    /// The allocator's own peak belongs to the user, so it is never reset, and we keep another.
    pub(crate) fn note_allocation(&self) {
        if let Memory::Cuda { cache, peak } = &self.memory {
            let now = cache.usage();
            peak.fetch_max(self.tensors_and_waste(now).0, Relaxed);
            let reading = usage::Reading {
                tensors: Bytes(now.requested),
                in_use: Bytes(now.allocated),
                held: Bytes(now.reserved),
            };
            usage::sample_gpu(self.id().index(), reading);
        }
    }

    /// No trace shows the allocator's rounding or our checksums, so plans leave a margin for both.
    fn tensors_and_waste(&self, usage: DeviceUsage) -> (u64, u64) {
        let tensors = usage
            .requested
            .saturating_sub(self.reruns.checksums.bytes());
        // Paged state counts wherever it is, so that its moves change no reading.
        let away = Card::find(self.id().index()).map_or(0, |card| card.away().0);
        (tensors + away, usage.allocated.saturating_sub(tensors))
    }

    pub(crate) fn end_step(&self) {
        if let Memory::Ram(_, overhead) = &self.memory {
            overhead.lock().end_step();
        }
    }

    pub(crate) fn begin_op(&self, inputs: &[StorageRef]) {
        if self.id() != DeviceId::Cpu {
            let stream = self.stream().ok();
            self.storages.saves().begin_op(inputs, stream);
        }
    }

    pub(crate) fn end_op(&self, outputs: &[Option<StorageRef>]) {
        if self.id() != DeviceId::Cpu {
            self.storages.saves().end_op(outputs);
        }
    }

    pub(crate) fn shim(&self) -> Shim {
        self.storages.backend.shim
    }

    pub(crate) fn storages(&self) -> &Arc<Storages> {
        &self.storages
    }

    pub(crate) fn can_park(&self) -> bool {
        self.can_park.load(Relaxed)
    }

    /// For a storage that the shim has just named.
    pub(crate) fn could_park(&self, storage: StorageRef) -> bool {
        self.can_park()
            && storage.bytes >= self.min_bytes
            && self.parking.suits(&self.storages.inspect(storage.key))
    }

    pub(crate) fn min_bytes(&self) -> Bytes {
        self.min_bytes
    }

    fn stream(&self) -> Result<abi::Stream, ShimError> {
        self.storages.backend.stream()
    }

    fn to_residency(&self, stream: abi::Stream) -> Stream {
        if self.id() == DeviceId::Cpu {
            Stream::Host
        } else {
            Stream::Native(stream.handle)
        }
    }
}

impl Device for TorchDevice {
    fn may_move(&self, storage: StorageKey, bytes: Bytes) -> bool {
        let is_counted = |address| match self.memory {
            // A block from before the arena is not counted, so moving it would gain nothing.
            Memory::Ram(arena, _) => self.moves_any_block || arena.contains(address),
            _ => true,
        };
        bytes >= self.min_bytes
            && (self.storages.inspect_if_unreachable(storage, bytes))
                .is_some_and(|memory| is_counted(memory.address))
    }

    fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    fn memory(&self, storage: StorageKey) -> DeviceMemory {
        let StorageFacts { address, bytes, .. } = self.storages.inspect(storage);
        // SAFETY: the manager lends only a resident storage that the program cannot reach, and
        // waits for the copy before it frees the memory or lets a use or a death go on.
        DeviceMemory::Raw(unsafe { RawMemory::new(address, bytes as usize) })
    }

    fn allocate(&self, storage: StorageKey, _bytes: Bytes) -> Result<(), DeviceError> {
        let (key, stream) = (abi::key(storage), self.storages.owner(storage));
        // SAFETY: the storage is alive, and nobody reads it until the manager has filled it.
        Ok(unsafe { (self.storages.table().allocate)(key, stream.id) }.check()?)
    }

    fn free(&self, storage: StorageKey) {
        let (key, stream) = (abi::key(storage), self.storages.owner(storage));
        // SAFETY: the storage is alive, and only a use, which restores it first, can reach it.
        unsafe { (self.storages.table().free)(key, stream.id) };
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
            Memory::Unwatched => Usage::default(),
            Memory::Cuda { cache, peak } => {
                let (tensors, waste) = self.tensors_and_waste(cache.usage());
                let peak = peak.swap(tensors, Relaxed).max(tensors);
                let mut reading = Usage::new(Bytes(tensors), Bytes(peak));
                reading.fragmentation = Bytes(waste);
                reading
            }
        }
    }

    fn return_fragments(&self) {
        if let Memory::Ram(arena, _) = &self.memory {
            arena.return_fragments();
        }
    }

    fn announces_allocations(&self) -> bool {
        true
    }

    fn cache(&self) -> Option<&dyn BlockCache> {
        self.gpu_cache().map(|cache| &**cache as _)
    }

    fn cotenant(&self) -> Option<&dyn Cotenant> {
        Card::find(self.id().index()).map(|card| card as _)
    }

    fn current_stream(&self) -> Stream {
        // Waiting on the host is right for any stream.
        self.stream()
            .map_or(Stream::Host, |stream| self.to_residency(stream))
    }

    fn owner_stream(&self, storage: StorageKey) -> Stream {
        self.to_residency(self.storages.owner(storage))
    }

    fn reruns(&self) -> Option<&dyn Reruns> {
        Some(&self.reruns)
    }

    fn parking(&self) -> Option<&dyn Parking> {
        Some(&self.parking)
    }
}
