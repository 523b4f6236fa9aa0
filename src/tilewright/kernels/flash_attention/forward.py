"""FlashAttention's forward pass: an online softmax between two GEMMs, so that the scores never reach memory.

The softmax always tracks its row max. The speculative form, which does not, is slower on peaked scores.
"""

from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import (
    ceil_div,
    round_up,
)
from tilewright.kernels.core.access import Access
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, Traced, extent_of
from tilewright.kernels.flash_attention.heuristics import (
    AttentionSchedule,
    padded,
)
from tilewright.kernels.flash_attention.key_ranges import END, START
from tilewright.kernels.flash_attention.score_function import (
    COLUMN,
    ROW,
)
from tilewright.kernels.flash_attention.scores import (
    FLOAT,
    LOG2_E,
    Extents,
    Inputs,
    Scores,
    Scoring,
    configure,
    fetch,
    first_columns,
)

ROW_MAX, ROW_SUM = range(2)  # A split's statistics.


@dataclass(frozen=True)
class Results:
    epilogue: Declared
    log_sum_exp: Access | None


def _inverse_row_sum(scoring: Scoring, row_sum: Traced) -> Traced:
    share = scoring.kept_scale / row_sum
    return share if scoring.empty_is_nan else T.if_then_else(row_sum == 0, 0.0, share)


def _log_sum_exp(scoring: Scoring, row_max: Traced, row_sum: Traced) -> Traced:
    """In base e. That of a query that sees nothing is minus infinity."""
    return row_max * (scoring.gain / LOG2_E) + T.log(row_sum)


@T.macro
def merge_splits(
    params: Params, results: Results, scoring: Scoring, position: Params, sums: Traced, statistics: Traced
) -> None:
    """Stores one element of the result. The buffers are (splits, queries, n), after any batch and head."""
    head, (row, column) = position[: len(sums.shape) - 3], position[ROW:]
    row_max = T.alloc_var(FLOAT, -T.infinity(FLOAT))
    row_sum = T.alloc_var(FLOAT, 0.0)
    total = T.alloc_var(FLOAT, 0.0)
    for split in T.unroll(sums.shape[-3]):
        row_max = T.max(row_max, statistics[(*head, split, row, ROW_MAX)])
    for split in T.unroll(sums.shape[-3]):
        weight = T.exp2((statistics[(*head, split, row, ROW_MAX)] - row_max) * scoring.gain)
        row_sum += weight * statistics[(*head, split, row, ROW_SUM)]
        total += weight * sums[(*head, split, row, column)]
    results.epilogue.store(params, position, [total * _inverse_row_sum(scoring, row_sum)])
    if results.log_sum_exp is not None:  # noqa: SIM102
        if column == 0:
            results.log_sum_exp.store(params, (*position[:COLUMN], 0), _log_sum_exp(scoring, row_max, row_sum))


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
        together = 2 if self.schedule.multicast else 1
        return T.ceildiv(extent_of(params, self.extents.queries), together * self.schedule.queries) * together

    def count(self, params: Params) -> Traced:
        """For each head."""
        return self.row_tiles(params) * self.column_tiles * self.schedule.splits

    def steps(self, visible: Params, split: Traced) -> tuple[Traced, Traced]:
        """The first of a split's tiles of keys, and how many it has."""
        width, splits = self.schedule.keys, self.schedule.splits
        first = visible[START] // width
        steps = T.ceildiv(visible[END], width) - first
        share = T.ceildiv(steps, splits)
        return (first, steps) if splits == 1 else (first + split * share, T.min(share, steps - split * share))

    @T.macro
    def tile(self, params: Params, batch: Traced, head: Traced, tile: Traced) -> None:
        inputs, extents, scoring, schedule, result = self.inputs, self.extents, self.scoring, self.schedule, self.result
        height, width, splits, dtype = schedule.queries, schedule.keys, schedule.splits, inputs.query.dtype
        depth, columns, column_tiles = round_up(extents.key_width, 16), schedule.columns, self.column_tiles
        adjusted, gain, exact, by_rows = scoring.is_adjusted, scoring.gain, self.exact, T.GemmWarpPolicy.FullRow

        query_tile = T.alloc_shared((height, padded(depth)), dtype)
        key_tile = T.alloc_shared((width, padded(depth)), dtype)
        value_tile = T.alloc_shared((width, padded(columns)), dtype)
        logits, weights = T.alloc_fragment((height, width), FLOAT), T.alloc_fragment((height, width), dtype)
        total = T.alloc_fragment((height, columns), FLOAT)
        row_max, decay, row_sum, new_row_sum = (T.alloc_fragment((height,), FLOAT) for _ in range(4))

        # The last queries see the most keys under a causal mask, so they start first. A TMA store needs the bound.
        row_tile = T.max(self.row_tiles(params) - 1 - tile // (column_tiles * splits), 0)
        split, corner = tile % splits, (batch, head, row_tile * height, tile // splits % column_tiles * columns)
        scores = Scores(params, inputs, extents, scoring, *corner[:COLUMN])
        visible = scores.visible(row_tile, height)
        first, steps = self.steps(visible, split)

        fetch(params, inputs.query, (batch, head, corner[ROW], 0), query_tile)
        queries = first_columns(query_tile, depth)
        if schedule.holds_queries:
            queries = T.alloc_fragment((height, depth), dtype)
            T.copy(first_columns(query_tile, depth), queries)
        T.clear(total)
        T.clear(row_sum)
        T.fill(row_max, scoring.lowest)
        for step in T.Pipelined(steps, num_stages=schedule.stages):
            key = (first + step) * width
            fetch(params, inputs.key, (batch, head // extents.group, key, 0), key_tile)
            operands = queries, first_columns(key_tile, depth)
            T.gemm(*operands, logits, transpose_B=True, policy=by_rows, clear_accum=True, exact=exact)
            scores.finish(logits, key, visible)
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
                if not schedule.skips_rescale or decay[i] != 1:
                    total[i, j] *= decay[i]
            if scoring.dropout:
                for i, j in T.Parallel(height, width):
                    kept = scores.is_kept(i, key + j)
                    logits[i, j] = T.if_then_else(kept, logits[i, j], 0.0)
            T.copy(logits, weights)
            fetch(params, inputs.value, (batch, head // extents.group, key, corner[COLUMN]), value_tile)
            T.gemm(weights, first_columns(value_tile, columns), total, policy=by_rows, exact=exact)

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
                    statistics[batch, head, split, corner[ROW] + i, ROW_MAX] = row_max[i]
                    statistics[batch, head, split, corner[ROW] + i, ROW_SUM] = row_sum[i]


def attention_kernel(types: Params, bodies: AttentionTiles) -> Traced:
    inputs, extents, schedule = bodies.inputs, bodies.extents, bodies.schedule

    @T.prim_func
    def attention(*params: list(types)) -> None:  # type: ignore[valid-type]
        configure(inputs, bodies.scoring, is_persistent=schedule.splits == 1, multicast=schedule.multicast)
        grid = bodies.count(params), extent_of(params, extents.heads), extent_of(params, extents.batch)
        with T.Kernel(*grid, threads=schedule.threads) as (tile, head, batch):
            if schedule.splits > 1 and inputs.mask is not None and not bodies.exact:
                T.annotate_min_blocks_per_sm(2)  # It leaves room for the next GEMM: see `heuristics.cycles`.
            bodies.tile(params, batch, head, tile)

    return attention


def merge_kernel(
    types: Params, partials: tuple[int, int], results: Results, extents: Extents, scoring: Scoring
) -> Traced:
    """The second launch of split-KV. It joins the results of blocks that each took a share of the keys."""

    @T.prim_func
    def merge_attention(*params: list(types)) -> None:  # type: ignore[valid-type]
        sums, statistics = params[partials[0]], params[partials[1]]
        grid = extent_of(params, extents.queries), extent_of(params, extents.heads), extent_of(params, extents.batch)
        with T.Kernel(*grid, threads=128) as (row, head, batch):
            for j in T.Parallel(extents.value_width):
                merge_splits(params, results, scoring, (batch, head, row, j), sums, statistics)

    return merge_attention
