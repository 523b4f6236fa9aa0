"""Finds a closed set of schedules with a cost model.

The model prices every candidate at every point of a grid over the sizes that vary. A few candidates are chosen that
between them are nearly the best everywhere, and a table says which to take where. All this depends only on the bounds
of the sizes, so it is done once for a family of calls.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.ir.size import Size, content, lower_bound, round_up, upper_bound
from tilewright.kernels.core.launch import Schedule
from tilewright.kernels.core.schedules import Schedules, Table, table

Numbers: TypeAlias = NDArray[np.float64]

MOST_SCHEDULES = 7
TOLERATED_LOSS = 0.015  # On average over the grid. A set stops growing there, since each schedule is a kernel to build.
CLEAR_GAIN = 1.01  # A table changes to another schedule only to gain this much, which keeps it short.
UNUSUAL_WEIGHT = 0.1
WORST_LOSS = 100.0  # What a schedule counts as losing where it is ruled out.


def columns_of(schedules: Sequence[Any]) -> Any:
    """Has each field of the dataclasses as a column of numbers, which broadcasts against a row of sizes."""
    numbers = np.array([tuple(vars(each).values()) for each in schedules], float)
    return SimpleNamespace(**dict(zip(vars(schedules[0]), numbers.T[:, :, None], strict=True)))


def overlapped(work: Numbers, memory: Numbers) -> Numbers:
    """The time of arithmetic and of memory traffic that mostly hide each other: their 4-norm."""
    return np.sqrt(np.sqrt(np.square(np.square(work)) + np.square(np.square(memory))))


class Scale(NamedTuple):
    """How a kind of size is sampled: at most `per_octave` times as it doubles, up to `top`.

    Costs jump only at multiples of `step`. Values outside `usual` count for less.
    """

    step: int
    per_octave: int
    usual: tuple[int, int]
    top: int


class Axis(NamedTuple):
    """A size that varies from `low` to `high`, in multiples of `unit`."""

    scale: Scale
    low: int
    high: int
    unit: int

    @staticmethod
    def of(size: Size, scale: Scale) -> "Axis":
        """Calls whose sizes have no real limit get the same axis wherever they start, and so the same kernels."""
        unit, low, high = content(size), max(lower_bound(size), 1), upper_bound(size)
        return Axis(scale, low, high, unit) if high < scale.top else Axis(scale, unit, max(scale.top, 4 * unit), unit)

    def points(self, per_octave: float) -> list[int]:
        """The largest value of each class. Those under the scale's step are powers of two."""
        step, parts = self.scale.step, int(min(max(per_octave, 1), self.scale.per_octave))
        base = self.unit if step == 1 else 1
        octaves = range(0, (self.high // base).bit_length(), math.ceil(1 / per_octave))
        ends = {2**octave * (parts + k) // parts * base for octave in octaves for k in range(parts)}
        steps = {round_up(end, step) if end > step else 1 << (end - 1).bit_length() for end in ends if 8 * end >= step}
        return sorted({*(x for each in steps if self.low <= (x := each - each % self.unit) < self.high), self.high})

    def weights(self, points: Sequence[int]) -> Numbers:
        """Each doubling of the size counts the same."""
        ends, (least, most) = np.array([max(self.low - self.unit / 2, points[0] / 2), *points]), self.scale.usual
        return np.diff(np.log(ends)) * np.where((least < ends[1:]) & (ends[:-1] < most), 1, UNUSUAL_WEIGHT)


@dataclass(frozen=True)
class Grid:
    """Some sizes, without their expressions. `varying` has the position and the axis of each that is no constant."""

    constants: tuple[int, ...]
    varying: tuple[tuple[int, int], ...]
    axes: tuple[Axis, ...]
    most_points: int

    @staticmethod
    def of(sizes: Sequence[Size], scales: Sequence[Scale], most_points: int) -> "Grid":
        keys = _keys(sizes)
        constants = tuple(size if isinstance(size, int) else 0 for size in sizes)
        varying = tuple((position, keys.index(size)) for position, size in enumerate(sizes) if size in keys)
        return Grid(constants, varying, tuple(Axis.of(key, scales[sizes.index(key)]) for key in keys), most_points)

    @property
    def points(self) -> list[list[int]]:
        """Along each axis."""
        grids = ([axis.points(32 / 2**halvings) for axis in self.axes] for halvings in count())
        return next(grid for grid in grids if math.prod(map(len, grid)) <= self.most_points)

    @property
    def sizes(self) -> list[Any]:
        """Each size at all the points of the grid, or its one value."""
        sizes, along = list[Any](self.constants), np.meshgrid(*self.points, indexing="ij")
        for position, axis in self.varying:
            sizes[position] = along[axis].ravel().astype(float)
        return sizes

    def best(self, candidates: Sequence[Schedule], cycles: Numbers) -> list[Schedules[Schedule]]:
        """Given `cycles` by candidate and point: the candidates in order if no size varies, and else one closed set.

        Its tables' keys are numbers of axes: see `keyed`.
        """
        if not self.axes:
            return [candidates[k] for k in cycles[:, 0].argsort(kind="stable") if cycles[k, 0] < math.inf]
        points = self.points
        weights = reduce(np.multiply.outer, map(Axis.weights, self.axes, points)).ravel()
        chosen = _cover(np.minimum(cycles / cycles.min(0) - 1, WORST_LOSS), weights / weights.sum())
        by_point = cycles[chosen].T.reshape(*map(len, points), -1)
        return [_tabulated([candidates[k] for k in chosen], by_point.tolist(), points, axis=0)]


def _keys(sizes: Sequence[Size]) -> list[Size]:
    return [size for size in dict.fromkeys(sizes) if not isinstance(size, int)]


def _cover(losses: Numbers, weights: Numbers) -> list[int]:
    """Adds candidates greedily. After each, every earlier one may give way to a better companion of the rest."""

    def best_with(others: Sequence[int]) -> tuple[int, float]:
        means = (np.minimum(losses, losses[others].min(0, initial=WORST_LOSS)) * weights).sum(1).round(9)
        return int(means.argmin()), means.min()

    chosen, loss = list[int](), math.inf
    while loss > TOLERATED_LOSS and len(chosen) < MOST_SCHEDULES:
        found, loss = best_with(chosen)
        chosen.append(found)
        for _ in chosen[1:]:
            found, loss = best_with(chosen[1:])
            chosen = [*chosen[1:], found]
    return sorted(set(chosen))


def _tabulated(schedules: Sequence[Schedule], cycles: Any, points: Sequence[list[int]], axis: int) -> Any:
    if axis + 1 < len(points):
        entries = [_tabulated(schedules, each, points, axis + 1) for each in cycles]
    else:
        entries, pick = [], None
        for each in cycles:
            pick = pick if pick is not None and each[pick] <= CLEAR_GAIN * min(each) else each.index(min(each))
            entries.append(schedules[pick])
    steps = [k for k in range(len(entries) - 1) if entries[k] is not entries[k + 1] and entries[k] != entries[k + 1]]
    kept = tuple(entries[k] for k in (*steps, -1))
    return Table(axis, tuple(points[axis][k] for k in steps), kept) if steps else kept[0]


def keyed(closed_set: Schedules[Schedule], sizes: Sequence[Size]) -> Schedules[Schedule]:
    """The set that was found for the grid of `sizes`, as a table over those."""
    keys = _keys(sizes)

    def over(entry: Any) -> Any:
        if not isinstance(entry, Table):
            return entry
        return table(keys[entry.key], entry.limits, lambda k: over(entry.entries[k]))  # type: ignore[call-overload]

    return over(closed_set)  # type: ignore[no-any-return]
