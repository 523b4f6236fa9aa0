"""The mainloops of a skinny GEMM whose weights are packed. They dequantise in registers, as the tiles stream by."""

import tilewright.language as T
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, as_expr
from tilewright.ir.size import round_up
from tilewright.kernels.core.launch import Traced
from tilewright.kernels.gemm.skinny_heuristics import PARTS
from tilewright.kernels.gemm.skinny_mainloops import FLOAT, Gemv, Mainloop
from tilewright.language.core.formats import LANES, Block, Reader, WeightFormat
from tilewright.language.types.values import Value, operand

# A masked word, read as a float, is its code times 2^-149 and a power of two for its place: that needs no conversion.
# The row is scaled up by 2^64 to meet it, which is exact for activations between 2^-40 and 2^63.
DENORMAL_BITS, DENORMAL_EXPONENT, ROW_EXPONENT = 24, -149, 64
LARGEST_GROUP = 256


def can_stream(format: WeightFormat) -> bool:
    """Whether these mainloops take it: each word lies within a group, and a tile holds a few groups."""
    return format.group % 32 == 0 and format.group <= LARGEST_GROUP


def reader(tile: Traced) -> Reader:
    return lambda *index: as_index(tile[tuple(map(Value, index))])


def as_index(value: Traced) -> Expr:
    return as_expr(operand(value))


class _Packed(Mainloop):
    """Each part of a tile comes with as many rows of scales, from that of its first row on. Blocks need fewer."""

    @property
    def packing(self) -> WeightFormat:
        assert self.problem.packing is not None
        return self.problem.packing

    def widths(self) -> list[int]:
        self.starts: list[Traced] = [0] * PARTS
        packing, scales = self.packing, self.params[next(filter(None, self.problem.weights))[1]]
        groups = self.schedule.tile_k // packing.group if packing.group else 16 // (scales.dtype.bits // 8)
        return [self.schedule.tile_k // packing.per_word, groups * (packing.per_group if packing.group else 1)]

    def fetch(self, weight: int, row: Traced, part: int, step: Traced) -> None:
        (codes, scales), n = (self.params[slot] for slot in self.problem.weights[weight]), self.schedule.part_n
        column = step * self.tiles[1].shape[1] if self.packing.group else 0
        T.copy(codes[row, step * self.tiles[0].shape[1]], self.tiles[0][part * n : (part + 1) * n, :])
        T.copy(scales[row // self.packing.rows, column], self.tiles[1][part * n : (part + 1) * n, :])
        self.starts[part] = row % self.packing.rows

    def block(self, i: Traced, k: Traced) -> Block:
        """Where the scale of an element of the tile is."""
        n, packing = self.schedule.part_n, self.packing
        start = T.if_then_else(i < n, *self.starts) if packing.rows > 1 else 0
        row = i // n * n + (start + i % n) // packing.rows
        return reader(self.tiles[1]), as_index(row), as_index(k // packing.group if packing.group else 0)

    def weight(self, i: Traced, k: Traced) -> Traced:
        """A CPU is slow at the denormal numbers that `widened` passes through."""
        dtype = DType(self.problem.dtype if self.schedule.on_gpu else FLOAT)
        return Value(self.packing.widened(reader(self.tiles[0]), as_index(i), as_index(k), self.block(i, k), dtype))


class PackedGemv(_Packed, Gemv):
    """Multiplies the codes as they are, and applies the scale and the zero point once for each word."""

    @property
    def is_denormal(self) -> bool:
        return self.packing.has_zeros and self.schedule.on_gpu  # CPUs are slow at denormal numbers.

    def column(self, word: Traced, place: int) -> Traced:
        """The inverse of `WeightFormat.place`."""
        half, pair = divmod(place, max(self.packing.per_word // 2, 1))
        if self.packing.per_word == 1:
            return word
        return word // LANES * self.packing.run + pair * 8 + word % LANES * 2 + half

    def code(self, i: Traced, j: Traced, place: int) -> Traced:
        """Times the row's `gain`, and then `unit`, it is the code's value."""
        if not self.is_denormal:
            return Value(self.packing.code(reader(self.tiles[0]), as_index(i), as_index(self.column(j, place))))
        bits, start = self.packing.bits, place * self.packing.bits
        low = start % DENORMAL_BITS
        return T.reinterpret(self.tiles[0][i, j] >> (start - low) & ((2**bits - 1) << low), FLOAT)

    def gain(self, place: int) -> float:
        return 2.0 ** (ROW_EXPONENT - place * self.packing.bits % DENORMAL_BITS) if self.is_denormal else 1.0

    @property
    def unit(self) -> float:
        return 2.0 ** -(DENORMAL_EXPONENT + ROW_EXPONENT) if self.is_denormal else 1.0

    @T.macro
    def keep_row(self) -> None:
        """Keeps the elements for each place in a word together, and after them each word's sum."""
        per_word = self.packing.per_word
        self.places = [T.alloc_shared((self.length,), FLOAT) for _ in range(per_word + self.packing.has_zeros)]
        pair = min(per_word, 2)
        words = round_up(self.length, self.schedule.threads)
        values = [T.alloc_fragment((words, pair), self.problem.dtype) for _ in range(per_word // pair)]
        for word, half in T.Parallel(words, pair):
            for place, each in enumerate(values):
                each[word, half] = self.activation(self.column(word, place) + half)
        for word in T.Parallel(words):
            if word < self.length:
                elements = [T.cast(each[word, half], FLOAT) for half in range(pair) for each in values]
                for place, element in enumerate(elements):
                    self.places[place][word] = element * self.gain(place)
                if self.packing.has_zeros:
                    self.places[per_word][word] = sum(elements[1:], elements[0]) * (1 / self.unit)

    @T.macro
    def multiply(self, step: Traced) -> None:
        packing, words = self.packing, self.tiles[0].shape[1]
        for i, j in T.Parallel(self.tile_n, words):
            k, block = step * words + j, self.block(i, j * packing.per_word)
            products = [self.code(i, j, place) * self.places[place][k] for place in range(packing.per_word)]
            total = sum(products[1:], products[0])
            if packing.has_zeros:
                total = total - Value(packing.zero(*block)) * self.places[-1][k]
            self.terms[i, j] += total * self.unit * Value(packing.scale(*block))


class FoldedMainloop(_Packed):
    """The weights are the tensor cores' first operand, whose M is 64 for wgmma. A tile is narrower, so several of its
    ranges along K are *folded* into that operand, against as many of A. Only the result's diagonal blocks are used.

    `a_tile` has a row for each fold and each of `m` rows of A.
    """

    a_tile: Traced

    def allocate(self, m: int) -> None:
        self.m, self.folds = m, self.schedule.folds
        self.fold_k, self.shape = self.schedule.tile_k // self.folds, (self.folds * self.tile_n, self.folds * m)
        self.total = T.alloc_fragment((self.shape[0], round_up(self.shape[1], 8)), FLOAT)
        self.diagonal = T.alloc_shared((self.folds, self.tile_n, m), FLOAT)
        self.sums = T.alloc_shared((self.tile_n, m), FLOAT)

    def start(self) -> None:
        T.clear(self.total)

    @T.macro
    def multiply_rows(self, first: Traced) -> None:
        (tall, wide), dtype = self.total.shape, self.problem.dtype
        for start in range(0, self.fold_k, self.schedule.round_k):
            size = min(self.schedule.round_k, self.fold_k - start)
            weights = T.alloc_fragment((tall, size), dtype)
            for i, k in T.Parallel(tall, size):
                weights[i, k] = self.weight(i % self.tile_n, i // self.tile_n * self.fold_k + start + k)
            a = self.a_tile[first : first + wide, start : start + size]
            T.gemm(weights, a, self.total, transpose_B=True, exact=dtype == FLOAT)

    @T.macro
    def finish(self) -> None:
        for i, j in T.Parallel(*self.total.shape):
            if i // self.tile_n == j // self.m:
                self.diagonal[i // self.tile_n, i % self.tile_n, j % self.m] = self.total[i, j]
        for i, row in T.Parallel(self.tile_n, self.m):
            folds = [self.diagonal[fold, i, row] for fold in range(self.folds)]
            self.sums[i, row] = sum(folds[1:], folds[0])


class FoldedGemm(FoldedMainloop):
    """A streams with the weights."""

    def __init__(self, params: Traced, problem: Traced, schedule: Traced, a: tuple[int, int]) -> None:
        super().__init__(params, problem, schedule)
        self.a = params[a[0]]
        self.allocate(a[1])
        self.a_tile = T.alloc_shared((self.shape[1], self.fold_k), problem.dtype)

    def multiply(self, step: Traced) -> None:
        for fold in range(self.folds):
            rows = self.a_tile[fold * self.m : (fold + 1) * self.m, :]
            T.copy(self.a[0, step * self.schedule.tile_k + fold * self.fold_k], rows)
        self.multiply_rows(0)


class FoldedGemv(FoldedMainloop, Gemv):
    """The one row of A is kept whole, and its ranges fill the least N of the tensor cores."""

    def allocate_sums(self) -> None:
        self.allocate(1)

    @T.macro
    def keep_row(self) -> None:
        self.a_tile = T.alloc_shared((round_up(self.steps * self.folds, 8), self.fold_k), self.problem.dtype)
        for row, k in T.Parallel(*self.a_tile.shape):
            self.a_tile[row, k] = self.activation(row * self.fold_k + k)

    def multiply(self, step: Traced) -> None:
        self.multiply_rows(step * self.folds)
