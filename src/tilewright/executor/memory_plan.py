"""Packs blocks into one arena, so that those which are never needed together share bytes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tilewright.executor.executable import Block, View

ALIGNMENT = 256
_WINDOW = 64  # Steps. Packing looks no further than this, which keeps its time linear in the length of the graph.


@dataclass(frozen=True)
class Arena:
    offsets: dict[Block, int]
    bytes: int

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty(self.bytes, dtype=torch.uint8, device=device)

    def part(self, storage: Tensor, block: Block) -> Tensor:
        return storage[self.offsets[block] : self.offsets[block] + _size(block)]


def _size(block: Block) -> int:
    return -(-max(int(block.bytes), 1) // ALIGNMENT) * ALIGNMENT


class _Step(Protocol):
    @property
    def views(self) -> list[View]: ...


def lifetimes(steps: Sequence[_Step]) -> dict[Block, range]:
    """The steps from the first that touches each block to the last."""
    lives: dict[Block, range] = {}
    for time, step in enumerate(steps):
        for view in step.views:
            lives[view.block] = range(lives[view.block].start if view.block in lives else time, time + 1)
    return lives


def pack(lives: dict[Block, range], elsewhere: Collection[Block] = ()) -> Arena:
    """Largest first, each block takes the lowest offset that is free throughout its life."""
    placed: dict[int, list[tuple[int, int, int, int]]] = {}
    offsets: dict[Block, int] = {}
    for block in sorted((block for block in lives if block not in elsewhere), key=lambda block: -block.bytes):
        life, size, start = lives[block], _size(block), 0
        windows = range(life.start // _WINDOW, (life.stop - 1) // _WINDOW + 1)
        for low, high, born, dead in sorted({each for window in windows for each in placed.get(window, ())}):
            if born < life.stop and life.start < dead:
                if start + size <= low:
                    break
                start = max(start, high)
        offsets[block] = start
        for window in windows:
            placed.setdefault(window, []).append((start, start + size, life.start, life.stop))
    return Arena(offsets, max((start + _size(block) for block, start in offsets.items()), default=0))
