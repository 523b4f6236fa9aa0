"""The tile scheduler: maps the blocks of a 1-D launch to a kernel's tiles, with rasterisation and persistence."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Expr, Var, call, cast, ceildiv, equal, maximum, minimum, product, select
from tilewright.ir.loops import guarded
from tilewright.ir.program import Kernel, TileOrder
from tilewright.ir.simplify import bounds, counter, is_multiple, simplify, variable_for
from tilewright.ir.stmt import Block, Let
from tilewright.ir.visit import substitute_in
from tilewright.passes.machine import TileLoop


@dataclass(frozen=True)
class TileScheduler:
    """Which tiles a block takes.

    The `cluster` blocks of a cluster take a box of `cluster_tiles` tiles, or the same tile if there are none.
    A `persistent` block takes many. Along `paired_axis` the work grows or shrinks, so it takes those from both ends.
    The blocks of a `cooperative` launch are all resident, and the kernel itself shares its work out among them.
    """

    order: TileOrder | None = None
    cluster: int = 1
    cluster_tiles: tuple[int, ...] = ()
    persistent: bool = False
    paired_axis: int | None = None
    cooperative: bool = False

    @staticmethod
    def as_written(kernel: Kernel) -> "TileScheduler":
        return TileScheduler(
            kernel.order, math.prod(kernel.cluster), kernel.cluster, cooperative=kernel.workers is not None
        )

    def cluster_extent(self, axis: int) -> int:
        return self.cluster_tiles[axis] if self.cluster_tiles else 1

    def extents(self, kernel: Kernel) -> list[Expr]:
        """The grid, counted in clusters."""
        grid = (maximum(cast(extent, INT32), 0) for extent in kernel.grid)
        return [simplify(each // self.cluster_extent(axis)) for axis, each in enumerate(grid)]

    def blocks(self, kernel: Kernel) -> Expr:
        constants_first = sorted(self.extents(kernel), key=lambda extent: bool(extent.variables))
        return simplify(product([self.cluster, *constants_first]))

    def describe(self) -> Iterator[str]:
        if self.persistent:
            yield "persistent grid"
        if self.cooperative:
            yield "cooperative launch"
        if self.paired_axis is not None:
            yield "long tiles paired with short ones"
        elif self.order is not None:
            yield f"tiles rasterised in groups of {self.order.raster_group} {self.order.along}s"
        if self.cluster > 1:
            yield f"clusters of {self.cluster} blocks"


def _count(tiles: Expr) -> Expr:
    """No grid of 2^31 tiles is launched, which ranges cannot see. This spares the signed forms of `//` and `%`."""
    return simplify(maximum(tiles, 0))


def _position(tile: Expr, extents: list[Expr], scheduler: TileScheduler, lets: list[Let]) -> list[Expr]:
    def named(name: str, value: Expr) -> Expr:
        lets.append(Let(variable_for(name, value := simplify(value)), value))
        return lets[-1].var

    axes = sorted(range(len(extents)), key=lambda axis: axis != scheduler.paired_axis)
    position: dict[int, Expr] = {}
    if scheduler.order is not None and scheduler.paired_axis is None and len(extents) > 1:
        across, along = (1, 0) if scheduler.order.along == "row" else (0, 1)
        raster_group = max(1, scheduler.order.raster_group // scheduler.cluster_extent(across))
        plane, per_raster_group = _count(extents[0] * extents[1]), _count(extents[along] * raster_group)
        inside = named("in_plane", tile % plane)
        first = named("raster_group_start", inside // per_raster_group * raster_group)
        in_raster_group = named("in_raster_group", inside % per_raster_group)
        whole = is_multiple(extents[across], raster_group)
        height = (
            raster_group
            if whole
            else named("raster_group_height", maximum(minimum(raster_group, extents[across] - first), 1))
        )
        position = {across: first + in_raster_group % height, along: in_raster_group // height}
        tile, axes = tile // plane, axes[2:]
    for axis in axes:
        position[axis] = tile if axis == axes[-1] else tile % extents[axis]
        tile = tile // extents[axis]
    if scheduler.paired_axis is not None:
        nth = named("paired_index", position[scheduler.paired_axis])
        position[scheduler.paired_axis] = select(
            equal(nth % 2, 0), extents[scheduler.paired_axis] - 1 - nth // 2, nth // 2
        )
    return [position[axis] for axis in range(len(extents))]


def schedule_tiles(kernel: Kernel, scheduler: TileScheduler, block: Var, block_count: Var) -> Kernel:
    """Binds the kernel's block variables from `block`, in a `TileLoop` if the grid is persistent."""
    extents = scheduler.extents(kernel)
    tiles, worker, workers = _count(product(extents)), block // scheduler.cluster, block_count // scheduler.cluster
    tile = counter("tile", tiles)
    lets: list[Let] = []
    position = _position(tile, extents, scheduler, lets)
    for axis, size in enumerate(scheduler.cluster_tiles):
        position[axis] = position[axis] * size + block // math.prod(scheduler.cluster_tiles[:axis]) % size
    lets += [Let(var, simplify(cast(index, var.dtype))) for var, index in zip(kernel.blocks, position, strict=True)]
    own = kernel.body if kernel.workers is None else substitute_in(kernel.body, {kernel.workers: workers})
    body: Block = (*lets, *own)
    if not scheduler.persistent:
        return replace(kernel, body=(Let(tile, simplify(worker)), *body))
    run = Var("run", low=1, high=2) if scheduler.paired_axis is not None else 1
    rounds = Var("rounds", low=0, high=bounds(tiles)[1] + 1)
    step = counter("round", rounds)
    number = simplify((worker + step // run * workers) * run + step % run)
    body = (Let(tile, number), *body)
    # Signed: ptxas keeps an unsigned quotient in uniform registers, and attention at width 64 then ran 17% slower.
    left = simplify(ceildiv(tiles, run) - worker + workers - 1)
    setup = [Let(rounds, simplify(call("quotient", left, cast(workers, left.dtype)) * run))]
    if isinstance(run, Var):
        setup.insert(0, Let(run, select(tiles > workers, 2, 1)))
        body = body if is_multiple(tiles, 2) else guarded(number < tiles, body)
    return replace(kernel, body=(*setup, TileLoop(step, rounds, body)))
