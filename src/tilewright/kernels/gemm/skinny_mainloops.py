"""The mainloops of skinny GEMM: how a block multiplies A by the tiles of weights that stream through it.

Each block of a GEMV keeps all of A, and computes it for itself: that is the prologue.
With a larger M that would cost each block more than a launch does, so A is streamed with the weights.
"""

from dataclasses import dataclass
from typing import TypeAlias

import tilewright.language as T
from tilewright.ir.size import ceil_div, round_up
from tilewright.kernels.core.access import Access, fetch_tile
from tilewright.kernels.core.combiners import Statistic, assign
from tilewright.kernels.core.epilogue import Declared, Function, Point
from tilewright.kernels.core.launch import Params, SizeParam, Traced
from tilewright.kernels.gemm.skinny_heuristics import PARTS, SkinnySchedule
from tilewright.language.core.formats import WeightFormat

FLOAT = "float32"
DeclaredPrologue: TypeAlias = tuple[Declared, tuple[Statistic, ...], Function]


@dataclass(frozen=True)
class Problem:
    """`weights` has the slots of each weight's matrices, if it is used, and `constants` those that nothing writes.

    A tile takes so many `sweeps` along K, and then has one epilogue for the results of them all.
    """

    m: SizeParam
    k: int
    dtype: str
    packing: WeightFormat | None
    weights: tuple[tuple[int, ...], ...]
    constants: tuple[int, ...]
    sweeps: int = 1


class Mainloop:
    """The state of one block while its kernel is traced. `finish` leaves a sweep's results from column `first` on."""

    sums: Traced
    settings: tuple[tuple[str, int], ...] = ()  # Of `tw.schedule`.

    def __init__(self, params: Params, problem: Problem, schedule: SkinnySchedule) -> None:
        self.params, self.problem, self.schedule = params, problem, schedule
        self.tile_n, self.steps = PARTS * schedule.part_n, ceil_div(problem.k, schedule.tile_k)
        self.columns, self.tiles = problem.sweeps * self.tile_n, self.allocate_tiles()

    def allocate_tiles(self) -> list[Traced]:
        pairs = zip(self.widths(), next(filter(None, self.problem.weights)), strict=True)
        return [T.alloc_shared((self.tile_n, width), self.params[slot].dtype) for width, slot in pairs]

    @property
    def rows(self) -> int:
        """M, with its padding."""
        return int(self.sums.shape[1])

    def result(self, column: Traced, row: Traced) -> Traced:
        return self.sums[column, row]

    def widths(self) -> list[int]:
        """Of the tile of each of a weight's matrices."""
        return [self.schedule.tile_k]

    def fetch(self, weight: int, row: Params, part: int, step: Traced) -> None:
        """`row` has an index for each of the weight's axes but K."""
        [slot], [tile], n = self.problem.weights[weight], self.tiles, self.schedule.part_n
        fetch_tile(self.params[slot][*row, step * tile.shape[1]], tile[part * n : (part + 1) * n, :])

    def prologue(self) -> None:
        """What comes before the first tile, and needs the previous kernel's results."""

    def start(self) -> None:
        raise NotImplementedError

    def multiply(self, step: Traced) -> None:
        raise NotImplementedError

    def finish(self, first: Traced) -> None:
        raise NotImplementedError


class Gemv(Mainloop):
    """A tile meets one row of A. If there are several, they are kept end to end, and `multiply` counts on through
    their steps."""

    def __init__(self, params: Params, problem: Problem, schedule: SkinnySchedule, prologue: DeclaredPrologue) -> None:
        super().__init__(params, problem, schedule)
        self.elementwise, self.statistics, self.element = prologue
        self.results = [each.fragments((1,)) for each in self.statistics]
        self.allocate_sums()
        assert isinstance(problem.m, int)
        self.kept_steps = problem.m * self.steps
        operands = enumerate(self.elementwise.operands)
        self.early = {n: self.fetch_early(x) for n, x in operands if x.slot in problem.constants and x.axes_in(1)}

    def prologue(self) -> None:
        for statistic, result in zip(self.statistics, self.results, strict=True):
            self.reduce(statistic, result)
        self.keep_row()

    def allocate_sums(self) -> None:
        self.terms = T.alloc_fragment(self.tiles[0].shape, FLOAT)
        self.total = T.alloc_fragment((self.tile_n,), FLOAT)
        self.sums = T.alloc_shared((self.columns, 1), FLOAT)

    def point(self, k: Traced, row: Traced = 0) -> Point:
        operands = enumerate(self.elementwise.operands)
        loaded = [self.early[n][k] if n in self.early else x.load(self.params, (row, k)) for n, x in operands]
        return self.elementwise.point(self.params, (row, k), [x[0] for result in self.results for x in result], loaded)

    @T.macro
    def fetch_early(self, operand: Access) -> Traced:
        """A norm's weights come from DRAM, so they are loaded while the kernel before is still running."""
        held = T.alloc_shared((self.steps * self.schedule.tile_k,), operand.dtype)
        for k in T.Parallel(*held.shape):
            held[k] = operand.load(self.params, (0, k))
        return held

    @T.macro
    def activation(self, place: Traced) -> Traced:
        """The value is named outside its mask, so that what the elements share is computed once."""
        padded = self.steps * self.schedule.tile_k
        row, k = (0, place) if self.problem.m == 1 else (place // padded, place % padded)
        value = T.cast(self.element(self.point(k, row)), self.problem.dtype)
        return T.if_then_else(k < self.problem.k, value, T.cast(0, self.problem.dtype))

    @T.macro
    def reduce(self, statistic: Statistic, result: Traced) -> None:
        states = statistic.fragments((1, self.problem.k))
        for k in T.Parallel(self.problem.k):
            assign(states, (0, k), statistic.state(self.point(k), k < self.problem.k))
        statistic.combiner.reduce(states, result, 1)

    @T.macro
    def keep_row(self) -> None:
        self.row = T.alloc_shared((self.kept_steps * self.schedule.tile_k,), self.problem.dtype)
        for k in T.Parallel(*self.row.shape):
            self.row[k] = self.activation(k)

    def start(self) -> None:
        T.clear(self.terms)

    @T.macro
    def multiply(self, step: Traced) -> None:
        [tile] = self.tiles
        for i, j in T.Parallel(*tile.shape):
            self.terms[i, j] += T.cast(tile[i, j], FLOAT) * T.cast(self.row[step * tile.shape[1] + j], FLOAT)

    @T.macro
    def finish(self, first: Traced) -> None:
        T.reduce_sum(self.terms, self.total, dim=1)
        for i in T.Parallel(self.tile_n):
            self.sums[first + i, 0] = self.total[i]


class WgmmaGemv(Gemv):
    """The tensor cores empty a stage in half the time that FMAs take, which counts if the weights are already there.

    A tile is too narrow for wgmma, so its `folds` ranges along K are stacked, against as many ranges of A. Only the
    result's diagonal blocks are used.
    """

    def allocate_tiles(self) -> list[Traced]:
        folds = self.schedule.folds
        return [T.alloc_shared((folds * self.tile_n, self.schedule.tile_k // folds), self.problem.dtype)]

    def allocate_sums(self) -> None:
        self.terms = T.alloc_fragment((self.tiles[0].shape[0], round_up(self.schedule.folds, 8)), FLOAT)
        self.diagonal = T.alloc_shared((self.columns, self.schedule.folds), FLOAT)

    def fetch(self, weight: int, row: Params, part: int, step: Traced) -> None:
        [slot], [tile], n = self.problem.weights[weight], self.tiles, self.schedule.part_n
        for fold in range(self.schedule.folds):
            first, k = fold * self.tile_n + part * n, step * self.schedule.tile_k + fold * tile.shape[1]
            fetch_tile(self.params[slot][*row, k], tile[first : first + n, :])

    @T.macro
    def keep_row(self) -> None:
        folds, wide, fold_k = self.schedule.folds, self.terms.shape[1], self.tiles[0].shape[1]
        self.row = T.alloc_shared((self.kept_steps * wide, fold_k), self.problem.dtype)
        for i, k in T.Parallel(*self.row.shape):
            self.row[i, k] = self.activation((i // wide * folds + T.min(i % wide, folds - 1)) * fold_k + k)

    def multiply(self, step: Traced) -> None:
        wide = self.terms.shape[1]
        T.gemm(self.tiles[0], self.row[step * wide : (step + 1) * wide, :], self.terms, transpose_B=True)

    @T.macro
    def finish(self, first: Traced) -> None:
        for i, fold in T.Parallel(*self.terms.shape):
            if i // self.tile_n == fold:
                self.diagonal[first + i % self.tile_n, fold] = self.terms[i, fold]

    def result(self, column: Traced, row: Traced) -> Traced:
        return sum((self.diagonal[column, fold] for fold in range(1, self.schedule.folds)), self.diagonal[column, 0])

    @property
    def rows(self) -> int:
        return 1


class SwappedMainloop(Mainloop):
    """wgmma fixes M at 64 but allows N down to 8, so A and B are swapped."""

    def __init__(self, params: Params, problem: Problem, schedule: SkinnySchedule, a: tuple[int, int]) -> None:
        super().__init__(params, problem, schedule)
        self.a, m = params[a[0]], a[1]
        self.a_tile = T.alloc_shared((m, schedule.tile_k), problem.dtype)
        self.total = T.alloc_fragment((self.tile_n, m), FLOAT)
        self.sums = T.alloc_shared((self.columns, m), FLOAT)

    def start(self) -> None:
        T.clear(self.total)

    @T.macro
    def multiply(self, step: Traced) -> None:
        T.copy(self.a[0, step * self.schedule.tile_k], self.a_tile)
        T.gemm(self.tiles[0], self.a_tile, self.total, transpose_B=True)

    def finish(self, first: Traced) -> None:
        T.copy(self.total, self.sums[first : first + self.tile_n, :])
