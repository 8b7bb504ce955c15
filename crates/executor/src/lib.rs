//! Holds a step to a memory budget: traces it once, then replays a plan.
//!
//! A framework implements [`Device`](ebbtide_residency::Device) and sends its events to an
//! [`Engine`], which owns the step's life cycle. Beneath it, [`WarmupExecutor`] and
//! [`ReplayExecutor`] share one demand-paging core, the [`Pager`].
//!
//! ```
//! use std::sync::Arc;
//! use ebbtide_executor::{Engine, EngineConfig};
//! use ebbtide_ir::{Bytes, Event};
//! use ebbtide_residency::{InMemoryDevice, InMemoryTier};
//!
//! let device = Arc::new(InMemoryDevice::default());
//! let config = EngineConfig::new(Bytes(2000));
//! let engine = Arc::new(Engine::new(device.clone(), Arc::new(InMemoryTier::default()), config));
//!
//! for _ in 0..2 {
//!     let step = engine.enter()?;
//!     let mut saved = Vec::new();
//!     for layer in 0..4 {
//!         engine.on_event(Event::OpBegin { name: "forward", inputs: &[] })?;
//!         engine.on_event(Event::Allocating(Bytes(1000)))?;
//!         let result = device.create(vec![layer; 1000]);
//!         engine.on_event(Event::Saved(result))?;
//!         engine.on_event(Event::OpEnd { outputs: &[Some(result)] })?;
//!         saved.push((layer, result));
//!     }
//!     while let Some((layer, result)) = saved.pop() {
//!         device.set_held(result.key, true);
//!         engine.on_event(Event::Used(result.key))?;
//!         engine.on_event(Event::OpBegin { name: "backward", inputs: &[result] })?;
//!         assert_eq!(device.read(result.key), Some(vec![layer; 1000]));
//!         engine.on_event(Event::OpEnd { outputs: &[] })?;
//!         engine.on_event(Event::Died(result.key))?;
//!         device.destroy(result.key);
//!     }
//!     step.finish()?;
//! }
//! let stats = engine.stats();
//! assert!(stats.replayed);
//! assert_eq!((stats.peak_resident_bytes, stats.unmanaged_peak_bytes), (2000, 4000));
//! # Ok::<(), ebbtide_executor::ExecutorError>(())
//! ```

mod engine;
mod error;
#[doc(hidden)]
pub mod manual;
mod pager;
mod recipes;
mod replay;
mod warmup;

pub use {ebbtide_ir as ir, ebbtide_planner as planner, ebbtide_residency as residency};

pub use engine::{
    Ceiling, CurrentPlan, Engine, EngineConfig, FloorOp, Mode, Stats, Step, UnmovableBytes,
    Warning, Watch,
};
pub use error::{Departure, ExecutorError};
pub use pager::{Measurements, Pager};
pub use recipes::Verify;
pub use replay::ReplayExecutor;
pub use warmup::WarmupExecutor;

/// Runs one step: takes its events, from any thread, and moves storages in answer.
pub trait Executor: Send + Sync {
    /// Handles one event. After a [`Departure`] the event has been handled all the same, and
    /// the rest of the step is paged on demand.
    fn on_event(&self, event: ebbtide_ir::Event<'_>) -> Result<(), ExecutorError>;
}
