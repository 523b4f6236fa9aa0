"""Binary search, and the operators that are a search in a sorted tensor or in a running count."""

from functools import partial
from typing import Any

import torch

from tilewright.graph.ir.builder import Builder, Operand
from tilewright.graph.ir.indexing import Index, unflatten
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.elementwise import common_type, operand_element
from tilewright.graph.ops.factories import full
from tilewright.graph.ops.gathers import gathered, position_in
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import both
from tilewright.graph.ops.scans import running_count, scanned
from tilewright.graph.ops.sorting import sorted_along
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expr import ZERO, Expr, as_expr, binary, cast, const, equal, select
from tilewright.ir.size import Size, product, proves
from tilewright.kernels.indexed.search import Search

MOST_COMPARED = 32  # `isin` compares each element with this many, and searches among more.


def places_in(g: Builder, ascending: Value, values: Value, *, right: bool) -> Value:
    """Each value's place in its own row of `ascending`, or in its only row."""
    if not (ascending.elements and values.elements):
        return g.map(values.sizes, torch.int64, lambda _: ZERO)
    rows = product(ascending.sizes[:-1])
    operands = g.reshape(ascending, (rows, ascending.sizes[-1])), g.reshape(values, (rows, values.elements // rows))
    return g.reshape(g.call(Search(right), *operands)[0], values.sizes)


def _in_common(g: Builder, dtype: torch.dtype, x: Operand) -> Value:
    sizes = x.sizes if isinstance(x, Value) else ()
    stored = torch.uint8 if dtype == torch.bool else dtype
    return g.map(sizes, stored, lambda index: operand_element(g, x, index, dtype, exact=True))


@lowers("searchsorted")
def search_sorted(
    g: Builder,
    result: Fake,
    ascending: Value,
    values: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    def in_order(unsorted: Value, sorter: Value, index: Index) -> Expr:
        return gathered(g, unsorted, (*index[:-1], position_in(g, sorter, index, unsorted.sizes[-1], wraps=False)))

    if sorter is not None:
        ascending = g.map(ascending.sizes, ascending.stored, partial(in_order, ascending, sorter))
    operands = map(partial(_in_common, g, common_type(ascending, values)), (ascending, values))
    return g.map(result.shape, result.dtype, partial(g.read, places_in(g, *operands, right=right or side == "right")))


@lowers("bucketize")
def bucketize(
    g: Builder, result: Fake, x: Operand, boundaries: Value, out_int32: bool = False, right: bool = False
) -> Value:
    return search_sorted(g, result, boundaries, x, right=right)


@lowers("isin")
def is_in(
    g: Builder, result: Fake, elements: Operand, tests: Operand, assume_unique: bool = False, invert: bool = False
) -> Value:
    x, among = map(partial(_in_common, g, common_type(elements, tests)), (elements, tests))
    among = g.reshape(among, (among.elements,))
    if proves(among.elements <= MOST_COMPARED):
        found = g.reduce("max", x.sizes, among.sizes, lambda i, k: cast(equal(g.read(x, i), g.read(among, k)), INT32))
        return g.map(x.sizes, result.dtype, lambda index: equal(g.read(found, index), int(not invert)))
    ascending = sorted_along(g, among, 0)[0]

    def without_nan(index: Index) -> Expr:
        """A search would pass a NaN that it probes. No number equals one, so they are searched as infinities."""
        found = g.read(ascending, index)
        return select(equal(found, found), found, const(found.dtype.limits[1], found.dtype))

    places = places_in(g, g.map(among.sizes, among.stored, without_nan), x, right=False)

    def element(index: Index) -> Expr:
        return binary("!=" if invert else "==", gathered(g, ascending, [g.read(places, index)]), g.read(x, index))

    return g.map(x.sizes, result.dtype, element)


def owners(g: Builder, ends: Value, count: Size) -> Value:
    """Of `count` places, which run each lies in, given where the runs end."""
    return places_in(g, ends, g.map((count,), ends.stored, lambda index: index[0]), right=True)


@lowers("repeat_interleave.Tensor")
def runs(g: Builder, result: Fake, repeats: Value, output_size: Any = None) -> Value:
    require(repeats.elements, "it has no repeats")
    ends = scanned(g, "sum", repeats, 0, INT64, torch.int64)
    total = g.read(ends, [as_expr(repeats.elements - 1)])
    message = f"the repeats of `{g.name}` must add up to its output_size, and none may be negative"
    g.check(repeats.sizes, lambda index: both(g.read(repeats, index) >= 0, equal(total, result.shape[0])), message)
    return g.map(result.shape, result.dtype, partial(g.read, owners(g, ends, result.shape[0])))


@lowers("nonzero_static")
def first_nonzeros(g: Builder, result: Fake, x: Value, size: Size, fill_value: int = -1) -> Value:
    if not x.elements:
        return full(g, result, result.shape, fill_value)
    mask = g.map(x.sizes, torch.bool, partial(g.exact, x))
    places = owners(g, running_count(g, g.reshape(mask, (x.elements,))), size)

    def element(index: Index) -> Expr:
        place, found = g.read(places, index[:1]), cast(fill_value, INT64)
        for axis, coordinate in enumerate(unflatten(place, x.sizes)):
            found = select(both(equal(index[1], axis), place < x.elements), cast(coordinate, INT64), found)
        return found

    return g.map(result.shape, result.dtype, element)
