"""GroupNorm's statistics: the mean and the inverse deviation of each group.

A block merges Welford states, which the kernels that made the image left as partial reductions. If they left none,
one more kernel does, since a group may hold millions of elements and only a few bytes of each channels-last pixel.
A small group is read directly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import (
    Size,
    ceil_div,
    constant,
    hint,
)
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.combiners import State, Statistic, assign
from tilewright.kernels.core.device import Machine, power_of_two, power_of_two_up_to
from tilewright.kernels.core.epilogue import first_value
from tilewright.kernels.core.launch import (
    Params,
    Queue,
    Signature,
    SizeParam,
    Traced,
    extent_of,
    spread_blocks,
    value_of,
)
from tilewright.kernels.core.partial_reductions import ColumnStates, PartialStates, Strips
from tilewright.kernels.core.schedules import Schedules, up_to
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.reduction.tiling import LONGEST_RESIDENT_COLUMN

WELFORD = Statistic("welford", first_value)
LOADS_IN_FLIGHT = 4
LARGEST_SINGLE_PASS_GROUP = 12288
THREADS = 512
HINT_SLACK = 4


def _most_pixels(channels: int) -> int:
    """Of a group that one block does best by."""
    return min(LARGEST_SINGLE_PASS_GROUP // channels, LONGEST_RESIDENT_COLUMN)


def likely_pixels(pixels: Size) -> int:
    """Latent images are mostly smaller than the hint."""
    return pixels if isinstance(pixels, int) else hint(pixels) // HINT_SLACK


def is_small_group(pixels: Size, channels: Size) -> bool:
    return likely_pixels(pixels) <= _most_pixels(constant(channels))


@dataclass(frozen=True)
class Pixels:
    """An image, read as a state for each pixel."""

    image: Access
    pixels: SizeParam

    @staticmethod
    def declare(signature: Signature, image: View) -> "Pixels":
        space = Space(signature, image.shape, image.shape)
        return Pixels(space.access(image), signature.size(image.shape[1]))

    def count(self, params: Params, n: Traced) -> Traced:
        return extent_of(params, self.pixels)

    def state(self, params: Params, n: Traced, k: Traced, channel: Traced) -> State:
        # An image of one pixel, or a broadcast one, has no axis whose end would make a load 0.
        own = WELFORD.combiner.start(self.image.load(params, (n, k, channel)))
        return WELFORD.combiner.masked(k < self.count(params, n), own, WELFORD.dtypes)


@dataclass(frozen=True)
class StripStates:
    """The partial states of the channels from `first_channel` on, in terms of a kernel's parameters. See `Strips`."""

    slots: tuple[int, ...]
    first_channel: int
    height: SizeParam
    pixels: SizeParam
    pitch: SizeParam
    gap: SizeParam

    @staticmethod
    def declare_all(signature: Signature, partials: Sequence[PartialStates]) -> "tuple[StripStates, ...]":
        """Each of `partials` has the channels that follow those of the one before."""
        found, first_channel = [], 0
        for states in partials:
            strips = states.strips
            assert strips is not None
            sizes = (signature.size(each) for each in (strips.height, strips.length, strips.pitch, strips.gap))
            found.append(StripStates(states.declare(signature), first_channel, *sizes))
            first_channel += constant(states.fields[0].shape[2])
        return tuple(found)

    def _strips(self, params: Params, n: Traced) -> tuple[Traced, Traced]:
        """The first strip that image `n` reaches into, and how many it does."""
        start, height = T.max(n * value_of(params, self.pitch), 0), extent_of(params, self.height)
        last = T.max(start + extent_of(params, self.pixels) - 1, 0)
        return start // height, T.max(last // height - start // height + 1, 1)

    def count(self, params: Params, n: Traced) -> Traced:
        """The number of states that each channel of image `n` has."""
        return params[self.slots[0]].shape[0] * self._strips(params, n)[1]

    def state(self, params: Params, n: Traced, k: Traced, channel: Traced) -> State:
        fields, (first, strips) = [params[slot] for slot in self.slots], self._strips(params, n)
        batches = fields[0].shape[0]
        batch, nth = (0, k) if isinstance(batches, int) and batches == 1 else divmod(k, strips)
        # Another source's channel is outside these tensors, so it loads zeros, which are the state of no elements.
        found = [
            each[batch, first + nth + n * value_of(params, self.gap), channel - self.first_channel] for each in fields
        ]
        return WELFORD.combiner.masked(k < self.count(params, n), found, WELFORD.dtypes)


def partial_statistics_kernel(
    types: Params,
    source: Pixels,
    slots: Sequence[int],
    images: SizeParam,
    strips: SizeParam,
    steps: SizeParam,
    shape: tuple[int, int],
) -> Traced:
    """A block takes a strip of `steps`, each of several tiles of `shape`, which is (pixels, channels)."""
    height, width = shape

    @T.prim_func
    def partial_statistics(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = T.ceildiv(params[slots[0]].shape[2], width), extent_of(params, strips), extent_of(params, images)
        with T.Kernel(*grid, threads=256) as (tile, strip, n):
            states = ColumnStates(WELFORD, height, width, lanes=min(width, 8))
            span = extent_of(params, steps) * (height * LOADS_IN_FLIGHT)
            start, end = strip * span, source.count(params, n)
            states.start(lambda j: source.image.load(params, (n, start, tile * width + j)))
            for step in T.serial(extent_of(params, steps)):
                for vector, lane in T.Parallel(*states.shape):
                    i, j = states.place(vector, lane)
                    for load in tuple(range(LOADS_IN_FLIGHT)):
                        pixel = start + (step * LOADS_IN_FLIGHT + load) * height + i
                        value = T.cast(source.image.load(params, (n, pixel, tile * width + j)), "float32")
                        states.add(vector, lane, pixel < end, value)
            corner = 0, strip + n * extent_of(params, strips), tile * width
            states.store([params[slot] for slot in slots], corner, T.min(end - start, span))

    return partial_statistics


@dataclass(frozen=True)
class Merge:
    """How a block merges the states of some neighbouring `groups`, of so many `channels` each.

    Each of about `lanes` lanes merges some states of one channel, `loads` at a time. Then a group's lanes are merged.
    """

    sources: tuple[Pixels | StripStates, ...]
    pixels: SizeParam
    groups: int
    channels: int
    lanes: int
    loads: int
    eps: float

    @T.macro
    def moments(self, params: Params, n: Traced, block: Traced) -> tuple[Traced, Traced]:
        """Fragments of the means and the inverse deviations of that block's groups, in image `n`."""
        welford, each, groups, loads = WELFORD.combiner, self.channels, self.groups, self.loads
        height = max(self.lanes // (each * groups) // 2 * 2, 1)
        states, (count, mean, m2) = WELFORD.fragments((height * each, groups)), WELFORD.fragments((groups,))
        welford.clear(states)
        for source in self.sources:
            for step in T.serial(T.ceildiv(source.count(params, n), height * loads)):
                for j, i in T.Parallel(height * each, groups):
                    rows = ((step * loads + k) * height + j // each for k in range(loads))
                    parts = [source.state(params, n, row, (block * groups + i) * each + j % each) for row in rows]
                    assign(states, (j, i), welford.merge([[field[j, i] for field in states], *parts]))
        T.fill(count, T.cast(extent_of(params, self.pixels), "float32") * each)
        welford.reduce(states, (count, mean, m2), 0, known=1)
        for i in T.Parallel(groups):
            m2[i] = T.rsqrt(m2[i] / count[i] + self.eps)
        return mean, m2


def moments_kernel(types: Params, merge: Merge, out: int, images: SizeParam) -> Traced:
    @T.prim_func
    def moments(*params: list(types)) -> None:  # type: ignore[valid-type]
        width = merge.groups * merge.channels
        with T.Kernel(params[out].shape[2] // width, extent_of(params, images), threads=THREADS) as (block, n):
            spread_blocks()
            statistics = merge.moments(params, n, block)
            for j, i in T.Parallel(merge.channels, merge.groups):
                for which, statistic in enumerate(statistics):
                    params[out][which, n, block * width + i * merge.channels + j] = statistic[i]

    return moments


def _groups_together(groups: int, channels: int) -> int:
    """Where there are many groups of a few `channels`, a block takes enough of them to load whole sectors."""
    return math.gcd(groups, power_of_two(min(ceil_div(16, channels), ceil_div(groups, 32))))


def _reduce_strips(queue: Queue, image: View) -> PartialStates:
    """Each image has strips of its own, enough of them to fill the GPU."""
    (images, pixels), channels = image.shape[:2], constant(image.shape[2])
    width = next((width for width in (128, 64) if channels % width == 0), min(power_of_two(channels), 64))
    height = 2048 // max(width, 32)
    blocks = 2 * queue.machine.sms
    wanted = power_of_two_up_to(ceil_div(blocks, images * ceil_div(channels, width)), power_of_two(blocks))
    steps = ceil_div(pixels, wanted * height * LOADS_IN_FLIGHT)
    span = steps * height * LOADS_IN_FLIGHT
    strips, signature = ceil_div(pixels, span), Signature()
    states = PartialStates.empty(queue, WELFORD, (1, images * strips, channels), Strips(span, pixels, 0, gap=strips))
    tensors = Pixels.declare(signature, image), states.declare(signature)
    sizes = map(signature.size, (images, strips, steps))
    queue.launch(partial_statistics_kernel, signature, *tensors, *sizes, (height, width))
    return states


@dataclass(frozen=True)
class Moments(Template[bool]):
    """Takes (images, pixels, channels). Gives each channel its group's mean, and then 1 / its group's deviation.

    A schedule says whether to reduce strips first.
    """

    groups: int
    eps: float

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("strided", reduced_by="welford")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        images, _, channels = types[0].shape
        return [Result((2, images, channels), torch.float32)]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[bool]]:
        _, pixels, channels = arguments.operands[0].shape
        return [up_to(pixels, _most_pixels(constant(channels) // self.groups), False, not arguments.partials)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: bool) -> None:
        [image], [out], signature = arguments.operands, arguments.outputs, Signature()
        (images, pixels), each = image.shape[:2], constant(image.shape[2]) // self.groups
        strips = StripStates.declare_all(signature, [_reduce_strips(queue, image)] if schedule else arguments.partials)
        sources, lanes = (strips, THREADS) if strips else ((Pixels.declare(signature, image),), 8 * THREADS)
        together = _groups_together(self.groups, each)
        merge = Merge(sources, signature.size(pixels), together, each, lanes, LOADS_IN_FLIGHT, self.eps)
        queue.launch(moments_kernel, signature, merge, signature.tensor(out), signature.size(images))
