//! Records a step while something else holds its budget.

use std::sync::Arc;

use ebbtide_ir::{Event, Guide, OpIdx, Trace};
use ebbtide_tracker::{RerunCosts, TraceRecorder};
use parking_lot::Mutex;

use crate::{Executor, ExecutorError, Measurements, Pager};

/// An estimate for capturing an op and for the bookkeeping around its rerun. It only decides
/// between reruns of tiny ops.
const CAPTURE_SECONDS: f64 = 10e-6;

/// Records a step's trace and guide, and holds the budget by evicting on demand.
pub struct WarmupExecutor {
    pager: Arc<Pager>,
    inner: Arc<dyn Executor>,
    recorder: Mutex<TraceRecorder>,
}

impl WarmupExecutor {
    /// An executor for the step that `pager` has just begun.
    pub fn new(pager: Arc<Pager>) -> Self {
        Self::around(Arc::clone(&pager), pager)
    }

    /// Records a step that `inner` runs, such as one that replays a plan.
    pub(crate) fn around(pager: Arc<Pager>, inner: Arc<dyn Executor>) -> Self {
        pager.take_out_of_reach();
        Self {
            pager,
            inner,
            recorder: Mutex::default(),
        }
    }

    /// Gives the recording, once the pager has ended the step with these measurements.
    pub fn finish(&self, measurements: &mut Measurements) -> (Trace, Guide) {
        let (recorder, seconds) = self.take_recorder(measurements);
        recorder.finish(&seconds)
    }

    /// The same, with a trace for each way to rerun the step's blocks.
    pub(crate) fn finish_with_blocks(
        &self,
        measurements: &mut Measurements,
    ) -> Vec<(Trace, Guide)> {
        let (recorder, seconds) = self.take_recorder(measurements);
        recorder.finish_with_blocks(&seconds)
    }

    fn take_recorder(&self, measurements: &mut Measurements) -> (TraceRecorder, Vec<f64>) {
        let mut recorder = std::mem::take(&mut *self.recorder.lock());
        recorder.record_memory(measurements.last_op_peak);
        let seconds = measurements.op_seconds(recorder.op_count());
        let mut costs = RerunCosts::default();
        costs.seconds_per_op = CAPTURE_SECONDS;
        // One checksum as it is dropped, and one after its rerun.
        costs.seconds_per_saved_byte = 2.0 * measurements.checksum_seconds_per_byte();
        recorder.record_rerun_costs(costs);
        (recorder, seconds)
    }
}

impl Executor for WarmupExecutor {
    fn on_event(&self, event: Event<'_>) -> Result<(), ExecutorError> {
        let begins_op = matches!(event, Event::OpBegin { .. } | Event::BlockBegin { .. });
        let last_op_memory = begins_op.then(|| self.pager.next_op_memory());
        let outcome = self.inner.on_event(event);
        let let_go = self.pager.take_out_of_reach();

        let mut recorder = self.recorder.lock();
        let next_op = OpIdx::new(recorder.op_count());
        recorder.record_memory(last_op_memory.unwrap_or_default());
        // A plan may move a storage at its very save, which the recorder must hear of first.
        let is_save = matches!(event, Event::Saved(_));
        if is_save {
            recorder.record(event);
        }
        for key in let_go {
            recorder.record_out_of_reach(key);
        }
        if !is_save {
            recorder.record(event);
        }
        drop(recorder);

        if last_op_memory.is_some() {
            self.pager.time_op(next_op);
        }
        outcome
    }
}
