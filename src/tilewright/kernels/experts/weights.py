"""How a tile of the experts' GEMM fetches its weights, and multiplies by them: as they are, or dequantised."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import tilewright.language as T
from tilewright.ir.expr import Expr
from tilewright.kernels.core.launch import Params, Signature, Traced
from tilewright.kernels.core.view import View
from tilewright.kernels.experts.heuristics import ExpertSchedule
from tilewright.kernels.gemm.columns import Columns, Segment
from tilewright.kernels.gemm.dense import Matrix, is_k_major
from tilewright.kernels.gemm.dequant import as_index
from tilewright.kernels.gemm.packed import PackedTile, are_streamed, multiply_packed
from tilewright.language.core.formats import Reader, WeightFormat
from tilewright.language.types.values import Value


@dataclass(frozen=True)
class PlainWeights:
    """Each of `bs` is over (expert, N, K), and has an accumulator.

    If they are `interleaved`, the one accumulator is twice as wide, and the epilogue pairs its columns.
    """

    bs: tuple[Matrix, ...]
    interleaved: bool
    exact: bool

    @staticmethod
    def declare(
        signature: Signature, weight: View, segment: Segment, *, exact: bool, is_streamed: bool
    ) -> "PlainWeights":
        # Alternate rows of a K-major weight are a matrix too, but no copy can fetch alternate elements.
        interleaved = segment[0].strides != (1,) and not is_k_major(weight)
        parts = [weight] if interleaved else [part_of(weight, each) for each in segment]
        return PlainWeights(tuple(_declared(signature, each, is_streamed) for each in parts), interleaved, exact)

    @property
    def accumulators(self) -> int:
        return len(self.bs)

    @T.macro
    def step(self, params: Params, schedule: ExpertSchedule, a_tile: Traced, totals: Params, *where: Traced) -> None:
        (expert, left, step), width = where, schedule.tile_n * (1 + self.interleaved)
        b_tiles = [T.alloc_shared(b.tile_shape(width, schedule.tile_k), a_tile.dtype) for b in self.bs]
        for b, b_tile in zip(self.bs, b_tiles, strict=True):
            b.fetch(params, b_tile, expert, left * (1 + self.interleaved), step)
        for b, b_tile, total in zip(self.bs, b_tiles, totals, strict=True):
            if schedule.transposed:
                T.gemm(b_tile, a_tile, total, not b.is_k_major, True, exact=self.exact)
            else:
                T.gemm(a_tile, b_tile, total, False, b.is_k_major, exact=self.exact)


def _declared(signature: Signature, weight: View, is_streamed: bool) -> Matrix:
    return replace(Matrix.declare(signature, weight), is_streamed=is_streamed)


def part_of(whole: View, columns: Columns) -> View:
    """What one accumulator needs of a tensor of (experts, N, ...)."""
    (count, _, *rest), (outer, row, *inner) = whole.shape, whole.strides
    strides = outer, row * columns.strides[0], *inner
    return whole.as_strided((count, columns.n, *rest), strides, whole.offset + columns.first * row)


@dataclass(frozen=True)
class PackedWeights:
    """Each accumulator has its `codes`, its `scales`, and its `columns` of the weight. Tiles are transposed.

    Scales that `are_streamed` have the same rows as the codes. Others are the whole weight's.
    """

    codes: tuple[Matrix, ...]
    scales: tuple[int, ...]
    columns: Segment
    format: WeightFormat
    exact: bool
    interleaved = False

    @staticmethod
    def declare(
        signature: Signature,
        stored: Sequence[View],
        segment: Segment,
        format: WeightFormat,
        *,
        exact: bool,
        is_streamed: bool,
    ) -> "PackedWeights":
        codes, scales = stored
        return PackedWeights(
            tuple(_declared(signature, part_of(codes, each), is_streamed) for each in segment),
            tuple(signature.tensor(part_of(scales, each) if are_streamed(format) else scales) for each in segment),
            segment,
            format,
            exact,
        )

    @property
    def accumulators(self) -> int:
        return len(self.codes)

    @T.macro
    def step(self, params: Params, schedule: ExpertSchedule, a_tile: Traced, totals: Params, *where: Traced) -> None:
        (expert, left, step), weights = where, []

        def unstreamed(scales: Traced, columns: Columns, i: Traced) -> Reader:
            row = as_index(columns.at(left + i) // self.format.rows)

            def read(_: Expr, group: Expr) -> Expr:
                return as_index(scales[expert, Value(row), Value(group)])

            return read

        for codes, slot, columns in zip(self.codes, self.scales, self.columns, strict=True):
            tile = PackedTile(self.format, schedule.tile_n, schedule.tile_k, str(params[slot].dtype))
            codes.fetch(params, tile.codes, expert, left, step)
            if are_streamed(self.format):
                T.copy(params[slot][expert, left, tile.scale_column(step)], tile.scales)
            scales = partial(unstreamed, params[slot], columns)
            weights.append(partial(tile.weight, step, dtype=str(a_tile.dtype), unstreamed=scales))
        multiply_packed(weights, a_tile, totals, self.exact)
