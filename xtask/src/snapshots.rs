//! `cargo xtask snapshots`

use anyhow::Result;

use crate::setup;
use crate::workspace::{Workspace, announce};

const INSTA_VERSION: &str = "^1.43";

pub fn run(workspace: &Workspace) -> Result<()> {
    // insta alone can rewrite .snap files, but not the snapshots that stand in the source.
    setup::cargo_tool(workspace, "insta", INSTA_VERSION)?;

    let members = workspace.metadata.workspace_packages();
    let with_snapshots = members
        .iter()
        .filter(|member| {
            member
                .dependencies
                .iter()
                .any(|dependency| dependency.name == "insta")
        })
        .map(|member| format!("--package={}", member.name));

    announce("Rewriting snapshots");
    let accept = ["insta", "test", "--accept", "--unreferenced=delete"];
    workspace.cargo().args(accept).args(with_snapshots).run()?;
    eprintln!("Read `git diff` before you commit: every change was accepted.");
    Ok(())
}
