//! Runs the command in a folder that holds a small trace.

use std::process::{Command, Output};

use ebbtide_ir::Trace;
use tempfile::TempDir;

pub const TRACE: &str = "+s0 @.001; s0 +s1 @.001 =gelu; s1 +s2 @.001 | s2 @.001; s0 @.001";

/// A folder that holds `TRACE` as `step.json`.
pub fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    let trace: Trace = TRACE.parse().unwrap();
    trace.save(folder.path().join("step.json")).unwrap();
    folder
}

pub fn command(folder: &TempDir, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ebbtide"));
    command.current_dir(folder).args(line.split_whitespace());
    command
}

pub fn succeed(folder: &TempDir, line: &str) -> String {
    let output = command(folder, line).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The exit code and the message, less clap's pointer to `--help`.
pub fn refuse(folder: &TempDir, line: &str) -> String {
    let Output {
        status,
        stdout,
        stderr,
    } = command(folder, line).output().unwrap();
    assert!(stdout.is_empty());
    let message = String::from_utf8(stderr).unwrap();
    let message = message.split("\n\n").next().unwrap().trim_end();
    format!("$ {line}\n[{}] {message}\n", status.code().unwrap())
}
