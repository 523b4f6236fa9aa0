"""Bitonic sorting networks on a tile of entries in shared memory.

A thread takes 8 entries through three stages of the network in registers, so a tile makes a third as many trips through
shared memory as the network has stages.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilewright.language as T
from tilewright.kernels.core.combiners import assign
from tilewright.kernels.core.device import power_of_two
from tilewright.kernels.core.launch import Params, Traced
from tilewright.kernels.sorting.entries import (
    LARGEST_TILE,
    SMALLEST_TILE,
    Elements,
    Entry,
    Results,
    Scratch,
    fetched,
    precedes,
)

HELD = 8


def _stage(mask: int) -> list[tuple[int, int]]:
    return [(k, k ^ mask) for k in range(HELD) if k < k ^ mask]


_MERGE = [pair for mask in (4, 2, 1) for pair in _stage(mask)]
_SORT = [pair for mask in (1, 3, 1, 7, 2, 1) for pair in _stage(mask)]


@dataclass(frozen=True)
class Tiling:
    """A block takes `width` columns of `rows` rows, and sorts them in runs of `run`. All are powers of two."""

    rows: int
    width: int
    run: int

    @staticmethod
    def of(length: int, run: int) -> "Tiling":
        width = min(max(power_of_two(length), HELD), LARGEST_TILE)
        return Tiling(max(SMALLEST_TILE // width, 1), width, min(max(power_of_two(run), HELD), width))

    @property
    def entries(self) -> int:
        return self.rows * self.width

    @property
    def threads(self) -> int:
        return self.entries // HELD


def _swizzled(position: Traced) -> Traced:
    """Whichever three bits a thread's entries differ in, the lanes of a warp reach different banks."""
    return position ^ (position >> 3 & 31)


class BitonicTile:
    """Holds the first run of every row, then the second of every row, and so on."""

    def __init__(self, tiling: Tiling, words: Sequence[str]) -> None:
        self.tiling = tiling
        self.words = [T.alloc_shared((tiling.entries,), word) for word in words]

    def __getitem__(self, position: Traced) -> Entry:
        return fetched(word[_swizzled(position)] for word in self.words)

    def put(self, position: Traced, entry: Entry) -> None:
        assign(self.words, _swizzled(position), entry)

    @T.macro
    def load(self, params: Params, source: Elements | Scratch, row: Traced, column: Traced) -> None:
        rows, run = self.tiling.rows, self.tiling.run
        for i, j in T.Parallel(rows, self.tiling.width):
            entry = source.load(params, row + i, column + j)
            self.put((j // run * rows + i) * run + j % run, entry)

    @T.macro
    def store(self, params: Params, destination: Scratch | Results, row: Traced, column: Traced) -> None:
        """Stores the first run of each row."""
        for i, j in T.Parallel(self.tiling.rows, self.tiling.run):
            entry = self[i * self.tiling.run + j]
            destination.store(params, row + i, column + j, entry)

    @T.macro
    def sort_runs(self, turn: int = 0) -> None:
        """Sorts every run: backwards if its position has the bit `turn`."""
        run, entries = self.tiling.run, self.tiling.entries
        self._trip(_SORT, 0, turn if run == HELD else HELD, entries)
        for step in T.serial(run.bit_length() - HELD.bit_length()):
            size = 2 * HELD << step
            self.merge(step + HELD.bit_length(), T.if_then_else(size == run, turn, size), entries)

    @T.macro
    def merge(self, bits: Traced, turn: Traced, live: Traced) -> None:
        """Sorts the bitonic sequences of `1 << bits` among the first `live` entries. Repeating a stage is harmless."""
        for trip in T.serial(T.ceildiv(bits, 3)):
            self._trip(_MERGE, T.max(bits - 3 * (trip + 1), 0), turn, live)

    @T.macro
    def _trip(self, network: Sequence[tuple[int, int]], low: Traced, turn: Traced, live: Traced) -> None:
        """Each thread takes the entries that differ in the three bits from `low` up."""
        for thread in T.Parallel(self.tiling.threads):
            if thread * HELD < live:
                first = T.alloc_var("int32", (thread >> low << low + 3) | (thread & (1 << low) - 1))
                is_backwards, start = (first & turn) != 0, _swizzled(first)
                held = [T.alloc_local((HELD,), word.dtype) for word in self.words]
                for k in T.unroll(HELD):
                    assign(held, k, [word[start ^ _swizzled(k << low)] for word in self.words])
                for a, b in network:
                    swaps = precedes([word[b] for word in held], [word[a] for word in held]) != is_backwards
                    for word in held:
                        x, y = word[a], word[b]
                        word[a], word[b] = T.if_then_else(swaps, y, x), T.if_then_else(swaps, x, y)
                for k in T.unroll(HELD):
                    assign(self.words, start ^ _swizzled(k << low), [word[k] for word in held])
