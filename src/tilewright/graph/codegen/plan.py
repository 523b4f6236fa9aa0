"""A module compiled for one region of shapes: its recorded steps, their kernels, and the executor that runs them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tilewright.compiler.targets import Target
from tilewright.errors import InternalError
from tilewright.executor.executable import Block, Choice, Executable, Sizes, Unbuilt, leaves
from tilewright.executor.executor import Executor
from tilewright.executor.instance import Instance
from tilewright.executor.memory_plan import lifetimes, pack, room_for
from tilewright.graph.codegen.kernel_set import KernelSet, Variant
from tilewright.graph.codegen.link import Linked, Wanted, link
from tilewright.graph.codegen.steps import Launch, Step, Steps
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import KernelSpec
from tilewright.runtime import driver
from tilewright.runtime.launcher import ALIGNMENT


class Plan:
    """It builds no kernel until asked. `sizes` are those that it was last made ready for.

    `kept` holds what the setup leaves for the calls. It never moves, so recorded graphs stay valid. `key` is its
    trace's in the disk cache, if it has one.
    """

    def __init__(
        self,
        steps: Steps,
        machine: Machine,
        result_devices: Sequence[torch.device],
        pickles: Mapping[KernelSpec, bytes] | None = None,
        key: str | None = None,
    ) -> None:
        self.steps, self.machine, self.result_devices, self.key = steps, machine, result_devices, key
        self.kernels = KernelSet(machine.target, pickles)
        self.sizes: Sizes | None = None
        used = lifetimes(steps.run)
        kept = [block for block in lifetimes(steps.setup) if block in used and block not in steps.given]
        arena = pack(dict.fromkeys(kept, range(1)), {block: room_for(block.bytes) for block in kept})
        storage = torch.empty(arena.bytes, dtype=torch.uint8, device=machine.device)
        self.kept = {block: storage[start : start + room_for(block.bytes)] for block, start in arena.offsets.items()}
        self._state = tuple(block for block in (*steps.given, *kept) if block in used)
        self._skews = self._find_skews()
        self.executor = Executor(self._executable((Unbuilt(),)), machine.device)

    def twin(self) -> "Plan":
        """The same kernels and constants, for other weights."""
        found = copy.copy(self)
        found.steps, found.executor = replace(self.steps, given=dict(self.steps.given)), self.executor.twin()
        return found

    def serves(self, tensors: Sequence[Tensor]) -> dict[str, int] | None:
        """The values of the symbols, if inputs like these lie in the plan's region."""
        return self.executor.sizes_for(tensors)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in leaves(self.steps.run, self.sizes) if isinstance(step, Launch)]

    @property
    def instance(self) -> Instance:
        found = None if self.sizes is None else self.executor.instance_at(self.sizes)
        assert found is not None
        return found

    # ---- Building ----

    def build_for(self, sizes: Sizes) -> None:
        """The first sizes get only their own kernels. On a GPU, the next stall builds every case."""
        if self.executor.instance_at(sizes) is None:
            is_last_stall = self.sizes is not None and self.machine.target.kind == "cuda"
            self.executor.complete(self._built(self._skews, sizes, likely=is_last_stall))
            if self.executor.instance_at(sizes) is None:
                raise InternalError(f"a kernel cannot take the sizes {sizes}; this is a bug in Tilewright")
        self.sizes = sizes

    def build_all(self) -> None:
        """Every case. Only the variants of kernels for empty or huge tensors are still built when they are needed."""
        steps = self.executor.executable.steps
        if self.sizes is None or any(_likely(steps)):
            self.executor.complete(self._built(self._skews, self.sizes, likely=True))

    def executable(self, kernels: KernelSet) -> Executable:
        """With every variant that can be reached, for weights that are aligned."""
        return self._executable(_whole(self.steps.run, kernels, {}))

    def _built(self, skews: Mapping[Block, int], sizes: Sizes | None, *, likely: bool) -> tuple[Linked, ...]:
        """It takes two rounds, since a kernel's signature decides which of its variants are wanted."""
        steps: list[Step | Choice[Step]] = [*self.steps.setup, *self.steps.run]
        while True:
            linked = link(steps, self.kernels, skews)
            if not self.kernels.build(
                [] if sizes is None else _wanted(linked, sizes), _likely(linked if likely else ())
            ):
                return linked[len(self.steps.setup) :]

    def _executable(self, linked: Sequence[Linked]) -> Executable:
        steps = self.steps
        ends = tuple(steps.inputs), tuple(steps.results)
        return Executable(tuple(linked), *ends, self._state, frozenset(steps.updated), steps.symbols, steps.guards)

    # ---- Weights ----

    def _find_skews(self) -> dict[Block, int]:
        """A weight that is a view of a flat buffer may start anywhere."""
        here = ((block, x) for block, x in self.steps.given.items() if x.device == self.machine.device)
        return {block: skew for block, tensor in here if (skew := tensor.data_ptr() % ALIGNMENT)}

    def follow_alignment(self) -> None:
        """Links again, if weights have moved so that other variants of the kernels suit them."""
        if (skews := self._find_skews()) != self._skews:
            linked = self._built(skews, self.sizes, likely=False)
            self.executor, self._skews = Executor(self._executable(linked), self.machine.device), skews

    def residents(self) -> dict[Block, Tensor]:
        """The module's own tensors, as they are now, and what the setup keeps."""
        device = self.machine.device
        # An alias of a parameter would keep its old memory alive after the module has moved.
        given = self.steps.given.items()
        return {block: x if x.device == device else x.detach().to(device) for block, x in given} | self.kept

    def set_up(self) -> bool:
        """Whether that is done: the user's CUDA graph only records it. The simulator stands in for an absent GPU."""
        if not self.steps.setup:
            return True
        kernels = KernelSet(Target("sim", self.machine.chip)) if self.machine.is_cross else self.kernels
        state, linked = self.residents(), _whole(self.steps.setup, kernels, self._skews)
        Executor(Executable(linked, state=tuple(state)), self.machine.device).run((), state)
        return self.machine.device.type != "cuda" or _finish_stream(self.machine.device)


def _finish_stream(device: torch.device) -> bool:
    """Waits for the current stream's work, so that any stream may read its results. False if it is only recorded."""
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return False
        with driver.outside_capture():
            torch.cuda.current_stream().record_event().synchronize()
    return True


def _likely(linked: Sequence[Linked]) -> Iterator[Variant]:
    return (each.variant for each in leaves(linked) if isinstance(each, Wanted) and not each.is_rare)


def _wanted(linked: Sequence[Linked], sizes: Sizes | None) -> list[Variant]:
    return [step.variant for step in leaves(linked, sizes) if isinstance(step, Wanted)]


def _whole(steps: Sequence[Step | Choice[Step]], kernels: KernelSet, skews: Mapping[Block, int]) -> tuple[Linked, ...]:
    while kernels.build(_wanted(linked := link(steps, kernels, skews), None)):
        pass
    return linked
