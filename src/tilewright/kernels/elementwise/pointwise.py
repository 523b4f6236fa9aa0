"""Pointwise kernels: an epilogue with nothing before it."""

import math
from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, product, upper_bound
from tilewright.kernels.core.access import contiguous_runs
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.epilogue import Declared, Epilogue, first_operand
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, index_type, start_of
from tilewright.kernels.core.schedules import Schedules, picked, switch, up_to
from tilewright.kernels.core.view import View, memory_order
from tilewright.kernels.elementwise.transpose import Transpose

THREADS, LANES, FEW_GATHERS, LONG_ROW = 256, 8, 2, 64


@dataclass(frozen=True)
class Tiling:
    """A row is cut into vectors of `lanes` elements, and a block takes `vectors` of them, across the ends of rows.

    With a `pitch`, rows lie that far apart, and each one's first vector starts before it, where it is aligned.
    """

    lanes: int
    vectors: int
    pitch: int = 0

    def vectors_in(self, columns: Size) -> Size:
        count: Size = ceil_div(columns + (self.lanes - 1 if self.pitch else 0), self.lanes)
        return count


def pointwise_kernel(
    types: Params, epilogue: Declared, blocks: SizeParam, per_row: SizeParam | None, index: str, tiling: Tiling
) -> Traced:
    """A row has `per_row` vectors. With `None` there is one row, of a length that it needs no division by."""

    def position(params: Params, block: Traced, i: Traced, lane: Traced) -> tuple[Traced, Traced]:
        if per_row is None:
            return 0, start_of(block, blocks, tiling.vectors * tiling.lanes, index) + i * tiling.lanes + lane
        row, vector = divmod(start_of(block, blocks, tiling.vectors, index) + i, extent_of(params, per_row))
        return row, start_of(vector, per_row, tiling.lanes, index) + lane - row * tiling.pitch % tiling.lanes

    @T.prim_func
    def pointwise(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(extent_of(params, blocks), threads=THREADS) as block:
            for i, lane in T.Parallel(tiling.vectors, tiling.lanes):
                epilogue.store(params, position(params, block, i, lane))

    return pointwise


def _first_column_axis(epilogue: Epilogue, *, is_gpu: bool) -> int:
    """A row is as many trailing axes as every tensor takes for one. Its length varies only if that gains vectors."""
    shape, axes = epilogue.shape, [axis for axis, extent in enumerate(epilogue.shape) if extent != 1]
    views = (*epilogue.outputs, *epilogue.operands)
    starts = [contiguous_runs(axes, shape, view.strides)[-1][0] for view in views if axes]
    start, first = max([*starts, *(axis + 1 for axis in epilogue.counted)], default=0), max(axes, default=0)
    for axis in reversed(axes[:-1]):
        columns, longer = product(shape[first:]), product(shape[axis:])
        is_enough = longer >= 2**30 if isinstance(longer, int) else isinstance(columns, int) and columns % LANES == 0
        if axis < start or is_enough:
            break
        first = axis
    columns, elements = product(shape[first:]), product(shape)
    # In short rows, a division for each element buys aligned stores. A stencil gains more from sharing its loads.
    is_ragged = isinstance(columns, int) and columns % 4 != 0 and columns < LONG_ROW
    is_ragged = is_ragged and isinstance(elements, int) and elements < 2**30
    return 0 if is_ragged and is_gpu and epilogue.gathers <= FEW_GATHERS and not epilogue.scatters else first


def lanes_for(columns: Size) -> int:
    """Only a long row may end in a part of a vector."""
    return math.gcd(columns, LANES) if isinstance(columns, int) and columns < LONG_ROW else LANES


def _ragged_pitch(epilogue: Epilogue, first: int) -> int:
    """The distance between the first output's rows, if they are long and misaligned. They start at axis `first`."""
    shape, columns = epilogue.shape, product(epilogue.shape[first:])
    if epilogue.scatters or not isinstance(columns, int) or columns < LONG_ROW or columns % 4 == 0:
        return 0
    output, axes = epilogue.outputs[0], [axis for axis, extent in enumerate(shape) if extent != 1]
    is_dense = len(contiguous_runs(axes, shape, output.strides)) == 1 and output.strides[axes[-1]] == 1
    return columns if is_dense and output.offset == 0 and axes[0] < first else 0


def _tilings(machine: Machine, epilogue: Epilogue, first: int) -> Schedules[Tiling]:
    rows, columns = product(epilogue.shape[:first]), product(epilogue.shape[first:])
    if machine.is_cpu:
        lanes = min(upper_bound(columns), 1024 if isinstance(columns, int) or rows == 1 else 32)
        return Tiling(lanes, ceil_div(4096, lanes))
    lanes, last = lanes_for(columns), max((k for k, extent in enumerate(epilogue.shape) if extent != 1), default=None)
    if last is not None and any(view.strides[last] not in (0, 1) for view in epilogue.operands):
        lanes = min(lanes, 2)  # A warp's strided load touches a cache line for each lane that a thread has.
    if epilogue.gathers and isinstance(elements := rows * columns, int):
        # With too few threads to fill the GPU, it takes as long as one thread's chain of loads.
        share = power_of_two(ceil_div(elements, 4 * machine.sms * THREADS))
        if share < LANES:
            return Tiling(lanes := min(lanes, share), THREADS * share // lanes)
    pitch = _ragged_pitch(epilogue, first)
    small, large = (Tiling(lanes, laps * THREADS * (LANES // lanes), pitch) for laps in (1, 2))
    if epilogue.gathers > FEW_GATHERS:  # A second lap would double the many registers of its loads.
        return small
    return up_to(rows * columns, 32 * machine.sms * THREADS * LANES - 1, small, large)


def run_pointwise(queue: Queue, epilogue: Epilogue) -> None:
    """Evaluates `epilogue`, whose last axis should be the contiguous one."""
    if not queue.machine.is_cpu and (transpose := Transpose.find(epilogue)):
        return transpose.run(queue, epilogue)
    first, signature = _first_column_axis(epilogue, is_gpu=not queue.machine.is_cpu), Signature()
    rows, columns = sizes = product(epilogue.shape[:first]), product(epilogue.shape[first:])
    declared, index = epilogue.declare(signature, sizes, keep=(0, 1)), index_type(rows * columns)
    tilings = _tilings(queue.machine, epilogue, first)
    per_row = picked(tilings, lambda tiling: tiling.vectors_in(columns))
    blocks = signature.size(picked(tilings, lambda tiling: ceil_div(rows * per_row, tiling.vectors)))
    options = declared, blocks, None if rows == 1 and not isinstance(columns, int) else signature.size(per_row), index
    return switch(queue, tilings, lambda queue, tiling: queue.launch(pointwise_kernel, signature, *options, tiling))


def copying(source: View, destination: View) -> Epilogue:
    if destination.dtype.is_complex:
        source, destination = source.view_as_real(), destination.view_as_real()
    order = memory_order(destination.strides)
    source, destination = source.permute(order), destination.permute(order)
    return Epilogue(tuple(destination.shape), (first_operand,), (destination,), (source,))


def run_copy(queue: Queue, source: View, destination: View) -> None:
    if destination.numel() != 0:
        run_pointwise(queue, copying(source, destination))
