"""Warp specialisation: hands loads to a producer warp, which runs ahead of the consumers through TMA pipelines."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import combinations

from tilewright.errors import Remark
from tilewright.ir.expr import Buffer
from tilewright.ir.loops import are_disjoint
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Atomic, Block, For, Parallel, Stmt, TileOp, effects_of
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import (
    jumps_out,
    map_blocks,
    rewrite,
    rewrite_blocks,
    splice,
    variables_in,
    walk,
    with_ancestors,
)
from tilewright.passes.dataflow import backward_slice, read_only
from tilewright.passes.machine import Receive, Release, TmaPipeline
from tilewright.passes.multibuffering import LiveRange, find_live_ranges, is_transfer

DEEP_STAGES = 3  # From so many on, a pipeline still loads ahead if its stages are held a little longer.
MOST_RIDING_BYTES = 4096


def _fill_the_same_parts(ranges: Sequence[LiveRange]) -> bool:
    """Whether every filling writes the same disjoint static regions, so that no stage lacks what another has."""
    parts = [[load.dst for load in live.loads if isinstance(load, TileOp)] for live in ranges]
    disjoint = all(are_disjoint(a, b) for a, b in combinations(parts[0], 2))
    return disjoint and all(set(each) == set(parts[0]) and len(each) == len(parts[0]) for each in parts)


def _producer_can_follow(kernel: Kernel, loads: Collection[Stmt], uniformity: Uniformity) -> bool:
    """Whether one thread can work out when and from where to load, with nothing but the read-only tensors."""
    tensors = read_only(kernel)
    return not any(
        isinstance(stmt, Parallel | Atomic)
        or uniformity.varies(*stmt.expressions)
        or any(buffer.scope != "local" and buffer not in tensors for buffer in stmt.effects.reads)
        for stmt in walk(backward_slice(kernel.body, lambda stmt: stmt in loads))
    )


def choose_tma_buffers(
    kernel: Kernel, obstacle: Callable[[Stmt], str | None], remarks: list[Remark]
) -> frozenset[Buffer]:
    """The shared buffers that the producer can fill. `obstacle` says why TMA cannot do a transfer."""
    transfers: dict[Buffer, list[Stmt]] = defaultdict(list)
    for stmt in walk(kernel.body):
        if is_transfer(stmt):
            transfers[stmt.outputs[0]].append(stmt)
    uniformity, by_tma = Uniformity(kernel), []
    for buffer, loads in transfers.items():
        reason = next(filter(None, map(obstacle, loads)), None)
        if reason is None:
            ranges = find_live_ranges(kernel.body, buffer, is_transfer)
            if not ranges or not _fill_the_same_parts(ranges):
                reason = "it is written in other ways too, or read where no one copy has surely just filled it"
            elif not _producer_can_follow(kernel, loads, uniformity):
                reason = "its source, address or condition depends on data that the kernel writes"
            else:
                by_tma.append(buffer)
                continue
        remarks.append(Remark(f"`{buffer.name}` is not loaded by TMA: {reason}", loads[0].span))
    return frozenset(by_tma)


def sink_loads(kernel: Kernel, by_tma: Collection[Buffer]) -> Kernel:
    """Moves each TMA load down to its first reader, so that loads are issued in the order they are needed."""

    def sink(block: Block) -> Sequence[Stmt]:
        result: list[Stmt] = []
        held: list[Stmt] = []
        for stmt in block:
            if is_transfer(stmt) and stmt.outputs[0] in by_tma:
                held.append(stmt)
                continue
            result += [load for load in held if load.outputs[0] in stmt.effects.reads]
            result.append(stmt)
            held = [load for load in held if load.outputs[0] not in stmt.effects.reads]
        return result + held

    return replace(kernel, body=rewrite_blocks(kernel.body, sink))


def form_tma_pipelines(kernel: Kernel, by_tma: Collection[Buffer]) -> Kernel:
    """Turns sunk loads into `Receive` and `Release`. Buffers that are always used together share one pipeline."""
    stages = {
        stmt: next((loop.stages for loop in reversed(around) if isinstance(loop, For) and loop.stages), 1)
        for stmt, around in with_ancestors(kernel.body)
    }
    groups: dict[tuple[tuple[Stmt, Stmt], ...], dict[Buffer, list[LiveRange]]] = defaultdict(dict)
    for buffer in kernel.buffers:
        if buffer in by_tma:
            ranges = find_live_ranges(kernel.body, buffer, is_transfer) or []
            groups[tuple((live.readers[0], live.readers[-1]) for live in ranges)][buffer] = ranges
    before: dict[Stmt, list[Stmt]] = defaultdict(list)
    after: dict[Stmt, list[Stmt]] = defaultdict(list)
    for uses, members in groups.items():
        pipeline = TmaPipeline(tuple(members), max(stages[first] for first, _ in uses))
        for index, (first, last) in enumerate(uses):
            loads = tuple(load for ranges in members.values() for load in ranges[index].loads)
            before[first].append(Receive(pipeline, loads, span=loads[0].span))
            after[last].append(Release(pipeline, span=last.span))

    def visit(block: Block) -> Block:
        kept = (stmt for stmt in block if not (is_transfer(stmt) and stmt.outputs[0] in by_tma))
        return tuple(new for stmt in kept for new in (*before[stmt], map_blocks(stmt, visit), *after[stmt]))

    return replace(kernel, body=visit(kernel.body))


def _can_move_up(receive: Receive, over: Sequence[Stmt]) -> bool:
    named = {var for stmt in over for var in stmt.binds}
    return named.isdisjoint(variables_in([receive])) and not receive.effects.conflicts(effects_of(over))


def merge_small_pipelines(kernel: Kernel) -> Kernel:
    """Lets a deep loop's small buffers, such as scales, ride with its largest. That saves each step their barriers."""
    fillings = Counter(stmt.pipeline for stmt in walk(kernel.body) if isinstance(stmt, Receive))

    def size(receive: Receive) -> int:
        return sum(math.prod(buffer.sizes) * buffer.dtype.bytes for buffer in receive.pipeline.buffers)

    def merge(loop: Stmt) -> Stmt:
        if not isinstance(loop, For) or loop.stages < DEEP_STAGES or jumps_out(loop.body):
            return loop
        own = [stmt for stmt in loop.body if isinstance(stmt, Receive) and fillings[stmt.pipeline] == 1]
        receives = [each for each in own if size(each) <= MOST_RIDING_BYTES or each is max(own, key=size)]
        start = loop.body.index(receives[0]) if receives else 0
        receives = [each for each in receives if _can_move_up(each, loop.body[start : loop.body.index(each)])]
        if len(receives) < 2:
            return loop
        parts = [each.pipeline for each in receives]
        releases = [stmt for stmt in loop.body if isinstance(stmt, Release) and stmt.pipeline in parts]
        whole = TmaPipeline(tuple(buffer for part in parts for buffer in part.buffers), loop.stages)
        changes: dict[Stmt, Block] = dict.fromkeys((*receives, *releases), ())
        changes[receives[0]] = (replace(receives[0], pipeline=whole, body=sum((x.body for x in receives), ())),)
        changes[releases[-1]] = (replace(releases[-1], pipeline=whole),)
        return replace(loop, body=splice(loop.body, changes))

    return replace(kernel, body=rewrite(kernel.body, merge))


def pipelines_of(block: Block) -> tuple[TmaPipeline, ...]:
    return tuple(dict.fromkeys(stmt.pipeline for stmt in walk(block) if isinstance(stmt, Receive)))


def producer_part(block: Block) -> Block:
    return backward_slice(block, lambda stmt: isinstance(stmt, Receive))
