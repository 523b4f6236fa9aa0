"""Operators that follow indices in data: scatters that accumulate, searches and segments."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.graph.helpers import Function, agrees


def test_scatters_that_accumulate(target, device):
    def model(x, terms, rows, places, counts):
        return (
            x.index_add(0, rows, terms, alpha=2),
            x.scatter_add(0, places, terms),
            x.scatter_add(1, places[:3, :4] % 5, terms),
            x.index_put((rows,), terms, accumulate=True),
            x.index_put((rows, rows % 5), terms[:, 0], accumulate=True),
            x.index_put((x > 0,), terms[0, 0], accumulate=True),
            x.put(rows * 4 - 3, terms[:, 1], accumulate=True),
            counts.index_add(0, rows, places),
            torch.histc(terms, 7, -1, 2),
            torch.histc(terms, 4),
        )

    places, counts = torch.randint(9, (40, 5)), torch.randint(2**40, (9, 5))
    agrees(model, (torch.randn(9, 5), torch.randn(40, 5), torch.randint(8, (40,)), places, counts), target, device)


def test_rows_that_several_indices_choose_accumulate_whole(target, device):
    def model(x, terms, first, second):
        put = torch.ops.aten.index_put
        return put(x, [None, first, second], terms, True), put(x, [first % 2, None, second], terms[0, :, :, None], True)

    args = torch.randn(2, 4, 5, 3), torch.randn(2, 6, 7, 3), torch.randint(-4, 4, (6, 1)), torch.randint(-5, 5, (7,))
    agrees(model, args, target, device)


@pytest.mark.parametrize("reduction", ["prod", "mean", "amin"])
def test_scatters_that_reduce(reduction, target, device):
    def model(x, terms, rows, places):
        return x.index_reduce(0, rows, terms, reduction), x.scatter_reduce(
            0, places, terms, reduction, include_self=False
        )

    agrees(
        model,
        (torch.randn(9, 5), torch.randn(20, 5), torch.randint(8, (20,)), torch.randint(8, (20, 5))),
        target,
        device,
    )


def test_an_accumulation_repeats_its_bits_where_pytorchs_does():
    """No kernel for a GPU then has an atomic."""
    module, args = (
        Function(lambda x, rows, terms: x.index_add(0, rows, terms)),
        (torch.randn(4, 8), torch.tensor([1, 1, 3]), torch.randn(3, 8)),
    )
    engine = tw.accelerate(module, target="sim")

    def launched():
        with torch.no_grad():
            torch.testing.assert_close(engine(*args), args[0].index_add(0, *args[1:]))
        return {call.name for call in tw.engines(engine)[0].report().kernels}

    assert "scatter_add" in launched()
    torch.use_deterministic_algorithms(True)
    try:
        assert "scatter_add" not in launched()
    finally:
        torch.use_deterministic_algorithms(False)


def test_searches(target, device):
    def model(x, edges, rows, many, repeats):
        return (
            torch.bucketize(x, edges),
            torch.searchsorted(rows, x, right=True, out_int32=True),
            torch.searchsorted(x, rows, sorter=x.argsort(dim=1, stable=True)),
            torch.isin(x, edges[:5]),
            torch.isin(x, many, invert=True),
            x.repeat_interleave(repeats, dim=0, output_size=7),
            torch.nonzero_static(x > 3, size=150),
            x.masked_scatter(x < 0, rows.repeat(20, 1)),
        )

    x, many = torch.randint(-9, 9, (3, 70)).float(), torch.randint(-9, 9, (50,)).float() * 2
    x[0, 3], many[:30] = torch.inf, torch.nan
    args = x, torch.arange(-6.0, 6), torch.randint(-9, 9, (3, 11)).sort().values.float(), many, torch.tensor([3, 0, 4])
    agrees(model, args, target, device)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(mode, target, device):
    def model(table, words, offsets, weights):
        return (
            F.embedding_bag(words, table, offsets, mode=mode, per_sample_weights=weights if mode == "sum" else None),
            F.embedding_bag(words.view(5, 6), table, mode=mode, padding_idx=-2),
            torch.segment_reduce(weights, mode, lengths=offsets + 1, initial=0.5),
        )

    args = torch.randn(4, 33), torch.randint(4, (30,)), torch.tensor([0, 3, 3, 20]), torch.randn(30)
    agrees(model, args, target, device)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x.index_add(0, i, x[:2]), "out of range"),
        (lambda x, i: x.take(i * 9), "out of range"),
        (lambda x, i: F.embedding_bag(i * 0, x, i), "offsets"),
        (lambda x, i: x[:2].repeat_interleave(i, dim=0, output_size=1), "add up"),
        (lambda x, i: x.masked_scatter(torch.arange(5)[:, None] < i[1], x[0]), "fewer elements"),
    ],
)
def test_indices_are_checked(function, message):
    x = torch.randn(5, 3)
    engine = agrees(function, (x, torch.tensor([0, 1])))
    with pytest.raises(tw.TilewrightError, match=message):
        engine(x, torch.tensor([0, 5]))


def test_every_size_may_vary(target, device):
    def model(x, rows, terms):
        edges = terms[:, 0].sort().values
        return x.index_add(0, rows, terms), x.index_reduce(0, rows, terms, "amax"), torch.bucketize(x, edges)

    def inputs(n, count, width):
        return [
            each.to(device) for each in (torch.randn(n, width), torch.randint(n, (count,)), torch.randn(count, width))
        ]

    n, count, width = (torch.export.Dim(name, min=2, max=100) for name in ("n", "count", "width"))
    shapes = (({0: n, 1: width}, {0: count}, {0: count, 1: width}),)
    engine = tw.compile_model(Function(model), tuple(inputs(5, 6, 7)), target=target, dynamic_shapes=shapes)
    for sizes in ((2, 100, 3), (33, 2, 70)):
        torch.testing.assert_close(engine(*(args := inputs(*sizes))), model(*args))
    assert not engine.report().fallbacks


@pytest.mark.parametrize(
    "window",
    [{"kernel_size": 2, "stride": 2}, {"kernel_size": (3, 2), "dilation": (2, 3), "padding": (1, 2), "stride": (3, 1)}],
)
def test_windows_unfold_into_columns_and_fold_back(window, default_target):
    def function(x):
        columns = torch.nn.functional.unfold(x, **window)
        return columns, torch.nn.functional.fold(columns.cos(), x.shape[-2:], **window)

    agrees(function, [torch.randn(2, 3, 9, 8)], *default_target)
