//! `cargo xtask gpu-test`

use std::ffi::OsString;

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::test::{SIDE_BY_SIDE, share_cores};
use crate::workspace::{Workspace, announce, succeeds};
use crate::{gpu_bundle, setup};

pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let sh = &workspace.sh;
    if let [flag, rest @ ..] = args
        && flag == "--stand-in"
    {
        return on_the_stand_in(workspace, rest);
    }
    setup::libtorch(workspace)?;
    let sees_a_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())";
    ensure!(
        succeeds(cmd!(sh, "python -c {sees_a_gpu}")),
        "torch sees no CUDA GPU here, so no GPU test ran; `cargo xtask gpu-bundle` packs them \
         for a machine that has one, and `gpu-test --stand-in` needs none"
    );

    let bundle = gpu_bundle::run(workspace)?;
    announce("GPU tests");
    Ok(cmd!(sh, "python {bundle}/run.py {args...}").run()?)
}

/// Runs libtorch, the shim and the CUDA tier together on the stand-in for CUDA. `args` are pytest's.
pub fn on_the_stand_in(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let sh = &workspace.sh;
    setup::libtorch(workspace)?;
    setup::python_packages(workspace, &["pytest", "pytest-xdist", "transformers"])?;
    setup::extension(workspace)?;
    announce("The CUDA path on the stand-in (the first time, its C++ takes about 30 s)");
    cmd!(sh, "cargo build --package ebbtide-cuda-stand-in").run()?;
    let _sharing = share_cores(sh);
    let tests = cmd!(sh, "python -m pytest gpu/stand_in {SIDE_BY_SIDE...}");
    Ok(tests.args(args).run()?)
}
