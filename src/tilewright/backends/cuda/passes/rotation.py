"""Loop rotation: moves the start of each step of a mainloop into the step before, where a GEMM hides it."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from tilewright.backends.cuda.passes.tma_pipeline import DEEP_STAGES
from tilewright.ir.expr import FALSE, ZERO, Buffer, Expr, maximum
from tilewright.ir.loops import guarded
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import Block, Copy, For, Let, Parallel, Region, Stmt, effects_of
from tilewright.ir.visit import (
    buffers_in,
    instantiate,
    jumps_out,
    relocate,
    rewrite,
    variables_in,
)
from tilewright.passes.dataflow import backward_slice, read_only
from tilewright.passes.machine import (
    AsyncGemm,
    Receive,
    Release,
    has_async_gemm,
)
from tilewright.passes.multibuffering import is_transfer

MOST_SCALES = 1024  # The elements of a fragment that is worth loading a step early, and holding twice.


def _rotated(loop: For, early: Block, late: Block, interleave: Callable[[Block, Block], Block]) -> Block:
    """A loop over `early; late`, as one that interleaves the next step's `early` with each step's `late`."""
    extent = simplify(loop.extent - 1)
    step = counter(loop.var.name, extent)

    def at(block: Block, number: Expr) -> Block:
        return instantiate(block, {loop.var: number})

    steady = replace(loop, var=step, extent=extent, body=interleave(at(early, step + 1), at(late, step)))
    return guarded(loop.extent > 0, (*at(early, ZERO), steady, *at(late, maximum(extent, 0))), loop.span)


def rotate_loops(kernel: Kernel, by_tma: Collection[Buffer], fits: Callable[[Sequence[Stmt]], bool]) -> Kernel:
    """Moves a loop's last GEMM behind the next step's first, so that it overlaps the arithmetic, such as a softmax.

    `head; middle; tail` becomes `head(k); tail(k - 1); middle(k)`, which is legal if head and tail are independent.
    `fits` says whether there are enough registers for these GEMMs to be in flight together.
    """
    tensors = read_only(kernel)

    def only_issues(stmt: Stmt) -> bool:
        return isinstance(stmt, AsyncGemm) or (is_transfer(stmt) and stmt.outputs[0] in by_tma)

    def rotate(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, For) or not loop.stages or jumps_out(loop.body):
            return loop
        body = loop.body
        start = next((index for index, stmt in enumerate(body) if isinstance(stmt, AsyncGemm)), len(body))
        head = body[:start] + tuple(takewhile(only_issues, body[start:]))
        tail = tuple(takewhile(only_issues, reversed(body[len(head) :])))[::-1]
        middle = body[len(head) : len(body) - len(tail)]
        names = backward_slice(head + middle, lambda _: False, variables_in(tail))
        if (
            not has_async_gemm(tail)
            or has_async_gemm(middle)
            or effects_of(head).conflicts(effects_of(tail))
            or not (effects_of(middle).writes & effects_of(tail).touches).isdisjoint(by_tma)  # No stage spans steps.
            or not all(isinstance(stmt, Let) and stmt.effects.reads <= tensors for stmt in names)
            or not fits(head + tail)
        ):
            return loop

        cut = len(head)
        return _rotated(loop, head + middle, names + tail, lambda early, late: early[:cut] + late + early[cut:])

    return replace(kernel, body=rewrite(kernel.body, rotate))


def load_ahead_of_promotions(kernel: Kernel) -> Kernel:
    """In a loop that *promotes*, or adds each product to totals in registers, loads the next step's scales early.

    Two warpgroups keep the tensor cores busy only if little but a promotion lies between the GEMMs of each. So
    `loads; GEMMs; promotion` becomes `GEMMs(k); loads(k + 1); promotion(k)`, with the loads under the last GEMM.
    """
    tensors = read_only(kernel)

    def rotate(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, For) or loop.stages < DEEP_STAGES or jumps_out(loop.body):
            return loop
        gemms = [stmt for stmt in loop.body if isinstance(stmt, AsyncGemm)]
        if not gemms or any(op.accumulate is not FALSE or op.a.buffer.scope != "shared" for op in gemms):
            return loop
        start, end = loop.body.index(gemms[0]), loop.body.index(gemms[-1]) + 1
        end += len(list(takewhile(lambda stmt: isinstance(stmt, Release), loop.body[end:])))
        head, middle, tail = loop.body[:start], loop.body[start:end], loop.body[end:]
        names = backward_slice(head, lambda _: False, variables_in(middle + tail))
        loads, promotion = effects_of([stmt for stmt in head if not isinstance(stmt, Receive)]), effects_of(tail)
        if (
            not tail
            or not all(isinstance(stmt, Let | Parallel | Copy | Receive | Release) for stmt in head + tail)
            or not all(isinstance(stmt, Let) and stmt.effects.reads <= tensors for stmt in names)
            or not all(buffer.scope == "fragment" for buffer in loads.writes | promotion.touches - tensors)
            or any(math.prod(buffer.sizes) > MOST_SCALES for buffer in loads.writes)
            or not loads.touches.isdisjoint(promotion.writes | {op.dst.buffer for op in gemms})
        ):
            return loop
        # The promotion gets a copy of what the next step's loads replace.
        for scales in (buffer for buffer in buffers_in(tail) if buffer in loads.writes):
            kept = replace(scales, name=f"{scales.name}_kept")
            middle = (*middle, Copy(Region.whole(kept), Region.whole(scales), span=loop.span))
            tail = relocate(tail, scales, kept)
        cut = len(names + middle)
        return _rotated(loop, head, names + middle + tail, lambda early, late: late[:cut] + early + late[cut:])

    return replace(kernel, body=rewrite(kernel.body, rotate))
