//! Queued work, and the order in which it runs.

use std::collections::VecDeque;

use fastrand::Rng;

use crate::memory::{Memory, Place, Space, Work};

/// The part of a GPU that runs a piece of work. A stream counts as the engine that it last used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Engine {
    /// Kernels.
    #[default]
    Compute,
    /// Copies from the device to the host.
    ToHost,
    /// Copies from the host to the device.
    ToDevice,
}

impl Engine {
    /// Every engine.
    pub const ALL: [Self; 3] = [Self::Compute, Self::ToHost, Self::ToDevice];

    /// The speed by which the clock of timed events advances. No real time passes.
    pub fn bytes_per_second(self) -> f64 {
        match self {
            Self::Compute => 1e9,
            Self::ToHost => 20e9,
            Self::ToDevice => 25e9,
        }
    }

    fn and_size_of(work: Work) -> (Self, usize) {
        match work {
            Work::Copy { from, len, .. } if from.0 == Space::Pinned => (Self::ToDevice, len),
            Work::Copy { to, len, .. } | Work::Fill { to, len, .. } => match to {
                Place(Space::Pinned, _) => (Self::ToHost, len),
                Place(Space::Device, _) => (Self::Compute, len),
            },
        }
    }
}

/// When queued work runs. Under all of them, work also runs when the host waits for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Schedule {
    /// Everything runs as late as it can.
    #[default]
    Late,
    /// One engine runs as early as its waits allow, and the others as late.
    Early(Engine),
    /// Each stream runs at its own random pace, drawn from this seed.
    Seeded(u64),
}

impl Schedule {
    /// The four extremes, then `seeds` random schedules.
    pub fn extremes_and_seeded(seeds: u64) -> impl Iterator<Item = Self> {
        [Self::Late]
            .into_iter()
            .chain(Engine::ALL.map(Self::Early))
            .chain((0..seeds).map(Self::Seeded))
    }
}

/// A point in a stream: one recording of an event.
#[derive(Clone, Copy)]
pub(crate) struct Mark(usize);

struct MarkState {
    stream: usize,
    reached_at: Option<f64>,
}

#[derive(Clone, Copy)]
pub(crate) enum Command {
    Run(Work),
    Reach(Mark),
    WaitFor(Mark),
}

#[derive(Default)]
struct Stream {
    queue: VecDeque<Command>,
    engine: Engine,
    seconds: f64,
    /// Under a seeded schedule, the chance of running one more command.
    pace: f64,
}

/// All streams, by index. The first is the default stream.
pub(crate) struct Streams {
    schedule: Schedule,
    rng: Rng,
    streams: Vec<Stream>,
    marks: Vec<MarkState>,
    pub(crate) memory: Memory,
    /// The waiting engine, and the engine that it does not wait for.
    pub(crate) ignored_waits: Option<(Engine, Engine)>,
    /// Work whose memory was released before it ran.
    pub(crate) stray_work: Vec<Work>,
}

impl Streams {
    pub(crate) fn new(schedule: Schedule) -> Self {
        let mut streams = Self {
            schedule,
            rng: Rng::with_seed(match schedule {
                Schedule::Seeded(seed) => seed,
                _ => 0,
            }),
            streams: Vec::new(),
            marks: Vec::new(),
            memory: Memory::default(),
            ignored_waits: None,
            stray_work: Vec::new(),
        };
        streams.create();
        streams
    }

    pub(crate) fn create(&mut self) -> usize {
        self.streams.push(Stream {
            // Cubed, so that one stream often lags far behind the others.
            pace: 0.9 * self.rng.f64().powi(3),
            ..Stream::default()
        });
        self.streams.len() - 1
    }

    pub(crate) fn issue(&mut self, stream: usize, command: Command) {
        if let Command::Run(work) = command {
            self.streams[stream].engine = Engine::and_size_of(work).0;
        }
        self.streams[stream].queue.push_back(command);
        self.run_ahead();
    }

    pub(crate) fn mark(&mut self, stream: usize) -> Mark {
        let mark = Mark(self.marks.len());
        self.marks.push(MarkState {
            stream,
            reached_at: None,
        });
        self.issue(stream, Command::Reach(mark));
        mark
    }

    pub(crate) fn reached_at(&self, mark: Mark) -> Option<f64> {
        self.marks[mark.0].reached_at
    }

    /// Runs what `mark` depends on, and besides that only what the schedule runs anyway.
    pub(crate) fn run_until(&mut self, mark: Mark) {
        while self.reached_at(mark).is_none() {
            let mut stream = self.marks[mark.0].stream;
            // A wait names an earlier mark, so this chain ends.
            while let Some(blocker) = self.blocker(stream) {
                stream = blocker;
            }
            self.step(stream);
            self.run_ahead();
        }
    }

    pub(crate) fn drain(&mut self, stream: usize) {
        let end = self.mark(stream);
        self.run_until(end);
    }

    pub(crate) fn drain_all(&mut self) {
        let mut order: Vec<_> = (0..self.streams.len()).collect();
        self.rng.shuffle(&mut order);
        order.sort_by_key(|&stream| self.schedule != Schedule::Early(self.streams[stream].engine));
        order.into_iter().for_each(|stream| self.drain(stream));
    }

    /// Runs what the schedule wants to run without being asked.
    fn run_ahead(&mut self) {
        while let Some(stream) = (0..self.streams.len()).find(|&stream| self.volunteers(stream)) {
            self.step(stream);
        }
    }

    fn volunteers(&mut self, stream: usize) -> bool {
        let is_ready = !self.streams[stream].queue.is_empty() && self.blocker(stream).is_none();
        is_ready
            && match self.schedule {
                Schedule::Late => false,
                Schedule::Early(engine) => self.streams[stream].engine == engine,
                Schedule::Seeded(_) => self.rng.f64() < self.streams[stream].pace,
            }
    }

    /// The stream that this one is held up by.
    fn blocker(&self, stream: usize) -> Option<usize> {
        let Command::WaitFor(mark) = self.streams[stream].queue.front()? else {
            return None;
        };
        let mark = &self.marks[mark.0];
        let engines = (
            self.streams[stream].engine,
            self.streams[mark.stream].engine,
        );
        (mark.reached_at.is_none() && self.ignored_waits != Some(engines)).then_some(mark.stream)
    }

    fn step(&mut self, stream: usize) {
        let Stream { queue, seconds, .. } = &mut self.streams[stream];
        match queue.pop_front().expect("only a stream with work steps") {
            Command::Run(work) => {
                let (engine, len) = Engine::and_size_of(work);
                *seconds += len as f64 / engine.bytes_per_second();
                self.stray_work.extend(self.memory.run(work).err());
            }
            Command::Reach(mark) => self.marks[mark.0].reached_at = Some(*seconds),
            Command::WaitFor(mark) => {
                *seconds = seconds.max(self.marks[mark.0].reached_at.unwrap_or(0.0));
            }
        }
    }
}
