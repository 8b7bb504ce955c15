//! `overlap` on the traces of real models, against the targets in `traces/README.md`.

use ebbtide_ir::{Bytes, Limits, Trace};
use ebbtide_planner::{OverlapPlanner, offload_bound, plan, simulate};

fn load(name: &str) -> Trace {
    let root = env!("CARGO_MANIFEST_DIR");
    Trace::load(format!("{root}/../../traces/{name}.json.gz")).unwrap()
}

fn limits(budget_mib: u64) -> Limits {
    Limits {
        budget: Bytes::mib(budget_mib),
        host_cap: None,
        link_bytes_per_second: 50e9,
    }
}

#[test]
fn simulated_overheads_lie_between_the_bound_and_the_targets() {
    for (name, budget_mib, target) in [
        ("llama3-8b-8k", 31248, 56.0),
        ("llama3-8b-8k", 15624, 134.0),
        ("llama3-8b-32k", 124989, 28.0),
        ("llama3-8b-32k", 62495, 76.0),
        ("gpt2-medium", 15903, 405.0),
        ("resnet50", 5354, 490.0),
        ("resnet50", 2677, 765.0),
    ] {
        let (trace, limits) = (load(name), limits(budget_mib));
        let percent_added = |seconds: f64| 100.0 * (seconds / trace.unmanaged_seconds() - 1.0);
        let plan = plan(&OverlapPlanner, &trace, &limits).unwrap();
        let added = percent_added(simulate(&trace, &plan, &limits).step_seconds);
        let bound = percent_added(offload_bound(&trace, &limits));
        assert!(
            (bound..=target).contains(&added),
            "{name} in {budget_mib} MiB adds {added}%, outside {bound}..{target}"
        );
    }
}

#[test]
fn a_host_cap_just_above_the_excess_is_enough() {
    for (name, budget_mib) in [("llama3-8b-8k", 15624), ("gpt2-medium", 15903)] {
        let (trace, mut limits) = (load(name), limits(budget_mib));
        let excess = trace.unmanaged_peak() - limits.budget;
        limits.host_cap = Some(excess + Bytes(excess.0 / 100));
        let plan = plan(&OverlapPlanner, &trace, &limits).unwrap();
        assert!(plan.host_bytes() >= excess);
    }
}
