"""Backward operators whose decompositions would store more, or scatter where a gather will do, or that have none."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, replaced
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.elementwise import elementwise, operand_element
from tilewright.graph.ops.gathers import clamped
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.pooling import pixels_covered
from tilewright.graph.ops.reductions import Along
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import both, divide, normal_logit, number, ratio, tree
from tilewright.graph.ops.sorting import sorted_along
from tilewright.graph.ops.views import position_along, start_of_slice
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expr import ZERO, Expr, all_of, as_expr, call, cast, const, equal, exprs, maximum, minimum, select
from tilewright.ir.size import Size, ceil_div, constant, is_narrow, product
from tilewright.kernels.indexed.embedding_gradient import EmbeddingGradient

Element: TypeAlias = Callable[[Index], Expr]
MOST_UNROLLED_WINDOWS = 16


# ---- Norms ----


def _wanted(results: Sequence[Fake | None], mask: Sequence[bool], *makers: Callable[[Fake], Value]) -> list[Any]:
    return [make(x) if x and is_wanted else None for x, is_wanted, make in zip(results, mask, makers, strict=True)]


def _summed(g: Builder, x: Value, dims: Sequence[int], term: Element, result: Fake) -> Value:
    if not dims:
        return g.map(result.shape, result.dtype, term)
    along = Along(g, x.sizes, dims)
    return along.finish(result, along.reduce("sum", term))


def _row_norm_backward(
    g: Builder, gradient: Value, x: Value, rank: int, mean: Value | None, scale: Value, weight: Value | None
) -> list[Callable[[Fake], Value]]:
    """Of the input, the weight and the bias. An RMSNorm has no mean."""
    along, rows = Along(g, x.sizes, range(-rank, 0)), range(len(x.sizes) - rank)

    def standard(i: Index) -> Expr:
        return (g.read(x, i) - g.element(mean, i, x.dtype) if mean else g.read(x, i)) * g.element(scale, i, x.dtype)

    def scaled(i: Index) -> Expr:
        return g.read(gradient, i) * g.element(weight, i, x.dtype) if weight else g.read(gradient, i)

    def of_input(result: Fake) -> Value:
        slope, share = along.reduce("sum", lambda i: scaled(i) * standard(i)), ratio(1, along.count, x.dtype)
        total = along.reduce("sum", scaled) if mean else lambda _: const(0, x.dtype)
        return g.map(
            x.sizes,
            result.dtype,
            lambda i: (scaled(i) - (standard(i) * slope(i) + total(i)) * share) * g.element(scale, i, x.dtype),
        )

    of_weight = partial(_summed, g, x, rows, lambda i: g.read(gradient, i) * standard(i))
    return [of_input, of_weight, partial(_summed, g, x, rows, partial(g.read, gradient))]


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    g: Builder,
    results: Sequence[Fake | None],
    gradient: Value,
    x: Value,
    shape: Sequence[Size],
    mean: Value,
    scale: Value,
    weight: Value | None,
    _bias: Value | None,
    mask: Sequence[bool],
) -> list[Any]:
    require(x.elements and gradient.dtype == x.dtype, "its input is empty")
    return _wanted(results, mask, *_row_norm_backward(g, gradient, x, len(shape), mean, scale, weight))


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(
    g: Builder,
    results: Sequence[Fake | None],
    gradient: Value,
    x: Value,
    shape: Sequence[Size],
    scale: Value,
    weight: Value | None,
    mask: Sequence[bool],
) -> list[Any]:
    require(x.elements and gradient.dtype == x.dtype, "its input is empty")
    return _wanted(results, mask, *_row_norm_backward(g, gradient, x, len(shape), None, scale, weight)[:2])


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    g: Builder,
    results: Sequence[Fake | None],
    gradient: Value,
    x: Value,
    weight: Value | None,
    running_mean: Any,
    running_var: Any,
    saved_mean: Any,
    saved_scale: Any,
    train: bool,
    eps: float,
    mask: Sequence[bool],
) -> list[Any]:
    require(x.elements and gradient.dtype == x.dtype, "its input is empty")
    along = Along(g, x.sizes, (0, *range(2, len(x.sizes))))

    def of_channel(value: Value, i: Index) -> Expr:
        return g.element(value, i[1:2], x.dtype)

    def scale(i: Index) -> Expr:
        return of_channel(saved_scale, i) if train else call("rsqrt", of_channel(running_var, i) + const(eps, x.dtype))

    def centred(i: Index) -> Expr:
        return g.read(x, i) - of_channel(saved_mean if train else running_mean, i)

    moment = along.reduce("sum", lambda i: g.read(gradient, i) * centred(i))
    total, share = along.reduce("sum", partial(g.read, gradient)), ratio(1, along.count, x.dtype)

    def of_input(i: Index) -> Expr:
        found = g.read(gradient, i)
        found = found - total(i) * share - centred(i) * (moment(i) * share * scale(i) * scale(i)) if train else found
        return found * (scale(i) * of_channel(weight, i) if weight else scale(i))

    return _wanted(
        results,
        mask,
        lambda result: g.map(x.sizes, result.dtype, of_input),
        lambda result: along.finish(result, lambda i: moment(i) * scale(i)),
        lambda result: along.finish(result, total),
    )


# ---- Activations ----


@lowers("gelu_backward")
def gelu_backward(g: Builder, result: Fake, gradient: Value, x: Value, approximate: str = "none") -> Value:
    def exact(dy: Expr, a: Expr) -> Expr:
        below = (call("erf", a * number(math.sqrt(0.5), a)) + number(1, a)) * number(0.5, a)
        below = call("fast_sigmoid", normal_logit(a)) if result.itemsize == 2 else below
        return dy * (below + a * call("fast_exp", a * a * number(-0.5, a)) * number((2 * math.pi) ** -0.5, a))

    def by_tanh(dy: Expr, a: Expr) -> Expr:
        slope, square = 2 * math.sqrt(2 / math.pi), a * a
        below = call("fast_sigmoid", a * (square * number(0.044715 * slope, a) + number(slope, a)))
        inner = square * number(3 * 0.044715 * slope, a) + number(slope, a)
        return dy * (below + a * below * (number(1, a) - below) * inner)

    return elementwise(g, result, by_tanh if approximate == "tanh" else exact, gradient, x)


@lowers("threshold_backward")
def threshold_backward(g: Builder, result: Fake, gradient: Value, x: Value, threshold: float) -> Value:
    def element(index: Index) -> Expr:
        given, limit = (operand_element(g, each, index, result.dtype, exact=True) for each in (x, threshold))
        return select(given <= limit, number(0, given), g.element(gradient, index, given.dtype))

    return g.map(result.shape, result.dtype, element)


@lowers("silu_backward")
def silu_backward(g: Builder, result: Fake, gradient: Value, x: Value) -> Value:
    def function(dy: Expr, a: Expr) -> Expr:
        gate = call("fast_sigmoid", a)
        return dy * gate * (a * (number(1, a) - gate) + number(1, a))

    return elementwise(g, result, function, gradient, x)


# ---- Embeddings ----


@torch.library.custom_op("tilewright::add_embedding_gradient", mutates_args=())
def add_embedding_gradient(table: Tensor, gradient: Tensor, indices: Tensor, padding_idx: int) -> Tensor:
    """The gradient of an embedding whose weight has another one, `table`, as a weight that is tied does."""
    return table + torch.ops.aten.embedding_dense_backward(gradient, indices, len(table), padding_idx, False)  # type: ignore[no-any-return]


@lowers("tilewright.add_embedding_gradient")
def added_to_table(g: Builder, result: Fake, table: Value, gradient: Value, indices: Value, padding_idx: int) -> Value:
    """The forward has checked the indices."""
    require(is_narrow(indices.elements) and is_narrow(table.sizes[0]), "it has too many rows")
    if not gradient.elements:
        return table

    def key(index: Index) -> Expr:
        found = cast(g.read(indices, indexing.unflatten(index[0], indices.sizes)), INT32)
        return select(equal(found, const(padding_idx)), const(-1), found)

    keys, rows = g.map((indices.elements,), torch.int32, key), g.reshape(gradient, (indices.elements, table.sizes[1]))
    return g.call(EmbeddingGradient(), table, rows, *sorted_along(g, keys, 0))[0]


@lowers("embedding_dense_backward")
def embedding_backward(
    g: Builder, result: Fake, gradient: Value, indices: Value, _rows: Size, padding_idx: int, scale_grad_by_freq: bool
) -> Value:
    require(not scale_grad_by_freq, "it scales by frequency")
    zeros = g.map(result.shape, result.dtype, lambda _: const(0, gradient.dtype))
    return added_to_table(g, result, zeros, gradient, indices, padding_idx)


# ---- Views ----


@lowers("slice_backward")
def slice_backward(
    g: Builder, result: Fake, gradient: Value, _shape: Any, dim: int, start: Size, _end: Any, step: Size
) -> Value:
    if not gradient.elements:
        return g.map(result.shape, result.dtype, lambda _: const(0, gradient.dtype))
    first = start_of_slice(start, result.shape[dim])

    def element(index: Index) -> Expr:
        found = padded_read(g, gradient, replaced(index, dim, (index[dim] - first) // step), 0)
        return select(equal((index[dim] - first) % step, ZERO), found, number(0, found))

    return g.map(result.shape, result.dtype, element)


@lowers("select_backward")
def select_backward(g: Builder, result: Fake, gradient: Value, _shape: Any, dim: int, index: Size) -> Value:
    axis, position = dim % len(result.shape), as_expr(position_along(index, result.shape[dim]))

    def element(i: Index) -> Expr:
        return select(equal(i[axis], position), g.read(gradient, (*i[:axis], *i[axis + 1 :])), const(0, gradient.dtype))

    return g.map(result.shape, result.dtype, element)


# ---- Pooling ----


def _per_axis(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * (rank if len(values) == 1 else 1)


def _over_windows(
    g: Builder,
    result: Fake,
    pooled: Value,
    counts: Sequence[Size],
    last: Callable[..., Index],
    term: Callable[..., Expr],
) -> Value:
    """Each pixel gathers `term(pixel, window)` from the windows that it may lie in: `counts` up to the `last`."""
    rank, extents = len(counts), pooled.sizes[-len(counts) :]

    def of(index: Index, back: Index) -> Expr:
        window = [i - step for i, step in zip(last(index[-rank:]), back, strict=True)]
        exists = all_of(both(i >= 0, i < extent) for i, extent in zip(window, extents, strict=True))
        found = term(index[-rank:], (*index[:-rank], *map(clamped, window, extents)))
        return select(exists, found, number(0, found))

    if all(isinstance(each, int) for each in counts) and product(counts) <= MOST_UNROLLED_WINDOWS:
        steps = [exprs(each) for each in itertools.product(*(range(constant(count)) for count in counts))]
        return g.map(result.shape, result.dtype, lambda index: tree(add, [of(index, each) for each in steps]))
    return g.map(result.shape, result.dtype, partial(g.read, g.reduce("sum", result.shape, counts, of)))


def _last_windows(steps: Sequence[int], pads: Sequence[int], pixel: Index) -> Index:
    return tuple((i + pad) // step for i, step, pad in zip(pixel, steps, pads, strict=True))


def _if_chosen(g: Builder, gradient: Value, indices: Value, image: Sequence[Size], pixel: Index, window: Index) -> Expr:
    dtype = INT32 if is_narrow(product(image)) else INT64
    is_chosen = equal(cast(g.read(indices, window), dtype), cast(indexing.offset(pixel, image), dtype))
    return select(is_chosen, g.read(gradient, window), const(0, gradient.dtype))


def _max_pool_backward(
    rank: int,
    g: Builder,
    result: Fake,
    gradient: Value,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    _ceil_mode: bool,
    indices: Value,
) -> Value:
    size, steps, pads, gaps = (_per_axis(x, rank) for x in (kernel_size, stride or kernel_size, padding, dilation))
    counts = [ceil_div((taps - 1) * gap + 1, step) for taps, gap, step in zip(size, gaps, steps, strict=True)]
    term = partial(_if_chosen, g, gradient, indices, x.sizes[-rank:])
    return _over_windows(g, result, gradient, counts, partial(_last_windows, steps, pads), term)


def _average_pool_backward(
    rank: int,
    g: Builder,
    result: Fake,
    gradient: Value,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    _ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Value:
    size, steps, pads = (_per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding))

    def term(pixel: Index, window: Index) -> Expr:
        starts = [i * step - pad for i, step, pad in zip(window[-rank:], steps, pads, strict=True)]
        covered = pixels_covered(starts, size, x.sizes[-rank:], pads if count_include_pad else [0] * rank)
        share = divide(g.read(gradient, window), cast(divisor_override or covered, gradient.dtype))
        is_inside = all_of(i < start + taps for i, start, taps in zip(pixel, starts, size, strict=True))
        return select(is_inside, share, number(0, share))

    counts = list(map(ceil_div, size, steps))
    return _over_windows(g, result, gradient, counts, partial(_last_windows, steps, pads), term)


def _adaptive_pool_backward(
    rank: int, g: Builder, result: Fake, gradient: Value, x: Value, indices: Value | None = None
) -> Value:
    """Of the maximum if there are `indices`, and otherwise of the average."""
    require(gradient.elements, "its result is empty")
    extents = list(zip(x.sizes[-rank:], gradient.sizes[-rank:], strict=True))

    def last(pixel: Index) -> Index:
        return tuple(((i + 1) * new - 1) // old for i, (old, new) in zip(pixel, extents, strict=True))

    def of_average(pixel: Index, window: Index) -> Expr:
        pairs = zip(window[-rank:], extents, strict=True)
        starts, ends = zip(*((i * old // new, ir.ceildiv((i + 1) * old, new)) for i, (old, new) in pairs), strict=True)
        count = ir.product(end - start for start, end in zip(starts, ends, strict=True))
        share = divide(g.read(gradient, window), cast(count, gradient.dtype))
        return select(all_of(i < end for i, end in zip(pixel, ends, strict=True)), share, number(0, share))

    term = partial(_if_chosen, g, gradient, indices, x.sizes[-rank:]) if indices else of_average
    return _over_windows(g, result, gradient, [ceil_div(new, old) + 1 for old, new in extents], last, term)


@lowers(*(f"replication_pad{rank}d_backward" for rank in (1, 2, 3)))
def replication_pad_backward(g: Builder, result: Fake, gradient: Value, x: Value, padding: Sequence[int]) -> Value:
    """An axis at a time. An edge gathers its copies, as a pixel does its windows."""
    for axis, before, after in zip(itertools.count(-1, -1), padding[::2], padding[1::2]):
        shape = replaced(gradient.sizes, axis, x.sizes[axis])
        gradient = _unreplicated(g, replace(result, shape=shape), gradient, axis, before, after)
    return gradient


def _unreplicated(g: Builder, result: Fake, gradient: Value, axis: int, before: int, after: int) -> Value:
    end = result.shape[axis] - 1

    def last(pixel: Index) -> Index:
        return select(pixel[0] < end, pixel[0] + before, as_expr(gradient.sizes[axis] - 1)), *pixel[1:]

    def term(pixel: Index, copy: Index) -> Expr:
        is_its_own = equal(minimum(maximum(copy[axis] - before, 0), end), pixel[0])
        return select(is_its_own, g.read(gradient, copy), const(0, gradient.dtype))

    return _over_windows(g, result, gradient, [max(before, 0) + max(after, 0) + 1, *[1] * (-axis - 1)], last, term)


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))
    lowers(f"avg_pool{_rank}d_backward")(partial(_average_pool_backward, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d_backward", f"adaptive_max_pool{_rank}d_backward")(
        partial(_adaptive_pool_backward, _rank)
    )
