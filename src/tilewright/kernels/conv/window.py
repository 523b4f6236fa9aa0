"""A convolution's window, over any number of axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.size import Size, product
from tilewright.kernels.core.launch import Traced


@dataclass(frozen=True)
class Slide:
    """A window along one axis: result `o` reads pixel `o * stride + tap * dilation - before`.

    If it is `transposed`, pixel `i` adds to result `i * stride + tap * dilation - before`. The padding is then cut from
    the result, and a negative one lengthens it.
    """

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    transposed: bool = False

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def phases(self) -> int:
        """Results that lie this far apart read the same taps."""
        return self.stride if self.transposed else 1

    def positions(self, extent: Traced) -> Traced:
        """The result's extent, given the image's."""
        if self.transposed:
            return (extent - 1) * self.stride + self.reach - self.before - self.after
        return (extent + self.before + self.after - self.reach) // self.stride + 1

    def source(self, position: Traced, tap: Traced) -> Traced:
        """The pixel that a result reads for a tap, if the two `meet`."""
        if self.transposed:
            return (position + self.before - tap * self.dilation) // self.stride
        return position * self.stride + tap * self.dilation - self.before

    def meet(self, position: Traced, tap: Traced) -> Traced:
        return self.phases == 1 or (position + self.before - tap * self.dilation) % self.stride < 1

    def taps_of(self, position: int) -> list[int]:
        return [tap for tap in range(self.size) if self.meet(position, tap)]


@dataclass(frozen=True)
class Window:
    """The axes go from outermost to innermost, and so do the digits of a tap's number."""

    axes: tuple[Slide, ...]

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(each.size for each in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def phases(self) -> tuple[int, ...]:
        return tuple(each.phases for each in self.axes)

    @property
    def is_transposed(self) -> bool:
        return any(each.transposed for each in self.axes)

    def positions(self, extents: Sequence[Size]) -> tuple[Size, ...]:
        return tuple(axis.positions(extent) for axis, extent in zip(self.axes, extents, strict=True))

    def pixels(self, image: Sequence[Size]) -> Size:
        """How many pixels come of a channels-last image of that shape."""
        return image[0] * product(self.positions(image[1:-1]))
