"""The template of the experts' GEMM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from tilewright.backends.cuda.chips import Feature
from tilewright.ir.size import Size, ceil_div, constant, hint
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Queue, Signature
from tilewright.kernels.core.schedules import Schedules, table
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.experts.gemm import ExpertTiles, expert_gemm_kernel
from tilewright.kernels.experts.gemv import emit_expert_gemv
from tilewright.kernels.experts.heuristics import (
    HEIGHTS,
    STREAMED,
    WGMMA_M,
    ExpertProblem,
    ExpertSchedule,
    expert_schedules,
)
from tilewright.kernels.experts.weights import PackedWeights, PlainWeights, part_of
from tilewright.kernels.gemm.columns import SHORTEST_RUN, Columns, Segment
from tilewright.kernels.gemm.dense import is_k_major
from tilewright.kernels.gemm.dequant import can_stream
from tilewright.kernels.gemm.skinny_heuristics import LEAST_SKINNY_K, PARTS, SkinnySchedule, is_skinny, skinny_schedules
from tilewright.language.core.formats import WeightFormat

Schedule: TypeAlias = ExpertSchedule | SkinnySchedule
MOST_GEMV_SLOTS = 12


@dataclass(frozen=True)
class ExpertGemm(Template[Schedule]):
    """Each slot's row of A times the weight of the slot's expert. `routing.py` explains slots, and the tiles' `height`.

    The operands are A, of (rows, K), each slot's expert, and the weight: of (experts, N, K), or the two matrices of
    its `packing`. If it `has_bias`, that is next, of (experts, N). If it `gathers`, the last has each slot's row, or
    -1. Otherwise A's rows are the slots, or all share its one row. The slots past the last tile are left unwritten.

    There is a result of (slots, N), or one for each accumulator of `segment`: the gates, and what they gate.
    A GEMV that goes `by_slot` has one of (1, N) for each slot instead, so that its epilogue can sum them.
    """

    height: Size
    gathers: bool
    packing: WeightFormat | None = None
    has_bias: bool = False
    segment: Segment = ()
    by_slot: bool = False

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        weight = [Operand("rows")] * 2 if self.packing else [Operand("matrix")]
        others = [Operand("strided")] * (self.has_bias + self.gathers)
        return [Operand("rows", worth_aligning=True), Operand("strided"), *weight, *others]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        a, experts, weight = types[:3]
        if self.by_slot:
            return [Result((1, weight.shape[1]), a.dtype, epilogue=0)] * constant(experts.shape[0])
        return [Result((*experts.shape, each.n), a.dtype, epilogue=0) for each in self._segment(weight)]

    def _segment(self, weight: Type | View) -> Segment:
        return self.segment or (Columns(0, 0, (weight.shape[1],)),)

    def is_gemv(self, operands: Sequence[View], machine: Machine) -> bool:
        """Whether it is for one token, and `gemv.py` can read the weights. Of a GPU's loads, only TMA's run on from
        slot to slot. A CPU is quicker with its GEMM if the weights need no conversion."""
        (a, experts, weight), segment = operands[:3], self._segment(operands[2])
        is_streamed = isinstance(self.height, int) and self.height == STREAMED and not self.gathers
        pays = weight.dtype != torch.float32 if machine.is_cpu else machine.has(Feature.TMA)
        if not (is_streamed and isinstance(experts.shape[0], int) and pays):
            return False
        if self.packing is not None:
            can_read = can_stream(self.packing) and (self.packing.rows == 1 or segment[0].strides == (1,))
        else:
            can_read = weight.strides[2] == 1 and constant(a.shape[1]) >= LEAST_SKINNY_K
        fits = experts.shape[0] <= MOST_GEMV_SLOTS and is_skinny(1, constant(a.numel()), machine)
        return can_read and fits and constant(weight.shape[1]) % (PARTS * SHORTEST_RUN) == 0

    def takes_prologue(self, number: int, operands: Sequence[View], machine: Machine) -> bool:
        return number == 0 and operands[0].shape[:1] == (1,) and self.is_gemv(operands, machine)

    def _sweeps(self, arguments: Arguments) -> int:
        """A GEMV's tile makes one for each of its slots."""
        return constant(arguments.operands[1].shape[0]) if self.by_slot else 1

    def _problem(self, arguments: Arguments, height: int) -> ExpertProblem:
        a, experts, weight = arguments.operands[:3]
        segment, tiles = self._segment(weight), ceil_div(hint(experts.shape[0]), height)
        bits = self.packing.bits if self.packing else 0
        sizes = constant(segment[0].n), constant(a.shape[1]), len(segment)
        return ExpertProblem(*sizes, a.itemsize, bits, is_k_major(weight), tiles)

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[Schedule]]:
        def candidates(height: int) -> list[ExpertSchedule]:
            return expert_schedules(self._problem(arguments, height), height, machine)

        if self.is_gemv(arguments.operands, machine):
            (a, experts, weight), sweeps = arguments.operands[:3], self._sweeps(arguments)
            shape = 1, constant(experts.shape[0] * weight.shape[1]) // sweeps, constant(a.shape[1])
            return skinny_schedules(machine, shape, a.dtype, self.packing, SHORTEST_RUN, sweeps)
        if isinstance(self.height, int):
            return candidates(self.height)
        return [table(self.height, HEIGHTS[:-1], lambda k: candidates(HEIGHTS[k])[0])]

    def emit(self, queue: Queue, arguments: Arguments, schedule: Schedule) -> None:
        (a, experts, weight, *others), [epilogue], signature = arguments.operands, arguments.epilogues, Signature()
        segment, bias = self._segment(weight), others[-1 - self.gathers] if self.has_bias else None
        if isinstance(schedule, SkinnySchedule):
            stored = (weight, others[0]) if self.packing else (weight,)
            emit_expert_gemv(queue, arguments, stored, bias, segment, self.packing, self._sweeps(arguments), schedule)
            return
        problem = self._problem(arguments, schedule.height)
        exact = a.dtype == torch.float32 and not queue.machine.allows_tf32()
        options = {"exact": exact, "is_streamed": schedule.height < WGMMA_M}
        weights: PlainWeights | PackedWeights
        if self.packing:
            weights = PackedWeights.declare(signature, (weight, others[0]), segment, self.packing, **options)
        else:
            weights = PlainWeights.declare(signature, weight, segment, **options)
        biases = [] if bias is None else [bias] if weights.interleaved else [part_of(bias, each) for each in segment]
        declared = epilogue.declare(signature, (experts.shape[0], problem.n), keep=(0, 1))
        tiles = ExpertTiles(
            signature.tensor(a),
            a.shape[:1] == (1,),
            signature.tensor(others[-1]) if self.gathers else None,
            signature.tensor(experts),
            tuple(map(signature.tensor, biases)),
            weights,
            replace(declared, coalesces=not queue.machine.is_cpu),
            constant(weight.shape[0]),
            problem.n,
            problem.k,
            schedule,
        )
        queue.launch(expert_gemm_kernel, signature, tiles)
