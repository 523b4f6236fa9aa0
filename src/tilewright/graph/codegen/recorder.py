"""The queue that records a graph's launches in place of running them."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import torch

from tilewright.executor.executable import Block
from tilewright.executor.executable import View as BlockView
from tilewright.graph.codegen.habits import Habits
from tilewright.graph.codegen.steps import Launch, Step
from tilewright.graph.ir.indexing import span
from tilewright.ir.size import Size, constant
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import KernelSpec, Queue, Schedule
from tilewright.kernels.core.view import View, contiguous_strides

Tuner: TypeAlias = Callable[[Sequence[Sequence[Launch]]], int]
CANDIDATES = 6


class Recorder(Queue):
    """The queue that writes launches down, into `steps`. Its views lie in blocks of memory."""

    def __init__(self, machine: Machine, *, generic: bool, tuner: Tuner | None, habits: Habits | None = None) -> None:
        super().__init__(machine, generic=generic)
        self.steps: list[Step] = []
        self.operators: tuple[str, ...] = ()
        self._remembered: dict[Hashable, tuple[View, set[Hashable]]] = {}  # Each with its sources' blocks.
        self._tuner, self._habits = tuner, habits

    def allocate(self, name: str, shape: Sequence[Size], strides: Sequence[Size], dtype: torch.dtype) -> View:
        block = Block(name, span(list(map(constant, shape)), list(map(constant, strides))) * dtype.itemsize)
        return View(block, dtype, tuple(shape), tuple(strides))

    def view(self, view: View) -> BlockView:
        assert isinstance(view.buffer, Block)
        shape, strides = (tuple(map(constant, each)) for each in (view.shape, view.strides))
        return BlockView(view.buffer, view.dtype, shape, strides, constant(view.offset))

    def empty(self, shape: Sequence[Size], dtype: torch.dtype) -> View:
        return self.allocate("scratch", shape, contiguous_strides(shape), dtype)

    def run(self, spec: KernelSpec, arguments: Sequence[View | Size]) -> None:
        views = tuple(self.view(each) if isinstance(each, View) else constant(each) for each in arguments)
        self.steps.append(Launch(spec, views, self.operators))

    def familiar(
        self, family: Hashable, schedules: Sequence[Schedule], cycles: Callable[[Schedule], float]
    ) -> Sequence[Schedule]:
        if self._habits is None or self.machine.is_cpu:  # The cost models describe GPUs.
            return schedules
        return [self._habits.choose((self.machine, family), schedules[0], cycles)]

    def choose(self, schedules: Sequence[Schedule], issue: Callable[[Queue, Schedule], None]) -> None:
        if self._tuner is None or len(schedules) == 1:
            return issue(self, schedules[0])
        steps, remembered, trials = self.steps, self._remembered, []
        for schedule in schedules[:CANDIDATES]:
            self.steps, self._remembered = [], {}
            issue(self, schedule)
            trials.append([step for step in self.steps if isinstance(step, Launch)])
        self.steps, self._remembered = steps, remembered
        return issue(self, schedules[self._tuner(trials)])

    def shared(self, compute: Callable[..., View], sources: Sequence[View], *options: Hashable) -> View:
        # The setup runs first, so it cannot share what an earlier step of the run computes.
        key = tuple(map(self.view, sources)), compute, options, id(self.steps)
        if key not in self._remembered:
            self._remembered[key] = compute(self, sources, *options), {each.buffer for each in sources}
        return self._remembered[key][0]

    def forget(self, overwritten: View) -> None:
        self._remembered = {key: each for key, each in self._remembered.items() if overwritten.buffer not in each[1]}
