"""The experts' grouped GEMM: each tile of slots looks up its expert, and multiplies by that one's weight.

The grid covers the most tiles that any routing can need, and those past the last have no steps. With few rows, nothing
is routed: each row streams its expert's weight through a tile of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilewright.language as T
from tilewright.kernels.core.epilogue import LEAST_STAGED_ROWS, Declared
from tilewright.kernels.core.launch import Params, Traced
from tilewright.kernels.experts.heuristics import STREAMED, ExpertSchedule
from tilewright.kernels.experts.routing import clamped_expert
from tilewright.kernels.experts.weights import PackedWeights, PlainWeights


@dataclass(frozen=True)
class ExpertTiles:
    """`a`, `sources`, `experts` and `biases` are the positions of those parameters, with a bias for each accumulator.

    There are `count` experts, and each of the epilogue's values has `n` columns. If it `shares_a`, that is one row.
    """

    a: int
    shares_a: bool
    sources: int | None
    experts: int
    biases: tuple[int, ...]
    weights: PlainWeights | PackedWeights
    epilogue: Declared
    count: int
    n: int
    k: int
    schedule: ExpertSchedule

    @T.macro
    def fetch_a(self, params: Params, tile: Traced, top: Traced, step: Traced) -> None:
        a, (height, tile_k) = params[self.a], tile.shape
        if self.sources is None:
            T.copy(a[0 if self.shares_a else top, step * tile_k], tile)
        elif self.schedule.height == STREAMED:  # The rows after the first are multiplied too, and dropped.
            T.copy(a[params[self.sources][top], step * tile_k], tile)
        else:
            for i, j in T.Parallel(height, tile_k):
                tile[i, j] = a[params[self.sources][top + i], step * tile_k + j]

    @T.macro
    def tile(self, params: Params, row: Traced, column: Traced) -> None:
        schedule = self.schedule
        top, left = row * schedule.height, column * schedule.tile_n
        a_tile = T.alloc_shared((schedule.tile_m, schedule.tile_k), params[self.a].dtype)
        shape = (schedule.tile_m, schedule.tile_n * (1 + self.weights.interleaved))[:: -1 if schedule.transposed else 1]
        totals = [T.alloc_fragment(shape, "float32") for _ in range(self.weights.accumulators)]
        found = params[self.experts][top]
        expert, is_used = clamped_expert(found, self.count), schedule.height == STREAMED or found >= 0
        for total in () if self.biases else totals:
            T.clear(total)
        for total, bias in zip(totals, self.biases, strict=False):
            for i, j in T.Parallel(*shape):
                total[i, j] = params[bias][
                    expert, left * (1 + self.weights.interleaved) + (i if schedule.transposed else j)
                ]
        steps = T.ceildiv(self.k, schedule.tile_k)
        for step in T.Pipelined(steps if is_used else 0, num_stages=schedule.stages, split=schedule.split):
            self.fetch_a(params, a_tile, top, step)
            self.weights.step(params, schedule, a_tile, totals, expert, left, step)
        if is_used:
            self.store(params, totals, top, left)

    @T.macro
    def store(self, params: Params, totals: Sequence[Traced], top: Traced, left: Traced) -> None:
        # Unrolled over a tall tile, gathers with their masks would take NVRTC minutes.
        schedule, rolled = self.schedule, bool(self.epilogue.tables) and self.epilogue.coalesces
        if schedule.transposed and schedule.height < LEAST_STAGED_ROWS:
            staged = [T.alloc_shared(each.shape[::-1], "float32") for each in totals]
            for total, each in zip(totals, staged, strict=True):
                T.transpose(total, each)
            for i, j in T.Parallel(schedule.height, schedule.tile_n):
                if left + j < self.n:
                    self.epilogue.store(params, (top + i, left + j), self.values(staged, i, j))
        elif self.weights.interleaved:
            halves = [T.alloc_fragment((schedule.tile_m, schedule.tile_n), "float32") for _ in range(2)]
            for i, j in T.Parallel(schedule.tile_m, schedule.tile_n):
                for half, value in zip(halves, self.values(totals, i, j), strict=True):
                    half[i, j] = value
            self.epilogue.store_tile(params, (top, left), halves, rolled=rolled)
        else:
            self.epilogue.store_tile(params, (top, left), totals, schedule.transposed, rolled)

    def values(self, totals: Sequence[Traced], i: Traced, j: Traced) -> list[Traced]:
        if self.weights.interleaved:
            return [totals[0][i, 2 * j + k] for k in range(2)]
        return [each[i, j] for each in totals]


def expert_gemm_kernel(types: Params, tiles: ExpertTiles) -> Traced:
    schedule = tiles.schedule

    @T.prim_func
    def expert_gemm(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = T.ceildiv(tiles.n, schedule.tile_n), params[tiles.experts].shape[0] // schedule.height
        with T.Kernel(*grid, threads=schedule.threads) as (column, row):
            T.annotate_pass_configs({"tw.schedule": {"persistent": int(schedule.persistent), "pair": 0}})
            if schedule.blocks > 1:
                T.annotate_min_blocks_per_sm(schedule.blocks)
            tiles.tile(params, row, column)

    return expert_gemm
