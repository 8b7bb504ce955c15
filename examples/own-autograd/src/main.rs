//! Trains the model twice, side by side: plain, and in about a quarter of the memory.

use std::sync::Arc;

use ebbtide_executor::EngineConfig;
use ebbtide_executor::ir::Bytes;
use ebbtide_executor::planner::RecomputePlanner;
use ebbtide_tier_disk::{DiskTier, SpillFolder};
use own_autograd::Result;
use own_autograd::autograd::Plain;
use own_autograd::glue::Budgeted;
use own_autograd::model::Model;
use own_autograd::tensor::Heap;

const BUDGET: Bytes = Bytes(144 << 10);

fn main() -> Result<()> {
    let (plain_heap, heap) = (Arc::<Heap>::default(), Arc::<Heap>::default());
    let (mut twin, mut model) = (Model::new(&plain_heap), Model::new(&heap));
    let at_rest = heap.live();

    let mut config = EngineConfig::new(BUDGET);
    // It reruns all that it can. The default would choose by this machine's speeds.
    config.planner = Arc::new(RecomputePlanner);
    let tier = DiskTier::new(SpillFolder::find_default()?);
    let (plain, budgeted) = (
        Plain(Arc::clone(&plain_heap)),
        Budgeted::new(&heap, tier, config),
    );

    println!("step  plain loss  budgeted loss  offloaded  recomputed");
    for step in 0..10 {
        let plain_loss = twin.train(&plain)?;
        let loss = budgeted.step(|runtime| model.train(runtime))?;
        let stats = budgeted.engine.stats();
        let [offloaded, recomputed] = [stats.offloaded_bytes, stats.recomputed_bytes].map(Bytes);
        println!("{step:4}  {plain_loss:10.8}  {loss:13.8}  {offloaded:>9}  {recomputed:>10}");
        for warning in budgeted.engine.take_warnings() {
            eprintln!("warning: {warning}");
        }
    }
    let [plain_peak, peak] = [plain_heap, heap].map(|heap| Bytes((heap.peak() - at_rest) as u64));
    println!("tensors peaked at {peak} under a budget of {BUDGET}, and at {plain_peak} without");
    Ok(())
}
