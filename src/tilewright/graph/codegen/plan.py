"""A module compiled for one set of shapes: its recorded steps, their kernels, and the executor that runs them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.targets import Target
from tilewright.executor.executable import Block, Executable
from tilewright.executor.executor import Executor
from tilewright.executor.memory_plan import lifetimes, pack
from tilewright.graph.codegen.link import link
from tilewright.graph.codegen.steps import Launch, Steps
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import KernelSpec
from tilewright.runtime.launcher import ALIGNMENT


class Plan:
    """`kept` holds what the setup leaves for the calls. It never moves, so recorded graphs stay valid."""

    def __init__(
        self,
        steps: Steps,
        kernels: Mapping[KernelSpec, JITKernel],
        machine: Machine,
        result_devices: Sequence[torch.device],
    ) -> None:
        self.steps, self.kernels, self.machine, self.result_devices = steps, kernels, machine, result_devices
        used = lifetimes(steps.run)
        kept = [block for block in lifetimes(steps.setup) if block in used and block not in steps.given]
        arena = pack(dict.fromkeys(kept, range(1)))
        storage = arena.allocate(machine.device)
        self.kept = {block: arena.part(storage, block) for block in kept}
        self._state = tuple(block for block in (*steps.given, *kept) if block in used)
        self._skews = self._find_skews()
        self.executor = Executor(self.executable(machine.target, self._skews), machine.device)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps.run if isinstance(step, Launch)]

    def executable(self, target: Target, skews: Mapping[Block, int]) -> Executable:
        steps = self.steps
        linked = link(steps.run, self.kernels, target, skews)
        return Executable(linked, tuple(steps.inputs), tuple(steps.results), self._state, frozenset(steps.updated))

    def _find_skews(self) -> dict[Block, int]:
        """A weight that is a view of a flat buffer may start anywhere."""
        here = ((block, x) for block, x in self.steps.given.items() if x.device == self.machine.device)
        return {block: skew for block, tensor in here if (skew := tensor.data_ptr() % ALIGNMENT)}

    def follow_alignment(self) -> None:
        """Links again, if weights have moved so that other variants of the kernels suit them."""
        if (skews := self._find_skews()) != self._skews:
            self.executor = Executor(self.executable(self.machine.target, skews), self.machine.device)
            self._skews = skews

    def residents(self) -> dict[Block, Tensor]:
        """The module's own tensors, as they are now, and what the setup keeps."""
        device = self.machine.device
        # An alias of a parameter would keep its old memory alive after the module has moved.
        given = self.steps.given.items()
        return {block: x if x.device == device else x.detach().to(device) for block, x in given} | self.kept

    def set_up(self) -> None:
        if self.steps.setup:
            state, steps = self.residents(), link(self.steps.setup, self.kernels, self.machine.target, self._skews)
            Executor(Executable(steps, state=tuple(state)), self.machine.device).run((), state)
