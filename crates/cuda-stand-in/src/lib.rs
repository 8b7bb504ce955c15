//! A CUDA driver for tests, which reorders work as far as its waits allow.
//!
//! The crate is built twice. The shared library exports the driver's functions, and the code
//! under test finds it as it would find a real driver. The Rust library gives tests [`StandIn`],
//! which loads the shared one and steers it.
//!
//! Work is queued per stream, and runs on whichever thread is calling the driver, when the
//! [`Schedule`] says so. A run is therefore repeatable, and a race shows as wrong bytes.

mod control;
mod exports;
mod gpu;
mod memory;
mod streams;

pub use control::{Compute, StandIn};
pub use streams::{Engine, Schedule};
