"""A grid-wide barrier under run-time control flow cannot end a launch. So the grid is serialised into one block.

The loops and branches around the barriers stay as they are. Each stretch between them becomes a loop over the grid.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.errors import ProgramError, Span
from tilewright.ir import expr as ir
from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.loops import nest
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import (
    Assert,
    Block,
    Break,
    Continue,
    For,
    If,
    Let,
    Region,
    Stmt,
    Store,
    Sync,
    While,
    effects_of,
)
from tilewright.ir.visit import buffers_in, instantiate, jumps_out, private_fragments, variables_in, walk
from tilewright.language.core.trace import Launch, Trace
from tilewright.language.lowering.grid_sync import GridBarrier, move, scratch_for, varying_in

Names = Mapping[Var, Buffer]  # The variables that keep the names which earlier stretches have bound.


def nested_barrier(body: Block) -> Stmt | None:
    return next((each for each in walk(body) if isinstance(each, GridBarrier) and each not in body), None)


def _is_grid_wide(stmt: Stmt) -> bool:
    """Whether all blocks must go through this statement together."""
    return jumps_out([stmt]) or any(isinstance(each, GridBarrier) for each in walk([stmt]))


class _SerializedGrid:
    def __init__(self, state: Launch, varying: set[Var | Buffer], span: Span | None) -> None:
        self.state, self.varying, self.span = state, varying, span
        self.scratch: dict[Buffer, Region] = {}

    def stretch(self, body: Sequence[Stmt], names: Names, shared: Buffer | None = None) -> Block:
        """`body` for each block. Its on-chip buffers, apart from `shared`, are kept in scratch between stretches."""
        used, span = variables_in(body), self.span
        body = [*(Let(var, kept[()], span=span) for var, kept in names.items() if var in used), *body]
        own = [buffer for buffer in buffers_in(body) if buffer.scope != "global" and buffer is not shared]
        self.scratch |= {each: scratch_for(each, self.state, self.varying) for each in own if each not in self.scratch}
        written = [buffer for buffer in own if buffer in effects_of(body).writes]
        fetch = (stmt for buffer in own for stmt in move(Region.whole(buffer), self.scratch[buffer], span))
        put_by = (stmt for buffer in written for stmt in move(self.scratch[buffer], Region.whole(buffer), span))
        loops = nest(self.state.blocks[::-1], self.state.grid[::-1], (*fetch, *body, *put_by, Sync(span=span)), span)
        return instantiate(loops, {}) if body else ()

    def agreed(self, value: Expr, names: Names) -> tuple[Block, Expr]:
        """Statements that find `value`, and check that it is the same in all blocks; and where they leave it."""
        found, span = ir.on_chip("agreed", (), value.dtype, "local", self.span), self.span
        is_first = ir.all_of(ir.equal(block, 0) for block in self.state.blocks)
        check = Assert(ir.equal(value, found[()]), "the blocks disagree on whether to reach T.sync_grid", span=span)
        step = If(is_first, (Store(found, (), value, span=span),), (check,), span=span)
        return (Store(found, (), ir.const(0, value.dtype), span=span), *self.stretch([step], names, found)), found[()]

    def block(self, block: Block, names: Names) -> Iterator[Stmt]:
        pending: list[Stmt] = []
        for position, stmt in enumerate(block):
            if not _is_grid_wide(stmt):
                pending.append(stmt)
                continue
            later = variables_in(block[position:])
            bound = (var for each in pending if not each.blocks for var in each.binds if var in later)
            new = {var: ir.on_chip(var.name, (), var.dtype, "local", self.span) for var in bound}
            self.varying |= {kept for var, kept in new.items() if var in self.varying}
            yield from self.stretch([*pending, *(Store(new[var], (), var, span=self.span) for var in new)], names)
            pending, names = [], {**names, **new}
            yield from self.control(stmt, names)
        yield from self.stretch(pending, names)

    def control(self, stmt: Stmt, names: Names) -> Block:
        match stmt:
            case If(condition, then, otherwise):
                steps, taken = self.agreed(condition, names)
                return *steps, If(taken, (*self.block(then, names),), (*self.block(otherwise, names),), span=stmt.span)
            case For(var, extent, body):
                (steps, found), count = self.agreed(extent, names), Var("rounds", extent.dtype)
                loop = For(var, count, tuple(self.block(body, names)), span=stmt.span)
                return *steps, Let(count, found, span=stmt.span), loop
            case While(condition, body):
                steps, goes_on = self.agreed(condition, names)
                leave = If(goes_on, (), (Break(span=stmt.span),), span=stmt.span)
                return (replace(stmt, condition=ir.TRUE, body=(*steps, leave, *self.block(body, names))),)
        return (stmt,) if isinstance(stmt, Break | Continue) else ()


def serialize_grid(body: Block, trace: Trace, state: Launch, span: Span | None) -> Block:
    """The body of a kernel of one block, which `state` is then made to describe."""
    for buffer in (*state.barriers, *private_fragments(body)):
        raise ProgramError(f"`{buffer.name}` cannot outlive a T.sync_grid under run-time control flow", span)
    if span is not None:
        message = "T.sync_grid is under run-time control flow, so the blocks run one at a time; loop in Python instead"
        warnings.warn_explicit(message, UserWarning, span.file, span.line)
    serialized = _SerializedGrid(state, varying_in(body, state), span)
    body = tuple(serialized.block((*state.entry, *body), {}))
    trace.scratch += [region.buffer for region in serialized.scratch.values()]
    state.grid, state.blocks, state.order, state.entry = (ir.const(1),), (counter("block", 1),), None, []
    return body
