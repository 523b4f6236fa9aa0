"""Matrix products and convolutions, with any epilogue: one kernel.

It multiplies one left operand by one or several right ones, and hands all the accumulators to the epilogue, so a gated
pair and a merged QKV projection are the same thing. A convolution only fetches its left operand differently.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

import tilewright.language as T
from tilewright.backends.cuda.chips import Feature
from tilewright.kernels.core.access import Access, Space, is_aligned
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, dtype_name, extent_of
from tilewright.kernels.core.partial_statistics import PartialStatistics, TileStatistics
from tilewright.kernels.core.size import Size, constant, hint, product
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.heuristics import (
    GemmProblem,
    GemmSchedule,
    cycles,
    gemm_schedules,
    needs_all_stages,
)
from tilewright.language.core.formats import Format

Pair = tuple[int, int]
MOST_GEMMS = 4
MOST_CONVERTED_AGAIN = 512  # A GEMM converts an operand itself if the other one has no more rows than this.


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
    def declare(signature: Signature, view: View, *, varies: bool) -> "Matrix":
        """`view` is (..., extent, depth)."""
        (extent, depth), strides = view.shape[-2:], view.strides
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
    batches: SizeParam
    m: SizeParam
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


def _with_nested_strides(image: View) -> View:
    """An axis of extent 1 may have any stride. With that of a longer axis, bulk copies can step along it."""
    strides = list(image.strides)
    for axis in (2, 1, 0):
        strides[axis] = strides[axis] if image.shape[axis] > 1 else strides[axis + 1] * image.shape[axis + 1]
    return image.as_strided(image.shape, strides)


def _distinct_bytes(view: View) -> int:
    return math.prod(extent for extent, stride in zip(view.shape, view.strides, strict=True) if stride) * view.itemsize


@dataclass(frozen=True)
class Gemm(Template[GemmSchedule]):
    """A, of (..., M, K), times each B, of (..., N, K), in `dtype`. The accumulators share one epilogue.

    With a `window`, A is a channels-last image of that dtype, and B is (groups, N, taps x channels).
    With a `packing`, B holds packed weights, and is followed by their scales and zero points.
    """

    dtype: torch.dtype
    window: Window | None = None
    packing: Format | None = None

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        a, *bs = types
        if self.window is not None:
            return [Operand("rows"), Operand("matrix")]
        if self.packing is not None:
            return [Operand("rows") for _ in types]
        converts_a, converts_b = (max(hint(x.shape[-2]) for x in other) <= MOST_CONVERTED_AGAIN for other in (bs, [a]))
        return [Operand("matrix", converts_a), *(Operand("matrix", converts_b) for _ in bs)]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        a, *bs = types[:2] if self.packing else types
        if (window := self.window) is None:
            return [Result((*a.shape[:-1], b.shape[-2]), self.dtype, epilogue=0) for b in bs]
        m = a.shape[0] * window.positions(0, a.shape[1]) * window.positions(1, a.shape[2])
        return [Result((b.shape[0], m, b.shape[1]), self.dtype, order=(1, 0, 2), epilogue=0) for b in bs]

    def _multiplied_as(self, arguments: Arguments) -> torch.dtype:
        """Two 16-bit operands that were both widened multiply exactly as they are."""
        a, b = arguments.operands[:2]
        are_narrow = a.dtype.is_floating_point and a.itemsize == 2 and a.dtype == b.dtype
        return a.dtype if are_narrow and self.dtype == torch.float32 else self.dtype

    def _problem(self, arguments: Arguments, machine: Machine) -> tuple[GemmProblem, list[int]]:
        """And the epilogue's operands that are staged in shared memory."""
        (a, *bs), [epilogue], window = arguments.operands, arguments.epilogues, self.window
        dtype, sizes, k = self._multiplied_as(arguments), _sizes(arguments), constant(bs[0].shape[-1])
        groups = 1 if window is None or window.doubling else constant(sizes[0])
        boxes = epilogue.boxes(sizes) if machine.has(Feature.TMA) else {}
        problem = GemmProblem(
            hint(sizes[0]),
            hint(sizes[1]),
            hint(sizes[2]),
            k,
            gemms=len(bs),
            element_bytes=dtype.itemsize,
            exact=dtype == torch.float32 and not machine.allows_tf32(convolution=window is not None),
            k_unit=k if window is None else constant(a.shape[3]) // groups,
            is_convolution=window is not None,
            is_n_major=bs[0].strides[-2] == 1,
            converted_bytes=max((each.itemsize for each in (a, *bs) if each.dtype != dtype), default=0),
            aligned=all(map(is_aligned, (a, *bs))),
            staged_bytes=0,
            operands=len(epilogue.operands),
            output_bytes=sum(each.itemsize for each in epilogue.outputs),
            traffic=sum(map(_distinct_bytes, (a, *bs, *epilogue.operands, *epilogue.outputs))),
        )
        matrices = [k for k, has_rows in boxes.items() if has_rows and not needs_all_stages(problem, machine)][:1]
        staged = [*matrices, *(k for k, has_rows in boxes.items() if not has_rows)]
        return replace(problem, staged_bytes=sum(epilogue.operands[k].itemsize for k in matrices)), staged

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[GemmSchedule]:
        return gemm_schedules(self._problem(arguments, machine)[0], machine)

    def cost(self, arguments: Arguments, schedule: GemmSchedule, machine: Machine) -> float:
        return cycles(self._problem(arguments, machine)[0], machine, schedule)

    def family(self, arguments: Arguments, machine: Machine) -> GemmProblem:
        return replace(self._problem(arguments, machine)[0], batches=0, m=0, traffic=0)

    def emit(self, queue: Queue, arguments: Arguments, schedule: GemmSchedule) -> None:
        (a, *bs), [epilogue], window = arguments.operands, arguments.epilogues, self.window
        (problem, staged), sizes, signature = (
            self._problem(arguments, queue.machine),
            _sizes(arguments),
            queue.signature(),
        )
        batches, m, n = sizes
        source: Matrix | Patches
        if window is None:
            source = Matrix.declare(signature, a, varies=True)
        else:
            slot = signature.tensor(_with_nested_strides(a), (True, True, True, False))
            source = Patches(slot, window, 1 if window.doubling else constant(batches))
        others = tuple(Matrix.declare(signature, b, varies=False) for b in bs)
        declared = epilogue.declare(signature, sizes, keep=(1, 2), staged=staged)
        extents = Extents(signature.size(batches, batches != 1), signature.size(m), constant(n), problem.k)
        wanted = arguments.with_statistics.items()
        kinds = {k: (epilogue.functions[k], epilogue.outputs[k].dtype, images) for k, images in wanted}
        taken = {
            kind: PartialStatistics.of_tiles(queue, sizes, kind[2], schedule.tile_m)
            for kind in dict.fromkeys(kinds.values())
        }
        takers = {
            kind: TileStatistics(each.declare(signature), extents.m, signature.size(each.pixels), schedule.threads)
            for kind, each in taken.items()
        }
        arguments.partials.update({k: taken[kind] for k, kind in kinds.items()})
        dtype, statistics = dtype_name(self._multiplied_as(arguments)), tuple((k, takers[x]) for k, x in kinds.items())
        queue.launch(
            gemm_kernel, signature, source, others, declared, extents, dtype, problem.exact, schedule, statistics
        )


def _sizes(arguments: Arguments) -> tuple[Size, Size, Size]:
    """The number of batches, M and N."""
    *batch_shape, n, _ = arguments.operands[1].shape
    batches = product(batch_shape)
    return batches, product(arguments.epilogues[0].shape) // (batches * n), n
