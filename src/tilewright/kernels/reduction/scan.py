"""Running sums along rows. A block walks along its rows with a carry.

If a few long rows would leave the GPU idle, blocks share each row: a first launch sums each block's columns, and the
second starts every block's carry from the sums before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

import tilewright.language as T
from tilewright.ir.size import ceil_div, constant, hint, product, round_up, upper_bound
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, dtype_name, extent_of
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.reduction.rowwise import MOST_SPLITS, Tiling

TILE = 4096


@T.macro
def _load(params: Params, x: Access, tile: Traced, tiling: Tiling, corner: Sequence[Traced], *, add: bool) -> None:
    for i, j in T.Parallel(*tiling.shape):
        row, column = tiling.order(i, j)
        value = T.cast(x.load(params, (corner[0] + row, corner[1] + column)), tile.dtype)
        tile[i, j] = tile[i, j] + value if add else value


def block_sums_kernel(types: Params, x: Access, sums: Access, rows: SizeParam, tiling: Tiling) -> Traced:
    """The last block of a row precedes no other, so it is left out, and no block here is ragged."""

    @T.prim_func
    def block_sums(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = tiling.splits - 1, T.ceildiv(extent_of(params, rows), tiling.rows)
        with T.Kernel(*grid, threads=tiling.threads) as (split, group):
            tile, total = T.alloc_fragment(tiling.shape, sums.dtype), T.alloc_fragment((tiling.rows,), sums.dtype)
            first = T.cast(group, tiling.index) * tiling.rows
            T.clear(tile)
            for step in T.serial(tiling.steps):
                start = (T.cast(split, tiling.index) * tiling.steps + step) * tiling.columns
                _load(params, x, tile, tiling, (first, start), add=True)
            T.reduce_sum(tile, total, dim=tiling.axis)
            for i in T.Parallel(tiling.rows):
                sums.store(params, (first + i, split), total[i])

    return block_sums


def cumsum_kernel(
    types: Params, x: Access, sums: Access | None, rows: SizeParam, tiling: Tiling, epilogue: Declared, dtype: str
) -> Traced:
    carries = tiling.steps > 1 or sums is not None

    @T.prim_func
    def cumsum(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = tiling.splits, T.ceildiv(extent_of(params, rows), tiling.rows)
        with T.Kernel(*grid, threads=tiling.threads) as (split, group):
            tile, carry = T.alloc_fragment(tiling.shape, dtype), T.alloc_shared((tiling.rows,), dtype)
            first = T.cast(group, tiling.index) * tiling.rows
            if sums is not None:
                earlier = T.alloc_fragment((tiling.rows, tiling.splits), dtype)
                for i, j in T.Parallel(*earlier.shape):
                    earlier[i, j] = sums.load(params, (first + i, j)) if j < split else 0
                T.reduce_sum(earlier, carry, dim=1)
            elif carries:
                T.clear(carry)
            for step in T.serial(tiling.steps):
                start = (T.cast(split, tiling.index) * tiling.steps + step) * tiling.columns
                _load(params, x, tile, tiling, (first, start), add=False)
                T.cumsum(tile, dim=tiling.axis)
                for i, j in T.Parallel(*tiling.shape):
                    row, column = tiling.order(i, j)
                    if carries:
                        tile[i, j] += carry[row]
                    epilogue.store(params, (first + row, start + column), [tile[i, j]])
                if tiling.steps > 1:
                    for i, j in T.Parallel(*tiling.shape):
                        row, column = tiling.order(i, j)
                        if column == tiling.columns - 1:
                            carry[row] = tile[i, j]

    return cumsum


@dataclass(frozen=True)
class Cumsum(Template[Tiling]):
    """Along the last axis, summed in `accumulator`. The result has the type `dtype`, and its axes lie in `order`."""

    accumulator: torch.dtype
    dtype: torch.dtype
    order: tuple[int, ...]

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return [Result(types[0].shape, self.dtype, self.order, epilogue=0)]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Tiling]:
        [x] = arguments.operands
        rows, length = product(x.shape[:-1]), constant(x.shape[-1])
        if x.strides[-1] != 1 and any(
            hint(size) >= 8 and step == 1 for size, step in zip(x.shape, x.strides, strict=True)
        ):
            height = min(power_of_two(hint(rows)), 64)
            tile = Tiling(height, min(power_of_two(length), TILE // height), 256, transposed=True)
        else:
            width = min(round_up(length, 8), TILE)
            tile = Tiling(max(1024 // power_of_two(width), 1), width, max(power_of_two(width) // 16, 128))
        steps = ceil_div(length, tile.columns)
        splits = min(ceil_div(4 * machine.sms, ceil_div(hint(rows), tile.rows)), MOST_SPLITS)
        steps_each = ceil_div(steps, power_of_two(splits)) if steps >= 8 and splits > 4 else steps
        index = "int32" if max(upper_bound(rows), length) < 2**30 else "int64"
        return [replace(tile, steps=steps_each, splits=ceil_div(steps, steps_each), index=index)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: Tiling) -> None:
        [x], [epilogue] = arguments.operands, arguments.epilogues
        rows, _ = sizes = product(x.shape[:-1]), constant(x.shape[-1])
        sums = queue.empty((rows, schedule.splits - 1), self.accumulator) if schedule.splits > 1 else None

        def declare(signature: Signature) -> tuple[Access, Access | None, SizeParam, Tiling]:
            source = Space(signature, x.shape, sizes, fixed={1}).access(x)
            if sums is None:
                return source, None, signature.size(rows), schedule
            partial = Space(signature, sums.shape, sums.shape, fixed={1}).access(sums, keep=(0, 1))
            return source, partial, signature.size(rows), schedule

        if sums is not None:
            signature = queue.signature()
            queue.launch(block_sums_kernel, signature, *declare(signature))
        signature = queue.signature()
        options = *declare(signature), epilogue.declare(signature, sizes, keep=(0, 1)), dtype_name(self.accumulator)
        queue.launch(cumsum_kernel, signature, *options)
