//! `cargo xtask gpu-test`

use std::ffi::OsString;

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::workspace::{Workspace, announce, succeeds};
use crate::{gpu_bundle, setup};

pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let sh = &workspace.sh;
    setup::libtorch(workspace)?;
    let sees_a_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())";
    ensure!(
        succeeds(cmd!(sh, "python -c {sees_a_gpu}")),
        "torch sees no CUDA GPU here, so no GPU test ran; `cargo xtask gpu-bundle` packs them \
         for a machine that has one"
    );

    let bundle = gpu_bundle::run(workspace)?;
    announce("GPU tests");
    Ok(cmd!(sh, "python {bundle}/run.py {args...}").run()?)
}
