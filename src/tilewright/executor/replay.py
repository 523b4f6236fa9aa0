"""Runs executables as CUDA graphs, which spares the host a launch for each kernel.

A graph has its addresses built in. So inputs are copied into an arena and results out of it. Only tensors that a
call updates are used where they lie. All of a replayer's graphs share that arena, in stream order.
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
from tilewright.executor.instance import Action, Instance, Memory, State
from tilewright.ir.locks import fork_safe
from tilewright.runtime import driver
from tilewright.runtime.cuda_graph import CudaGraph

MOST_GRAPHS = 16
FEWEST_LAUNCHES = 4
BYTES_PER_LAUNCH = 8 << 20  # Copying this much takes the GPU about as long as a launch takes the host.

Key = tuple[Hashable, ...]  # The graph's owner, and then all else that tells its graphs apart.


def is_worth_replaying(instance: Instance) -> bool:
    """Not if its kernels are long enough to keep ahead of the host. Its large arena is then not kept either."""
    executable = instance.executable
    launches = sum(isinstance(step, KernelLaunch) for step in executable.steps)
    ends = (view.block for view in (*executable.inputs, *executable.results))
    copied = sum(block.bytes for block in ends if block not in executable.updated)
    return launches >= FEWEST_LAUNCHES and max(copied, instance.arena.bytes // 2) <= launches * BYTES_PER_LAUNCH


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


@dataclass(frozen=True)
class _Recording:
    """`inputs` has the view of the arena for each input that is copied there."""

    inputs: dict[int, Tensor]
    actions: list[Action]
    results: list[Tensor]
    order: StreamOrder


class Replayer:
    def __init__(self) -> None:
        self._lock = fork_safe(threading.Lock())
        self._recordings: OrderedDict[Key, _Recording | None] = OrderedDict()
        self._arena: tuple[Tensor, StreamOrder] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty."""
        return Replayer, ()

    def forget(self, owner: object) -> None:
        """Drops the graphs of `owner`, and the arena if that leaves none."""
        with self._lock:
            for key in [key for key in self._recordings if key[0] is owner]:
                del self._recordings[key]
            if not self._recordings:
                self._release()

    def release(self) -> None:
        with self._lock:
            self._release()

    def _release(self) -> None:
        if self._arena is not None:
            self._arena[1].wait()
        self._recordings, self._arena = OrderedDict.fromkeys(self._recordings), None

    @torch.inference_mode(False)
    def _reserve(self, size: int, device: torch.device) -> tuple[Tensor, StreamOrder]:
        if self._arena is None or self._arena[0].numel() < size or self._arena[0].device != device:
            self._release()
            storage = torch.empty(size, dtype=torch.uint8, device=device)
            self._arena = storage, StreamOrder([storage])
        return self._arena

    def run(self, key: Key, instance: Instance, inputs: Sequence[Tensor], state: State) -> list[Tensor]:
        """A call is recorded the second time that it is seen. The first loads the kernels, and may be the only one."""
        with self._lock:
            if key not in self._recordings:
                self._recordings[key] = None
                while len(self._recordings) > MOST_GRAPHS:
                    self._recordings.popitem(last=False)
                storage, order = self._reserve(max(instance.staged_arena.bytes, instance.arena.bytes), instance.device)
                with order.use():
                    return instance.run(inputs, state, storage)
            recording = self._recordings[key] or self._record(instance, inputs, state)
            self._recordings[key] = recording
            self._recordings.move_to_end(key)
            results = instance.new_results()
            with recording.order.use():
                for position, staged in recording.inputs.items():
                    staged.copy_(inputs[position])
                for action in recording.actions:
                    action()
                for result, staged in zip(results, recording.results, strict=True):
                    result.copy_(staged)
            return results

    @torch.inference_mode(False)
    def _record(self, instance: Instance, inputs: Sequence[Tensor], state: State) -> _Recording:
        executable, arena = instance.executable, instance.staged_arena
        storage, order = self._reserve(arena.bytes, instance.device)
        pairs = zip(executable.inputs, inputs, strict=True)
        in_place = {view.block: tensor for view, tensor in pairs if view.block in executable.updated}
        memory = Memory({**state, **in_place}, arena, storage)
        actions: list[Action] = []
        steps = zip(executable.steps, instance.actions(memory), strict=True)
        for is_kernel, run in groupby(steps, key=lambda pair: isinstance(pair[0], KernelLaunch)):
            bound = [action for _, action in run]
            actions += [CudaGraph(bound, driver.current_device())] if is_kernel else bound
        staged = {k: view.of(memory) for k, view in enumerate(executable.inputs) if view.block in arena.offsets}
        return _Recording(staged, actions, [view.of(memory) for view in executable.results], order)
