"""Places the waits for asynchronous GEMMs, and the releases of their stages, as late as they can be."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from tilewright.backends.cuda.passes.tma_pipeline import DEEP_STAGES
from tilewright.ir.loops import guarded
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, Effects, Evaluate, For, Let, Stmt, Store, Sync, effects_of
from tilewright.ir.visit import jumps_out, map_blocks, splice, walk
from tilewright.passes.barriers import read_by_threads
from tilewright.passes.machine import (
    AsyncGemm,
    AwaitGemms,
    ProxyFence,
    Receive,
    Release,
    has_async_gemm,
)


@dataclass
class _InFlight:
    """A GEMM in flight, and the releases that must wait for it."""

    gemm: AsyncGemm
    releases: list[Release] = field(default_factory=list)

    def blocks(self, stmt: Stmt) -> bool:
        own = self.gemm.effects
        if isinstance(stmt, AsyncGemm) and stmt.dst == self.gemm.dst and stmt.grid == self.gemm.grid:
            return False  # GEMMs into one accumulator are ordered by the hardware.
        if isinstance(stmt, Receive) and stmt.pipeline.stages >= DEEP_STAGES:
            return any(each.pipeline is stmt.pipeline and each.lag for each in self.releases)  # It is another stage.
        received = {inner.pipeline for inner in walk([stmt]) if isinstance(inner, Receive)}
        return bool(own.conflicts(stmt.effects)) or any(release.pipeline in received for release in self.releases)


def _await(gemms: Sequence[AsyncGemm], pending: int) -> AwaitGemms:
    operands = dict.fromkeys(operand.buffer for gemm in gemms for operand in gemm.operands)
    results = dict.fromkeys(gemm.dst.buffer for gemm in gemms)
    return AwaitGemms(pending, tuple(operands), tuple(results), span=gemms[-1].span)


def _with_one_step_in_flight(loop: For) -> Block | None:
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
        or not all(release.pipeline.stages > 1 for release in releases)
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
    needs_fence = read_by_threads(kernel.body)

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
                if readers and needs_fence.intersection(stmt.pipeline.buffers):
                    result.append(ProxyFence(span=stmt.span))
                    stmt = replace(stmt, is_fenced=True)
                (readers[-1].releases if readers else result).append(stmt)
                continue
            signals = any(isinstance(inner, Sync | Evaluate) for inner in walk([stmt]))
            is_opaque = jumps_out([stmt]) or signals or any(map(has_async_gemm, stmt.blocks))
            retire(max((n + 1 for n, each in enumerate(running) if is_opaque or each.blocks(stmt)), default=0))
            lagging = _with_one_step_in_flight(stmt) if isinstance(stmt, For) else None
            result.extend(lagging or (map_blocks(stmt, visit),))
            if isinstance(stmt, AsyncGemm):
                running.append(_InFlight(stmt))
            elif isinstance(stmt, Receive):
                for each in running:
                    each.releases = [replace(x, lag=1) if x.pipeline is stmt.pipeline else x for x in each.releases]
        retire(len(running))
        return tuple(result)

    return replace(kernel, body=visit(kernel.body))
