"""Picks the tiles of a skinny GEMM."""

import math
from dataclasses import dataclass

import torch

from tilewright.backends.cuda.chips import Feature
from tilewright.ir.size import (
    Size,
    round_up,
)
from tilewright.kernels.core.device import Machine
from tilewright.kernels.gemm.columns import SHORTEST_RUN
from tilewright.language.core.formats import Format

LARGEST_SKINNY_M = 16
M_CLASSES = (2, 4, 8)  # An M that varies is masked to one of these, or to the largest.
PARTS = 2  # A tile is this many N-ranges, so its epilogue can pair n for RoPE or SwiGLU.
WGMMA_M = 64


@dataclass(frozen=True)
class SkinnySchedule:
    """A tile is `PARTS` N-ranges of `part_n`, by `tile_k`. M is padded to `m`. `dequant.py` explains `folds`."""

    part_n: int
    tile_k: int
    threads: int
    stages: int
    blocks: int
    on_gpu: bool
    m: int
    folds: int = 0


def is_skinny(m: Size, k: Size, machine: Machine) -> bool:
    """Whether the kernel can take that A, which may guard. A GEMV's must fit in shared memory as float32."""
    return bool(m <= LARGEST_SKINNY_M and (m != 1 or 6 * k <= machine.shared_bytes - (48 << 10)))


def skinny_schedules(
    machine: Machine, shape: tuple[int, int, int], dtype: torch.dtype, packing: Format | None, run: int
) -> list[SkinnySchedule]:
    """Best first. `part_n` must divide `run`."""
    m, n, k = shape
    bits = packing.bits if packing else 8 * dtype.itemsize
    # A row of a tile of scales and zero points must be a multiple of 16 bytes long.
    unit = 4 * packing.group if packing else 64
    if machine.is_cpu:
        return [
            SkinnySchedule(
                SHORTEST_RUN, min(round_up(k, unit), max(unit, 64)), 128, 0, machine.sms, False, round_up(m, 8)
            )
        ]
    # One block on each would leave half of the memory to the next kernel, but measures up to 6% slower.
    blocks = 2 * machine.sms
    is_folded = packing is not None and m > 1 and dtype.itemsize == 2
    if m == 1:
        shapes = [(8, 8192 // bits, 256), (16, 4096 // bits, 256)]
    elif is_folded:  # Each tile reads all of A again, so a wider one is better, if every block still gets one.
        shapes = [(8, 1024, 128), (16, 512, 128)][:: -1 if m > 4 and n >= PARTS * 16 * blocks else 1]
    elif packing:
        shapes = [(32, unit, 128), (16, unit, 64)]
    else:
        shapes = [(8, 512, 64), (16, 256, 128)][:: -1 if m > 8 else 1]
    schedules = []
    for wanted, tile_k, threads in shapes:
        part_n, tile_k = math.gcd(wanted, run), round_up(min(tile_k, k), unit)
        folds = WGMMA_M // (PARTS * part_n) * is_folded
        stage = tile_k * (PARTS * part_n * bits // 8 + round_up(m, 8) * dtype.itemsize * (m > 1))
        # With TMA the compiler adds stages by itself, as far as the block's half of the memory allows.
        stages = min(
            2 if machine.has(Feature.TMA) or machine.shared_bytes < 1 << 17 else 3,
            (machine.shared_bytes - (12 << 10)) // stage,
        )
        padded = round_up(m, 8 // max(folds, 1))  # The Ms of all the folds make up an operand of the tensor cores.
        schedules.append(SkinnySchedule(part_n, tile_k, threads, max(stages, 1), blocks, True, padded, folds))
    return sorted(schedules, key=lambda each: each.stages == 1)
