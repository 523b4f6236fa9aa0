"""FlashAttention's backward pass. The weights are rebuilt from each query's log-sum-exp, and never reach memory.

One kernel holds a tile of queries and finds dQ. The other holds a tile of keys and finds dK and dV. That takes seven
GEMMs, but no atomics: results repeat bit for bit, and leave through epilogues in their own dtype. Or the second kernel
also adds its share of dQ to a float32 tensor. That takes five GEMMs, and a pass over the queries before and after.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import round_up
from tilewright.kernels.core.access import Access
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, SizeParam, Traced, extent_of
from tilewright.kernels.flash_attention.backward_heuristics import GradientSchedule, columns_of_tile
from tilewright.kernels.flash_attention.heuristics import padded
from tilewright.kernels.flash_attention.key_ranges import END, START
from tilewright.kernels.flash_attention.score_function import COLUMN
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

BY_ROWS = T.GemmWarpPolicy.FullRow
SHIFT, DELTA = range(2)
PASS_ROWS = 64


@dataclass(frozen=True)
class Backward:
    """What both kernels have. The first leaves the second its `statistics`, over (batch, head, 2, query).

    A query's shift is its log-sum-exp in the units of `weight`, and its delta the mean of its dP under its weights.
    """

    inputs: Inputs
    extents: Extents
    scoring: Scoring
    exact: bool
    schedule: GradientSchedule
    d_out: Access
    statistics: Access

    @property
    def _subtracts_first(self) -> bool:
        return self.scoring.is_adjusted or self.exact

    def shift_of(self, log_sum_exp: Traced) -> Traced:
        """That of a query that sees nothing makes all its weights 0."""
        unit = LOG2_E / self.scoring.gain if self._subtracts_first else LOG2_E
        return T.if_then_else(log_sum_exp == -T.infinity(FLOAT), T.infinity(FLOAT), log_sum_exp * unit)

    def weight(self, logit: Traced, shift: Traced) -> Traced:
        gain = self.scoring.gain
        return T.exp2((logit - shift) * gain if self._subtracts_first else logit * gain - shift)

    def tiles(self, rows: int) -> Sequence[Traced]:
        """Shared tiles for rows of Q or K, and of dO or V."""
        count, widths = self.schedule.column_tiles, (self.extents.key_width, self.extents.value_width)
        shapes = ((rows, padded(count * columns_of_tile(width, count))) for width in widths)
        return [T.alloc_shared(shape, self.inputs.query.dtype) for shape in shapes]

    def dot_products(self, rows: Traced, columns: Traced, width: int, out: Traced) -> None:
        a, b = (first_columns(each, int(round_up(width, 16))) for each in (rows, columns))
        T.gemm(a, b, out, transpose_B=True, policy=BY_ROWS, clear_accum=True, exact=self.exact)

    def accumulate(self, weights: Traced, tile: Traced, column_tile: Traced, total: Traced) -> None:
        count = total.shape[1]
        is_whole = self.schedule.column_tiles == 1
        part = first_columns(tile, count) if is_whole else tile[:, column_tile * count : column_tile * count + count]
        T.gemm(weights, part, total, policy=BY_ROWS, exact=self.exact)


def query_gradient_kernel(
    types: Params, shared: Backward, out: Access, log_sum_exp: Access, epilogue: Declared, d_scores: Declared | None
) -> Traced:
    """With `d_scores`, it skips no tile, and also hands over the gradient of each score, which is that of a bias."""
    inputs, extents, scoring, schedule = shared.inputs, shared.extents, shared.scoring, shared.schedule
    height, width, column_tiles = schedule.rows, schedule.columns, schedule.column_tiles
    key_width, value_width = extents.key_width, extents.value_width
    columns = columns_of_tile(key_width, column_tiles)

    @T.prim_func
    def attention_query_gradient(*params: list(types)) -> None:  # type: ignore[valid-type]
        configure(inputs, scoring)
        row_tiles = T.ceildiv(extent_of(params, extents.queries), height)
        grid = row_tiles * column_tiles, extent_of(params, extents.heads), extent_of(params, extents.batch)
        with T.Kernel(*grid, threads=schedule.threads) as (tile, head, batch):
            (query_tile, d_out_tile), (key_tile, value_tile) = shared.tiles(height), shared.tiles(width)
            logits, d_weights = (T.alloc_fragment((height, width), FLOAT) for _ in range(2))
            d_logits = T.alloc_fragment((height, width), inputs.query.dtype)
            total = T.alloc_fragment((height, columns), FLOAT)
            products = T.alloc_fragment((height, columns_of_tile(value_width, 1)), FLOAT)
            shift, delta = (T.alloc_fragment((height,), FLOAT) for _ in range(2))

            # The last queries see the most keys under a causal mask, so they start first.
            row_tile, column_tile = T.max(row_tiles - 1 - tile // column_tiles, 0), tile % column_tiles
            row = row_tile * height
            scores = Scores(params, inputs, extents, scoring, batch, head, row)
            visible = scores.visible(row_tile, height)
            first = 0 if d_scores else visible[START] // width
            steps = T.ceildiv(extent_of(params, extents.keys) if d_scores else visible[END], width) - first

            fetch(params, inputs.query, (batch, head, row, 0), query_tile)
            fetch(params, shared.d_out, (batch, head, row, 0), d_out_tile)
            for i in T.Parallel(height):
                shift[i] = shared.shift_of(log_sum_exp.load(params, (batch, head, row + i, 0)))
            for i, j in T.Parallel(*products.shape):
                products[i, j] = T.float32(out.load(params, (batch, head, row + i, j))) * T.float32(d_out_tile[i, j])
            T.reduce_sum(products, delta, dim=1)
            if column_tile == 0:
                for i in T.Parallel(height):
                    shared.statistics.store(params, (batch, head, SHIFT, row + i), shift[i])
                    shared.statistics.store(params, (batch, head, DELTA, row + i), delta[i])

            T.clear(total)
            for step in T.Pipelined(steps, num_stages=schedule.stages):
                key = (first + step) * width
                fetch(params, inputs.key, (batch, head // extents.group, key, 0), key_tile)
                shared.dot_products(query_tile, key_tile, key_width, logits)
                fetch(params, inputs.value, (batch, head // extents.group, key, 0), value_tile)
                shared.dot_products(d_out_tile, value_tile, value_width, d_weights)
                scores.finish(logits, key, visible)
                for i, j in T.Parallel(height, width):
                    logits[i, j] = shared.weight(logits[i, j], shift[i])
                if scoring.dropout:
                    for i, j in T.Parallel(height, width):
                        kept = scores.is_kept(i, key + j)
                        d_weights[i, j] = T.if_then_else(kept, d_weights[i, j] * scoring.kept_scale, 0.0)
                for i, j in T.Parallel(height, width):
                    logits[i, j] *= d_weights[i, j] - delta[i]
                T.copy(logits, d_logits)
                if d_scores is not None:  # noqa: SIM102  (the outer condition is decided when compiling)
                    if column_tile == 0:
                        d_scores.store_tile(params, (batch, head, row, key), [logits])
                shared.accumulate(d_logits, key_tile, column_tile, total)

            for i, j in T.Parallel(height, columns):
                total[i, j] *= scoring.scale
            epilogue.store_tile(params, (batch, head, row, column_tile * columns), [total])

    return attention_query_gradient


def statistics_kernel(types: Params, shared: Backward, out: Access, log_sum_exp: Access, d_query: Access) -> Traced:
    """Stands in for the first kernel if the second adds up dQ, and clears that."""
    extents, height = shared.extents, PASS_ROWS

    @T.prim_func
    def attention_statistics(*params: list(types)) -> None:  # type: ignore[valid-type]
        row_tiles = T.ceildiv(extent_of(params, extents.queries), height)
        grid = row_tiles, extent_of(params, extents.heads), extent_of(params, extents.batch)
        with T.Kernel(*grid, threads=256) as (tile, head, batch):
            products, delta = T.alloc_fragment((height, extents.value_width), FLOAT), T.alloc_fragment((height,), FLOAT)
            row = tile * height
            for i, j in T.Parallel(*products.shape):
                place = batch, head, row + i, j
                products[i, j] = T.float32(out.load(params, place)) * T.float32(shared.d_out.load(params, place))
            T.reduce_sum(products, delta, dim=1)
            for i in T.Parallel(height):
                shift = shared.shift_of(log_sum_exp.load(params, (batch, head, row + i, 0)))
                shared.statistics.store(params, (batch, head, SHIFT, row + i), shift)
                shared.statistics.store(params, (batch, head, DELTA, row + i), delta[i])
            for i, j in T.Parallel(height, extents.key_width):
                d_query.store(params, (batch, head, row + i, j), 0.0)

    return attention_statistics


def key_value_gradient_kernel(
    types: Params, shared: Backward, summed: int, of_key: Declared, of_value: Declared, d_query: Access | None
) -> Traced:
    """The scores are transposed, so that they are the A operands. A block adds up `summed` neighbouring query heads.

    With `d_query`, it also adds dQ to that, without the scale.
    """
    inputs, extents, scoring, schedule = shared.inputs, shared.extents, shared.scoring, shared.schedule
    height, width, column_tiles = schedule.rows, schedule.columns, schedule.column_tiles
    key_width, value_width = extents.key_width, extents.value_width
    key_columns, value_columns = (columns_of_tile(each, column_tiles) for each in (key_width, value_width))

    @T.prim_func
    def attention_key_value_gradient(*params: list(types)) -> None:  # type: ignore[valid-type]
        configure(inputs, scoring)
        row_tiles, heads = (
            T.ceildiv(extent_of(params, extents.keys), height),
            extent_of(params, extents.heads) // summed,
        )
        grid = row_tiles * column_tiles, heads, extent_of(params, extents.batch)
        with T.Kernel(*grid, threads=schedule.threads) as (tile, own_head, batch):
            (key_tile, value_tile), (query_tile, d_out_tile) = shared.tiles(height), shared.tiles(width)
            statistics = T.alloc_shared((2, width), FLOAT)
            logits, d_weights = (T.alloc_fragment((height, width), FLOAT) for _ in range(2))
            weights, d_logits = (T.alloc_fragment((height, width), inputs.query.dtype) for _ in range(2))
            d_key, d_value = (T.alloc_fragment((height, count), FLOAT) for count in (key_columns, value_columns))
            if d_query is not None:
                d_logits_tile = T.alloc_shared((height, width), inputs.query.dtype)
                share = T.alloc_fragment((width, key_columns), FLOAT)

            row_tile, column_tile = tile // column_tiles, tile % column_tiles
            row = row_tile * height
            fetch(params, inputs.key, (batch, own_head * summed // extents.group, row, 0), key_tile)
            fetch(params, inputs.value, (batch, own_head * summed // extents.group, row, 0), value_tile)
            T.clear(d_key)
            T.clear(d_value)
            for member in T.serial(summed):
                head = own_head * summed + member
                scores = Scores(params, inputs, extents, scoring, batch, head, row, transposed=True)
                visible = scores.visible(row_tile, height)
                first = visible[START] // width
                for step in T.Pipelined(T.ceildiv(visible[END], width) - first, num_stages=schedule.stages):
                    query = (first + step) * width
                    corner = batch, head, query, 0
                    fetch(params, inputs.query, corner, query_tile)
                    fetch(params, shared.statistics, (batch, head, 0, query), statistics)
                    shared.dot_products(key_tile, query_tile, key_width, logits)
                    fetch(params, shared.d_out, corner, d_out_tile)
                    shared.dot_products(value_tile, d_out_tile, value_width, d_weights)
                    scores.finish(logits, query, visible)
                    if d_query is not None:  # Keys past the end must add nothing, however large their weights.
                        for i, j in T.Parallel(height, width):
                            is_key = row + i < extent_of(params, extents.keys)
                            logits[i, j] = T.if_then_else(is_key, logits[i, j], -T.infinity(FLOAT))
                    for i, j in T.Parallel(height, width):
                        logits[i, j] = shared.weight(logits[i, j], statistics[SHIFT, j])
                    for i, j in T.Parallel(height, width):
                        kept = scores.is_kept(i, query + j) if scoring.dropout else True
                        d_weight = T.if_then_else(kept, d_weights[i, j] * scoring.kept_scale, 0.0)
                        weights[i, j] = T.if_then_else(kept, logits[i, j], 0.0)
                        d_logits[i, j] = logits[i, j] * (d_weight - statistics[DELTA, j])
                    shared.accumulate(weights, d_out_tile, column_tile, d_value)
                    if d_query is not None:
                        T.copy(d_logits, d_logits_tile)
                        keys = first_columns(key_tile, key_columns)
                        T.gemm(d_logits_tile, keys, share, transpose_A=True, clear_accum=True, exact=shared.exact)
                    shared.accumulate(d_logits, query_tile, column_tile, d_key)
                    if d_query is not None:
                        for i, j in T.Parallel(width, key_columns):
                            T.atomic_add(d_query.load(params, (batch, head, query + i, j)), share[i, j])

            if scoring.dropout:
                for i, j in T.Parallel(height, value_columns):
                    d_value[i, j] *= scoring.kept_scale
            of_value.store_tile(params, (batch, own_head, row, column_tile * value_columns), [d_value])
            for i, j in T.Parallel(height, key_columns):
                d_key[i, j] *= scoring.scale
            of_key.store_tile(params, (batch, own_head, row, column_tile * key_columns), [d_key])

    return attention_key_value_gradient


def finishing_kernel(
    types: Params, d_query: Access, epilogue: Declared, sizes: Sequence[SizeParam], scale: float
) -> Traced:
    """Hands a dQ that was added up to its epilogue."""

    @T.prim_func
    def attention_finish(*params: list(types)) -> None:  # type: ignore[valid-type]
        batches, heads, queries = (extent_of(params, each) for each in sizes[:COLUMN])
        with T.Kernel(T.ceildiv(queries, PASS_ROWS), heads, batches, threads=256) as (tile, head, batch):
            for i, j in T.Parallel(PASS_ROWS, sizes[COLUMN]):
                place = batch, head, tile * PASS_ROWS + i, j
                epilogue.store(params, place, [d_query.load(params, place) * scale])

    return attention_finish
