"""Reductions along rows, with elementwise work before, between and after them: sums, argmax, softmax, the norms.

Short rows are read once and stay in registers. Long ones are read once for each round of reductions. If there are
also too few of them to fill the GPU, the reduction is split: each round is a kernel of its own, whose blocks share a
row's columns and store partial states. Those are merged in a fixed order, so results repeat bit for bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, hint, product, round_up, upper_bound
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.combiners import State, Statistic, assign
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.epilogue import Declared, Epilogue, Point
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of
from tilewright.kernels.core.partial_reductions import PartialStates

LONGEST_RESIDENT_ROW = 16384
MOST_HELD_VECTORS = 2
MOST_SPLITS = 256
MOST_GATHERED = 16  # Partial states that a thread holds at once.


@dataclass(frozen=True)
class Tiling:
    """A block takes `rows` by `columns` at a time, in `steps` steps; `splits` blocks share a row.

    A thread merges the elements of `unroll` steps at once.
    If `transposed`, it is neighbouring rows that are contiguous in memory, and so in the fragments.
    """

    rows: int
    columns: int
    threads: int
    steps: int = 1
    splits: int = 1
    transposed: bool = False
    index: str = "int32"
    unroll: int = 1

    def order(self, row: Traced, column: Traced) -> tuple[Traced, Traced]:
        return (column, row) if self.transposed else (row, column)

    @property
    def axis(self) -> int:
        """The axis of the fragments that runs along a row."""
        return 0 if self.transposed else 1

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
        self.results = [each.fragments((tiling.rows,)) for each in statistics]
        self.held: dict[int, Traced] = {}

    def values(self, row: Traced) -> list[Traced]:
        return [field[row] for result in self.results for field in result]

    def point(self, corner: Sequence[Traced], i: Traced, j: Traced) -> Point:
        """The point at index `i, j` of the fragments."""
        row, column = self.tiling.order(i, j)
        position = corner[0] + row, corner[1] + column
        operands = [
            self.held[k][i, j] if k in self.held else operand.load(self.params, position)
            for k, operand in enumerate(self.epilogue.operands)
        ]
        return self.epilogue.point(self.params, position, self.values(row), operands)

    def state(self, statistic: Statistic, corner: Sequence[Traced], i: Traced, j: Traced) -> State:
        return statistic.state(self.point(corner, i, j), corner[1] + self.tiling.order(i, j)[1] < self.columns)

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
        pairs = [(self.statistics[k], self.statistics[k].fragments(tiling.shape)) for k in chosen]
        if tiling.steps == 1:
            for i, j in T.Parallel(*tiling.shape):
                for statistic, states in pairs:
                    assign(states, (i, j), self.state(statistic, corner, i, j))
        else:
            for statistic, states in pairs:
                statistic.combiner.clear(states)
            for step in T.serial(tiling.steps // tiling.unroll):
                for i, j in T.Parallel(*tiling.shape):
                    for statistic, states in pairs:
                        starts = (corner[1] + (step * tiling.unroll + k) * tiling.columns for k in range(tiling.unroll))
                        parts = [self.state(statistic, (corner[0], start), i, j) for start in starts]
                        assign(states, (i, j), statistic.combiner.merge([[field[i, j] for field in states], *parts]))
        for k, (statistic, states) in zip(chosen, pairs, strict=True):
            statistic.combiner.reduce(states, self.results[k], tiling.axis)

    @T.macro
    def gather(self, k: int, partials: Sequence[Access], first_row: Traced) -> None:
        """Finishes a statistic from the partial states that an earlier kernel stored."""
        statistic, count = self.statistics[k], self.params[partials[0].slot].shape[-1]
        combiner, shape = statistic.combiner, (self.tiling.rows, min(count, MOST_GATHERED * self.tiling.threads))
        states = statistic.fragments(shape)
        for i, j in T.Parallel(*shape):
            assign(states, (i, j), [each.load(self.params, (first_row + i, j)) for each in partials])
        for start in T.serial(shape[1], count, shape[1]):
            for i, j in T.Parallel(*shape):
                more = [each.load(self.params, (first_row + i, start + j)) for each in partials]
                parts = [field[i, j] for field in states], combiner.masked(start + j < count, more, statistic.dtypes)
                assign(states, (i, j), combiner.merge(parts))
        combiner.reduce(states, self.results[k], 1)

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
                point = self.epilogue.point(self.params, position, self.values(i))
                for output, function in narrow:
                    output.store(self.params, position, function(point))


def reduction_kernel(
    types: Params, epilogue: Declared, statistics: Sequence[Statistic], rows: SizeParam, columns: int, tiling: Tiling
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
    rows: SizeParam,
    columns: int,
    tiling: Tiling,
    partials: Sequence[Sequence[Access]],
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
                    block.gather(k, partials[k], corner[0])
            if chosen:
                block.compute(chosen, corner)
                for i in T.Parallel(tiling.rows):
                    for k in chosen:
                        for partial, field in zip(partials[k], block.results[k], strict=True):
                            partial.store(params, (corner[0] + i, split), field[i])
            else:
                block.write(corner)

    return split_reduction


def _rows_are_contiguous(epilogue: Epilogue, rows: int) -> bool:
    """Whether the largest operand steps through memory from row to row, as when channels-last pixels are summed."""
    axes = [axis for axis, extent in enumerate(epilogue.shape) if extent > 1]
    last = max((axis for axis in axes if math.prod(epilogue.shape[: axis + 1]) <= rows), default=None)
    if last is None or epilogue.shape[last] < 8 or not epilogue.operands:
        return False
    largest = max(epilogue.operands, key=lambda view: sum(view.strides[axis] > 0 for axis in axes))
    return largest.strides[last] == 1 and any(largest.strides[axis] for axis in axes if axis > last)


def _tile(machine: Machine, rows: int, columns: int, transposed: bool, fragments: int) -> Tiling:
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
    return tiling


def _with_steps(machine: Machine, tile: Tiling, rows: int, columns: int, statistics: Sequence[Statistic]) -> Tiling:
    """A split costs a launch for each round, so a reduction of one round is split sooner, and into smaller blocks."""
    blocks, shortest = 2 * machine.sms, 32
    is_one_round = not any(each.round for each in statistics)
    if is_one_round and columns > LONGEST_RESIDENT_ROW and rows < blocks and not tile.transposed:
        threads = 256 if rows * columns >= blocks * 2048 else 128
        tile, blocks, shortest = Tiling(1, 8 * threads, threads), 4 * machine.sms, 8
    steps = ceil_div(columns, tile.columns)
    splits = min(power_of_two(ceil_div(blocks, ceil_div(rows, tile.rows))), MOST_SPLITS)
    steps_each = steps if steps < shortest or splits < 4 else ceil_div(steps, splits)
    has_tuples = any(len(each.dtypes) > 1 for each in statistics)
    unroll = min(power_of_two(steps_each), 4) if has_tuples else 1
    steps_each = round_up(steps_each, unroll)
    return replace(tile, steps=steps_each, splits=ceil_div(steps, steps_each), unroll=unroll)


def _by_row(signature: Signature, states: PartialStates, rows: Size) -> tuple[Access, ...]:
    shape = states.by_row[0].shape
    space = Space(signature, shape, (rows, shape[-1]), fixed={1})
    return tuple(space.access(field, keep=(0, 1)) for field in states.by_row)


def run_reduction(
    queue: Queue,
    epilogue: Epilogue,
    statistics: Sequence[Statistic],
    columns: int,
    partials: Sequence[PartialStates] = (),
) -> None:
    """Reduces over the trailing axes of the epilogue, which hold `columns` elements, and then evaluates it.

    If an earlier kernel has left the `partials` of all the statistics, they are only merged.
    """
    rows, statistics = product(epilogue.shape) // columns, tuple(statistics)
    large = sum(0 not in view.strides for view in epilogue.operands)
    tile = _tile(queue.machine, hint(rows), columns, _rows_are_contiguous(epilogue, hint(rows)), large + 1)
    tiling = _with_steps(queue.machine, tile, hint(rows), columns, statistics)
    tiling = replace(tiling, index="int32" if max(upper_bound(rows), columns) < 2**30 else "int64")
    if tiling.splits == 1 and not partials:
        signature = queue.signature()
        declared = epilogue.declare(signature, (rows, columns), keep=(0,))
        queue.launch(reduction_kernel, signature, declared, statistics, signature.size(rows), columns, tiling)
        return
    rounds = sorted({each.round for each in statistics})
    states = partials or [PartialStates.empty(queue, each, (rows, tiling.splits)) for each in statistics]
    for current in (*(() if partials else rounds), rounds[-1] + 1):
        signature = queue.signature()
        declared = epilogue.declare(signature, (rows, columns), keep=(0,))
        accesses = tuple(_by_row(signature, each, rows) for each in states)
        options = declared, statistics, signature.size(rows), columns, tiling, accesses, current
        queue.launch(split_reduction_kernel, signature, *options)
