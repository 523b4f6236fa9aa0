"""GroupNorm's statistics: the mean and the inverse deviation of each group, with one block for each.

The block joins the entries of tallies. If the kernels that made the image took none, one more kernel does, since a
group may hold millions of elements and only a few bytes of each channels-last pixel. A small group is read directly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

import tilewright.language as T
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.device import ceil_div, power_of_two
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of
from tilewright.kernels.core.partial_statistics import FLOAT, PartialStatistics, StatisticsReader, store_entries
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View

LOADS_IN_FLIGHT = 4
LARGEST_SINGLE_PASS_GROUP = 12288
THREADS = 512


def is_small_group(pixels: int, channels: int) -> bool:
    """Whether one block does best by a group. With many pixels and few channels, its loads may be too narrow."""
    return pixels * channels <= LARGEST_SINGLE_PASS_GROUP and (pixels <= 512 or channels % 8 == 0)


@dataclass(frozen=True)
class Pixels:
    """An image, read like a tally with an entry for each pixel."""

    image: Access
    pixels: SizeParam

    def length(self, params: Params, n: Traced) -> Traced:
        return extent_of(params, self.pixels)

    def entry(self, params: Params, n: Traced, k: Traced, channel: Traced) -> tuple[Traced, Traced, Traced]:
        # An image of one pixel, or a broadcast one, has no axis whose end would make a load 0.
        count = T.cast(k < self.length(params, n), FLOAT)
        return count, T.cast(self.image.load(params, (n, k, channel)), FLOAT), 0.0


def partial_statistics_kernel(
    types: Params,
    source: Pixels,
    entries: int,
    images: SizeParam,
    stretches: SizeParam,
    steps: SizeParam,
    shape: tuple[int, int],
) -> Traced:
    """A block takes a stretch of `steps`, each of several tiles of `shape`, which is (pixels, channels)."""
    height, width = shape

    @T.prim_func
    def partial_statistics(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = T.ceildiv(params[entries].shape[2], width), extent_of(params, stretches), extent_of(params, images)
        with T.Kernel(*grid, threads=256) as (tile, stretch, n):
            sums, squares = (T.alloc_fragment(shape, FLOAT) for _ in range(2))
            pivots = T.alloc_fragment((width,), FLOAT)
            span = extent_of(params, steps) * (height * LOADS_IN_FLIGHT)
            start, end = stretch * span, source.length(params, n)
            for j in T.Parallel(width):
                pivots[j] = source.image.load(params, (n, start, tile * width + j))
            T.clear(sums)
            T.clear(squares)
            for step in T.serial(extent_of(params, steps)):
                for i, j in T.Parallel(height, width):
                    for load in tuple(range(LOADS_IN_FLIGHT)):
                        pixel = start + (step * LOADS_IN_FLIGHT + load) * height + i
                        value = T.cast(source.image.load(params, (n, pixel, tile * width + j)), FLOAT)
                        distance = T.if_then_else(pixel < end, value - pivots[j], 0.0)
                        sums[i, j] += distance
                        squares[i, j] += distance * distance
            corner = 0, stretch + n * extent_of(params, stretches), tile * width
            store_entries(params[entries], corner, sums, squares, pivots, T.min(end - start, span))

    return partial_statistics


def moments_kernel(
    types: Params,
    sources: Sequence[Pixels | StatisticsReader],
    out: int,
    images: SizeParam,
    pixels: SizeParam,
    groups: int,
    lanes: int,
    eps: float,
) -> Traced:
    """Each of about `lanes` lanes joins its entries about a pivot, the mean of its first. Then the lanes are joined."""

    @T.prim_func
    def moments(*params: list(types)) -> None:  # type: ignore[valid-type]
        each = params[out].shape[2] // groups
        height = max(lanes // each // 2 * 2, 1)
        with T.Kernel(groups, extent_of(params, images), threads=THREADS) as (group, n):
            counts, pivots, sums, squares, terms = (T.alloc_fragment((1, height * each), FLOAT) for _ in range(5))
            total, energy = (T.alloc_fragment((1,), FLOAT) for _ in range(2))
            for fragment in (counts, pivots, sums, squares):
                T.clear(fragment)
            for source in sources:
                for step in T.serial(T.ceildiv(source.length(params, n), height * LOADS_IN_FLIGHT)):
                    for i, j in T.Parallel(1, height * each):
                        loaded = []
                        for load in tuple(range(LOADS_IN_FLIGHT)):
                            k = (step * LOADS_IN_FLIGHT + load) * height + j // each
                            count, mean, spread = source.entry(params, n, k, group * each + j % each)
                            loaded.append((count, mean, spread))
                        for count, mean, spread in loaded:
                            pivots[i, j] = T.if_then_else(counts[i, j] == 0, mean, pivots[i, j])
                            distance = T.if_then_else(count == 0, 0.0, mean - pivots[i, j])
                            counts[i, j] += count
                            sums[i, j] += count * distance
                            squares[i, j] += spread + count * distance * distance
            elements = T.cast(extent_of(params, pixels), FLOAT) * each
            for i, j in T.Parallel(1, height * each):
                terms[i, j] = counts[i, j] * pivots[i, j] + sums[i, j]
            T.reduce_sum(terms, total, dim=1)
            for i, j in T.Parallel(1, height * each):
                away = pivots[i, j] - total[i] / elements
                terms[i, j] = squares[i, j] + away * (2 * sums[i, j] + counts[i, j] * away)
            T.reduce_sum(terms, energy, dim=1)
            for i, j in T.Parallel(1, each):
                params[out][0, n, group * each + j] = total[i] / elements
                params[out][1, n, group * each + j] = T.rsqrt(T.max(energy[i], 0.0) / elements + eps)

    return moments


def _pixels(signature: Signature, image: View) -> Pixels:
    return Pixels(Space(signature, image.shape, image.shape, fixed={2}).access(image), signature.size(image.shape[1]))


def _take_statistics(queue: Queue, image: View) -> PartialStatistics:
    images, pixels, channels = image.shape
    width = next((width for width in (128, 64) if channels % width == 0), min(power_of_two(channels), 64))
    height = 2048 // max(width, 32)
    stretches = power_of_two(ceil_div(2 * queue.machine.sms, images * ceil_div(channels, width)))
    steps = ceil_div(pixels, stretches * height * LOADS_IN_FLIGHT)
    partials, signature = (
        PartialStatistics.of_each_image(queue, image.shape, steps * height * LOADS_IN_FLIGHT),
        queue.signature(),
    )
    operands = _pixels(signature, image), partials.declare(signature)
    queue.launch(
        partial_statistics_kernel,
        signature,
        *operands,
        *map(signature.size, (images, partials.gap, steps)),
        (height, width),
    )
    return partials


def run_moments(
    queue: Queue, image: View, groups: int, eps: float, out: View, partials_of: Sequence[PartialStatistics] = ()
) -> None:
    """`image` is (images, pixels, channels). `out[0]` gets each channel's group's mean, and `out[1]` 1 / deviation.

    `partials_of` are those that have been taken already: none, or of all the channels in order.
    """
    images, pixels, channels = image.shape
    if not (partials_of or is_small_group(pixels, channels // groups)):
        partials_of = [_take_statistics(queue, image)]
    signature, firsts = queue.signature(), accumulate((each.entries.shape[2] for each in partials_of), initial=0)
    readers = tuple(each.reader(signature, first) for each, first in zip(partials_of, firsts, strict=False))
    sources, lanes = (readers, THREADS) if readers else ((_pixels(signature, image),), 8 * THREADS)
    slot, sizes = signature.tensor(out, (False, True, False)), map(signature.size, (images, pixels))
    queue.launch(moments_kernel, signature, sources, slot, *sizes, groups, lanes, eps)


@dataclass(frozen=True)
class Moments(Template[None]):
    """See `run_moments`."""

    groups: int
    eps: float

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        images, _, channels = types[0].shape
        return [Result((2, images, channels), torch.float32)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        [image], [out] = arguments.operands, arguments.outputs
        run_moments(queue, image, self.groups, self.eps, out, list(arguments.partials.values()))
