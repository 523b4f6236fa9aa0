"""Whole reductions in an epilogue: where a tile holds short rows entirely, they are normalised before they are stored.

A *row* is a run of neighbouring columns of N, such as a head or a pixel's channels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tilewright.language as T
from tilewright.kernels.core.access import Digit
from tilewright.kernels.core.combiners import Statistic, assign, named
from tilewright.kernels.core.launch import Params, Traced

ROW_LENGTHS = (32, 64, 96, 128, 192, 256)  # Every kind of wgmma tile can be a multiple of these wide.


@dataclass(frozen=True)
class Rows:
    """What follows an epilogue, on the rows of `length` elements that are its `source` function's values.

    The values of the points of the `statistics`, and of the epilogue that comes with this, are the statistics' fields,
    and then the row's element at each of `columns`. Each of those is a function of the point's own column in the row.
    """

    length: int
    source: Callable[[Any], Traced]
    statistics: tuple[Statistic, ...]
    columns: tuple[Callable[[Traced], Traced], ...]


class RowsOfTile:
    """The rows in `tile`, a fragment at `corner`, while a kernel is traced. `epilogue` is their `Declared` one."""

    def __init__(self, rows: Rows, params: Params, corner: Params, tile: Traced, epilogue: Any) -> None:
        self.rows, self.params, self.corner, self.tile, self.epilogue = rows, params, corner, tile, epilogue
        self.shape, self.starts = (tile.shape[0], rows.length), tuple(range(0, tile.shape[1], rows.length))
        self.results = {start: [each.fragments(tile.shape[:1]) for each in rows.statistics] for start in self.starts}

    def position(self, i: Traced, column: Traced) -> tuple[Traced, ...]:
        return *self.corner[:-2], self.corner[-2] + i, self.corner[-1] + column

    def point(self, start: int, i: Traced, j: Traced, shared: Mapping[int, Traced] | None = None) -> Any:
        """`shared` has the operands that are loaded already."""
        position, shared = self.position(i, start + j), shared or {}
        operands = [
            shared[k] if k in shared else x.load(self.params, position) for k, x in enumerate(self.epilogue.operands)
        ]
        values = [field[i] for result in self.results[start] for field in result]
        values += [self.tile[i, start + column(j)] for column in self.rows.columns]
        return self.epilogue.point(self.params, position, values, operands)

    def _shared_operands(self, i: Traced, j: Traced) -> dict[int, Traced]:
        """Those that are the same for all the rows in one row of the tile."""

        def repeats(digit: Digit) -> bool:
            if digit.part < len(self.corner) - 1:
                return True
            unit, extent = digit.unit, digit.extent
            return isinstance(unit, int) and isinstance(extent, int) and self.rows.length % (unit * extent) == 0

        found = {k: each for k, each in enumerate(self.epilogue.operands) if all(map(repeats, each.digits))}
        return dict(zip(found, named([x.load(self.params, self.position(i, j)) for x in found.values()]), strict=True))

    @T.macro
    def reduce(self) -> None:
        """The statistics are in the order of their rounds."""
        for number, statistic in enumerate(self.rows.statistics):
            for start in self.starts:
                states = statistic.fragments(self.shape)
                for i, j in T.Parallel(*self.shape):
                    assign(states, (i, j), statistic.combiner.start(*statistic.terms(self.point(start, i, j))))
                statistic.combiner.reduce(states, self.results[start][number], 1)

    @T.macro
    def fill(self, fragments: Sequence[Traced], functions: Sequence[Callable[..., Traced]]) -> None:
        """One loop takes all the rows, so that what they share, such as the angles of a rotation, is loaded once."""
        for fragment in fragments:  # This gives them the tile's layout, even if no element reads its own column.
            T.copy(self.tile, fragment)
        for i, j in T.Parallel(*self.shape):
            shared = self._shared_operands(i, j)
            for start in self.starts:
                for fragment, function in zip(fragments, functions, strict=True):
                    fragment[i, start + j] = function(self.point(start, i, j, shared))

    @T.macro
    def store_for_each_row(self, output: Any, function: Callable[..., Traced]) -> None:
        for start in self.starts:
            for i in T.Parallel(self.shape[0]):
                output.store(self.params, self.position(i, start), function(self.point(start, i, 0)))
