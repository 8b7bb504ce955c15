//! Where each storage's bytes are.

mod device;
mod memory;
mod tier;

pub use device::{Device, DeviceError, RecipeId, Stream, Usage};
pub use memory::{DeviceMemory, RawMemory, SharedBytes};
pub use tier::{Direction, Fence, HostClock, HostRange, SlabId, Stopwatch, Tier, TierError};
