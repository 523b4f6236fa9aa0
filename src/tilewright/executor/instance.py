"""An executable at one shape: its memory planned, and its kernels bound."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewright.executor.executable import Block, Executable, HostCall, KernelLaunch, View
from tilewright.executor.memory_plan import Arena, lifetimes, pack
from tilewright.ir.memo import memoised
from tilewright.runtime import driver
from tilewright.runtime.cpu import CpuKernel
from tilewright.runtime.cuda import GpuKernel

State: TypeAlias = Mapping[Block, Tensor]
Action: TypeAlias = Callable[[], object]


class Memory(dict[Block, Tensor]):
    """Where each block lies in one call: at the start of one of `tensors`, or in the arena, which is `storage`."""

    def __init__(self, tensors: State, arena: Arena, storage: Tensor) -> None:
        super().__init__(tensors)
        self._arena, self._storage, base = arena, storage, storage.data_ptr()
        self.addresses = {block: base + offset for block, offset in arena.offsets.items()}
        self.addresses.update({block: tensor.data_ptr() for block, tensor in tensors.items()})

    def __missing__(self, block: Block) -> Tensor:
        return self._arena.part(self._storage, block)


class Instance:
    """`executable` has no symbols. Its methods need `device` to be current."""

    def __init__(self, executable: Executable, device: torch.device) -> None:
        self.executable, self.device = executable, device
        self.lives = lifetimes(executable.steps)
        self._ends = [view.block for view in (*executable.inputs, *executable.results)]
        self.arena = pack(self.lives, {*executable.state, *self._ends})
        kernels = {step.kernel for step in executable.steps if isinstance(step, KernelLaunch)}
        launches = (launch for kernel in kernels if isinstance(kernel, GpuKernel) for launch in kernel.launches)
        self._reads_ahead = any(launch.constants for launch in launches)
        self._per_thread = threading.local()

    @memoised
    def staged_arena(self) -> Arena:
        """The arena of a CUDA graph, which also has room for the inputs that are only read, and for the results."""
        executable, lives, end = self.executable, dict(self.lives), len(self.executable.steps)
        lives |= {view.block: range(lives[view.block].stop) for view in executable.inputs if view.block in lives}
        lives |= {view.block: range(lives.get(view.block, range(end)).start, end) for view in executable.results}
        return pack(lives, {*executable.state, *executable.updated})

    def new_results(self) -> list[Tensor]:
        views, device = self.executable.results, self.device
        return [torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=device) for view in views]

    def memory(self, ends: Sequence[Tensor], state: State, storage: Tensor | None = None) -> Memory:
        """`ends` are the inputs and then the results. Without `storage`, a call has its own arena and needs no lock."""
        # An alias keeps a weight's memory alive, should another thread move the module during the call.
        tensors = {block: state[block].detach() for block in self.executable.state}
        tensors.update(zip(self._ends, ends, strict=True))
        return Memory(tensors, self.arena, self.arena.allocate(self.device) if storage is None else storage)

    def run(self, inputs: Sequence[Tensor], state: State, storage: Tensor | None = None) -> list[Tensor]:
        """Launch by launch. The inputs must lie as the executable expects."""
        results = self.new_results()
        memory = self.memory([*inputs, *results], state, storage)
        if self._reads_ahead:
            # An ordinary launch ends the overlap with earlier kernels, one of which may be writing a weight.
            torch.zeros(1, device=self.device)
        for action in self.actions(memory):
            action()
        return results

    def actions(self, memory: Memory) -> Iterator[Action]:
        """One for each step. They are for this thread, and `memory` must outlive them."""
        return (step(memory) for step in self.bind())

    def bind(self) -> list[Callable[[Memory], Action]]:
        """Does, once for each thread, all that needs no address.

        Launches of one kernel with the same sizes share a parameter block, so its tensor maps are encoded only once.
        """
        if not hasattr(self._per_thread, "steps"):
            shared: dict[object, Callable[..., None]] = {}
            self._per_thread.steps = [
                partial(_host_action, step) if isinstance(step, HostCall) else _bind_launch(step, shared)
                for step in self.executable.steps
            ]
        steps: list[Callable[[Memory], Action]] = self._per_thread.steps
        return steps


def _bind_launch(step: KernelLaunch, shared: dict[object, Callable[..., None]]) -> Callable[[Memory], Action]:
    if isinstance(step.kernel, GpuKernel):
        key = step.kernel, *(each for each in step.arguments if not isinstance(each, View))
        function = shared.get(key) or shared.setdefault(key, step.kernel.bind(driver.current_device()))
    elif isinstance(step.kernel, CpuKernel):
        function = step.kernel.run
    else:
        return partial(_tensor_action, step)
    values = [(x.block, x.offset * x.dtype.itemsize) if isinstance(x, View) else (None, x) for x in step.arguments]
    return partial(_address_action, function, values)


def _address_action(
    function: Callable[..., None], values: Sequence[tuple[Block | None, Any]], memory: Memory
) -> Action:
    addresses = memory.addresses
    return partial(function, *[value if block is None else addresses[block] + value for block, value in values])


def _tensor_action(step: KernelLaunch, memory: Memory) -> Action:
    assert callable(step.kernel)
    return partial(step.kernel, *(each.of(memory) if isinstance(each, View) else each for each in step.arguments))


def _host_action(step: HostCall, memory: Memory) -> Action:
    inputs, outputs = [view.of(memory) for view in step.inputs], [view.of(memory) for view in step.outputs]

    def call() -> None:
        for output, found in zip(outputs, step.function(*inputs), strict=True):
            output.copy_(found)

    return call
