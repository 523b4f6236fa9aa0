"""A compiled graph as plain data: launches whose arguments are views of numbered blocks of memory."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from tilewright.graph.habits import Habits
from tilewright.graph.nodes import Foreign
from tilewright.kernels.launch import Queue, Recipe, Schedule
from tilewright.kernels.machine import Machine


@dataclass(frozen=True, eq=False)
class Block:
    """A stretch of memory."""

    name: str
    bytes: int


@dataclass(frozen=True)
class View:
    block: Block
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, memory: Mapping[Block, Tensor]) -> Tensor:
        """`memory` has a tensor that starts where each block does: one of the view's dtype, or else of bytes."""
        base = memory[self.block].detach()
        base = base if base.dtype == self.dtype else base.view(self.dtype)
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


@dataclass(frozen=True)
class Launch:
    """`operators` names the work of the module that the kernel does."""

    recipe: Recipe
    arguments: tuple[View | int, ...]
    operators: tuple[str, ...] = ()

    @property
    def views(self) -> list[View]:
        return [each for each in self.arguments if isinstance(each, View)]


@dataclass(frozen=True)
class ForeignCall:
    node: Foreign
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    @property
    def views(self) -> list[View]:
        return [*self.inputs, *self.outputs]


Step: TypeAlias = Launch | ForeignCall
Tuner: TypeAlias = Callable[[Sequence[Sequence[Launch]]], int]
CANDIDATES = 6


@dataclass
class Steps:
    """`setup` runs once, and reads only constants; `run` is a call. `given` are the blocks that the module holds.

    `derived` names the weights that each call rearranges, and `updated` what a call changes.
    """

    setup: list[Step] = field(default_factory=list)
    run: list[Step] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    results: list[View] = field(default_factory=list)
    given: dict[Block, Tensor] = field(default_factory=dict)
    derived: list[str] = field(default_factory=list)
    updated: set[Block] = field(default_factory=set)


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

    def run(self, recipe: Recipe, arguments: Sequence[Tensor | int]) -> None:
        views = tuple(self.view(each) if isinstance(each, Tensor) else each for each in arguments)
        self.steps.append(Launch(recipe, views, self.operators))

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
