//! A device and a tier made of plain vectors, for tests and as a model for real ones.

mod device;
mod tier;

pub use device::InMemoryDevice;
pub use tier::InMemoryTier;
