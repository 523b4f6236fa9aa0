"""Runs executables as CUDA graphs, which spares the host a launch for each kernel.

A graph has its addresses built in. So inputs are copied into an arena and results out of it. Only tensors that a
call updates are used where they lie. All of a replayer's graphs share that arena, in stream order.

To build a graph costs as much as several calls without one. So a shape first pays that much in such calls, and then
buys: whatever the traffic, it never spends more than about twice what it had to.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from tilewright.executor.executable import KernelLaunch
from tilewright.executor.instance import MOST_ARENA_BYTES, Action, Instance, State
from tilewright.ir.locks import fork_safe
from tilewright.runtime import driver
from tilewright.runtime.cuda_graph import CudaGraph

PRICE = 5  # The call at which a shape gets its graph. An executable's first shape gets it at once if it comes again.
ARENA_GROWTH = 1.5
MOST_GRAPH_BYTES, BYTES_PER_NODE = 128 << 20, 4 << 10  # The driver does not say what a graph takes, so this is a guess.
MOST_VISIT_BYTES, BYTES_PER_VISITOR = 2 << 20, 512

Key = tuple[Hashable, ...]  # The graph's owner, and then all else that tells its graphs apart.


class StreamOrder:
    """Puts each stream's use of some tensors after the last use. The caller holds a lock."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors, self._last_use, self._streams = list(tensors), torch.cuda.Event(), set[int]()

    @contextmanager
    def use(self) -> Iterator[None]:
        stream = torch.cuda.current_stream()
        if stream.cuda_stream not in self._streams:  # PyTorch must not reuse the memory while this stream works.
            self._streams.add(stream.cuda_stream)
            for tensor in self._tensors:
                tensor.record_stream(stream)
        stream.wait_event(self._last_use)
        try:
            yield
        finally:
            self._last_use.record(stream)

    def wait(self) -> None:
        with driver.outside_capture():
            self._last_use.synchronize()


@dataclass
class _Recording:
    """`inputs` has the view of the arena for each input that is copied there. `used` is the time of the last call."""

    inputs: dict[int, Tensor]
    actions: list[Action]
    results: list[Tensor]
    order: StreamOrder
    bytes: int
    used: int = 0

    def replay(self, inputs: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
        with self.order.use():
            for position, staged in self.inputs.items():
                staged.copy_(inputs[position])
            for action in self.actions:
                action()
            for result, staged in zip(results, self.results, strict=False):
                result.copy_(staged)
        return results


class Replayer:
    """Its time counts calls. `_visits` has the latest times of each key that has no graph."""

    def __init__(self) -> None:
        self._lock = fork_safe(threading.Lock())
        self._recordings: OrderedDict[Key, _Recording] = OrderedDict()
        self._visits: OrderedDict[Key, tuple[int, ...]] = OrderedDict()
        self._only_keys: dict[Hashable, Key | None] = {}  # By owner, until it has had a second.
        self._arena: tuple[Tensor, StreamOrder] | None = None
        self._time = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty."""
        return Replayer, ()

    def forget(self, owner: object) -> None:
        """Drops the graphs of `owner`, and the arena if that leaves no other owner."""
        with self._lock:
            for table in (self._recordings, self._visits):
                for key in [key for key in table if key[0] is owner]:
                    del table[key]
            self._only_keys.pop(owner, None)
            if not self._only_keys:
                self._release()

    def release(self) -> None:
        with self._lock:
            self._release()

    def _release(self) -> None:
        """The shapes that had graphs have paid for them, and get new ones when they next come."""
        if self._arena is not None:
            self._arena[1].wait()
        self._visits.update({key: (each.used,) * PRICE for key, each in self._recordings.items()})
        self._recordings, self._arena = OrderedDict(), None

    def _holds(self, size: int, device: torch.device) -> tuple[Tensor, StreamOrder] | None:
        arena = self._arena
        return arena if arena and arena[0].numel() >= size and arena[0].device == device else None

    @torch.inference_mode(False)
    def _reserve(self, key: Key, instance: Instance) -> tuple[Tensor, StreamOrder]:
        """A new arena ends all graphs. So for an owner with several shapes it grows by a factor, which is seldom."""
        size, device = max(instance.staged[1], instance.arena_bytes), instance.dispatcher.device
        if found := self._holds(size, device):
            return found
        if self._arena is not None and self._only_keys[key[0]] is None:
            size = max(size, min(int(self._arena[0].numel() * ARENA_GROWTH) & -256, MOST_ARENA_BYTES))
        self._release()
        storage = torch.empty(size, dtype=torch.uint8, device=device)
        self._arena = storage, StreamOrder([storage])
        return self._arena

    def run(
        self, key: Key, instance: Instance, inputs: Sequence[Tensor], state: State, *, for_effects: bool = False
    ) -> list[Tensor]:
        with self._lock:
            self._time += 1
            if recording := self._recordings.get(key):
                self._recordings.move_to_end(key)
            elif self._has_earned(key, instance):
                recording = self._recordings[key] = self._record(key, instance, inputs, state)
                del self._visits[key]
            if recording:
                recording.used = self._time
                return recording.replay(inputs, [] if for_effects else instance.new_results())
            # A first shape is likely to stay, and its graph will then need no other memory than this call.
            arena = self._reserve(key, instance) if self._only_keys[key[0]] else None
            if arena := arena or self._holds(instance.arena_bytes, instance.dispatcher.device):
                with arena[1].use():
                    return instance.run(inputs, state, arena[0])
        return instance.run(inputs, state)

    def _has_earned(self, key: Key, instance: Instance) -> bool:
        """Notes a visit, and makes room if it earns a graph.

        It displaces only graphs that were idle throughout its `PRICE` visits. So in a cycle of more shapes than fit,
        those that have graphs keep them.
        """
        visits = self._visits[key] = (*self._visits.pop(key, ()), self._time)[-PRICE:]
        while len(self._visits) * BYTES_PER_VISITOR > MOST_VISIT_BYTES:
            self._visits.popitem(last=False)
        if not (is_only := self._only_keys.setdefault(key[0], key) == key):
            self._only_keys[key[0]] = None
        if len(visits) < (2 if is_only else PRICE):
            return False
        lacking = sum(each.bytes for each in self._recordings.values()) + _graph_bytes(instance) - MOST_GRAPH_BYTES
        idle = []
        for other, recording in self._recordings.items():
            if lacking <= 0:
                break
            if len(visits) < PRICE or recording.used > visits[0]:
                return False
            idle.append(other)
            lacking -= recording.bytes
        for other in idle:
            del self._recordings[other]
        return True

    @torch.inference_mode(False)
    def _record(self, key: Key, instance: Instance, inputs: Sequence[Tensor], state: State) -> _Recording:
        dispatcher, executable = instance.dispatcher, instance.dispatcher.executable
        storage, order = self._reserve(key, instance)
        memory = instance.staged_memory(inputs, state, storage)
        actions: list[Action] = []
        tasks = zip(instance.tasks, instance.actions(memory), strict=True)
        for is_kernel, run in groupby(tasks, key=lambda pair: isinstance(pair[0].step, KernelLaunch)):
            bound = [action for _, action in run]
            actions += [CudaGraph(bound, driver.current_device())] if is_kernel else bound
        copied = dispatcher.staged_plan.sizes
        staged = {k: memory.argument(view) for k, view in enumerate(executable.inputs) if view.block in copied}
        return _Recording(staged, actions, [*map(memory.argument, executable.results)], order, _graph_bytes(instance))


def _graph_bytes(instance: Instance) -> int:
    return len(instance.tasks) * BYTES_PER_NODE
