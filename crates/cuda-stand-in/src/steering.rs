//! What `StandIn` is to Rust tests, these are to gpu/stand_in/driver.py.
//!
//! An engine is its index in [`Engine::ALL`]. A text lasts until the next is asked for.

#![allow(unsafe_code, reason = "exports C symbols")]

use std::ffi::{CStr, CString, c_char};
use std::mem::take;
use std::sync::Mutex;

use crate::gpu::{GPU, lock};
use crate::memory::Space;
use crate::{Engine, Schedule};

fn lend_lines(lines: impl Iterator<Item = String>) -> *const c_char {
    static TEXT: Mutex<Option<CString>> = Mutex::new(None);
    let text = CString::new(lines.collect::<Vec<_>>().join("\n")).unwrap_or_default();
    lock(&TEXT).insert(text).as_ptr()
}

/// `schedule` is an index into [`Schedule::extremes_and_seeded`].
#[unsafe(no_mangle)]
extern "C" fn stand_in_reschedule(schedule: usize, link_slowdown: f64) {
    let schedule = Schedule::extremes_and_seeded(u64::MAX).nth(schedule);
    let streams = &mut lock(&GPU).streams;
    streams.reschedule(schedule.unwrap_or_default());
    streams.link_slowdown = link_slowdown;
}

/// An index that is no engine's brings the waits back.
#[unsafe(no_mangle)]
extern "C" fn stand_in_ignore_waits(waiter: usize, awaited: usize) {
    let engine = |index: usize| Engine::ALL.get(index).copied();
    lock(&GPU).ignored_waits = engine(waiter).zip(engine(awaited));
}

/// Of the calls whose names start with `prefix`, `count` fail after `spared` have passed.
///
/// # Safety
///
/// `prefix` must be a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_fail_calls(prefix: *const c_char, spared: usize, count: usize) {
    // SAFETY: the caller promises it.
    let prefix = unsafe { CStr::from_ptr(prefix) }
        .to_string_lossy()
        .into_owned();
    let mut seen = 0_usize;
    lock(&GPU).saboteur = Some(Box::new(move |call| {
        // A context that could not be popped would stay on its thread for the next test.
        let matches = call.starts_with(&prefix) && call != "cuCtxPopCurrent_v2";
        seen += usize::from(matches);
        matches && seen > spared && seen - spared <= count
    }));
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_set_capturing(stream: usize, is_capturing: bool) {
    *lock(&GPU).capturing(stream).expect("a live stream") = is_capturing;
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_take_calls() -> *const c_char {
    lend_lines(take(&mut lock(&GPU).calls).into_iter().map(String::from))
}

/// The driver's rules that have been broken since this was last asked.
#[unsafe(no_mangle)]
extern "C" fn stand_in_take_faults() -> *const c_char {
    let gpu = &mut *lock(&GPU);
    let refused = (gpu.misuse.drain(..)).map(|(call, error)| format!("{call} gave {error:?}"));
    let stray = (gpu.streams.stray_work.drain(..)).map(|work| format!("unpinned under {work:?}"));
    lend_lines(refused.chain(stray))
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_pinned_bytes() -> usize {
    lock(&GPU).streams.memory.pinned_bytes()
}

/// Resizes the device's memory so that this much is free, and gives its new size.
#[unsafe(no_mangle)]
extern "C" fn stand_in_leave_free(bytes: usize) -> usize {
    let gpu = &mut *lock(&GPU);
    gpu.device_bytes = gpu.streams.memory.bytes_in(Space::Device) + bytes;
    gpu.device_bytes
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_context_references(device: usize) -> usize {
    lock(&GPU).context_references[device]
}
