"""Answers questions about an SM's registers, shared memory and threads.

The planner asks them of a kernel that it has, and the library's cost models of one that they might write.
"""

import math

from tilewright.backends.cuda.chips import KIB, Chip, Feature
from tilewright.ir.program import WARP, WARPGROUP

MOST_STAGES = 6
SPARE_REGISTERS = 28  # What a thread needs for addresses and temporaries, besides its GEMMs' fragments.
EPILOGUE_REGISTERS = 12  # What it needs on top of those before a register cap is safe from spills.
SUBTILE_ROWS = 16
LONGEST_SIDE = 256  # Of a TMA box.
SUM_VECTOR = 4  # Split-K's partial sums travel 16 bytes at a time.
MOST_GATHERED_BYTES = 48 * KIB
BARRIER_BYTES = 256  # Room for the mbarriers of a GEMM's pipelines.

# Registers of the producer and of each consumer after `setmaxnreg`, by the number of consumer threads.
_REGISTER_SHARES = {256: (24, 240), 384: (32, 160), 512: (24, 112)}
_GATHERING_SHARES = {256: (40, 232)}  # A producer that gathers rows holds their indices.


def register_limit(threads: int, blocks: int = 1) -> int:
    """The most registers that a thread may have. Each of an SM's four partitions has 512 a lane, for every 4th warp."""
    return min(255, 512 // math.ceil(math.ceil(threads / WARP) * blocks / 4) // 8 * 8)


def register_shares(chip: Chip, consumer_threads: int, gathers: bool = False) -> tuple[int, int] | None:
    """The registers of a producer thread and of a consumer thread, if `setmaxnreg` can move some to the consumers."""
    shares = _REGISTER_SHARES | (_GATHERING_SHARES if gathers else {})
    return shares.get(consumer_threads) if chip.has(Feature.SETMAXNREG) else None


def consumer_register_limit(chip: Chip, consumer_threads: int) -> int:
    """The most registers of a consumer, in a block that has its SM to itself. With TMA it has a producer."""
    shares = register_shares(chip, consumer_threads)
    return shares[1] if shares else register_limit(consumer_threads + WARP * chip.has(Feature.TMA))


def wgmma_registers(n: int, a_in_registers: bool = False) -> int:
    """What ptxas demands for one wgmma. A thread needs that many at launch, whatever `setmaxnreg` adds later."""
    return n // 2 + 26 + 4 * a_in_registers


def blocks_by_shared_memory(chip: Chip, shared_bytes: int) -> int:
    """How many such blocks an SM has the shared memory for. The system reserves 1 KiB for each."""
    return (chip.shared_bytes + KIB) // (shared_bytes + KIB)


def stages_that_fit(chip: Chip, stage_bytes: int, other_bytes: int, blocks: int = 1) -> int:
    """How deep a pipeline can be beside a block's other buffers, if an SM is to hold that many blocks."""
    room = (chip.shared_bytes + KIB) // blocks - KIB - BARRIER_BYTES - other_bytes
    return min(room // stage_bytes, MOST_STAGES)


def subtile_widths(columns: int, element_bytes: int) -> list[int]:
    """For a warp's epilogue subtiles: the swizzled widths that divide its columns, widest first, or else all."""
    swizzled = [span // element_bytes for span in (128, 64, 32) if columns * element_bytes % span == 0]
    return swizzled or [columns] * (columns * element_bytes % 16 == 0 and columns <= LONGEST_SIDE)


def subtile_count(warps: int, elements: int, width: int) -> int:
    """Each warp fills one subtile while TMA reads another, if its share of a tile of so many `elements` has two."""
    return min(2 * warps, elements // (SUBTILE_ROWS * width))


def cluster_scratch(ranks: int, threads: int, registers: int) -> tuple[int, ...]:
    """The elements of the buffers through which split-K adds an accumulator: of the parts, and of any totals.

    There are no totals if the first block adds all the parts itself. That saves a barrier, but it receives more.
    """
    vectors, row = math.ceil(registers / SUM_VECTOR), threads * SUM_VECTOR
    gathered = (ranks - 1) * vectors * row
    if ranks == 2 or 4 * gathered <= MOST_GATHERED_BYTES:
        return (gathered,)
    return (math.ceil(vectors / ranks) * ranks * row,) * 2


def most_scratch_bytes(ranks: int, threads: int, elements: int) -> int:
    """What split-K may need for an accumulator whose layout is not yet known. A loop is split only if that fits."""
    return 4 * (2 * elements + ranks * threads * SUM_VECTOR)


def resident_blocks(chip: Chip, consumer_threads: int, registers: int, shared_bytes: int) -> int:
    """How many blocks, each with a producer warp, fit on an SM at once. One alone can always spill its registers."""
    threads = consumer_threads + WARP
    by_registers = max(512 // registers * 4 // math.ceil(threads / WARP), 1)
    return min(blocks_by_shared_memory(chip, shared_bytes), by_registers, max(chip.threads_per_sm // threads, 1))


def can_ping_pong(chip: Chip, threads: int, fragment_registers: int, launch_registers: int) -> bool:
    """Whether a block has the registers for two consumers of `threads` each. See `wgmma_registers` for the last."""
    shares = register_shares(chip, 2 * threads)
    return (
        chip.has(Feature.TMA | Feature.WGMMA)
        and shares is not None
        and fragment_registers + SPARE_REGISTERS + EPILOGUE_REGISTERS <= shares[1]
        and launch_registers <= register_limit(2 * threads + WARPGROUP)
    )
