"""Grid-wide barriers. Each ends one launch and starts the next, and on-chip buffers cross it in global scratch."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import ProgramError, Span
from tilewright.ir import expr as ir
from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.loops import on_each_thread, read, write
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, Copy, Fill, Let, Region, Stmt, Store, effects_of
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import buffers_in, private_fragments, variables_in
from tilewright.language.core.trace import Launch, Trace, Unroll, here, whole_block


@dataclass(frozen=True, eq=False)
class GridBarrier(Stmt):
    """Stands between two phases until the kernel is closed."""


def sync_grid() -> None:
    """A barrier for the whole grid. The static loops around it are unrolled; for others, see `cooperative_grid.py`."""
    trace = whole_block("T.sync_grid")
    if loops := [frame.unrollable for frame in trace.frames if frame.unrollable]:
        raise Unroll(loops)
    trace.emit(GridBarrier(span=here()))


def _with_their_names(phases: list[Block]) -> list[Block]:
    """Each phase binds again the earlier names that it uses. A value that could have changed is kept in a variable."""
    written = effects_of([stmt for phase in phases for stmt in phase]).writes
    bindings = [(n, stmt) for n, phase in enumerate(phases) for stmt in phase if stmt.binds and not stmt.blocks]
    for home, stmt in reversed(bindings):
        (var,) = stmt.binds
        users = [n for n in range(home + 1, len(phases)) if var in variables_in(phases[n])]
        if users and (not isinstance(stmt, Let) or stmt.effects.reads & written):
            kept = ir.on_chip(var.name, (), var.dtype, "local", stmt.span)
            phases[home] += (Store(kept, (), var, span=stmt.span),)
            stmt = Let(var, kept[()], span=stmt.span)
        for n in users:
            phases[n] = (replace(stmt), *phases[n])
    return phases


def varying_in(body: Block, state: Launch) -> set[Var | Buffer]:
    """The names and variables whose values may differ between the threads of a block."""
    return Uniformity(Kernel("", state.grid, state.blocks, math.prod(state.threads), state.thread, body)).varying


def scratch_for(buffer: Buffer, state: Launch, varying: Collection[Var | Buffer]) -> Region:
    """Where this block keeps the buffer meanwhile. Each thread has a place only for a `varying` variable."""
    owners = dict(zip(state.blocks, (ir.maximum(extent, 0) for extent in state.grid), strict=True))
    if buffer.scope == "local" and buffer in varying:
        owners[state.thread] = ir.const(int(state.thread.high) + 1)
    shape = (*owners.values(), *buffer.shape)
    scratch = Buffer(f"{buffer.name}_kept", shape, buffer.dtype, "global", ir.dense_strides(shape), buffer.span)
    starts = (*owners, *[ir.ZERO] * len(buffer.shape))
    return Region(scratch, starts, tuple(range(len(owners), len(shape))), buffer.shape)


def move(dst: Region, src: Region, span: Span | None) -> Block:
    def element(position: Sequence[Expr]) -> Block:
        return write(dst, position, read(src, position), span)

    is_local = "local" in (dst.buffer.scope, src.buffer.scope)
    return on_each_thread(dst.shape, element, span) if is_local else (Copy(dst, src, span=span),)


def phases_of(body: Block, trace: Trace, state: Launch) -> list[Block]:
    """The parts of `body` between its grid-wide barriers. Adds to the program the scratch that they need."""
    cuts = [index for index, stmt in enumerate(body) if isinstance(stmt, GridBarrier)]
    if not cuts:
        return [body]
    span = body[cuts[0]].span
    phases = _with_their_names([body[a + 1 : b] for a, b in zip((-1, *cuts), (*cuts, len(body)), strict=True)])
    effects, private = list(map(effects_of, phases)), private_fragments(body)
    whole = tuple(stmt for phase in phases for stmt in phase)
    varying = varying_in(whole, state)
    for buffer in buffers_in(whole):
        users = [n for n, each in enumerate(effects) if buffer in each.touches]
        if buffer.scope == "global" or len(users) < 2:
            continue
        if buffer in state.barriers or buffer in private:
            message = f"`{buffer.name}` is used on both sides of T.sync_grid, which it cannot outlive"
            raise ProgramError(message, span, help="allocate another after the barrier")
        own, kept = Region.whole(buffer), scratch_for(buffer, state, varying)
        trace.scratch.append(kept.buffer)
        cleared = (Fill(own, ir.const(0, buffer.dtype), span=span),) * (buffer.scope == "shared")  # All of it is saved.
        for n in users:
            before = cleared if n == users[0] else move(own, kept, span)
            phases[n] = (*before, *phases[n], *(() if n == users[-1] else move(kept, own, span)))
    return phases
