//! `cargo xtask test`

use anyhow::Result;
use xshell::{PushEnv, Shell, cmd};

use crate::workspace::{WITH_TCH, Workspace, announce};
use crate::{setup, sweep};

const NEXTEST_VERSION: &str = "0.9.143";

/// A third process gains nothing on two cores.
pub const SIDE_BY_SIDE: [&str; 2] = ["--numprocesses=2", "--dist=worksteal"];

/// While the result lives, torch's idle threads leave their cores to other tests.
pub fn share_cores(sh: &Shell) -> PushEnv<'_> {
    sh.push_env("OMP_WAIT_POLICY", "PASSIVE")
}

pub fn run(workspace: &Workspace) -> Result<()> {
    setup::libtorch(workspace)?;
    setup::python_packages(
        workspace,
        &[
            "pytest",
            "pytest-xdist",
            "psutil",
            "matplotlib",
            "playwright",
        ],
    )?;
    setup::python_packages(workspace, sweep::PACKAGES)?;
    setup::python_packages(workspace, &["accelerate", "lightning", "pytorch-lightning"])?;
    setup::cargo_tool(workspace, "nextest", NEXTEST_VERSION)?;
    // A snapshot that differs is a failure, whatever the caller's environment says.
    let _strict = [
        workspace.sh.push_env("INSTA_UPDATE", "no"),
        workspace.sh.push_env("INSTA_FORCE_PASS", "0"),
    ];

    let _sharing = share_cores(&workspace.sh);
    announce("Rust tests and snapshots (the first time, tch's C++ takes a few minutes)");
    workspace
        .cargo()
        .args(["nextest", "run"])
        .args(WITH_TCH)
        .run()?;
    announce("Doctests");
    workspace
        .cargo()
        .args(["test", "--doc"])
        .args(WITH_TCH)
        .run()?;

    setup::extension(workspace)?;
    announce("Python tests");
    Ok(cmd!(workspace.sh, "python -m pytest tests {SIDE_BY_SIDE...}").run()?)
}
