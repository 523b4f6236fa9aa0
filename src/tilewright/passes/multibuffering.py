"""Finds the shared buffers whose fillings can each have a version of their own, as pipelines need."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.ir.expr import Buffer
from tilewright.ir.stmt import Block, Copy, Im2col, Parallel, Stmt
from tilewright.ir.visit import jumps_out


@dataclass
class Lease:
    """One filling of a buffer, and the later statements of the same block that read it."""

    loads: list[Stmt] = field(default_factory=list)
    readers: list[Stmt] = field(default_factory=list)


def find_leases(block: Block, buffer: Buffer, is_load: Callable[[Stmt], bool]) -> list[Lease] | None:
    """How `buffer` is used, if each read sees just one filling, which lets fillings have their own versions."""
    found: list[Lease] = []
    current: Lease | None = None
    for stmt in block:
        if buffer in stmt.effects.writes and is_load(stmt):
            if current is None or current.readers:
                found.append(current := Lease())
            current.loads.append(stmt)
        elif buffer in stmt.effects.writes:
            inner = [find_leases(each, buffer, is_load) for each in stmt.blocks]
            if not inner or None in inner or isinstance(stmt, Parallel):
                return None
            found += [lease for leases in inner for lease in leases or ()]
            current = None
        elif jumps_out([stmt]):
            if buffer in stmt.effects.reads:
                return None
            current = None
        elif buffer in stmt.effects.reads:
            if current is None:
                return None
            current.readers.append(stmt)
    return found if all(lease.readers for lease in found) else None


def is_transfer(stmt: Stmt) -> bool:
    """Whether this is a tile operation from global to shared memory."""
    return isinstance(stmt, Copy | Im2col) and stmt.dst.buffer.scope == "shared" and stmt.inputs[0].scope == "global"
