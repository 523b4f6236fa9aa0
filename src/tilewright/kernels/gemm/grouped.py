"""The products of one short matrix with many weights, as one kernel that reads each weight where it lies.

Alone, each would leave most of the GPU idle. The time is that of reading the weights once.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

import tilewright.language as T
from tilewright.kernels.core.device import ceil_div, round_up
from tilewright.kernels.core.launch import Params, Queue, Traced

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


def run_grouped_gemm(queue: Queue, left: Tensor, weights: Sequence[Tensor], out: Tensor) -> None:
    """`left` is (rows, depth) and each weight (columns, depth). The products adjoin in `out`: see `starts`."""
    rows = len(left)
    height = round_up(ceil_div(rows, ceil_div(rows, _TALLEST)), 16)
    signature = queue.signature()
    for tensor in (left, out):
        signature.tensor(tensor, (True, False))
    for weight in weights:
        signature.tensor(weight, (False, False))
    exact = left.dtype == torch.float32 and not queue.machine.allows_tf32()
    queue.launch(grouped_gemm_kernel, signature, tuple(starts([len(each) for each in weights])), height, exact)
