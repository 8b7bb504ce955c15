//! `ebbtide plan` and `ebbtide report`, which both start by planning a saved trace.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ebbtide_ir::{FileError, Limits, Plan, Trace};
use ebbtide_planner::{PlanError, Planner, UnknownPlanner, plan, planner_by_name, simulate};
use ebbtide_report::Page;

use crate::args::{PlanArgs, Planning, ReportArgs};
use crate::figures::Figures;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("cannot read {}: {error}", path.display())]
    Content { path: PathBuf, error: FileError },
    #[error("cannot read {0}")]
    Read(FileError),
    #[error("cannot write {0}")]
    Write(FileError),
    #[error("{} is the trace itself; give -o another name", .0.display())]
    OutputIsTrace(PathBuf),
    #[error("cannot print the figures: {0}")]
    Print(io::Error),
    #[error(transparent)]
    Planner(#[from] UnknownPlanner),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error("the simulated time overflows; check the ops' seconds and --link-gbps")]
    Overflow,
}

pub(crate) fn run_plan(args: &PlanArgs) -> Result<(), Failure> {
    let made = Planned::new(&args.planning, args.output.as_deref())?;
    if let Some(path) = &args.output {
        made.plan.schedule().save(path).map_err(Failure::Write)?;
    }
    let figures = Figures::new(
        &args.planning.planner,
        &made.trace,
        &made.plan,
        &made.limits,
    );
    match figures.print(args.json, &mut io::stdout().lock()) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed.map_err(Failure::Print),
    }
}

pub(crate) fn run_report(ReportArgs { planning, output }: &ReportArgs) -> Result<(), Failure> {
    let made = Planned::new(planning, Some(output))?;
    // Pages get passed around, so the folder is left out.
    let file = planning.trace.file_name().unwrap_or_default().display();
    let title = format!("{file}, planned by {}", planning.planner);
    Page::new(
        &title,
        &made.trace,
        &made.plan,
        &made.limits,
        &*made.planner,
    )
    .save(output)
    .map_err(Failure::Write)?;
    let _ = writeln!(io::stderr(), "Wrote {}", output.display());
    Ok(())
}

struct Planned {
    trace: Trace,
    limits: Limits,
    planner: Arc<dyn Planner>,
    plan: Plan,
}

impl Planned {
    fn new(args: &Planning, output: Option<&Path>) -> Result<Self, Failure> {
        if let Some(output) = output.filter(|output| is_same_file(output, &args.trace)) {
            return Err(Failure::OutputIsTrace(output.to_owned()));
        }
        let trace = Trace::load(&args.trace).map_err(|error| match error {
            // This one names the file itself.
            FileError::Io { .. } => Failure::Read(error),
            _ => Failure::Content {
                path: args.trace.clone(),
                error,
            },
        })?;
        let (limits, planner) = (args.limits(), planner_by_name(&args.planner)?);
        let plan = plan(&*planner, &trace, &limits)?;
        if !simulate(&trace, &plan, &limits).step_seconds.is_finite() {
            return Err(Failure::Overflow);
        }
        Ok(Self {
            trace,
            limits,
            planner,
            plan,
        })
    }
}

/// It opens neither, since opening a pipe can block.
fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path| {
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some((file.dev(), file.ino()))
    };
    identity(a).is_some_and(|a| identity(b) == Some(a))
}
