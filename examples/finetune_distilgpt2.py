"""Fine-tune distilgpt2 on a text file, within a memory budget for activations.

    python examples/finetune_distilgpt2.py book.txt --budget-mb 512 --save tuned

It needs `pip install transformers`, and downloads the model (350 MB) the first time.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from ebbtide import OffloadConfig, OffloadSession

MODEL = "distilbert/distilgpt2"
LONGEST_SEQUENCE = 1024
MIB = 2**20


def parse_arguments(
    usage: str, learning_rate: float, devices: list[str] | None = None
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=usage.splitlines()[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("text", type=Path, help="the text file to learn from")
    add("--encoding", default="utf-8-sig", help="the file's encoding")
    add("--budget-mb", type=float, default=512, help="memory for a step, in MiB")
    add("--steps", type=int, default=20, help="optimizer steps")
    add("--batch-size", type=int, default=2, help="sequences in a step")
    add("--length", type=int, default=256, help="most tokens in a sequence")
    add("--learning-rate", type=float, default=learning_rate, help="for AdamW")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", default=device, choices=devices, help="where")
    add("--save", type=Path, metavar="FOLDER", help="where to write the tuned model")
    args = parser.parse_args()
    if min(args.steps, args.batch_size) < 1:
        parser.error("--steps and --batch-size must be 1 or more")
    if not 2 <= args.length <= LONGEST_SEQUENCE:
        parser.error(f"--length is {args.length}; give 2 to {LONGEST_SEQUENCE}")
    return args


def read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding)
    except OSError as error:
        sys.exit(f"Cannot read {path} ({error.strerror}); name a text file.")
    except (UnicodeError, LookupError) as error:
        sys.exit(
            f"Cannot decode {path} ({error}); save it as UTF-8, or name its encoding, "
            "as in --encoding utf-16 or --encoding cp1252."
        )
    if not text.strip():
        sys.exit(f"{path} is empty; name a file with some text in it.")
    return text


def prepare(args: argparse.Namespace) -> OffloadConfig:
    """Learn of a bad setting or folder now, not after training."""
    try:
        config = OffloadConfig(
            max_resident_activation_mb=args.budget_mb, device=args.device
        )
        if args.save:
            args.save.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        sys.exit(str(error))
    return config


def batches(tokens: torch.Tensor, args: argparse.Namespace) -> Iterator[torch.Tensor]:
    """Yield windows from random places in the text."""
    windows = tokens.unfold(0, args.length, 1)
    for _ in range(args.steps):
        yield windows[torch.randint(len(windows), (args.batch_size,))].to(args.device)


def train(
    model: torch.nn.Module,
    session: OffloadSession,
    tokens: torch.Tensor,
    args: argparse.Namespace,
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    print("step        loss  peak MiB  moved MiB  mode")
    for step, batch in enumerate(batches(tokens, args), start=1):
        mode = session.mode
        with session:
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        stats = session.stats()
        peak = stats.peak_resident_bytes / MIB
        moved = (stats.offloaded_bytes + stats.recomputed_bytes) / MIB
        line = f"{step:4} {loss.item():11.8f} {peak:9.0f} {moved:10.0f}  {mode}"
        print(line, flush=True)
    print(f"With no budget, a step takes {stats.unmanaged_peak_bytes / MIB:.0f} MiB.")


def main() -> None:
    args = parse_arguments(__doc__, learning_rate=5e-5)
    transformers.logging.set_verbosity_error()
    text = read_text(args.text, args.encoding)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer.encode(text))
    if len(tokens) < args.length:
        sys.exit(
            f"{args.text} has {len(tokens)} tokens, but a sequence needs "
            f"{args.length}; use a longer text or a smaller --length."
        )
    session = OffloadSession(prepare(args))

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    torch.manual_seed(0)
    train(model.to(args.device).train(), session, tokens, args)
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
        print(f"Saved the model in {args.save}.")


if __name__ == "__main__":
    main()
