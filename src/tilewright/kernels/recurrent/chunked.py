"""Linear recurrences with one decay for each head, by chunks: the gated delta rule, and Mamba-2.

Within a chunk, the state `S` at its start and `G`, the running sum of the decays' logarithms, give

    U = beta * V                              or for the delta rule  U = T (beta * (V - exp(G) * K S))
    O = exp(G) * Q S + (Q K^T * D) U          D[i, j] = exp(G[i] - G[j]) for j <= i, and else 0
    S' = exp(G[-1]) * S + K^T (exp(G[-1] - G) * U)

`T` is the inverse of `I + beta * K K^T * D` below the diagonal. It does not depend on the state, so a first kernel
finds it for all chunks at once. Only the state then passes from chunk to chunk, in a block's registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import ceil_div, constant, round_up
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced, dtype_name
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type

THREADS, WIDEST_KEY = 128, 256


@dataclass(frozen=True)
class ChunkSchedule:
    """A block takes `columns` of V. The GEMMs' operands are `dtype`, and float32 is rounded to TF32 unless `exact`."""

    chunk: int
    columns: int
    stages: int
    dtype: torch.dtype
    exact: bool


@T.macro
def _load_gates(log_decays: Traced, betas: Traced, corner: Sequence[Traced], sums: Traced, beta: Traced) -> None:
    """Past the end both are 0, which leaves the state as it is."""
    row, start, head = corner
    for i in T.Parallel(sums.shape[0]):
        sums[i], beta[i] = log_decays[row, start + i, head], betas[row, start + i, head]
    T.cumsum(sums)


def chunk_inverse_kernel(types: Params, schedule: ChunkSchedule) -> Traced:
    chunk, exact = schedule.chunk, schedule.exact

    @T.prim_func
    def chunk_inverse(*params: list(types)) -> None:  # type: ignore[valid-type]
        keys, log_decays, betas, inverses = params
        (batch, length, heads), depth = betas.shape, int(keys.shape[3])
        sharing = int(heads) // int(keys.shape[2])
        with T.Kernel(batch * heads, T.ceildiv(length, chunk), threads=THREADS) as (tile, number):
            row, head, start = tile // heads, tile % heads, number * chunk
            key = T.alloc_shared((chunk, depth), dtype_name(schedule.dtype))
            sums, beta = (T.alloc_shared((chunk,), "float32") for _ in range(2))
            lower, inverse, product = (T.alloc_fragment((chunk, chunk), "float32") for _ in range(3))
            # float16 has TF32's precision, and these entries are no larger than beta for keys of unit length.
            narrow = "float16" if schedule.dtype == torch.bfloat16 else "float32"
            known, other = (T.alloc_shared((chunk, chunk), narrow) for _ in range(2))
            T.copy(keys[row, start : start + chunk, head // sharing, :], key)
            _load_gates(log_decays, betas, (row, start, head), sums, beta)
            T.gemm(key, key, lower, transpose_B=True, clear_accum=True, exact=exact)
            for i, j in T.Parallel(chunk, chunk):
                lower[i, j] = T.if_then_else(j < i, -beta[i] * lower[i, j] * T.exp(sums[i] - sums[j]), 0)
                inverse[i, j] = T.if_then_else(i == j, 1, T.if_then_else(i // 2 == j // 2, lower[i, j], 0))
            # Diagonal blocks double in size. Unlike a power series, this stays accurate when keys repeat.
            for level in T.serial(1, chunk.bit_length() - 1):
                for i, j in T.Parallel(chunk, chunk):
                    known[i, j] = inverse[i, j]
                    other[i, j] = T.if_then_else((i ^ j) >> level == 1, lower[i, j], 0)
                T.gemm(other, known, product, clear_accum=True, exact=exact)
                T.copy(product, other)
                T.gemm(known, other, inverse, exact=exact)
            T.copy(inverse, inverses[row, head, start : start + chunk, :])

    return chunk_inverse


def chunk_scan_kernel(types: Params, schedule: ChunkSchedule, scale: float) -> Traced:
    chunk, columns, exact, dtype = schedule.chunk, schedule.columns, schedule.exact, dtype_name(schedule.dtype)

    @T.prim_func
    def chunk_scan(*params: list(types)) -> None:  # type: ignore[valid-type]
        queries, keys, values, log_decays, betas, initial, outputs, final, *inverses = params
        (batch, length, heads, width), depth = values.shape, int(keys.shape[3])
        sharing, slices = int(heads) // int(keys.shape[2]), ceil_div(int(width), columns)
        with T.Kernel(batch * heads * slices, threads=THREADS) as block:
            row, head, first = block // slices // heads, block // slices % heads, block % slices * columns
            query, key = (T.alloc_shared((chunk, depth), dtype) for _ in range(2))
            value, update = T.alloc_shared((chunk, columns), values.dtype), T.alloc_shared((chunk, columns), dtype)
            inverse, rounded = T.alloc_shared((chunk, chunk), dtype), T.alloc_shared((depth, columns), dtype)
            sums, beta = (T.alloc_shared((chunk,), "float32") for _ in range(2))
            state = T.alloc_fragment((depth, columns), "float32")
            written, found = (T.alloc_fragment((chunk, columns), "float32") for _ in range(2))
            scores, weights = T.alloc_fragment((chunk, chunk), "float32"), T.alloc_fragment((chunk, chunk), dtype)
            for i, j in T.Parallel(depth, columns):
                state[i, j] = initial[row, head, i, first + j]
            for number in T.Pipelined(T.ceildiv(length, chunk), num_stages=schedule.stages):
                start = number * chunk
                T.copy(queries[row, start : start + chunk, head // sharing, :], query)
                T.copy(keys[row, start : start + chunk, head // sharing, :], key)
                T.copy(values[row, start : start + chunk, head, first : first + columns], value)
                if inverses:
                    T.copy(inverses[0][row, head, start : start + chunk, :], inverse)
                _load_gates(log_decays, betas, (row, start, head), sums, beta)
                T.copy(state, rounded)
                if inverses:
                    T.gemm(key, rounded, written, clear_accum=True, exact=exact)
                    for i, j in T.Parallel(chunk, columns):
                        update[i, j] = beta[i] * (value[i, j] - T.exp(sums[i]) * written[i, j])
                    T.gemm(inverse, update, written, clear_accum=True, exact=exact)
                else:
                    for i, j in T.Parallel(chunk, columns):
                        written[i, j] = beta[i] * value[i, j]
                T.copy(written, update)
                T.gemm(query, key, scores, transpose_B=True, clear_accum=True, exact=exact)
                T.gemm(query, rounded, found, clear_accum=True, exact=exact)
                for i, j in T.Parallel(chunk, chunk):
                    weights[i, j] = T.if_then_else(j <= i, scores[i, j] * T.exp(sums[i] - sums[j]), 0)
                for i, j in T.Parallel(chunk, columns):
                    found[i, j] *= T.exp(sums[i])
                T.gemm(weights, update, found, exact=exact)
                for i, j in T.Parallel(chunk, columns):
                    outputs[row, start + i, head, first + j] = found[i, j] * scale
                    update[i, j] = written[i, j] * T.exp(sums[chunk - 1] - sums[i])
                for i, j in T.Parallel(depth, columns):
                    state[i, j] *= T.exp(sums[chunk - 1])
                T.gemm(key, update, state, transpose_A=True, exact=exact)
            T.copy(state, final[row, head, :, first : first + columns])

    return chunk_scan


@dataclass(frozen=True)
class ChunkedScan(Template[ChunkSchedule]):
    """The operands are Q and K (batch, length, key heads, K), V (batch, length, heads, V), the decays' logarithms and
    beta (batch, length, heads), and S (batch, heads, K, V). The results are O times `scale`, and the last S."""

    is_delta_rule: bool
    scale: float
    dtype: torch.dtype

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [*[Operand("rows")] * 3, *[Operand("strided")] * 3]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return [Result(types[2].shape, self.dtype), Result(types[5].shape, torch.float32)]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[ChunkSchedule]:
        given, (depth, width) = arguments.operands[1].dtype, map(constant, arguments.operands[5].shape[2:])
        # A state may pass float16's range.
        dtype = given if given == torch.bfloat16 and not machine.is_cpu else torch.float32
        exact, row_bytes = given == torch.float32 and not machine.allows_tf32(), depth * dtype.itemsize
        chunk = 64 if row_bytes <= 512 and dtype.itemsize == 2 else 32
        columns = min(max(power_of_two(width), 8), 16 if row_bytes > 512 else 32)
        stages = 2 if 6 * chunk * row_bytes + (32 << 10) <= machine.shared_bytes else 1
        return [ChunkSchedule(chunk, columns, stages, dtype, exact)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: ChunkSchedule) -> None:
        _, keys, _, log_decays, betas, _ = arguments.operands
        inverses = []
        if self.is_delta_rule:
            batch, length, heads = betas.shape
            inverses = [queue.empty((batch, heads, round_up(length, schedule.chunk), schedule.chunk), schedule.dtype)]
            queue.launch(chunk_inverse_kernel, Signature(keys, log_decays, betas, *inverses), schedule)
        signature = Signature(*arguments.operands, *arguments.outputs, *inverses)
        queue.launch(chunk_scan_kernel, signature, schedule, self.scale)
