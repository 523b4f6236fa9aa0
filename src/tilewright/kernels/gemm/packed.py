"""The dense GEMM on packed weights, whose prologue dequantises them. No weight is ever unpacked in memory.

Only wgmma's first operand may be in registers, so a tile computes the transposed product. Each weight is then widened
once for all the tile's rows of A, on its way from shared memory to the tensor cores.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, product
from math import gcd

import torch

import tilewright.language as T
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr
from tilewright.ir.size import ceil_div, constant
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, value_of
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.columns import Segment
from tilewright.kernels.gemm.dense import DeclaredSegment, DenseGemm, GemmTiles, Matrix, gemm_kernel
from tilewright.kernels.gemm.dequant import as_index, reader
from tilewright.kernels.gemm.schedule import ROUND_K, GemmSchedule
from tilewright.language.core.formats import Reader, WeightFormat
from tilewright.language.types.values import Value

BOX_BYTES = 16  # A TMA box starts at a multiple of this, and is as long as one.


@dataclass(frozen=True)
class Scales:
    """The matrix at `slot` has a row for every `rows` of a weight, in which an accumulator starts at row `first`."""

    slot: int
    rows: int
    first: SizeParam

    @staticmethod
    def declare(signature: Signature, views: Sequence[View], rows: int, segment: Segment) -> "tuple[Scales, ...]":
        return tuple(Scales(signature.tensor(views[x.weight]), rows, signature.size(x.first)) for x in segment)

    def row(self, params: Params, column: Traced) -> Traced:
        return (value_of(params, self.first) + column) // self.rows


def are_streamed(format: WeightFormat) -> bool:
    """Whether scales come with each step's codes. Other formats have so few that they are read where they lie."""
    return format.rows == 1 and format.group > 0


def scale_columns(format: WeightFormat, itemsize: int, tile_k: int) -> int:
    """How wide a box must be to hold any step's scales, if they are streamed."""
    unit, count = BOX_BYTES // itemsize, ceil_div(tile_k, format.group) * format.per_group
    is_regular = max(tile_k, format.group) % min(tile_k, format.group) == 0 and max(unit, count) % min(unit, count) == 0
    return constant(ceil_div(count if is_regular else count + format.per_group + unit - 1, unit)) * unit


class PackedTile:
    """A step's codes for `tile_n` rows of a weight, and their scales if those `are_streamed`.

    The caller fills `codes` from column `step * codes.shape[1]`, and `scales` from `scale_column(step)`.
    """

    def __init__(self, format: WeightFormat, tile_n: int, tile_k: int, scales_dtype: str) -> None:
        self.format, self.tile_k, self.unit = format, tile_k, BOX_BYTES // DType(scales_dtype).bytes
        self.codes = T.alloc_shared((tile_n, tile_k // format.per_word), str(format.storage))
        if are_streamed(format):
            columns = scale_columns(format, DType(scales_dtype).bytes, tile_k)
            self.scales = T.alloc_shared((tile_n, columns), scales_dtype)

    def scale_column(self, step: Traced) -> Traced:
        return step * self.tile_k // self.format.group * self.format.per_group // self.unit * self.unit

    def weight(self, step: Traced, i: Traced, k: Traced, dtype: str, unstreamed: Callable[[Traced], Reader]) -> Traced:
        """At (i, k) of the tile. `unstreamed(i)` reads the scales of row `i`, where they lie."""
        format, group = self.format, 0
        if format.group:
            even = gcd(format.group, self.tile_k)  # So many neighbours share a scale, whatever the step.
            group = (step * self.tile_k + k // even * even) // format.group
        if are_streamed(format):
            first = self.scale_column(step) // format.per_group
            scales, group = reader(self.scales), (group - first) % (self.scales.shape[1] // format.per_group)
        else:
            scales = unstreamed(i)
        block = scales, as_index(i), as_index(group)
        return Value(format.widened(reader(self.codes), as_index(i), as_index(k), block, DType(dtype)))


@T.macro
def multiply_packed(
    weights: Sequence[Callable[[Traced, Traced], Traced]], a_tile: Traced, totals: Params, exact: bool = False
) -> None:
    """Adds each of `weights` times the transpose of `a_tile` to its total.

    Two operands take turns, so that one is widened while the tensor cores read the other.
    """
    tile_n, size = totals[0].shape[0], min(ROUND_K, a_tile.shape[1])
    rounds = list(product(range(0, a_tile.shape[1], size), zip(weights, totals, strict=True)))
    operands = [T.alloc_fragment((tile_n, size), a_tile.dtype) for _ in rounds[:2]]
    for (start, (weight, total)), widened in zip(rounds, cycle(operands)):
        for i, k in T.Parallel(tile_n, size):
            widened[i, k] = weight(i, start + k)
        T.gemm(widened, a_tile[:, start : start + size], total, transpose_B=True, exact=exact)


@dataclass(frozen=True, kw_only=True)
class PackedTiles(GemmTiles):
    """The Bs are the codes. `scales` has those of each B of each segment."""

    format: WeightFormat
    scales: tuple[tuple[Scales, ...], ...]

    def allocate(self, params: Params) -> Params:
        schedule, dtype = self.schedule, str(params[self.scales[0][0].slot].dtype)
        packed = [PackedTile(self.format, schedule.tile_n, schedule.tile_k, dtype) for _ in range(self.parts)]
        totals = [T.alloc_fragment((schedule.tile_n, schedule.tile_m), "float32") for _ in packed]
        return T.alloc_shared((schedule.tile_m, schedule.tile_k), self.dtype), packed, totals

    @T.macro
    def mainloop(
        self, params: Params, buffers: Params, batch: Traced, row: Traced, segment: DeclaredSegment, column: Traced
    ) -> None:
        (a_tile, packed, totals), scales = buffers, self.scales[self.segments.index(segment)]
        assert isinstance(self.a, Matrix)

        def unstreamed(part: int, i: Traced) -> Reader:
            own, at = self.place(segment, column, part * self.schedule.tile_n, i)

            def read(_: Expr, index: Expr) -> Expr:
                return reader(params[scales[own].slot])(as_index(scales[own].row(params, at)), index)

            return read

        for step in self.steps(T.ceildiv(extent_of(params, self.extents.k), self.schedule.tile_k)):
            self.a.fetch(params, a_tile, batch, row * self.schedule.tile_m, step)
            self.fetch_bs(params, segment, [each.codes for each in packed], batch, column, step)
            if are_streamed(self.format):
                for own, at, piece in self.runs(segment, column, [each.scales for each in packed]):
                    T.copy(params[scales[own].slot][scales[own].row(params, at), packed[0].scale_column(step)], piece)
            weights = [
                partial(each.weight, step, dtype=self.dtype, unstreamed=partial(unstreamed, part))
                for part, each in enumerate(packed)
            ]
            multiply_packed(weights, a_tile, totals, self.exact)


class PackedGemm(DenseGemm):
    """The operands are A, and the codes and the scales of each weight."""

    def __init__(
        self,
        arguments: Arguments,
        segments: Sequence[Segment],
        dtype: torch.dtype,
        format: WeightFormat,
        machine: Machine,
    ) -> None:
        a, *stored = arguments.operands
        super().__init__(replace(arguments, operands=[a, *stored[::2]]), segments, dtype, None, machine)
        self.format, self.scales = format, stored[1::2]
        per_k = self.scales[0].itemsize * format.per_group / format.group if are_streamed(format) else 0
        self.problem = replace(self.problem, converted_bytes=0, code_bits=format.bits, scale_bytes=per_k)

    def emit(self, queue: Queue, schedule: GemmSchedule) -> None:
        shared, bodies = self.declared(schedule)
        signature = shared.copy()
        scales = tuple(Scales.declare(signature, self.scales, self.format.rows, each) for each in self.segments)
        streamed = [x.slot for each in scales for x in each if bodies.constants and are_streamed(self.format)]
        bodies = replace(bodies, constants=(*bodies.constants, *streamed))
        queue.launch(gemm_kernel, signature, PackedTiles(**vars(bodies), format=self.format, scales=scales))
