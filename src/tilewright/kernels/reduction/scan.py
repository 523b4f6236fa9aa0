"""Running sums, products and maxima along rows. A block walks along its rows with a carry.

If a few long rows would leave the GPU idle, blocks share each row: a first launch totals each block's columns, and the
second starts every block's carry from the totals before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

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
from tilewright.kernels.core.combiners import Field
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced, dtype_name, extent_of
from tilewright.kernels.core.schedules import Schedules, by_class, up_to
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.reduction.tiling import MOST_SPLITS, RowSchedule, Tile, Tiling

TILE = 4096
LENGTH_CLASSES = (128, 1024)  # A row whose length varies is masked to one, or else taken in whole tiles.


@T.macro
def _load(params: Params, x: Access, values: Traced, tile: Tile, corner: Sequence[Traced], field: Field | None) -> None:
    for i, j in T.Parallel(*tile.shape):
        row, column = tile.order(i, j)
        value = T.cast(x.load(params, (corner[0] + row, corner[1] + column)), values.dtype)
        values[i, j] = field.combine(values[i, j], value) if field else value


def block_totals_kernel(types: Params, x: Access, totals: Access, tiling: Tiling, field: Field) -> Traced:
    """The last block of a row precedes no other, so it is left out, and no block here is ragged."""
    block = tiling.tile

    @T.prim_func
    def block_totals(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid, steps = (extent_of(params, tiling.splits) - 1, tiling.row_tiles(params)), tiling.steps(params)
        with T.Kernel(*grid, threads=block.threads) as (split, group):
            tile, total = T.alloc_fragment(block.shape, totals.dtype), T.alloc_fragment((block.rows,), totals.dtype)
            first = T.cast(group, tiling.index) * block.rows
            T.fill(tile, field.identity(totals.dtype))
            for step in T.serial(steps):
                start = (T.cast(split, tiling.index) * steps + step) * block.columns
                _load(params, x, tile, block, (first, start), field)
            T.reduce(tile, total, field.op, block.axis)
            for i in T.Parallel(block.rows):
                totals.store(params, (first + i, split), total[i])

    return block_totals


def scan_kernel(
    types: Params, x: Access, totals: Access | None, tiling: Tiling, epilogue: Declared, dtype: str, field: Field
) -> Traced:
    block, carries = tiling.tile, not tiling.is_one_step or totals is not None
    most_splits = tiling.splits if isinstance(tiling.splits, int) else MOST_SPLITS
    running = {"sum": T.cumsum, "prod": T.cumprod, "max": T.cummax}[field.op]

    @T.prim_func
    def scan(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid, steps = (extent_of(params, tiling.splits), tiling.row_tiles(params)), tiling.steps(params)
        with T.Kernel(*grid, threads=block.threads) as (split, group):
            tile, carry = T.alloc_fragment(block.shape, dtype), T.alloc_shared((block.rows,), dtype)
            first = T.cast(group, tiling.index) * block.rows
            if totals is not None:
                earlier = T.alloc_fragment((block.rows, most_splits), dtype)
                for i, j in T.Parallel(*earlier.shape):
                    earlier[i, j] = totals.load(params, (first + i, j)) if j < split else field.identity(dtype)
                T.reduce(earlier, carry, field.op, 1)
            elif carries:
                T.fill(carry, field.identity(dtype))
            for step in T.serial(steps):
                start = (T.cast(split, tiling.index) * steps + step) * block.columns
                _load(params, x, tile, block, (first, start), None)
                running(tile, dim=block.axis)
                for i, j in T.Parallel(*block.shape):
                    row, column = block.order(i, j)
                    if carries:
                        tile[i, j] = field.combine(tile[i, j], carry[row])
                    epilogue.store(params, (first + row, start + column), [tile[i, j]])
                if not tiling.is_one_step:
                    for i, j in T.Parallel(*block.shape):
                        row, column = block.order(i, j)
                        if column == block.columns - 1:
                            carry[row] = tile[i, j]

    return scan


def _streamed(tile: Tile, rows: Size, length: Size, machine: Machine) -> Schedules[RowSchedule]:
    whole = RowSchedule.whole(tile, length)
    split = RowSchedule.split(tile, length, tile.steps_each(rows, length, 4 * machine.sms))
    return up_to(length, 7 * tile.columns, whole, up_to(rows, (machine.sms - 1) * tile.rows, split, whole))


@dataclass(frozen=True)
class Scan(Template[RowSchedule]):
    """Along the last axis, in `accumulator`. The result has the type `dtype`, and its axes lie in `order`."""

    op: Literal["sum", "prod", "max"]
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
        partial, field = None, Field("value", self.op)
        if schedule.splits != 1:
            totals = queue.empty((rows, maximum(schedule.splits - 1, 1)), self.accumulator)
            partial = Space(signature, totals.shape, totals.shape).access(totals, keep=(0, 1))
            queue.launch(block_totals_kernel, signature, source, partial, tiling, field)
        declared = epilogue.declare(signature, sizes, keep=(0, 1))
        queue.launch(scan_kernel, signature, source, partial, tiling, declared, dtype_name(self.accumulator), field)
