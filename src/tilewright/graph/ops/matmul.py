"""Matrix products and convolutions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import add

import torch
from torch import Tensor

from tilewright.graph.ir.builder import Builder, is_view, replaced
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import Value
from tilewright.graph.ops.attention import written_out_attention
from tilewright.graph.ops.elementwise import elementwise, full
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import divide, tree
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import ZERO, Binary, Cast, Expr, const, is_const, select
from tilewright.kernels.core.device import round_up
from tilewright.kernels.gemm.dense import Gemm, Window

MOST_DIRECT_TERMS = 64
LARGEST_DIRECT_MATRIX = 4
FEWEST_DOUBLED_PIXELS = 1024  # With fewer, summing the taps on each call costs more than it saves.


def _require_multipliable(result: Tensor, *operands: Value) -> None:
    require(all(each.dtype == FLOAT32 for each in operands), f"its dtype is {operands[0].stored}")
    require(all(each.stored == result.dtype for each in operands), "its operands' dtypes are not the result's")
    require(all(each.elements for each in operands), "an operand is empty")


def _without_scale(g: Builder, x: Value) -> tuple[Value, Value | None]:
    """An (..., extent, depth) operand that is a scaled input or weight, as that and a factor for each row."""
    index = axes(x.sizes)
    match g.opened(g.read(x, index)):
        case Binary("*", a, b):
            choices = [(a, b), (b, a)]
        case Binary("/", a, b):
            choices = [(a, divide(const(1.0), b))]
        case _:
            return x, None
    for plain, factor in choices:
        source = g.opened(plain)
        while isinstance(source, Cast):
            source = source.value
        is_given = is_view(source) and not source.buffers & g.definitions.keys()
        if is_given and index[-1] in plain.variables and index[-1] not in factor.variables:
            sizes = replaced(x.sizes, -1, 1)
            return g.map(x.sizes, x.stored, lambda _: plain), g.map(sizes, torch.float32, lambda _: factor)  # noqa: B023
    return x, None


def _direct_gemm(g: Builder, left: Value, right: Value, sizes: Sequence[int]) -> Value:
    """A sum written out term by term, for an outer product, or a batch of matrices that would each waste a block."""

    def element(index: Index) -> Expr:
        *batch, row, column = index
        places = map(const, range(left.sizes[-1]))
        return tree(add, [g.element(left, (*batch, row, k)) * g.element(right, (*batch, column, k)) for k in places])

    return g.map(sizes, left.stored, element)


def gemm(g: Builder, left: Value, right: Value) -> Value:
    """(..., rows, depth) times (..., columns, depth), with the leading axes broadcast."""
    batch = tuple(torch.broadcast_shapes(left.sizes[:-2], right.sizes[:-2]))
    sizes = (*batch, left.sizes[-2], right.sizes[-2])
    is_tiny = math.prod(right.sizes[:-2]) > 1 and max(left.sizes[-1], *sizes[-2:]) <= LARGEST_DIRECT_MATRIX
    if is_tiny or left.sizes[-1] == 1:
        return _direct_gemm(g, left, right, sizes)
    (left, left_scale), (right, right_scale) = _without_scale(g, left), _without_scale(g, right)
    if math.prod(right.sizes[:-2]) == 1:
        left, right = g.reshape(left, (math.prod(sizes[:-1]), left.sizes[-1])), g.reshape(right, right.sizes[-2:])
    else:
        left, right = (g.expand(each, (*batch, *each.sizes[-2:])) for each in (left, right))
    found = g.reshape(g.call(Gemm(left.stored), left, right)[0], sizes)
    scales = [each for each in (left_scale, right_scale and g.transposed(right_scale)) if each is not None]
    if not scales:
        return found
    return g.map(sizes, found.stored, lambda i: tree(Expr.__mul__, [g.element(each, i) for each in (found, *scales)]))


@lowers("matmul", "mm.default", "bmm.default", "mv", "dot")
def matmul(g: Builder, result: Tensor, left: Value, right: Value) -> Value:
    if not (left.elements and right.elements):
        return full(g, result, result.shape, 0)
    _require_multipliable(result, left, right)
    if (attended := written_out_attention(g, left, right)) is not None:
        return attended
    left = g.reshape(left, (1, *left.sizes)) if len(left.sizes) == 1 else left
    right = g.reshape(right, (1, *right.sizes)) if len(right.sizes) == 1 else g.transposed(right)
    return g.reshape(gemm(g, left, right), result.shape)


@lowers("linear")
def linear(g: Builder, result: Tensor, x: Value, weight: Value, bias: Value | None = None) -> Value:
    found = matmul(g, result, x, g.transposed(weight) if len(weight.sizes) == 2 else weight)
    return found if bias is None else elementwise(g, result, add, found, bias)


@lowers("addmm.default", "baddbmm.default", "addmv")
def add_gemm(g: Builder, result: Tensor, x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    def function(added: Expr, found: Expr, weight: Expr, scale: Expr) -> Expr:
        found = found if is_const(scale, 1) else found * scale
        return found if is_const(weight, 0) else found + (added if is_const(weight, 1) else added * weight)

    return elementwise(g, result, function, x, matmul(g, result, a, b), beta, alpha)


# ---- Convolution ----


def _direct_convolution(
    g: Builder, x: Value, weight: Value, window: Window, sizes: Sequence[int], groups: int
) -> Value:
    """A sum written out term by term. Depthwise convolutions have too few terms for the tensor cores."""
    outputs, inputs = weight.sizes[0] // groups, weight.sizes[1]

    def element(index: Index) -> Expr:
        n, channel, y, across = index
        terms = [
            padded_read(
                g, x, (n, channel // outputs * inputs + c, window.source(0, y, u), window.source(1, across, v)), 0
            )
            * g.read(weight, (channel, const(c), const(u), const(v)))
            for c in range(inputs)
            for u in range(window.size[0])
            for v in range(window.size[1])
        ]
        return tree(add, terms)

    return g.map(sizes, x.stored, element)


def _widened(g: Builder, image: Value, taps: Value, window: Window) -> tuple[Value, Value, Window]:
    """The same convolution over a multiple of 32 channels, which bulk copies can fetch.

    If the channels are very few, a whole row of the window is gathered into them, so that little of that is padding.
    """
    channels = image.sizes[3]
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


def _before_doubling(g: Builder, image: Value, window: Window) -> Value | None:
    """The channels-last image of which `image` repeats each pixel 2 x 2 times, if a doubling window would pay."""
    images, height, width, channels = image.sizes
    if window != Window((3, 3), padding=((1, 1), (1, 1))) or height % 2 or width % 2 or channels % 64:
        return None
    if g.machine.is_cpu or images * height * width < 4 * FEWEST_DOUBLED_PIXELS:
        return None
    small = g.view(image, (images, height // 2, width // 2, channels), lambda i: (i[0], i[1] * 2, i[2] * 2, i[3]))
    n, y, x, c = axes(image.sizes)
    return small if g.read(small, (n, y // 2, x // 2, c)) is g.read(image, (n, y, x, c)) else None


def _convolve_doubled(g: Builder, small: Value, taps: Value, window: Window) -> Value:
    """Takes 4/9 of the arithmetic, and never stores the doubled image."""
    (images, height, width, channels), outputs = small.sizes, taps.sizes[0]

    def summed(index: Index) -> Expr:
        down, across, o, u, v, c = index
        places = [(o, u * 2 + down - a, v * 2 + across - b, c) for a in range(2) for b in range(2)]
        return tree(add, [padded_read(g, taps, place, 0) for place in places])

    matrix = g.reshape(g.map((2, 2, outputs, 2, 2, channels), taps.stored, summed), (4, outputs, 4 * channels))
    [found] = g.call(Gemm(small.stored, replace(window, doubling=True)), small, matrix)
    return g.permute(g.reshape(found, (2, 2, images, height, width, outputs)), (2, 3, 0, 4, 1, 5))


def _convolve(g: Builder, x: Value, weight: Value, window: Window, groups: int) -> Value:
    images, outputs = x.sizes[0], weight.sizes[0]
    down, across = (window.positions(axis, x.sizes[axis + 2]) for axis in range(2))
    if groups > 1 and weight.sizes[1] <= 2 and math.prod(weight.sizes[1:]) <= MOST_DIRECT_TERMS:
        return _direct_convolution(g, x, weight, window, (images, outputs, down, across), groups)
    image, taps = g.permute(x, (0, 2, 3, 1)), g.permute(weight, (0, 2, 3, 1))
    if groups == 1 and window == Window((1, 1)):
        found = gemm(g, image, g.reshape(taps, (outputs, x.sizes[1])))
    elif groups == 1 and (small := _before_doubling(g, image, window)) is not None:
        found = _convolve_doubled(g, small, taps, window)
    else:
        if groups == 1 and x.sizes[1] % 16 and not g.machine.is_cpu:
            image, taps, window = _widened(g, image, taps, window)
        matrix = g.reshape(taps, (groups, outputs // groups, math.prod(taps.sizes[1:])))
        found = g.permute(g.call(Gemm(x.stored, window), image, matrix)[0], (1, 0, 2))
    return g.permute(g.reshape(found, (images, down, across, outputs)), (0, 3, 1, 2))


def _spread_out(g: Builder, x: Value, weight: Value, stride: Sequence[int], groups: int) -> tuple[Value, Value]:
    """The operands of the plain convolution that equals a transposed one: zeros between pixels, and flipped taps."""
    inputs, outputs, height, width = weight.sizes[0] // groups, *weight.sizes[1:]

    def pixel(index: Index) -> Expr:
        n, c, y, across = index
        found = g.read(x, (n, c, y // stride[0], across // stride[1]))
        return select(y % stride[0] + across % stride[1] <= ZERO, found, 0.0)

    def tap(index: Index) -> tuple[Expr, ...]:
        o, c, u, v = index
        return o // outputs * inputs + c, o % outputs, height - 1 - u, width - 1 - v

    sizes = (*x.sizes[:2], *((size - 1) * step + 1 for size, step in zip(x.sizes[2:], stride, strict=True)))
    return g.map(sizes, x.stored, pixel), g.view(weight, (outputs * groups, inputs, height, width), tap)


@lowers("convolution")
def convolution(
    g: Builder,
    result: Tensor,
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
    _require_multipliable(result, x, weight)
    rank = len(weight.sizes) - 2
    require(rank <= 2, "it is a convolution over three axes")

    def pair(values: Sequence[int], missing: int) -> tuple[int, int]:
        return values[0] if rank == 2 else missing, values[-1]

    image = g.reshape(x, (math.prod(x.sizes[: -rank - 1]), x.sizes[-rank - 1], *pair(x.sizes[-rank:], 1)))
    weight = g.reshape(weight, (*weight.sizes[:2], *pair(weight.sizes[2:], 1)))
    size, steps, gaps = (weight.sizes[2], weight.sizes[3]), pair(stride, 1), pair(dilation, 1)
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
    result: Tensor,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Value:
    return convolution(g, result, x, weight, bias, stride, padding, dilation, False, (0,), groups)
