//! Judges selections, and decides how many to try.

use ebbtide_ir::{Bytes, Limits, ResidencySchedule};

use super::expand::expand;
use super::ladder::Ladder;
use super::link::LinkEstimate;
use super::{Recipes, Selection, polish};
use crate::overlap;
use crate::workload::Workload;

/// A plan this near the bound, as a share of the unmanaged time, ends the search.
const NEAR_ENOUGH: f64 = 0.003;

/// What a rerun is charged beyond its time, as a share of the mean op's, so that ties go to fewer.
const RERUN_SURCHARGE: f64 = 0.005;

/// Limits on what one chain restores, as shares of the memory that is free at a typical op.
const CHAIN_SHARES: [f64; 4] = [0.3, 0.12, 0.6, 1.0];

/// Whole storages never keep the link quite full, so plans for a slower one are tried too.
const LINK_SHARES: [f64; 6] = [1.0, 0.98, 0.95, 0.9, 0.8, 0.6];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Goal {
    /// The shortest step.
    Fastest,
    /// The fewest bytes copied, and then the shortest step.
    FewestCopies,
}

/// Compared field by field, and lower is better.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) struct Score {
    /// Above zero when no schedule was found.
    pub overflow: Bytes,
    /// Zero unless copies count against the goal.
    pub copied: Bytes,
    pub added_seconds: f64,
}

impl Score {
    /// Whether further reruns, on top of those estimated, can only lose to this score.
    pub fn is_out_of_reach_of(&self, estimate: &Estimate) -> bool {
        self.is_clean() && estimate.rerun_seconds > self.added_seconds
    }

    pub fn is_clean(&self) -> bool {
        self.overflow + self.copied == Bytes::ZERO
    }
}

/// A score that is quick to find, and as a rule optimistic.
pub(super) struct Estimate {
    pub score: Score,
    pub shortfall: Vec<Bytes>,
    rerun_seconds: f64,
}

impl Estimate {
    pub fn fits(&self) -> bool {
        self.shortfall.iter().all(|&bytes| bytes == Bytes::ZERO)
    }
}

pub(super) struct Judge<'a> {
    pub recipes: &'a Recipes<'a>,
    pub limits: &'a Limits,
    pub unmanaged_seconds: f64,
    goal: Goal,
    bound_seconds: f64,
}

impl Judge<'_> {
    /// The speed at which the link counts as free.
    pub fn free_speed(&self) -> f64 {
        match self.goal {
            Goal::Fastest => self.limits.link_bytes_per_second.min(f64::MAX),
            Goal::FewestCopies => 0.0,
        }
    }

    pub fn estimate(&self, workload: &Workload, free_speed: f64) -> Estimate {
        let link = LinkEstimate::new(workload, self.limits, free_speed);
        let rerun_seconds = self.charge_for_reruns(workload);
        let (copied, stalled) = match self.goal {
            Goal::Fastest => (0.0, (link.late_saves + link.late_loads) / free_speed),
            Goal::FewestCopies => (link.late_saves, 0.0),
        };
        let score = Score {
            overflow: link.overflow,
            copied: Bytes(copied as u64),
            added_seconds: rerun_seconds + stalled,
        };
        Estimate {
            score,
            shortfall: link.shortfall,
            rerun_seconds,
        }
    }

    /// Plans the copies and simulates the step, unless the estimate is already exact.
    pub fn score(&self, workload: &Workload, estimate: &Estimate) -> Score {
        let needs_copies = workload.used.iter().any(|&used| used > self.limits.budget);
        if !needs_copies || estimate.score.overflow > Bytes::ZERO {
            return estimate.score;
        }
        match overlap::quickly(workload, self.limits) {
            Some(schedule) => self.score_of(workload, &schedule),
            None => Score {
                overflow: Bytes(1),
                ..estimate.score
            },
        }
    }

    fn score_of(&self, workload: &Workload, schedule: &ResidencySchedule) -> Score {
        let run = (self.recipes.simulator).run(schedule, self.limits.link_bytes_per_second);
        Score {
            overflow: Bytes::ZERO,
            copied: match self.goal {
                Goal::Fastest => Bytes::ZERO,
                Goal::FewestCopies => run.offloaded_bytes,
            },
            added_seconds: self.charge_for_reruns(workload) + run.stall_seconds,
        }
    }

    pub fn assess(&self, selection: &Selection) -> Score {
        let workload = expand(self.recipes, selection).workload;
        self.score(&workload, &self.estimate(&workload, self.free_speed()))
    }

    pub fn is_near_bound(&self, score: Score) -> bool {
        let seconds = self.unmanaged_seconds * (1.0 - NEAR_ENOUGH) + score.added_seconds;
        score.is_clean() && seconds <= self.bound_seconds
    }

    fn charge_for_reruns(&self, workload: &Workload) -> f64 {
        let share_rerun = workload.reruns.len() as f64 / workload.op_count() as f64;
        workload.rerun_seconds + RERUN_SURCHARGE * share_rerun * self.unmanaged_seconds
    }
}

/// The best schedule found for a step that is over its budget, or `None` if the host cap is in
/// the way. The work done depends on the arguments alone, so the result does too.
pub(crate) fn search(
    recipes: &Recipes,
    limits: &Limits,
    goal: Goal,
    bound_seconds: f64,
) -> Option<ResidencySchedule> {
    let judge = Judge {
        recipes,
        limits,
        unmanaged_seconds: recipes.trace.unmanaged_seconds(),
        goal,
        bound_seconds,
    };
    let mut selection = vec![false; recipes.plain.op_count()];
    if !recipes.candidates.is_empty() {
        let (score, rungs) = climb_ladders(&judge, &mut selection);
        selection = polish::polish(&judge, selection, score, &rungs);
    }
    let workload = expand(recipes, &selection).workload;
    let quick = overlap::quickly(&workload, limits).map(|it| (judge.score_of(&workload, &it), it));
    if quick
        .as_ref()
        .is_some_and(|(score, _)| judge.is_near_bound(*score))
    {
        return quick.map(|(_, schedule)| schedule);
    }
    let thorough = overlap::fastest(&workload, &recipes.simulator, limits);
    let thorough = thorough.map(|it| (judge.score_of(&workload, &it), it));
    let best = thorough
        .into_iter()
        .chain(quick)
        .reduce(|a, b| if b.0 < a.0 { b } else { a });
    best.map(|(_, schedule)| schedule)
}

/// Replaces `best` with each better selection. Returns its score, and the rungs that were solved.
fn climb_ladders(judge: &Judge, best: &mut Selection) -> (Score, Vec<Selection>) {
    let mut floors = judge.recipes.trace.floor_profile();
    let middle = floors.len() / 2;
    let room = judge.limits.budget - *floors.select_nth_unstable(middle).1;
    let link_shares = match judge.goal {
        Goal::Fastest => &LINK_SHARES[..],
        Goal::FewestCopies => &LINK_SHARES[..1],
    };

    let (mut best_score, mut rungs) = (judge.assess(best), Vec::new());
    for chain_share in CHAIN_SHARES {
        let mut ladder = Ladder::new(judge.recipes, Bytes((room.0 as f64 * chain_share) as u64));
        for link_share in link_shares {
            if judge.is_near_bound(best_score) {
                return (best_score, rungs);
            }
            let selection = ladder.climb(judge, judge.free_speed() * link_share);
            let workload = expand(judge.recipes, &selection).workload;
            let estimate = judge.estimate(&workload, judge.free_speed());
            // A slower link only leads to more reruns.
            if best_score.is_out_of_reach_of(&estimate) {
                break;
            }
            let score = judge.score(&workload, &estimate);
            if score < best_score {
                (best_score, *best) = (score, selection);
            }
        }
        rungs.extend(ladder.into_rungs());
    }
    (best_score, rungs)
}
