//! A tier with one slab, and short names for copies of one block.

use ebbtide_cuda_stand_in::{Compute, Schedule, StandIn};
use ebbtide_ir::Bytes;
use ebbtide_residency::{DeviceMemory, Fence, HostRange, RawMemory, Stream, Tier};
use ebbtide_tier_cuda::CudaTier;

pub const BLOCK: usize = 4096;
pub const DEFAULT: Stream = Stream::Native(0);

pub fn lend(address: usize, len: usize) -> DeviceMemory {
    // SAFETY: the stand-in checks every address, and runs one piece of work at a time.
    DeviceMemory::Raw(unsafe { RawMemory::new(address, len) })
}

pub fn count(calls: &[&str], part_of_name: &str) -> usize {
    let matching = calls.iter().filter(|call| call.contains(part_of_name));
    matching.count()
}

pub struct Rig {
    pub tier: CudaTier,
    pub range: HostRange,
    pub gpu: Compute,
    pub driver: StandIn,
}

impl Rig {
    pub fn new(schedule: Schedule) -> Self {
        let driver = StandIn::install(schedule);
        let tier = CudaTier::new(0).unwrap();
        // The slab's second half, so that the offset matters.
        let range = HostRange {
            slab: tier.reserve(Bytes(2 * BLOCK as u64)).unwrap(),
            offset: BLOCK as u64,
            bytes: Bytes(BLOCK as u64),
        };
        Self {
            tier,
            range,
            gpu: driver.compute(),
            driver,
        }
    }

    /// A new block, which a kernel on the default stream will fill.
    pub fn produce(&self, byte: u8) -> usize {
        let block = self.gpu.allocate(BLOCK);
        self.gpu.fill(0, block, BLOCK, byte);
        block
    }

    pub fn save(&self, block: usize) -> Fence {
        let saved = self.tier.save(lend(block, BLOCK), self.range, DEFAULT);
        saved.unwrap()
    }

    pub fn load(&self, block: usize, saved: Fence) -> Fence {
        let memory = lend(block, BLOCK);
        self.tier.load(self.range, memory, DEFAULT, saved).unwrap()
    }

    /// Starts to move a block of `byte` to the host and into another block, which it returns.
    pub fn round_trip(&self, byte: u8) -> (usize, Fence) {
        let saved = self.save(self.produce(byte));
        let target = self.gpu.allocate(BLOCK);
        (target, self.load(target, saved))
    }

    pub fn holds(&self, block: usize, byte: u8) -> bool {
        self.gpu.peek(block, BLOCK) == [byte; BLOCK]
    }
}
