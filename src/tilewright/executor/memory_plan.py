"""Packs blocks into one arena, so that those which are never needed together share bytes.

Packing is too slow to do for each shape. But it also says which blocks lie on which, and those stacks are valid at any
sizes. So another shape only adds up the stacks again.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tilewright.executor.executable import Block, Choice, Size, leaves
from tilewright.ir.expr import Expr, equal, maximum, select

ALIGNMENT = 256
_WINDOW = 64  # Steps. Packing looks no further than this, which keeps its time linear in the length of the graph.
_RESTACKING = 4  # What was best for an arena this many times smaller may no longer be.

_Path: TypeAlias = tuple[tuple[Expr, int], ...]  # The selector and the case of each choice around a step.


@dataclass(frozen=True)
class Arena:
    offsets: dict[Block, int]
    bytes: int


def room_for(size: Size) -> Size:
    """Even an empty block has an address of its own."""
    return ((maximum if isinstance(size, Expr) else max)(size, 1) + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT


def lifetimes(steps: Iterable[Any]) -> dict[Block, range]:
    """The steps from the first that touches each block to the last, as if all cases ran one after another."""
    lives: dict[Block, range] = {}
    for time, step in enumerate(leaves(steps)):
        for view in step.views:
            lives[view.block] = range(lives[view.block].start if view.block in lives else time, time + 1)
    return lives


def needs(steps: Iterable[Any]) -> dict[Block, Size]:
    """The room that each block takes, which is none unless the case that it belongs to is chosen."""
    owners: dict[Block, _Path] = {}

    def visit(case: Iterable[Any], path: _Path) -> None:
        for step in case:
            if isinstance(step, Choice):
                for number, inner in enumerate(step.cases):
                    visit(inner, (*path, (step.selector, number)))
            else:
                for view in step.views:
                    while (owner := owners.setdefault(view.block, path)) != path[: len(owner)]:
                        owners[view.block] = owner[:-1]

    def need(block: Block) -> Size:
        size = room_for(block.bytes)
        for selector, number in reversed(owners[block]):
            size = select(equal(selector, number), size, 0)
        return size

    visit(steps, ())
    return {block: need(block) for block in owners}


class _Timeline:
    """Things with lifetimes."""

    def __init__(self) -> None:
        self._windows: dict[int, list[tuple[Any, int, int]]] = {}

    def _around(self, life: range) -> Iterator[list[tuple[Any, int, int]]]:
        windows = range(life.start // _WINDOW, (life.stop - 1) // _WINDOW + 1)
        return (self._windows.setdefault(window, []) for window in windows)

    def add(self, thing: Any, life: range) -> None:
        for window in self._around(life):
            window.append((thing, life.start, life.stop))

    def during(self, life: range) -> set[Any]:
        start, stop = life.start, life.stop
        return {thing for window in self._around(life) for thing, born, dead in window if born < stop and start < dead}


def pack(lives: Mapping[Block, range], room: Mapping[Block, int]) -> Arena:
    """Largest first, each block of `room` takes the lowest offset that is free throughout its life."""
    placed, offsets = _Timeline(), dict[Block, int]()
    for block in sorted(room, key=lambda block: -room[block]):
        size, start = room[block], 0
        for low, high in sorted(placed.during(lives[block])):
            if start + size <= low:
                break
            start = max(start, high)
        offsets[block] = start
        placed.add((start, start + size), lives[block])
    return Arena(offsets, max((start + room[block] for block, start in offsets.items()), default=0))


class Slot(NamedTuple):
    """It takes `values[size]` bytes, right above the highest of the earlier slots `below`."""

    size: int
    below: tuple[int, ...]


@dataclass(frozen=True)
class Stacking:
    """`homes` has the slot of each block."""

    slots: list[Slot]
    homes: list[int]

    @staticmethod
    def of(lives: Mapping[Block, range], sizes: Mapping[Block, int], values: Sequence[int]) -> "Stacking":
        """`sizes` has where in `values` each block's room is. Blocks that these values do not need go on top."""
        arena = pack(lives, {block: values[size] for block, size in sizes.items() if values[size]})
        numbers, homes, placed = dict[Slot, int](), dict[Block, int](), _Timeline()
        under: list[int] = []  # For each slot, a mask of all that it rests on, however indirectly.
        for block in sorted(sizes, key=lambda block: arena.offsets.get(block, arena.bytes)):
            below, covered = [], 0
            for slot in sorted(placed.during(lives[block]), reverse=True):
                if not covered >> slot & 1:
                    below.append(slot)
                    covered |= under[slot] | 1 << slot
            homes[block] = numbers.setdefault(Slot(sizes[block], tuple(below)), len(numbers))
            under += [covered] * (len(numbers) - len(under))
            placed.add(homes[block], lives[block])
        return Stacking(list(numbers), [homes[block] for block in sizes])

    def at(self, values: Sequence[int]) -> tuple[list[int], int]:
        """The offset of each block, and the bytes of the arena."""
        starts: list[int] = []
        ends: list[int] = []
        for size, below in self.slots:
            start = 0
            for slot in below:
                if ends[slot] > start:
                    start = ends[slot]
            starts.append(start)
            ends.append(start + values[size])
        return [starts[slot] for slot in self.homes], max(ends, default=0)


class MemoryPlan:
    """Stacks the blocks in the way that suits the first shape, and again whenever a far larger one comes.

    Where a block lies changes no result, so this may depend on which shapes came before.
    """

    def __init__(self, lives: Mapping[Block, range], sizes: Mapping[Block, int]) -> None:
        self.lives, self.sizes = lives, sizes
        self._stacking: Stacking | None = None
        self._suits = 0  # The bytes of the largest arena that it is kept for.

    def at(self, values: Sequence[int]) -> tuple[list[int], int]:
        """The offsets of the blocks of `sizes`, in that order, and the bytes of the arena."""
        offsets, size = self._stacking.at(values) if self._stacking else ([], 0)
        if self._stacking is None or size > self._suits:
            stacking = self._stacking = Stacking.of(self.lives, self.sizes, values)
            offsets, better = stacking.at(values)
            self._suits, size = _RESTACKING * max(size, better), better
        return offsets, size
