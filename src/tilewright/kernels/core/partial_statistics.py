"""Tallies: the mean and spread of each channel of some images, a stretch of pixels at a time.

A kernel that has the pixels at hand anyway, as a convolution's epilogue has, takes one. `moments` joins it into
GroupNorm's statistics, and so never reads the images. A spread is the sum of squared distances from the mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.kernels.core.device import ceil_div
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, value_of
from tilewright.kernels.core.view import View

FLOAT = "float32"
MEAN, SPREAD = range(2)


@dataclass(frozen=True)
class PartialStatistics:
    """Rows come in stretches of `height`, and image `n` has the `pixels` rows from `n * pitch` on in every batch.

    `entries[batch, stretch + n * gap, channel]` is for what the two have in common. The rest is never written.
    """

    entries: View
    height: int
    pixels: int
    pitch: int
    gap: int

    @staticmethod
    def of_tiles(queue: Queue, sizes: Sequence[int], images: int, height: int) -> "PartialStatistics":
        """For a result of (batches, rows, channels), whose tiles may each reach into several images."""
        batches, rows, channels = sizes
        entries = queue.empty((batches, ceil_div(rows, height) + images - 1, channels, 2), torch.float32)
        return PartialStatistics(entries, height, rows // images, pitch=rows // images, gap=1)

    @staticmethod
    def of_each_image(queue: Queue, sizes: Sequence[int], height: int) -> "PartialStatistics":
        """For (images, pixels, channels), where each image has stretches of its own."""
        images, pixels, channels = sizes
        stretches = ceil_div(pixels, height)
        entries = queue.empty((1, images * stretches, channels, 2), torch.float32)
        return PartialStatistics(entries, height, pixels, pitch=0, gap=stretches)

    def declare(self, signature: Signature) -> int:
        return signature.tensor(self.entries, (False, True, False, False))

    def reader(self, signature: Signature, first_channel: int) -> "StatisticsReader":
        sizes = (signature.size(each) for each in (self.height, self.pixels, self.pitch, self.gap))
        return StatisticsReader(self.declare(signature), first_channel, *sizes)


@dataclass(frozen=True)
class StatisticsReader:
    """A tally of the channels from `first_channel` on, in terms of a kernel's parameters."""

    slot: int
    first_channel: int
    height: SizeParam
    pixels: SizeParam
    pitch: SizeParam
    gap: SizeParam

    def _rows(self, params: Params, n: Traced) -> tuple[Traced, Traced]:
        start = T.max(n * value_of(params, self.pitch), 0)
        return start, start + extent_of(params, self.pixels)

    def _stretches(self, params: Params, n: Traced) -> Traced:
        (start, end), height = self._rows(params, n), extent_of(params, self.height)
        return T.max((end - 1) // height - start // height + 1, 1)

    def length(self, params: Params, n: Traced) -> Traced:
        """The number of entries that each channel of image `n` has."""
        return params[self.slot].shape[0] * self._stretches(params, n)

    def entry(self, params: Params, n: Traced, k: Traced, channel: Traced) -> tuple[Traced, Traced, Traced]:
        """The count, mean and spread of a channel's entry `k`. Where there is no such entry, all are 0."""
        entries, (start, end), height = params[self.slot], self._rows(params, n), extent_of(params, self.height)
        batch, nth = (0, k) if entries.shape[0] == 1 else divmod(k, self._stretches(params, n))
        stretch, own = start // height + nth, channel - self.first_channel
        exists = (k < self.length(params, n)) & (own >= 0) & (own < entries.shape[2])
        count = T.cast(T.min((stretch + 1) * height, end) - T.max(stretch * height, start), FLOAT)
        found = (entries[batch, stretch + n * value_of(params, self.gap), own, part] for part in (MEAN, SPREAD))
        count, mean, spread = (T.if_then_else(exists, each, 0.0) for each in (count, *found))
        return count, mean, spread


@T.macro
def store_entries(
    entries: Traced, corner: Sequence[Traced], sums: Traced, squares: Traced, pivots: Traced, count: Traced
) -> None:
    """Adds up fragments of (parts, channels), which hold sums of the distances from `pivots`, and of their squares.

    Distances from one of the pixels are small if the variance is, so their squares do not cancel.
    One thread a channel finishes the sums: T.reduce_sum would leave a copy of them with every thread.
    """
    (parts, channels), (batch, stretch, first) = sums.shape, corner
    all_sums, all_squares, pivot = (T.alloc_shared(shape, FLOAT) for shape in (sums.shape, sums.shape, (channels,)))
    for i, j in T.Parallel(parts, channels):
        all_sums[i, j], all_squares[i, j] = sums[i, j], squares[i, j]
        if i == 0:
            pivot[j] = pivots[j]
    for j in T.Parallel(channels):
        total = T.alloc_var(FLOAT, 0.0)
        energy = T.alloc_var(FLOAT, 0.0)
        for i in T.unroll(parts):
            total += all_sums[i, j]
            energy += all_squares[i, j]
        offset = total * (1.0 / T.cast(count, FLOAT))
        entries[batch, stretch, first + j, MEAN] = pivot[j] + offset
        entries[batch, stretch, first + j, SPREAD] = T.max(energy - offset * total, 0.0)


@dataclass(frozen=True)
class TileStatistics:
    """How a block of `threads` adds its tile to a `PartialStatistics.of_tiles`, in terms of a kernel's parameters."""

    slot: int
    rows: SizeParam
    pixels: SizeParam
    threads: int

    @T.macro
    def add(self, params: Params, corner: Sequence[Traced], subtile: Traced) -> None:
        """`subtile` holds some columns of the tile, in shared memory. A thread sums two of them over some rows."""
        (height, width), (batch, row, column), pixels = subtile.shape, corner, extent_of(params, self.pixels)
        parts = math.gcd(max(2 * self.threads // width, 1), height)
        sums, squares = (T.alloc_fragment((parts, width), FLOAT) for _ in range(2))
        pivots = T.alloc_fragment((width,), FLOAT)
        for n in T.serial(row // pixels, T.ceildiv(T.min(row + height, extent_of(params, self.rows)), pixels)):
            low, high = T.max(n * pixels - row, 0), T.min((n + 1) * pixels - row, height)
            T.copy(subtile[low, :], pivots)
            T.clear(sums)
            T.clear(squares)
            for step in T.unroll(height // parts):
                for part, j in T.Parallel(parts, width):
                    i = step * parts + part
                    distance = T.cast(subtile[i, j], FLOAT) - pivots[j]
                    distance = T.if_then_else(low <= i < high, distance, 0.0)
                    sums[part, j] += distance
                    squares[part, j] += distance * distance
            store_entries(params[self.slot], (batch, row // height + n, column), sums, squares, pivots, high - low)
