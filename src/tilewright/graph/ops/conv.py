"""Convolutions."""

import itertools
from collections.abc import Sequence
from operator import add
from typing import Any

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.elementwise import elementwise
from tilewright.graph.ops.matmul import gemm, require_multipliable, summed
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import tree
from tilewright.ir.expr import ZERO, Expr, const, exprs, select
from tilewright.ir.size import Size, constant, product, round_up
from tilewright.kernels.conv.window import Window
from tilewright.kernels.gemm.template import Gemm

MOST_DIRECT_TERMS = 64


def _direct_convolution(
    g: Builder, x: Value, weight: Value, window: Window, sizes: Sequence[Size], groups: int
) -> Value:
    """Without the tensor cores, for which a depthwise convolution has too few terms. A short sum is written out."""
    outputs, inputs = weight.sizes[0] // groups, constant(weight.sizes[1])

    def term(index: Index, tap: Index) -> Expr:
        (n, channel, y, across), (c, u, v) = index, tap
        pixel = n, channel // outputs * inputs + c, window.source(0, y, u), window.source(1, across, v)
        return padded_read(g, x, pixel, 0) * g.read(weight, (channel, *tap))

    if product(weight.sizes[1:]) > MOST_DIRECT_TERMS:
        return summed(g, x, sizes, weight.sizes[1:], term)
    taps = [exprs(tap) for tap in itertools.product(*map(range, (inputs, *window.size)))]
    return g.map(sizes, x.stored, lambda index: tree(add, [term(index, tap) for tap in taps]))


def _widened(g: Builder, image: Value, taps: Value, window: Window) -> tuple[Value, Value, Window]:
    """The same convolution over a multiple of 32 channels, which TMA can fetch.

    If the channels are very few, a whole row of the window is gathered into them, so that little of that is padding.
    """
    channels = constant(image.sizes[3])
    folded = window.size[1] if channels * window.size[1] <= 64 else 1
    used, width = channels * folded, round_up(channels * folded, 32)

    def pixel(index: Index) -> Expr:
        n, y, x, c = index
        x = window.source(1, x, c // channels) if folded > 1 else x
        return select(c < used, padded_read(g, image, (n, y, x, c % channels), 0), 0.0)

    def tap(index: Index) -> Expr:
        o, u, v, c = index
        return select(c < used, g.read(taps, (o, u, v + c // channels, c % channels)), 0.0)

    across = window.positions(1, image.sizes[2]) if folded > 1 else image.sizes[2]
    wide_image = g.map((*image.sizes[:2], across, width), image.stored, pixel)
    wide_taps = g.map((*taps.sizes[:2], taps.sizes[2] // folded, width), taps.stored, tap)
    if folded == 1:
        return wide_image, wide_taps, window
    narrow = Window((window.size[0], 1), (window.stride[0], 1), (window.dilation[0], 1), (window.padding[0], (0, 0)))
    return wide_image, wide_taps, narrow


def _convolve(g: Builder, x: Value, weight: Value, window: Window, groups: int) -> Value:
    images, outputs = x.sizes[0], weight.sizes[0]
    down, across = (window.positions(axis, x.sizes[axis + 2]) for axis in range(2))
    if x.dtype.is_integer or (groups > 1 and weight.sizes[1] <= 2 and product(weight.sizes[1:]) <= MOST_DIRECT_TERMS):
        return _direct_convolution(g, x, weight, window, (images, outputs, down, across), groups)
    image, taps = g.permute(x, (0, 2, 3, 1)), g.permute(weight, (0, 2, 3, 1))
    if groups == 1 and window == Window((1, 1)):
        found = gemm(g, image, g.reshape(taps, (outputs, x.sizes[1])))
    else:
        if groups == 1 and x.sizes[1] % 16 and not g.machine.is_cpu:
            image, taps, window = _widened(g, image, taps, window)
        matrix = g.reshape(taps, (groups, outputs // groups, product(taps.sizes[1:])))
        found = g.permute(g.call(Gemm(x.stored, window), image, matrix)[0], (1, 0, 2))
    return g.permute(g.reshape(found, (images, down, across, outputs)), (0, 3, 1, 2))


def _spread_out(g: Builder, x: Value, weight: Value, stride: Sequence[int], groups: int) -> tuple[Value, Value]:
    """The operands of the plain convolution that equals a transposed one: zeros between pixels, and flipped taps."""
    inputs, outputs, height, width = weight.sizes[0] // groups, *weight.sizes[1:]

    def pixel(index: Index) -> Expr:
        n, c, y, across = index
        found = g.read(x, (n, c, y // stride[0], across // stride[1]))
        return select(y % stride[0] + across % stride[1] <= ZERO, found, const(0, x.dtype))

    def tap(index: Index) -> tuple[Expr, ...]:
        o, c, u, v = index
        return o // outputs * inputs + c, o % outputs, height - 1 - u, width - 1 - v

    sizes = (*x.sizes[:2], *((size - 1) * step + 1 for size, step in zip(x.sizes[2:], stride, strict=True)))
    return g.map(sizes, x.stored, pixel), g.view(weight, (outputs * groups, inputs, height, width), tap)


@lowers("convolution")
def convolution(
    g: Builder,
    result: Fake,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    require_multipliable(result, x, weight)
    rank = len(weight.sizes) - 2
    require(rank <= 2, "it is a convolution over three axes")

    def pair(values: Sequence[Any], missing: int) -> tuple[Any, Any]:
        return values[0] if rank == 2 else missing, values[-1]

    image = g.reshape(x, (product(x.sizes[: -rank - 1]), x.sizes[-rank - 1], *pair(x.sizes[-rank:], 1)))
    outputs, inputs, *taps = map(constant, weight.sizes)
    weight = g.reshape(weight, (outputs, inputs, *pair(taps, 1)))
    size, steps, gaps = pair(taps, 1), pair(stride, 1), pair(dilation, 1)
    reach = [gap * (taps - 1) for gap, taps in zip(gaps, size, strict=True)]
    if isinstance(padding, str):
        pads = [(total // 2, total - total // 2) if padding == "same" else (0, 0) for total in reach]
    elif transposed:
        ends = zip(reach, pair(padding, 0), pair(output_padding, 0), strict=True)
        pads = [(total - cut, total - cut + extra) for total, cut, extra in ends]
        require(min(map(min, pads)) >= 0, "it pads by more than its window")
        (image, weight), steps = _spread_out(g, image, weight, steps, groups), (1, 1)
    else:
        pads = [(each, each) for each in pair(padding, 0)]
    found = g.reshape(_convolve(g, image, weight, Window(size, steps, gaps, (pads[0], pads[1])), groups), result.shape)
    return found if bias is None else elementwise(g, result, add, found, g.reshape(bias, (*bias.sizes, *(1,) * rank)))


@lowers("conv1d", "conv2d")
def plain_convolution(
    g: Builder,
    result: Fake,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Value:
    return convolution(g, result, x, weight, bias, stride, padding, dilation, False, (0,), groups)
