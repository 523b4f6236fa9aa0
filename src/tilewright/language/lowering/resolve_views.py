"""Replaces the accesses of a view by accesses of its storage."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from tilewright.errors import ProgramError, Span
from tilewright.ir import expr as ir
from tilewright.ir.expr import Access, Address, Buffer, Expr, Load, Var
from tilewright.ir.loops import as_loop, atomic_where, guarded, inside, over, read
from tilewright.ir.simplify import counter, is_multiple, simplify, variable_for
from tilewright.ir.stmt import (
    Atomic,
    Block,
    Break,
    Continue,
    Copy,
    Evaluate,
    Fill,
    For,
    Gemm,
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
from tilewright.ir.visit import map_exprs, map_fields, rewrite, rewriter, substitute_in, walk, with_ancestors
from tilewright.language.core.formats import DECLARED, Format
from tilewright.language.core.views import View


def _standing_for(op: Copy | Fill | Im2col, loop: Parallel) -> Parallel:
    return replace(loop, corner=op.dst.starts, source=op.expressions)


def _loop_of(op: Copy | Fill | Im2col) -> Parallel:
    return _standing_for(op, as_loop(op))


def _packing_loop(op: Copy | Fill, view: View) -> Stmt:
    """A copy into a view whose elements share their storage, in runs that fill it."""
    dst, run = op.dst, view.base_bits // view.bits
    is_along_rows = dst.axes[-1] == len(dst.starts) - 1
    if not is_along_rows or not all(
        is_multiple(each, run) for each in (dst.starts[-1], dst.shape[-1], dst.buffer.shape[-1])
    ):
        return _loop_of(op)

    def body(position: Sequence[Expr]) -> Block:
        places = [(*position[:-1], position[-1] * run + offset) for offset in range(run)]
        values = [op.value if isinstance(op, Fill) else read(op.src, place) for place in places]
        first = tuple(map(simplify, dst.element(places[0])))
        return guarded(inside(dst.buffer, first), view.store(first, values, op.span), op.span)

    return _standing_for(op, over((*dst.shape[:-1], simplify(dst.shape[-1] // run)), body, op.span))


def _goes_through_runs(view: View, var: Var, extent: Expr, around: Sequence[Stmt], store: Store) -> bool:
    """Whether a loop's `var` counts through whole runs of the store's elements. `around` starts with that loop."""
    run, number = view.base_bits // view.bits, simplify(view.number_of(store.indices))
    first, statements = simplify(number - var), list(walk(around[0].blocks[0]))
    changing = {var, *(bound for stmt in statements for bound in stmt.binds)}

    def treats_runs_alike(test: Expr) -> bool:
        """A test of anything else could give the elements of one run to different threads."""
        is_steady = changing.isdisjoint(test.variables) and not test.buffers
        return is_steady or (
            test.variables <= number.variables | view.variables and all(b.scope == "global" for b in test.buffers)
        )

    return (
        not (first.buffers or first.variables & changing)
        and is_multiple(first, run)
        and is_multiple(extent, run)
        and all(treats_runs_alike(stmt.condition) for stmt in around if isinstance(stmt, If))
        and not any(isinstance(stmt, Break | Continue) for stmt in statements)
    )


def _in_whole_runs(body: Block, view: View) -> Block:
    """Gives the single stores that share an element of the storage to one thread, which makes them in order.

    Where no loop allows that, they are atomic.
    """
    run = view.base_bits // view.bits

    def is_sequential(store: Store, around: Sequence[Stmt]) -> bool:
        own = list(takewhile(lambda stmt: not isinstance(stmt, Parallel), reversed(around)))[::-1]
        loops = ((loop, own[depth:]) for depth, loop in enumerate(own) if isinstance(loop, For))
        return any(_goes_through_runs(view, loop.var, loop.extent, inner, store) for loop, inner in loops)

    def exposed(block: Block) -> list[tuple[Store, Sequence[Stmt]]]:
        stores = (
            (s, around) for s, around in with_ancestors(block) if isinstance(s, Store) and s.buffer is view.buffer
        )
        return [each for each in stores if not is_sequential(*each)]

    def split(loop: Stmt) -> Stmt:
        if not isinstance(loop, Parallel) or not (stores := exposed((loop,))):
            return loop
        for axis, (var, extent) in enumerate(zip(loop.vars, loop.extents, strict=True)):
            if all(_goes_through_runs(view, var, extent, around, store) for store, around in stores):
                variables, extents, within = list(loop.vars), list(loop.extents), counter("within", run)
                extents[axis] = simplify(extent // run)
                variables[axis] = counter(var.name, extents[axis])
                inner = substitute_in(loop.body, {var: variables[axis] * run + within})
                in_order = For(within, ir.const(run), inner, unroll=True, span=loop.span)
                return replace(loop, vars=tuple(variables), extents=tuple(extents), body=(in_order,))
        return loop

    def atomic(store: Stmt) -> Stmt | Block:
        if not (isinstance(store, Store) and store in lone):
            return store
        if view.base.scope == "fragment" or not view.base.dtype.is_integer:
            message = f"a single element of `{view.buffer.name}` cannot be stored: it shares its storage with others"
            raise ProgramError(message, store.span, help=f"store aligned runs of {run}, in one loop")
        lets, indices = _settled(store)
        return *lets, *view.store_atomically(indices, lets[0].var, store.span)

    body = rewrite(body, split)
    lone = {store for store, _ in exposed(body)}
    return rewrite(body, atomic) if lone else body


def _settled(store: Store) -> tuple[list[Let], tuple[Expr, ...]]:
    """For a store that takes several steps: names for its value and then its indices, and the indices to use."""
    lets = [Let(variable_for("value", each), each, span=store.span) for each in (store.value, *store.indices)]
    return lets, tuple(let.var if let.value.buffers else let.value for let in lets[1:])


def _element_by_element(op: Stmt, buffer: Buffer) -> Stmt | Block:
    """A tile operation that names `buffer`, in a form in which only loops touch it."""
    if isinstance(op, Copy | Fill | Im2col):
        return _loop_of(op) if buffer in op.effects.touches else op
    if not isinstance(op, Gemm | Reduce | Scan) or buffer not in op.effects.touches:
        return op
    before: list[Stmt] = []
    after: list[Stmt] = []

    def through_a_copy(region: Any) -> Any:
        if not isinstance(region, Region) or region.buffer is not buffer:
            return region
        copy = Region.whole(
            ir.on_chip(f"{buffer.name}_copy", region.sizes or (1,), buffer.dtype, buffer.scope, op.span)
        )
        wide = region if region.axes else replace(region, axes=(0,), shape=(ir.ONE,))
        if region is not op.dst or buffer in op.inputs:
            before.append(_loop_of(Copy(copy, wide, span=op.span)))
        if region is op.dst:
            after.append(_loop_of(Copy(wide, copy, span=op.span)))
        return copy if region.axes else replace(copy, axes=(), shape=())

    direct = map_fields(op, through_a_copy)
    return *before, direct, *after


def resolve(body: Block, view: View) -> Block:
    """`body` with every access of the view replaced by accesses of its storage."""
    buffer, same_width = view.buffer, view.bits == view.base_bits and not view.format

    def refuse(what: str, span: Span | None) -> ProgramError:
        return ProgramError(f"{what} cannot go through `{buffer.name}`, a view with another type", span)

    def expand(stmt: Stmt) -> Stmt | Block:
        if isinstance(stmt, Copy | Fill) and stmt.dst.buffer is buffer and view.bits < view.base_bits:
            return _packing_loop(stmt, view)
        return _element_by_element(stmt, buffer)

    def load(expr: Expr) -> Expr:
        if not isinstance(expr, Access) or expr.buffer is not buffer:
            return expr
        if isinstance(expr, Load):
            return view.load(expr.indices)
        if view.base.dtype != buffer.dtype or view.base_format:
            raise refuse("a pointer", buffer.span)
        return Address(view.base, view.place(expr.indices))

    def store(stmt: Stmt) -> Stmt | Block:
        if isinstance(stmt, Store) and stmt.buffer is buffer:
            if view.bits <= view.base_bits:
                return view.store(stmt.indices, [stmt.value], stmt.span)
            lets, indices = _settled(stmt)
            return *lets, *view.store(indices, [lets[0].var], stmt.span)
        if isinstance(stmt, Atomic) and stmt.buffer is buffer:
            if not same_width or view.base.dtype != buffer.dtype:
                raise refuse("an atomic", stmt.span)
            place, exists = view.place(stmt.indices), view.exists(stmt.indices)
            if view.base.absolute:
                return atomic_where(exists, replace(stmt, buffer=view.base, indices=place))
            return replace(stmt, buffer=view.base, indices=(simplify(ir.select(exists, place[0], -1)), *place[1:]))
        return (
            map_fields(stmt, lambda value: view.base if value is buffer else value)
            if isinstance(stmt, Evaluate)
            else stmt
        )

    body, base = rewrite(body, expand), view.base
    has_single_stores = any(isinstance(stmt, Store) and stmt.buffer is buffer for stmt in walk(body))
    if view.bits < view.base_bits and has_single_stores and base.scope != "local":
        body = _in_whole_runs(body, view)
        if base.scope == "shared":  # Such a store reads its storage first.
            body = (Fill(Region.whole(base), ir.const(0, base.dtype), span=buffer.span), *body)
    return rewrite(map_exprs(body, rewriter(load)), store)


def keep_rounded(body: Block, buffer: Buffer, format: Format) -> Block:
    """Rounds whatever is stored to an on-chip buffer that was declared with a format."""

    def expand(stmt: Stmt) -> Stmt | Block:
        is_same = isinstance(stmt, Copy) and DECLARED.get(stmt.src.buffer) is format
        return _element_by_element(stmt, buffer) if buffer in stmt.outputs and not is_same else stmt

    def round_value(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Store) or stmt.buffer is not buffer:
            return stmt
        return replace(stmt, value=format.rounded(stmt.value.value if isinstance(stmt.value, ir.Cast) else stmt.value))

    return rewrite(rewrite(body, expand), round_value)
