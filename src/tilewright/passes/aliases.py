"""Calls that pass one tensor for two parameters, of which the kernel writes at least one.

Schedules take tensors to be distinct, so such a call gets a variant in which the two are one buffer. That is only right
if no block or parallel iteration then touches what another writes, which `alias_obstacle` looks for.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir.expr import Buffer, Expr, Load
from tilewright.ir.loops import as_loop, without_pipelining
from tilewright.ir.program import Kernel, Program
from tilewright.ir.simplify import Linear, bounds, divisor, linear, simplify
from tilewright.ir.stmt import Atomic, Block, Copy, Fill, For, If, Im2col, Parallel, Stmt, Store
from tilewright.ir.visit import accesses_of, loads_in, relocate, rewrite, substitute, walk, with_ancestors
from tilewright.passes.dataflow import derived_from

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


def _accesses(block: Sequence[Stmt], tensors: Sequence[Buffer]) -> tuple[set[Indices], set[Indices]]:
    """Where the block reads the tensors, and where it writes them."""
    stores = (stmt for stmt in walk(block) if isinstance(stmt, Store | Atomic))
    return (
        {tuple(map(simplify, load.indices)) for load in loads_in(block) if load.buffer in tensors},
        {tuple(map(simplify, store.indices)) for store in stores if store.buffer in tensors},
    )


class _Footprint(NamedTuple):
    """An access under `conditions`. Along each axis, the block's `corner` is added to what its loops `cover`."""

    tensor: Buffer
    kind: type
    corner: list[Linear]
    cover: list[Linear]
    conditions: frozenset[Expr]


def _footprints(kernel: Kernel, body: Block, tensors: Sequence[Buffer]) -> Iterator[_Footprint]:
    counters = [kernel.thread, *(var for stmt in walk(body) if isinstance(stmt, For | Parallel) for var in stmt.binds)]
    by_range = {(var.high, var.dtype): var for var in counters}
    alike = {var: by_range[var.high, var.dtype] for var in counters}  # Two loops of one length cover the same.

    def part(index: Expr, *, of_loops: bool) -> Linear:
        form = linear(index)
        terms = (
            Linear({substitute(atom, alike): c})
            for atom, c in form.terms.items()
            if (atom.variables <= alike.keys() and not atom.buffers) == of_loops
        )
        return sum(terms, Linear({}, form.constant * of_loops))

    for stmt, around in with_ancestors(body):
        conditions = frozenset(substitute(each.condition, alike) for each in around if isinstance(each, If))
        for number, (tensor, indices) in enumerate(accesses_of(stmt)):
            if tensor in tensors:
                corner, cover = ([part(simplify(x), of_loops=side) for x in indices] for side in (False, True))
                kind = type(stmt) if isinstance(stmt, Store | Atomic) and not number else Load
                yield _Footprint(tensor, kind, corner, cover, conditions)


def _includes(outer: Linear, inner: Linear) -> bool:
    """Whether `outer` takes every value that `inner` does."""
    reach = 0
    for atom, coefficient in sorted(outer.terms.items(), key=lambda term: abs(term[1])):
        if abs(coefficient) > reach + 1:
            return outer == inner
        reach += abs(coefficient) * (bounds(atom)[1] - bounds(atom)[0])
    return bool(outer.bounds[0] <= inner.bounds[0] and inner.bounds[1] <= outer.bounds[1])


def _is_own(touch: _Footprint, write: _Footprint) -> bool:
    """Whether the block is sure to write all that it touches here. Then no other block does, but by atomics."""
    is_sure = write.conditions <= touch.conditions and (write.kind is Store or touch.kind is Atomic)
    return is_sure and write.corner == touch.corner and all(map(_includes, write.cover, touch.cover))


def _are_in_tiles(kernel: Kernel, footprints: Sequence[_Footprint]) -> bool:
    """Whether all lie in one tile, and each block has another."""
    corner = footprints[0].corner
    for axis, start in enumerate(corner):
        ends = [end for each in footprints for end in each.cover[axis].bounds]
        if start.terms and max(ends) - min(ends) >= math.gcd(*(c * divisor(atom) for atom, c in start.terms.items())):
            return False
    named = {var for start in corner for atom in start.terms for var in atom.variables}
    moves = all(not var.high or not named.isdisjoint(derived_from([var], kernel.body)) for var in kernel.blocks)
    return moves and all(each.corner == corner for each in footprints)


def _blocks_keep_apart(kernel: Kernel, body: Block, tensors: Sequence[Buffer]) -> bool:
    footprints = list(_footprints(kernel, body, tensors))
    writes = [[each for each in footprints if each.tensor is tensor and each.kind is not Load] for tensor in tensors]
    are_own = all(any(_is_own(touch, each) for each in own) for own in writes if own for touch in footprints)
    return are_own or _are_in_tiles(kernel, footprints)


def alias_obstacle(program: Program, *tensors: Buffer) -> str | None:
    """Why two tensors of one shape cannot be the same one, if that may be so."""
    for kernel in program.kernels:
        if not all(tensor in kernel.buffers for tensor in tensors):
            continue
        body = rewrite(kernel.body, lambda stmt: as_loop(stmt) if isinstance(stmt, Copy | Fill | Im2col) else stmt)
        for loop in walk(body):
            if isinstance(loop, Parallel) and loop.effects.touches.issuperset(tensors):
                reads, writes = _accesses([loop], tensors)
                if writes and not reads <= writes:
                    return "one iteration of a parallel loop or a copy may read what another writes"
        if any(bounds(extent)[1] > 1 for extent in kernel.grid) and not _blocks_keep_apart(kernel, body, tensors):
            return "one block may touch what another writes"
    return None
