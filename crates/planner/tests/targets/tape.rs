//! Just enough autograd to turn a forward pass into a trace, with an H100's roofline for times.

use std::collections::BTreeMap;

use ebbtide_ir::{Bytes, Op, Storage, StorageId, Trace};

/// What an op keeps for its backward op.
#[derive(Clone, Copy, PartialEq)]
pub enum Saves {
    Nothing,
    Inputs,
    Output,
    Both,
}

struct Node {
    inputs: Vec<StorageId>,
    output: StorageId,
    saved: Vec<StorageId>,
    flops: u64,
}

#[derive(Default)]
pub struct Tape {
    storages: Vec<Storage>,
    ops: Vec<Op>,
    nodes: Vec<Node>,
    constants: Vec<StorageId>,
}

impl Tape {
    /// A result that needs no gradient, such as a mask.
    pub fn constant(&mut self, bytes: u64) -> StorageId {
        let constant = self.run(&[], bytes, 0);
        self.constants.push(constant);
        constant
    }

    pub fn apply(
        &mut self,
        inputs: &[StorageId],
        bytes: u64,
        flops: u64,
        saves: Saves,
    ) -> StorageId {
        let output = self.run(inputs, bytes, flops);
        let mut saved = Vec::new();
        if matches!(saves, Saves::Inputs | Saves::Both) {
            saved.extend(inputs);
        }
        saved.extend(matches!(saves, Saves::Output | Saves::Both).then_some(output));
        self.nodes.push(Node {
            inputs: inputs.to_vec(),
            output,
            saved,
            flops,
        });
        output
    }

    /// An op whose result is as large as its first input.
    pub fn pointwise(&mut self, inputs: &[StorageId], saves: Saves) -> StorageId {
        self.apply(inputs, self.bytes(inputs[0]), 0, saves)
    }

    /// A product with a constant, which is all that its backward op needs.
    pub fn scale(&mut self, input: StorageId, constant: StorageId) -> StorageId {
        let output = self.pointwise(&[input, constant], Saves::Nothing);
        self.nodes.last_mut().unwrap().saved.push(constant);
        output
    }

    pub fn bytes(&self, storage: StorageId) -> u64 {
        self.storages[storage.index()].bytes.0
    }

    /// Adds the backward pass of the last result.
    pub fn finish(mut self) -> Trace {
        let backward_from = self.ops.len();
        let mut gradients = BTreeMap::new();
        while let Some(mut node) = self.nodes.pop() {
            node.saved.extend(gradients.remove(&node.output));
            node.inputs.retain(|input| !self.constants.contains(input));
            let flops = 2 * node.flops / node.inputs.len().max(1) as u64;
            for input in node.inputs {
                let mut gradient = self.run(&node.saved, self.bytes(input), flops);
                if let Some(other) = gradients.remove(&input) {
                    gradient = self.run(&[gradient, other], self.bytes(input), 0);
                }
                gradients.insert(input, gradient);
            }
        }
        Trace::new(self.storages, self.ops, backward_from).unwrap()
    }

    fn run(&mut self, inputs: &[StorageId], bytes: u64, flops: u64) -> StorageId {
        let output = StorageId::new(self.storages.len());
        self.storages.push(Storage::new(Bytes(bytes)));
        let traffic = bytes + inputs.iter().map(|&input| self.bytes(input)).sum::<u64>();
        let seconds = (flops as f64 / 650e12).max(traffic as f64 / 2.8e12);
        let mut op = Op::new("", seconds.max(5e-6));
        op.reads = inputs.into();
        op.creates.push(output);
        self.ops.push(op);
        output
    }
}
