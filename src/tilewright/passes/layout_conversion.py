"""Resolves layout conflicts: a statement that cannot reach a fragment in registers works on a copy in shared memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilewright.errors import Remark, Span
from tilewright.ir.expr import Buffer, Expr, Var, exprs
from tilewright.ir.loops import over
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, For, Parallel, Stmt, Store
from tilewright.ir.visit import map_blocks, private_fragments, relocate, rewrite, walk
from tilewright.layouts.registers import Layout
from tilewright.passes.fragment_access import accesses_in
from tilewright.passes.layout_inference import conflicting, unrollable_counters
from tilewright.passes.machine import LaneReduce, Spread


def spread_over(layout: Layout, body: Callable[[Sequence[Expr]], Block], span: Span | None) -> Spread:
    """A loop over a tile that runs in the tile's own layout."""
    loop = over(exprs(layout.shape), body, span)
    return Spread(loop.vars, loop.extents, loop.body, layout, span=span)


def _transfer(dst: Buffer, src: Buffer, layout: Layout, span: Span | None) -> Spread:
    return spread_over(layout, lambda position: (Store(dst, tuple(position), src[position], span=span),), span)


def stage_conflicts(kernel: Kernel, layouts: Mapping[Buffer, Layout], remarks: list[Remark]) -> Kernel:
    """Afterwards each fragment access is to the thread's own registers, and loops that index them are unrolled."""
    counters, private = unrollable_counters(kernel.body), private_fragments(kernel.body)
    expected = {stmt.dst.buffer for stmt in walk(kernel.body) if isinstance(stmt, LaneReduce)}

    def unreachable(stmt: Stmt) -> list[Buffer]:
        if isinstance(stmt, Spread):
            return conflicting(stmt, stmt.layout, layouts, counters)
        if stmt.blocks:
            return []
        accesses = (access for access in accesses_in([stmt], "fragment") if access.buffer not in private)
        spread_out = (
            each.buffer
            for each in accesses
            if layouts[each.buffer].replicas < kernel.threads
            or any(index.variables or index.buffers for index in each.indices)
        )
        return list(dict.fromkeys(spread_out))

    conflicts = {stmt: unreachable(stmt) for stmt in _outside_loops(kernel.body)}

    def visit(block: Block, mirrors: Mapping[Buffer, Buffer]) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            # A copy that is only read is made once, before the outermost statement that leaves the fragment alone.
            inner = (buffer for nested in _outside_loops((stmt,)) for buffer in conflicts[nested])
            wanted = [b for b in dict.fromkeys(inner) if b in conflicts[stmt] or b not in stmt.effects.writes]
            fresh = {b: replace(b, name=f"{b.name}_shared", scope="shared") for b in wanted if b not in mirrors}
            visible = {**mirrors, **fresh}
            result += [_transfer(mirror, buffer, layouts[buffer], stmt.span) for buffer, mirror in fresh.items()]
            staged = stmt if isinstance(stmt, Parallel) else map_blocks(stmt, partial(visit, mirrors=visible))
            for buffer in conflicts[stmt]:
                (staged,) = relocate([staged], buffer, visible[buffer])
                if buffer not in expected:
                    message = f"`{buffer.name}` goes through shared memory here: other threads hold these elements"
                    remarks.append(Remark(message, stmt.span))
            result.append(staged)
            written = (buffer for buffer in conflicts[stmt] if buffer in stmt.effects.writes)
            result += [_transfer(buffer, visible[buffer], layouts[buffer], stmt.span) for buffer in written]
        return tuple(result)

    body = visit(kernel.body, {})
    numbering: set[Var] = {var for access in accesses_in(body, "fragment") for var in access.variables & counters}

    def unroll(stmt: Stmt) -> Stmt:
        return replace(stmt, unroll=True) if isinstance(stmt, For) and stmt.var in numbering else stmt

    return replace(kernel, body=rewrite(body, unroll))


def _outside_loops(block: Block) -> list[Stmt]:
    """Every statement that is not inside a parallel loop."""
    nested = (() if isinstance(stmt, Parallel) else stmt.blocks for stmt in block)
    return [*block, *(stmt for blocks in nested for inner in blocks for stmt in _outside_loops(inner))]
