"""The quick part of the sweep, and proof that the sweep can fail."""

import pytest
import warm


@pytest.mark.parametrize("planner", ["recompute", "joint"])
def test_the_quick_part_keeps_its_bits_and_moves_bytes(planner):
    result = warm.python("-m", "sweep", "--quick", "--planner", planner)
    assert result.stdout.count(" 0 failed") == 4


def test_each_fault_is_reported_by_name_and_the_rest_still_run():
    result = warm.run_python("""
        import os, signal, torch
        from ebbtide import OffloadSession
        from sweep.isolation import verdicts
        from sweep.program import Program

        kept = []

        def crashes(x):
            if OffloadSession.get_active():
                os.kill(os.getpid(), signal.SIGKILL)
            return x.sin()

        def differs(x):
            return x.sin() + bool(OffloadSession.get_active())

        def keeps(x):
            kept.append(x)
            return x.sin()

        def drifts(x):
            return x * int.from_bytes(os.urandom(3), "little")

        def builder(forward):
            return lambda: Program(forward, (torch.randn(64, requires_grad=True),))

        forwards = [crashes, differs, keeps, drifts, torch.sin, torch.neg]
        for verdict in verdicts({f.__name__: builder(f) for f in forwards}, "overlap"):
            print(verdict.name, verdict.outcome, verdict.reason.split(":")[0])
    """)
    assert [line.strip() for line in result.stdout.splitlines()] == [
        "crashes failed crashed with SIGKILL",
        "differs failed output 0 differs in warmup",
        "keeps failed nothing moved in warmup or first replay or second replay",
        "drifts skipped not deterministic without a session",
        "sin moved",
        "neg unmoved",
    ]
