"""Count what a step writes to disk when its loss runs by rows, on CPU.

The model is a tiny Llama that keeps its logits. Budgets and writes are in multiples of
the logits' size in float32.
"""

import torch
import transformers
from yardstick import MIB

from ebbtide import OffloadConfig, OffloadSession

CLASSES, SEQUENCES, LENGTH = 50257, 2, 128
LOGITS_BYTES = SEQUENCES * LENGTH * CLASSES * 4
BUDGETS = 3.5, 2.5, 1.5
PRECISIONS = "float32", "bfloat16", "autocast"
# The last of these follows a plan.
STEPS = 3


def written(budget: float, precision: str) -> float:
    config = transformers.LlamaConfig(
        vocab_size=CLASSES,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    model.to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    tokens = torch.randint(CLASSES, (SEQUENCES, LENGTH))
    session = OffloadSession(OffloadConfig(budget * LOGITS_BYTES / MIB, device="cpu"))
    for _ in range(STEPS):
        model.zero_grad()
        with session:
            with torch.autocast("cpu", enabled=precision == "autocast"):
                loss, logits = model(tokens, labels=tokens)[:2]
            # Accelerate does this to every output.
            logits = logits.float() if precision == "autocast" else logits
            loss.backward()
        del loss, logits
    stats = session.stats()
    session.close()
    return stats.offloaded_bytes / LOGITS_BYTES


def main() -> None:
    print("budget", *(f"{name:>8}" for name in PRECISIONS))
    for budget in BUDGETS:
        print(f"{budget:6}", *(f"{written(budget, it):8.1f}" for it in PRECISIONS))


if __name__ == "__main__":
    main()
