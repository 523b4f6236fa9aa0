"""Running sums along rows. A block walks along its rows with a carry.

If a few long rows would leave the GPU idle, blocks share each row: a first launch sums each block's columns, and the
second starts every block's carry from the sums before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import (
    Size,
    hint,
    maximum,
    product,
    round_up,
    upper_bound,
)
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced, dtype_name, extent_of
from tilewright.kernels.core.schedules import Schedules, by_class, up_to
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.reduction.tiling import MOST_SPLITS, RowSchedule, Tile, Tiling

TILE = 4096
LENGTH_CLASSES = (128, 1024)  # A row whose length varies is masked to one, or else taken in whole tiles.


@T.macro
def _load(params: Params, x: Access, values: Traced, tile: Tile, corner: Sequence[Traced], *, add: bool) -> None:
    for i, j in T.Parallel(*tile.shape):
        row, column = tile.order(i, j)
        value = T.cast(x.load(params, (corner[0] + row, corner[1] + column)), values.dtype)
        values[i, j] = values[i, j] + value if add else value


def block_sums_kernel(types: Params, x: Access, sums: Access, tiling: Tiling) -> Traced:
    """The last block of a row precedes no other, so it is left out, and no block here is ragged."""
    block = tiling.tile

    @T.prim_func
    def block_sums(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid, steps = (extent_of(params, tiling.splits) - 1, tiling.row_tiles(params)), tiling.steps(params)
        with T.Kernel(*grid, threads=block.threads) as (split, group):
            tile, total = T.alloc_fragment(block.shape, sums.dtype), T.alloc_fragment((block.rows,), sums.dtype)
            first = T.cast(group, tiling.index) * block.rows
            T.clear(tile)
            for step in T.serial(steps):
                start = (T.cast(split, tiling.index) * steps + step) * block.columns
                _load(params, x, tile, block, (first, start), add=True)
            T.reduce_sum(tile, total, dim=block.axis)
            for i in T.Parallel(block.rows):
                sums.store(params, (first + i, split), total[i])

    return block_sums


def cumsum_kernel(
    types: Params, x: Access, sums: Access | None, tiling: Tiling, epilogue: Declared, dtype: str
) -> Traced:
    block, carries = tiling.tile, not tiling.is_one_step or sums is not None
    most_splits = tiling.splits if isinstance(tiling.splits, int) else MOST_SPLITS

    @T.prim_func
    def cumsum(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid, steps = (extent_of(params, tiling.splits), tiling.row_tiles(params)), tiling.steps(params)
        with T.Kernel(*grid, threads=block.threads) as (split, group):
            tile, carry = T.alloc_fragment(block.shape, dtype), T.alloc_shared((block.rows,), dtype)
            first = T.cast(group, tiling.index) * block.rows
            if sums is not None:
                earlier = T.alloc_fragment((block.rows, most_splits), dtype)
                for i, j in T.Parallel(*earlier.shape):
                    earlier[i, j] = sums.load(params, (first + i, j)) if j < split else 0
                T.reduce_sum(earlier, carry, dim=1)
            elif carries:
                T.clear(carry)
            for step in T.serial(steps):
                start = (T.cast(split, tiling.index) * steps + step) * block.columns
                _load(params, x, tile, block, (first, start), add=False)
                T.cumsum(tile, dim=block.axis)
                for i, j in T.Parallel(*block.shape):
                    row, column = block.order(i, j)
                    if carries:
                        tile[i, j] += carry[row]
                    epilogue.store(params, (first + row, start + column), [tile[i, j]])
                if not tiling.is_one_step:
                    for i, j in T.Parallel(*block.shape):
                        row, column = block.order(i, j)
                        if column == block.columns - 1:
                            carry[row] = tile[i, j]

    return cumsum


def _streamed(tile: Tile, rows: Size, length: Size, machine: Machine) -> Schedules[RowSchedule]:
    whole = RowSchedule.whole(tile, length)
    split = RowSchedule.split(tile, length, tile.steps_each(rows, length, 4 * machine.sms))
    return up_to(length, 7 * tile.columns, whole, up_to(rows, (machine.sms - 1) * tile.rows, split, whole))


@dataclass(frozen=True)
class Cumsum(Template[RowSchedule]):
    """Along the last axis, summed in `accumulator`. The result has the type `dtype`, and its axes lie in `order`."""

    accumulator: torch.dtype
    dtype: torch.dtype
    order: tuple[int, ...]

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return [Result(types[0].shape, self.dtype, self.order, epilogue=0)]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[RowSchedule]]:
        [x] = arguments.operands
        rows, length = product(x.shape[:-1]), x.shape[-1]
        pairs = zip(x.shape, x.strides, strict=True)
        if x.strides[-1] != 1 and any(hint(size) >= 8 and step == 1 for size, step in pairs):
            height = power_of_two(min(upper_bound(rows), 64))
            tile = Tile(height, power_of_two(min(upper_bound(length), TILE // height)), 256, transposed=True)
            return [_streamed(tile, rows, length, machine)]

        def of_class(most: int) -> Schedules[RowSchedule]:
            is_open = not isinstance(length, int) and most > LENGTH_CLASSES[-1]
            width = min(round_up(min(upper_bound(length), TILE) if is_open else most, 8), TILE)
            tile = Tile(max(1024 // power_of_two(width), 1), width, max(power_of_two(width) // 16, 128))
            return _streamed(tile, rows, length, machine) if is_open or most > TILE else RowSchedule(tile)

        return [by_class(length, LENGTH_CLASSES, of_class)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: RowSchedule) -> None:
        [x], [epilogue], signature = arguments.operands, arguments.epilogues, Signature()
        rows, _ = sizes = product(x.shape[:-1]), x.shape[-1]
        source, tiling = Space(signature, x.shape, sizes).access(x), schedule.declare(signature, *sizes)
        partial = None
        if schedule.splits != 1:
            sums = queue.empty((rows, maximum(schedule.splits - 1, 1)), self.accumulator)
            partial = Space(signature, sums.shape, sums.shape).access(sums, keep=(0, 1))
            queue.launch(block_sums_kernel, signature, source, partial, tiling)
        declared = epilogue.declare(signature, sizes, keep=(0, 1))
        queue.launch(cumsum_kernel, signature, source, partial, tiling, declared, dtype_name(self.accumulator))
