"""Canonicalisation: brings a kernel to the few forms that later passes know."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from tilewright.errors import ProgramError
from tilewright.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    Buffer,
    Const,
    Expr,
    Load,
    Var,
    all_of,
    call,
    cast,
    ceildiv,
    equal,
    minimum,
    on_chip,
    static,
)
from tilewright.ir.loops import as_loop, combine, guarded, nest, over, read, scanned_in_place, write
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import bounds, counter, linear, negated, simplify, variable_for
from tilewright.ir.stmt import (
    Assert,
    Block,
    Break,
    Copy,
    Fill,
    For,
    Gemm,
    If,
    Im2col,
    Let,
    Parallel,
    Print,
    Reduce,
    Region,
    Scan,
    Stmt,
    Store,
    TileOp,
    While,
)
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import (
    instantiate,
    map_blocks,
    map_exprs,
    rewrite,
    rewrite_blocks,
    subexpressions,
    substitute_in,
)
from tilewright.passes.fragment_access import accesses_in, stores_in

LONGEST_STATIC_EXTENT = 1 << 16


def simplified(block: Block) -> Block:
    def simplify_unless_bound(expr: Expr) -> Expr:
        return expr if isinstance(expr, Var) else simplify(expr)

    def prune(stmt: Stmt) -> Stmt | Block:
        match stmt:
            case If(Const(taken), body, orelse):
                return body if taken else orelse
            case For(_, Const(extent)) if extent <= 0:
                return ()
            case Parallel(extents=shape) | TileOp(Region(shape=shape)) if any(bounds(e)[1] <= 0 for e in shape):
                return ()
        return stmt

    return rewrite(map_exprs(block, simplify_unless_bound), prune)


def simplify_all(kernel: Kernel) -> Kernel:
    """Simplifies every expression, and drops the branches and loops that cannot run."""
    return replace(kernel, body=simplified(kernel.body))


def for_each_thread(stmt: Stmt, uniformity: Uniformity) -> Block:
    """If each thread names its own destination for a tile operation, the loops with which it does that alone."""
    corner = stmt.dst.starts if isinstance(stmt, Copy | Fill) else stmt.corner if isinstance(stmt, Parallel) else ()
    if not uniformity.varies(*corner) or any(buffer.scope == "fragment" for buffer in stmt.effects.touches):
        return ()
    loop = as_loop(stmt) if isinstance(stmt, Copy | Fill) else stmt
    assert isinstance(loop, Parallel)
    return nest(loop.vars, loop.extents, loop.body, stmt.span)


def normalise_thread_level_code(kernel: Kernel) -> Kernel:
    """Gives the statements outside parallel loops a form that barriers can be placed in.

    Afterwards no condition reads a fragment or writable memory, a store to memory reads none of its own buffer,
    and a store or print on which all threads agree is left to the first.
    """
    uniformity = Uniformity(kernel)

    def bind(name: str, value: Expr, stmt: Stmt) -> Let:
        let = Let(variable_for(name, value), value, span=stmt.span)
        if uniformity.varies(value):
            uniformity.varying.add(let.var)
        return let

    def reads_tiles(expr: Expr) -> bool:
        return any(buffer.scope != "local" for buffer in expr.buffers)

    def visit(block: Block, divergent: bool) -> Block:
        return tuple(new for stmt in block for new in settle(stmt, divergent))

    def settle(stmt: Stmt, divergent: bool) -> Block:
        if own := for_each_thread(stmt, uniformity):
            return visit(own, True)
        match stmt:
            case Parallel() | TileOp() if divergent or uniformity.varies(*stmt.expressions):
                raise ProgramError(
                    "this operation needs all threads of the block, but it depends on the thread",
                    stmt.span,
                    help="make its conditions and offsets the same for whole warps, or use T.Parallel",
                )
            case Parallel():
                return (replace(stmt, corner=(), source=()),)
            case If(condition) if reads_tiles(condition):
                let = bind("condition", condition, stmt)
                return let, *settle(replace(stmt, condition=let.var), divergent)
            case While(condition, body) if reads_tiles(condition):
                leave = If(call("not", condition), (Break(),), span=stmt.span)
                return settle(replace(stmt, condition=TRUE, body=(leave, *body)), divergent)
            case Store(buffer, _, value) if buffer.scope == "shared" and buffer in value.buffers and not divergent:
                let = bind("value", value, stmt)
                return let, *settle(replace(stmt, value=let.var), divergent)
            case Store(Buffer(scope="global" | "shared")) | Print():
                if not divergent and not uniformity.varies(*stmt.expressions):
                    return guarded(equal(kernel.thread, 0), [stmt], stmt.span)
        return (map_blocks(stmt, lambda inner: visit(inner, divergent or uniformity.diverges(stmt))),)

    return replace(kernel, body=visit(kernel.body, False))


def fold_clear_into_gemm(kernel: Kernel) -> Kernel:
    """Drops a zero fill whose next use is a GEMM: wgmma can ignore the old accumulator for free."""

    def fold(block: Block) -> Sequence[Stmt]:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Gemm) and stmt.dst.buffer not in (stmt.a.buffer, stmt.b.buffer):
                last = next((s for s in reversed(result) if stmt.dst.buffer in s.effects.touches or s.blocks), None)
                match last:
                    case Fill(dst, Const(0)) if dst == stmt.dst:
                        result.remove(last)
                        stmt = replace(stmt, accumulate=FALSE)
            result.append(stmt)
        return result

    return replace(kernel, body=rewrite_blocks(kernel.body, fold))


def _on_whole_fragments(op: Reduce) -> Block:
    """A reduction from one whole fragment into a new one, with the loops that lead in and out."""
    before: list[Stmt] = []
    src, name, dtype = op.src, op.dst.buffer.name, op.dst.buffer.dtype
    if src.buffer.scope != "fragment" or not src.is_whole:
        src = Region.whole(on_chip(f"{src.buffer.name}_part", src.sizes, src.buffer.dtype, "fragment", op.span))
        before.append(as_loop(Copy(src, op.src, span=op.span)))
    wide, axis = dtype.wide, src.axes[op.axis]
    if src.buffer.dtype != dtype and wide != dtype:
        rounded = Region.whole(on_chip(f"{src.buffer.name}_rounded", src.buffer.sizes, dtype, "fragment", op.span))
        before.append(as_loop(Copy(rounded, Region.whole(src.buffer), span=op.span)))
        src = replace(src, buffer=rounded.buffer)
    sizes = [size for index, size in enumerate(src.buffer.sizes) if index != axis]
    result = Region.whole(on_chip(f"{name}_reduced", sizes, wide, "fragment", op.span))
    kept = tuple(each - (each > axis) for each in src.axes if each != axis)
    seen_as_dst = Region(result.buffer, result.starts, kept, op.dst.shape)

    def finish(position: Sequence[Expr]) -> Block:
        value = read(seen_as_dst, position)
        value = combine(op, cast(read(op.dst, position), wide), value) if op.accumulate else value
        return write(op.dst, position, value, op.span)

    reduce = replace(op, dst=result, src=Region.whole(src.buffer), axis=axis, accumulate=False)
    return *before, reduce, over(op.dst.shape, finish, op.span)


def _reach(var: Var, accesses: Iterable[Expr]) -> float:
    """The value of `var` from which one of the accesses would be past the end of a fragment."""
    ends = (
        size - bounds(simplify(index - var))[0]
        for access in accesses
        if isinstance(access, Load) and access.buffer.scope == "fragment"
        for index, size in zip(access.indices, access.buffer.sizes, strict=True)
        if linear(index).terms.get(var) == 1
    )
    return min((end for end in ends if end > 0), default=math.inf)


def _cut_at_fragments(loop: Parallel) -> Block:
    """Cuts a run-time extent where a fragment ends, so that the iterations which reach that have a static bound."""
    if all(isinstance(extent, Const) for extent in loop.extents):
        return (loop,)
    sure = [stmt for stmt in loop.body if isinstance(stmt, Let | Store)]
    unguarded = [*stores_in(sure), *subexpressions(*(expr for stmt in sure for expr in stmt.expressions), eager=True)]
    for axis, (var, extent) in enumerate(zip(loop.vars, loop.extents, strict=True)):
        reach = _reach(var, accesses_in(loop.body, "fragment"))
        if isinstance(extent, Const) or reach >= bounds(extent)[1]:
            continue

        def part(first: int, length: Expr, axis: int = axis, var: Var = var) -> Block:
            own = counter(var.name, length)
            variables, extents = list(loop.vars), list(loop.extents)
            variables[axis], extents[axis] = own, length
            body = simplified(instantiate(loop.body, {var: own + first}))
            return _cut_at_fragments(Parallel(tuple(variables), tuple(extents), body, span=loop.span)) if body else ()

        end = int(reach)
        if overrun := [store.buffer.name for store in stores_in(sure) if _reach(var, [store]) == end]:
            runs = all_of(other > 0 for other in loop.extents if other is not extent)
            beyond: Block = (Assert(negated(runs), f"a store lies outside `{overrun[0]}`", span=loop.span),)
        else:
            beyond = () if _reach(var, unguarded) == end else part(end, simplify(extent - end))
        return *part(0, minimum(extent, end)), *guarded(extent > end, beyond, loop.span)
    return (loop,)


def _with_static_extents(loop: Parallel, threads: int) -> Parallel:
    """An equal loop over a static box of at least one axis. A long run-time axis is walked in chunks."""
    if not loop.vars:
        return replace(loop, vars=(counter("i", 1),), extents=(ONE,))
    variables, extents, body = list(loop.vars), list(loop.extents), loop.body
    for axis, (var, extent) in reversed(list(enumerate(zip(loop.vars, loop.extents, strict=True)))):
        if isinstance(extent, Const) and static(extent) <= LONGEST_STATIC_EXTENT:
            continue
        limit = int(bounds(extent)[1]) if bounds(extent)[1] <= LONGEST_STATIC_EXTENT else None
        size = limit if limit is not None else 8 * threads if axis == len(variables) - 1 else 1
        variables[axis], extents[axis] = counter(var.name, size), cast(size, ONE.dtype)
        chunks = simplify(ceildiv(extent, size)) if limit is None else ONE
        chunk = counter(f"{var.name}_chunk", chunks)
        index = simplify(chunk * size + variables[axis])
        body = guarded(index < extent, substitute_in(body, {var: index}), loop.span)
        if limit is None:
            body = (For(chunk, chunks, body, span=loop.span),)
    return replace(loop, vars=tuple(variables), extents=tuple(extents), body=body)


def expand_tile_operations(kernel: Kernel, keep: Collection[Buffer]) -> Kernel:
    """Leaves only static parallel loops, GEMMs, whole-fragment reductions and scans, and the loads into `keep`."""

    def expand(stmt: Stmt) -> Stmt | Block:
        match stmt:
            case Fill() | Copy() | Im2col() if stmt.dst.buffer not in keep:
                return as_loop(stmt)
            case Reduce():
                return _on_whole_fragments(stmt)
            case Scan():
                return scanned_in_place(stmt)
        return stmt

    def cut(stmt: Stmt) -> Stmt | Block:
        return _cut_at_fragments(stmt) if isinstance(stmt, Parallel) else stmt

    def make_static(stmt: Stmt) -> Stmt:
        return _with_static_extents(stmt, kernel.threads) if isinstance(stmt, Parallel) else stmt

    return simplify_all(replace(kernel, body=rewrite(rewrite(rewrite(kernel.body, expand), cut), make_static)))
