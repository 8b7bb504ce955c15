//! An exact search over tiny traces, which shows that bound <= optimum <= plan.
//!
//! Time passes in ticks, and the link moves a byte a tick. The search may do more than a schedule
//! can say: it acts at any tick, and reruns an op any number of times.

use std::collections::VecDeque;

use ebbtide_ir::{Bytes, Limits, Op, OpIdx, Storage, StorageId, Trace};
use ebbtide_planner::{JointPlanner, RecomputePlanner, Summary, plan};
use fastrand::Rng;
use rustc_hash::FxHashSet;

/// One bit for each storage. Op `n` creates storage `n`.
type Set = u16;

/// An op or a copy in progress.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Job {
    index: u8,
    ticks_left: u8,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct State {
    /// How many ops have run to their end at least once.
    done: u8,
    /// This includes what is being computed or loaded.
    device: Set,
    host: Set,
    compute: Option<Job>,
    save: Option<Job>,
    load: Option<Job>,
}

struct Puzzle<'a> {
    trace: &'a Trace,
    budget: Bytes,
    may_copy: bool,
}

fn target(job: Option<Job>) -> Set {
    job.map_or(0, |job| 1 << job.index)
}

impl Puzzle<'_> {
    /// The fewest ticks in which the step can run.
    fn optimum(&self) -> Option<f64> {
        let mut seen = FxHashSet::default();
        // A tick of an op's first run is free, so the queue is in order of time added.
        let mut queue = VecDeque::from([(0, State::default())]);
        while let Some((added, state)) = queue.pop_front() {
            if usize::from(state.done) == self.trace.ops().len() {
                return Some(self.trace.unmanaged_seconds() + f64::from(added));
            }
            if !seen.insert(state) {
                continue;
            }
            self.act(state, |next| queue.push_front((added, next)));
            match state.compute.is_some_and(|job| job.index == state.done) {
                true => queue.push_front((added, self.tick(state))),
                false => queue.push_back((added + 1, self.tick(state))),
            }
        }
        None
    }

    /// Offers each state that one instantaneous action leads to.
    fn act(&self, state: State, mut offer: impl FnMut(State)) {
        let ready = state.device & !target(state.compute) & !target(state.load);
        let busy = target(state.save) | state.compute.map_or(0, |job| self.inputs(job.index));
        for index in 0..=state.done {
            let (bit, op) = (1 << index, &self.trace.ops()[usize::from(index)]);
            let job = |ticks: f64| {
                Some(Job {
                    index,
                    ticks_left: ticks as u8,
                })
            };
            let copy = job(self.bytes(bit).0 as f64);
            if ready & bit & !busy != 0 {
                offer(State {
                    device: state.device & !bit,
                    ..state
                });
            }
            if self.may_copy && state.save.is_none() && ready & bit & !state.host != 0 {
                offer(State {
                    save: copy,
                    ..state
                });
            }
            let device = state.device | bit;
            if device == state.device || self.bytes(device) > self.budget {
                continue;
            }
            if state.load.is_none() && state.host & bit != 0 {
                offer(State {
                    device,
                    load: copy,
                    ..state
                });
            }
            let ticks = match index == state.done {
                true => Some(op.seconds),
                false => self
                    .trace
                    .is_rerunnable(OpIdx(index.into()))
                    .then(|| op.rerun_seconds()),
            };
            if let Some(ticks) = ticks
                && state.compute.is_none()
                && self.inputs(index) & !ready == 0
            {
                offer(State {
                    device,
                    compute: job(ticks),
                    ..state
                });
            }
        }
    }

    fn tick(&self, state: State) -> State {
        let advance = |job: Option<Job>| {
            let job = job.filter(|job| job.ticks_left > 1)?;
            Some(Job {
                ticks_left: job.ticks_left - 1,
                ..job
            })
        };
        let (compute, save) = (advance(state.compute), advance(state.save));
        let finished_op = target(state.compute) & !target(compute);
        let done = state.done + u8::from(finished_op == 1 << state.done);
        State {
            done,
            device: state.device,
            host: (state.host | target(state.save) & !target(save)) & self.useful(done),
            compute,
            save,
            load: advance(state.load),
        }
    }

    /// What the remaining ops could still need, directly or through reruns.
    fn useful(&self, done: u8) -> Set {
        (0..self.trace.ops().len() as u8)
            .rev()
            .fold(0, |useful, index| {
                let may_rerun =
                    useful >> index & 1 == 1 && self.trace.is_rerunnable(OpIdx(index.into()));
                useful
                    | if index >= done || may_rerun {
                        self.inputs(index)
                    } else {
                        0
                    }
            })
    }

    fn inputs(&self, op: u8) -> Set {
        let reads = &self.trace.ops()[usize::from(op)].reads;
        reads.iter().map(|storage| 1 << storage.0).sum()
    }

    fn bytes(&self, set: Set) -> Bytes {
        let storages = self.trace.storages().iter().enumerate();
        storages
            .filter(|(index, _)| set >> index & 1 == 1)
            .map(|(_, storage)| storage.bytes)
            .sum()
    }
}

/// A chain with skip edges and its backward pass, and a budget that it exceeds.
fn problem(rng: &mut Rng) -> (Trace, Limits) {
    const LAYERS: usize = 4;
    let (mut storages, mut ops) = (Vec::new(), Vec::new());
    for index in 0..2 * LAYERS {
        let other = match index < LAYERS {
            true => index.checked_sub(2).filter(|_| rng.u8(0..4) == 0),
            false => Some(2 * LAYERS - 1 - index).filter(|_| rng.u8(0..5) > 0),
        };
        storages.push(Storage::new(Bytes(
            rng.u64(1..=if index < LAYERS { 4 } else { 2 }),
        )));
        let mut op = Op::new("", rng.u8(1..=3).into());
        let reads = index.checked_sub(1).into_iter().chain(other);
        op.reads = reads.map(StorageId::new).collect();
        op.creates.push(StorageId::new(index));
        op.rerunnable = Some(index < LAYERS && rng.u8(0..6) > 0);
        op.rerun_overhead_seconds = f64::from(rng.u8(0..4) == 0);
        ops.push(op);
    }
    let trace = Trace::new(storages, ops, LAYERS).unwrap();
    let (floor, peak) = (trace.floor().unwrap().bytes, trace.unmanaged_peak());
    if floor == peak {
        return problem(rng);
    }
    let limits = Limits::new(Bytes(rng.u64(floor.0..peak.0)), 1.0);
    (trace, limits)
}

fn solve(trace: &Trace, limits: &Limits) -> Option<f64> {
    let (budget, may_copy) = (limits.budget, limits.host_cap.is_none());
    Puzzle {
        trace,
        budget,
        may_copy,
    }
    .optimum()
}

const CASES: usize = 150;

#[test]
fn the_optimum_lies_between_the_bound_and_joints_plan_and_is_mostly_found() {
    let (mut rng, mut found) = (Rng::with_seed(0), 0);
    for _ in 0..CASES {
        let (trace, limits) = problem(&mut rng);
        let summary = Summary::new(
            &trace,
            &plan(&JointPlanner, &trace, &limits).unwrap(),
            &limits,
        );
        let (optimum, planned) = (
            solve(&trace, &limits).unwrap(),
            summary.simulation.step_seconds,
        );
        assert!(
            summary.bound_seconds <= optimum + 1e-9 && optimum <= planned,
            "{optimum} for {summary:?} of {}",
            trace.to_json()
        );
        found += usize::from(planned == optimum);
    }
    assert!(found >= CASES * 9 / 10, "{found}");
}

#[test]
fn with_no_host_the_optimum_lies_between_the_bound_and_recomputes_plan() {
    let (mut rng, mut possible, mut planned) = (Rng::with_seed(1), 0, 0);
    for _ in 0..CASES {
        let (trace, mut limits) = problem(&mut rng);
        limits.host_cap = Some(Bytes::ZERO);
        let optimum = solve(&trace, &limits);
        possible += usize::from(optimum.is_some());
        if let Ok(plan) = plan(&RecomputePlanner, &trace, &limits) {
            let (summary, optimum) = (Summary::new(&trace, &plan, &limits), optimum.unwrap());
            assert!(
                summary.bound_seconds <= optimum + 1e-9,
                "{}",
                trace.to_json()
            );
            assert!(
                optimum <= summary.simulation.step_seconds,
                "{}",
                trace.to_json()
            );
            planned += 1;
        }
    }
    // The rest take a second rerun of some op, or a drop that no session can replay.
    assert!(planned >= possible * 8 / 10, "{planned} of {possible}");
}
