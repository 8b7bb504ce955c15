//! Whether the shim's compiler runs, and knows C++20.

use std::io::{self, Write};
use std::process::{Command, Output, Stdio};

use super::{Finding, Verdict};

const REMEDY: &str = "install g++ 11 or later, or set CXX to a C++20 compiler";
const SAMPLE: &[u8] = b"#include <concepts>\nstatic_assert(std::integral<int>);\n";

/// With a shim that is compiled already, a bad compiler is only a warning.
pub(super) fn check(has_shim: bool) -> Finding {
    match (describe(), has_shim) {
        (Ok(description), _) => Verdict::Ok.because(description),
        (Err(cause), false) => Verdict::Failed.because(format!("{cause}; {REMEDY}")),
        (Err(cause), true) => Verdict::Warning.because(format!(
            "{cause}; before you upgrade torch or ebbtide, {REMEDY}"
        )),
    }
}

fn describe() -> Result<String, String> {
    let setting = std::env::var("CXX").unwrap_or_default();
    let words = shlex::split(&setting).ok_or(format!("CXX has an unclosed quote: {setting}"))?;
    let (program, flags) = words
        .split_first()
        .map_or(("c++", &[][..]), |(program, flags)| (program, flags));
    let run = |arguments: &[&str], input| {
        output_of(Command::new(program).args(flags).args(arguments), input)
            .map_err(|error| format!("cannot run {program:?} ({error})"))
    };
    let first_line = |bytes: &[u8]| {
        let text = String::from_utf8_lossy(bytes);
        text.lines().next().unwrap_or_default().to_owned()
    };

    let trial = run(&["-std=c++20", "-fsyntax-only", "-xc++", "-"], SAMPLE)?;
    match trial.status.success() {
        true => Ok(first_line(&run(&["--version"], b"")?.stdout)),
        false => Err(format!(
            "{program} cannot compile C++20, and said {:?}",
            first_line(&trial.stderr)
        )),
    }
}

/// `input` must fit in a pipe's buffer.
fn output_of(command: &mut Command, input: &[u8]) -> io::Result<Output> {
    let (reader, mut writer) = io::pipe()?;
    writer.write_all(input)?;
    drop(writer);
    command.stdin(Stdio::from(reader)).output()
}
