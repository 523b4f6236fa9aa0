"""The mainloops of skinny GEMM: how a block multiplies A by the tiles of weights that stream through it.

Each block of a GEMV keeps all of A, and computes it for itself: that is the prologue.
With a larger M that would cost each block more than a launch does, so A is streamed with the weights.
"""

from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import ceil_div
from tilewright.kernels.core.access import Access
from tilewright.kernels.core.combiners import Statistic, assign
from tilewright.kernels.core.epilogue import Declared, Function, Point
from tilewright.kernels.core.launch import Params, SizeParam, Traced
from tilewright.kernels.gemm.skinny_heuristics import PARTS, SkinnySchedule
from tilewright.language.core.formats import WeightFormat

FLOAT = "float32"


@dataclass(frozen=True)
class Problem:
    """`weights` has the slots of each weight's matrices, if it is used, and `constants` those that nothing writes."""

    m: SizeParam
    k: int
    dtype: str
    packing: WeightFormat | None
    weights: tuple[tuple[int, ...], ...]
    constants: tuple[int, ...]


class Mainloop:
    """The state of one block while its kernel is traced. After `finish`, `sums` holds a tile's results by column."""

    sums: Traced
    settings: tuple[tuple[str, int], ...] = ()  # Of `tw.schedule`.

    def __init__(self, params: Params, problem: Problem, schedule: SkinnySchedule) -> None:
        self.params, self.problem, self.schedule = params, problem, schedule
        self.tile_n, self.steps = PARTS * schedule.part_n, ceil_div(problem.k, schedule.tile_k)
        self.tiles = self.allocate_tiles()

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

    def fetch(self, weight: int, row: Traced, part: int, step: Traced) -> None:
        [slot], [tile], n = self.problem.weights[weight], self.tiles, self.schedule.part_n
        T.copy(self.params[slot][row, step * tile.shape[1]], tile[part * n : (part + 1) * n, :])

    def start(self) -> None:
        raise NotImplementedError

    def multiply(self, step: Traced) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError


class Gemv(Mainloop):
    def __init__(
        self,
        params: Params,
        problem: Problem,
        schedule: SkinnySchedule,
        prologue: tuple[Declared, tuple[Statistic, ...], Function],
    ) -> None:
        super().__init__(params, problem, schedule)
        self.elementwise, self.statistics, self.element = prologue
        self.results = [each.fragments((1,)) for each in self.statistics]
        self.allocate_sums()
        self.length = self.steps * self.tiles[0].shape[1]
        operands = enumerate(self.elementwise.operands)
        self.early = {n: self.fetch_early(x) for n, x in operands if x.slot in problem.constants and x.axes_in(1)}
        for statistic, result in zip(self.statistics, self.results, strict=True):
            self.reduce(statistic, result)
        self.keep_row()

    def allocate_sums(self) -> None:
        self.terms = T.alloc_fragment(self.tiles[0].shape, FLOAT)
        self.total = T.alloc_fragment((self.tile_n,), FLOAT)
        self.sums = T.alloc_shared((self.tile_n, 1), FLOAT)

    def point(self, k: Traced) -> Point:
        operands = enumerate(self.elementwise.operands)
        loaded = [self.early[n][k] if n in self.early else x.load(self.params, (0, k)) for n, x in operands]
        return self.elementwise.point(self.params, (0, k), [x[0] for result in self.results for x in result], loaded)

    @T.macro
    def fetch_early(self, operand: Access) -> Traced:
        """A norm's weights come from DRAM, so they are loaded while the kernel before is still running."""
        held = T.alloc_shared((self.problem.k,), operand.dtype)
        for k in T.Parallel(self.problem.k):
            held[k] = operand.load(self.params, (0, k))
        return held

    def activation(self, k: Traced) -> Traced:
        value = T.cast(self.element(self.point(k)), self.problem.dtype)
        return T.if_then_else(k < self.problem.k, value, T.cast(0, self.problem.dtype))

    @T.macro
    def reduce(self, statistic: Statistic, result: Traced) -> None:
        states = statistic.fragments((1, self.problem.k))
        for k in T.Parallel(self.problem.k):
            assign(states, (0, k), statistic.state(self.point(k), k < self.problem.k))
        statistic.combiner.reduce(states, result, 1)

    @T.macro
    def keep_row(self) -> None:
        self.row = T.alloc_shared((self.length,), self.problem.dtype)
        for k in T.Parallel(self.length):
            self.row[k] = self.activation(k)

    def start(self) -> None:
        T.clear(self.terms)

    @T.macro
    def multiply(self, step: Traced) -> None:
        [tile] = self.tiles
        for i, j in T.Parallel(*tile.shape):
            self.terms[i, j] += T.cast(tile[i, j], FLOAT) * T.cast(self.row[step * tile.shape[1] + j], FLOAT)

    @T.macro
    def finish(self) -> None:
        T.reduce_sum(self.terms, self.total, dim=1)
        for i in T.Parallel(self.tile_n):
            self.sums[i, 0] = self.total[i]


class WgmmaGemv(Gemv):
    """The tensor cores empty a stage in half the time that FMAs take, which counts if the weights are already there.

    A tile is too narrow for wgmma, so its `folds` ranges along K are stacked, against as many ranges of A. Only the
    result's diagonal blocks are used.
    """

    def allocate_tiles(self) -> list[Traced]:
        folds = self.schedule.folds
        return [T.alloc_shared((folds * self.tile_n, self.schedule.tile_k // folds), self.problem.dtype)]

    def allocate_sums(self) -> None:
        self.terms = T.alloc_fragment((self.tiles[0].shape[0], self.schedule.folds), FLOAT)
        self.diagonal = T.alloc_shared((self.tile_n, self.schedule.folds), FLOAT)

    def fetch(self, weight: int, row: Traced, part: int, step: Traced) -> None:
        [slot], [tile], n = self.problem.weights[weight], self.tiles, self.schedule.part_n
        for fold in range(self.schedule.folds):
            first, k = fold * self.tile_n + part * n, step * self.schedule.tile_k + fold * tile.shape[1]
            T.copy(self.params[slot][row, k], tile[first : first + n, :])

    @T.macro
    def keep_row(self) -> None:
        self.row = T.alloc_shared((self.steps * self.schedule.folds, self.tiles[0].shape[1]), self.problem.dtype)
        for fold, k in T.Parallel(*self.row.shape):
            self.row[fold, k] = self.activation(fold * self.row.shape[1] + k)

    def multiply(self, step: Traced) -> None:
        first = step * self.schedule.folds
        T.gemm(self.tiles[0], self.row[first : first + self.schedule.folds, :], self.terms, transpose_B=True)

    @T.macro
    def finish(self) -> None:
        for i, fold in T.Parallel(*self.terms.shape):
            if i // self.tile_n == fold:
                self.diagonal[i % self.tile_n, fold] = self.terms[i, fold]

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
        self.sums = T.alloc_shared((self.tile_n, m), FLOAT)

    def start(self) -> None:
        T.clear(self.total)

    @T.macro
    def multiply(self, step: Traced) -> None:
        T.copy(self.a[0, step * self.schedule.tile_k], self.a_tile)
        T.gemm(self.tiles[0], self.a_tile, self.total, transpose_B=True)

    def finish(self) -> None:
        T.copy(self.total, self.sums)
