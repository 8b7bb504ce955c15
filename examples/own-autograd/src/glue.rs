//! Everything that joins the framework to ebbtide: events go out, and requests to move come in.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, Mutex};

use ebbtide_executor::ir::{Bytes, Event, Repeatable, StorageKey, StorageRef};
use ebbtide_executor::residency::{
    Checksum, Coverage, Device, DeviceError, DeviceMemory, Recipe, RecipeError, Reruns, Tier, Usage,
};
use ebbtide_executor::{Engine, EngineConfig};

use crate::Result;
use crate::autograd::Runtime;
use crate::ops::Op;
use crate::tensor::{Buffer, Heap, Shape, Storage, Tensor};

/// The runtime that holds each step to a budget.
pub struct Budgeted {
    /// Has the figures and the warnings of the last step.
    pub engine: Arc<Engine>,
    ram: Ram,
}

impl Budgeted {
    /// A runtime whose tensors are on `heap`, and leave it for `tier`.
    pub fn new(heap: &Arc<Heap>, tier: impl Tier + 'static, config: EngineConfig) -> Self {
        let ram = Ram {
            heap: Arc::clone(heap),
            kept: Arc::default(),
            offered: Arc::default(),
        };
        let engine = Engine::new(Arc::new(ram.clone()), Arc::new(tier), config);
        let engine = Arc::new(engine);
        Self { engine, ram }
    }

    /// Runs `work` as one step. If it fails, the step is abandoned.
    pub fn step<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let step = self.engine.enter()?;
        let result = work(self)?;
        step.finish()?;
        Ok(result)
    }

    fn report(&self, op: Op, tensors: &[&Tensor], inputs: &[StorageRef]) -> Result<Tensor> {
        let send = |event| self.engine.on_event(event);
        let name = &format!("{op:?}");
        send(Event::OpBegin { name, inputs })?;
        let shapes = tensors.iter().map(|tensor| tensor.shape).collect();
        *self.ram.offered.lock().unwrap() = Some(Call { op, shapes });
        // Every op here is pure, and none writes in place.
        let target = None;
        send(Event::Repeatable(Repeatable { inputs, target }))?;
        send(Event::Allocating(size(op.shape(tensors).iter().product())))?;
        let result = op.compute(&self.ram.heap, tensors);
        let outputs = &[Some(describe(&result.storage))];
        send(Event::OpEnd { outputs })?;
        Ok(result)
    }
}

impl Runtime for Budgeted {
    type Saved = Saved;

    fn run(&self, op: Op, tensors: &[&Tensor]) -> Result<Tensor> {
        // A recipe may pin the op's inputs, so their keys must lead to them meanwhile.
        let inputs: Vec<_> = tensors.iter().map(|input| self.ram.keep(input)).collect();
        let result = self.report(op, tensors, &inputs);
        inputs.iter().for_each(|input| self.ram.unpin(input.key));
        result
    }

    fn save(&self, tensor: &Tensor) -> Result<Saved> {
        let storage = self.ram.keep(tensor);
        self.ram.with(storage.key, |kept| kept.saves += 1);
        let saved = Saved {
            key: storage.key,
            shape: tensor.shape,
            ram: self.ram.clone(),
            engine: Arc::clone(&self.engine),
        };
        self.engine.on_event(Event::Saved(storage))?;
        Ok(saved)
    }

    fn load(&self, saved: &Saved) -> Result<Tensor> {
        // The tensor comes first: holding it is what stops the storage from moving again.
        let tensor = self.ram.tensor(saved.key, saved.shape);
        self.engine.on_event(Event::Used(saved.key))?;
        Ok(tensor)
    }
}

/// A save for backward. It keeps its storage alive, but lets it move.
pub struct Saved {
    key: StorageKey,
    shape: Shape,
    ram: Ram,
    engine: Arc<Engine>,
}

impl Drop for Saved {
    fn drop(&mut self) {
        let was_last = self.ram.with(self.key, |kept| {
            kept.saves -= 1;
            kept.saves == 0
        });
        if was_last {
            (self.engine.on_event(Event::Died(self.key))).expect("a death cannot fail");
        }
        self.ram.unpin(self.key);
    }
}

/// The framework as the engine sees it.
#[derive(Clone)]
struct Ram {
    heap: Arc<Heap>,
    kept: Arc<Mutex<HashMap<StorageKey, Kept>>>,
    /// The op whose `Repeatable` event is being sent.
    offered: Arc<Mutex<Option<Call>>>,
}

/// All the saves and pins of a storage share one reference, so any other is the program's.
struct Kept {
    storage: Arc<Storage>,
    /// The engine's pins, one for each save, and one while an op reads it.
    pins: usize,
    saves: usize,
}

impl Ram {
    /// Pins a tensor's storage, which may be new to the table.
    fn keep(&self, Tensor { storage, .. }: &Tensor) -> StorageRef {
        let described = describe(storage);
        let new = || Kept {
            storage: Arc::clone(storage),
            pins: 0,
            saves: 0,
        };
        let mut kept = self.kept.lock().unwrap();
        kept.entry(described.key).or_insert_with(new).pins += 1;
        described
    }

    fn with<T>(&self, key: StorageKey, work: impl FnOnce(&mut Kept) -> T) -> T {
        let mut kept = self.kept.lock().unwrap();
        work(kept.get_mut(&key).expect("the storage is saved or pinned"))
    }

    fn tensor(&self, key: StorageKey, shape: Shape) -> Tensor {
        let storage = self.with(key, |kept| Arc::clone(&kept.storage));
        Tensor { storage, shape }
    }

    fn hash(&self, key: StorageKey) -> u64 {
        let buffer = self.with(key, |kept| kept.storage.buffer());
        let mut hasher = DefaultHasher::new();
        hasher.write(buffer.read().unwrap().as_ref());
        hasher.finish()
    }
}

/// This much is enough for offloading.
impl Device for Ram {
    fn may_move(&self, key: StorageKey, _: Bytes) -> bool {
        self.with(key, |kept| Arc::strong_count(&kept.storage) == 1)
    }

    fn memory(&self, key: StorageKey) -> DeviceMemory {
        DeviceMemory::Shared(self.with(key, |kept| kept.storage.buffer()).into())
    }

    fn allocate(&self, key: StorageKey, _: Bytes) -> Result<(), DeviceError> {
        self.with(key, |Kept { storage, .. }| {
            storage.replace(Some(self.heap.allocate(storage.len)))
        });
        Ok(())
    }

    fn free(&self, key: StorageKey) {
        self.with(key, |kept| kept.storage.replace(None));
    }

    fn usage(&self) -> Usage {
        let (live, peak) = (self.heap.live(), self.heap.take_recent_peak());
        Usage::new(Bytes(live as u64), Bytes(peak as u64))
    }

    fn announces_allocations(&self) -> bool {
        true
    }

    fn reruns(&self) -> Option<&dyn Reruns> {
        Some(self)
    }
}

/// This lets a plan drop a storage and compute it again.
impl Reruns for Ram {
    fn capture(&self) -> Option<Box<dyn Recipe>> {
        let call = self.offered.lock().unwrap().take()?;
        Some(Box::new(Captured(call, self.clone())))
    }

    fn pin(&self, storage: StorageRef) {
        self.with(storage.key, |kept| kept.pins += 1);
    }

    fn unpin(&self, key: StorageKey) {
        self.with(key, |kept| kept.pins -= 1);
        let mut kept = self.kept.lock().unwrap();
        if kept[&key].pins == 0 {
            kept.remove(&key);
        }
    }

    // Ids are never reused, so there is nothing to reserve.
    fn reserve(&self, _: StorageKey) {}

    fn unreserve(&self, _: StorageKey) {}

    fn transplant(&self, from: StorageKey, to: StorageKey) {
        let buffer = self.with(from, |kept| kept.storage.replace(None));
        self.with(to, |kept| kept.storage.replace(buffer));
    }

    fn checksum(&self, dropped: StorageRef, _: Coverage) -> Result<Box<dyn Checksum>, DeviceError> {
        let (ram, hash) = (self.clone(), self.hash(dropped.key));
        Ok(Box::new(move |rerun: StorageRef| {
            ram.hash(rerun.key) == hash
        }))
    }
}

/// An op and all its arguments but their values.
struct Call {
    op: Op,
    shapes: Vec<Shape>,
}

struct Captured(Call, Ram);

impl Recipe for Captured {
    fn run(&self, inputs: &[StorageRef]) -> Result<Vec<Option<StorageRef>>, RecipeError> {
        let Self(Call { op, shapes }, ram) = self;
        let tensors: Vec<_> = (inputs.iter().zip(shapes))
            .map(|(input, &shape)| ram.tensor(input.key, shape))
            .collect();
        let result = op.compute(&ram.heap, &Vec::from_iter(&tensors));
        Ok(vec![Some(ram.keep(&result))])
    }
}

/// These two let a tier copy a buffer in place.
impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.values)
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.values)
    }
}

fn describe(storage: &Storage) -> StorageRef {
    StorageRef {
        key: StorageKey(storage.id),
        bytes: size(storage.len),
    }
}

fn size(values: usize) -> Bytes {
    Bytes((values * size_of::<f32>()) as u64)
}
