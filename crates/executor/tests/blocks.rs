//! Reruns of whole blocks, in a framework whose kernels have no recipes.

mod support;

use std::sync::Arc;

use ebbtide_executor::{EngineConfig, ExecutorError, Stats};
use ebbtide_ir::{BlockCall, Bytes, Event, StorageRef};
use ebbtide_planner::planner_by_name;
use support::Rig;

const SIZE: usize = 1000;
const DEPTH: u32 = 8;
const SAVES: usize = 4;

/// A block's saves, and then its output.
fn compute(input: &[u8], salt: u8) -> Vec<Vec<u8>> {
    let result = |index: usize| {
        input
            .iter()
            .map(move |byte| byte.wrapping_mul(3) ^ index as u8 ^ salt)
    };
    (0..=SAVES).map(|index| result(index).collect()).collect()
}

#[derive(Clone, Copy, Default)]
struct Quirks {
    /// Saves are reported once the call has ended, as a Python function's may be.
    saves_late: bool,
    is_unrepeatable: bool,
    /// Reruns give other bytes unless this is zero.
    rerun_salt: u8,
}

fn rig(storages: usize) -> Rig {
    let mut config = EngineConfig::new(Bytes((storages * SIZE) as u64));
    config.planner = planner_by_name("recompute").unwrap();
    Rig::new(config)
}

fn forward_block(
    Rig { device, engine, .. }: &Rig,
    call: BlockCall,
    input: StorageRef,
    quirks: Quirks,
) -> Result<Vec<(StorageRef, Vec<u8>)>, ExecutorError> {
    let (name, inputs) = (&format!("block {}", call.0), &[input]);
    let rerun = move |inputs: &[Vec<u8>]| Ok(compute(&inputs[0], quirks.rerun_salt));
    device.offer(Arc::new(rerun), None);
    engine.on_event(Event::BlockBegin { call, name, inputs })?;
    engine.on_event(Event::Exposing(input))?;
    let mut results = Vec::new();
    for contents in compute(&device.read(input.key).unwrap(), 0) {
        engine.on_event(Event::OpBegin {
            name: "kernel",
            inputs,
        })?;
        engine.on_event(Event::Allocating(Bytes(SIZE as u64)))?;
        let storage = device.create(contents.clone());
        device.set_held(storage.key, true);
        engine.on_event(Event::OpEnd {
            outputs: &[Some(storage)],
        })?;
        results.push((storage, contents));
    }
    let end = Event::BlockEnd {
        call,
        outputs: &[results[SAVES].0],
        is_repeatable: !quirks.is_unrepeatable,
    };
    if quirks.saves_late {
        engine.on_event(end)?;
    }
    for (position, &(storage, _)) in results[..SAVES].iter().enumerate() {
        engine.on_event(Event::SavingInBlock {
            call,
            position,
            storage,
        })?;
        engine.on_event(Event::Saved(storage))?;
        device.set_held(storage.key, false);
    }
    if !quirks.saves_late {
        engine.on_event(end)?;
    }
    Ok(results)
}

fn step(rig: &Rig, quirks: Quirks) -> Result<Stats, ExecutorError> {
    let Rig { device, engine, .. } = rig;
    let mut hidden = device.create((0..SIZE).map(|at| at as u8).collect());
    device.set_held(hidden.key, true);
    let (step, mut tape) = (engine.enter()?, Vec::new());
    for call in (0..DEPTH).map(BlockCall) {
        let mut results = forward_block(rig, call, hidden, quirks)?;
        device.set_held(hidden.key, false);
        device.destroy(std::mem::replace(&mut hidden, results.pop().unwrap().0).key);
        tape.extend(results);
    }
    device.destroy(hidden.key);
    for (storage, expected) in tape.into_iter().rev() {
        device.set_held(storage.key, true);
        engine.on_event(Event::Used(storage.key))?;
        let (name, inputs) = ("backward", &[storage]);
        engine.on_event(Event::OpBegin { name, inputs })?;
        assert_eq!(device.read(storage.key), Some(expected));
        engine.on_event(Event::OpEnd { outputs: &[] })?;
        engine.on_event(Event::Died(storage.key))?;
        device.destroy(storage.key);
    }
    step.finish()?;
    assert!(!device.is_watching_writes(), "a recipe is left");
    Ok(engine.stats())
}

fn settled(rig: &Rig, quirks: Quirks) -> Stats {
    for _ in 0..11 {
        step(rig, quirks).unwrap();
    }
    step(rig, quirks).unwrap()
}

#[test]
fn blocks_are_rerun_whenever_their_saves_are_reported() {
    for saves_late in [false, true] {
        let stats = settled(
            &rig(20),
            Quirks {
                saves_late,
                ..Quirks::default()
            },
        );
        assert!(stats.recomputed_bytes >= 12 * SIZE as u64, "{stats:?}");
        assert_eq!(
            stats.offloaded_bytes + stats.preserved_bytes,
            0,
            "{stats:?}"
        );
        assert!(stats.peak_resident_bytes <= 20 * SIZE as u64, "{stats:?}");
    }
}

#[test]
fn a_call_that_turns_out_unrepeatable_is_offloaded_though_the_plan_reruns_it() {
    let rig = rig(20);
    settled(&rig, Quirks::default());
    let stats = step(
        &rig,
        Quirks {
            is_unrepeatable: true,
            ..Quirks::default()
        },
    )
    .unwrap();
    assert_eq!(stats.recomputed_bytes, 0);
    assert!(stats.offloaded_bytes >= 12 * SIZE as u64);
}

#[test]
fn other_bytes_mean_offloading_in_a_trial_and_an_error_after_it() {
    let wrong = Quirks {
        rerun_salt: 64,
        ..Quirks::default()
    };
    let stats = settled(&rig(20), wrong);
    assert_eq!(stats.recomputed_bytes + stats.trial_bytes, 0);
    assert!(stats.offloaded_bytes >= 12 * SIZE as u64);

    let rig = rig(20);
    settled(&rig, Quirks::default());
    let message = step(&rig, wrong).unwrap_err().to_string();
    assert!(
        message.contains("(block ") && message.contains("other bytes"),
        "{message}"
    );
}
