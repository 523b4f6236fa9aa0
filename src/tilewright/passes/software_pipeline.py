"""The multistage pipeline: all threads start a later step's loads by cp.async, and then compute the present step."""

from collections.abc import Collection
from dataclasses import replace
from itertools import combinations

from tilewright.errors import Remark
from tilewright.ir.expr import Buffer, Const, Expr, Load, Select, const, on_chip, select
from tilewright.ir.loops import guarded
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import bounds, counter
from tilewright.ir.stmt import Atomic, Block, For, Let, Parallel, Stmt, Store, Sync, effects_of
from tilewright.ir.visit import (
    instantiate,
    is_loop,
    jumps_out,
    loads_in,
    map_blocks,
    relocate,
    rewrite,
    splice,
    walk,
    with_ancestors,
)
from tilewright.passes.dataflow import backward_slice
from tilewright.passes.fragment_access import stores_in
from tilewright.passes.machine import AwaitPrefetches, CommitPrefetches, Prefetch
from tilewright.passes.multibuffering import find_live_ranges


def _is_plain_load(value: Expr) -> bool:
    match value:
        case Select(_, inner, Const(0)):
            return _is_plain_load(inner)
    return isinstance(value, Load) and value.buffer.scope == "global"


def _copied_into(stmt: Stmt) -> Buffer | None:
    """The shared buffer, if `stmt` is a loop that only copies from global memory into it, the same part each time."""
    if isinstance(stmt, Parallel) and not isinstance(stmt, Prefetch) and len(stmt.effects.writes) == 1 and stmt.body:
        match stmt.body[-1]:
            case Store(buffer, indices, value) if buffer.scope == "shared" and _is_plain_load(value):
                is_fixed = all(index.variables <= set(stmt.vars) and not index.buffers for index in indices)
                return buffer if is_fixed and buffer not in stmt.effects.reads else None
    return None


def _are_apart(a: Load, b: Load) -> bool:
    ranges = zip(map(bounds, a.indices), map(bounds, b.indices), strict=True)
    return any(a_high < b_low or b_high < a_low for (a_low, a_high), (b_low, b_high) in ranges)


def _obstacle(kernel: Kernel, loop: For, buffer: Buffer, loads: Collection[Stmt]) -> str | None:
    around = [ancestors for stmt, ancestors in with_ancestors(loop.body) if stmt in loads]
    ranges = find_live_ranges(loop.body, buffer, lambda stmt: stmt in loads)
    if jumps_out(loop.body):
        return "the loop has a break or a continue"
    if ranges is None or len(ranges) != 1 or any(is_loop(stmt) for ancestors in around for stmt in ancestors):
        return "it is not filled exactly once before it is read in a step"
    if not all(_are_apart(a, b) for a, b in combinations(stores_in(tuple(loads)), 2)):
        return "two copies may fill the same part of it"
    if buffer in effects_of(splice(kernel.body, {loop: ()})).touches:
        return "it is used outside the loop too"
    ahead = backward_slice(loop.body, lambda stmt: stmt in loads)
    changing = effects_of(ahead).reads & loop.effects.writes
    if any(each.scope != "local" or each.shape for each in changing) or any(
        isinstance(stmt, Atomic | Parallel) and stmt not in loads for stmt in walk(ahead)
    ):
        return "its source, address or condition depends on data that the loop writes"
    if any(isinstance(stmt, Atomic) and stmt.order not in ("relaxed", "release") for stmt in walk(loop.body)):
        return "the loop may be waiting for another block to write its source"
    return None


def _pipelined(loop: For, loads: Collection[Stmt], buffers: Collection[Buffer]) -> Block:
    stages = loop.stages

    def as_prefetch(stmt: Stmt) -> Stmt:
        return Prefetch(stmt.vars, stmt.extents, stmt.body, span=stmt.span) if isinstance(stmt, Parallel) else stmt

    ahead = rewrite(backward_slice(loop.body, lambda stmt: stmt in loads), as_prefetch)
    compute = splice(loop.body, dict.fromkeys(loads, ()))
    rings = {b: on_chip(b.name, (stages, *b.sizes), b.dtype, "shared", b.span) for b in buffers}
    for buffer, ring in rings.items():
        ahead, compute = (
            relocate(part, buffer, ring, lambda at: (loop.var % stages, *at)) for part in (ahead, compute)
        )
    # The loads run ahead with their own copies of the variables that they update.
    setup: list[Stmt] = []
    for variable in dict.fromkeys(b for stmt in walk(ahead) for b in stmt.outputs if b.scope == "local"):
        own = replace(variable, name=f"{variable.name}_ahead")
        ahead = relocate(ahead, variable, own)
        setup.append(Store(own, (), variable[()], span=loop.span))

    # A load past the last step is masked if it can be, and not skipped: code with no branch can be interleaved.
    # The mask does not cover what is loaded to work out an address.
    is_straight = all(
        isinstance(stmt, Let | Prefetch) and len(loads_in([stmt])) == isinstance(stmt, Prefetch) for stmt in ahead
    )

    def start(step: Expr) -> Block:
        exists, block = step < loop.extent, instantiate(ahead, {loop.var: step})

        def masked(stmt: Stmt) -> Stmt:
            return (
                replace(stmt, value=select(exists, stmt.value, const(0, stmt.value.dtype)))
                if isinstance(stmt, Store)
                else stmt
            )

        return *(rewrite(block, masked) if is_straight else guarded(exists, block, loop.span)), CommitPrefetches()

    first = counter("first", stages - 1)
    arrived = AwaitPrefetches(stages - 2, tuple(rings.values()), span=loop.span)
    body = (arrived, Sync(span=loop.span), *start(loop.var + (stages - 1)), *compute)
    prologue = For(first, const(stages - 1), start(first), span=loop.span)
    return *setup, prologue, replace(loop, body=body), replace(arrived, pending=0)


def prefetch_loads(kernel: Kernel, remarks: list[Remark]) -> Kernel:
    """Pipelines the loads of each loop that asks for it and that has no such loop inside. Needs expanded copies."""
    changes: dict[Stmt, Block] = {}

    def visit(block: Block) -> Block:
        for stmt in block:
            count = len(changes)
            map_blocks(stmt, visit)
            if isinstance(stmt, For) and stmt.stages > 1 and len(changes) == count:
                pipeline(stmt)
        return block

    def pipeline(loop: For) -> None:
        targets = {stmt: buffer for stmt in walk(loop.body) if (buffer := _copied_into(stmt))}
        buffers = []
        for buffer in dict.fromkeys(targets.values()):
            loads = [stmt for stmt, target in targets.items() if target is buffer]
            if reason := _obstacle(kernel, loop, buffer, loads):
                remarks.append(Remark(f"`{buffer.name}` is not loaded ahead: {reason}", loads[0].span))
            else:
                buffers.append(buffer)
        if buffers:
            changes[loop] = _pipelined(loop, [stmt for stmt, target in targets.items() if target in buffers], buffers)

    visit(kernel.body)
    return replace(kernel, body=splice(kernel.body, changes))
