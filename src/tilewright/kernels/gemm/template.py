"""The GEMM template: one A times one or several Bs, each result with its epilogue.

Its schedules are of three kinds: dense tiles (`dense.py`), skinny GEMM and GEMV (`skinny.py`), and a launch for each
segment in place of one grouped launch. A closed set for a symbolic M may have the first two kinds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch

from tilewright.backends.cuda.chips import Feature
from tilewright.ir.size import Size, ceil_div, constant, divides, hint, lower_bound, product, proves, upper_bound
from tilewright.kernels.core.access import is_aligned
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.core.partial_reductions import Axis
from tilewright.kernels.core.row_norms import ROW_LENGTHS
from tilewright.kernels.core.schedules import Schedules, by_class, picked, up_to
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.columns import SHORTEST_RUN, Columns, Segment, longest_run
from tilewright.kernels.gemm.dense import MOST_GEMMS, DenseGemm, Gather, is_k_major
from tilewright.kernels.gemm.dequant import can_stream
from tilewright.kernels.gemm.heuristics import LEAST_STREAMED, pays_to_group, short_schedule
from tilewright.kernels.gemm.major_axis import oriented_for, oriented_schedules
from tilewright.kernels.gemm.packed import PackedGemm
from tilewright.kernels.gemm.presplit import emit_presplit
from tilewright.kernels.gemm.scaled import LEAST_SPAN, ScaledGemm, Scaling
from tilewright.kernels.gemm.schedule import GemmSchedule
from tilewright.kernels.gemm.skinny import emit_skinny_gemm, skinny_blocks
from tilewright.kernels.gemm.skinny_heuristics import (
    BATCH_CLASSES,
    LARGEST_SKINNY_M,
    LEAST_SKINNY_K,
    LEAST_SKINNY_N,
    M_CLASSES,
    PARTS,
    SkinnySchedule,
    is_skinny,
    skinny_schedules,
    wgmma_schedule,
)
from tilewright.language.core.formats import WeightFormat

MOST_CONVERTED_AGAIN = 512  # A GEMM converts an operand itself if the other one has no more rows than this.
WGMMA_N = 8  # The least, so one kernel serves every M up to it.
MOST_UNALIGNED_K = 128  # TMA cannot fetch misaligned rows. Beyond two steps, a padded copy costs less than that.
LEAST_N_IN_PLACE = 4096  # Narrow loads keep the memory busy only if there are tiles for many SMs.
LEAST_M_FOR_ROW_NORMS = 1024
LEAST_SKINNY_SHARE, LARGE_WEIGHTS = 1 / 64, 2**23  # Either earns an M that may be small its skinny kernels.


@dataclass(frozen=True)
class Ungrouped:
    """Each segment is a launch of its own, with the tiles that suit it."""


Schedule: TypeAlias = GemmSchedule | SkinnySchedule | Ungrouped


@dataclass(frozen=True)
class Gemm(Template[Schedule]):
    """A, of (..., M, K), times each B, of (..., N, K), in `dtype`.

    There is a result for each accumulator of each of `segments`, and an epilogue for each segment. By default each
    B is a segment. With a `window`, A is a channels-last image of that dtype, and the window says what B is.
    With a `packing`, each B is two operands, packed weights and their scales and zero points, and dequantising is its
    prologue. With a `scaling`, A and the Bs are fp8, and `dtype` is only that of the results.
    Results that are `unscaled` are float32, since they may leave the range of float16 until their reader scales them.
    """

    dtype: torch.dtype
    window: Gather | None = None
    packing: WeightFormat | None = None
    segments: tuple[Segment, ...] = ()
    scaling: Scaling | None = None
    unscaled: bool = False

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        a, *bs = types
        if self.window is not None:
            return [Operand("rows"), self.window.b_needs(self.dtype)]
        if self.packing is not None:
            return [Operand("rows", worth_aligning=x is a and hint(a.shape[0]) > LARGEST_SKINNY_M) for x in types]
        if self.scaling is not None:
            are_fetched = (x.dtype.itemsize == 1 or number < self.operands_of_a for number, x in enumerate(types))
            return [Operand("rows", worth_aligning=True) if each else Operand() for each in are_fetched]

        def operand(others: Sequence[Type]) -> Operand:
            rows = max(hint(each.shape[-2]) for each in others)
            is_reused = rows > 1 and hint(a.shape[-1]) > MOST_UNALIGNED_K
            return Operand("matrix", converts=rows <= MOST_CONVERTED_AGAIN, worth_aligning=is_reused)

        def is_read_in_place(b: Type) -> bool:
            """For few rows, a padded copy of large weights takes longer than loads of only 4 bytes add."""
            n, k = b.shape[-2:]
            is_even = b.dtype.itemsize == 2 and divides(2, n) and divides(2, k)
            is_large = proves(n >= LEAST_N_IN_PLACE) and proves(n * k >= LARGE_WEIGHTS)
            return is_even and is_large and proves(a.shape[-2] <= BATCH_CLASSES[-1])

        needs = (replace(operand([a]), worth_aligning=False) if is_read_in_place(b) else operand([a]) for b in bs)
        return [operand(bs), *needs]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        a, b = types[:2]
        if self.window is not None:
            return [self.window.result(a, b)]
        segments, dtype = enumerate(self.segments_of(types)), torch.float32 if self.unscaled else self.dtype
        return [Result((*a.shape[:-1], x.n), dtype, epilogue=number) for number, each in segments for x in each]

    def multiply_adds(self, types: Sequence[Type]) -> Size:
        a, b = types[:2]
        k = a.shape[-1] if self.window is None else self.window.sizes(a.shape, b.shape)[2]
        return k * sum(product(each.shape) for each in self.results(types))

    def segments_of(self, operands: Sequence[Type | View]) -> tuple[Segment, ...]:
        bs = enumerate(operands[self.operands_of_a :: self._operands_per_b])
        return self.segments or tuple((Columns(number, 0, (b.shape[-2],)),) for number, b in bs)

    @property
    def operands_of_a(self) -> int:
        return 2 if self.scaling and self.scaling.of_a else 1

    @property
    def _operands_per_b(self) -> int:
        return 2 if self.packing or (self.scaling and self.scaling.of_b) else 1

    def can_multiply(self, columns: Columns) -> bool:
        """Whether an accumulator may be those columns. In fp8, enough neighbours must share each scale."""
        starts = columns.first, *columns.strides[:-1], *columns.extents[1:][-1:]
        return not (self.scaling and self.scaling.of_b) or all(each % LEAST_SPAN == 0 for each in starts)

    def weights(self, operands: Sequence[View]) -> list[Sequence[View]]:
        """The operands that make up each B."""
        step = self._operands_per_b
        return [operands[start : start + step] for start in range(self.operands_of_a, len(operands), step)]

    def is_skinny(self, operands: Sequence[View], machine: Machine) -> bool:
        """Whether every launch takes the skinny kernel. It never guards: where M may be larger, the launch decides."""
        return proves(operands[0].shape[-2] <= LARGEST_SKINNY_M) and self._may_be_skinny(operands, machine)

    def _may_be_skinny(self, operands: Sequence[View], machine: Machine) -> bool:
        """Whether at the least M, reading the weights is all that takes time, and the skinny kernel can read them."""
        m, k = operands[0].shape[-2:]
        least = m if isinstance(m, int) else max(lower_bound(m), 2)
        return self._can_stream(operands) and is_skinny(least, constant(k), machine)

    def _can_stream(self, operands: Sequence[View]) -> bool:
        a, *bs = operands
        if self.scaling is not None or self.window is not None or a.dim() != 2:
            return False
        (m, k), segments = a.shape, self.segments_of(operands)
        if self.dtype.itemsize > 4 or not all(isinstance(size, int) for b in bs for size in b.shape):
            return False
        if max(map(len, segments)) > PARTS:
            return False
        if self.packing is not None:
            return can_stream(self.packing)
        if not (isinstance(m, int) and m <= 1) and self.dtype.itemsize != 2:
            return False
        used = [bs[columns.weight] for segment in segments for columns in segment]
        # A float32 GEMV widens what it loads, as the routers of DeepSeek and its like ask.
        dtypes = (torch.float16, torch.bfloat16, self.dtype) if self.dtype == torch.float32 else (self.dtype,)
        is_plain = (
            all(x.strides[1] == 1 and x.dtype in dtypes for x in (a, *used)) and len({b.dtype for b in used}) == 1
        )
        least_n = SHORTEST_RUN if isinstance(m, int) and m == 1 else LEAST_SKINNY_N  # A prologue saves a launch.
        is_large = constant(k) >= LEAST_SKINNY_K and max(hint(b.shape[0]) for b in bs) >= least_n
        return is_plain and is_large and all(b.is_weight for b in used)

    def most_accumulators(self, operands: Sequence[View], machine: Machine) -> int:
        """How many can line up in one segment."""
        return PARTS if self.is_skinny(operands, machine) else MOST_GEMMS

    def takes_prologue(self, number: int, operands: Sequence[View], machine: Machine) -> bool:
        """Each block of a GEMV computes A for itself. For a larger M that would cost more than a launch does."""
        return number == 0 and operands[0].shape[:-1] == (1,) and self.is_skinny(operands, machine)

    def takes_partial_reductions(self, axis: Axis, operands: Sequence[View], machine: Machine) -> bool:
        return axis == "N" or not self.is_skinny(operands, machine)

    def takes_row_norms(self, length: int, operands: Sequence[Type | View], machine: Machine) -> bool:
        """That rules out the tiles which suit a short M. Each accumulator of a tile must be as wide as a row."""
        a, b = operands[0], operands[self.operands_of_a]
        m = a.shape[-2] if self.window is None else self.window.sizes(a.shape, b.shape)[1]
        is_plain = self.packing is None and a.dtype == b.dtype and a.dtype.itemsize <= 2 and machine.has(Feature.WGMMA)
        fits = length in ROW_LENGTHS and length * max(map(len, self.segments), default=1) <= ROW_LENGTHS[-1]
        return is_plain and fits and upper_bound(m) >= LEAST_M_FOR_ROW_NORMS

    def run(self, queue: Queue, arguments: Arguments) -> None:
        pairs = zip(self.segments_of(arguments.operands), arguments.epilogues, strict=True)
        segments, epilogues = zip(*((x, each) for x, each in pairs if not each.is_empty), strict=True)
        Template.run(replace(self, segments=segments), queue, replace(arguments, epilogues=epilogues))

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[Schedule]]:
        operands, m = arguments.operands, arguments.operands[0].shape[-2]

        def skinny_set() -> Schedules[Schedule]:
            return by_class(m, M_CLASSES, lambda most: self._short_schedules(arguments, machine, most)[0])

        if self.is_skinny(operands, machine):
            return self._short_schedules(arguments, machine, m) if isinstance(m, int) else [skinny_set()]
        dense = self._dense_schedules(arguments, machine)
        axes = {each.axis for epilogue in arguments.epilogues for each in epilogue.reductions}
        shares_states = not axes or (axes == {"N"} and dense[0] != Ungrouped())
        shares_states &= not any(each.sequel for each in arguments.epilogues)
        matters = arguments.share >= LEAST_SKINNY_SHARE or sum(hint(b.numel()) for b in operands[1:]) >= LARGE_WEIGHTS
        if machine.is_cpu or not (shares_states and matters and self._can_stream(operands)):
            return dense
        beyond = dense[0]
        for most in [min(m, BATCH_CLASSES[-1])] if isinstance(m, int) else reversed(BATCH_CLASSES):
            if lower_bound(m) <= most and (found := self._batch_schedule(arguments, machine, most)):
                beyond = up_to(m, most, found, beyond)
        if self._may_be_skinny(operands, machine):
            return [up_to(m, LARGEST_SKINNY_M, skinny_set(), beyond)]
        return list(dict.fromkeys([beyond, *dense])) if isinstance(m, int) else [beyond]

    def _short_schedules(self, arguments: Arguments, machine: Machine, most: int) -> list[Schedule]:
        """For a skinny M of at `most` so many rows."""
        m, shape = arguments.operands[0].shape[0], self._shape(arguments, most)
        skinny = skinny_schedules(machine, shape, self.dtype, self.packing, longest_run(self.segments))
        rows = most if isinstance(m, int) else max(most, WGMMA_N)
        dense = most > 1 and self._split_schedule(arguments, machine, rows)
        return [dense, *skinny] if dense else [*skinny]

    def _batch_schedule(self, arguments: Arguments, machine: Machine, most: int) -> Schedule | None:
        """For at `most` so many rows, as a batch of decoding steps has, and weights that come from DRAM."""
        _, n, k = shape = self._shape(arguments, most)
        if self.packing is not None or n * k < LEAST_STREAMED or not all(map(is_aligned, arguments.operands)):
            return None
        wide = wgmma_schedule(machine, shape, longest_run(self.segments))
        return self._split_schedule(arguments, machine, most) or wide

    def _shape(self, arguments: Arguments, m: int) -> tuple[int, int, int]:
        n = sum(constant(each.n) for segment in self.segments for each in segment)
        return m, n, constant(arguments.operands[0].shape[-1])

    def _split_schedule(self, arguments: Arguments, machine: Machine, rows: int) -> GemmSchedule | None:
        """The dense kernel is better for one weight with a small N, since it can split K."""
        is_one_weight = self.packing is None and list(map(len, self.segments)) == [1]
        if not (is_one_weight and machine.has(Feature.WGMMA)) or arguments.epilogues[0].reductions:
            return None
        problem = self._dense(arguments, machine).problem
        return short_schedule(problem, machine, rows) if problem.aligned else None

    def _dense_schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[Schedule]]:
        if len(self.segments) == 1:
            return oriented_schedules(self._dense(arguments, machine))
        if not self._can_group(arguments, machine):
            return [Ungrouped()]
        dense, parts = self._dense(arguments, machine), self._parts(arguments)
        pays = pays_to_group(dense.problem, [part._dense(own, machine).problem for part, own in parts], machine)
        grouped = oriented_schedules(dense)
        return [*grouped, Ungrouped()] if pays else [Ungrouped(), *grouped]

    def prepare(self, queue: Queue, arguments: Arguments, schedules: Schedules[Schedule]) -> None:
        """Allocates the partial states. How many there are depends on the tiles, which the launch may pick."""
        a, b = arguments.operands[0], arguments.operands[self.operands_of_a]
        plain = product(b.shape[:-2]), a.shape[-2]
        batches, m = plain if self.window is None else self.window.sizes(a.shape, b.shape)[:2]

        def parts(n: Size, schedule: Any) -> Size:
            is_skinny = isinstance(schedule, SkinnySchedule)
            return skinny_blocks(self.segments, schedule) if is_skinny else ceil_div(n, schedule.tile_n)

        for segment, epilogue in zip(self.segments, arguments.epilogues, strict=True):
            for reduction in epilogue.reductions if schedules != Ungrouped() else ():
                sizes = batches, m, segment[0].n
                tile_m = picked(schedules, lambda each: each.tile_m if isinstance(each, GemmSchedule) else m)
                reduction.allocate(queue, sizes, tile_m, picked(schedules, partial(parts, segment[0].n)))

    def emit(self, queue: Queue, arguments: Arguments, schedule: Schedule) -> None:
        if isinstance(schedule, GemmSchedule) and schedule.presplit:
            emit_presplit(queue, self._dense(arguments, queue.machine), schedule)
        elif isinstance(schedule, GemmSchedule):
            oriented_for(queue, self._dense(arguments, queue.machine), schedule).emit(queue, schedule)
        elif isinstance(schedule, SkinnySchedule):
            weights = self.weights(arguments.operands)
            emit_skinny_gemm(queue, arguments, weights, self.segments, self.packing, schedule)
        else:
            for part, own in self._parts(arguments):
                part.run(queue, own)

    def _dense(self, arguments: Arguments, machine: Machine) -> DenseGemm:
        if (key := (self, machine)) not in arguments.memo:
            if self.packing is not None:
                arguments.memo[key] = PackedGemm(arguments, self.segments, self.dtype, self.packing, machine)
            elif self.scaling is not None and self.scaling.promotes:
                arguments.memo[key] = ScaledGemm(arguments, self.segments, self.scaling, machine)
            else:
                dtype = self.dtype if self.scaling is None else arguments.operands[0].dtype
                arguments.memo[key] = DenseGemm(arguments, self.segments, dtype, self.window, machine)
        found: DenseGemm = arguments.memo[key]
        return found

    def _parts(self, arguments: Arguments) -> Iterator[tuple["Gemm", Arguments]]:
        for segment, epilogue in zip(self.segments, arguments.epilogues, strict=True):
            yield replace(self, segments=(segment,)), replace(arguments, epilogues=[epilogue])

    def _can_group(self, arguments: Arguments, machine: Machine) -> bool:
        """Whether all segments can use the same tiles, and none has a better kernel of its own."""
        if len(self.segments) == 1:
            return True
        weights = self.weights(arguments.operands)
        bs = [weights[columns.weight] for segment in self.segments for columns in segment]
        most = max(map(len, self.segments))
        return (
            all(isinstance(segment[0].n, int) for segment in self.segments)
            and len({(is_k_major(b[0]), *(each.dtype for each in b)) for b in bs}) == 1
            and all(most % len(segment) == 0 for segment in self.segments)
            and len({each.row_length for each in arguments.epilogues} - {0}) <= 1
            and not any(part.is_skinny(own.operands, machine) for part, own in self._parts(arguments))
        )
