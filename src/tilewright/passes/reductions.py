"""Splits each reduction into parts: within a thread, across lanes by shuffles, and the rest through shared memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tilewright.ir.expr import ZERO, Buffer, Expr, const, equal, on_chip, select
from tilewright.ir.loops import combine
from tilewright.ir.program import WARP, Kernel
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import Block, For, Reduce, Region, Stmt, Store
from tilewright.ir.visit import rewrite
from tilewright.layouts.blocked import coalesced
from tilewright.layouts.registers import Digit, Layout, weighted
from tilewright.passes.layout_conversion import spread_over
from tilewright.passes.layout_inference import Layouts
from tilewright.passes.machine import LaneReduce, ThreadReduce

MOST_REPEATED_PARTS = 32  # That every holder reads. With more, one thread adds each result's parts, and shares it.


def _lane_masks(layout: Layout, axis: int) -> tuple[tuple[int, ...], list[Digit]]:
    """The XOR masks that pair lanes along `axis`, and the thread digits with those lanes made replicas."""
    masks, digits = [], []
    for digit, weight in weighted(layout.threads):
        while (
            digit.axis == axis
            and digit.extent % 2 == 0
            and WARP % (2 * weight) == 0
            and layout.thread_count % WARP == 0
        ):
            masks.append(weight)
            digits.append(Digit(2))
            digit, weight = digit.split(2)[1], 2 * weight
        digits.append(digit)
    return tuple(masks), digits


def within_thread(op: Reduce, dst: Buffer) -> ThreadReduce:
    return ThreadReduce(Region.whole(dst), op.src, op.axis, op.op, op.absolute, False, op.propagate_nan, span=op.span)


def _broadcast(result: Buffer, home: Layout, first: Layout, thread: Expr) -> Block:
    """Where all parts but the `first` are padding, its holders have the result, and need not wait to read it back."""
    shared = on_chip(f"{result.name}_shared", home.shape, result.dtype, "shared", result.span)
    is_first = equal(first.element(thread, ZERO)[-1], 0)
    send = spread_over(first, lambda at: (Store(shared, tuple(at[:-1]), result[at[:-1]]),), result.span)
    take = spread_over(
        home, lambda at: (Store(result, tuple(at), select(is_first, result[at], shared[at])),), result.span
    )
    return send, take


def across_threads(
    op: Reduce, result: Buffer, own_part: Callable[[Buffer], Block], layouts: Layouts, thread: Expr
) -> Block:
    """Combines into `result` the parts of the threads along the axis. `own_part` puts a thread's in a fragment."""
    home = layouts[result]
    masks, digits = _lane_masks(layouts[op.src.buffer], op.axis)

    def in_warp(dst: Buffer) -> Block:
        whole, how = Region.whole(dst), (op.axis, op.op, op.absolute, False, op.propagate_nan)
        return *own_part(dst), LaneReduce(whole, whole, *how, masks=masks, span=op.span)

    # The threads that are left along the axis each hold one part, and number the parts' new last axis.
    count, threads = 1, []
    for digit in digits:
        if digit.axis == op.axis:
            threads.append(Digit(digit.extent, len(home.shape), count))
            count *= digit.extent
        else:
            threads.append(digit if digit.axis is None else replace(digit, axis=digit.axis - (digit.axis > op.axis)))
    if count == 1:
        return in_warp(result)
    if all(digit.stride >= op.src.sizes[op.axis] for digit in digits if digit.axis == op.axis and digit.extent > 1):
        first = Layout((*home.shape, 1), tuple(threads), home.registers)
        return *in_warp(result), *_broadcast(result, home, first, thread)
    parts = on_chip(f"{result.name}_parts", (*home.shape, count), result.dtype, "fragment", op.span)
    layouts[parts] = Layout(parts.sizes, tuple(threads), home.registers)

    def add_parts(into: Buffer, position: Sequence[Expr]) -> Block:
        part, at = counter("part", count - 1), tuple(position)
        add = Store(into, at, combine(op, into[at], parts[(*at, part + 1)]))
        return Store(into, at, parts[(*at, 0)]), For(part, const(count - 1), (add,), unroll=count <= 2 * WARP)

    if home.replicas == 1 or home.register_count == 1 or count * home.register_count <= MOST_REPEATED_PARTS:
        return *in_warp(parts), spread_over(home, partial(add_parts, result), op.span)
    once, shared = (
        on_chip(f"{result.name}_{scope}", home.shape, result.dtype, scope, op.span) for scope in ("fragment", "shared")
    )
    alone = layouts[once] = coalesced(home.shape, home.thread_count, widest=1).without_replicas()
    return (
        *in_warp(parts),
        spread_over(alone, lambda at: (*add_parts(once, at), Store(shared, tuple(at), once[at])), op.span),
        spread_over(home, lambda at: (Store(result, tuple(at), shared[at]),), op.span),
    )


def split_reductions(kernel: Kernel, layouts: Layouts) -> Kernel:
    """Every holder of a result adds the same parts in the same order, so replicas agree."""

    def split(op: Stmt) -> Stmt | Block:
        if type(op) is not Reduce:
            return op
        return across_threads(op, op.dst.buffer, lambda dst: (within_thread(op, dst),), layouts, kernel.thread)

    return replace(kernel, body=rewrite(kernel.body, split))
