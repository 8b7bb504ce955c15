//! The calls of blocks in a step that is being recorded.

use ebbtide_ir::{BlockCall, Bytes, StorageId};
use rustc_hash::FxHashMap;

use crate::blocks::Block;

struct Call {
    op: usize,
    /// Its last op, once it has returned as one that can be made again.
    last_op: Option<usize>,
    input_bytes: Bytes,
    /// Its inputs and its outputs, which are the caller's.
    boundary: Vec<StorageId>,
    saves: Vec<StorageId>,
}

/// Ops are given by their number.
#[derive(Default)]
pub(crate) struct Calls {
    calls: Vec<Call>,
    indices: FxHashMap<BlockCall, usize>,
    /// The call that is running, unless it has done something that rules out a rerun.
    running: Option<usize>,
    /// The call that the next save belongs to.
    saving: Option<usize>,
}

impl Calls {
    pub(crate) fn begin(
        &mut self,
        call: BlockCall,
        op: usize,
        inputs: Vec<StorageId>,
        bytes: Bytes,
    ) {
        self.running = Some(self.calls.len());
        self.indices.insert(call, self.calls.len());
        self.calls.push(Call {
            op,
            last_op: None,
            input_bytes: bytes,
            boundary: inputs,
            saves: Vec::new(),
        });
    }

    pub(crate) fn is_running_op(&self, op: usize) -> bool {
        self.running.is_some_and(|index| self.calls[index].op == op)
    }

    pub(crate) fn rule_out_running(&mut self) {
        self.running = None;
    }

    pub(crate) fn end(&mut self, last_op: usize, outputs: Vec<StorageId>) {
        if let Some(index) = self.running.take() {
            self.calls[index].last_op = Some(last_op);
            self.calls[index].boundary.extend(outputs);
        }
    }

    /// Whether a storage from this op would have reached a call other than as an input.
    pub(crate) fn is_foreign(&self, call: BlockCall, storage: StorageId, created: usize) -> bool {
        let call = self.indices.get(&call).map(|&index| &self.calls[index]);
        call.is_some_and(|call| created < call.op && !call.boundary.contains(&storage))
    }

    pub(crate) fn expect_save(&mut self, call: BlockCall) {
        self.saving = self.indices.get(&call).copied();
    }

    pub(crate) fn note_save(&mut self, storage: StorageId, is_first: bool) {
        if let Some(index) = self.saving.take().filter(|_| is_first) {
            self.calls[index].saves.push(storage);
        }
    }

    /// The calls that can be made again, with their storages as the trace numbers them.
    pub(crate) fn finish(self, renumber: impl Fn(StorageId) -> Option<StorageId>) -> Vec<Block> {
        let finish = |call: Call| {
            let own = call.saves.iter().filter(|id| !call.boundary.contains(id));
            Some(Block {
                ops: call.op..=call.last_op?,
                input_bytes: call.input_bytes,
                saves: own.copied().filter_map(&renumber).collect(),
            })
        };
        self.calls.into_iter().filter_map(finish).collect()
    }
}
