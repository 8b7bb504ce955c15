//! `ebbtide doctor` as cargo installs it. `tests/test_doctor.py` has the checks' other outcomes.

use std::process::Command;

use tempfile::TempDir;

/// The exit code, and the output with single spaces.
fn doctor(arguments: &[&str], compiler: &str) -> (i32, String) {
    let folder = TempDir::new().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_ebbtide"))
        .current_dir(&folder)
        .env("CXX", compiler)
        .args(arguments)
        .output()
        .unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    let text = String::from_utf8(output.stdout).unwrap();
    let words: Vec<_> = text.split_whitespace().collect();
    (output.status.code().unwrap(), words.join(" "))
}

#[test]
fn help_lists_it() {
    assert!(doctor(&["--help"], "").1.contains("doctor Check that"));
}

#[test]
fn it_says_what_it_cannot_check_and_checks_the_rest() {
    let (code, text) = doctor(&["doctor", "--spill-dir", "."], "env 'c++' -O1");
    assert_eq!(code, 0, "{text}");
    for part in [
        "skipped torch",
        "python -m ebbtide doctor",
        "ok compiler",
        "GB/s",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn every_failure_is_listed_with_its_remedy() {
    for (compiler, cause) in [
        ("absent++", "cannot run \"absent++\""),
        ("false", "false cannot compile C++20"),
        ("'c++", "CXX has an unclosed quote"),
    ] {
        let (code, text) = doctor(&["doctor", "--spill-dir", "missing"], compiler);
        assert_eq!(code, 1);
        for part in [
            &format!("FAILED compiler {cause}"),
            "set CXX to a C++20 compiler",
            "FAILED spill folder cannot use \"missing\"",
            "set spill_dir to a writable folder",
            "Failures: 2.",
        ] {
            assert!(text.contains(part), "{text}");
        }
    }
}
