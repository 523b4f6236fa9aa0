"""Scatters that accumulate, in place.

A GPU adds with atomics, in any order, as PyTorch's own kernels do. A CPU block owns some columns, and takes their
updates one after another, so its bits repeat and it can use any combiner.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import ceil_div, upper_bound
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.combiners import COMBINERS, CombinerName
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, index_type, start_of
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.elementwise.pointwise import lanes_for

THREADS, UPDATES_A_BLOCK, COLUMNS_A_BLOCK = 256, 2048, 256


@T.macro
def _add_if(exists: Traced, params: Params, totals: Access, place: Sequence[Traced], term: Traced) -> None:
    if exists:
        T.atomic_add(params[totals.slot][totals.index(params, place)], T.cast(term, totals.dtype))


def scatter_add_kernel(
    types: Params, operands: Sequence[Access], sizes: Sequence[SizeParam], index: str, lanes: int
) -> Traced:
    """A row of terms is cut into vectors of `lanes` columns."""
    (totals, places, terms), vectors = operands, UPDATES_A_BLOCK // lanes

    def add(params: Params, vector: Traced, lane: Traced) -> None:
        _, rows, count, per_row = (extent_of(params, each) for each in sizes)
        row, column = vector // per_row, start_of(vector % per_row, sizes[-1], lanes, index) + lane
        term = row // count, row % count, column
        _add_if(
            row < rows,
            params,
            totals,
            (term[0], T.cast(places.load(params, term), index), column),
            terms.load(params, term),
        )

    @T.prim_func
    def scatter_add(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(extent_of(params, sizes[0]), threads=THREADS) as block:
            for i, lane in T.Parallel(vectors, lanes):
                add(params, start_of(block, sizes[0], vectors, index) + i, lane)

    return scatter_add


def scatter_reduce_kernel(
    types: Params, operands: Sequence[Access], sizes: Sequence[SizeParam], index: str, width: int, name: CombinerName
) -> Traced:
    (totals, places, terms), [field] = operands, COMBINERS[name].fields

    @T.prim_func
    def scatter_reduce(*params: list(types)) -> None:  # type: ignore[valid-type]
        strips, batches, count, columns = (extent_of(params, each) for each in sizes)
        with T.Kernel(strips, batches, threads=THREADS) as (strip, batch):
            for k in T.serial(count):
                for j in T.Parallel(width):
                    column = T.cast(strip, index) * width + j
                    if column < columns:
                        place = batch, T.cast(places.load(params, (batch, k, column)), index), column
                        term = T.cast(terms.load(params, (batch, k, column)), totals.dtype)
                        totals.store(params, place, field.combine(totals.load(params, place), term))

    return scatter_reduce


@dataclass(frozen=True)
class Accumulate(Template[None]):
    """Combines each of (batch, K, columns) terms into the (batch, D, columns) totals, at its own place along D.

    The operands are the totals, the places, which must be in range, and the terms. A GPU can only "sum".
    """

    combiner: CombinerName

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("whole", is_mutated=True), Operand("strided"), Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return []

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        signature, (totals, _, terms) = Signature(), arguments.operands
        accesses = tuple(Space(signature, each.shape, each.shape).access(each) for each in arguments.operands)
        (batch, count, columns), index = terms.shape, index_type(terms.numel(), totals.shape[1])
        if queue.machine.is_cpu:
            width = min(upper_bound(columns), COLUMNS_A_BLOCK)
            sizes = tuple(map(signature.size, (ceil_div(columns, width), batch, count, columns)))
            queue.launch(scatter_reduce_kernel, signature, accesses, sizes, index, width, self.combiner)
        else:
            assert self.combiner == "sum"
            lanes = lanes_for(columns)
            rows, per_row = batch * count, ceil_div(columns, lanes)
            blocks = ceil_div(rows * per_row, UPDATES_A_BLOCK // lanes)
            sizes = tuple(map(signature.size, (blocks, rows, count, per_row)))
            queue.launch(scatter_add_kernel, signature, accesses, sizes, index, lanes)
