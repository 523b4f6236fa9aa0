"""Finds the shared buffers that can be multi-buffered: each filling gets a pipeline stage of its own."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.ir.expr import Buffer
from tilewright.ir.stmt import Block, Copy, Im2col, Parallel, Stmt
from tilewright.ir.visit import jumps_out
from tilewright.passes.machine import GatherRows


@dataclass
class LiveRange:
    """One filling of a buffer, and the later statements of the same block that read it."""

    loads: list[Stmt] = field(default_factory=list)
    readers: list[Stmt] = field(default_factory=list)


def find_live_ranges(block: Block, buffer: Buffer, is_load: Callable[[Stmt], bool]) -> list[LiveRange] | None:
    """How `buffer` is used, if each read sees just one filling, which lets each have its own stage."""
    found: list[LiveRange] = []
    current: LiveRange | None = None
    for stmt in block:
        if buffer in stmt.effects.writes and is_load(stmt):
            if current is None or current.readers:
                found.append(current := LiveRange())
            current.loads.append(stmt)
        elif buffer in stmt.effects.writes:
            inner = [find_live_ranges(each, buffer, is_load) for each in stmt.blocks]
            if not inner or None in inner or isinstance(stmt, Parallel):
                return None
            found += [live for ranges in inner for live in ranges or ()]
            current = None
        elif jumps_out([stmt]):
            if buffer in stmt.effects.reads:
                return None
            current = None
        elif buffer in stmt.effects.reads:
            if current is None:
                return None
            current.readers.append(stmt)
    return found if all(live.readers for live in found) else None


def is_transfer(stmt: Stmt) -> bool:
    """Whether this is a tile operation from global to shared memory."""
    if not isinstance(stmt, Copy | Im2col | GatherRows):
        return False
    return stmt.dst.buffer.scope == "shared" and stmt.inputs[0].scope == "global"
