"""Rewrites a kernel's body as scalar statements for one thread, with every bounds check written out."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Buffer,
    Const,
    Expr,
    Load,
    all_of,
    binary,
    call,
    cast,
    const,
    on_chip,
    select,
)
from tilewright.ir.loops import (
    as_loop,
    atomic_where,
    combine,
    guarded,
    identity,
    inside,
    over,
    read,
    scanned_in_place,
    write,
)
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import counter, negated, simplify
from tilewright.ir.stmt import (
    Assert,
    Atomic,
    Block,
    Copy,
    Fill,
    For,
    Gemm,
    If,
    Im2col,
    Parallel,
    Reduce,
    Region,
    Scan,
    Stmt,
    Store,
    Sync,
)
from tilewright.ir.visit import map_exprs, rewrite, rewriter, substitute_in, walk
from tilewright.passes.sparsity import as_dense

_SHORTEST_RUN = 8
_LANES = 32  # A row is reduced into this many partial results, which fill a few vectors.


def _element(op: Reduce, position: Sequence[Expr], step: Expr) -> Expr:
    dtype = op.dst.buffer.dtype
    value = cast(cast(read(op.src, (*position[: op.axis], step, *position[op.axis :])), dtype), dtype.wide)
    return call("abs", value) if op.absolute else value


def _merge(op: Reduce, into: Buffer, indices: Sequence[Expr], value: Expr) -> Block:
    return (Store(into, tuple(indices), combine(op, into[indices], value)),)


def _reduce_row(op: Reduce, position: Sequence[Expr], totals: Buffer) -> Block:
    """Reduces along the last axis, whose elements are consecutive: lane by lane, and then the lanes by halves."""
    length = op.src.sizes[op.axis]
    lanes = min(_LANES, 1 << max(length, 1).bit_length() - 1)
    partial, step = on_chip("partial", [lanes], totals.dtype, "local"), counter("step", length // lanes)

    def take(count: int, start: Expr) -> Stmt:
        return over([count], lambda lane: _merge(op, partial, lane, _element(op, position, start + lane[0])))

    def fold(half: int) -> Stmt:
        return over([half], lambda lane: _merge(op, partial, lane, partial[lane[0] + half]))

    return (
        over([lanes], lambda lane: (Store(partial, tuple(lane), identity(op.op, partial.dtype)),)),
        For(step, const(length // lanes), (take(lanes, step * lanes),)),
        *([take(length % lanes, const(length - length % lanes))] if length % lanes else []),
        *(fold(lanes >> level) for level in range(1, lanes.bit_length())),
        Store(totals, tuple(position), partial[0]),
    )


def _reduction(op: Reduce) -> Block:
    shape, length = op.dst.shape, op.src.shape[op.axis]
    totals = on_chip("totals", op.dst.sizes, op.dst.buffer.dtype.wide, "fragment")

    def finish(position: Sequence[Expr]) -> Block:
        old, total = cast(read(op.dst, position), totals.dtype), totals[position]
        return write(op.dst, position, combine(op, old, total) if op.accumulate else total)

    if op.axis == len(shape):
        return over(shape, lambda position: _reduce_row(op, position, totals)), over(shape, finish)
    step = counter("step", length)
    start = over(shape, lambda position: (Store(totals, tuple(position), identity(op.op, totals.dtype)),))
    add = over(shape, lambda position: _merge(op, totals, position, _element(op, position, step)))
    return start, For(step, length, (add,)), over(shape, finish)


def _scan(op: Scan) -> Block:
    enter, in_place, leave = scanned_in_place(op)
    tile, length = in_place.dst.buffer, op.dst.sizes[op.axis]
    if length <= 1:
        return enter, leave
    step = counter("step", length - 1)
    last, own = (length - 1 - step, length - 2 - step) if op.reverse else (step, step + 1)

    def extend(position: Sequence[Expr]) -> Block:
        before, here = ((*position[: op.axis], index, *position[op.axis :]) for index in (last, own))
        return (Store(tile, here, binary(op.op, tile[before], tile[here])),)

    others = op.dst.shape[: op.axis] + op.dst.shape[op.axis + 1 :]
    return enter, For(step, const(length - 1), (over(others, extend),)), leave


def _in_runs(op: Im2col) -> Parallel:
    """Each innermost loop stays within one pixel's channels, and so is a plain copy."""
    loop, (rows, width), channels = as_loop(op), op.dst.sizes, op.channels
    run = math.gcd(width, int(channels.value)) if isinstance(channels, Const) else 1
    if run < _SHORTEST_RUN:
        return loop
    row, column = loop.vars
    return over(
        [rows, width // run, run],
        lambda at: substitute_in(loop.body, {row: at[0], column: at[1] * run + at[2]}),
        op.span,
    )


def _for_one_thread(kernel: Kernel) -> Block:
    """Turns the tile operations, all but `Gemm`, into loops, and does the work of every thread's lone atomics."""
    shared_out = {inner for stmt in walk(kernel.body) if isinstance(stmt, Parallel) for inner in walk(stmt.body)}

    def rule(stmt: Stmt) -> Stmt | Sequence[Stmt]:
        match stmt:
            case Fill() | Copy():
                return as_loop(stmt)
            case Gemm(metadata=Region()):
                return as_dense(stmt)
            case Im2col():
                return _in_runs(stmt)
            case Reduce():
                return _reduction(stmt)
            case Scan():
                return _scan(stmt)
            case Sync():
                return ()
            case Atomic("+" | "^") if stmt not in shared_out:
                thread = counter("thread", kernel.threads)
                return For(thread, const(kernel.threads), (replace(stmt, var=None),), span=stmt.span)
        return stmt

    return rewrite(kernel.body, rule)


def _exists(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    return inside(buffer, [cast(index, INT64) for index in indices])  # In 64 bits, like the offset that it protects.


def _checked_load(expr: Expr) -> Expr:
    if not isinstance(expr, Load):
        return expr
    load = Load(expr.buffer, tuple(map(simplify, expr.indices)))
    return select(_exists(load.buffer, load.indices), load, const(0, load.dtype))


def _checked_store(stmt: Stmt) -> Stmt | Sequence[Stmt]:
    if not isinstance(stmt, Store | Atomic) or (exists := _exists(stmt.buffer, stmt.indices)) is TRUE:
        return stmt
    buffer, span = stmt.buffer, stmt.span
    fault = Assert(FALSE, f"a store lies outside `{buffer.name}`", span=span)
    otherwise = () if buffer.scope == "global" else (fault,)
    if isinstance(stmt, Store) or stmt.var is None:
        return If(exists, (stmt,), otherwise, span=span)
    return *guarded(negated(exists), otherwise, span), *atomic_where(exists, stmt)


def _checked_gemm(stmt: Stmt) -> Stmt | Sequence[Stmt]:
    if not isinstance(stmt, Gemm):
        return stmt
    checks = []
    for region in (stmt.a, stmt.b, stmt.dst):
        corners = (region.starts, region.ends)
        if (exists := all_of(_exists(region.buffer, corner) for corner in corners)) is not TRUE:
            checks.append(Assert(exists, f"a GEMM's operand lies outside `{region.buffer.name}`", span=stmt.span))
    return (*checks, stmt)


def lower(kernel: Kernel) -> Block:
    """The body with no tile operation but `Gemm`, and no access that can leave its buffer.

    On a GPU an access outside an on-chip buffer is undefined. Here it would harm the caller's process, so a load gives
    0, and a store or a GEMM is a fault. Every expression can then be evaluated anywhere.
    """
    body = map_exprs(_for_one_thread(kernel), rewriter(_checked_load))
    return rewrite(rewrite(body, _checked_store), _checked_gemm)
