"""Reductions along rows, with elementwise work before, between and after them: sums, argmax, softmax, the norms.

Short rows are read once and stay in registers. Long ones are read once for each round of reductions. If there are
also too few of them to fill the GPU, the reduction is split: each round is a kernel of its own, whose blocks share a
row's columns and store partial states. Those are merged in a fixed order, so results repeat bit for bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, hint, product, round_up, upper_bound
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.combiners import State, Statistic, assign
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.epilogue import Declared, Epilogue, Point
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced, extent_of
from tilewright.kernels.core.partial_reductions import PartialStates
from tilewright.kernels.core.schedules import Schedules, by_class, mapped, switch, table, up_to
from tilewright.kernels.reduction.tiling import RowSchedule, Tile, Tiling

LONGEST_RESIDENT_ROW = 16384
MOST_HELD_VECTORS = 2
LENGTH_CLASSES = (32, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)  # A row whose length varies is masked to one.
MOST_GATHERED = 16  # Partial states that a thread holds at once.


class _Block:
    """The state of one block while its kernel is traced."""

    def __init__(self, params: Params, epilogue: Declared, statistics: Sequence[Statistic], tiling: Tiling) -> None:
        self.params, self.epilogue, self.statistics = params, epilogue, statistics
        self.tiling, self.tile = tiling, tiling.tile
        self.results = [each.fragments((self.tile.rows,)) for each in statistics]
        self.held: dict[int, Traced] = {}

    def values(self, row: Traced) -> list[Traced]:
        return [field[row] for result in self.results for field in result]

    def point(self, corner: Sequence[Traced], i: Traced, j: Traced) -> Point:
        """The point at index `i, j` of the fragments."""
        row, column = self.tile.order(i, j)
        position = corner[0] + row, corner[1] + column
        operands = [
            self.held[k][i, j] if k in self.held else operand.load(self.params, position)
            for k, operand in enumerate(self.epilogue.operands)
        ]
        return self.epilogue.point(self.params, position, self.values(row), operands)

    def state(self, statistic: Statistic, corner: Sequence[Traced], i: Traced, j: Traced) -> State:
        exists = corner[1] + self.tile.order(i, j)[1] < extent_of(self.params, self.tiling.columns)
        return statistic.state(self.point(corner, i, j), exists)

    def hold_operands(self, corner: Sequence[Traced]) -> None:
        """Loads what varies along a row once, and all of it together, so that the block waits for memory only once."""
        along = [(k, each) for k, each in enumerate(self.epilogue.operands) if each.axes_in(1)]
        vectors = [k for k, each in along if not each.axes_in(0)][:MOST_HELD_VECTORS]
        self.held = {k: self._hold(each, corner) for k, each in along if each.axes_in(0) or k in vectors}

    @T.macro
    def _hold(self, operand: Access, corner: Sequence[Traced]) -> Traced:
        tile = T.alloc_fragment(self.tile.shape, operand.dtype)
        for i, j in T.Parallel(*self.tile.shape):
            row, column = self.tile.order(i, j)
            tile[i, j] = operand.load(self.params, (corner[0] + row, corner[1] + column))
        return tile

    @T.macro
    def compute(self, chosen: Sequence[int], corner: Sequence[Traced]) -> None:
        """Reduces this block's columns for the `chosen` statistics, in one pass."""
        tile = self.tile
        pairs = [(self.statistics[k], self.statistics[k].fragments(tile.shape)) for k in chosen]
        if self.tiling.is_one_step:
            for i, j in T.Parallel(*tile.shape):
                for statistic, states in pairs:
                    assign(states, (i, j), self.state(statistic, corner, i, j))
        else:
            for statistic, states in pairs:
                statistic.combiner.clear(states)
            for step in T.serial(self.tiling.steps(self.params) // tile.unroll):
                for i, j in T.Parallel(*tile.shape):
                    for statistic, states in pairs:
                        starts = (corner[1] + (step * tile.unroll + k) * tile.columns for k in range(tile.unroll))
                        parts = [self.state(statistic, (corner[0], start), i, j) for start in starts]
                        assign(states, (i, j), statistic.combiner.merge([[field[i, j] for field in states], *parts]))
        for k, (statistic, states) in zip(chosen, pairs, strict=True):
            statistic.combiner.reduce(states, self.results[k], tile.axis)

    @T.macro
    def gather(self, k: int, partials: Sequence[Access], width: int, first_row: Traced) -> None:
        """Finishes a statistic from the partial states that an earlier kernel stored, `width` of them at a time."""
        statistic, count = self.statistics[k], self.params[partials[0].slot].shape[-1]
        combiner, shape = statistic.combiner, (self.tile.rows, width)
        states = statistic.fragments(shape)
        for i, j in T.Parallel(*shape):
            first = [each.load(self.params, (first_row + i, j)) for each in partials]
            assign(
                states, (i, j), first if isinstance(count, int) else combiner.masked(j < count, first, statistic.dtypes)
            )
        for start in T.serial(shape[1], count, shape[1]):
            for i, j in T.Parallel(*shape):
                more = [each.load(self.params, (first_row + i, start + j)) for each in partials]
                parts = [field[i, j] for field in states], combiner.masked(start + j < count, more, statistic.dtypes)
                assign(states, (i, j), combiner.merge(parts))
        combiner.reduce(states, self.results[k], 1)

    @T.macro
    def write(self, corner: Sequence[Traced]) -> None:
        tile, pairs = self.tile, list(zip(self.epilogue.outputs, self.epilogue.functions, strict=True))
        wide = [(output, function) for output, function in pairs if output.axes_in(1)]
        narrow = [(output, function) for output, function in pairs if not output.axes_in(1)]
        if wide:
            for step in T.serial(self.tiling.steps(self.params)):
                for i, j in T.Parallel(*tile.shape):
                    start = (corner[0], corner[1] + step * tile.columns)
                    row, column = tile.order(i, j)
                    for output, function in wide:
                        output.store(
                            self.params, (start[0] + row, start[1] + column), function(self.point(start, i, j))
                        )
        if narrow:
            for i in T.Parallel(tile.rows):
                position = (corner[0] + i, corner[1])
                point = self.epilogue.point(self.params, position, self.values(i))
                for output, function in narrow:
                    output.store(self.params, position, function(point))


def reduction_kernel(types: Params, epilogue: Declared, statistics: Sequence[Statistic], tiling: Tiling) -> Traced:
    rounds = sorted({statistic.round for statistic in statistics})

    @T.prim_func
    def reduction(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(tiling.row_tiles(params), threads=tiling.tile.threads) as tile:
            block = _Block(params, epilogue, statistics, tiling)
            corner = T.cast(tile, tiling.index) * tiling.tile.rows, 0
            if tiling.is_one_step:
                block.hold_operands(corner)
            for current in rounds:
                block.compute([k for k, each in enumerate(statistics) if each.round == current], corner)
            block.write(corner)

    return reduction


def split_reduction_kernel(
    types: Params,
    epilogue: Declared,
    statistics: Sequence[Statistic],
    tiling: Tiling,
    partials: Sequence[tuple[Sequence[Access], int]],
    current: int,
) -> Traced:
    """One round of a split reduction, or the writing of the outputs if no statistic belongs to round `current`."""
    chosen = [k for k, each in enumerate(statistics) if each.round == current]
    blocks = tiling.splits if chosen or any(output.axes_in(1) for output in epilogue.outputs) else 1
    height, width = tiling.tile.rows, tiling.tile.columns

    @T.prim_func
    def split_reduction(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = extent_of(params, blocks), tiling.row_tiles(params)
        with T.Kernel(*grid, threads=tiling.tile.threads) as (split, tile):
            block = _Block(params, epilogue, statistics, tiling)
            corner = (T.cast(tile, tiling.index) * height, T.cast(split, tiling.index) * (tiling.steps(params) * width))
            for k, statistic in enumerate(statistics):
                if statistic.round < current:
                    block.gather(k, *partials[k], corner[0])
            if chosen:
                block.compute(chosen, corner)
                for i in T.Parallel(height):
                    for k in chosen:
                        for partial, field in zip(partials[k][0], block.results[k], strict=True):
                            partial.store(params, (corner[0] + i, split), field[i])
            else:
                block.write(corner)

    return split_reduction


def _resident_tiles(machine: Machine, rows: Size, columns: Size, longest: int) -> Schedules[Tile]:
    """Tiles that hold a whole row, of at most `longest` elements."""

    def holding(length: int, each: int) -> Tile:
        lanes = min(power_of_two(ceil_div(length, each)), 512)
        threads = max(lanes, 128)
        return Tile(threads // lanes, round_up(length, 8) if length > 8 else length, threads)

    if machine.is_cpu:
        length = min(upper_bound(columns), longest)
        return Tile(min(ceil_div(2048, length), 64), length, 128)
    if not isinstance(columns, int):
        return by_class(columns, LENGTH_CLASSES, lambda length: holding(min(length, longest), 16))
    # A thread takes up to 32 elements of a row, and fewer if that leaves the GPU short of threads.
    return up_to(rows * columns, 32 * 512 * machine.sms - 1, holding(columns, 8), holding(columns, 32))


def _streamed(
    tile: Tile, rows: Size, columns: Size, statistics: Sequence[Statistic], blocks: int, shortest: int
) -> Schedules[RowSchedule]:
    """Rows of at least `shortest` steps are split, if that takes at least four blocks each to make up `blocks`."""

    def unrolled(steps: Size) -> Tile:
        has_tuples = any(len(each.dtypes) > 1 for each in statistics)
        return replace(tile, unroll=power_of_two(min(upper_bound(steps), 4)) if has_tuples else 1)

    whole = RowSchedule.whole(unrolled(ceil_div(columns, tile.columns)), columns)

    def long_rows() -> Schedules[RowSchedule]:
        steps = tile.steps_each(rows, columns, blocks)
        split = RowSchedule.split(unrolled(steps), columns, steps)
        return up_to(rows, (ceil_div(blocks, 2) - 1) * tile.rows, split, whole)

    return table(columns, [(shortest - 1) * tile.columns], lambda is_long: long_rows() if is_long else whole)


@dataclass(frozen=True)
class _Rows:
    """One call of `run_reduction`. The axes of the epilogue before `first` number the rows."""

    epilogue: Epilogue
    statistics: tuple[Statistic, ...]
    first: int

    @property
    def sizes(self) -> tuple[Size, Size]:
        return product(self.epilogue.shape[: self.first]), product(self.epilogue.shape[self.first :])

    @property
    def are_contiguous(self) -> bool:
        """Whether the largest operand steps through memory from row to row, as when channels-last pixels are summed."""
        shape, operands = self.epilogue.shape, self.epilogue.operands
        axes = [axis for axis, extent in enumerate(shape) if extent != 1]
        last = max((axis for axis in axes if axis < self.first), default=None)
        if last is None or hint(shape[last]) < 8 or not operands:
            return False
        largest = max(operands, key=lambda view: sum(hint(view.strides[axis]) > 0 for axis in axes))
        return largest.strides[last] == 1 and any(largest.strides[axis] != 0 for axis in axes if axis > last)

    def schedules(self, machine: Machine) -> Schedules[RowSchedule]:
        (rows, columns), statistics, blocks = self.sizes, self.statistics, 2 * machine.sms
        if self.are_contiguous:
            height = power_of_two(min(upper_bound(rows), 64))
            tile = Tile(height, power_of_two(min(upper_bound(columns), 2048 // height)), 256, transposed=True)
            return _streamed(tile, rows, columns, statistics, blocks, 32)
        fragments = 1 + sum(0 not in view.strides for view in self.epilogue.operands)
        longest = 2 * LONGEST_RESIDENT_ROW // max(fragments, 2)
        if machine.is_cpu and not isinstance(columns, int):  # Each kernel is a second of the system's compiler.
            short = RowSchedule(_resident_tiles(machine, rows, columns, 64))  # type: ignore[arg-type]
            return up_to(columns, 64, short, RowSchedule.whole(Tile(4, 256, 128), columns))

        def of_range(k: int) -> Schedules[RowSchedule]:
            if k == 0:
                return mapped(_resident_tiles(machine, rows, columns, longest), RowSchedule)  # type: ignore[no-any-return]
            streamed = _streamed(Tile(1, 4096, 512), rows, columns, statistics, blocks, 32)
            if k == 1 or any(each.round for each in statistics):
                return streamed
            # A split costs a launch for each round, so a reduction of one round is split sooner, into smaller blocks.
            small, large = (_streamed(Tile(1, 8 * n, n), rows, columns, statistics, 2 * blocks, 8) for n in (128, 256))
            return up_to(rows, blocks - 1, up_to(rows * columns, blocks * 2048 - 1, small, large), streamed)

        return table(columns, (longest, LONGEST_RESIDENT_ROW), of_range)

    def emit(self, queue: Queue, schedule: RowSchedule, partials: Sequence[PartialStates]) -> None:
        signature, statistics, (rows, _) = Signature(), self.statistics, self.sizes
        declared = self.epilogue.declare(signature, self.sizes, keep=(0,))
        options = declared, statistics, schedule.declare(signature, *self.sizes)
        if schedule.splits == 1 and not partials:
            return queue.launch(reduction_kernel, signature, *options)
        rounds = sorted({each.round for each in statistics})
        states = partials or [PartialStates.empty(queue, each, (rows, schedule.splits)) for each in statistics]
        accesses = tuple(_by_row(signature, each, rows, schedule.tile) for each in states)
        for current in (*(() if partials else rounds), rounds[-1] + 1):
            queue.launch(split_reduction_kernel, signature, *options, accesses, current)


def _by_row(signature: Signature, states: PartialStates, rows: Size, tile: Tile) -> tuple[tuple[Access, ...], int]:
    """The fields, and how many of a row's states a block takes at a time."""
    shape = states.by_row[0].shape
    space, most = Space(signature, shape, (rows, shape[-1])), MOST_GATHERED * tile.threads
    width = min(shape[-1], most) if isinstance(shape[-1], int) else min(upper_bound(shape[-1]), most // tile.rows)
    return tuple(space.access(field, keep=(0, 1)) for field in states.by_row), width


def run_reduction(
    queue: Queue,
    epilogue: Epilogue,
    statistics: Sequence[Statistic],
    columns: Size,
    partials: Sequence[PartialStates] = (),
) -> None:
    """Reduces over the trailing axes of the epilogue, which hold `columns` elements, and then evaluates it.

    If an earlier kernel has left the `partials` of all the statistics, they are only merged.
    """
    shape = epilogue.shape
    rows = _Rows(epilogue, tuple(statistics), max(k for k in range(len(shape) + 1) if product(shape[k:]) == columns))
    switch(queue, rows.schedules(queue.machine), lambda queue, schedule: rows.emit(queue, schedule, partials))
