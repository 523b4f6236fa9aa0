"""The queue that records a graph's launches in place of running them."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from tilewright.executor.executable import Block, Choice, leaves
from tilewright.executor.executable import View as BlockView
from tilewright.graph.codegen.steps import Facts, Launch, Step
from tilewright.graph.ir.indexing import span
from tilewright.ir.expr import Expr
from tilewright.ir.size import Size, SymbolicSize, content, example, host_expr, lower_bound, resolved, upper_bound
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import KernelSpec, Queue, Schedule
from tilewright.kernels.core.view import View, contiguous_strides

Tuner: TypeAlias = Callable[[Sequence[Sequence[Launch]]], int]
Foresee: TypeAlias = Callable[[KernelSpec], None]
CANDIDATES = 6


class Recorder(Queue):
    """The queue that writes launches down, into `steps`. Its views lie in blocks of memory.

    `foresee` hears at once of each kernel that the traced call will launch.
    """

    def __init__(self, machine: Machine, tuner: Tuner | None = None, foresee: Foresee | None = None) -> None:
        super().__init__(machine)
        self.steps: list[Step | Choice[Step]] = []
        self.operators: tuple[str, ...] = ()
        self.layer = ""
        self._remembered: dict[Hashable, tuple[View, set[Hashable]]] = {}  # Each with its sources' blocks.
        self._facts: dict[Expr, Facts] = {}
        self._views: dict[View, BlockView] = {}  # The cases of a choice mostly have the same ones.
        self._tuner, self._foresee = tuner, foresee

    def allocate(self, name: str, shape: Sequence[Size], strides: Sequence[Size], dtype: torch.dtype) -> View:
        block = Block(name, host_expr(resolved(span(shape, strides) * dtype.itemsize)))
        return View(block, dtype, tuple(shape), tuple(strides))

    def _size(self, size: Size) -> Any:
        if not isinstance(size := resolved(size), SymbolicSize):
            return size
        self._facts[size.host_expr] = Facts(lower_bound(size), upper_bound(size), content(size))
        return size.host_expr

    def view(self, view: View) -> BlockView:
        assert isinstance(view.buffer, Block)
        if view not in self._views:
            shape, strides = (tuple(map(self._size, each)) for each in (view.shape, view.strides))
            self._views[view] = BlockView(view.buffer, view.dtype, shape, strides, self._size(view.offset))
        return self._views[view]

    def empty(self, shape: Sequence[Size], dtype: torch.dtype) -> View:
        return self.allocate("scratch", shape, contiguous_strides(shape), dtype)

    def run(self, spec: KernelSpec, arguments: Sequence[View | Size]) -> None:
        views = tuple(self.view(each) if isinstance(each, View) else self._size(each) for each in arguments)
        self.steps.append(Launch(spec, views, self.operators, self._facts, self.layer))
        if self._foresee is not None:
            self._foresee(spec)

    def switch(self, selector: Size, cases: Sequence[Callable[[Queue], None]]) -> None:
        if not isinstance(selector := resolved(selector), SymbolicSize):
            return cases[selector](self)
        reachable = range(max(lower_bound(selector), 0), min(upper_bound(selector) + 1, len(cases)))
        taken = example(selector)
        recorded = (
            self._apart(case, shares=True, is_taken=k == taken) if k in reachable else ()
            for k, case in enumerate(cases)
        )
        return self.steps.append(Choice(selector.host_expr, tuple(recorded)))

    def _apart(
        self, issue: Callable[[Queue], None], *, shares: bool, is_taken: bool = False
    ) -> tuple[Step | Choice[Step], ...]:
        """The steps of work that may not happen. It may use what was shared before, but nothing may use its own."""
        steps, remembered, foresee, count = self.steps, self._remembered, self._foresee, len(self.steps)
        self._remembered, self._foresee = dict(remembered) if shares else {}, foresee if is_taken else None
        issue(self)
        recorded, self._remembered, self._foresee = tuple(steps[count:]), remembered, foresee
        del steps[count:]
        return recorded

    def choose(self, schedules: Sequence[Schedule], issue: Callable[[Queue, Schedule], None]) -> None:
        if self._tuner is None or len(schedules) == 1:
            return issue(self, schedules[0])
        trials = [self._apart(partial(_issue, issue, each), shares=False) for each in schedules[:CANDIDATES]]
        launches = [[step for step in leaves(trial) if isinstance(step, Launch)] for trial in trials]
        return issue(self, schedules[self._tuner(launches)])

    def shared(self, compute: Callable[..., View], sources: Sequence[View], *options: Hashable) -> View:
        # The setup runs first, so it cannot share what an earlier step of the run computes.
        key = tuple(map(self.view, sources)), compute, options, id(self.steps)
        if key not in self._remembered:
            self._remembered[key] = compute(self, sources, *options), {each.buffer for each in sources}
        return self._remembered[key][0]

    def forget(self, overwritten: View) -> None:
        self._remembered = {key: each for key, each in self._remembered.items() if overwritten.buffer not in each[1]}


def _issue(issue: Callable[[Queue, Schedule], None], schedule: Schedule, queue: Queue) -> None:
    issue(queue, schedule)
