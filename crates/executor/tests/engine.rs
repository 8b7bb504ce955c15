//! The step's life cycle.

mod support;

use std::sync::Arc;

use ebbtide_executor::{Departure, EngineConfig, ExecutorError, Mode, Warning, Watch};
use ebbtide_ir::{ActionKind, Bytes, Event, Limits, OpIdx, ResidencySchedule, StorageId, Trace};
use ebbtide_planner::{PlanError, Planner};
use ebbtide_residency::{Direction, ResidencyError};
use support::{Program, Rig};

/// Four 1 MiB activations, used in reverse.
const STACK: &str = "+s0:1 =a; +s1:1 =b; +s2:1 =c; +s3:1 =d | s3 =e; s2 =f; s1 =g; s0 =h";

fn trace(text: &str) -> Trace {
    text.parse().unwrap()
}

fn config(budget_mib: u64, strict: bool) -> EngineConfig {
    let mut config = EngineConfig::new(Bytes::mib(budget_mib));
    config.strict = strict;
    config
}

fn warmed_up(strict: bool) -> Rig {
    let rig = Rig::new(config(2, strict));
    rig.step(&trace(STACK)).unwrap();
    rig
}

struct Fixed(&'static [(u32, ActionKind, u32)]);

impl Planner for Fixed {
    fn build(&self, trace: &Trace, _: &Limits) -> Result<ResidencySchedule, PlanError> {
        let mut schedule = ResidencySchedule::empty(trace.ops().len());
        for &(op, kind, storage) in self.0 {
            schedule.push(OpIdx(op), kind, StorageId(storage));
        }
        Ok(schedule)
    }
}

#[test]
fn warmup_holds_the_budget_and_leads_to_replay() {
    let rig = Rig::new(config(2, true));
    for (mode, replayed) in [
        (Mode::Warmup, false),
        (Mode::Replay, true),
        (Mode::Replay, true),
    ] {
        assert_eq!(rig.engine.mode(), mode);
        let stats = rig.step(&trace(STACK)).unwrap();
        assert_eq!(stats.replayed, replayed);
        let sizes = [
            stats.floor_bytes,
            stats.peak_resident_bytes,
            stats.offloaded_bytes,
            stats.unmanaged_peak_bytes,
        ];
        assert_eq!(sizes, [1, 2, 2, 4].map(|mib| mib << 20));
    }
}

#[test]
fn a_step_that_fits_needs_no_op_events() {
    let (rig, stack) = (Rig::new(config(4, true)), trace(STACK));
    for _ in 0..2 {
        rig.step(&stack).unwrap();
    }
    let step = rig.engine.enter().unwrap();
    assert_eq!(step.watch(), Watch::Saves);
    Program::new(&stack, &rig.device)
        .run(&|event| match event {
            Event::OpBegin { .. } | Event::OpEnd { .. } => Ok(()),
            event => rig.engine.on_event(event),
        })
        .unwrap();
    step.finish().unwrap();
    assert!(rig.engine.stats().replayed);
    assert_eq!(rig.engine.stats().offloaded_bytes, 0);
}

#[test]
fn ops_that_come_and_go_between_saves_are_no_departure() {
    let rig = warmed_up(true);
    let shifted = "=new; +s0:1 =a; =new; =new; +s1:1 =renamed; +s2:1 =c; +s3:1 =d | s3 =e; s2 =f; =new; s1 =g; s0 =h";
    let stats = rig.step(&trace(shifted)).unwrap();
    assert!(stats.replayed);
    assert_eq!(stats.peak_resident_bytes, 2 << 20);
}

#[test]
fn strict_names_each_departure() {
    let departure = |text: &str| match warmed_up(true).step(&trace(text)) {
        Err(ExecutorError::Departed(departure)) => departure,
        other => panic!("{other:?}"),
    };
    assert_eq!(
        departure(&format!("{STACK}; =extra")).to_string(),
        "op8 (extra) makes 9 ops, but the trace has 8"
    );
    assert_eq!(
        departure("+s0:1 +s1:1 !s1 =a").to_string(),
        "op0 (a) gave 2 outputs, but 1 in the trace"
    );
    assert_eq!(
        departure("+s0:1 =a; s0"),
        Departure::OtherTensor { saves: 1 }
    );
    assert_eq!(
        departure("+s0:1; +s1:1; +s2:1; +s3:1; +s4:1"),
        Departure::ExtraSave { saves: 4 }
    );
    assert_eq!(departure("+s0:1 =a"), Departure::EndedEarly { missing: 7 });
}

#[test]
fn below_the_floor_a_step_runs_at_the_floor_with_one_warning() {
    let wide = trace("+s0:1; +s1:1; +s2:3 =logits | s1; s0");
    let rig = Rig::new(config(2, false));
    for _ in 0..3 {
        assert_eq!(rig.step(&wide).unwrap().peak_resident_bytes, 3 << 20);
    }
    let [expected] = rig.engine.take_warnings().try_into().unwrap();
    let cause = "the budget of 2 MiB is below this step's floor of 3 MiB, set by op2 (logits)";
    assert!(expected.to_string().starts_with(cause), "{expected}");
    let refused = Rig::new(config(2, true)).step(&wide);
    assert!(matches!(refused, Err(ExecutorError::Strict(warning)) if warning == expected));
}

#[test]
fn a_storage_that_was_reloaded_under_pressure_can_be_evicted_again() {
    let two_backward_passes = trace("+s0:1; +s1:1; +s2:1 | s2; s1; s0; s2; s1; s0");
    let stats = Rig::new(config(1, true))
        .step(&two_backward_passes)
        .unwrap();
    assert_eq!(
        (stats.peak_resident_bytes, stats.floor_bytes),
        (1 << 20, 1 << 20)
    );
}

#[test]
fn an_abandoned_step_keeps_the_mode_and_its_graph() {
    let (rig, stack) = (Rig::new(config(2, false)), trace(STACK));
    let send = |event: Event<'_>| rig.engine.on_event(event);
    for mode in [Mode::Warmup, Mode::Replay] {
        let mut program = Program::new(&stack, &rig.device);
        let step = rig.engine.enter().unwrap();
        program.run_until(4, &send).unwrap();
        drop(step);
        assert_eq!(rig.engine.mode(), mode);
        assert_eq!(rig.engine.stats().offloaded_bytes, 2 << 20);
        program.run(&send).unwrap();
        rig.step(&stack).unwrap();
    }
}

#[test]
fn steps_neither_nest_nor_share_an_engine() {
    let (rig, other) = (warmed_up(false), warmed_up(false));
    let step = rig.engine.enter().unwrap();
    assert!(matches!(
        other.engine.enter(),
        Err(ExecutorError::ThreadIsBusy)
    ));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert!(matches!(
                rig.engine.enter(),
                Err(ExecutorError::SessionIsBusy)
            ))
        });
    });
    step.finish().unwrap();
    assert!(rig.step(&trace(STACK)).unwrap().replayed);
}

#[test]
fn backward_may_run_on_another_thread() {
    let (rig, stack) = (warmed_up(true), trace(STACK));
    let mut program = Program::new(&stack, &rig.device);
    let step = rig.engine.enter().unwrap();
    program
        .run_until(4, &|event| rig.engine.on_event(event))
        .unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| program.run(&|event| rig.engine.on_event(event)).unwrap());
    });
    step.finish().unwrap();
    assert!(rig.engine.stats().replayed);
}

#[test]
fn a_full_or_failing_tier_costs_memory_and_one_warning() {
    let mut capped = config(2, false);
    capped.host_cap = Bytes::mib(1);
    let failing = Rig::new(config(2, false));
    failing.tier.set_failing(Direction::Save, true);
    for (rig, peak_mib) in [(Rig::new(capped), 3), (failing, 4)] {
        for _ in 0..3 {
            assert_eq!(
                rig.step(&trace(STACK)).unwrap().peak_resident_bytes,
                peak_mib << 20
            );
        }
        assert!(matches!(
            rig.engine.take_warnings()[..],
            [Warning::CouldNotOffload { .. }]
        ));
    }
}

#[test]
fn a_failed_load_is_an_error_from_the_use() {
    let rig = warmed_up(false);
    rig.tier.set_failing(Direction::Load, true);
    let failed = rig.step(&trace(STACK));
    assert!(matches!(
        failed,
        Err(ExecutorError::Residency(ResidencyError::LoadFailed(_)))
    ));
}

#[test]
fn a_users_planner_is_followed_if_safe_and_refused_if_not() {
    use ActionKind::*;
    let with_planner = |actions| {
        let mut config = config(4, true);
        config.planner = Arc::new(Fixed(actions));
        Rig::new(config)
    };
    // The save is due while the program still holds s1, so it has to be deferred.
    let safe = with_planner(&[(1, CopyD2H, 1), (1, ReleaseDevice, 1), (5, CopyH2D, 1)]);
    assert_eq!(safe.step(&trace(STACK)).unwrap().offloaded_bytes, 0);
    let stats = safe.step(&trace(STACK)).unwrap();
    assert_eq!(
        (stats.offloaded_bytes, stats.peak_resident_bytes),
        (1 << 20, 3 << 20)
    );

    let lossy = with_planner(&[(1, ReleaseDevice, 1)]);
    assert!(matches!(
        lossy.step(&trace(STACK)),
        Err(ExecutorError::Plan(PlanError::Refused(_)))
    ));
    assert_eq!(lossy.engine.mode(), Mode::Warmup);
}
