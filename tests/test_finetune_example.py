"""The fine-tuning example, with the real distilgpt2."""

import runpy
import sys
from pathlib import Path

import pytest
import transformers
import warm

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune_distilgpt2.py"
TEXT = "The tide goes out at six.\nThe café opens when it is back.\n" * 20


def finetune(text_file, *options):
    """Return each step's loss as printed, and the MiB moved."""
    size = ["--steps=2", "--batch-size=1", "--length=256", "--device=cpu"]
    result = warm.python(EXAMPLE, text_file, *size, *options)
    rows = [line.split() for line in result.stdout.splitlines()[1:3]]
    return [(loss, int(moved)) for _, loss, _, moved, _ in rows]


def loss_on_text(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.encode(TEXT, return_tensors="pt")[:, :64]
    return model(input_ids=tokens, labels=tokens).loss.item()


def test_a_budget_moves_bytes_and_leaves_the_losses_alone(tmp_path):
    unix, windows = tmp_path / "unix.txt", tmp_path / "windows.txt"
    unix.write_text(TEXT, encoding="utf-8")
    windows.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")

    roomy = finetune(unix, "--budget-mb=8192")
    tight = finetune(windows, "--budget-mb=256", "--save", tmp_path / "tuned")

    assert [loss for loss, _ in tight] == [loss for loss, _ in roomy]
    assert [moved > 0 for _, moved in tight] == [True, True]
    assert [moved for _, moved in roomy] == [0, 0]
    assert loss_on_text(tmp_path / "tuned") < loss_on_text("distilbert/distilgpt2")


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
        (TEXT.encode(), ["--max-memory=2,5GB"], "a comma can mark"),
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
        "unreadable size",
    ],
)
def test_bad_input_gets_the_remedy(tmp_path, monkeypatch, content, options, message):
    text_file = tmp_path / "text.txt"
    if content is not None:
        text_file.write_bytes(content)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(text_file), *options])
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
