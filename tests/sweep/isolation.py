"""Judges programs in a forked child, so that a crash or a hang costs only one."""

import multiprocessing
import signal
from collections import deque

from .compare import judge
from .program import Verdict

HANG_SECONDS = 120


def work(programs, planner, parent):
    for name, build in programs:
        signal.alarm(HANG_SECONDS)
        parent.send(judge(name, build, planner, lambda: parent.send(None)))


def cause_of_death(exit_code):
    if exit_code == -signal.SIGALRM:
        return "hung"
    if exit_code < 0:
        return f"crashed with {signal.Signals(-exit_code).name}"
    return f"exited with status {exit_code}"


def verdicts(programs, planner):
    """Yields one verdict for each name and builder in `programs`."""
    context = multiprocessing.get_context("fork")
    pending = deque(programs.items())
    while pending:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(
            target=work, args=(pending, planner, sender), daemon=True
        )
        child.start()
        sender.close()
        works_plainly = False
        while pending:
            try:
                verdict = receiver.recv()
            except EOFError:
                child.join()
                outcome = "failed" if works_plainly else "skipped"
                name, _ = pending.popleft()
                yield Verdict(name, outcome, cause_of_death(child.exitcode))
                break
            works_plainly = verdict is None
            if verdict:
                pending.popleft()
                yield verdict
        child.join()
