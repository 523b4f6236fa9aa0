"""Picks the tiles of an experts' GEMM."""

from dataclasses import dataclass

from tilewright.backends.cuda.chips import Feature
from tilewright.ir.size import Size, ceil_div, lookup, proves, round_up
from tilewright.kernels.core.device import Machine

STREAMED = 1  # The height at which each row is a tile of its own, and needs no routing.
HEIGHTS = (STREAMED, 16, 64, 128)
WGMMA_M, WGMMA_N = 64, 8
LINE_BYTES = 128
PACKED_BLOCKS = 4


@dataclass(frozen=True)
class ExpertSchedule:
    """A tile has `height` slots, and `tile_n` columns for each accumulator. `blocks` of them share an SM.

    One that is `transposed` makes the weight wgmma's first operand, whose M is 64, and the slots its N.
    """

    height: int
    tile_n: int
    tile_k: int
    threads: int
    stages: int
    blocks: int = 1
    transposed: bool = False
    persistent: bool = False
    split: int = 1

    @property
    def tile_m(self) -> int:
        return max(self.height, WGMMA_N) if self.transposed else self.height


@dataclass(frozen=True)
class ExpertProblem:
    """Each of the `parts` accumulators has `n` columns. There are about `tiles` rows of tiles.

    Packed weights have `code_bits`, and others 0.
    """

    n: int
    k: int
    parts: int
    element_bytes: int
    code_bits: int
    is_k_major: bool
    tiles: int


def tile_height(rows: Size, experts: int, element_bytes: int, machine: Machine) -> Size:
    """Streaming reads an expert again for each row that chose it, which is rare while rows are few.

    Otherwise a tile should hold all of a typical expert's rows, so that its weight is read once.
    """
    if proves(rows <= max(experts // 4, WGMMA_N)):
        return STREAMED
    if machine.is_cpu or element_bytes > 2:
        return lookup(rows, (8 * experts,), HEIGHTS[1:3])
    return lookup(rows, (8 * experts, 40 * experts), HEIGHTS[1:])


def expert_schedules(problem: ExpertProblem, height: int, machine: Machine) -> list[ExpertSchedule]:
    """Best first."""
    parts, line = problem.parts, LINE_BYTES // problem.element_bytes
    if problem.code_bits:
        return [_packed_schedule(problem, height, machine)]
    if machine.is_cpu:
        return [ExpertSchedule(height, 64, min(problem.k, 128), 128, 0)]
    is_hopper = machine.has(Feature.TMA | Feature.WGMMA)
    if problem.element_bytes > 2:
        return [ExpertSchedule(height, WGMMA_M, line, 128, 2, transposed=height < WGMMA_M)]
    if height < WGMMA_M:
        # Runs of two cache lines stream 6% faster, but a lone token's few tiles gain more from deeper pipelines.
        is_long = parts == 1 or (problem.is_k_major and height != STREAMED and is_hopper)
        tile_k = min(line * (1 + is_long), round_up(problem.k, line))
        return [ExpertSchedule(height, WGMMA_M, tile_k, 128, 3, blocks=2 if is_hopper else 1, transposed=True)]
    if height == WGMMA_M:
        return [ExpertSchedule(height, 128 // parts, line, 128, 4, blocks=2 if is_hopper else 1)]
    if not is_hopper:
        return [ExpertSchedule(height, 128 // parts, line, 256, 3)]
    # A ragged tile costs more than its share, since TMA fills slowly past a weight's end.
    ragged = round_up(ceil_div(problem.n, ceil_div(problem.n, 256 // parts)), 64)
    tile_n = next((each // parts for each in (256, 192) if problem.n % (each // parts) == 0), ragged)
    return [ExpertSchedule(height, tile_n, line, 256, 4, persistent=True)]


def _packed_schedule(problem: ExpertProblem, height: int, machine: Machine) -> ExpertSchedule:
    """Short tiles are bound by the latency of dequantising, which only many warps hide. So a few of them split K."""
    is_hopper = machine.has(Feature.TMA | Feature.WGMMA)
    if machine.is_cpu or problem.element_bytes > 2:
        return ExpertSchedule(height, WGMMA_M, 64, 128, 0 if machine.is_cpu else 2, transposed=True)
    if height < WGMMA_M:
        tile_k, tiles = 8 * LINE_BYTES // problem.code_bits, problem.tiles * ceil_div(problem.n, WGMMA_M)
        most = min(PACKED_BLOCKS * machine.sms // tiles, problem.k // (2 * tile_k), 4) if height == STREAMED else 1
        blocks = PACKED_BLOCKS if is_hopper else 1
        return ExpertSchedule(height, WGMMA_M, tile_k, 128, 2, blocks, transposed=True, split=max(most, 1))
    if not is_hopper:
        return ExpertSchedule(height, WGMMA_M, 64, 128, 3, transposed=True)
    return ExpertSchedule(height, 2 * WGMMA_M, 64, 256, 3, transposed=True, persistent=True)
