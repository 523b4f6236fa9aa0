"""Attention as a template: its operands, its schedules, and its launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from tilewright.ir.size import (
    Size,
    constant,
)
from tilewright.kernels.core.access import Space, misalignment
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Queue, Signature
from tilewright.kernels.core.schedules import Schedules, cases, mapped, picked, up_to
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.flash_attention.forward import (
    AttentionTiles,
    Extents,
    Inputs,
    Results,
    Scoring,
    attention_kernel,
    merge_kernel,
)
from tilewright.kernels.flash_attention.heuristics import (
    AttentionProblem,
    AttentionSchedule,
    attention_schedules,
)
from tilewright.kernels.flash_attention.key_ranges import key_ranges
from tilewright.kernels.flash_attention.score_function import COLUMN, HEAD, ROW, declare_view


@dataclass(frozen=True)
class Attention(Template[AttentionSchedule]):
    """Q, K and V are (batch, heads, length, width), and neighbouring query heads may share one head of K and V.

    They are followed by the score function's tensors, the mask function's, and for dropout a seed of one int64.
    With `log_sum_exp`, that of each query's scores is a second result, of width 1.
    """

    scoring: Scoring
    log_sum_exp: bool = False
    fast_math = True

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("rows" if number < 3 else "strided") for number in range(len(types))]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        query, _, value = types[:3]
        attended = Result((*query.shape[:COLUMN], value.shape[COLUMN]), query.dtype, epilogue=0)
        return [attended, Result((*query.shape[:COLUMN], 1), torch.float32)] if self.log_sum_exp else [attended]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[AttentionSchedule]]:
        staged = self._staged(arguments, machine)
        found = attention_schedules(self._problem(arguments, staged), machine)
        if (key := sum(map(misalignment, staged.values()))) == 0:
            return found
        direct = attention_schedules(self._problem(arguments, {}), machine)[0]
        return [up_to(key, 0, found[0], mapped(direct, lambda each: replace(each, is_staged=False)))]

    def prepare(self, queue: Queue, arguments: Arguments, schedules: Schedules[AttentionSchedule]) -> None:
        """Finds the key ranges, which other layers may share."""
        if any(each.has_ranges for each in cases(schedules)):
            of_mask, height = self._function_tensors(arguments)[1], picked(schedules, lambda each: each.queries)
            arguments.memo[key_ranges] = queue.shared(
                key_ranges, of_mask, self.scoring.mask, _scores(arguments), height
            )

    def _problem(self, arguments: Arguments, staged: Mapping[int, View]) -> AttentionProblem:
        (query, _, value, *_), (batch, heads, queries, keys) = arguments.operands, _scores(arguments)
        score, of_score = self.scoring.score, self._function_tensors(arguments)[0]
        return AttentionProblem(
            batch * heads,
            queries,
            keys,
            constant(query.shape[COLUMN]),
            constant(value.shape[COLUMN]),
            query.itemsize,
            sum(each.itemsize for each in staged.values() if each.strides[ROW] != 0),
            has_mask=self.scoring.mask is not None,
            has_loads=score is not None and score.reads_by_key(of_score) > len(staged),
            share=arguments.share,
        )

    def _function_tensors(self, arguments: Arguments) -> tuple[Sequence[View], Sequence[View]]:
        """Those of the score function, and those of the mask function."""
        first, second = (each.arity if each else 0 for each in (self.scoring.score, self.scoring.mask))
        return arguments.operands[3:][:first], arguments.operands[3 + first :][:second]

    def _staged(self, arguments: Arguments, machine: Machine) -> dict[int, View]:
        if self.scoring.score is None or machine.is_cpu:
            return {}
        return self.scoring.score.stageable(self._function_tensors(arguments)[0], _scores(arguments))

    def _inputs(self, queue: Queue, signature: Signature, arguments: Arguments, schedule: AttentionSchedule) -> Inputs:
        scoring, scores, (of_score, of_mask) = self.scoring, _scores(arguments), self._function_tensors(arguments)
        found = arguments.memo[key_ranges] if schedule.has_ranges else ()
        ranges = tuple(declare_view(signature, each.unsqueeze(COLUMN)) for each in found)
        query, key, value = (declare_view(signature, each, is_matrix=True) for each in arguments.operands[:3])
        staged = tuple(self._staged(arguments, queue.machine)) if schedule.is_staged else ()
        return Inputs(
            query,
            key,
            value,
            None if scoring.score is None else scoring.score.declare(signature, of_score, scores, staged),
            None if scoring.mask is None else scoring.mask.declare(signature, of_mask, scores),
            ranges,
            signature.tensor(arguments.operands[-1].view((1,))) if scoring.dropout else None,
            None if scoring.earliest is None else signature.size(scoring.earliest),
            None if scoring.latest is None else signature.size(scoring.latest),
        )

    def emit(self, queue: Queue, arguments: Arguments, schedule: AttentionSchedule) -> None:
        (query, key, value, *_), (batch, heads, queries, keys) = arguments.operands, _scores(arguments)
        group = 1 if key.shape[HEAD] == 1 else constant(heads // key.shape[HEAD])
        widths = [constant(each.shape[COLUMN]) for each in (query, value)]
        exact = query.dtype == torch.float32 and not queue.machine.allows_tf32()
        # The band and the functions' sizes are among the kernel's inputs.
        score, mask = (each and replace(each, sizes=()) for each in (self.scoring.score, self.scoring.mask))
        scoring = replace(self.scoring, earliest=None, latest=None, score=score, mask=mask)

        def extents(signature: Signature) -> Extents:
            lengths = signature.size(queries), signature.size(keys)
            return Extents(signature.size(batch), signature.size(heads), *lengths, group, *widths)

        def results(signature: Signature) -> Results:
            epilogue = arguments.epilogues[0].declare(signature, (batch, heads, queries, widths[1]), keep=(ROW, COLUMN))
            if not self.log_sum_exp:
                return Results(epilogue, None)
            [column] = arguments.outputs
            return Results(epilogue, Space(signature, column.shape, column.shape).access(column, keep=(ROW,)))

        signature = Signature()
        options = self._inputs(queue, signature, arguments, schedule), extents(signature), scoring, exact, schedule
        if schedule.splits == 1:
            queue.launch(attention_kernel, signature, AttentionTiles(*options, results(signature)))
            return
        scratch = [queue.empty((batch, heads, schedule.splits, queries, n), torch.float32) for n in (widths[1], 2)]

        def partials(signature: Signature) -> tuple[int, ...]:
            return tuple(map(signature.tensor, scratch))

        queue.launch(attention_kernel, signature, AttentionTiles(*options, partials(signature)))
        signature = Signature()
        queue.launch(merge_kernel, signature, partials(signature), results(signature), extents(signature), scoring)


def _scores(arguments: Arguments) -> tuple[Size, ...]:
    query, key, *_ = arguments.operands
    return *query.shape[:COLUMN], key.shape[ROW]
