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
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, index_type
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type

THREADS, UPDATES_A_BLOCK, COLUMNS_A_BLOCK = 256, 1024, 256


def scatter_add_kernel(types: Params, operands: Sequence[Access], sizes: Sequence[SizeParam], index: str) -> Traced:
    totals, places, terms = operands

    @T.prim_func
    def scatter_add(*params: list(types)) -> None:  # type: ignore[valid-type]
        blocks, total, count, columns = (extent_of(params, each) for each in sizes)
        with T.Kernel(blocks, threads=THREADS) as block:
            for step in T.unroll(UPDATES_A_BLOCK // THREADS):
                for thread in T.Parallel(THREADS):
                    number = T.cast(block, index) * UPDATES_A_BLOCK + step * THREADS + thread
                    if number < total:
                        batch, k, column = number // columns // count, number // columns % count, number % columns
                        place = batch, T.cast(places.load(params, (batch, k, column)), index), column
                        term = T.cast(terms.load(params, (batch, k, column)), totals.dtype)
                        T.atomic_add(params[totals.slot][totals.index(params, place)], term)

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
            sizes = tuple(
                map(signature.size, (ceil_div(terms.numel(), UPDATES_A_BLOCK), terms.numel(), count, columns))
            )
            queue.launch(scatter_add_kernel, signature, accesses, sizes, index)
