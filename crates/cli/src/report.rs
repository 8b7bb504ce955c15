//! What `ebbtide plan` prints.

use std::io::{self, Write};

use ebbtide_ir::{Bytes, Limits, Plan, Trace};
use ebbtide_planner::{offload_bound, simulate};
use serde::Serialize;

/// A plan's figures. Those that are serialized are the keys of `--json`.
#[derive(Serialize)]
pub(crate) struct Report<'a> {
    planner: &'a str,
    unmanaged_seconds: f64,
    step_seconds: f64,
    bound_seconds: f64,
    unmanaged_peak_bytes: Bytes,
    floor_bytes: Bytes,
    peak_bytes: Bytes,
    host_bytes: Bytes,
    offloaded_bytes: Bytes,
    #[serde(skip)]
    trace: &'a Trace,
    #[serde(skip)]
    limits: &'a Limits,
}

impl<'a> Report<'a> {
    /// `None` if the step's time is too large for a number.
    pub fn new(
        planner: &'a str,
        trace: &'a Trace,
        plan: &Plan,
        limits: &'a Limits,
    ) -> Option<Self> {
        let run = simulate(trace, plan, limits);
        run.step_seconds.is_finite().then(|| Self {
            planner,
            unmanaged_seconds: trace.unmanaged_seconds(),
            step_seconds: run.step_seconds,
            bound_seconds: offload_bound(trace, limits),
            unmanaged_peak_bytes: trace.unmanaged_peak(),
            floor_bytes: trace.floor().map_or(Bytes::ZERO, |floor| floor.bytes),
            peak_bytes: plan.peak_bytes(),
            host_bytes: plan.host_bytes(),
            offloaded_bytes: run.offloaded_bytes,
            trace,
            limits,
        })
    }

    pub fn print(&self, as_json: bool, out: &mut impl Write) -> io::Result<()> {
        if as_json {
            serde_json::to_writer_pretty(&mut *out, self)?;
            writeln!(out)?;
        } else {
            self.print_memory(out)?;
            self.print_times(out)?;
        }
        out.flush()
    }

    fn print_memory(&self, out: &mut impl Write) -> io::Result<()> {
        let (ops, budget) = (self.trace.ops(), self.limits.budget);
        let planner = self.planner;
        writeln!(out, "Plan by {planner}: {} ops, budget {budget}", ops.len())?;
        let mut row = |label, bytes, note| writeln!(out, "  {label:<16}{bytes:>12}{note}");
        row("unmanaged peak", self.unmanaged_peak_bytes, "")?;
        row("planned peak", self.peak_bytes, "")?;
        let set_by = self.trace.floor().map_or(String::new(), |floor| {
            format!("  set by {} ({})", floor.op, ops[floor.op.index()].name)
        });
        row("floor", self.floor_bytes, &set_by)?;
        row("offloaded", self.offloaded_bytes, "")?;
        row("host peak", self.host_bytes, "")
    }

    fn print_times(&self, out: &mut impl Write) -> io::Result<()> {
        let gbps = self.limits.link_bytes_per_second / 1e9;
        writeln!(out, "Simulated step time, at {gbps} GB/s each way")?;
        for (label, seconds) in [
            ("unmanaged", self.unmanaged_seconds),
            ("planned", self.step_seconds),
            ("offload bound", self.bound_seconds),
        ] {
            write!(out, "  {label:<16}{:>9.3} ms", seconds * 1e3)?;
            let added = seconds / self.unmanaged_seconds - 1.0;
            if added > 0.0 && added.is_finite() {
                write!(out, "  +{:.1}%", added * 100.0)?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}
