//! Training under a budget, against plain training.

use std::sync::Arc;

use ebbtide_executor::ir::{Bytes, Limits, ResidencySchedule, Trace};
use ebbtide_executor::planner::{JointPlanner, PlanError, Planner, planner_by_name, planner_names};
use ebbtide_executor::residency::{InMemoryTier, Tier};
use ebbtide_executor::{EngineConfig, Stats};
use ebbtide_tier_disk::{DiskTier, SpillFolder};
use own_autograd::autograd::{Plain, Tape};
use own_autograd::glue::Budgeted;
use own_autograd::model::Model;
use own_autograd::tensor::{Heap, Tensor};

const BUDGET: Bytes = Bytes(144 << 10);
const STEPS: usize = 5;

/// Plans as `joint` does for ops of a millisecond and a slow link, whatever was measured.
struct FixedSpeeds;

impl Planner for FixedSpeeds {
    fn build(&self, trace: &Trace, limits: &Limits) -> Result<ResidencySchedule, PlanError> {
        let mut ops = trace.ops().to_vec();
        for op in &mut ops {
            (op.seconds, op.rerun_overhead_seconds) = (1e-3, 0.0);
        }
        let trace = Trace::new(trace.storages().to_vec(), ops, trace.backward_from()).unwrap();
        JointPlanner.build(&trace, &Limits::new(limits.budget, 1e6))
    }
}

fn bits(model: &Model) -> Vec<u32> {
    let values = |weight: &Tensor| weight.read(<[f32]>::to_vec);
    let weights = model.weights.iter().flat_map(values);
    weights.map(f32::to_bits).collect()
}

/// Checks the bits, the peak and that no step leaks, and gives each step's figures.
fn train_beside_a_twin(planner: Arc<dyn Planner>, tier: impl Tier + 'static) -> Vec<Stats> {
    let (plain_heap, heap) = (Arc::<Heap>::default(), Arc::<Heap>::default());
    let (mut twin, mut model) = (Model::new(&plain_heap), Model::new(&heap));
    let at_rest = heap.live();
    let mut config = EngineConfig::new(BUDGET);
    (config.planner, config.strict) = (planner, true);
    let budgeted = Budgeted::new(&heap, tier, config);

    let (mut losses, mut steps) = (Vec::new(), Vec::new());
    for _ in 0..STEPS {
        let expected = twin.train(&Plain(Arc::clone(&plain_heap))).unwrap();
        let loss = budgeted.step(|runtime| model.train(runtime)).unwrap();
        assert_eq!(loss.to_bits(), expected.to_bits());
        assert_eq!(bits(&model), bits(&twin));
        assert_eq!(heap.live(), at_rest);
        losses.push(loss);
        steps.push(budgeted.engine.stats());
    }
    assert!(losses[STEPS - 1] < losses[0] / 2.0, "{losses:?}");
    let [plain_peak, peak] = [plain_heap, heap].map(|heap| (heap.peak() - at_rest) as u64);
    assert!(peak <= BUDGET.0, "{peak}");
    assert!(plain_peak > 3 * BUDGET.0, "{plain_peak}");
    steps
}

#[test]
fn every_replayed_step_both_offloads_and_reruns() {
    let disk = DiskTier::new(SpillFolder::find_default().unwrap());
    let steps = train_beside_a_twin(Arc::new(FixedSpeeds), disk);
    for stats in &steps[1..] {
        let did_both = stats.offloaded_bytes > 0 && stats.recomputed_bytes > 0;
        assert!(stats.replayed && did_both, "{stats:?}");
    }
    // By now there is no copy to fall back on: backward reads what the reruns give.
    assert_eq!(steps[STEPS - 1].trial_bytes, 0);
}

/// This tier copies as late as it may, so a missing wait would show as other bits.
#[test]
fn every_planner_keeps_the_bits_and_the_budget() {
    for name in planner_names() {
        let steps = train_beside_a_twin(planner_by_name(name).unwrap(), InMemoryTier::default());
        for stats in &steps[1..] {
            let moved = stats.offloaded_bytes + stats.recomputed_bytes;
            assert!(stats.replayed && moved > 0, "{name}: {stats:?}");
        }
    }
}

#[test]
fn gradients_match_finite_differences() {
    let heap = Arc::<Heap>::default();
    let runtime = Plain(Arc::clone(&heap));
    let loss_and_slope = |nudge: f32| -> own_autograd::Result<(f32, f32)> {
        let value = |at| 0.1 * at as f32 - 0.3 + if at == 1 { nudge } else { 0.0 };
        let mut tape = Tape::new(&runtime);
        let x = tape.leaf(&Tensor::from_fn(&heap, [3, 3], value));
        let mut y = tape.matmul(&x, &x)?;
        y = tape.tanh(&y)?;
        y = tape.add(&y, &x)?;
        y = tape.mean_square(&y)?;
        let gradients = tape.backward(&y, Tensor::from_fn(&heap, [1, 1], |_| 1.0), &[x])?;
        Ok((y.tensor.read(|y| y[0]), gradients[0].read(|at| at[1])))
    };
    let [below, here, above] = [-0.01, 0.0, 0.01].map(|nudge| loss_and_slope(nudge).unwrap());
    let (slope, estimate) = (here.1, (above.0 - below.0) / 0.02);
    assert!((slope / estimate - 1.0).abs() < 0.01, "{slope} {estimate}");
}
