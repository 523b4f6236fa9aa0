"""A convolution of an image with very few channels, as a network's first layer has, in one kernel.

TMA cannot fetch such pixels. But a whole patch is only one short step of a GEMM, so each thread gathers one, through
the L1 cache and from any strides. The block keeps the weights for several tiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, constant, round_up
from tilewright.kernels.conv.window import Window
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, index_type, start_of
from tilewright.kernels.core.partial_reductions import Axis
from tilewright.kernels.core.schedules import Schedules, table
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View

TILE_M, WIDEST_TILE = 128, 64
WAVES, LAPS = (2, 6), (1, 2, 4)  # Up to so many waves of tiles, a block takes so many.


def _tile_n(n: int) -> int:
    found: int = round_up(ceil_div(n, ceil_div(n, WIDEST_TILE)), 16)
    return found


def stem_conv_kernel(
    types: Params, window: Window, epilogue: Declared, blocks: SizeParam, laps: int, index: str
) -> Traced:
    """Each of so many `blocks` along M takes `laps` tiles."""

    def element(image: Traced, row: Traced, k: Traced) -> Traced:
        *taps, channel = T.index_to_coordinates(k, (*window.size, image.shape[-1]))
        pixel: list[Traced] = []
        for slide, extent, tap in reversed(list(zip(window.axes, image.shape[1:-1], taps, strict=True))):
            row, position = divmod(row, T.max(slide.positions(extent), 1))
            pixel.insert(0, slide.source(position, tap))
        return T.if_then_else(reduce(and_, [each >= 0 for each in pixel]), image[(row, *pixel, channel)], 0)

    @T.prim_func
    def stem_conv(*params: list(types)) -> None:  # type: ignore[valid-type]
        image, weight = params[:2]
        (n, taps, channels), tile_n = weight.shape, _tile_n(weight.shape[0])
        terms, depth = taps * channels, round_up(taps * channels, 16)
        with T.Kernel(ceil_div(n, tile_n), extent_of(params, blocks), threads=TILE_M) as (column, block):
            patches, weights = (
                T.alloc_shared((depth, TILE_M), image.dtype),
                T.alloc_shared((tile_n, depth), image.dtype),
            )
            total = T.alloc_fragment((TILE_M, tile_n), "float32")
            for number in T.Parallel(tile_n * terms):
                j, k = divmod(number, terms)  # In the order of memory, so that the loads are vectors.
                tap, channel = divmod(k, taps)[::-1] if weight.strides[1] == 1 else divmod(k, channels)
                weights[j, tap * channels + channel] = weight[column * tile_n + j, tap, channel]
            for j, k in T.Parallel(tile_n, depth - terms):
                weights[j, terms + k] = 0
            for k, i in T.Parallel(depth - terms, TILE_M):
                patches[terms + k, i] = 0
            for lap in T.serial(laps) if laps > 1 else [0]:  # TMA does not store from a loop of one step.
                first = start_of(block, blocks, laps * TILE_M, index) + lap * TILE_M
                for i in T.Parallel(TILE_M):
                    for k in T.unroll(terms):
                        patches[k, i] = element(image, first + i, k)
                T.gemm(patches, weights, total, transpose_A=True, transpose_B=True, clear_accum=True)
                epilogue.store_tile(params, (0, first, column * tile_n), [total])

    return stem_conv


@dataclass(frozen=True)
class StemConv(Template[int]):
    """An image (N, ..., C) and weights (outputs, taps, C), of 16 bits, give (pixels, outputs). It schedules laps."""

    window: Window

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand(), Operand()]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        image, weight = types
        return [Result((self.window.pixels(image.shape), weight.shape[0]), image.dtype, epilogue=0)]

    def takes_partial_reductions(self, axis: Axis, operands: Sequence[View], machine: Machine) -> bool:
        return True

    def _sizes(self, arguments: Arguments) -> tuple[int, Size, int]:
        image, weight = arguments.operands
        return 1, self.window.pixels(image.shape), constant(weight.shape[0])

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[int]]:
        _, m, n = self._sizes(arguments)
        return [table(m * ceil_div(n, _tile_n(n)), [waves * TILE_M * machine.sms for waves in WAVES], LAPS.__getitem__)]

    def prepare(self, queue: Queue, arguments: Arguments, schedules: Schedules[int]) -> None:
        sizes = self._sizes(arguments)
        for reduction in arguments.epilogues[0].reductions:
            reduction.allocate(queue, sizes, TILE_M, ceil_div(sizes[2], _tile_n(sizes[2])))

    def emit(self, queue: Queue, arguments: Arguments, schedule: int) -> None:
        signature, sizes = Signature(), self._sizes(arguments)
        signature.tensor(arguments.operands[0], any_batch=True)
        signature.tensor(arguments.operands[1])
        declared = arguments.epilogues[0].declare(signature, sizes, keep=(1, 2))
        blocks = signature.size(ceil_div(sizes[1], schedule * TILE_M))
        queue.launch(stem_conv_kernel, signature, self.window, declared, blocks, schedule, index_type(sizes[1]))
