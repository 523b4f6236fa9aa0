"""Copies convolution weights from (K, C, R, S) order to channels-last, several in one launch.

A pointwise copy would read every R * S-th element. Here a block loads whole runs of channels with all their taps, and
transposes them in shared memory, so that both its loads and its stores are coalesced.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, constant, product
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import contiguous_strides

THREADS, TILE_ELEMENTS = 256, 4608


def channels_last_kernel(types: Params, run: int, height: int, firsts: Sequence[int], are_constant: bool) -> Traced:
    """A block takes `height` runs of `run` channels. `firsts` has each weight's first block, and then their number."""

    @T.prim_func
    def channels_last(*params: list(types)) -> None:  # type: ignore[valid-type]
        taps = params[1].shape[1]
        with T.Kernel(firsts[-1], threads=THREADS) as block:
            tile = T.alloc_shared((height * run * taps,), params[0].dtype)
            weights = list(zip(params[::2], params[1::2], firsts, firsts[1:], strict=False))
            # The loads all come first, so that they need not wait for the previous kernel.
            T.annotate_constant_buffers(*(params[::2] if are_constant else ()))
            for source, _, first, end in weights:
                if first <= block and block < end:
                    for k in T.Parallel(height * run * taps):
                        tile[k] = source[T.max(block - first, 0) * height * run * taps + k]
            for _, out, first, end in weights:
                if first <= block and block < end:
                    start, per_filter = T.max(block - first, 0) * height, out.shape[2] // run
                    for i, tap, c in T.Parallel(height, taps, run):
                        number = start + i
                        out[number // per_filter, tap, number % per_filter * run + c] = tile[(i * run + c) * taps + tap]

    return channels_last


@dataclass(frozen=True)
class ChannelsLast(Template[None]):
    """Each operand is a dense (filters, channels, *taps) weight, and its result's memory holds the dense copy.

    The weights have one dtype and one number of taps, and their channels come in runs of `channels`.
    """

    channels: int
    shapes: tuple[tuple[Size, ...], ...]
    only_moves = True

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("whole") for _ in types]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return [Result(shape, each.dtype) for shape, each in zip(self.shapes, types, strict=True)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        signature, weights = Signature(), arguments.operands
        taps = constant(product(weights[0].shape[2:]))
        for weight, output in zip(weights, arguments.outputs, strict=True):
            signature.tensor(weight.view((weight.numel(),)))
            shape = weight.shape[0], taps, weight.shape[1]
            signature.tensor(output.as_strided(shape, contiguous_strides(shape)))
        height = max(TILE_ELEMENTS // (self.channels * taps), 1)
        firsts = accumulate(
            (ceil_div(constant(each.numel()), height * self.channels * taps) for each in weights), initial=0
        )
        queue.launch(
            channels_last_kernel, signature, self.channels, height, tuple(firsts), all(x.is_weight for x in weights)
        )
