//! `cargo xtask plot`

use std::ffi::OsString;

use anyhow::Result;
use xshell::cmd;

use crate::setup;
use crate::workspace::{Workspace, announce};

pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    setup::extension(workspace)?;
    setup::python_packages(workspace, &["transformers", "matplotlib"])?;

    announce("Measuring for about ten minutes; keep the machine otherwise idle");
    Ok(cmd!(workspace.sh, "python benchmarks/frontier.py {args...}").run()?)
}
