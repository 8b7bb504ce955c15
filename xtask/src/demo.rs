//! `cargo xtask demo`

use std::ffi::OsString;

use anyhow::Result;

use crate::setup;
use crate::workspace::{Workspace, announce};

pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    setup::libtorch(workspace)?;
    announce("Building the demo (the first time, tch's C++ takes a few minutes)");
    let demo = workspace.build_executable("ebbtide", "--example=demo")?;
    announce("Running the demo");
    Ok(workspace.sh.cmd(demo).args(args).quiet().run()?)
}
