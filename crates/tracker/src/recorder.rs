//! Builds a trace and its guide from one step's events.

use ebbtide_ir::{
    Anchor, AnchorKind, BlockCall, Bytes, Event, Guide, Op, OpGuide, Repeatable, Storage,
    StorageId, StorageKey, StorageRef, Trace,
};
use smallvec::SmallVec;

use crate::ActivationTracker;
use crate::blocks::{self, Block};
use crate::calls::Calls;
use crate::life::Life;
use crate::rerunnable::{RerunCosts, Rerunnable};
use crate::timing::Likeness;

/// Stands for the work of a block in which no op was seen.
const BLOCK_BODY: &str = "compiled code";

/// Records one step. Events in any order give a valid trace.
///
/// It needs no event for the death of a storage that was never saved. Such a storage ends at its
/// last read, and whatever else was measured in use becomes the op's scratch memory.
#[derive(Default)]
pub struct TraceRecorder {
    tracker: ActivationTracker,
    lives: Vec<Life>,
    ops: Vec<Op>,
    guide: Guide,
    measured: Vec<Bytes>,
    /// The inputs of the op that is running, if one is.
    running: Option<Vec<StorageKey>>,
    backward_from: Option<usize>,
    rerunnable: Rerunnable,
    rerun_costs: RerunCosts,
    likeness: Likeness,
    calls: Calls,
}

impl TraceRecorder {
    /// Takes the next event.
    pub fn record(&mut self, event: Event<'_>) {
        match event {
            Event::OpBegin { name, inputs } => {
                self.begin_op(name, inputs);
                self.likeness.begin_op(name, inputs);
                self.running = Some(inputs.iter().map(|input| input.key).collect());
            }
            Event::Repeatable(op) => self.repeatable(op),
            Event::Overwriting(storage) | Event::Exposing(storage) => self.overwrite(storage),
            Event::BlockBegin { call, name, inputs } => self.begin_block(call, name, inputs),
            Event::SavingInBlock { call, storage, .. } => {
                self.forget_if_stale(call, storage);
                self.calls.expect_save(call);
            }
            Event::BlockEnd {
                call,
                outputs,
                is_repeatable,
            } => self.end_block(call, outputs, is_repeatable),
            Event::OpEnd { outputs } => self.end_op(outputs),
            Event::Saved(storage) => self.save(storage),
            Event::Swapped(key) => {
                self.calls.rule_out_running();
                if let Some(id) = self.saved_id(key) {
                    self.lives[id.index()].is_swapped = true;
                }
            }
            Event::Used(key) => self.use_saved(key),
            Event::Died(key) => {
                let op = self.latest_op();
                if let Some(id) = self.saved_id(key) {
                    self.lives[id.index()].die(op);
                    self.rerunnable.note_death(id);
                    self.tracker.forget(key);
                }
            }
            Event::GradientKept(StorageRef { key, .. }) if self.saved_id(key).is_none() => {
                self.tracker.forget(key)
            }
            Event::SavesLeftOut(count) => self.guide.saves += count,
            _ => {}
        }
    }

    /// Notes that the program can no longer reach a saved storage, so that it may move.
    pub fn record_out_of_reach(&mut self, key: StorageKey) {
        // The program does not run during an op, so it let go before this one began.
        let op = self.running_or_next_op().saturating_sub(1);
        if let Some(id) = self.saved_id(key) {
            self.lives[id.index()].let_go(op);
        }
    }

    /// Notes a level that memory would have reached during the latest op, had nothing moved.
    pub fn record_memory(&mut self, in_use: Bytes) {
        if let Some(measured) = self.measured.last_mut() {
            *measured = in_use.max(*measured);
        }
    }

    /// Sets what the trace charges for a rerun, beyond the op's own time.
    pub fn record_rerun_costs(&mut self, costs: RerunCosts) {
        self.rerun_costs = costs;
    }

    /// How many ops have begun.
    pub fn op_count(&self) -> usize {
        self.ops.len()
    }

    /// Ends the step. An op that `seconds` has no usable time for takes none, and ops that repeat,
    /// as in a stack of layers, take their median.
    pub fn finish(self, seconds: &[f64]) -> (Trace, Guide) {
        self.conclude(seconds).0
    }

    /// Ends a step that may have called blocks, and gives one to three traces of the same ops.
    ///
    /// They differ in which saves a rerun of a whole block makes: those that no op inside it can
    /// make again, or all, or none. Which is best depends on the limits, so plan each.
    pub fn finish_with_blocks(self, seconds: &[f64]) -> Vec<(Trace, Guide)> {
        let costs = self.rerun_costs;
        let (unfolded, blocks) = self.conclude(seconds);
        blocks::views(unfolded, &blocks, costs)
    }

    fn conclude(self, seconds: &[f64]) -> ((Trace, Guide), Vec<Block>) {
        let Self {
            tracker,
            lives,
            mut ops,
            mut guide,
            measured,
            backward_from,
            mut rerunnable,
            rerun_costs,
            likeness,
            calls,
            ..
        } = self;
        // A plan cannot know where a swapped storage is, so it reruns no op that touches one.
        for (index, (op, landmark)) in ops.iter().zip(&guide.ops).enumerate() {
            let mut operands = op.reads.iter().chain(landmark.outputs.iter().flatten());
            if operands.any(|id| lives[id.index()].is_swapped) {
                rerunnable.remove(index);
            }
        }
        let mut storages = Vec::new();
        let mut final_ids = Vec::with_capacity(lives.len());
        for (life, &bytes) in lives.into_iter().zip(tracker.storage_sizes()) {
            let kept = life.belongs_in_trace() && !ops.is_empty();
            let id = kept.then(|| StorageId::new(storages.len()));
            if let Some(id) = id {
                ops[life.created].creates.push(id);
                storages.push(life.into_storage(bytes, ops.len() - 1));
            }
            final_ids.push(id);
        }
        let renumber = |id: StorageId| final_ids[id.index()];
        for op in &mut ops {
            op.reads = op.reads.iter().copied().filter_map(renumber).collect();
        }
        for op in &mut guide.ops {
            for id in op.outputs.iter_mut().chain(&mut op.block_inputs) {
                *id = id.and_then(renumber);
            }
        }
        for (index, (op, landmark)) in ops.iter_mut().zip(&guide.ops).enumerate() {
            // A recipe gives back the op's results, and nothing else that was made meanwhile.
            let returns_all = (op.creates.iter()).all(|&id| landmark.outputs.contains(&Some(id)));
            op.rerunnable = Some(returns_all && rerunnable.contains(index));
            if op.rerunnable == Some(true) {
                let results = op.creates.iter().map(|id| &storages[id.index()]);
                op.rerun_overhead_seconds = rerun_costs.of(results);
            }
        }
        guide.anchors.retain_mut(|anchor| {
            renumber(anchor.storage)
                .map(|id| anchor.storage = id)
                .is_some()
        });
        for (op, seconds) in ops.iter_mut().zip(likeness.steady(seconds)) {
            op.seconds = seconds;
        }

        let backward_from = backward_from.unwrap_or(ops.len());
        let trace = with_levels(storages, ops, backward_from, measured);
        ((trace, guide), calls.finish(renumber))
    }

    fn begin_op(&mut self, name: &str, inputs: &[StorageRef]) {
        let op = self.ops.len();
        let mut reads = SmallVec::new();
        for &input in inputs {
            // What was adopted before the first op counts as created by it.
            reads.extend(
                self.identify(input)
                    .filter(|id| self.lives[id.index()].created < op),
            );
        }
        self.ops.push(Op::new(name, 0.0));
        self.ops[op].reads = reads;
        self.guide.ops.push(OpGuide::new(name));
        self.measured.push(Bytes::ZERO);
    }

    fn begin_block(&mut self, call: BlockCall, name: &str, inputs: &[StorageRef]) {
        let known = |&input: &StorageRef| {
            self.identify(input)
                .unwrap_or_else(|| self.add(input, true))
        };
        let ids: Vec<_> = inputs.iter().map(known).collect();
        self.begin_op(name, inputs);
        // A stack's layers are alike whatever their names.
        self.likeness.begin_op("", inputs);
        self.running = None;
        let op = self.latest_op();
        self.guide.ops[op].block_inputs = ids.iter().copied().map(Some).collect();
        let bytes = inputs.iter().map(|input| input.bytes).sum();
        self.calls.begin(call, op, ids, bytes);
    }

    /// No op returns what a compiled block does, and the next block's recipe may pin it.
    fn end_block(&mut self, call: BlockCall, outputs: &[StorageRef], is_repeatable: bool) {
        // Its own op must create nothing that a rerun would not give.
        if self.calls.is_running_op(self.latest_op()) {
            self.begin_op(BLOCK_BODY, &[]);
            self.likeness.begin_op(BLOCK_BODY, &[]);
        }
        let mut ids = Vec::new();
        for &output in outputs {
            self.forget_if_stale(call, output);
            ids.push(
                self.identify(output)
                    .unwrap_or_else(|| self.add(output, false)),
            );
        }
        if !is_repeatable {
            self.calls.rule_out_running();
        }
        self.calls.end(self.latest_op(), ids);
    }

    /// A compiled block allocates unseen, perhaps at the key of a storage that has died.
    fn forget_if_stale(&mut self, call: BlockCall, storage: StorageRef) {
        if let Some(id) = self.identify(storage)
            && !self.lives[id.index()].is_saved()
            && (self.calls).is_foreign(call, id, self.lives[id.index()].created)
        {
            self.tracker.forget(storage.key);
        }
    }

    /// Registers a storage that no op has returned, as of the latest op.
    fn add(&mut self, storage: StorageRef, may_be_weight: bool) -> StorageId {
        self.lives.push(Life::new(self.latest_op(), may_be_weight));
        self.tracker.register_activation(storage)
    }

    /// What an op writes in place becomes a new storage, so that each has one op that makes it.
    fn repeatable(&mut self, Repeatable { inputs, target }: Repeatable<'_>) {
        let op = self.latest_op();
        if self.running.is_none() {
            return;
        }
        if let Some(target) = target {
            let old = self.identify(target);
            let Some(old) = old.filter(|id| !self.lives[id.index()].is_saved()) else {
                return;
            };
            if !inputs.contains(&target) {
                self.ops[op].reads.retain(|id| *id != old);
            }
            self.tracker.forget(target.key);
            self.rerunnable.note_new(target);
            if let Some(running) = &mut self.running {
                running.retain(|&key| key != target.key);
            }
        }
        let inputs = inputs.iter().filter(|&&input| Some(input) != target);
        self.rerunnable.insert(op, inputs.copied());
    }

    fn overwrite(&mut self, storage: StorageRef) {
        // A key that has lost its storage says nothing here, so `identify` must not forget it.
        let id = self.tracker.get_activation_sid(storage.key);
        let life = id
            .filter(|id| self.tracker.storage_sizes()[id.index()] == storage.bytes)
            .map(|id| &self.lives[id.index()]);
        let maker = life.filter(|life| !life.was_used).map(|life| life.created);
        let lives = &self.lives;
        (self.rerunnable).note_write(storage, maker, |id| lives[id.index()].created);
    }

    fn end_op(&mut self, outputs: &[Option<StorageRef>]) {
        let Some(mut existing) = self.running.take() else {
            return;
        };
        self.likeness.add_operands(outputs.iter().flatten());
        // Autograd saves an op's results before the op ends, and that registered them.
        let keys = outputs.iter().flatten().map(|output| output.key);
        existing.extend(keys.filter(|&key| self.saved_id(key).is_some()));
        let ids = self.tracker.register_op_activations(&existing, outputs);
        let op = self.latest_op();
        for (&output, id) in outputs.iter().zip(&ids) {
            if let (Some(output), Some(id)) = (output, id)
                && (self.lives.get(id.index())).is_none_or(|life| life.created == op)
            {
                self.rerunnable.note_new(output);
            }
        }
        self.lives
            .resize_with(self.tracker.storage_sizes().len(), || Life::new(op, false));
        self.guide.ops[op].outputs = ids;
    }

    fn save(&mut self, storage: StorageRef) {
        // A running op saves its inputs, or storages that it has just made.
        let just_made = self.saved_id(storage.key).is_none()
            && (self.running.as_ref()).is_some_and(|inputs| !inputs.contains(&storage.key));
        let known = if just_made {
            None
        } else {
            self.identify(storage)
        };
        let id = known.unwrap_or_else(|| self.add(storage, !just_made));
        self.calls.note_save(id, !self.lives[id.index()].is_saved());
        self.rerunnable.note_save(id);
        self.anchor(AnchorKind::Save(storage.bytes), id);
        self.guide.saves += 1;
    }

    fn use_saved(&mut self, key: StorageKey) {
        self.calls.rule_out_running();
        self.backward_from.get_or_insert(self.running_or_next_op());
        self.rerunnable.note_use(self.running_or_next_op());
        if let Some(id) = self.saved_id(key) {
            self.lives[id.index()].was_used = true;
            self.anchor(AnchorKind::Use, id);
        }
    }

    fn anchor(&mut self, kind: AnchorKind, storage: StorageId) {
        let op = self.running_or_next_op();
        self.lives[storage.index()].hold(op);
        let anchor = Anchor::new(kind, storage, self.ops.len(), self.guide.saves);
        self.guide.anchors.push(anchor);
    }

    /// Another size at the key of an unsaved storage means that it died and the key was reused.
    fn identify(&mut self, storage: StorageRef) -> Option<StorageId> {
        let id = self.tracker.get_activation_sid(storage.key)?;
        let same = self.lives[id.index()].is_saved()
            || self.tracker.storage_sizes()[id.index()] == storage.bytes;
        if !same {
            self.tracker.forget(storage.key);
        }
        same.then_some(id)
    }

    fn saved_id(&self, key: StorageKey) -> Option<StorageId> {
        let id = self.tracker.get_activation_sid(key)?;
        self.lives[id.index()].is_saved().then_some(id)
    }

    fn latest_op(&self) -> usize {
        self.ops.len().saturating_sub(1)
    }

    fn running_or_next_op(&self) -> usize {
        self.ops.len() - usize::from(self.running.is_some())
    }
}

/// A trace whose ops have as scratch memory whatever of these levels its storages do not explain.
pub(crate) fn with_levels(
    storages: Vec<Storage>,
    mut ops: Vec<Op>,
    backward_from: usize,
    levels: Vec<Bytes>,
) -> Trace {
    let build =
        |storages, ops| Trace::new(storages, ops, backward_from).expect("valid by construction");
    ops.iter_mut().for_each(|op| op.scratch_bytes = Bytes::ZERO);
    let tracked = build(storages.clone(), ops.clone()).unmanaged_profile();
    for ((op, level), tracked) in ops.iter_mut().zip(levels).zip(tracked) {
        op.scratch_bytes = level.saturating_sub(tracked);
    }
    build(storages, ops)
}
