//! Steps that change in size, in kind and in speed.

mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbtide_executor::{Engine, EngineConfig};
use ebbtide_ir::{Bytes, Limits, Op, ResidencySchedule, Storage, StorageId, Trace};
use ebbtide_planner::{OverlapPlanner, PlanError, Planner};
use ebbtide_residency::{
    DeviceMemory, Fence, HostRange, InMemoryDevice, InMemoryTier, SlabId, Stopwatch, Stream, Tier,
    TierError,
};
use parking_lot::Mutex;
use support::{Program, Rig};

const BUDGET: Bytes = Bytes(8000);

/// Each forward op saves a storage of one of these sizes, and backward uses them in reverse.
fn stack(sizes: impl IntoIterator<Item = u64>) -> Trace {
    let storages: Vec<_> = sizes
        .into_iter()
        .map(|size| Storage::new(Bytes(size)))
        .collect();
    let depth = storages.len();
    let mut ops = vec![Op::default(); 2 * depth];
    for index in 0..depth {
        ops[index].creates.push(StorageId::new(index));
        ops[2 * depth - 1 - index].reads.push(StorageId::new(index));
    }
    Trace::new(storages, ops, depth).unwrap()
}

fn uniform(depth: usize, size: u64) -> Trace {
    stack(vec![size; depth])
}

/// The default planner, noting the step time and the limits of each call.
#[derive(Default)]
struct Spy(Mutex<Vec<(f64, Limits)>>);

impl Planner for Spy {
    fn build(&self, trace: &Trace, limits: &Limits) -> Result<ResidencySchedule, PlanError> {
        self.0.lock().push((trace.unmanaged_seconds(), *limits));
        OverlapPlanner.build(trace, limits)
    }
}

/// A tier with clocks that a test sets, so that no test depends on real time.
#[derive(Default)]
struct Dialled {
    inner: InMemoryTier,
    op_slowdown: AtomicU64,
    link_slowdown: AtomicU64,
}

struct Ticks {
    marks: usize,
    seconds_each: f64,
}

impl Stopwatch for Ticks {
    fn mark(&mut self, _: Stream) {
        self.marks += 1;
    }
    fn intervals(&mut self) -> Vec<f64> {
        vec![self.seconds_each; self.marks.saturating_sub(1)]
    }
}

impl Tier for Dialled {
    fn reserve(&self, bytes: Bytes) -> Result<SlabId, TierError> {
        self.inner.reserve(bytes)
    }
    fn unreserve(&self, slab: SlabId) {
        self.inner.unreserve(slab);
    }
    fn save(&self, from: DeviceMemory, to: HostRange, owner: Stream) -> Result<Fence, TierError> {
        self.inner.save(from, to, owner)
    }
    fn load(
        &self,
        from: HostRange,
        to: DeviceMemory,
        owner: Stream,
        saved: Fence,
    ) -> Result<Fence, TierError> {
        self.inner.load(from, to, owner, saved)
    }
    fn has_ended(&self, fence: Fence) -> bool {
        self.inner.wait(fence, Stream::Host).is_ok()
    }
    fn wait(&self, fence: Fence, stream: Stream) -> Result<(), TierError> {
        self.inner.wait(fence, stream)
    }
    fn bytes_per_second(&self) -> Option<f64> {
        Some(1e6 / (1 + self.link_slowdown.load(Relaxed)) as f64)
    }
    fn stopwatch(&self) -> Box<dyn Stopwatch> {
        Box::new(Ticks {
            marks: 0,
            seconds_each: 1e-3 * (1 + self.op_slowdown.load(Relaxed)) as f64,
        })
    }
}

fn spied() -> (Rig<Dialled>, Arc<Spy>) {
    let (device, tier, spy) = (
        Arc::<InMemoryDevice>::default(),
        Arc::<Dialled>::default(),
        Arc::<Spy>::default(),
    );
    let mut config = EngineConfig::new(BUDGET);
    config.planner = spy.clone();
    let engine = Arc::new(Engine::new(device.clone(), tier.clone(), config));
    (
        Rig {
            device,
            tier,
            engine,
        },
        spy,
    )
}

/// Runs the steps, holding each to the budget, and marks those that replayed with `+`.
fn replays(rig: &Rig<Dialled>, steps: impl IntoIterator<Item = Trace>) -> String {
    let run = |trace| {
        let stats = rig.step(&trace).unwrap();
        assert!(stats.peak_resident_bytes <= BUDGET.0);
        if stats.replayed { '+' } else { '.' }
    };
    steps.into_iter().map(run).collect()
}

#[test]
fn a_plan_is_fitted_to_each_new_size() {
    let (rig, _) = spied();
    rig.step(&uniform(32, 500)).unwrap();
    for size in [900, 310, 1000, 200, 777, 500] {
        let stats = rig.step(&uniform(32, size)).unwrap();
        assert!(stats.replayed && stats.peak_resident_bytes <= BUDGET.0);
        let needed = (32 * size).saturating_sub(BUDGET.0);
        assert!(
            (needed..=needed + BUDGET.0 / 4).contains(&stats.offloaded_bytes),
            "{size}: {stats:?}"
        );
        assert_eq!(stats.stall_seconds, 0.0, "{size}: the pager had to step in");
    }
}

#[test]
fn saves_keep_their_numbers_when_some_cross_the_size_threshold() {
    for sizes in [[90, 110, 90], [110, 90, 110]] {
        let (rig, _) = spied();
        for (index, small) in sizes.into_iter().enumerate() {
            let trace = stack([small, 1000].repeat(12));
            let mut program = Program::new(&trace, &rig.device);
            program.min_bytes = Bytes(100);
            let step = rig.engine.enter().unwrap();
            program.run(&|event| rig.engine.on_event(event)).unwrap();
            step.finish().unwrap();
            assert_eq!(rig.engine.stats().replayed, index > 0);
        }
    }
}

#[test]
fn a_step_that_changes_for_good_gets_a_new_plan() {
    let (rig, _) = spied();
    let depths = [10, 10, 10, 10, 10, 12, 12, 12, 12];
    assert_eq!(
        replays(&rig, depths.map(|depth| uniform(depth, 1000))),
        ".++++..++"
    );
    assert_eq!(rig.engine.stats().replans, 1);
}

#[test]
fn alternating_kinds_each_keep_their_plan_in_any_order() {
    let (rig, spy) = spied();
    let kinds = |depths: Vec<usize>| depths.into_iter().map(|depth| uniform(depth, 1000));
    assert!(replays(&rig, kinds([10, 14, 0].repeat(3))).ends_with("+++"));
    let plans = spy.0.lock().len();
    assert_eq!(
        replays(&rig, kinds(vec![14, 14, 10, 0, 0, 10, 10, 14])),
        "++++++++"
    );
    assert_eq!(spy.0.lock().len(), plans);
}

#[test]
fn a_program_that_never_repeats_is_seldom_planned_and_recovers_when_it_does() {
    let (rig, spy) = spied();
    assert!(!replays(&rig, (10..110).map(|depth| uniform(depth, 1000))).contains('+'));
    assert!(spy.0.lock().len() <= 10, "{}", spy.0.lock().len());
    assert!(replays(&rig, vec![uniform(9, 1000); 60]).ends_with('+'));
}

#[test]
fn a_plan_is_made_again_when_ops_or_the_link_slow_down_and_only_then() {
    let (rig, spy) = spied();
    let run = |steps| replays(&rig, vec![uniform(12, 1000); steps]);
    let latest = || *spy.0.lock().last().unwrap();
    run(5);
    let ((seconds, limits), plans) = (latest(), spy.0.lock().len());
    run(10);
    assert_eq!(spy.0.lock().len(), plans);

    let predicted = rig.engine.stats().predicted_seconds;
    rig.tier.op_slowdown.store(2, Relaxed);
    run(3);
    assert!(rig.engine.stats().predicted_seconds > 1.5 * predicted);
    assert!(latest().0 > 2.0 * seconds);
    rig.tier.link_slowdown.store(1, Relaxed);
    run(16);
    assert_eq!(
        latest().1.link_bytes_per_second,
        limits.link_bytes_per_second / 2.0
    );
}
