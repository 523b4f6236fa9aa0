"""The ways in which a block multiplies a few rows by the tiles of weights that stream through it.

A single row is multiplied without the tensor cores. Each block keeps the whole row, and computes it for itself: that is
the prologue. More rows would cost each block more than a launch does, so they are streamed with the weights.
"""

from dataclasses import dataclass

import tilewright.language as T
from tilewright.kernels.core.device import ceil_div, round_up
from tilewright.kernels.core.epilogue import Declared, Function, Point
from tilewright.kernels.core.launch import Params, SizeParam, Traced, dtype_name
from tilewright.kernels.gemm.skinny_heuristics import PARTS, SkinnySchedule
from tilewright.kernels.reduction.rowwise import Statistic
from tilewright.language.core.formats import Format

FLOAT = "float32"
# A masked word, read as a float, is its code times 2^-149 and a power of two for its place: that needs no conversion.
# The row is scaled up by 2^64 to meet it, which is exact for activations between 2^-40 and 2^63.
DENORMAL_BITS, DENORMAL_EXPONENT, ROW_EXPONENT = 24, -149, 64


@dataclass(frozen=True)
class Problem:
    """`weights` has the slots of each weight's elements and ranges, and `constants` those that nothing writes."""

    rows: SizeParam
    depth: int
    dtype: str
    packing: Format | None
    weights: tuple[tuple[int, ...], ...]
    constants: tuple[int, ...]
    destinations: tuple[int, ...]


class Multiplier:
    """The state of one block while its kernel is traced. After `finish`, `sums` holds a tile's results by column."""

    sums: Traced

    def __init__(self, params: Params, problem: Problem, schedule: SkinnySchedule) -> None:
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

    @property
    def packing(self) -> Format:
        assert self.problem.packing is not None
        return self.problem.packing

    def fetch(self, weight: int, row: Traced, part: int, step: Traced) -> None:
        height = self.schedule.height
        for slot, tile in zip(self.problem.weights[weight], self.tiles, strict=True):
            T.copy(self.params[slot][row, step * tile.shape[1]], tile[part * height : (part + 1) * height, :])

    def scale_and_zero(self, i: Traced, group: Traced) -> tuple[Traced, Traced]:
        return T.cast(self.tiles[1][i, 2 * group], FLOAT), T.cast(self.tiles[1][i, 2 * group + 1], FLOAT)

    def start(self) -> None:
        raise NotImplementedError

    def multiply(self, step: Traced) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError


class OneRow(Multiplier):
    def __init__(
        self,
        params: Params,
        problem: Problem,
        schedule: SkinnySchedule,
        prologue: tuple[Declared, tuple[Statistic, ...], Function],
    ) -> None:
        super().__init__(params, problem, schedule)
        self.elementwise, self.statistics, self.element = prologue
        self.results = [T.alloc_fragment((1,), dtype_name(each.dtype)) for each in self.statistics]
        self.terms = T.alloc_fragment(self.tiles[0].shape, FLOAT)
        self.total = T.alloc_fragment((self.height,), FLOAT)
        self.sums = T.alloc_shared((self.height, 1), FLOAT)
        self.length = self.steps * self.tiles[0].shape[1]
        for statistic, result in zip(self.statistics, self.results, strict=True):
            self.reduce(statistic, result)
        self.keep_row()

    def point(self, k: Traced) -> Point:
        return self.elementwise.point(self.params, (0, k), [result[0] for result in self.results])

    def activation(self, k: Traced) -> Traced:
        value = T.cast(self.element(self.point(k)), self.problem.dtype)
        return T.if_then_else(k < self.problem.depth, value, T.cast(0, self.problem.dtype))

    @T.macro
    def reduce(self, statistic: Statistic, result: Traced) -> None:
        terms = T.alloc_fragment((1, self.problem.depth), result.dtype)
        for k in T.Parallel(self.problem.depth):
            terms[0, k] = statistic.function(self.point(k))
        statistic.combiner.reduce([terms], [result], 1)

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


class OnePackedRow(OneRow):
    """Multiplies the codes as they are, and applies the scale and the minimum once for each word."""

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
            scale, minimum = self.scale_and_zero(i, j // (self.packing.group // per_word))
            products = [self.code(word, place) * self.places[place][k] for place in range(per_word)]
            self.terms[i, j] += sum(products[1:], products[0]) * (scale * self.unit)
            self.terms[i, j] += minimum * self.places[per_word][k]


class SeveralRows(Multiplier):
    """The weights are the tall operand, since the tensor cores' instructions may be narrow but not short.

    It unpacks weights one by one, which is slow. `FoldedRows` takes its place on a GPU, except in float32.
    """

    def __init__(self, params: Params, problem: Problem, schedule: SkinnySchedule, left: tuple[int, int]) -> None:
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
                    scale, minimum = self.scale_and_zero(i, group)
                    weights[i, k] = T.cast(code, FLOAT) * scale + minimum
                rows = self.left_tile[:, group * packing.group : (group + 1) * packing.group]
                T.gemm(weights, rows, self.total, transpose_B=True, exact=dtype == FLOAT)

    def finish(self) -> None:
        T.copy(self.total, self.sums)
