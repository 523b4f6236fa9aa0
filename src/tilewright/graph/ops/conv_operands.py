"""What a convolution's lowering finds out about its operands, and how it rearranges them.

An image is (N, ..., C) and weights are (outputs, ..., inputs of a group), however they lie in memory.
"""

import itertools
import math
from dataclasses import dataclass, replace
from operator import add, mul, sub

from tilewright.backends.cuda.chips import Feature
from tilewright.graph.ir.builder import Builder, replaced
from tilewright.graph.ir.indexing import Index, at, axes, offset, unflatten
from tilewright.graph.ir.nodes import Value
from tilewright.graph.ops.memory_format import channels_last, lies_in_planes
from tilewright.graph.ops.movement import padded_read
from tilewright.ir.expr import ZERO, Binary, Expr, Invariant, Load, Select, const, equal, parts_of, select
from tilewright.ir.simplify import simplify
from tilewright.ir.size import Size, ceil_div, constant, proves, round_up
from tilewright.kernels.conv.window import Slide, Window

FULL_WIDTH = 64  # Channels that fill a GEMM's step. Narrow groups are merged, and taps folded, up to so many.
ALIGNED_BYTES, SECTOR_BYTES, LONGEST_TMA_STRIDE, NARROWEST_PIXEL = 16, 32, 8, 16


def without_padding(g: Builder, x: Value, window: Window) -> tuple[Value, Window]:
    """If `x`, of (N, C, ...), is another tensor with zeros around it, the window takes those for its padding."""
    index, zero = axes(x.sizes), const(0, x.dtype)
    body = g.opened(g.read(x, index))
    if not (isinstance(body, Select) and body.otherwise is zero and isinstance(load := body.then, Load)):
        return x, window
    first, befores, ends = len(index) - len(window.axes), list[Size]([0] * len(index)), list(x.sizes)
    for test in parts_of(body.condition, "and"):
        match test:
            case Binary("<", Invariant(bound), own) if own in index[first:]:
                befores[index.index(own)] = bound + 1
            case Binary("<", own, Invariant(bound)) if own in index[first:]:
                ends[index.index(own)] = bound
    extents = list(map(sub, ends, befores))
    afters = [size - before - extent for size, before, extent in zip(x.sizes, befores, extents, strict=True)]
    if not all(isinstance(each, int) and each >= 0 for each in (*befores, *afters)) or not all(
        proves(each > 0) for each in extents
    ):
        return x, window
    inner = g.map(extents, x.stored, lambda i: at(load, x.sizes, tuple(map(add, i, befores))))
    if simplify(padded_read(g, inner, list(map(sub, index, befores)), 0)) is not body:
        return x, window
    pads = zip(window.axes, befores[first:], afters[first:], strict=True)
    return inner, Window(
        tuple(replace(s, before=s.before + constant(a), after=s.after + constant(b)) for s, a, b in pads)
    )


def without_idle_taps(g: Builder, image: Value, weight: Value, window: Window) -> tuple[Value, Window]:
    """Drops the first taps of the outermost axis if they only ever meet padding, as a causal window's do at the start
    of a video. What is left of the weights is still a view."""
    slide, extent = window.axes[0], image.sizes[1]
    if not isinstance(extent, int):
        return weight, window
    idle = min(ceil_div(slide.before - (slide.positions(extent) - 1) * slide.stride, slide.dilation), slide.size - 1)
    if idle <= 0 or slide.before < idle * slide.dilation:
        return weight, window
    rest = replace(slide, size=slide.size - idle, before=slide.before - idle * slide.dilation)
    kept = g.view(weight, replaced(weight.sizes, 1, rest.size), lambda index: replaced(index, 1, index[1] + idle))
    return kept, Window((rest, *window.axes[1:]))


@dataclass(frozen=True)
class Fold:
    """Moves the taps along a window's last `count` axes into the channels, and pads those to a `width`.

    TMA fetches no pixel that is misaligned, and a very narrow one slowly. So such an image is copied first, and the
    taps fill what would be padding. Windows that do not overlap all fold, into the rows of a plain GEMM.
    """

    window: Window
    channels: int
    count: int
    is_planar: bool

    @staticmethod
    def needed(g: Builder, image: Value, window: Window, groups: int) -> "Fold | None":
        channels, slides = constant(image.sizes[-1]), () if window.is_transposed else window.axes
        is_apart = bool(slides) and all(each.stride >= each.reach for each in slides)
        strides_far = is_apart and any(each.stride > LONGEST_TMA_STRIDE for each in slides)
        unit = SECTOR_BYTES if window.taps > 1 and channels < FULL_WIDTH else ALIGNED_BYTES
        is_misaligned = channels * image.stored.itemsize % unit > 0
        is_narrow = channels < NARROWEST_PIXEL and any(1 < each.size <= FULL_WIDTH // channels for each in slides[-1:])
        if groups > 1 or g.machine.is_cpu or not (is_misaligned or is_narrow or strides_far):
            return None
        widths = itertools.accumulate((each.size for each in reversed(slides)), mul)
        count = len(slides) if is_apart else sum(channels * each <= FULL_WIDTH for each in widths)
        return Fold(window, channels, count, is_apart and lies_in_planes(g, image))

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


def merged_groups(g: Builder, groups: int, inputs: int) -> int:
    """How many groups are taken as one, so that they fill the tensor cores' tiles."""
    width = FULL_WIDTH if g.machine.has(Feature.TMA) else FULL_WIDTH // 4
    counts = [count for count in range(2, width // inputs + 1) if groups % count == 0 and 2 * inputs < FULL_WIDTH]
    return max([1, *counts], key=lambda count: (count * inputs % 8 == 0, count))


def block_diagonal(g: Builder, weight: Value, groups: int, merged: int) -> Value:
    outputs, inputs = weight.sizes[0] // groups, weight.sizes[-1]

    def element(index: Index) -> Expr:
        is_own = equal(index[0] // outputs % merged, index[-1] // inputs)
        return select(is_own, g.read(weight, (*index[:-1], index[-1] % inputs)), 0.0)

    return g.map((*weight.sizes[:-1], merged * inputs), weight.stored, element)


def swapped(g: Builder, weight: Value, groups: int) -> Value:
    """The weights with each group's inputs and outputs exchanged."""
    outputs, *size, inputs = weight.sizes
    rank, grouped = len(size), g.reshape(weight, (groups, outputs // groups, *size, inputs))
    return g.reshape(
        g.permute(grouped, (0, rank + 2, *range(2, rank + 2), 1)), (groups * inputs, *size, outputs // groups)
    )


def pinned_weight(g: Builder, weight: Value) -> Value:
    return channels_last(g, g.reshape(weight, tuple(map(constant, weight.sizes))))
