//! The planner for a link that is too slow to be of use.

use ebbtide_ir::{Bytes, Limits, ResidencySchedule, Trace};

use crate::bound::bound_from;
use crate::planner::require_feasible;
use crate::rerun::{Goal, Recipes, search};
use crate::{PlanError, Planner, host};

/// Drops storages and reruns their ops, and offloads only what that cannot bring under the budget.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecomputePlanner;

impl Planner for RecomputePlanner {
    fn build(&self, trace: &Trace, limits: &Limits) -> Result<ResidencySchedule, PlanError> {
        require_feasible(trace, limits)?;
        if trace.unmanaged_peak() <= limits.budget {
            return Ok(ResidencySchedule::empty(trace.ops().len()));
        }
        schedule(&Recipes::new(trace), limits)
    }
}

pub(crate) fn schedule(recipes: &Recipes, limits: &Limits) -> Result<ResidencySchedule, PlanError> {
    let no_host = Limits {
        host_cap: Some(Bytes::ZERO),
        ..*limits
    };
    let bound = bound_from(recipes.trace, &recipes.plain, &no_host, 1);
    host::within_cap(recipes.trace, limits, |limits| {
        search(recipes, limits, Goal::FewestCopies, bound)
    })
}
