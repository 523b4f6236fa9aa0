"""Calls that pass one tensor for two parameters, of which the kernel writes at least one.

Schedules take tensors to be distinct, so such a call gets a variant in which the two are one buffer. That is only right
if no block or parallel iteration then touches what another writes, which `alias_obstacle` looks for.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.loops import as_loop, without_pipelining
from tilewright.ir.program import Kernel, Program
from tilewright.ir.simplify import Bounds, Linear, bounds, linear, simplify
from tilewright.ir.stmt import Atomic, Block, Copy, Fill, For, Im2col, Parallel, Stmt, Store
from tilewright.ir.visit import loads_in, relocate, rewrite, substitute, walk

Indices = tuple[Expr, ...]


def alias_number(program: Program, first: int, second: int) -> int:
    """Stands for two aliased arguments in a set of irregular ones. It lies past all the arguments' own positions."""
    return len(program.arguments) * (1 + min(first, second)) + max(first, second)


def merge_aliases(program: Program, irregular: frozenset[int]) -> Program:
    """The program for a call with the aliases that `irregular` names. It takes the same arguments."""
    count, kernels = len(program.arguments), program.kernels
    for number in sorted(number for number in irregular if number >= count):
        kept, merged = program.arguments[number // count - 1], program.arguments[number % count]
        assert isinstance(kept, Buffer) and isinstance(merged, Buffer)
        kernels = tuple(_merged(kernel, kept, merged) for kernel in kernels)
    return program if kernels is program.kernels else replace(program, kernels=kernels)


def _merged(kernel: Kernel, kept: Buffer, merged: Buffer) -> Kernel:
    if kept.dtype != merged.dtype:
        return replace(kernel, body=without_pipelining(kernel.body), constants=(), may_overlap=True)
    constants = tuple(tensor for tensor in kernel.constants if tensor not in (kept, merged))
    return replace(kernel, body=relocate(kernel.body, merged, kept), constants=constants)


def _accesses(block: Sequence[Stmt], tensors: Sequence[Buffer]) -> tuple[list[Indices], list[Indices]]:
    """Where the block reads the tensors, and where it writes them."""
    stores = (stmt for stmt in walk(block) if isinstance(stmt, Store | Atomic))
    return (
        [tuple(map(simplify, load.indices)) for load in loads_in(block) if load.buffer in tensors],
        [tuple(map(simplify, store.indices)) for store in stores if store.buffer in tensors],
    )


def _footprints(accesses: Sequence[Indices], alike: Mapping[Var, Var]) -> Iterator[list[tuple[Linear, Bounds]]]:
    """Along each axis: where the block's part lies, and the range around that which its loops cover."""

    def along(index: Expr) -> tuple[Linear, Bounds]:
        form = linear(index)
        inner = {atom: c for atom, c in form.terms.items() if atom.variables <= alike.keys() and not atom.buffers}
        outer = {substitute(atom, alike): c for atom, c in form.terms.items() if atom not in inner}
        return Linear(outer), Linear(inner, form.constant).bounds

    return ([along(index) for index in indices] for indices in accesses)


def _blocks_keep_apart(kernel: Kernel, body: Block, tensors: Sequence[Buffer]) -> bool:
    """Whether a block touches no more of either tensor than it writes of each, which no other block writes."""
    counters = [kernel.thread, *(var for stmt in walk(body) if isinstance(stmt, For | Parallel) for var in stmt.binds)]
    by_range = {(var.high, var.dtype): var for var in counters}
    alike = {var: by_range[var.high, var.dtype] for var in counters}  # Two loops of one length cover the same.
    touched = list(_footprints([each for part in _accesses(body, tensors) for each in part], alike))
    for tensor in tensors:
        written = list(_footprints(_accesses(body, [tensor])[1], alike))
        for footprint in touched if written else ():
            for axis, (place, (low, high)) in enumerate(footprint):
                ends = [end for each in written if each[axis][0] == place for end in each[axis][1]]
                if not ends or low < min(ends) or high > max(ends):
                    return False
    return True


def alias_obstacle(program: Program, *tensors: Buffer) -> str | None:
    """Why two tensors of one shape cannot be the same one, if that may be so."""
    for kernel in program.kernels:
        if not all(tensor in kernel.buffers for tensor in tensors):
            continue
        body = rewrite(kernel.body, lambda stmt: as_loop(stmt) if isinstance(stmt, Copy | Fill | Im2col) else stmt)
        for loop in walk(body):
            if isinstance(loop, Parallel) and loop.effects.touches.issuperset(tensors):
                reads, writes = _accesses([loop], tensors)
                if writes and not set(reads) <= set(writes):
                    return "one iteration of a parallel loop or a copy may read what another writes"
        if any(bounds(extent)[1] > 1 for extent in kernel.grid) and not _blocks_keep_apart(kernel, body, tensors):
            return "one block may touch what another writes"
    return None
