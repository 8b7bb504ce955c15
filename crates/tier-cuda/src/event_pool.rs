//! Reuses events, because creating one can be slow.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::CudaError;
use crate::driver::{Context, Current, Event, EventKind, StreamHandle};

/// The idle events of one kind.
pub(crate) struct EventPool {
    context: Arc<Context>,
    kind: EventKind,
    idle: Mutex<Vec<Event>>,
}

impl EventPool {
    pub(crate) fn new(context: &Arc<Context>, kind: EventKind) -> Arc<Self> {
        Arc::new(Self {
            context: Arc::clone(context),
            kind,
            idle: Mutex::default(),
        })
    }

    /// Marks the point that `stream` has been issued up to.
    pub(crate) fn record(
        self: &Arc<Self>,
        current: &Current,
        stream: StreamHandle,
    ) -> Result<Recording, CudaError> {
        let idle = self.idle.lock().pop();
        let event = idle.map_or_else(|| Event::new(current, self.kind), Ok)?;
        event.record(current, stream)?;
        Ok(Recording {
            event: Some(event),
            pool: Arc::clone(self),
        })
    }
}

/// A recorded event, which returns to its pool when dropped.
///
/// That may be before it completes: a queued wait stays bound to the recording that it saw.
pub(crate) struct Recording {
    event: Option<Event>,
    pool: Arc<EventPool>,
}

impl Deref for Recording {
    type Target = Event;

    fn deref(&self) -> &Event {
        self.event.as_ref().expect("only `drop` takes the event")
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if !self.pool.context.is_inherited() {
            self.pool.idle.lock().extend(self.event.take());
        }
    }
}
