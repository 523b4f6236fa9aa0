"""The mainloops of skinny GEMM: how a block multiplies A by the tiles of weights that stream through it.

A GEMV does without the tensor cores. Each block keeps all of A, and computes it for itself: that is the prologue.
With a larger M that would cost each block more than a launch does, so A is streamed with the weights.
"""

from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import ceil_div, round_up
from tilewright.kernels.core.combiners import Statistic, assign
from tilewright.kernels.core.epilogue import Declared, Function, Point
from tilewright.kernels.core.launch import Params, SizeParam, Traced
from tilewright.kernels.gemm.skinny_heuristics import PARTS, SkinnySchedule
from tilewright.language.core.formats import Format

FLOAT = "float32"
# A masked word, read as a float, is its code times 2^-149 and a power of two for its place: that needs no conversion.
# The row is scaled up by 2^64 to meet it, which is exact for activations between 2^-40 and 2^63.
DENORMAL_BITS, DENORMAL_EXPONENT, ROW_EXPONENT = 24, -149, 64


@dataclass(frozen=True)
class Problem:
    """`weights` has the slots of each weight's matrices, if it is used, and `constants` those that nothing writes."""

    m: SizeParam
    k: int
    dtype: str
    packing: Format | None
    weights: tuple[tuple[int, ...], ...]
    constants: tuple[int, ...]


class Mainloop:
    """The state of one block while its kernel is traced. After `finish`, `sums` holds a tile's results by column."""

    sums: Traced

    def __init__(self, params: Params, problem: Problem, schedule: SkinnySchedule) -> None:
        self.params, self.problem, self.schedule = params, problem, schedule
        self.tile_n, self.steps, packing = (
            PARTS * schedule.part_n,
            ceil_div(problem.k, schedule.tile_k),
            problem.packing,
        )
        widths = (
            [schedule.tile_k // packing.per_word, 2 * schedule.tile_k // packing.group]
            if packing
            else [schedule.tile_k]
        )
        pairs = zip(widths, next(filter(None, problem.weights)), strict=True)
        self.tiles = [T.alloc_shared((self.tile_n, width), params[slot].dtype) for width, slot in pairs]

    @property
    def packing(self) -> Format:
        assert self.problem.packing is not None
        return self.problem.packing

    def fetch(self, weight: int, row: Traced, part: int, step: Traced) -> None:
        n = self.schedule.part_n
        for slot, tile in zip(self.problem.weights[weight], self.tiles, strict=True):
            T.copy(self.params[slot][row, step * tile.shape[1]], tile[part * n : (part + 1) * n, :])

    def scale_and_zero(self, i: Traced, group: Traced) -> tuple[Traced, Traced]:
        return T.cast(self.tiles[1][i, 2 * group], FLOAT), T.cast(self.tiles[1][i, 2 * group + 1], FLOAT)

    def start(self) -> None:
        raise NotImplementedError

    def multiply(self, step: Traced) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError


class Gemv(Mainloop):
    def __init__(
        self,
        params: Params,
        problem: Problem,
        schedule: SkinnySchedule,
        prologue: tuple[Declared, tuple[Statistic, ...], Function],
    ) -> None:
        super().__init__(params, problem, schedule)
        self.elementwise, self.statistics, self.element = prologue
        self.results = [each.fragments((1,)) for each in self.statistics]
        self.terms = T.alloc_fragment(self.tiles[0].shape, FLOAT)
        self.total = T.alloc_fragment((self.tile_n,), FLOAT)
        self.sums = T.alloc_shared((self.tile_n, 1), FLOAT)
        self.length = self.steps * self.tiles[0].shape[1]
        for statistic, result in zip(self.statistics, self.results, strict=True):
            self.reduce(statistic, result)
        self.keep_row()

    def point(self, k: Traced) -> Point:
        return self.elementwise.point(self.params, (0, k), [field[0] for result in self.results for field in result])

    def activation(self, k: Traced) -> Traced:
        value = T.cast(self.element(self.point(k)), self.problem.dtype)
        return T.if_then_else(k < self.problem.k, value, T.cast(0, self.problem.dtype))

    @T.macro
    def reduce(self, statistic: Statistic, result: Traced) -> None:
        states = statistic.fragments((1, self.problem.k))
        for k in T.Parallel(self.problem.k):
            assign(states, (0, k), statistic.state(self.point(k), k < self.problem.k))
        statistic.combiner.reduce(states, result, 1)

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
        for i in T.Parallel(self.tile_n):
            self.sums[i, 0] = self.total[i]


class PackedGemv(Gemv):
    """Multiplies the codes as they are, and applies the scale and the zero point once for each word."""

    def code(self, word: Traced, place: int) -> Traced:
        """A code times 2 ** `exponent(place)`."""
        bits, start = self.packing.bits, place * self.packing.bits
        if not self.schedule.on_gpu:  # CPUs are slow at denormal numbers.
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
            scale, zero = self.scale_and_zero(i, j // (self.packing.group // per_word))
            products = [self.code(word, place) * self.places[place][k] for place in range(per_word)]
            self.terms[i, j] += sum(products[1:], products[0]) * (scale * self.unit)
            self.terms[i, j] += zero * self.places[per_word][k]


class SwappedMainloop(Mainloop):
    """wgmma fixes M at 64 but allows N down to 8, so A and B are swapped.

    It unpacks weights one by one, which is slow. `FoldedMainloop` takes its place on a GPU, except in float32.
    """

    def __init__(self, params: Params, problem: Problem, schedule: SkinnySchedule, a: tuple[int, int]) -> None:
        super().__init__(params, problem, schedule)
        self.a, m = params[a[0]], a[1]
        self.a_tile = T.alloc_shared((m, schedule.tile_k), problem.dtype)
        self.total = T.alloc_fragment((self.tile_n, m), FLOAT)
        self.sums = T.alloc_shared((self.tile_n, m), FLOAT)

    def start(self) -> None:
        T.clear(self.total)

    @T.macro
    def multiply(self, step: Traced) -> None:
        packing, dtype = self.problem.packing, self.problem.dtype
        T.copy(self.a[0, step * self.schedule.tile_k], self.a_tile)
        if packing is None:
            T.gemm(self.tiles[0], self.a_tile, self.total, transpose_B=True)
        else:
            weights = T.alloc_fragment((self.tile_n, packing.group), dtype)
            for group in T.serial(self.schedule.tile_k // packing.group):
                for i, k in T.Parallel(self.tile_n, packing.group):
                    word = self.tiles[0][i, (group * packing.group + k) // packing.per_word]
                    code = word >> k % packing.per_word * packing.bits & (2**packing.bits - 1)
                    scale, zero = self.scale_and_zero(i, group)
                    weights[i, k] = T.cast(code, FLOAT) * scale + zero
                a = self.a_tile[:, group * packing.group : (group + 1) * packing.group]
                T.gemm(weights, a, self.total, transpose_B=True, exact=dtype == FLOAT)

    def finish(self) -> None:
        T.copy(self.total, self.sums)
