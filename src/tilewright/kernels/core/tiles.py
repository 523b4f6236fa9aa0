"""Tile bodies, apart from the grids that run them.

A body traces the work of one tile, given the tile's number among its own. It opens no `T.Kernel`, so the tiles of
several bodies can share one launch, and with it one TMA pipeline and one ramp up and down.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tilewright.language as T
from tilewright.kernels.core.launch import Traced


@dataclass(frozen=True)
class Tiles:
    """`body(tile)` is to run for each tile from 0 up to `count`, which `round_robin` needs as a constant."""

    count: int
    body: Callable[[Traced], None]


def total(work: Sequence[Tiles]) -> int:
    return sum(each.count for each in work)


@T.macro
def dispatch(work: Sequence[Tiles], tile: Traced, first: int = 0) -> None:
    """Runs one of all the tiles, found by bisection. The grid counts them, and the compiler may make it persistent."""
    half = len(work) // 2
    if not half:
        work[0].body(tile if isinstance(first, int) and not first else T.max(tile - first, 0))
    elif tile < first + total(work[:half]):
        dispatch(work[:half], tile, first)
    else:
        dispatch(work[half:], tile, first + total(work[:half]))


def first_tile(work: Sequence[Tiles], number: int, block: Traced, blocks: int) -> Traced:
    """Where `round_robin` starts among the tiles of that body."""
    return (block + -total(work[:number]) % blocks) % blocks


@T.macro
def round_robin(work: Sequence[Tiles], block: Traced, blocks: int) -> None:
    """Runs every `blocks`-th of all the tiles, from tile `block` on: the grid is persistent by construction."""
    for number, each in enumerate(work):
        first = first_tile(work, number, block, blocks)
        for lap in T.serial(T.ceildiv(each.count - first, blocks)):
            each.body(first + lap * blocks)
