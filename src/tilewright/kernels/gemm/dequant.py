"""The mainloops of a skinny GEMM whose weights are packed. They dequantise in registers, as the tiles stream by."""

import math
from dataclasses import replace
from functools import reduce
from operator import add

import torch

import tilewright.language as T
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, as_expr, call
from tilewright.ir.pairs import BOTH_HALVES
from tilewright.kernels.core.access import fetch_tile
from tilewright.kernels.core.launch import Params, Traced
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.skinny_heuristics import PARTS, SkinnySchedule
from tilewright.kernels.gemm.skinny_mainloops import FLOAT, Gemv, Mainloop, Problem
from tilewright.language.core.formats import LANES, Block, Reader, WeightFormat
from tilewright.language.types.values import Value, operand

LARGEST_GROUP = 256
HALF, BIAS, FRACTION_BITS = "float16", 127, 23  # The last two are of float32.
HIGHEST_EXPONENT = 14  # A chunk's largest element is scaled to at least 2^14, and less than twice that.
# What the numbers that `FoldedGemv.pair` makes of the codes lack. The integer 1, read as float16, is 2^-24.
GAINS = {"int4": 2.0**24, "int8": 2.0**24, "mxfp4": 2.0**14, "fp8": 1.0}
LARGEST_CHUNK, PIECE, SLAB = 128, 32, 8192  # A's chunks are scaled a slab at a time, which bounds the registers.
ROUND_K = 256  # Weights are widened for so much of K between two waits for the tensor cores.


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
        packing, (codes, scales) = self.packing, (self.params[x] for x in next(filter(None, self.problem.weights)))
        groups = self.schedule.tile_k // packing.group if packing.group else 16 // (scales.dtype.bits // 8)
        return [
            self.schedule.tile_k * packing.bits // codes.dtype.bits,
            groups * (packing.per_group if packing.group else 1),
        ]

    def fetch(self, weight: int, row: Params, part: int, step: Traced) -> None:
        (codes, scales), n = (self.params[slot] for slot in self.problem.weights[weight]), self.schedule.part_n
        column = step * self.tiles[1].shape[1] if self.packing.group else 0
        fetch_tile(codes[*row, step * self.tiles[0].shape[1]], self.tiles[0][part * n : (part + 1) * n, :])
        fetch_tile(scales[*row[:-1], row[-1] // self.packing.rows, column], self.tiles[1][part * n : (part + 1) * n, :])
        self.starts[part] = row[-1] % self.packing.rows

    def block(self, i: Traced, k: Traced) -> Block:
        """Where the scale of an element of the tile is."""
        n, packing = self.schedule.part_n, self.packing
        start = T.if_then_else(i < n, *self.starts) if packing.rows > 1 else 0
        row = i // n * n + (start + i % n) // packing.rows
        return reader(self.tiles[1]), as_index(row), as_index(k // packing.group if packing.group else 0)


class PackedGemv(_Packed, Gemv):
    """With no tensor cores. It multiplies the codes as they are, and applies the scale once for each word."""

    def column(self, word: Traced, place: int) -> Traced:
        """The inverse of `WeightFormat.place`."""
        half, pair = divmod(place, max(self.packing.per_word // 2, 1))
        if self.packing.per_word == 1:
            return word
        return word // LANES * self.packing.run + pair * 8 + word % LANES * 2 + half

    @T.macro
    def keep_row(self) -> None:
        """Keeps the elements for each place in a word together, and after them each word's sum."""
        per_word, words = self.packing.per_word, self.kept_steps * self.tiles[0].shape[1]
        self.places = [T.alloc_shared((words,), FLOAT) for _ in range(per_word + self.packing.has_zeros)]
        for word in T.Parallel(words):
            elements = [T.cast(self.activation(self.column(word, place)), FLOAT) for place in range(per_word)]
            for place, element in zip(self.places, (*elements, sum(elements[1:], elements[0])), strict=False):
                place[word] = element

    @T.macro
    def multiply(self, step: Traced) -> None:
        packing, words = self.packing, self.tiles[0].shape[1]
        for i, j in T.Parallel(self.tile_n, words):
            k, block = step * words + j, self.block(i, j * packing.per_word)
            columns = [as_index(self.column(j, place)) for place in range(packing.per_word)]
            codes = [Value(packing.code(reader(self.tiles[0]), as_index(i), each)) for each in columns]
            products = [code * place[k] for code, place in zip(codes, self.places, strict=False)]
            total = sum(products[1:], products[0])
            if packing.has_zeros:
                total = total - Value(packing.zero(*block)) * self.places[-1][k]
            self.terms[i, j] += total * Value(packing.scale(*block))


class _Folded(_Packed):
    """The weights are the tensor cores' first operand, which is tall: 16 rows for each warp. A tile is narrower, so
    several of its ranges along K are *folded* into that operand, against as many of A. Only the result's diagonal
    blocks are used.
    """

    def allocate(self, m: int) -> None:
        self.m, self.folds = m, self.schedule.folds
        self.fold_k = self.schedule.tile_k // self.folds
        self.total = T.alloc_fragment((self.folds * self.tile_n, self.folds * m), FLOAT)
        self.diagonal = T.alloc_shared((self.folds, self.columns, m), FLOAT)

    def start(self) -> None:
        T.clear(self.total)

    @T.macro
    def finish(self, first: Traced) -> None:
        for i, j in T.Parallel(*self.total.shape):
            if i // self.tile_n == j // self.m:
                self.diagonal[i // self.tile_n, first + i % self.tile_n, j % self.m] = self.total[i, j]

    @property
    def rows(self) -> int:
        return self.m

    def result(self, column: Traced, row: Traced) -> Traced:
        return reduce(add, [self.diagonal[fold, column, row] for fold in range(self.folds)])


class FoldedGemm(_Folded):
    """A streams with the weights, which are widened to its dtype. Its tile has a row for each fold of each row."""

    def __init__(self, params: Params, problem: Problem, schedule: SkinnySchedule, a: tuple[int, int]) -> None:
        super().__init__(params, problem, schedule)
        self.a = params[a[0]]
        self.allocate(a[1])
        self.a_tile = T.alloc_shared((self.folds * self.m, self.fold_k), problem.dtype)

    def weight(self, i: Traced, k: Traced) -> Traced:
        """A CPU is slow at the denormal numbers that `widened` passes through."""
        dtype = DType(self.problem.dtype if self.schedule.on_gpu else FLOAT)
        return Value(self.packing.widened(reader(self.tiles[0]), as_index(i), as_index(k), self.block(i, k), dtype))

    def fetch_a(self, step: Traced) -> None:
        """Not a macro, whose loop would run on the device: TMA fills only parts of a tile that are fixed."""
        for fold in range(self.folds):
            rows = self.a_tile[fold * self.m : (fold + 1) * self.m, :]
            T.copy(self.a[0, step * self.schedule.tile_k + fold * self.fold_k], rows)

    @T.macro
    def multiply(self, step: Traced) -> None:
        self.fetch_a(step)
        dtype = self.problem.dtype
        size = math.gcd(self.fold_k, ROUND_K * 16 // DType(dtype).bits)
        for lap in T.serial(self.fold_k // size):
            weights = T.alloc_fragment((self.total.shape[0], size), dtype)
            for i, k in T.Parallel(*weights.shape):
                weights[i, k] = self.weight(i % self.tile_n, i // self.tile_n * self.fold_k + lap * size + k)
            a = self.a_tile[:, lap * size : (lap + 1) * size]
            T.gemm(weights, a, self.total, transpose_B=True, exact=dtype == FLOAT)


def as_words(codes: View, scales: View) -> tuple[View, View]:
    """Rows are padded to 16 bytes, so those of fp8 are whole words too."""
    (*outer, k), count = codes.shape, 4 // codes.itemsize
    strides, offset = (*(each // count for each in codes.strides[:-1]), 1), codes.offset // count
    return replace(codes, dtype=torch.int32, shape=(*outer, k // count), strides=strides, offset=offset), scales


def _power_of_two(exponent: Traced) -> Traced:
    return T.reinterpret((exponent + BIAS) << FRACTION_BITS, FLOAT)


class FoldedGemv(_Folded, Gemv):
    """Multiplies the codes as they are, at less than one instruction for each, and scales the sums of each *chunk*.

    A few bit operations make a word's pair into two float16 numbers, a power of two too small. The one row of A is
    kept whole, as float16, with each chunk scaled into that range. Its folds fill the least N of the tensor cores.
    """

    settings = (("wgmma", 0),)  # Each chunk would wait for it, where `mma.sync` overlaps them.

    def allocate_sums(self) -> None:
        self.allocate(1)
        self.chunk = math.gcd(self.packing.group, self.fold_k, LARGEST_CHUNK)

    def pair(self, word: Traced, bit: Traced) -> Traced:
        word, packing = T.cast(word, "uint32"), self.packing
        if packing.has_zeros:  # Denormal numbers. The upper nibble of a byte stays where it is, 16 times too large.
            return word >> bit // 8 * 8 & T.cast((2**packing.bits - 1) * BOTH_HALVES, "uint32") << bit % 8
        if packing.kind == "fp8":
            return Value(call("widen_e4m3x2", as_index(T.cast(word >> bit * 2, "uint32"))))
        upper = word << 4 - bit % 8
        tops = upper & T.uint32(0x80808080) | upper >> 3 & 0x0E0E0E0E  # Four e2m1, each as a float16's upper byte.
        return tops << 8 - bit // 8 * 8 & T.uint32(0xFF00FF00)

    def position(self, column: Traced) -> Traced:
        """Where in the operand a code lands. Only fp8 is not stored in fragment order."""
        if self.packing.kind != "fp8":
            return column
        return column // 16 * 16 + column // 2 % 2 * 8 + column % 16 // 4 * 2 + column % 2

    def keep_row(self) -> None:
        count = self.kept_steps * self.schedule.tile_k // self.chunk
        self.a_tile = T.alloc_shared((self.kept_steps * self.folds, self.fold_k), HALF)
        self.factors = T.alloc_shared((count, 2), FLOAT)  # What a chunk's products lack, and its sum.
        for first in range(0, count, SLAB // self.chunk):
            self.keep_chunks(first, min(SLAB // self.chunk, count - first))

    @T.macro
    def keep_chunks(self, first: int, count: int) -> None:
        """A thread has the same places of all a chunk's pieces, so that few lanes take part in its reductions."""
        pieces = [T.alloc_fragment((count, PIECE), FLOAT) for _ in range(self.chunk // PIECE)]
        sizes, terms = T.alloc_fragment((count, PIECE), FLOAT), T.alloc_fragment((count, PIECE), FLOAT)
        largest, totals = T.alloc_fragment((count,), FLOAT), T.alloc_fragment((count,), FLOAT)
        for chunk, k in T.Parallel(count, PIECE):
            for number, piece in enumerate(pieces):
                piece[chunk, k] = self.activation((first + chunk) * self.chunk + number * PIECE + k)
            sizes[chunk, k] = reduce(T.max, [T.abs(piece[chunk, k]) for piece in pieces])
            terms[chunk, k] = reduce(add, [piece[chunk, k] for piece in pieces])
        T.reduce_max(sizes, largest, dim=1)
        if self.packing.has_zeros:
            T.reduce_sum(terms, totals, dim=1)

        def exponent(chunk: Traced) -> Traced:
            own = (T.reinterpret(largest[chunk], "int32") >> FRACTION_BITS) - BIAS
            return T.max(own - HIGHEST_EXPONENT, 1 - BIAS)

        for chunk, k in T.Parallel(count, PIECE):
            low = self.packing.place(k)[1] % 8 if self.packing.has_zeros else 0
            for number, piece in enumerate(pieces):
                at = (first + chunk) * self.chunk + number * PIECE
                scaled = piece[chunk, k] * _power_of_two(-exponent(chunk) - low)
                self.a_tile[at // self.fold_k, at % self.fold_k + self.position(k)] = scaled
        for chunk in T.Parallel(count):
            self.factors[first + chunk, 0] = _power_of_two(exponent(chunk)) * GAINS[self.packing.kind]
            if self.packing.has_zeros:
                self.factors[first + chunk, 1] = totals[chunk]

    @T.macro
    def multiply(self, step: Traced) -> None:
        (tall, wide), packing = self.total.shape, self.packing
        per_word = 32 // packing.bits
        for lap in T.unroll(self.fold_k // self.chunk):
            words = T.alloc_fragment((tall, self.chunk // per_word), "int32")
            codes, products = T.alloc_fragment((tall, self.chunk), HALF), T.alloc_fragment((tall, wide), FLOAT)
            for i, j in T.Parallel(*words.shape):
                words[i, j] = self.tiles[0][i % self.tile_n, self.first_column(i, lap) // per_word + j]
            for i, k in T.Parallel(*codes.shape):
                word, bit = packing.place(k // 2 * 2)
                codes[i, k] = T.reinterpret(T.cast(self.pair(words[i, word], bit) >> k % 2 * 16, "uint16"), HALF)
            a = self.a_tile[step * wide : (step + 1) * wide, lap * self.chunk : (lap + 1) * self.chunk]
            T.gemm(codes, a, products, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(tall, wide):
                k = self.first_column(i, lap)
                block, chunk = self.block(i % self.tile_n, k), (step * self.schedule.tile_k + k) // self.chunk
                scale = Value(packing.scale(*block))
                if packing.has_zeros:
                    offset = Value(packing.zero(*block)) * self.factors[chunk, 1]
                    self.total[i, j] += (products[i, j] * self.factors[chunk, 0] - offset) * scale
                else:
                    self.total[i, j] += products[i, j] * (self.factors[chunk, 0] * scale)

    def first_column(self, i: Traced, lap: Traced) -> Traced:
        """Where in the tile a row of the operand starts."""
        return i // self.tile_n * self.fold_k + lap * self.chunk
