"""A reduction along rows that also sums its columns, as a norm's backward does for the gradients of its weights.

The grid is persistent. A block keeps a running sum for each position of its tile, and stores one row of partial sums
at the end, which another kernel merges in a fixed order. So the rows are read once, and the results repeat bit for bit.
"""

from collections.abc import Sequence
from dataclasses import replace

import tilewright.language as T
from tilewright.ir.size import ceil_div, minimum, product, round_up
from tilewright.kernels.core.combiners import Statistic
from tilewright.kernels.core.epilogue import Declared, Epilogue
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced, extent_of
from tilewright.kernels.core.partial_reductions import PartialStates, Strips
from tilewright.kernels.reduction.kernel import Block
from tilewright.kernels.reduction.tiling import RowSchedule, Tile, Tiling, Traffic

LONGEST_ROW = 8192
WARP, THREADS, THREADS_PER_SM, ELEMENTS_PER_THREAD = 32, 288, 576, 8


def column_sums_kernel(
    types: Params,
    epilogue: Declared,
    statistics: Sequence[Statistic],
    tiling: Tiling,
    sums: Sequence[tuple[Statistic, int]],
    per_sm: int,
) -> Traced:
    """Each of `sums` has the slot of its partial sums, which are (blocks, columns)."""
    tile, rounds = tiling.tile, sorted({each.round for each in statistics})

    @T.prim_func
    def reduction_with_column_sums(*params: list(types)) -> None:  # type: ignore[valid-type]
        rows, blocks = extent_of(params, tiling.rows), params[sums[0][1]].shape[0]
        with T.Kernel(blocks, threads=tile.threads) as first:
            T.annotate_min_blocks_per_sm(per_sm)
            totals = [tile.chunks(params[slot].dtype) for _, slot in sums]
            for total in totals:
                T.clear(total)
            for lap in T.serial(T.ceildiv(T.ceildiv(rows, tile.rows) - first, T.max(blocks, 1))):
                block = Block(params, epilogue, statistics, tiling, (0, first + lap * blocks))
                block.hold(0)
                block.hold_rows()
                for current in rounds:
                    block.compute([number for number, each in enumerate(statistics) if each.round == current])
                block.write(())
                for k, i, j in T.Parallel(tile.unroll, *tile.shape):
                    point, exists = block.element(0, k, i, j), block.first_row + i < rows
                    for total, (statistic, _) in zip(totals, sums, strict=True):
                        total[k, i, j] += T.if_then_else(exists, T.cast(statistic.function(point), total.dtype), 0)
            for total, (_, slot) in zip(totals, sums, strict=True):
                found = T.alloc_fragment((tile.unroll, tile.columns), total.dtype)
                T.reduce_sum(total, found, dim=1)
                for k, j in T.Parallel(tile.unroll, tile.columns):
                    params[slot][first, k * tile.columns + j] = found[k, j]

    return reduction_with_column_sums


def _tile(traffic: Traffic, columns: int) -> Tile:
    vector = traffic.vector
    vectors = ceil_div(columns, vector)
    unroll = max(ELEMENTS_PER_THREAD // vector, ceil_div(vectors, 512), 1)
    lanes = round_up(ceil_div(vectors, unroll), WARP)
    rows = max(THREADS // lanes, 1)
    return Tile(rows, lanes * vector, rows * lanes, unroll=unroll, vector=vector)


def run_with_column_sums(queue: Queue, epilogue: Epilogue, statistics: Sequence[Statistic], columns: int) -> None:
    """As `run_reduction`, for rows of at most `LONGEST_ROW`. The epilogue's `reductions` are sums along M."""
    first = max(k for k in range(len(epilogue.shape) + 1) if product(epilogue.shape[k:]) == columns)
    traffic, signature = Traffic.of(epilogue.shape, first, epilogue.operands, epilogue.outputs), Signature()
    tile = _tile(traffic, columns)
    declared = replace(epilogue, reductions=()).declare(signature, (traffic.rows, columns), keep=(0,))
    per_sm = max(THREADS_PER_SM * ELEMENTS_PER_THREAD // (tile.rows * tile.step), 1)
    blocks = minimum(ceil_div(traffic.rows, tile.rows), per_sm * queue.machine.sms)
    for each in epilogue.reductions:
        strips = Strips(tile.rows, traffic.rows, traffic.rows, gap=1)
        each.states = PartialStates.empty(queue, each.statistic, (blocks, columns), strips)
    sums = tuple((each.statistic, *each.states.declare(signature)) for each in epilogue.reductions)
    tiling = RowSchedule(tile).declare(signature, traffic)
    queue.launch(column_sums_kernel, signature, declared, tuple(statistics), tiling, sums, per_sm)
