"""A convolution with few outputs, whose implicit GEMM would spend its time fetching each pixel once for every tap.

Here a step fetches a tile's pixels once for a whole row of the window, with a halo on either side. Each tap of that row
reads them shifted, into registers, where those that belong to another row of the image become the padding's zeros.
"""

import math
from dataclasses import dataclass, replace

import tilewright.language as T
from tilewright.ir.size import ceil_div, constant
from tilewright.kernels.conv.patches import DeclaredPatches, Image, covering
from tilewright.kernels.conv.window import Slide, Window
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import (
    Params,
    Queue,
    Signature,
    SizeParam,
    Traced,
    dtype_name,
    extent_of,
    spread_blocks,
    start_of,
)
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.gemm.dense import Matrix

HALO = 8  # Pixels. Fewer would break the swizzle.


@dataclass(frozen=True)
class HaloSchedule:
    tile_m: int
    tile_n: int
    tile_k: int
    threads: int
    stages: int = 2


@dataclass(frozen=True)
class HaloTiles:
    """`patches` has the `whole` window without its last axis, which is `slide`. There are `rows` tiles along M."""

    whole: DeclaredPatches
    patches: DeclaredPatches
    slide: Slide
    b: Matrix
    epilogue: Declared
    n: int
    rows: SizeParam
    dtype: str
    schedule: HaloSchedule

    def fetch(self, params: Params, pixels: Traced, group: Traced, row: Traced, step: Traced) -> None:
        """What the first tile takes for its halo does not matter, since it is all masked."""
        tile_m = self.schedule.tile_m
        first = start_of(row, self.rows, tile_m // HALO, "int32")
        parts = (0, HALO, T.max(first - 1, 0)), (HALO, tile_m, row), (HALO + tile_m, HALO, first + tile_m // HALO)
        for start, count, number in parts:
            self.patches.fetch(params, pixels[start : start + count, :], group, number, step)

    @T.macro
    def multiply(self, pixels: Traced, shift: int, place: Params, b_tile: Traced, total: Traced) -> None:
        """`place` is each pixel's index in its row of the image, and the length of that."""
        tile_m, (xs, width) = self.schedule.tile_m, place
        shifted = T.alloc_fragment((tile_m, self.schedule.tile_k), self.dtype)
        T.copy(pixels[HALO + shift : HALO + shift + tile_m, :], shifted)
        if shift:
            for i, j in T.Parallel(*shifted.shape):
                x = xs[i] + shift
                shifted[i, j] = T.if_then_else(x >= 0 if shift < 0 else x < width, shifted[i, j], 0)
        T.gemm(shifted, b_tile, total, transpose_B=self.b.is_k_major)


def halo_conv_kernel(types: Params, tiles: HaloTiles) -> Traced:
    schedule, slide, patches = tiles.schedule, tiles.slide, tiles.patches
    tile_m, tile_n, tile_k = schedule.tile_m, schedule.tile_n, schedule.tile_k
    columns = ceil_div(tiles.n, tile_n)

    @T.prim_func
    def halo_conv(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = patches.groups * columns, extent_of(params, tiles.rows)
        with T.Kernel(*grid, threads=schedule.threads) as (first, row):
            spread_blocks()
            group, column = divmod(first, columns)
            pixels = T.alloc_shared((tile_m + 2 * HALO, tile_k), tiles.dtype)
            b_tiles = [T.alloc_shared(tiles.b.tile_shape(tile_n, tile_k), tiles.dtype) for _ in range(slide.size)]
            total = T.alloc_fragment((tile_m, tile_n), "float32")
            start, width = start_of(row, tiles.rows, tile_m, "int32"), T.max(params[patches.image.slot].shape[-2], 1)
            xs = T.alloc_fragment((tile_m,), "int32")
            for i in T.Parallel(tile_m):
                xs[i] = (start + i) % width
            T.clear(total)
            for step in T.Pipelined(patches.steps(params, group, tile_k), num_stages=schedule.stages):
                tiles.fetch(params, pixels, group, row, step)
                taps, chunk = patches.in_b(params, group, step, tile_k)
                for tap, b_tile in enumerate(b_tiles):
                    tiles.b.fetch(params, b_tile, taps * slide.size + tap, column * tile_n, chunk)
                for tap, b_tile in enumerate(b_tiles):
                    tiles.multiply(pixels, slide.source(0, tap), (xs, width), b_tile, total)
            tiles.whole.mend(params, tiles.b, total, (group, start, column * tile_n))
            tiles.epilogue.store_tile(params, (group, start, column * tile_n), [total])

    return halo_conv


def reuses_pixels(window: Window) -> bool:
    """Whether each row of results is as long as the image's, so that neighbours in one are neighbours in the other."""
    slide = window.axes[-1]
    fits = all(0 <= each <= HALO for each in (slide.before, slide.after))
    is_plain = math.prod(window.phases) == 1 == slide.stride
    return fits and is_plain and slide.size > 1 and slide.before + slide.after == slide.reach - 1


def emit_halo_conv(queue: Queue, arguments: Arguments, window: Window, merged: int, schedule: HaloSchedule) -> None:
    (a, b), [epilogue], signature = arguments.operands, arguments.epilogues, Signature()
    sizes = groups, m, n = constant(b.shape[0]), window.pixels(a.shape), constant(b.shape[2])
    outer = Window((*map(covering, window.axes[:-1]), Slide()))
    patches = DeclaredPatches(
        Image.declare(signature, a, outer, groups), Window((*window.axes[:-1], Slide())), groups, False
    )
    vectors = [k for k, has_rows in epilogue.boxes(sizes).items() if not has_rows]
    matrix, declared = Matrix.declare(signature, b), epilogue.declare(signature, sizes, keep=(1, 2), staged=vectors)
    rows = signature.size(ceil_div(m, schedule.tile_m))
    whole = replace(patches, window=window, merged=merged, outputs=n)
    tiles = HaloTiles(whole, patches, window.axes[-1], matrix, declared, n, rows, dtype_name(a.dtype), schedule)
    queue.launch(halo_conv_kernel, signature, tiles)
