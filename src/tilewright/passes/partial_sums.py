"""Keeps a loop's running sums, such as softmax's row sum, as a partial sum per thread, and reduces after the loop.

Partial sums may be scaled, and added to each other, thread by thread. So if that is all that a loop does with the
result of a reduction, the shuffles and the exchange between warps can wait.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewright.ir.expr import Binary, Buffer, Const, Expr, Load, Var, const, equal, select, total
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, For, Reduce, Stmt, Store
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import jumps_out, rewrite, splice, walk
from tilewright.layouts.registers import weighted
from tilewright.passes.dataflow import starts_afresh
from tilewright.passes.layout_conversion import spread_over
from tilewright.passes.layout_inference import Layouts, conflicting, unrollable_counters
from tilewright.passes.machine import Spread
from tilewright.passes.reductions import across_threads, within_thread


def _is_linear(value: Expr, sums: Collection[Buffer]) -> bool:
    """Whether each term of `value` has exactly one of `sums` as a factor."""
    match value:
        case Const(number):
            return number == 0
        case Load(buffer):
            return buffer in sums
        case Binary("+" | "-", a, b):
            return _is_linear(a, sums) and _is_linear(b, sums)
        case Binary("*", a, b):
            return any(_is_linear(x, sums) and y.buffers.isdisjoint(sums) for x, y in ((a, b), (b, a)))
    return False


def _sums_from(
    op: Reduce, loop: For, layouts: Layouts, uniformity: Uniformity, counters: frozenset[Var]
) -> list[Buffer] | None:
    """The fragments that the reduction's result flows into, if the loop is linear in them."""
    result, layout = op.dst.buffer, layouts[op.dst.buffer]
    spreads = [stmt for stmt in walk(loop.body) if isinstance(stmt, Spread)]
    sums = [result]
    for buffer in sums:
        stores = (stmt for each in spreads for stmt in walk(each.body) if buffer in stmt.effects.reads)
        sums += [written for stmt in stores for written in stmt.outputs if written not in sums]
    if any(layouts.get(buffer) != layout or buffer.dtype != result.dtype for buffer in sums):
        return None
    inside = {stmt for each in spreads for stmt in walk(each.body)}
    for stmt in walk(loop.body):
        if stmt in inside or stmt is op or stmt.effects.touches.isdisjoint(sums):
            continue
        if isinstance(stmt, Spread):
            same_in_all_threads = uniformity.varying.isdisjoint(
                named
                for inner in walk(stmt.body)
                for e in inner.expressions
                for named in (e.variables | e.buffers) - {*stmt.vars}
            )
            if (
                stmt.layout != layout
                or not same_in_all_threads
                or not set(sums).isdisjoint(conflicting(stmt, layout, layouts, counters))
                or not all(
                    isinstance(inner, Store) and inner.buffer in sums and _is_linear(inner.value, sums)
                    for inner in stmt.body
                    if not inner.effects.touches.isdisjoint(sums)
                )
            ):
                return None
        elif not stmt.blocks or any(not expr.buffers.isdisjoint(sums) for expr in stmt.expressions):
            return None
    return sums


def defer_sums(kernel: Kernel, layouts: Layouts) -> Kernel:
    """Needs inferred layouts, and reductions that are not yet split."""
    uniformity, counters = Uniformity(kernel), unrollable_counters(kernel.body)

    def in_first_thread(buffer: Buffer, op: Reduce) -> Stmt:
        along = (each for each in weighted(layouts[op.src.buffer].threads) if each[0].axis == op.axis)
        is_first = equal(total(kernel.thread // weight % digit.extent for digit, weight in along), 0)

        def keep(position: Sequence[Expr]) -> Block:
            return (Store(buffer, tuple(position), select(is_first, buffer[position], const(0, buffer.dtype))),)

        return spread_over(layouts[buffer], keep, op.span)

    def added_up(buffer: Buffer, op: Reduce) -> Block:
        def own_part(dst: Buffer) -> Block:
            if dst is buffer:
                return ()
            return (spread_over(layouts[dst], lambda at: (Store(dst, tuple(at), buffer[at[:-1]]),), op.span),)

        return across_threads(op, buffer, own_part, layouts, kernel.thread)

    def defer(loop: Stmt) -> Block:
        if not isinstance(loop, For):
            return (loop,)
        for op in loop.body:
            if (
                type(op) is Reduce
                and op.op == "+"
                and any(digit.axis == op.axis for digit in layouts[op.src.buffer].threads)
                and (sums := _sums_from(op, loop, layouts, uniformity, counters))
            ):
                kept = [buffer for buffer in sums if buffer is not op.dst.buffer]
                rest = defer(replace(loop, body=splice(loop.body, {op: (within_thread(op, op.dst.buffer),)})))
                # A sum that starts afresh in each step still keeps its old value if no step reaches it.
                runs = isinstance(loop.extent, Const) and not jumps_out(loop.body)
                before = (in_first_thread(b, op) for b in kept if not (runs and starts_afresh(loop.body, b)))
                return *before, *rest, *(stmt for buffer in kept for stmt in added_up(buffer, op))
        return (loop,)

    return replace(kernel, body=rewrite(kernel.body, defer))
