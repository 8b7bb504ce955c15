//! The planner that hides copies behind compute.

mod timing;
mod victims;

use ebbtide_ir::{Limits, ResidencySchedule, Trace};

use self::timing::{LoadOrder, SaveOrder};
use self::victims::{Preference, Reprieve};
use crate::eviction::to_schedule;
use crate::gap::{Gap, find_gaps};
use crate::planner::require_feasible;
use crate::simulate::Simulator;
use crate::{PlanError, Planner, greedy, host};

/// Offloads by op times and the link's speed, and never reruns an op.
///
/// It evicts only what the budget forces out, saves early, releases late and loads early. No one
/// choice of victims or order of copies suits every step, so it simulates several and keeps the
/// fastest. The greedy schedule is among them, so it is never simulated slower than that.
#[derive(Clone, Copy, Debug, Default)]
pub struct OverlapPlanner;

impl Planner for OverlapPlanner {
    fn build(&self, trace: &Trace, limits: &Limits) -> Result<ResidencySchedule, PlanError> {
        require_feasible(trace, limits)?;
        if trace.unmanaged_peak() <= limits.budget {
            return Ok(ResidencySchedule::empty(trace.ops().len()));
        }
        let gaps = find_gaps(trace);
        host::within_cap(trace, limits, |limits| fastest(trace, &gaps, limits))
    }
}

/// `None` if the host cap is in the way of every candidate.
fn fastest(trace: &Trace, gaps: &[Gap], limits: &Limits) -> Option<ResidencySchedule> {
    let simulator = Simulator::new(trace, limits);
    let mut best = None;
    let mut consider = |schedule| {
        let run = simulator.run(&schedule);
        // Rounded, so that floating-point noise never outweighs moving fewer bytes.
        let nanoseconds = (run.step_seconds * 1e9).round();
        let cost = (nanoseconds, run.offloaded_bytes, run.loaded_bytes);
        if best.as_ref().is_none_or(|(lowest, _)| cost < *lowest) {
            best = Some((cost, schedule));
        }
    };

    let (tier, uncapped) = (host::empty_tier(trace, limits), host::uncapped(limits));
    for preference in Preference::ALL {
        // Victims that overflow the cap may still fit once they are trimmed.
        let choose = |limits| victims::choose(trace, gaps, limits, preference);
        let Some(victims) = choose(limits).or_else(|| choose(&uncapped)) else {
            continue;
        };
        for reprieve in Reprieve::ALL {
            let victims = victims.trimmed(reprieve);
            let Some(saves) = host::place_saves(tier.clone(), &victims.evictions) else {
                continue;
            };
            for load_order in LoadOrder::ALL {
                let evictions = timing::prefetch(&victims, load_order);
                for save_order in SaveOrder::ALL {
                    let saves = timing::queue_saves(trace, limits, &saves, save_order);
                    consider(to_schedule(trace.ops().len(), &saves, &evictions));
                }
            }
        }
    }
    if let Some(schedule) = greedy::schedule(trace, gaps, limits) {
        consider(schedule);
    }
    best.map(|(_, schedule)| schedule)
}
