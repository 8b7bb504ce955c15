"""Training under a budget on a GPU keeps its bits, moves bytes and holds the budget.

    python checks.py [--device cuda:1] [unittest's options, such as -k stream]

These use unittest because the GPU machine may have no pytest.
"""

import argparse
import os
import sys
import unittest

import torch
from devices import open_device
from llama import Llama, Shape

from ebbtide import OffloadConfig, OffloadSession

GPU_SHAPE = Shape(width=1024, depth=8, length=1024, batch_size=4, vocabulary=2048)
CPU_SHAPE = Shape(width=64, depth=8, length=128, batch_size=8, vocabulary=64)
STEPS = 4


class Interrupted(Exception):
    pass


def interrupt(*_):
    raise Interrupted


class UnderABudget(unittest.TestCase):
    device_name = "cuda"

    @classmethod
    def setUpClass(cls):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.manual_seed(0)
        cls.device = open_device(cls.device_name)
        cls.model = Llama(GPU_SHAPE if cls.device.is_gpu else CPU_SHAPE)
        cls.model.to(cls.device.name)
        cls.batches = [cls.model.batch(seed) for seed in range(STEPS)]
        cls.expected = []
        for step in range(STEPS):
            cls.device.reset_peak()
            cls.plain_step(step)
            cls.budget_mib = cls.device.peak_mib() / 2
            cls.expected.append([w.grad.clone() for w in cls.model.parameters()])

    @classmethod
    def plain_step(cls, step):
        cls.model.zero_grad(set_to_none=False)
        cls.model(cls.batches[step]).backward()

    def open_session(self, **options):
        options = {"device": self.device.name} | options
        config = OffloadConfig(max_resident_activation_mb=self.budget_mib, **options)
        session = OffloadSession(config)
        self.addCleanup(session.close)
        return session

    def assert_gradients(self, step):
        weights = self.model.named_parameters()
        differing = [
            name
            for (name, weight), plain in zip(weights, self.expected[step], strict=True)
            if not torch.equal(weight.grad.view(torch.int32), plain.view(torch.int32))
        ]
        self.assertEqual(differing, [], f"gradients differ at step {step}")

    def assert_trains(self, session, after_block=None):
        self.device.reset_peak()
        for step, batch in enumerate(self.batches):
            self.model.zero_grad(set_to_none=False)
            with session:
                self.model(batch, after_block).backward()
            self.assert_gradients(step)
            self.assertGreater(session.stats().offloaded_bytes, 0, f"step {step}")
            allowed = 1.05 * self.budget_mib + 8
            self.assertLessEqual(self.device.peak_mib(), allowed, f"MiB, step {step}")
        self.assertTrue(session.stats().replayed, "the last step followed no plan")

    def assert_trains_on_a_side_stream(self, session, after_block=None):
        with self.device.side_stream():
            self.plain_step(0)  # cuBLAS keeps a workspace for each stream it has seen.
            self.assert_trains(session, after_block)

    def assert_survives(self, failing_after_block):
        session = self.open_session()
        for _ in ("in warmup", "in replay"):
            with self.assertRaises(Interrupted), session:
                self.model(self.batches[0], failing_after_block).backward()
            self.assert_trains(session)

    def lag(self, _index, x):
        """Let copies run ahead of compute, and overwrite a freshly freed block."""
        size = x.shape

        def disturb(_gradient=None):
            torch.full(size, torch.nan, device=self.device.name)
            self.device.delay_compute()

        disturb()
        x.register_hook(disturb)

    def test_plain_training_repeats_itself(self):
        """If this fails, the kernels are to blame for the other failures."""
        for step in range(STEPS):
            self.plain_step(step)
            self.assert_gradients(step)

    def test_greedy(self):
        self.assert_trains(self.open_session(planner="greedy"))

    def test_overlap(self):
        self.assert_trains(self.open_session(planner="overlap"))

    def test_greedy_on_a_side_stream(self):
        self.assert_trains_on_a_side_stream(self.open_session(planner="greedy"))

    def test_overlap_on_a_side_stream(self):
        self.assert_trains_on_a_side_stream(self.open_session(planner="overlap"))

    def test_greedy_with_delayed_compute(self):
        self.assert_trains(self.open_session(planner="greedy"), self.lag)

    def test_overlap_with_delayed_compute(self):
        self.assert_trains(self.open_session(planner="overlap"), self.lag)

    def test_delayed_compute_on_a_side_stream(self):
        self.assert_trains_on_a_side_stream(self.open_session(), self.lag)

    def test_the_device_is_found_when_not_named(self):
        self.assert_trains(self.open_session(device=None))

    def test_emptying_the_cache_mid_step(self):
        def empty_cache(_index, x):
            self.device.empty_cache()
            x.register_hook(lambda _: self.device.empty_cache())

        self.assert_trains(self.open_session(), empty_cache)

    def test_an_exception_in_forward(self):
        def fail_late(index, _x):
            if index == self.model.shape.depth - 2:
                interrupt()

        self.assert_survives(fail_late)

    def test_an_exception_in_backward(self):
        """It leaves prefetches in flight that nothing will use."""

        def fail_midway(index, x):
            if index == self.model.shape.depth // 2:
                x.register_hook(interrupt)

        self.assert_survives(fail_midway)

    def test_backward_after_exit(self):
        session = self.open_session()
        for step, batch in enumerate(self.batches):
            self.model.zero_grad(set_to_none=False)
            with session:
                loss = self.model(batch, self.lag)
            self.assertGreater(session.stats().offloaded_bytes, 0, f"step {step}")
            loss.backward()
            self.assert_gradients(step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--device", default="cuda")
    args, rest = parser.parse_known_args()
    UnderABudget.device_name = args.device
    unittest.main(argv=[sys.argv[0], *rest], verbosity=2)
