"""The cost model of a dense GEMM.

A tile's step takes as long as the slowest of the tensor cores, the traffic through shared memory, the loads from L2,
and the wait for a load. Tiles run in waves over the SMs, and nothing finishes before its bytes have crossed the
memory bus. The constants are cycles of an H100 under load, fitted to timings of several thousand schedules: for the
layers of BERT, ResNet-50, Stable Diffusion and Llama, and for random shapes. `benchmarks/cost_model.py` checks them.

The model prices all schedules at many sizes at once, as arrays, from which a closed set is chosen for symbolic sizes.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.backends.cuda.chips import Feature, Rates
from tilewright.backends.cuda.mma import bf16x6
from tilewright.ir.program import WARPGROUP
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.selection import Numbers, columns_of, overlapped
from tilewright.kernels.gemm.schedule import (
    ASKED_STAGES,
    LEAST_TRIMMED,
    LINE_BYTES,
    SHORTEST_BOX,
    GemmProblem,
    GemmSchedule,
    epilogue_shares,
    is_trimmed,
    ping_pong_stages,
    resident_blocks,
    staged_bytes,
    weight_bytes,
)
from tilewright.layouts.shared import SWIZZLE_ROWS

SUSTAINED_CLOCK = 0.886  # The share of its highest clock at which a loaded GPU runs.
LONG_GEMM = 50 * 10**9  # Multiply-adds.
CLUSTER_USE = {1: 1.0, 2: 1.0, 3: 0.886, 4: 0.909, 6: 0.772, 8: 0.909}  # The share of SMs that clusters fill.

# What fetching a row costs, against a plain one.
WINDOW_ROW = 3.26  # A row of a convolution's patches.
UNEVEN_ROW = 3.21  # A row that is no whole number of cache lines.
STRADDLING_ROW = 2.22  # A row that starts within a cache line.
SPLIT_SECTOR_ROW = 3.38  # A row that starts within a sector.
HALF_LINES = 1.2  # Such a row, in boxes of half a line, touches six sectors for five.

# A step.
STEP_CYCLES = 32.1
LEAST_STEP_CYCLES = 202.0  # A consumer's barriers and descriptors, which only a longer step hides.
LEAST_MMA_CYCLES = 31.4  # For each wgmma, however narrow.
SHARED_L2 = 1.68  # What L2 delivers, against its usual rate, if blocks read the same rows at once.
SPLIT_L2 = 0.75  # The same for the blocks of a split, which do not.
SPLIT_WINDOW_L2 = 0.92  # The same in a convolution, whose taps overlap.
GPCS = 8  # Small clusters are dealt out to these groups of SMs, each of which has its share of L2's bandwidth.
MISSING_LINES = 0.0868  # How many lines beyond a tensor's end TMA fills in a cycle, for each SM. They share that.
TENSOR_USE = 0.977  # The share of the tensor cores' peak that a mainloop reaches.
LEAST_ROW_CYCLES = 1.75
COPY_CYCLES = 40.0  # An allowance for each TMA copy that the producer issues; not fitted.
FETCH_ENERGY = 14.2  # A long GEMM is limited by power, which each fetched row costs as much as this many used ones.

# A step of exact float32, whose threads do arithmetic.
SPLIT_INSTRUCTIONS = 20.9  # For each element of an operand that BF16x6 splits.
PROMOTE_INSTRUCTIONS = 6.68  # For each element of its accumulator.
EXPOSED_PRODUCTS = 0.576  # The share of its tensor cores' time that a block's own arithmetic does not overlap.
SHARED_PRODUCTS = 0.299  # The same, where several blocks share an SM.
CHUNK_CYCLES = 75.9  # Its barriers and waits.
OPERAND_INSTRUCTIONS = 0.86  # What FMAs pay for each operand that a thread loads.
LONE_WARP_CYCLES = 0.355  # For an instruction, if no other warp hides its latency.
FMA_STEP_CYCLES = 56.6
PRESPLIT_BYTES = 9.0  # What splitting an element beforehand moves over the bus; not fitted.

# A step on packed weights, or in fp8.
WIDEN_INSTRUCTIONS = 4.0  # For each weight.
DRAIN_CYCLES = 150.0  # No wgmma on widened weights stays in flight from one step to the next.
PROMOTE_CYCLES = 0.025  # For each element of an fp8 tile's accumulator.
PROMOTE_STEP_CYCLES = 50.0  # What such a step was found to cost besides, in a grid of several waves.
EXPOSED_ARITHMETIC = 0.7  # The share of either that the tensor cores wait for, if one warpgroup has its SM to itself.

# A tile.
LAUNCH_CYCLES = 4000.0
START_CYCLES = 1500.0  # Until the first loads arrive.
TILE_CYCLES = 255.0
STORE_CYCLES = 0.03  # For each byte of the epilogue's tiles.
UNEVEN_STORE = 1.32  # How much slower they are if its rows are no whole number of cache lines.
RAGGED_STORE = 2.09  # The same for no whole number of half lines.
TRANSPOSED_STORE = 2.23  # How much slower those of a transposed tile are.
OPERAND_CYCLES = 0.00615  # For each element and operand of the epilogue.
INSTRUCTION_CYCLES = 1 / 128  # For each element and instruction of its arithmetic, beyond one for each operand.
REDUCTION_CYCLES = 14.0, 40.0  # For each element of a thread that is reduced along M: all at once, and in subtiles.
THREAD_POWER = 0.249  # How an epilogue slows as fewer threads share it.
WAVE_CYCLES = 616.0  # To drain and refill the tensor cores between the tiles of a single consumer.
WINDOW_WAVE_CYCLES = 2980.0  # The same in a convolution, whose loads take longer to catch up.
PERSISTENCE = 3000.0, 1000.0  # A persistent kernel's loss in one wave, and in more: it fetches no weights early.
LATE_MATRIX_CYCLES = 2000.0  # Its further loss if the epilogue stages a matrix.
PING_PONG_EXPOSURE = 0.338  # The share of an epilogue that the other consumer's wgmma do not hide.
SPLIT_CYCLES = 1500.0
RANK_CYCLES = 54.5  # For each block of a split.
SPLIT_SUM_CYCLES = 0.527  # For each element of a partial sum.
SHARED_SUM_CYCLES = 0.3  # The same, if the totals stay in the blocks that found them.
DRAM_USE = 0.901  # The share of the bus's peak that loads reach.


def _row_cost(pitch: int) -> float:
    return 1.0 if pitch == LINE_BYTES else STRADDLING_ROW if pitch >= 32 else SPLIT_SECTOR_ROW


def row_cycles(problem: GemmProblem, row: Any) -> Any:
    """The least time for TMA to fetch `row` bytes of a pixel's channels, which is longer if they straddle lines."""
    return LEAST_ROW_CYCLES * (2 - np.gcd(problem.k_unit * problem.element_bytes, np.asarray(row, int)) / row)


def _slowest(*times: Any) -> Any:
    """Of things that mostly overlap: their 6-norm."""
    return np.cbrt(np.sqrt(sum(np.square(each * each * each) for each in times)))


def _load_cycles(problem: GemmProblem, rates: Rates, schedule: Any) -> Any:
    tile_m, tile_n, width = schedule.tile_m, schedule.tile_n, schedule.tile_n * problem.gemms
    a_row, b_row = map(_row_cost, problem.pitches)
    fetched = tile_m * (WINDOW_ROW if problem.is_convolution else a_row)
    fetched += width * np.where(problem.is_n_major & (tile_n % 64 > 0), max(UNEVEN_ROW, HALF_LINES * b_row), b_row)
    load = fetched * schedule.tile_k * problem.element_bytes / rates.load_bytes
    if problem.code_bits:
        boxes = np.ceil(schedule.tile_k * problem.code_bits / 8 / LINE_BYTES) + (problem.scale_bytes > 0)
        load = (
            tile_m * a_row * schedule.tile_k * problem.element_bytes + width * boxes * LINE_BYTES
        ) / rates.load_bytes
    if problem.k_unit * problem.element_bytes % LINE_BYTES:
        load = np.maximum(load, (tile_m + width) * row_cycles(problem, schedule.tile_k * problem.element_bytes))
    if problem.n_unit:
        load = np.maximum(load, width // np.gcd(tile_n.astype(int), problem.n_unit) * COPY_CYCLES)
    return load


def _exact_cycles(rates: Rates, schedule: Any, tall: Any, wide: Any, sharing: Any) -> Any:
    """A step of each of the blocks that are `sharing` an SM. One alone does arithmetic and products in turn."""
    k, threads, own = schedule.tile_k, schedule.threads, tall * wide / schedule.threads
    chunks = np.ceil(k / bf16x6.CHUNK)
    apart = schedule.fine * (k / bf16x6.K_UNIT - chunks)
    splitting = k * (tall + wide * (1 - schedule.presplit)) / threads * SPLIT_INSTRUCTIONS
    splitting = splitting + own * (chunks * PROMOTE_INSTRUCTIONS + apart)
    multiplying = k * (own * WARPGROUP / rates.scalar_multiply_adds + 2 * np.sqrt(own) * OPERAND_INSTRUCTIONS)
    instructions, warps = np.where(schedule.fma, multiplying, splitting), threads / WARPGROUP
    each = np.maximum(2 * tall * wide / rates.tensor_bytes, LEAST_MMA_CYCLES / bf16x6.K_UNIT)
    products = np.where(schedule.fma, 0, bf16x6.PRODUCTS * k * each)
    waits = np.where(schedule.fma, FMA_STEP_CYCLES, (chunks + apart / 2) * CHUNK_CYCLES)
    alone = instructions * np.hypot(warps, LONE_WARP_CYCLES) + products * EXPOSED_PRODUCTS + waits
    return _slowest(alone, sharing * (instructions * warps + products * SHARED_PRODUCTS))


def _step_cycles(problem: GemmProblem, rates: Rates, schedule: Any, stages: Any, sharing: Any) -> Any:
    tile_m, width = schedule.tile_m, schedule.tile_n * problem.gemms
    k_bytes = schedule.tile_k * problem.element_bytes
    tall, wide = np.where(schedule.transposed, (width, tile_m), (tile_m, width))
    if problem.exact:
        compute = _exact_cycles(rates, schedule, tall, wide, sharing)
    else:
        read = np.ceil(tall / 64) * (wide + (64 * problem.code_bits / 16 if problem.code_bits else 64))
        tensor = (
            tall
            * np.ceil(wide / 16)
            * 16
            / (rates.tensor_bytes * TENSOR_USE)
            * (4 if problem.element_bytes == 8 else 1)
        )
        compute = sharing * np.maximum(tensor, (read + tile_m + width) / rates.smem_bytes) * k_bytes
        compute = np.maximum(compute, LEAST_MMA_CYCLES * k_bytes / 32)
        if problem.code_bits or problem.promotes:
            each = schedule.tile_k * WIDEN_INSTRUCTIONS / WARPGROUP if problem.code_bits else wide * PROMOTE_CYCLES
            arithmetic, warpgroups = sharing * tall * each, sharing * schedule.threads / WARPGROUP
            exposed = EXPOSED_ARITHMETIC / warpgroups**2
            compute = np.maximum(compute, arithmetic) + exposed * np.minimum(compute, arithmetic)
            compute += DRAIN_CYCLES if problem.code_bits else PROMOTE_STEP_CYCLES * (schedule.one_wave == 0)
    load = sharing * _load_cycles(problem, rates, schedule)
    return _slowest(compute, load, rates.load_latency / (stages - 1), LEAST_STEP_CYCLES) + STEP_CYCLES


def _finish_cycles(problem: GemmProblem, schedule: Any, shares: Any) -> Any:
    """Of a tile, after its mainloop."""
    area, split = schedule.tile_m * schedule.tile_n, schedule.split
    stores = (problem.output_bytes + staged_bytes(problem, schedule)) * STORE_CYCLES
    row = schedule.tile_n * problem.element_bytes
    evenness = np.where(row % (LINE_BYTES // 2), RAGGED_STORE, np.where(row % LINE_BYTES, UNEVEN_STORE, 1))
    each = stores * np.where(schedule.transposed, TRANSPOSED_STORE, evenness) + problem.operands * OPERAND_CYCLES
    each = each + max(problem.instructions - problem.operands, 0) * INSTRUCTION_CYCLES
    sums = area * problem.gemms * np.where(shares > 1, SHARED_SUM_CYCLES, SPLIT_SUM_CYCLES) * (1 - 1 / split)
    summing = SPLIT_CYCLES + split * RANK_CYCLES + sums
    reducing = problem.column_reductions * np.where(schedule.one_wave, *REDUCTION_CYCLES) / schedule.threads
    each = each * (256 / schedule.threads) ** THREAD_POWER + reducing
    return area / shares * each + TILE_CYCLES + summing * (split > 1)


def _missing_rows(extent: Any, height: Any, trims: bool) -> Any:
    """About what `box_starts` leaves for TMA to fill in an operand's last tile."""
    missing, unit = -extent % height, SHORTEST_BOX if np.ndim(extent) else SWIZZLE_ROWS
    return np.where(trims & (missing >= LEAST_TRIMMED) & (2 * extent > height), missing % unit, missing)


def _memory_cycles(problem: GemmProblem, machine: Machine, schedule: Any) -> Any:
    """To cross the bus, and for TMA to fill with zeros what ragged tiles have beyond the operands."""
    (batches, m, n, k), tile_m, tile_n = problem.sizes, schedule.tile_m, schedule.tile_n
    traffic = batches * sum(map(operator.mul, problem.traffic, (m * k, n * k, m * n)))
    down, across = np.ceil(m / tile_m), problem.tiles_along_n(tile_n)
    a_trims = is_trimmed(machine, not (problem.is_m_major or problem.is_convolution), problem.pitches[0])
    b_trims = is_trimmed(machine, problem.has_one_b and not problem.is_n_major, problem.pitches[1])
    rows = _missing_rows(m, tile_m, a_trims) * across + _missing_rows(n, tile_n, b_trims) * problem.gemms * down
    missing = rows * k + down * across * (tile_m + tile_n * problem.gemms) * (-k % schedule.tile_k)
    lines = batches * missing * problem.element_bytes / LINE_BYTES * machine.has(Feature.TMA)
    return _slowest(traffic / (machine.rates.dram_bytes * DRAM_USE), lines / MISSING_LINES) / machine.sms


def _presplit_cycles(problem: GemmProblem, machine: Machine, schedule: Any) -> Any:
    batches, m, n, k = problem.sizes
    moved = batches * np.where(schedule.transposed, m, n) * k * PRESPLIT_BYTES
    return schedule.presplit * (LAUNCH_CYCLES + moved / (machine.rates.dram_bytes * machine.sms))


def cycles(problem: GemmProblem, machine: Machine, schedules: Sequence[GemmSchedule]) -> Numbers:
    """By schedule, and by the problem's sizes. A schedule for one wave takes forever where there would be more."""
    (batches, m, n, k), schedule, rates = problem.sizes, columns_of(schedules), machine.rates
    tile_m, width, split = schedule.tile_m, schedule.tile_n * problem.gemms, schedule.split
    tiles = batches * np.ceil(m / tile_m) * problem.tiles_along_n(schedule.tile_n)
    sms = machine.sms * np.array([[CLUSTER_USE[each.split]] for each in schedules])
    # Blocks that share an SM are its slots. If they do no arithmetic, they are priced as ping-pong consumers instead.
    room = np.array([[resident_blocks(problem, machine, x)] for x in schedules]) if problem.does_arithmetic else 1
    sharing = np.minimum(np.ceil(tiles * split / sms), np.where(schedule.one_wave, schedule.blocks, room))
    if not problem.does_arithmetic:  # A dependent launch pairs up the blocks that can be, even if SMs are left idle.
        sharing = np.maximum(sharing, schedule.blocks)
    slots = np.maximum(sms * sharing // split, 1)
    waves = np.ceil(tiles / slots)

    # A kernel for many waves leaves shared memory to a second consumer or to further blocks, even if there is one wave.
    shared = np.array([[ping_pong_stages(problem, machine, each)] for each in schedules])
    step_bytes = tile_m * schedule.tile_k * problem.element_bytes + width * weight_bytes(problem, schedule.tile_k)
    is_small = 3 * ASKED_STAGES * step_bytes < machine.shared_bytes
    spared = np.where(is_small, ASKED_STAGES, np.where(shared > 0, shared, schedule.stages))
    stages = np.where((waves > 1) | (schedule.one_wave > 0), schedule.stages, np.minimum(schedule.stages, spared))
    split_l2 = SPLIT_WINDOW_L2 if problem.is_convolution else SPLIT_L2
    l2_bytes = rates.l2_bytes * machine.sms * np.where(split > 1, split_l2, SHARED_L2)
    loading = np.minimum(tiles, slots)
    from_l2 = (
        np.where((split > 1) & (split <= 4), np.ceil(loading / GPCS) * GPCS, loading) * split * step_bytes / l2_bytes
    )
    step = _slowest(_step_cycles(problem, rates, schedule, stages, sharing), from_l2)
    run = problem.k_unit or k
    loop = np.ceil(k / run * np.ceil(run / schedule.tile_k) / split) * step
    finish = _finish_cycles(problem, schedule, np.array([[epilogue_shares(problem, each)] for each in schedules]))

    work = waves * (loop + finish) + (waves - 1) * (WINDOW_WAVE_CYCLES if problem.is_convolution else WAVE_CYCLES)
    lap = np.maximum(loop, finish) + PING_PONG_EXPOSURE * np.minimum(loop, finish)
    work = np.where((waves > 1) & (shared > 0), (waves - 1) * lap + loop + finish, work)
    if not problem.exact:
        energy = FETCH_ENERGY * np.maximum(1 / tile_m + 1 / width - 3 / 256, 0)
        work *= 1 + energy * (batches * m * n * problem.gemms * k > LONG_GEMM)
    persistence = np.where(waves == 1, *PERSISTENCE) + LATE_MATRIX_CYCLES * (problem.staged_bytes > 0)
    work += persistence * (schedule.one_wave == 0)
    memory = _memory_cycles(problem, machine, schedule)
    total = START_CYCLES + overlapped(work, memory)
    total += _presplit_cycles(problem, machine, schedule) if problem.exact else 0
    return np.where((schedule.one_wave > 0) & (waves > 1), np.inf, total)
