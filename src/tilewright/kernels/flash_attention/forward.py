"""FlashAttention's forward pass: an online softmax between two GEMMs, so that the scores never reach memory.

The softmax always tracks its row max. The speculative form, which does not, is slower on peaked scores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import (
    Size,
    ceil_div,
    round_up,
)
from tilewright.kernels.core.access import Access
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, SizeParam, Traced, extent_of, value_of
from tilewright.kernels.flash_attention.heuristics import (
    AttentionSchedule,
    padded,
)
from tilewright.kernels.flash_attention.key_ranges import CLEAR_END, CLEAR_START, END, START
from tilewright.kernels.flash_attention.score_function import (
    BATCH,
    COLUMN,
    HEAD,
    ROW,
    DeclaredFunction,
    ScoreFunction,
)

FLOAT = "float32"
LOG2_E = math.log2(math.e)
WIDEST_HEAD = 512


@dataclass(frozen=True)
class Scoring:
    """How scores become weights.

    A score is `scale` times a dot product, and then goes through the `score` function. Query `i` sees those of the
    keys from `i + earliest` to `i + latest` for which `mask` holds, where `None` sets no limit. A query that sees
    nothing gives zeros, or NaN as a plain softmax does if `empty_is_nan`.

    With `fast_math` and 16-bit operands, exp2 is one instruction, but division, tanh and their like are approximate
    too, in the score and mask functions and in the epilogue.
    """

    scale: float
    earliest: Size | None = None
    latest: Size | None = None
    score: ScoreFunction | None = None
    mask: ScoreFunction | None = None
    dropout: float = 0.0
    empty_is_nan: bool = False
    fast_math: bool = True


@dataclass(frozen=True)
class Inputs:
    """The parameters of an attention kernel. Each access is over (batch, head, row, column)."""

    query: Access
    key: Access
    value: Access
    score: DeclaredFunction | None
    mask: DeclaredFunction | None
    ranges: tuple[Access, ...]
    seed: int | None
    earliest: SizeParam | None
    latest: SizeParam | None


@dataclass(frozen=True)
class Extents:
    batch: SizeParam
    heads: SizeParam
    queries: SizeParam
    keys: SizeParam
    group: int
    key_width: int
    value_width: int


@dataclass(frozen=True)
class Results:
    epilogue: Declared
    log_sum_exp: Access | None


class _Scores:
    """What one block does to its scores, while its kernel is traced."""

    def __init__(
        self, params: Params, inputs: Inputs, extents: Extents, scoring: Scoring, corner: Sequence[Traced]
    ) -> None:
        self.params, self.inputs, self.extents, self.scoring, self.corner = params, inputs, extents, scoring, corner
        self.keys = extent_of(params, extents.keys)

    def visible_keys(self, height: int) -> tuple[Traced, Traced]:
        """The first key that any of the block's queries may see, and the end of those keys."""
        inputs, start, end = self.inputs, 0, self.keys
        if inputs.earliest is not None:
            start = T.max(self.corner[ROW] + value_of(self.params, inputs.earliest), 0)
        if inputs.latest is not None:
            end = T.min(self.corner[ROW] + height + value_of(self.params, inputs.latest), end)
        return start, end

    def in_band(self, i: Traced, key: Traced, score: Traced) -> Traced:
        inputs, query, hidden = self.inputs, self.corner[ROW] + i, -T.infinity(FLOAT)
        if inputs.earliest is not None:
            score = T.if_then_else(key >= query + value_of(self.params, inputs.earliest), score, hidden)
        if inputs.latest is not None:
            score = T.if_then_else(key <= query + value_of(self.params, inputs.latest), score, hidden)
        return T.if_then_else(key < self.keys, score, hidden)

    def is_kept(self, i: Traced, key: Traced) -> Traced:
        """Dropout's verdict on one weight: a hash of the seed and the position, so it does not depend on the tiles."""
        assert self.inputs.seed is not None
        seed = self.params[self.inputs.seed][0]
        head = self.corner[BATCH] * extent_of(self.params, self.extents.heads) + self.corner[HEAD]
        state = _mixed(T.cast(seed, "uint32") ^ _mixed(T.cast(head, "uint32")))
        state = _mixed(_mixed(state ^ T.cast(seed >> 32, "uint32")) + T.cast(self.corner[ROW] + i, "uint32"))
        state = _mixed(state ^ T.cast(key, "uint32") * T.uint32(0x9E3779B1))
        return (state >> 8) >= T.uint32(round(self.scoring.dropout * 2**24))


@T.macro
def _mixed(bits: Traced) -> Traced:
    """The finaliser of MurmurHash3: every bit of the result depends on every bit given."""
    given = bits
    once = (given ^ (given >> 16)) * T.uint32(0x85EBCA6B)
    twice = (once ^ (once >> 13)) * T.uint32(0xC2B2AE35)
    return twice ^ (twice >> 16)


def _is_adjusted(scoring: Scoring) -> bool:
    """Whether scores are scaled at once. Otherwise that is left to the exponent's multiply-add, which is cheaper."""
    return scoring.score is not None or not 0 < scoring.scale < 1e6


def _gain(scoring: Scoring) -> float:
    """What turns a difference of scores into an exponent of 2."""
    return LOG2_E if _is_adjusted(scoring) else scoring.scale * LOG2_E


def _inverse_row_sum(scoring: Scoring, row_sum: Traced) -> Traced:
    share = (1 / (1 - scoring.dropout) if scoring.dropout < 1 else 0.0) / row_sum
    return share if scoring.empty_is_nan else T.if_then_else(row_sum == 0, 0.0, share)


def _log_sum_exp(scoring: Scoring, row_max: Traced, row_sum: Traced) -> Traced:
    """In base e. That of a query that sees nothing is minus infinity."""
    return row_max * (_gain(scoring) / LOG2_E) + T.log(row_sum)


def _first_columns(tile: Traced, count: int) -> Traced:
    return tile if tile.shape[1] == count else tile[:, :count]


@dataclass(frozen=True)
class AttentionTiles:
    """The tile body of one launch. With split-KV, `result` has the slots of the partial sums and their statistics."""

    inputs: Inputs
    extents: Extents
    scoring: Scoring
    exact: bool
    schedule: AttentionSchedule
    result: Results | tuple[int, ...]

    @property
    def column_tiles(self) -> int:
        return int(ceil_div(self.extents.value_width, self.schedule.columns))

    def row_tiles(self, params: Params) -> Traced:
        return T.ceildiv(extent_of(params, self.extents.queries), self.schedule.queries)

    def count(self, params: Params) -> Traced:
        """For each head."""
        return self.row_tiles(params) * self.column_tiles * self.schedule.splits

    @T.macro
    def tile(self, params: Params, batch: Traced, head: Traced, tile: Traced) -> None:
        inputs, extents, scoring, schedule, result = self.inputs, self.extents, self.scoring, self.schedule, self.result
        height, width, splits, dtype = schedule.queries, schedule.keys, schedule.splits, inputs.query.dtype
        depth, columns, column_tiles = round_up(extents.key_width, 16), schedule.columns, self.column_tiles
        adjusted, gain, exact, by_rows = _is_adjusted(scoring), _gain(scoring), self.exact, T.GemmWarpPolicy.FullRow
        lowest = torch.finfo(torch.float32).min if adjusted else -1e30
        is_banded = inputs.earliest is not None or inputs.latest is not None
        has_edges = is_banded or not isinstance(extents.keys, int) or extents.keys % width != 0

        query_tile = T.alloc_shared((height, padded(depth)), dtype)
        key_tile = T.alloc_shared((width, padded(depth)), dtype)
        value_tile = T.alloc_shared((width, padded(columns)), dtype)
        logits, weights = T.alloc_fragment((height, width), FLOAT), T.alloc_fragment((height, width), dtype)
        total = T.alloc_fragment((height, columns), FLOAT)
        row_max, decay, row_sum, new_row_sum = (T.alloc_fragment((height,), FLOAT) for _ in range(4))

        # The last queries see the most keys under a causal mask, so they start first. A TMA store needs the bound.
        row_tile = T.max(self.row_tiles(params) - 1 - tile // (column_tiles * splits), 0)
        split, corner = tile % splits, (batch, head, row_tile * height, tile // splits % column_tiles * columns)
        scores = _Scores(params, inputs, extents, scoring, corner)
        start, end = scores.visible_keys(height)
        if inputs.ranges:
            ranges = [each.load(params, (batch, head, row_tile, 0)) for each in inputs.ranges]
            # The clamps change nothing, but prove that the loop's indices do not wrap.
            start, end = T.min(T.max(start, ranges[START]), scores.keys), T.max(T.min(end, ranges[END]), 0)
            clear_start, clear_end = ranges[CLEAR_START], ranges[CLEAR_END]
        first = start // width
        steps = T.ceildiv(end, width) - first
        if splits > 1:
            share = T.ceildiv(steps, splits)
            first, steps = first + split * share, T.min(share, steps - split * share)

        _fetch(params, inputs.query, (batch, head, corner[ROW], 0), query_tile)
        T.clear(total)
        T.clear(row_sum)
        T.fill(row_max, lowest)
        for step in T.Pipelined(steps, num_stages=schedule.stages):
            key = (first + step) * width
            _fetch(params, inputs.key, (batch, head // extents.group, key, 0), key_tile)
            operands = _first_columns(query_tile, depth), _first_columns(key_tile, depth)
            T.gemm(*operands, logits, transpose_B=True, policy=by_rows, clear_accum=True, exact=exact)
            origin = (*corner[:COLUMN], key)
            if inputs.score is not None:
                modified = inputs.score.on_tile(params, origin, (height, width))
                for i, j in T.Parallel(height, width):
                    logits[i, j] = modified(i, j, logits[i, j] * scoring.scale)
            elif adjusted:
                for i, j in T.Parallel(height, width):
                    logits[i, j] *= scoring.scale
            if inputs.mask is not None:
                is_shown = inputs.mask.on_tile(params, origin, (height, width))
                if (T.max(key, start) < clear_start or T.min(key + width, end) > clear_end) if inputs.ranges else True:
                    for i, j in T.Parallel(height, width):
                        shown = is_shown(i, j)
                        logits[i, j] = T.if_then_else(shown, logits[i, j], -T.infinity(FLOAT))
            if inputs.ranges:  # noqa: SIM102  (the outer condition is decided when compiling)
                if key < start or key + width > end:
                    for i, j in T.Parallel(height, width):
                        logits[i, j] = T.if_then_else(
                            (j >= start - key) & (j < end - key), logits[i, j], -T.infinity(FLOAT)
                        )
            if has_edges:
                for i, j in T.Parallel(height, width):
                    logits[i, j] = scores.in_band(i, key + j, logits[i, j])
            T.copy(row_max, decay)
            T.reduce_max(logits, row_max, dim=1, clear=False)
            for i in T.Parallel(height):
                decay[i] = T.exp2((decay[i] - row_max[i]) * gain)
            for i, j in T.Parallel(height, width):
                logits[i, j] = T.exp2(
                    (logits[i, j] - row_max[i]) * gain if adjusted or exact else logits[i, j] * gain - row_max[i] * gain
                )
            T.reduce_sum(logits, new_row_sum, dim=1)
            for i in T.Parallel(height):
                row_sum[i] = row_sum[i] * decay[i] + new_row_sum[i]
            for i, j in T.Parallel(height, columns):
                total[i, j] *= decay[i]
            if scoring.dropout:
                for i, j in T.Parallel(height, width):
                    kept = scores.is_kept(i, key + j)
                    logits[i, j] = T.if_then_else(kept, logits[i, j], 0.0)
            T.copy(logits, weights)
            _fetch(params, inputs.value, (batch, head // extents.group, key, corner[COLUMN]), value_tile)
            T.gemm(weights, _first_columns(value_tile, columns), total, policy=by_rows, exact=exact)

        if isinstance(result, Results):
            if result.log_sum_exp is not None:  # noqa: SIM102
                if corner[COLUMN] == 0:
                    for i in T.Parallel(height):
                        found = _log_sum_exp(scoring, row_max[i], row_sum[i])
                        result.log_sum_exp.store(params, (batch, head, corner[ROW] + i, 0), found)
            for i in T.Parallel(height):
                row_sum[i] = _inverse_row_sum(scoring, row_sum[i])
            for i, j in T.Parallel(height, columns):
                total[i, j] *= row_sum[i]
            result.epilogue.store_tile(params, corner, [total])
        else:
            sums, statistics = params[result[0]], params[result[1]]
            for i, j in T.Parallel(height, columns):
                sums[batch, head, split, corner[ROW] + i, corner[COLUMN] + j] = total[i, j]
            if corner[COLUMN] == 0:
                for i in T.Parallel(height):
                    statistics[batch, head, split, corner[ROW] + i, 0] = row_max[i]
                    statistics[batch, head, split, corner[ROW] + i, 1] = row_sum[i]


def attention_kernel(types: Params, bodies: AttentionTiles) -> Traced:
    inputs, extents, schedule = bodies.inputs, bodies.extents, bodies.schedule

    @T.prim_func
    def attention(*params: list(types)) -> None:  # type: ignore[valid-type]
        T.annotate_pass_configs({"tl.enable_fast_math": bodies.scoring.fast_math and inputs.query.dtype != FLOAT})
        grid = bodies.count(params), extent_of(params, extents.heads), extent_of(params, extents.batch)
        with T.Kernel(*grid, threads=schedule.threads) as (tile, head, batch):
            if schedule.splits > 1 and inputs.mask is not None:
                T.annotate_min_blocks_per_sm(2)  # It leaves room for the next GEMM: see `heuristics.cycles`.
            bodies.tile(params, batch, head, tile)

    return attention


def _fetch(params: Params, source: Access, corner: Sequence[Traced], tile: Traced) -> None:
    T.copy(source.region(params, corner, {ROW: tile.shape[0], COLUMN: tile.shape[1]}), tile)


def merge_kernel(
    types: Params, partials: tuple[int, int], results: Results, extents: Extents, scoring: Scoring
) -> Traced:
    """The second launch of split-KV. It joins the results of blocks that each took a share of the keys."""
    gain = _gain(scoring)

    @T.prim_func
    def merge_attention(*params: list(types)) -> None:  # type: ignore[valid-type]
        sums, statistics = params[partials[0]], params[partials[1]]
        grid = extent_of(params, extents.queries), extent_of(params, extents.heads), extent_of(params, extents.batch)
        with T.Kernel(*grid, threads=128) as (row, head, batch):
            for j in T.Parallel(extents.value_width):
                row_max = T.alloc_var(FLOAT, -T.infinity(FLOAT))
                row_sum = T.alloc_var(FLOAT, 0.0)
                total = T.alloc_var(FLOAT, 0.0)
                for split in T.unroll(sums.shape[2]):
                    row_max = T.max(row_max, statistics[batch, head, split, row, 0])
                for split in T.unroll(sums.shape[2]):
                    weight = T.exp2((statistics[batch, head, split, row, 0] - row_max) * gain)
                    row_sum += weight * statistics[batch, head, split, row, 1]
                    total += weight * sums[batch, head, split, row, j]
                results.epilogue.store(params, (batch, head, row, j), [total * _inverse_row_sum(scoring, row_sum)])
                if results.log_sum_exp is not None:  # noqa: SIM102
                    if j == 0:
                        found = _log_sum_exp(scoring, row_max, row_sum)
                        results.log_sum_exp.store(params, (batch, head, row, 0), found)

    return merge_attention
