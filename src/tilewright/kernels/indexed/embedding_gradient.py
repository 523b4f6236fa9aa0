"""Adds rows into a table at indices that repeat, in a fixed order, and touches no other row of it.

The indices come sorted, so equal ones form a run, and the block at a run's start sums it. A padding token's run may be
half of the batch. So a first kernel sums the part of each chunk of positions that continues an earlier run.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import ceil_div, upper_bound
from tilewright.kernels.core.device import power_of_two
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type

THREADS, CHUNK, WIDEST_STRIP = 128, 64, 512
LOADS_IN_FLIGHT = 8


@T.macro
def _add_rows(total: Traced, table: Traced, row: Traced, count: Traced, first_column: Traced) -> None:
    """Adds `count` rows, of which `row(k)` gives each one's number."""
    for step in T.serial(T.ceildiv(count, LOADS_IN_FLIGHT)):
        for k in T.unroll(LOADS_IN_FLIGHT):
            position = step * LOADS_IN_FLIGHT + k
            number = T.if_then_else(position < count, row(position), -1)  # Outside a tensor, a load gives zero.
            for j in T.Parallel(*total.shape):
                total[j] += T.cast(table[number, first_column + j], total.dtype)


@T.macro
def _length_of_run(ascending: Traced, key: Traced, start: Traced, most: Traced, step: int) -> Traced:
    """How many of the positions `start`, `start + step` and so on have the key. It is found by bisection."""
    low, high = T.alloc_var("int32", 0), T.alloc_var("int32", most)
    while low < high:
        middle = (low + high) // 2
        if ascending[start + middle * step] == key:
            low = middle + 1
        else:
            high = middle
    return low


def chunk_sums_kernel(types: Params, width: int) -> Traced:
    @T.prim_func
    def embedding_chunk_sums(*params: list(types)) -> None:  # type: ignore[valid-type]
        rows, ascending, order, sums = params
        with T.Kernel(sums.shape[0], T.ceildiv(sums.shape[1], width), threads=THREADS) as (chunk, strip):
            start, total = chunk * CHUNK, T.alloc_fragment((width,), sums.dtype)
            if chunk > 0 and ascending[start] == ascending[start - 1]:
                count = _length_of_run(ascending, ascending[start], start, T.min(rows.shape[0] - start, CHUNK), 1)
                T.clear(total)
                _add_rows(total, rows, lambda k: T.cast(order[start + k], "int32"), count, strip * width)
                for j in T.Parallel(width):
                    sums[chunk, strip * width + j] = total[j]

    return embedding_chunk_sums


def embedding_gradient_kernel(types: Params, width: int) -> Traced:
    @T.prim_func
    def embedding_gradient(*params: list(types)) -> None:  # type: ignore[valid-type]
        rows, ascending, order, sums, table = params
        with T.Kernel(rows.shape[0], T.ceildiv(sums.shape[1], width), threads=THREADS) as (start, strip):
            key, total = ascending[start], T.alloc_fragment((width,), sums.dtype)
            if key >= 0 and (start == 0 or ascending[start - 1] != key):
                later, column = start // CHUNK + 1, strip * width
                for j in T.Parallel(width):
                    total[j] = T.cast(rows[T.cast(order[start], "int32"), column + j], sums.dtype)
                if start + 1 < rows.shape[0] and ascending[start + 1] == key:
                    rest = _length_of_run(ascending, key, start + 1, T.min(later * CHUNK, rows.shape[0]) - start - 1, 1)
                    _add_rows(total, rows, lambda k: T.cast(order[start + 1 + k], "int32"), rest, column)
                    chunks = _length_of_run(ascending, key, later * CHUNK, sums.shape[0] - later, CHUNK)
                    _add_rows(total, sums, lambda k: later + k, chunks, column)
                for j in T.Parallel(width):
                    table[key, column + j] = T.cast(table[key, column + j], sums.dtype) + total[j]

    return embedding_gradient


@dataclass(frozen=True)
class EmbeddingGradient(Template[None]):
    """Takes a (V, D) table, (K, D) rows, their K indices in ascending order, and the row that each of those is for.

    A row whose index is negative is skipped. K must be below 2^30.
    """

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("whole", is_mutated=True), Operand("strided"), Operand("strided"), Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return []

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        table, rows, ascending, order = arguments.operands
        (count, columns), wide = rows.shape, torch.promote_types(table.dtype, torch.float32)
        sums = queue.empty((ceil_div(count, CHUNK), columns), wide)
        width = power_of_two(min(upper_bound(columns), WIDEST_STRIP))
        queue.launch(chunk_sums_kernel, Signature(rows, ascending, order, sums), width)
        queue.launch(embedding_gradient_kernel, Signature(rows, ascending, order, sums, table), width)
