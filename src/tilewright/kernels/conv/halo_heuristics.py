"""The halo kernel's tiles, and their cost in the cycles of `gemm.cost_model`, fitted to 80 timings on Hopper."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.ir.size import ceil_div, round_up
from tilewright.kernels.conv.halo import HALO, HaloSchedule
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.schedules import Schedules
from tilewright.kernels.core.selection import Grid, Numbers
from tilewright.kernels.gemm.cost_model import cycles, row_cycles
from tilewright.kernels.gemm.heuristics import tile_k_for
from tilewright.kernels.gemm.schedule import GemmProblem, GemmSchedule

WIDEST_TILE, LEAST_STAGES, EPILOGUE_BYTES = 160, 3, 20_000
HEIGHTS = {64: (128,), 128: (256,), 192: (384,), 256: (512, 256)}  # Their threads, best first.
MOST_REGISTERS = {128: 216, 256: 216, 384: 136, 512: 96}  # For accumulators and pixels.
NARROWEST_WGMMA = 60  # Columns. One with fewer takes as long.
START_CYCLES, STEP_CYCLES, STORE_CYCLES = 3500.0, 80.0, 0.12


def halo_candidates(problem: GemmProblem, taps: int, machine: Machine) -> Iterator[HaloSchedule]:
    """A row of the window has so many `taps`. The pixels of up to three are in registers at once."""
    n, size = problem.n, problem.element_bytes
    tile_n = round_up(ceil_div(n, ceil_div(n, WIDEST_TILE)), 8 if n < 32 and not problem.is_n_major else 16)
    if problem.row_length and tile_n % problem.row_length:
        return
    widest = tile_k_for(problem.k_unit, size)
    for tile_m, choices in HEIGHTS.items():
        fit = (
            HaloSchedule(tile_m, tile_n, tile_k, threads)
            for tile_k in (widest, widest // 2)[: 1 + (widest * size == 128)]
            if LEAST_STAGES * (tile_m + 2 * HALO + taps * tile_n) * tile_k * size + EPILOGUE_BYTES
            <= machine.shared_bytes
            for threads in choices
            if tile_m * (tile_n + min(taps, 3) * tile_k * size // 4) <= MOST_REGISTERS[threads] * threads
        )
        yield from filter(None, [next(fit, None)])


def _cycles(problem: GemmProblem, taps: int, machine: Machine, schedule: HaloSchedule) -> Any:
    tile_m, tile_n, row = schedule.tile_m, schedule.tile_n, schedule.tile_k * problem.element_bytes
    waves = np.ceil(problem.batches * np.ceil(problem.m / tile_m) * ceil_div(problem.n, tile_n) / machine.sms)
    steps = problem.k // problem.k_unit // taps * ceil_div(problem.k_unit, schedule.tile_k)
    compute = 1.07 * taps * max(tile_n, NARROWEST_WGMMA) * tile_m * row / 4096
    load = (tile_m + 2 * HALO + taps * tile_n) * row_cycles(problem, row) * (1.3 if row == 128 else 0.85)
    step = np.cbrt(compute**3 + load**3) + STEP_CYCLES
    return START_CYCLES + waves * (steps * step + STORE_CYCLES * tile_m * tile_n * problem.element_bytes / 2)


@lru_cache(maxsize=1024)
def halo_or_dense(
    family: GemmProblem, taps: int, dense: tuple[GemmSchedule, ...], grid: Grid, machine: Machine
) -> Sequence[Schedules[HaloSchedule | None]]:
    """See `Grid.best`, whose one size is M. `None` stands for the best of the `dense` schedules."""

    def model(schedules: Sequence[HaloSchedule | None], m: Any) -> Numbers:
        problem = replace(family, m=m)
        least = cycles(problem, machine, dense).min(0)
        costs = (least if each is None else _cycles(problem, taps, machine, each) for each in schedules)
        return np.stack([np.broadcast_to(each, least.shape) for each in costs])

    return grid.best([None, *halo_candidates(family, taps, machine)], model)[0]
