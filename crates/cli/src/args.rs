//! The command line, validated.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Args, Parser};
use ebbtide_ir::{Bytes, Limits};
use ebbtide_planner::{DEFAULT_PLANNER, planner_names};

/// Train a model that does not fit in memory, with the same bits.
#[derive(Parser)]
#[command(name = "ebbtide", bin_name = "ebbtide", version)]
pub(crate) enum Command {
    /// Run a Python program, unedited, within a memory limit
    ///
    /// It runs as `python` would run it. ebbtide finds its training steps, and moves tensors out of
    /// memory if they do not fit. The results have the same bits.
    #[command(override_usage = "ebbtide run [OPTIONS] SCRIPT|-m MODULE [ARGS]...")]
    Run(Launch),
    /// Plan a saved trace for a budget, and simulate the step
    Plan(PlanArgs),
    /// Plan a saved trace for a budget, and draw the step as an HTML page
    Report(ReportArgs),
    /// Check that this machine can run ebbtide
    ///
    /// Exits with 1 if a check fails. A warning, or having no GPU, is not a failure.
    Doctor(DoctorArgs),
}

/// A program for the Python package to run, and its settings.
#[derive(Args)]
pub struct Launch {
    /// The most that each process may keep on its device, such as 22GiB or 90% [default: what is free]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub max_memory: Option<String>,

    /// At exit, write an HTML page that shows where the memory and the time went
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,

    /// The folder for what is moved to disk [default: the temporary folder, if that is on a disk]
    #[arg(long, value_name = "FOLDER")]
    pub spill_dir: Option<PathBuf>,

    /// Whose memory to limit: cpu, cuda or cuda:N [default: the device that the model is on]
    #[arg(long, value_name = "DEVICE")]
    pub device: Option<String>,

    /// What you would give to `python`: a script, or -m and a module, and then its arguments
    #[arg(value_name = "SCRIPT", required = true)]
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pub program: Vec<OsString>,
}

// Numbers allow a leading hyphen so that `-5` is refused as a value, not as an unknown flag.
#[derive(Args)]
pub(crate) struct Planning {
    /// A .json or .json.gz file, as `session.save_trace` writes
    pub trace: PathBuf,

    /// The most that may be on the device, in MiB
    #[arg(long, value_name = "N", value_parser = mebibytes, allow_hyphen_values = true)]
    budget_mb: Bytes,

    /// The link's speed each way, in gigabytes (10^9 bytes) a second
    #[arg(long, value_name = "X", value_parser = speed, allow_hyphen_values = true)]
    #[arg(default_value_t = 50.0)]
    link_gbps: f64,

    /// The most that may be off the device, in MiB [default: no cap]
    #[arg(long, value_name = "N", value_parser = mebibytes, allow_hyphen_values = true)]
    host_mb: Option<Bytes>,

    /// Plan for a disk, which writing wears: `joint` gives up to 2% of the time to write less
    #[arg(long)]
    disk: bool,

    /// The planner to use
    #[arg(long, value_name = "NAME", default_value = DEFAULT_PLANNER)]
    #[arg(value_parser = PossibleValuesParser::new(planner_names()))]
    pub planner: String,
}

#[derive(Args)]
pub(crate) struct PlanArgs {
    #[command(flatten)]
    pub planning: Planning,

    /// Print the figures as JSON
    #[arg(long)]
    pub json: bool,

    /// Save the schedule, as .json or .json.gz
    #[arg(short, long, value_name = "SCHEDULE.json")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct ReportArgs {
    #[command(flatten)]
    pub planning: Planning,

    /// Where to write the page
    #[arg(short, long, value_name = "PAGE.html")]
    pub output: PathBuf,
}

#[derive(Args)]
pub(crate) struct DoctorArgs {
    /// The folder that you give as `spill_dir` [default: the one that a session would choose]
    #[arg(long, value_name = "FOLDER")]
    pub spill_dir: Option<PathBuf>,
}

impl Planning {
    pub fn limits(&self) -> Limits {
        Limits::new(self.budget_mb, self.link_gbps * 1e9)
            .with_host_cap(self.host_mb)
            .with_wear(self.disk)
    }
}

fn mebibytes(text: &str) -> Result<Bytes, &'static str> {
    (text.parse().ok().and_then(Bytes::from_mib))
        .ok_or("give a finite number of MiB that is not negative, such as 4096")
}

fn speed(text: &str) -> Result<f64, &'static str> {
    (text.parse().ok())
        .filter(|gbps: &f64| gbps.is_finite() && *gbps > 0.0)
        .ok_or("give a finite number of GB/s above zero, such as 25")
}
