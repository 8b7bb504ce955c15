//! Who hears of writes. The shim has one barrier for the process, which is up while anyone listens.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::{EventSink, Shim};

struct Watcher {
    sink: Weak<dyn EventSink>,
    /// A forked child must not call into the engines that it inherits: their threads are gone.
    process: u32,
}

static WATCHERS: Mutex<Vec<Watcher>> = Mutex::new(Vec::new());

pub(crate) fn watch(shim: Shim, sink: &Weak<dyn EventSink>, on: bool) {
    let (mut watchers, process) = (WATCHERS.lock(), std::process::id());
    watchers.retain(|other| other.process == process && !other.sink.ptr_eq(sink));
    if on {
        let sink = Weak::clone(sink);
        watchers.push(Watcher { sink, process });
    }
    // SAFETY: the lock makes this the only call. Without the barrier, checksums still hold.
    let _ = unsafe { (shim.0.set_barrier)(!watchers.is_empty()) }.check();
}

/// Everyone who listens, but for `told`.
pub(crate) fn watchers(told: Option<&Arc<dyn EventSink>>) -> SmallVec<[Arc<dyn EventSink>; 2]> {
    let is_told = |sink| told.is_some_and(|told| std::ptr::addr_eq(Arc::as_ptr(told), sink));
    let watchers = WATCHERS.lock();
    (watchers.iter())
        .filter(|other| !is_told(other.sink.as_ptr()) && other.process == std::process::id())
        .filter_map(|other| other.sink.upgrade())
        .collect()
}
