//! `cargo xtask bench`

use std::ffi::OsString;

use anyhow::Result;
use xshell::cmd;

use crate::setup;
use crate::workspace::{Workspace, announce};

pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    setup::extension(workspace)?;
    setup::python_packages(workspace, &["transformers"])?;

    let names_a_workload = args
        .first()
        .is_some_and(|arg| !arg.to_string_lossy().starts_with('-'));
    let script = if names_a_workload {
        "yardstick"
    } else {
        "targets"
    };
    announce("Measuring; the times mean little unless the machine is otherwise idle");
    Ok(cmd!(workspace.sh, "python benchmarks/{script}.py {args...}").run()?)
}
