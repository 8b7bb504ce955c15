//! `overlap` on the traces of real models, against the targets in `traces/README.md`.

use ebbtide_ir::{Bytes, Hold, Limits, OpIdx, Trace};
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

/// The shape of a recorded step: temporaries stay put, and the program holds a saved storage
/// until its last use in forward and during each use in backward.
fn as_recorded(trace: &Trace) -> Trace {
    let mut storages = trace.storages().to_vec();
    storages
        .iter_mut()
        .for_each(|storage| storage.movable = false);
    for (index, op) in trace.ops().iter().enumerate() {
        let at = OpIdx::new(index);
        for id in op.reads.iter().chain(&op.creates) {
            let storage = &mut storages[id.index()];
            match storage.held.last_mut() {
                Some(hold) if index < trace.backward_from() => hold.last = at,
                _ => storage.held.push(Hold {
                    first: at,
                    last: at,
                }),
            }
            storage.movable = storage.held[0].first.index() < trace.backward_from()
                && index >= trace.backward_from();
        }
    }
    Trace::new(storages, trace.ops().to_vec(), trace.backward_from()).unwrap()
}

#[test]
fn a_link_that_can_keep_up_is_hidden_at_little_more_traffic_than_the_excess() {
    for name in ["llama3-8b-8k", "gpt2-medium", "resnet50"] {
        let trace = as_recorded(&load(name));
        let excess = trace.unmanaged_peak().0 / 2;
        let forward = &trace.ops()[..trace.backward_from()];
        let forward_seconds: f64 = forward.iter().map(|op| op.seconds).sum();
        let limits = Limits {
            budget: Bytes(excess),
            host_cap: None,
            link_bytes_per_second: 1.5 * excess as f64 / forward_seconds,
        };
        let run = simulate(
            &trace,
            &plan(&OverlapPlanner, &trace, &limits).unwrap(),
            &limits,
        );
        assert_eq!(run.stall_seconds, 0.0, "{name}");
        assert!(
            run.offloaded_bytes.0 < excess + excess / 20,
            "{name}: {run:?}"
        );
    }
}
