//! What a framework builds its device on. gpu/stand_in/device/driver.h declares these.
//!
//! None of them needs a context or fails on request. Only those that block the host are logged.

#![allow(unsafe_code, reason = "exports C symbols")]

use crate::exports::is_forked;
use crate::gpu::{GPU, Gpu, Status, lock};
use crate::memory::{Kernel, Space, Work};
use crate::streams::Mark;

const BLOCKING_CALL: &str = "frameworkSynchronize";

fn on<T>(device: usize, work: impl FnOnce(&mut Gpu) -> Status<T>) -> T {
    let mut gpu = lock(&GPU);
    gpu.device = device;
    work(&mut gpu).expect("the framework names a live stream that is not capturing")
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_allocate(len: usize) -> usize {
    lock(&GPU).streams.memory.allocate(Space::Device, len)
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_create_stream(device: usize) -> usize {
    on(device, |gpu| Ok(gpu.create_stream()))
}

/// Says whether the kernel will run, which it will not under capture or in a forked child.
#[unsafe(no_mangle)]
extern "C" fn stand_in_launch(
    device: usize,
    stream: usize,
    run: extern "C" fn(usize),
    argument: usize,
    seconds: f64,
) -> bool {
    let work = Work::Kernel(Kernel {
        run,
        argument,
        seconds,
    });
    !is_forked() && on(device, |gpu| Ok(gpu.launch(stream, work).is_ok()))
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_mark(device: usize, stream: usize) -> Mark {
    on(device, |gpu| gpu.mark(stream))
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_wait(device: usize, stream: usize, mark: Mark) {
    on(device, |gpu| gpu.wait_for(stream, mark));
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_is_reached(mark: Mark) -> bool {
    lock(&GPU).streams.reached_at(mark).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_reach(mark: Mark) {
    let mut gpu = lock(&GPU);
    gpu.calls.push(BLOCKING_CALL);
    gpu.streams.run_until(mark);
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_finish() {
    let mut gpu = lock(&GPU);
    gpu.calls.push(BLOCKING_CALL);
    gpu.streams.drain_all();
}
