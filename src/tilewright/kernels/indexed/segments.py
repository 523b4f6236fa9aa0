"""Segment reductions: each result combines a run of gathered rows, in order, so that its bits repeat.

A thread takes one column of one segment. Neighbouring threads take neighbouring columns, so the gathers are coalesced.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import ceil_div, product
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.combiners import COMBINERS, CombinerName
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import (
    Params,
    Queue,
    Signature,
    SizeParam,
    Traced,
    dtype_name,
    extent_of,
    index_type,
)
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type

THREADS = 256


def segments_kernel(
    types: Params,
    operands: Sequence[Access],
    epilogue: Declared,
    sizes: Sequence[SizeParam],
    index: str,
    template: "Segments",
) -> Traced:
    (table, rows, bounds, *weights), dtype = operands, dtype_name(template.dtype)
    [field] = COMBINERS[template.combiner].fields

    @T.prim_func
    def segments(*params: list(types)) -> None:  # type: ignore[valid-type]
        blocks, total, count, columns = (extent_of(params, each) for each in sizes)
        with T.Kernel(blocks, threads=THREADS) as block:
            for thread in T.Parallel(THREADS):
                position = T.cast(block, index) * THREADS + thread
                if position < total:
                    batch, segment, column = (
                        position // columns // count,
                        position // columns % count,
                        position % columns,
                    )
                    start, end = (T.cast(bounds.load(params, (batch, segment + k)), index) for k in (0, 1))
                    found = T.alloc_var(dtype, field.identity(dtype))
                    for k in T.serial(start, end):
                        row = T.cast(rows.load(params, (batch, k)), index)
                        if row >= 0:
                            term = T.cast(table.load(params, (batch, row, column)), dtype)
                            weighted = term * T.cast(weights[0].load(params, (batch, k)), dtype) if weights else term
                            found = field.combine(found, weighted)
                    epilogue.store(params, (batch, segment, column), [found])

    return segments


@dataclass(frozen=True)
class Segments(Template[None]):
    """Takes a (batch, R, columns) table, (batch, K) rows, (batch, S + 1) bounds, and perhaps (batch, K) weights.

    Segment `s` combines, in `dtype`, the table's `rows[k]` for `k` from `bounds[s]` up to `bounds[s + 1]`. A negative
    row is skipped. The bounds must lie from 0 to K. The combiner has one field.
    """

    combiner: CombinerName
    dtype: torch.dtype

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("strided") for _ in types]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        (batch, _, columns), bounds = types[0].shape, types[2].shape[1]
        return [Result((batch, bounds - 1, columns), self.dtype, epilogue=0)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        signature, [result] = Signature(), self.results([Type(each.shape, each.dtype) for each in arguments.operands])
        accesses = tuple(Space(signature, each.shape, each.shape).access(each) for each in arguments.operands)
        total, declared = product(result.shape), arguments.epilogues[0].declare(signature, result.shape, keep=(1, 2))
        sizes = tuple(map(signature.size, (ceil_div(total, THREADS), total, *result.shape[1:])))
        index = index_type(total, *(each.shape[1] for each in arguments.operands))
        queue.launch(segments_kernel, signature, accesses, declared, sizes, index, self)
