"""Allocates shared memory. Those whose lifetimes are disjoint share storage."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir.expr import Buffer
from tilewright.ir.stmt import Block, Parallel
from tilewright.ir.visit import is_loop
from tilewright.passes.dataflow import is_dead_between_rounds

Path = tuple[float, ...]  # A statement's place: its index in each enclosing block. Paths sort in program order.
Lifetime = tuple[Path, Path]
START: Path = (-1,)
END: Path = (float("inf"),)


class Need(NamedTuple):
    bytes: int
    alignment: int


@dataclass(frozen=True)
class Packing:
    places: Mapping[Buffer, range]

    @property
    def bytes(self) -> int:
        return max((place.stop for place in self.places.values()), default=0)

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        if a not in self.places or b not in self.places:
            return a is b
        return self.places[a].start < self.places[b].stop and self.places[b].start < self.places[a].stop


def lifetime(block: Block, buffer: Buffer, path: Path = ()) -> Lifetime:
    """From the first use to the last. It spans a loop, unless no iteration of that reads what an earlier one wrote."""
    users = [index for index, stmt in enumerate(block) if buffer in stmt.effects.touches]
    stmt = block[users[0]]
    inner = [(n, each) for n, each in enumerate(stmt.blocks) if any(buffer in s.effects.touches for s in each)]
    if len(users) == 1 and len(inner) == 1 and not isinstance(stmt, Parallel):
        branch, body = inner[0]
        if not is_loop(stmt) or is_dead_between_rounds(body, buffer):
            return lifetime(body, buffer, (*path, users[0], branch))
    return (*path, users[0]), (*path, users[-1], *END)


def pack(
    lifetimes: Mapping[Buffer, Lifetime],
    needs: Mapping[Buffer, Need],
    from_start: Collection[Buffer] = (),
    to_end: Collection[Buffer] = (),
) -> Packing:
    """First fit, the most aligned and largest first. `from_start` and `to_end` lengthen lifetimes."""
    spans = {
        buffer: (START if buffer in from_start else first, END if buffer in to_end else last)
        for buffer, (first, last) in lifetimes.items()
    }
    places: dict[Buffer, range] = {}
    for buffer in sorted(needs, key=lambda each: (-needs[each].alignment, -needs[each].bytes)):
        (first, last), (size, alignment) = spans[buffer], needs[buffer]
        taken = [place for other, place in places.items() if spans[other][0] <= last and first <= spans[other][1]]
        offset = 0
        for place in sorted(taken, key=lambda each: each.start):
            if offset + size > place.start:
                offset = max(offset, -(-place.stop // alignment) * alignment)
        places[buffer] = range(offset, offset + size)
    return Packing(places)
