"""Picks the tiles of a product of a few rows."""

import math
from dataclasses import dataclass

import torch

from tilewright.backends.cuda.chips import Feature
from tilewright.kernels.core.device import Machine, round_up
from tilewright.language.core.formats import Format

MOST_ROWS = 16
PARTS = 2  # A tile is this many runs of a weight's rows, which is how two accumulators come to line up.
LOWEST_PART = 8
WARPGROUP_ROWS = 64  # Of the first operand of its products.


@dataclass(frozen=True)
class SkinnySchedule:
    """A tile is `PARTS` runs of `height` rows of weights, `depth` deep. `folded_rows.py` explains `folds`."""

    height: int
    depth: int
    threads: int
    stages: int
    blocks: int
    on_gpu: bool
    folds: int = 0

    def padded(self, rows: int) -> int:
        """The rows of all the folds make up an operand of the tensor cores, which is a multiple of 8 wide."""
        return round_up(rows, 8 // max(self.folds, 1))


def is_skinny(rows: int, depth: int, machine: Machine) -> bool:
    """Whether the kernel can take that left operand. A single row must fit in shared memory as float32."""
    return rows <= MOST_ROWS and (rows > 1 or 6 * depth <= machine.shared_bytes - (48 << 10))


def skinny_schedules(
    machine: Machine, shape: tuple[int, int, int], dtype: torch.dtype, packing: Format | None, run: int
) -> list[SkinnySchedule]:
    """Best first. A part's height must divide `run`."""
    rows, columns, depth = shape
    bits = packing.bits if packing else 8 * dtype.itemsize
    # A row of a tile of ranges must be a multiple of 16 bytes long.
    unit = 4 * packing.group if packing else 64
    if machine.is_cpu:
        return [SkinnySchedule(LOWEST_PART, min(round_up(depth, unit), max(unit, 64)), 128, 0, machine.sms, False)]
    # One block on each would leave half of the memory to the next kernel, but measures up to 6% slower.
    blocks = 2 * machine.sms
    is_folded = packing is not None and rows > 1 and dtype.itemsize == 2
    if rows == 1:
        shapes = [(8, 8192 // bits, 256), (16, 4096 // bits, 256)]
    elif is_folded:  # Each tile reads all the rows again, so a taller one is better, if every block still gets one.
        shapes = [(8, 1024, 128), (16, 512, 128)][:: -1 if rows > 4 and columns >= PARTS * 16 * blocks else 1]
    elif packing:
        shapes = [(32, unit, 128), (16, unit, 64)]
    else:
        shapes = [(8, 512, 64), (16, 256, 128)][:: -1 if rows > 8 else 1]
    schedules = []
    for wanted, step, threads in shapes:
        height, step = math.gcd(wanted, run), round_up(min(step, depth), unit)
        folds = WARPGROUP_ROWS // (PARTS * height) * is_folded
        stage = step * (PARTS * height * bits // 8 + round_up(rows, 8) * dtype.itemsize * (rows > 1))
        # With TMA the compiler adds stages by itself, as far as the block's half of the memory allows.
        stages = min(
            2 if machine.has(Feature.TMA) or machine.shared_bytes < 1 << 17 else 3,
            (machine.shared_bytes - (12 << 10)) // stage,
        )
        schedules.append(SkinnySchedule(height, step, threads, max(stages, 1), blocks, True, folds))
    return sorted(schedules, key=lambda each: each.stages == 1)
