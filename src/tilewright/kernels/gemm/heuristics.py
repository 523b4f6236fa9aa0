"""The cost model that picks a GEMM's tiles.

A tile's step takes as long as the slowest of the tensor cores, the traffic through shared memory, the loads from L2,
and the wait for a load. Tiles run in waves over the SMs, and nothing finishes before its bytes have crossed the
memory bus. Rates are per cycle of one H100 SM, fitted to timings of about a thousand schedules for the GEMMs
of BERT, ResNet-50, Stable Diffusion and Llama. On other chips only their proportions matter.

The model prices all schedules at many sizes at once, as arrays, from which a closed set is chosen for symbolic sizes.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np

from tilewright.backends.cuda import resources
from tilewright.backends.cuda.chips import Feature, Rates
from tilewright.ir.size import (
    ceil_div,
    hint,
    round_up,
    upper_bound,
)
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.schedules import Schedules, by_class, cases
from tilewright.kernels.core.selection import Grid, Numbers, Scale, columns_of, keyed, overlapped

LONG_GEMM = 50 * 10**9  # Multiply-adds.
DEEP_GEMM, LARGE_TILE = 2048, 128 * 256
CLUSTER_USE = {1: 1.0, 2: 1.0, 3: 0.886, 4: 0.909, 6: 0.772, 8: 0.909}  # The share of SMs that clusters fill.

WINDOW_ROW = 3.26  # What fetching a row of a convolution's patches costs, against a plain row.
MISSING_ROW = 2.96  # The same for a row beyond the end of a tensor.
UNEVEN_ROW = 3.05  # The same for a row that is no whole number of cache lines.
ROW_CYCLES = {128: 3.5, 64: 2.1, 32: 2.0}  # For TMA to fetch a row of so many bytes, with every SM at work.
LEAST_ROW_CYCLES = 1.75
STEP_CYCLES = 25.5
TILE_CYCLES = 255.0
STORE_CYCLES = 0.0457  # For each byte of the epilogue's tiles.
OPERAND_CYCLES = 0.00615  # For each element and operand of the epilogue.
THREAD_POWER = 0.249  # How an epilogue slows as fewer threads share it.
WAVE_CYCLES = 616.0  # To drain and refill the tensor cores between the tiles of a single consumer.
WINDOW_WAVE_CYCLES = 2980.0  # The same in a convolution, whose loads take longer to catch up.
FETCH_ENERGY = 30.0  # A long GEMM is limited by power, which each fetched row costs as much as this many used ones.
PING_PONG_EXPOSURE = 0.433  # The share of an epilogue that the other consumer's wgmma do not hide.
STARVED_LOOP, LONG_LOOP = 1.2, 16  # How much slower a loop of so many steps is, if ping-pong leaves it few stages.
COPY_CYCLES = 40.0  # An allowance for each TMA copy that the producer issues; not fitted.
LAUNCH_CYCLES = 4000.0
SPLIT_CYCLES = 6300.0
SPLIT_SUM_CYCLES = 0.431  # For each element of a partial sum.
LEAST_STEPS = 4  # For each block that shares a tile's K.
ASKED_STAGES = 3  # The tile compiler adds more only where no other block could use the shared memory.

BATCHES, ROWS = Scale(1, 4, (1, 1024), 2**12), Scale(64, 128, (64, 2**16), 2**20)
WIDTH = Scale(64, 4, (32, 2**13), 2**16)  # For N and K.


@dataclass(frozen=True)
class GemmProblem:
    """The cost model takes `batches`, `m`, `n` and `k` as numbers or as arrays.

    `k_unit` is a convolution's longest contiguous run along K, and `n_unit` along N, or 0 if there is no limit.

    A tile has `gemms` accumulators. The `segments` of a grouped GEMM are the shares of `n` that lie side by side, each
    with its own branch of the kernel. `operands` counts the epilogue's.
    The byte counts are per element. `traffic` is what must be read and written for each of A, of B and of the result.
    `share` is as in `Arguments`.
    """

    batches: Any
    m: Any
    n: Any
    k: Any
    gemms: int
    element_bytes: int
    exact: bool
    k_unit: int
    is_convolution: bool
    is_n_major: bool
    converted_bytes: int
    aligned: bool
    staged_bytes: int
    operands: int
    output_bytes: int
    traffic: tuple[float, float, float]
    n_unit: int = 0
    segments: tuple[int, ...] = ()
    share: float = 1.0

    @property
    def is_grouped(self) -> bool:
        return len(self.segments) > 1

    @property
    def sizes(self) -> tuple[Any, Any, Any, Any]:
        return self.batches, self.m, self.n, self.k

    def at(self, batches: Any, m: Any, n: Any, k: Any) -> "GemmProblem":
        return replace(self, batches=batches, m=m, n=n, k=k, share=1.0)

    def tiles_along_n(self, tile_n: Any) -> Any:
        """No tile reaches from one segment into the next."""
        return sum(-(-n // tile_n) for n in self.segments or (self.n,))


@dataclass(frozen=True)
class GemmSchedule:
    """`tile_n` is the width of each of the tile's accumulators, and `split` blocks share its K (split-K).

    A `transposed` tile is computed with A and B swapped, since wgmma fixes M at 64 but allows N down to 8.
    `joined` accumulators share one tile of B and one wide instruction.
    Tiles are rasterised in groups of `raster_group` rows, unless that is 0. `one_wave` expects no more blocks than SMs.
    If it `stages_matrix`, one of the epilogue's matrices goes through shared memory, as its vectors always do.
    """

    tile_m: int
    tile_n: int
    tile_k: int
    threads: int = 128
    stages: int = 3
    split: int = 1
    raster_group: int = 0
    transposed: bool = False
    joined: bool = False
    one_wave: bool = False
    stages_matrix: bool = True


def tile_k_for(channels: int, element_bytes: int) -> int:
    """The step that TMA fetches each pixel's channels fastest in, padding included."""
    return min(ROW_CYCLES, key=lambda row: ceil_div(channels * element_bytes, row) * ROW_CYCLES[row]) // element_bytes


def row_cycles(problem: GemmProblem, row: Any) -> Any:
    """The least time for TMA to fetch `row` bytes of a pixel's channels, which is longer if they straddle lines."""
    return LEAST_ROW_CYCLES * (2 - np.gcd(problem.k_unit * problem.element_bytes, np.asarray(row, int)) / row)


def _tile_ks(problem: GemmProblem, machine: Machine, tile_m: int, width: int) -> list[int]:
    """128 bytes, unless K is less, or that would pad a convolution's channels by more than shorter steps cost.

    Small tiles may also take twice that, since their steps are short.
    """
    full = 128 // problem.element_bytes
    if problem.exact:
        return [next((tile_k for tile_k in (32, 16) if problem.k_unit % tile_k == 0), 16)]
    if problem.is_convolution:
        return [tile_k_for(problem.k_unit, problem.element_bytes)]
    if machine.has(Feature.WGMMA) and 64 <= tile_m <= 160 - width and problem.k >= 16 * full:
        return [full, 2 * full]
    return [max(min(full, power_of_two(problem.k)), full // 4)]


def _tiles(problem: GemmProblem, machine: Machine, least_m: int) -> Iterator[tuple[int, int, int]]:
    """`tile_m`, `tile_n` and threads. The accumulators must leave a thread registers for the epilogue."""
    if problem.element_bytes == 8:
        shapes = [(16, 32, 128), (32, 32, 128), (64, 64, 128), (128, 64, 256), (128, 128, 256)]
        yield from (shape for shape in shapes if shape[0] * shape[1] * problem.gemms <= 64 * shape[2])
    elif problem.exact and machine.has(Feature.WGMMA):
        heights = [(8, 128), (16, 128), (32, 128), (64, 128), (128, 256)]
        for (tile_m, threads), tile_n in product(heights, (16, 32, 64, 96, 128)):
            if tile_n * problem.gemms <= 128 and (tile_m >= 64 or (tile_n == 64 and least_m <= tile_m)):
                yield tile_m, tile_n, threads
    elif problem.exact:
        shapes = [(16, 16, 64), (32, 32, 128), (16, 64, 128), (64, 64, 128), (128, 64, 256), (128, 128, 256)]
        yield from (shape for shape in shapes if shape[0] * shape[1] * problem.gemms <= 64 * shape[2])
    elif machine.has(Feature.WGMMA):
        unit = 32 if problem.is_n_major or problem.gemms == 1 else 16
        widths = [*(width for width in (8, 16) if width >= problem.n or width == unit), *range(32, 257, unit)]
        heights = [(64, 128, 256), (128, 128, 192), (128, 256, 256), (192, 384, 192), (256, 256, 128)]
        for (tile_m, threads, most), tile_n in product(heights, widths):
            if tile_n * problem.gemms <= most:
                yield tile_m, tile_n, threads
        short = {max(power_of_two(m), 8) for m in range(least_m, min(problem.m, 32) + 1) if problem.element_bytes == 2}
        yield from ((tile_m, tile_n, 128) for tile_m, tile_n in product(sorted(short), (64, 128)))
    else:
        for tile_m, tile_n in product((16, 32, 64, 128), (16, 32, 64, 128, 256)):
            area = tile_m * tile_n * problem.gemms
            if area <= 128 * 256:
                yield tile_m, tile_n, 256 if area > 128 * 64 else 128


def _staged_bytes(problem: GemmProblem, schedule: Any) -> Any:
    return problem.staged_bytes * schedule.stages_matrix


def _stages(problem: GemmProblem, machine: Machine, schedule: GemmSchedule, consumers: int = 1) -> int:
    """How many steps' operands fit in shared memory beside the epilogue's tiles."""
    tile_m, tile_n, tile_k = schedule.tile_m, schedule.tile_n, schedule.tile_k
    stage = (tile_m + tile_n * problem.gemms) * tile_k * (problem.element_bytes + problem.converted_bytes)
    subtiles = max(tile_m, 64) * min(tile_n, 128) * problem.output_bytes // (2 if tile_m > 128 or consumers > 1 else 1)
    staged = tile_m * tile_n * _staged_bytes(problem, schedule)
    epilogue = consumers * (staged + subtiles) + 1024 + problem.operands * tile_n * 8
    pieces = 6 * tile_k * (tile_m if schedule.transposed else tile_n) * problem.gemms * problem.exact
    return min((machine.shared_bytes - pieces - epilogue * machine.has(Feature.TMA)) // stage, resources.MOST_STAGES)


def _can_split(problem: GemmProblem, machine: Machine, schedule: GemmSchedule) -> bool:
    """Whether each block has steps enough, and room for two tiles of partial sums, which may reuse its stages."""
    tile_m, width, split = schedule.tile_m, schedule.tile_n * problem.gemms, schedule.split
    ring = min(schedule.stages, ASKED_STAGES) * (tile_m + width) * schedule.tile_k * problem.element_bytes
    sums = 4 * round_up(tile_m * width, 4 * split * schedule.threads)
    staged = tile_m * schedule.tile_n * _staged_bytes(problem, schedule)
    needed = (ring if ring >= 2 * sums else max(ring, sums) + sums) + staged
    has_room = tile_m * width <= 128 * 192 and needed + problem.operands * width * 4 + 1024 <= machine.shared_bytes
    return bool(has_room and not problem.is_grouped and problem.k >= LEAST_STEPS * schedule.tile_k * split)


def _ping_pong_stages(problem: GemmProblem, machine: Machine, schedule: GemmSchedule) -> int:
    """The stages left if the tile compiler uses ping-pong consumers, or 0 if it will not."""
    if schedule.one_wave or problem.is_grouped or problem.exact:
        return 0
    accumulators = schedule.tile_m * schedule.tile_n * problem.gemms // schedule.threads
    stages = _stages(problem, machine, schedule, consumers=2)
    at_launch = resources.wgmma_registers(schedule.tile_n * (problem.gemms if schedule.joined else 1))
    return stages * (stages >= 3 and resources.can_ping_pong(machine.chip, schedule.threads, accumulators, at_launch))


def _step_cycles(problem: GemmProblem, rates: Rates, schedule: Any, stages: Numbers) -> Any:
    tile_m, tile_n, width = schedule.tile_m, schedule.tile_n, schedule.tile_n * problem.gemms
    k_bytes = schedule.tile_k * problem.element_bytes
    if problem.exact:
        each = min(12 / rates.tensor_bytes, 1.3 / rates.scalar_multiply_adds)
        return (tile_m * width * each + (tile_m + width) / 13) * schedule.tile_k + 400
    tall, wide = np.where(schedule.transposed, (width, tile_m), (tile_m, width))
    read = np.ceil(tall / 64) * (64 + wide)
    compute = np.maximum(tile_m * width / rates.tensor_bytes, (read + tile_m + width) / rates.smem_bytes) * k_bytes
    missing = problem.gemms * (-problem.n % tile_n) + np.maximum(tile_m - problem.m, 0)
    fetched = tile_m * (WINDOW_ROW if problem.is_convolution else 1) + missing * (MISSING_ROW - 1)
    fetched += width * np.where(problem.is_n_major & (tile_n % 64 > 0), UNEVEN_ROW, 1)
    load = fetched * k_bytes / rates.load_bytes
    if problem.k_unit * problem.element_bytes % 128:
        load = np.maximum(load, (tile_m + width) * row_cycles(problem, k_bytes))
    if problem.n_unit:
        load = np.maximum(load, width // np.gcd(tile_n.astype(int), problem.n_unit) * COPY_CYCLES)
    powers = (np.square(each * each * each) for each in (compute, load, rates.load_latency / (stages - 1)))
    return np.cbrt(np.sqrt(sum(powers))) + STEP_CYCLES


def cycles(problem: GemmProblem, machine: Machine, schedules: Sequence[GemmSchedule]) -> Numbers:
    """By schedule, and by the problem's sizes. A schedule that is not meant for those takes forever."""
    (batches, m, n, k), schedule, rates = problem.sizes, columns_of(schedules), machine.rates
    tile_m, width, split = schedule.tile_m, schedule.tile_n * problem.gemms, schedule.split
    area, tiles = tile_m * schedule.tile_n, batches * np.ceil(m / tile_m) * problem.tiles_along_n(schedule.tile_n)
    slots = np.array([[max(int(machine.sms * CLUSTER_USE[each.split]) // each.split, 1)] for each in schedules])
    waves = np.ceil(tiles / slots)
    shared = np.array([[_ping_pong_stages(problem, machine, each)] for each in schedules])
    # A kernel for many waves leaves shared memory to a second consumer or to further blocks, even if there is one wave.
    is_small = 3 * ASKED_STAGES * (tile_m + width) * schedule.tile_k * problem.element_bytes < machine.shared_bytes
    spared = np.where(is_small, ASKED_STAGES, np.where(shared > 0, shared, schedule.stages))
    stages = np.where((waves > 1) | (schedule.one_wave > 0), schedule.stages, np.minimum(schedule.stages, spared))
    step_bytes = (tile_m + width) * schedule.tile_k * problem.element_bytes * (split > 1)
    from_l2 = np.minimum(tiles, slots) * (split * step_bytes / (rates.l2_bytes * machine.sms))
    step = np.maximum(_step_cycles(problem, rates, schedule, stages), from_l2)
    run = problem.k_unit or k
    loop = np.ceil(k / run * np.ceil(run / schedule.tile_k) / split) * step
    each = (problem.output_bytes + _staged_bytes(problem, schedule)) * STORE_CYCLES + problem.operands * OPERAND_CYCLES
    each *= (256 / schedule.threads) ** THREAD_POWER
    finish = area * each + TILE_CYCLES + (SPLIT_CYCLES + area * problem.gemms * SPLIT_SUM_CYCLES) * (split > 1)
    work = waves * (loop + finish) + (waves - 1) * (WINDOW_WAVE_CYCLES if problem.is_convolution else WAVE_CYCLES)
    loop = loop * np.where((shared <= 4) & (k >= LONG_LOOP * schedule.tile_k), STARVED_LOOP, 1)
    lap = np.maximum(loop, finish) + PING_PONG_EXPOSURE * np.minimum(loop, finish)
    work = np.where((waves > 1) & (shared > 0), (waves - 1) * lap + loop + finish, work)
    energy = FETCH_ENERGY * np.maximum(1 / tile_m + 1 / width - 3 / 256, 0)
    work *= 1 + energy * (batches * m * n * problem.gemms * k > LONG_GEMM)
    # An SM has only so many loads in flight, so a wave that leaves many idle also leaves some of the bus unused.
    traffic = batches * sum(map(operator.mul, problem.traffic, (m * k, n * k, m * n)))
    last, bandwidth = tiles - (waves - 1) * slots, rates.dram_bytes * machine.sms
    shares = [(tiles - last, slots * split), (last, last * split)]
    memory = traffic / tiles * sum(count / np.minimum(bandwidth, rates.lone_dram_bytes * sms) for count, sms in shares)
    suits = np.where(schedule.one_wave, tiles * split <= machine.sms, True)
    suits &= np.where(schedule.transposed, m <= tile_m, (tile_m >= ROWS.step) | (m <= 4 * tile_m))
    has_steps = (split == 1) | (k >= LEAST_STEPS * schedule.tile_k * split)
    return np.where(suits & has_steps, overlapped(work, memory), np.inf)


def _candidates(least: GemmProblem, problem: GemmProblem, machine: Machine) -> Iterator[GemmSchedule]:
    """The schedules that fit, for sizes from those of `least` to those of `problem`."""
    has_wgmma = machine.has(Feature.WGMMA) and problem.element_bytes < 8
    may_split = (
        machine.has(Feature.CLUSTERS) and problem.aligned and not problem.converted_bytes and problem.element_bytes < 8
    )
    splits = list(CLUSTER_USE) if may_split else [1]
    for tile_m, tile_n, threads in _tiles(problem, machine, least.m):
        width = tile_n * problem.gemms
        # An epilogue that pairs columns stages them, which spills beside many accumulators unless threads are many too.
        if problem.n_unit and tile_m * width > 96 * threads and threads < 2 * tile_m:
            continue
        down, across = ceil_div(problem.m, tile_m), problem.tiles_along_n(tile_n)
        row = least.batches * least.tiles_along_n(tile_n)
        fewest, most = row * ceil_div(least.m, tile_m), problem.batches * down * across
        transposed = has_wgmma and tile_m < 64
        joined = has_wgmma and problem.gemms > 1 and not (transposed or problem.is_n_major or problem.exact)
        for tile_k in _tile_ks(problem, machine, tile_m, width):
            schedule = partial(GemmSchedule, tile_m, tile_n, tile_k, threads, transposed=transposed, joined=joined)
            if most > machine.sms:
                staged = problem.staged_bytes > 0 and (least == problem or not _is_deep(problem, tile_n))
                if (stages := _stages(problem, machine, schedule(stages_matrix=staged))) >= 2:
                    yield schedule(stages, 1, _raster_group(down, across), stages_matrix=staged)
            schedule = partial(schedule, one_wave=True, stages_matrix=problem.staged_bytes > 0)
            if fewest <= machine.sms and (stages := _stages(problem, machine, schedule())) >= 2:
                for split in (each for each in splits if fewest * each <= machine.sms):
                    found = schedule(stages, split, _raster_group(min(down, machine.sms // (row * split)), across))
                    if split == 1 or _can_split(problem, machine, found):
                        yield found


def _raster_group(down: int, across: int) -> int:
    """A single rasterisation group reads B only once."""
    return 0 if min(down, across) <= 8 else 16 if down <= 16 else 8


def _is_deep(problem: GemmProblem, tile_n: int) -> bool:
    """Whether shared memory is better spent on stages than on the epilogue's loads, given tiles for every SM."""
    return bool(problem.k >= DEEP_GEMM and tile_n * problem.gemms >= 192)


@lru_cache(maxsize=4096)
def _best(family: GemmProblem, grid: Grid, machine: Machine) -> tuple[Sequence[Schedules[GemmSchedule]], Numbers]:
    """See `Grid.best`. For one shape, the epilogue's matrix is not staged if the best tile without it `_is_deep`."""
    problem = family.at(*grid.samples)
    is_large = not grid.axes and problem.k >= DEEP_GEMM and problem.m * problem.n >= LARGE_TILE * machine.sms
    if is_large and problem.staged_bytes:
        unstaged = _best(replace(family, staged_bytes=0), grid, machine)
        if _is_deep(problem, cases(unstaged[0][0])[0].tile_n):
            return unstaged
    least, most = (family.at(*(int(end(each)) for each in problem.sizes)) for end in (np.min, np.max))
    candidates = list(_candidates(least, most, machine))
    return grid.best(candidates, lambda schedules, *sizes: cycles(family.at(*sizes), machine, schedules))


def _grid(problem: GemmProblem) -> Grid:
    return Grid.of(problem.sizes, (BATCHES, ROWS, WIDTH, WIDTH), problem.share)


def gemm_schedules(problem: GemmProblem, machine: Machine) -> Sequence[Schedules[GemmSchedule]]:
    """The schedules that fit, best first, or for symbolic sizes one closed set."""
    if not machine.is_cpu:
        return [keyed(each, problem.sizes) for each in _best(problem.at(0, 0, 0, 0), _grid(problem), machine)[0]]
    # A wide tile copies A less often, if there are enough for the threads. A panel of B this deep stays in L1.
    is_large = ceil_div(hint(problem.m), 128) * hint(problem.n) >= 128 * machine.sms
    tile_n, tile_k = (
        round_up(min(upper_bound(problem.n), 128 if is_large else 64), 16),
        min(problem.k_unit or hint(problem.k), 128),
    )

    def of_class(m: int) -> GemmSchedule:
        tile_m = max(power_of_two(min(m, 128)), 4) if isinstance(problem.m, int) else 16 if m <= 96 else 128
        return GemmSchedule(tile_m, tile_n, power_of_two(tile_k), stages=0)

    return [by_class(problem.m, (96,), of_class)]


def pays_to_group(grouped: GemmProblem, parts: Sequence[GemmProblem], machine: Machine) -> bool:
    """Whether one launch beats one for each of its segments, at most sizes."""
    if machine.is_cpu:
        return True
    together, *apart = (_best(each.at(0, 0, 0, 0), _grid(each), machine)[1] for each in (grouped, *parts))
    return bool(np.log(together / (sum(apart) + LAUNCH_CYCLES * (len(parts) - 1))).mean() <= 0)
