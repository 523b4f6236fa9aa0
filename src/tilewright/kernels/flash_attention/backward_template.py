"""Attention's gradients as a template, which launches the kernels of `backward.py` in one of two ways."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tilewright.ir.size import Size, constant, round_up
from tilewright.kernels.core.access import Access
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Queue, Signature
from tilewright.kernels.core.schedules import Schedules, cases
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.flash_attention.backward import (
    Backward,
    finishing_kernel,
    key_value_gradient_kernel,
    query_gradient_kernel,
    statistics_kernel,
)
from tilewright.kernels.flash_attention.backward_heuristics import (
    GradientSchedule,
    atomic_schedule,
    gradient_schedules,
    uses_atomics,
)
from tilewright.kernels.flash_attention.heuristics import AttentionProblem
from tilewright.kernels.flash_attention.score_function import COLUMN, ROW, declare_view
from tilewright.kernels.flash_attention.scores import Scoring
from tilewright.kernels.flash_attention.template import Scored, by_query, of_matrices, scores_of

D_OUT, OUT, LOG_SUM_EXP = range(3, 6)


@dataclass(frozen=True)
class _Pass(Scored[GradientSchedule]):
    """It takes the operands of `AttentionGradients`. Its outputs are the statistics, and any float32 sum for dQ."""

    own_operands = 6

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return ()

    def _backward(
        self, queue: Queue, signature: Signature, arguments: Arguments, schedule: GradientSchedule
    ) -> Backward:
        declared = self._declared(queue, signature, arguments, schedule)
        d_out, statistics = (
            declare_view(signature, x, is_matrix=True) for x in (arguments.operands[D_OUT], arguments.outputs[0])
        )
        return Backward(*declared, schedule, d_out, statistics)

    def _saved(self, signature: Signature, arguments: Arguments) -> tuple[Access, Access]:
        out, log_sum_exp = arguments.operands[OUT], arguments.operands[LOG_SUM_EXP]
        return declare_view(signature, out, is_matrix=True), by_query(signature, log_sum_exp)


@dataclass(frozen=True)
class _ByQueries(_Pass):
    """Its epilogues are dQ's, and with `of_scores` that of the scores' gradient."""

    of_scores: bool = False

    def _schedules(self, problem: AttentionProblem, machine: Machine) -> Sequence[Schedules[GradientSchedule]]:
        return gradient_schedules(problem, machine, by_keys=False, skips=not self.of_scores)

    def emit(self, queue: Queue, arguments: Arguments, schedule: GradientSchedule) -> None:
        signature, (of_query, *of_scores) = Signature(), arguments.epilogues
        options = (
            self._backward(queue, signature, arguments, schedule),
            *self._saved(signature, arguments),
            of_matrices(signature, of_query, arguments.operands[0].shape),
            of_matrices(signature, of_scores[0], scores_of(arguments)) if self.of_scores else None,
        )
        queue.launch(query_gradient_kernel, signature, *options)


@dataclass(frozen=True)
class _ByKeys(_Pass):
    """Its epilogues are dK's and dV's. If it is `atomic`, it also finds the statistics, and adds up dQ."""

    summed: int = 1
    atomic: bool = False
    by_keys = True

    def _schedules(self, problem: AttentionProblem, machine: Machine) -> Sequence[Schedules[GradientSchedule]]:
        if self.atomic:
            return [atomic_schedule(problem)]
        problem = replace(problem, heads=problem.heads // self.summed)
        return gradient_schedules(problem, machine, by_keys=True, skips=True)

    def emit(self, queue: Queue, arguments: Arguments, schedule: GradientSchedule) -> None:
        def d_query(signature: Signature) -> Access | None:
            return declare_view(signature, arguments.outputs[1], is_matrix=True) if self.atomic else None

        if self.atomic:
            signature = Signature()
            backward = self._backward(queue, signature, arguments, replace(schedule, has_ranges=False))
            queue.launch(statistics_kernel, signature, backward, *self._saved(signature, arguments), d_query(signature))
        signature, shapes = Signature(), _key_shapes(arguments.operands, self.summed)
        backward = self._backward(queue, signature, arguments, schedule)
        epilogues = [of_matrices(signature, x, shape) for x, shape in zip(arguments.epilogues, shapes, strict=True)]
        queue.launch(key_value_gradient_kernel, signature, backward, self.summed, *epilogues, d_query(signature))


@dataclass(frozen=True)
class AttentionGradients(Template[bool]):
    """After Q, K and V come the gradient of attention's result, that result, and its log-sum-exp. The rest are as for
    `Attention`, but a score function may only add to its score.

    It gives dQ, then dK and dV with one head for every `summed` query heads, and with `of_scores` the gradient of each
    score. Its schedule says whether dQ is added up by atomics, which it never is if it must be `repeatable`.
    """

    scoring: Scoring
    summed: int = 1
    of_scores: bool = False
    repeatable: bool = True
    fast_math = True

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return _ByQueries(self.scoring).operands(types)

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        query, key, *_ = types
        shapes = (
            query.shape,
            *_key_shapes(types, self.summed),
            *[(*query.shape[:COLUMN], key.shape[ROW])] * self.of_scores,
        )
        return [Result(shape, query.dtype, epilogue=number) for number, shape in enumerate(shapes)]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[bool]]:
        if self.repeatable or self.of_scores or self.scoring.score or any(x.is_empty for x in arguments.epilogues):
            return [False]
        return [uses_atomics(_ByKeys(self.scoring).problem(arguments, machine, {}), machine)]

    def _passes(self, atomic: bool) -> list[_Pass]:
        by_keys = _ByKeys(self.scoring, self.summed, atomic)
        return [by_keys] if atomic else [_ByQueries(self.scoring, self.of_scores), by_keys]

    def prepare(self, queue: Queue, arguments: Arguments, schedules: Schedules[bool]) -> None:
        """The key ranges are found ahead of a choice, so that other layers can share them."""
        for each in (each for atomic in cases(schedules) for each in self._passes(atomic)):
            each.prepare(queue, arguments, each.schedules(arguments, queue.machine)[0])

    def emit(self, queue: Queue, arguments: Arguments, schedule: bool) -> None:
        query, (of_query, *of_keys) = arguments.operands[0], arguments.epilogues[:3]
        *outer, queries, _ = query.shape
        statistics = queue.empty((*outer, 2, round_up(queries, 4)), torch.float32).narrow(-1, 0, queries)  # For TMA.
        outputs = [statistics, queue.empty(query.shape, torch.float32)] if schedule else [statistics]
        for each in self._passes(schedule):
            epilogues = of_keys if each.by_keys else [of_query, *arguments.epilogues[3:]]
            if not (each.by_keys and all(x.is_empty for x in epilogues)):
                each.run(queue, replace(arguments, epilogues=epilogues, outputs=outputs))
        if schedule:
            signature = Signature()
            d_query, epilogue = (
                declare_view(signature, outputs[1], is_matrix=True),
                of_matrices(signature, of_query, query.shape),
            )
            sizes = (*map(signature.size, query.shape[:COLUMN]), constant(query.shape[COLUMN]))
            queue.launch(finishing_kernel, signature, d_query, epilogue, sizes, self.scoring.scale)


def _key_shapes(operands: Sequence[Type | View], summed: int) -> list[tuple[Size, ...]]:
    batch, heads = operands[0].shape[:ROW]
    return [(batch, heads // summed, *each.shape[ROW:]) for each in operands[1:3]]
