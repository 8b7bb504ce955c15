//! The crates, as a registry and docs.rs would get them.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use cargo_metadata::Package;
use xshell::cmd;

use crate::workspace::{Workspace, announce};

const REQUIRED_FILES: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "README.md"];

pub fn check(workspace: &Workspace, scratch: &Path) -> Result<()> {
    let mut crates = workspace.metadata.workspace_packages();
    crates.retain(|member| member.publish.as_ref().is_none_or(|to| !to.is_empty()));

    announce("Packaging the crates");
    // Cargo would verify only the libraries, against siblings that it caches by version.
    let selection = crates.iter().map(|it| format!("--package={}", it.name));
    cmd!(
        workspace.sh,
        "cargo package --quiet --locked --allow-dirty --no-verify {selection...}"
    )
    .run()?;
    unpack(workspace, &crates, scratch)?;

    announce("Building each packaged crate alone, and its docs with no libtorch");
    let _outside = workspace.sh.push_dir(scratch);
    for package in crates {
        let cargo = |verb| {
            let cargo = workspace.cargo().env("DOCS_RS", "1");
            cargo.args([verb, "--quiet", "--package", &package.name])
        };
        cargo("check").arg("--all-targets").run()?;
        cargo("doc")
            .arg("--no-deps")
            .args(docs_rs_features(package).map(|name| format!("--features={name}")))
            .env("RUSTDOCFLAGS", "--deny=warnings")
            .run()?;
    }
    Ok(())
}

/// Makes `scratch` a workspace of the packaged crates, in which they stand in for the registry's.
fn unpack(workspace: &Workspace, crates: &[&Package], scratch: &Path) -> Result<()> {
    let Workspace { sh, metadata, .. } = workspace;
    // With the checkout's profile and lock file, its builds of the dependencies serve here too.
    let mut manifest = String::from(
        "[workspace]\nresolver = '3'\nmembers = ['*']\n\
         [profile.dev]\ndebug = 'line-tables-only'\n\
         [patch.crates-io]\n",
    );
    sh.copy_file("Cargo.lock", scratch)?;
    for package in crates {
        let folder = format!("{}-{}", package.name, package.version);
        let archives = metadata.target_directory.join("package");
        // The archive's own times never change, so cargo would take an earlier build for fresh.
        cmd!(sh, "tar --touch -xf {archives}/{folder}.crate -C {scratch}")
            .quiet()
            .run()?;
        check_contents(package, &scratch.join(&folder))?;
        writeln!(manifest, "{} = {{ path = '{folder}' }}", package.name)?;
    }
    Ok(sh.write_file(scratch.join("Cargo.toml"), manifest)?)
}

fn check_contents(package: &Package, folder: &Path) -> Result<()> {
    let manifest = &package.manifest_path;
    ensure!(
        package.description.is_some() && package.license.is_some(),
        "{manifest} needs a description and a license, or `publish = false`"
    );
    for file in REQUIRED_FILES {
        ensure!(
            folder.join(file).is_file(),
            "the package of {manifest} has no {file}; link the licences into its folder, and \
             inherit the workspace's [package] keys, as the other crates do"
        );
    }
    ensure!(
        !folder.join("tests").exists(),
        "the package of {manifest} has integration tests, which may need the repository; set \
         `exclude.workspace = true`"
    );
    Ok(())
}

fn docs_rs_features(package: &Package) -> impl Iterator<Item = &str> {
    let features = package.metadata["docs"]["rs"]["features"].as_array();
    features.into_iter().flatten().filter_map(|it| it.as_str())
}
