"""Reductions along rows, with elementwise work before, between and after them: sums, softmax, LayerNorm, RMSNorm.

Short rows are read once and stay in registers. Long ones are read once for each round of reductions. If there are
also too few of them to fill the machine, each round is a kernel of its own, whose blocks share a row's columns.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch

import tilewright.language as T
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.device import Machine, ceil_div, power_of_two, round_up
from tilewright.kernels.core.epilogue import Declared, Epilogue, Function, Point
from tilewright.kernels.core.launch import Params, Queue, Size, Traced, dtype_name, extent_of

Combiner: TypeAlias = Literal["sum", "max", "min"]
LONGEST_RESIDENT_ROW = 16384
MOST_HELD_VECTORS = 2


@dataclass(frozen=True)
class Statistic:
    """`function` combined over a row. A NaN loses in "max" and "min".

    Its point's `values` are the row's statistics, of which it may read those of a lower `round`.
    """

    combiner: Combiner
    function: Function
    round: int = 0
    dtype: torch.dtype = torch.float32

    @property
    def identity(self) -> Traced:
        if self.combiner == "sum":
            value: float = 0
        elif self.dtype.is_floating_point:
            value = math.inf if self.combiner == "min" else -math.inf
        else:
            value = torch.iinfo(self.dtype).max if self.combiner == "min" else torch.iinfo(self.dtype).min
        return T.dtype(dtype_name(self.dtype))(value)

    def combine(self, a: Traced, b: Traced) -> Traced:
        return a + b if self.combiner == "sum" else T.max(a, b) if self.combiner == "max" else T.min(a, b)

    def reduce(self, terms: Traced, into: Traced, dim: int) -> None:
        {"sum": T.reduce_sum, "max": T.reduce_max, "min": T.reduce_min}[self.combiner](terms, into, dim=dim)


@dataclass(frozen=True)
class Tiling:
    """A block takes `rows` by `columns` at a time, in `steps` steps; `splits` blocks share a row.

    If `transposed`, it is neighbouring rows that are contiguous in memory, and so in the fragments.
    """

    rows: int
    columns: int
    threads: int
    steps: int = 1
    splits: int = 1
    transposed: bool = False
    index: str = "int32"

    def order(self, row: Traced, column: Traced) -> tuple[Traced, Traced]:
        return (column, row) if self.transposed else (row, column)

    @property
    def shape(self) -> tuple[int, int]:
        return self.order(self.rows, self.columns)


class _Block:
    """The state of one block while its kernel is traced."""

    def __init__(
        self, params: Params, epilogue: Declared, statistics: Sequence[Statistic], columns: int, tiling: Tiling
    ) -> None:
        self.params, self.epilogue, self.statistics = params, epilogue, statistics
        self.columns, self.tiling = columns, tiling
        self.results = [T.alloc_fragment((tiling.rows,), dtype_name(each.dtype)) for each in statistics]
        self.held: dict[int, Traced] = {}

    def point(self, corner: Sequence[Traced], i: Traced, j: Traced) -> Point:
        """The point at index `i, j` of the fragments."""
        row, column = self.tiling.order(i, j)
        position = corner[0] + row, corner[1] + column
        operands = [
            self.held[k][i, j] if k in self.held else operand.load(self.params, position)
            for k, operand in enumerate(self.epilogue.operands)
        ]
        return self.epilogue.point(self.params, position, [result[row] for result in self.results], operands)

    def term(self, statistic: Statistic, corner: Sequence[Traced], i: Traced, j: Traced) -> Traced:
        value = T.cast(statistic.function(self.point(corner, i, j)), dtype_name(statistic.dtype))
        return T.if_then_else(corner[1] + self.tiling.order(i, j)[1] < self.columns, value, statistic.identity)

    def hold_operands(self, corner: Sequence[Traced]) -> None:
        """Loads what varies along a row once, and all of it together, so that the block waits for memory only once."""
        along = [(k, each) for k, each in enumerate(self.epilogue.operands) if each.axes_in(1)]
        vectors = [k for k, each in along if not each.axes_in(0)][:MOST_HELD_VECTORS]
        self.held = {k: self._hold(each, corner) for k, each in along if each.axes_in(0) or k in vectors}

    @T.macro
    def _hold(self, operand: Access, corner: Sequence[Traced]) -> Traced:
        tile = T.alloc_fragment(self.tiling.shape, operand.dtype)
        for i, j in T.Parallel(*self.tiling.shape):
            row, column = self.tiling.order(i, j)
            tile[i, j] = operand.load(self.params, (corner[0] + row, corner[1] + column))
        return tile

    @T.macro
    def compute(self, chosen: Sequence[int], corner: Sequence[Traced]) -> None:
        """Reduces this block's columns for the `chosen` statistics, in one pass."""
        tiling = self.tiling
        pairs = [
            (self.statistics[k], T.alloc_fragment(tiling.shape, dtype_name(self.statistics[k].dtype))) for k in chosen
        ]
        if tiling.steps == 1:
            for i, j in T.Parallel(*tiling.shape):
                for statistic, terms in pairs:
                    terms[i, j] = self.term(statistic, corner, i, j)
        else:
            for statistic, terms in pairs:
                T.fill(terms, statistic.identity)
            for step in T.serial(tiling.steps):
                for i, j in T.Parallel(*tiling.shape):
                    for statistic, terms in pairs:
                        term = self.term(statistic, (corner[0], corner[1] + step * tiling.columns), i, j)
                        terms[i, j] = statistic.combine(terms[i, j], term)
        for k, (statistic, terms) in zip(chosen, pairs, strict=True):
            statistic.reduce(terms, self.results[k], 0 if tiling.transposed else 1)

    @T.macro
    def gather(self, k: int, partial: Access, first_row: Traced, splits: int) -> None:
        """Finishes a statistic from what the blocks of an earlier kernel found."""
        parts = T.alloc_fragment((self.tiling.rows, splits), partial.dtype)
        for i, j in T.Parallel(self.tiling.rows, splits):
            parts[i, j] = partial.load(self.params, (first_row + i, j))
        self.statistics[k].reduce(parts, self.results[k], 1)

    @T.macro
    def write(self, corner: Sequence[Traced]) -> None:
        tiling, pairs = self.tiling, list(zip(self.epilogue.outputs, self.epilogue.functions, strict=True))
        wide = [(output, function) for output, function in pairs if output.axes_in(1)]
        narrow = [(output, function) for output, function in pairs if not output.axes_in(1)]
        if wide:
            for step in T.serial(tiling.steps):
                for i, j in T.Parallel(*tiling.shape):
                    start = (corner[0], corner[1] + step * tiling.columns)
                    row, column = tiling.order(i, j)
                    for output, function in wide:
                        output.store(
                            self.params, (start[0] + row, start[1] + column), function(self.point(start, i, j))
                        )
        if narrow:
            for i in T.Parallel(tiling.rows):
                position = (corner[0] + i, corner[1])
                point = self.epilogue.point(self.params, position, [result[i] for result in self.results])
                for output, function in narrow:
                    output.store(self.params, position, function(point))


def reduction_kernel(
    types: Params, epilogue: Declared, statistics: Sequence[Statistic], rows: Size, columns: int, tiling: Tiling
) -> Traced:
    rounds = sorted({statistic.round for statistic in statistics})

    @T.prim_func
    def reduction(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(T.ceildiv(extent_of(params, rows), tiling.rows), threads=tiling.threads) as tile:
            block, corner = (
                _Block(params, epilogue, statistics, columns, tiling),
                (T.cast(tile, tiling.index) * tiling.rows, 0),
            )
            if tiling.steps == 1:
                block.hold_operands(corner)
            for current in rounds:
                block.compute([k for k, each in enumerate(statistics) if each.round == current], corner)
            block.write(corner)

    return reduction


def split_reduction_kernel(
    types: Params,
    epilogue: Declared,
    statistics: Sequence[Statistic],
    rows: Size,
    columns: int,
    tiling: Tiling,
    partials: Sequence[Access],
    current: int,
) -> Traced:
    """One round of a split reduction, or the writing of the outputs if no statistic belongs to round `current`."""
    chosen = [k for k, each in enumerate(statistics) if each.round == current]
    span = tiling.steps * tiling.columns
    blocks = tiling.splits if chosen or any(output.axes_in(1) for output in epilogue.outputs) else 1

    @T.prim_func
    def split_reduction(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(blocks, T.ceildiv(extent_of(params, rows), tiling.rows), threads=tiling.threads) as (split, tile):
            block = _Block(params, epilogue, statistics, columns, tiling)
            corner = (T.cast(tile, tiling.index) * tiling.rows, T.cast(split, tiling.index) * span)
            for k, statistic in enumerate(statistics):
                if statistic.round < current:
                    block.gather(k, partials[k], corner[0], tiling.splits)
            if chosen:
                block.compute(chosen, corner)
                for i in T.Parallel(tiling.rows):
                    for k in chosen:
                        partials[k].store(params, (corner[0] + i, split), block.results[k][i])
            else:
                block.write(corner)

    return split_reduction


def _rows_are_contiguous(epilogue: Epilogue, rows: int) -> bool:
    """Whether the largest operand steps through memory from row to row, as when channels-last pixels are summed."""
    axes = [axis for axis, extent in enumerate(epilogue.shape) if extent > 1]
    last = max((axis for axis in axes if math.prod(epilogue.shape[: axis + 1]) <= rows), default=None)
    if last is None or epilogue.shape[last] < 8 or not epilogue.operands:
        return False
    largest = max(epilogue.operands, key=lambda view: sum(view.stride(axis) > 0 for axis in axes))
    return largest.stride(last) == 1 and any(largest.stride(axis) for axis in axes if axis > last)


def _tiling(machine: Machine, rows: int, columns: int, transposed: bool, fragments: int) -> Tiling:
    if transposed:
        height = min(power_of_two(rows), 64)
        tiling = Tiling(height, min(power_of_two(columns), 2048 // height), 256, transposed=True)
    elif columns * max(fragments, 2) > 2 * LONGEST_RESIDENT_ROW:
        tiling = Tiling(1, 4096, 512)
    elif machine.is_cpu:
        tiling = Tiling(min(ceil_div(2048, columns), 64), columns, 128)
    else:
        # A thread takes up to 32 elements of a row, and fewer if that leaves the GPU short of threads.
        each = 32 if rows * columns >= 32 * 512 * machine.sms else 8
        lanes = min(power_of_two(ceil_div(columns, each)), 512)
        threads = max(lanes, 128)
        tiling = Tiling(threads // lanes, round_up(columns, 8) if columns > 8 else columns, threads)
    steps = ceil_div(columns, tiling.columns)
    splits = min(power_of_two(ceil_div(2 * machine.sms, ceil_div(rows, tiling.rows))), 256)
    if steps < 32 or splits < 4:
        return replace(tiling, steps=steps)
    steps_each = ceil_div(steps, splits)
    return replace(tiling, steps=steps_each, splits=ceil_div(steps, steps_each))


def run_reduction(queue: Queue, epilogue: Epilogue, statistics: Sequence[Statistic], columns: int) -> None:
    """Reduces over the trailing axes of the formula, which hold `columns` elements, and then evaluates it."""
    rows, statistics = math.prod(epilogue.shape) // columns, tuple(statistics)
    large = sum(0 not in view.stride() for view in epilogue.operands)
    tiling = _tiling(queue.machine, rows, columns, _rows_are_contiguous(epilogue, rows), large + 1)
    tiling = replace(tiling, index="int32" if max(rows, columns) < 2**30 else "int64")
    if tiling.splits == 1:
        signature = queue.signature()
        declared = epilogue.declare(signature, (rows, columns), keep=(0,))
        queue.launch(reduction_kernel, signature, declared, statistics, signature.size(rows), columns, tiling)
        return
    scratch = [queue.empty((rows, tiling.splits), each.dtype) for each in statistics]
    rounds = sorted({each.round for each in statistics})
    for current in (*rounds, rounds[-1] + 1):
        signature = queue.signature()
        declared = epilogue.declare(signature, (rows, columns), keep=(0,))
        space = Space(signature, (rows, tiling.splits), (rows, tiling.splits), fixed={1})
        partials = tuple(space.access(each, keep=(0, 1)) for each in scratch)
        options = declared, statistics, signature.size(rows), columns, tiling, partials, current
        queue.launch(split_reduction_kernel, signature, *options)
