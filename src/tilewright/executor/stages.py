"""Runs an instance with no arena, for training: memory is taken when it is first needed, and freed when it is dead.

So a backward frees the saved activations as it goes, and the gradients take their place. The steps are cut into
*stages*, each of which allocates, launches and then frees. PyTorch's allocator soon repeats its addresses from step to
step, so a stage of many small kernels is replayed as a CUDA graph whenever its addresses are those of a graph.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tilewright.executor.dispatch import Task
from tilewright.executor.executable import Size, View, value_of
from tilewright.executor.instance import Instance, State, on_tensors
from tilewright.executor.memory_plan import pack, room_for
from tilewright.runtime import driver
from tilewright.runtime.cuda_graph import CudaGraph
from tilewright.torch_private import empty_strided_cpu, empty_strided_cuda

LEAST_SLACK, SLACK_SHARE = 16 << 20, 32  # Freeing only between stages may raise the peak by this, or by one such part.
FEWEST_LAUNCHES, MOST_LAUNCHES = 4, 48  # Of a stage that gets CUDA graphs, and of any.
LONG_LAUNCH_BYTES = 192 << 20  # Kernels that touch this much keep ahead of the host, and gain nothing from a graph.
PRICE, MOST_GRAPHS, MOST_VISITORS = 3, 4, 32  # Addresses get a graph at that visit. The limits are each stage's.


@dataclass
class _Stage:
    """Blocks go by their numbers. Those that no other stage touches are `local`, packed into one allocation."""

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
        self._forms = dict(zip(self._results, instance.results, strict=True))
        self._room = [int(room_for(value_of(block.bytes, instance.sizes))) for block in numbers]
        self._touched = [[*dict.fromkeys(numbers[x.block] for x in task.step.views)] for task in instance.tasks]
        self._lives: dict[int, range] = {}
        for time, blocks in enumerate(self._touched):
            for number in blocks:
                start = -1 if number < self._first_result else self._lives.get(number, range(time, 0)).start
                self._lives[number] = range(start, len(self._touched) + 1 if number in self._forms else time + 1)
        self._inner: dict[int, list[tuple[int, int, int]]] = {}
        for position, (number, offset, width) in enumerate(dispatcher.inner, -len(dispatcher.inner)):
            self._inner.setdefault(number, []).append((position, number, instance.values[offset] * width))
        untouched = [(number, *form) for number, form in self._forms.items() if number not in self._lives]
        self._stages = [*map(self._stage, self._cut()), _Stage(born=untouched)]

    def _cut(self) -> Iterator[range]:
        """A stage may take as much memory as the call needs at its peak. A step that takes tensors is one by itself."""
        tasks, born, dead = self.instance.tasks, Counter[int](), Counter[int]()
        for number, life in self._lives.items():
            born[life.start] += self._room[number]
            dead[life.stop] += self._room[number]
        live = list(accumulate(born[time] - dead[time] for time in range(-1, len(tasks))))[1:]
        limit = (peak := max(live, default=0)) + max(LEAST_SLACK, peak // SLACK_SHARE)
        start, size = 0, 0
        for time, task in enumerate(tasks):
            size += born[time] if time > start else live[time]
            is_apart = not (task.arguments and tasks[start].arguments)
            if time > start and (size > limit or time - start == MOST_LAUNCHES or is_apart):
                yield range(start, time)
                start, size = time, live[time]
        yield from [range(start, len(tasks))] * bool(tasks)

    def _stage(self, times: range) -> _Stage:
        stage = _Stage(self.instance.tasks[times.start : times.stop])
        stage.touched = list(dict.fromkeys(number for time in times for number in self._touched[time]))
        local: dict[Any, int] = {}
        for number in stage.touched:
            life, room = self._lives[number], self._room[number]
            stage.inner += self._inner.get(number, ())
            if life.start in times and life.stop <= times.stop and stage.tasks[0].arguments:
                local[number] = room
                continue
            if life.start in times:
                stage.born.append((number, *self._forms.get(number, ((room,), (1,), torch.uint8))))
            stage.dead += [number] * (life.stop <= times.stop)
        lives: Any = self._lives
        arena: Any = pack(lives, local)
        stage.local, stage.local_bytes = list(arena.offsets.items()), arena.bytes
        is_short = sum(self._room[x] for time in times for x in self._touched[time]) < len(times) * LONG_LAUNCH_BYTES
        stage.is_replayed = len(times) >= FEWEST_LAUNCHES and is_short
        return stage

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
