"""The gradients of pooling and of replicated padding. Each pixel gathers from its windows, so none needs atomics."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import add

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, replaced
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.gathers import clamped
from tilewright.graph.ops.pooling import per_axis, pixels_covered
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import both, divide, number, tree
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expr import Expr, all_of, as_expr, cast, const, equal, exprs, maximum, minimum, select
from tilewright.ir.size import Size, ceil_div, constant, is_narrow, product

MOST_UNROLLED_WINDOWS = 16


def over_windows(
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


def _last_windows(steps: Sequence[Size], pads: Sequence[Size], pixel: Index) -> Index:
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
    size, steps, pads, gaps = (per_axis(x, rank) for x in (kernel_size, stride or kernel_size, padding, dilation))
    counts = [ceil_div((taps - 1) * gap + 1, step) for taps, gap, step in zip(size, gaps, steps, strict=True)]
    term = partial(_if_chosen, g, gradient, indices, x.sizes[-rank:])
    return over_windows(g, result, gradient, counts, partial(_last_windows, steps, pads), term)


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
    size, steps, pads = (per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding))

    def term(pixel: Index, window: Index) -> Expr:
        starts = [i * step - pad for i, step, pad in zip(window[-rank:], steps, pads, strict=True)]
        covered = pixels_covered(starts, size, x.sizes[-rank:], pads if count_include_pad else [0] * rank)
        share = divide(g.read(gradient, window), cast(divisor_override or covered, gradient.dtype))
        is_inside = all_of(i < start + taps for i, start, taps in zip(pixel, starts, size, strict=True))
        return select(is_inside, share, number(0, share))

    counts = list(map(ceil_div, size, steps))
    return over_windows(g, result, gradient, counts, partial(_last_windows, steps, pads), term)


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
    return over_windows(g, result, gradient, [ceil_div(new, old) + 1 for old, new in extents], last, term)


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

    return over_windows(g, result, gradient, [max(before, 0) + max(after, 0) + 1, *[1] * (-axis - 1)], last, term)


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))
    lowers(f"avg_pool{_rank}d_backward")(partial(_average_pool_backward, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d_backward", f"adaptive_max_pool{_rank}d_backward")(
        partial(_adaptive_pool_backward, _rank)
    )
