"""The kernel of a reduction along rows, with elementwise work before, between and after its statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import tilewright.language as T
from tilewright.kernels.core.access import Access
from tilewright.kernels.core.combiners import State, Statistic, assign
from tilewright.kernels.core.epilogue import Declared, Function, Point, ScatterAccess
from tilewright.kernels.core.launch import Params, Traced, extent_of, spread_blocks
from tilewright.kernels.core.tiles import Tiles, dispatch, total
from tilewright.kernels.reduction.tiling import Tiling

MOST_HELD_VECTORS = 2
FEW_ELEMENTS = 8
BANKS_BYTES = 128
FAT_BLOCK = 256  # Threads. Such blocks get an SM each if a row spans several axes, as a GroupNorm's does.


@dataclass(frozen=True)
class StoredStates:
    """The partial states of statistic `number`, as (rows, states). A block reads `width` of a row's at a time."""

    number: int
    fields: tuple[Access, ...]
    width: int = 1


@dataclass(frozen=True)
class Stage:
    """One launch. It finishes the `given` states, and then reduces its own columns for the `computed` statistics.

    It leaves some of the results as `stored` states, or else writes the outputs, the `crossed` ones by a transpose.
    The operands in `weights` may be loaded before the previous kernel has ended.
    """

    given: tuple[StoredStates, ...] = ()
    computed: tuple[int, ...] = ()
    stored: tuple[StoredStates, ...] = ()
    crossed: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()


class Block:
    """The state of one block while its kernel is traced. Fetched operands are `held`, `per_column` or `per_row`."""

    def __init__(
        self, params: Params, epilogue: Declared, statistics: Sequence[Statistic], tiling: Tiling, block: Params
    ) -> None:
        self.params, self.epilogue, self.statistics, self.block = params, epilogue, statistics, block
        self.tiling, self.tile, self.is_resident = tiling, tiling.tile, tiling.steps == 1
        self.is_small = self.is_resident and self.tile.rows * self.tile.step <= FEW_ELEMENTS * self.tile.threads
        self.first_row, self.first_column = tiling.corner(params, block)
        self.results = [each.fragments((self.tile.rows,)) for each in statistics]
        self.held: dict[int, Traced] = {}
        self.per_column: dict[int, Traced] = {}
        self.per_row: dict[int, Traced] = {}

    def position(self, step: Traced, k: Traced, i: Traced, j: Traced) -> tuple[Traced, Traced]:
        """That of index `i, j` of chunk `k`."""
        (row, column), corner = self.tile.place(i, j), self.tiling.corner(self.params, self.block, step)
        row, column = corner[0] + row, corner[1] + k * self.tile.columns + column
        start, vector = row * self.tiling.skew, self.tile.vector
        return row, column + start // vector * vector - start

    def point(self, row: Traced, position: Sequence[Traced], known: Mapping[int, Traced]) -> Point:
        known = {**known, **{number: each[row] for number, each in self.per_row.items()}}
        operands = [
            known[number] if number in known else operand.load(self.params, position)
            for number, operand in enumerate(self.epilogue.operands)
        ]
        values = [field[row] for result in self.results for field in result]
        return self.epilogue.point(self.params, position, values, operands)

    def element(self, step: Traced, k: Traced, i: Traced, j: Traced) -> Point:
        row, column = self.tile.place(i, j)
        known = {number: each[k, i, j] for number, each in self.held.items()}
        known |= {number: each[k, column] for number, each in self.per_column.items()}
        return self.point(row, self.position(step, k, i, j), known)

    def exists(self, step: Traced, k: Traced, i: Traced, j: Traced) -> Traced:
        column, length = self.position(step, k, i, j)[1], extent_of(self.params, self.tiling.columns)
        if not self.tiling.skew:
            return column < length
        is_inside = T.cast(column, f"u{self.tiling.index}") < length
        is_whole = self.is_resident and self.tiling.splits == 1
        return ((k > 0) & ((k + 1) * self.tile.columns <= length)) | is_inside if is_whole else is_inside

    # ---- Loads. They are issued together, so that the block waits for memory only once a step. ----

    def hold(self, step: Traced, weights: Sequence[int] = ()) -> None:
        """What is small and read again and again is left to L1, unless the block is so small that latency counts."""
        tile, operands = self.tile, dict(enumerate(self.epilogue.operands))
        if not self.is_resident and tile.unroll == 1:
            return
        along = {number: each for number, each in operands.items() if each.axes_in(1)}
        matrices = [number for number in self.tiling.matrices if number in along]
        vectors = [n for n, each in along.items() if n not in matrices and not each.axes_in(0) and each.is_box(1)]
        others = [number for number in along if number not in (*matrices, *vectors)] * self.is_small
        vectors = sorted(vectors, key=lambda number: number not in weights)[:MOST_HELD_VECTORS]
        if early := [number for number in vectors if number in weights and self.is_small]:  # They come from DRAM.
            T.annotate_constant_buffers(*[self.params[along[number].slot] for number in early])
        self.per_column = {number: self._columns(along[number], step) for number in early}
        self.held = {number: self._chunks(along[number], step) for number in (*matrices, *others[:MOST_HELD_VECTORS])}
        self.per_column |= {number: self._columns(along[number], step) for number in vectors if number not in early}

    @T.macro
    def _columns(self, operand: Access, step: Traced) -> Traced:
        columns = T.alloc_fragment((self.tile.unroll, self.tile.columns), operand.dtype)
        start = self.tiling.corner(self.params, self.block, step)[1]
        for k in T.unroll(self.tile.unroll):
            for j in T.Parallel(self.tile.columns):
                columns[k, j] = operand.load(self.params, (0, start + k * self.tile.columns + j))
        return columns

    @T.macro
    def _chunks(self, operand: Access, step: Traced) -> Traced:
        chunks = self.tile.chunks(operand.dtype)
        for k in T.unroll(self.tile.unroll):
            for i, j in T.Parallel(*self.tile.shape):
                chunks[k, i, j] = operand.load(self.params, self.position(step, k, i, j))
        return chunks

    def hold_rows(self) -> None:
        operands = enumerate(self.epilogue.operands)
        self.per_row = {number: self._rows(each) for number, each in operands if not each.axes_in(1)}

    @T.macro
    def _rows(self, operand: Access) -> Traced:
        rows = T.alloc_fragment((self.tile.rows,), operand.dtype)
        for i in T.Parallel(self.tile.rows):
            rows[i] = operand.load(self.params, (self.first_row + i, 0))
        return rows

    # ---- Statistics ----

    @T.macro
    def compute(self, chosen: Sequence[int]) -> None:
        """Reduces this block's columns for the `chosen` statistics, in one pass."""
        tile = self.tile
        pairs = [(self.statistics[number], self.statistics[number].fragments(tile.shape)) for number in chosen]
        if self.is_resident and tile.unroll == 1:
            for i, j in T.Parallel(*tile.shape):
                for statistic, states in pairs:
                    assign(states, (i, j), statistic.state(self.element(0, 0, i, j), self.exists(0, 0, i, j)))
        else:
            for statistic, states in pairs:
                statistic.combiner.clear(states)
            for step in T.serial(extent_of(self.params, self.tiling.steps)):
                if not self.is_resident:
                    self.hold(step)
                for statistic, states in pairs:
                    self._add(statistic, states, step)
        for number, (statistic, states) in zip(chosen, pairs, strict=True):
            fewer = (
                self._regrouped(statistic, states)
                if tile.transposed and min(tile.vector, tile.shape[0]) > 1
                else states
            )
            if tile.fold == 1:
                statistic.combiner.reduce(fewer, self.results[number], tile.axis)
            else:
                statistic.combiner.reduce(self._unfolded(statistic, fewer), self.results[number], 1)

    @T.macro
    def _regrouped(self, statistic: Statistic, states: Sequence[Traced]) -> Sequence[Traced]:
        """A thread trades its states of several rows for as many of one row, and merges those. Reducing each of its
        rows across the threads would take several times the instructions."""
        (depth, width), each = self.tile.shape, min(self.tile.vector, self.tile.shape[0])
        shared = [T.alloc_shared((depth, width), dtype) for dtype in statistic.dtypes]
        fewer = statistic.fragments((depth // each, width))
        for i, j in T.Parallel(depth, width):
            assign(shared, (i, j), [field[i, j] for field in states])
        for i, j in T.Parallel(depth // each, width):
            parts = [[field[i * each + k, j] for field in shared] for k in range(each)]
            assign(fewer, (i, j), statistic.combiner.merge(parts))
        return fewer

    @T.macro
    def _unfolded(self, statistic: Statistic, states: Sequence[Traced]) -> Sequence[Traced]:
        """Reduces all but the fold, and gives states of the shape (rows, fold)."""
        rows, fold = self.tile.rows, self.tile.fold
        flat, unfolded = statistic.fragments((rows * fold,)), statistic.fragments((rows, fold))
        statistic.combiner.reduce(states, flat, self.tile.axis)
        for i, j in T.Parallel(rows, fold):
            assign(unfolded, (i, j), [field[i * fold + j] for field in flat])
        return unfolded

    @T.macro
    def _add(self, statistic: Statistic, states: Sequence[Traced], step: Traced) -> None:
        """Takes in the chunks of a step. A state of several fields is cheaper to extend by many elements at once."""
        unroll, together = self.tile.unroll, self.tile.unroll if len(states) > 1 else 1
        for first in T.unroll(0, unroll, together):
            for i, j in T.Parallel(*self.tile.shape):
                places = [(step, first + k, i, j) for k in range(together)]
                elements = [(self.exists(*at), statistic.terms(self.element(*at))) for at in places]
                so_far = [field[i, j] for field in states]
                assign(states, (i, j), statistic.combiner.extended(so_far, elements, statistic.dtypes))

    def _stored_state(self, stored: StoredStates, start: Traced, i: Traced, j: Traced) -> State:
        statistic, (row, column) = self.statistics[stored.number], self.tile.order(i, j)
        found = [each.load(self.params, (self.first_row + row, start + column)) for each in stored.fields]
        return statistic.combiner.masked(start + column < self._count(stored), found, statistic.dtypes)

    def _count(self, stored: StoredStates) -> Traced:
        return self.params[stored.fields[0].slot].shape[-1]

    @T.macro
    def gather(self, stored: StoredStates) -> None:
        """Finishes a statistic from the partial states that an earlier kernel stored."""
        statistic, shape = self.statistics[stored.number], self.tile.order(self.tile.rows, stored.width)
        states = statistic.fragments(shape)
        for i, j in T.Parallel(*shape):
            assign(states, (i, j), self._stored_state(stored, 0, i, j))
        for start in T.serial(stored.width, self._count(stored), stored.width):
            for i, j in T.Parallel(*shape):
                parts = [field[i, j] for field in states], self._stored_state(stored, start, i, j)
                assign(states, (i, j), statistic.combiner.merge(parts))
        statistic.combiner.reduce(states, self.results[stored.number], self.tile.axis)

    @T.macro
    def store(self, stored: StoredStates) -> None:
        split = self.tile.order(*self.block)[0]
        for i in T.Parallel(self.tile.rows):
            for field, result in zip(stored.fields, self.results[stored.number], strict=True):
                field.store(self.params, (self.first_row + i, split), result[i])

    # ---- Outputs ----

    @T.macro
    def write(self, crossed: Sequence[int]) -> None:
        outputs = list(enumerate(zip(self.epilogue.outputs, self.epilogue.functions, strict=True)))
        wide = [(*pair, number in crossed) for number, pair in outputs if pair[0].axes_in(1)]
        narrow = [pair for _, pair in outputs if not pair[0].axes_in(1)]
        if self.is_small:  # A loop would start with a barrier, above which no load can be lifted.
            self._write_step(wide, 0)
        elif wide:
            for step in T.serial(extent_of(self.params, self.tiling.steps)):
                if not self.is_resident:
                    self.hold(step)
                self._write_step(wide, step)
        if narrow:
            for i in T.Parallel(self.tile.rows):
                position = self.first_row + i, self.first_column
                for output, function in narrow:
                    output.store(self.params, position, function(self.point(i, position, {})))

    def _write_step(self, outputs: Sequence[tuple[Access | ScatterAccess, Function, bool]], step: Traced) -> None:
        for output, function, is_crossed in outputs:
            (self._write_transposed if is_crossed else self._write_chunks)(output, function, step)

    @T.macro
    def _write_chunks(self, output: Access | ScatterAccess, function: Function, step: Traced) -> None:
        """The value is named outside the store's mask, so that what a row's elements share is computed once."""
        for k, i, j in T.Parallel(self.tile.unroll, *self.tile.shape):
            value = T.cast(function(self.element(step, k, i, j)), output.dtype)
            output.store(self.params, self.position(step, k, i, j), value)

    @T.macro
    def _write_transposed(self, output: Access | ScatterAccess, function: Function, step: Traced) -> None:
        """Shared memory is in the output's order, with a gap that sends neighbouring threads to different banks."""
        tile, size = self.tile, T.dtype(output.dtype).bytes
        height, width = tile.shape
        slow, fast = (tile.unroll * height, width) if tile.transposed else (height, tile.unroll * width)
        gap = max(BANKS_BYTES // min(width // tile.vector, 32) // size, 1)

        def slot(i: Traced, j: Traced) -> Traced:
            return j * slow + i + j // tile.vector * gap

        staged = T.alloc_shared((slot(0, fast),), output.dtype)
        for k, i, j in T.Parallel(tile.unroll, *tile.shape):
            index = (k * height + i, j) if tile.transposed else (i, k * width + j)
            staged[slot(*index)] = function(self.element(step, k, i, j))
        for j, i in T.Parallel(fast, slow):
            output.store(self.params, self.position(step, 0, i, j), staged[slot(i, j)])


@dataclass(frozen=True)
class ReductionTiles:
    """The tile body of one reduction's launch."""

    epilogue: Declared
    statistics: tuple[Statistic, ...]
    tiling: Tiling
    stage: Stage

    def tile(self, params: Params, place: Params) -> None:
        statistics, stage = self.statistics, self.stage
        rounds = sorted({statistics[number].round for number in stage.computed})
        writes_rows = not stage.stored and any(output.axes_in(1) for output in self.epilogue.outputs)
        block = Block(params, self.epilogue, statistics, self.tiling, place)
        if block.is_resident and (rounds or writes_rows):
            block.hold(0, stage.weights)
            block.hold_rows()
        for stored in stage.given:
            block.gather(stored)
        for current in rounds:
            block.compute([number for number in stage.computed if statistics[number].round == current])
        for stored in stage.stored:
            block.store(stored)
        if not stage.stored:
            block.write(stage.crossed)


def reduction_kernel(types: Params, body: ReductionTiles) -> Traced:
    def reduction(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(*body.tiling.grid(params), threads=body.tiling.tile.threads) as place:
            if body.tiling.tile.threads >= FAT_BLOCK and any(each.axes_in(1) > 1 for each in body.epilogue.operands):
                spread_blocks()
            body.tile(params, place)

    reduction.__name__ = "split_reduction" if body.stage.given or body.stage.stored else "reduction"
    return T.prim_func(reduction)


def sibling_reductions_kernel(types: Params, bodies: Sequence[ReductionTiles]) -> Traced:
    """They have one tile, and are not split."""
    tile = bodies[0].tiling.tile

    def run(params: Params, body: ReductionTiles, number: Traced) -> None:
        body.tile(params, tile.order(0, number))

    @T.prim_func
    def sibling_reductions(*params: list(types)) -> None:  # type: ignore[valid-type]
        work = [Tiles(tile.order(*each.tiling.grid(params))[1], partial(run, params, each)) for each in bodies]
        with T.Kernel(total(work), threads=tile.threads) as block:
            dispatch(work, block)

    return sibling_reductions
