"""A dense GEMM as its heuristics see it, a schedule for it, and what that needs of an SM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.backends.cuda import resources
from tilewright.backends.cuda.chips import Feature
from tilewright.backends.cuda.mma import bf16x6
from tilewright.ir.program import WARP
from tilewright.ir.size import round_up
from tilewright.kernels.core.device import Machine
from tilewright.layouts.shared import SWIZZLE_ROWS

ASKED_STAGES = 3  # The tile compiler adds more only where no other block could use the shared memory.
LINE_BYTES, SECTOR_BYTES = 128, 32
LEAST_TRIMMED, SHORTEST_BOX = 16, 32  # Rows.
MOST_BOXES = 4
SHARE_COLUMNS = 16
MOST_PROMOTED = 192
ROUND_K = 64  # How much of K a thread widens packed weights for at a time.
SCALED_BLOCK = 128  # What shares a scale in fp8, and how much of K the tensor cores then sum at a time.


@dataclass(frozen=True)
class GemmProblem:
    """The cost model takes `batches`, `m`, `n` and `k` as numbers or as arrays.

    `k_unit` is a convolution's longest contiguous run along K, and `n_unit` along N, or 0 if there is no limit.

    A tile has `gemms` accumulators. The `segments` of a grouped GEMM are the shares of `n` that lie side by side, each
    with its own branch of the kernel. `operands` counts the epilogue's, and `instructions` are its
    own for each position of a tile.
    The byte counts are per element. `traffic` is what must be read and written for each of A, of B and of the result.
    `pitches` has what divides the distance between rows of A, and of the Bs, in bytes and up to a cache line.
    The epilogue `stores_boxes` if all it does is store aligned rows, which TMA can do for a tile of any width.
    It does so many `column_reductions`, along M. If it `needs_whole_tile`, blocks cannot share its columns.
    `share` is as in `Arguments`, and `row_length` as in `Epilogue`.
    Packed weights have codes of `code_bits`, and stream `scale_bytes` with each. One that `promotes` has the mainloop
    of `scaled.py`, and `scale_bytes` if its Bs have scales.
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
    pitches: tuple[int, int] = (LINE_BYTES, LINE_BYTES)
    is_m_major: bool = False
    stores_boxes: bool = True
    has_one_mainloop: bool = True
    row_length: int = 0
    code_bits: int = 0
    scale_bytes: float = 0
    instructions: int = 0
    promotes: bool = False
    column_reductions: int = 0
    needs_whole_tile: bool = False

    @property
    def does_arithmetic(self) -> bool:
        """Whether the mainloop's threads do more than issue GEMMs."""
        return self.exact or self.promotes or self.code_bits > 0

    @property
    def is_tf32(self) -> bool:
        return self.element_bytes == 4 and not self.exact

    @property
    def is_grouped(self) -> bool:
        return len(self.segments) > 1

    @property
    def has_one_b(self) -> bool:
        return self.gemms == 1 and not (self.is_grouped or self.n_unit)

    @property
    def is_plain(self) -> bool:
        """Whether it is one matrix times one other."""
        return self.has_one_b and not self.is_convolution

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
    Tiles are rasterised in groups of `raster_group` rows, unless that is 0. `one_wave` expects all blocks to run at
    once, at most `blocks` on an SM. Exact float32 takes BF16x6, which may be `fine`, unless it is to use `fma`.
    With `presplit`, a launch before it splits the operand that wgmma reads from shared memory.
    If it `stages_matrix`, one of the epilogue's matrices goes through shared memory, as its vectors always do.
    One that is `swapped` is for the transposed problem. If it `transposes_b`, a launch before it makes each B K-major.
    One that `streams` reads each of its weights once, from DRAM.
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
    blocks: int = 1
    fma: bool = False
    presplit: bool = False
    fine: bool = False
    streams: bool = False
    swapped: bool = False
    transposes_b: bool = False


def uses_wgmma(problem: GemmProblem, machine: Machine) -> bool:
    return machine.has(Feature.WGMMA) and problem.element_bytes < 8


def is_trimmed(machine: Machine, is_k_major: bool, pitch: int) -> bool:
    """See `dense.Matrix`. Rows that straddle sectors gain more from multicast, which divides a box in its own way."""
    return machine.has(Feature.TMA) and is_k_major and pitch >= SECTOR_BYTES


def box_starts(extent: int | None, height: int) -> Sequence[int]:
    """Where a trimmed operand's tile is cut: after the rows that the last one needs, or evenly if `extent` varies."""
    if extent is None:
        return range(0, height, round_up(max(height // MOST_BOXES, SHORTEST_BOX), SWIZZLE_ROWS))
    rows = round_up(extent % height or height, SWIZZLE_ROWS)
    return (0, rows) if height - rows >= LEAST_TRIMMED and 2 * extent > height else (0,)


def accumulator_shape(problem: GemmProblem, schedule: GemmSchedule) -> tuple[int, int]:
    """The rows and columns of all the accumulators together, as the tensor cores have them."""
    width = schedule.tile_n * problem.gemms
    return (width, schedule.tile_m) if schedule.transposed else (schedule.tile_m, width)


def promoted_width(width: int) -> int:
    """How many of an fp8 tile's columns are multiplied at a time. Their product takes registers beside the totals."""
    return width if width <= MOST_PROMOTED else width // 2


def weight_bytes(problem: GemmProblem, tile_k: Any) -> Any:
    """What a step fetches for each column."""
    if not problem.code_bits:
        return tile_k * problem.element_bytes
    return tile_k * problem.code_bits / 8 + np.ceil(tile_k * problem.scale_bytes / 16) * 16


def epilogue_shares(problem: GemmProblem, schedule: GemmSchedule) -> int:
    """How many of a split's blocks run the epilogue, each on as many columns. The warps of `mma.sync` divide those."""
    if schedule.split == 1 or schedule.transposed or schedule.tile_n % SHARE_COLUMNS:
        return 1
    if (
        problem.gemms > 1
        or problem.needs_whole_tile
        or problem.does_arithmetic
        or (problem.is_tf32 and problem.is_n_major)
    ):
        return 1
    return max(n for n in range(1, schedule.split + 1) if schedule.tile_n // SHARE_COLUMNS % n == 0)


def staged_bytes(problem: GemmProblem, schedule: Any) -> Any:
    """For each position of a tile."""
    return problem.staged_bytes * schedule.stages_matrix


def _stage_bytes(problem: GemmProblem, schedule: GemmSchedule) -> int:
    tall, wide = accumulator_shape(problem, schedule)
    if problem.code_bits:
        return wide * schedule.tile_k * problem.element_bytes + tall * int(weight_bytes(problem, schedule.tile_k))
    if problem.promotes:
        return (tall + wide) * schedule.tile_k + 4 * tall
    rows = tall + wide + wide // 2 * schedule.presplit
    return rows * schedule.tile_k * (problem.element_bytes + problem.converted_bytes)


def _held_bytes(problem: GemmProblem, schedule: GemmSchedule) -> int:
    """What a consumer keeps in shared memory during its mainloop, besides the stages."""
    columns = schedule.tile_n // epilogue_shares(problem, schedule)
    operands = columns * (schedule.tile_m * staged_bytes(problem, schedule) + 8 * problem.operands)
    is_split = problem.exact and not (schedule.fma or schedule.presplit)
    return int(operands + is_split * bf16x6.shared_bytes(accumulator_shape(problem, schedule)[1], schedule.tile_k))


def _subtile_bytes(problem: GemmProblem, schedule: GemmSchedule) -> int:
    area, size = schedule.tile_m * schedule.tile_n, min(max(problem.output_bytes, 1), max(problem.element_bytes, 2))
    if schedule.transposed:
        return area * problem.output_bytes
    width = next(iter(resources.subtile_widths(schedule.tile_n, size)), schedule.tile_n)
    count = resources.subtile_count(schedule.threads // WARP, area, width)
    return count * resources.SUBTILE_ROWS * width * problem.output_bytes


def stages_that_fit(problem: GemmProblem, machine: Machine, schedule: GemmSchedule, consumers: int = 1) -> int:
    """A block with one tile stores it through the memory of its stages. A persistent one cannot."""
    subtiles = _subtile_bytes(problem, schedule) * (machine.has(Feature.TMA) and not schedule.one_wave)
    others = consumers * (_held_bytes(problem, schedule) + subtiles)
    return resources.stages_that_fit(machine.chip, _stage_bytes(problem, schedule), others, schedule.blocks)


def has_room_to_split(problem: GemmProblem, machine: Machine, schedule: GemmSchedule) -> bool:
    """Whether there is room for the partial sums, which reuse the stages where those are large enough."""
    widest = schedule.tile_m * schedule.tile_n * (problem.gemms if schedule.joined else 1)
    if resources.most_scratch_bytes(schedule.split, schedule.threads, widest) > machine.shared_bytes:
        return False
    registers = schedule.tile_m * schedule.tile_n * problem.gemms // schedule.threads
    sums = [4 * each for each in resources.cluster_scratch(schedule.split, schedule.threads, registers)]
    if (shares := epilogue_shares(problem, schedule)) > 1:
        sums = [4 * (schedule.split - 1) * schedule.threads * registers // shares]
    ring = min(schedule.stages, ASKED_STAGES) * _stage_bytes(problem, schedule)
    needed = ring if ring >= sum(sums) else max(ring, sums[0]) + sum(sums[1:])
    return resources.stages_that_fit(machine.chip, needed, _held_bytes(problem, schedule), schedule.blocks) > 0


def ping_pong_stages(problem: GemmProblem, machine: Machine, schedule: GemmSchedule) -> int:
    """The stages left if the tile compiler uses ping-pong consumers, or 0 if it will not."""
    if schedule.one_wave or problem.is_grouped or problem.does_arithmetic or not uses_wgmma(problem, machine):
        return 0
    accumulators = schedule.tile_m * schedule.tile_n * problem.gemms // schedule.threads
    at_launch = resources.wgmma_registers(schedule.tile_n * (problem.gemms if schedule.joined else 1))
    if not resources.can_ping_pong(machine.chip, schedule.threads, accumulators, at_launch):
        return 0
    stages = stages_that_fit(problem, machine, schedule, consumers=2)
    return stages * (stages >= ASKED_STAGES)


def resident_blocks(problem: GemmProblem, machine: Machine, schedule: GemmSchedule) -> int:
    """How many blocks an SM has room for, with the stages that they ask for."""
    (tall, wide), threads = accumulator_shape(problem, schedule), schedule.threads
    registers = tall * wide // threads * max(problem.element_bytes // 4, 1)
    if problem.exact and not schedule.fma:
        registers = bf16x6.registers(threads, tall, wide, min(schedule.tile_k, bf16x6.CHUNK), schedule.fine)
    registers += schedule.tile_n * ROUND_K // threads if problem.code_bits else 0
    registers += tall * promoted_width(wide) // threads if problem.promotes else 0
    registers += resources.SPARE_REGISTERS + resources.EPILOGUE_REGISTERS
    shared = min(schedule.stages, ASKED_STAGES) * _stage_bytes(problem, schedule) + _held_bytes(problem, schedule)
    shared += _subtile_bytes(problem, schedule) * (not schedule.one_wave) + resources.BARRIER_BYTES
    return max(resources.resident_blocks(machine.chip, threads, -(-registers // 8) * 8, shared), 1)
