"""A module compiled for one set of shapes, and how to run it launch by launch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from tilewright.compiler.kernel import JITKernel
from tilewright.executor.executable import Block, View
from tilewright.executor.memory_plan import lifetimes, pack
from tilewright.graph.codegen.steps import ExternStep, Launch, Step, Steps
from tilewright.graph.frontend.outline import Outline
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import KernelSpec

Memory = Mapping[Block, Tensor]


def bind(step: Step, kernels: Mapping[KernelSpec, JITKernel], memory: Memory) -> Callable[[], object]:
    if isinstance(step, Launch):
        return partial(
            kernels[step.spec], *(each.of(memory) if isinstance(each, View) else each for each in step.arguments)
        )
    return partial(
        _call_pytorch, step, [view.of(memory) for view in step.inputs], [view.of(memory) for view in step.outputs]
    )


def _call_pytorch(step: ExternStep, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    for output, found in zip(outputs, step.node.function(*inputs), strict=True):
        output.copy_(found)


class Plan:
    """`kept` holds what the setup leaves for the calls. It never moves, so recorded graphs stay valid."""

    def __init__(
        self,
        steps: Steps,
        kernels: Mapping[KernelSpec, JITKernel],
        machine: Machine,
        outline: Outline,
        result_devices: Sequence[torch.device],
    ) -> None:
        self.steps, self.kernels, self.machine = steps, kernels, machine
        self.outline, self.result_devices = outline, result_devices
        self.lives, prepared = lifetimes(steps.run), lifetimes(steps.setup)
        kept = [block for block in prepared if block in self.lives and block not in steps.given]
        self.kept = pack(dict.fromkeys(kept, range(1))).allocate(machine.device)
        self.resident = {*steps.given, *kept}
        self.arena = pack(self.lives, {*self.resident, *(view.block for view in (*steps.inputs, *steps.results))})
        self._reads_ahead = any(each.constants for kernel in kernels.values() for each in kernel.program.kernels)
        self._setup_arena = pack(prepared, self.resident)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps.run if isinstance(step, Launch)]

    def residents(self) -> dict[Block, Tensor]:
        """The module's own tensors, as they are now, and what the setup keeps."""
        device = self.machine.device
        # An alias of a parameter would keep its old memory alive after the module has moved.
        given = self.steps.given.items()
        return {block: x if x.device == device else x.detach().to(device) for block, x in given} | self.kept

    def set_up(self) -> None:
        if self.steps.setup:
            self._execute(self.steps.setup, self.residents() | self._setup_arena.allocate(self.machine.device))

    def new_results(self) -> list[Tensor]:
        device = self.machine.device
        return [
            torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=device)
            for view in self.steps.results
        ]

    def run(self, inputs: Sequence[Tensor], residents: Memory, storage: Tensor | None = None) -> list[Tensor]:
        """The inputs must be laid out as the plan expects. Without `storage` for its arena, a call needs no lock."""
        results = self.new_results()
        ends = zip((*self.steps.inputs, *self.steps.results), (*inputs, *results), strict=True)
        memory = {
            **residents,
            **(self.arena.allocate(self.machine.device) if storage is None else self.arena.memory(storage)),
            **{view.block: tensor for view, tensor in ends},
        }
        if self._reads_ahead:
            # An ordinary launch ends the overlap with earlier kernels, one of which may be writing a weight.
            torch.zeros(1, device=self.machine.device)
        self._execute(self.steps.run, memory)
        return results

    def _execute(self, steps: Sequence[Step], memory: Memory) -> None:
        for step in steps:
            bind(step, self.kernels, memory)()
