"""Keeps the tensor cores busy in a cp.async pipeline, where the threads that feed them also issue the loads."""

from dataclasses import replace

from tilewright.ir.expr import Buffer, const, equal, static
from tilewright.ir.loops import guarded
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, For, Let, Region, Stmt, Store, Sync, effects_of
from tilewright.ir.visit import map_fields, rewrite, splice, walk
from tilewright.passes.layout_conversion import spread_over
from tilewright.passes.layout_inference import Layouts
from tilewright.passes.machine import AsyncGemm, AwaitPrefetches, CommitPrefetches, ProxyFence, Spread, WarpGemm
from tilewright.passes.sparsity import FIRST_PLACES

SPARE_REGISTERS = 48


def _is_gemm_loop(stmt: Stmt) -> bool:
    """Whether this is a GEMM's loop over its mma.sync steps along K."""
    return isinstance(stmt, For) and bool(stmt.body) and isinstance(stmt.body[-1], WarpGemm)


def _with_loads_inside(loop: For, gemm_loop: For) -> tuple[For, For]:
    """Spreads the next stage's cp.async loads among the GEMM's steps."""
    before = loop.body[: loop.body.index(gemm_loop)]
    loads = [stmt for stmt in before if isinstance(stmt, Spread) and stmt.prefetch]
    commits = [stmt for stmt in before if isinstance(stmt, CommitPrefetches)]
    if not loads or any(isinstance(stmt, Sync) for stmt in walk(before[before.index(loads[0]) :])):
        return loop, gemm_loop
    steps = static(gemm_loop.extent)
    dealt = (guarded(equal(gemm_loop.var, n * steps // len(loads)), [load]) for n, load in enumerate(loads))
    inner = replace(gemm_loop, body=(*gemm_loop.body, *(stmt for each in dealt for stmt in each)))
    body = splice(loop.body, {**dict.fromkeys((*loads, *commits), ()), gemm_loop: (inner, *commits)})
    return replace(loop, body=body), inner


def _with_loads_under_wgmma(loop: For) -> For:
    """Issues the loads while the step's wgmma runs, if the threads first work on the stage, as in rounding to TF32.

    A load that starts later needs no new barrier. With only two stages it would have too little time to arrive.
    """
    body = loop.body
    loads = [
        stmt for stmt in body if isinstance(stmt, CommitPrefetches) or (isinstance(stmt, Spread) and stmt.prefetch)
    ]
    gemm = next((stmt for stmt in body if isinstance(stmt, AsyncGemm)), None)
    if gemm is None or len(loads) < 2 or not any(isinstance(stmt, AwaitPrefetches) and stmt.pending for stmt in body):
        return loop
    passed = [stmt for stmt in body[body.index(loads[0]) : body.index(gemm)] if stmt not in loads]
    is_plain = all(isinstance(stmt, Spread | Sync | ProxyFence | Let) for stmt in passed)
    if not is_plain or not any(isinstance(stmt, Sync) for stmt in passed):
        return loop
    if any(buffer.scope != "shared" for buffer in effects_of(passed).writes):
        return loop
    return replace(loop, body=splice(body, {**dict.fromkeys(loads, ()), gemm: (gemm, *loads)}))


def _double_buffered(loop: For, gemm_loop: For, layouts: Layouts, registers: int) -> Block:
    """Double-buffers the operand registers: multiplies a step's while the next's load. The first are zeros."""
    gemm = next(stmt for stmt in gemm_loop.body if isinstance(stmt, WarpGemm))
    operands = [operand.buffer for operand in gemm.operands]
    words = sum(layouts[each].words(each.dtype.bytes) for each in (gemm.dst.buffer, *operands, *operands))
    is_fetched = effects_of(gemm_loop.body).writes.issuperset(operands)
    others = effects_of(splice(loop.body, {gemm: ()}))
    if not is_fetched or gemm.dst.buffer in others.touches or words + SPARE_REGISTERS > registers:
        return (loop,)
    held = {operand: replace(operand, name=f"{operand.name}_held") for operand in operands}
    layouts.update({held[operand]: layouts[operand] for operand in operands})

    def set_to(target: Buffer, source: Buffer | None) -> Stmt:
        zero = FIRST_PLACES if gemm.metadata and target is held[gemm.metadata.buffer] else const(0, target.dtype)
        return spread_over(
            layouts[target], lambda at: (Store(target, tuple(at), source[at] if source else zero),), gemm.span
        )

    late = map_fields(gemm, lambda each: Region.whole(held[each.buffer]) if each in gemm.operands else each)
    body = splice(loop.body, {gemm: (late, *(set_to(copy, operand) for operand, copy in held.items()))})
    return *(set_to(copy, None) for copy in held.values()), replace(loop, body=body), replace(late)


def interleave_steps(kernel: Kernel, layouts: Layouts, registers: int) -> Kernel:
    """Needs barriers in place, and moves nothing past one that guards it. A thread may use up to `registers`."""

    def interleave(loop: Stmt) -> Stmt | Block:
        if not isinstance(loop, For) or not any(isinstance(stmt, AwaitPrefetches) for stmt in loop.body):
            return loop
        gemm_loops = [stmt for stmt in loop.body if isinstance(stmt, For) and _is_gemm_loop(stmt)]
        if not gemm_loops:
            return _with_loads_under_wgmma(loop)
        loop, gemm_loop = _with_loads_inside(loop, gemm_loops[0])
        return _double_buffered(loop, gemm_loop, layouts, registers) if len(gemm_loops) == 1 else loop

    return replace(kernel, body=rewrite(kernel.body, interleave))
