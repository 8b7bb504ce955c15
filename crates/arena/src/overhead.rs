//! The memory that steps add to the process outside the arena.

use std::time::{Duration, Instant};

use crate::Arena;
use crate::resident::ResidentMemory;

/// A reading costs system calls, so it is reused for this long.
const READING_LIFE: Duration = Duration::from_millis(10);

/// Measures what no tensor accounts for: graph nodes, kernels compiled at first use, the trace.
///
/// It adds up growth within steps, and ignores what the program does between them. As it grows
/// the arena sheds as much, so that the process's total can stay where it was.
pub struct Overhead<'a> {
    arena: &'a Arena,
    resident: ResidentMemory,
    /// `None` between steps.
    baseline: Option<i64>,
    bytes: usize,
    highest: usize,
    read_at: Instant,
}

impl<'a> Overhead<'a> {
    /// No overhead so far.
    pub fn new(arena: &'a Arena) -> Self {
        Self {
            arena,
            resident: ResidentMemory::default(),
            baseline: None,
            bytes: 0,
            highest: 0,
            read_at: Instant::now(),
        }
    }

    /// Counts growth from now on.
    pub fn begin_step(&mut self) {
        self.baseline = Some(self.read_outside() - self.bytes as i64);
    }

    /// Stops counting, and keeps the total.
    pub fn end_step(&mut self) {
        self.baseline = None;
    }

    /// The overhead, at most a few milliseconds ago.
    pub fn bytes(&mut self) -> usize {
        if let Some(baseline) = self
            .baseline
            .filter(|_| self.read_at.elapsed() >= READING_LIFE)
        {
            self.bytes = usize::try_from(self.read_outside() - baseline).unwrap_or(0);
            self.arena.shed(self.bytes.saturating_sub(self.highest));
            self.highest = self.highest.max(self.bytes);
        }
        self.bytes
    }

    fn read_outside(&mut self) -> i64 {
        self.read_at = Instant::now();
        let process = self.resident.bytes().unwrap_or(0);
        process.saturating_sub(self.arena.resident_bytes()) as i64
    }
}
