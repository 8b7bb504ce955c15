//! Op times, taken on the GPU.

use std::sync::Arc;

use ebbtide_residency::{Stopwatch, Stream};

use crate::CudaError;
use crate::driver::{Context, StreamHandle};
use crate::event_pool::{EventPool, Recording};

pub(crate) struct EventStopwatch {
    context: Arc<Context>,
    events: Arc<EventPool>,
    /// `None` where a mark could not be made, so that later intervals keep their positions.
    marks: Vec<Option<Recording>>,
    /// The intervals that have been read. Each costs three calls, and a step asks several times.
    seconds: Vec<f64>,
}

impl EventStopwatch {
    pub(crate) fn new(context: &Arc<Context>, timing_events: &Arc<EventPool>) -> Self {
        Self {
            context: Arc::clone(context),
            events: Arc::clone(timing_events),
            marks: Vec::new(),
            seconds: Vec::new(),
        }
    }

    fn record(&self, stream: Stream) -> Result<Recording, CudaError> {
        let current = self.context.enter()?;
        let stream = StreamHandle::of(stream)?;
        stream.refuse_capture(&current)?;
        self.events.record(&current, stream)
    }
}

impl Stopwatch for EventStopwatch {
    fn mark(&mut self, stream: Stream) {
        self.marks.push(self.record(stream).ok());
    }

    fn intervals(&mut self) -> Vec<f64> {
        let current = self.context.enter().ok();
        let measure = |pair: &[Option<Recording>]| {
            let (current, start, end) = (current.as_ref()?, pair[0].as_ref()?, pair[1].as_ref()?);
            // Marks on different streams may complete in either order.
            start.synchronize(current).ok()?;
            end.synchronize(current).ok()?;
            Some(end.seconds_since(current, start).ok()?.max(0.0))
        };
        let unread = self.marks.windows(2).skip(self.seconds.len());
        (self.seconds).extend(unread.map(|pair| measure(pair).unwrap_or(0.0)));
        self.seconds.clone()
    }
}
