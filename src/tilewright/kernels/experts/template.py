"""The template of the experts' GEMM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tilewright.ir.size import Size, ceil_div, constant, hint
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Queue, Signature
from tilewright.kernels.core.schedules import Schedules, table
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.experts.gemm import ExpertTiles, expert_gemm_kernel
from tilewright.kernels.experts.heuristics import HEIGHTS, ExpertProblem, ExpertSchedule, expert_schedules
from tilewright.kernels.experts.weights import PackedWeights, PlainWeights, part_of
from tilewright.kernels.gemm.columns import Columns, Segment
from tilewright.kernels.gemm.dense import is_k_major
from tilewright.language.core.formats import WeightFormat


@dataclass(frozen=True)
class ExpertGemm(Template[ExpertSchedule]):
    """Each slot's row of A times the weight of the slot's expert. `routing.py` explains slots, and the tiles' `height`.

    The operands are A, of (rows, K), each slot's expert, and the weight: of (experts, N, K), or the two matrices of
    its `packing`. If it `has_bias`, that is next, of (experts, N). If it `gathers`, the last has each slot's row, or
    -1. Otherwise A's rows are the slots. The slots past the last tile are left unwritten.

    There is a result of (slots, N), or one for each accumulator of `segment`: the gates, and what they gate.
    """

    height: Size
    gathers: bool
    packing: WeightFormat | None = None
    has_bias: bool = False
    segment: Segment = ()

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        weight = [Operand("rows")] * 2 if self.packing else [Operand("matrix")]
        others = [Operand("strided")] * (self.has_bias + self.gathers)
        return [Operand("rows", worth_aligning=True), Operand("strided"), *weight, *others]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        a, experts, weight = types[:3]
        return [Result((*experts.shape, each.n), a.dtype, epilogue=0) for each in self._segment(weight)]

    def _segment(self, weight: Type | View) -> Segment:
        return self.segment or (Columns(0, 0, (weight.shape[1],)),)

    def _problem(self, arguments: Arguments, height: int) -> ExpertProblem:
        a, experts, weight = arguments.operands[:3]
        segment, tiles = self._segment(weight), ceil_div(hint(experts.shape[0]), height)
        bits = self.packing.bits if self.packing else 0
        sizes = constant(segment[0].n), constant(a.shape[1]), len(segment)
        return ExpertProblem(*sizes, a.itemsize, bits, is_k_major(weight), tiles)

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[ExpertSchedule]]:
        def candidates(height: int) -> list[ExpertSchedule]:
            return expert_schedules(self._problem(arguments, height), height, machine)

        if isinstance(self.height, int):
            return candidates(self.height)
        return [table(self.height, HEIGHTS[:-1], lambda k: candidates(HEIGHTS[k])[0])]

    def emit(self, queue: Queue, arguments: Arguments, schedule: ExpertSchedule) -> None:
        (a, experts, weight, *others), [epilogue], signature = arguments.operands, arguments.epilogues, Signature()
        segment, problem = self._segment(weight), self._problem(arguments, schedule.height)
        exact = a.dtype == torch.float32 and not queue.machine.allows_tf32()
        weights: PlainWeights | PackedWeights
        if self.packing:
            weights = PackedWeights.declare(signature, (weight, others[0]), segment, self.packing, exact=exact)
        else:
            weights = PlainWeights.declare(signature, weight, segment, exact=exact)
        bias = others[-1 - self.gathers] if self.has_bias else None
        biases = [] if bias is None else [bias] if weights.interleaved else [part_of(bias, each) for each in segment]
        declared = epilogue.declare(signature, (experts.shape[0], problem.n), keep=(0, 1))
        tiles = ExpertTiles(
            signature.tensor(a),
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
