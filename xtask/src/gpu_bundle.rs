//! `cargo xtask gpu-bundle`

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use walkdir::WalkDir;
use xshell::{Shell, cmd};

use crate::setup;
use crate::workspace::{Workspace, announce};

const MIB: f64 = 1024.0 * 1024.0;
const LIMIT_MIB: f64 = 40.0;

const LEFT_OUT: [&str; 2] = ["__pycache__", "stand_in"];

/// The packages that have a tests/gpu.rs, and the names by which gpu/run.py starts them.
const RUST_TESTS: [(&str, &str); 2] = [("ebbtide", "tch"), ("ebbtide-tier-cuda", "tier")];

/// Writes the bundle and returns its folder.
pub fn run(workspace: &Workspace) -> Result<PathBuf> {
    let sh = &workspace.sh;
    setup::libtorch(workspace)?;
    setup::extension(workspace)?;

    announce("Packing the GPU tests");
    let bundle = PathBuf::from(workspace.metadata.target_directory.join("gpu-bundle"));
    sh.remove_path(&bundle)?;
    copy_sources(sh, "gpu", &bundle)?;
    copy_sources(sh, "python/ebbtide", &bundle.join("ebbtide"))?;
    copy_sources(sh, "tests/audit", &bundle.join("audit"))?;
    sh.copy_file("crates/libtorch/src/audited_ops.txt", &bundle)?;
    // The audit takes its samples from torch's own tests, which import this.
    setup::python_packages(workspace, &["expecttest"])?;
    let find = "import expecttest; print(expecttest.__path__[0])";
    let expecttest = cmd!(sh, "python -c {find}").read()?;
    copy_sources(sh, &expecttest, &bundle.join("expecttest"))?;
    let bin = sh.create_dir(bundle.join("bin"))?;
    for (package, name) in RUST_TESTS {
        let built = workspace.build_executable(package, "--test=gpu")?;
        cmd!(sh, "strip -o {bin}/{name} {built}").quiet().run()?;
    }

    let mib = size_in_bytes(&bundle)? as f64 / MIB;
    let folder = bundle.display();
    ensure!(
        mib < LIMIT_MIB,
        "{folder} takes {mib:.1} MiB, over the limit of {LIMIT_MIB}; `du -a` shows what grew"
    );
    eprintln!("Wrote {folder} ({mib:.1} MiB). Copy it to the GPU machine and start its run.py.");
    Ok(bundle)
}

fn copy_sources(sh: &Shell, from: &str, to: &Path) -> Result<()> {
    let from = sh.current_dir().join(from);
    let walk = WalkDir::new(&from).into_iter();
    for entry in walk.filter_entry(|entry| !LEFT_OUT.iter().any(|&name| entry.file_name() == name))
    {
        let entry = entry?;
        let copy = to.join(entry.path().strip_prefix(&from)?);
        if entry.file_type().is_dir() {
            sh.create_dir(copy)?;
        } else {
            sh.copy_file(entry.path(), copy)?;
        }
    }
    Ok(())
}

fn size_in_bytes(folder: &Path) -> Result<u64> {
    WalkDir::new(folder)
        .into_iter()
        .map(|entry| Ok(entry?.metadata()?.len()))
        .sum()
}
