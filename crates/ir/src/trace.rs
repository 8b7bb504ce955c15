//! One step as a planner sees it: ops in order, and the storages that they create and read.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Bytes, OpIdx, StorageId, json};

/// A block of device memory that one op creates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Storage {
    /// Its size.
    pub bytes: Bytes,
    /// False for one that must stay on the device for its whole life.
    #[serde(default = "json::yes", skip_serializing_if = "json::is_yes")]
    pub movable: bool,
    /// When the program can reach it, in order and without overlap.
    #[serde(default, skip_serializing_if = "json::is_default")]
    pub held: SmallVec<[Hold; 2]>,
    /// The last op during which it exists, if that is later than its last read or hold.
    #[serde(default, skip_serializing_if = "json::is_default")]
    pub freed_after: Option<OpIdx>,
}

impl Storage {
    /// A storage that may move at any op, and dies after its last read.
    pub fn new(bytes: Bytes) -> Self {
        Self {
            bytes,
            movable: true,
            held: SmallVec::new(),
            freed_after: None,
        }
    }
}

/// Ops during which the program can reach a storage, and so may read or write it unseen.
///
/// The storage must be resident from `first` through `last`. An earlier host copy is discarded
/// as `first` starts, and no new one may start until after `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    /// The first op of the range.
    pub first: OpIdx,
    /// The last op of the range, inclusive.
    pub last: OpIdx,
}

/// One unit of compute.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Op {
    /// For people: planners must not depend on it.
    pub name: String,
    /// From its start to the next op's, with no stalls.
    pub seconds: f64,
    /// Storages of earlier ops that must be resident while it runs.
    pub reads: SmallVec<[StorageId; 4]>,
    /// Storages that it allocates.
    pub creates: SmallVec<[StorageId; 4]>,
    /// Device memory in use while it runs that belongs to no live storage of the trace.
    #[serde(default, skip_serializing_if = "json::is_default")]
    pub scratch_bytes: Bytes,
    /// Whether it is safe to run again. `None` means that it is, if it comes before backward.
    #[serde(default, skip_serializing_if = "json::is_default")]
    pub rerunnable: Option<bool>,
    /// What running it again costs beyond `seconds`: capturing it, and checksums of its results.
    #[serde(default, skip_serializing_if = "json::is_default")]
    pub rerun_overhead_seconds: f64,
}

impl Op {
    /// An op that reads and creates nothing yet.
    pub fn new(name: impl Into<String>, seconds: f64) -> Self {
        Self {
            name: name.into(),
            seconds,
            ..Self::default()
        }
    }

    /// What running it again adds to the step.
    pub fn rerun_seconds(&self) -> f64 {
        self.seconds + self.rerun_overhead_seconds
    }
}

/// The least memory in which a trace can run, and the op that needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Floor {
    /// What cannot move at that op, plus its operands.
    pub bytes: Bytes,
    /// The first op that needs this much.
    pub op: OpIdx,
}

/// Why some ops and storages are not a trace.
#[derive(Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "the messages say what each variant and field is"
)]
pub enum TraceError {
    #[error("backward_from is {backward_from}, but there are only {ops} ops")]
    BackwardBeyondEnd { backward_from: usize, ops: usize },
    #[error("{op} takes {seconds} seconds; give a finite time that is not negative")]
    BadSeconds { op: OpIdx, seconds: f64 },
    #[error(
        "{op} has a rerun overhead of {seconds} seconds; give a finite time that is not negative"
    )]
    BadRerunOverhead { op: OpIdx, seconds: f64 },
    #[error("{op} names {storage}, but there are only {storages} storages")]
    UnknownStorage {
        op: OpIdx,
        storage: StorageId,
        storages: usize,
    },
    #[error("{op} reads {storage}, which no earlier op creates")]
    ReadBeforeCreation { op: OpIdx, storage: StorageId },
    #[error("{op} creates {storage}, which {first} already did; give each result its own storage")]
    CreatedTwice {
        op: OpIdx,
        storage: StorageId,
        first: OpIdx,
    },
    #[error("no op creates {storage}; leave weights and the batch out of the trace")]
    NeverCreated { storage: StorageId },
    #[error(
        "the held ranges of {storage} must be in order, apart, and between its creation and the last op"
    )]
    BadHolds { storage: StorageId },
    #[error("{storage} is freed after {op}, which is not between its last use and the last op")]
    BadDeath { storage: StorageId, op: OpIdx },
    #[error(
        "the sizes add up to more than {}, the most that a trace may hold",
        Trace::MAX_BYTES
    )]
    TooManyBytes,
}

/// A step that is known to be well formed.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    storages: Vec<Storage>,
    ops: Vec<Op>,
    backward_from: usize,
    lifetimes: Vec<(OpIdx, OpIdx)>,
}

impl Trace {
    /// The most that all sizes in a trace may add up to, so that no sum of them overflows.
    pub const MAX_BYTES: Bytes = Bytes(1 << 60);

    /// Validates a step whose backward pass starts at op `backward_from`.
    ///
    /// A storage that an op reads twice is kept once.
    pub fn new(
        storages: Vec<Storage>,
        mut ops: Vec<Op>,
        backward_from: usize,
    ) -> Result<Self, TraceError> {
        if backward_from > ops.len() {
            return Err(TraceError::BackwardBeyondEnd {
                backward_from,
                ops: ops.len(),
            });
        }
        let sizes = storages.iter().map(|storage| storage.bytes);
        let sizes = sizes.chain(ops.iter().map(|op| op.scratch_bytes));
        if sizes.map(|bytes| u128::from(bytes.0)).sum::<u128>() > u128::from(Self::MAX_BYTES.0) {
            return Err(TraceError::TooManyBytes);
        }
        for op in &mut ops {
            op.reads.sort_unstable();
            op.reads.dedup();
        }
        let accesses = first_and_last_accesses(&ops, storages.len())?;
        let lifetimes = (storages.iter().zip(accesses).enumerate())
            .map(|(index, (storage, accessed))| {
                lifetime(StorageId::new(index), storage, accessed, ops.len())
            })
            .collect::<Result<_, _>>()?;
        Ok(Self {
            storages,
            ops,
            backward_from,
            lifetimes,
        })
    }

    /// Every storage, indexed by [`StorageId`].
    pub fn storages(&self) -> &[Storage] {
        &self.storages
    }

    /// Every op, indexed by [`OpIdx`].
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// How many ops come before the backward pass.
    pub fn backward_from(&self) -> usize {
        self.backward_from
    }

    /// The size of a storage.
    pub fn bytes(&self, storage: StorageId) -> Bytes {
        self.storages[storage.index()].bytes
    }

    /// The op that creates a storage.
    pub fn created_by(&self, storage: StorageId) -> OpIdx {
        self.lifetimes[storage.index()].0
    }

    /// The last op during which a storage exists. Both of its copies are freed as that op ends,
    /// unless a rerun has yet to read it.
    pub fn dies_after(&self, storage: StorageId) -> OpIdx {
        self.lifetimes[storage.index()].1
    }

    /// Whether a schedule may run this op again.
    pub fn is_rerunnable(&self, op: OpIdx) -> bool {
        self.ops[op.index()]
            .rerunnable
            .unwrap_or(op.index() < self.backward_from)
    }

    /// The start of a storage's first hold after its creation. No rerun restores it from then on.
    pub fn recipe_ends_at(&self, storage: StorageId) -> Option<OpIdx> {
        let holds = self.storages[storage.index()].held.iter();
        (holds.map(|hold| hold.first)).find(|&first| first > self.created_by(storage))
    }

    /// The step's time when nothing is offloaded or rerun.
    pub fn unmanaged_seconds(&self) -> f64 {
        self.ops.iter().fold(0.0, |total, op| total + op.seconds)
    }

    /// The memory in use during each op when nothing is offloaded or rerun.
    pub fn unmanaged_profile(&self) -> Vec<Bytes> {
        let sizes = self.storages.iter().map(|storage| storage.bytes);
        self.profile(self.lifetimes.iter().copied().zip(sizes))
    }

    /// The most memory in use when nothing is offloaded or rerun.
    pub fn unmanaged_peak(&self) -> Bytes {
        self.unmanaged_profile()
            .into_iter()
            .max()
            .unwrap_or_default()
    }

    /// The memory that each op needs, however much is offloaded.
    pub fn floor_profile(&self) -> Vec<Bytes> {
        let mut pinned = Vec::new();
        for (storage, &lifetime) in self.storages.iter().zip(&self.lifetimes) {
            if storage.movable {
                pinned.extend(
                    storage
                        .held
                        .iter()
                        .map(|hold| ((hold.first, hold.last), storage.bytes)),
                );
            } else {
                pinned.push((lifetime, storage.bytes));
            }
        }
        for (index, op) in self.ops.iter().enumerate() {
            let at = OpIdx::new(index);
            for id in op.reads.iter().chain(&op.creates) {
                let storage = &self.storages[id.index()];
                let hold = storage
                    .held
                    .get(storage.held.partition_point(|hold| hold.last < at));
                if storage.movable && hold.is_none_or(|hold| hold.first > at) {
                    pinned.push(((at, at), storage.bytes));
                }
            }
        }
        self.profile(pinned.into_iter())
    }

    /// The highest point of [`Self::floor_profile`], or `None` for a step with no ops.
    pub fn floor(&self) -> Option<Floor> {
        let needs = self.floor_profile().into_iter().enumerate();
        let (op, bytes) = needs.rev().max_by_key(|&(_, bytes)| bytes)?;
        Some(Floor {
            bytes,
            op: OpIdx::new(op),
        })
    }

    /// Scratch memory at each op, plus the sizes whose inclusive ranges cover it.
    fn profile(&self, ranges: impl Iterator<Item = ((OpIdx, OpIdx), Bytes)>) -> Vec<Bytes> {
        let mut changes = vec![(Bytes::ZERO, Bytes::ZERO); self.ops.len()];
        for ((first, last), bytes) in ranges {
            changes[first.index()].0 += bytes;
            changes[last.index()].1 += bytes;
        }
        let mut live = Bytes::ZERO;
        (self.ops.iter().zip(changes))
            .map(|(op, (taken, freed))| {
                let during = live + taken;
                live = during - freed;
                during + op.scratch_bytes
            })
            .collect()
    }
}

fn first_and_last_accesses(
    ops: &[Op],
    storages: usize,
) -> Result<Vec<Option<(OpIdx, OpIdx)>>, TraceError> {
    let mut accesses = vec![None; storages];
    for (
        index,
        Op {
            seconds,
            reads,
            creates,
            rerun_overhead_seconds: overhead,
            ..
        },
    ) in ops.iter().enumerate()
    {
        let op = OpIdx::new(index);
        if !(seconds.is_finite() && *seconds >= 0.0) {
            return Err(TraceError::BadSeconds {
                op,
                seconds: *seconds,
            });
        }
        if !(overhead.is_finite() && *overhead >= 0.0) {
            let seconds = *overhead;
            return Err(TraceError::BadRerunOverhead { op, seconds });
        }
        if let Some(&storage) = reads
            .iter()
            .chain(creates)
            .find(|id| id.index() >= storages)
        {
            return Err(TraceError::UnknownStorage {
                op,
                storage,
                storages,
            });
        }
        for &storage in reads {
            match &mut accesses[storage.index()] {
                Some((_, last)) => *last = op,
                None => return Err(TraceError::ReadBeforeCreation { op, storage }),
            }
        }
        for &storage in creates {
            if let Some((first, _)) = accesses[storage.index()].replace((op, op)) {
                return Err(TraceError::CreatedTwice { op, storage, first });
            }
        }
    }
    Ok(accesses)
}

fn lifetime(
    id: StorageId,
    storage: &Storage,
    accessed: Option<(OpIdx, OpIdx)>,
    op_count: usize,
) -> Result<(OpIdx, OpIdx), TraceError> {
    let (created, mut last) = accessed.ok_or(TraceError::NeverCreated { storage: id })?;
    let mut earliest = created.index();
    for hold in &storage.held {
        if hold.first.index() < earliest || hold.last < hold.first || hold.last.index() >= op_count
        {
            return Err(TraceError::BadHolds { storage: id });
        }
        earliest = hold.last.index() + 1;
        last = last.max(hold.last);
    }
    match storage.freed_after {
        Some(op) if op < last || op.index() >= op_count => {
            Err(TraceError::BadDeath { storage: id, op })
        }
        freed_after => Ok((created, freed_after.unwrap_or(last))),
    }
}
