"""The gradient of a depthwise convolution's weights, by FMAs.

A block takes one row of the window, some channels, and a share of the result's strips. Each thread slides that row
along its strips with the sums in registers, and the block adds those up once, at the end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

import torch

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, constant, product
from tilewright.kernels.conv.direct import Strip
from tilewright.kernels.conv.window import Window
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, index_type, start_of
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type

THREADS, VECTOR, WIDTH = 256, 4, 8
WIDEST_WINDOW = 16


def channel_tile(channels: int) -> int:
    """The channels of a block."""
    return min((64, 32, 16), key=lambda tile_c: ceil_div(channels, tile_c) * (tile_c + 4))


def depthwise_gradient_kernel(types: Params, window: Window, strips: SizeParam, laps: SizeParam, index: str) -> Traced:
    """A row of the result has so many `strips`, and a thread takes `laps` of them."""
    (*outer, slide), across = window.axes, Strip(window.axes[-1], WIDTH)

    @T.macro
    def add(image: Traced, gradient: Traced, sums: Params, places: Traced, taps: Params, first: Traced) -> None:
        shape = sums[0].shape
        pixels = T.alloc_fragment((across.slots, *shape), image.dtype)
        terms = T.alloc_fragment((WIDTH, *shape), image.dtype)
        for i, c in T.Parallel(*shape):
            n, *position, strip = places(i)
            row = [each.source(o, tap) for each, o, tap in zip(outer, position, taps, strict=True)]
            for slot in T.unroll(across.slots):
                pixel = *row, strip * across.step + across.pixel(slot)
                is_inside = reduce(and_, [each >= 0 for each in pixel])
                pixels[slot, i, c] = T.if_then_else(is_inside, image[(n, *pixel, first + c)], 0)
            for x in T.unroll(WIDTH):
                terms[x, i, c] = gradient[(n, *position, strip * WIDTH + x, first + c)]
        for tap, total in enumerate(sums):
            for x in T.unroll(WIDTH):
                for i, c in T.Parallel(*shape):
                    # Past the end of a row the gradient reads as 0, but the pixel may be infinite.
                    if gradient.shape[-2] % WIDTH == 0 or places(i)[-1] * WIDTH + x < gradient.shape[-2]:
                        total[i, c] += T.cast(pixels[across.slot(x, tap), i, c], total.dtype) * terms[x, i, c]

    @T.prim_func
    def depthwise_gradient(*params: list(types)) -> None:  # type: ignore[valid-type]
        image, gradient, out = params[:3]
        (splits, _, channels), tile_c, rows = out.shape, channel_tile(out.shape[2]), math.prod(window.size[:-1])
        count, per_row = THREADS * VECTOR // tile_c, extent_of(params, strips)
        with T.Kernel(rows, ceil_div(channels, tile_c), splits, threads=THREADS) as (row, part, split):
            sums = [T.alloc_fragment((count, tile_c), out.dtype) for _ in range(slide.size)]
            for each in sums:
                T.clear(each)
            for lap in T.serial(extent_of(params, laps)):
                start = start_of(T.cast(lap, index) * splits + split, laps, count, index)

                def places(i: Traced, start: Traced = start) -> list[Traced]:
                    extents = [T.max(each, 1) for each in gradient.shape[1:-2]]
                    rest, digits = start + i, list[Traced]()
                    for extent in (per_row, *reversed(extents)):
                        rest, digit = divmod(rest, extent)
                        digits.insert(0, digit)
                    return [rest, *digits[:-1], start_of(digits[-1], strips, across.span, index) // across.span]

                add(image, gradient, sums, places, T.index_to_coordinates(row, window.size[:-1]), part * tile_c)
            for tap, each in enumerate(sums):
                total = T.alloc_fragment((tile_c,), out.dtype)
                T.reduce_sum(each, total, dim=0)
                T.copy(total, out[split, row * slide.size + tap, part * tile_c])

    return depthwise_gradient


@dataclass(frozen=True)
class DepthwiseGradient(Template[None]):
    """Of an image and its result's gradient, both (N, ..., C), it gives `splits` partial sums, each (taps, C)."""

    window: Window
    splits: int

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("rows"), Operand("rows")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        shape, dtype = types[0]
        return [Result((self.splits, self.window.taps, constant(shape[-1])), torch.promote_types(dtype, torch.float32))]

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        (image, gradient), signature = arguments.operands, Signature(*arguments.operands, *arguments.outputs)
        strips: Size = ceil_div(gradient.shape[-2], WIDTH)
        count = THREADS * VECTOR // channel_tile(constant(image.shape[-1]))
        laps = ceil_div(product(gradient.shape[:-2]) * strips, count * self.splits)
        options = signature.size(strips), signature.size(laps), index_type(image.numel(), gradient.numel())
        queue.launch(depthwise_gradient_kernel, signature, self.window, *options)
