//! `ebbtide plan`, run as a user runs it.

mod support;

use std::{fs, io};

use ebbtide_ir::{Bytes, Limits, ResidencySchedule, check};
use insta::assert_snapshot;
use support::{TRACE, command, folder, refuse, succeed};

#[test]
fn the_report_labels_times_as_simulated() {
    assert_snapshot!(succeed(
        &folder(),
        "plan step.json --budget-mb 8 --link-gbps 2 --planner joint"
    ));
}

#[test]
fn json_has_the_figures_of_the_named_planner() {
    let line = "plan step.json --budget-mb 8 --link-gbps 4.194304 --planner greedy --json";
    let json: serde_json::Value = serde_json::from_str(&succeed(&folder(), line)).unwrap();
    for (key, expected) in [
        ("unmanaged_seconds", 0.005),
        ("step_seconds", 0.006),
        ("bound_seconds", 0.005),
        ("gap_seconds", 0.001),
    ] {
        assert!(
            (json[key].as_f64().unwrap() - expected).abs() < 1e-9,
            "{key}"
        );
    }
    assert_eq!(json["peak_bytes"], 8 << 20);
    assert_eq!(json["floor_bytes"], 8 << 20);
    assert_eq!(json["host_bytes"], 4 << 20);
}

#[test]
fn the_saved_schedule_passes_the_checker() {
    let folder = folder();
    succeed(&folder, "plan step.json --budget-mb 8 -o plan.json");
    let schedule = ResidencySchedule::load(folder.path().join("plan.json")).unwrap();
    let limits = Limits::new(Bytes::mib(8), 50e9);
    check(&TRACE.parse().unwrap(), schedule, &limits).unwrap();
}

#[test]
fn a_step_with_no_ops_has_an_empty_plan() {
    let folder = folder();
    let empty = r#"{"format": 1, "backward_from": 0, "storages": [], "ops": []}"#;
    fs::write(folder.path().join("empty.json"), empty).unwrap();
    for planner in ebbtide_planner::planner_names() {
        let report = succeed(
            &folder,
            &format!("plan empty.json --budget-mb 0 --planner {planner}"),
        );
        assert!(
            report.contains("0 ops") && !report.contains("NaN"),
            "{report}"
        );
    }
}

#[test]
fn refusals_name_the_value_and_the_remedy() {
    let folder = folder();
    fs::write(folder.path().join("cut.json"), r#"{"format": 1, "ops": ["#).unwrap();
    let lines = [
        "plan step.json --budget-mb -5",
        "plan step.json --budget-mb NaN",
        "plan step.json --budget-mb 4GB",
        "plan step.json --budget-mb 8 --host-mb -inf",
        "plan step.json --budget-mb 8 --link-gbps 0",
        "plan step.json --budget-mb 8 --link-gbps 1e-320 --planner overlap",
        "plan step.json --budget-mb 8 --planner best",
        "plan step.json --budget-mb 7.5",
        "plan step.json --budget-mb 8 --host-mb 1 --planner overlap",
        "plan missing.json --budget-mb 8",
        "plan cut.json --budget-mb 8",
        "plan step.json --budget-mb 8 -o missing/plan.json",
    ];
    assert_snapshot!(lines.map(|line| refuse(&folder, line)).join("\n"));
}

#[test]
fn a_closed_stdout_is_not_an_error() {
    for line in [
        "plan step.json --budget-mb 8",
        "plan step.json --budget-mb 8 --json",
        "--help",
    ] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let output = command(&folder(), line).stdout(writer).output().unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{output:?}"
        );
    }
}

#[test]
fn the_library_returns_its_exit_code_instead_of_exiting() {
    let run = |line: &str| ebbtide_cli::run(line.split(' ').map(Into::into));
    assert_eq!(run("python --version"), 0);
    assert_eq!(run("python plan"), 2);
}
