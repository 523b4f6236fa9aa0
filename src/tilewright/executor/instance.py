"""An executable at one shape: its sizes evaluated, its cases chosen, and its arena laid out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewright.executor.dispatch import Dispatcher, Task
from tilewright.executor.executable import Block, HostCall, KernelLaunch, Size, Sizes, Step, View, value_of
from tilewright.ir.memo import memoised
from tilewright.torch_private import is_profiling

State: TypeAlias = Mapping[Block, Tensor]
Action: TypeAlias = Callable[[], object]
FEWEST_LAUNCHES, MOST_ARENA_BYTES = 4, 2 << 30  # Of a shape that gets a CUDA graph.
BYTES_PER_LAUNCH = 8 << 20  # Copying this much takes the GPU about as long as a launch takes the host.
COPIED_BESIDE_WEIGHTS = 1 << 20
_BYTES_PER_ENTRY, _BYTES_OF_ITS_OWN = 24, 2000  # Of an instance's lists, whose ints are often shared, and of the rest.


class Memory(dict[Block, Tensor]):
    """Where each block lies in one call: at the start of one of `tensors`, or in the arena, which is `storage`."""

    def __init__(
        self, instance: "Instance", tensors: Sequence[Tensor], storage: Tensor, offsets: Sequence[int]
    ) -> None:
        # A storage keeps a weight's memory alive, should another thread move the module during the call.
        self._kept = [*map(Tensor.untyped_storage, tensors)]
        self._instance, self._tensors, self._storage, self._offsets = instance, tensors, storage, offsets
        base, values = storage.data_ptr(), instance.values
        self.operands = operands = [*map(Tensor.data_ptr, tensors), *[base + offset for offset in offsets], *values]
        operands += [operands[block] + values[offset] * width for block, offset, width in instance.dispatcher.inner]

    def __missing__(self, block: Block) -> Tensor:
        number, count = self._instance.dispatcher.numbers[block], len(self._tensors)
        return self._tensors[number] if number < count else self._storage[self._offsets[number - count] :]

    def argument(self, argument: View | Size) -> Any:
        """A view as a tensor, and a size as an int."""
        sizes = self._instance.sizes
        return argument.at(sizes).of(self) if isinstance(argument, View) else value_of(argument, sizes)


class Instance:
    """Its methods need the dispatcher's device to be current. The inputs must lie as `inputs` says."""

    def __init__(self, dispatcher: Dispatcher, sizes: Sizes, values: list[Any], tasks: list[Task]) -> None:
        self.dispatcher, self.sizes, self.values, self.tasks = dispatcher, sizes, values, tasks
        self.offsets, self.arena_bytes = dispatcher.memory_plan.at(values)
        self.inputs = [(form.shape(values), form.strides(values)) for form in dispatcher.inputs]
        self.results = [(form.shape(values), form.strides(values), form.dtype) for form in dispatcher.results]
        self.host_bytes = _BYTES_OF_ITS_OWN + _BYTES_PER_ENTRY * (len(values) + len(self.offsets) + len(tasks))

    @memoised
    def is_worth_replaying(self) -> bool:
        """Not if its kernels are long enough to keep ahead of the host. Its large arena is then not kept either."""
        dispatcher, launches = self.dispatcher, sum(task.function >= 0 for task in self.tasks)
        ends = zip(dispatcher.ends, (*dispatcher.inputs, *dispatcher.results), strict=True)
        copied = sum(self.values[form.bytes] for block, form in ends if block not in dispatcher.in_place)
        is_small = max(copied, self.arena_bytes // 2) <= launches * BYTES_PER_LAUNCH
        weights = sum(block.bytes for block in dispatcher.executable.state if isinstance(block.bytes, int))
        if weights > launches * BYTES_PER_LAUNCH:  # Times many rows, as in one block of a large transformer.
            is_small &= copied <= launches * COPIED_BESIDE_WEIGHTS
        return launches >= FEWEST_LAUNCHES and is_small and copied + self.arena_bytes <= MOST_ARENA_BYTES

    @memoised
    def staged(self) -> tuple[list[int], int]:
        """The offsets and the bytes under the dispatcher's `staged_plan`."""
        return self.dispatcher.staged_plan.at(self.values)

    def new_results(self) -> list[Tensor]:
        device = self.dispatcher.device
        return [torch.empty_strided(shape, strides, dtype=to, device=device) for shape, strides, to in self.results]

    def memory(self, ends: Sequence[Tensor], state: State, storage: Tensor | None = None) -> Memory:
        """`ends` are the inputs and then the results. Without `storage`, a call has its own arena and needs no lock."""
        if storage is None:
            storage = torch.empty(self.arena_bytes, dtype=torch.uint8, device=self.dispatcher.device)
        return Memory(self, [*map(state.__getitem__, self.dispatcher.executable.state), *ends], storage, self.offsets)

    def staged_memory(self, inputs: Sequence[Tensor], state: State, storage: Tensor) -> Memory:
        """Of `inputs`, it uses only those that are `in_place`. The others and the results lie in `storage`."""
        dispatcher, (offsets, _), count = self.dispatcher, self.staged, len(self.offsets)
        starts = dict(islice(zip(dispatcher.staged_plan.sizes, offsets, strict=True), count, None))
        kept = dispatcher.in_place
        ends = [inputs[k] if x in kept else storage[starts.get(x, 0) :] for k, x in enumerate(dispatcher.ends)]
        return Memory(self, [*map(state.__getitem__, dispatcher.executable.state), *ends], storage, offsets[:count])

    def run(self, inputs: Sequence[Tensor], state: State, storage: Tensor | None = None) -> list[Tensor]:
        """Launch by launch."""
        results, functions = self.new_results(), self.dispatcher.functions()
        memory = self.memory([*inputs, *results], state, storage)
        if self.dispatcher.reads_ahead:
            # An ordinary launch ends the overlap with earlier kernels, one of which may be writing a weight.
            torch.zeros(1, device=self.dispatcher.device)
        run_tasks(self.tasks, functions, memory.operands, memory.argument)
        return results

    def actions(self, memory: Memory) -> Iterator[Action]:
        """One for each task. They are for this thread, and the tensors of `memory` must outlive them."""
        functions = self.dispatcher.functions()
        for step, function, arguments in self.tasks:
            yield (
                partial(functions[function], *arguments(memory.operands))
                if arguments
                else on_tensors(step, memory.argument)
            )


def run_tasks(
    tasks: Iterable[Task],
    functions: Mapping[int, Callable[..., None]],
    operands: Sequence[Any],
    given: Callable[[View | Size], Any],
) -> None:
    for step, function, arguments in _labelled(tasks) if is_profiling() else tasks:
        if arguments:
            functions[function](*arguments(operands))
        else:
            on_tensors(step, given)()


def _labelled(tasks: Iterable[Task]) -> Iterator[Task]:
    """Whatever is done with each is done under its name."""
    for task in tasks:
        label = task.step.label if isinstance(task.step, KernelLaunch) else ""
        with torch.profiler.record_function(label) if label else nullcontext():
            yield task


def may_replay() -> bool:
    """A CUDA graph's launches would have no names in PyTorch's profiler."""
    return not (torch.cuda.is_current_stream_capturing() or is_profiling())


def on_tensors(step: Step, given: Callable[[View | Size], Any]) -> Action:
    """`given` makes a tensor of a view, and an int of a size."""
    if isinstance(step, KernelLaunch):
        assert callable(step.kernel)
        return partial(step.kernel, *map(given, step.arguments))
    assert isinstance(step, HostCall)
    arguments, outputs = [*map(given, (*step.inputs, *step.sizes))], [*map(given, step.outputs)]

    def call() -> None:
        for output, found in zip(outputs, step.function(*arguments), strict=True):
            output.copy_(found)

    return call
