"""A large exact float32 GEMM, of which a launch before it splits one operand into bfloat16 pieces.

This is the BF16x6 of `backends/cuda/mma/bf16x6.py`. There every tile splits its B again, in shared memory and between
two barriers. Here TMA fetches the pieces, so warpgroups run freely, and one's arithmetic overlaps another's wgmma.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

import tilewright.language as T
from tilewright.backends.cuda.mma.bf16x6 import HIGH_BITS, LEVELS, ROUNDER, SCALE
from tilewright.ir.size import proves, round_up
from tilewright.kernels.core import tiles
from tilewright.kernels.core.epilogue import Epilogue, Point
from tilewright.kernels.core.launch import Params, Queue, Traced, extent_of
from tilewright.kernels.core.view import View
from tilewright.kernels.elementwise.pointwise import run_pointwise
from tilewright.kernels.gemm.accuracy import MOST_COARSE_K
from tilewright.kernels.gemm.dense import DenseGemm, GemmTiles, Matrix, gemm_kernel, is_k_major, sum_of
from tilewright.kernels.gemm.schedule import LINE_BYTES, GemmSchedule


def _pieces(whole: Traced) -> tuple[Traced, Traced, Traced]:
    def truncated(value: Traced) -> Traced:
        return T.reinterpret(T.reinterpret(value, "uint32") & HIGH_BITS, "float32")

    high = truncated(T.ieee_mul(whole, ROUNDER, "rz"))
    rest = (whole - high) * SCALE
    return high, truncated(rest), (rest - truncated(rest)) * SCALE


def _piece(number: int, point: Point) -> Traced:
    return _pieces(point.operands[0])[number]


_PIECES = tuple(partial(_piece, number) for number in range(len(LEVELS)))


def _split(queue: Queue, matrix: View) -> list[View]:
    """The pieces have the matrix's major axis, and rows of whole cache lines."""
    rows = matrix if is_k_major(matrix) else matrix.mT
    *others, length = rows.shape
    padded = (*others, round_up(length, LINE_BYTES // torch.bfloat16.itemsize))
    pieces = tuple(queue.empty(padded, torch.bfloat16).narrow(-1, 0, length) for _ in _PIECES)
    run_pointwise(queue, Epilogue(rows.shape, _PIECES, pieces, (rows,)))
    return [each if is_k_major(matrix) else each.mT for each in pieces]


@dataclass(frozen=True)
class PresplitTiles(GemmTiles):
    """`pieces` are those of B, or of A if the tile is transposed. The other operand is split in registers.

    If it `compensates`, what an addition to the total rounds off starts the next step's sum, as in Kahan summation.
    """

    pieces: tuple[Matrix, ...] = ()
    compensates: bool = False

    def work(self, params: Params, batch: Traced, row: Traced) -> list[tiles.Tiles]:
        return [tiles.Tiles(self.count(params, self.segments[0]), partial(self.whole_tile, params, batch, row))]

    @T.macro
    def whole_tile(self, params: Params, batch: Traced, row: Traced, column: Traced) -> None:
        [segment], schedule, order = self.segments, self.schedule, -1 if self.schedule.transposed else 1
        corner, tile_k = (row * schedule.tile_m, column * schedule.tile_n), schedule.tile_k
        (tall, wide), starts = (schedule.tile_m, schedule.tile_n)[::order], corner[::order]
        whole = segment.bs[0] if schedule.transposed else self.a
        assert isinstance(whole, Matrix)
        whole_tile = T.alloc_shared(whole.tile_shape(tall, tile_k), "float32")
        left = [T.alloc_fragment((tall, tile_k), "bfloat16") for _ in self.pieces]
        right = [T.alloc_shared(each.tile_shape(wide, tile_k), "bfloat16") for each in self.pieces]
        total, part = (T.alloc_fragment((tall, wide), "float32") for _ in range(2))
        T.clear(total)
        if self.compensates:
            T.clear(part)
        for step in T.Pipelined(T.ceildiv(extent_of(params, self.extents.k), tile_k), num_stages=2):
            whole.fetch(params, whole_tile, batch, starts[0], step)
            for piece, piece_tile in zip(self.pieces, right, strict=True):
                piece.fetch(params, piece_tile, batch, starts[1], step)
            for i, k in T.Parallel(tall, tile_k):
                values = _pieces(whole_tile[i, k] if whole.is_k_major else whole_tile[k, i])
                for held, value in zip(left, values, strict=True):
                    held[i, k] = value
            self.multiply(left, right, part, LEVELS[0])
            for level in LEVELS[1:]:
                for i, j in T.Parallel(tall, wide):
                    part[i, j] = part[i, j] * (1 / SCALE)
                self.multiply(left, right, part, level)
            for i, j in T.Parallel(tall, wide):
                before = total[i, j]
                total[i, j] += part[i, j]
                if self.compensates:
                    part[i, j] = (before - total[i, j] + part[i, j]) * SCALE**2
        self.redo_unless_finite(params, total, batch, starts)
        self.store(params, segment, [total], (batch, *corner))

    @T.macro
    def redo_unless_finite(self, params: Params, total: Traced, batch: Traced, starts: Params) -> None:
        """A tile with a sum that is not finite is computed again, by FMAs on the operands themselves."""
        assert isinstance(self.a, Matrix)
        left, right = (self.a, self.segments[0].bs[0])[:: -1 if self.schedule.transposed else 1]
        if not T.isfinite(sum_of(total)):
            T.clear(total)
            for k in T.serial(extent_of(params, self.extents.k)):
                for i, j in T.Parallel(*total.shape):
                    total[i, j] += left.at(params, batch, starts[0] + i, k) * right.at(params, batch, starts[1] + j, k)

    def multiply(self, left: Params, right: Params, part: Traced, pairs: Sequence[tuple[int, int]]) -> None:
        for i, j in pairs:
            is_first = (i, j) == LEVELS[0][0] and not self.compensates
            T.gemm(left[i], right[j], part, transpose_B=self.pieces[0].is_k_major, clear_accum=is_first)


def emit_presplit(queue: Queue, gemm: DenseGemm, schedule: GemmSchedule) -> None:
    shared, bodies = gemm.declared(schedule)
    signature, pieces = shared.copy(), _split(queue, gemm.a if schedule.transposed else gemm.bs[0][0])
    declared = tuple(Matrix.declare(signature, each) for each in pieces)
    compensates = not proves(gemm.k <= MOST_COARSE_K)
    queue.launch(gemm_kernel, signature, PresplitTiles(**vars(bodies), pieces=declared, compensates=compensates))
