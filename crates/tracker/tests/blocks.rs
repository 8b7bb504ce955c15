//! The traces that a call of a block gives.

use ebbtide_ir::{BlockCall, Bytes, Event, Repeatable, StorageKey, StorageRef, Trace};
use ebbtide_tracker::TraceRecorder;

const fn storage(key: usize) -> StorageRef {
    StorageRef {
        key: StorageKey(key),
        bytes: Bytes::mib(1),
    }
}

/// A block whose three ops each save their result. The last is its output.
fn views(have_recipes: [bool; 3], is_repeatable: bool) -> Vec<Trace> {
    let (mut recorder, call) = (TraceRecorder::default(), BlockCall(0));
    let (name, inputs) = ("block", &[storage(0)]);
    recorder.record(Event::BlockBegin { call, name, inputs });
    for (position, has_recipe) in have_recipes.into_iter().enumerate() {
        let (inputs, storage) = (&[storage(position)], storage(position + 1));
        recorder.record(Event::OpBegin { name: "op", inputs });
        if has_recipe {
            recorder.record(Event::Repeatable(Repeatable {
                inputs,
                target: None,
            }));
        }
        recorder.record(Event::OpEnd {
            outputs: &[Some(storage)],
        });
        recorder.record(Event::SavingInBlock {
            call,
            position,
            storage,
        });
        recorder.record(Event::Saved(storage));
    }
    let outputs = &[storage(3)];
    recorder.record(Event::BlockEnd {
        call,
        outputs,
        is_repeatable,
    });
    for key in (1..=3).map(StorageKey) {
        recorder.record_out_of_reach(key);
        recorder.record(Event::Used(key));
        recorder.record(Event::OpBegin {
            name: "backward",
            inputs: &[storage(key.0)],
        });
        recorder.record(Event::OpEnd { outputs: &[] });
    }
    let views = recorder.finish_with_blocks(&[0.0, 1.0, 2.0, 4.0]);
    views.into_iter().map(|(trace, _)| trace).collect()
}

fn made_by_the_block(views: &[Trace]) -> Vec<Vec<usize>> {
    let creates = |trace: &Trace| trace.ops()[0].creates.iter().map(|id| id.index()).collect();
    views.iter().map(creates).collect()
}

#[test]
fn a_block_makes_the_saves_with_no_recipe_or_all_or_none_but_never_its_output() {
    let mixed = views([true, false, true], true);
    assert_eq!(made_by_the_block(&mixed), [vec![1], vec![0, 1], vec![]]);
    let rerunnable = |trace: &Trace| [0, 1].map(|op| trace.ops()[op].rerunnable == Some(true));
    let offered: Vec<_> = mixed.iter().map(rerunnable).collect();
    assert_eq!(offered, [[true, true], [true, false], [false, true]]);
}

#[test]
fn equal_traces_are_given_once() {
    assert_eq!(
        made_by_the_block(&views([false; 3], true)),
        [vec![0, 1], vec![]]
    );
    assert_eq!(
        made_by_the_block(&views([true; 3], true)),
        [vec![], vec![0, 1]]
    );
    assert_eq!(
        made_by_the_block(&views([false; 3], false)),
        [Vec::<usize>::new()]
    );
}

#[test]
fn a_rerun_is_charged_for_every_op_inside_and_for_a_copy_of_the_input() {
    let folded = &views([false; 3], true)[0];
    assert!((folded.ops()[0].rerun_seconds() - 7.0).abs() < 0.01);
    assert_eq!(folded.unmanaged_profile()[0], Bytes::mib(4));
}
