"""Lowers TMA pipelines to ring buffers. Each stage has a *full* and an *empty* mbarrier.

Each role counts its own steps through a ring. Step `s` uses stage `s % depth`, in phase `s // depth`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain

from tilewright.backends.cuda.gather import lower_gather
from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.schedule import Schedule
from tilewright.backends.cuda.thread_ir import Declare, elected, invoke, pointer, unrolled
from tilewright.backends.cuda.tma import MapOf, boxes_of
from tilewright.ir.dtypes import INT32, UINT32, UINT64
from tilewright.ir.expr import TRUE, ZERO, Buffer, Expr, all_of, binary, cast, const, equal, on_chip
from tilewright.ir.loops import guarded
from tilewright.ir.program import WARP
from tilewright.ir.stmt import Block, Copy, If, Stmt, Store, TileOp
from tilewright.passes.machine import Preload, Receive, TmaPipeline


def _unsigned(number: int) -> Expr:
    return const(number, UINT32)


def _instruction(load: Stmt) -> str:
    if not isinstance(load, Copy):
        return "tma_im2col"
    return "tma_load_evict_first" if load.evict_first else "tma_load"


def _bytes_of(loads: Sequence[Stmt]) -> int:
    return sum(math.prod(x.dst.sizes) * x.dst.buffer.dtype.bytes for x in loads if isinstance(x, TileOp))


class Ring:
    """Each of the `blocks` of a cluster loads some of the `parts` of the `multicast` buffers, for them all.

    If it `gathers` rows, every thread of the producer arrives at a full barrier too.
    """

    def __init__(self, pipeline: TmaPipeline, schedule: Schedule, cluster_size: Expr, gathers: bool) -> None:
        name = pipeline.buffers[0].name
        self.depth, self.gatherers = schedule.stages[pipeline], schedule.producer_threads * gathers
        self.multicast = schedule.multicast.intersection(pipeline.buffers)
        self.parts = schedule.scheduler.cluster if self.multicast else 1
        self.blocks = cluster_size if self.multicast and schedule.may_halve else const(self.parts)
        self.full, self.empty = (
            on_chip(f"{name}_{role}", [self.depth], UINT64, "shared") for role in ("full", "empty")
        )
        self.pause: Callable[[int], Block] = lambda size: ()  # Before the first loads of so many bytes.
        self._step = on_chip(f"{name}_step", (), UINT32, "local")
        self._stage = Buffer(f"{name}_stage", (), INT32, "local", period=self.depth)
        self.stage = self._stage[0] if self.depth > 1 else ZERO
        self._parity = cast(self._step[0] // _unsigned(self.depth) % _unsigned(2), INT32)

    def _stage_before(self, lag: int) -> Expr:
        return cast((self._step[0] - _unsigned(lag)) % _unsigned(self.depth), INT32)

    def start(self) -> Block:
        return Declare(self._step, 1, _unsigned(-1)), *[Declare(self._stage, 1)] * (self.depth > 1)

    def _enter(self, stage: Expr) -> Block:
        return (Store(self._stage, (ZERO,), stage),) * (self.depth > 1)

    def advance(self) -> Block:
        return Store(self._step, (ZERO,), self._step[0] + _unsigned(1)), *self._enter(self._stage_before(0))

    def initialise(self, consumer_warps: int) -> Block:
        def both(stage: Expr) -> Block:
            arrivals = ((self.full, 1 + self.gatherers), (self.empty, consumer_warps * self.blocks))
            return tuple(invoke("barrier_init", pointer(barriers, stage), count) for barriers, count in arrivals)

        return unrolled("stage", self.depth, both)

    def _issue(self, signal: str, body: Sequence[Stmt], memory: Memory, rank: Expr, map_of: MapOf) -> Block:
        """Tells the present stage's barrier the loads' size by `signal`, and starts them."""
        full, size = pointer(self.full, self.stage), 0
        loads: list[Stmt] = []
        for load in body:
            (buffer,) = load.outputs
            parts = self.parts if buffer in self.multicast else 1
            boxes = boxes_of(load, memory.shared[buffer], (), parts)
            assert not isinstance(boxes, str)
            size += sum(box.bytes for box in boxes)
            name = "tma_multicast" if parts > 1 else _instruction(load)
            mask = [binary("<<", 1, self.blocks) - 1] * (parts > 1)
            issues = [
                invoke(
                    name,
                    pointer(buffer, memory.stage_start(buffer) + box.offset),
                    map_of(box),
                    full,
                    *mask,
                    *box.coordinates,
                )
                for box in boxes
            ]
            for part in range(parts):
                is_ours = equal(binary("&", binary("^", rank, part), self.blocks - 1), 0) if parts > 1 else TRUE
                loads += guarded(is_ours, issues[part::parts], load.span)
        return invoke(signal, full, size), *loads

    def preload(self, stmt: Preload, memory: Memory, rank: Expr, map_of: MapOf) -> Block:
        stage = self._enter(memory.flatten_expr(stmt.stage))
        pause = self.pause(_bytes_of(stmt.body))
        pause = guarded(self.stage > 0, pause) if pause else ()
        return *stage, *pause, *self._issue("barrier_add_bytes", stmt.body, memory, rank, map_of)

    def produce(self, receive: Receive, memory: Memory, rank: Expr, map_of: MapOf, thread: Expr | None) -> Block:
        """It is run by one thread, or in a kernel that gathers by each `thread` of the producer."""
        early = [load for load in receive.body if load.outputs[0] in receive.preloaded]
        others = [load for load in receive.body if load not in (*early, *receive.gathers)]
        free = invoke("barrier_wait", pointer(self.empty, self.stage), binary("^", self._parity, 1))
        is_refill = self._step[0] >= _unsigned(self.depth)
        again = guarded(is_refill, self._issue("barrier_add_bytes", early, memory, rank, map_of)) if early else ()
        loads = *again, *self._issue("barrier_expect", others, memory, rank, map_of)
        if thread is None:
            is_filling = all_of([self._step[0] > _unsigned(0), self._step[0] < _unsigned(self.depth)])
            pause = () if early else self.pause(_bytes_of(others))
            return *self.advance(), *(guarded(is_filling, pause) if pause else ()), free, *loads
        is_first = all_of([thread < WARP, elected()])
        if not self.gatherers:  # Any other thread could fall two phases behind.
            return *self.advance(), If(is_first, (free, *loads))
        indices, copies = zip(*(lower_gather(x, memory, thread, self.gatherers) for x in receive.gathers), strict=True)
        done = invoke("barrier_arrive_after_copies", pointer(self.full, self.stage))
        return *self.advance(), *chain(*indices), free, If(is_first, loads), *chain(*copies), done

    def receive(self) -> Block:
        fence = [invoke("fence_async_proxy")] * bool(self.gatherers)  # cp.async writes through the generic proxy.
        return *self.advance(), invoke("barrier_wait", pointer(self.full, self.stage), self._parity), *fence

    def release(self, lag: int, thread: Expr) -> Block:
        """One lane of each warp arrives, in every block that writes to the buffers."""
        lane, empty = thread % WARP, pointer(self.empty, self._stage_before(lag) if lag else self.stage)
        if self.multicast:
            return (invoke("barrier_arrive_in_block", empty, binary("&", lane, self.blocks - 1), lane < self.blocks),)
        return (invoke("barrier_arrive", empty, equal(lane, 0)),)
