"""Ping-pong: makes warpgroups or consumers take turns at the tensor cores."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.backends.cuda.passes.tma_pipeline import pipelines_of
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, For, Let, Parallel, Stmt, Sync
from tilewright.ir.visit import rewrite, splice, walk
from tilewright.passes.machine import (
    AsyncGemm,
    AwaitGemms,
    PingPongArrive,
    PingPongWait,
    Receive,
    TileLoop,
    has_async_gemm,
)


def _in_turn(issue: Sequence[Stmt]) -> Block:
    return PingPongWait(span=issue[0].span), *issue, PingPongArrive(span=issue[0].span)


def ping_pong_warpgroups(kernel: Kernel) -> Kernel:
    """Makes warpgroups issue a step's GEMMs in order, so that one's arithmetic overlaps another's GEMMs.

    It applies to loops whose GEMMs are issued together, and that have other work and no barrier.
    """

    def order(loop: Stmt) -> Stmt:
        if not isinstance(loop, For) or not loop.stages or any(isinstance(stmt, Sync) for stmt in walk(loop.body)):
            return loop
        issues = [index for index, stmt in enumerate(loop.body) if isinstance(stmt, AsyncGemm)]
        if len(issues) < 2 or any(map(has_async_gemm, (block for stmt in loop.body for block in stmt.blocks))):
            return loop
        before, issue, after = (
            loop.body[: issues[0]],
            loop.body[issues[0] : issues[-1] + 1],
            loop.body[issues[-1] + 1 :],
        )
        has_arithmetic = any(
            buffer.scope == "fragment" for stmt in after if stmt.blocks for buffer in stmt.effects.writes
        )
        if not has_arithmetic or not all(isinstance(stmt, AsyncGemm | Receive | Let) for stmt in issue):
            return loop
        return replace(loop, body=(*before, *_in_turn(issue), *after))

    return replace(kernel, body=rewrite(kernel.body, order))


def mainloop_of(body: Block) -> Stmt | None:
    """The one top-level statement with all of a tile's GEMMs and pipelined loads, if it does little else."""
    busy = [s for s in body if has_async_gemm([s]) or any(isinstance(r, Receive) and r is not s for r in walk([s]))]
    once = [stmt.pipeline for stmt in body if isinstance(stmt, Receive)]
    if len(busy) != 1 or len(set(once)) < len(once) or set(once) & set(pipelines_of(tuple(busy))):
        return None
    waits = [stmt for stmt in walk(busy) if isinstance(stmt, AwaitGemms)]
    only_gemms = not any(isinstance(stmt, Parallel) for stmt in walk(busy))
    return busy[0] if only_gemms and any(wait.pending for wait in waits) else None


def ping_pong_tiles(kernel: Kernel) -> Kernel:
    """Orders the mainloops of consumers that take alternate tiles, so that one's epilogue overlaps the other's."""
    mainloop = mainloop_of(next(stmt for stmt in kernel.body if isinstance(stmt, TileLoop)).body)
    assert mainloop is not None
    return replace(kernel, body=splice(kernel.body, {mainloop: _in_turn([mainloop])}))
