"""Runs an instance with no arena, for training: memory is taken when it is first needed, and freed when it is dead.

So a backward frees the saved activations as it goes, and the gradients take their place. The steps are cut into
*stages*, each of which allocates, launches and then frees. PyTorch's allocator soon repeats its addresses from step to
step, so a stage of many small kernels is replayed as a CUDA graph whenever its addresses are those of a graph.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.executor.dispatch import Task
from tilewright.executor.executable import Block, Size, View, value_of
from tilewright.executor.instance import Instance, State, on_tensors
from tilewright.executor.memory_plan import room_for
from tilewright.runtime import driver
from tilewright.runtime.cuda_graph import CudaGraph
from tilewright.torch_private import empty_strided_cpu, empty_strided_cuda

STAGE_BYTES, STAGE_LAUNCHES = 32 << 20, 128  # A stage ends once it has allocated, or launched, this much.
FEWEST_LAUNCHES = 6  # Of a stage that gets CUDA graphs.
PRICE, MOST_GRAPHS, MOST_VISITORS = 3, 4, 32  # Addresses get a graph at that visit. The limits are each stage's.


@dataclass
class _Stage:
    """Blocks go by their numbers. Those that no other stage touches are `local`, at offsets in one allocation."""

    tasks: list[Task] = field(default_factory=list)
    born: list[tuple[int, Sequence[int], Sequence[int], torch.dtype]] = field(default_factory=list)
    local: list[tuple[int, int]] = field(default_factory=list)
    local_bytes: int = 0
    inner: list[tuple[int, int, int]] = field(default_factory=list)
    touched: list[int] = field(default_factory=list)
    dead: list[int] = field(default_factory=list)
    is_replayed: bool = False
    graphs: dict[tuple[int, ...], CudaGraph] = field(default_factory=dict)
    visits: Counter[tuple[int, ...]] = field(default_factory=Counter)


class Stages:
    """The dispatcher's device must be current."""

    def __init__(self, instance: Instance) -> None:
        self.instance, dispatcher = instance, instance.dispatcher
        executable, numbers = dispatcher.executable, dispatcher.numbers
        self._first_result = len(executable.state) + len(executable.inputs)
        self._results = range(self._first_result, self._first_result + len(executable.results))
        self._empty = empty_strided_cuda if dispatcher.device.type == "cuda" else empty_strided_cpu
        self._blank = [*(0 for _ in numbers), *instance.values, *(0 for _ in dispatcher.inner)]
        self._stages = list(self._cut())
        forms = dict(zip(self._results, instance.results, strict=True))
        last = {number: stage for stage in self._stages for number in stage.touched}
        inner: dict[int, list[tuple[int, int, int]]] = {}
        for position, (number, offset, width) in enumerate(dispatcher.inner, -len(dispatcher.inner)):
            inner.setdefault(number, []).append((position, number, instance.values[offset] * width))
        seen, blocks = set(range(self._first_result)), list(numbers)
        for stage in self._stages:
            for number in stage.touched:
                stage.inner += inner.get(number, ())
                stage.dead += [number] * (last[number] is stage and number not in forms)
                if number in seen:
                    continue
                seen.add(number)
                if number in forms or last[number] is not stage or not stage.tasks[0].arguments:
                    stage.born.append((number, *forms.get(number, ((self._room(blocks[number]),), (1,), torch.uint8))))
                else:
                    stage.local.append((number, stage.local_bytes))
                    stage.local_bytes += self._room(blocks[number])
            stage.is_replayed = dispatcher.device.type == "cuda" and len(stage.tasks) >= FEWEST_LAUNCHES
        self._stages.append(_Stage(born=[(number, *form) for number, form in forms.items() if number not in seen]))

    def _room(self, block: Block) -> int:
        return int(room_for(value_of(block.bytes, self.instance.sizes)))

    def _cut(self) -> Iterator[_Stage]:
        """A step that takes tensors is a stage of its own."""
        numbers, seen = self.instance.dispatcher.numbers, set(range(self._first_result))
        stage, size = _Stage(), 0
        for task in self.instance.tasks:
            blocks = {numbers[view.block]: view.block for view in task.step.views}
            more = sum(self._room(block) for number, block in blocks.items() if number not in seen)
            is_full = size + more > STAGE_BYTES or len(stage.tasks) == STAGE_LAUNCHES
            if stage.tasks and (is_full or not (task.arguments and stage.tasks[0].arguments)):
                yield stage
                stage, size = _Stage(), 0
            stage.tasks.append(task)
            stage.touched = list(dict.fromkeys((*stage.touched, *blocks)))
            seen.update(blocks)
            size += more
        yield from [stage] * bool(stage.tasks)

    def run(self, inputs: list[Tensor], state: State) -> list[Tensor]:
        """Empties `inputs`, which must lie as the instance expects."""
        dispatcher, empty, operands = self.instance.dispatcher, self._empty, self._blank.copy()
        held: list[Any] = [*map(state.__getitem__, dispatcher.executable.state), *inputs]
        inputs.clear()
        operands[: len(held)] = map(Tensor.data_ptr, held)
        held += [None] * (len(dispatcher.numbers) - len(held))
        functions = dispatcher.functions()
        may_replay = dispatcher.device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
        if dispatcher.reads_ahead:
            torch.zeros(1, device=dispatcher.device)  # See `Instance.run`.
        for stage in self._stages:
            for number, shape, strides, dtype in stage.born:
                held[number] = empty(shape, strides, dtype)
                operands[number] = held[number].data_ptr()
            local = empty((stage.local_bytes,), (1,), torch.uint8) if stage.local else None
            start = 0 if local is None else local.data_ptr()
            for number, offset in stage.local:
                operands[number] = start + offset
            for position, number, offset in stage.inner:
                operands[position] = operands[number] + offset
            if may_replay and stage.is_replayed and (graph := _graph_for(stage, functions, operands)):
                graph()
            else:
                for step, function, arguments in stage.tasks:
                    if arguments:
                        functions[function](*arguments(operands))
                    else:
                        on_tensors(step, partial(self._argument, held))()
            del local
            for number in stage.dead:
                held[number] = None
        return held[self._results.start : self._results.stop]

    def _argument(self, held: Sequence[Tensor], argument: View | Size) -> Any:
        sizes, numbers = self.instance.sizes, self.instance.dispatcher.numbers
        if not isinstance(argument, View):
            return value_of(argument, sizes)
        return argument.at(sizes).of({argument.block: held[numbers[argument.block]]})


def _graph_for(stage: _Stage, functions: dict[int, Callable[..., None]], operands: list[Any]) -> CudaGraph | None:
    key = tuple([operands[number] for number in stage.touched])
    if (graph := stage.graphs.get(key)) is not None:
        return graph
    if len(stage.visits) == MOST_VISITORS:
        stage.visits.clear()
    stage.visits[key] += 1
    if stage.visits[key] < PRICE * (1 if len(stage.graphs) < MOST_GRAPHS else MOST_GRAPHS):
        return None
    stage.visits.pop(key, None)
    launches = [partial(functions[x.function], *x.arguments(operands)) for x in stage.tasks if x.arguments]
    graph = CudaGraph(launches, driver.current_device())
    stage.graphs = dict([*stage.graphs.items(), (key, graph)][-MOST_GRAPHS:])
    return graph
