"""Plans a kernel's warp specialisation, its pipeline stages, its tile scheduler and its shared memory.

Every decision is read from the statements' effects and dependences. The reason for each stands beside it.
`resources.py` says what fits on an SM.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from tilewright.backends.cuda import resources
from tilewright.backends.cuda.chips import Feature
from tilewright.backends.cuda.mma.wgmma import launch_registers
from tilewright.backends.cuda.module import CudaOptions
from tilewright.backends.cuda.passes.ping_pong import mainloop_of
from tilewright.backends.cuda.passes.tma_pipeline import pipelines_of, producer_part
from tilewright.backends.cuda.resources import EPILOGUE_REGISTERS, MOST_STAGES, SPARE_REGISTERS, register_limit
from tilewright.backends.cuda.schedule import Schedule
from tilewright.backends.cuda.shared_layouts import shared_layouts
from tilewright.backends.cuda.tma import boxes_of
from tilewright.ir.expr import FALSE, Buffer, Const, static
from tilewright.ir.program import WARP, WARPGROUP, Kernel, TileOrder
from tilewright.ir.simplify import bounds, is_multiple
from tilewright.ir.stmt import Copy, For, Gemm, If, Let, Stmt, While, effects_of
from tilewright.ir.visit import walk
from tilewright.layouts.registers import Layout
from tilewright.passes.dataflow import derived_from, starts_afresh, uses
from tilewright.passes.machine import AsyncGemm, GatherRows, SubtileStore, TmaPipeline
from tilewright.passes.multibuffering import is_transfer
from tilewright.passes.smem_alloc import END, START, Need, lifetime, pack
from tilewright.passes.tile_scheduler import TileScheduler

SECTOR_BYTES = 32
LEAST_MULTICAST_BYTES = 768 << 10  # What an SM must load for multicast to repay the launch of clusters.
MOST_SCRATCH_BYTES = 1024  # Such as the parts of a reduction across warps.
# Bytes a cycle for each SM, a little under what DRAM gives. If every SM asked for all its stages of streamed weights at
# once, the loads of the short kernel that is still running would queue behind them for a microsecond or two.
PACE = 12


def gemm_registers(stmts: Iterable[Stmt], layouts: Mapping[Buffer, Layout]) -> int:
    """The registers that a thread needs to have these statements' GEMMs in flight together."""
    held = {b for stmt in stmts if isinstance(stmt, Gemm) for b in stmt.effects.touches if b.scope == "fragment"}
    return SPARE_REGISTERS + sum(layouts[buffer].words(buffer.dtype.bytes) for buffer in held)


def _carried_registers(kernel: Kernel, layouts: Mapping[Buffer, Layout]) -> int:
    """The registers of the tiles that a pipelined loop carries from step to step, other than its GEMMs' own."""
    own = {buffer for stmt in walk(kernel.body) if isinstance(stmt, Gemm) for buffer in stmt.effects.touches}
    loops = (stmt for stmt in walk(kernel.body) if isinstance(stmt, For) and stmt.stages)
    carried = {b for loop in loops for b in loop.effects.touches if b in layouts and not starts_afresh(loop.body, b)}
    return sum(layouts[b].words(b.dtype.bytes) for b in carried - own if len(b.shape) > 1)


def _straddles_sectors(tensor: Buffer) -> bool:
    """Whether rows are known to start in the middle of a sector, which halves the speed of TMA."""
    pitches = tensor.strides[-2:-1]
    return any(isinstance(pitch, Const) and pitch.value * tensor.dtype.bytes % SECTOR_BYTES for pitch in pitches)


class _Planner:
    def __init__(self, kernel: Kernel, layouts: Mapping[Buffer, Layout], options: CudaOptions, split: int) -> None:
        self.kernel, self.options, self.chip, self.split = kernel, options, options.chip, split
        self.shared = shared_layouts(kernel)
        self.lifetimes = {buffer: lifetime(kernel.body, buffer) for buffer in self.shared}
        self.pipelines = pipelines_of(kernel.body)
        self.registers = (
            gemm_registers(walk(kernel.body), layouts) + _carried_registers(kernel, layouts) + EPILOGUE_REGISTERS
        )
        gemms = [stmt for stmt in walk(kernel.body) if isinstance(stmt, AsyncGemm)]
        self.promotes = bool(gemms) and all(op.accumulate is FALSE and op.a.buffer.dtype.bits == 8 for op in gemms)
        self.launch_registers = max((launch_registers(op, op.n) for op in gemms), default=0)
        self.subtiles = {stmt.subtiles for stmt in walk(kernel.body) if isinstance(stmt, SubtileStore)}
        is_static = all(isinstance(extent, Const) for extent in kernel.grid)
        # Split-K is only asked for when there are too few tiles to fill the SMs.
        expected = options.choice("tiles", self.chip.sms if split > 1 else 0) or math.inf
        self.tiles = math.prod(map(static, kernel.grid)) * split if is_static else expected
        self.producer = producer_part(kernel.body)
        self.loads = [stmt for stmt in walk(self.producer) if is_transfer(stmt)]
        streams = any(isinstance(x, Copy) and x.evict_first and x.inputs[0] in kernel.constants for x in self.loads)
        self.pace = options.choice("pace", PACE) if streams and self.chip.has(Feature.DEPENDENT_LAUNCH) else 0
        self.control = [stmt for stmt in walk(self.producer) if isinstance(stmt, For | While | If)]
        self.steps = max((bounds(stmt.extent)[1] for stmt in self.control if isinstance(stmt, For)), default=1)
        self.derived = [derived_from([var], self.producer) for var in kernel.blocks]

    def steers(self, axis: int) -> bool:
        """Whether the position along this axis of the grid decides which loads there are."""
        return any(uses(stmt, self.derived[axis]) for stmt in self.control)

    def common_to(self, axis: int) -> frozenset[Buffer]:
        """The pipelined buffers that hold the same for all tiles along this axis."""
        differing = {load.outputs[0] for load in self.loads if uses(load, self.derived[axis])}
        return frozenset(b for pipeline in self.pipelines if pipeline.stages > 1 for b in pipeline.buffers) - differing

    def fits(self, schedule: Schedule, blocks: int = 1) -> bool:
        """Whether an SM has the shared memory for that many blocks."""
        return resources.blocks_by_shared_memory(self.chip, schedule.shared_bytes) >= blocks

    def placed(
        self,
        scheduler: TileScheduler,
        stages: Mapping[TmaPipeline, int],
        consumers: int = 1,
        apart: Collection[Buffer] = (),
    ) -> Schedule:
        """The buffers that are set `apart` share no storage."""
        copies = {buffer: depth for pipeline, depth in stages.items() for buffer in pipeline.buffers}
        needs = {
            b: Need(layout.bytes * copies.get(b, consumers), layout.alignment) for b, layout in self.shared.items()
        }
        # The producer runs ahead of the consumers, and TMA reads subtiles after them: across tiles, if there are more.
        throughout = set(self.shared) if consumers > 1 else {*copies, *self.subtiles} if scheduler.persistent else set()
        packing = pack(self.lifetimes, needs, {*copies, *throughout, *apart}, {*self.subtiles, *throughout, *apart})
        return Schedule(
            scheduler,
            stages,
            self.shared,
            packing,
            self.kernel.threads,
            consumers,
            pace=self.pace,
        )

    def tile_order(self) -> TileOrder | None:
        grid = self.kernel.grid
        if raster_group := self.options.choice("raster_group", 0):
            return TileOrder(raster_group)
        is_one_wave = self.tiles <= self.chip.sms and not all(isinstance(extent, Const) for extent in grid)
        # A single wave gains nothing from groups, which would cost it divisions by run-time numbers.
        if len(grid) < 2 or is_one_wave or not all(self.common_to(axis) for axis in (0, 1)):
            return self.kernel.order
        return self.kernel.order or TileOrder(8)

    def tile_scheduler(self) -> TileScheduler:
        if self.kernel.workers is not None:
            return TileScheduler.as_written(self.kernel)
        steering = [axis for axis in range(len(self.kernel.grid)) if self.steers(axis)]
        loaded = (stmt.var for stmt in walk(self.producer) if isinstance(stmt, Let) and stmt.value.buffers)
        from_data = derived_from(loaded, self.producer)
        is_triangular = len(steering) == 1 and not any(uses(stmt, from_data) for stmt in self.control)
        # Tiles of unforeseeable length are best left to the hardware, which gives each to the next free SM.
        pays = self.tiles > self.chip.sms and (not steering or is_triangular)
        persistent = bool(self.pipelines and self.split == 1 and self.options.choice("persistent", pays))
        paired = steering[0] if persistent and steering and self.options.choice("pair", is_triangular) else None
        return TileScheduler(self.tile_order(), self.split, (), persistent, paired)

    def in_clusters(self, schedule: Schedule, size: int) -> Schedule | None:
        """Clusters neighbouring tiles along the axis on which they have the most loads in common."""

        def divides(load: Stmt) -> bool:
            return isinstance(load, Copy) and not isinstance(
                boxes_of(load, self.shared[load.dst.buffer], (), size), str
            )

        indivisible = {load.outputs[0] for load in self.loads if not divides(load)}
        choices = {
            axis: self.common_to(axis) - indivisible
            for axis, extent in enumerate(self.kernel.grid)
            if is_multiple(extent, size) and not self.steers(axis)
        }
        axis = max(choices, key=lambda each: sum(self.shared[buffer].bytes for buffer in choices[each]), default=None)
        if axis is None or not choices[axis]:
            return None
        # In a single wave, what matters is that neighbouring clusters read the same tiles too.
        order, extent = schedule.scheduler.order, self.kernel.grid[axis]
        if axis == 1 and self.tiles <= self.chip.sms and isinstance(extent, Const) and extent.value > 0:
            order = TileOrder(self.options.choice("raster_group", static(extent)))
        tiles = tuple(size if each == axis else 1 for each in range(len(self.kernel.grid)))
        scheduler = replace(schedule.scheduler, order=order, cluster=size, cluster_tiles=tiles)
        return replace(schedule, scheduler=scheduler, multicast=choices[axis])

    def with_multicast(self, schedule: Schedule) -> Schedule:
        """Multicast ties blocks together, so it pays only where loads are slow. Clusters of 4 leave some SMs idle."""
        sizes: list[int] = []
        stage = sum(self.shared[b].bytes for each in self.pipelines if each.stages > 1 for b in each.buffers)
        is_long = stage * self.steps * max(self.tiles / self.chip.sms, 1) >= LEAST_MULTICAST_BYTES
        if is_long and any(_straddles_sectors(load.inputs[0]) for load in self.loads):
            sizes = [4, 2] if self.tiles <= self.chip.sms else [2]
        elif is_long and self.promotes and schedule.scheduler.persistent:
            sizes = [2]  # Such a loop awaits each stage early, and so feels the latency of a busy L2.
        if chosen := self.options.choice("multicast", 0):
            sizes = [chosen] * (chosen in (2, 4))
        is_tied = self.split > 1 or schedule.scheduler.cooperative or schedule.scheduler.paired_axis is not None
        if is_tied or not self.chip.has(Feature.MULTICAST):
            return schedule
        return next(filter(None, (self.in_clusters(schedule, size) for size in sizes)), schedule)

    def resident_blocks(self, schedule: Schedule) -> int:
        """How many blocks can share an SM, if the grid has that many for each."""
        waves = math.ceil(min(self.tiles, 8 * self.chip.sms) / self.chip.sms)
        allocated = math.ceil(self.registers / 8) * 8
        room = resources.resident_blocks(self.chip, schedule.consumer_threads, allocated, schedule.shared_bytes)
        return max(min(max(waves, self.kernel.min_blocks or 1), room), 1)

    def as_ping_pong(self, alone: Schedule) -> Schedule:
        """Two ping-pong consumers hide each other's epilogues. Three blocks on an SM do that by themselves."""
        if (
            not alone.scheduler.persistent
            or alone.scheduler.paired_axis is not None
            or mainloop_of(self.kernel.body) is None
        ):
            return alone
        fragments = self.registers - SPARE_REGISTERS - EPILOGUE_REGISTERS
        if not resources.can_ping_pong(self.chip, self.kernel.threads, fragments, self.launch_registers):
            return alone
        # A buffer that is loaded once per tile gets a stage for each consumer.
        both = self.placed(
            alone.scheduler, {pipeline: max(depth, 2) for pipeline, depth in alone.stages.items()}, consumers=2
        )
        wanted = self.options.choice(
            "consumers", 2 if self.resident_blocks(alone) <= 2 and (self.kernel.min_blocks or 1) == 1 else 1
        )
        return both if wanted > 1 and self.fits(both) else alone

    def with_more_stages(self, schedule: Schedule, blocks: int) -> Schedule:
        """Spends the shared memory that no other block could use on more stages, first where they help the most."""
        most = self.options.choice("stages", MOST_STAGES)
        # Enough to hide a load's latency; then the next tile's single loads; then whatever is left.
        rounds = (
            (True, min(4, 2 * self.steps)),
            (False, 2 * schedule.consumers * schedule.scheduler.persistent),
            (True, most),
        )
        for pipelined, wanted in rounds:
            chosen = [pipeline for pipeline in self.pipelines if (pipeline.stages > 1) == pipelined]
            unit = 1 if pipelined else schedule.consumers
            while growing := [pipeline for pipeline in chosen if schedule.stages[pipeline] < min(wanted, most)]:
                stages = {pipeline: depth + unit * (pipeline in growing) for pipeline, depth in schedule.stages.items()}
                if not self.fits(deeper := self.placed(schedule.scheduler, stages, schedule.consumers), blocks):
                    break
                schedule = deeper
        return schedule

    def with_scratch_apart(self, schedule: Schedule, blocks: int) -> Schedule:
        """A buffer that reuses another's storage costs a barrier, which in a loop is worth more than a few bytes."""
        loops = [stmt for stmt in walk(self.kernel.body) if isinstance(stmt, For) and stmt.stages]
        small = {b for b in effects_of(loops).writes if b in self.shared and self.shared[b].bytes <= MOST_SCRATCH_BYTES}
        roomy = self.placed(schedule.scheduler, schedule.stages, schedule.consumers, small)
        return roomy if self.fits(roomy, blocks) else schedule

    def plan(self) -> Schedule:
        scheduler, stages = self.tile_scheduler(), {pipeline: pipeline.stages for pipeline in self.pipelines}
        once = self.placed(replace(scheduler, persistent=False, paired_axis=None), stages)
        if not self.pipelines:
            counts = range(self.kernel.min_blocks or 0, 0, -1)
            possible = (n for n in counts if self.launch_registers <= register_limit(self.kernel.threads, n))
            return replace(once, min_blocks=next(possible, 0))
        schedule = self.as_ping_pong(self.placed(scheduler, stages))
        # A persistent block cannot reuse its pipelines' buffers, so it may need more memory than it is worth.
        if schedule.consumers == 1 and (
            not self.fits(schedule) or self.resident_blocks(once) > self.resident_blocks(schedule)
        ):
            schedule = once
        blocks = self.resident_blocks(schedule) if schedule.consumers == 1 else 1
        schedule = self.with_multicast(self.with_scratch_apart(self.with_more_stages(schedule, blocks), blocks))
        gathers = any(isinstance(load, GatherRows) for load in self.loads)
        shares = resources.register_shares(self.chip, schedule.consumer_threads, gathers) if blocks == 1 else None
        return replace(schedule, producer_threads=WARPGROUP if shares else WARP, registers=shares, min_blocks=blocks)


def plan(kernel: Kernel, layouts: Mapping[Buffer, Layout], options: CudaOptions, split: int) -> Schedule:
    """The best schedule, or if none fits in shared memory, the smallest."""
    chip, schedule = options.chip, _Planner(kernel, layouts, options, split).plan()
    # A dependent launch starts as many blocks as fit on the first SMs that are free, however many others follow.
    spreads = options.choice("spread", False) and chip.has(Feature.DEPENDENT_LAUNCH)
    is_shared = resources.blocks_by_shared_memory(chip, schedule.shared_bytes) > 1
    return replace(schedule, lone_bytes=chip.shared_bytes // 2) if spreads and is_shared else schedule


def plan_roles(kernel: Kernel) -> Schedule:
    """For a kernel that specialises its own warps. Only it knows when a buffer is free, so none is reused."""
    shared = shared_layouts(kernel)
    needs = {buffer: Need(layout.bytes, layout.alignment) for buffer, layout in shared.items()}
    packing = pack(dict.fromkeys(shared, (START, END)), needs)
    scheduler = TileScheduler.as_written(kernel)
    return Schedule(scheduler, {}, shared, packing, kernel.threads, min_blocks=kernel.min_blocks or 0)
