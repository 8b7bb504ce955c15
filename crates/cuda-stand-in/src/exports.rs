//! The driver's C functions. Handles and addresses are pointer-sized integers.

#![allow(unsafe_code, reason = "exports C symbols")]

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::process;
use std::sync::{Mutex, OnceLock};

use crate::gpu::{Error, GPU, Gpu, Status, lock};
use crate::memory::{Place, Space, Work};

const PRIMARY_CONTEXT: usize = 0xC0DA;
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;

type Out<'a, T> = &'a mut MaybeUninit<T>;

thread_local! {
    static CONTEXT_DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Logs a call, fails it if a test asked for that, and otherwise runs it.
fn dispatch(call: &'static str, body: impl FnOnce(&mut Gpu) -> Status) -> i32 {
    static FIRST_CALLER: OnceLock<u32> = OnceLock::new();
    let is_forked = *FIRST_CALLER.get_or_init(process::id) != process::id();
    assert!(!is_forked, "{call} was called in a forked child");

    let gpu = &mut *lock(&GPU);
    gpu.calls.push(call);
    if gpu.saboteur.as_mut().is_some_and(|fails| fails(call)) {
        return Error::Unknown as i32;
    }
    let Err(error) = body(gpu) else { return 0 };
    if !matches!(error, Error::NotReady | Error::InvalidDevice) {
        gpu.misuse.push((call, error));
    }
    error as i32
}

fn require(condition: bool, otherwise: Error) -> Status {
    condition.then_some(()).ok_or(otherwise)
}

fn give<T>(out: Out<T>, value: T) -> Status {
    out.write(value);
    Ok(())
}

macro_rules! export {
    (needs_context: $needs_context:literal, |$gpu:ident| $(
        fn $name:ident($($argument:ident: $type:ty),*) $body:block
    )*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            dispatch(stringify!($name), |$gpu| {
                let has_context = CONTEXT_DEPTH.get() > 0 && $gpu.context_references > 0;
                require(has_context || !$needs_context, Error::InvalidContext)?;
                $body
            })
        }
    )*};
}

export! {
    needs_context: false, |gpu|

    fn cuInit(flags: u32) {
        require(flags == 0, Error::InvalidValue)
    }
    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        require(ordinal == 0, Error::InvalidDevice)?;
        give(device, ordinal)
    }
    fn cuDevicePrimaryCtxRetain(context: Out<usize>, _device: i32) {
        gpu.context_references += 1;
        give(context, PRIMARY_CONTEXT)
    }
    fn cuDevicePrimaryCtxRelease_v2(_device: i32) {
        require(gpu.context_references > 0, Error::InvalidContext)?;
        gpu.context_references -= 1;
        Ok(())
    }
    fn cuCtxPushCurrent_v2(context: usize) {
        require(context == PRIMARY_CONTEXT, Error::InvalidContext)?;
        CONTEXT_DEPTH.set(CONTEXT_DEPTH.get() + 1);
        Ok(())
    }
}

export! {
    needs_context: true, |gpu|

    fn cuCtxPopCurrent_v2(context: Out<usize>) {
        CONTEXT_DEPTH.set(CONTEXT_DEPTH.get() - 1);
        give(context, PRIMARY_CONTEXT)
    }

    fn cuStreamCreate(stream: Out<usize>, flags: u32) {
        // Streams that serialise with the default one are not modelled.
        require(flags == STREAM_NON_BLOCKING, Error::InvalidValue)?;
        give(stream, gpu.create_stream())
    }
    fn cuStreamDestroy_v2(stream: usize) {
        gpu.destroy_stream(stream)
    }
    fn cuStreamIsCapturing(stream: usize, status: Out<u32>) {
        give(status, u32::from(*gpu.capturing(stream)?))
    }
    fn cuStreamSynchronize(stream: usize) {
        gpu.synchronize_stream(stream)
    }
    fn cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) {
        gpu.wait_event(stream, event)
    }

    fn cuEventCreate(event: Out<usize>, flags: u32) {
        give(event, gpu.create_event(flags & EVENT_DISABLE_TIMING == 0))
    }
    fn cuEventDestroy_v2(event: usize) {
        gpu.destroy_event(event)
    }
    fn cuEventRecord(event: usize, stream: usize) {
        gpu.record(event, stream)
    }
    fn cuEventQuery(event: usize) {
        gpu.query(event)
    }
    fn cuEventSynchronize(event: usize) {
        gpu.synchronize_event(event)
    }
    fn cuEventElapsedTime(milliseconds: Out<f32>, start: usize, end: usize) {
        let seconds = gpu.seconds_at(end)? - gpu.seconds_at(start)?;
        give(milliseconds, (seconds * 1e3) as f32)
    }

    fn cuMemHostRegister_v2(address: usize, len: usize, _flags: u32) {
        // SAFETY: the driver's contract has the caller keep the range mapped while registered.
        unsafe { gpu.streams.memory.pin(address, len) };
        Ok(())
    }
    fn cuMemHostUnregister(address: usize) {
        gpu.release_host_memory(address)
    }
    fn cuMemHostAlloc(address: Out<usize>, len: usize, _flags: u32) {
        give(address, gpu.streams.memory.allocate(Space::Pinned, len))
    }
    fn cuMemFreeHost(address: usize) {
        gpu.release_host_memory(address)
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let (from, to) = (Place(Space::Device, from), Place(Space::Pinned, to));
        gpu.launch(stream, Work::Copy { from, to, len })
    }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let (from, to) = (Place(Space::Pinned, from), Place(Space::Device, to));
        gpu.launch(stream, Work::Copy { from, to, len })
    }
}

/// What the shared library lets `StandIn` see.
pub(crate) struct Backstage {
    pub(crate) gpu: &'static Mutex<Gpu>,
    pub(crate) context_depth: fn() -> usize,
}

#[unsafe(no_mangle)]
fn ebbtide_stand_in_backstage() -> Backstage {
    Backstage {
        gpu: &GPU,
        context_depth: || CONTEXT_DEPTH.get(),
    }
}
