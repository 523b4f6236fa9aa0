"""Recovers the structure of a dense attention mask at run time.

Causal, windowed and padded masks all show each query one stretch of keys. For each tile of queries this finds the keys
that any of them sees, so that attention skips the rest, and those that all of them see, where the mask is not read.
"""

from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.kernels.core.device import ceil_div
from tilewright.kernels.core.epilogue import Epilogue, Point
from tilewright.kernels.core.launch import Queue, Traced
from tilewright.kernels.core.view import View
from tilewright.kernels.reduction.rowwise import Combiner, Statistic, run_reduction

START, END, CLEAR_START, CLEAR_END = range(4)
NO_KEY = 2**30
_ACROSS_QUERIES: tuple[Combiner, ...] = ("min", "max", "max", "min")


def _key_or_none(point: Point) -> Traced:
    return T.if_then_else(point.operands[0], point.counters[0], NO_KEY)


def _next_key(point: Point) -> Traced:
    return T.if_then_else(point.operands[0], point.counters[0] + 1, 0)


def _is_shown(point: Point) -> Traced:
    return T.cast(point.operands[0], "int32")


def _clear_end(point: Point) -> Traced:
    start, end, count = point.values
    return T.if_then_else(count == end - start, end, 0)


@dataclass(frozen=True)
class _Value:
    which: int

    def __call__(self, point: Point) -> Traced:
        return point.values[self.which]


@dataclass(frozen=True)
class _OfQuery:
    """One of a query's four numbers. A tile that hangs over the end sees the last query again."""

    which: int
    height: int

    def __call__(self, point: Point) -> Traced:
        table, (batch, head, tile, row) = point.tables[0], point.counters
        return table[self.which, batch, head, T.min(tile * self.height + row, table.shape[3] - 1)]


def key_ranges(queue: Queue, mask: View, height: int) -> View:
    """The four numbers for a (batch, heads, queries, keys) mask, as (4, batch, heads, tiles of `height` queries)."""
    shape = tuple(extent if stride else 1 for extent, stride in zip(mask.shape[:3], mask.strides, strict=False))
    keys, wanted = mask.shape[3], (4, *mask.shape[:2], ceil_div(mask.shape[2], height))
    by_query = queue.empty((4, *shape), torch.int32)
    distinct = mask.as_strided((*shape, keys), mask.strides)
    outputs = tuple(each.unsqueeze(3).expand(distinct.shape) for each in by_query)
    functions = _Value(0), _Value(1), _Value(0), _clear_end
    statistics = [
        Statistic("min", _key_or_none, dtype=torch.int32),
        Statistic("max", _next_key, dtype=torch.int32),
        Statistic("sum", _is_shown, dtype=torch.int32),
    ]
    run_reduction(queue, Epilogue((*shape, keys), functions, outputs, (distinct,), counted=(3,)), statistics, keys)
    if shape[2] == 1:
        return by_query.expand(wanted)

    space = (*shape[:2], wanted[3], height)
    by_tile = queue.empty((4, *space[:3]), torch.int32)
    outputs = tuple(each.unsqueeze(3).expand(space) for each in by_tile)
    epilogue = Epilogue(space, tuple(map(_Value, range(4))), outputs, tables=(by_query,), counted=(0, 1, 2, 3))
    statistics = [Statistic(how, _OfQuery(k, height), dtype=torch.int32) for k, how in enumerate(_ACROSS_QUERIES)]
    run_reduction(queue, epilogue, statistics, height)
    return by_tile.expand(wanted)
