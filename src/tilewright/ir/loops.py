"""What the element-wise tile operations mean, as `Parallel` loops. This is their general, masked lowering."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.errors import Span
from tilewright.ir.dtypes import INT64, DType
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    Buffer,
    Const,
    Expr,
    ExprLike,
    Load,
    Var,
    all_of,
    as_expr,
    binary,
    call,
    cast,
    const,
    on_chip,
    select,
)
from tilewright.ir.simplify import counter, proves, simplify
from tilewright.ir.stmt import (
    Atomic,
    Block,
    Combiner,
    Copy,
    Fill,
    For,
    If,
    Im2col,
    Let,
    Parallel,
    Reduce,
    Region,
    Scan,
    Stmt,
    Store,
)
from tilewright.ir.visit import rewrite


def inside(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """Whether an element exists. What can be proved is left out."""
    if buffer.absolute:
        return TRUE
    checks = []
    for index, extent in zip(indices, buffer.shape, strict=True):
        signed = index if index.dtype.kind == "int" else cast(index, INT64)
        checks += [signed >= 0, signed < extent]
    return simplify(all_of(checks))


def are_disjoint(a: Region, b: Region) -> bool:
    """Whether two regions of one buffer are proved to share no element."""
    return any(proves(end < start) for end, start in zip(a.ends + b.ends, b.starts + a.starts, strict=True))


def guarded(condition: Expr, body: Sequence[Stmt], span: Span | None = None) -> Block:
    condition = simplify(condition)
    if condition is FALSE or not body:
        return ()
    return tuple(body) if condition is TRUE else (If(condition, tuple(body), span=span),)


def atomic_where(condition: Expr, atomic: Atomic) -> Block:
    """The atomic where `condition` holds. Elsewhere its old value is 0."""
    if atomic.var is None or condition is TRUE:
        return guarded(condition, [atomic], atomic.span)
    old, got = on_chip(f"{atomic.var.name}_old", (), atomic.var.dtype, "local"), replace(atomic.var)
    attempt = guarded(condition, [replace(atomic, var=got), Store(old, (), got)], atomic.span)
    return Store(old, (), const(0, old.dtype)), *attempt, Let(atomic.var, old[()])


def read(region: Region, position: Sequence[Expr]) -> Expr:
    """The region's element at `position`, or 0 outside its buffer."""
    buffer, indices = region.buffer, tuple(map(simplify, region.element(position)))
    exists = TRUE if buffer.scope == "global" else inside(buffer, indices)
    return select(exists, Load(buffer, indices), const(0, buffer.dtype))


def write(region: Region, position: Sequence[Expr], value: Expr, span: Span | None = None) -> Block:
    """Converts and stores `value` at `position` of the region, unless that is outside its buffer."""
    buffer, indices = region.buffer, tuple(map(simplify, region.element(position)))
    exists = TRUE if buffer.scope == "global" else inside(buffer, indices)
    return guarded(exists, [Store(buffer, indices, cast(value, buffer.dtype), span=span)], span)


def _counters(shape: Sequence[Expr]) -> tuple[Var, ...]:
    return tuple(counter("ijklmn"[axis % 6], extent) for axis, extent in enumerate(shape))


def over(shape: Sequence[ExprLike], body: Callable[[Sequence[Expr]], Block], span: Span | None = None) -> Parallel:
    """A parallel loop over `shape`, whose body is built from the position."""
    extents = tuple(map(as_expr, shape))
    position = _counters(extents)
    return Parallel(position, extents, body(position), span=span)


def nest(variables: Sequence[Var], extents: Sequence[Expr], body: Block, span: Span | None, **hints: Any) -> Block:
    """Sequential loops around `body`, the first outermost."""
    for var, extent in zip(reversed(variables), reversed(extents), strict=True):
        body = (For(var, extent, body, span=span, **hints),)
    return body


def on_each_thread(shape: Sequence[Expr], body: Callable[[Sequence[Expr]], Block], span: Span | None) -> Block:
    """The sequential twin of `over`, for a tile that one thread handles by itself."""
    position = _counters(shape)
    return nest(position, shape, body(position), span, unroll=all(isinstance(extent, Const) for extent in shape))


def without_pipelining(block: Block) -> Block:
    """The block with no loop that asks to be pipelined or split."""
    return rewrite(block, lambda stmt: replace(stmt, stages=0, split=1) if isinstance(stmt, For) else stmt)


def _patch_element(op: Im2col, position: Sequence[Expr]) -> Expr:
    at = op.element(position)
    element = op.image[(at.image, *(a + b for a, b in zip(at.corner, at.offsets, strict=True)), at.channel)]
    return simplify(select(at.has_tap, element, const(0, element.dtype)))


def as_loop(op: Fill | Copy | Im2col) -> Parallel:
    def value(position: Sequence[Expr]) -> Expr:
        if isinstance(op, Fill):
            return op.value
        return read(op.src, position) if isinstance(op, Copy) else _patch_element(op, position)

    return over(op.dst.shape, lambda position: write(op.dst, position, value(position), op.span), op.span)


def scanned_in_place(op: Scan) -> tuple[Parallel, Scan, Parallel]:
    """A scan of a whole fragment of the working type, in place, with the loops that lead in and out."""
    own = Region.whole(
        on_chip(f"{op.src.buffer.name}_scan", op.src.sizes, op.dst.buffer.dtype.wide, "fragment", op.span)
    )
    enter, leave = Copy(own, op.src, span=op.span), Copy(op.dst, own, span=op.span)
    return as_loop(enter), replace(op, dst=own, src=own), as_loop(leave)


def identity(op: Combiner, dtype: DType) -> Expr:
    """The value that a reduction starts from."""
    if op in ("min", "max"):
        return const(dtype.limits[op == "min"], dtype)
    return const({"&": -1, "*": 1}.get(op, 0), dtype)


def combine(op: Reduce, a: Expr, b: Expr) -> Expr:
    """One step of a reduction."""
    result = binary(op.op, a, b)
    if op.propagate_nan and a.dtype.is_float and op.op in ("min", "max"):
        return select(binary("or", call("isnan", a), call("isnan", b)), const(math.nan, a.dtype), result)
    return result
