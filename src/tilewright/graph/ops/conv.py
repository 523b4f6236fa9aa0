"""Convolutions over one to three axes. `conv_operands.py` says what shapes their operands have in here."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from operator import add

import torch

from tilewright.backends.cuda.chips import Feature
from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index, offset, unflatten
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.conv_operands import (
    Fold,
    block_diagonal,
    merged_groups,
    pinned_weight,
    swapped,
    without_idle_taps,
    without_padding,
)
from tilewright.graph.ops.elementwise import elementwise
from tilewright.graph.ops.matmul import gemm, require_multipliable, summed
from tilewright.graph.ops.memory_format import channels_first, channels_last, lies_in_planes
from tilewright.graph.ops.movement import padded_read
from tilewright.graph.ops.registry import lowers, require
from tilewright.graph.ops.scalars import tree
from tilewright.ir.expr import Expr, all_of, as_expr, const, exprs, select
from tilewright.ir.size import Size, constant, divides, hint, product
from tilewright.kernels.conv.direct import DirectConv
from tilewright.kernels.conv.direct_heuristics import suits_direct
from tilewright.kernels.conv.patches import Patches
from tilewright.kernels.conv.stem import StemConv
from tilewright.kernels.conv.template import Convolution
from tilewright.kernels.conv.window import Slide, Window

MOST_WRITTEN_TERMS = 64
SMALLEST_PLANE = 128  # Pixels, for a GEMM to each image.
MOST_STEM_TERMS = 192
MOST_EXACT_TERMS = 128  # For each element that is read or written.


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
    template = DirectConv(Window((*[Slide()] * added, *window.axes)), lies_in_planes(g, image))
    matrix = g.reshape(weight, (weight.sizes[0], window.taps, weight.sizes[-1]))
    [found] = g.call(template, g.reshape(image, (image.sizes[0], *[1] * added, *image.sizes[1:])), matrix)
    return g.reshape(found, (found.sizes[0], *found.sizes[1 + added :]))


# ---- As GEMMs ----


def _is_pointwise(window: Window) -> bool:
    return all(each.size == each.stride == 1 and not (each.before or each.after) for each in window.axes)


def _pointwise(g: Builder, image: Value, matrix: Value, keeps_planes: bool) -> Value:
    """Each pixel times an (outputs, inputs) matrix. A planar image is the B of a GEMM, with no copy, if TMA can fetch
    its planes."""
    (images, *extents, channels), outputs = image.sizes, matrix.sizes[0]
    pixels, is_planar = product(extents), lies_in_planes(g, image)
    if is_planar and keeps_planes and divides(8, pixels) and hint(pixels) >= SMALLEST_PLANE:
        found = g.transposed(gemm(g, matrix, g.reshape(image, (images, pixels, channels))))
    else:
        found = gemm(g, image, matrix)
    return g.reshape(found, (images, *extents, outputs))


def _subsampled(g: Builder, image: Value, window: Window) -> Value:
    """The pixels that a window of one tap reads. Only those then need a copy."""
    sizes = image.sizes[0], *window.positions(image.sizes[1:-1]), image.sizes[-1]
    return g.view(image, sizes, lambda i: (i[0], *map(Slide.source, window.axes, i[1:-1], itertools.repeat(0)), i[-1]))


def _run_of(slide: Slide) -> int:
    """How many neighbouring results of a transposed window read the same pixels."""
    return math.gcd(slide.phases, slide.size, slide.before, slide.after) if slide.dilation == 1 else 1


def _by_runs(g: Builder, image: Value, weight: Value, window: Window) -> Value:
    """A run of results that read the same pixels is one result with more channels. If the windows just tile the result,
    that leaves a plain GEMM."""
    runs, is_planar = list(map(_run_of, window.axes)), lies_in_planes(g, image)
    is_planar &= runs[-1] == window.phases[-1]
    pairs = list(zip(window.axes, runs, strict=True))
    coarse = Window(
        tuple(Slide(x.size // n, x.stride // n, x.dilation, x.before // n, x.after // n, True) for x, n in pairs)
    )
    digits = (weight.sizes[0], *runs) if is_planar else (*runs, weight.sizes[0])

    def tap(index: Index) -> Index:
        own = unflatten(index[0], digits)
        output, *within = own if is_planar else (own[-1], *own[:-1])
        return output, *(t * n + r for t, n, r in zip(index[1:-1], runs, within, strict=True)), index[-1]

    def result(index: Index) -> Index:
        pixel, within = zip(*((o // n, o % n) for o, n in zip(index[1:-1], runs, strict=True)), strict=True)
        return index[0], *pixel, offset((index[-1], *within) if is_planar else (*within, index[-1]), digits)

    wide = g.view(weight, (product(digits), *coarse.size, weight.sizes[-1]), tap)
    found = convolve(g, image, wide, coarse, keeps_planes=False)
    return g.view(found, (image.sizes[0], *window.positions(image.sizes[1:-1]), weight.sizes[0]), result)


def _spread_out(g: Builder, image: Value, weight: Value, window: Window, groups: int) -> Value:
    """With one tap, most results of a transposed window are zeros, which their reader can make for itself."""
    found = convolve(g, image, weight, Window((Slide(),) * len(window.axes)), groups)

    def element(index: Index) -> Expr:
        each = list(zip(window.axes, index[1:-1], strict=True))
        value = padded_read(g, found, (index[0], *(slide.source(o, 0) for slide, o in each), index[-1]), 0)
        return select(all_of(as_expr(slide.meet(o, 0)) for slide, o in each), value, const(0, value.dtype))

    return g.map((image.sizes[0], *window.positions(image.sizes[1:-1]), weight.sizes[0]), image.stored, element)


def _by_tap(g: Builder, weight: Value, window: Window, groups: int) -> Value:
    """The B that `Patches` asks for."""
    taps = window.taps if window.is_transposed or g.machine.has(Feature.TMA) else 1
    return g.permute(
        g.reshape(weight, (groups, weight.sizes[0] // groups, taps, product(weight.sizes[1:]) // taps)), (0, 2, 1, 3)
    )


def _stays_exact(g: Builder, image: Value, weight: Value, window: Window) -> bool:
    """Where arithmetic costs less than a change of format, cuDNN often does NCHW by FMAs, though TF32 is allowed.
    We are never less accurate than that."""
    moved = constant(image.sizes[-1]) + constant(weight.sizes[0]) * math.prod(window.phases)
    is_light = constant(weight.elements) <= MOST_EXACT_TERMS * moved
    return image.stored == torch.float32 and is_light and lies_in_planes(g, image)


def _implicit(g: Builder, image: Value, weight: Value, window: Window, groups: int, merged: int = 1) -> Value:
    patches = Patches(window, _stays_exact(g, image, weight, window), merged)
    images, rank = image.sizes[0], len(window.axes)
    [found] = g.call(Convolution(image.stored, patches), image, _by_tap(g, weight, window, groups))
    found = g.reshape(found, (groups, *window.phases, images, *patches.positions(image.sizes), found.sizes[-1]))
    pixels = (each for k in range(rank) for each in (rank + 2 + k, 1 + k))
    found = g.permute(found, (rank + 1, *pixels, 0, 2 * rank + 2))
    whole = (count * phases for count, phases in zip(patches.positions(image.sizes), window.phases, strict=True))
    found = g.reshape(found, (images, *whole, weight.sizes[0]))
    return g.view(found, (images, *window.positions(image.sizes[1:-1]), weight.sizes[0]), tuple)


def convolve(
    g: Builder, image: Value, weight: Value, window: Window, groups: int = 1, *, keeps_planes: bool = True
) -> Value:
    inputs = constant(weight.sizes[-1])
    terms, is_cpu = window.taps * inputs, g.machine.is_cpu
    if image.dtype.is_integer or (is_cpu and groups > 1 and inputs <= 2 and terms <= MOST_WRITTEN_TERMS):
        return _written_out(g, image, weight, window, groups)
    if suits_direct(window, groups, inputs, image.stored, g.machine):
        return _direct(g, image, weight, window)
    is_stem = groups == 1 and inputs < 16 and inputs != 8 and 1 < terms <= MOST_STEM_TERMS
    if is_stem and image.stored.itemsize == 2 and not (window.is_transposed or is_cpu):
        [found] = g.call(StemConv(window), image, g.reshape(weight, (weight.sizes[0], window.taps, inputs)))
        return g.reshape(found, (image.sizes[0], *window.positions(image.sizes[1:-1]), weight.sizes[0]))
    # Only a GEMM with a window follows cuDNN's switch for TF32, and not cuBLAS's.
    is_exact = _stays_exact(g, image, weight, window) and not g.machine.allows_tf32()
    is_plain = groups == 1 and (image.stored != torch.float32 or is_cpu or is_exact)
    if is_plain and _is_pointwise(window):
        return _pointwise(g, image, g.reshape(weight, (weight.sizes[0], inputs)), keeps_planes)
    if is_plain and all(x == Slide(stride=x.stride) for x in window.axes) and lies_in_planes(g, image):
        return convolve(
            g, _subsampled(g, image, window), weight, Window((Slide(),) * len(window.axes)), keeps_planes=False
        )
    if window.is_transposed and window.taps == 1 and not _is_pointwise(window):
        return _spread_out(g, image, weight, window, groups)
    if groups == 1 and max(map(_run_of, window.axes)) > 1:
        return _by_runs(g, image, weight, window)
    if fold := Fold.needed(g, image, window, groups):
        return convolve(g, fold.image(g, image), fold.weight(g, weight), fold.rest)
    if not is_cpu and (merged := merged_groups(g, groups, inputs)) > 1:
        return _implicit(g, image, block_diagonal(g, weight, groups, merged), window, groups // merged, merged)
    return _implicit(g, image, weight, window, groups)


# ---- The operators ----


def window_of(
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


def transposed_window(window: Window, extents: Sequence[Size], wanted: Sequence[Size]) -> Window:
    """The window transposed, so that it takes an image of those `extents` to the `wanted` ones."""
    slides = [replace(each, after=0, transposed=True) for each in window.axes]
    cuts = (constant(x.positions(a) - b) for x, a, b in zip(slides, extents, wanted, strict=True))
    return Window(tuple(replace(slide, after=cut) for slide, cut in zip(slides, cuts, strict=True)))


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
    require_multipliable(result, x, weight, takes_float64=True)
    weight, rank = pinned_weight(g, weight), len(weight.sizes) - 2
    window = window_of(weight.sizes[1:-1], stride, padding, dilation)
    x, window = (x, window) if transposed else without_padding(g, x, window)
    image = channels_last(g, g.reshape(x, (product(x.sizes[: -rank - 1]), *x.sizes[-rank - 1 :])))
    if transposed:
        weight, window = swapped(g, weight, groups), transposed_window(window, x.sizes[-rank:], result.shape[-rank:])
    else:
        weight, window = without_idle_taps(g, image, weight, window)
    found = g.reshape(channels_first(g, convolve(g, image, weight, window, groups)), result.shape)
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
