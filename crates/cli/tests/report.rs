//! `ebbtide report`, run as a user runs it. `tests/test_report_page.py` opens its pages.

mod support;

use std::fs;
use std::os::unix::fs::symlink;

use insta::assert_snapshot;
use support::{folder, refuse, succeed};

#[test]
fn the_page_has_the_figures_of_the_named_planner() {
    let folder = folder();
    let line = "report step.json --budget-mb 8 --link-gbps 4.194304 --planner greedy -o page.html";
    assert_eq!(succeed(&folder, line), "");
    let page = fs::read_to_string(folder.path().join("page.html")).unwrap();
    for text in [
        "step.json, planned by greedy",
        "67% of 12 MiB unmanaged",
        "+20.0%; lower bound +0.0%",
        "host peak 4 MiB",
        "set by op1 (gelu)",
    ] {
        assert!(page.contains(text), "{text}");
    }
}

#[test]
fn a_refusal_names_the_remedy_and_keeps_the_old_page() {
    let folder = folder();
    let page = folder.path().join("page.html");
    fs::write(&page, "old").unwrap();
    let lines = [
        "report step.json --budget-mb 8",
        "report step.json --budget-mb 7.5 -o page.html",
        "report step.json --budget-mb 8 --host-mb 1 --planner overlap -o page.html",
        "report step.json --budget-mb 8 --link-gbps 1e-320 --planner overlap -o page.html",
        "report missing.json --budget-mb 8 -o page.html",
        "report step.json --budget-mb 8 -o missing/page.html",
        "report step.json --budget-mb 8 -o .",
    ];
    assert_snapshot!(lines.map(|line| refuse(&folder, line)).join("\n"));
    assert_eq!(fs::read_to_string(page).unwrap(), "old");
}

#[test]
fn no_name_for_the_trace_is_taken_as_the_output() {
    let folder = folder();
    let trace = folder.path().join("step.json");
    let before = fs::read(&trace).unwrap();
    symlink(&trace, folder.path().join("soft.html")).unwrap();
    fs::hard_link(&trace, folder.path().join("hard.html")).unwrap();
    for verb in ["plan", "report"] {
        for name in ["step.json", "./step.json", "soft.html", "hard.html"] {
            let message = refuse(
                &folder,
                &format!("{verb} step.json --budget-mb 8 -o {name}"),
            );
            assert!(
                message.contains("is the trace itself; give -o another name"),
                "{message}"
            );
        }
    }
    assert_eq!(fs::read(trace).unwrap(), before);
}
