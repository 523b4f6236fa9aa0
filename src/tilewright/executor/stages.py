"""Runs an instance with no arena, for training: memory is taken when it is first needed, and freed when it is dead.

So a backward frees the saved activations as it goes, and the gradients take their place. The steps are cut into
*stages*, each of which allocates, launches and then frees. PyTorch's allocator soon repeats its addresses from step to
step, so a stage of many small kernels is replayed as a CUDA graph whenever its addresses are those of a graph.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tilewright.executor.dispatch import Task
from tilewright.executor.executable import Size, View, value_of
from tilewright.executor.instance import Instance, State, may_replay, run_tasks
from tilewright.executor.memory_plan import Stacking
from tilewright.runtime import driver
from tilewright.runtime.cuda_graph import CudaGraph
from tilewright.torch_private import empty_strided_cpu, empty_strided_cuda

LEAST_SLACK, SLACK_SHARE = 16 << 20, 32  # Freeing only between stages may raise the peak by this, or by one such part.
FEWEST_LAUNCHES, MOST_LAUNCHES = 4, 48  # Of a stage that gets CUDA graphs, and of any.
LONG_LAUNCH_BYTES = 192 << 20  # Kernels that touch this much keep ahead of the host, and gain nothing from a graph.
PRICE, MOST_GRAPHS, MOST_VISITORS = 3, 4, 32  # Addresses get a graph at that visit. The limits are each stage's.


@dataclass
class _Stage:
    """Blocks go by their numbers, and sizes by their places in an instance's values.

    Blocks that no other stage touches are `local`, and lie in one allocation as `stacking` says. `stacked`
    has the latest values, with their offsets and bytes.
    """

    tasks: list[Task] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    born: list[tuple[int, int]] = field(default_factory=list)
    local: list[int] = field(default_factory=list)
    stacking: Stacking = field(default_factory=lambda: Stacking([], []))
    stacked: tuple[object, list[int], int] = field(default=(None, [], 0))
    inner: list[tuple[int, int, int, int]] = field(default_factory=list)
    touched: list[int] = field(default_factory=list)
    dead: list[int] = field(default_factory=list)
    is_replayed: bool = False
    graphs: dict[tuple[int, ...], CudaGraph] = field(default_factory=dict)
    visits: Counter[tuple[int, ...]] = field(default_factory=Counter)


class Stages:
    """It is cut to suit one instance, and serves all that have the same `kind_of`. The device must be current."""

    @staticmethod
    def kind_of(instance: Instance) -> Hashable:
        return tuple(map(id, instance.tasks)), instance.arena_bytes.bit_length() // 2

    def __init__(self, instance: Instance) -> None:
        dispatcher, self._tasks, self._values = instance.dispatcher, instance.tasks, instance.values
        executable, numbers = dispatcher.executable, dispatcher.numbers
        first = len(executable.state) + len(executable.inputs)
        self._results = range(first, first + len(executable.results))
        ends = (form.bytes for form in (*dispatcher.inputs, *dispatcher.results))
        self._sizes = dict(enumerate((*ends, *dispatcher.memory_plan.sizes.values()), len(executable.state)))
        self._room = Counter({number: self._values[size] for number, size in self._sizes.items()})
        self._touched = [[*dict.fromkeys(numbers[x.block] for x in task.step.views)] for task in self._tasks]
        self._lives: dict[Any, range] = {}
        for time, blocks in enumerate(self._touched):
            for number in blocks:
                start = -1 if number < first else self._lives.get(number, range(time, 0)).start
                self._lives[number] = range(start, len(self._tasks) + 1 if number in self._results else time + 1)
        self._inner: dict[int, list[tuple[int, int, int, int]]] = {}
        for position, inner in enumerate(dispatcher.inner, -len(dispatcher.inner)):
            self._inner.setdefault(inner[0], []).append((position, *inner))
        untouched = [number for number in self._results if number not in self._lives]
        self._stages = [*map(self._stage, self._cut()), _Stage(results=untouched)]

    def _cut(self) -> Iterator[range]:
        """A stage may take as much memory as the call needs at its peak. A step that takes tensors is one by itself."""
        tasks, born, dead = self._tasks, Counter[int](), Counter[int]()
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
        stage = _Stage(self._tasks[times.start : times.stop])
        stage.touched = list(dict.fromkeys(number for time in times for number in self._touched[time]))
        for number in stage.touched:
            life = self._lives[number]
            stage.inner += self._inner.get(number, ())
            if life.start in times and life.stop <= times.stop and stage.tasks[0].arguments:
                stage.local.append(number)
                continue
            if life.start in times and number in self._results:
                stage.results.append(number)
            elif life.start in times:
                stage.born.append((number, self._sizes[number]))
            stage.dead += [number] * (life.stop <= times.stop)
        sizes: Any = {number: self._sizes[number] for number in stage.local}
        stage.stacking = Stacking.of(self._lives, sizes, self._values)
        is_short = sum(self._room[x] for time in times for x in self._touched[time]) < len(times) * LONG_LAUNCH_BYTES
        stage.is_replayed = len(times) >= FEWEST_LAUNCHES and is_short
        return stage

    def run(self, instance: Instance, inputs: list[Tensor], state: State) -> list[Tensor]:
        """Empties `inputs`, which must lie as the instance expects."""
        dispatcher, values, is_gpu = instance.dispatcher, instance.values, instance.dispatcher.device.type == "cuda"
        held: list[Any] = [*map(state.__getitem__, dispatcher.executable.state), *inputs]
        inputs.clear()
        others = len(dispatcher.numbers) - len(held)
        operands = [*map(Tensor.data_ptr, held), *[0] * others, *values, *[0] * len(dispatcher.inner)]
        held += [None] * others
        functions, empty = dispatcher.functions(), empty_strided_cuda if is_gpu else empty_strided_cpu
        forms, first = instance.results, self._results.start
        replays = is_gpu and may_replay()
        if dispatcher.reads_ahead:
            torch.zeros(1, device=dispatcher.device)  # See `Instance.run`.
        for stage in self._stages:
            for number in stage.results:
                tensor = held[number] = empty(*forms[number - first])
                operands[number] = tensor.data_ptr()
            for number, size in stage.born:
                held[number] = empty((values[size],), (1,), torch.uint8)
                operands[number] = held[number].data_ptr()
            if (stacked := stage.stacked)[0] is not values:
                stacked = stage.stacked = values, *stage.stacking.at(values)
            _, offsets, size = stacked
            local = empty((size,), (1,), torch.uint8) if offsets else None
            start = 0 if local is None else local.data_ptr()
            for number, offset in zip(stage.local, offsets, strict=True):
                operands[number] = start + offset
            for position, number, offset, width in stage.inner:
                operands[position] = operands[number] + values[offset] * width
            if replays and stage.is_replayed and (graph := _graph_for(stage, instance, operands)):
                graph()
            else:
                run_tasks(stage.tasks, functions, operands, partial(_argument, instance, held))
            del local
            for number in stage.dead:
                held[number] = None
        return held[self._results.start : self._results.stop]


def _argument(instance: Instance, held: Sequence[Tensor], argument: View | Size) -> Any:
    if not isinstance(argument, View):
        return value_of(argument, instance.sizes)
    return argument.at(instance.sizes).of({argument.block: held[instance.dispatcher.numbers[argument.block]]})


def _graph_for(stage: _Stage, instance: Instance, operands: list[Any]) -> CudaGraph | None:
    key = *instance.sizes.values(), *map(operands.__getitem__, stage.touched)
    if (graph := stage.graphs.get(key)) is not None:
        return graph
    if len(stage.visits) == MOST_VISITORS:
        stage.visits.clear()
    stage.visits[key] += 1
    if stage.visits[key] < PRICE * (1 if len(stage.graphs) < MOST_GRAPHS else MOST_GRAPHS):
        return None
    stage.visits.pop(key, None)
    functions = instance.dispatcher.functions()
    launches = [partial(functions[x.function], *x.arguments(operands)) for x in stage.tasks if x.arguments]
    graph = CudaGraph(launches, driver.current_device())
    stage.graphs = dict([*stage.graphs.items(), (key, graph)][-MOST_GRAPHS:])
    return graph
