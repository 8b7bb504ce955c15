//! The `ebbtide` command, as a library so that the Python package can offer it too.

mod args;
mod doctor;
mod figures;
mod planning;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;

use crate::args::Command;
#[doc(hidden)]
pub use crate::doctor::{Finding, TorchChecks, Verdict};

/// Runs a command line, whose first word is the program's name, and returns its exit code.
///
/// The code is 0 for success, 2 for bad arguments and 1 for any other failure.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    run_with(args, &doctor::WithoutPython)
}

/// [`run`], for the Python package, which can look at torch.
#[doc(hidden)]
pub fn run_with(args: impl IntoIterator<Item = OsString>, torch: &dyn TorchChecks) -> u8 {
    // A message that cannot be printed has nowhere else to go; the exit code still tells.
    let outcome = match Command::try_parse_from(args) {
        Ok(Command::Plan(args)) => planning::run_plan(&args),
        Ok(Command::Report(args)) => planning::run_report(&args),
        Ok(Command::Doctor(args)) => return doctor::run(&args, torch),
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    match outcome {
        Ok(()) => 0,
        Err(failure) => {
            let _ = writeln!(io::stderr(), "error: {failure}");
            1
        }
    }
}
