"""The dense GEMM in fp8, with scales for blocks along K.

The tensor cores keep too few bits of a long fp8 sum. So they multiply one block at a time, and its product is
*promoted*: scaled, and added to a total in float32 registers. Scales that are constant along K belong in the epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

import tilewright.language as T
from tilewright.ir.size import constant
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Params, Queue, Traced, extent_of
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.gemm.columns import Segment
from tilewright.kernels.gemm.dense import DeclaredSegment, DenseGemm, GemmTiles, Matrix, gemm_kernel
from tilewright.kernels.gemm.packed import Scales
from tilewright.kernels.gemm.schedule import SCALED_BLOCK, GemmSchedule, promoted_width

LEAST_SPAN = 32  # Accumulators start at multiples of this many columns of a B that has scales.


@dataclass(frozen=True)
class Scaling:
    """Which operands are followed by float32 scales. With blocks of `SCALED_BLOCK`, A's are (blocks along K, M), and a
    B's are (blocks along N, blocks along K). With neither, a GEMM need not be one that `promotes`."""

    of_a: bool = False
    of_b: bool = False
    promotes: bool = True


@dataclass(frozen=True, kw_only=True)
class ScaledTiles(GemmTiles):
    """`a_scales` is a slot, and `b_scales` has those of each B of each segment. A `span` of columns shares a scale."""

    a_scales: int | None
    b_scales: tuple[tuple[Scales, ...], ...]
    span: int

    def allocate(self, params: Params) -> Params:
        (m, k), n = (self.schedule.tile_m, SCALED_BLOCK), self.schedule.tile_n * self.parts
        b_tile = T.alloc_shared((n, k), self.segments[0].bs[0].access.dtype)
        a = T.alloc_shared((m, k), self.dtype), T.alloc_shared((m,), "float32")
        return a, [b_tile], [T.alloc_fragment((m, n), "float32")]

    @T.macro
    def mainloop(
        self, params: Params, buffers: Params, batch: Traced, row: Traced, segment: DeclaredSegment, column: Traced
    ) -> None:
        ((a_tile, of_a), [b_tile], [total]), top = buffers, row * self.schedule.tile_m
        assert isinstance(self.a, Matrix)
        (tile_m, width), wide = total.shape, promoted_width(total.shape[1])
        span = gcd(wide, self.span) if self.b_scales else wide
        part = T.alloc_fragment((tile_m, wide), "float32")
        scales = [T.alloc_fragment((tile_m,), "float32") for _ in range(0, width, span)]
        for step in self.steps(T.ceildiv(extent_of(params, self.extents.k), SCALED_BLOCK)):
            self.a.fetch(params, a_tile, batch, top, step)
            self.fetch_bs(params, segment, [b_tile], batch, column, step)
            if self.a_scales is not None:
                T.copy(params[self.a_scales][step, top], of_a)
            for number, scale in enumerate(scales):
                of_b = self.b_scale(params, segment, column, number * span, step)
                for i in T.Parallel(tile_m):
                    scale[i] = of_b if self.a_scales is None else of_a[i] * of_b
            for first in list(range(0, width, wide)):
                T.gemm(a_tile, b_tile[first : first + wide, :], part, transpose_B=True, clear_accum=True)
                for start in list(range(first, first + wide, span)):
                    for i, j in T.Parallel(tile_m, span):
                        total[i, start + j] += part[i, start - first + j] * scales[start // span][i]

    def b_scale(self, params: Params, segment: DeclaredSegment, column: Traced, start: int, step: Traced) -> Traced:
        """They are so few that L1 keeps them."""
        if not self.b_scales:
            return 1.0
        own, at = self.place(segment, column, start)
        scales = self.b_scales[self.segments.index(segment)][own]
        return params[scales.slot][scales.row(params, at), step]


class ScaledGemm(DenseGemm):
    """The operands are A and each B, all K-major, and each followed by its scales if the `scaling` says so."""

    def __init__(self, arguments: Arguments, segments: Sequence[Segment], scaling: Scaling, machine: Machine) -> None:
        a, others = arguments.operands[0], arguments.operands[1 + scaling.of_a :]
        bs, self.b_scales = (others[::2], others[1::2]) if scaling.of_b else (others, ())
        super().__init__(replace(arguments, operands=[a, *bs]), segments, a.dtype, None, machine)
        self.a_scales = arguments.operands[1] if scaling.of_a else None
        scale_bytes = scaling.of_b * 4 / SCALED_BLOCK**2
        self.problem = replace(self.problem, converted_bytes=0, promotes=True, scale_bytes=scale_bytes)

    def emit(self, queue: Queue, schedule: GemmSchedule) -> None:
        shared, bodies = self.declared(replace(schedule, joined=self.problem.gemms > 1))
        signature, segments = shared.copy(), self.segments if self.b_scales else ()
        of_a = None if self.a_scales is None else signature.tensor(self.a_scales)
        of_b = tuple(Scales.declare(signature, self.b_scales, SCALED_BLOCK, each) for each in segments)
        starts = (constant(x) for each in segments for own in each for x in (own.first, *own.strides[:-1]))
        span = gcd(SCALED_BLOCK, bodies.run, *starts)
        queue.launch(gemm_kernel, signature, ScaledTiles(**vars(bodies), a_scales=of_a, b_scales=of_b, span=span))
