"""Convolutions as implicit GEMMs: the ways in which `gemm.dense` finds its A in a channels-last image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

import torch

import tilewright.language as T
from tilewright.ir.size import Size, ceil_div, constant
from tilewright.kernels.conv.window import Slide, Window
from tilewright.kernels.core.launch import Params, Signature, SizeParam, Traced, extent_of
from tilewright.kernels.core.template import Operand, Result, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.dense import Matrix, sum_of

Shape = Sequence[Size]


@dataclass(frozen=True)
class Image:
    """The parameter at `slot`, under a `window` that is not transposed. A group has so many `channels`."""

    slot: int
    window: Window
    channels: int

    @staticmethod
    def declare(signature: Signature, view: View, window: Window, groups: int) -> "Image":
        """An axis of extent 1 may have any stride. With that of a longer axis, bulk copies can step along it."""
        strides = list(view.strides)
        for axis in reversed(range(view.dim() - 1)):
            strides[axis] = strides[axis] if view.shape[axis] != 1 else strides[axis + 1] * view.shape[axis + 1]
        slot = signature.tensor(view.as_strided(view.shape, strides), any_batch=True)
        return Image(slot, window, constant(view.shape[-1]) // groups)

    def fetch(self, params: Params, tile: Traced, group: Traced, place: Params, pitch: int) -> None:
        """The tile at `place` of a group's patch matrix, in which each tap has `pitch` columns."""
        axes = self.window.axes
        settings = zip(*((x.size, x.stride, x.dilation, (x.before, x.after)) for x in axes), strict=True)
        T.im2col(params[self.slot], tile, *place, *settings, channels=(group * self.channels, pitch))


# ---- A convolution, and a transposed one ----


def _positions_a_phase(slide: Slide, extent: Size) -> Size:
    found: Size = ceil_div(slide.positions(extent), slide.phases)
    return found


def covering(slide: Slide) -> Slide:
    """The plain window that has all the pixels which any phase of a transposed one reads."""
    if not slide.transposed:
        return slide
    gain = constant(_positions_a_phase(slide, 0))
    pixels = [slide.source(phase, tap) for phase in range(slide.stride) for tap in slide.taps_of(phase)]
    low, high = min(*pixels, 0), max(*pixels, -gain)
    return Slide(high - low + 1, before=-low, after=high + gain)


def _taps_of(slide: Slide, phase: Traced) -> tuple[Traced, int, Traced]:
    """`slide.taps_of`, for a phase that is known only at run time: the first, their distance, and their number."""
    common = math.gcd(slide.phases, slide.dilation)
    period, shifted = slide.phases // common, phase + slide.before
    first = shifted // common * pow(slide.dilation // common, -1, period) % period
    count = slide.size // period if slide.size % period == 0 else T.ceildiv(slide.size - first, period)
    return first, period, count if common == 1 else T.if_then_else(shifted % common < 1, count, 0)


@dataclass(frozen=True)
class Patches:
    """A's rows are the windows of an image. B is (groups, taps, N, channels), and each step stays within one tap.

    Or else B is (groups, 1, N, taps x channels), which wastes no step on padding, but only suits TMA if its tiles
    divide the channels. The batch counts the groups, and within each the phases of a transposed window. A phase is a
    dense convolution with some of the taps, so that no zeros are multiplied. All have the same number of positions.
    Each group stands for so many `merged` ones of the module's, and then its B is block-diagonal.
    """

    window: Window
    is_exact: bool = False
    merged: int = 1

    @property
    def mends(self) -> bool:
        return self.merged > 1

    def positions(self, image: Shape) -> list[Size]:
        """Those of one phase, along each axis."""
        return [_positions_a_phase(*each) for each in zip(self.window.axes, image[1:-1], strict=True)]

    def sizes(self, a: Shape, b: Shape) -> tuple[Size, Size, Size]:
        phases = math.prod(self.window.phases)
        return b[0] * phases, a[0] * math.prod(self.positions(a)), ceil_div(b[1], phases) * b[3]

    def b_needs(self, dtype: torch.dtype) -> Operand:
        """A transposed convolution's weights are N-major, which wgmma takes only in 16 bits."""
        return Operand("matrix" if dtype.itemsize == 2 else "rows", worth_aligning=True)

    def result(self, a: Type, b: Type) -> Result:
        return Result((*self.sizes(a.shape, b.shape)[:2], b.shape[2]), a.dtype, order=(1, 0, 2), epilogue=0)

    def k_unit(self, b: Shape) -> int:
        return constant(b[3])

    def declare(self, signature: Signature, a: View, b: View) -> "DeclaredPatches":
        groups, taps = constant(b.shape[0]), constant(b.shape[1])
        image = Image.declare(signature, a, Window(tuple(map(covering, self.window.axes))), groups)
        return DeclaredPatches(image, self.window, groups, taps != self.window.taps, self.merged, constant(b.shape[2]))


@dataclass(frozen=True)
class DeclaredPatches:
    """If it `joins_taps`, they all lie along B's K. A group has so many `outputs`."""

    image: Image
    window: Window
    groups: int
    joins_taps: bool
    merged: int = 1
    outputs: int = 0
    is_k_major = True

    def tile_shape(self, extent: int, k: int) -> tuple[int, int]:
        return extent, k

    def _phases(self, batch: Traced) -> list[tuple[Slide, Traced]]:
        return list(zip(self.window.axes, T.index_to_coordinates(batch, self.window.phases), strict=True))

    def _group(self, batch: Traced) -> Traced:
        return batch // math.prod(self.window.phases) if self.groups > 1 else 0

    def _tap(self, batch: Traced, number: Traced) -> tuple[Traced, Traced]:
        """One of a phase's taps, as the image's window numbers it and as B does."""
        if not self.window.is_transposed:
            return number, number
        in_image, in_b, phases = 0, 0, self._phases(batch)
        counts = [T.max(_taps_of(*each)[2], 1) for each in phases]
        digits = T.index_to_coordinates(number, counts)
        for (slide, phase), cover, digit in zip(phases, self.image.window.axes, digits, strict=True):
            first, period, _ = _taps_of(slide, phase)
            tap = first + digit * period
            in_image, in_b = in_image * cover.size + slide.source(phase, tap) + cover.before, in_b * slide.size + tap
        return in_image, in_b

    def steps(self, params: Params, batch: Traced, tile_k: int) -> Traced:
        if self.joins_taps:
            return ceil_div(self.window.taps * self.image.channels, tile_k)
        return math.prod(_taps_of(*each)[2] for each in self._phases(batch)) * ceil_div(self.image.channels, tile_k)

    def fetch(self, params: Params, tile: Traced, batch: Traced, number: Traced, step: Traced) -> None:
        pitch, tile_k = self.image.channels, tile.shape[1]
        if not self.joins_taps:
            chunks = ceil_div(pitch, tile_k)
            pitch, step = chunks * tile_k, self._tap(batch, step // chunks)[0] * chunks + step % chunks
        self.image.fetch(params, tile, self._group(batch), (number, step), pitch)

    def in_b(self, params: Params, batch: Traced, step: Traced, tile_k: int) -> tuple[Traced, Traced]:
        if self.joins_taps:
            return batch, step
        chunks = ceil_div(self.image.channels, tile_k)
        return self._group(batch) * self.window.taps + self._tap(batch, step // chunks)[1], step % chunks

    @T.macro
    def mend(self, params: Params, b: Matrix, total: Traced, corner: Params, transposed: bool = False) -> None:
        """An infinity or a NaN times a block-diagonal B's zeros gives NaNs to the neighbouring groups too. So a tile
        that has one is computed again, term by term."""
        if self.merged > 1 and T.isnan(sum_of(total)):
            T.clear(total)
            for k in T.serial(self.window.taps * self.image.channels // self.merged):
                for i, j in T.Parallel(*total.shape):
                    m, n = (j, i) if transposed else (i, j)
                    total[i, j] += self._term(params, b, (corner[0], corner[1] + m, corner[2] + n), k, total.dtype)

    def _term(self, params: Params, b: Matrix, place: Params, k: Traced, dtype: str) -> Traced:
        """The `k`-th product of the result at `place`, among those of its own group of the module's."""
        (batch, m, n), image, channels = place, params[self.image.slot], self.image.channels
        tap, c = divmod(k, channels // self.merged)
        c, group = c + n // (self.outputs // self.merged) * (channels // self.merged), self._group(batch)
        pairs = zip(self.window.axes, image.shape[1:-1], strict=True)
        counts = [T.max(T.ceildiv(slide.positions(extent), slide.phases), 1) for slide, extent in pairs]
        positions, taps = T.index_to_coordinates(m, counts), T.index_to_coordinates(tap, self.window.size)
        each = [
            (x, p * x.phases + phase, t) for (x, phase), p, t in zip(self._phases(batch), positions, taps, strict=True)
        ]
        pixel = image[m // math.prod(counts), *(slide.source(o, t) for slide, o, t in each), group * channels + c]
        b_batch, b_k = (group, tap * channels + c) if self.joins_taps else (group * self.window.taps + tap, c)
        weight = b.access.load(params, (b_batch, n, b_k) if b.is_k_major else (b_batch, b_k, n))
        meets = reduce(and_, (slide.meet(o, t) for slide, o, t in each))
        return T.if_then_else(meets, T.cast(pixel, dtype) * T.cast(weight, dtype), 0)


# ---- The gradient of the weights ----


@dataclass(frozen=True)
class PatchColumns:
    """A is the patch matrix transposed: M runs through the taps, `pitch` channels each, and K through the pixels.

    B is the result's gradient, (groups, N, pixels). The batch counts `splits` equal ranges of the pixels, and within
    each the groups. The result has their sums in float32, which the caller adds up in a fixed order.
    """

    window: Window
    pitch: int
    splits: int
    is_exact = mends = False

    def sizes(self, a: Shape, b: Shape) -> tuple[Size, Size, Size]:
        return self.splits * b[0], self.window.taps * self.pitch, ceil_div(b[2], self.splits)

    def b_needs(self, dtype: torch.dtype) -> Operand:
        return Operand("matrix", worth_aligning=True)

    def result(self, a: Type, b: Type) -> Result:
        wide = torch.promote_types(a.dtype, torch.float32)
        return Result((*self.sizes(a.shape, b.shape)[:2], b.shape[1]), wide, order=(0, 2, 1), epilogue=0)

    def k_unit(self, b: Shape) -> int:
        return 0

    def declare(self, signature: Signature, a: View, b: View) -> "DeclaredColumns":
        groups, length = constant(b.shape[0]), signature.size(self.sizes(a.shape, b.shape)[2])
        return DeclaredColumns(Image.declare(signature, a, self.window, groups), self.pitch, groups, length)


@dataclass(frozen=True)
class DeclaredColumns:
    """A split has `length` pixels, rounded up to whole steps."""

    image: Image
    pitch: int
    groups: int
    length: SizeParam
    is_k_major = False

    def tile_shape(self, extent: int, k: int) -> tuple[int, int]:
        return k, extent

    def steps(self, params: Params, batch: Traced, tile_k: int) -> Traced:
        return T.ceildiv(extent_of(params, self.length), tile_k)

    def fetch(self, params: Params, tile: Traced, batch: Traced, number: Traced, step: Traced) -> None:
        group, step = self.in_b(params, batch, step, tile.shape[0])
        self.image.fetch(params, tile, group, (step, number), self.pitch)

    def in_b(self, params: Params, batch: Traced, step: Traced, tile_k: int) -> tuple[Traced, Traced]:
        return batch % self.groups, batch // self.groups * self.steps(params, batch, tile_k) + step

    def mend(self, params: Params, b: Matrix, total: Traced, corner: Params, transposed: bool = False) -> None:
        """Each sum is of one channel and one output, so none spoils another."""
