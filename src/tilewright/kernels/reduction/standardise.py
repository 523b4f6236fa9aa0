"""GroupNorm in one launch: each block merges the partial states of its own groups, and then standardises some pixels.

That repeats the merge in many blocks, which is quicker than a launch for it while one wave of blocks holds the images.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import tilewright.language as T
from tilewright.ir.program import WARP
from tilewright.ir.size import Size, ceil_div, constant, hint, maximum
from tilewright.kernels.core.access import Space
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, spread_blocks
from tilewright.kernels.core.schedules import Schedules, up_to
from tilewright.kernels.core.template import Arguments, Result, Type
from tilewright.kernels.core.view import View, memory_order
from tilewright.kernels.elementwise.pointwise import LANES, run_pointwise
from tilewright.kernels.reduction.moments import THREADS, Merge, Moments, Pixels, StripStates

LEAST_CHANNELS = 64  # Of a block, so that it reads whole cache lines.
MOST_LAPS = 8  # The vectors that a thread holds.
STATES_IN_FLIGHT = 6
MOST_PIXELS = 128 * 128  # No larger image fits in one wave.


@dataclass(frozen=True)
class Tile:
    """A block takes whole groups, of `channels` in all. In a lap its threads take a vector each, of some `pixels`."""

    channels: int
    pixels: int

    @staticmethod
    def of(channels: int, groups: int) -> "Tile | None":
        unit = math.lcm(channels // groups, LANES)
        width = next((x for x in range(unit, channels + 1, unit) if x >= LEAST_CHANNELS and channels % x == 0), 0)
        threads = THREADS - THREADS % math.lcm(width // LANES, WARP) if width else 0
        return Tile(width, threads * LANES // width) if threads else None

    @property
    def threads(self) -> int:
        return self.pixels * self.channels // LANES

    def laps(self, machine: Machine, shape: Sequence[Size]) -> Size:
        """For all the blocks to be one wave, if there are few images."""
        images, pixels, channels = shape
        blocks = maximum(machine.sms // (constant(channels) // self.channels) // images, 1)
        found: Size = ceil_div(ceil_div(pixels, self.pixels), blocks)
        return found


def may_be_one_launch(machine: Machine, pixels: Size, channels: int, groups: int) -> bool:
    return not machine.is_cpu and hint(pixels) <= MOST_PIXELS and Tile.of(channels, groups) is not None


def standardise_kernel(
    types: Params,
    merge: Merge,
    source: Pixels,
    epilogue: Declared,
    grid: Sequence[SizeParam],
    laps: SizeParam,
    tile: Tile,
) -> Traced:
    shape, most = (tile.threads, LANES), laps if isinstance(laps, int) else MOST_LAPS

    @T.prim_func
    def standardise(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(*(extent_of(params, each) for each in grid), threads=tile.threads) as (block, strip, n):
            spread_blocks()

            def channel(i: Traced, lane: Traced) -> Traced:
                return i % (tile.channels // LANES) * LANES + lane

            def position(lap: Traced, i: Traced, lane: Traced) -> tuple[Traced, ...]:
                pixel = (strip * extent_of(params, laps) + lap) * tile.pixels + i // (tile.channels // LANES)
                return n, pixel, block * tile.channels + channel(i, lane)

            # These loads are under way during the merge.
            elements = T.alloc_fragment((most, *shape), source.image.dtype)
            vectors = {x: T.alloc_fragment(shape, x.dtype) for x in epilogue.operands if not x.axes_in(1)}
            for lap in T.unroll(most):
                if lap < extent_of(params, laps):
                    for i, lane in T.Parallel(*shape):
                        elements[lap, i, lane] = source.image.load(params, position(lap, i, lane))
            for operand, held in vectors.items():
                for i, lane in T.Parallel(*shape):
                    held[i, lane] = operand.load(params, position(0, i, lane))

            of_groups, of_lanes = T.alloc_shared((2, merge.groups), "float32"), T.alloc_fragment((2, *shape), "float32")
            for which, statistic in enumerate(merge.moments(params, n, block)):
                T.copy(statistic, of_groups[which, :])
            for which in T.unroll(2):
                for i, lane in T.Parallel(*shape):
                    of_lanes[which, i, lane] = of_groups[which, channel(i, lane) // merge.channels]

            for lap in T.unroll(most):
                if lap < extent_of(params, laps):
                    for i, lane in T.Parallel(*shape):
                        at = position(lap, i, lane)
                        known = [vectors[x][i, lane] if x in vectors else x.load(params, at) for x in epilogue.operands]
                        value = _standardised(elements[lap, i, lane], of_lanes[0, i, lane], of_lanes[1, i, lane])
                        epilogue.store(params, at, [value], known)

    return standardise


def _standardised(element: Traced, mean: Traced, scale: Traced) -> Traced:
    return (T.cast(element, "float32") - mean) * scale


def _refined(view: View, shape: Sequence[Size]) -> View:
    """With each axis cut into those of `shape` that make it up."""
    strides: list[Size] = [0] * len(shape)
    for axes, stride in zip(Space(Signature(), shape, view.shape).parts, view.strides, strict=True):
        for axis in reversed(axes):
            strides[axis], stride = stride, stride * shape[axis]
    return view.as_strided(shape, strides)


@dataclass(frozen=True)
class Standardise(Moments):
    """Gives each element's distance from its group's mean, in deviations. A schedule is a `Tile`, or `Moments`'."""

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return [Result(types[0].shape, torch.float32, epilogue=0)]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[Any]]:
        [apart], shape = super().schedules(arguments, machine), arguments.operands[0].shape
        [epilogue] = arguments.epilogues
        is_channels_last = not epilogue.scatters and all(each.strides[-1] == 1 for each in epilogue.outputs)
        if not (arguments.partials and is_channels_last) or (tile := Tile.of(constant(shape[2]), self.groups)) is None:
            return [apart]
        return [up_to(tile.laps(machine, shape), MOST_LAPS, tile, apart)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: Any) -> None:
        [image], [epilogue], signature = arguments.operands, arguments.epilogues, Signature()
        images, pixels, channels = image.shape
        if not isinstance(schedule, Tile):
            moments = queue.empty((2, images, channels), torch.float32)
            super().emit(queue, replace(arguments, outputs=[moments]), schedule)
            views = image, *(each.unsqueeze(1).expand(image.shape) for each in moments)
            whole = epilogue.given(_standardised, [_refined(each, epilogue.shape) for each in views])
            return run_pointwise(queue, whole.permuted(memory_order((*whole.outputs, *whole.operands)[0].strides)))
        each, laps = constant(channels) // self.groups, schedule.laps(queue.machine, image.shape)
        sources, groups = StripStates.declare_all(signature, arguments.partials), schedule.channels // each
        merge = Merge(sources, signature.size(pixels), groups, each, schedule.threads, STATES_IN_FLIGHT, self.eps)
        tensors = Pixels.declare(signature, image), epilogue.declare(signature, image.shape, keep=(1, 2))
        grid = channels // schedule.channels, ceil_div(pixels, laps * schedule.pixels), images
        sizes = tuple(map(signature.size, grid)), signature.size(laps)
        return queue.launch(standardise_kernel, signature, merge, *tensors, *sizes, schedule)
