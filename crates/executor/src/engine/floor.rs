//! The least that a kind of step needs, with and without its new gradients, and what sets that.

use ebbtide_ir::{Bytes, Floor, Op, OpIdx, Trace};

use super::scale::Scale;
use super::{Ceiling, FloorOp, Warning};

/// Parts of the names of the ops that make up a cross-entropy loss, forward or backward.
const LOSS_OPS: [&str; 3] = ["log_softmax", "nll_loss", "cross_entropy"];

/// The new gradients that exist as each op begins. Unlike a trace's sizes they never scale.
#[derive(Default)]
pub(super) struct GradientProfile {
    levels: Vec<Bytes>,
    /// The op that needs most with them, and what it needs without them.
    tightest: Option<Floor>,
}

impl GradientProfile {
    pub(super) fn new(trace: &Trace, levels: Vec<Bytes>) -> Self {
        if levels.iter().all(|&level| level == Bytes::ZERO) {
            return Self::default();
        }
        let mut profile = Self {
            levels,
            tightest: None,
        };
        let needs = trace.floor_profile().into_iter().enumerate().rev();
        profile.tightest = needs
            .map(|(op, bytes)| Floor {
                bytes,
                op: OpIdx::new(op),
            })
            .max_by_key(|floor| floor.bytes + profile.at(floor.op));
        profile
    }

    /// The same gradients, in another recording of the step.
    pub(super) fn carried_to(&self, trace: &Trace) -> Self {
        Self::new(trace, self.levels.clone())
    }

    pub(super) fn highest(&self) -> Bytes {
        self.levels.iter().copied().max().unwrap_or_default()
    }

    /// The trace's ops with the gradients as scratch memory, for a plan at `scale`.
    pub(super) fn added_to(&self, trace: &Trace, scale: Scale) -> Option<Vec<Op>> {
        let mut ops = self.tightest.map(|_| trace.ops().to_vec())?;
        for (index, op) in ops.iter_mut().enumerate() {
            op.scratch_bytes += scale.undo(self.at(OpIdx::new(index)));
        }
        Some(ops)
    }

    pub(super) fn floor(&self, scale: Scale) -> Option<Floor> {
        self.tightest.map(|Floor { bytes, op }| Floor {
            bytes: scale.apply(bytes) + self.at(op),
            op,
        })
    }

    fn at(&self, op: OpIdx) -> Bytes {
        let level = self.levels.get(op.index()).or(self.levels.last());
        level.copied().unwrap_or_default()
    }
}

pub(super) fn warning(
    trace: &Trace,
    Floor { bytes: floor, op }: Floor,
    budget: Bytes,
    ceiling: Option<Ceiling>,
) -> Warning {
    let op = FloorOp {
        index: op,
        name: trace.ops()[op.index()].name.clone(),
        is_in_loss: is_in_loss(trace, op),
    };
    match ceiling {
        Some(Ceiling { limit, in_use }) => Warning::OverLimit {
            limit,
            in_use,
            floor,
            op,
        },
        None => Warning::BelowFloor { budget, floor, op },
    }
}

/// Whether it is an op of a cross-entropy loss, or makes or reads its logits or their gradient.
fn is_in_loss(trace: &Trace, op: OpIdx) -> bool {
    let is_loss = |op: &&Op| LOSS_OPS.iter().any(|part| op.name.contains(part));
    let op = &trace.ops()[op.index()];
    let shares_operand = |loss: &Op| {
        let mut operands = loss.reads.iter().chain(&loss.creates);
        operands.any(|id| op.reads.contains(id) || op.creates.contains(id))
    };
    is_loss(&op) || trace.ops().iter().filter(is_loss).any(shares_operand)
}
