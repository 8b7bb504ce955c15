"""The chunked loss, against PyTorch's on the whole logits."""

import itertools
import json
import math

import pytest
import torch
from support import MIB, PLAIN, ROOT, assert_same, batch, compare, mlp, session
from test_distributed import torchrun
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ebbtide import chunked_cross_entropy

REDUCTIONS = ["mean", "sum", "none"]
CLASSES, FEATURES = 37, 16


def plain(hidden, weight, labels, bias=None, class_weights=None, **options):
    logits = functional.linear(hidden, weight, bias).reshape(-1, len(weight))
    labels = labels.reshape(logits.shape if labels.is_floating_point() else -1)
    loss = functional.cross_entropy(logits, labels, class_weights, **options)
    return loss.reshape(hidden.shape[:-1]) if loss.ndim else loss


def chunked(*tensors, **options):
    return chunked_cross_entropy(*tensors, chunk_size=8, **options)


def problem(rows=(3, 11), dtype=torch.float64, classes=CLASSES, features=FEATURES):
    torch.manual_seed(0)
    hidden = torch.randn(*rows, features).to(dtype).requires_grad_()
    weight = (torch.randn(classes, features) / features**0.5).to(dtype)
    labels = torch.randint(classes, rows)
    labels.view(-1)[1::4] = -100
    return hidden, weight.requires_grad_(), labels


def results(function, *tensors, **options):
    """The loss and every gradient, with another factor upstream of each value."""
    loss = function(*tensors, **options)
    given = [*tensors, *options.values()]
    trained = [t for t in given if torch.is_tensor(t) and t.requires_grad]
    upstream = torch.linspace(-3, 2, loss.numel()).to(loss).view_as(loss)
    return [loss.detach(), *torch.autograd.grad(loss, trained, upstream)]


def assert_like_plain(*tensors, **options):
    expected = results(plain, *tensors, **options)
    assert_close(results(chunked, *tensors, **options), expected, equal_nan=True)


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("probabilities", [False, True])
def test_every_combination_of_options_matches(reduction, probabilities):
    hidden, weight, labels = problem()
    if probabilities:  # They need not sum to one, and may be trained.
        labels = torch.rand(3, 11, CLASSES, dtype=torch.float64, requires_grad=True)
    per_class = torch.rand(2, CLASSES, dtype=torch.float64)
    for bias, class_weights, smoothing in itertools.product(
        [None, per_class[0].requires_grad_()], [None, per_class[1]], [0, 0.2, 1]
    ):
        options = {"bias": bias, "class_weights": class_weights, "reduction": reduction}
        assert_like_plain(hidden, weight, labels, label_smoothing=smoothing, **options)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("rows", [(), (0,), (1,), (8,), (17,), (2, 0), (2, 3, 5)])
def test_any_leading_shape_works(rows, reduction):
    assert_like_plain(*problem(rows), reduction=reduction)


@pytest.mark.parametrize("ignore_index", [0, 5, -1, CLASSES])
def test_any_index_can_be_ignored(ignore_index):
    hidden, weight, labels = problem()
    labels[labels == -100] = ignore_index
    assert_like_plain(hidden, weight, labels, ignore_index=ignore_index)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_ignoring_every_label_gives_zero_gradients(reduction, smoothing):
    hidden, weight, labels = problem()
    tensors = hidden, weight, labels.fill_(-100)
    options = {"reduction": reduction, "label_smoothing": smoothing}
    assert_like_plain(*tensors, **options)
    assert not any(g.any() for g in results(chunked, *tensors, **options)[1:])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("trains_weight", [False, True])
def test_dividing_by_a_count_of_no_labels_spoils_nothing(reduction, trains_weight):
    hidden, weight, labels = problem()
    weight.requires_grad_(trains_weight)
    loss = chunked(hidden, weight, labels.fill_(-100), reduction=reduction)
    (loss.sum() / 0).backward()
    assert not hidden.grad.any()
    assert not (trains_weight and weight.grad.any())


def test_huge_logits_and_banned_classes_stay_finite():
    hidden, weight, labels = problem()
    bias = torch.zeros(CLASSES, dtype=torch.float64)
    bias[0], labels[labels == 0] = -math.inf, 1
    assert_like_plain(1e4 * hidden, weight, labels, bias=bias)
    assert chunked(1e4 * hidden, weight, labels, bias=bias).isfinite()


def test_views_and_narrow_labels_work():
    hidden, weight, labels = problem()
    transposed = weight.detach().T.contiguous().T.requires_grad_()
    assert_like_plain(hidden[:, :-1], transposed, labels[:, 1:])
    assert chunked(hidden, weight, labels.int()) == chunked(hidden, weight, labels)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("frozen", [0, 1])
def test_either_operand_can_be_frozen(frozen, reduction):
    tensors = problem()
    tensors[frozen].requires_grad_(False)
    assert_like_plain(*tensors, reduction=reduction)


@pytest.mark.parametrize(
    ("mode", "trains_weight", "reduction", "products"),
    [
        (torch.enable_grad, True, "mean", 3),
        (torch.enable_grad, False, "sum", 2),
        (torch.enable_grad, False, "none", 2),
        (torch.no_grad, True, "mean", 1),
        (torch.inference_mode, True, "mean", 1),
    ],
)
def test_no_logit_is_computed_twice(mode, trains_weight, reduction, products):
    hidden, weight, labels = problem()
    weight.requires_grad_(trains_weight)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1]}
    with mode(), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        loss = chunked(hidden, weight, labels, reduction=reduction)
        if loss.requires_grad:
            loss.sum().backward()
    assert counter.get_total_flops() == products * 2 * hidden.numel() * CLASSES
    assert_close(loss, plain(hidden, weight, labels, reduction=reduction))


def test_a_retained_graph_can_run_again_with_another_scale():
    def accumulated(function):
        hidden, weight, labels = problem()
        loss = function(hidden, weight, labels)
        for scale in (0.0, 65536.0, -0.5):
            (scale * loss).backward(retain_graph=True)
        return hidden.grad, weight.grad

    assert_close(accumulated(chunked), accumulated(plain))


def test_autograds_own_errors_are_raised():
    hidden, weight, labels = problem()
    loss = chunked(hidden, weight, labels)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    loss = chunked(hidden, weight, labels)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_derivative_is_refused_and_loses_nothing():
    hidden, weight, labels = problem()
    loss = chunked(hidden, weight, labels)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, hidden, create_graph=True)
    expected = torch.autograd.grad(plain(hidden, weight, labels), hidden)
    assert_close(torch.autograd.grad(loss, hidden), expected)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda *tensors: checkpoint(f, *tensors, use_reentrant=False),
        lambda f: torch.compile(f, backend="aot_eager"),
    ],
    ids=["checkpoint", "compile"],
)
def test_it_can_be_checkpointed_and_compiled(wrap):
    tensors = problem()
    assert_same(results(wrap(chunked), *tensors), results(chunked, *tensors))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_over_many_chunks(autocast, reduction):
    hidden, weight, labels = problem((2048,), torch.bfloat16)
    tensors = hidden.double(), weight.double(), labels
    exact = results(plain, *tensors, reduction=reduction)
    if autocast:
        hidden, weight = hidden.float(), weight.float()
    with torch.autocast("cpu", enabled=autocast):
        ours = results(chunked, hidden, weight, labels, reduction=reduction)
        theirs = results(plain, hidden, weight, labels, reduction=reduction)
    for our, their, truth in zip(ours, theirs, exact, strict=True):
        assert our.dtype == their.dtype
        assert error(our, truth) <= max(1.5 * error(their, truth), 1e-4)


def test_a_loss_scale_keeps_float16_gradients_from_vanishing():
    hidden, weight, labels = problem((2048,), torch.float32, classes=4096)
    (exact,) = torch.autograd.grad(plain(hidden, weight, labels), weight)
    with torch.autocast("cpu", torch.float16):
        loss = chunked_cross_entropy(hidden, weight, labels)
    (65536 * loss).backward()
    assert error(weight.grad / 65536, exact) < 1e-3


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_no_value_is_read_by_the_host(reduction):
    """A meta tensor raises wherever a GPU would have to be waited for."""
    with torch.device("meta"):
        hidden, weight, indices = problem(dtype=torch.bfloat16)
        options = {"class_weights": torch.rand(CLASSES), "label_smoothing": 0.1}
        for labels in (indices, torch.rand(3, 11, CLASSES)):
            loss = chunked(hidden, weight, labels, reduction=reduction, **options)
            loss.sum().backward()
    assert weight.grad.shape == weight.shape


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_peak_is_a_quarter_at_most(reduction):
    """The proportions of 2,048 tokens and 768 features, with a smaller vocabulary."""
    hidden, weight, labels = problem((2048,), torch.float32, 8192, 768)

    def peak(function):
        with session(4096) as meter:
            loss = function(hidden, weight, labels, reduction=reduction)
            torch.autograd.grad(loss.sum(), [hidden, weight])
        return meter.stats().peak_resident_bytes

    assert weight.nbytes < peak(chunked_cross_entropy) <= peak(plain) / 4


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_session_keeps_its_bits(reduction):
    model = torch.nn.ModuleList([mlp(), torch.nn.Linear(128, 512)])
    body, head = model
    labels = torch.randint(512, (2048,))

    def program():
        loss = chunked_cross_entropy(
            body(batch()), head.weight, labels, bias=head.bias, reduction=reduction
        )
        loss.mean().backward()
        return [loss.detach()]

    assert compare(program, model).peak_resident_bytes <= 8 * MIB


def test_one_plan_serves_any_number_of_chunks():
    model, managed = mlp(), session(8, strict=True)
    weight = torch.randn(512, 128, requires_grad=True)

    def gradient(scope, rows):
        with scope:
            labels = torch.arange(rows) % 512
            loss = chunked_cross_entropy(model(batch(rows)), weight, labels)
            return torch.autograd.grad(loss, [weight, *model.parameters()])

    for rows in (2048, 1500, 1900, 1700):
        assert_same(gradient(managed, rows), gradient(PLAIN, rows))
    assert managed.stats().replayed


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"weight": torch.nn.Linear(4, 9)}, TypeError, "weight is a Linear"),
        ({"weight": torch.ones(4, 9)}, ValueError, r"\(classes, features\)"),
        ({"weight": torch.ones(18)}, ValueError, "FSDP1 .* inside that module"),
        ({"weight": torch.ones(9, 4, device="meta")}, ValueError, "has no values"),
        ({"weight": torch.ones(9, 4).double()}, TypeError, "one dtype"),
        ({"hidden": torch.ones(2, 3, 4).long()}, TypeError, "floating-point"),
        ({"labels": torch.ones(3, 2).long()}, ValueError, r"of shape \(2, 3\)"),
        ({"labels": torch.ones(2, 3)}, ValueError, "give integers"),
        ({"labels": torch.ones(2, 3).bool()}, TypeError, "integer indices"),
        ({"labels": torch.full((2, 3), 9)}, IndexError, "9 is out of bounds"),
        ({"labels": torch.full((2, 3), -1)}, IndexError, "-1 is out of bounds"),
        ({"labels": torch.ones(2, 3, 9), "ignore_index": 0}, ValueError, "no index"),
        ({"bias": torch.ones(1)}, ValueError, r"bias's shape is \(1,\); give \(9,\)"),
        ({"class_weights": torch.ones(9).requires_grad_()}, ValueError, "detach"),
        ({"reduction": "avg"}, ValueError, "'mean', 'sum' or 'none'"),
        ({"label_smoothing": math.nan}, ValueError, "0 to 1"),
        ({"chunk_size": 0}, ValueError, "1 row or more"),
        ({"chunk_size": 2.5}, TypeError, "whole number"),
    ],
)
def test_bad_input_gets_the_remedy(change, kind, message):
    good = {
        "hidden": torch.ones(2, 3, 4),
        "weight": torch.ones(9, 4),
        "labels": torch.ones(2, 3).long(),
    }
    with pytest.raises(kind, match=message):
        chunked_cross_entropy(**good | change)


def test_a_weight_whose_memory_was_freed_is_refused():
    hidden, weight, labels = problem()
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"has no values.*inside that module"):
        chunked(hidden, weight, labels)


def test_a_sharded_head_gets_the_gradients_of_the_plain_loss(tmp_path):
    torchrun(ROOT / "tests" / "programs" / "loss_ranks.py", tmp_path)
    for rank in (0, 1):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report.pop("moved_bytes") > 0
        assert "full_tensor()" in report.pop("tensor_parallel_error")
        assert "inside the forward" in report.pop("outside_error")
        assert report.pop("bfloat16") < 0.05
        assert len(report) == 11
        assert {name: error for name, error in report.items() if not error < 1e-5} == {}


def test_the_benchmark_compares_both_losses(import_benchmark):
    row = import_benchmark("loss").measure("tiny", rounds=1)
    assert 0 < row["peak_mib"] < row["plain_peak_mib"]
    assert row["gradient_error"] < 1e-5
