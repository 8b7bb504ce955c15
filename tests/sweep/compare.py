"""Judges one program: the same bits under a session, with bytes moved."""

import contextlib

from ebbtide import OffloadConfig, OffloadSession

from .program import Verdict
from .training import saves_activations, seed_everything, step

STEPS = ("warmup", "replay")
ALMOST_NOTHING = OffloadConfig(1e-4, device="cpu", min_storage_bytes=0)
# A plan moves only what lowers the peak, which is nothing when one op's backward sets
# it. Then a second try puts the peak between the passes, with a block left untouched.
BALLASTS = (2**10, 2**28)


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def fresh(build):
    seed_everything()
    return build()


def run_plainly(build):
    program = fresh(build)
    results = [step(program, contextlib.nullcontext()) for _ in STEPS]
    return results, saves_activations(program)


def find_fault(build, expected, must_move):
    for ballast_bytes in BALLASTS:
        program, idle = fresh(build), []
        with contextlib.closing(OffloadSession(ALMOST_NOTHING)) as session:
            for phase, plain in zip(STEPS, expected, strict=True):
                actual, stats = step(program, session, ballast_bytes), session.stats()
                for name in sorted(plain.keys() | actual.keys()):
                    if actual.get(name) != plain.get(name):
                        return f"{name} differs in {phase}"
                if not stats.offloaded_bytes:
                    idle.append(phase)
        if must_move and not stats.replayed:
            return "the second step did not replay"
        if not (must_move and idle):
            return None
    return f"nothing moved in {' or '.join(idle)}: {stats.unmovable_bytes}"


def judge(name, build, on_plain_success):
    try:
        expected, must_move = run_plainly(build)
        if run_plainly(build)[0] != expected:
            return Verdict(name, "skipped", "not deterministic without a session")
    except Exception as error:
        return Verdict(name, "skipped", describe(error))
    on_plain_success()
    try:
        fault = find_fault(build, expected, must_move)
    except Exception as error:
        fault = describe(error)
    if fault:
        return Verdict(name, "failed", fault)
    return Verdict(name, "moved" if must_move else "unmoved")
