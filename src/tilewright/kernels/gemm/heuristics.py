"""Lists the schedules that fit a dense GEMM, and picks among them by the cost model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np

from tilewright.backends.cuda.chips import Feature
from tilewright.backends.cuda.mma import bf16x6
from tilewright.ir.size import ceil_div, hint, round_up, upper_bound
from tilewright.kernels.core.device import Machine, power_of_two
from tilewright.kernels.core.schedules import Schedules, by_class, cases
from tilewright.kernels.core.selection import Grid, Numbers, Scale, columns_of, keyed
from tilewright.kernels.gemm.accuracy import is_as_accurate_as_cublas
from tilewright.kernels.gemm.cost_model import CLUSTER_USE, LAUNCH_CYCLES, cycles
from tilewright.kernels.gemm.schedule import (
    ROUND_K,
    SCALED_BLOCK,
    GemmProblem,
    GemmSchedule,
    has_room_to_split,
    resident_blocks,
    stages_that_fit,
    uses_wgmma,
)

DEEP_GEMM, LARGE_TILE = 2048, 128 * 256
LARGEST_SPLIT_TILE = 128 * 192
LARGEST_PACKED_STEP = 128 * 128  # Elements of A.
LARGEST_TRANSPOSED_M = 1024  # Beyond it, the widths of plain tiles fill the SMs well enough.
ROW_CYCLES = {128: 3.5, 64: 2.1, 32: 2.0}  # For TMA to fetch a row of so many bytes, with every SM at work.
LEAST_STREAMED = 2**20  # The elements of weights whose way from DRAM sets a short GEMM's time.
CACHED_BYTES = 14 << 20  # What Hopper's L2 keeps of one operand, while the other and the result stream through it.
LEAST_STEPS = 2  # For each block that shares a tile's K.

BATCHES, ROWS = Scale(1, 4, (1, 1024), 2**12), Scale(64, 128, (64, 2**16), 2**20)
WIDTH = Scale(64, 4, (32, 2**13), 2**16)  # For N and K.


def tile_k_for(channels: int, element_bytes: int) -> int:
    """The step that TMA fetches each pixel's channels fastest in, padding included."""
    return min(ROW_CYCLES, key=lambda row: ceil_div(channels * element_bytes, row) * ROW_CYCLES[row]) // element_bytes


def _tile_ks(problem: GemmProblem, machine: Machine, tile: GemmSchedule) -> list[int]:
    """128 bytes, unless K is less, or that would pad a convolution's channels by more than shorter steps cost.

    Small tiles may also take several times that, since their steps are short.
    """
    full, rows = 128 // problem.element_bytes, tile.tile_m + tile.tile_n * problem.gemms
    if tile.presplit:
        return [bf16x6.CHUNK]
    if problem.promotes:
        return [SCALED_BLOCK]
    if problem.code_bits:
        deep = [each for each in (2 * ROUND_K, 4 * ROUND_K) if tile.tile_m * each <= LARGEST_PACKED_STEP]
        return [ROUND_K] * (problem.exact or len(deep) < 2) + deep * (not problem.exact)
    if problem.is_convolution:
        exact = [each for each in (64, 32) if problem.k_unit % each == 0] or [bf16x6.K_UNIT]
        return exact if problem.exact else [tile_k_for(problem.k_unit, problem.element_bytes)]
    usual = max(min(full, power_of_two(problem.k)), full // 2 if problem.exact else full // 4)
    if problem.is_n_major and tile.transposed and tile.tile_n > full:
        return [usual]  # A row of B then lies in several boxes, which deeper steps would fetch further apart in time.
    most_rows = {2: 256, 4: 48} if problem.exact else {2: 160, 4: 96} if uses_wgmma(problem, machine) else {}
    return [
        usual,
        *(times * full for times, most in most_rows.items() if rows <= most and problem.k > times * full // 2),
    ]


def _even_shares(extent: int, unit: int, most: int) -> set[int]:
    """For each number of tiles that can cover `extent`, the least size that does."""
    return {round_up(ceil_div(extent, ceil_div(extent, size)), unit) for size in range(unit, most + 1, unit)}


def _wgmma_tiles(least: GemmProblem, problem: GemmProblem, machine: Machine) -> Iterator[GemmSchedule]:
    """Waves are fullest if a tile's width can be any multiple of 8, and so can its height if it is transposed.

    Only one shape gets all those, since a closed set could keep few of them.
    """
    is_free = problem.is_plain and problem.stores_boxes and least == problem
    unit = 32 if problem.is_n_major or problem.gemms == 1 else 16
    widths = {*(width for width in (8, 16) if width >= problem.n or width == unit), *range(32, 257, unit)}
    if is_free and not problem.is_n_major:
        widths |= _even_shares(problem.n, 8, 256) - {8}
    heights = [(64, 128, 256), (128, 128, 192), (128, 256, 256), (192, 384, 192), (256, 256, 128)]
    for (tile_m, threads, most), tile_n in product(heights, sorted(widths)):
        if tile_n * problem.gemms <= most:
            yield GemmSchedule(tile_m, tile_n, 0, threads, joined=problem.gemms > 1 and not problem.is_n_major)
    short = {max(power_of_two(m), 8) for m in range(least.m, min(problem.m, 32) + 1)}
    if is_free and not (problem.is_m_major or problem.is_n_major) and problem.m <= min(problem.n, LARGEST_TRANSPOSED_M):
        short |= _even_shares(problem.m, 8, 192)
    for tile_m, tile_n in product(sorted(short), (64, 128)) if problem.element_bytes == 2 else ():
        yield GemmSchedule(tile_m, tile_n, 0, 2 * tile_n if tile_m > 32 else 128, transposed=True)
    # The width of an N-major B comes in whole boxes, so only a transposed tile can fit such a result to the SMs.
    if is_free and problem.is_n_major and not problem.is_m_major and problem.element_bytes == 2:
        for tile_n, most in ((128, 256), (192, 192)):
            if down := machine.sms // (problem.batches * ceil_div(problem.n, tile_n)):
                tile_m = round_up(ceil_div(problem.m, down), 8)
                yield from [GemmSchedule(tile_m, tile_n, 0, 2 * tile_n, transposed=True)] * (128 < tile_m <= most)


def _split_tiles(least: GemmProblem, problem: GemmProblem, machine: Machine) -> Iterator[GemmSchedule]:
    if machine.has(Feature.WGMMA):
        widths = (8, 16, 32, 64, 96, 128) if problem.n <= 8 else (16, 32, 64, 96, 128)
        yield from (GemmSchedule(tile_m, tile_n, 0, 2 * tile_m) for tile_m, tile_n in product((64, 128), widths))
        for tile_m, tile_n in product((16, 32), (64, 128)):
            yield from [GemmSchedule(tile_m, tile_n, 0, 2 * tile_n, transposed=True)] * (least.m <= 4 * tile_m)
    else:
        shapes = [(64, 16, 128), (64, 32, 128), (64, 64, 128), (128, 64, 256)]
        yield from (GemmSchedule(tile_m, tile_n, 0, threads) for tile_m, tile_n, threads in shapes)


def _exact_tiles(least: GemmProblem, problem: GemmProblem, machine: Machine) -> Iterator[GemmSchedule]:
    """BF16x6 keeps two accumulators, or three if it is fine. FMAs serve the shapes and chips that it does not suit."""
    by_fma = [(4, 32, 32), (8, 16, 32), (8, 32, 64), (16, 32, 64), (16, 32, 128), (16, 64, 128), (32, 64, 128)]
    by_fma = [each for each in by_fma if least.m <= 4 * each[0] or least.n <= each[1]]
    if not (bf16x6.pays(machine.chip) and problem.is_convolution):
        by_fma += [(32, 32, 128), (64, 32, 128), (64, 64, 128), (128, 64, 128), (128, 128, 256)]
    yield from (GemmSchedule(tile_m, tile_n, 0, threads, fma=True) for tile_m, tile_n, threads in by_fma)
    if not bf16x6.pays(machine.chip):
        return
    for tile in _split_tiles(least, problem, machine):
        yield tile
        if tile.tile_m * tile.tile_n * problem.gemms <= 32 * tile.threads and not problem.is_convolution:
            yield replace(tile, fine=True)
    if machine.has(Feature.WGMMA) and problem.is_plain and problem.has_one_mainloop and not problem.converted_bytes:
        for wide, (tall, threads) in product((64, 96, 128), ((64, 128), (128, 256))):
            yield GemmSchedule(tall, wide, 0, threads, presplit=True)
            yield GemmSchedule(wide, tall, 0, threads, transposed=True, presplit=True)


def _packed_tiles(least: GemmProblem, problem: GemmProblem, machine: Machine) -> Iterator[GemmSchedule]:
    """A thread widens the same weights however tall its tile is, so a tile takes as much of M as it can."""
    is_roomy = machine.has(Feature.WGMMA) and not problem.exact
    heights = _even_shares(problem.m, 8, 256) if least.m == problem.m <= 1024 else {32, 64, 96, 128, 192, 256}
    for tile_m, (tile_n, threads) in product(sorted({32, *heights}), ((64, 128), (128, 128), (128, 256), (256, 256))):
        fits = tile_m * tile_n * problem.gemms <= (128 if is_roomy else 64) * threads
        if fits and tile_m >= min(problem.m, 32) and (is_roomy or tile_n < threads):
            yield GemmSchedule(tile_m, tile_n, 0, threads, transposed=True)


def _fp8_tiles(problem: GemmProblem, machine: Machine) -> Iterator[GemmSchedule]:
    """A width of 224 would straddle so many blocks of B that their scales would crowd the registers."""
    shapes = [*product((64, 128), (32, 64, 96, 128, 192, 256)), *[(128, 224)] * (not problem.scale_bytes)]
    for tile_m, tile_n in shapes:
        if tile_n * problem.gemms <= (256 if machine.has(Feature.WGMMA) else 128):
            yield GemmSchedule(tile_m, tile_n, 0, 2 * tile_m)


def _tiles(least: GemmProblem, problem: GemmProblem, machine: Machine) -> Iterator[GemmSchedule]:
    """Each has only a tile and its threads. The accumulators must leave a thread registers for the epilogue."""
    if problem.code_bits:
        yield from _packed_tiles(least, problem, machine)
    elif problem.promotes:
        yield from _fp8_tiles(problem, machine)
    elif problem.exact or problem.element_bytes == 8:
        shapes = [(16, 16, 64), (16, 32, 128), (32, 32, 128), (64, 64, 128), (128, 64, 256), (128, 128, 256)]
        found = (
            _exact_tiles(least, problem, machine) if problem.exact else (GemmSchedule(m, n, 0, t) for m, n, t in shapes)
        )
        yield from (each for each in found if each.tile_m * each.tile_n * problem.gemms <= 64 * each.threads)
    elif machine.has(Feature.WGMMA):
        yield from _wgmma_tiles(least, problem, machine)
    else:
        for tile_m, tile_n in product((16, 32, 64, 128), (16, 32, 64, 128, 256)):
            area = tile_m * tile_n * problem.gemms
            if area <= 128 * 256:
                yield GemmSchedule(tile_m, tile_n, 0, 256 if area > 128 * 64 else 128)


def _in_one_wave(
    least: GemmProblem, problem: GemmProblem, machine: Machine, tile: GemmSchedule
) -> Iterator[GemmSchedule]:
    """The ways to run all tiles at once. Split-K may put two blocks on an SM, so that its clusters fill all of them."""
    row, across = least.batches * least.tiles_along_n(tile.tile_n), problem.tiles_along_n(tile.tile_n)
    fewest, down = row * ceil_div(least.m, tile.tile_m), ceil_div(problem.m, tile.tile_m)
    may_split = (
        machine.has(Feature.CLUSTERS)
        and problem.aligned
        and problem.has_one_mainloop
        and not (tile.presplit or problem.row_length)
        and not (problem.converted_bytes or problem.is_grouped or problem.element_bytes == 8)
        and tile.tile_m * tile.tile_n * problem.gemms <= LARGEST_SPLIT_TILE
    )
    splits = [
        each for each in CLUSTER_USE if each == 1 or (may_split and problem.k >= LEAST_STEPS * tile.tile_k * each)
    ]
    for split, blocks in product(splits, (1, 2)):
        slots, most = int(machine.sms * CLUSTER_USE[split]) * blocks // split, problem.batches * down * across
        is_crowded = split > 1 and most > slots // 2 and (problem.does_arithmetic or split > 2)
        leaves_sms_idle = split > 1 and 4 * most <= slots and 2 * split in splits
        if fewest > slots or (blocks > 1 and not is_crowded) or leaves_sms_idle:
            continue
        group = _raster_group(min(down, slots // row), across)
        # A tall weight gradient in narrow boxes is a quarter slower on an H200 in rows, or in one group.
        if problem.is_m_major and tile.tile_n % 64 and down > 8 >= across > 4:
            group = 4
        found = replace(tile, split=split, raster_group=group, one_wave=True, blocks=blocks)
        if (stages := stages_that_fit(problem, machine, found)) >= 2:
            found = replace(found, stages=stages)
            fits = blocks == 1 or resident_blocks(problem, machine, found) >= blocks
            yield from [found] * (fits and (split == 1 or has_room_to_split(problem, machine, found)))


def _is_hopeless(problem: GemmProblem, machine: Machine, tile: GemmSchedule, fewest: int) -> bool:
    """Whether a tile cannot win, if there are at least the `fewest` of them. Leaving those out saves planning time."""
    tile_m, tile_n, width = tile.tile_m, tile.tile_n, tile.tile_n * problem.gemms
    # An epilogue that pairs columns stages them, which spills beside many accumulators unless threads are many too.
    spills = problem.n_unit and not tile.transposed and tile_m * width > 96 * tile.threads and tile.threads < 2 * tile_m
    # So does one that loads operands, and has more to store than a plain result.
    spills = spills or (
        problem.operands and problem.output_bytes > 2 * problem.gemms and tile_m * width > 128 * tile.threads
    )
    overhangs = tile_m - 64 >= problem.m or (tile_n - 64 >= problem.n and not tile.transposed)
    is_small = tile_m * width < 64 * 64 and tile_m < problem.m and tile_n < problem.n
    # In fp8, an epilogue of rows takes as long as the mainloop, and four narrow warpgroups ping-pong worse than two.
    is_plain_fp8 = problem.is_plain and problem.element_bytes == 1 and not problem.promotes
    is_crowded = is_plain_fp8 and problem.row_length and (tile_m, tile_n, tile.threads) == (128, 128, 256)
    # Threads load an M-major A in TF32, which only a second warpgroup's wgmma can hide.
    is_exposed = problem.is_tf32 and problem.is_m_major and machine.has(Feature.WGMMA) and tile.threads == 128
    are_too_many = fewest > machine.sms if is_exposed else is_small and fewest > 4 * machine.sms and problem.gemms == 1
    return bool(spills or overhangs or is_crowded or are_too_many)


def _candidates(least: GemmProblem, problem: GemmProblem, machine: Machine) -> Iterator[GemmSchedule]:
    """The schedules that fit, for sizes from those of `least` to those of `problem`."""
    for tile in _tiles(least, problem, machine):
        tile_m, tile_n = tile.tile_m, tile.tile_n
        down, across = ceil_div(problem.m, tile_m), problem.tiles_along_n(tile_n)
        fewest = least.batches * least.tiles_along_n(tile_n) * ceil_div(least.m, tile_m)
        cuts_rows = problem.row_length and (tile.transposed or tile_n % problem.row_length)
        if cuts_rows or _is_hopeless(problem, machine, tile, fewest):
            continue
        for tile_k in _tile_ks(problem, machine, tile):
            # Rows that end within a cache line are stored slowly, which only a single wave or a small N can afford.
            is_even = tile.transposed or tile_n * problem.gemms % 32 == 0 or tile_n == 16 or across <= 4
            if is_even and problem.batches * down * across > machine.sms:
                group = _tall_raster_group(problem, machine, tile) or _raster_group(down, across)
                staged = problem.staged_bytes > 0 and (least == problem or not _is_deep(problem, tile_n))
                found = replace(tile, tile_k=tile_k, raster_group=group, stages_matrix=staged)
                if (stages := stages_that_fit(problem, machine, found)) >= 2:
                    # Threads that do arithmetic gain more from another block on their SM than from a third stage.
                    yield replace(found, stages=2 if problem.exact and not tile.fma else stages)
            if fewest <= machine.sms:
                tile = replace(tile, tile_k=tile_k, stages_matrix=problem.staged_bytes > 0)
                yield from _in_one_wave(least, problem, machine, tile)


def _suited_cycles(problem: GemmProblem, machine: Machine, schedules: Sequence[GemmSchedule]) -> Numbers:
    """A schedule that is not meant for the sizes takes forever. A table cannot follow the waves of short tiles."""
    schedule = columns_of(schedules)
    suits = (schedule.split == 1) | (problem.k >= LEAST_STEPS * schedule.tile_k * schedule.split)
    if problem.exact and not (problem.is_convolution or problem.code_bits):
        suits = suits & ((schedule.fma > 0) | is_as_accurate_as_cublas(problem, schedule))
    if (np.ndim(problem.m) or not machine.has(Feature.WGMMA)) and not problem.code_bits:
        is_tall = suits & ((schedule.tile_m >= ROWS.step) | (problem.m <= 4 * schedule.tile_m))
        suits = np.where(is_tall.any(0), is_tall, suits)
    return np.where(suits, cycles(problem, machine, schedules), np.inf)


def _raster_group(down: int, across: int) -> int:
    """A single rasterisation group reads B only once."""
    return 0 if min(down, across) <= 8 else 16 if down <= 16 else 8


def _tall_raster_group(problem: GemmProblem, machine: Machine, tile: GemmSchedule) -> int:
    """Each group reads B again, from DRAM if it is large. So a group takes all the rows of A that can stay in L2."""
    down, row = ceil_div(problem.m, tile.tile_m), problem.k * problem.element_bytes
    most = CACHED_BYTES // (tile.tile_m * row)
    is_streamed = problem.n * problem.gemms * row > CACHED_BYTES and not (problem.code_bits or problem.exact)
    if not (is_streamed and machine.has(Feature.WGMMA) and down > 16 and most > 8):
        return 0
    return int(ceil_div(down, ceil_div(down, most)))


def _is_deep(problem: GemmProblem, tile_n: int) -> bool:
    """Whether shared memory is better spent on stages than on the epilogue's loads, given tiles for every SM."""
    return bool(problem.k >= DEEP_GEMM and tile_n * problem.gemms >= 192)


@lru_cache(maxsize=4096)
def _best(family: GemmProblem, grid: Grid, machine: Machine) -> tuple[Sequence[Schedules[GemmSchedule]], Numbers]:
    """See `Grid.best`. For one shape, the epilogue's matrix is not staged if the best tile without it `_is_deep`."""
    problem = family.at(*grid.samples)
    is_large = not grid.axes and problem.k >= DEEP_GEMM and problem.m * problem.n >= LARGE_TILE * machine.sms
    is_light = problem.output_bytes <= max(problem.element_bytes, 2) * problem.gemms or problem.row_length
    if is_large and problem.staged_bytes and is_light:
        unstaged = _best(replace(family, staged_bytes=0), grid, machine)
        if _is_deep(problem, cases(unstaged[0][0])[0].tile_n):
            return unstaged
    least, most = (family.at(*(int(end(each)) for each in problem.sizes)) for end in (np.min, np.max))
    candidates = list(_candidates(least, most, machine))
    return grid.best(candidates, lambda schedules, *sizes: _suited_cycles(family.at(*sizes), machine, schedules))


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
        if problem.code_bits or problem.promotes:
            return GemmSchedule(tile_m, 64, SCALED_BLOCK, stages=0, transposed=problem.code_bits > 0)
        return GemmSchedule(tile_m, tile_n, power_of_two(tile_k), stages=0)

    return [by_class(problem.m, (96,), of_class)]


def short_schedule(problem: GemmProblem, machine: Machine, m: int) -> GemmSchedule | None:
    """For one weight and an M of at most `m`, up to 64. With a tile for every SM, the skinny kernel is better.

    Amid other launches, weights stream fastest through as many blocks as have an SM each, in deep steps. Timings of
    chains of such GEMMs rank those few tiles better than the cost model does, which prices a launch on its own.
    """
    if ceil_div(problem.n, 64) > machine.sms:
        return None
    problem = replace(problem.at(1, m, problem.n, problem.k), stores_boxes=False)
    ranked = [each for closed_set in gemm_schedules(problem, machine) for each in cases(closed_set)]
    tiles = {(max(power_of_two(m), 8), 64, 256, True)} if m <= 32 else {(64, 32, 256, False), (64, 64, 128, False)}
    alone = (each for each in ranked if each.one_wave and each.blocks == 1 and each.split in (1, 2, 4))
    streaming = [each for each in alone if (each.tile_m, each.tile_n, each.tile_k, each.transposed) in tiles]
    if not streaming or problem.n * problem.k < LEAST_STREAMED:
        return ranked[0]
    best = max(streaming, key=lambda each: (ceil_div(problem.n, each.tile_n) * each.split, each.split == 2))
    return replace(best, streams=True)


def pays_to_group(grouped: GemmProblem, parts: Sequence[GemmProblem], machine: Machine) -> bool:
    """Whether one launch beats one for each of its segments, at most sizes."""
    if machine.is_cpu:
        return True
    together, *apart = (_best(each.at(0, 0, 0, 0), _grid(each), machine)[1] for each in (grouped, *parts))
    return bool(np.log(together / (sum(apart) + LAUNCH_CYCLES * (len(parts) - 1))).mean() <= 0)
