"""Reductions along rows, with elementwise work before, between and after them: sums, argmax, softmax, the norms.

A row is any set of axes, wherever they lie in memory. Short rows are read once and stay in registers. Long ones are
read once for each round of reductions. If there are also too few of them to fill the GPU, the reduction is split: each
round is a launch of its own, whose blocks share a row's columns and store partial states. Those are merged in a fixed
order, so results repeat bit for bit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.size import Size, hint, product, upper_bound
from tilewright.kernels.core.access import Space
from tilewright.kernels.core.combiners import Statistic
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.launch import Queue, Signature
from tilewright.kernels.core.partial_reductions import PartialStates
from tilewright.kernels.core.schedules import Schedules, cases, switch
from tilewright.kernels.core.view import View
from tilewright.kernels.reduction import heuristics
from tilewright.kernels.reduction.kernel import (
    ReductionTiles,
    Stage,
    StoredStates,
    reduction_kernel,
    sibling_reductions_kernel,
)
from tilewright.kernels.reduction.tiling import RowSchedule, Tile, Traffic, folding_order

MOST_GATHERED = 8  # Partial states that a thread holds at once.
States = Mapping[int, Sequence[View]]  # For some statistics, by number, each field as (..., states).


@dataclass(frozen=True)
class _Reduction:
    """One reduction. The `crossed` outputs are contiguous the other way than what is read."""

    epilogue: Epilogue
    statistics: tuple[Statistic, ...]
    traffic: Traffic
    crossed: tuple[int, ...]
    work: heuristics.Work

    def schedules(self, machine: Machine) -> Schedules[RowSchedule]:
        return heuristics.schedules(machine, self.traffic.padded, self.work)

    def emit(self, queue: Queue, schedule: RowSchedule, given: States) -> None:
        waiting = tuple(number for number in range(len(self.statistics)) if number not in given)
        if waiting and schedule.splits == 1:
            return self._launch(queue, schedule, given, waiting)
        for current in sorted({self.statistics[number].round for number in waiting}):
            chosen = tuple(number for number in waiting if self.statistics[number].round == current)
            stored = self._scratch(queue, chosen, schedule.splits)
            given = self._few_enough(queue, schedule.tile, given)
            self._launch(queue, schedule, given, chosen, stored)
            given = {**given, **stored}
        if self.work.writes_rows:
            return self._launch(queue, schedule, self._few_enough(queue, schedule.tile, given))
        return self._launch(queue, self._merging(given), given)

    def _scratch(self, queue: Queue, numbers: Sequence[int], count: Size) -> States:
        rows, transposed = self.traffic.rows, self.traffic.transposed
        shape = (count, rows) if transposed else (rows, count)
        made = {number: PartialStates.empty(queue, self.statistics[number], shape).fields for number in numbers}
        return {number: [each.mT if transposed else each for each in fields] for number, fields in made.items()}

    def _merging(self, given: States) -> RowSchedule:
        field = next(iter(given.values()))[0]
        transposed = field.strides[-1] != 1
        return RowSchedule(heuristics.merging_tile(self.traffic.rows, field.shape[-1], transposed))

    def _few_enough(self, queue: Queue, tile: Tile, given: States) -> States:
        """Every block of a row gathers its states. If they are many, one more launch merges them first."""
        most = MOST_GATHERED * tile.threads
        many = {number: fields for number, fields in given.items() if hint(fields[0].shape[-1]) * tile.rows > most}
        if not many or tile.rows == 1:
            return given
        merged = self._scratch(queue, tuple(many), 1)
        self._launch(queue, self._merging(many), many, (), merged)
        return {**given, **merged}

    def _launch(
        self,
        queue: Queue,
        schedule: RowSchedule,
        given: States,
        computed: Sequence[int] = (),
        stored: States | None = None,
    ) -> None:
        signature = Signature()
        queue.launch(reduction_kernel, signature, self.body(queue, signature, schedule, given, computed, stored))

    def body(
        self,
        queue: Queue,
        signature: Signature,
        schedule: RowSchedule,
        given: States,
        computed: Sequence[int],
        stored: States | None = None,
    ) -> ReductionTiles:
        sizes, tile = (self.traffic.rows, self.traffic.columns), schedule.tile

        def declare(number: int, fields: Sequence[View]) -> StoredStates:
            shape = fields[0].shape
            space = Space(signature, shape, (sizes[0], shape[-1]))
            width = min(upper_bound(shape[-1]), max(MOST_GATHERED * tile.threads // tile.rows, 1))
            return StoredStates(number, tuple(space.access(each, keep=(0, 1)) for each in fields), width)

        declared, tiling = self.epilogue.declare(signature, sizes, keep=(0,)), schedule.declare(signature, self.traffic)
        read, written = (tuple(declare(*each) for each in states.items()) for states in (given, stored or {}))
        staged_bytes = tile.rows * tile.step * sum(self.epilogue.outputs[number].itemsize for number in self.crossed)
        transposes = tile.rows * tile.fold > 1 and staged_bytes <= queue.machine.shared_bytes * 3 // 4
        weights = tuple(k for k, view in enumerate(self.epilogue.operands) if view.is_weight and queue.preloads)
        stage = Stage(read, tuple(computed), written, self.crossed * transposes, weights)
        return ReductionTiles(declared, self.statistics, tiling, stage)


def _planned(
    machine: Machine, epilogue: Epilogue, statistics: Sequence[Statistic], columns: Size, *, may_fold: bool = True
) -> _Reduction:
    first = max(k for k in range(len(epilogue.shape) + 1) if product(epilogue.shape[k:]) == columns)
    folds = may_fold and not machine.is_cpu
    if folds:
        epilogue = epilogue.permuted(folding_order(epilogue.shape, first, epilogue.operands))
    shape, outputs = epilogue.shape, epilogue.outputs
    traffic = Traffic.of(shape, first, epilogue.operands, outputs, folds=folds)
    if folds and not epilogue.scatters:
        traffic = traffic.realigned((*epilogue.operands, *outputs))
    along = [axis for axis in range(first, len(shape)) if shape[axis] != 1]
    wide = [k for k, view in enumerate(outputs) if any(view.strides[axis] != 0 for axis in along)]
    crossed = tuple(k for k in wide if traffic.is_crossed(outputs[k]) and not machine.is_cpu)
    work = heuristics.Work(
        rounds=len({each.round for each in statistics}),
        writes_rows=bool(wide or epilogue.scatters),
        transposes=bool(crossed),
    )
    return _Reduction(epilogue, tuple(statistics), traffic, crossed, work)


def run_reduction(
    queue: Queue,
    epilogue: Epilogue,
    statistics: Sequence[Statistic],
    columns: Size,
    partials: Sequence[PartialStates] = (),
) -> None:
    """Reduces over the trailing axes of the epilogue, which hold `columns` elements, and then evaluates it.

    If an earlier kernel has left the `partials` of all the statistics, they are only merged.
    """
    reduction = _planned(queue.machine, epilogue, statistics, columns, may_fold=not partials)
    given = {number: each.by_row for number, each in enumerate(partials)}
    switch(queue, reduction.schedules(queue.machine), lambda queue, schedule: reduction.emit(queue, schedule, given))


def run_sibling_reductions(
    queue: Queue, siblings: Sequence[tuple[Epilogue, Sequence[Statistic]]], columns: Size
) -> None:
    """Reductions that do not depend on each other. They share a launch if one tile holds the rows of each."""
    siblings = [each for each in siblings if not each[0].is_empty]
    reductions = [_planned(queue.machine, *each, columns) for each in siblings]
    schedules = max(reductions, key=lambda each: hint(each.traffic.rows)).schedules(queue.machine)
    kinds = {(x.traffic.transposed, x.traffic.fold, x.traffic.vector, x.traffic.skew, x.crossed) for x in reductions}
    if len(kinds) > 1 or len(siblings) == 1 or any((x.steps, x.splits) != (1, 1) for x in cases(schedules)):
        for each in siblings:
            run_reduction(queue, *each, columns)
        return

    def emit(queue: Queue, schedule: RowSchedule) -> None:
        signature = Signature()
        bodies = tuple(each.body(queue, signature, schedule, {}, range(len(each.statistics))) for each in reductions)
        queue.launch(sibling_reductions_kernel, signature, bodies)

    switch(queue, schedules, emit)
