//! `cargo xtask sweep`

use std::ffi::OsString;

use anyhow::Result;
use xshell::cmd;

use crate::setup;
use crate::workspace::{Workspace, announce};

/// What the sweep's programs import. Torch's own samples need expecttest.
pub const PACKAGES: &[&str] = &["transformers", "peft", "expecttest"];

pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    setup::extension(workspace)?;
    setup::python_packages(workspace, PACKAGES)?;

    announce("Running each program with and without a session");
    let _in_tests = workspace.sh.push_dir("tests");
    Ok(cmd!(workspace.sh, "python -m sweep {args...}").run()?)
}
