//! The `ebbtide` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    ebbtide_cli::run(std::env::args_os()).into()
}
