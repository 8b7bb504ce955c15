//! Measures one direction's speed on its first real copies.

use std::collections::VecDeque;
use std::sync::Arc;

use ebbtide_ir::Bytes;

use crate::CudaError;
use crate::driver::{Current, StreamHandle};
use crate::event_pool::{EventPool, Recording};

/// Enough to average out launch latency. Later copies are spared the timing events.
const SAMPLED_BYTES: Bytes = Bytes::mib(512);

struct Sample {
    start: Recording,
    end: Recording,
    bytes: Bytes,
}

pub(crate) struct LinkMeter {
    events: Arc<EventPool>,
    left_to_sample: Bytes,
    unread: VecDeque<Sample>,
    bytes: Bytes,
    seconds: f64,
}

impl LinkMeter {
    pub(crate) fn new(timing_events: Arc<EventPool>) -> Self {
        Self {
            events: timing_events,
            left_to_sample: SAMPLED_BYTES,
            unread: VecDeque::new(),
            bytes: Bytes::ZERO,
            seconds: 0.0,
        }
    }

    /// Runs `start_copy`, and times what it puts on `stream`. Only its own failure is an error.
    pub(crate) fn time(
        &mut self,
        current: &Current,
        stream: StreamHandle,
        bytes: Bytes,
        start_copy: impl FnOnce() -> Result<(), CudaError>,
    ) -> Result<(), CudaError> {
        self.read_finished(current);
        if self.left_to_sample == Bytes::ZERO {
            return start_copy();
        }
        let start = self.events.record(current, stream);
        start_copy()?;
        if let (Ok(start), Ok(end)) = (start, self.events.record(current, stream)) {
            self.left_to_sample = self.left_to_sample.saturating_sub(bytes);
            self.unread.push_back(Sample { start, end, bytes });
        }
        Ok(())
    }

    /// The speed over the sampled copies that have ended. It never blocks.
    pub(crate) fn bytes_per_second(&mut self, current: &Current) -> Option<f64> {
        self.read_finished(current);
        (self.seconds > 0.0).then(|| self.bytes.0 as f64 / self.seconds)
    }

    fn read_finished(&mut self, current: &Current) {
        let is_finished = |sample: &mut Sample| sample.end.is_complete(current).unwrap_or(false);
        while let Some(sample) = self.unread.pop_front_if(is_finished) {
            if let Ok(seconds) = sample.end.seconds_since(current, &sample.start) {
                self.bytes += sample.bytes;
                self.seconds += seconds;
            }
        }
    }
}
