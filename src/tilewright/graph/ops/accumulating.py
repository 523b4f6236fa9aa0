"""Scatters that accumulate."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import add, mul
from typing import Any

import torch

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, Operand, converted, replaced
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value, stored_type
from tilewright.graph.ops.gathers import (
    advanced_index,
    assigned,
    check_indices,
    clamped,
    flat_position,
    with_an_axis,
)
from tilewright.graph.ops.reductions import Along
from tilewright.graph.ops.registry import expect_shape, lowers, require
from tilewright.graph.ops.scalars import both, divide, larger, neutral, number, smaller, times, widened
from tilewright.graph.ops.searching import places_in
from tilewright.graph.ops.sorting import sorted_along
from tilewright.ir.dtypes import BOOL, FLOAT64, INT32, DType
from tilewright.ir.expr import ONE, ZERO, Expr, call, cast, const, equal, maximum, select
from tilewright.ir.size import hint, is_narrow, product
from tilewright.kernels.core.combiners import CombinerName
from tilewright.kernels.indexed.accumulate import Accumulate
from tilewright.kernels.indexed.segments import Segments

Element = Callable[[Index], Expr]
FEW_TERMS = 8
REDUCTIONS: dict[str, CombinerName] = {
    "sum": "sum", "add": "sum", "mean": "sum", "prod": "prod", "multiply": "prod", "amax": "amax", "max": "amax",
    "amin": "amin", "min": "amin",
}  # fmt: skip
_EXTREMES: tuple[CombinerName, ...] = ("amin", "amax")
COMBINE: dict[CombinerName, Callable[[Expr, Expr], Expr]] = {"sum": add, "prod": mul, "amax": larger, "amin": smaller}


def _uses_atomics(g: Builder, name: CombinerName, dtype: DType, *, in_order: bool) -> bool:
    may_race = not (dtype.is_float and (in_order or torch.are_deterministic_algorithms_enabled()))
    return name == "sum" and may_race and not g.machine.is_cpu


def _combined(g: Builder, start: Value, places: Value, terms: Value, name: CombinerName, *, in_order: bool) -> Value:
    """(batch, D, columns) `start`, with each of the (batch, K, columns) `terms` combined in at its place along D.

    Where a GPU's atomics would not do, the places are sorted, which makes each total a segment.
    """
    if g.machine.is_cpu or _uses_atomics(g, name, start.dtype, in_order=in_order):
        stored = g.operand(g.distinct(places), "strided")
        return g.call(Accumulate(name), start, g.expand(stored, places.sizes), terms)[0]
    (batch, extent, columns), places = start.sizes, g.distinct(places)
    if places.sizes[2] != 1:  # Each column is then a batch of its own.
        operands = start, g.expand(places, terms.sizes), terms
        start, places, terms = (g.reshape(g.transposed(x), (batch * columns, x.sizes[1], 1)) for x in operands)
        found = _combined(g, start, places, terms, name, in_order=True)
        return g.transposed(g.reshape(found, (batch, columns, extent)))
    count = terms.sizes[1]
    ascending, order = sorted_along(
        g, g.reshape(g.expand(places, (places.sizes[0], count, 1)), (places.sizes[0], count)), 1
    )
    bounds = places_in(g, ascending, g.map((places.sizes[0], extent + 1), places.stored, lambda i: i[1]), right=False)
    [found] = g.call(Segments(name, start.stored), terms, *(g.expand(x, (batch, x.sizes[1])) for x in (order, bounds)))
    return g.map(start.sizes, start.stored, lambda i: COMBINE[name](g.read(start, i), g.read(found, i)))


def accumulated(
    g: Builder,
    x: Value,
    dim: int,
    terms: Value,
    place: Element,
    reduction: str = "sum",
    *,
    includes_self: bool = True,
    in_order: bool = False,
    may_round: bool = False,
) -> Value:
    """`x`, with each of the terms combined in at `place` along `dim`. Their other axes are those of `x`.

    With `may_round`, PyTorch's own kernel rounds a total after each term. So do we where the terms are few, since a
    copy of `x` in float32 would then take most of the time.
    """
    if not (terms.elements and x.elements):
        return x
    name, dtype, dim = REDUCTIONS[reduction], widened(x.dtype), dim % len(x.sizes)
    name = {"sum": "amax", "prod": "amin"}.get(name, name) if x.dtype == BOOL else name  # type: ignore[assignment]
    index = torch.int32 if is_narrow(x.sizes[dim]) else torch.int64
    is_sparse = hint(terms.sizes[dim]) <= FEW_TERMS * hint(x.sizes[dim])
    if may_round and is_sparse and x.dtype.is_float and _uses_atomics(g, name, x.dtype, in_order=in_order):
        dtype = stored_type(x.stored)

    def in_three_axes(value: Value) -> Value:
        return g.reshape(value, (product(x.sizes[:dim]), value.sizes[dim], product(x.sizes[dim + 1 :])))

    def combined(start: Element, terms: Value, name: CombinerName, dtype: DType) -> Element:
        places = g.map(terms.sizes, index, lambda i: clamped(place(i), x.sizes[dim]))
        totals, places, terms = map(in_three_axes, (g.map(x.sizes, dtype.as_torch(), start), places, terms))
        return partial(g.read, g.reshape(_combined(g, totals, places, terms, name, in_order=in_order), x.sizes))

    def start(i: Index) -> Expr:
        return g.element(x, i, dtype) if includes_self else neutral(name, dtype)

    total = combined(start, terms, name, dtype)
    if includes_self and reduction != "mean":
        return g.map(x.sizes, x.stored, total)
    count = combined(lambda _: const(int(includes_self)), g.map(terms.sizes, torch.int32, lambda _: ONE), "sum", INT32)

    def element(i: Index) -> Expr:
        found, divisor = total(i), cast(maximum(count(i), 1), dtype)
        found = found if reduction != "mean" else divide(found, divisor) if dtype.is_float else found // divisor
        return select(count(i) > 0, converted(found, x.dtype), g.read(x, i))

    return g.map(x.sizes, x.stored, element)


def _at_flat_places(g: Builder, x: Value, terms: Value, place: Element, *how: Any, **options: Any) -> Value:
    """As `accumulated`, where `place` counts through all of `x` in row-major order."""
    flat, terms_in_a_row = g.reshape(x, (x.elements,)), g.reshape(terms, (terms.elements,))
    found = accumulated(
        g, flat, 0, terms_in_a_row, lambda i: place(indexing.unflatten(i[0], terms.sizes)), *how, **options
    )
    return g.reshape(found, x.sizes)


@lowers("index_reduce")
def index_reduce(
    g: Builder, result: Fake, x: Value, dim: int, indices: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    x, indices, source = (with_an_axis(g, each) for each in (x, indices, source))
    expect_shape(source.sizes, replaced(x.sizes, dim, indices.elements))
    check_indices(g, indices, 0, x.sizes[dim])
    found = accumulated(
        g, x, dim, source, lambda i: g.read(indices, [i[dim]]), reduce, includes_self=include_self, may_round=True
    )
    return g.reshape(found, result.shape)


@lowers("index_add")
def index_add(g: Builder, result: Fake, x: Value, dim: int, indices: Value, source: Value, alpha: Operand = 1) -> Value:
    def scaled(i: Index) -> Expr:
        return times(g.read(source, i), g.element(alpha, i, x.dtype))

    return index_reduce(
        g, result, x, dim, indices, source if alpha == 1 else g.map(source.sizes, x.stored, scaled), "sum"
    )


@lowers("scatter_reduce.two", "scatter_add.default", "scatter.reduce", "scatter.value_reduce")
def scatter_reduce(
    g: Builder,
    result: Fake,
    x: Value,
    dim: int,
    indices: Value,
    source: Operand,
    reduce: str = "sum",
    include_self: bool = True,
) -> Value:
    x, indices = with_an_axis(g, x), with_an_axis(g, indices)
    if not indices.elements:
        return g.reshape(x, result.shape)
    check_indices(g, indices, 0, x.sizes[dim])
    terms = g.map(indices.sizes, x.stored, lambda i: g.element(source, i, x.dtype))
    if replaced(indices.sizes, dim, 0) == replaced(x.sizes, dim, 0):
        found = accumulated(
            g, x, dim, terms, partial(g.read, indices), reduce, includes_self=include_self, may_round=True
        )
    else:

        def place(i: Index) -> Expr:
            return indexing.offset(replaced(i, dim, clamped(g.read(indices, i), x.sizes[dim])), x.sizes)

        found = _at_flat_places(g, x, terms, place, reduce, includes_self=include_self, may_round=True)
    return g.reshape(found, result.shape)


def add_at(g: Builder, x: Value, indices: Sequence[Value | None], values: Value) -> Value:
    """`x[indices] += values`, where repeats add up. PyTorch sorts them on a GPU, so its bits repeat there too."""
    sizes, place = advanced_index(g, x, indices)
    terms = assigned(g, values, sizes)
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    if (last := axes[-1]) - (first := axes[0]) >= len(axes):
        return _at_flat_places(
            g, x, terms, lambda i: indexing.offset([*map(clamped, place(i), x.sizes)], x.sizes), in_order=True
        )
    # Neighbouring axes become one, so that whole rows share an index, and only those indices are sorted.
    before, chosen, after = x.sizes[:first], x.sizes[first : last + 1], x.sizes[last + 1 :]
    block = sizes[first : len(sizes) - len(after)]

    def row(i: Index) -> Expr:
        found = place((*i[:first], *indexing.unflatten(i[first], block), *i[first + 1 :]))
        return indexing.offset([*map(clamped, found[first : last + 1], chosen)], chosen)

    rows, terms = (g.reshape(y, (*before, product(own), *after)) for y, own in ((x, chosen), (terms, block)))
    return g.reshape(accumulated(g, rows, first, terms, row, in_order=True), x.sizes)


def add_at_flat_places(g: Builder, x: Value, indices: Value, values: Value) -> Value:
    return _at_flat_places(g, x, g.reshape(values, indices.sizes), partial(flat_position, g, x, indices))


@lowers("histc")
def histogram(g: Builder, result: Fake, x: Value, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    """If `min` equals `max`, the range is that of the data."""
    x, wide = g.reshape(x, (x.elements,)), x.dtype if x.dtype.is_float else FLOAT64
    low, high = cast(min, wide), cast(max, wide)
    require(min <= max and math.isfinite(max - min), "of its range")
    if min == max and x.elements:
        ends = (Along(g, x.sizes, 0).reduce(name, lambda i: cast(g.exact(x, i), wide)) for name in _EXTREMES)
        least, most = (each((ZERO,)) for each in ends)
        are_finite = both(call("isfinite", least), call("isfinite", most))
        g.check((), lambda _: are_finite, f"the range of the input of `{g.name}` is not finite")
        low, high = (select(equal(least, most), end + number(step, end), end) for end, step in ((least, -1), (most, 1)))

    def place(i: Index) -> Expr:
        scaled = divide((cast(g.exact(x, i), wide) - low) * number(bins, low), high - low)
        return cast(select(is_inside(i), scaled, number(0, low)), INT32)

    def is_inside(i: Index) -> Expr:
        return both(cast(g.exact(x, i), wide) >= low, cast(g.exact(x, i), wide) <= high)

    counts = accumulated(
        g, g.map((bins,), torch.int64, lambda _: ZERO), 0, g.map(x.sizes, torch.int32, is_inside), place
    )
    return g.map(result.shape, result.dtype, partial(g.read, counts))
