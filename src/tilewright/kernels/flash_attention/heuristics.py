"""The cost model that picks attention's tiles. Its units are those of `gemm_schedules`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from tilewright.backends.cuda import resources
from tilewright.backends.cuda.chips import Feature
from tilewright.backends.cuda.mma import bf16x6
from tilewright.ir.size import (
    ceil_div,
    is_symbolic,
    round_up,
    upper_bound,
)
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.schedules import Schedules, by_class, mapped, up_to
from tilewright.kernels.core.selection import Grid, Numbers, Scale, columns_of, keyed, overlapped

QUERY_READ = 7.12  # Each step reads the queries again, which takes as long as multiplying them by this many keys.
STEP_CYCLES = 105.0
TILE_CYCLES = 3200.0
RANGE_CYCLES = 1040.0  # For a tile to learn which keys a mask shows it.
MERGE_CYCLES, MERGE_ROW_CYCLES = 3290.0, 3.0
# The share of the shorter of the GEMMs and the softmax that runs under the other, with 1 to 4 warpgroups on an SM.
OVERLAP = np.array([0.0, 0.507, 0.669, 0.52])
NEIGHBOUR_OVERLAP = 0.988  # Separate blocks do not ping-pong, so they overlap less.
SPLIT_PRODUCT, SPLIT_A, SPLIT_B = 0.002, 0.11, 0.36  # For each product, and each element of an operand, in float32.
DIAGONAL_COST = 0.1  # The share that masking adds to a step.
SPLIT_STALLS = 1.4  # The price of a lone warpgroup, or of a tile that is too short for wgmma.
WIDE_HEAD, WIDEST_RESULT = 128, 256
# So long a kernel runs at the GPU's power limit, where the loads that multicast spares buy a faster clock.
LEAST_MULTICAST_KEYS, MULTICAST_TIME = 4096, 0.95
MOST_DECODING_QUERIES, DECODING_KEYS, CLUSTERS = 16, 64, (8, 4, 2)
FEWEST_HEADS, LONGEST_IN_CLUSTER = 4, 4096
MOST_MERGED = 8192  # The sums that the first block of a cluster has room for.
REGISTER_MARGIN = 5  # Near the limit of 255, an estimate of a thread's registers needs this much room to spare.
UNEVEN_KEYS = 80, 96  # The tiles that are no multiple of the step of `LENGTH`.
HEADS, LENGTH = Scale(1, 4, (8, 1024), 2**12), Scale(64, 16, (32, 2**14), 2**16)


@dataclass(frozen=True)
class AttentionProblem:
    """`heads` counts those of the whole batch. The cost model takes it and the two lengths as numbers or arrays.

    `staged_bytes` is what the score function reads through shared memory for each score, as of a dense bias. It
    `has_loads` if it also reads global memory for each key, which takes as many registers as a mask does. If it
    `is_causal`, later queries see more keys. It is `exact` if it is float32 without TF32.
    """

    heads: Any
    queries: Any
    keys: Any
    key_width: int
    value_width: int
    element_bytes: int
    staged_bytes: int
    has_mask: bool
    has_loads: bool
    share: float = 1.0
    is_causal: bool = False
    exact: bool = False

    def at(self, heads: Any, queries: Any, keys: Any) -> "AttentionProblem":
        return replace(self, heads=heads, queries=queries, keys=keys, share=1.0)


@dataclass(frozen=True)
class AttentionSchedule:
    """A block takes `queries` by `keys` scores a step and `columns` of the result. `splits` is for split-KV.

    If it `has_ranges`, it skips the keys that the mask function hides: see `key_ranges.py`. Unless it
    `is_staged`, the score function reads all its operands straight from memory. If it `is_decoding`, it is for the
    kernel in `decoding.py`. With `multicast`, two neighbouring blocks share their loads of keys and values.
    One that `holds_queries` keeps them in registers, and one that `skips_rescale` leaves a row's sums alone while its
    max stands. None of these three changes a bit of the result.
    """

    queries: int
    keys: int
    columns: int
    threads: int
    stages: int
    splits: int
    has_ranges: bool = False
    is_staged: bool = True
    is_decoding: bool = False
    multicast: bool = False
    holds_queries: bool = False
    skips_rescale: bool = False

    @property
    def rows(self) -> int:
        return self.queries


def padded(width: int) -> int:
    """The width of a shared tile whose rows are whole spans of a swizzle."""
    return int(round_up(width, 64 if width > 32 else 32 if width > 16 else 16))


def rounds_and_steps(
    problem: AttentionProblem, tiles: Any, sms: int, rows: Any, columns: Any, length: Any
) -> tuple[Any, Any]:
    """How many tiles of `rows` an SM takes, and their mean number of steps of `columns` along that `length`."""
    rounds, steps = np.ceil(tiles / sms), np.ceil(length / columns)
    if not problem.is_causal:
        return rounds, steps
    # A persistent grid takes a long tile and a short one at a time. The longest alone may take longer.
    rounds = np.where(rounds > 2, 2 * np.ceil(rounds / 2), rounds)
    hidden = np.maximum(np.minimum(problem.queries, problem.keys) - rows, 0) / 2
    mean = (length - hidden) / columns + (rows % columns != 0) + DIAGONAL_COST * rows / columns
    return rounds, np.clip(mean, steps / rounds, steps)


def _tiles(problem: AttentionProblem, machine: Machine) -> Iterator[tuple[int, int, int]]:
    """Queries, keys and threads."""
    if problem.element_bytes == 4:
        yield from ((rows, keys, 128) for rows, keys in product((8, 16, 32, 64), (8, 16, 32)))
        if is_split(problem, machine):
            yield from ((64, 64, 128), (128, 32, 256), (128, 64, 256), (128, 128, 256))
            yield from [(64, 32, 256)] * (problem.value_width > 128)  # Two warpgroups share the wide accumulators.
    elif machine.has(Feature.WGMMA):
        yield from (
            (rows, keys, 2 * rows) for rows, keys in product((64, 128, 192, 256), (16, 32, 64, *UNEVEN_KEYS, 128))
        )
    else:
        yield from ((rows, keys, max(2 * rows, 128)) for rows, keys in product((16, 64, 128), (16, 32, 64)))


def is_split(problem: AttentionProblem, machine: Machine) -> bool:
    """Whether its GEMMs can be six bfloat16 ones each. They split every operand into pieces, on every step."""
    return problem.exact and not machine.is_cpu and bf16x6.pays(machine.chip)


def split_cycles(rows: Any, columns: Any, depth: Any, warpgroups: Any) -> Any:
    """Of a step whose GEMMs have `depth` in all along a head, with so many `warpgroups` on an SM."""
    work = depth * (SPLIT_PRODUCT * np.maximum(rows, 32) * columns + SPLIT_A * rows + SPLIT_B * np.maximum(columns, 24))
    return work * np.where((warpgroups > 1) & ((rows >= 64) | (rows < 16)), 1, SPLIT_STALLS)


def _resident_blocks(problem: AttentionProblem, machine: Machine, schedule: AttentionSchedule) -> int:
    """How many blocks an SM has room for."""
    rows, keys, columns = schedule.queries, schedule.keys, schedule.columns
    stage = keys * ((padded(problem.key_width) + padded(columns)) * problem.element_bytes + rows * problem.staged_bytes)
    fixed = rows * (padded(problem.key_width) + min(columns, 64)) * problem.element_bytes + 4096
    scores = rows * keys // schedule.threads
    registers = (
        rows * columns // schedule.threads
        + scores * (3 + (problem.has_mask or problem.has_loads)) // 2
        + 30
        + 8 * bool(problem.staged_bytes)
    )
    if is_split(problem, machine) and rows >= 16:
        fixed += 6 * keys * padded(max(problem.key_width, columns)) - rows * min(columns, 64) * 4
        registers += rows * columns // schedule.threads
    # Sizes that come at launch take registers too, and ptxas then spills in wide, masked tiles that only just fit.
    varies = not all(isinstance(each, int) for each in (problem.heads, problem.queries, problem.keys))
    margin = REGISTER_MARGIN * (schedule.threads <= 256 or (varies and problem.has_mask and columns > 64))
    if registers + margin > resources.consumer_register_limit(machine.chip, schedule.threads):
        return 0
    return resources.resident_blocks(machine.chip, schedule.threads, registers, fixed + schedule.stages * stage)


def cycles(problem: AttentionProblem, machine: Machine, schedules: Sequence[AttentionSchedule]) -> Numbers:
    """By schedule, and by the problem's sizes. A schedule that does not suit those takes forever."""
    table, rates, sms = columns_of(schedules), machine.rates, machine.sms
    rows, keys, columns, splits, warpgroups = (
        table.queries,
        table.keys,
        table.columns,
        table.splits,
        table.threads // 128,
    )
    resident = np.array([[_resident_blocks(problem, machine, each)] for each in schedules])
    tiles = problem.heads * np.ceil(problem.queries / rows) * np.ceil(problem.value_width / columns) * splits
    waves, steps = rounds_and_steps(problem, tiles, sms, rows, keys, problem.keys)
    together = np.minimum(np.ceil(tiles / sms), np.minimum(resident, 4 // warpgroups))
    overlap = OVERLAP[(warpgroups * together).astype(int) - 1] * np.where(together > 1, NEIGHBOUR_OVERLAP, 1)
    gemms = rows * keys * (round_up(problem.key_width, 16) + columns) * problem.element_bytes / rates.tensor_bytes
    gemms *= 1 + QUERY_READ / keys
    softmax = rows * (keys + columns / 16) / rates.softmax_scores
    step = gemms + softmax - overlap * np.minimum(gemms, softmax) + STEP_CYCLES
    if is_split(problem, machine):
        step = split_cycles(rows, keys, problem.key_width + columns, warpgroups * together) + 4 * STEP_CYCLES / together
        # Blocks that are all resident at once are not paired, so two long ones may share an SM.
        steps = np.where((waves > 1) & (waves <= resident), np.ceil(problem.keys / keys), steps)
    is_short = problem.queries <= rows
    steps = np.where(splits > 1, np.ceil(np.where(is_short, np.ceil(problem.keys / keys), steps) / splits), steps)
    work = waves * (steps * step + (TILE_CYCLES + RANGE_CYCLES * problem.has_mask + rows * columns / 16) / together)
    traffic = problem.heads * problem.keys * (problem.key_width + problem.value_width) * problem.element_bytes
    memory = traffic / (rates.dram_bytes * np.minimum(sms, 1.5 * tiles))
    found = overlapped(work, memory) + MERGE_CYCLES * (splits > 1)
    is_long = np.minimum(problem.queries, problem.keys) >= LEAST_MULTICAST_KEYS
    found *= np.where(table.multicast > 0, np.where(is_long, MULTICAST_TIME, np.inf), 1)
    # Exact float32 takes so long that it pays to merge many rows too, each in a block of its own.
    merged = problem.heads * problem.queries * (splits > 1)
    found += merged * (MERGE_ROW_CYCLES + splits * columns * 8 / (rates.l2_bytes * sms)) * problem.exact
    found = np.where((splits == 1) | ((is_short | problem.exact) & (problem.keys >= 2 * keys * splits)), found, np.inf)
    # Split, masked attention is a decoding step, which is faster if the next GEMM can start loading beside it.
    leaves_room = (problem.heads * splits <= sms) & (resident > 1) & (found < np.inf)
    is_decoding = (problem.has_mask and not problem.exact) & (splits[found.argmin(0), 0] > 1) & leaves_room.any(0)
    return np.where(is_decoding & ~leaves_room, np.inf, found)


def _columns(problem: AttentionProblem) -> int:
    column_tiles = ceil_div(problem.value_width, WIDEST_RESULT)
    return int(round_up(ceil_div(problem.value_width, column_tiles), 64 if column_tiles > 1 else 8))


def _candidates(problem: AttentionProblem, machine: Machine) -> list[AttentionSchedule]:
    """The schedules that fit in an SM."""
    fewest_queries, most_keys = np.min(problem.queries), np.max(problem.keys)
    # The pieces need the shared memory first. The compiler adds TMA's stages where there is room left.
    for stages in (1,) if is_split(problem, machine) and machine.has(Feature.TMA) else (2, 1):
        found = [
            AttentionSchedule(rows, keys, _columns(problem), threads, stages, splits)
            for (rows, keys, threads), splits in product(_tiles(problem, machine), (1, 2, 4, 8, 16, 32))
            if splits == 1 or ((fewest_queries <= rows or problem.exact) and most_keys >= 2 * keys * splits)
        ]
        if found := [each for each in found if _resident_blocks(problem, machine, each)]:
            break
    if problem.element_bytes != 2 or _columns(problem) < WIDE_HEAD or not machine.has(Feature.WGMMA):
        return found
    return [x for each in found for x in _sparing_power(problem, machine, each)]


def _sparing_power(
    problem: AttentionProblem, machine: Machine, schedule: AttentionSchedule
) -> Iterator[AttentionSchedule]:
    """Wide heads keep the tensor cores so busy that power limits the clock. Then it pays to do and to move less."""
    schedule = replace(schedule, skips_rescale=True)
    is_plain = not (problem.has_mask or problem.has_loads or problem.staged_bytes)
    if is_plain and (schedule.queries, schedule.keys, schedule.columns, schedule.splits) == (128, 128, WIDE_HEAD, 1):
        schedule = replace(schedule, holds_queries=problem.key_width <= WIDE_HEAD)
        if np.max(problem.keys) >= LEAST_MULTICAST_KEYS and not problem.is_causal and machine.has(Feature.MULTICAST):
            yield replace(schedule, multicast=True)
    yield schedule


@lru_cache(maxsize=4096)
def _best(family: AttentionProblem, grid: Grid, machine: Machine) -> Sequence[Schedules[AttentionSchedule]]:
    candidates = _candidates(family.at(*grid.samples), machine)
    is_dense = family.element_bytes == 2 and not (family.has_mask or family.is_causal)
    if grid.axes and is_dense and machine.has(Feature.WGMMA):
        # A set would stretch a narrow tile over lengths at which each of its steps waits for a load.
        candidates = [each for each in candidates if each.keys >= LENGTH.step] or candidates
    return grid.best(candidates, lambda schedules, *sizes: cycles(family.at(*sizes), machine, schedules))[0]


def _is_decoding(problem: AttentionProblem, machine: Machine) -> bool:
    are_few = isinstance(problem.queries, int) and problem.queries <= MOST_DECODING_QUERIES
    fits = problem.element_bytes == 2 and max(problem.key_width, problem.value_width) <= WIDEST_RESULT
    fills_a_tile = 2 * upper_bound(problem.keys) > DECODING_KEYS
    return are_few and fits and fills_a_tile and machine.has(Feature.WGMMA | Feature.CLUSTERS)


def _decoding_schedules(
    problem: AttentionProblem, machine: Machine, general: Schedules[AttentionSchedule]
) -> Schedules[AttentionSchedule]:
    """No cost model can say how many keys a mask shows, so they are split until each SM has a block.

    Very few heads with very many keys need more blocks than one cluster each, which is left to the `general` kernel.
    """
    queries, columns = round_up(problem.queries, 8), round_up(problem.value_width, 64)
    clusters = [each for each in CLUSTERS if each * problem.queries * columns <= MOST_MERGED]

    def split(count: int) -> AttentionSchedule:
        return AttentionSchedule(queries, DECODING_KEYS, columns, 128, 2, count, is_decoding=True)

    def of_class(heads: int) -> Schedules[AttentionSchedule]:
        found = split(next((each for each in clusters if heads * each <= machine.sms), 1))
        return up_to(problem.keys, LONGEST_IN_CLUSTER, found, general) if heads <= FEWEST_HEADS else found

    by_heads = by_class(problem.heads, sorted({FEWEST_HEADS, *(machine.sms // each for each in CLUSTERS)}), of_class)
    return up_to(problem.keys, 2 * DECODING_KEYS, split(1), by_heads)


def _general_schedules(problem: AttentionProblem, machine: Machine) -> list[Schedules[AttentionSchedule]]:
    """The grid of a closed set is too coarse to see that cross-attention's few keys may fit one tile."""

    def for_keys(keys: Any) -> list[Schedules[AttentionSchedule]]:
        sizes = problem.heads, problem.queries, keys
        grid = Grid.of(sizes, (HEADS, LENGTH, LENGTH), problem.share)
        return [keyed(each, sizes) for each in _best(problem.at(0, 0, 0), grid, machine)]

    found, lengths = for_keys(problem.keys), {problem.queries, problem.keys}
    is_cross = len(lengths) == 2 and not (
        any(isinstance(x, int) for x in lengths) or problem.has_mask or problem.is_causal
    )
    if not (is_cross and problem.element_bytes == 2 and machine.has(Feature.WGMMA)):
        return found
    by_tile = by_class(
        problem.keys, UNEVEN_KEYS, lambda most: for_keys(most)[0] if most <= UNEVEN_KEYS[-1] else found[0]
    )
    return [up_to(problem.keys, LENGTH.step, found[0], by_tile)]


def attention_schedules(
    problem: AttentionProblem, machine: Machine, *, may_decode: bool = True
) -> Sequence[Schedules[AttentionSchedule]]:
    """The schedules that fit, best first, or for symbolic sizes one closed set."""
    sizes, found = (problem.heads, problem.queries, problem.keys), list[Schedules[AttentionSchedule]]()
    if machine.is_cpu:
        found.append(
            AttentionSchedule(power_of_two(min(upper_bound(problem.queries), 64)), 64, _columns(problem), 128, 0, 1)
        )
    else:
        found += _general_schedules(problem, machine)
        if may_decode and _is_decoding(problem, machine):
            found = [_decoding_schedules(problem, machine, found[0]), *(() if is_symbolic(*sizes) else found)]

    def with_ranges(schedule: AttentionSchedule) -> Schedules[AttentionSchedule]:
        return up_to(problem.keys, schedule.keys, schedule, replace(schedule, has_ranges=True))

    return [mapped(each, with_ranges) for each in found] if problem.has_mask else found
