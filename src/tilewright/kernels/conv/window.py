"""A convolution's window, and its patches as the A of an implicit GEMM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import Size, constant
from tilewright.kernels.core.launch import Params, Signature, Traced
from tilewright.kernels.core.view import View

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """A convolution's window. Pairs are (height, width), and `padding` has a (before, after) pair for each.

    A `doubling` window is a padded 3 x 3 one, over the image with each pixel repeated along both axes. Each of the
    four results at a pixel sees only 2 x 2 pixels, so they are the GEMM's batch, with taps that are summed to match.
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

    def m(self, image: Sequence[Size]) -> Size:
        """The implicit GEMM's M, for a channels-last image of that shape."""
        found: Size = image[0] * self.positions(0, image[1]) * self.positions(1, image[2])
        return found

    def source(self, axis: int, position: Traced, tap: Traced) -> Traced:
        return position * self.stride[axis] + tap * self.dilation[axis] - self.padding[axis][0]

    def k_unit(self, shape: Sequence[Size], batches: Size) -> int:
        return constant(shape[3]) // (1 if self.doubling else constant(batches))

    def declare(self, signature: Signature, view: View, batches: Size) -> "Patches":
        slot = signature.tensor(_with_nested_strides(view), any_batch=True)
        return Patches(slot, self, 1 if self.doubling else constant(batches))


@dataclass(frozen=True)
class Patches:
    """The windows of an (images, height, width, channels) tensor as rows. The GEMM's batch picks the group."""

    slot: int
    window: Window
    groups: int
    is_k_major: bool = True

    def tile_shape(self, extent: int, k: int) -> Pair:
        return extent, k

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


def _with_nested_strides(image: View) -> View:
    """An axis of extent 1 may have any stride. With that of a longer axis, bulk copies can step along it."""
    strides = list(image.strides)
    for axis in (2, 1, 0):
        strides[axis] = strides[axis] if image.shape[axis] != 1 else strides[axis + 1] * image.shape[axis + 1]
    return image.as_strided(image.shape, strides)
