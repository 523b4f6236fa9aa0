"""Applies a schedule: turns a planned kernel into the thread IR of its roles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from tilewright.backends.cuda import reductions, scans
from tilewright.backends.cuda.chips import Chip, Feature
from tilewright.backends.cuda.hoist_divisions import hoist_divisions
from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.mma.selection import instruction_of
from tilewright.backends.cuda.mma.wgmma import WGMMA, form_of
from tilewright.backends.cuda.mma.wgmma_header import WgmmaForm
from tilewright.backends.cuda.passes.tma_pipeline import producer_part
from tilewright.backends.cuda.resources import SUM_VECTOR
from tilewright.backends.cuda.rings import Ring
from tilewright.backends.cuda.schedule import MBARRIER_BYTES, Schedule
from tilewright.backends.cuda.thread_ir import THREAD_INDEX, WARP_INDEX, Declare, elected, intrinsic, invoke, pointer
from tilewright.backends.cuda.tma import Box, MapSpec, boxes_of
from tilewright.backends.cuda.tma_store import lower_subtile_store
from tilewright.backends.cuda.vectorise import lower_spread
from tilewright.ir.dtypes import UINT64
from tilewright.ir.expr import FALSE, TRUE, ZERO, Buffer, Const, Expr, Extern, Var, all_of, equal, on_chip
from tilewright.ir.loops import guarded
from tilewright.ir.program import MOST_THREADS, WARP, WARPGROUP, Kernel
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import Block, Copy, Gemm, If, Let, Stmt, Sync
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import buffers_in, instantiate, map_blocks, rewrite, variables_in, walk
from tilewright.passes import machine
from tilewright.passes.barriers import read_by_threads
from tilewright.passes.dependent_launch import await_previous_kernel, preload_constants
from tilewright.passes.layout_inference import Layouts
from tilewright.passes.normalise import simplified
from tilewright.passes.warp_specialize import Role

Part = Literal["consumer", "producer", "skipping"]

# Named barrier 0 is for the whole block. Each consumer has one, and each ping-pong peer another.
FIRST_CONSUMER, FIRST_PING_PONG = 1, 3
# Other lanes wait for these, so they stay even where their result is not used.
_EXCHANGES = ("tw::shuffle", "tw::shuffle_among", "tw::all_lanes", "tw::ballot_among")


@dataclass(frozen=True)
class Placement:
    """Where a block stands in the launch. `rank` is its place in its cluster."""

    block: Var
    block_count: Var
    rank: Var


@dataclass(frozen=True)
class ThreadKernel:
    """`shared` gives each shared buffer's bytes, and `maps` the parameter that stands for each tensor map."""

    name: str
    threads: int
    min_blocks: int
    body: Block
    shared: dict[Buffer, range]
    maps: dict[MapSpec, Var]
    wgmma_forms: tuple[WgmmaForm, ...]


class _Lowering:
    def __init__(
        self,
        kernel: Kernel,
        layouts: Layouts,
        schedule: Schedule,
        place: Placement,
        chip: Chip,
        unaligned: frozenset[Buffer],
        barrier: int | None = None,
    ) -> None:
        self.kernel, self.schedule, self.place, self.barrier = kernel, schedule, place, barrier
        self.cluster_size = Var("cluster_size", low=1, high=16)
        gathering = {stmt.pipeline for stmt in walk(kernel.body) if isinstance(stmt, machine.Receive) and stmt.gathers}
        self.rings = {each: Ring(each, schedule, self.cluster_size, each in gathering) for each in schedule.stages}
        self.gatherer = counter("producer_thread", schedule.producer_threads) if gathering else None
        self.hurried = on_chip("hurried", [1], UINT64, "shared")
        self.warp = counter("warp", math.ceil(kernel.threads / WARP))
        self.consumer = counter("consumer", schedule.consumers)
        stages: dict[Buffer, Expr] = dict.fromkeys(schedule.shared, self.consumer)
        stages |= {buffer: ring.stage for pipeline, ring in self.rings.items() for buffer in pipeline.buffers}
        self.memory = Memory(chip, kernel.thread, unaligned, layouts, schedule.shared, stages)
        self.varying = Uniformity(kernel).varying
        # Ping-pong is between the consumers if there are several, and else between the warpgroups.
        self.peer_threads = kernel.threads if schedule.consumers > 1 else WARPGROUP
        self.peer = self.consumer if schedule.consumers > 1 else self.warp // 4
        self.peers = schedule.consumer_threads // self.peer_threads
        self.maps: dict[MapSpec, Var] = {}
        self.has = {type(stmt) for stmt in walk(kernel.body)}
        # Before one lane frees a buffer that the lanes read themselves, they must fence those reads and sync.
        # Without the proxy fence, on an H100, the arrival and the next TMA load overtake those reads whenever kernels
        # overlap, and results are wrong now and then.
        self.read_by_threads = read_by_threads(kernel.body)

    def map_of(self, box: Box) -> Expr:
        return self.maps.setdefault(box.map, Var(f"{box.map.tensor.name}_map", UINT64))

    def block(self, block: Block, role: Part) -> Block:
        lowered = ((stmt, self.stmt(stmt, role)) for stmt in block)
        return tuple(
            new if new.span or not old.span else replace(new, span=old.span) for old, each in lowered for new in each
        )

    def stmt(self, stmt: Stmt, role: Part = "consumer") -> Block:
        memory = self.memory
        match stmt:
            case machine.Receive(pipeline):
                ring = self.rings[pipeline]
                if role == "producer":
                    return ring.produce(stmt, memory, self.place.rank, self.map_of, self.gatherer)
                return ring.receive() if role == "consumer" else ring.advance()
            case machine.Preload(pipeline):
                return self.rings[pipeline].preload(stmt, memory, self.place.rank, self.map_of)
            case machine.Release(pipeline, lag, is_fenced):
                is_read = bool(self.read_by_threads.intersection(pipeline.buffers))
                fence = [*[invoke("fence_async_proxy")] * (not is_fenced), invoke("sync_warp")] * is_read
                return *fence, *self.rings[pipeline].release(lag, memory.thread)
            case machine.SubtileStore():
                part = partial(lower_spread, stmt, memory, self.varying)
                return lower_subtile_store(stmt, memory, self.warp, part, self.map_of)
            case machine.Spread():
                return lower_spread(stmt, memory, self.varying)
            case Gemm():
                return instruction_of(stmt).issue(stmt, memory, self.warp)
            case machine.AwaitGemms():
                return WGMMA.wait(stmt, memory)
            case machine.WordCopy(dst, src):
                words = memory.fragments[src.buffer].words(src.buffer.dtype.bytes)
                return (invoke(f"copy_words<{words}>", pointer(dst.buffer), pointer(src.buffer)),)
            case machine.LaneReduce():
                return reductions.lower_lane_reduce(stmt, memory)
            case machine.ThreadReduce():
                return reductions.lower_thread_reduce(stmt, memory)
            case machine.LaneScan():
                return scans.lower_lane_scan(stmt, memory)
            case machine.ThreadScan():
                return scans.lower_thread_scan(stmt, memory)
            case machine.ClusterSum():
                return reductions.lower_cluster_sum(stmt, memory, self.place.rank)
            case machine.ClusterGather():
                return reductions.lower_cluster_gather(stmt, memory, self.place.rank)
            case machine.CommitPrefetches():
                return (invoke("copy_async_commit"),)
            case machine.AwaitPrefetches(pending):
                return (invoke(f"copy_async_wait<{pending}>"),)
            case machine.ProxyFence():
                return (invoke("fence_async_proxy"),)
            case machine.AwaitPreviousKernel():
                hurries = role == "consumer" and self.schedule.pace
                return invoke("await_previous_kernel"), *[invoke("hurry", pointer(self.hurried), TRUE)] * bool(hurries)
            case machine.PingPongWait():
                return (invoke("sync_named", self.peer + FIRST_PING_PONG, 2 * self.peer_threads),)
            case machine.PingPongArrive():
                return (invoke("arrive_named", (self.peer + 1) % self.peers + FIRST_PING_PONG, 2 * self.peer_threads),)
            case machine.IssueLoad(dst, src, barrier):
                boxes = boxes_of(Copy(dst, src), memory.shared[dst.buffer], ())
                assert not isinstance(boxes, str)
                signal = memory.flatten_expr(barrier)
                loads = [
                    invoke("tma_load", pointer(dst.buffer, box.offset), self.map_of(box), signal, *box.coordinates)
                    for box in boxes
                ]
                return invoke("barrier_add_bytes", signal, sum(box.bytes for box in boxes)), *loads
            case Sync() if self.barrier is not None and not isinstance(stmt, machine.SyncRoles):
                return (invoke("sync_named", self.barrier, self.kernel.threads),)
            case Sync() if self.rings:
                return (invoke("sync_named", self.consumer + FIRST_CONSUMER, self.kernel.threads),)
            case Sync():
                return (invoke("sync_block"),)
            case machine.TileLoop(round, _, body) if self.schedule.consumers > 1 and role == "consumer":
                # A consumer advances its ring positions past the other consumer's tiles.
                own, passing = self.block(body, role), self.block(producer_part(body), "skipping")
                return (replace(stmt, body=(If(equal(round % self.schedule.consumers, self.consumer), own, passing),)),)
        (shell,) = memory.flatten([map_blocks(stmt, lambda _: ())])
        bodies = iter([self.block(inner, role) for inner in stmt.blocks])
        return (map_blocks(shell, lambda _: next(bodies)),)

    def role(self, body: Block, role: Part) -> Block:
        if self.kernel.constants and self.memory.chip.has(Feature.DEPENDENT_LAUNCH):
            mainloops = [each for each in self.rings if each.stages > 1 or len(self.rings) == 1]
            if (
                role == "producer"
                and len(mainloops) == 1
                and not (self.schedule.multicast or self.gatherer is not None)
            ):
                body = preload_constants(body, self.kernel.constants, mainloops[0], self.rings[mainloops[0]].depth)
            body = await_previous_kernel(body, self.kernel.constants, is_producer=role == "producer")
            kinds = {type(stmt) for stmt in walk(body)}
            is_early = machine.Preload in kinds or machine.AwaitPreviousKernel not in kinds
            if role == "producer" and self.schedule.pace and is_early and len(mainloops) == 1:
                self.rings[mainloops[0]].pause = self.pause
        declarations: list[Stmt] = []
        for buffer in buffers_in(body):
            if buffer.scope in ("fragment", "local"):
                # Cluster sums move whole vectors.
                unit = SUM_VECTOR if machine.ClusterSum in self.has and buffer.scope == "fragment" else 1
                declarations.append(Declare(buffer, -(-self.memory.register_count(buffer) // unit) * unit))
        for ring in self.rings.values():
            declarations += ring.start()
        return *declarations, *self.block(body, role)

    def pause(self, size: int) -> Block:
        """For as long as it takes all blocks to fetch so many bytes, unless the previous kernel ends."""
        cycles = self.place.block_count * (size // self.schedule.pace) // self.memory.chip.sms
        return (invoke("pause", pointer(self.hurried), cycles),)

    def consumers(self) -> Block:
        body = self.role(self.kernel.body, "consumer")
        if machine.PingPongWait in self.has:
            # The last peer signals the first to start, and the final signal is consumed so that none is left pending.
            rounds = next((s.extent for s in self.kernel.body if isinstance(s, machine.TileLoop)), ZERO)
            left_to = rounds % self.peers if self.schedule.consumers > 1 else ZERO
            first = guarded(equal(self.peer, self.peers - 1), self.stmt(machine.PingPongArrive()))
            body = (*first, *body, *guarded(equal(self.peer, left_to), self.stmt(machine.PingPongWait())))
        body += (invoke("tma_store_wait<0>"),) * (machine.SubtileStore in self.has)
        gemms = (stmt for stmt in walk(self.kernel.body) if isinstance(stmt, machine.AsyncGemm))
        return self.unswitched(body) if any(gemm.grid.is_lone for gemm in gemms) else body

    def unswitched(self, body: Block) -> Block:
        """One version for the first warpgroup and one for the others, so that neither branches around padding."""

        def version(first: int, end: int) -> Block:
            thread = replace(self.kernel.thread, low=first, high=end - 1)
            warp = replace(self.warp, low=first // WARP, high=end // WARP - 1)
            own = simplified(instantiate(body, {self.kernel.thread: thread, self.warp: warp}))
            return Let(thread, self.kernel.thread), Let(warp, self.warp), *own

        return (If(self.warp < WARPGROUP // WARP, version(0, WARPGROUP), version(WARPGROUP, self.kernel.threads)),)

    def with_producer(self, consumers: Block) -> tuple[Block, Block]:
        """The initialisation of the mbarriers, and the branch between producer and consumers."""
        kernel, schedule = self.kernel, self.schedule
        warp, warps = counter("block_warp", MOST_THREADS // WARP), kernel.threads // WARP
        is_producer = all_of([equal(warp, warps * schedule.consumers), elected()])
        producer = hoist_divisions(self.role(producer_part(kernel.body), "producer"))
        if self.gatherer is None:
            producer = (If(is_producer, producer),)
        else:
            finish = invoke("copy_async_commit"), invoke("copy_async_wait<0>")
            producer = Let(self.gatherer, simplify(THREAD_INDEX - schedule.consumer_threads)), *producer, *finish
        if schedule.registers:
            producer = (invoke(f"shrink_registers<{schedule.registers[0]}>"), *producer)
            consumers = (invoke(f"grow_registers<{schedule.registers[1]}>"), *consumers)
        names = Let(self.consumer, simplify(warp // warps)), Let(self.warp, simplify(warp - self.consumer * warps))
        thread = Let(kernel.thread, simplify(THREAD_INDEX - self.consumer * kernel.threads))
        prefetches = [invoke("tma_prefetch_map", var) for var in self.maps.values()]
        barriers = [stmt for ring in self.rings.values() for stmt in ring.initialise(warps)]
        barriers += [invoke("hurry", pointer(self.hurried), FALSE)] * bool(schedule.pace)
        setup = (
            Let(warp, WARP_INDEX),
            If(is_producer, (*prefetches, *barriers, invoke("barrier_init_fence"))),
            invoke("sync_cluster" if schedule.multicast else "sync_block"),
        )
        return setup, (If(warp >= warps * schedule.consumers, producer, (*names, thread, *consumers)),)

    def numbered(self, first: int = 0) -> Block:
        """Names the thread and its warp, counting from thread `first`."""
        thread, warp = THREAD_INDEX - first, WARP_INDEX - first // WARP
        return Let(self.kernel.thread, thread), Let(self.warp, warp)

    def frame(self, setup: Block, body: Block, waits_at_entry: bool) -> Block:
        place = self.place
        if self.memory.chip.has(Feature.DEPENDENT_LAUNCH):
            setup += invoke("admit_next_kernel"), *[invoke("await_previous_kernel")] * waits_at_entry
        names = (
            Let(place.block, intrinsic("block_index")),
            Let(place.block_count, intrinsic("block_count")),
            Let(self.cluster_size, intrinsic("cluster_size")),
            Let(place.rank, place.block % self.schedule.scheduler.cluster),
        )
        finish = [invoke("sync_cluster")] * bool(self.schedule.multicast)  # A block must outlive its partners' signals.
        return _without_dead_code((*names, *setup, *body, *finish))


def _without_dead_code(body: Block) -> Block:
    """Dead code elimination: drops unused names and constant branches."""
    while True:
        used = variables_in(body)

        def prune(stmt: Stmt, used: frozenset[Var] = used) -> Stmt | Block:
            match stmt:
                case Let(var, value) if var not in used and not (
                    isinstance(value, Extern) and value.name in _EXCHANGES
                ):
                    return ()
                case If(Const(taken), then, otherwise):
                    return then if taken else otherwise
            return stmt

        pruned = rewrite(body, prune)
        if pruned == body:
            return body
        body = pruned


def _wgmma_forms(kernels: Sequence[Kernel]) -> tuple[WgmmaForm, ...]:
    statements = (stmt for kernel in kernels for stmt in walk(kernel.body))
    return tuple(form_of(stmt) for stmt in statements if isinstance(stmt, machine.AsyncGemm))


def lower(
    kernel: Kernel, layouts: Layouts, schedule: Schedule, place: Placement, chip: Chip, unaligned: frozenset[Buffer]
) -> ThreadKernel:
    lowering = _Lowering(kernel, layouts, schedule, place, chip, unaligned)
    body = lowering.consumers()
    setup, body = lowering.with_producer(body) if lowering.rings else (lowering.numbered(), body)
    body = lowering.frame(setup, body, waits_at_entry=not kernel.constants)
    shared, offset = dict(schedule.packing.places), schedule.barriers_at
    for ring in lowering.rings.values():
        for barriers in (ring.full, ring.empty):
            shared[barriers] = range(offset, offset := offset + ring.depth * MBARRIER_BYTES)
    if schedule.pace:
        shared[lowering.hurried] = range(offset, offset + MBARRIER_BYTES)
    forms = _wgmma_forms([kernel])
    return ThreadKernel(kernel.name, schedule.threads, schedule.min_blocks, body, shared, lowering.maps, forms)


def lower_roles(
    roles: Sequence[tuple[Role, Layouts]],
    schedule: Schedule,
    place: Placement,
    chip: Chip,
    unaligned: frozenset[Buffer],
) -> ThreadKernel:
    """One branch for each of the roles that the program itself gives its threads."""
    maps: dict[MapSpec, Var] = {}
    body: Block = ()
    for role, layouts in reversed(roles):
        lowering = _Lowering(
            role.kernel, layouts, schedule, place, chip, unaligned, role.barrier if len(roles) > 1 else None
        )
        lowering.maps = maps
        own = (*lowering.numbered(role.first), *lowering.consumers())
        body = (If((role.first + role.kernel.threads) // WARP > WARP_INDEX, own, body),) if body else own
    body, forms = lowering.frame((), body, waits_at_entry=True), _wgmma_forms([role.kernel for role, _ in roles])
    return ThreadKernel(
        role.kernel.name, schedule.threads, schedule.min_blocks, body, dict(schedule.packing.places), maps, forms
    )
