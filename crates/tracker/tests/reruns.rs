//! Which ops a trace offers for reruns, and what it says they cost.

use ebbtide_ir::{Bytes, Event, Repeatable, StorageKey, StorageRef, Trace};
use ebbtide_tracker::{RerunCosts, TraceRecorder};

const WEIGHT: StorageRef = storage(100);

const fn storage(key: usize) -> StorageRef {
    StorageRef {
        key: StorageKey(key),
        bytes: Bytes::mib(1),
    }
}

fn repeatable(recorder: &mut TraceRecorder, inputs: &[StorageRef], output: StorageRef) {
    let target = inputs.contains(&output).then_some(output);
    recorder.record(Event::OpBegin { name: "op", inputs });
    recorder.record(Event::Repeatable(Repeatable { inputs, target }));
    if let Some(target) = target {
        recorder.record(Event::Overwriting(target));
    }
    recorder.record(Event::OpEnd {
        outputs: &[Some(output)],
    });
}

/// Two layers, of which only the first reads the weight. Both results are saved.
fn forward() -> TraceRecorder {
    let mut recorder = TraceRecorder::default();
    for (input, output) in [(WEIGHT, storage(1)), (storage(1), storage(2))] {
        repeatable(&mut recorder, &[input], output);
        recorder.record(Event::Saved(output));
    }
    recorder
}

fn offered(trace: &Trace) -> Vec<bool> {
    let ops = trace.ops().iter();
    ops.map(|op| op.rerunnable == Some(true)).collect()
}

#[test]
fn only_an_op_that_the_framework_calls_repeatable_is_offered() {
    let mut recorder = forward();
    recorder.record(Event::OpBegin {
        name: "custom",
        inputs: &[storage(2)],
    });
    recorder.record(Event::OpEnd {
        outputs: &[Some(storage(3))],
    });
    assert_eq!(offered(&recorder.finish(&[]).0), [true, true, false]);
}

#[test]
fn a_write_before_backward_rules_out_its_readers_and_its_maker() {
    for (written, expected) in [(WEIGHT, [false, true]), (storage(1), [false, false])] {
        let mut recorder = forward();
        recorder.record(Event::Overwriting(written));
        assert_eq!(offered(&recorder.finish(&[]).0), expected);
    }
}

#[test]
fn a_swapped_storage_leaves_the_trace_and_rules_out_its_maker_and_its_readers() {
    for (swapped, expected) in [(storage(1), [false, false]), (storage(2), [true, false])] {
        let mut recorder = forward();
        recorder.record(Event::Swapped(swapped.key));
        let (trace, guide) = recorder.finish(&[]);
        assert_eq!(offered(&trace), expected);
        assert_eq!((trace.storages().len(), guide.anchors.len()), (1, 1));
    }
}

#[test]
fn an_optimizers_write_after_backward_rules_nothing_out() {
    let mut recorder = forward();
    for saved in [storage(2), storage(1)] {
        recorder.record(Event::Used(saved.key));
        recorder.record(Event::Died(saved.key));
    }
    recorder.record(Event::Overwriting(WEIGHT));
    assert_eq!(offered(&recorder.finish(&[]).0), [true, true]);
}

#[test]
fn an_op_in_place_makes_a_new_storage() {
    let mut recorder = TraceRecorder::default();
    repeatable(&mut recorder, &[WEIGHT], storage(1));
    repeatable(&mut recorder, &[storage(1)], storage(1));
    let (trace, _) = recorder.finish(&[]);
    let [first, second] = trace.ops() else {
        panic!("two ops ran");
    };
    assert_eq!(first.creates[..], second.reads[..]);
    assert_eq!(trace.storages().len(), 2);
    assert_eq!(offered(&trace), [true, true]);
}

#[test]
fn a_rerun_is_charged_for_its_capture_and_for_checking_what_is_saved() {
    let mut recorder = forward();
    repeatable(&mut recorder, &[storage(2)], storage(3));
    let mut charged = RerunCosts::default();
    charged.seconds_per_op = 1.0;
    charged.seconds_per_saved_byte = 2.0 / Bytes::mib(1).0 as f64;
    recorder.record_rerun_costs(charged);
    let (trace, _) = recorder.finish(&[]);
    let costs = trace.ops().iter().map(|op| op.rerun_overhead_seconds);
    assert_eq!(costs.collect::<Vec<_>>(), [3.0, 3.0, 1.0]);
}

#[test]
fn ops_that_repeat_take_their_median_time_and_the_ends_keep_theirs() {
    let mut recorder = TraceRecorder::default();
    for key in 0..5 {
        repeatable(&mut recorder, &[storage(key)], storage(key + 1));
    }
    let (trace, _) = recorder.finish(&[7.0, 90.0, 2.0, 1.0, 8.0]);
    let seconds = trace.ops().iter().map(|op| op.seconds);
    assert_eq!(seconds.collect::<Vec<_>>(), [7.0, 2.0, 2.0, 2.0, 8.0]);
}
