"""Finds a closed set of schedules with a cost model.

The model prices every candidate at every point of a grid over the sizes that vary. A few candidates are chosen that
between them are nearly the best everywhere, and a table says which to take where. All this depends only on the bounds
of the sizes, so it is done once for a family of calls.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import count
from types import SimpleNamespace
from typing import Any, Concatenate, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.ir.size import Size, constant, content, lower_bound, round_up, upper_bound
from tilewright.kernels.core.launch import Schedule
from tilewright.kernels.core.schedules import Schedules, Table, table

Numbers: TypeAlias = NDArray[np.float64]

CostModel: TypeAlias = Callable[Concatenate[Sequence[Schedule], ...], Numbers]
"""Given schedules and then each size, it gives the cycles by schedule and point."""

SAMPLES, TABLE_POINTS = 160, 1500  # At most, for comparing all the candidates, and then the chosen ones.
MOST_SCHEDULES = 16
LEAST_GAIN = 1.7e-4  # Each schedule is a kernel to build, so it must save this share of a plan's time, on average.
LARGEST_SHARE = 1 / 8  # So that no set grows for gains far below the model's own error.
CLEAR_GAIN = 1.01  # A table changes to another schedule only to gain this much, which keeps it short.
UNUSUAL_WEIGHT = 0.02
CLIFF = 2.0  # A set loses no more than this at any size, however unusual.
WORST_LOSS = 100.0  # What a schedule counts as losing where it is ruled out.


def columns_of(schedules: Sequence[Any]) -> Any:
    """Has each field of the dataclasses as a column of numbers, which broadcasts against a row of sizes."""
    numbers = np.array([tuple(vars(each).values()) for each in schedules], float)
    return SimpleNamespace(**dict(zip(vars(schedules[0]), numbers.T[:, :, None], strict=True)))


def overlapped(work: Numbers, memory: Numbers) -> Numbers:
    """The time of arithmetic and of memory traffic that mostly hide each other: their 4-norm."""
    found: Numbers = np.sqrt(np.sqrt(np.square(np.square(work)) + np.square(np.square(memory))))
    return found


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
        if high < scale.usual[1]:
            return Axis(scale, low, high, unit)
        unit = unit if unit > scale.step else 1
        return Axis(scale, unit, max(scale.top, 4 * unit), unit)

    def points(self, per_octave: float) -> list[int]:
        """The largest value of each class. Those under the scale's step are powers of two."""
        step, parts = self.scale.step, int(min(max(per_octave, 1), self.scale.per_octave))
        base = self.unit if step == 1 else 1
        octaves = range(0, (self.high // base).bit_length(), math.ceil(1 / per_octave))
        ends = {2**octave * (parts + k) // parts * base for octave in octaves for k in range(parts)}
        steps = {round_up(end, step) if end > step else 1 << (end - 1).bit_length() for end in ends if 8 * end >= step}
        return sorted({*(x for each in steps if self.low <= (x := each - each % self.unit) < self.high), self.high})

    def weights(self, points: Sequence[int]) -> Any:
        """Each doubling of the size counts the same."""
        ends, (least, most) = np.array([max(self.low - self.unit / 2, points[0] / 2), *points]), self.scale.usual
        return np.diff(np.log(ends)) * np.where((least < ends[1:]) & (ends[:-1] < most), 1, UNUSUAL_WEIGHT)


@dataclass(frozen=True)
class Grid:
    """Some sizes, without their expressions. `varying` has the position and the axis of each that is no constant.

    The calls of this family take a `share` of their plan's time, as a power of two.
    """

    constants: tuple[int, ...]
    varying: tuple[tuple[int, int], ...]
    axes: tuple[Axis, ...]
    share: float

    @staticmethod
    def of(sizes: Sequence[Size], scales: Sequence[Scale], share: float) -> "Grid":
        keys = _keys(sizes)
        constants = tuple(size if isinstance(size, int) else 0 for size in sizes)
        varying = tuple((position, keys.index(size)) for position, size in enumerate(sizes) if size in keys)
        axes = tuple(Axis.of(key, scales[sizes.index(key)]) for key in keys)
        return Grid(constants, varying, axes, 2.0 ** round(math.log2(min(share, LARGEST_SHARE))) if keys else 1)

    def sizes(self, points: Sequence[Sequence[int]]) -> list[Any]:
        """Each size at all the points of a grid, or its one value."""
        sizes, along = list[Any](self.constants), np.meshgrid(*points, indexing="ij")
        for position, axis in self.varying:
            sizes[position] = along[axis].ravel().astype(float)
        return sizes

    @property
    def samples(self) -> list[Any]:
        """The sizes at which candidates are compared."""
        return self.sizes(_points(self.axes, SAMPLES))

    def best(
        self, candidates: Sequence[Schedule], model: CostModel[Schedule]
    ) -> tuple[list[Schedules[Schedule]], Numbers]:
        """The candidates in order if no size varies, and else one closed set; and the fewest cycles at each sample.

        The keys of its tables are numbers of axes: see `keyed`.
        """
        cycles = model(candidates, *self.sizes(points := _points(self.axes, SAMPLES)))
        least = cycles.min(0)
        if not self.axes:
            return [candidates[k] for k in cycles[:, 0].argsort(kind="stable") if cycles[k, 0] < math.inf], least
        weights = reduce(np.multiply.outer, map(Axis.weights, self.axes, points)).ravel()
        losses = np.minimum(cycles / least - 1, WORST_LOSS)
        chosen = [candidates[k] for k in _cover(losses, weights / weights.sum(), LEAST_GAIN / self.share)]
        # A few schedules are cheap to price, so the table can follow the waves much more closely.
        points = _points(self.axes, TABLE_POINTS)
        by_point = model(chosen, *self.sizes(points)).reshape(-1, *map(len, points))
        return [_tabulated(chosen, by_point, points, axis=0)], least


@lru_cache(maxsize=256)
def _points(axes: tuple[Axis, ...], most: int) -> list[list[int]]:
    """Along each axis, for the finest grid of at `most` so many."""
    grids = ([axis.points(128 / 2**halvings) for axis in axes] for halvings in count())
    return next(grid for grid in grids if math.prod(map(len, grid)) <= most)


def _keys(sizes: Sequence[Size]) -> list[Size]:
    return [size for size in dict.fromkeys(sizes) if not isinstance(size, int)]


def _cover(losses: Numbers, weights: Numbers, least_gain: float) -> list[int]:
    """Adds candidates greedily. After each, every earlier one may give way to a better companion of the rest."""

    def best_with(others: Sequence[int]) -> tuple[int, float]:
        means = (np.minimum(losses, losses[others].min(0, initial=WORST_LOSS)) * weights).sum(1).round(9)
        return int(means.argmin()), means.min()

    chosen, loss = list[int](), math.inf
    while len(chosen) < MOST_SCHEDULES:
        found, lower = best_with(chosen)
        more = [*chosen, found]
        for _ in chosen:
            found, lower = best_with(more[1:])
            more = [*more[1:], found]
        if loss - lower < least_gain:
            break
        chosen, loss = more, lower
    while (cliffs := losses[chosen].min(0) > CLIFF).any():
        chosen.append(int((losses[:, cliffs] <= CLIFF).sum(1).argmax()))
    return sorted(set(chosen))


def _tabulated(schedules: Sequence[Schedule], cycles: Numbers, points: Sequence[list[int]], axis: int) -> Any:
    """`cycles` is by schedule, and then by the axes from this one on."""
    if axis + 1 < len(points):
        entries = [_tabulated(schedules, each, points, axis + 1) for each in cycles.swapaxes(0, 1)]
    else:
        entries, will_do, pick = [], (cycles <= CLEAR_GAIN * cycles.min(0)).tolist(), None
        for point, best in enumerate(cycles.argmin(0).tolist()):
            pick = pick if pick is not None and will_do[pick][point] else best
            entries.append(schedules[pick])
    steps = [k for k in range(len(entries) - 1) if entries[k] is not entries[k + 1] and entries[k] != entries[k + 1]]
    kept = tuple(entries[k] for k in (*steps, -1))
    return Table(axis, tuple(points[axis][k] for k in steps), kept) if steps else kept[0]


def keyed(closed_set: Schedules[Schedule], sizes: Sequence[Size]) -> Schedules[Schedule]:
    """The set that was found for the grid of `sizes`, as a table over those."""
    if not isinstance(closed_set, Table):
        return closed_set
    key, entries = _keys(sizes)[constant(closed_set.key)], closed_set.entries
    return table(key, closed_set.limits, lambda k: keyed(entries[k], sizes))
