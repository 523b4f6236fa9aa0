"""Picks the tiles of a skinny GEMM."""

import math
from dataclasses import dataclass

import torch

from tilewright.backends.cuda.chips import Feature
from tilewright.backends.cuda.resources import MOST_STAGES
from tilewright.ir.size import (
    Size,
    ceil_div,
    round_up,
)
from tilewright.kernels.core.device import Machine
from tilewright.kernels.gemm.columns import SHORTEST_RUN
from tilewright.language.core.formats import WeightFormat

LARGEST_SKINNY_M, LEAST_SKINNY_K, LEAST_SKINNY_N = 16, 256, 64
M_CLASSES = (2, 4, 8)  # An M that varies is masked to one of these, or to the largest.
PARTS = 2  # A tile is this many N-ranges, so its epilogue can pair n for RoPE or SwiGLU.
WGMMA_M = 64
BATCH_CLASSES = (32, 64)  # With wgmma, plain weights stream past so many rows too.
GEMV_FOLDS = 8  # The least N of the tensor cores.
FOLD_K, LONG_FOLDS = 64, (16, 12)  # A fold of plain weights is one swizzled row.
GEMV_TILE_K = GEMV_FOLDS * FOLD_K


@dataclass(frozen=True)
class SkinnySchedule:
    """A tile is `PARTS` N-ranges of `part_n`, by `tile_k`. M is padded to `m`. `dequant.py` explains `folds`.

    A block takes its share of an SM's shared memory, as one of `resident`.
    """

    part_n: int
    tile_k: int
    threads: int
    stages: int
    blocks: int
    on_gpu: bool
    m: int
    folds: int = 0
    resident: int = 2


def is_skinny(m: Size, k: Size, machine: Machine) -> bool:
    """Whether the kernel can take that A, which may guard. A GEMV's must fit in shared memory as float32."""
    return bool(m <= LARGEST_SKINNY_M and (m != 1 or 6 * k <= machine.shared_bytes - (48 << 10)))


def skinny_schedules(
    machine: Machine,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    packing: WeightFormat | None,
    run: int,
    sweeps: int = 1,
) -> list[SkinnySchedule]:
    """Best first. `part_n` must divide `run`. Each tile makes so many `sweeps` along K."""
    m, _, k = shape
    if packing:
        return packed_schedules(machine, shape, dtype, packing, run)
    bits, unit = 8 * dtype.itemsize, 64
    if machine.is_cpu:
        return [
            SkinnySchedule(
                SHORTEST_RUN, min(round_up(k, unit), max(unit, 64)), 128, 0, machine.sms, False, round_up(m, 8)
            )
        ]
    # One block on each would leave half of the memory to the next kernel, but measures up to 6% slower.
    blocks = 2 * machine.sms
    if m == 1:
        shapes = [(8, 8192 // bits, 256), (16, 4096 // bits, 256)]
    else:
        shapes = [(8, 512, 64), (16, 256, 128)][:: -1 if m > 8 else 1]
    schedules = []
    for wanted, tile_k, threads in shapes:
        part_n, tile_k = math.gcd(wanted, run), round_up(min(tile_k, k), unit)
        stage = tile_k * (PARTS * part_n * bits // 8 + round_up(m, 8) * dtype.itemsize * (m > 1))
        # With TMA the compiler adds stages by itself, as far as the block's half of the memory allows.
        stages = min(
            2 if machine.has(Feature.TMA) or machine.shared_bytes < 1 << 17 else 3,
            (machine.shared_bytes - (12 << 10)) // stage,
        )
        schedules.append(SkinnySchedule(part_n, tile_k, threads, max(stages, 1), blocks, True, round_up(m, 8)))
    best = wgmma_schedule(machine, shape, run, sweeps) if bits == 16 else None
    return [*filter(None, [best]), *sorted(schedules, key=lambda each: each.stages == 1)]


def wgmma_schedule(machine: Machine, shape: tuple[int, int, int], run: int, sweeps: int = 1) -> SkinnySchedule | None:
    """For plain 16-bit weights."""
    if not machine.has(Feature.WGMMA | Feature.TMA):
        return None
    return _for_one_row(machine, *shape[1:], sweeps) if shape[0] == 1 else _for_rows(machine, *shape[:2], run)


def _for_one_row(machine: Machine, n: int, k: int, sweeps: int) -> SkinnySchedule | None:
    """If one block on each SM can hold all the weights, that leaves room for the kernels after it to load theirs.

    Few but long tiles get an SM each, and all of its memory, or two of them might share one while others idle.
    """
    if k < GEMV_TILE_K:
        return None
    laps = ceil_div(n, PARTS * SHORTEST_RUN * machine.sms)
    if laps == 1 and sweeps * k >= 2 * MOST_STAGES * GEMV_TILE_K:
        folds = min(LONG_FOLDS, key=lambda each: round_up(k, each * FOLD_K))
        return SkinnySchedule(SHORTEST_RUN, folds * FOLD_K, 128, 2, machine.sms, True, 8, folds, resident=1)
    blocks = machine.sms * (1 if laps * sweeps * ceil_div(k, GEMV_TILE_K) <= MOST_STAGES else 2)
    return SkinnySchedule(SHORTEST_RUN, GEMV_TILE_K, 128, 2, blocks, True, 8, folds=GEMV_FOLDS)


def _for_rows(machine: Machine, m: int, n: int, run: int) -> SkinnySchedule | None:
    """A tile is one wgmma high. Each reads all of A again, so a narrower one would only add to that traffic.

    Fewer tiles than SMs need an SM's whole memory each, to have enough loads in flight between them. More are shared
    out evenly, since a few blocks with one more than the rest could not keep the memory busy.
    """
    part_n, tiles, rows = WGMMA_M // PARTS, ceil_div(n, WGMMA_M), round_up(m, 8)
    if run % part_n:
        return None
    if tiles > machine.sms:
        blocks = ceil_div(tiles, ceil_div(tiles, 2 * machine.sms))
        return SkinnySchedule(part_n, 128, 128, 2, blocks, True, rows)
    return SkinnySchedule(part_n, 256 if rows <= 32 else 128, 128, 2, machine.sms, True, rows, resident=1)


def packed_schedules(
    machine: Machine, shape: tuple[int, int, int], dtype: torch.dtype, packing: WeightFormat, run: int
) -> list[SkinnySchedule]:
    m, n, k = shape
    # A row of a tile of scales must be a multiple of 16 bytes long.
    unit, padded = packing.group * (16 if packing.kind == "mxfp4" else 4) or 128, round_up(m, 8)
    if machine.is_cpu:
        return [SkinnySchedule(SHORTEST_RUN, unit, 128, 0, machine.sms, False, padded, int(m > 1))]
    blocks = 2 * machine.sms
    is_narrow = dtype.itemsize == 2
    if m == 1 and is_narrow and packing.kind == "mxfp4":  # It takes twice the instructions, which more warps hide.
        resident = 4 if n >= 4 * PARTS * SHORTEST_RUN * machine.sms else 2
        tile_k = min(round_up(k, unit), 1024)
        return [SkinnySchedule(8, tile_k, 128, 2, resident * machine.sms, True, padded, GEMV_FOLDS, resident)]
    if m == 1 and is_narrow:
        steps = math.ceil(k * packing.bits / 8192)  # Of at most 16 KiB, and even, since padding costs as much as codes.
        tile_k = round_up(math.ceil(k / steps), math.lcm(unit, GEMV_FOLDS * 32))
        return [SkinnySchedule(8, tile_k, threads, 2, blocks, True, padded, GEMV_FOLDS) for threads in (128, 256)]
    if m == 1:
        shapes = [(8, 256 * max(packing.per_word, 2), 256)]
    elif not is_narrow:
        shapes = [(32, unit, 128), (16, unit, 128)]
    elif n > PARTS * 16 * machine.sms:  # Each tile reads all of A again, so a wider one is better.
        shapes = [(16, 512, 128), (8, 512, 128)]
    else:  # But each SM needs two warpgroups, so that one widens weights while the other waits for the tensor cores.
        shapes = [(8, 512, 128), (16, 512, 256)][:: -1 if m > 8 else 1]
    schedules = []
    for wanted, tile_k, threads in shapes:
        part_n, tile_k = math.gcd(wanted, run), round_up(min(tile_k, k), unit)
        folds = min(threads // 2 // (PARTS * part_n), 4) * (m > 1)  # A warp has 16 rows.
        threads = 2 * folds * PARTS * part_n or threads
        stage = tile_k * (PARTS * part_n * packing.bits // 8 + padded * dtype.itemsize * (m > 1))
        stages = min(
            2 if machine.has(Feature.TMA) or machine.shared_bytes < 1 << 17 else 3,
            (machine.shared_bytes - (12 << 10)) // stage,
        )
        schedules.append(SkinnySchedule(part_n, tile_k, threads, max(stages, 1), blocks, True, padded, folds))
    return sorted(schedules, key=lambda each: each.stages == 1)
