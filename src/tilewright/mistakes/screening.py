"""Clears most kernels by their form alone, so that they need not be interpreted."""

from collections.abc import Mapping, Sequence

from tilewright.ir.expr import Buffer, Const, Expr, Var
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import bounds, linear
from tilewright.ir.stmt import Block, Copy, Fill, If, Let, Parallel, Region, Store, TileOp
from tilewright.ir.visit import accesses_of, substitute, walk


def _is_inside(buffer: Buffer, indices: Sequence[Expr]) -> bool:
    return buffer.scope == "global" or all(
        bounds(index)[0] >= 0 and bounds(index)[1] < bounds(size)[0]
        for index, size in zip(indices, buffer.shape, strict=True)
    )


def _stays_inside(body: Block) -> bool:
    for stmt in walk(body):
        places = list(accesses_of(stmt))
        if isinstance(stmt, TileOp) and not isinstance(stmt, Copy | Fill):  # Those two are clipped.
            regions = (each for each in vars(stmt).values() if isinstance(each, Region))
            places += [(region.buffer, corner) for region in regions for corner in (region.starts, region.ends)]
        if not all(_is_inside(*place) for place in places):
            return False
    return True


def _writes_before_reading(block: Block, written: set[Buffer], extents: Mapping[Expr, Expr]) -> bool:
    """Whether each on-chip buffer is written whole before it is read. `extents` are the enclosing parallel loop's."""
    for stmt in block:
        read = set(stmt.inputs).union(*(expr.buffers for expr in stmt.expressions))
        if any(buffer.scope != "global" for buffer in read - written):
            return False
        match stmt:
            case TileOp(dst) if dst.is_whole:
                written.add(dst.buffer)
            case Store(buffer, indices) if len(set(indices)) == len(indices):
                if tuple(map(extents.get, indices)) == buffer.shape:
                    written.add(buffer)
            case Parallel(variables, sizes, body):
                is_entered = all(isinstance(size, Const) and size.value > 0 for size in sizes)
                inner = dict[Expr, Expr](zip(variables, sizes, strict=True))
                if not _writes_before_reading(body, written if is_entered else set(written), inner):
                    return False
            case _ if stmt.blocks:
                after = [set(written) for _ in stmt.blocks]
                if not all(map(_writes_before_reading, stmt.blocks, after, [{}] * len(after))):
                    return False
                if isinstance(stmt, If):
                    written |= after[0] & after[1]
    return True


def _keeps_iterations_apart(loop: Parallel) -> bool:
    """Whether each buffer that is stored to has one tuple of indices, from which the iteration can be told."""
    names: dict[Var, Expr] = {}
    places: dict[Buffer, set[tuple[Expr, ...]]] = {b: set() for b in loop.effects.writes if b.scope != "local"}
    for stmt in walk(loop.body):
        if isinstance(stmt, Let) and stmt.var.dtype.is_integer:
            names[stmt.var] = substitute(stmt.value, names)
        for buffer, indices in accesses_of(stmt):
            if buffer in places:
                places[buffer].add(tuple(substitute(index, names) for index in indices))
    inner = {var for stmt in walk([loop]) for var in stmt.binds}
    for found in places.values():
        if len(found) != 1:
            return False
        fixed = (index for index in found.pop() if not index.buffers & loop.effects.writes)
        moving = ([term for term in linear(index).terms if term.variables & inner] for index in fixed)
        told = {terms[0] for terms in moving if len(terms) == 1}
        if any(var.high > 0 and var not in told for var in loop.vars):
            return False
    return True


def _keeps_locals_inside(body: Block, loops: Sequence[Parallel]) -> bool:
    """Whether a local buffer that iterations write is only read in the parallel loops that write it."""
    for buffer in {buffer for loop in loops for buffer in loop.effects.writes if buffer.scope == "local"}:
        outside = {*walk(body)} - {*walk([loop for loop in loops if buffer in loop.effects.writes])}
        if any(buffer in expr.buffers for stmt in outside for expr in stmt.expressions):
            return False
    return True


def is_plainly_sound(kernel: Kernel) -> bool:
    loops = [stmt for stmt in walk(kernel.body) if isinstance(stmt, Parallel)]
    return (
        _writes_before_reading(kernel.body, set(), {})
        and _stays_inside(kernel.body)
        and _keeps_locals_inside(kernel.body, loops)
        and all(map(_keeps_iterations_apart, loops))
    )
