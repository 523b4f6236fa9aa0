"""Keeps a loop's running sums, such as softmax's row sum, as a partial sum per lane, and reduces after the loop.

Partial sums may be scaled, and added to each other, lane by lane. So if that is all that a loop does with the
result of a reduction, the shuffles can wait.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tilewright.ir.expr import Binary, Buffer, Const, Expr, Load, binary, const, equal, select
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, For, Region, Stmt, Store
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import jumps_out, rewrite, splice, walk
from tilewright.layouts.registers import Layout
from tilewright.passes.dataflow import starts_afresh
from tilewright.passes.layout_conversion import spread_over
from tilewright.passes.machine import LaneReduce, Spread, ThreadReduce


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
    lanes: LaneReduce, loop: For, layouts: Mapping[Buffer, Layout], uniformity: Uniformity
) -> list[Buffer] | None:
    """The fragments that the reduction's result flows into, if the loop is linear in them."""
    result, layout = lanes.dst.buffer, layouts[lanes.dst.buffer]
    spreads = [stmt for stmt in walk(loop.body) if isinstance(stmt, Spread)]
    sums = [result]
    for buffer in sums:
        stores = (stmt for each in spreads for stmt in walk(each.body) if buffer in stmt.effects.reads)
        sums += [written for stmt in stores for written in stmt.outputs if written not in sums]
    if any(layouts.get(buffer) != layout or buffer.dtype != result.dtype for buffer in sums):
        return None
    inside = {stmt for each in spreads for stmt in walk(each.body)}
    for stmt in walk(loop.body):
        if stmt in inside or stmt is lanes or stmt.effects.touches.isdisjoint(sums):
            continue
        if isinstance(stmt, Spread):
            same_in_all_lanes = uniformity.varying.isdisjoint(
                named
                for inner in walk(stmt.body)
                for e in inner.expressions
                for named in (e.variables | e.buffers) - {*stmt.vars}
            )
            if (
                stmt.layout != layout
                or not same_in_all_lanes
                or not all(
                    isinstance(inner, Store) and inner.buffer in sums and _is_linear(inner.value, sums)
                    for inner in stmt.body
                    if not inner.effects.touches.isdisjoint(sums)
                )
            ):
                return None
        elif not stmt.blocks and not (isinstance(stmt, ThreadReduce) and stmt.effects.touches & {*sums} == {result}):
            return None
    return sums


def defer_lane_sums(kernel: Kernel, layouts: Mapping[Buffer, Layout]) -> Kernel:
    """Needs split reductions and resolved layout conflicts."""
    uniformity = Uniformity(kernel)

    def in_first_lane(buffer: Buffer, lanes: LaneReduce) -> Stmt:
        is_first = equal(binary("&", kernel.thread, sum(lanes.masks)), 0)

        def keep(position: Sequence[Expr]) -> Block:
            return (Store(buffer, tuple(position), select(is_first, buffer[position], const(0, buffer.dtype))),)

        return spread_over(layouts[buffer], keep, lanes.span)

    def defer(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, For):
            return loop
        for lanes in loop.body:
            if (
                isinstance(lanes, LaneReduce)
                and lanes.op == "+"
                and (sums := _sums_from(lanes, loop, layouts, uniformity))
            ):
                kept = [buffer for buffer in sums if buffer is not lanes.dst.buffer]
                rest = defer(replace(loop, body=splice(loop.body, {lanes: ()})))
                # A sum that starts afresh in each step still keeps its old value if no step reaches it.
                runs = isinstance(loop.extent, Const) and not jumps_out(loop.body)
                before = (in_first_lane(b, lanes) for b in kept if not (runs and starts_afresh(loop.body, b)))
                after = (replace(lanes, dst=Region.whole(buffer), src=Region.whole(buffer)) for buffer in kept)
                return *before, *((rest,) if isinstance(rest, Stmt) else rest), *after
        return loop

    return replace(kernel, body=rewrite(kernel.body, defer))
