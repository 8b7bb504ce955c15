//! The planner that fills the link and recomputes the rest.

use ebbtide_ir::{Limits, ResidencySchedule, Trace};

use crate::bound::{bound_from, offload_stall};
use crate::planner::require_feasible;
use crate::rerun::{Goal, Recipes, search};
use crate::{OverlapPlanner, PlanError, Planner, recompute};

/// Times that differ by this share or less differ only by rounding.
const ROUNDING: f64 = 1e-12;

/// Offloads what the link can carry behind compute, and reruns the cheapest ops for the rest.
///
/// It is never simulated slower than [`OverlapPlanner`] or
/// [`RecomputePlanner`](crate::RecomputePlanner), whose schedules are among its candidates.
#[derive(Clone, Copy, Debug, Default)]
pub struct JointPlanner;

impl Planner for JointPlanner {
    fn build(&self, trace: &Trace, limits: &Limits) -> Result<ResidencySchedule, PlanError> {
        require_feasible(trace, limits)?;
        if trace.unmanaged_peak() <= limits.budget {
            return Ok(ResidencySchedule::empty(trace.ops().len()));
        }
        let recipes = Recipes::new(trace);
        let bound = bound_from(trace, &recipes.plain, limits, 1);
        let offload_bound = trace.unmanaged_seconds() + offload_stall(&recipes.plain, limits);
        let mut contest = Contest {
            recipes: &recipes,
            limits,
            best: None,
            refusal: None,
        };

        let offloading_may_do = offload_bound <= bound * (1.0 + ROUNDING);
        if offloading_may_do {
            contest.enter(OverlapPlanner.build(trace, limits));
        }
        if contest.is_open_to(bound)
            && let Some(schedule) = search(&recipes, limits, Goal::Fastest, bound)
        {
            contest.enter(Ok(schedule));
        }
        if !offloading_may_do && contest.is_open_to(offload_bound * (1.0 - 2.0 * ROUNDING)) {
            contest.enter(OverlapPlanner.build(trace, limits));
        }
        if contest.is_open_to(bound) {
            contest.enter(recompute::schedule(&recipes, limits));
        }
        contest.result()
    }
}

/// Keeps the fastest schedule, and the last refusal in case there is none.
struct Contest<'a> {
    recipes: &'a Recipes<'a>,
    limits: &'a Limits,
    best: Option<(f64, usize, ResidencySchedule)>,
    refusal: Option<PlanError>,
}

impl Contest<'_> {
    /// Whether a schedule that takes this long would be the fastest so far.
    fn is_open_to(&self, seconds: f64) -> bool {
        (self.best.as_ref()).is_none_or(|(best, ..)| seconds * (1.0 + ROUNDING) < *best)
    }

    fn enter(&mut self, entry: Result<ResidencySchedule, PlanError>) {
        match entry {
            Ok(schedule) => {
                let run =
                    (self.recipes.simulator).run(&schedule, self.limits.link_bytes_per_second);
                let wins_tie = self.best.as_ref().is_some_and(|(seconds, reruns, _)| {
                    run.reruns < *reruns && run.step_seconds <= seconds * (1.0 + ROUNDING)
                });
                if wins_tie || self.is_open_to(run.step_seconds) {
                    self.best = Some((run.step_seconds, run.reruns, schedule));
                }
            }
            Err(refusal) => self.refusal = Some(refusal),
        }
    }

    fn result(self) -> Result<ResidencySchedule, PlanError> {
        let best = self.best.map(|(.., schedule)| schedule);
        best.ok_or_else(|| self.refusal.expect("`recompute` was entered, and refused"))
    }
}
