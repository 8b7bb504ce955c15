//! The `ebbtide` command, as a library so that the Python package can offer it too.

mod args;
mod report;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::Parser;
use ebbtide_ir::{FileError, Trace};
use ebbtide_planner::{PlanError, UnknownPlanner, plan, planner_by_name};

use crate::args::{Command, PlanArgs};
use crate::report::Report;

/// Runs a command line, whose first word is the program's name, and returns its exit code.
///
/// The code is 0 for success, 2 for bad arguments and 1 for any other failure.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    // A message that cannot be printed has nowhere else to go; the exit code still tells.
    match Command::try_parse_from(args) {
        Ok(Command::Plan(args)) => match run_plan(&args) {
            Ok(()) => 0,
            Err(failure) => {
                let _ = writeln!(io::stderr(), "error: {failure}");
                1
            }
        },
        Err(usage) => {
            let _ = usage.print();
            if usage.use_stderr() { 2 } else { 0 }
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("cannot read {}: {error}", path.display())]
    Content { path: PathBuf, error: FileError },
    #[error("cannot read {0}")]
    Read(FileError),
    #[error("cannot write {0}")]
    Write(FileError),
    #[error("cannot print the report: {0}")]
    Print(io::Error),
    #[error(transparent)]
    Planner(#[from] UnknownPlanner),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error("the simulated time overflows; check the ops' seconds and --link-gbps")]
    Overflow,
}

fn run_plan(args: &PlanArgs) -> Result<(), Failure> {
    let trace = Trace::load(&args.trace).map_err(|error| match error {
        // This one names the file itself.
        FileError::Io { .. } => Failure::Read(error),
        _ => Failure::Content {
            path: args.trace.clone(),
            error,
        },
    })?;
    let limits = args.limits();
    let plan = plan(&*planner_by_name(&args.planner)?, &trace, &limits)?;
    let report = Report::new(&args.planner, &trace, &plan, &limits).ok_or(Failure::Overflow)?;
    if let Some(path) = &args.output {
        plan.schedule().save(path).map_err(Failure::Write)?;
    }
    match report.print(args.json, &mut io::stdout().lock()) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed.map_err(Failure::Print),
    }
}
