"""Runs plans as CUDA graphs, which spares the host a launch for each kernel.

A graph has its addresses built in. So inputs are copied into an arena and results out of it. Only tensors that a
call updates are used where they lie. All of a replayer's graphs share that arena, and take turns with it.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from tilewright.executor.memory_plan import Arena, pack
from tilewright.executor.plan import Memory, Plan, bind
from tilewright.graph.codegen.steps import Launch, Step
from tilewright.ir.locks import fork_safe
from tilewright.runtime import driver
from tilewright.runtime.cuda_graph import CudaGraph

MOST_GRAPHS = 16
FEWEST_LAUNCHES = 4
BYTES_PER_LAUNCH = 8 << 20  # Copying this much takes the GPU about as long as a launch takes the host.

Key = tuple[Plan, tuple[int, ...]]


def is_worth_replaying(plan: Plan) -> bool:
    """Not if its kernels are long enough to keep ahead of the host. Such a plan's large arena is then not kept."""
    steps, launches = plan.steps, len(plan.launches)
    copied = sum(view.block.bytes for view in (*steps.inputs, *steps.results) if view.block not in steps.updated)
    is_light = max(copied, plan.arena.bytes // 2) <= launches * BYTES_PER_LAUNCH
    return plan.machine.device.type == "cuda" and launches >= FEWEST_LAUNCHES and is_light


@dataclass(frozen=True)
class _Recording:
    """`inputs` has the place in the arena of each input that is copied there."""

    inputs: dict[int, Tensor]
    actions: list[Callable[[], object]]
    results: list[Tensor]


class Replayer:
    def __init__(self) -> None:
        self._lock = fork_safe(threading.Lock())
        self._recordings: OrderedDict[Key, _Recording | None] = OrderedDict()
        self._storage: Tensor | None = None
        self._last_use: torch.cuda.Event | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty."""
        return Replayer, ()

    def forget(self, plans: Collection[Plan]) -> None:
        """Drops the graphs of these plans, and the arena if that leaves none."""
        with self._lock:
            for key in [key for key in self._recordings if key[0] in plans]:
                del self._recordings[key]
            if not self._recordings:
                self._release()

    def release(self) -> None:
        with self._lock:
            self._release()

    def _release(self) -> None:
        if self._last_use is not None:
            with driver.outside_capture():
                self._last_use.synchronize()
        self._recordings = OrderedDict.fromkeys(self._recordings)
        self._storage = self._last_use = None

    @torch.inference_mode(False)
    def _reserve(self, size: int, device: torch.device) -> Tensor:
        if self._storage is None or self._storage.numel() < size or self._storage.device != device:
            self._release()
            self._storage = torch.empty(size, dtype=torch.uint8, device=device)
        return self._storage

    @contextmanager
    def _in_stream_order(self) -> Iterator[None]:
        """Puts the current stream's use of the arena after the last one."""
        assert self._storage is not None
        stream, self._last_use = torch.cuda.current_stream(), self._last_use or torch.cuda.Event()
        self._storage.record_stream(stream)
        stream.wait_event(self._last_use)
        try:
            yield
        finally:
            self._last_use.record(stream)

    def run(self, plan: Plan, inputs: Sequence[Tensor], residents: Memory) -> list[Tensor]:
        """A call is recorded the second time that it is seen. The first loads the kernels, and may be the only one."""
        pairs = zip(plan.steps.inputs, inputs, strict=True)
        key = plan, tuple(tensor.data_ptr() for view, tensor in pairs if view.block in plan.steps.updated)
        with self._lock:
            if key not in self._recordings:
                self._recordings[key] = None
                while len(self._recordings) > MOST_GRAPHS:
                    self._recordings.popitem(last=False)
                storage = self._reserve(max(_arena_of(plan).bytes, plan.arena.bytes), plan.machine.device)
                with self._in_stream_order():
                    return plan.run(inputs, residents, storage)
            recording = self._recordings[key] or self._record(plan, inputs, residents)
            self._recordings[key] = recording
            self._recordings.move_to_end(key)
            return self._replay(plan, recording, inputs)

    def _replay(self, plan: Plan, recording: _Recording, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = plan.new_results()
        with self._in_stream_order():
            for position, place in recording.inputs.items():
                place.copy_(inputs[position])
            for action in recording.actions:
                action()
            for result, place in zip(results, recording.results, strict=True):
                result.copy_(place)
        return results

    @torch.inference_mode(False)
    def _record(self, plan: Plan, inputs: Sequence[Tensor], residents: Memory) -> _Recording:
        steps, arena = plan.steps, _arena_of(plan)
        in_place = {
            view.block: each for view, each in zip(steps.inputs, inputs, strict=True) if view.block in steps.updated
        }
        memory = {**residents, **in_place, **arena.memory(self._reserve(arena.bytes, plan.machine.device))}
        actions: list[Callable[[], object]] = []
        for is_node, run in groupby(steps.run, key=partial(_is_node, plan)):
            bound = [bind(step, plan.kernels, memory) for step in run]
            actions += [CudaGraph(bound, plan.machine.device.index)] if is_node else bound
        places = {
            position: view.of(memory) for position, view in enumerate(steps.inputs) if view.block in arena.offsets
        }
        return _Recording(places, actions, [view.of(memory) for view in steps.results])


def _arena_of(plan: Plan) -> Arena:
    """The plan's arena, with room for the inputs that it reads and for its results."""
    steps, lives, end = plan.steps, dict(plan.lives), len(plan.steps.run)
    lives |= {view.block: range(lives[view.block].stop) for view in steps.inputs if view.block in lives}
    lives |= {view.block: range(lives.get(view.block, range(end)).start, end) for view in steps.results}
    return pack(lives, {*plan.resident, *steps.updated})


def _is_node(plan: Plan, step: Step) -> bool:
    """A kernel with scratch tensors of its own gets new ones on each call, so it cannot lie in a graph."""
    return isinstance(step, Launch) and not plan.kernels[step.spec].program.scratch
