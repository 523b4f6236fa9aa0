"""Copies convolution weights from (K, C, R, S) order to channels-last, several in one launch.

A pointwise copy would read every R * S-th element. Here a block loads whole runs of channels with all their taps, and
transposes them in shared memory, so that both its loads and its stores are coalesced.
"""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

import tilewright.language as T
from tilewright.kernels.core.device import ceil_div
from tilewright.kernels.core.launch import Params, Queue, Traced

THREADS, TILE_ELEMENTS = 256, 4608


def channels_last_kernel(types: Params, run: int, height: int, firsts: Sequence[int]) -> Traced:
    """A block takes `height` runs of `run` channels. `firsts` has each weight's first block, and then their number."""

    @T.prim_func
    def channels_last(*params: list(types)) -> None:  # type: ignore[valid-type]
        taps = params[1].shape[1]
        with T.Kernel(firsts[-1], threads=THREADS) as block:
            tile = T.alloc_shared((height * run * taps,), params[0].dtype)
            for source, out, first, end in zip(params[::2], params[1::2], firsts, firsts[1:], strict=False):
                if first <= block and block < end:
                    start, per_filter = T.max(block - first, 0) * height, out.shape[2] // run
                    for k in T.Parallel(height * run * taps):
                        tile[k] = source[start * run * taps + k]
                    for i, tap, c in T.Parallel(height, taps, run):
                        number = start + i
                        out[number // per_filter, tap, number % per_filter * run + c] = tile[(i * run + c) * taps + tap]

    return channels_last


def run_channels_last(queue: Queue, weights: Sequence[Tensor], outputs: Sequence[Tensor], run: int) -> None:
    """Each weight is a dense (filters, channels, taps), and its output a dense (filters, taps, channels).

    They have one dtype and one number of taps, and `run` divides all their channels.
    """
    signature, taps = queue.signature(), weights[0].shape[2]
    for weight, output in zip(weights, outputs, strict=True):
        signature.fixed_tensor(weight.view(-1))
        signature.fixed_tensor(output)
    height = max(TILE_ELEMENTS // (run * taps), 1)
    firsts = accumulate((ceil_div(each.numel(), height * run * taps) for each in weights), initial=0)
    queue.launch(channels_last_kernel, signature, run, height, tuple(firsts))
