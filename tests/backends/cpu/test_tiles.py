"""Tile operations: GEMMs, reductions, copies and im2col."""

import itertools
import math

import pytest
import torch

from tests.backends.cpu.programs import Bench, region, tile, whole
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import FALSE, TRUE, ZERO, const, equal
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import Copy, Fill, For, Gemm, If, Im2col, Reduce, Window


def staged(bench, value, scope="shared"):
    """A tile, and the copy that fills it with `value`."""
    source = bench.tensor(value)
    buffer = tile("tile", value.shape, source.dtype, scope)
    return buffer, Copy(whole(buffer), whole(source))


def small_integers(shape, dtype):
    """Values that every type holds, and whose sums of products are exact."""
    return torch.randint(-4, 5, shape).float().to(dtype)


@pytest.mark.parametrize(
    ("a_type", "b_type", "c_type"),
    [
        (torch.float32, torch.float32, torch.float32),
        (torch.float16, torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.float8_e4m3fn, torch.float8_e5m2, torch.float32),
        (torch.int8, torch.int8, torch.int32),
        (torch.float64, torch.float64, torch.float64),
    ],
)
def test_gemm_takes_any_shape_order_and_slice(a_type, b_type, c_type):
    bench, cases = Bench(), []
    a_all, b_all, c_all = (small_integers((2, 100, 100), dtype) for dtype in (a_type, b_type, c_type))
    (a, load_a), (b, load_b), (c, load_c) = staged(bench, a_all), staged(bench, b_all), staged(bench, c_all, "fragment")
    shapes = [(1, 1, 1), (8, 16, 8), (64, 64, 32), (13, 40, 7), (17, 91, 35), (5, 7, 96)]
    orders = [(1, 2), (2, 1)]
    choices = list(itertools.product(shapes, orders, orders, [*orders, (1, 2)]))
    result = torch.empty(len(choices), *c_all.shape, dtype=c_type)
    out, body = bench.tensor(result), [load_a, load_b]

    def view(tensor, shape, axes):
        return (tensor[1, 2:, 3:] if axes == (1, 2) else tensor[1, 2:, 3:].T)[: shape[0], : shape[1]]

    for index, ((m, n, k), a_axes, b_axes, c_axes) in enumerate(choices):
        accumulate, parts = index % 5 < 3, ((c, (m, n), c_axes), (a, (m, k), a_axes), (b, (k, n), b_axes))
        gemm = Gemm(*(region(buffer, (1, 2, 3), shape, axes) for buffer, shape, axes in parts), const(accumulate))
        expected = c_all.double().clone()
        part = view(expected, (m, n), c_axes)
        part[:] = part * accumulate + view(a_all.double(), (m, k), a_axes) @ view(b_all.double(), (k, n), b_axes)
        cases.append((gemm, expected))

    def one_case(block):
        chosen = [If(equal(block, index), (gemm,)) for index, (gemm, _) in enumerate(cases)]
        return [*body, load_c, *chosen, Copy(region(out, (block, 0, 0, 0), c_all.shape), whole(c))]

    bench.add(one_case, grid=[len(cases)])
    bench.run()
    assert torch.equal(result.double(), torch.stack([expected for _, expected in cases]))


def test_a_ragged_float32_gemm_keeps_full_precision():
    (m, n, k), (tile_m, tile_n, tile_k) = (150, 77, 203), (64, 48, 32)
    x, y, result = torch.randn(m, k), torch.randn(k, n), torch.full((m + 9, n + 9), math.nan)
    bench = Bench()
    a, b, c = bench.tensor(x), bench.tensor(y), bench.tensor(result[:m, :n])
    a_tile, b_tile = tile("a", (tile_m, tile_k)), tile("b", (tile_k, tile_n))
    total, step = tile("total", (tile_m, tile_n), scope="fragment"), counter("step", 7)

    def body(column, row):
        loop = (
            Copy(whole(a_tile), region(a, (row * tile_m, step * tile_k), a_tile.shape)),
            Copy(whole(b_tile), region(b, (step * tile_k, column * tile_n), b_tile.shape)),
            Gemm(whole(total), whole(a_tile), whole(b_tile), step > 0),
        )
        return [For(step, const(7), loop), Copy(region(c, (row * tile_m, column * tile_n), total.shape), whole(total))]

    bench.add(body, grid=(2, 3))
    bench.run()
    torch.testing.assert_close(result[:m, :n], (x.double() @ y.double()).float(), rtol=0, atol=3e-5)
    assert result.isnan().sum() == result.numel() - m * n


def test_a_float16_accumulator_is_rounded_once():
    bench, result = Bench(), torch.empty(2, 2, dtype=torch.float16)
    ones, load = staged(bench, torch.ones(2, 8, dtype=torch.float16))
    total = tile("total", (2, 2), "float16", "fragment")
    gemm = Gemm(whole(total), whole(ones), region(ones, (0, 0), (8, 2), (1, 0)), TRUE)
    start = Fill(whole(total), const(2048, total.dtype))  # Adding 1 at a time would leave it there.
    bench.add([load, start, gemm, Copy(whole(bench.tensor(result)), whole(total))])
    bench.run()
    assert result.unique().tolist() == [2056]


def test_a_gemm_may_write_its_own_operand():
    bench, x, result = Bench(), small_integers((64, 64), torch.float32), torch.empty(64, 64)
    a, load = staged(bench, x, "fragment")
    bench.add([load, Gemm(whole(a), whole(a), whole(a), FALSE), Copy(whole(bench.tensor(result)), whole(a))])
    bench.run()
    assert torch.equal(result, x @ x)


def reduced(bench, value, axis, op, start, **options):
    """Adds a reduction into `start`, and returns the tensor that it will fill."""
    result = torch.empty_like(start)
    (source, load), (target, load_start) = staged(bench, value), staged(bench, start, "fragment")
    reduction = Reduce(whole(target), whole(source), axis, op, **options)
    bench.add([load, load_start, reduction, Copy(whole(bench.tensor(result)), whole(target))])
    return result


def test_reductions_take_any_axis_and_length():
    bench, cases = Bench(), []
    references = {"+": torch.sum, "max": torch.amax, "min": torch.amin}
    shapes = [((3, 5, 77), 0), ((3, 5, 77), 1), ((3, 5, 77), 2), ((4, 1), 1), ((229,), 0), ((2, 6), 1)]
    for (shape, axis), (op, reference) in itertools.product(shapes, references.items()):
        absolute, accumulate = len(cases) % 2 == 0, len(cases) % 4 < 2
        value = torch.randint(-1000, 1000, shape).float()
        start = torch.randint(-1000, 1000, value.sum(axis).shape).float()
        expected = reference(value.abs() if absolute else value, axis)
        expected = reference(torch.stack([expected, start]), 0) if accumulate else expected
        cases.append((reduced(bench, value, axis, op, start, absolute=absolute, accumulate=accumulate), expected))
    bench.run()
    for actual, expected in cases:
        assert torch.equal(actual, expected)


def test_reductions_follow_the_rules_for_types_and_nan():
    bench, zero = Bench(), torch.zeros(1)
    with_nan = torch.arange(40.0).index_fill(0, torch.tensor([0, 39]), math.nan)[None]
    bits = torch.tensor([[7, 13, 5, 21]], dtype=torch.int32)
    results = [
        reduced(bench, with_nan, 1, "max", zero),
        reduced(bench, with_nan, 1, "max", zero, propagate_nan=True),
        reduced(bench, torch.ones(3000, 1).half(), 0, "+", zero.half()),  # In float16 it would stop at 2048.
        reduced(bench, torch.full((1, 10), 1.9), 1, "+", zero.int()),
        *(reduced(bench, bits, 1, op, zero.int()) for op in "&|^"),
    ]
    bench.run()
    assert [str(result.item()) for result in results] == ["38.0", "nan", "3000.0", "10", "5", "31", "26"]


def test_a_copy_reads_zero_and_writes_nothing_outside_either_buffer():
    bench, x = Bench(), torch.randn(20, 50).T
    results = torch.full((5, 5, 30, 30), 9.0, dtype=torch.float64)
    source, out, buffer = bench.tensor(x), bench.tensor(results), tile("tile", (30, 30), "float64")

    def body(u, v):
        load = Copy(
            region(buffer, (u * 5 - 10, v * 5 - 10), (30, 30)), region(source, (v * 25 - 40, u * 9 - 15), (30, 30))
        )
        return [
            Fill(whole(buffer), const(7, DType("float64"))),
            load,
            Copy(region(out, (u, v, 0, 0), (30, 30)), whole(buffer)),
        ]

    bench.add(body, grid=(5, 5))
    bench.run()
    padded = torch.nn.functional.pad(x, (50, 50, 50, 50))
    for u, v in itertools.product(range(5), repeat=2):
        expected = torch.full((50, 50), 7.0, dtype=torch.float64)
        expected[u * 5 :, v * 5 :][:30, :30] = padded[v * 25 + 10 :, u * 9 + 35 :][:30, :30]
        assert torch.equal(results[u, v], expected[10:40, 10:40])


@pytest.mark.parametrize("channels", [3, 32])
def test_im2col_matches_unfold(channels):
    bench, image = Bench(), torch.randn(2, 9, 11, channels)
    padded = torch.nn.functional.pad(image.permute(0, 3, 1, 2), (2, 1, 1, 0))
    patches = torch.nn.functional.unfold(padded, (3, 2), dilation=(1, 2), stride=(2, 1))
    expected = patches.unflatten(1, (channels, 6)).permute(0, 3, 2, 1).reshape(-1, 6 * channels)
    grid = [size // 16 + 1 for size in expected.shape]
    result = torch.full([16 * size for size in grid], math.nan)
    source, out, buffer = bench.tensor(image), bench.tensor(result), tile("patch", (16, 16))
    windows = (Window(3, 2, 1, 1, 0), Window(2, 1, 2, 2, 1))

    def body(row, column):
        corner = row * 16, column * 16
        load = Im2col(whole(buffer), source, *corner, windows, ZERO, source.shape[-1])
        return [load, Copy(region(out, corner, (16, 16)), whole(buffer))]

    bench.add(body, grid)
    bench.run()
    assert torch.equal(result[: len(expected), : 6 * channels], expected)
    assert result.count_nonzero() == expected.count_nonzero()
