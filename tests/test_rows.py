"""A loss's ops run by rows when they do not fit whole, and keep their bits."""

import ctypes
import re

import pytest
import torch
import transformers
import warm
from audit import rows
from support import MIB, PLAIN, ROOT, assert_same, run_python, session, take_gradients
from torch.nn import functional

CLASSES, TOKENS = 50257, 256
LOGITS = TOKENS * CLASSES * 4


def language_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=CLASSES,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config), torch.randint(CLASSES, (2, 128))


@pytest.mark.parametrize("dtype", rows.DTYPES, ids=str)
def test_each_op_that_is_cut_keeps_its_bits(dtype):
    source = (ROOT / "crates/libtorch/src/gate/rows.rs").read_text()
    listed = re.findall(r'"(aten::\w+)"', source.partition("#[cfg(test)]")[0])
    assert rows.audit(rows.FEW_LAYOUTS, (dtype,), "cpu") == {op: [] for op in listed}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_a_hugging_face_model_fits_in_one_and_a_half_times_its_logits(precision):
    model, tokens = language_model()
    model.to(torch.bfloat16 if precision == "bfloat16" else torch.float32)

    def results(scope):
        with scope:
            with torch.autocast("cpu", enabled=precision == "autocast"):
                loss, logits = model(tokens, labels=tokens)[:2]
            # Accelerate does this to every output.
            logits = logits.float() if precision == "autocast" else logits
            loss.backward()
        return [loss, logits, *take_gradients(model)]

    expected, managed = results(PLAIN), session(1.5 * LOGITS / MIB, strict=True)
    for index in range(2):
        assert all(map(torch.equal, results(managed), expected))
        stats = managed.stats()
        assert stats.replayed == (index > 0)
        assert LOGITS < stats.floor_bytes < 1.25 * LOGITS
        assert LOGITS < stats.peak_resident_bytes <= 1.5 * LOGITS
        assert stats.unmanaged_peak_bytes > 3.4 * LOGITS


def test_the_process_holds_that_as_its_limit():
    result = warm.run_python("""
import pathlib, warnings
from support import *
warnings.simplefilter("error")
torch.set_num_threads(1)
OffloadSession().close()
head, logits_mib = nn.Linear(16, 50257), 512 * 50257 * 4 / MIB
optimizer = torch.optim.AdamW(head.parameters())

def train(scope, tokens):
    with scope:
        logits = head(batch(tokens, 16))
        nn.functional.cross_entropy(logits, torch.arange(tokens)).backward()
    optimizer.step()
    optimizer.zero_grad()

train(PLAIN, 8)
limit = int(status_mib("VmRSS") + 1.5 * logits_mib)
pathlib.Path("/proc/self/clear_refs").write_text("5")
managed = OffloadSession(OffloadConfig(max_memory=f"{limit}MiB"))
for _ in range(3):
    train(managed, 512)
print(status_mib("VmHWM") - limit, managed.stats().replayed)
""")
    excess, replayed = result.stdout.split()
    assert float(excess) <= 0 and replayed == "True"


class Head:
    """A last layer whose logits take 8 MiB."""

    SIZE = 512 * 4099 * 4

    def __init__(self, features=8):
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(features, 4099)
        self.hidden, self.labels = torch.randn(512, features), torch.arange(512)

    def logits(self):
        return self.layer(self.hidden)

    def backpropagate(self, **options):
        logits = self.logits()
        functional.cross_entropy(logits, self.labels, **options).sum().backward()
        return [logits]

    def compare(self, program, share, **settings):
        """Gives the figures of the step with no plan, and of one with."""

        def results(scope):
            with scope:
                extra = program()
            return [*extra, *take_gradients(self.layer)]

        expected, figures = results(PLAIN), []
        managed = session(share * self.SIZE / MIB, **settings)
        for _ in range(2):
            assert_same(results(managed), expected)
            figures.append(managed.stats())
        assert figures[-1].replayed
        return figures


@pytest.mark.parametrize("planner", ["greedy", "overlap", "recompute", "joint"])
def test_only_the_ops_that_do_not_fit_are_cut(planner):
    head = Head()
    # Whole, the ops need two, two and three times the logits, beside the logits.
    for share, peak, written in [(5, 4, 0), (3.9, 3, 1), (2.9, 2, 2), (1.9, 1, 3)]:
        for stats in head.compare(head.backpropagate, share, planner=planner):
            assert peak <= stats.peak_resident_bytes / head.SIZE < peak + 0.2
            assert round(stats.offloaded_bytes / head.SIZE) == written
            assert stats.floor_bytes / head.SIZE == pytest.approx(1.1, abs=0.05)
            assert stats.unmanaged_peak_bytes / head.SIZE == pytest.approx(4, abs=0.05)


@pytest.mark.parametrize(
    "options",
    [{"reduction": "none"}, {"ignore_index": 7, "weight": torch.linspace(1, 2, 4099)}],
)
def test_a_losss_options_make_no_difference(options):
    head = Head()
    for stats in head.compare(lambda: head.backpropagate(**options), 1.9):
        assert stats.peak_resident_bytes < 1.2 * head.SIZE


def test_scaled_logits_and_a_graph_that_is_used_twice():
    head = Head()

    def program():
        loss = functional.cross_entropy(head.logits() * 0.3 / 0.7, head.labels)
        loss.backward(retain_graph=True)
        loss.backward()
        return [loss]

    for stats in head.compare(program, 1.9):
        assert stats.peak_resident_bytes < 1.2 * head.SIZE


def test_logits_that_are_scaled_in_place_count_once():
    head = Head()

    def program():
        logits = head.logits()
        logits /= 0.7
        functional.cross_entropy(logits.add_(1), head.labels).backward()
        return []

    for stats in head.compare(program, 1.5, strict=True):
        assert stats.floor_bytes <= stats.peak_resident_bytes < 1.2 * head.SIZE


def test_slices_of_a_widening_cast_take_less_than_its_input():
    source = torch.randn(64, 40000).half()
    managed = session(4.5 * source.nbytes / MIB, strict=True)
    with managed:
        widened = source.clone().double()
    assert torch.equal(widened, source.double())
    assert managed.stats().peak_resident_bytes < 4.2 * source.nbytes


def test_nothing_is_cut_while_only_some_threads_flush_denormals():
    result = run_python("""
import threading, warnings
from support import *
warnings.simplefilter("ignore")
scores = 25 * torch.randn(512, 4099)

def compare(workers_flush, caller_flushes):
    torch.set_num_threads(2)
    torch.set_flush_denormal(workers_flush)
    scores.clone()
    torch.set_flush_denormal(caller_flushes)
    with (managed := session(1.5 * scores.nbytes / MIB)):
        actual = scores.clone().softmax(-1)
    assert actual.view(torch.int32).equal(scores.softmax(-1).view(torch.int32))
    print(managed.stats().peak_resident_bytes // scores.nbytes)

# Each thread starts workers of its own, which inherit its flag.
for flags in [(False, True), (True, False), (True, True)]:
    (thread := threading.Thread(target=compare, args=flags)).start()
    thread.join()
""")
    assert result.stdout.split() == ["2", "2", "1"], result.stderr


def test_gradients_of_the_weights_own_size_are_cut_too():
    head = Head(features=512)
    for stats in head.compare(head.backpropagate, 2.9):
        assert stats.peak_resident_bytes < 2.5 * head.SIZE


@pytest.mark.filterwarnings("ignore::ebbtide.OffloadWarning")
def test_calls_that_cannot_be_cut_and_second_derivatives_are_right():
    head = Head()

    def program():
        logits = head.logits()
        across, strided = logits.log_softmax(0), logits[:, 1:].softmax(-1)
        loss = functional.cross_entropy(logits, head.labels, label_smoothing=0.1)
        (first,) = torch.autograd.grad(loss, head.layer.bias, create_graph=True)
        first.square().sum().backward()
        return [across, strided, first]

    assert all(stats.offloaded_bytes for stats in head.compare(program, 1.9))


def test_a_write_that_nobody_announced_reaches_the_slices():
    head = Head()

    def program():
        logits = head.logits()
        first = logits.log_softmax(-1).sum()
        ctypes.memset(torch._C._data_address(logits) + head.SIZE // 2, 0x41, 8192)
        return [first, logits.log_softmax(-1)]

    for stats in head.compare(program, 1.9):
        assert stats.offloaded_bytes >= head.SIZE
        assert stats.peak_resident_bytes < 1.2 * head.SIZE
