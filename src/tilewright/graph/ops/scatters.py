"""Writes to parts of a tensor. Those that accumulate are in `accumulating`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, Operand, broadcast, replaced
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops import views
from tilewright.graph.ops.accumulating import add_at, add_at_flat_places
from tilewright.graph.ops.gathers import (
    advanced_index,
    assigned,
    flat_position,
    gathered,
    position_in,
    within_bounds,
)
from tilewright.graph.ops.registry import expect, expect_shape, lowers, require
from tilewright.graph.ops.scalars import plus
from tilewright.graph.ops.scans import running_count
from tilewright.graph.ops.views import position_along, start_of_slice
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import ZERO, Expr, as_expr, cast, const, select
from tilewright.ir.size import Size, ceil_div, constant, equal, maximum, minimum, proves

MOST_INTERLEAVED = 4


def _put_under_mask(g: Builder, x: Value, axis: int, mask: Value, values: Value, *, accumulate: bool) -> Value:
    """`x[mask] = values` is a choice, if each place that the mask picks gets the same."""
    end = axis + len(mask.sizes)
    expect_shape(mask.sizes, x.sizes[axis:end])
    sizes = (1,) * len(x.sizes) + values.sizes
    require(mask.sizes and sizes[end - len(x.sizes) - 1] == 1, "it gives each place of a mask its own value")
    expect_shape(values.sizes, (*x.sizes[:axis], 1, *x.sizes[end:]), broadcasts=True)
    values = g.reshape(values, sizes[-(len(x.sizes) - len(mask.sizes) + 1) :])

    def element(index: Index) -> Expr:
        given = g.element(values, (*index[:axis], ZERO, *index[end:]), x.dtype)
        old = g.read(x, index)
        return select(g.read(mask, index[axis:end]), plus(old, given) if accumulate else given, old)

    return g.map(x.sizes, x.stored, element)


@lowers("index_put")
def index_put(
    g: Builder, result: Fake, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    chosen = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(chosen) == 1 and chosen[0][1].dtype == BOOL:
        return _put_under_mask(g, x, *chosen[0], values, accumulate=accumulate)
    if accumulate:
        return add_at(g, x, indices, values)
    sizes, place = advanced_index(g, x, indices)
    return g.scatter(x, assigned(g, values, sizes), place)


@lowers("index_copy.default")
def index_copy(g: Builder, result: Fake, x: Value, dim: int, indices: Value, source: Value) -> Value:
    require(x.sizes and len(source.sizes) == len(x.sizes), "it has no axes")
    position = partial(position_in, g, indices, size=x.sizes[dim], wraps=False)
    return g.scatter(x, source, lambda index: replaced(index, dim, position([index[dim]])))


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(g: Builder, result: Fake, x: Value, dim: int, indices: Value, value: Operand) -> Value:
    """PyTorch decomposes it into `index_copy`, which rejects the negative indices that it takes."""
    require(x.sizes, "it has no axes")
    filling = g.map(replaced(x.sizes, dim, indices.elements), x.stored, lambda _: g.element(value, (), x.dtype))
    position = partial(position_in, g, indices, size=x.sizes[dim], wraps=True)
    return g.scatter(x, filling, lambda index: replaced(index, dim, position([index[dim]])))


@lowers("scatter.src", "scatter.value")
def scatter(g: Builder, result: Fake, x: Value, dim: int, indices: Value, source: Operand) -> Value:
    require(x.sizes and len(indices.sizes) == len(x.sizes), "it has no axes")
    if isinstance(source, Value):
        require(len(source.sizes) == len(x.sizes), "it has no axes")
        written = g.view(source, indices.sizes, tuple)
    else:
        written = g.map(indices.sizes, x.stored, lambda _: cast(source, x.dtype))
    return g.scatter(x, written, lambda i: replaced(i, dim, position_in(g, indices, i, x.sizes[dim], wraps=False)))


@lowers("slice_scatter")
def slice_scatter(
    g: Builder, result: Fake, x: Value, src: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    first, extent = start_of_slice(start, x.sizes[dim]), x.sizes[dim]
    last = extent if end is None else minimum(start_of_slice(end, extent), extent)
    expect_shape(src.sizes, replaced(x.sizes, dim, ceil_div(maximum(last - first, 0), step)))
    if src.sizes == x.sizes:
        return src
    if isinstance(step, int) and 1 < step <= MOST_INTERLEAVED and proves(equal(src.sizes[dim] * step, extent)):
        return _interleaved(g, x, src, dim, constant(first), step)
    return g.scatter(x, src, lambda index: replaced(index, dim, index[dim] * step + first))


def _interleaved(g: Builder, x: Value, src: Value, dim: int, first: int, step: int) -> Value:
    """Strided writes would fill a part of each sector. As a map, all the slices are written by one kernel."""

    def element(index: Index) -> Expr:
        given = g.element(src, replaced(index, dim, index[dim] // step), x.dtype)
        return select((index[dim] + (step - first)) % step < 1, given, g.read(x, index))

    return g.map(x.sizes, x.stored, element)


@lowers("select_scatter")
def select_scatter(g: Builder, result: Fake, x: Value, src: Value, dim: int, index: Size) -> Value:
    axis, first = dim % len(x.sizes), position_along(index, x.sizes[dim])
    expect_shape(src.sizes, (*x.sizes[:axis], *x.sizes[axis + 1 :]))
    return slice_scatter(g, result, x, g.reshape(src, replaced(x.sizes, dim, 1)), dim, first, first + 1)


@lowers("diagonal_scatter")
def diagonal_scatter(
    g: Builder, result: Fake, x: Value, src: Value, offset: Size = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    others = [size for axis, size in enumerate(x.sizes) if axis not in (dim1 % len(x.sizes), dim2 % len(x.sizes))]
    length = minimum(x.sizes[dim1] + minimum(offset, 0), x.sizes[dim2] - maximum(offset, 0))
    expect_shape(src.sizes, (*others, maximum(length, 0)))
    return g.scatter(x, src, partial(views.on_diagonal, len(x.sizes), offset, dim1, dim2))


def _at_flat_places(g: Builder, x: Value, source: Value, place: Callable[[Index], Expr]) -> Value:
    return g.reshape(g.scatter(g.reshape(x, (x.elements,)), source, lambda index: [place(index)]), x.sizes)


@lowers("as_strided_scatter")
def strided_scatter(
    g: Builder,
    result: Fake,
    x: Value,
    src: Value,
    size: Any,
    stride: Sequence[Size],
    storage_offset: Size | None = None,
) -> Value:
    expect_shape(src.sizes, size)
    return _at_flat_places(g, x, src, views.strided_position(x, size, stride, storage_offset))


@lowers("put")
def put(g: Builder, result: Fake, x: Value, indices: Value, source: Value, accumulate: bool = False) -> Value:
    expect(equal(source.elements, indices.elements))
    if accumulate:
        return add_at_flat_places(g, x, indices, source)
    return _at_flat_places(g, x, g.reshape(source, indices.sizes), partial(flat_position, g, x, indices))


@lowers("_unsafe_masked_index_put_accumulate")
def masked_accumulate(
    g: Builder, result: Fake, x: Value, mask: Value, indices: Sequence[Value | None], values: Value
) -> Value:
    sizes, nothing = broadcast(mask.sizes, values.sizes), const(0, x.dtype)
    terms = g.map(sizes, x.stored, lambda i: select(g.element(mask, i), g.element(values, i, x.dtype), nothing))
    return add_at(g, x, within_bounds(g, x, indices), terms)


@lowers("masked_scatter")
def masked_scatter(g: Builder, result: Fake, x: Value, mask: Value, source: Value) -> Value:
    """A gather: each place that the mask picks takes the element that is numbered by the picks before it."""
    mask, flat = g.expand(mask, result.shape), g.reshape(source, (source.elements,))
    picks = running_count(g, g.reshape(mask, (mask.elements,)))
    enough = g.read(picks, [as_expr(mask.elements - 1)]) <= source.elements
    g.check((), lambda _: enough, f"the source of `{g.name}` has fewer elements than its mask picks")

    def element(index: Index) -> Expr:
        number = g.read(picks, [indexing.offset(index, result.shape)]) - 1
        return select(g.read(mask, index), gathered(g, flat, [number]), g.element(x, index))

    return g.map(result.shape, result.dtype, element)
