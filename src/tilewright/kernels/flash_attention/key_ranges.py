"""Recovers the block sparsity of a mask function at run time.

Causal, windowed and padded masks all show each query one stretch of keys. For each tile of queries this finds the keys
that any of them sees, so that attention skips the rest, and those that all of them see, which need no masking.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

import tilewright.language as T
from tilewright.ir.size import (
    Size,
    ceil_div,
)
from tilewright.kernels.core.combiners import CombinerName, Statistic
from tilewright.kernels.core.epilogue import Epilogue, Function, Point
from tilewright.kernels.core.launch import Queue, Traced
from tilewright.kernels.core.view import View
from tilewright.kernels.flash_attention.score_function import BATCH, COLUMN, HEAD, ROW, ScoreFunction
from tilewright.kernels.reduction.rowwise import run_reduction

START, END, CLEAR_START, CLEAR_END = range(4)
NO_KEY = 2**30
_ACROSS_QUERIES: tuple[CombinerName, ...] = ("min", "max", "max", "min")
_SWAPPED = BATCH, HEAD, COLUMN, ROW


@dataclass(frozen=True)
class _Transposed:
    mask: Function

    def __call__(self, point: Point) -> Traced:
        return self.mask(point._replace(counters=[point.counters[axis] for axis in _SWAPPED]))


@dataclass(frozen=True)
class _OfKey:
    """A key's term in its query's first visible key, in the end of the visible keys, or in their count."""

    which: Literal["start", "end", "count"]
    mask: Function
    counted: tuple[int, ...]

    def __call__(self, point: Point) -> Traced:
        position = {axis: T.int32(each) for axis, each in zip(self.counted, point.counters, strict=True)}
        shown = self.mask(point._replace(counters=[position.get(axis, T.int32(0)) for axis in range(4)]))
        if self.which == "count":
            return T.cast(shown, "int32")
        key = position[COLUMN]
        return T.if_then_else(shown, key, NO_KEY) if self.which == "start" else T.if_then_else(shown, key + 1, 0)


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

    def __call__(self, point: Point) -> Traced:
        [table], (batch, head, tile, row), [height] = point.tables, point.counters, point.sizes
        return table[self.which, batch, head, T.min(tile * height + row, table.shape[3] - 1)]


def key_ranges(
    queue: Queue, tensors: Sequence[View], mask: ScoreFunction, scores: Sequence[Size], height: Size, transposed: bool
) -> View:
    """The four numbers for (batch, heads, queries, keys) `scores`, as (4, batch, heads, tiles of `height` queries).

    If it is `transposed`, queries and keys change places: these are the queries that see each tile of keys.
    """
    operands = [each.expand(scores) for each in tensors[: mask.operands]]
    if transposed:
        operands, scores = [each.mT for each in operands], [scores[axis] for axis in _SWAPPED]
        mask = replace(mask, function=_Transposed(mask.function), counted=tuple(_SWAPPED[x] for x in mask.counted))
    varies = [axis in mask.counted or any(each.strides[axis] != 0 for each in operands) for axis in range(COLUMN)]
    shape = tuple(extent if each else 1 for extent, each in zip(scores, varies, strict=False))
    keys, wanted = scores[COLUMN], (4, *scores[:ROW], ceil_div(scores[ROW], height))
    by_query, counted = queue.empty((4, *shape), torch.int32), tuple(sorted({*mask.counted, COLUMN}))
    epilogue = Epilogue(
        (*shape, keys),
        (_Value(0), _Value(1), _Value(0), _clear_end),
        tuple(each.unsqueeze(COLUMN).expand((*shape, keys)) for each in by_query),
        tuple(each.as_strided((*shape, keys), each.strides) for each in operands),
        tuple(tensors[mask.operands :]),
        counted,
        sizes=mask.sizes,
    )
    statistics = [
        Statistic("min", _OfKey("start", mask.function, counted), dtype=torch.int32),
        Statistic("max", _OfKey("end", mask.function, counted), dtype=torch.int32),
        Statistic("sum", _OfKey("count", mask.function, counted), dtype=torch.int32),
    ]
    run_reduction(queue, epilogue, statistics, keys)
    if shape[2] == 1:
        return by_query.expand(wanted)

    space = (*shape[:2], wanted[3], height)
    by_tile = queue.empty((4, *space[:3]), torch.int32)
    outputs = tuple(each.unsqueeze(3).expand(space) for each in by_tile)
    epilogue = Epilogue(
        space, tuple(map(_Value, range(4))), outputs, tables=(by_query,), counted=(0, 1, 2, 3), sizes=(height,)
    )
    statistics = [Statistic(how, _OfQuery(k), dtype=torch.int32) for k, how in enumerate(_ACROSS_QUERIES)]
    run_reduction(queue, epilogue, statistics, height)
    return by_tile.expand(wanted)
