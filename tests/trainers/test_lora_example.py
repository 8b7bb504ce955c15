"""The LoRA example, with the real distilgpt2."""

import importlib
import sys

import peft
import pytest
import transformers
from support import ROOT

SENTENCE = "The tide goes out at six, and the café opens when it is back. "
TEXT = "\n\n".join(SENTENCE * count for count in (4, 5, 6))


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("finetune_lora")


@pytest.fixture
def finetune(example, tmp_path, monkeypatch, capsys):
    def run(content, *options):
        """Return the printed table's columns, from the loss on."""
        (file := tmp_path / "text.txt").write_bytes(content)
        size = ["--steps=3", "--batch-size=1", "--device=cpu"]
        monkeypatch.setattr(sys, "argv", ["finetune", str(file), *size, *options])
        example.main()
        rows = capsys.readouterr().out.splitlines()[1:4]
        return list(zip(*(map(float, row.split()[1:]) for row in rows), strict=True))

    return run


def test_batches_of_changing_length_keep_their_losses(finetune, example, tmp_path):
    windows = TEXT.replace("\n\n", "\r\n \r\n\r\n").encode("utf-8-sig")
    expected, _, unmoved, _ = finetune(TEXT.encode(), "--budget-mb=8192")
    losses, peaks, moved, plain_peaks = finetune(
        windows, "--budget-mb=64", f"--save={tmp_path / 'adapter'}"
    )

    assert losses == expected
    assert len(set(plain_peaks)) == 3
    assert max(peaks) <= 64 < min(plain_peaks)
    assert all(moved) and not any(unmoved)
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
    tokens = tokenizer.encode(SENTENCE * 3, return_tensors="pt")
    with tuned.disable_adapter():
        before = tuned(input_ids=tokens, labels=tokens).loss
    assert tuned(input_ids=tokens, labels=tokens).loss < before


def test_a_long_paragraph_is_cut_and_a_lone_token_dropped(example):
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
    pieces = example.paragraphs("a b c d e\n\nf\n\ng\nh", tokenizer, longest=4)
    assert [tokenizer.decode(p["input_ids"]) for p in pieces] == ["a b c d", "g\nh"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"a\n\nb", [], "two tokens; use a longer text"),
        (TEXT.encode("cp1252"), [], "Cannot decode.*--encoding"),
        (TEXT.encode(), ["--budget-mb=-1"], "-1"),
    ],
    ids=["short", "cp1252", "negative budget"],
)
def test_bad_input_gets_the_remedy(finetune, content, options, message):
    with pytest.raises(SystemExit, match=message):
        finetune(content, *options)
