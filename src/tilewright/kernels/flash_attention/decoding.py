"""Attention for a few queries, as in a decoding step, where reading the keys and values is all that takes time.

wgmma fixes M at 64 but allows N down to 8, so both GEMMs are transposed and a thread has a handful of scores. The keys
are split among the blocks of a cluster, and the first of those merges the splits.
"""

from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import round_up
from tilewright.kernels.core.launch import Params, Traced, extent_of
from tilewright.kernels.flash_attention.forward import ROW_MAX, ROW_SUM, AttentionTiles, Results, merge_splits
from tilewright.kernels.flash_attention.heuristics import padded
from tilewright.kernels.flash_attention.key_ranges import END, START
from tilewright.kernels.flash_attention.scores import FLOAT, Scores, configure, fetch, first_columns

STATISTICS = 4  # Two are used. Blocks send each other 16 bytes at a time.


@dataclass(frozen=True)
class _Transposed:
    """A fragment of (keys, queries), as one of (queries, keys)."""

    fragment: Traced

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.fragment.shape[::-1])

    def __getitem__(self, index: Params) -> Traced:
        return self.fragment[index[::-1]]

    def __setitem__(self, index: Params, value: Traced) -> None:
        self.fragment[index[::-1]] = value


@T.macro
def _sweep(params: Params, bodies: AttentionTiles, batch: Traced, head: Traced, split: Traced) -> Params:
    """One split's sums, as (columns, queries), and each query's greatest score and sum of weights."""
    inputs, extents, scoring, schedule = bodies.inputs, bodies.extents, bodies.scoring, bodies.schedule
    queries, keys, columns, dtype = schedule.queries, schedule.keys, schedule.columns, inputs.query.dtype
    depth, gain = round_up(extents.key_width, 16), scoring.gain
    is_streamed = schedule.splits == 1  # A few sequences' keys and values may stay in L2 until the next step.

    query_tile, key_tile = (T.alloc_shared((rows, padded(depth)), dtype) for rows in (queries, keys))
    value_tile, weights = T.alloc_shared((keys, columns), dtype), T.alloc_shared((keys, queries), dtype)
    logits, partial_sums = (T.alloc_fragment((keys, queries), FLOAT) for _ in range(2))
    total = T.alloc_fragment((columns, queries), FLOAT)
    row_max, decay, row_sum = (T.alloc_fragment((queries,), FLOAT) for _ in range(3))

    scores = Scores(params, inputs, extents, scoring, batch, head, 0)
    visible = scores.visible(0, queries)
    # Tiles that start and end with the visible keys read no others. Where two overlap, L2 has the keys already.
    is_tight = bool(inputs.ranges) and not (inputs.score and inputs.score.staged)
    origin = visible[START] if is_tight else 0
    first, steps = bodies.steps((visible[START] - origin, visible[END] - origin), split)
    fetch(params, inputs.query, (batch, head, 0, 0), query_tile)
    T.clear(total)
    T.clear(partial_sums)
    T.fill(row_max, scoring.lowest)
    for step in T.Pipelined(steps, num_stages=schedule.stages):
        unseen = origin + (first + step) * keys
        key = T.max(T.min(unseen, visible[END] - keys), 0) if is_tight else unseen
        fetch(params, inputs.key, (batch, head // extents.group, key, 0), key_tile, is_streamed)
        operands = first_columns(key_tile, depth), first_columns(query_tile, depth)
        T.gemm(*operands, logits, transpose_B=True, clear_accum=True)
        scores.finish(_Transposed(logits), key, (unseen, *visible[END:]) if is_tight else visible)
        T.copy(row_max, decay)
        T.reduce_max(logits, row_max, dim=0, clear=False)
        for i in T.Parallel(queries):
            decay[i] = T.exp2((decay[i] - row_max[i]) * gain)
        for j, i in T.Parallel(keys, queries):
            weight = T.exp2((logits[j, i] - row_max[i]) * gain)
            partial_sums[j, i] = partial_sums[j, i] * decay[i] + weight
            weights[j, i] = weight
        for j, i in T.Parallel(columns, queries):
            total[j, i] *= decay[i]
        fetch(params, inputs.value, (batch, head // extents.group, key, 0), value_tile, is_streamed)
        T.gemm(value_tile, weights, total, transpose_A=True)
    T.reduce_sum(partial_sums, row_sum, dim=0)
    return total, row_max, row_sum


def decoding_attention_kernel(types: Params, bodies: AttentionTiles) -> Traced:
    extents, schedule, results = bodies.extents, bodies.schedule, bodies.result
    splits, rows = schedule.splits, extents.queries
    assert isinstance(results, Results)

    @T.prim_func
    def decoding_attention(*params: list(types)) -> None:  # type: ignore[valid-type]
        configure(bodies.inputs, bodies.scoring, is_persistent=splits == 1)
        grid = extent_of(params, extents.heads), extent_of(params, extents.batch)
        with T.Kernel(*grid, threads=schedule.threads) as (head, batch):
            T.annotate_min_blocks_per_sm(2)  # That leaves room for the next kernel to start loading its weights.
            sums = T.alloc_shared((splits, rows, schedule.columns), FLOAT)
            statistics = T.alloc_shared((splits, rows, STATISTICS), FLOAT)
            for split in T.Pipelined(splits, split=splits):
                total, row_max, row_sum = _sweep(params, bodies, batch, head, split)
                for j, i in T.Parallel(*total.shape):
                    if i < rows:
                        sums[split, i, j] = total[j, i]
                for i in T.Parallel(schedule.queries):
                    if i < rows:
                        statistics[split, i, ROW_MAX], statistics[split, i, ROW_SUM] = row_max[i], row_sum[i]
            for i, j in T.Parallel(rows, extents.value_width):
                merge_splits(params, results, bodies.scoring, (batch, head, i, j), sums, statistics)

    return decoding_attention
