"""A block's merge sort of rows of entries, in registers and shared memory.

Each thread sorts a few entries with a network. Every level then merges pairs of runs: a thread finds where its share of
the result starts in each by a binary search along the merge path, and merges from there. A 0 stands after each run, so
that no step needs a bounds check.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import ceil_div, round_up
from tilewright.kernels.core.combiners import assign
from tilewright.kernels.core.device import power_of_two
from tilewright.kernels.core.launch import Params, Traced
from tilewright.kernels.sorting.entries import Elements, Entry, Results, Scratch, fetched, in_order, precedes


def network(count: int) -> Iterator[tuple[int, int]]:
    """The comparators of Batcher's odd-even merge sort."""
    for run in (1 << level for level in range((count - 1).bit_length())):
        for gap in (run >> level for level in range(run.bit_length())):
            for start in range(gap % run, count - gap, 2 * gap):
                pairs = ((low, low + gap) for low in range(start, min(start + gap, count - gap)))
                yield from (pair for pair in pairs if pair[0] // (2 * run) == pair[1] // (2 * run))


@dataclass(frozen=True)
class SortTiling:
    """A block sorts `length` columns of `rows` rows. Each row has `lanes` threads, which hold `each` entries."""

    rows: int
    length: int
    lanes: int
    each: int

    @staticmethod
    def of(length: int, most_held: int) -> "SortTiling":
        """An odd number of entries sends neighbouring threads to different banks."""
        each = ceil_div(length, power_of_two(ceil_div(length, most_held))) | 1
        lanes = ceil_div(length, each)
        return SortTiling(max(256 // lanes, 1), length, lanes, each)

    @property
    def threads(self) -> int:
        return int(round_up(self.rows * self.lanes, 32))

    @property
    def levels(self) -> int:
        return (self.lanes - 1).bit_length()

    @property
    def pitch(self) -> int:
        """Of the rows in shared memory, with room for every run's 0."""
        return self.lanes * (self.each + 1) | 1


class MergeSortTile:
    """`held` has each thread's entries. At a `level`, a run is those of `1 << level` threads."""

    def __init__(self, tiling: SortTiling, words: Sequence[str]) -> None:
        self.tiling = tiling
        self.held = [T.alloc_fragment((tiling.rows * tiling.lanes, tiling.each), word) for word in words]
        self.words = [T.alloc_shared((tiling.rows * tiling.pitch,), word) for word in words]

    def __getitem__(self, slot: Traced) -> Entry:
        return fetched(word[slot] for word in self.words)

    def _slot(self, row: Traced, lane: Traced, level: Traced) -> Traced:
        return row * self.tiling.pitch + lane * self.tiling.each + (lane >> level)

    @T.macro
    def load(self, params: Params, source: Elements, first_row: Traced, first_column: Traced) -> None:
        """Entries know their columns, so any thread may take any. Padding is made 1, which comes before a run's 0."""
        tiling = self.tiling
        for thread in T.Parallel(tiling.rows * tiling.lanes):
            row, lane = divmod(thread, tiling.lanes)
            own = [T.alloc_local((tiling.each,), word.dtype) for word in self.words]
            for k in T.unroll(tiling.each):
                column = k * tiling.lanes + lane
                *key, tag = source.load(params, first_row + row, first_column + column, column < tiling.length)
                assign(own, k, [*key, T.max(tag, 1)])
            for a, b in tuple(network(tiling.each)):
                first, second = in_order([word[a] for word in own], [word[b] for word in own])
                assign(own, a, first)
                assign(own, b, second)
            for k in T.unroll(tiling.each):
                assign(self.held, (thread, k), [word[k] for word in own])

    @T.macro
    def sort(self) -> None:
        self._publish(0)
        for level in T.serial(self.tiling.levels):
            self._merge(level)
            self._publish(level + 1)

    @T.macro
    def _publish(self, level: Traced) -> None:
        tiling = self.tiling
        for thread in T.Parallel(tiling.rows * tiling.lanes):
            row, lane = divmod(thread, tiling.lanes)
            start = self._slot(row, lane, level)
            for k in T.unroll(tiling.each):
                assign(self.words, start + k, [word[thread, k] for word in self.held])
            if lane == tiling.lanes - 1 or (lane + 1) >> level != lane >> level:
                assign(self.words, start + tiling.each, [0] * len(self.words))

    @T.macro
    def _merge(self, level: Traced) -> None:
        """The runs start at slots `a` and `b`. If there is no second one, `b` is the first one's 0."""
        tiling = self.tiling
        for thread in T.Parallel(tiling.rows * tiling.lanes):
            row, lane = divmod(thread, tiling.lanes)
            first = lane >> level + 1 << level + 1
            middle, end = T.min(first + (1 << level), tiling.lanes), T.min(first + (2 << level), tiling.lanes)
            in_a, in_b, before = (count * tiling.each for count in (middle - first, end - middle, lane - first))
            a = self._slot(row, first, level)
            b = a + in_a + T.min(in_b, 1)
            low, high = T.alloc_var("int32", T.max(before - in_b, 0)), T.alloc_var("int32", T.min(before, in_a))
            while low < high:
                probe = (low + high) >> 1
                if precedes(self[b + before - 1 - probe], self[a + probe]):
                    high = probe
                else:
                    low = probe + 1
            # The `newest` entry is from slot `here`, and the `waiting` one from the other run's slot `there`.
            here, there = T.alloc_var("int32", a + low), T.alloc_var("int32", b + before - low)
            waiting = [T.alloc_local((1,), word.dtype) for word in self.words]
            assign(waiting, 0, self[there])
            for k in T.unroll(tiling.each):
                newest, other = self[here], fetched(word[0] for word in waiting)
                wins, (taken, left) = precedes(newest, other), in_order(newest, other)
                assign(self.held, (thread, k), taken)
                assign(waiting, 0, left)
                source, stays = T.if_then_else(wins, here, there), T.if_then_else(wins, there, here)
                here, there = source + 1, stays

    @T.macro
    def store(self, params: Params, destination: Scratch | Results, first_row: Traced, first_column: Traced) -> None:
        for i, j in T.Parallel(self.tiling.rows, self.tiling.length):
            entry = [word[i * self.tiling.pitch + j] for word in self.words]
            destination.store(params, first_row + i, first_column + j, entry)
