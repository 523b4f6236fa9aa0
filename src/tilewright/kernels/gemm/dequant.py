"""Skinny GEMM with packed weights on the tensor cores, at less than one instruction for each weight.

A masked word is a pair of denormal float16 numbers, so the codes are multiplied as they are, and a group's scale and
zero point are applied to its sums. The codes land in the registers in an order of their own. A launch ahead of the GEMM
*arranges* A to meet them: in that order, as float16, and scaled into its range.

The weights are wgmma's first operand, whose M is 64. A tile is narrower, so several of its groups along K are *folded*
into that operand, against as many groups of A. Only the blocks on the diagonal of the result are used.
"""

from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import ceil_div, constant
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.skinny_heuristics import SkinnySchedule
from tilewright.kernels.gemm.skinny_mainloops import FLOAT, Mainloop, Problem
from tilewright.language.core.formats import Format

HALF = "float16"
DENORMAL = 2.0**-24  # What the integer 1 is, read as float16.
HIGHEST_EXPONENT = 14  # A row's largest element is scaled to at least 2^14, and less than twice that.
BIAS, FRACTION_BITS = 127, 23  # Of float32.
THREADS, CHUNK = 256, 2048


@dataclass(frozen=True)
class Arranged:
    """The slots of the arranged rows and of their sums, by group and then row, and of what undoes each row's scale."""

    elements: int
    sums: int
    scales: int


def _source(packing: Format, k: Traced) -> tuple[Traced, Traced, Traced]:
    """The code that stands at `k` in a group of the tall operand: its word, its byte of a half, and its bit there.

    Of every eight columns a lane holds a pair (PTX ISA, "Matrix fragments for mma.m16n8k16"). So each lane takes a
    run of whole words, and a pair is the same place in both halves of one. Any other order would only be slower.
    """
    lane, pair, pairs = k // 2 % 4, k // 8, packing.per_word // 2
    bit = pair % pairs * packing.bits
    return lane * (packing.group // packing.per_word // 4) + pair // pairs, bit // 8, bit % 8


def _power_of_two(exponent: Traced) -> Traced:
    return T.reinterpret((exponent + BIAS) << FRACTION_BITS, FLOAT)


def arrange_kernel(types: Params, packing: Format, padded_m: int, problem_k: int) -> Traced:
    """Each block finds its row's largest element for itself, and arranges one chunk."""
    groups = CHUNK // packing.group

    @T.prim_func
    def arrange_rows(*params: list(types)) -> None:  # type: ignore[valid-type]
        a, elements, sums, scales = params
        with T.Kernel(ceil_div(problem_k, CHUNK), padded_m, threads=THREADS) as (chunk, row):
            values, totals = T.alloc_fragment((groups, packing.group), FLOAT), T.alloc_fragment((groups,), FLOAT)
            sizes, largest = T.alloc_fragment((1, CHUNK), FLOAT), T.alloc_fragment((1,), FLOAT)
            for group, k in T.Parallel(groups, packing.group):
                word, byte, bit = _source(packing, k)
                place = (k % 2 * 16 + byte * 8 + bit) // packing.bits
                values[group, k] = a[row, chunk * CHUNK + group * packing.group + word * packing.per_word + place]
            T.clear(sizes)
            for other in T.serial(ceil_div(problem_k, CHUNK)):
                for k in T.Parallel(CHUNK):
                    sizes[0, k] = T.max(sizes[0, k], T.abs(T.cast(a[row, other * CHUNK + k], FLOAT)))
            T.reduce_max(sizes, largest, dim=1)
            exponent = (T.reinterpret(largest[0], "int32") >> FRACTION_BITS) - BIAS - HIGHEST_EXPONENT
            exponent = T.max(exponent, 1 - BIAS)
            for group, k in T.Parallel(groups, packing.group):
                values[group, k] *= _power_of_two(-exponent)
                gain = _power_of_two(-_source(packing, k)[2])
                elements[(chunk * groups + group) * padded_m + row, k] = values[group, k] * gain
            T.reduce_sum(values, totals, dim=1)
            for group in T.Parallel(groups):
                sums[(chunk * groups + group) * padded_m + row] = totals[group] * DENORMAL
            if chunk == 0:
                scales[row] = _power_of_two(exponent)

    return arrange_rows


def arrange(queue: Queue, a: View, packing: Format, padded_m: int) -> tuple[View, ...]:
    """The tensors that `Arranged` stands for."""
    problem_k = constant(a.shape[1])
    count = problem_k // packing.group * padded_m
    results = (
        queue.empty((count, packing.group), torch.float16),
        queue.empty((count,), torch.float32),
        queue.empty((padded_m,), torch.float32),
    )
    signature = Signature()
    for each in (a, *results):
        signature.tensor(each)
    queue.launch(arrange_kernel, signature, packing, padded_m, problem_k)
    return results


class FoldedMainloop(Mainloop):
    def __init__(self, params: Params, problem: Problem, schedule: SkinnySchedule, a: Arranged) -> None:
        super().__init__(params, problem, schedule)
        self.a, self.scales, self.folds = a, params[a.scales], schedule.folds
        self.m, groups = int(self.scales.shape[0]), schedule.tile_k // self.packing.group
        self.rounds, self.shape = groups // self.folds, (self.folds * self.tile_n, self.folds * self.m)
        self.a_tile = T.alloc_shared((groups * self.m, self.packing.group), HALF)
        self.a_sums = T.alloc_shared((groups * self.m,), FLOAT)
        self.total = T.alloc_fragment(self.shape, FLOAT)
        self.diagonal = T.alloc_shared((self.folds, self.tile_n, self.m), FLOAT)
        self.sums = T.alloc_shared((self.tile_n, self.m), FLOAT)

    def code(self, i: Traced, group: Traced, k: Traced) -> Traced:
        packing = self.packing
        word, byte, bit = _source(packing, k)
        codes = T.cast(self.tiles[0][i, group * (packing.group // packing.per_word) + word], "uint32")
        pair = (codes >> byte * 8) & ((2**packing.bits - 1) * 0x10001 << bit)
        return T.reinterpret(T.cast(pair >> k % 2 * 16, "uint16"), HALF)

    def start(self) -> None:
        T.clear(self.total)

    @T.macro
    def multiply(self, step: Traced) -> None:
        tall, wide = self.shape
        T.copy(self.params[self.a.elements][step * self.rounds * wide, 0], self.a_tile)
        T.copy(self.params[self.a.sums][step * self.rounds * wide], self.a_sums)
        for lap in range(self.rounds):
            codes, products = T.alloc_fragment((tall, self.packing.group), HALF), T.alloc_fragment(self.shape, FLOAT)
            for i, k in T.Parallel(tall, self.packing.group):
                codes[i, k] = self.code(i % self.tile_n, lap * self.folds + i // self.tile_n, k)
            T.gemm(codes, self.a_tile[lap * wide : (lap + 1) * wide, :], products, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(tall, wide):
                scale, zero = self.scale_and_zero(i % self.tile_n, lap * self.folds + i // self.tile_n)
                self.total[i, j] += products[i, j] * scale
                self.total[i, j] += self.a_sums[lap * wide + j] * zero

    @T.macro
    def finish(self) -> None:
        for i, j in T.Parallel(*self.shape):
            if i // self.tile_n == j // self.m:
                self.diagonal[i // self.tile_n, i % self.tile_n, j % self.m] = self.total[i, j]
        for i, row in T.Parallel(self.tile_n, self.m):
            folds = [self.diagonal[fold, i, row] for fold in range(self.folds)]
            self.sums[i, row] = sum(folds[1:], folds[0]) * (1 / DENORMAL) * self.scales[row]
