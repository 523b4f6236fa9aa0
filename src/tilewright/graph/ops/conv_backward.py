"""The gradients of a convolution. That of the image is a transposed convolution."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import add

from tilewright.backends.cuda.chips import Feature
from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index, offset
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.conv import convolve, transposed_window, window_of
from tilewright.graph.ops.conv_operands import (
    FULL_WIDTH,
    Fold,
    merged_groups,
    pinned_weight,
    swapped,
)
from tilewright.graph.ops.matmul import require_multipliable, summed
from tilewright.graph.ops.memory_format import channels_first, channels_last
from tilewright.graph.ops.registry import expect_shape, lowers, require
from tilewright.graph.ops.scalars import tree
from tilewright.ir.expr import Expr, exprs
from tilewright.ir.size import Size, ceil_div, constant, hint, product, round_up
from tilewright.kernels.conv.depthwise_gradient import WIDEST_WINDOW, DepthwiseGradient, channel_tile
from tilewright.kernels.conv.patches import PatchColumns
from tilewright.kernels.conv.window import Window
from tilewright.kernels.gemm.template import Gemm

SPLIT_TILE, SHORTEST_SPLIT = 128 * 128, 512
MOST_WRITTEN_SPLITS = 8
FEWEST_SPLITS = 3  # Below that, smaller tiles or a cluster's split-K cost less than a second kernel.


def _total(g: Builder, like: Value, sizes: Sequence[Size], splits: int, term: Callable[[Index, Index], Expr]) -> Value:
    if splits > MOST_WRITTEN_SPLITS:
        return summed(g, like, sizes, (splits,), term)
    return g.map(sizes, like.stored, lambda index: tree(add, [term(index, exprs([k])) for k in range(splits)]))


def _splits(gradient: Value, blocks: int, wanted: int) -> int:
    """Into how many ranges the pixels are split, to make the `wanted` number of blocks out of so many."""
    return max(min(wanted // blocks, hint(product(gradient.sizes[:-1])) // SHORTEST_SPLIT), 1)


def _depthwise_gradient(g: Builder, image: Value, gradient: Value, window: Window) -> Value:
    channels = constant(image.sizes[-1])
    splits = _splits(
        gradient, ceil_div(channels, channel_tile(channels)) * math.prod(window.size[:-1]), 2 * g.machine.sms
    )
    [sums] = g.call(DepthwiseGradient(window, splits), image, gradient)
    sizes = channels, *window.size, 1
    return _total(g, image, sizes, splits, lambda i, k: g.read(sums, (*k, offset(i[1:-1], window.size), i[0])))


def _weight_gradient(g: Builder, image: Value, gradient: Value, window: Window, groups: int) -> Value:
    """Few tiles make up the weights, so the pixels are split to give each SM one. Merged groups cost only time: all
    but the blocks on the diagonal are dropped."""
    if fold := Fold.needed(g, image, window, groups):
        return fold.unfolded(g, _weight_gradient(g, fold.image(g, image), gradient, fold.rest, 1))
    inputs, outputs = (constant(each.sizes[-1]) // groups for each in (image, gradient))
    if inputs == outputs == 1 and window.size[-1] <= WIDEST_WINDOW:
        return _depthwise_gradient(g, image, gradient, window)
    merged, pixels = 1 if g.machine.is_cpu else merged_groups(g, groups, inputs), product(gradient.sizes[:-1])
    wide, n = groups // merged, outputs * merged
    pitch = round_up(inputs * merged, FULL_WIDTH if g.machine.has(Feature.TMA) else 1)
    splits = _splits(gradient, wide * ceil_div(window.taps * pitch * n, min(SPLIT_TILE, 192 * n)), g.machine.sms)
    splits = splits if splits >= FEWEST_SPLITS else 1
    b = g.permute(g.reshape(gradient, (pixels, wide, n)), (1, 2, 0))
    [sums] = g.call(Gemm(image.stored, PatchColumns(window, pitch, splits)), image, b)

    def term(index: Index, split: Index) -> Expr:
        output, *tap, c = index
        row = offset(tap, window.size) * pitch + output // outputs % merged * inputs + c
        return g.read(sums, (split[0] * wide + output // n, row, output % n))

    return _total(g, image, (outputs * groups, *window.size, inputs), splits, term)


@lowers("convolution_backward")
def convolution_backward(
    g: Builder,
    results: Sequence[Fake | None],
    gradient: Value,
    x: Value,
    weight: Value,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Value | None, Value | None, Value | None]:
    """The gradients of the image, the weights and the bias. A transposed convolution's are those of the plain one that
    takes its result's gradient back to its image."""
    require(len(x.sizes) == len(weight.sizes) and gradient.stored.is_floating_point, "its image has no batch")
    for result in filter(None, results):
        require_multipliable(result, gradient, x, weight, takes_float64=True)
    gradient, image, weight = channels_last(g, gradient), channels_last(g, x), pinned_weight(g, weight)
    window = window_of(weight.sizes[1:-1], stride, padding, dilation)
    small, large = (image, gradient) if transposed else (gradient, image)
    extras = [output_padding[axis % len(output_padding)] * transposed for axis in range(len(window.axes))]
    extents = [size - extra for size, extra in zip(large.sizes[1:-1], extras, strict=True)]
    expect_shape(small.sizes, (large.sizes[0], *window.positions(extents), weight.sizes[0]))
    expect_shape(large.sizes[-1:], [weight.sizes[-1] * groups])
    of_image = of_weight = of_bias = None
    if wanted[2]:
        sizes, pixels = gradient.sizes[-1:], gradient.sizes[:-1]
        of_bias = summed(g, gradient, sizes, pixels, lambda channel, pixel: g.read(gradient, (*pixel, *channel)))
    if transposed:  # No window reaches the output padding.
        afters = [each.after - extra for each, extra in zip(window.axes, extras, strict=True)]
        window = Window(tuple(replace(x, after=max(after, 0)) for x, after in zip(window.axes, afters, strict=True)))
        extents = [size + min(after, 0) for size, after in zip(gradient.sizes[1:-1], afters, strict=True)]
        gradient = g.view(gradient, (gradient.sizes[0], *extents, gradient.sizes[-1]), tuple)
    if wanted[0]:
        if transposed:
            found = convolve(g, gradient, weight, window, groups)
        else:
            back = transposed_window(window, gradient.sizes[1:-1], image.sizes[1:-1])
            found = convolve(g, gradient, swapped(g, weight, groups), back, groups)
        of_image = channels_first(g, found)
    if wanted[1]:
        pair = (gradient, image) if transposed else (image, gradient)
        of_weight = channels_first(g, _weight_gradient(g, *pair, window, groups))
    return of_image, of_weight, of_bias
