"""A kernel's schedule as plain data, and its checks. `planner.py` makes one, and `lower.py` applies it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewright.backends.cuda.chips import KIB, Chip
from tilewright.backends.cuda.resources import register_limit
from tilewright.errors import InternalError, ResourceError
from tilewright.ir.expr import Buffer
from tilewright.ir.limits import LARGEST_FRAGMENT_SHARE, LARGEST_LOCAL_BYTES
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import For
from tilewright.ir.visit import walk
from tilewright.layouts.shared import SharedLayout
from tilewright.passes.machine import AsyncGemm, AwaitGemms, AwaitPrefetches, PingPongWait, Release, TmaPipeline
from tilewright.passes.smem_alloc import Packing
from tilewright.passes.tile_scheduler import TileScheduler

MBARRIER_BYTES = 8


@dataclass(frozen=True)
class Schedule:
    """A block has `consumers` copies of the program's threads, which ping-pong over tiles, and then the producer.

    `stages` is the depth of each pipeline's ring buffer. `registers` are the producer's and a consumer's after
    `setmaxnreg`, if that is used. `multicast` buffers are loaded once per cluster. `lone_bytes` is as in `Launch`.
    Until the previous kernel has ended, the producer fetches `pace` bytes a cycle for each SM, if that is not 0.
    """

    scheduler: TileScheduler
    stages: Mapping[TmaPipeline, int]
    shared: Mapping[Buffer, SharedLayout]
    packing: Packing
    threads_per_consumer: int
    consumers: int = 1
    producer_threads: int = 0
    registers: tuple[int, int] | None = None
    min_blocks: int = 0
    multicast: frozenset[Buffer] = frozenset()
    lone_bytes: int = 0
    pace: int = 0

    @property
    def consumer_threads(self) -> int:
        return self.consumers * self.threads_per_consumer

    @property
    def threads(self) -> int:
        return self.consumer_threads + self.producer_threads

    @property
    def may_halve(self) -> bool:
        """Whether the kernel also runs in clusters of half the size. Only the GPU knows how many whole ones fit."""
        return bool(self.multicast) and self.scheduler.cluster == 4 and not self.scheduler.persistent

    @property
    def barriers_at(self) -> int:
        return -(-self.packing.bytes // 16) * 16

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + MBARRIER_BYTES * (2 * sum(self.stages.values()) + bool(self.pace))

    def describe(self) -> Iterator[str]:
        roles = "consumer threads and a producer warp" if self.stages else "threads in one role"
        shares = f", with {self.registers[1]} and {self.registers[0]} registers" if self.registers else ""
        yield f"{self.consumer_threads} {roles}{shares}"
        if self.consumers > 1:
            yield f"{self.consumers} ping-pong consumers take alternate tiles"
        for pipeline, depth in self.stages.items():
            names = ", ".join(buffer.name + " (multicast)" * (buffer in self.multicast) for buffer in pipeline.buffers)
            asked = f" ({pipeline.stages} asked for)" * (depth != pipeline.stages)
            yield f"{names}: {depth} stage{'s' * (depth > 1)}{asked}"
        yield from self.scheduler.describe()


def describe_overlap(kernel: Kernel) -> list[str]:
    """What overlaps in the kernel, in words for its report."""
    lines = []
    for stmt in walk(kernel.body):
        match stmt:
            case AwaitPrefetches(_, buffers):
                lines.append(f"{', '.join(buffer.name for buffer in buffers)}: {buffers[0].sizes[0]} stages")
            case AwaitGemms(pending, results=results) if pending:
                lines.append(f"a GEMM overlaps {'the arithmetic' if results else 'the next step'}")
            case AsyncGemm(dst, grid=grid) if grid.is_lone:
                lines.append(f"one warpgroup computes `{dst.buffer.name}` alone")
            case PingPongWait():
                lines.append("consumers ping-pong at the tensor cores")
    return list(dict.fromkeys(lines))


def _overflow(kernel: Kernel, schedule: Schedule, chip: Chip) -> ResourceError:
    def kib(count: float) -> str:
        return f"{count / KIB:.4g} KiB"

    stages = {buffer: depth for pipeline, depth in schedule.stages.items() for buffer in pipeline.buffers}
    stages |= {b: b.sizes[0] for stmt in walk(kernel.body) if isinstance(stmt, AwaitPrefetches) for b in stmt.buffers}
    sizes = {buffer: len(place) // stages.get(buffer, 1) for buffer, place in schedule.packing.places.items()}
    parts = (
        f"{b.name} ({f'{stages[b]} stages of ' if stages.get(b, 1) > 1 else ''}{kib(size)})"
        for b, size in sizes.items()
    )
    loop = max(
        (stmt for stmt in walk(kernel.body) if isinstance(stmt, For)), key=lambda each: each.stages, default=None
    )
    span, advice = max(sizes, key=sizes.__getitem__).span or kernel.span, "use smaller tiles"
    if per_stage := sum(size for buffer, size in sizes.items() if stages.get(buffer, 1) > 1):
        assert loop is not None
        fewer = math.ceil((schedule.shared_bytes - chip.shared_bytes) / per_stage)
        if fewer < loop.stages:
            span, advice = (
                loop.span,
                f"num_stages={loop.stages - fewer} needs {kib(schedule.shared_bytes - fewer * per_stage)}",
            )
    return ResourceError(
        f"`{kernel.name}` needs {kib(schedule.shared_bytes)} of shared memory; "
        f"{chip.arch} allows {kib(chip.shared_bytes)} per block",
        span,
        note=f"it holds {', '.join(parts)}",
        help=advice,
    )


def shortage(kernel: Kernel, schedule: Schedule, chip: Chip) -> ResourceError | None:
    """What the chip lacks for this schedule, if anything, as the error to raise if no other schedule fits."""
    if schedule.shared_bytes > chip.shared_bytes:
        return _overflow(kernel, schedule, chip)
    for buffer in (each for each in kernel.buffers if each.scope in ("fragment", "local")):
        most = LARGEST_FRAGMENT_SHARE if buffer.scope == "fragment" else LARGEST_LOCAL_BYTES // buffer.dtype.bytes
        share = math.prod(buffer.sizes) // (kernel.threads if buffer.scope == "fragment" else 1)
        if share > most:
            message = f"each thread would hold {share} elements of `{buffer.name}`; the limit is {most}"
            return ResourceError(message, buffer.span or kernel.span, help="use smaller tiles")
    return None


def verify_schedule(kernel: Kernel, schedule: Schedule) -> None:
    """Checks that producer and consumers cannot deadlock, over a stage or over registers."""
    for stmt in walk(kernel.body):
        if isinstance(stmt, Release) and stmt.lag >= schedule.stages[stmt.pipeline]:
            raise InternalError("a stage is held until after the load that needs it", stmt.span)
    if schedule.registers is not None:
        threads, (producer, consumer) = schedule.threads, schedule.registers
        if (
            producer * schedule.producer_threads + consumer * schedule.consumer_threads
            > register_limit(threads) * threads
        ):
            raise InternalError("the consumers ask for more registers than the producer gives up", kernel.span)
