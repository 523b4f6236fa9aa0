"""How a direct convolution deals out its results to threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir.size import Size, round_up
from tilewright.kernels.conv.window import Window
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.schedules import Schedules

THREADS = 128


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
    laps: int = 1
    resident: int = 0
    skew: int = 4

    @property
    def threads(self) -> int:
        return self.lanes * self.patches


def schedule_for(
    problem: DirectProblem,
    height: int,
    width: int,
    vector: int = 4,
    threads: int = THREADS,
    lanes: int = 0,
    **options: Any,
) -> DirectSchedule:
    *_, down, across = problem.window.axes
    if problem.is_depthwise:
        vector = inputs = 1 if problem.is_planar else math.gcd(problem.channels, vector)
    else:
        vector, inputs = math.gcd(problem.outputs, vector), 1 if problem.is_planar else math.gcd(problem.inputs, 4)
    vectors, wanted = problem.channels // vector, lanes or (1 if problem.is_planar else 64 // vector)
    lanes = min(
        range(1, min(vectors, 2 * wanted) + 1),
        key=lambda n: (
            round_up(vectors, n)
            / vectors
            * (
                1
                + 0.1 * abs(math.log2(n / wanted))
                + 0.2 * (not problem.is_planar and n * vector * problem.element_bytes % 32 > 0)
            )
        ),
    )
    height, width = round_up(height, down.phases), round_up(width, across.phases)
    return DirectSchedule(height, width, vector, inputs, lanes, threads // lanes, **options)


def direct_schedules(
    problem: DirectProblem, sizes: Sequence[Size], machine: Machine
) -> Sequence[Schedules[DirectSchedule]]:
    """`sizes` are the result's, without its channels."""
    is_large, is_planar = math.prod(problem.window.size[-2:]) > 25, problem.is_planar
    if is_large and not problem.window.is_transposed:
        return [schedule_for(problem, 1, 8, rolled=True, staged=is_planar)]
    return [schedule_for(problem, 1 if sizes[-2] == 1 else 4 if is_planar else 2, 4, staged=is_planar)]
