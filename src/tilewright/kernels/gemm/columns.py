"""Which columns of which B a GEMM's accumulator holds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir.size import (
    Size,
    constant,
    product,
)
from tilewright.kernels.core.launch import Traced

SHORTEST_RUN = 8  # A swizzled tile repeats every 8 rows, so a copy into it starts at a multiple of that.


@dataclass(frozen=True)
class Columns:
    """Along N of the B with number `weight`: from `first` on, the digits of `extents`, each with its stride.

    The last stride is 1. The lower halves of 32 heads of 128 are `extents=(32, 64), strides=(128, 1)`.
    A kernel is built for all but `first` and the first extent.
    """

    weight: int
    first: Size
    extents: tuple[Size, ...]
    strides: tuple[Size, ...] = (1,)

    @property
    def n(self) -> Size:
        return product(self.extents)

    @property
    def span(self) -> Size:
        """How far along B's N they reach, from `first`."""
        return 1 + sum((extent - 1) * stride for extent, stride in zip(self.extents, self.strides, strict=True))

    @property
    def pattern(self) -> "Columns":
        """All that `at` needs in a B that starts at `first`. It has no symbolic size, so a kernel can hold it."""
        return Columns(0, 0, (1, *map(constant, self.extents[1:])), tuple(map(constant, self.strides)))

    def at(self, column: Traced) -> Traced:
        """Where along B's N the accumulator's `column` lies."""
        found = self.first
        for extent, stride in zip(self.extents[:0:-1], self.strides[:0:-1], strict=True):
            found, column = found + column % extent * stride, column // extent
        return found + column * self.strides[0]


Segment: TypeAlias = tuple[Columns, ...]
"""Accumulators of equal extents that line up element by element, and so share an epilogue."""


def longest_run(segments: Iterable[Segment]) -> int:
    """The most columns that one copy can fetch from any aligned start, or 0 if there is no limit."""
    return math.gcd(*(constant(each[0].extents[-1]) for each in segments if len(each[0].extents) > 1))
