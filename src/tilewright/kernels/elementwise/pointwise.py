"""Pointwise kernels: an epilogue with nothing before it."""

import math
from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import ceil_div, constant, hint, product, upper_bound
from tilewright.kernels.core.access import contiguous_runs
from tilewright.kernels.core.epilogue import Declared, Epilogue, first_operand
from tilewright.kernels.core.launch import Params, Queue, SizeParam, Traced, extent_of
from tilewright.kernels.core.view import View

THREADS = 256


@dataclass(frozen=True)
class Tiling:
    """A row is cut into vectors of `lanes` elements, and a block takes `vectors` of them, across the ends of rows."""

    lanes: int
    vectors: int
    index: str


def pointwise_kernel(types: Params, epilogue: Declared, rows: SizeParam, columns: int, tiling: Tiling) -> Traced:
    per_row = ceil_div(columns, tiling.lanes)

    @T.prim_func
    def pointwise(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(T.ceildiv(extent_of(params, rows) * per_row, tiling.vectors), threads=THREADS) as block:
            for i, lane in T.Parallel(tiling.vectors, tiling.lanes):
                position = _position(T.cast(block, tiling.index) * tiling.vectors + i, lane, per_row, tiling.lanes)
                epilogue.store(params, position)

    return pointwise


def _position(vector: Traced, lane: Traced, per_row: int, lanes: int) -> tuple[Traced, Traced]:
    return vector // per_row, vector % per_row * lanes + lane


def _columns(epilogue: Epilogue, generic: bool) -> int:
    """The length of the rows: as many trailing axes as every tensor takes for one."""
    axes = [axis for axis, extent in enumerate(epilogue.shape) if extent != 1]
    views = (*epilogue.outputs, *epilogue.operands)
    starts = [contiguous_runs(axes, epilogue.shape, view.strides)[-1][0] for view in views if axes]
    start = max([*starts, *(axis + 1 for axis in epilogue.counted)], default=0)
    columns = constant(epilogue.shape[axes[-1]]) if axes else 1
    for axis in reversed(axes[:-1]):
        size = epilogue.shape[axis]
        if generic or axis < start or not isinstance(size, int) or columns * size >= 2**30:
            break
        columns *= size
    return columns


def run_pointwise(queue: Queue, epilogue: Epilogue) -> None:
    """Evaluates `epilogue`, whose last axis should be the contiguous one."""
    elements, columns = product(epilogue.shape), _columns(epilogue, queue.generic)
    lanes = 8 if columns >= 64 else math.gcd(columns, 8)
    vectors = THREADS * (8 // lanes)
    if queue.machine.is_cpu:
        lanes = min(columns, 1024)
        vectors = ceil_div(4096, lanes)
    elif hint(elements) >= 32 * queue.machine.sms * THREADS * 8:
        vectors *= 2
    signature = queue.signature()
    declared = epilogue.declare(signature, (elements // columns, columns), keep=(0, 1))
    tiling = Tiling(lanes, vectors, "int32" if upper_bound(elements) < 2**30 else "int64")
    queue.launch(pointwise_kernel, signature, declared, signature.size(elements // columns), columns, tiling)


def run_copy(queue: Queue, source: View, destination: View) -> None:
    order = sorted(range(destination.dim()), key=lambda axis: -hint(destination.strides[axis]))
    source, destination = source.permute(order), destination.permute(order)
    if destination.numel() != 0:
        run_pointwise(queue, Epilogue(tuple(destination.shape), (first_operand,), (destination,), (source,)))
