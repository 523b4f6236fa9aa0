"""The queue that records a graph's launches in place of running them."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from tilewright.executor.executable import Block, View
from tilewright.graph.codegen.habits import Habits
from tilewright.graph.codegen.steps import Launch, Step
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import KernelSpec, Queue, Schedule

Tuner: TypeAlias = Callable[[Sequence[Sequence[Launch]]], int]
CANDIDATES = 6


class Recorder(Queue):
    """The queue that writes launches down, into `steps`. Its tensors are meta tensors, each over one block."""

    def __init__(self, machine: Machine, *, generic: bool, tuner: Tuner | None, habits: Habits | None = None) -> None:
        super().__init__(machine, generic=generic)
        self.steps: list[Step] = []
        self.operators: tuple[str, ...] = ()
        self._remembered: dict[Block, dict[Hashable, Tensor]] = {}
        self._tuner, self._habits = tuner, habits
        self._blocks: dict[int, tuple[Block, Tensor]] = {}

    def allocate(self, name: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty_strided(tuple(shape), tuple(strides), dtype=dtype, device="meta")
        self._blocks[tensor.untyped_storage()._cdata] = Block(name, tensor.untyped_storage().nbytes()), tensor
        return tensor

    def view(self, tensor: Tensor) -> View:
        block, _ = self._blocks[tensor.untyped_storage()._cdata]
        return View(block, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.allocate("scratch", shape, torch.empty(tuple(shape), device="meta").stride(), dtype)

    def run(self, spec: KernelSpec, arguments: Sequence[Tensor | int]) -> None:
        views = tuple(self.view(each) if isinstance(each, Tensor) else each for each in arguments)
        self.steps.append(Launch(spec, views, self.operators))

    def familiar(
        self, family: Hashable, schedules: Sequence[Schedule], cycles: Callable[[Schedule], float]
    ) -> Sequence[Schedule]:
        if self._habits is None:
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

    def shared(self, compute: Callable[..., Tensor], source: Tensor, *options: Hashable) -> Tensor:
        view = self.view(source)
        known, key = self._remembered.setdefault(view.block, {}), (compute, view, options)
        if key not in known:
            known[key] = compute(self, source, *options)
        return known[key]

    def forget(self, overwritten: Tensor) -> None:
        self._remembered.pop(self.view(overwritten).block, None)
