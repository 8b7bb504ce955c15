//! What a session says about its run and its last step, as text or on a page.

use std::path::Path;

use ebbtide_executor::CurrentPlan;
use ebbtide_ir::{Bytes, Culprit, Obstacle};
use ebbtide_report::{Figure, Page, Run};
use ebbtide_state::Period;

use crate::{Error, OffloadSession, StateStats, Stats, UnmovableBytes};

impl OffloadSession {
    /// At most five lines on the whole run: its peak and what that was made of, the time that
    /// ebbtide added, and what more memory would buy. It neither plans nor waits for a GPU.
    pub fn summary(&self) -> String {
        match self.overview() {
            Some(overview) => overview.lines().join("\n"),
            None if self.is_disabled() => Error::Disabled.to_string(),
            None => "No step has run under this session's budget.".to_owned(),
        }
    }

    /// The [summary](Self::summary), and then figures for the last step, for people. On a GPU it waits for that step's work.
    ///
    /// The wording may change; programs should read [`Self::stats`].
    pub fn report(&self) -> String {
        let Some(overview) = self.overview() else {
            return self.summary();
        };
        let (stats, current) = (self.stats(), self.current_plan());
        let rows = figures(
            &stats,
            current.as_ref(),
            self.last_period(),
            &overview.totals.culprits,
        )
        .into_iter();
        let lines = rows.map(
            |Figure {
                 label, value, note, ..
             }| {
                format!("\n  {label:<16}{value:>12}  {note}")
                    .trim_end()
                    .to_owned()
            },
        );
        overview.lines().join("\n") + "\n\n" + &headline(&stats) + &lines.collect::<String>()
    }

    /// Writes an HTML page with those figures and the current plan. A failure leaves an existing
    /// file as it was.
    ///
    /// The session's planner is run for several other budgets, to draw step time against them.
    pub fn save_report(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        if self.is_disabled() {
            return Err(Error::Disabled);
        }
        let (stats, current) = (self.stats(), self.current_plan().ok_or(Error::NoTrace)?);
        let caption = headline(&stats) + &why_the_plan_differs(&current, &stats);
        let overview = self.overview().ok_or(Error::NoTrace)?;
        let figures = figures(
            &stats,
            Some(&current),
            self.last_period(),
            &overview.totals.culprits,
        );
        let run = Run {
            headline: overview.headline(),
            peak: overview.peak,
            remarks: overview.remarks(),
            findings: overview.findings(),
            limit: overview.limit,
            iteration: &overview.iteration,
        };
        let page = Page::new(
            "A training run",
            &current.trace,
            &current.plan,
            &current.limits,
            &*current.planner,
        );
        Ok(page.of_run(&run).measured(&caption, &figures).save(path)?)
    }
}

fn why_the_plan_differs(current: &CurrentPlan, stats: &Stats) -> String {
    if current.scale != 1.0 {
        format!(
            " The plan below is drawn at an earlier step's size, and serves tensors {:.2} times as large.",
            current.scale
        )
    } else if current.limits.budget.0 < stats.budget_bytes {
        " The plan below leaves some of it for fragmentation and overhead.".to_owned()
    } else {
        String::new()
    }
}

fn headline(stats: &Stats) -> String {
    let budget = Bytes(stats.budget_bytes);
    let of_state = stats.state.offloaded_bytes + stats.state.read_bytes;
    let has_moved = stats.offloaded_bytes + stats.recomputed_bytes + of_state > 0;
    let how = match stats.replayed {
        true => "following a plan",
        false => "moving tensors on demand",
    };
    if stats.floor_bytes > budget.0 {
        format!("The last step ran at its floor, which is above its budget of {budget}.")
    } else if stats.peak_resident_bytes > budget.0 {
        format!("The last step went over its budget of {budget}.")
    } else if has_moved {
        format!("The last step kept its budget of {budget}, {how}.")
    } else {
        format!("The last step fitted in its budget of {budget}, so nothing had to move.")
    }
}

fn figures(
    stats: &Stats,
    current: Option<&CurrentPlan>,
    period: Option<Period>,
    culprits: &[Culprit],
) -> Vec<Figure> {
    let mut figures = vec![
        Figure::peak(
            Bytes(stats.peak_resident_bytes),
            Bytes(stats.unmanaged_peak_bytes),
        ),
        Figure::bytes("offloaded", Bytes(stats.offloaded_bytes), ""),
        Figure::bytes("recomputed", Bytes(stats.recomputed_bytes), ""),
        Figure::seconds("stalls", stats.stall_seconds, "waiting for copies"),
    ];
    if current.is_some_and(|current| current.limits.tier_wears) {
        let total = Bytes(stats.total_written_bytes);
        let note = format!("of activations; {total} in all steps so far");
        let written = Bytes(stats.offloaded_bytes + stats.trial_bytes);
        figures.push(Figure::bytes("written", written, &note));
    }
    figures.extend(state(&stats.state));
    figures.extend(period.map(
        |Period {
             read, least_read, ..
         }| {
            let note = format!("the least that an iteration must read; the last read {read}");
            Figure::bytes("state bound", least_read, &note)
        },
    ));
    // A step that failed before it was traced has none.
    if stats.floor_bytes > 0 {
        let set_by = current
            .and_then(CurrentPlan::floor_op)
            .map(|op| format!("set by {op}"));
        figures.push(Figure::bytes(
            "floor",
            Bytes(stats.floor_bytes),
            &set_by.unwrap_or_default(),
        ));
    }
    figures.extend(unmovable(&stats.unmovable_bytes, current, culprits));
    figures
}

fn state(state: &StateStats) -> Vec<Figure> {
    if *state == StateStats::default() {
        return Vec::new();
    }
    let total = Bytes(state.resident_bytes + state.offloaded_bytes);
    let of_all = format!("of {total} in weights, gradients and optimizer state");
    let since = "since the step before ended";
    vec![
        Figure::bytes("state offloaded", Bytes(state.offloaded_bytes), &of_all),
        Figure::bytes("state written", Bytes(state.written_bytes), since),
        Figure::bytes("state read", Bytes(state.read_bytes), since),
        Figure::seconds("state stalls", state.stall_seconds, since),
    ]
}

/// Each note starts with the reason's name in [`Stats`], under which the manual explains it.
fn unmovable(
    bytes: &UnmovableBytes,
    current: Option<&CurrentPlan>,
    culprits: &[Culprit],
) -> impl Iterator<Item = Figure> {
    let largest = |obstacle| {
        let culprit = culprits.iter().find(|it| it.obstacle == obstacle)?;
        Some((culprit.bytes, culprit.source.clone()))
    };
    let held = current.and_then(CurrentPlan::largest_held);
    [
        (bytes.held, "held: the program can still reach them", held),
        (bytes.small, "small: below min_storage_bytes", None),
        (
            bytes.skipped,
            "skipped: saved under skip_offload",
            largest(Obstacle::Skipped),
        ),
        (
            bytes.tagged,
            "tagged: the program has taken their address",
            largest(Obstacle::Tagged),
        ),
        (
            bytes.not_dense,
            "not_dense: sparse, nested, quantized or wrapped",
            largest(Obstacle::NotDense),
        ),
        (
            bytes.tier_refused,
            "tier_refused: the disk or the host cap was full",
            None,
        ),
    ]
    .into_iter()
    .filter(|&(bytes, ..)| bytes > 0)
    .map(|(bytes, reason, largest)| {
        let largest = largest.map(|(_, source)| format!("; the largest is {source}"));
        let note = reason.to_owned() + &largest.unwrap_or_default();
        Figure::bytes("could not move", Bytes(bytes), &note)
    })
}
