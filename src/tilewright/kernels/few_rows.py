"""Products of a few rows with large weights, which take as long as reading the weights does.

A block on each processor streams tiles of weights through half of its shared memory. The other half is left to the
next kernel, whose first loads therefore fill the gap between the two. A kernel has several *segments*, each with its
own columns and epilogue, so projections of unequal widths share a launch.

A single row is multiplied without the tensor cores. Each block keeps the whole row, and computes it for itself: that is
the prologue. More rows would cost each block more than a launch does, so they are streamed with the weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import tilewright.language as T
from tilewright.kernels.formula import Declared, Formula, Function, Point
from tilewright.kernels.launch import Params, Queue, Signature, Size, Traced, dtype_name, extent_of
from tilewright.kernels.machine import Machine, ceil_div, round_up
from tilewright.kernels.reduction import Statistic

FLOAT = "float32"
MOST_ROWS = 16
PARTS = 2  # A tile is this many runs of a weight's rows, which is how two accumulators come to line up.
LOWEST_PART = 8
WORD_BITS = 32
# A masked word, read as a float, is its code times 2^-149 and a power of two for its place: that needs no conversion.
# The row is scaled up by 2^64 to meet it, which is exact for activations between 2^-40 and 2^63.
DENORMAL_BITS, DENORMAL_EXPONENT, ROW_EXPONENT = 24, -149, 64


@dataclass(frozen=True)
class Packing:
    """Weights as codes of `bits` bits, lowest first in int32 words. Each `group` of them has a scale and a minimum."""

    bits: int
    group: int

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits


@dataclass(frozen=True)
class Weight:
    """`elements` is (columns, depth), or else holds words, and `ranges` each group's scale and minimum in turn."""

    elements: Tensor
    ranges: Tensor | None = None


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
    """`formula` is over the rows and then the digits `columns`. Its points' values are those of the `sources`."""

    columns: tuple[int, ...]
    sources: tuple[Source, ...]
    formula: Formula
    writes: tuple[Write, ...]


@dataclass(frozen=True)
class Prologue:
    """A single row, as a function of a point of `formula`, whose values are the `statistics` of that row."""

    formula: Formula
    statistics: tuple[Statistic, ...]
    element: Function


@dataclass(frozen=True)
class FewRowSchedule:
    """A tile is `PARTS` runs of `height` rows of weights, `depth` deep."""

    height: int
    depth: int
    threads: int
    stages: int
    blocks: int
    on_gpu: bool


@dataclass(frozen=True)
class _Problem:
    """`weights` has the slots of each weight's elements and ranges, and `constants` those that nothing writes."""

    rows: Size
    depth: int
    dtype: str
    packing: Packing | None
    weights: tuple[tuple[int, ...], ...]
    constants: tuple[int, ...]
    destinations: tuple[int, ...]


@dataclass(frozen=True)
class _Segment:
    columns: tuple[int, ...]
    sources: tuple[Source, ...]
    formula: Declared
    writes: tuple[Write, ...]

    def weight_row(self, source: Source, column: Traced) -> Traced:
        row = source.first
        for extent, stride in zip(self.columns[:0:-1], source.strides[:0:-1], strict=True):
            row, column = row + column % extent * stride, column // extent
        return row + column * source.strides[0]


class _Multiplier:
    """The state of one block while its kernel is traced. After `finish`, `sums` holds a tile's results by column."""

    sums: Traced

    def __init__(self, params: Params, problem: _Problem, schedule: FewRowSchedule) -> None:
        self.params, self.problem, self.schedule = params, problem, schedule
        self.height, self.steps, packing = (
            PARTS * schedule.height,
            ceil_div(problem.depth, schedule.depth),
            problem.packing,
        )
        widths = (
            [schedule.depth // packing.per_word, 2 * schedule.depth // packing.group] if packing else [schedule.depth]
        )
        pairs = zip(widths, problem.weights[0], strict=True)
        self.tiles = [T.alloc_shared((self.height, width), params[slot].dtype) for width, slot in pairs]

    def fetch(self, weight: int, row: Traced, part: int, step: Traced) -> None:
        height = self.schedule.height
        for slot, tile in zip(self.problem.weights[weight], self.tiles, strict=True):
            T.copy(self.params[slot][row, step * tile.shape[1]], tile[part * height : (part + 1) * height, :])

    def range_of(self, i: Traced, group: Traced) -> tuple[Traced, Traced]:
        return T.cast(self.tiles[1][i, 2 * group], FLOAT), T.cast(self.tiles[1][i, 2 * group + 1], FLOAT)

    def start(self) -> None:
        raise NotImplementedError

    def multiply(self, step: Traced) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError


class _OneRow(_Multiplier):
    def __init__(
        self,
        params: Params,
        problem: _Problem,
        schedule: FewRowSchedule,
        prologue: tuple[Declared, tuple[Statistic, ...], Function],
    ) -> None:
        super().__init__(params, problem, schedule)
        self.formula, self.statistics, self.element = prologue
        self.results = [T.alloc_fragment((1,), dtype_name(each.dtype)) for each in self.statistics]
        self.terms = T.alloc_fragment(self.tiles[0].shape, FLOAT)
        self.total = T.alloc_fragment((self.height,), FLOAT)
        self.sums = T.alloc_shared((self.height, 1), FLOAT)
        self.length = self.steps * self.tiles[0].shape[1]
        for statistic, result in zip(self.statistics, self.results, strict=True):
            self.reduce(statistic, result)
        self.keep_row()

    def point(self, k: Traced) -> Point:
        return self.formula.point(self.params, (0, k), [result[0] for result in self.results])

    def activation(self, k: Traced) -> Traced:
        value = T.cast(self.element(self.point(k)), self.problem.dtype)
        return T.if_then_else(k < self.problem.depth, value, T.cast(0, self.problem.dtype))

    @T.macro
    def reduce(self, statistic: Statistic, result: Traced) -> None:
        terms = T.alloc_fragment((1, self.problem.depth), result.dtype)
        for k in T.Parallel(self.problem.depth):
            terms[0, k] = statistic.function(self.point(k))
        statistic.reduce(terms, result, 1)

    @T.macro
    def keep_row(self) -> None:
        self.row = T.alloc_shared((self.length,), self.problem.dtype)
        for k in T.Parallel(self.length):
            self.row[k] = self.activation(k)

    def start(self) -> None:
        T.clear(self.terms)

    @T.macro
    def multiply(self, step: Traced) -> None:
        [tile] = self.tiles
        for i, j in T.Parallel(*tile.shape):
            self.terms[i, j] += T.cast(tile[i, j], FLOAT) * T.cast(self.row[step * tile.shape[1] + j], FLOAT)

    @T.macro
    def finish(self) -> None:
        T.reduce_sum(self.terms, self.total, dim=1)
        for i in T.Parallel(self.height):
            self.sums[i, 0] = self.total[i]


class _OnePackedRow(_OneRow):
    """Multiplies the codes as they are, and applies the scale and the minimum once for each word."""

    @property
    def packing(self) -> Packing:
        assert self.problem.packing is not None
        return self.problem.packing

    def code(self, word: Traced, place: int) -> Traced:
        """A code times 2 ** `exponent(place)`."""
        bits, start = self.packing.bits, place * self.packing.bits
        if not self.schedule.on_gpu:  # Processors are slow at denormal numbers.
            return T.cast(word >> start & (2**bits - 1), FLOAT)
        low = start % DENORMAL_BITS
        return T.reinterpret(word >> (start - low) & ((2**bits - 1) << low), FLOAT)

    def gain(self, place: int) -> float:
        """What the row's elements in this place are scaled by. A code's product then lacks the factor `unit`."""
        return 2.0 ** (ROW_EXPONENT - place * self.packing.bits % DENORMAL_BITS) if self.schedule.on_gpu else 1.0

    @property
    def unit(self) -> float:
        return 2.0 ** -(DENORMAL_EXPONENT + ROW_EXPONENT) if self.schedule.on_gpu else 1.0

    @T.macro
    def keep_row(self) -> None:
        """Keeps the elements for each place in a word together, and after them each word's sum."""
        per_word, words = self.packing.per_word, round_up(self.length, self.schedule.threads)
        values = T.alloc_fragment((words, per_word), self.problem.dtype)
        self.places = [T.alloc_shared((self.length,), FLOAT) for _ in range(per_word + 1)]
        for word, place in T.Parallel(words, per_word):
            values[word, place] = self.activation(word * per_word + place)
        for word in T.Parallel(words):
            if word < self.length:
                elements = [T.cast(values[word, place], FLOAT) for place in range(per_word)]
                for place, element in enumerate(elements):
                    self.places[place][word] = element * self.gain(place)
                self.places[per_word][word] = sum(elements[1:], elements[0])

    @T.macro
    def multiply(self, step: Traced) -> None:
        words, per_word = self.tiles[0], self.packing.per_word
        for i, j in T.Parallel(*words.shape):
            word, k = words[i, j], step * words.shape[1] + j
            scale, minimum = self.range_of(i, j // (self.packing.group // per_word))
            products = [self.code(word, place) * self.places[place][k] for place in range(per_word)]
            self.terms[i, j] += sum(products[1:], products[0]) * (scale * self.unit)
            self.terms[i, j] += minimum * self.places[per_word][k]


class _SeveralRows(_Multiplier):
    """The weights are the tall operand, since the tensor cores' instructions may be narrow but not short."""

    def __init__(self, params: Params, problem: _Problem, schedule: FewRowSchedule, left: tuple[int, int]) -> None:
        super().__init__(params, problem, schedule)
        self.left, rows = params[left[0]], left[1]
        self.left_tile = T.alloc_shared((rows, schedule.depth), problem.dtype)
        self.total = T.alloc_fragment((self.height, rows), FLOAT)
        self.sums = T.alloc_shared((self.height, rows), FLOAT)

    def start(self) -> None:
        T.clear(self.total)

    @T.macro
    def multiply(self, step: Traced) -> None:
        packing, dtype = self.problem.packing, self.problem.dtype
        T.copy(self.left[0, step * self.schedule.depth], self.left_tile)
        if packing is None:
            T.gemm(self.tiles[0], self.left_tile, self.total, transpose_B=True)
        else:
            weights = T.alloc_fragment((self.height, packing.group), dtype)
            for group in T.serial(self.schedule.depth // packing.group):
                for i, k in T.Parallel(self.height, packing.group):
                    word = self.tiles[0][i, (group * packing.group + k) // packing.per_word]
                    code = word >> k % packing.per_word * packing.bits & (2**packing.bits - 1)
                    scale, minimum = self.range_of(i, group)
                    weights[i, k] = T.cast(code, FLOAT) * scale + minimum
                rows = self.left_tile[:, group * packing.group : (group + 1) * packing.group]
                T.gemm(weights, rows, self.total, transpose_B=True, exact=dtype == FLOAT)

    def finish(self) -> None:
        T.copy(self.total, self.sums)


def _width(segment: _Segment | Segment, height: int) -> int:
    """The columns of one tile."""
    return PARTS // len(segment.sources) * height


@T.macro
def _compute(multiplier: _Multiplier, segment: _Segment, first: Traced) -> None:
    """Every `blocks`-th tile of a segment, starting with tile `first`."""
    params, problem, schedule = multiplier.params, multiplier.problem, multiplier.schedule
    columns, width = math.prod(segment.columns), _width(segment, schedule.height)
    parts = [(source, start) for source in segment.sources for start in range(0, width, schedule.height)]
    for turn in T.serial(T.ceildiv(ceil_div(columns, width) - first, schedule.blocks)):
        corner = (first + turn * schedule.blocks) * width
        multiplier.start()
        for step in T.Pipelined(multiplier.steps, num_stages=schedule.stages):
            for part, (source, start) in enumerate(parts):
                multiplier.fetch(source.weight, segment.weight_row(source, corner + start), part, step)
            multiplier.multiply(step)
        multiplier.finish()
        for row, j in T.Parallel(multiplier.sums.shape[1], width):
            if row < extent_of(params, problem.rows) and corner + j < columns:
                values = [multiplier.sums[k * width + j, row] for k in range(len(segment.sources))]
                point = segment.formula.point(params, (row, corner + j), values)
                for write in segment.writes:
                    index = tuple(each(point) for each in write.index)
                    params[problem.destinations[write.destination]][index] = write.value(point)


def few_rows_kernel(
    types: Params, problem: _Problem, left: Traced, segments: Sequence[_Segment], schedule: FewRowSchedule
) -> Traced:
    """`left` is the prologue of a single row, or else the slot of the rows and how many a tile has."""
    kind = _SeveralRows if isinstance(left[0], int) else _OnePackedRow if problem.packing else _OneRow
    tiles = [ceil_div(math.prod(each.columns), _width(each, schedule.height)) for each in segments]

    @T.prim_func
    def few_rows(*params: types) -> None:  # type: ignore[valid-type]
        with T.Kernel(min(schedule.blocks, sum(tiles)), threads=schedule.threads) as block:
            T.annotate_min_blocks_per_sm(2)
            T.annotate_pass_configs({"tw.schedule": {"persistent": 0}})  # The blocks already walk over the tiles.
            T.annotate_constant_buffers(*[params[slot] for slot in problem.constants])
            multiplier = kind(params, problem, schedule, left)
            for number, segment in enumerate(segments):
                _compute(multiplier, segment, (block + -sum(tiles[:number]) % schedule.blocks) % schedule.blocks)

    return few_rows


def few_row_schedules(
    machine: Machine, rows: int, depth: int, dtype: torch.dtype, packing: Packing | None, run: int
) -> list[FewRowSchedule]:
    """Best first. A part's height must divide `run`."""
    bits = packing.bits if packing else 8 * dtype.itemsize
    # A row of a tile of ranges must be a multiple of 16 bytes long.
    unit = 4 * packing.group if packing else 64
    if machine.is_cpu:
        return [
            FewRowSchedule(LOWEST_PART, min(round_up(depth, unit), max(unit, 64)), 128, 0, machine.processors, False)
        ]
    # Unpacking is limited by arithmetic, so it takes both halves of each processor and gives up the overlap.
    blocks = machine.processors * (2 if packing else 1)
    if rows == 1:
        shapes = [(8, 8192 // bits, 256), (16, 4096 // bits, 256)]
    else:
        shapes = [(32, unit, 128), (16, unit, 64)] if packing else [(16, 4096 // bits, 128), (32, 2048 // bits, 128)]
    schedules = []
    for wanted, step, threads in shapes:
        height, step = math.gcd(wanted, run), round_up(min(step, depth), unit)
        stage = step * (PARTS * height * bits // 8 + MOST_ROWS * dtype.itemsize * (rows > 1))
        # On Hopper the compiler deepens the ring by itself, as far as the block's half of the memory allows.
        stages = min(
            2 if machine.is_hopper or machine.shared_bytes < 1 << 17 else 3,
            (machine.shared_bytes - (12 << 10)) // stage,
        )
        schedules.append(FewRowSchedule(height, step, threads, max(stages, 1), blocks, True))
    return sorted(schedules, key=lambda each: each.stages == 1)


def _declare(signature: Signature, tensor: Tensor) -> int:
    return signature.tensor(tensor, [False] * tensor.dim())


def run_few_rows(
    queue: Queue,
    left: Prologue | Tensor,
    weights: Sequence[Weight],
    packing: Packing | None,
    segments: Sequence[Segment],
    destinations: Sequence[Tensor],
    *,
    are_constant: bool,
) -> None:
    """Multiplies `left`, which is (rows, depth), by the weights, and has each segment write its results.

    A segment has one source or two. If it has several digits of columns, the last is a multiple of `LOWEST_PART`.
    """
    rows, depth = (1, math.prod(left.formula.shape)) if isinstance(left, Prologue) else left.shape
    dtype = (weights[0].elements if weights[0].ranges is None else weights[0].ranges).dtype
    run = math.gcd(*(each.columns[-1] for each in segments if len(each.columns) > 1))

    def issue(queue: Queue, schedule: FewRowSchedule) -> None:
        signature = queue.signature()
        slots = tuple(
            tuple(_declare(signature, part) for part in (each.elements, each.ranges) if part is not None)
            for each in weights
        )
        problem = _Problem(
            signature.size(rows, rows > 1),
            depth,
            dtype_name(dtype),
            packing,
            slots,
            sum(slots, ()) if are_constant else (),
            tuple(signature.tensor(each, [stride > 1 for stride in each.stride()]) for each in destinations),
        )
        source: Traced
        if isinstance(left, Prologue):
            source = left.formula.declare(signature, (1, depth), keep=()), left.statistics, left.element
        else:
            source = signature.tensor(left, (True, False)), round_up(rows, 8)
        declared = tuple(
            _Segment(
                each.columns,
                each.sources,
                each.formula.declare(signature, (rows, math.prod(each.columns)), keep=()),
                each.writes,
            )
            for each in segments
        )
        queue.launch(few_rows_kernel, signature, problem, source, declared, schedule)

    queue.choose(few_row_schedules(queue.machine, rows, depth, dtype, packing, run), issue)
