"""Dense GEMM, and convolution as an implicit GEMM, with any epilogue: one kernel.

A tile multiplies A by one or several N-ranges of the Bs, and hands all the accumulators to its epilogue, so SwiGLU,
RoPE and a merged QKV projection are the same thing. Segments of unequal widths lie side by side in the grid, as a
grouped GEMM. A convolution only fetches its A differently.
"""

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Protocol, TypeAlias

import torch

import tilewright.language as T
from tilewright.backends.cuda.chips import Feature
from tilewright.backends.cuda.mma import bf16x6
from tilewright.ir.size import (
    Size,
    ceil_div,
    hint,
    product,
)
from tilewright.kernels.core import tiles
from tilewright.kernels.core.access import Access, Space, fetch_tile, is_aligned
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Declared, Epilogue
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, dtype_name, extent_of
from tilewright.kernels.core.schedules import Schedules
from tilewright.kernels.core.template import Arguments, Operand, Result, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.columns import Columns, Segment, longest_run
from tilewright.kernels.gemm.heuristics import gemm_schedules
from tilewright.kernels.gemm.schedule import (
    ASKED_STAGES,
    LINE_BYTES,
    GemmProblem,
    GemmSchedule,
    box_starts,
    epilogue_shares,
    is_trimmed,
)

Pair = tuple[int, int]
MOST_GEMMS = 4


def is_k_major(view: View) -> bool:
    """Whether a tile of the (..., M or N, K) operand is fetched with K as its contiguous axis."""
    (extent, k), strides = view.shape[-2:], view.strides
    return strides[-2] != 1 or extent == 1 or (strides[-1] == 1 and k != 1)


@dataclass(frozen=True)
class Matrix:
    """An operand over (batch, M or N, K) if it `is_k_major` in memory, and otherwise over (batch, K, M or N).

    TMA fills rows beyond a tensor's end several times more slowly than it fetches others. No result that is kept
    depends on them, so one that `trims` fetches its tiles in several boxes, and those beyond the end from row 0.
    """

    access: Access
    is_k_major: bool
    trims: bool = False
    is_streamed: bool = False

    @staticmethod
    def declare(signature: Signature, view: View, machine: Machine | None = None) -> "Matrix":
        """`view` is (..., M or N, K)."""
        k_major = is_k_major(view)
        view = view if k_major else view.mT
        space = Space(signature, view.shape, (product(view.shape[:-2]), *view.shape[-2:]))
        trims = machine is not None and is_trimmed(machine, k_major, _pitch(view)) and is_aligned(view)
        return Matrix(space.access(view, keep=(1, 2)), k_major, trims)

    def tile_shape(self, extent: int, k: int) -> Pair:
        return (extent, k) if self.is_k_major else (k, extent)

    def at(self, params: Params, batch: Traced, index: Traced, k: Traced) -> Traced:
        return self.access.load(params, (batch, index, k) if self.is_k_major else (batch, k, index))

    def fetch(self, params: Params, tile: Traced, batch: Traced, start: Traced, step: Traced) -> None:
        height, width = tile.shape
        corner = (batch, start, step * width) if self.is_k_major else (batch, step * height, start)
        region = self.access.region(params, corner, {1: height, 2: width})
        extent = params[self.access.slot].shape[-2]
        cuts = box_starts(extent if isinstance(extent, int) else None, height) if self.trims else [0]
        if self.access.dtype == tile.dtype and len(cuts) > 1:
            for first, end in pairwise((*cuts, height)):
                row = T.if_then_else(start + first < extent, start + first, 0) if first else start
                box = self.access.region(params, (batch, row, step * width), {1: end - first, 2: width})
                fetch_tile(box, tile[first:end, :], is_streamed=self.is_streamed)
        elif self.access.dtype == tile.dtype:
            fetch_tile(region, tile, is_streamed=self.is_streamed)
        else:  # Fetching the elements as they are keeps the load asynchronous.
            raw = T.alloc_shared(tile.shape, self.access.dtype)
            T.copy(region, raw)
            T.copy(raw, tile)


class Gathered(Protocol):
    """An implicit GEMM's A, in terms of a kernel's parameters. It is fetched as a `Matrix` is, but by tile number."""

    @property
    def is_k_major(self) -> bool: ...

    def tile_shape(self, extent: int, k: int) -> Pair: ...

    def steps(self, params: Params, batch: Traced, tile_k: int) -> Traced: ...

    def fetch(self, params: Params, tile: Traced, batch: Traced, number: Traced, step: Traced) -> None: ...

    def in_b(self, params: Params, batch: Traced, step: Traced, tile_k: int) -> tuple[Traced, Traced]:
        """The batch and the step at which B has what that step multiplies."""

    def mend(self, params: Params, b: Matrix, total: Traced, corner: Params, transposed: bool = False) -> None:
        """May change the finished sums of the tile at `corner`, before its epilogue."""


class Gather(Protocol):
    """How an implicit GEMM finds its A in a tensor, as a convolution does in an image. It is given both operands."""

    @property
    def is_exact(self) -> bool:
        """Whether float32 is not to be rounded to TF32, even where PyTorch's switch allows that."""

    @property
    def mends(self) -> bool:
        """Whether `Gathered.mend` does anything."""

    def sizes(self, a: Sequence[Size], b: Sequence[Size]) -> tuple[Size, Size, Size]:
        """The batches, M, and about how long K is."""

    def b_needs(self, dtype: torch.dtype) -> Operand: ...

    def result(self, a: Type, b: Type) -> Result: ...

    def k_unit(self, b: Sequence[Size]) -> int:
        """See `GemmProblem`."""

    def declare(self, signature: Signature, a: View, b: View) -> Gathered: ...


def sum_of(total: Traced) -> Traced:
    """Of a whole accumulator. It shows every thread whether any element is infinite or NaN."""
    sums, whole = T.alloc_fragment(total.shape[:1], total.dtype), T.alloc_fragment((1,), total.dtype)
    T.reduce_sum(total, sums, dim=1)
    T.reduce_sum(sums, whole, dim=0)
    return whole[0]


@dataclass(frozen=True)
class Extents:
    batches: SizeParam
    m: SizeParam
    k: SizeParam


@dataclass(frozen=True)
class DeclaredSegment:
    """Each of `bs` starts at its accumulator's first column, and `columns` goes on from there for `n` of them."""

    bs: tuple[Matrix, ...]
    columns: Columns
    n: SizeParam
    epilogue: Declared


def _pieces(buffers: Sequence[Traced], count: int, axis: int) -> list[Traced]:
    """Each buffer cut into `count` along `axis`."""
    if count == 1:
        return list(buffers)
    size = buffers[0].shape[axis] // count
    ranges = [slice(k * size, (k + 1) * size) for k in range(count)]
    return [buffer[each, :] if axis == 0 else buffer[:, each] for buffer in buffers for each in ranges]


@dataclass(frozen=True)
class GemmTiles:
    """The tile bodies of one launch. A tile has `parts` N-ranges of `tile_n`, dealt out to a segment's accumulators.

    The parts are fetched in runs of `run` columns. All segments fill the same buffers in the same way, so that one
    TMA pipeline serves them all. The `further` bodies add GEMMs of their own to the one segment's accumulators.
    The parameters in `constants` are weights, whose first tiles need not wait for the kernel before. The epilogue
    of a split tile is done in so many `shares`.
    """

    a: Matrix | Gathered
    segments: tuple[DeclaredSegment, ...]
    extents: Extents
    dtype: str
    exact: bool
    schedule: GemmSchedule
    parts: int
    run: int
    constants: tuple[int, ...] = ()
    further: "tuple[GemmTiles, ...]" = ()
    shares: int = 1

    def tile_n(self, segment: DeclaredSegment) -> int:
        return self.parts // len(segment.bs) * self.schedule.tile_n

    @property
    def free_bytes(self) -> int:
        """A block that has no further tile is done with its stages. Half of them are for the epilogue's subtiles."""
        schedule = self.schedule
        stage = (schedule.tile_m + self.parts * schedule.tile_n) * schedule.tile_k * T.dtype(self.dtype).bytes
        return min(schedule.stages, ASKED_STAGES) * stage // 2 * schedule.one_wave

    def count(self, params: Params, segment: DeclaredSegment) -> Traced:
        return T.ceildiv(extent_of(params, segment.n), self.tile_n(segment))

    @T.macro
    def allocate(self, params: Params) -> Params:
        """The tile of A, those of the Bs, and the accumulators."""
        schedule, joined = self.schedule, self.parts if self.schedule.joined else 1
        m, n, k = schedule.tile_m, schedule.tile_n * joined, schedule.tile_k
        a_tile = T.alloc_shared(self.a.tile_shape(m, k), self.dtype)
        b_tiles = [
            T.alloc_shared(self.segments[0].bs[0].tile_shape(n, k), self.dtype) for _ in range(0, self.parts, joined)
        ]
        wide = "float64" if self.dtype == "float64" else "float32"
        totals = [T.alloc_fragment((n, m) if schedule.transposed else (m, n), wide) for _ in b_tiles]
        return a_tile, b_tiles, totals

    def work(self, params: Params, batch: Traced, row: Traced) -> list[tiles.Tiles]:
        """The tiles of one row of the grid. This allocates their buffers."""
        body = partial(self.tile, params, self.allocate(params), batch, row)
        return [tiles.Tiles(self.count(params, each), partial(body, each)) for each in self.segments]

    def place(self, segment: DeclaredSegment, column: Traced, start: int, offset: Traced = 0) -> tuple[int, Traced]:
        """Counting through all the parts of a tile: which B has the column at `start + offset`, and where."""
        own, start = divmod(start, self.tile_n(segment))
        return own, segment.columns.at(column * self.tile_n(segment) + start + offset)

    def runs(self, segment: DeclaredSegment, column: Traced, buffers: Params) -> list[tuple[int, Traced, Traced]]:
        """The `place` of each run, and its piece of `buffers`, which between them hold all the parts."""
        starts = range(0, self.parts * self.schedule.tile_n, self.run)
        pairs = zip(starts, _pieces(buffers, len(starts) // len(buffers), axis=0), strict=True)
        return [(*self.place(segment, column, start), piece) for start, piece in pairs]

    def fetch_bs(self, params: Params, segment: DeclaredSegment, b_tiles: Params, *where: Traced) -> None:
        batch, column, step = where
        for own, start, piece in self.runs(segment, column, b_tiles):
            segment.bs[own].fetch(params, piece, batch, start, step)

    def steps(self, count: Traced) -> Traced:
        return T.Pipelined(count, num_stages=min(self.schedule.stages, ASKED_STAGES), split=self.schedule.split)

    @T.macro
    def tile(
        self, params: Params, buffers: Params, batch: Traced, row: Traced, segment: DeclaredSegment, column: Traced
    ) -> None:
        for total in buffers[2]:
            T.clear(total)
        self.mainloop(params, buffers, batch, row, segment, column)
        for each in self.further:
            each.mainloop(params, buffers, batch, row, each.segments[0], column)
        top, left = row * self.schedule.tile_m, column * self.tile_n(segment)
        if not isinstance(self.a, Matrix):
            [b], [total] = segment.bs, buffers[2]
            self.a.mend(params, b, total, (batch, top, left), self.schedule.transposed)
        if self.shares > 1:
            self.store_in_shares(params, segment, buffers[2][0], (batch, top, left))
        else:
            self.store(params, segment, buffers[2], (batch, top, left))

    @T.macro
    def mainloop(
        self, params: Params, buffers: Params, batch: Traced, row: Traced, segment: DeclaredSegment, column: Traced
    ) -> None:
        (a_tile, b_tiles, totals), a, b, schedule = buffers, self.a, segment.bs[0], self.schedule
        k, tile_k = extent_of(params, self.extents.k), schedule.tile_k
        steps = T.ceildiv(k, tile_k) if isinstance(a, Matrix) else a.steps(params, batch, tile_k)
        for step in self.steps(steps):
            a.fetch(params, a_tile, batch, row * schedule.tile_m if isinstance(a, Matrix) else row, step)
            b_batch, b_step = (batch, step) if isinstance(a, Matrix) else a.in_b(params, batch, step, tile_k)
            self.fetch_bs(params, segment, b_tiles, b_batch, column, b_step)
            for b_tile, total in zip(b_tiles, totals, strict=True):
                if schedule.transposed:
                    T.gemm(b_tile, a_tile, total, not b.is_k_major, a.is_k_major, exact=self.exact)
                else:
                    T.gemm(a_tile, b_tile, total, not a.is_k_major, b.is_k_major, exact=self.exact)

    @T.macro
    def store_in_shares(self, params: Params, segment: DeclaredSegment, total: Traced, corner: Params) -> None:
        """The blocks of a split each finish some of the tile's columns."""
        (height, width), count = total.shape, self.shares
        own = T.alloc_fragment((height, width // count), total.dtype)
        for share in T.Pipelined(count, split=count):
            for k, columns in enumerate(_pieces([total], count, axis=1)):
                if share == k:
                    T.copy(columns, own)
            start = *corner[:2], corner[2] + share * (width // count)
            segment.epilogue.store_tile(params, start, [own], free_bytes=self.free_bytes)

    def store(self, params: Params, segment: DeclaredSegment, totals: Params, corner: Sequence[Traced]) -> None:
        pieces = _pieces(totals, len(segment.bs), axis=1) if self.schedule.joined else totals
        each, transposed = len(pieces) // len(segment.bs), self.schedule.transposed
        for k in range(each):
            own = (*corner[:2], corner[2] + k * self.schedule.tile_n)
            segment.epilogue.store_tile(params, own, pieces[k::each], transposed, free_bytes=self.free_bytes)


def gemm_kernel(types: Params, bodies: GemmTiles) -> Traced:
    extents, schedule = bodies.extents, bodies.schedule
    is_static = all(isinstance(each, int) for each in (extents.batches, extents.m, bodies.segments[0].n))
    settings = {"tiles": 1} if schedule.one_wave and not is_static else {}
    settings |= {"bf16x6": bf16x6.NEVER if schedule.fma else bf16x6.FINE} if schedule.fma or schedule.fine else {}
    if len(bodies.segments) > 1:
        settings["pair"] = 0  # The branches look like tiles of different lengths, which the compiler would pair up.

    @T.prim_func
    def gemm(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = (
            sum(bodies.count(params, x) for x in bodies.segments),
            T.ceildiv(extent_of(params, extents.m), schedule.tile_m),
        )
        with T.Kernel(*grid, extent_of(params, extents.batches), threads=schedule.threads) as (column, row, batch):
            T.annotate_pass_configs({"tw.schedule": settings} if settings else {})
            if bodies.constants:
                T.annotate_constant_buffers(*[params[slot] for slot in bodies.constants])
            if schedule.blocks > 1:
                T.annotate_min_blocks_per_sm(schedule.blocks)
            T.use_swizzle(schedule.raster_group or 1, enable=schedule.raster_group > 0)
            tiles.dispatch(bodies.work(params, batch, row), column)

    return gemm


def _distinct_bytes(view: View) -> int:
    extents = (hint(extent) for extent, stride in zip(view.shape, view.strides, strict=True) if stride != 0)
    return math.prod(extents) * view.itemsize


def _pitch(view: View) -> int:
    """See `GemmProblem`. One that varies is taken to be as good as any."""
    pitch = view.strides[-2 if is_k_major(view) else -1]
    return math.gcd(pitch * view.itemsize, LINE_BYTES) if isinstance(pitch, int) else LINE_BYTES


def _stores_boxes(epilogue: Epilogue) -> bool:
    are_rows = all(each.strides[-1:] == (1,) and is_aligned(each) for each in epilogue.matrices)
    return are_rows and not (epilogue.scatters or epilogue.reductions or epilogue.sequel)


def _stored_bytes(epilogue: Epilogue) -> int:
    """For each position."""
    return sum(each.itemsize for each in (*epilogue.matrices, *(each.destination for each in epilogue.scatters)))


_Parameters: TypeAlias = tuple[Signature, Matrix | Gathered, tuple[DeclaredSegment, ...], Extents]


class DenseGemm:
    """One call, as the cost model and the kernel see it. See `template.Gemm` for the arguments.

    All the Bs have one dtype and one major axis, and each segment's number of accumulators divides the largest.
    If there are several segments, their widths are integers.
    """

    def __init__(
        self,
        arguments: Arguments,
        segments: Sequence[Segment],
        dtype: torch.dtype,
        window: Gather | None,
        machine: Machine,
    ) -> None:
        self.epilogues, self.segments, self.window, self.machine = arguments.epilogues, segments, window, machine
        self.a, *operands = arguments.operands
        self.bs = [[operands[x.weight].narrow(-2, x.first, x.span) for x in segment] for segment in segments]
        a, b = self.a, self.bs[0][0]
        # Two 16-bit operands that were both widened multiply exactly as they are.
        are_narrow = a.dtype.is_floating_point and a.itemsize == 2 and a.dtype == b.dtype
        self.dtype = a.dtype if are_narrow and dtype == torch.float32 else dtype
        plain = product(b.shape[:-2]), a.shape[-2], a.shape[-1]
        self.batches, self.m, self.k = plain if window is None else window.sizes(a.shape, b.shape)
        self.sizes = [(self.batches, self.m, segment[0].n) for segment in segments]
        pairs = zip(arguments.epilogues, self.sizes, strict=True)
        boxes = [each.boxes(sizes) if machine.has(Feature.TMA) else {} for each, sizes in pairs]
        # Each epilogue's operands that go through shared memory: its vectors, and one matrix if a schedule has room.
        self.vectors = [[k for k, has_rows in each.items() if not has_rows] for each in boxes]
        # A matrix of wider elements than A's would cost more stages than it is worth.
        narrow = [
            k for k, each in enumerate(self.epilogues[0].operands) if each.itemsize <= max(self.dtype.itemsize, 2)
        ]
        self.matrices = [k for k in narrow if boxes[0].get(k)][: len(segments) == 1]
        self.problem = self._problem(arguments.share)
        self._declared: dict[Hashable, _Parameters] = {}

    def swapped(self) -> "DenseGemm | None":
        """The transposed problem, B times A, if it is one matrix by another and its epilogue is only pointwise."""
        [epilogue, *_], (_, m, n) = self.epilogues, self.sizes[0]
        if not self.problem.is_plain or epilogue.reductions or epilogue.sequel or epilogue.scatters:
            return None
        count = len(epilogue.shape)
        starts = {product(epilogue.shape[axis:]): axis for axis in range(count + 1)}
        if (rows := starts.get(m * n)) is None or (columns := starts.get(n)) is None:
            return None
        permuted = epilogue.permuted([*range(rows), *range(columns, count), *range(rows, columns)])
        arguments = Arguments([self.bs[0][0], self.a], [permuted], share=self.problem.share)
        return DenseGemm(arguments, [(Columns(0, 0, (m,)),)], self.dtype, None, self.machine)

    def with_bs(self, bs: list[list[View]]) -> "DenseGemm":
        """Those have the same elements as its own."""
        found = copy.copy(self)
        found.bs, found._declared = bs, {}
        found.problem = found._problem(self.problem.share)
        return found

    def _traffic(self, sizes: Sequence[Size]) -> tuple[float, float, float]:
        """See `GemmProblem`. For symbolic sizes it is rounded and omits vectors, so that like calls are one family."""
        (batches, m, n, k), epilogues, is_exact = (
            map(hint, sizes),
            self.epilogues,
            all(isinstance(x, int) for x in sizes),
        )
        pairs = zip(self.bs, self.segments, strict=True)
        weights = sum(_distinct_bytes(b.narrow(-2, 0, segment[0].n)) for bs, segment in pairs for b in bs)
        fused = (view for each in epilogues for view in (*each.operands, *each.matrices))
        results = sum(_distinct_bytes(x) for x in fused if is_exact or _distinct_bytes(x) >= hint(x.numel()))
        results += sum(hint(product(each.shape)) * x.destination.itemsize for each in epilogues for x in each.scatters)
        found = _distinct_bytes(self.a) / (m * k), weights / (n * k), results / (m * n)
        a, b, result = (each / batches if is_exact else float(f"{each / batches:.2g}") for each in found)
        return a, b, result

    def _problem(self, share: float) -> GemmProblem:
        a, bs, epilogues, dtype = self.a, [b for each in self.bs for b in each], self.epilogues, self.dtype
        parts, is_convolution = max(map(len, self.segments)), self.window is not None
        widths = [len(each) * each[0].n for each in self.segments]
        sizes = self.batches, self.m, ceil_div(sum(widths), parts), self.k
        may_round = self.machine.allows_tf32(convolution=is_convolution) and not (self.window and self.window.is_exact)
        axes = [reduction.axis for each in epilogues for reduction in each.reductions]
        has_wgmma = self.machine.has(Feature.WGMMA)
        return GemmProblem(
            *sizes,
            gemms=parts,
            element_bytes=dtype.itemsize,
            exact=dtype == torch.float32 and not may_round,
            k_unit=0 if self.window is None else self.window.k_unit(bs[0].shape),
            is_convolution=is_convolution,
            is_n_major=bs[0].strides[-2] == 1,
            converted_bytes=max((each.itemsize for each in (a, *bs) if each.dtype != dtype), default=0),
            aligned=all(map(is_aligned, (a, *bs))),
            staged_bytes=sum(epilogues[0].operands[k].itemsize for k in self.matrices),
            operands=max(len(each.operands) for each in epilogues),
            output_bytes=max(_stored_bytes(x) * parts // len(s) for x, s in zip(epilogues, self.segments, strict=True)),
            traffic=self._traffic(sizes),
            n_unit=longest_run(self.segments),
            segments=tuple(ceil_div(each, parts) for each in widths if len(widths) > 1),
            share=share,
            pitches=(LINE_BYTES if is_convolution else _pitch(a), min(map(_pitch, bs))),
            is_m_major=not is_convolution and not is_k_major(a),
            row_length=max(each.row_length for each in epilogues),
            stores_boxes=all(map(_stores_boxes, epilogues)),
            column_reductions=axes.count("M"),
            needs_whole_tile="N" in axes or bool(self.window and self.window.mends) or not has_wgmma,
            instructions=max(x.instructions * parts // len(s) for x, s in zip(epilogues, self.segments, strict=True)),
        )

    @property
    def schedules(self) -> Sequence[Schedules[GemmSchedule]]:
        return gemm_schedules(self.problem, self.machine)

    def _declare(self, staged: Sequence[int]) -> _Parameters:
        signature = Signature()
        a: Matrix | Gathered
        if self.window is None:
            a = Matrix.declare(signature, self.a, self.machine)
        else:
            a = self.window.declare(signature, self.a, self.bs[0][0])
        bs = [
            tuple(Matrix.declare(signature, b, self.machine if self.problem.has_one_b else None) for b in each)
            for each in self.bs
        ]
        epilogues = [
            each.declare(signature, sizes, keep=(1, 2), staged=(*staged, *vectors))
            for each, sizes, vectors in zip(self.epilogues, self.sizes, self.vectors, strict=True)
        ]
        epilogues = [replace(each, coalesces=not self.machine.is_cpu) for each in epilogues]
        segments = tuple(
            DeclaredSegment(own, segment[0].pattern, signature.size(segment[0].n), epilogue)
            for own, segment, epilogue in zip(bs, self.segments, epilogues, strict=True)
        )
        return signature, a, segments, Extents(*map(signature.size, (self.batches, self.m, self.problem.k)))

    def emit(self, queue: Queue, schedule: GemmSchedule) -> None:
        queue.launch(gemm_kernel, *self.declared(schedule))

    def declared(self, schedule: GemmSchedule) -> tuple[Signature, GemmTiles]:
        """The schedules of a set have the same parameters, which are worked out once."""
        problem, staged = self.problem, tuple(self.matrices if schedule.stages_matrix else ())
        if (key := (staged, *(x.states for each in self.epilogues for x in each.reductions))) not in self._declared:
            self._declared[key] = self._declare(staged)
        signature, a, segments, extents = self._declared[key]
        options = (
            dtype_name(self.dtype),
            problem.exact,
            schedule,
            problem.gemms,
            math.gcd(schedule.tile_n, problem.n_unit),
        )
        # The blocks of a long convolution share their loads in L2 only if they start in step, as they then do not.
        is_short = schedule.one_wave and (schedule.split > 1 or self.window is None)
        # It costs a plan one launch, which a lone GEMM cannot win back.
        preloads = is_short and problem.share < 1 and all(b.is_weight for each in self.bs for b in each)
        constants = tuple(b.access.slot for each in segments for b in each.bs if preloads)
        if schedule.streams:
            segments = tuple(replace(x, bs=tuple(replace(b, is_streamed=True) for b in x.bs)) for x in segments)
        return signature, GemmTiles(
            a, segments, extents, *options, constants, shares=epilogue_shares(problem, schedule)
        )
