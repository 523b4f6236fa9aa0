"""Products of a few rows with large weights, which take as long as reading the weights does.

Two blocks on each processor stream tiles of weights through its shared memory. As soon as one ends, a block of the next
kernel takes its place, and its first loads fill the gap between the two kernels. A kernel has several *segments*, each
with its own columns and epilogue, so projections of unequal widths share a launch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tilewright.language as T
from tilewright.kernels.core.device import ceil_div
from tilewright.kernels.core.epilogue import Declared, Epilogue, Function
from tilewright.kernels.core.launch import Params, Queue, Traced, dtype_name, extent_of
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.dequant import Arranged, FoldedRows, arrange
from tilewright.kernels.gemm.skinny_heuristics import PARTS, SkinnySchedule, skinny_schedules
from tilewright.kernels.gemm.skinny_mainloops import Multiplier, OnePackedRow, OneRow, Problem, SeveralRows
from tilewright.kernels.reduction.rowwise import Statistic
from tilewright.language.core.formats import Format


@dataclass(frozen=True)
class Weight:
    """`elements` is (N, K), or else packed, and then `scales_and_zeros` has each group's scale and minimum."""

    elements: View
    scales_and_zeros: View | None = None


@dataclass(frozen=True)
class Source:
    """The rows of a weight that make up an accumulator: `first`, plus each digit of the column times its stride."""

    weight: int
    first: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Write:
    """Stores `value` at `index` of the `destination` with that number."""

    destination: int
    index: tuple[Function, ...]
    value: Function


@dataclass(frozen=True)
class Segment:
    """`elementwise` is over the rows and then the digits `columns`. Its points' values are those of the `sources`."""

    columns: tuple[int, ...]
    sources: tuple[Source, ...]
    elementwise: Epilogue
    writes: tuple[Write, ...]


@dataclass(frozen=True)
class Prologue:
    """A single row, as a function of a point of `elementwise`, whose values are the `statistics` of that row."""

    elementwise: Epilogue
    statistics: tuple[Statistic, ...]
    element: Function


@dataclass(frozen=True)
class _Segment:
    columns: tuple[int, ...]
    sources: tuple[Source, ...]
    elementwise: Declared
    writes: tuple[Write, ...]

    def weight_row(self, source: Source, column: Traced) -> Traced:
        row = source.first
        for extent, stride in zip(self.columns[:0:-1], source.strides[:0:-1], strict=True):
            row, column = row + column % extent * stride, column // extent
        return row + column * source.strides[0]


def _width(segment: _Segment | Segment, height: int) -> int:
    """The columns of one tile."""
    return PARTS // len(segment.sources) * height


@T.macro
def _compute(multiplier: Multiplier, segment: _Segment, first: Traced) -> None:
    """Every `blocks`-th tile of a segment, starting with tile `first`."""
    params, problem, schedule = multiplier.params, multiplier.problem, multiplier.schedule
    columns, width = math.prod(segment.columns), _width(segment, schedule.height)
    parts = [(source, start) for source in segment.sources for start in range(0, width, schedule.height)]
    for lap in T.serial(T.ceildiv(ceil_div(columns, width) - first, schedule.blocks)):
        corner = (first + lap * schedule.blocks) * width
        multiplier.start()
        for step in T.Pipelined(multiplier.steps, num_stages=schedule.stages):
            for part, (source, start) in enumerate(parts):
                multiplier.fetch(source.weight, segment.weight_row(source, corner + start), part, step)
            multiplier.multiply(step)
        multiplier.finish()
        for row, j in T.Parallel(multiplier.sums.shape[1], width):
            if row < extent_of(params, problem.rows) and corner + j < columns:
                values = [multiplier.sums[k * width + j, row] for k in range(len(segment.sources))]
                point = segment.elementwise.point(params, (row, corner + j), values)
                for write in segment.writes:
                    index = tuple(each(point) for each in write.index)
                    params[problem.destinations[write.destination]][index] = write.value(point)


def skinny_gemm_kernel(
    types: Params, problem: Problem, kind: Traced, left: Traced, segments: Sequence[_Segment], schedule: SkinnySchedule
) -> Traced:
    """`kind` is a class of `Multiplier`, and `left` says where its rows come from."""
    tiles = [ceil_div(math.prod(each.columns), _width(each, schedule.height)) for each in segments]

    @T.prim_func
    def skinny_gemm(*params: types) -> None:  # type: ignore[valid-type]
        with T.Kernel(min(schedule.blocks, sum(tiles)), threads=schedule.threads) as block:
            T.annotate_min_blocks_per_sm(2)
            T.annotate_pass_configs({"tw.schedule": {"persistent": 0}})  # The blocks already walk over the tiles.
            T.annotate_constant_buffers(*[params[slot] for slot in problem.constants])
            multiplier = kind(params, problem, schedule, left)
            for number, segment in enumerate(segments):
                _compute(multiplier, segment, (block + -sum(tiles[:number]) % schedule.blocks) % schedule.blocks)

    return skinny_gemm


def run_skinny_gemm(
    queue: Queue,
    left: Prologue | View,
    weights: Sequence[Weight],
    packing: Format | None,
    segments: Sequence[Segment],
    destinations: Sequence[View],
    *,
    are_constant: bool,
) -> None:
    """Multiplies `left`, which is (rows, depth), by the weights, and has each segment write its results.

    A segment has one source or two. If it has several digits of columns, the last is a multiple of `LOWEST_PART`.
    """
    rows, depth = (1, math.prod(left.elementwise.shape)) if isinstance(left, Prologue) else left.shape
    dtype = (weights[0].elements if weights[0].scales_and_zeros is None else weights[0].scales_and_zeros).dtype
    run = math.gcd(*(each.columns[-1] for each in segments if len(each.columns) > 1))

    def issue(queue: Queue, schedule: SkinnySchedule) -> None:
        signature = queue.signature()
        slots = tuple(
            tuple(signature.fixed_tensor(part) for part in (each.elements, each.scales_and_zeros) if part is not None)
            for each in weights
        )
        problem = Problem(
            signature.size(rows, rows > 1),
            depth,
            dtype_name(dtype),
            packing,
            slots,
            sum(slots, ()) if are_constant else (),
            tuple(signature.tensor(each, [stride > 1 for stride in each.strides]) for each in destinations),
        )
        kind: type[Multiplier]
        source: Traced
        if isinstance(left, Prologue):
            kind = OnePackedRow if packing else OneRow
            source = left.elementwise.declare(signature, (1, depth), keep=()), left.statistics, left.element
        elif packing and schedule.folds:
            arranged = arrange(queue, left, packing, schedule.padded(rows))
            kind, source = FoldedRows, Arranged(*map(signature.fixed_tensor, arranged))
        else:
            kind, source = SeveralRows, (signature.tensor(left, (True, False)), schedule.padded(rows))
        declared = tuple(
            _Segment(
                each.columns,
                each.sources,
                each.elementwise.declare(signature, (rows, math.prod(each.columns)), keep=()),
                each.writes,
            )
            for each in segments
        )
        queue.launch(skinny_gemm_kernel, signature, problem, kind, source, declared, schedule)

    columns = sum(len(each.sources) * math.prod(each.columns) for each in segments)
    queue.choose(skinny_schedules(queue.machine, (rows, columns, depth), dtype, packing, run), issue)
