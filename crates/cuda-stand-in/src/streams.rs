//! Queued work, and the order in which it runs.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;

use crate::memory::{Memory, Space, Work};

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

    fn of(work: Work) -> Self {
        match work {
            Work::Copy { from, .. } if from.0 == Space::Pinned => Self::ToDevice,
            Work::Copy { to, .. } if to.0 == Space::Pinned => Self::ToHost,
            _ => Self::Compute,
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

    fn rng(self) -> Rng {
        Rng::with_seed(match self {
            Self::Seeded(seed) => seed,
            _ => 0,
        })
    }
}

/// A point in a stream: one recording of an event.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Mark(usize);

struct MarkState {
    stream: usize,
    reached_at: Option<f64>,
}

#[derive(Clone, Copy)]
pub(crate) enum Command {
    Run(Work),
    Reach(Mark),
    /// It does not hold if the two streams turn out to be this waiter and this awaited engine.
    WaitFor(Mark, Option<(Engine, Engine)>),
}

#[derive(Default)]
struct Stream {
    queue: VecDeque<Command>,
    engine: Engine,
    seconds: f64,
    /// Under a seeded schedule, the chance of running one more command. It is drawn at first use.
    pace: Option<f64>,
}

/// All streams, by index.
pub(crate) struct Streams {
    schedule: Schedule,
    rng: Rng,
    streams: Vec<Stream>,
    /// Those that have work queued.
    busy: BTreeSet<usize>,
    marks: Vec<MarkState>,
    pub(crate) memory: Memory,
    /// How many times longer copies take than [`Engine::bytes_per_second`] says.
    pub(crate) link_slowdown: f64,
    /// Work whose memory was released before it ran.
    pub(crate) stray_work: Vec<Work>,
}

impl Streams {
    pub(crate) fn new(schedule: Schedule) -> Self {
        Self {
            schedule,
            rng: schedule.rng(),
            streams: Vec::new(),
            busy: BTreeSet::new(),
            marks: Vec::new(),
            memory: Memory::default(),
            link_slowdown: 1.0,
            stray_work: Vec::new(),
        }
    }

    /// Finishes all work, and goes on under another schedule.
    pub(crate) fn reschedule(&mut self, schedule: Schedule) {
        self.drain_all();
        self.schedule = schedule;
        for stream in &mut self.streams {
            stream.seconds = 0.0;
            stream.pace = None;
        }
        self.rng = schedule.rng();
    }

    pub(crate) fn create(&mut self) -> usize {
        self.streams.push(Stream::default());
        self.streams.len() - 1
    }

    pub(crate) fn issue(&mut self, stream: usize, command: Command) {
        if let Command::Run(work) = command {
            self.streams[stream].engine = Engine::of(work);
        }
        self.streams[stream].queue.push_back(command);
        self.busy.insert(stream);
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
        let mut order: Vec<_> = self.busy.iter().copied().collect();
        self.rng.shuffle(&mut order);
        order.sort_by_key(|&stream| self.schedule != Schedule::Early(self.streams[stream].engine));
        order.into_iter().for_each(|stream| self.drain(stream));
    }

    /// Runs what the schedule wants to run without being asked.
    fn run_ahead(&mut self) {
        let mut first = 0;
        while let Some(&stream) = self.busy.range(first..).next() {
            first = stream + 1;
            if self.volunteers(stream) {
                self.step(stream);
                first = 0;
            }
        }
    }

    fn volunteers(&mut self, stream: usize) -> bool {
        self.blocker(stream).is_none()
            && match self.schedule {
                Schedule::Late => false,
                Schedule::Early(engine) => self.streams[stream].engine == engine,
                Schedule::Seeded(_) => {
                    // Cubed, so that one stream often lags far behind the others.
                    let draw = || 0.9 * self.rng.f64().powi(3);
                    *self.streams[stream].pace.get_or_insert_with(draw) > self.rng.f64()
                }
            }
    }

    /// The stream that this one is held up by.
    fn blocker(&self, stream: usize) -> Option<usize> {
        let Command::WaitFor(mark, ignored) = self.streams[stream].queue.front()? else {
            return None;
        };
        let mark = &self.marks[mark.0];
        let engines = (
            self.streams[stream].engine,
            self.streams[mark.stream].engine,
        );
        (mark.reached_at.is_none() && *ignored != Some(engines)).then_some(mark.stream)
    }

    fn step(&mut self, stream: usize) {
        let Stream { queue, seconds, .. } = &mut self.streams[stream];
        match queue.pop_front().expect("only a stream with work steps") {
            Command::Run(work) => {
                *seconds += match (work, Engine::of(work)) {
                    (Work::Kernel(kernel), _) => kernel.seconds,
                    (Work::Copy { len, .. } | Work::Fill { len, .. }, engine) => {
                        let is_link = engine != Engine::Compute;
                        let slowdown = if is_link { self.link_slowdown } else { 1.0 };
                        slowdown * len as f64 / engine.bytes_per_second()
                    }
                };
                self.stray_work.extend(self.memory.run(work).err());
            }
            Command::Reach(mark) => self.marks[mark.0].reached_at = Some(*seconds),
            Command::WaitFor(mark, _) => {
                *seconds = seconds.max(self.marks[mark.0].reached_at.unwrap_or(0.0));
            }
        }
        if queue.is_empty() {
            self.busy.remove(&stream);
        }
    }
}
