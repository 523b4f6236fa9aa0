"""How a direct convolution deals out its results to threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tilewright.ir.size import Size, ceil_div, hint, product, round_up
from tilewright.kernels.conv.window import Window
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.schedules import Schedules

THREADS, TILE_C = 128, 64  # The second is a block's channels.
MOST_WEIGHT_BYTES = 40 << 10
MOST_UNROLLED_TAPS = 49
LEAST_TALL_TERMS = 800_000  # For each SM.
WIDEST_GROUP, WIDEST_WINDOW, MOST_TERMS, MOST_PHASES = 4, 64, 352, 16


def suits_direct(window: Window, groups: int, inputs: int, dtype: torch.dtype, machine: Machine) -> bool:
    """Whether FMAs beat the tensor cores, and a thread's pixels and a block's weights fit.

    In float32 they keep up with memory for longer, and cuDNN often rounds no operand of such a convolution to TF32.
    """
    fits = (
        window.size[-1] <= WIDEST_WINDOW
        and window.taps * inputs <= MOST_TERMS
        and math.prod(window.phases) <= MOST_PHASES
    )
    is_wide = dtype == torch.float32 and not machine.is_cpu
    is_narrow = inputs <= WIDEST_GROUP * (1 + is_wide) if groups > 1 else is_wide and inputs <= WIDEST_GROUP
    return fits and is_narrow


@dataclass(frozen=True)
class DirectProblem:
    """The result has `channels`. Each group makes `outputs` of them from `inputs` of the image's."""

    window: Window
    is_planar: bool
    channels: int
    inputs: int
    outputs: int
    element_bytes: int

    @property
    def is_depthwise(self) -> bool:
        return self.inputs == self.outputs == 1


@dataclass(frozen=True)
class DirectSchedule:
    """A thread's patch is `height` x `width` results of `vector` channels, and it loads `inputs` channels at a time.

    A block has `lanes` threads for each of its `patches`. If `rolled`, the rows of the window are a loop.
    If `staged`, results pass through shared memory.
    """

    height: int
    width: int
    vector: int
    inputs: int
    lanes: int
    patches: int
    rolled: bool = False
    staged: bool = False

    @property
    def threads(self) -> int:
        return self.lanes * self.patches


def _lanes(problem: DirectProblem, vector: int, wanted: int) -> int:
    """About the `wanted` number, if that leaves few idle, fills whole sectors, and their weights fit."""
    vectors, weight_bytes = (
        problem.channels // vector,
        problem.window.taps * problem.inputs * max(problem.element_bytes, 4),
    )
    most = max(min(vectors, 2 * wanted, MOST_WEIGHT_BYTES // (weight_bytes * vector)), 1)

    def cost(lanes: int) -> float:
        splits_sectors = not problem.is_planar and lanes * vector * problem.element_bytes % 32 > 0
        return int(round_up(vectors, lanes)) * (1 + 0.1 * abs(math.log2(lanes / wanted)) + 0.2 * splits_sectors)

    return min(range(1, most + 1), key=cost)


def schedule_for(
    problem: DirectProblem,
    height: int,
    width: int,
    vector: int = 4,
    lanes: int = 0,
    rolled: bool = False,
    threads: int = THREADS,
) -> DirectSchedule:
    """The nearest that the problem allows. A planar result is staged unless each thread has one column."""
    *_, down, across = problem.window.axes
    if problem.is_depthwise:
        vector = inputs = 1 if problem.is_planar else math.gcd(problem.channels, vector)
    else:
        vector, inputs = math.gcd(problem.outputs, vector), 1 if problem.is_planar else math.gcd(problem.inputs, 4)
    lanes = _lanes(problem, vector, lanes or TILE_C // vector)
    height, width = round_up(height, down.phases), round_up(width, across.phases)
    return DirectSchedule(
        height, width, vector, inputs, lanes, threads // lanes, rolled, problem.is_planar and width > 1
    )


def _fitted(extent: Size, most: int) -> int:
    """The length of strips that cover an extent with the least to spare."""
    return ceil_div(extent, ceil_div(extent, most)) if isinstance(extent, int) else most


def _planar_lanes(patches: Size, channels: int) -> int:
    """A block takes several channels if one has too few patches to fill it evenly."""
    if not isinstance(patches, int):
        return 4
    return min((1, 2, 4, 8, 16), key=lambda n: round_up(patches, THREADS // n) * round_up(channels, n) * (1 + n / 128))


def direct_schedules(
    problem: DirectProblem, sizes: Sequence[Size], machine: Machine
) -> Sequence[Schedules[DirectSchedule]]:
    """`sizes` are the result's, without its channels."""
    *_, down, across = problem.window.axes
    is_strided, taps = across.stride > across.phases, down.size * across.size
    rolled = taps > MOST_UNROLLED_TAPS and down.phases == 1
    if machine.is_cpu:
        found = schedule_for(problem, 1, 4, 16, lanes=4, rolled=down.phases == 1, threads=16)
        return [replace(found, staged=False)]
    if problem.is_planar:
        height, width = (1, 8) if sizes[-2] == 1 or rolled else (4 if is_strided or not problem.is_depthwise else 8, 2)
        height, vector = _fitted(sizes[-2], height), 1 if problem.is_depthwise else math.gcd(problem.outputs, 4)
        width = 1 if isinstance(sizes[-1], int) and sizes[-1] <= 8 and not rolled else width
        patches = product(sizes[:-2]) * ceil_div(sizes[-2], height) * ceil_div(sizes[-1], width)
        lanes = _planar_lanes(patches, problem.channels // vector)
        return [schedule_for(problem, height, width, lanes=lanes, rolled=rolled)]
    lanes = 0
    if rolled or sizes[-2] == 1:
        height, width, vector = 1, 8, 4 if across.size <= 8 else 2
    elif is_strided:
        height, width, vector = (2, 2, 4) if taps <= 9 else (1, 4, 4)
    elif not problem.is_depthwise:
        height, width, vector = 2, 4, 4
    elif taps <= 9:
        height, width, vector = 4, 4, 2
    else:  # A narrow block stages fewer weights. Tall patches load least, if there are enough of them.
        is_large = hint(product(sizes)) * problem.channels * taps >= LEAST_TALL_TERMS * machine.sms
        height, width, vector, lanes = 4 if is_large else 2, 8, 2, 16
    return [schedule_for(problem, _fitted(sizes[-2], height), _fitted(sizes[-1], width), vector, lanes, rolled)]
