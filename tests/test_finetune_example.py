"""The fine-tuning example, with the real distilgpt2."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune_distilgpt2.py"
TEXT = "The tide goes out at six.\nThe café opens when it is back.\n" * 20


def finetune(text_file, *options):
    """Return each step's loss as printed, peak and MiB moved."""
    size = ["--steps=3", "--batch-size=1", "--length=128", "--device=cpu"]
    command = [sys.executable, EXAMPLE, text_file, *size, *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()[1:4]]
    return [(loss, int(peak), int(moved)) for _, loss, peak, moved, _ in rows]


def test_a_budget_moves_bytes_and_leaves_the_losses_alone(tmp_path):
    unix, windows = tmp_path / "unix.txt", tmp_path / "windows.txt"
    unix.write_text(TEXT, encoding="utf-8")
    windows.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")

    roomy = finetune(unix, "--budget-mb=8192")
    tight = finetune(windows, "--budget-mb=100", "--save", tmp_path / "tuned")

    losses = [loss for loss, _, _ in tight]
    assert losses == [loss for loss, _, _ in roomy]
    assert float(losses[-1]) < float(losses[0])
    assert all(moved == 0 for _, _, moved in roomy)
    assert all(moved > 0 for _, _, moved in tight)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned.config.model_type == "gpt2"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file.*name a text file"),
        (b"", [], "is empty"),
        (b"\xef\xbb\xbf \r\n", [], "is empty"),
        (b"Too short.", [], "has 3 tokens.*smaller --length"),
        (TEXT.encode("cp1252"), [], "Cannot decode.*--encoding"),
        (TEXT.encode("utf-16"), [], "Cannot decode.*--encoding"),
        (TEXT.encode(), ["--encoding=klingon"], "unknown encoding: klingon"),
        (TEXT.encode("utf-16"), ["--encoding=utf-16", "--length=1024"], "tokens"),
        (TEXT.encode(), ["--budget-mb=-1"], "-1"),
    ],
    ids=[
        "missing",
        "empty",
        "blank",
        "short",
        "cp1252",
        "utf-16",
        "unknown encoding",
        "decoded but short",
        "negative budget",
    ],
)
def test_bad_input_gets_the_remedy(tmp_path, monkeypatch, content, options, message):
    text_file = tmp_path / "text.txt"
    if content is not None:
        text_file.write_bytes(content)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(text_file), *options])
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
