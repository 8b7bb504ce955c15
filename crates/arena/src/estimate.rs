//! How much the process has outside the arena, from samples that tend to be too low.
//!
//! A sample is the process's resident memory less the arena's. But a page counts as the arena's
//! before it is first touched, so the highest recent sample is the one to believe. Loads can keep
//! untouched pages coming for long, so the estimate falls only as far as those cannot explain.

use std::time::{Duration, Instant};

use crate::resident::READING_LIFE;

/// A file's cached pages are mapped in almost no time, so work ages a sample as time does.
const MOST_WORK_PER_SAMPLE: usize = 2 << 20;
/// Samples are remembered for between one and two of these.
const PERIOD: Duration = Duration::from_millis(500);

pub(crate) struct Estimate {
    level: i64,
    /// The most that the level can have been, in this period and in the one before.
    ceilings: [i64; 2],
    period_began: Instant,
    exact_sample_due: Instant,
    sampled_at: Option<Instant>,
    /// The bytes that have been allocated or read from a file since the last turn for a sample.
    work: usize,
}

impl Estimate {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            level: 0,
            ceilings: [0; 2],
            period_began: now,
            exact_sample_due: now,
            sampled_at: None,
            work: 0,
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.level as usize
    }

    /// `loading` is the size of the pages that loads may not have touched yet.
    pub(crate) fn sample(&mut self, level: i64, loading: usize, now: Instant) {
        if now - self.period_began >= PERIOD {
            let is_recent = self.sampled_at.is_some_and(|at| now - at < 2 * PERIOD);
            self.ceilings = [0, if is_recent { self.ceilings[0] } else { 0 }];
            self.period_began = now;
        }
        self.ceilings[0] = self.ceilings[0].max(level + loading as i64);
        self.level = (self.level.max(level)).min(self.ceilings[0].max(self.ceilings[1]));
        self.sampled_at = Some(now);
    }

    /// An op is about to fill or read this much.
    pub(crate) fn note_work(&mut self, bytes: usize) {
        self.work = self.work.saturating_add(bytes);
    }

    /// Says whether the last sample is too old to go by. One that was taken out of turn does not
    /// cover the work, which may have come after it.
    pub(crate) fn take_turn_for_sample(&mut self, now: Instant) -> bool {
        let is_due = self.work >= MOST_WORK_PER_SAMPLE
            || self.sampled_at.is_none_or(|at| now - at >= READING_LIFE);
        if is_due {
            self.work = 0;
        }
        is_due
    }

    /// Says yes once in a period, so that an exact sample is always remembered. Those cost more.
    pub(crate) fn take_turn_for_exact_sample(&mut self, now: Instant) -> bool {
        let is_due = now >= self.exact_sample_due;
        if is_due {
            self.exact_sample_due = now + PERIOD;
        }
        is_due
    }

    /// Starts afresh, and so needs an exact sample again.
    pub(crate) fn forget(&mut self) {
        self.lower(self.bytes());
        self.exact_sample_due = self.period_began;
    }

    /// This much is known to be outside no more.
    pub(crate) fn lower(&mut self, bytes: usize) {
        for level in self.ceilings.iter_mut().chain([&mut self.level]) {
            *level = (*level - bytes as i64).max(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimates after samples of the level and of what is loading, half a period apart.
    fn estimates<const N: usize>(samples: [(i64, usize); N]) -> [usize; N] {
        let mut now = Instant::now();
        let mut estimate = Estimate::new(now);
        samples.map(|(level, loading)| {
            estimate.sample(level, loading, now);
            now += PERIOD / 2;
            estimate.bytes()
        })
    }

    #[test]
    fn it_rises_at_once_and_falls_after_two_periods() {
        let levels = [100, 140, 100, 60, 100, 100].map(|level| (level, 0));
        assert_eq!(estimates(levels), [100, 140, 140, 140, 100, 100]);
    }

    #[test]
    fn a_long_pause_leaves_no_sample_to_believe() {
        let now = Instant::now();
        let mut estimate = Estimate::new(now);
        estimate.sample(140, 0, now);
        estimate.sample(100, 0, now + 3 * PERIOD);
        assert_eq!(estimate.bytes(), 100);
    }

    #[test]
    fn a_sample_ages_by_work_as_well_as_by_time() {
        let now = Instant::now();
        let mut estimate = Estimate::new(now);
        assert!(estimate.take_turn_for_sample(now));
        let turns = [(); 4].map(|()| {
            estimate.note_work(MOST_WORK_PER_SAMPLE / 2);
            estimate.sample(100, 0, now);
            estimate.take_turn_for_sample(now)
        });
        assert_eq!(turns, [false, true, false, true]);
        assert!(estimate.take_turn_for_sample(now + READING_LIFE));
    }

    #[test]
    fn loads_neither_raise_it_nor_lower_it() {
        let samples = [
            (100, 0),
            (70, 40),
            (60, 40),
            (95, 40),
            (70, 40),
            (60, 40),
            (60, 40),
        ];
        assert_eq!(estimates(samples), [100; 7]);
    }
}
