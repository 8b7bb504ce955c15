//! Steps under a limit on the whole device, whose new gradients count.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbtide_executor::{Ceiling, Engine, EngineConfig, ExecutorError, Stats, Warning};
use ebbtide_ir::{Bytes, Event, Limits, ResidencySchedule, StorageRef, Trace};
use ebbtide_planner::{OverlapPlanner, PlanError, Planner};
use ebbtide_residency::{InMemoryDevice, InMemoryTier};

const LAYERS: u64 = 16;
const ACTIVATION: u64 = 1000;

/// Counts its calls, and fails if the budget is below a level.
#[derive(Default)]
struct Spy {
    calls: AtomicU64,
    fails_below: AtomicU64,
}

impl Planner for Spy {
    fn build(&self, trace: &Trace, limits: &Limits) -> Result<ResidencySchedule, PlanError> {
        self.calls.fetch_add(1, Relaxed);
        if limits.budget.0 < self.fails_below.load(Relaxed) {
            return Err(PlanError::Custom("too tight".into()));
        }
        OverlapPlanner.build(trace, limits)
    }
}

/// Each layer saves an activation, and its backward leaves a gradient.
struct Training {
    device: Arc<InMemoryDevice>,
    engine: Arc<Engine>,
    planner: Arc<Spy>,
    gradient: u64,
}

impl Training {
    fn new(gradient: u64) -> Self {
        let (device, planner) = (Arc::<InMemoryDevice>::default(), Arc::<Spy>::default());
        let mut config = EngineConfig::new(Bytes::ZERO);
        config.planner = planner.clone();
        let engine = Engine::new(device.clone(), Arc::<InMemoryTier>::default(), config);
        Self {
            device,
            engine: Arc::new(engine),
            planner,
            gradient,
        }
    }

    fn send(&self, event: Event<'_>) {
        self.engine.on_event(event).unwrap();
    }

    /// Gives the op's result, and the device's level once that exists.
    fn op(&self, inputs: &[StorageRef], bytes: u64) -> (StorageRef, u64) {
        self.send(Event::OpBegin {
            name: "layer",
            inputs,
        });
        self.send(Event::Allocating(Bytes(bytes)));
        let result = self.device.create(vec![0; bytes as usize]);
        self.send(Event::OpEnd {
            outputs: &[Some(result)],
        });
        (result, self.device.allocated().0)
    }

    /// Gives the step's figures, and the device's real peak.
    fn step(&self, room: u64) -> Result<(Stats, u64), ExecutorError> {
        let in_use = Bytes(5000);
        let step = self.engine.enter_under(Ceiling {
            limit: in_use + Bytes(room),
            in_use,
        })?;
        let (mut tape, mut gradients, mut peak) = (Vec::new(), Vec::new(), 0);
        for _ in 0..LAYERS {
            let (activation, level) = self.op(&[], ACTIVATION);
            self.send(Event::Saved(activation));
            tape.push(activation);
            peak = peak.max(level);
        }
        while let Some(activation) = tape.pop() {
            self.device.set_held(activation.key, true);
            self.send(Event::Used(activation.key));
            let (gradient, level) = self.op(&[activation], self.gradient);
            self.send(Event::GradientKept(gradient));
            self.send(Event::Died(activation.key));
            self.device.destroy(activation.key);
            gradients.push(gradient);
            peak = peak.max(level);
        }
        step.finish()?;
        for gradient in gradients {
            self.device.destroy(gradient.key);
        }
        Ok((self.engine.stats(), peak))
    }
}

#[test]
fn new_gradients_count_from_the_first_step_and_a_smaller_room_is_kept_at_once() {
    let training = Training::new(500);
    for (index, room) in [12_000, 12_000, 9500, 9500, 12_000].into_iter().enumerate() {
        let (stats, peak) = training.step(room).unwrap();
        assert!(
            peak <= room && stats.offloaded_bytes > 0,
            "{peak} {stats:?}"
        );
        assert_eq!(
            (stats.budget_bytes, stats.peak_resident_bytes),
            (room, peak)
        );
        assert_eq!(stats.floor_bytes, LAYERS * 500 + ACTIVATION, "step {index}");
        assert_eq!(stats.replayed, index > 0);
    }
    assert_eq!(training.engine.take_warnings(), []);
}

#[test]
fn gradients_may_take_the_room_that_activations_have_left() {
    let training = Training::new(ACTIVATION);
    for _ in 0..4 {
        let (stats, peak) = training.step(18_000).unwrap();
        assert_eq!((stats.offloaded_bytes, peak), (0, 17_000));
    }
}

#[test]
fn gradients_that_cannot_fit_are_part_of_the_warning() {
    let training = Training::new(ACTIVATION);
    for _ in 0..3 {
        training.step(9000).unwrap();
    }
    let warnings = training.engine.take_warnings();
    assert!(
        matches!(
            warnings[..],
            [Warning::OverLimit {
                floor: Bytes(17_000),
                ..
            }]
        ),
        "{warnings:?}"
    );
}

#[test]
fn jitter_asks_for_no_plan() {
    let training = Training::new(100);
    for step in 0..200 {
        training.step(8000 - step * 37 % 100).unwrap();
    }
    // Op times are noisy, and each of nine later recordings may correct them.
    assert!(training.planner.calls.load(Relaxed) <= 10);
}

#[test]
fn a_planner_that_fails_at_entry_leaves_the_engine_usable() {
    let training = Training::new(100);
    training.planner.fails_below.store(5000, Relaxed);
    training.step(3 << 20).unwrap();
    assert!(matches!(training.step(4000), Err(ExecutorError::Plan(_))));
    training.planner.fails_below.store(0, Relaxed);
    assert!(training.step(4000).unwrap().0.replayed);
}
