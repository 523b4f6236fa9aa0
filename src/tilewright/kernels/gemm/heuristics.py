"""The cost model that picks a GEMM's tiles.

A tile's step takes as long as the slowest of the tensor cores, the traffic through shared memory, the loads from L2,
and the wait for a load. Tiles run in waves over the SMs, and nothing finishes before its bytes have crossed the
memory bus. Rates are per cycle of one H100 SM, fitted to timings of about a thousand schedules for the GEMMs
of BERT, ResNet-50, Stable Diffusion and Llama. On other chips only their proportions matter.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from tilewright.backends.cuda import resources
from tilewright.backends.cuda.chips import Feature, Rates
from tilewright.ir.size import ceil_div, round_up
from tilewright.kernels.core.device import Machine, power_of_two

LONG_GEMM = 50 * 10**9  # Multiply-adds.
DEEP_GEMM, LARGE_TILE = 2048, 128 * 256
CLUSTER_USE = {1: 1.0, 2: 1.0, 3: 0.886, 4: 0.909, 6: 0.772, 8: 0.909}  # The share of SMs that clusters fill.

WINDOW_ROW = 3.26  # What fetching a row of a convolution's patches costs, against a plain row.
MISSING_ROW = 2.96  # The same for a row beyond the end of a tensor.
UNEVEN_ROW = 3.05  # The same for a row that is no whole number of cache lines.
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


@dataclass(frozen=True)
class GemmProblem:
    """`k_unit` is the longest contiguous run along K, and `n_unit` along N, or 0 if there is no limit.

    A tile has `gemms` accumulators. The `segments` of a grouped GEMM are the shares of `n` that lie side by side, each
    with its own branch of the kernel. `operands` counts the epilogue's.
    The byte counts are per element, apart from `traffic`, which is all that must be read and written.
    """

    batches: int
    m: int
    n: int
    k: int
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
    traffic: int
    n_unit: int = 0
    segments: tuple[int, ...] = ()

    @property
    def is_grouped(self) -> bool:
        return len(self.segments) > 1

    def tiles_along_n(self, tile_n: int) -> int:
        """No tile reaches from one segment into the next."""
        return sum(ceil_div(n, tile_n) for n in self.segments or (self.n,))


@dataclass(frozen=True)
class GemmSchedule:
    """`tile_n` is the width of each of the tile's accumulators, and `split` blocks share its K (split-K).

    A `transposed` tile is computed with A and B swapped, since wgmma fixes M at 64 but allows N down to 8.
    `joined` accumulators share one tile of B and one wide instruction.
    Tiles are rasterised in groups of `raster_group` rows, unless that is 0. `one_wave` expects no more blocks than SMs.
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


def _tile_ks(problem: GemmProblem, machine: Machine, tile_m: int, width: int) -> list[int]:
    """128 bytes, unless K is less, or a convolution's channels only divide by less.

    Small tiles may also take twice that, since their steps are short.
    """
    full = 128 // problem.element_bytes
    if problem.exact:
        return [16]
    if problem.is_convolution:
        return [next((tile_k for tile_k in (full, full // 2, full // 4) if problem.k_unit % tile_k == 0), full // 2)]
    if machine.has(Feature.WGMMA) and 64 <= tile_m <= 160 - width and problem.k >= 16 * full:
        return [full, 2 * full]
    return [max(min(full, power_of_two(problem.k)), full // 4)]


def _tiles(problem: GemmProblem, machine: Machine) -> Iterator[tuple[int, int, int]]:
    """`tile_m`, `tile_n` and threads. The accumulators must leave a thread registers for the epilogue."""
    if problem.exact:
        shapes = [(16, 16, 64), (32, 32, 128), (16, 64, 128), (64, 64, 256), (128, 64, 256), (128, 128, 256)]
        yield from (shape for shape in shapes if shape[0] * shape[1] * problem.gemms <= 64 * shape[2])
    elif machine.has(Feature.WGMMA):
        unit = 32 if problem.is_n_major or problem.gemms == 1 else 16
        widths = [*(width for width in (8, 16) if width >= problem.n or width == unit), *range(32, 257, unit)]
        heights = [(64, 128, 256), (128, 128, 192), (128, 256, 256), (192, 384, 192), (256, 256, 128)]
        for (tile_m, threads, most), tile_n in product(heights, widths):
            if tile_n * problem.gemms <= most:
                yield tile_m, tile_n, threads
        if problem.m <= 32 and problem.element_bytes == 2:
            yield from ((max(power_of_two(problem.m), 8), tile_n, 128) for tile_n in (64, 128))
    else:
        for tile_m, tile_n in product((16, 32, 64, 128), (16, 32, 64, 128, 256)):
            area = tile_m * tile_n * problem.gemms
            if area <= 128 * 256:
                yield tile_m, tile_n, 256 if area > 128 * 64 else 128


def _stages(problem: GemmProblem, machine: Machine, tile_m: int, tile_n: int, tile_k: int, consumers: int = 1) -> int:
    """How many steps' operands fit in shared memory beside the epilogue's tiles."""
    stage = (tile_m + tile_n * problem.gemms) * tile_k * (problem.element_bytes + problem.converted_bytes)
    subtiles = max(tile_m, 64) * min(tile_n, 128) * problem.output_bytes // (2 if tile_m > 128 or consumers > 1 else 1)
    epilogue = consumers * (tile_m * tile_n * problem.staged_bytes + subtiles) + 1024 + problem.operands * tile_n * 8
    return min((machine.shared_bytes - epilogue * machine.has(Feature.TMA)) // stage, resources.MOST_STAGES)


def _can_split(problem: GemmProblem, machine: Machine, schedule: GemmSchedule) -> bool:
    """Whether each block has steps enough, and room for two tiles of partial sums, which may reuse its stages."""
    tile_m, width, split = schedule.tile_m, schedule.tile_n * problem.gemms, schedule.split
    ring = min(schedule.stages, 3) * (tile_m + width) * schedule.tile_k * problem.element_bytes
    sums = 4 * round_up(tile_m * width, 4 * split * schedule.threads)
    needed = (ring if ring >= 2 * sums else max(ring, sums) + sums) + tile_m * schedule.tile_n * problem.staged_bytes
    has_room = tile_m * width <= 128 * 192 and needed + problem.operands * width * 4 + 1024 <= machine.shared_bytes
    return schedule.one_wave and has_room and not problem.is_grouped and problem.k >= 4 * schedule.tile_k * split


def _ping_pong_stages(problem: GemmProblem, machine: Machine, schedule: GemmSchedule) -> int:
    """The stages left if the tile compiler uses ping-pong consumers, or 0 if it will not."""
    accumulators = schedule.tile_m * schedule.tile_n * problem.gemms // schedule.threads
    stages = _stages(problem, machine, schedule.tile_m, schedule.tile_n, schedule.tile_k, consumers=2)
    at_launch = resources.wgmma_registers(schedule.tile_n * (problem.gemms if schedule.joined else 1))
    return stages * (stages >= 3 and resources.can_ping_pong(machine.chip, schedule.threads, accumulators, at_launch))


def _step_cycles(problem: GemmProblem, rates: Rates, schedule: GemmSchedule) -> float:
    tile_m, tile_n, width = schedule.tile_m, schedule.tile_n, schedule.tile_n * problem.gemms
    k_bytes = schedule.tile_k * problem.element_bytes
    if problem.exact:
        return tile_m * width * schedule.tile_k / rates.scalar_multiply_adds + STEP_CYCLES
    tall, wide = (width, tile_m) if schedule.transposed else (tile_m, width)
    read = ceil_div(tall, 64) * (64 + wide)
    compute = max(tile_m * width / rates.tensor_bytes, (read + tile_m + width) / rates.smem_bytes) * k_bytes
    missing = problem.gemms * (-problem.n % tile_n) + (tile_m - problem.m) * (problem.m < tile_m)
    fetched = tile_m * (WINDOW_ROW if problem.is_convolution else 1) + missing * (MISSING_ROW - 1)
    fetched += width * (UNEVEN_ROW if problem.is_n_major and tile_n % 64 else 1)
    load = fetched * k_bytes / rates.load_bytes
    if problem.n_unit:
        load = max(load, width // math.gcd(tile_n, problem.n_unit) * COPY_CYCLES)
    return float((compute**6 + load**6 + (rates.load_latency / (schedule.stages - 1)) ** 6) ** (1 / 6) + STEP_CYCLES)


def cycles(problem: GemmProblem, machine: Machine, schedule: GemmSchedule) -> float:
    area, split, rates = schedule.tile_m * schedule.tile_n, schedule.split, machine.chip.rates
    tiles = problem.batches * ceil_div(problem.m, schedule.tile_m) * problem.tiles_along_n(schedule.tile_n)
    slots = max(int(machine.sms * CLUSTER_USE[split]) // split, 1)
    waves = ceil_div(tiles, slots)
    step = _step_cycles(problem, rates, schedule)
    if split > 1:
        step_bytes = (schedule.tile_m + schedule.tile_n * problem.gemms) * schedule.tile_k * problem.element_bytes
        step = max(step, min(tiles, slots) * split * step_bytes / (rates.l2_bytes * machine.sms))
    loop = ceil_div(ceil_div(problem.k, schedule.tile_k), split) * step
    each = (problem.output_bytes + problem.staged_bytes) * STORE_CYCLES + problem.operands * OPERAND_CYCLES
    each *= (256 / schedule.threads) ** THREAD_POWER
    finish = area * each + TILE_CYCLES + (SPLIT_CYCLES + area * problem.gemms * SPLIT_SUM_CYCLES) * (split > 1)
    may_ping_pong = waves > 1 and not (schedule.one_wave or problem.is_grouped)
    if may_ping_pong and (stages := _ping_pong_stages(problem, machine, schedule)):
        loop *= STARVED_LOOP if stages <= 4 and problem.k >= LONG_LOOP * schedule.tile_k else 1
        work = (waves - 1) * (max(loop, finish) + PING_PONG_EXPOSURE * min(loop, finish)) + loop + finish
    else:
        work = waves * (loop + finish) + (waves - 1) * (WINDOW_WAVE_CYCLES if problem.is_convolution else WAVE_CYCLES)
    if problem.batches * problem.m * problem.n * problem.gemms * problem.k > LONG_GEMM:
        work *= 1 + FETCH_ENERGY * max(1 / schedule.tile_m + 1 / (schedule.tile_n * problem.gemms) - 3 / 256, 0)
    # An SM has only so many loads in flight, so a wave that leaves many idle also leaves some of the bus unused.
    last = tiles - (waves - 1) * slots
    shares = [(tiles - last, slots * split), (last, last * split)]
    bandwidth = rates.dram_bytes * machine.sms
    memory = sum(n / tiles * problem.traffic / min(bandwidth, rates.lone_dram_bytes * k) for n, k in shares)
    return float((work**4 + memory**4) ** 0.25)


@lru_cache(maxsize=4096)
def gemm_schedules(problem: GemmProblem, machine: Machine) -> tuple[GemmSchedule, ...]:
    """The schedules that fit, best first."""
    if machine.is_cpu:
        tile_m = min(max(power_of_two(problem.m), 4), 128)
        tile_n = min(ceil_div(problem.n, 16) * 16, 64)
        return (GemmSchedule(tile_m, tile_n, min(power_of_two(problem.k), 256), stages=0),)
    has_wgmma = machine.has(Feature.WGMMA)
    may_split = machine.has(Feature.CLUSTERS) and problem.aligned and not (problem.exact or problem.converted_bytes)
    found = []
    for tile_m, tile_n, threads in _tiles(problem, machine):
        # An epilogue that pairs columns stages them, which spills beside many accumulators unless threads are many too.
        if problem.n_unit and tile_m * tile_n * problem.gemms > 96 * threads and threads < 2 * tile_m:
            continue
        down, across = ceil_div(problem.m, tile_m), problem.tiles_along_n(tile_n)
        transposed = has_wgmma and tile_m < 64 and not problem.exact
        joined = has_wgmma and problem.gemms > 1 and not (transposed or problem.is_n_major or problem.exact)
        # A single rasterisation group reads B only once.
        raster_group = 0 if min(down, across) <= 8 else 16 if down <= 16 else 8
        for tile_k, split in product(_tile_ks(problem, machine, tile_m, tile_n * problem.gemms), CLUSTER_USE):
            stages = _stages(problem, machine, tile_m, tile_n, tile_k)
            one_wave = problem.batches * down * across * split <= machine.sms
            schedule = GemmSchedule(
                tile_m, tile_n, tile_k, threads, stages, split, raster_group, transposed, joined, one_wave
            )
            if stages >= 2 and (split == 1 or (may_split and _can_split(problem, machine, schedule))):
                found.append(schedule)
    return tuple(sorted(found, key=lambda schedule: cycles(problem, machine, schedule)))


def needs_all_stages(problem: GemmProblem, machine: Machine) -> bool:
    """Whether tiles are so large and deep that shared memory is better spent on stages than on the epilogue's loads."""
    if problem.k < DEEP_GEMM or problem.m * problem.n < LARGE_TILE * machine.sms:
        return False
    return gemm_schedules(problem, machine)[0].tile_n * problem.gemms >= 192
