"""Measure steps whose length changes every time, from the very first, beside plain.

It uses the yardstick's processes and its peak. No step is left out of the time, so that
tracing and planning count.
"""

import argparse
import json

from yardstick import KEEP_FREED_MEMORY, Variant, Worker, positive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", default="changing-llama")
    parser.add_argument("--budget-mb", type=positive, default=134)
    parser.add_argument("--steps", type=positive, default=40)
    args = parser.parse_args()

    plain = Worker(Variant(args.workload, set_to_none=False), KEEP_FREED_MEMORY)
    ours = Worker(Variant(args.workload, False, budget_mib=args.budget_mb), {})
    for _ in range(args.steps):
        plain.step()
        ours.step()
    seconds = []
    for worker in (plain, ours):
        worker.process.close()
        seconds.append(sum(step.seconds for step in worker.steps))
    row = {
        "budget_mib": args.budget_mb,
        "peak_mib": round(ours.steps[-1].peak_mib),
        "steps": args.steps,
        "replayed": sum(step.session["replayed"] for step in ours.steps),
        "time_ratio": round(seconds[1] / seconds[0], 3),
        "stall_seconds": round(sum(s.session["stall_seconds"] for s in ours.steps), 2),
        "same_gradients": ours.digests == plain.digests,
    }
    print(json.dumps(row))


if __name__ == "__main__":
    main()
