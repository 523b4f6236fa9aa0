"""Overlaps GEMMs with a kernel's other work: loop rotation, deferred wgmma waits, and ping-pong scheduling."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile

from tilewright.backends.cuda.passes.tma_pipeline import pipelines_of
from tilewright.ir.expr import ZERO, Buffer, Expr, maximum
from tilewright.ir.loops import guarded
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import Block, Effects, Evaluate, For, Let, Parallel, Stmt, Store, Sync, effects_of
from tilewright.ir.visit import instantiate, jumps_out, map_blocks, rewrite, splice, variables_in, walk
from tilewright.passes.dataflow import backward_slice, read_only
from tilewright.passes.machine import (
    AsyncGemm,
    AwaitGemms,
    AwaitPrefetches,
    PingPongArrive,
    PingPongWait,
    Receive,
    Release,
    TileLoop,
    TmaPipeline,
)
from tilewright.passes.multibuffering import is_transfer


def _has_gemm(block: Sequence[Stmt]) -> bool:
    return any(isinstance(stmt, AsyncGemm) for stmt in walk(block))


# ---- Rotation ----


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
            not _has_gemm(tail)
            or _has_gemm(middle)
            or effects_of(head).conflicts(effects_of(tail))
            or not (effects_of(middle).writes & effects_of(tail).touches).isdisjoint(by_tma)  # No stage spans steps.
            or not all(isinstance(stmt, Let) and stmt.effects.reads <= tensors for stmt in names)
            or not fits(head + tail)
        ):
            return loop

        def tail_of(step: Expr) -> Block:
            return instantiate(names + tail, {loop.var: step})

        extent = simplify(loop.extent - 1)
        step = counter(loop.var.name, extent)
        both = instantiate(head + middle, {loop.var: step + 1})
        steady = replace(loop, var=step, extent=extent, body=both[: len(head)] + tail_of(step) + both[len(head) :])
        rotated = (*instantiate(head + middle, {loop.var: ZERO}), steady, *tail_of(maximum(extent, 0)))
        return guarded(loop.extent > 0, rotated, loop.span)

    return replace(kernel, body=rewrite(kernel.body, rotate))


# ---- Deferred waits ----


@dataclass
class _InFlight:
    """A GEMM in flight, and the releases that must wait for it."""

    gemm: AsyncGemm
    releases: list[Release] = field(default_factory=list)

    def blocks(self, stmt: Stmt) -> bool:
        own = self.gemm.effects
        if isinstance(stmt, AsyncGemm) and stmt.dst == self.gemm.dst and stmt.grid == self.gemm.grid:
            return False  # GEMMs into one accumulator are ordered by the hardware.
        received = {inner.pipeline for inner in walk([stmt]) if isinstance(inner, Receive)}
        return bool(own.conflicts(stmt.effects)) or any(release.pipeline in received for release in self.releases)


def _await(gemms: Sequence[AsyncGemm], pending: int) -> AwaitGemms:
    operands = dict.fromkeys(operand.buffer for gemm in gemms for operand in gemm.operands)
    results = dict.fromkeys(gemm.dst.buffer for gemm in gemms)
    return AwaitGemms(pending, tuple(operands), tuple(results), span=gemms[-1].span)


def _with_one_step_in_flight(loop: For, can_lag: Callable[[TmaPipeline], bool]) -> Block | None:
    """A mainloop that only issues GEMMs keeps one step's in flight, and releases their stage a step late.

    It may also load each sparse GEMM's metadata just before it, which waits for that GEMM of the previous step.
    """
    gemms = [stmt for stmt in loop.body if isinstance(stmt, AsyncGemm)]
    releases = [stmt for stmt in loop.body if isinstance(stmt, Release)]
    gemm_effects = effects_of(gemms)
    loads = {
        stmt: (AwaitGemms(len(gemms) - 1, (gemm.metadata.buffer,), span=loop.span), stmt)
        for stmt, gemm in pairwise(stmt for stmt in loop.body if not isinstance(stmt, Receive | Release))
        if isinstance(gemm, AsyncGemm) and gemm.metadata and stmt.effects.writes == {gemm.metadata.buffer}
        if stmt.effects.reads.isdisjoint(gemm_effects.writes)
    }
    scalars = [stmt for stmt in loop.body if not isinstance(stmt, AsyncGemm | Receive | Release) and stmt not in loads]
    operands = Effects(reads=frozenset(operand.buffer for gemm in gemms for operand in gemm.operands))
    if (
        not gemms
        or not all(
            isinstance(stmt, Let | Store) and stmt.effects.touches.isdisjoint(gemm_effects.touches) for stmt in scalars
        )
        or operands.conflicts(gemm_effects)
        or len({release.pipeline for release in releases}) < len(releases)
        or not all(can_lag(release.pipeline) for release in releases)
    ):
        return None
    late = guarded(loop.var > 0, [replace(release, lag=1) for release in releases], loop.span)
    body = (*splice(loop.body, {**dict.fromkeys(releases, ()), **loads}), AwaitGemms(len(gemms), span=loop.span), *late)
    # The idle wait in front pins the first values, which the C++ compiler would otherwise set on the way to the last
    # wait. That would make ptxas serialise the wgmmas.
    last = _await(gemms, 0)
    return guarded(loop.extent > 0, [replace(last, operands=()), replace(loop, body=body), last, *releases], loop.span)


def place_gemm_waits(kernel: Kernel) -> Kernel:
    """Waits for each GEMM only where its result or its operands' storage is next needed."""

    def visit(block: Block) -> Block:
        result: list[Stmt] = []
        running: list[_InFlight] = []

        def retire(count: int) -> None:
            done = [running.pop(0) for _ in range(count)]
            if done:
                result.append(_await([each.gemm for each in done], len(running)))
                result.extend(release for each in done for release in each.releases)

        for stmt in block:
            if isinstance(stmt, Release):
                readers = [each for each in running if each.gemm.effects.reads & set(stmt.pipeline.buffers)]
                (readers[-1].releases if readers else result).append(stmt)
                continue
            signals = any(isinstance(inner, Sync | Evaluate) for inner in walk([stmt]))
            is_opaque = jumps_out([stmt]) or signals or any(map(_has_gemm, stmt.blocks))
            retire(max((n + 1 for n, each in enumerate(running) if is_opaque or each.blocks(stmt)), default=0))
            lagging = _with_one_step_in_flight(stmt, lambda c: c.stages > 1) if isinstance(stmt, For) else None
            result.extend(lagging or (map_blocks(stmt, visit),))
            if isinstance(stmt, AsyncGemm):
                running.append(_InFlight(stmt))
        retire(len(running))
        return tuple(result)

    return replace(kernel, body=visit(kernel.body))


# ---- Ping-pong ----


def ping_pong_warpgroups(kernel: Kernel) -> Kernel:
    """Makes warpgroups issue a step's GEMMs in order, so that one's arithmetic overlaps another's GEMMs.

    It applies to loops whose GEMMs are issued together, and that have other work and no barrier.
    """

    def order(loop: Stmt) -> Stmt:
        if not isinstance(loop, For) or not loop.stages or any(isinstance(stmt, Sync) for stmt in walk(loop.body)):
            return loop
        issues = [index for index, stmt in enumerate(loop.body) if isinstance(stmt, AsyncGemm)]
        if len(issues) < 2 or any(map(_has_gemm, (block for stmt in loop.body for block in stmt.blocks))):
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
        return replace(
            loop, body=(*before, PingPongWait(span=loop.span), *issue, PingPongArrive(span=loop.span), *after)
        )

    return replace(kernel, body=rewrite(kernel.body, order))


def mainloop_of(body: Block) -> Stmt | None:
    """The one top-level statement with all of a tile's GEMMs and pipelined loads, if it does little else."""
    busy = [s for s in body if _has_gemm([s]) or any(isinstance(r, Receive) and r is not s for r in walk([s]))]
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
    issue = PingPongWait(span=mainloop.span), mainloop, PingPongArrive(span=mainloop.span)
    return replace(kernel, body=splice(kernel.body, {mainloop: issue}))


def describe(kernel: Kernel) -> list[str]:
    """What overlaps in the kernel, in words for its report."""
    lines = []
    for stmt in walk(kernel.body):
        match stmt:
            case AwaitPrefetches(_, buffers):
                lines.append(f"{', '.join(buffer.name for buffer in buffers)}: {buffers[0].sizes[0]} stages")
            case AwaitGemms(pending, results=results) if pending:
                lines.append(f"a GEMM overlaps {'the arithmetic' if results else 'the next step'}")
            case PingPongWait():
                lines.append("consumers ping-pong at the tensor cores")
    return list(dict.fromkeys(lines))
