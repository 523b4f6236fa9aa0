"""The gradient of the experts' weights: a grouped GEMM whose groups are runs of K.

One block sums all of a run, in order, so results repeat bit for bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

import tilewright.language as T
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type


def weight_gradient_kernel(types: Params, epilogue: Declared, tile: int, tile_k: int, exact: bool) -> Traced:
    """A run's last rows are masked in both operands, since the next run's may be NaN."""

    @T.prim_func
    def expert_weight_gradient(*params: list(types)) -> None:  # type: ignore[valid-type]
        a, b, ends = params[:3]
        grid = T.ceildiv(b.shape[1], tile), T.ceildiv(a.shape[1], tile), ends.shape[0]
        with T.Kernel(*grid, threads=2 * tile) as (column, row, group):
            a_tile, b_tile, a_rest, b_rest = (T.alloc_shared((tile_k, tile), a.dtype) for _ in range(4))
            total = T.alloc_fragment((tile, tile), "float32")
            start, end = (T.cast(T.clamp(ends[group + k], 0, a.shape[0]), "int32") for k in (-1, 0))
            steps = T.max(end - start, 0) // tile_k
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=3):
                T.copy(a[start + step * tile_k, row * tile], a_tile)
                T.copy(b[start + step * tile_k, column * tile], b_tile)
                T.gemm(a_tile, b_tile, total, transpose_A=True, exact=exact)
            first = start + steps * tile_k
            if first < end:
                for rest, source, corner in ((a_rest, a, row * tile), (b_rest, b, column * tile)):
                    for i, j in T.Parallel(tile_k, tile):
                        rest[i, j] = T.if_then_else(first + i < end, source[first + i, corner + j], T.cast(0, a.dtype))
                T.gemm(a_rest, b_rest, total, transpose_A=True, exact=exact)
            epilogue.store_tile(params, (group, row * tile, column * tile), [total])

    return expert_weight_gradient


@dataclass(frozen=True)
class ExpertWeightGradient(Template[None]):
    """Takes A, of (K, M), B, of (K, N), and where each run of K ends. Gives each run's (M, N) product."""

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [*[Operand("rows", worth_aligning=True)] * 2, Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        a, b, ends = types
        return [Result((*ends.shape, a.shape[1], b.shape[1]), a.dtype, epilogue=0)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        (a, b, ends), [epilogue], signature = arguments.operands, arguments.epilogues, Signature(*arguments.operands)
        declared = epilogue.declare(signature, (ends.shape[0], a.shape[1], b.shape[1]), keep=(1, 2))
        exact = a.dtype == torch.float32 and not queue.machine.allows_tf32()
        tile = (128, 32) if a.itemsize == 2 else (64, 16)
        coalesced = replace(declared, coalesces=not queue.machine.is_cpu)
        queue.launch(weight_gradient_kernel, signature, coalesced, *tile, exact)
