"""Fine-tune distilgpt2 with LoRA on a text file's paragraphs, through the Trainer.

    python examples/finetune_lora.py book.txt --budget-mb 512 --save adapter

Each batch is as long as its longest paragraph. It needs `pip install transformers
peft`, and downloads the model (350 MB) the first time.
"""

import argparse
import re
import sys
import tempfile
from typing import Any

import peft
import torch
import transformers
from finetune_distilgpt2 import MIB, MODEL, parse_arguments, prepare, read_text

import ebbtide

Example = dict[str, list[int]]


def paragraphs(text: str, tokenizer: Any, longest: int) -> list[Example]:
    """Blank lines end a paragraph, and a long one is cut into pieces."""
    examples = []
    for paragraph in re.split(r"\n\s*\n", text.strip()):
        tokens = tokenizer.encode(paragraph.strip())
        # A piece of one token would have nothing to predict.
        for start in range(0, len(tokens) - 1, longest):
            examples.append({"input_ids": tokens[start : start + longest]})
    return examples


def lora_model() -> peft.PeftModel:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
    return peft.get_peft_model(model, lora)


class Progress(transformers.TrainerCallback):
    def __init__(self, session: ebbtide.OffloadSession) -> None:
        self.session = session

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        print("step        loss  peak MiB  moved MiB  MiB with no budget")

    def on_log(self, _: Any, state: Any, __: Any, logs: Any, **___: Any) -> None:
        if "loss" in logs:
            stats = self.session.stats()
            moved = stats.offloaded_bytes + stats.recomputed_bytes
            print(
                f"{state.global_step:4} {logs['loss']:11.8f}",
                f"{stats.peak_resident_bytes / MIB:9.0f} {moved / MIB:10.0f}",
                f"{stats.unmanaged_peak_bytes / MIB:19.0f}",
                flush=True,
            )


def training_arguments(
    args: argparse.Namespace, folder: str
) -> transformers.TrainingArguments:
    return transformers.TrainingArguments(
        output_dir=folder,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.learning_rate,
        use_cpu=args.device == "cpu",
        dataloader_pin_memory=args.device != "cpu",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )


def main() -> None:
    args = parse_arguments(__doc__, learning_rate=1e-3, devices=["cpu", "cuda"])
    transformers.logging.set_verbosity_error()
    text = read_text(args.text, args.encoding)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    examples = paragraphs(text, tokenizer, args.length)
    if not examples:
        sys.exit(f"No paragraph of {args.text} has two tokens; use a longer text.")
    config = prepare(args)

    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            lora_model(),
            training_arguments(args, folder),
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=examples,
        )
        session = ebbtide.attach(trainer, config)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Progress(session))
        trainer.train()
    if args.save:
        trainer.model.save_pretrained(args.save)
        print(f"Saved the adapter in {args.save}.")


if __name__ == "__main__":
    main()
