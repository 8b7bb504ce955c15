"""Training under a budget on a GPU keeps its bits, moves bytes and holds the budget.

    python checks.py [unittest's options, such as -k stream]

These use unittest because the GPU machine may have no pytest. The stand-in runs them
too, but for the last class.
"""

import dataclasses
import json
import os
import tempfile
import unittest
from pathlib import Path

import streams
import torch
from delays import ENGINES, delay_for, delaying
from programs import (
    FUSED,
    MODELS,
    RESIDUAL,
    ROWS,
    WIDTH,
    Meter,
    Program,
    assert_followed_its_plan,
    backpropagate,
    loss_of,
    residual,
)
from torch.nn.modules.module import register_module_forward_hook

from ebbtide import OffloadWarning

PLANNERS = ("overlap", "recompute", "joint")
# Its last two steps follow a plan that is neither timed nor tried.
LONG = dataclasses.replace(RESIDUAL, steps=8)


class Interrupted(Exception):
    pass


def interrupt(*_):
    raise Interrupted


class Check(unittest.TestCase):
    def open(self, program, **options):
        session = program.session(**options)
        self.addCleanup(session.close)
        return session

    def assert_trains(self, program, session):
        self.assertTrue(program.keeps_its_bits(session), "the bits differ")
        assert_followed_its_plan(session)

    def assert_trains_with_each_planner(self, program, **labels):
        for planner in PLANNERS:
            with self.subTest(planner=planner, **labels):
                session = self.open(program, planner=planner)
                self.assert_trains(program, session)
                session.close()


class Bits(Check):
    def test_plain_training_repeats_itself(self):
        """If this fails, the kernels are to blame for the other failures."""
        for program in (RESIDUAL, *MODELS.values(), *streams.PROGRAMS.values()):
            self.assertTrue(program.keeps_its_bits(None))

    def test_models(self):
        self.assert_trains(RESIDUAL, self.open(RESIDUAL, planner="greedy"))
        for name, program in {"residual": RESIDUAL, "blocks": FUSED, **MODELS}.items():
            self.assert_trains_with_each_planner(program, model=name)

    def test_streams(self):
        for name, program in streams.PROGRAMS.items():
            self.assert_trains_with_each_planner(program, streams=name)

    def test_each_engine_delayed(self):
        for program in (RESIDUAL, streams.PROGRAMS["one after the other"]):
            for engine in ENGINES:
                with delaying(engine):
                    self.assert_trains_with_each_planner(program, delayed=engine)

    def test_the_device_is_found_when_not_named(self):
        self.assert_trains(RESIDUAL, self.open(RESIDUAL, device=None))

    def test_emptying_the_cache_mid_step(self):
        def empty_cache(module, _inputs, output):
            if isinstance(module, torch.nn.GELU):
                torch.cuda.empty_cache()
                output.register_hook(lambda _: torch.cuda.empty_cache())

        with register_module_forward_hook(empty_cache):
            self.assert_trains_with_each_planner(RESIDUAL)


class Memory(Check):
    def test_the_budget_is_kept_however_far_the_host_leads(self):
        for planner in PLANNERS:
            session = self.open(LONG, planner=planner)
            LONG.train(meter := Meter(scope=session), torch.cuda.synchronize)
            in_step = meter.peaks[-1]
            delay = delay_for("compute")
            LONG.train(meter, lambda delay=delay: [delay() for _ in range(50)])
            budget = session.config.max_resident_activation_mb * 2**20
            self.assertLessEqual(max(in_step, meter.peaks[-1]), 1.05 * budget, planner)
            assert_followed_its_plan(session)

    def test_a_settled_step_takes_no_new_memory(self):
        session, model, levels = self.open(RESIDUAL), residual().cuda(), []
        for _ in range(LONG.steps):
            with session:
                backpropagate(model)
            stats = torch.cuda.memory_stats()
            levels.append([stats["num_device_alloc"], stats["num_alloc_retries"]])
        self.assertEqual(levels[-2], levels[-1])
        assert_followed_its_plan(session)


class Mishaps(Check):
    def test_exceptions_that_leave_copies_and_prefetches_in_flight(self):
        session = self.open(RESIDUAL)
        for _ in ("in warmup", "in replay"):
            for hook in ("register_forward_hook", "register_full_backward_pre_hook"):
                model = residual().cuda()
                getattr(model[3], hook)(interrupt)
                with self.assertRaises(Interrupted), session:
                    backpropagate(model)
            self.assert_trains(RESIDUAL, session)

    def test_a_write_to_a_saved_tensor_is_autograds_error(self):
        with self.assertRaisesRegex(RuntimeError, "inplace"), self.open(RESIDUAL):
            saved = torch.ones(ROWS, WIDTH, device="cuda", requires_grad=True).exp()
            loss = residual().cuda()(saved).sum()
            saved.detach().zero_()
            loss.backward()

    def test_a_full_host_leaves_activations_on_the_device(self):
        four_activations = 16 * ROWS * WIDTH / 2**20
        session = self.open(RESIDUAL, max_offload_activation_mb=four_activations)
        with self.assertWarnsRegex(OffloadWarning, "max_offload_activation_mb"):
            self.assertTrue(RESIDUAL.keeps_its_bits(session))

    def test_a_worker_that_is_forked_mid_step(self):
        def step(model):
            loss = loss_of(model)
            options = {"num_workers": 1, "multiprocessing_context": "fork"}
            self.assertEqual(sum(torch.utils.data.DataLoader(range(4), **options)), 6)
            loss.backward()

        program = Program(step=step)
        self.assert_trains(program, self.open(program))


class OnlyOnAGpu(Check):
    def test_a_delay_exposes_a_missing_wait(self):
        """Otherwise the delayed checks prove nothing."""
        block = torch.zeros(ROWS, WIDTH, device="cuda")
        pinned = torch.ones(ROWS, WIDTH, pin_memory=True)
        torch.cuda.synchronize()
        delay_for("compute")()
        block.fill_(1)
        with streams.side():
            pinned.copy_(block, non_blocking=True)
        torch.cuda.synchronize()
        self.assertFalse(pinned.all())

    def test_a_capture_is_refused(self):
        session, marker = self.open(RESIDUAL), torch.zeros(1, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            marker.add_(1)
            with self.assertRaisesRegex(RuntimeError, "being captured"), session:
                self.fail("the step began")
        self.assert_trains(RESIDUAL, session)

    def test_pinned_copies_overlap_kernels_and_the_host_never_waits(self):
        session, model = self.open(RESIDUAL, planner="overlap"), residual().cuda()
        for _ in range(LONG.steps - 1):
            with session:
                backpropagate(model)
        torch.cuda.synchronize()
        step = torch.profiler.record_function("step")
        with torch.profiler.profile() as profile, step, session:
            backpropagate(model)
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]

        def spans(category, word=""):
            found = (
                e for e in events if e.get("cat") == category and word in e["name"]
            )
            return [(event["ts"], event["ts"] + event["dur"]) for event in found]

        def overlap(some, others):
            return any(a < d and c < b for a, b in some for c, d in others)

        for direction in ("Device -> Pinned", "Pinned -> Device"):
            copies = spans("gpu_memcpy", direction)
            self.assertTrue(overlap(copies, spans("kernel")), direction)
        waits = spans("cuda_runtime", "Synchronize") + spans(
            "cuda_driver", "Synchronize"
        )
        (whole_step,) = spans("user_annotation", "step")
        self.assertFalse(overlap(waits, [whole_step]))


if __name__ == "__main__":
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    unittest.main(verbosity=2)
