"""A grid-wide barrier under run-time control flow cannot end a launch. So only as many blocks start as can be resident.

These *workers* meet at a real barrier. The loops and branches around the barriers stay as they are, and each stretch
between them becomes a loop over the blocks that fall to a worker: just one, if the grid fits.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.errors import ProgramError, Span
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INT32, UINT64
from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.loops import guarded
from tilewright.ir.program import MOST_RESIDENT, Kernel
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import (
    Assert,
    Block,
    Break,
    Copy,
    Fill,
    For,
    If,
    Let,
    Region,
    Stmt,
    Store,
    Sync,
    SyncGrid,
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


def _is_scratch(buffer: Buffer, block: Block) -> bool:
    """Whether all its uses lie in one stretch, after a statement that overwrites all of it."""
    first, *others = uses = [stmt for stmt in block if buffer in stmt.effects.touches]
    if isinstance(first, Copy | Fill) and first.dst.is_whole and buffer not in first.effects.reads:
        between = block[block.index(first) : block.index(uses[-1]) + 1]
        return not any(map(_is_grid_wide, between))
    inner = [each for each in first.blocks if buffer in effects_of(each).touches]
    in_header = any(buffer in expr.buffers for expr in first.expressions)
    return not others and not in_header and len(inner) == 1 and _is_scratch(buffer, inner[0])


class _Workers:
    def __init__(self, body: Block, state: Launch, span: Span | None) -> None:
        self.state, self.varying, self.span = state, varying_in(body, state), span
        self.extents = [ir.maximum(ir.cast(extent, INT32), 0) for extent in state.grid]
        self.blocks = simplify(ir.maximum(ir.product(self.extents), 0))
        self.worker, self.workers = counter("worker", self.blocks), Var("workers", low=1, high=MOST_RESIDENT)
        self.lap = counter("lap", self.blocks)
        self.count = Buffer("grid_barrier", (ir.ONE,), UINT64, "global", (ir.ONE,), span)
        self.passing = {buffer for buffer in buffers_in(body) if buffer.scope == "global" or _is_scratch(buffer, body)}
        self.scratch: dict[Buffer, Region] = {}

    def for_each_block(self, body: Block) -> Block:
        first = Let(counter("number", self.blocks), self.worker + self.lap * self.workers, span=self.span)
        number: Expr = first.var
        lets = [first]
        for var, extent in zip(self.state.blocks, self.extents, strict=True):
            size = ir.maximum(extent, 1)
            lets.append(
                Let(
                    var,
                    simplify(ir.cast(number if var is self.state.blocks[-1] else number % size, var.dtype)),
                    span=self.span,
                )
            )
            number //= size
        laps = simplify(ir.ceildiv(self.blocks - self.worker, self.workers))
        return instantiate([For(self.lap, laps, (*lets, *body), span=self.span)], {})

    def stretch(self, body: Sequence[Stmt], names: Names, shared: Buffer | None = None) -> Block:
        """`body` for each of a worker's blocks. If it has several, each keeps its buffers, but `shared`, in scratch."""
        used, span = variables_in(body), self.span
        body = [*(Let(var, kept[()], span=span) for var, kept in names.items() if var in used), *body]
        own = [buffer for buffer in buffers_in(body) if buffer not in self.passing and buffer is not shared]
        self.scratch |= {each: scratch_for(each, self.state, self.varying) for each in own if each not in self.scratch}
        written = [buffer for buffer in own if buffer in effects_of(body).writes]
        fetch = [stmt for buffer in own for stmt in move(Region.whole(buffer), self.scratch[buffer], span)]
        put_by = [stmt for buffer in written for stmt in move(self.scratch[buffer], Region.whole(buffer), span)]
        has_several = self.worker + self.workers < self.blocks
        steps = *guarded(has_several, fetch, span), *body, *guarded(has_several, put_by, span), Sync(span=span)
        return self.for_each_block(steps) if body else ()

    def agreed(self, value: Expr, names: Names) -> tuple[Block, Expr]:
        """Statements that find `value`, and check that a worker's blocks agree on it; and where they leave it."""
        if not value.buffers and value.variables.isdisjoint((*names, *self.state.blocks, self.state.thread)):
            return (), value
        found, span = ir.on_chip("agreed", (), value.dtype, "local", self.span), self.span
        check = Assert(ir.equal(value, found[()]), SyncGrid.DISAGREE, terse=True, span=span)
        step = If(ir.equal(self.lap, 0), (Store(found, (), value, span=span),), (check,), span=span)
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
        return (SyncGrid(self.count, span=stmt.span) if isinstance(stmt, GridBarrier) else stmt,)


def share_out_grid(body: Block, trace: Trace, state: Launch, span: Span | None) -> Block:
    """The body of a kernel of workers, which `state` is then made to describe. A launch before it zeroes the count."""
    for buffer in (*state.barriers, *private_fragments(body)):
        raise ProgramError(f"`{buffer.name}` cannot outlive a T.sync_grid under run-time control flow", span)
    grid = _Workers(body := (*state.entry, *body), state, span)
    body = tuple(grid.block(body, {}))
    trace.scratch += [grid.count, *(region.buffer for region in grid.scratch.values())]
    reset = Store(grid.count, (ir.ZERO,), ir.const(0, UINT64), span=span)
    name, block, thread = f"{trace.name}_reset", counter("block", 1), counter("thread", 1)
    trace.kernels.append(Kernel(name, (ir.ONE,), (block,), 1, thread, (reset,), span=span))
    state.grid, state.blocks, state.workers = (grid.blocks,), (grid.worker,), grid.workers
    state.cluster, state.order, state.entry = (1,), None, []
    return body
