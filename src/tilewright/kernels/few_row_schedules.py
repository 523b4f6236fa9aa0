"""Picks the tiles of a product of a few rows."""

import math
from dataclasses import dataclass

import torch

from tilewright.kernels.machine import Machine, round_up

MOST_ROWS = 16
PARTS = 2  # A tile is this many runs of a weight's rows, which is how two accumulators come to line up.
LOWEST_PART = 8
WORD_BITS = 32


@dataclass(frozen=True)
class Packing:
    """Weights as codes of `bits` bits, lowest first in int32 words. Each `group` of them has a scale and a minimum."""

    bits: int
    group: int

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits


@dataclass(frozen=True)
class FewRowSchedule:
    """A tile is `PARTS` runs of `height` rows of weights, `depth` deep."""

    height: int
    depth: int
    threads: int
    stages: int
    blocks: int
    on_gpu: bool


def few_row_schedules(
    machine: Machine, rows: int, depth: int, dtype: torch.dtype, packing: Packing | None, run: int
) -> list[FewRowSchedule]:
    """Best first. A part's height must divide `run`."""
    bits = packing.bits if packing else 8 * dtype.itemsize
    # A row of a tile of ranges must be a multiple of 16 bytes long.
    unit = 4 * packing.group if packing else 64
    if machine.is_cpu:
        return [
            FewRowSchedule(LOWEST_PART, min(round_up(depth, unit), max(unit, 64)), 128, 0, machine.processors, False)
        ]
    # Unpacking is limited by arithmetic, so it takes both halves of each processor and gives up the overlap.
    blocks = machine.processors * (2 if packing else 1)
    if rows == 1:
        shapes = [(8, 8192 // bits, 256), (16, 4096 // bits, 256)]
    else:
        shapes = [(32, unit, 128), (16, unit, 64)] if packing else [(16, 4096 // bits, 128), (32, 2048 // bits, 128)]
    schedules = []
    for wanted, step, threads in shapes:
        height, step = math.gcd(wanted, run), round_up(min(step, depth), unit)
        stage = step * (PARTS * height * bits // 8 + MOST_ROWS * dtype.itemsize * (rows > 1))
        # On Hopper the compiler deepens the ring by itself, as far as the block's half of the memory allows.
        stages = min(
            2 if machine.is_hopper or machine.shared_bytes < 1 << 17 else 3,
            (machine.shared_bytes - (12 << 10)) // stage,
        )
        schedules.append(FewRowSchedule(height, step, threads, max(stages, 1), blocks, True))
    return sorted(schedules, key=lambda each: each.stages == 1)
