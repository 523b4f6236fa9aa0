"""Matrix products and convolutions, with any epilogue: one kernel.

It multiplies one left operand by one or several right ones, and hands all the accumulators to the epilogue, so a gated
pair and a merged QKV projection are the same thing. A convolution only fetches its left operand differently.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import tilewright.language as T
from tilewright.backends.cuda.chips import Feature
from tilewright.kernels.core.access import Access, Space, is_aligned
from tilewright.kernels.core.epilogue import Declared, Epilogue, Function
from tilewright.kernels.core.launch import Params, Queue, Signature, Size, Traced, dtype_name, extent_of
from tilewright.kernels.core.partial_statistics import PartialStatistics, TileStatistics
from tilewright.kernels.gemm.heuristics import (
    GemmProblem,
    GemmSchedule,
    cycles,
    gemm_schedules,
    needs_all_stages,
)

Pair = tuple[int, int]
MOST_GEMMS = 4


@dataclass(frozen=True)
class Window:
    """A convolution's window. Pairs are (height, width), and `padding` has a (before, after) pair for each.

    A `doubling` window is a padded 3 x 3 one, over the image with each pixel repeated along both axes. Each of the
    four results at a pixel sees only 2 x 2 pixels, so they are the product's batch, with taps that are summed to match.
    """

    size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))
    doubling: bool = False

    def positions(self, axis: int, extent: Traced) -> Traced:
        """The number of places where the window fits along an axis of an image."""
        reach = self.dilation[axis] * (self.size[axis] - 1) + 1
        return (extent + sum(self.padding[axis]) - reach) // self.stride[axis] + 1

    def source(self, axis: int, position: Traced, tap: Traced) -> Traced:
        return position * self.stride[axis] + tap * self.dilation[axis] - self.padding[axis][0]


@dataclass(frozen=True)
class Matrix:
    """An operand over (batch, extent, depth), or over (batch, depth, extent) if it is `depth_first` in memory."""

    access: Access
    depth_first: bool

    @staticmethod
    def declare(signature: Signature, view: Tensor, *, varies: bool) -> "Matrix":
        """`view` is (..., extent, depth)."""
        (extent, depth), strides = view.shape[-2:], view.stride()
        depth_first = strides[-2] == 1 and extent > 1 and (strides[-1] != 1 or depth == 1)
        view = view.mT if depth_first else view
        fixed = {1, 2} - ({2 if depth_first else 1} if varies else set())
        space = Space(signature, view.shape, (math.prod(view.shape[:-2]), *view.shape[-2:]), fixed)
        return Matrix(space.access(view, keep=(1, 2)), depth_first)

    def tile_shape(self, extent: int, depth: int) -> Pair:
        return (depth, extent) if self.depth_first else (extent, depth)

    def fetch(self, params: Params, tile: Traced, batch: Traced, number: Traced, step: Traced) -> None:
        height, width = tile.shape
        corner = (batch, step * height, number * width) if self.depth_first else (batch, number * height, step * width)
        region = self.access.region(params, corner, {1: height, 2: width})
        if self.access.dtype == tile.dtype:
            T.copy(region, tile)
        else:  # Fetching the elements as they are keeps the load asynchronous.
            raw = T.alloc_shared(tile.shape, self.access.dtype)
            T.copy(region, raw)
            T.copy(raw, tile)


@dataclass(frozen=True)
class Patches:
    """The windows of an (images, height, width, channels) tensor as rows. The product's batch picks the group."""

    slot: int
    window: Window
    groups: int
    depth_first: bool = False

    def tile_shape(self, extent: int, depth: int) -> Pair:
        return extent, depth

    @T.macro
    def fetch(self, params: Params, tile: Traced, batch: Traced, number: Traced, step: Traced) -> None:
        window = self.window
        if self.groups == 1:
            part = _doubled_step(batch, step, params[self.slot].shape[3] // tile.shape[1]) if window.doubling else step
            T.im2col(params[self.slot], tile, number, part, window.size, window.stride, window.dilation, window.padding)
        else:
            for i, j in T.Parallel(*tile.shape):
                tile[i, j] = self.element(
                    params[self.slot], batch, number * tile.shape[0] + i, step * tile.shape[1] + j
                )

    def element(self, image: Traced, group: Traced, pixel: Traced, column: Traced) -> Traced:
        window, channels = self.window, image.shape[3] // self.groups
        down, across = (T.max(window.positions(axis, image.shape[axis + 1]), 1) for axis in range(2))
        tap = column // channels
        y = window.source(0, pixel // across % down, tap // window.size[1])
        x = window.source(1, pixel % across, tap % window.size[1])
        value = image[pixel // across // down, y, x, group * channels + column % channels]
        return T.if_then_else(tap < math.prod(window.size), value, 0)


def _doubled_step(phase: Traced, step: Traced, steps_a_tap: int) -> Traced:
    """Where a step through the 2 x 2 taps of one of a doubling window's four results lies among the 3 x 3."""
    tap = step // steps_a_tap
    return ((phase // 2 + tap // 2) * 3 + phase % 2 + tap % 2) * steps_a_tap + step % steps_a_tap


@dataclass(frozen=True)
class Extents:
    batches: Size
    m: Size
    n: int
    k: int


def _pieces(tiles: Sequence[Traced], count: int, axis: int) -> list[Traced]:
    """Each tile cut into `count` along `axis`."""
    size = tiles[0].shape[axis] // count
    ranges = [slice(k * size, (k + 1) * size) for k in range(count)]
    return (
        [tile[each, :] if axis == 0 else tile[:, each] for tile in tiles for each in ranges]
        if count > 1
        else list(tiles)
    )


def gemm_kernel(
    types: Params,
    left: Matrix | Patches,
    rights: Sequence[Matrix],
    epilogue: Declared,
    extents: Extents,
    dtype: str,
    exact: bool,
    schedule: GemmSchedule,
    partials_of: Sequence[tuple[int, TileStatistics]],
) -> Traced:
    height, width, depth = schedule.tile_m, schedule.tile_n, schedule.tile_k
    joined = len(rights) if schedule.joined else 1

    @T.prim_func
    def gemm(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = T.ceildiv(extents.n, width), T.ceildiv(extent_of(params, extents.m), height)
        with T.Kernel(*grid, extent_of(params, extents.batches), threads=schedule.threads) as (column, row, batch):
            left_tile = T.alloc_shared(left.tile_shape(height, depth), dtype)
            shape = (width * joined, height) if schedule.transposed else (height, width * joined)
            right_tiles = [T.alloc_shared(right.tile_shape(width * joined, depth), dtype) for right in rights[::joined]]
            totals = [T.alloc_fragment(shape, "float32") for _ in right_tiles]
            if schedule.one_wave and not isinstance(extents.m, int):
                T.annotate_pass_configs({"tw.schedule": {"tiles": 1}})
            T.use_swizzle(schedule.raster_group or 1, enable=schedule.raster_group > 0)
            for total in totals:
                T.clear(total)
            for step in T.Pipelined(
                T.ceildiv(extents.k, depth), num_stages=min(schedule.stages, 3), split=schedule.split
            ):
                left.fetch(params, left_tile, batch, row, step)
                for right, tile in zip(rights, _pieces(right_tiles, joined, axis=0), strict=True):
                    right.fetch(params, tile, batch, column, step)
                for right, tile, total in zip(rights[::joined], right_tiles, totals, strict=True):
                    if schedule.transposed:
                        T.gemm(tile, left_tile, total, right.depth_first, not left.depth_first, exact=exact)
                    else:
                        T.gemm(left_tile, tile, total, left.depth_first, not right.depth_first, exact=exact)
            corner = batch, row * height, column * width
            epilogue.store_tile(params, corner, _pieces(totals, joined, axis=1), schedule.transposed, dict(partials_of))

    return gemm


def _with_nested_strides(image: Tensor) -> Tensor:
    """An axis of extent 1 may have any stride. With that of a longer axis, bulk copies can step along it."""
    strides = list(image.stride())
    for axis in (2, 1, 0):
        strides[axis] = strides[axis] if image.shape[axis] > 1 else strides[axis + 1] * image.shape[axis + 1]
    return image.as_strided(image.shape, strides)


def _distinct_bytes(view: Tensor) -> int:
    return math.prod(extent for extent, stride in zip(view.shape, view.stride(), strict=True) if stride) * view.itemsize


def run_gemm(
    queue: Queue,
    left: Tensor,
    rights: Sequence[Tensor],
    epilogue: Epilogue,
    dtype: torch.dtype,
    window: Window | None = None,
    with_statistics: Mapping[int, int] | None = None,
) -> dict[int, PartialStatistics]:
    """Evaluates `epilogue` over (..., rows, columns), on the products of `left` with each of `rights`.

    `left` is (..., rows, depth) and the others are (..., depth, columns). Reading converts all to `dtype`.
    With a `window`, `left` is an image of that dtype, and the others are (groups, taps x channels, columns).
    `with_statistics` maps each output whose partial statistics are returned to its number of images.
    """
    *batch_shape, depth, columns = rights[0].shape
    batches = math.prod(batch_shape)
    rows = math.prod(epilogue.shape) // (batches * columns)
    sizes, machine = (batches, rows, columns), queue.machine
    groups = 1 if window is None or window.doubling else batches
    exact = dtype == torch.float32 and not machine.allows_tf32(convolution=window is not None)
    boxes = epilogue.boxes(sizes) if machine.has(Feature.TMA) else {}
    problem = GemmProblem(
        *sizes,
        depth,
        gemms=len(rights),
        element_bytes=dtype.itemsize,
        exact=exact,
        k_unit=depth if window is None else left.shape[3] // groups,
        is_convolution=window is not None,
        is_n_major=rights[0].stride(-1) == 1,
        converted_bytes=max((each.itemsize for each in (left, *rights) if each.dtype != dtype), default=0),
        aligned=all(map(is_aligned, (left, *rights))),
        staged_bytes=0,
        operands=len(epilogue.operands),
        output_bytes=sum(each.itemsize for each in epilogue.outputs),
        traffic=sum(map(_distinct_bytes, (left, *rights, *epilogue.operands, *epilogue.outputs))),
    )
    matrices = [k for k, has_rows in boxes.items() if has_rows and not needs_all_stages(problem, machine)][:1]
    staged = [*matrices, *(k for k, has_rows in boxes.items() if not has_rows)]
    problem = replace(problem, staged_bytes=sum(epilogue.operands[k].itemsize for k in matrices))
    kinds = {
        k: (epilogue.functions[k], epilogue.outputs[k].dtype, images) for k, images in (with_statistics or {}).items()
    }
    taken: dict[tuple[Function, torch.dtype, int], PartialStatistics] = {}

    def issue(queue: Queue, schedule: GemmSchedule) -> None:
        signature = queue.signature()
        source: Matrix | Patches
        if window is None:
            source = Matrix.declare(signature, left, varies=True)
        else:
            source = Patches(signature.tensor(_with_nested_strides(left), (True, True, True, False)), window, groups)
        others = tuple(Matrix.declare(signature, right.mT, varies=False) for right in rights)
        declared = epilogue.declare(signature, sizes, keep=(1, 2), staged=staged)
        extents = Extents(signature.size(batches, batches > 1), signature.size(rows), columns, depth)
        taken.update(
            {
                kind: PartialStatistics.of_tiles(queue, sizes, kind[2], schedule.tile_m)
                for kind in dict.fromkeys(kinds.values())
            }
        )
        takers = {
            kind: TileStatistics(
                partials.declare(signature), extents.m, signature.size(partials.pixels), schedule.threads
            )
            for kind, partials in taken.items()
        }
        options = extents, dtype_name(dtype), exact, schedule, tuple((k, takers[kind]) for k, kind in kinds.items())
        queue.launch(gemm_kernel, signature, source, others, declared, *options)

    family = replace(problem, batches=0, m=0, traffic=0)
    queue.choose(queue.familiar(family, gemm_schedules(problem, machine), partial(cycles, problem, machine)), issue)
    return {k: taken[kind] for k, kind in kinds.items()}
