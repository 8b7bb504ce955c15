//! The sentences that lead a report.

use ebbtide_ir::{Bytes, Stage};
use ebbtide_report::{duration, mib_parts};

use crate::DeviceId;
use crate::advice::{self, WithoutCheckpointing};
use crate::overview::Overview;
use crate::state::LIMIT_PER_TOLERANCE;

/// All sizes here have one unit, so that they can be compared and added at a glance.
fn mib(bytes: Bytes) -> String {
    format!("{} MiB", (bytes.0 + (1 << 19)) >> 20)
}

impl Overview {
    /// There are at most five.
    pub(crate) fn lines(&self) -> Vec<String> {
        let [weights, gradients, optimizer, activations, rest] = mib_parts(self.peak);
        let parts = format!(
            "Of those {}, {weights} were weights, {gradients} gradients, {optimizer} optimizer \
             state, {activations} activations and {rest} everything else.",
            mib(self.peak.total())
        );
        let parts = format!("{parts} {}", self.remarks());
        let mut lines = vec![self.headline(), parts.trim_end().to_owned()];
        lines.extend(self.findings());
        lines
    }

    pub(crate) fn headline(&self) -> String {
        let peak = self.peak.total();
        let what = match self.device {
            DeviceId::Cpu => format!("The process peaked at {} of RAM", mib(peak)),
            gpu => format!("The process peaked at {} reserved on {gpu}", mib(peak)),
        };
        let when = match self.peak_stage {
            Some(Stage::Update) => " during an optimizer's update",
            Some(Stage::Between) => " between steps",
            Some(Stage::Step) | None => "",
        };
        let against = match self.limit {
            Some(limit) => {
                let relation = match peak {
                    _ if peak <= limit => "within",
                    _ if peak <= limit + Bytes(limit.0 / LIMIT_PER_TOLERANCE) => "at",
                    _ => "over",
                };
                let kind = if self.is_automatic {
                    "automatic limit"
                } else {
                    "limit"
                };
                format!(", {relation} its {kind} of {}", mib(limit))
            }
            None => format!(
                ". A step added at most {}, on a budget of {}",
                self.totals.peak, self.budget
            ),
        };
        let earlier = (self.earlier_peak)
            .map(|it| format!(" Before its first step it had reached {}.", mib(it)));
        format!("{what}{when}{against}.{}", earlier.unwrap_or_default())
    }

    /// What the parts of the peak leave out. It may be empty.
    pub(crate) fn remarks(&self) -> String {
        let highs = &self.highs;
        let all = mib(highs.weights + highs.gradients + highs.optimizer.unwrap_or_default());
        let what = match highs.optimizer {
            Some(_) => "Weights, gradients and optimizer state",
            None => "Weights and gradients",
        };
        let paged = (highs.state_away > Bytes::ZERO)
            .then(|| format!("{what} come to {all} in all, and were paged."));
        let unseen = (highs.optimizer.is_none() && self.totals.steps > 1).then(|| {
            "No optimizer was seen, so any state of one counts as everything else.".to_owned()
        });
        Vec::from_iter(paged.into_iter().chain(unseen)).join(" ")
    }

    /// What the run cost, and what could be done about that.
    pub(crate) fn findings(&self) -> Vec<String> {
        let checkpointing = self.without_checkpointing.map(checkpointing);
        [self.added_time(), self.more_memory()]
            .into_iter()
            .chain(checkpointing)
            .collect()
    }

    fn has_moved(&self) -> bool {
        self.totals.moved + self.highs.state_away > Bytes::ZERO
    }

    fn added_time(&self) -> String {
        let totals = &self.totals;
        let costs = [
            (
                totals.stall_seconds + self.state.stall_seconds,
                "waiting for copies",
            ),
            (totals.rerun_seconds, "recomputing"),
            (totals.planning_seconds, "planning"),
        ];
        let added = duration(costs.iter().map(|(seconds, _)| seconds).sum());
        let costs = costs.iter().filter(|(seconds, _)| *seconds > 0.0);
        let costs =
            Vec::from_iter(costs.map(|(seconds, cause)| format!("{} {cause}", duration(*seconds))));
        let steps = match totals.steps {
            1 => "1 step".to_owned(),
            count => format!("{count} steps"),
        };
        let colon = if costs.is_empty() { "" } else { ": " };
        let (run, costs) = (duration(self.highs.seconds), costs.join(", "));
        let wear = match self.written_to_disk {
            Bytes::ZERO => String::new(),
            written => format!(" It wrote {} to disk.", mib(written)),
        };
        format!("Of {run} for {steps}, ebbtide added about {added}{colon}{costs}.{wear}")
    }

    fn more_memory(&self) -> String {
        let roomy = match self.limit {
            Some(limit) => {
                let roomy = advice::roomy_limit(&self.highs, self.device != DeviceId::Cpu);
                let least = self.advised.as_ref().map_or(limit, |it| it.enough);
                let (roomy, most) = (
                    roomy.max(least),
                    self.advised.as_ref().and_then(|it| it.attainable),
                );
                let mib = roomy.0.div_ceil(1 << 20);
                match self.is_automatic || most.is_some_and(|most| most < roomy) {
                    true => format!("a device that could give it {mib} MiB"),
                    false => format!("max_memory at {mib}MiB"),
                }
            }
            None => format!(
                "a budget of {}",
                mib(advice::roomy_budget(self.totals.unmanaged_peak))
            ),
        };
        let prediction = format!(
            "With {roomy}, ebbtide would have to move nothing, and would add next to no time (predicted)."
        );
        let floor = self.totals.floor.as_ref();
        match (&self.advised, floor) {
            (Some(advised), _) => {
                let floor =
                    floor.filter(|_| advised.largest_weight.is_none() && !advised.has_other_needs);
                let set_by = floor.map(|(bytes, op)| {
                    format!(
                        " A step cannot run in less than {}, because of {op}.",
                        mib(*bytes)
                    )
                });
                format!("{advised}.{} {prediction}", set_by.unwrap_or_default())
            }
            (None, Some((floor, op))) if self.limit.is_none() && *floor > self.budget => {
                let least = floor.0.div_ceil(1 << 20);
                format!(
                    "The lowest budget that it can keep is {least} MiB, set by {op}. {prediction}"
                )
            }
            _ if self.has_moved() => prediction,
            _ => "Nothing had to move, so more memory would not make it faster.".to_owned(),
        }
    }
}

fn checkpointing(
    WithoutCheckpointing {
        share,
        gain,
        kept,
        paged,
    }: WithoutCheckpointing,
) -> String {
    let fate = match paged {
        None => "which fit".to_owned(),
        Some((bytes, speed)) => format!(
            "of which ebbtide would move {}, at a measured {:.1} GB/s",
            mib(bytes),
            speed / 1e9
        ),
    };
    format!(
        "The program's own gradient checkpointing takes {:.0}% of each forward and backward pass. \
         Turn it off to save about {:.0}% (predicted): it would then keep {} more of activations, {fate}.",
        100.0 * share,
        100.0 * gain,
        mib(kept),
    )
}
