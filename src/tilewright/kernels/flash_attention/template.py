"""Attention as a template: its operands, its schedules, and its launches. Its gradients share the first two."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import torch

from tilewright.ir.size import Size, constant, product
from tilewright.kernels.core.access import Access, Space, misalignment
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Declared, Epilogue
from tilewright.kernels.core.launch import Queue, Signature
from tilewright.kernels.core.schedules import Schedules, cases, mapped, picked, up_to
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.flash_attention.backward_heuristics import GradientSchedule
from tilewright.kernels.flash_attention.decoding import decoding_attention_kernel
from tilewright.kernels.flash_attention.forward import AttentionTiles, Results, attention_kernel, merge_kernel
from tilewright.kernels.flash_attention.heuristics import AttentionProblem, AttentionSchedule, attention_schedules
from tilewright.kernels.flash_attention.key_ranges import key_ranges
from tilewright.kernels.flash_attention.score_function import COLUMN, HEAD, ROW, declare_view
from tilewright.kernels.flash_attention.scores import Extents, Inputs, Scoring

Tiling = TypeVar("Tiling", AttentionSchedule, GradientSchedule)


@dataclass(frozen=True)
class Scored(Template[Tiling]):
    """Q, K and V are (batch, heads, length, width), and neighbouring query heads may share one head of K and V.

    They are the first of the `own_operands`. Then come the score function's tensors, the mask function's, and for
    dropout a seed of one int64. A block holds some queries, or some keys if the kernel goes `by_keys`.
    """

    scoring: Scoring
    fast_math = True
    own_operands: ClassVar[int] = 3
    by_keys: ClassVar[bool] = False

    @abstractmethod
    def _schedules(self, problem: AttentionProblem, machine: Machine) -> Sequence[Schedules[Tiling]]: ...

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("rows" if number < self.own_operands else "strided") for number in range(len(types))]

    def multiply_adds(self, types: Sequence[Type]) -> Size:
        query, key = types[:2]
        return 2 * product(query.shape) * key.shape[ROW]

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[Tiling]]:
        staged = self._staged(arguments, machine)
        found = self._schedules(self.problem(arguments, machine, staged), machine)
        if (key := sum(map(misalignment, staged.values()))) == 0:
            return found
        direct = self._schedules(self.problem(arguments, machine, {}), machine)[0]
        return [up_to(key, 0, found[0], mapped(direct, lambda each: replace(each, is_staged=False)))]

    def prepare(self, queue: Queue, arguments: Arguments, schedules: Schedules[Tiling]) -> None:
        """Finds the key ranges, which other layers may share."""
        if any(each.has_ranges for each in cases(schedules)):
            of_mask, height = self._function_tensors(arguments)[1], picked(schedules, lambda each: each.rows)
            options = self.scoring.mask, scores_of(arguments), height, self.by_keys
            arguments.memo[key_ranges] = queue.shared(key_ranges, of_mask, *options)

    def problem(self, arguments: Arguments, machine: Machine, staged: Mapping[int, View]) -> AttentionProblem:
        (query, _, value, *_), (batch, heads, queries, keys) = arguments.operands, scores_of(arguments)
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
            is_causal=self.scoring.latest is not None,
            exact=_is_exact(query, machine),
        )

    def _function_tensors(self, arguments: Arguments) -> tuple[Sequence[View], Sequence[View]]:
        """Those of the score function, and those of the mask function."""
        first, second = (each.arity if each else 0 for each in (self.scoring.score, self.scoring.mask))
        rest = arguments.operands[self.own_operands :]
        return rest[:first], rest[first:][:second]

    def _staged(self, arguments: Arguments, machine: Machine) -> dict[int, View]:
        if self.scoring.score is None or machine.is_cpu:
            return {}
        return self.scoring.score.stageable(self._function_tensors(arguments)[0], scores_of(arguments))

    def _inputs(self, queue: Queue, signature: Signature, arguments: Arguments, schedule: Tiling) -> Inputs:
        scoring, scores, (of_score, of_mask) = self.scoring, scores_of(arguments), self._function_tensors(arguments)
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

    def _declared(
        self, queue: Queue, signature: Signature, arguments: Arguments, schedule: Tiling
    ) -> tuple[Inputs, Extents, Scoring, bool]:
        """With whether GEMMs are exact. The band and the functions' sizes move from the scoring to the inputs."""
        inputs, extents = self._inputs(queue, signature, arguments, schedule), _extents(signature, arguments)
        score, mask = (each and replace(each, sizes=()) for each in (self.scoring.score, self.scoring.mask))
        exact = _is_exact(arguments.operands[0], queue.machine)
        return inputs, extents, replace(self.scoring, earliest=None, latest=None, score=score, mask=mask), exact


@dataclass(frozen=True)
class Attention(Scored[AttentionSchedule]):
    """With `log_sum_exp`, that of each query's scores is a second result, of width 1."""

    log_sum_exp: bool = False

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        query, _, value = types[:3]
        # A token's heads lie side by side, as the projection that follows reads them.
        attended = Result((*query.shape[:COLUMN], value.shape[COLUMN]), query.dtype, (0, ROW, HEAD, COLUMN), epilogue=0)
        return [attended, Result((*query.shape[:COLUMN], 1), torch.float32)] if self.log_sum_exp else [attended]

    def _schedules(self, problem: AttentionProblem, machine: Machine) -> Sequence[Schedules[AttentionSchedule]]:
        return attention_schedules(problem, machine, may_decode=not self.scoring.dropout)

    def emit(self, queue: Queue, arguments: Arguments, schedule: AttentionSchedule) -> None:
        (batch, heads, queries, _), width = scores_of(arguments), arguments.operands[2].shape[COLUMN]

        def results(signature: Signature) -> Results:
            epilogue = of_matrices(signature, arguments.epilogues[0], (batch, heads, queries, width))
            return Results(epilogue, by_query(signature, arguments.outputs[0]) if self.log_sum_exp else None)

        signature = Signature()
        inputs, extents, scoring, exact = self._declared(queue, signature, arguments, schedule)
        options = inputs, extents, scoring, exact, schedule
        if schedule.splits == 1 or schedule.is_decoding:
            kernel = decoding_attention_kernel if schedule.is_decoding else attention_kernel
            queue.launch(kernel, signature, AttentionTiles(*options, results(signature)))
            return
        scratch = [queue.empty((batch, heads, schedule.splits, queries, n), torch.float32) for n in (width, 2)]

        def partials(signature: Signature) -> tuple[int, ...]:
            return tuple(map(signature.tensor, scratch))

        queue.launch(attention_kernel, signature, AttentionTiles(*options, partials(signature)))
        signature = Signature()
        merged = partials(signature), results(signature), _extents(signature, arguments)
        queue.launch(merge_kernel, signature, *merged, scoring)


def scores_of(arguments: Arguments) -> tuple[Size, ...]:
    query, key, *_ = arguments.operands
    return *query.shape[:COLUMN], key.shape[ROW]


def _is_exact(query: View, machine: Machine) -> bool:
    return query.dtype == torch.float32 and not machine.allows_tf32()


def _extents(signature: Signature, arguments: Arguments) -> Extents:
    (query, key, value, *_), (batch, heads, queries, keys) = arguments.operands, scores_of(arguments)
    group = 1 if key.shape[HEAD] == 1 else constant(heads // key.shape[HEAD])
    lengths, widths = (signature.size(queries), signature.size(keys)), (query.shape[COLUMN], value.shape[COLUMN])
    return Extents(signature.size(batch), signature.size(heads), *lengths, group, *map(constant, widths))


def of_matrices(signature: Signature, epilogue: Epilogue, shape: Sequence[Size]) -> Declared:
    return epilogue.declare(signature, shape, keep=(ROW, COLUMN))


def by_query(signature: Signature, column: View) -> Access:
    return Space(signature, column.shape, column.shape).access(column, keep=(ROW,))
