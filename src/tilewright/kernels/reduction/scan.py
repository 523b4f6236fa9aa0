"""Running sums, products and maxima along any axis, in one pass. A block walks along its rows with a carry.

A step is cut into *segments*: the chunks of a row or, where neighbouring rows are contiguous, the columns of a thread.
Each is scanned by itself, and then one thread for each row adds up their totals.

If a few long rows would leave the GPU idle, blocks share each row: a first launch totals each block's columns, and the
second starts every block's carry from the totals before it. Unlike a decoupled look-back, that has a fixed order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

import tilewright.language as T
from tilewright.ir.size import Size, product
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.combiners import Field, Statistic
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Declared, Epilogue, Function, Point
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced, dtype_name, extent_of
from tilewright.kernels.core.schedules import Schedules
from tilewright.kernels.core.template import Arguments, Operand, Prologue, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.reduction import heuristics
from tilewright.kernels.reduction.kernel import ReductionTiles, Stage, StoredStates, reduction_kernel
from tilewright.kernels.reduction.tiling import RowSchedule, Tile, Tiling, Traffic


@dataclass(frozen=True)
class _Term:
    """A prologue's element, rounded as if it had been stored."""

    element: Function
    dtype: str

    def __call__(self, point: Point) -> Traced:
        return T.cast(self.element(point), self.dtype)


def _place(tile: Tile, k: Traced, i: Traced, j: Traced) -> tuple[Traced, Traced, Traced]:
    """The row, the segment and the place in it of index `i, j` of chunk `k`."""
    return (j, i, k) if tile.transposed else (i, k, j)


@T.macro
def _total_before(params: Params, totals: Access, carry: Traced, field: Field, tiling: Tiling, block: Params) -> None:
    tile, first = tiling.tile, tiling.corner(params, block)[0]
    earlier, split = T.alloc_fragment(tile.shape, totals.dtype), tile.order(*block)[0]
    T.fill(earlier, field.identity(totals.dtype))
    for start in T.serial(0, split, tile.step if tile.transposed else tile.columns):
        for k in T.unroll(tile.unroll if tile.transposed else 1):
            for i, j in T.Parallel(*tile.shape):
                row, column = tile.order(i, j)
                other = start + k * tile.columns + column
                total = totals.load(params, (first + row, other))
                earlier[i, j] = field.combine(earlier[i, j], total if other < split else field.identity(totals.dtype))
    T.reduce(earlier, carry, field.op, tile.axis)


def scan_kernel(
    types: Params, source: Declared, terms: Statistic, totals: Access | None, tiling: Tiling, epilogue: Declared
) -> Traced:
    tile, [field], [dtype] = tiling.tile, terms.combiner.fields, terms.dtypes
    segments, length = (tile.columns, tile.unroll) if tile.transposed else (tile.unroll, tile.columns)
    carries = segments > 1 or tiling.steps != 1 or totals is not None
    running = {"sum": T.cumsum, "prod": T.cumprod, "max": T.cummax}[field.op]

    @T.prim_func
    def scan(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(*tiling.grid(params), threads=tile.threads) as block:
            values, carry = tile.chunks(dtype), T.alloc_fragment((tile.rows,), dtype)
            before = T.alloc_shared((segments, tile.rows), dtype)
            carried = T.alloc_shared((tile.rows,), dtype)
            if totals is not None:
                _total_before(params, totals, carry, field, tiling, block)
                T.copy(carry, carried)
            elif carries:
                T.fill(carried, field.identity(dtype))
            for step in T.serial(extent_of(params, tiling.steps)):
                first, start = tiling.corner(params, block, step)
                for k in T.unroll(tile.unroll):
                    for i, j in T.Parallel(*tile.shape):
                        row, segment, place = _place(tile, k, i, j)
                        position = first + row, start + segment * length + place
                        values[k, i, j] = terms.function(source.point(params, position))
                running(values, dim=0 if tile.transposed else 2)
                if carries:
                    for k, i, j in T.Parallel(*values.shape):
                        row, segment, place = _place(tile, k, i, j)
                        if place == length - 1:
                            before[segment, row] = values[k, i, j]
                    for row in T.Parallel(tile.rows):
                        so_far = T.alloc_var(dtype, carried[row])
                        for segment in T.unroll(segments):
                            total = before[segment, row]
                            before[segment, row] = so_far
                            so_far = field.combine(so_far, total)
                        carried[row] = so_far
                for k, i, j in T.Parallel(*values.shape):
                    row, segment, place = _place(tile, k, i, j)
                    value = field.combine(before[segment, row], values[k, i, j]) if carries else values[k, i, j]
                    epilogue.store(params, (first + row, start + segment * length + place), [value])

    return scan


def _with_axis_last(epilogue: Epilogue, shape: Sequence[Size], axis: int) -> tuple[Epilogue, int]:
    """The epilogue's axes are those of `shape`, cut finer. Also gives the first that now belongs to `axis`."""
    own = epilogue.shape
    start, end = (
        max(k for k in range(len(own) + 1) if product(own[:k]) == product(shape[:n])) for n in (axis, axis + 1)
    )
    return epilogue.permuted((*range(start), *range(end, len(own)), *range(start, end))), len(own) - (end - start)


@dataclass(frozen=True)
class Scan(Template[RowSchedule]):
    """Along `axis`, in `accumulator`. The result has the type `dtype`."""

    op: Literal["sum", "prod", "max"]
    axis: int
    accumulator: torch.dtype
    dtype: torch.dtype

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return [Result(types[0].shape, self.dtype, epilogue=0)]

    def takes_prologue(self, number: int, operands: Sequence[View], machine: Machine) -> bool:
        return True

    def _ends(self, arguments: Arguments) -> tuple[Epilogue, Function, Epilogue, Traffic]:
        [x], [epilogue] = arguments.operands, arguments.epilogues
        prologue = arguments.prologues.get(0) or Prologue.loading(x)
        (source, first), (epilogue, last) = (
            _with_axis_last(each, x.shape, self.axis) for each in (prologue.elementwise, epilogue)
        )
        read = Traffic.of(source.shape, first, source.operands, ())
        written = Traffic.of(epilogue.shape, last, (), epilogue.outputs)
        traffic = replace(read, vector=min(read.vector, written.vector)) if read.read_bytes else written
        return source, _Term(prologue.element, dtype_name(x.dtype)), epilogue, traffic

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[RowSchedule]]:
        return [heuristics.scan_schedules(machine, self._ends(arguments)[-1])]

    def emit(self, queue: Queue, arguments: Arguments, schedule: RowSchedule) -> None:
        (source, term, epilogue, traffic), signature = self._ends(arguments), Signature()
        sizes, terms = (traffic.rows, traffic.columns), Statistic(self.op, term, dtype=self.accumulator)
        reads, tiling, totals = source.declare(signature, sizes, keep=()), schedule.declare(signature, traffic), None
        if schedule.splits != 1:
            scratch = queue.empty(schedule.tile.order(traffic.rows, schedule.splits), self.accumulator)
            scratch = scratch.mT if schedule.tile.transposed else scratch
            totals = Space(signature, scratch.shape, scratch.shape).access(scratch, keep=(0, 1))
            stage = Stage(computed=(0,), stored=(StoredStates(0, (totals,)),))
            queue.launch(reduction_kernel, signature, ReductionTiles(reads, (terms,), tiling, stage))
        queue.launch(
            scan_kernel, signature, reads, terms, totals, tiling, epilogue.declare(signature, sizes, keep=(0, 1))
        )
