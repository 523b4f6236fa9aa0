"""The cost model that picks attention's tiles. Its units are those of `gemm_schedules`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from tilewright.backends.cuda import resources
from tilewright.backends.cuda.chips import Feature
from tilewright.ir.size import ceil_div, round_up
from tilewright.kernels.core.device import Machine, power_of_two

QUERY_READ = 7.12  # Each step reads the queries again, which takes as long as multiplying them by this many keys.
STEP_CYCLES = 105.0
TILE_CYCLES = 3200.0
BLOCK_CYCLES = 1040.0  # To start a block. Tiles whose length depends on a mask each get their own.
MERGE_CYCLES = 3290.0
# The share of the shorter of the GEMMs and the softmax that runs under the other, by the warpgroups on an SM.
OVERLAP = {1: 0.0, 2: 0.507, 3: 0.669, 4: 0.52}
NEIGHBOUR_OVERLAP = 0.988  # Separate blocks do not ping-pong, so they overlap less.
WIDEST_RESULT = 256
REGISTER_MARGIN = 5  # Near the limit of 255, an estimate of a thread's registers needs this much room to spare.


@dataclass(frozen=True)
class AttentionProblem:
    """`heads` counts those of the whole batch.

    `staged_bytes` is what the score function reads through shared memory for each score, as of a dense bias. It
    `has_loads` if it also reads global memory for each key, which takes as many registers as a mask does.
    """

    heads: int
    queries: int
    keys: int
    key_width: int
    value_width: int
    element_bytes: int
    staged_bytes: int
    has_mask: bool
    has_loads: bool


@dataclass(frozen=True)
class AttentionSchedule:
    """A block takes `queries` by `keys` scores a step and `columns` of the result. `splits` is for split-KV."""

    queries: int
    keys: int
    columns: int
    threads: int
    stages: int
    splits: int


def padded(width: int) -> int:
    """The width of a shared tile whose rows are whole spans of a swizzle."""
    return round_up(width, 64 if width > 32 else 32 if width > 16 else 16)


def _tiles(problem: AttentionProblem, machine: Machine) -> Iterator[tuple[int, int, int]]:
    """Queries, keys and threads."""
    if problem.element_bytes == 4:
        yield from ((rows, keys, 128) for rows, keys in product((8, 16, 32, 64), (8, 16, 32)))
    elif machine.has(Feature.WGMMA):
        yield from ((rows, keys, 2 * rows) for rows, keys in product((64, 128, 192, 256), (16, 32, 64, 80, 96, 128)))
    else:
        yield from ((rows, keys, max(2 * rows, 128)) for rows, keys in product((16, 64, 128), (16, 32, 64)))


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
    margin = REGISTER_MARGIN * (schedule.threads <= 256)
    if registers + margin > resources.consumer_register_limit(machine.chip, schedule.threads):
        return 0
    return resources.resident_blocks(machine.chip, schedule.threads, registers, fixed + schedule.stages * stage)


def cycles(problem: AttentionProblem, machine: Machine, schedule: AttentionSchedule) -> float:
    rows, keys, columns = schedule.queries, schedule.keys, schedule.columns
    tiles = problem.heads * ceil_div(problem.queries, rows) * ceil_div(problem.value_width, columns) * schedule.splits
    waves, warpgroups, rates = ceil_div(tiles, machine.sms), schedule.threads // 128, machine.chip.rates
    together = min(_resident_blocks(problem, machine, schedule), waves, 4 // warpgroups)
    overlap = OVERLAP[warpgroups * together] * (NEIGHBOUR_OVERLAP if together > 1 else 1)
    gemms = rows * keys * (round_up(problem.key_width, 16) + columns) * problem.element_bytes / rates.tensor_bytes
    gemms *= 1 + QUERY_READ / keys
    softmax = rows * (keys + columns / 16) / rates.softmax_scores
    step = gemms + softmax - overlap * min(gemms, softmax) + STEP_CYCLES
    steps = ceil_div(ceil_div(problem.keys, keys), schedule.splits)
    work = waves * (steps * step + (TILE_CYCLES + BLOCK_CYCLES * problem.has_mask + rows * columns / 16) / together)
    traffic = problem.heads * problem.keys * (problem.key_width + problem.value_width) * problem.element_bytes
    memory = traffic / (rates.dram_bytes * min(machine.sms, 1.5 * tiles))
    return float((work**4 + memory**4) ** 0.25 + MERGE_CYCLES * (schedule.splits > 1))


def _leaves_room(problem: AttentionProblem, machine: Machine, schedule: AttentionSchedule) -> bool:
    """Split, masked attention is a decoding step, which is faster if the next GEMM can start loading beside it."""
    return problem.heads * schedule.splits <= machine.sms and _resident_blocks(problem, machine, schedule) > 1


@lru_cache(maxsize=4096)
def attention_schedules(problem: AttentionProblem, machine: Machine) -> tuple[AttentionSchedule, ...]:
    """The schedules that fit, best first."""
    column_tiles = ceil_div(problem.value_width, WIDEST_RESULT)
    columns = round_up(ceil_div(problem.value_width, column_tiles), 64 if column_tiles > 1 else 8)

    def schedule(rows: int, keys: int, threads: int, stages: int, splits: int) -> AttentionSchedule:
        return AttentionSchedule(rows, keys, columns, threads, stages, splits)

    if machine.is_cpu:
        return (schedule(min(power_of_two(problem.queries), 64), 64, 128, 0, 1),)
    for stages in (2, 1):
        found = [
            schedule(rows, keys, threads, stages, splits)
            for (rows, keys, threads), splits in product(_tiles(problem, machine), (1, 2, 4, 8, 16, 32))
            if splits == 1 or (problem.queries <= rows and problem.keys >= 2 * keys * splits)
        ]
        if found := [each for each in found if _resident_blocks(problem, machine, each)]:
            break
    if problem.has_mask and min(found, key=lambda each: cycles(problem, machine, each)).splits > 1:
        found = [each for each in found if _leaves_room(problem, machine, each)] or found
    return tuple(sorted(found, key=lambda each: cycles(problem, machine, each)))
