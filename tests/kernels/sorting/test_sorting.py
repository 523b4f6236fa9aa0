"""Sort and top-k, against PyTorch's stable sort."""

import math

import pytest
import torch

import tilewright as tw
from tests.graph.helpers import Function, agrees, build
from tilewright.kernels.sorting.merge_sort import network

pytestmark = pytest.mark.usefixtures("exact_inference")


def awkward(shape, dtype):
    """Many ties, and each type's extremes."""
    x = torch.randint(-300, 300, shape).to(dtype)
    if dtype.is_floating_point:
        special = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, torch.finfo(dtype).tiny / 2]
    else:
        special = [False] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    places = torch.randperm(x.numel())[: 3 * len(special)]
    x.view(-1)[places] = torch.tensor(special * 3, dtype=dtype)[: len(places)]
    return x


def launches(function, reference, x, target, device):
    engine = build(Function(function), (torch.ones_like(x),), target, device)
    for got, want in zip(engine(x.to(device)), reference(x), strict=True):
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)
        assert got.cpu()[want == 0].signbit().equal(want[want == 0].signbit())
    return [each.name for each in engine.report().kernels]


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "descending", "merges"),
    [
        ((300, 5), 1, torch.float32, False, 0),
        ((3, 100, 7), 1, torch.bfloat16, True, 0),
        ((2, 4097), -1, torch.int64, True, 2),
        ((17001,), 0, torch.float16, False, 2),
    ],
)
def test_sort_is_stable(target, device, shape, dim, dtype, descending, merges):
    def sort(x):
        return tuple(x.sort(dim=dim, descending=descending, stable=True))

    assert launches(sort, sort, awkward(shape, dtype), target, device) == ["sort", *["merge_runs"] * merges]


@pytest.mark.parametrize(
    ("shape", "dim", "k", "dtype", "largest", "kernels"),
    [
        ((70, 60), 1, 4, torch.float32, True, ["topk"]),
        ((130, 60), 1, 4, torch.float32, True, ["topk"]),
        ((33, 129), 0, 33, torch.float16, False, ["topk"]),
        ((2, 9001), 1, 50, torch.float64, False, ["topk"] * 2),
        ((2, 8195), 1, 6, torch.bfloat16, False, ["topk"] * 2),
        ((20000,), 0, 1000, torch.bfloat16, True, ["topk"] * 3),
        ((2, 2000), 1, 1025, torch.float32, True, ["sort", "pointwise", "pointwise"]),
        ((5, 9), 1, 1, torch.float16, True, ["topk"]),
    ],
)
def test_topk_is_the_start_of_a_stable_sort(target, device, shape, dim, k, dtype, largest, kernels):
    def reference(x):
        return [each.narrow(dim, 0, k) for each in x.sort(dim=dim, descending=largest, stable=True)]

    assert (
        launches(lambda x: tuple(x.topk(k, dim, largest)), reference, awkward(shape, dtype), target, device) == kernels
    )


def test_a_few_short_rows_are_computed_by_their_topk(target, device):
    def route(logits):
        return logits.softmax(-1).topk(3)

    agrees(route, (torch.randn(2, 3, 40),), target, device, kernels=["topk"])


@pytest.mark.parametrize("scores", [lambda x: x.softmax(-1), lambda x: x.unflatten(1, (5, 8)).mT.flatten(1).sigmoid()])
def test_many_rows_have_their_prologue_computed_first(scores, default_target):
    (target, device), route = default_target, Function(lambda x: tuple(scores(x).topk(3)))
    engine = build(route, (torch.randn(5, 40),), target, device, (({0: torch.export.Dim("rows", min=2, max=999)},),))
    for rows, launches in ((128, 1), (129, 2)):
        x = torch.randn(rows, 40, device=device)
        torch.testing.assert_close(engine(x), route(x))
        assert len(engine.report().kernels) == launches


def test_a_k_that_follows_the_length_is_not_specialised(default_target):
    def select(x):
        return tuple(x.topk(min(x.shape[1], 12)))

    target, device = default_target
    engine = build(Function(select), (torch.randn(3, 9),), target, device, (({1: torch.export.Dim("n", max=16)},),))
    for length in (9, 5, 7, 11, 12, 15):
        x = torch.randn(3, length, device=device)
        torch.testing.assert_close(engine(x), select(x))
    assert len(engine._entries) <= 2  # For the lengths on either side of 12.


def test_a_vocabulary_is_sorted_and_sampled_from(default_target):
    def both(x):
        return *x.sort(descending=True), *x.topk(50)

    def reference(x):
        found = x.sort(descending=True, stable=True)
        return *found, *(each[:, :50] for each in found)

    kernels = launches(both, reference, awkward((1, 256000), torch.float32), *default_target)
    assert sorted(kernels) == [*["merge_runs"] * 3, "sort", "topk", "topk"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16])
def test_argsort_of_narrow_types(dtype):
    agrees(
        lambda x: (x.argsort(stable=True), x.argsort(dim=0, descending=True, stable=True)), (awkward((9, 20), dtype),)
    )


def test_empty_single_and_broadcast_operands():
    def model(x):
        empty = *x[:0].sort(), *x[:, :0].sort(), *x.topk(0), *x[:0].topk(2)
        single = *x[0, 0].sort(), *x[0, 0].topk(1), *x[:, :1].sort()
        return *empty, *single, *x[:, :1].expand(4, 11).sort(stable=True), *x[:1].expand(3, 6).topk(2), x.msort()

    agrees(model, (torch.randn(4, 6),))


def test_the_readers_of_values_and_indices_are_an_epilogue(target, device):
    def router(logits, bias):
        weights, experts = logits.topk(3)
        return weights.sigmoid() * bias[experts], experts + 1

    engine = agrees(router, (torch.randn(50, 24), torch.randn(24)), target, device)
    assert "pointwise" not in [each.name for each in engine.report().kernels]


def test_a_saved_engine_keeps_its_scratch_entries(default_target, tmp_path):
    target, device = default_target
    x = awkward((2, 5000), torch.int16).to(device)
    build(Function(lambda x: x.argsort(stable=True)), (x,), target, device).save(tmp_path / "sort.engine")
    assert tw.load_engine(tmp_path / "sort.engine")(x).equal(x.argsort(stable=True))


@pytest.mark.parametrize("count", range(1, 18))
def test_a_threads_network_sorts_every_sequence_of_zeros_and_ones(count):
    """By the zero-one principle, it then sorts anything."""
    bits = [torch.arange(2**count) >> k & 1 for k in range(count)]
    for a, b in network(count):
        bits[a], bits[b] = bits[a] | bits[b], bits[a] & bits[b]
    assert torch.stack(bits).diff(dim=0).le(0).all()


def test_tied_integers_give_pytorchs_indices(default_target):
    target, device = default_target
    x = torch.randint(4, (5, 10, 5), device=device)
    with pytest.warns(UserWarning, match="topk"):
        engine = tw.compile_model(Function(lambda x: x.topk(3, 1).indices), (x,), target=target)
    assert torch.equal(engine(x), x.topk(3, 1).indices)
