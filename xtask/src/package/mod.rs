//! `cargo xtask package`: tries the packages as their users get them, outside the checkout.

mod crates;
mod python;
mod tch_project;

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::workspace::Workspace;

#[derive(Clone, Copy, ValueEnum)]
pub enum Part {
    /// Package each publishable crate, and build its docs as docs.rs does
    Crates,
    /// Install one wheel beside the oldest torch and the newest, and test it with each
    Wheel,
    /// Install from an sdist and from a git URL
    Source,
    /// Start a tch project from the README, which compiles tch's C++ again
    Tch,
}

pub const IN_CI: &[Part] = &[Part::Crates, Part::Wheel, Part::Source];

pub fn run(workspace: &Workspace, parts: &[Part]) -> Result<()> {
    for part in parts {
        let scratch = workspace.sh.create_temp_dir()?;
        let check = match part {
            Part::Crates => crates::check,
            Part::Wheel => python::check_wheel,
            Part::Source => python::check_sources,
            Part::Tch => tch_project::check,
        };
        check(workspace, scratch.path())?;
    }
    Ok(())
}

/// Commits the checkout as it is now to a new repository in `scratch`, and returns its URL.
fn publish_repository(sh: &Shell, scratch: &Path) -> Result<String> {
    // The user's hooks and signing key are not for this commit.
    let _defaults = sh.push_env("GIT_CONFIG_GLOBAL", "/dev/null");
    let repository = scratch.join("ebbtide.git");
    cmd!(sh, "git init --quiet --bare {repository}").run()?;
    let git = || cmd!(sh, "git --git-dir={repository} --work-tree=.");
    git().args(["add", "--all"]).run()?;
    git()
        .args(["-c", "user.name=xtask", "-c", "user.email="])
        .args(["commit", "--quiet", "--message=The checkout"])
        .run()?;
    Ok(format!("file://{}", repository.display()))
}
