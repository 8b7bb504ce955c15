//! The driver's objects, and the rules for using them.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::memory::Work;
use crate::streams::{Command, Engine, Mark, Schedule, Streams};

/// The driver's error codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Error {
    InvalidValue = 1,
    InvalidDevice = 101,
    InvalidContext = 201,
    InvalidHandle = 400,
    NotReady = 600,
    Capturing = 900,
    Unknown = 999,
}

pub(crate) type Status<T = ()> = Result<T, Error>;
pub(crate) type Saboteur = Box<dyn FnMut(&str) -> bool + Send>;

/// How many queries in a row, with no work issued between them, mean that the host is spinning.
const PATIENCE: u32 = 100;

pub(crate) const DEVICES: usize = 2;

/// Below this, a handle is the index of a device, and names its default stream.
const FIRST_HANDLE: usize = 16;

struct StreamState {
    index: usize,
    device: usize,
    is_capturing: bool,
}

impl StreamState {
    fn new(streams: &mut Streams, device: usize) -> Self {
        Self {
            index: streams.create(),
            device,
            is_capturing: false,
        }
    }
}

struct EventState {
    device: usize,
    is_timed: bool,
    latest: Option<Mark>,
}

pub(crate) struct Gpu {
    pub(crate) streams: Streams,
    stream_handles: BTreeMap<usize, StreamState>,
    events: BTreeMap<usize, EventState>,
    next_handle: usize,
    idle_queries: u32,
    /// The device that the present call is for.
    pub(crate) device: usize,
    /// The size that the driver reports for one memory, which all devices share. Nothing enforces it.
    pub(crate) device_bytes: usize,
    pub(crate) context_references: [usize; DEVICES],
    /// The waiting engine, and the engine that waits issued from now on do not wait for.
    pub(crate) ignored_waits: Option<(Engine, Engine)>,
    pub(crate) calls: Vec<&'static str>,
    pub(crate) saboteur: Option<Saboteur>,
    /// Calls that broke a rule, kept because destructors discard their errors.
    pub(crate) misuse: Vec<(&'static str, Error)>,
}

/// The shared library's copy is the one in use.
pub(crate) static GPU: LazyLock<Mutex<Gpu>> =
    LazyLock::new(|| Mutex::new(Gpu::new(Schedule::default())));

/// One failed test must not fail those after it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    pub(crate) fn new(schedule: Schedule) -> Self {
        let mut streams = Streams::new(schedule);
        let default_streams =
            (0..DEVICES).map(|device| (device, StreamState::new(&mut streams, device)));
        Self {
            stream_handles: default_streams.collect(),
            streams,
            events: BTreeMap::new(),
            next_handle: FIRST_HANDLE,
            idle_queries: 0,
            device: 0,
            device_bytes: 80 << 30,
            context_references: [0; DEVICES],
            ignored_waits: None,
            calls: Vec::new(),
            saboteur: None,
            misuse: Vec::new(),
        }
    }

    /// The streams, events and context references that have not been given back.
    pub(crate) fn live_objects(&self) -> usize {
        let contexts: usize = self.context_references.iter().sum();
        self.stream_handles.len() - DEVICES + self.events.len() + contexts
    }

    pub(crate) fn create_stream(&mut self) -> usize {
        let handle = self.new_handle();
        let state = StreamState::new(&mut self.streams, self.device);
        self.stream_handles.insert(handle, state);
        handle
    }

    /// Its queued work still runs.
    pub(crate) fn destroy_stream(&mut self, stream: usize) -> Status {
        let destroyed = (stream != 0).then(|| self.stream_handles.remove(&stream));
        destroyed.flatten().map(drop).ok_or(Error::InvalidHandle)
    }

    pub(crate) fn capturing(&mut self, stream: usize) -> Status<&mut bool> {
        Ok(&mut self.stream(stream)?.is_capturing)
    }

    /// While any stream captures, the driver refuses calls that could synchronise with it.
    pub(crate) fn refuse_during_capture(&self) -> Status {
        let is_capturing = self
            .stream_handles
            .values()
            .any(|stream| stream.is_capturing);
        (!is_capturing).then_some(()).ok_or(Error::Capturing)
    }

    pub(crate) fn launch(&mut self, stream: usize, work: Work) -> Status {
        if !self.streams.memory.allows(work) {
            return Err(Error::InvalidValue);
        }
        let stream = self.running_stream(stream)?;
        self.idle_queries = 0;
        self.streams.issue(stream, Command::Run(work));
        Ok(())
    }

    pub(crate) fn wait_event(&mut self, stream: usize, event: usize) -> Status {
        let latest = self.event(event)?.latest;
        latest.map_or(Ok(()), |mark| self.wait_for(stream, mark))
    }

    pub(crate) fn wait_for(&mut self, stream: usize, mark: Mark) -> Status {
        let stream = self.running_stream(stream)?;
        (self.streams).issue(stream, Command::WaitFor(mark, self.ignored_waits));
        Ok(())
    }

    pub(crate) fn mark(&mut self, stream: usize) -> Status<Mark> {
        let stream = self.running_stream(stream)?;
        Ok(self.streams.mark(stream))
    }

    pub(crate) fn synchronize_stream(&mut self, stream: usize) -> Status {
        let stream = self.running_stream(stream)?;
        self.streams.drain(stream);
        Ok(())
    }

    pub(crate) fn create_event(&mut self, is_timed: bool) -> usize {
        let handle = self.new_handle();
        let state = EventState {
            device: self.device,
            is_timed,
            latest: None,
        };
        self.events.insert(handle, state);
        handle
    }

    pub(crate) fn destroy_event(&mut self, event: usize) -> Status {
        let destroyed = self.events.remove(&event);
        destroyed.map(drop).ok_or(Error::InvalidHandle)
    }

    pub(crate) fn record(&mut self, event: usize, stream: usize) -> Status {
        if self.stream(stream)?.device != self.event(event)?.device {
            return Err(Error::InvalidHandle);
        }
        self.event(event)?.latest = Some(self.mark(stream)?);
        Ok(())
    }

    pub(crate) fn query(&mut self, event: usize) -> Status {
        let Some(mark) = self.event(event)?.latest else {
            return Ok(());
        };
        self.idle_queries += 1;
        if self.idle_queries > PATIENCE {
            self.idle_queries = 0;
            self.streams.run_until(mark);
        }
        let reached_at = self.streams.reached_at(mark);
        reached_at.map(drop).ok_or(Error::NotReady)
    }

    pub(crate) fn synchronize_event(&mut self, event: usize) -> Status {
        if let Some(mark) = self.event(event)?.latest {
            self.streams.run_until(mark);
        }
        Ok(())
    }

    pub(crate) fn seconds_at(&mut self, event: usize) -> Status<f64> {
        let event = self.event(event)?;
        let mark = (event.latest.filter(|_| event.is_timed)).ok_or(Error::InvalidHandle)?;
        self.streams.reached_at(mark).ok_or(Error::NotReady)
    }

    pub(crate) fn release_host_memory(&mut self, address: usize) -> Status {
        let was_pinned = self.streams.memory.release(address);
        was_pinned.then_some(()).ok_or(Error::InvalidValue)
    }

    fn new_handle(&mut self) -> usize {
        self.next_handle += 1;
        self.next_handle
    }

    fn stream(&mut self, handle: usize) -> Status<&mut StreamState> {
        let handle = if handle == 0 { self.device } else { handle };
        (self.stream_handles.get_mut(&handle)).ok_or(Error::InvalidHandle)
    }

    /// Graphs are not modelled, so nothing may be added to one.
    fn running_stream(&mut self, handle: usize) -> Status<usize> {
        let stream = self.stream(handle)?;
        (!stream.is_capturing)
            .then_some(stream.index)
            .ok_or(Error::Capturing)
    }

    fn event(&mut self, handle: usize) -> Status<&mut EventState> {
        self.events.get_mut(&handle).ok_or(Error::InvalidHandle)
    }
}
