//! The Python package, installed in each of the ways that it is offered.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use super::publish_repository;
use super::user::User;
use crate::setup::{self, site_packages};
use crate::test::{SIDE_BY_SIDE, share_cores};
use crate::workspace::{Workspace, announce, only_file};
use crate::{sweep, torch_releases, wheel};

const README_SAMPLE: &str = "tests/test_readme.py::test_the_samples_run[README.md]";
/// It fails if it finds a compiler.
const FROM_THE_WHEEL: &str = "tests/programs/from_the_wheel.py";
const WHEEL_COMMAND: &str = "pip install target/wheels/";

/// What leans hardest on torch's internals, and is quick.
const WITH_NEWEST_TORCH: &[&str] = &[
    "tests/test_audit.py",
    "tests/test_cases.py",
    "tests/manual",
    "tests/run/test_steps.py",
    "tests/state/test_optimizers.py",
    "tests/test_autograd.py",
    "tests/test_functions.py",
    "tests/test_gate.py",
    "tests/test_parking.py::test_any_use_of_a_parked_tensor_is_right",
    "tests/test_rerun_checks.py",
    "tests/test_rerun_draws.py::test_the_default_generator_never_changes_during_reruns",
    "tests/test_rerun_escapes.py::test_a_write_that_starts_late",
    "tests/test_rerun_writes.py",
    "tests/test_reruns.py::test_reruns_and_offloads_mix",
    "tests/test_saved_tensors.py",
    "tests/test_session.py",
    "tests/test_shim.py",
    "tests/test_unaudited.py",
];

pub fn check_wheel(workspace: &Workspace, scratch: &Path) -> Result<()> {
    let sh = &workspace.sh;
    let pinned = pinned_packages(workspace, scratch)?;
    let newest = site_packages(sh, &setup::newest_venv(workspace))?;
    wheel::run(workspace, false)?;
    let readme = sh.read_file("README.md")?;
    let install = (readme.lines())
        .find(|line| line.starts_with(WHEEL_COMMAND))
        .with_context(|| format!("no line of README.md starts with `{WHEEL_COMMAND}`"))?;

    let train = |release: &str, folders: &[&Path]| {
        announce(&format!("The wheel, with torch {release} and no compiler"));
        let user = User::new(sh, scratch, folders)?;
        let torch = user.torch()?;
        ensure!(
            torch.starts_with(release),
            "expected torch {release}, but found {torch}"
        );
        let _hidden = user.hide_compilers();
        user.install(install)?;
        user.python().arg(FROM_THE_WHEEL).run()?;
        user.test(&[README_SAMPLE])?;
        Ok(user)
    };
    train(torch_releases::oldest(), &[&pinned])?;
    let user = train(torch_releases::newest(), &[&newest, &pinned])?;
    let _quickly = [sh.push_env("EBBTIDE_ONE_SETTING", "1"), share_cores(sh)];
    // Some of these compile code of their own.
    user.test(&[&SIDE_BY_SIDE, WITH_NEWEST_TORCH].concat())
}

pub fn check_sources(workspace: &Workspace, scratch: &Path) -> Result<()> {
    let sh = &workspace.sh;
    let pinned = pinned_packages(workspace, scratch)?;
    let url = format!("git+{}", publish_repository(sh, scratch)?);
    cmd!(sh, "maturin sdist --out {scratch}/dist").run()?;
    let sdist = only_file(sh, &scratch.join("dist"))?;

    // The wheel tries the release profile.
    let builds = workspace.metadata.target_directory.join("source-installs");
    let _quickly = [
        sh.push_env("CARGO_TARGET_DIR", builds),
        sh.push_env("MATURIN_PEP517_ARGS", "--profile dev"),
        sh.push_env("CARGO_PROFILE_DEV_DEBUG", "false"),
        sh.push_env("CARGO_INCREMENTAL", "0"),
    ];
    // A clone's files are new, so cargo compiles them. The sdist has the same files with old times,
    // so cargo reuses most of that build, but not a crate from which a file is missing.
    for source in [url, sdist.display().to_string()] {
        announce(&format!("Installing {source}"));
        let user = User::new(sh, scratch, &[&pinned])?;
        user.install(&format!("pip install --upgrade '{source}'"))?;
        user.test(&[README_SAMPLE])?;
    }
    Ok(())
}

/// A folder of links to everything in target/venv but ebbtide.
fn pinned_packages(workspace: &Workspace, scratch: &Path) -> Result<PathBuf> {
    let Workspace { sh, venv, .. } = workspace;
    setup::libtorch(workspace)?;
    setup::python_packages(workspace, &["maturin", "pytest", "pytest-xdist", "psutil"])?;
    setup::python_packages(workspace, sweep::PACKAGES)?;
    setup::python_packages(workspace, &["accelerate", "lightning"])?;

    let links = sh.create_dir(scratch.join("pinned"))?;
    for entry in site_packages(sh, venv)?.read_dir()? {
        let entry = entry?;
        if !entry.file_name().to_string_lossy().contains("ebbtide") {
            symlink(entry.path(), links.join(entry.file_name()))?;
        }
    }
    Ok(links)
}
