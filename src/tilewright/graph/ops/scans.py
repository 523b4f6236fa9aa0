"""Running sums, products and extremes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch

from tilewright.graph.ir.builder import Builder, replaced
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.gathers import gathered
from tilewright.graph.ops.reductions import accumulator, comparable, narrows_terms, sum_terms
from tilewright.graph.ops.registry import lowers
from tilewright.graph.ops.scalars import neutral
from tilewright.ir.dtypes import INT32, INT64, DType
from tilewright.ir.expr import ZERO, Expr, call, cast, const, select
from tilewright.ir.size import is_narrow, proves
from tilewright.kernels.reduction.scan import Scan

# A small scan is a masked reduction for each element. That is quadratic, but it fuses with the work that leads to it.
LONGEST_MASKED_SCAN, MOST_MASKED_TERMS = 64, 2**22
Op = Literal["sum", "prod", "max"]


def scanned(g: Builder, op: Op, x: Value, dim: int, wide: DType, dtype: torch.dtype) -> Value:
    """The elements are combined in `wide`, and the results stored as `dtype`. A NaN loses in "max"."""
    length = x.sizes[dim]
    if length == 1 or (proves(length <= LONGEST_MASKED_SCAN) and proves(x.elements * length <= MOST_MASKED_TERMS)):

        def so_far(index: Index, position: Index) -> Expr:
            term = g.element(x, replaced(index, dim, position[0]), wide)
            return select(position[0] <= index[dim], term, neutral(op, wide))

        return g.map(x.sizes, dtype, partial(g.read, g.reduce(op, x.sizes, (length,), so_far)))
    return g.call(Scan(op, dim % len(x.sizes), wide.as_torch(), dtype), x)[0]


def running_count(g: Builder, mask: Value) -> Value:
    """How many of a vector's elements are true, up to and with each."""
    wide = INT32 if is_narrow(mask.elements) else INT64
    return scanned(g, "sum", mask, 0, wide, wide.as_torch())


def _running_total(op: Op, g: Builder, result: Fake, x: Value, dim: int, dtype: Any = None) -> Value:
    if narrows_terms(x, result) or not x.sizes:
        x = g.map(x.sizes, result.dtype, sum_terms(g, x, result))
    return scanned(g, op, x, dim, accumulator(result), result.dtype) if x.sizes else x


lowers("cumsum.default")(partial(_running_total, "sum"))
lowers("cumprod.default")(partial(_running_total, "prod"))


def _running_extreme(is_max: bool, g: Builder, results: Sequence[Fake], x: Value, dim: int) -> list[Value]:
    """As in PyTorch, the last NaN wins, or else the last extreme. A second scan finds where that is."""
    if not (x.sizes and x.elements):
        return [x, g.map(x.sizes, torch.int64, lambda _: ZERO)]
    length, wide = x.sizes[dim], comparable(g, x, (ZERO,) * len(x.sizes)).dtype

    def key(index: Index) -> Expr:
        element = comparable(g, x, index)
        return element if is_max else call("neg" if wide.is_float else "invert", element)

    best = scanned(g, "max", g.map(x.sizes, wide.as_torch(), key), dim, wide, wide.as_torch())
    narrow = INT32 if is_narrow(length) else INT64

    def priority(index: Index) -> Expr:
        position = cast(index[dim], narrow)
        found = select(key(index) >= g.read(best, index), position, const(0, narrow))
        return select(call("isnan", key(index)), position + length, found) if wide.is_float else found

    winners = scanned(g, "max", g.map(x.sizes, narrow.as_torch(), priority), dim, narrow, narrow.as_torch())
    places = g.map(x.sizes, torch.int64, lambda index: g.read(winners, index) % length)
    return [g.map(x.sizes, x.stored, lambda i: gathered(g, x, replaced(i, dim, g.read(places, i)))), places]


lowers("cummax.default")(partial(_running_extreme, True))
lowers("cummin.default")(partial(_running_extreme, False))
