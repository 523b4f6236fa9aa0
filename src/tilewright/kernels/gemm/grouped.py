"""A grouped GEMM of one short A with many weights, as one kernel that reads each weight where it lies.

Alone, each GEMM would leave most of the GPU idle. The time is that of reading the weights once. There is no epilogue,
since so many would not fit in a kernel's parameters.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch

import tilewright.language as T
from tilewright.backends.cuda.mma import bf16x6
from tilewright.ir.size import (
    ceil_div,
    constant,
    round_up,
)
from tilewright.kernels.core import tiles
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced
from tilewright.kernels.core.schedules import Schedules, by_class
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type

TILE_N = 64
MOST_WEIGHTS = 24  # Their tensor maps must fit in a kernel's 4 KiB of parameters.
LARGEST_TILE_M = 160
M_CLASSES = (16, 80)


def starts(widths: Sequence[int]) -> list[int]:
    """The column of the result at which each weight's GEMM starts, and then the result's width."""
    return [0, *accumulate(round_up(width, TILE_N) for width in widths)]


@T.macro
def _tile(a: Traced, weight: Traced, row: Traced, buffers: Params, exact: bool, tile: Traced) -> None:
    """Each weight has a mainloop of its own, so that its loads can run ahead."""
    a_tile, weight_tile, total = buffers
    tile_k = a_tile.shape[1]
    for k in T.Pipelined(T.ceildiv(a.shape[1], tile_k), num_stages=3):
        T.copy(weight[tile * TILE_N, k * tile_k], weight_tile)
        T.copy(a[row, k * tile_k], a_tile)
        T.gemm(weight_tile, a_tile, total, transpose_B=True, exact=exact)


def grouped_gemm_kernel(types: Params, counts: Sequence[int], tile_m: int, exact: bool) -> Traced:
    """`counts` has each weight's number of tiles. wgmma fixes M at 64 but allows any N, so A and B are swapped."""

    @T.prim_func
    def grouped_gemm(*params: list(types)) -> None:  # type: ignore[valid-type]
        a, out, weights = params[0], params[1], params[2:]
        tile_k = 32 if a.dtype == "float32" else 64
        with T.Kernel(T.ceildiv(a.shape[0], tile_m), sum(counts), threads=128) as (row, column):
            a_tile, weight_tile = (T.alloc_shared((extent, tile_k), a.dtype) for extent in (tile_m, TILE_N))
            total = T.alloc_fragment((TILE_N, tile_m), "float32")
            staged = T.alloc_shared((tile_m, TILE_N), out.dtype)
            # The branches look like tiles of different lengths, for which a persistent grid would pair them up.
            # The results are too small for BF16x6: see `accuracy.py`.
            T.annotate_pass_configs({"tw.schedule": {"persistent": 0, "bf16x6": bf16x6.NEVER}})
            T.clear(total)
            bodies = [partial(_tile, a, each, row * tile_m, (a_tile, weight_tile, total), exact) for each in weights]
            tiles.dispatch(list(map(tiles.Tiles, counts, bodies)), column)
            T.transpose(total, staged)
            T.copy(staged, out[row * tile_m, column * TILE_N])

    return grouped_gemm


@dataclass(frozen=True)
class GroupedGemm(Template[int]):
    """A, of (M, K), times each weight, of (N, K). The results adjoin in one tensor: see `starts`.

    A schedule is the height of a tile.
    """

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("matrix"), *(Operand("rows") for _ in types[1:])]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        a, *weights = types
        return [Result((a.shape[0], starts([constant(each.shape[0]) for each in weights])[-1]), a.dtype)]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[int]]:
        m = arguments.operands[0].shape[0]
        return [by_class(m, M_CLASSES, lambda m: round_up(ceil_div(m, ceil_div(m, LARGEST_TILE_M)), 16))]

    def emit(self, queue: Queue, arguments: Arguments, schedule: int) -> None:
        (a, *weights), [out], signature = arguments.operands, arguments.outputs, Signature()
        for tensor in (a, out, *weights):
            signature.tensor(tensor)
        exact = a.dtype == torch.float32 and not queue.machine.allows_tf32()
        counts = tuple(ceil_div(constant(each.shape[0]), TILE_N) for each in weights)
        queue.launch(grouped_gemm_kernel, signature, counts, schedule, exact)
