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
    AttentionProblem,
    is_split,
    padded,
    rounds_and_steps,
    split_cycles,
)

MOST_KEYS_WITHOUT_ATOMICS = {64: 1536, 128: 2048}  # By the width of a head.
# Fitted to an H100's times. A step takes its GEMMs, a share of its weights' time, and what one warpgroup could not
# hide, divided by how many cover for each other.
WEIGHT_COST, EXPOSED_WEIGHTS, WAIT_CYCLES, ISSUE_CYCLES = 0.6, 0.4, 200.0, 60.0
LOAD_BYTES, TILE_CYCLES, STORE_CYCLES = 24.0, 1700.0, 0.1


@dataclass(frozen=True)
class GradientSchedule:
    """A block holds `rows` queries, or keys, and steps through the others `columns` at a time.

    Wide heads are cut into `column_tiles`, each of which rebuilds the scores. The last two fields are as in
    `AttentionSchedule`.
    """

    rows: int
    columns: int
    threads: int
    stages: int
    column_tiles: int = 1
    has_ranges: bool = False
    is_staged: bool = True


def columns_of_tile(width: int, column_tiles: int) -> int:
    """How many columns of a gradient a block accumulates."""
    return int(round_up(ceil_div(width, column_tiles), 64 if column_tiles > 1 else 8))


def _tiles(problem: AttentionProblem, by_keys: bool, machine: Machine) -> Iterator[tuple[int, int, int]]:
    """Rows, columns and threads."""
    if problem.element_bytes == 4:
        yield from ((rows, columns, 128) for rows, columns in product((8, 16, 32, 64), (8, 16, 32)))
        yield from ((128, columns, 256) for columns in (32, 64) if is_split(problem, machine))
        return
    if machine.has(Feature.WGMMA):
        wide = [(128, 96), (128, 112)] if by_keys else [(256, 32)]
        yield from ((rows, columns, 2 * rows) for rows, columns in (*wide, (128, 128)))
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
    fixed = rows * row_bytes + converted + 4096
    scores = rows * columns // schedule.threads
    accumulators = rows * _accumulated(problem, by_keys, count) // schedule.threads
    registers = accumulators + scores * 2 + (40 if by_keys else 24) + 8 * bool(problem.staged_bytes)
    registers += scores // 4 * (problem.is_causal or problem.has_mask or problem.has_loads)
    if is_split(problem, machine) and rows >= 16:
        fixed += 6 * columns * padded(max(problem.key_width, problem.value_width)) - converted * (rows >= 64)
        registers += accumulators // (1 + by_keys)
    if registers + 10 * (scores >= 64) > resources.consumer_register_limit(machine.chip, schedule.threads):
        return 0
    # ptxas takes more where it may, and a second block then does not fit.
    registers += 48 * (registers > 160)
    return resources.resident_blocks(machine.chip, schedule.threads, registers, fixed + schedule.stages * stage)


def cycles(
    problem: AttentionProblem, by_keys: bool, machine: Machine, schedules: Sequence[GradientSchedule]
) -> Numbers:
    """By schedule, and by the problem's sizes."""
    table, rates, sms = columns_of(schedules), machine.rates, machine.sms
    rows, columns, warpgroups = table.rows, table.columns, table.threads // 128
    own, others = (problem.keys, problem.queries) if by_keys else (problem.queries, problem.keys)
    resident = np.array([[_resident_blocks(problem, by_keys, machine, each)] for each in schedules])
    accumulated = np.array([[_accumulated(problem, by_keys, each.column_tiles)] for each in schedules])
    tiles = problem.heads * np.ceil(own / rows) * table.column_tiles
    rounds, steps = rounds_and_steps(problem, tiles, sms, rows, columns, others)
    together = np.clip(np.minimum(np.ceil(tiles / sms), resident), 1, 4 // warpgroups)
    depth = round_up(problem.key_width, 16) + round_up(problem.value_width, 16)
    if is_split(problem, machine):
        step = split_cycles(rows, columns, depth + accumulated, warpgroups * together)
    else:
        gemms = np.maximum(rows, 64) * columns * (depth + accumulated) * problem.element_bytes / rates.tensor_bytes
        weights = rows * columns / rates.softmax_scores
        exposed = (weights * EXPOSED_WEIGHTS + warpgroups * WAIT_CYCLES) / np.minimum(warpgroups * together, 3)
        step = gemms + weights * WEIGHT_COST + exposed + warpgroups * ISSUE_CYCLES
        step = np.maximum(step, columns * depth * problem.element_bytes / LOAD_BYTES) * np.where(
            table.stages > 1, 1, 1.3
        )
    found: Numbers = rounds * (steps * step + TILE_CYCLES / together + rows * accumulated * STORE_CYCLES)
    return found


@lru_cache(maxsize=4096)
def _best(
    family: AttentionProblem, by_keys: bool, grid: Grid, machine: Machine
) -> Sequence[Schedules[GradientSchedule]]:
    widest = max(family.key_width, family.value_width * by_keys)
    counts = [count for count in (1, 2, 3, 4, 8) if (count - 1) * columns_of_tile(widest, count) < widest]
    every = (
        GradientSchedule(rows, columns, threads, stages, count)
        for (rows, columns, threads), stages, count in product(
            dict.fromkeys(_tiles(family, by_keys, machine)), (2, 1), counts
        )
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


def uses_atomics(problem: AttentionProblem, machine: Machine) -> Schedules[bool]:
    """Whether five GEMMs and two passes over the queries beat seven GEMMs. They need many keys, and TMA's reduction."""
    most = MOST_KEYS_WITHOUT_ATOMICS.get(problem.key_width) if problem.key_width == problem.value_width else None
    if not machine.has(Feature.WGMMA | Feature.TMA) or problem.element_bytes != 2 or most is None:
        return False
    return up_to(problem.keys, most, False, True)


def atomic_schedule(problem: AttentionProblem) -> GradientSchedule:
    """Each warpgroup's part of a step's dQ is 64 by 64."""
    return GradientSchedule(128, 2 * 64 * 64 // problem.key_width, 256, 2, has_ranges=problem.has_mask)
