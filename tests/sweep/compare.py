"""Judges one program: the same bits under a session, with bytes moved."""

import contextlib
import dataclasses

from ebbtide import OffloadConfig, OffloadSession

from .program import Verdict
from .training import saves_activations, seed_everything, step

STEPS = ("warmup", "first replay", "second replay")
ALMOST_NOTHING = OffloadConfig(1e-4, device="cpu", min_storage_bytes=0)
# A plan moves only what lowers the peak, which is nothing when one op's backward sets
# it. Then a second try puts the peak between the passes, with a block left untouched.
BALLASTS = (2**10, 2**28)
# The block leaves backward room for temporaries, so that all that can be rerun is.
BALLASTS_FOR_RERUNS = (2**28,)


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def fresh(build):
    seed_everything()
    return build()


def run_plainly(build):
    program = fresh(build)
    results = [step(program, contextlib.nullcontext()) for _ in STEPS]
    return results, saves_activations(program)


def find_fault(build, expected, must_move, planner):
    """Gives the fault or None, and whether anything was recomputed."""
    config = dataclasses.replace(ALMOST_NOTHING, planner=planner)
    for ballast_bytes in BALLASTS_FOR_RERUNS if planner == "recompute" else BALLASTS:
        program, idle = fresh(build), []
        with contextlib.closing(OffloadSession(config)) as session:
            for phase, plain in zip(STEPS, expected, strict=True):
                actual, stats = step(program, session, ballast_bytes), session.stats()
                for name in sorted(plain.keys() | actual.keys()):
                    if actual.get(name) != plain.get(name):
                        return f"{name} differs in {phase}", False
                if not (
                    stats.offloaded_bytes or stats.recomputed_bytes or stats.trial_bytes
                ):
                    idle.append(phase)
        if must_move and not stats.replayed:
            return "the last step did not replay", False
        if not (must_move and idle):
            return None, stats.recomputed_bytes > 0
    return f"nothing moved in {' or '.join(idle)}: {stats.unmovable_bytes}", False


def judge(name, build, planner, on_plain_success):
    try:
        expected, must_move = run_plainly(build)
        if run_plainly(build)[0] != expected:
            return Verdict(name, "skipped", "not deterministic without a session")
    except Exception as error:
        return Verdict(name, "skipped", describe(error))
    on_plain_success()
    try:
        fault, reran = find_fault(build, expected, must_move, planner)
    except Exception as error:
        fault = describe(error)
    if fault:
        return Verdict(name, "failed", fault)
    if not must_move:
        return Verdict(name, "unmoved")
    return Verdict(name, "reran" if reran else "moved")
