"""The products of one short matrix with many weights, as one kernel that reads each weight where it lies.

Alone, each would leave most of the GPU idle. The time is that of reading the weights once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

import tilewright.language as T
from tilewright.kernels.core.device import ceil_div, round_up
from tilewright.kernels.core.launch import Params, Queue, Traced
from tilewright.kernels.core.size import constant, hint
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type

COLUMNS = 64
MOST_WEIGHTS = 24  # Their tensor maps must fit in a kernel's 4 KiB of parameters.
_TALLEST = 160


def starts(widths: Sequence[int]) -> list[int]:
    """The column of the result at which each weight's product starts, and then the result's width."""
    return [0, *accumulate(round_up(width, COLUMNS) for width in widths)]


@T.macro
def _multiply(left: Traced, weights: Params, firsts: Sequence[int], corner: Params, tiles: Params, exact: bool) -> None:
    """Finds the weight that has the corner's column. Each has a loop of its own, so that its loads can run ahead."""
    half, (row, column), (left_tile, weight_tile, total) = len(weights) // 2, corner, tiles
    if not half:
        step = left_tile.shape[1]
        for k in T.Pipelined(T.ceildiv(left.shape[1], step), num_stages=3):
            T.copy(weights[0][column - firsts[0], k * step], weight_tile)
            T.copy(left[row, k * step], left_tile)
            T.gemm(weight_tile, left_tile, total, transpose_B=True, exact=exact)
    elif column < firsts[half]:
        _multiply(left, weights[:half], firsts[:half], corner, tiles, exact)
    else:
        _multiply(left, weights[half:], firsts[half:], corner, tiles, exact)


def grouped_gemm_kernel(types: Params, firsts: Sequence[int], height: int, exact: bool) -> Traced:
    """The weights are the product's left operand, since Hopper's instruction may be narrow but not short."""

    @T.prim_func
    def grouped_gemm(*params: list(types)) -> None:  # type: ignore[valid-type]
        left, out, weights = params[0], params[1], params[2:]
        depth = 16 if left.dtype == "float32" else 64
        with T.Kernel(T.ceildiv(left.shape[0], height), firsts[-1] // COLUMNS, threads=128) as (row, column):
            left_tile, weight_tile = (T.alloc_shared((extent, depth), left.dtype) for extent in (height, COLUMNS))
            total = T.alloc_fragment((COLUMNS, height), "float32")
            turned = T.alloc_shared((height, COLUMNS), out.dtype)
            # The branches look like tiles of different lengths, for which a persistent grid would pair them up.
            T.annotate_pass_configs({"tw.schedule": {"persistent": 0}})
            T.clear(total)
            _multiply(left, weights, firsts, (row * height, column * COLUMNS), (left_tile, weight_tile, total), exact)
            T.transpose(total, turned)
            T.copy(turned, out[row * height, column * COLUMNS])

    return grouped_gemm


@dataclass(frozen=True)
class GroupedGemm(Template[None]):
    """A, of (M, K), times each weight, of (N, K). The results adjoin in one tensor: see `starts`."""

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("matrix"), *(Operand("rows") for _ in types[1:])]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        a, *weights = types
        return [Result((a.shape[0], starts([constant(each.shape[0]) for each in weights])[-1]), a.dtype)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        (a, *weights), [out], signature = arguments.operands, arguments.outputs, queue.signature()
        m = hint(a.shape[0])
        height = round_up(ceil_div(m, ceil_div(m, _TALLEST)), 16)
        for tensor in (a, out):
            signature.tensor(tensor, (True, False))
        for weight in weights:
            signature.fixed_tensor(weight)
        exact = a.dtype == torch.float32 and not queue.machine.allows_tf32()
        firsts = tuple(starts([constant(each.shape[0]) for each in weights]))
        queue.launch(grouped_gemm_kernel, signature, firsts, height, exact)
