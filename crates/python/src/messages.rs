//! Hands Rust's `tracing` events to the Python logger `ebbtide`.
//!
//! An event may come on any thread and under any lock, where waiting for the GIL could deadlock.
//! So events are queued, and delivered when a session is made or left.

use std::sync::{Mutex, MutexGuard, PoisonError};

use log::{Level, LevelFilter, Log, Metadata, Record};
use pyo3::prelude::*;

/// Each with the name of the logger's method for its level.
struct Queue(Mutex<Vec<(&'static str, String)>>);

static QUEUE: Queue = Queue(Mutex::new(Vec::new()));

impl Queue {
    fn lock(&self) -> MutexGuard<'_, Vec<(&'static str, String)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Log for Queue {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // A step's warnings go through `warnings` instead.
        metadata.target() != ebbtide::Step::WARNING_TARGET
    }

    fn log(&self, record: &Record<'_>) {
        let method = match record.level() {
            Level::Error => "error",
            Level::Warn => "warning",
            _ => "info",
        };
        if self.enabled(record.metadata()) {
            self.lock().push((method, record.args().to_string()));
        }
    }

    fn flush(&self) {}
}

/// With no subscriber, `tracing` sends its events to `log`.
pub(crate) fn collect() {
    if log::set_logger(&QUEUE).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

pub(crate) fn deliver(py: Python<'_>) -> PyResult<()> {
    let messages = std::mem::take(&mut *QUEUE.lock());
    for (method, message) in messages {
        let logger = py
            .import("logging")?
            .call_method1("getLogger", ("ebbtide",))?;
        logger.call_method1(method, ("ebbtide: %s", message))?;
    }
    Ok(())
}
