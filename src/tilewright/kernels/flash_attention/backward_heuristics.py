"""The cost model that picks the tiles of attention's two backward kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import numpy as np

from tilewright.backends.cuda import resources
from tilewright.backends.cuda.chips import Feature
from tilewright.ir.size import ceil_div, round_up
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.schedules import Schedules, mapped, up_to
from tilewright.kernels.core.selection import Grid, Numbers, columns_of, keyed
from tilewright.kernels.flash_attention.heuristics import (
    HEADS,
    LENGTH,
    OVERLAP,
    QUERY_READ,
    STEP_CYCLES,
    TILE_CYCLES,
    AttentionProblem,
    padded,
)


@dataclass(frozen=True)
class GradientSchedule:
    """A block holds `rows` queries, or keys, and steps through the others `columns` at a time.

    Wide heads are cut into `column_tiles`, each of which rebuilds the scores. The next two fields are as in
    `AttentionSchedule`. If it `stages_output`, dQ's kernel reads the forward result through shared memory.
    """

    rows: int
    columns: int
    threads: int
    stages: int
    column_tiles: int = 1
    has_ranges: bool = False
    is_staged: bool = True
    stages_output: bool = False
    early: bool = True


def columns_of_tile(width: int, column_tiles: int) -> int:
    """How many columns of a gradient a block accumulates."""
    return int(round_up(ceil_div(width, column_tiles), 64 if column_tiles > 1 else 8))


def _tiles(problem: AttentionProblem, machine: Machine) -> Iterator[tuple[int, int, int]]:
    """Rows, columns and threads."""
    if problem.element_bytes == 4:
        yield from ((rows, columns, 128) for rows, columns in product((8, 16, 32, 64), (8, 16, 32)))
        return
    if machine.has(Feature.WGMMA):
        yield from ((rows, columns, 2 * rows) for rows, columns in product((64, 128, 192), (16, 32, 64, 80, 96, 128)))
    yield from ((rows, columns, max(2 * rows, 128)) for rows, columns in product((16, 64, 128), (16, 32, 64)))


def _accumulated(problem: AttentionProblem, by_keys: bool, column_tiles: int) -> int:
    widths = (problem.key_width, problem.value_width)[: 1 + by_keys]
    return sum(columns_of_tile(width, column_tiles) for width in widths)


def _resident_blocks(problem: AttentionProblem, by_keys: bool, machine: Machine, schedule: GradientSchedule) -> int:
    """How many blocks an SM has room for."""
    rows, columns, count, size = schedule.rows, schedule.columns, schedule.column_tiles, problem.element_bytes
    row_bytes = size * sum(padded(count * columns_of_tile(n, count)) for n in (problem.key_width, problem.value_width))
    stage = columns * (row_bytes + rows * problem.staged_bytes + 8)
    converted = 2 * rows * columns * size * (size == 4 or rows < 64)  # Such A operands pass through shared memory.
    fixed = rows * (row_bytes + size * padded(problem.value_width) * schedule.stages_output) + converted + 4096
    scores = rows * columns // schedule.threads
    registers = rows * _accumulated(problem, by_keys, count) // schedule.threads + 30 + 8 * bool(problem.staged_bytes)
    registers += scores * (8 + 2 * by_keys + (problem.has_mask or problem.has_loads)) // 4
    if registers > resources.consumer_register_limit(machine.chip, schedule.threads) + 8:
        return 0
    return resources.resident_blocks(machine.chip, schedule.threads, registers, fixed + schedule.stages * stage)


def cycles(
    problem: AttentionProblem, by_keys: bool, machine: Machine, schedules: Sequence[GradientSchedule]
) -> Numbers:
    """By schedule, and by the problem's sizes."""
    table, rates = columns_of(schedules), machine.chip.rates
    rows, columns, warpgroups = table.rows, table.columns, table.threads // 128
    own, others = (problem.keys, problem.queries) if by_keys else (problem.queries, problem.keys)
    resident = np.array([[_resident_blocks(problem, by_keys, machine, each)] for each in schedules])
    accumulated = np.array([[_accumulated(problem, by_keys, each.column_tiles)] for each in schedules])
    waves = np.ceil(problem.heads * np.ceil(own / rows) * table.column_tiles / machine.sms)
    together = np.minimum(waves, np.minimum(resident, 4 // warpgroups))
    depth = (round_up(problem.key_width, 16) + round_up(problem.value_width, 16)) * (1 + QUERY_READ / columns)
    gemms = np.maximum(rows, 64) * columns * (depth + accumulated) * problem.element_bytes / rates.tensor_bytes
    weights = rows * columns / rates.softmax_scores
    step = gemms + weights - OVERLAP[(warpgroups * together).astype(int) - 1] * np.minimum(gemms, weights) + STEP_CYCLES
    step *= 1 + 0.3 * (table.stages == 1)
    found: Numbers = waves * (np.ceil(others / columns) * step + (TILE_CYCLES + rows * accumulated / 16) / together)
    return found


@lru_cache(maxsize=4096)
def _best(
    family: AttentionProblem, by_keys: bool, grid: Grid, machine: Machine
) -> Sequence[Schedules[GradientSchedule]]:
    widest = max(family.key_width, family.value_width * by_keys)
    counts = [count for count in (1, 2, 3, 4, 8) if (count - 1) * columns_of_tile(widest, count) < widest]
    every = (
        GradientSchedule(rows, columns, threads, stages, count)
        for (rows, columns, threads), stages, count in product(dict.fromkeys(_tiles(family, machine)), (2, 1), counts)
    )
    candidates = [each for each in every if _resident_blocks(family, by_keys, machine, each)]
    return grid.best(candidates, lambda schedules, *sizes: cycles(family.at(*sizes), by_keys, machine, schedules))[0]


def gradient_schedules(
    problem: AttentionProblem, machine: Machine, *, by_keys: bool, skips: bool
) -> Sequence[Schedules[GradientSchedule]]:
    """Those that fit, best first, or for symbolic sizes one closed set. One that `skips` leaves out masked tiles."""
    sizes, found = (problem.heads, problem.queries, problem.keys), list[Schedules[GradientSchedule]]()
    if machine.is_cpu:
        found.append(GradientSchedule(64, 64, 128, 0))
    else:
        grid = Grid.of(sizes, (HEADS, LENGTH, LENGTH), problem.share)
        found += [keyed(each, sizes) for each in _best(problem.at(0, 0, 0), by_keys, grid, machine)]

    def with_ranges(schedule: GradientSchedule) -> Schedules[GradientSchedule]:
        others = problem.queries if by_keys else problem.keys
        return up_to(others, schedule.columns, schedule, replace(schedule, has_ranges=True))

    return [mapped(each, with_ranges) for each in found] if problem.has_mask and skips else found
