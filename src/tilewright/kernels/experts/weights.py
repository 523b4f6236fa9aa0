"""How a tile of the experts' GEMM fetches its weights, and multiplies by them: as they are, or dequantised."""

from dataclasses import dataclass
from functools import partial

import tilewright.language as T
from tilewright.ir.dtypes import DType
from tilewright.kernels.core.launch import Params, Signature, Traced
from tilewright.kernels.core.view import View
from tilewright.kernels.experts.heuristics import ExpertSchedule
from tilewright.kernels.gemm.columns import Columns, Segment
from tilewright.kernels.gemm.dense import Matrix, is_k_major
from tilewright.kernels.gemm.dequant import as_index, reader
from tilewright.kernels.gemm.packed import BOX_BYTES, multiply_packed
from tilewright.language.core.formats import WeightFormat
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
    def declare(signature: Signature, weight: View, segment: Segment, *, exact: bool) -> "PlainWeights":
        # Alternate rows of a K-major weight are a matrix too, but no copy can fetch alternate elements.
        interleaved = segment[0].strides != (1,) and not is_k_major(weight)
        parts = [weight] if interleaved else [_part(weight, each) for each in segment]
        return PlainWeights(tuple(Matrix.declare(signature, each) for each in parts), interleaved, exact)

    @property
    def accumulators(self) -> int:
        return len(self.bs)

    @T.macro
    def step(self, params: Params, schedule: ExpertSchedule, a_tile: Traced, totals: Params, *where: Traced) -> None:
        (expert, column, step), width = where, schedule.tile_n * (1 + self.interleaved)
        b_tiles = [T.alloc_shared(b.tile_shape(width, schedule.tile_k), a_tile.dtype) for b in self.bs]
        for b, b_tile in zip(self.bs, b_tiles, strict=True):
            b.fetch(params, b_tile, expert, column * width, step)
        for b, b_tile, total in zip(self.bs, b_tiles, totals, strict=True):
            if schedule.transposed:
                T.gemm(b_tile, a_tile, total, not b.is_k_major, True, exact=self.exact)
            else:
                T.gemm(a_tile, b_tile, total, False, b.is_k_major, exact=self.exact)


def _part(weight: View, columns: Columns) -> View:
    (count, _, k), (outer, row, inner) = weight.shape, weight.strides
    strides = outer, row * columns.strides[0], inner
    return weight.as_strided((count, columns.n, k), strides, weight.offset + columns.first * row)


def can_dequantize(format: WeightFormat) -> bool:
    """Whether a step has whole groups, or lies within one."""
    return format.group.bit_count() <= 1 and format.group != 1


@dataclass(frozen=True)
class PackedWeights:
    """Only wgmma's first operand may be in registers, so the tiles of packed weights are transposed."""

    codes: int
    scales: int
    format: WeightFormat
    segment: Segment
    exact: bool
    interleaved = False

    @property
    def accumulators(self) -> int:
        return len(self.segment)

    @T.macro
    def step(self, params: Params, schedule: ExpertSchedule, a_tile: Traced, totals: Params, *where: Traced) -> None:
        """A step's scales come in a box that TMA can fetch, which the next steps may fetch again."""
        (expert, column, step), format, tile_n, tile_k = where, self.format, schedule.tile_n, schedule.tile_k
        codes, scales, [stride] = params[self.codes], params[self.scales], self.segment[0].strides
        unit = 8 * BOX_BYTES // scales.dtype.bits // format.per_group
        groups = max(unit, tile_k // format.group if format.group else 0)
        first_group = step * tile_k // format.group if format.group else 0
        # Interleaved accumulators share their tiles.
        starts = [each.first + column * tile_n * stride for each in self.segment[::stride]]
        height, blocks = tile_n * stride, (tile_n * stride + 2 * format.rows - 2) // format.rows
        code_tiles = [T.alloc_shared((height, tile_k // format.per_word), codes.dtype) for _ in starts]
        scale_tiles = [T.alloc_shared((blocks, groups * format.per_group), scales.dtype) for _ in starts]
        for start, code_tile, scale_tile in zip(starts, code_tiles, scale_tiles, strict=True):
            T.copy(codes[expert, start, step * code_tile.shape[1]], code_tile)
            corner = first_group // groups * groups * format.per_group
            T.copy(scales[expert, start // format.rows, corner], scale_tile)

        def weight(part: int, i: Traced, k: Traced) -> Traced:
            tile, row = part // stride, i * stride + part % stride
            group = first_group % groups + (k // format.group if format.group else 0)
            n, k, block, group = map(as_index, (row, k, (starts[tile] % format.rows + row) // format.rows, group))
            scale = reader(scale_tiles[tile]), block, group
            return Value(format.widened(reader(code_tiles[tile]), n, k, scale, DType(str(a_tile.dtype))))

        multiply_packed([partial(weight, part) for part in range(len(totals))], a_tile, totals, self.exact)
