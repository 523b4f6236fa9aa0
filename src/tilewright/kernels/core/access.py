"""How a kernel addresses a strided tensor.

A kernel counts through a few *parts*, such as a GEMM's batch, M and N. A tensor is handed over as a view whose axes,
taken in order, make up those parts, with stride 0 where it is broadcast. So any reshape, transpose, slice or broadcast
is only a matter of strides. Axes that are contiguous with each other are joined, which leaves most tensors one axis a
part.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

import tilewright.language as T
from tilewright.ir.size import (
    Size,
    maximum,
    product,
    round_up,
)
from tilewright.kernels.core.launch import Params, Signature, SizeParam, Traced, dtype_name, extent_of
from tilewright.kernels.core.view import View


def fetch_tile(source: Traced, tile: Traced, *, is_streamed: bool = True) -> None:
    """What `is_streamed` is read once, and would push out of L2 all that the kernels after it need."""
    T.copy(source, tile, eviction_policy="evict_first" if is_streamed else None)


@dataclass(frozen=True)
class Digit:
    """`position[part] // unit % extent`. A part's leading digit has no `extent`, so that it overflows with the part."""

    part: int
    unit: SizeParam
    extent: SizeParam | None

    def of(self, params: Params, position: Sequence[Traced]) -> Traced:
        digit = position[self.part] // extent_of(params, self.unit)
        return digit if self.extent is None else digit % extent_of(params, self.extent)


@dataclass(frozen=True)
class Access:
    """The parameter at `slot`, indexed by `digits`. It does not depend on the digits in `repeats`.

    `contiguous_part` is the part whose neighbouring positions are neighbours in memory, if any.
    """

    slot: int
    dtype: str
    digits: tuple[Digit, ...]
    repeats: tuple[Digit, ...]
    has_unit_stride: bool
    contiguous_part: int | None

    def index(self, params: Params, position: Sequence[Traced]) -> tuple[Traced, ...]:
        return tuple(digit.of(params, position) for digit in self.digits) or (0,)

    def load(self, params: Params, position: Sequence[Traced]) -> Traced:
        return params[self.slot][self.index(params, position)]

    @T.macro
    def store(self, params: Params, position: Sequence[Traced], value: Traced) -> None:
        if self.is_first(params, position):
            params[self.slot][self.index(params, position)] = value

    def is_first(self, params: Params, position: Sequence[Traced]) -> Traced:
        """Whether no earlier position names the same element."""
        conditions = [digit.of(params, position) == 0 for digit in self.repeats]
        return reduce(and_, conditions) if conditions else True

    def axes_in(self, part: int) -> int:
        return sum(digit.part == part for digit in self.digits)

    def is_box(self, *parts: int) -> bool:
        """Whether a range of each of `parts` is a range of at most one axis, the last of which is contiguous."""
        simple = all(digit.unit == 1 and digit.extent is None for digit in self.digits if digit.part in parts)
        return simple and self.has_unit_stride and self.axes_in(parts[-1]) == 1

    def region(self, params: Params, corner: Sequence[Traced], sizes: dict[int, int]) -> Traced:
        """The slice that starts at `corner` and runs for `sizes[part]` along the last digit of those parts."""
        index = []
        for digit, start in zip(self.digits, self.index(params, corner), strict=True):
            runs = digit.part in sizes and digit.unit == 1
            index.append(slice(start, start + sizes[digit.part]) if runs else start)
        return params[self.slot][tuple(index)]

    def tile_reader(
        self, params: Params, corner: Sequence[Traced], sizes: tuple[int, int], *, staged: bool
    ) -> Callable[[Traced, Traced], Traced]:
        """Reads elements of the tile at `corner` of the last two parts, through shared memory if `staged`."""
        rows, columns = len(corner) - 2, len(corner) - 1
        if not staged:
            return lambda i, j: self.load(params, (*corner[:-2], corner[rows] + i, corner[columns] + j))
        is_matrix = self.axes_in(rows) == 1
        tile = T.alloc_shared(sizes if is_matrix else sizes[1:], self.dtype)
        T.copy(self.region(params, corner, {rows: sizes[0], columns: sizes[1]}), tile)
        return lambda i, j: tile[i, j] if is_matrix else tile[j]


class Space:
    """The axes of `shape`, dealt out to parts of the given `sizes`."""

    def __init__(self, signature: Signature, shape: Sequence[Size], sizes: Sequence[Size]) -> None:
        self.signature, self.shape = signature, tuple(shape)
        self.parts: list[list[int]] = []
        axes = [axis for axis, extent in enumerate(shape) if extent != 1]
        for size in sizes:
            self.parts.append([])
            while self._extent(self.parts[-1]) != size:
                assert axes, f"{shape} does not divide into {sizes}"
                self.parts[-1].append(axes.pop(0))

    def _extent(self, axes: Sequence[int]) -> Size:
        return product(self.shape[axis] for axis in axes)

    def _digit(self, part: int, run: Sequence[int]) -> Digit:
        axes = self.parts[part]
        unit = self.signature.factor(self._extent(axes[axes.index(run[-1]) + 1 :]))
        return Digit(part, unit, None if run[0] == axes[0] else self.signature.factor(self._extent(run)))

    def digit(self, axis: int) -> Digit | None:
        """The index along one axis, or `None` if that is always 0."""
        return next((self._digit(part, [axis]) for part, axes in enumerate(self.parts) if axis in axes), None)

    def access(self, view: View, *, keep: Collection[int] = (), written: bool = False) -> Access:
        """Declares a view of `shape`. The parts in `keep` get an axis even if their size is 1."""
        strides = view.strides
        digits, repeats, extents, steps = [], [], list[Size](), list[Size]()
        for part, axes in enumerate(self.parts):
            if not axes and part in keep:
                digits.append(Digit(part, 1, None))
                extents.append(1)
                steps.append(1 if part == len(self.parts) - 1 else _stride_beyond(view))
            for run in contiguous_runs(axes, self.shape, strides):
                if strides[run[-1]] != 0:
                    digits.append(self._digit(part, run))
                    extents.append(self._extent(run))
                    steps.append(strides[run[-1]])
                elif written:
                    repeats.append(self._digit(part, run))
        slot = self.signature.tensor(view.as_strided(extents or [1], steps or [1]))
        runs = (x.part for x, extent, step in zip(digits, extents, steps, strict=True) if x.unit == step == 1 != extent)
        return Access(slot, dtype_name(view.dtype), tuple(digits), tuple(repeats), steps[-1:] == [1], next(runs, None))


def _stride_beyond(view: View) -> Size:
    spans = (extent * stride for extent, stride in zip(view.shape, view.strides, strict=True))
    found: Size = round_up(maximum(*spans) if view.dim() else 1, 16)
    return found


def contiguous_runs(axes: Sequence[int], shape: Sequence[Size], strides: Sequence[Size]) -> list[list[int]]:
    """`axes` in groups, each of which steps through memory like a single axis."""
    runs: list[list[int]] = []
    for axis in axes:
        if runs and strides[runs[-1][-1]] == strides[axis] * shape[axis]:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def misalignment(view: View) -> Size:
    """It is 0 exactly if every row starts at a multiple of 16 bytes, given that the storage does."""
    steps = [stride for extent, stride in zip(view.shape, view.strides, strict=True) if extent != 1 and stride != 1]
    return sum(step * view.itemsize % 16 for step in (view.offset, *steps))


def is_aligned(view: View) -> bool:
    """Whether it is known to have no `misalignment`."""
    return misalignment(view) == 0
