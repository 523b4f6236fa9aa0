"""Convolutions and their gradients, over one to three axes.

Inside this file, an image is (N, ..., C) and weights are (outputs, ..., inputs of a group), however they lie in memory.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import add, mul

import torch

from tilewright.backends.cuda.chips import Feature
from tilewright.graph.ir.builder import Builder, is_view
from tilewright.graph.ir.indexing import Index, at, axes, dense_strides, offset, slopes, unflatten, variables
from tilewright.graph.ir.nodes import Fake, Map, Reduce, TemplateCall, Value, loads_of, source_of
from tilewright.graph.ops.elementwise import elementwise
from tilewright.graph.ops.matmul import gemm, require_multipliable, summed
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.registry import expect_shape, lowers, require
from tilewright.graph.ops.scalars import tree
from tilewright.ir.expr import ZERO, Expr, all_of, as_expr, const, equal, exprs, select
from tilewright.ir.size import Size, ceil_div, constant, divides, hint, product, round_up
from tilewright.kernels.conv.direct import DirectConv
from tilewright.kernels.conv.patches import PatchColumns, Patches
from tilewright.kernels.conv.window import Slide, Window
from tilewright.kernels.gemm.template import Gemm

MOST_WRITTEN_TERMS = 64
WIDEST_DIRECT_GROUP, MOST_DIRECT_TERMS = 4, 352  # With more terms, a block's weights crowd shared memory.
FULL_WIDTH = 64  # Channels that fill a GEMM's step. Narrow groups are merged, and taps folded, up to so many.
ALIGNED_BYTES, LONGEST_TMA_STRIDE, NARROWEST_PIXEL = 16, 8, 16
SMALLEST_PLANE = 128  # Pixels, for a GEMM to each image.
PLANE_UNIT = 8
SPLIT_TILE, SHORTEST_SPLIT = 128 * 128, 512
MOST_WRITTEN_SPLITS = 8


def _channels_last(g: Builder, x: Value) -> Value:
    return g.permute(x, (0, *range(2, len(x.sizes)), 1))


def _channels_first(g: Builder, x: Value) -> Value:
    return g.permute(x, (0, len(x.sizes) - 1, *range(1, len(x.sizes) - 1)))


def _is_planar(g: Builder, image: Value) -> bool:
    """Whether each channel's pixels will lie together, as in NCHW. A wrong guess costs only time.

    Layouts are chosen later, but each value follows the largest one that it reads, so this walks back along those.
    """
    index = axes(image.sizes)
    pair, body = [*variables(index[1:-1])[-1:], *variables(index[-1:])], g.read(image, index)
    while len(pair) == 2 and (loads := [x for x in loads_of(body) if is_view(x) and x.variables >= set(pair)]):
        load = max(loads, key=lambda each: hint(source_of(each).elements))
        source = source_of(load)
        node = None if source in g.graph.strides else g.definitions.get(source)
        if isinstance(node, Map | Reduce):
            body = at(node.body, node.domain, (*load.indices, *(ZERO for _ in node.domain[len(load.indices) :])))
            continue
        result = node.results.get(source) if isinstance(node, TemplateCall) else None
        strides = g.graph.strides.get(source) or dense_strides(source.sizes, result.order if result else None)
        try:
            pixel, channel = slopes(offset(load.indices, source.sizes, strides), pair)
        except LookupError:
            break
        return pixel < channel
    return False


# ---- Without the tensor cores ----


def _written_out(g: Builder, image: Value, weight: Value, window: Window, groups: int) -> Value:
    """Term by term, for integers, and for the narrowest groups on the CPU."""
    outputs, inputs = weight.sizes[0] // groups, weight.sizes[-1]
    sizes = image.sizes[0], *window.positions(image.sizes[1:-1]), weight.sizes[0]
    # With channels outermost, the terms lie as the weights usually do.
    terms = constant(inputs), *window.size

    def term(index: Index, place: Index) -> Expr:
        (n, *position, output), (c, *tap) = index, place
        each = list(zip(window.axes, position, tap, strict=True))
        pixel = n, *(slide.source(o, t) for slide, o, t in each), output // outputs * inputs + c
        value = padded_read(g, image, pixel, 0)
        meets = all_of(as_expr(slide.meet(o, t)) for slide, o, t in each)
        return select(meets, value, const(0, value.dtype)) * g.read(weight, (output, *tap, c))

    if math.prod(terms) > MOST_WRITTEN_TERMS:
        return summed(g, image, sizes, terms, term)
    places = [exprs(place) for place in itertools.product(*map(range, terms))]
    return g.map(sizes, image.stored, lambda index: tree(add, [term(index, place) for place in places]))


def _direct(g: Builder, image: Value, weight: Value, window: Window) -> Value:
    added = max(2 - len(window.axes), 0)
    template = DirectConv(Window((*[Slide()] * added, *window.axes)), _is_planar(g, image))
    matrix = g.reshape(weight, (weight.sizes[0], window.taps, weight.sizes[-1]))
    [found] = g.call(template, g.reshape(image, (image.sizes[0], *[1] * added, *image.sizes[1:])), matrix)
    return g.reshape(found, (found.sizes[0], *found.sizes[1 + added :]))


# ---- As GEMMs ----


@dataclass(frozen=True)
class _Fold:
    """Moves the taps along a window's last `count` axes into the channels, and pads those to a `width`.

    TMA fetches no pixel that is misaligned, and a very narrow one slowly. So such an image is copied first, and the
    taps fill what would be padding. Windows that do not overlap all fold, into the rows of a plain GEMM.
    """

    window: Window
    channels: int
    count: int
    is_planar: bool

    @staticmethod
    def needed(g: Builder, image: Value, window: Window, groups: int) -> "_Fold | None":
        channels, slides = constant(image.sizes[-1]), () if window.is_transposed else window.axes
        is_apart = bool(slides) and all(each.stride >= each.reach for each in slides)
        strides_far = is_apart and any(each.stride > LONGEST_TMA_STRIDE for each in slides)
        is_misaligned = channels * image.stored.itemsize % ALIGNED_BYTES > 0
        is_narrow = channels < NARROWEST_PIXEL and any(1 < each.size <= FULL_WIDTH // channels for each in slides[-1:])
        if groups > 1 or g.machine.is_cpu or not (is_misaligned or is_narrow or strides_far):
            return None
        widths = itertools.accumulate((each.size for each in reversed(slides)), mul)
        count = len(slides) if is_apart else sum(channels * each <= FULL_WIDTH for each in widths)
        return _Fold(window, channels, count, is_apart and _is_planar(g, image))

    @property
    def kept(self) -> int:
        return len(self.window.axes) - self.count

    @property
    def rest(self) -> Window:
        """The window over the folded image."""
        return Window((*self.window.axes[: self.kept], *[Slide()] * self.count))

    @property
    def _digits(self) -> tuple[int, ...]:
        """Those of a folded channel, in the order that keeps the image's runs whole."""
        taps = self.window.size[self.kept :]
        return (self.channels, *taps) if self.is_planar else (*taps, self.channels)

    @property
    def width(self) -> int:
        found: int = round_up(math.prod(self._digits), 16)
        return found

    def _parts(self, column: Expr) -> tuple[Expr, Index, Expr]:
        """Whether a folded channel is more than padding, its taps and its channel."""
        used = math.prod(self._digits)
        digits = unflatten(column % used, self._digits)
        return column < used, *((digits[1:], digits[0]) if self.is_planar else (digits[:-1], digits[-1]))

    def image(self, g: Builder, image: Value) -> Value:
        split, slides = 1 + self.kept, self.window.axes[self.kept :]

        def element(index: Index) -> Expr:
            is_used, taps, c = self._parts(index[-1])
            pixel = (slide.source(o, t) for slide, o, t in zip(slides, index[split:-1], taps, strict=True))
            return select(is_used, padded_read(g, image, (*index[:split], *pixel, c), 0), 0.0)

        sizes = *image.sizes[:split], *Window(slides).positions(image.sizes[split:-1]), self.width
        return g.map(sizes, image.stored, element)

    def weight(self, g: Builder, weight: Value) -> Value:
        def element(index: Index) -> Expr:
            is_used, taps, c = self._parts(index[-1])
            return select(is_used, g.read(weight, (*index[: 1 + self.kept], *taps, c)), 0.0)

        return g.map((weight.sizes[0], *self.rest.size, self.width), weight.stored, element)

    def unfolded(self, g: Builder, weight: Value) -> Value:
        """The inverse of `weight`."""

        def source(index: Index) -> Index:
            taps, c = index[1 + self.kept : -1], index[-1]
            column = offset((c, *taps) if self.is_planar else (*taps, c), self._digits)
            return *index[: 1 + self.kept], *[ZERO] * self.count, column

        return g.view(weight, (weight.sizes[0], *self.window.size, self.channels), source)


def _merged_groups(g: Builder, groups: int, inputs: int) -> int:
    """How many groups are taken as one, so that they fill the tensor cores' tiles."""
    most = FULL_WIDTH // inputs if g.machine.has(Feature.TMA) else FULL_WIDTH // 4 // inputs
    return max((count for count in range(1, most + 1) if groups % count == 0), default=1)


def _block_diagonal(g: Builder, weight: Value, groups: int, merged: int) -> Value:
    outputs, inputs = weight.sizes[0] // groups, weight.sizes[-1]

    def element(index: Index) -> Expr:
        is_own = equal(index[0] // outputs % merged, index[-1] // inputs)
        return select(is_own, g.read(weight, (*index[:-1], index[-1] % inputs)), 0.0)

    return g.map((*weight.sizes[:-1], merged * inputs), weight.stored, element)


def _is_pointwise(window: Window) -> bool:
    return all(each.size == each.stride == 1 and not (each.before or each.after) for each in window.axes)


def _pointwise(g: Builder, image: Value, matrix: Value, *, may_be_planar: bool = True) -> Value:
    """Each pixel times an (outputs, inputs) matrix. A planar image is the B of a GEMM, with no copy, if TMA can fetch
    its planes."""
    (images, *extents, channels), outputs = image.sizes, matrix.sizes[0]
    pixels, is_planar = product(extents), _is_planar(g, image) and not g.machine.is_cpu
    if is_planar and may_be_planar and divides(PLANE_UNIT, pixels) and hint(pixels) >= SMALLEST_PLANE:
        found = g.transposed(gemm(g, matrix, g.reshape(image, (images, pixels, channels))))
    else:
        found = gemm(g, image, matrix)
    return g.reshape(found, (images, *extents, outputs))


def _apart(g: Builder, image: Value, weight: Value, window: Window) -> Value:
    """A transposed convolution whose windows just tile the result: each pixel makes all of one, in one GEMM."""
    rank, is_planar = len(window.axes), _is_planar(g, image)
    weight = weight if is_planar else g.permute(weight, (*range(1, rank + 1), 0, rank + 1))
    matrix = g.reshape(weight, (product(weight.sizes[:-1]), weight.sizes[-1]))
    found = g.reshape(_pointwise(g, image, matrix, may_be_planar=False), (*image.sizes[:-1], *weight.sizes[:-1]))
    first, channel = (rank + 2, rank + 1) if is_planar else (rank + 1, 2 * rank + 1)
    found = g.permute(found, (0, *(each for k in range(rank) for each in (1 + k, first + k)), channel))
    return g.reshape(found, (image.sizes[0], *window.positions(image.sizes[1:-1]), found.sizes[-1]))


def _by_tap(g: Builder, weight: Value, window: Window, groups: int) -> Value:
    """The B that `Patches` asks for."""
    taps = window.taps if window.is_transposed or g.machine.has(Feature.TMA) else 1
    return g.permute(
        g.reshape(weight, (groups, weight.sizes[0] // groups, taps, product(weight.sizes[1:]) // taps)), (0, 2, 1, 3)
    )


def _implicit(g: Builder, image: Value, weight: Value, window: Window, groups: int) -> Value:
    patches, images, rank = Patches(window), image.sizes[0], len(window.axes)
    [found] = g.call(Gemm(image.stored, patches), image, _by_tap(g, weight, window, groups))
    found = g.reshape(found, (groups, *window.phases, images, *patches.positions(image.sizes), found.sizes[-1]))
    pixels = (each for k in range(rank) for each in (rank + 2 + k, 1 + k))
    found = g.permute(found, (rank + 1, *pixels, 0, 2 * rank + 2))
    whole = (count * phases for count, phases in zip(patches.positions(image.sizes), window.phases, strict=True))
    found = g.reshape(found, (images, *whole, weight.sizes[0]))
    return g.view(found, (images, *window.positions(image.sizes[1:-1]), weight.sizes[0]), tuple)


def convolve(g: Builder, image: Value, weight: Value, window: Window, groups: int = 1) -> Value:
    inputs = constant(weight.sizes[-1])
    terms, is_narrow = window.taps * inputs, groups > 1 and inputs <= WIDEST_DIRECT_GROUP
    if image.dtype.is_integer or (g.machine.is_cpu and is_narrow and inputs <= 2 and terms <= MOST_WRITTEN_TERMS):
        return _written_out(g, image, weight, window, groups)
    if is_narrow and terms <= MOST_DIRECT_TERMS and math.prod(window.phases) <= 16 and not g.machine.is_cpu:
        return _direct(g, image, weight, window)
    # Only a GEMM with a window follows cuDNN's switch for TF32, and not cuBLAS's.
    is_plain = groups == 1 and (image.stored != torch.float32 or g.machine.is_cpu)
    if is_plain and _is_pointwise(window):
        return _pointwise(g, image, g.reshape(weight, (weight.sizes[0], inputs)))
    if is_plain and all(each == Slide(each.stride, each.stride, transposed=True) for each in window.axes):
        return _apart(g, image, weight, window)
    if fold := _Fold.needed(g, image, window, groups):
        return convolve(g, fold.image(g, image), fold.weight(g, weight), fold.rest)
    if not g.machine.is_cpu and (merged := _merged_groups(g, groups, inputs)) > 1:
        weight, groups = _block_diagonal(g, weight, groups, merged), groups // merged
    return _implicit(g, image, weight, window, groups)


def _weight_gradient(g: Builder, image: Value, gradient: Value, window: Window, groups: int) -> Value:
    """Few tiles make up the weights, so the pixels are split to give each SM one. Merged groups cost only time: all
    but the blocks on the diagonal are dropped."""
    if fold := _Fold.needed(g, image, window, groups):
        return fold.unfolded(g, _weight_gradient(g, fold.image(g, image), gradient, fold.rest, 1))
    inputs, outputs = (constant(each.sizes[-1]) // groups for each in (image, gradient))
    merged, pixels = 1 if g.machine.is_cpu else _merged_groups(g, groups, inputs), product(gradient.sizes[:-1])
    wide, n = groups // merged, outputs * merged
    pitch = round_up(inputs * merged, FULL_WIDTH if g.machine.has(Feature.TMA) else 1)
    tiles = wide * ceil_div(window.taps * pitch * n, min(SPLIT_TILE, 192 * n))
    splits = max(min(g.machine.sms // tiles, hint(pixels) // SHORTEST_SPLIT), 1)
    b = g.permute(g.reshape(gradient, (pixels, wide, n)), (1, 2, 0))
    [sums] = g.call(Gemm(image.stored, PatchColumns(window, pitch, splits)), image, b)

    def term(index: Index, split: Index) -> Expr:
        output, *tap, c = index
        row = offset(tap, window.size) * pitch + output // outputs % merged * inputs + c
        return g.read(sums, (split[0] * wide + output // n, row, output % n))

    sizes = outputs * groups, *window.size, inputs
    if splits > MOST_WRITTEN_SPLITS:
        return summed(g, image, sizes, (splits,), term)
    return g.map(sizes, image.stored, lambda index: tree(add, [term(index, exprs([k])) for k in range(splits)]))


# ---- The operators ----


def _window(
    size: Sequence[Size], stride: Sequence[int], padding: Sequence[int] | str, dilation: Sequence[int]
) -> Window:
    """A list of one setting stands for every axis."""
    require(1 <= len(size) <= 3, "its window has more than three axes")
    slides = []
    for axis, taps in enumerate(size):
        slide = Slide(constant(taps), stride[axis % len(stride)], dilation[axis % len(dilation)])
        total = (
            (slide.reach - 1) * (padding == "same") if isinstance(padding, str) else 2 * padding[axis % len(padding)]
        )
        slides.append(replace(slide, before=total // 2, after=total - total // 2))
    return Window(tuple(slides))


def _transposed(window: Window, extents: Sequence[Size], wanted: Sequence[Size]) -> Window:
    """The window transposed, so that it takes an image of those `extents` to the `wanted` ones."""
    slides = [replace(each, after=0, transposed=True) for each in window.axes]
    cuts = (constant(x.positions(a) - b) for x, a, b in zip(slides, extents, wanted, strict=True))
    return Window(tuple(replace(slide, after=cut) for slide, cut in zip(slides, cuts, strict=True)))


def _swapped(g: Builder, weight: Value, groups: int) -> Value:
    """The weights with each group's inputs and outputs exchanged."""
    outputs, *size, inputs = weight.sizes
    rank, grouped = len(size), g.reshape(weight, (groups, outputs // groups, *size, inputs))
    return g.reshape(
        g.permute(grouped, (0, rank + 2, *range(2, rank + 2), 1)), (groups * inputs, *size, outputs // groups)
    )


def _pinned(g: Builder, weight: Value) -> Value:
    return _channels_last(g, g.reshape(weight, tuple(map(constant, weight.sizes))))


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
    weight, rank = _pinned(g, weight), len(weight.sizes) - 2
    window = _window(weight.sizes[1:-1], stride, padding, dilation)
    image = _channels_last(g, g.reshape(x, (product(x.sizes[: -rank - 1]), *x.sizes[-rank - 1 :])))
    if transposed:
        weight, window = _swapped(g, weight, groups), _transposed(window, x.sizes[-rank:], result.shape[-rank:])
    found = g.reshape(_channels_first(g, convolve(g, image, weight, window, groups)), result.shape)
    return found if bias is None else elementwise(g, result, add, found, g.reshape(bias, (*bias.sizes, *(1,) * rank)))


@lowers("conv1d", "conv2d", "conv3d")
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
        require_multipliable(result, gradient, x, weight)
    gradient, image, weight = _channels_last(g, gradient), _channels_last(g, x), _pinned(g, weight)
    window = _window(weight.sizes[1:-1], stride, padding, dilation)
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
            back = _transposed(window, gradient.sizes[1:-1], image.sizes[1:-1])
            found = convolve(g, gradient, _swapped(g, weight, groups), back, groups)
        of_image = _channels_first(g, found)
    if wanted[1]:
        pair = (gradient, image) if transposed else (image, gradient)
        of_weight = _channels_first(g, _weight_gradient(g, *pair, window, groups))
    return of_image, of_weight, of_bias
