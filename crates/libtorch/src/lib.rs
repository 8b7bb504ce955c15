//! The border with libtorch: a thin C++ shim that reports facts, and the Rust that judges them.
//!
//! A [`Shim`] reports a step's events to an [`EventSink`], and a [`TorchDevice`] swaps the memory
//! of the storages that autograd has saved. One binary of the shim fits one minor version of
//! torch, so it is either linked in (the `linked` feature) or compiled from [`SHIM_SOURCES`] and
//! loaded.
//!
//! Programs meet [`DeviceId`] and [`ShimError`] through the crate `ebbtide`. The rest serves that
//! crate and the Python module alone, and may change in any release.

#![allow(unsafe_code)]

mod abi;
mod admission;
mod audit;
mod barrier;
#[doc(hidden)]
pub mod blocks;
mod cache;
mod callbacks;
mod checksum;
mod conditions;
mod device;
mod gate;
mod graphs;
mod inputs;
mod ledger;
mod listener;
#[doc(hidden)]
pub mod manual;
mod naming;
mod object;
mod parking;
mod ram;
mod recipes;
mod reruns;
mod saves;
mod shim;
mod state;
mod storages;
#[doc(hidden)]
pub mod usage;

pub use audit::{Rerunnable, audited_schemas};
pub use cache::{GpuMemory, TorchCache};
pub use device::{DeviceId, TorchDevice};
pub use listener::EventSink;
pub use naming::{Locator, Sightings};
pub use parking::promise_to_use_no_gpu_address;
pub use ram::RamLease;
pub use shim::{Observation, SHIM_SOURCES, Shim, ShimError, Skipping};
pub use state::{
    GpuLimit, GpuTerms, LimitTerms, MakeTier, RamLimit, UNSEEN_RAM, is_paged as is_state_paged,
};
