"""Runs an executable, for live and loaded engines alike."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.executor.boundary import conformed
from tilewright.executor.dispatch import Dispatcher
from tilewright.executor.executable import Choice, Executable, Sizes, Step
from tilewright.executor.instance import Instance, State, may_replay
from tilewright.executor.replay import Replayer
from tilewright.executor.size_code import shape_reader
from tilewright.executor.stages import Stages
from tilewright.ir.locks import fork_safe

MOST_INSTANCE_BYTES = 4 << 20  # To make one again takes a quarter of the time of its launches.
MOST_STAGED = 32  # Kinds of shapes that keep their stages, and so their CUDA graphs.


class Executor:
    """`sizes_for(inputs)` gives the values of the symbols, or None if the executable does not serve such inputs.

    The CUDA graphs are kept by the caller's `Replayer`, which several executors may share. They have the addresses of
    the `state` built in, so whoever moves that must have the replayer `forget` this executor.
    """

    def __init__(self, executable: Executable, device: torch.device) -> None:
        self.device, self.sizes_for = device, shape_reader(executable)
        self.dispatcher = Dispatcher(executable, device)
        self._updated = [k for k, view in enumerate(executable.inputs) if view.block in executable.updated]
        self._in_place = self._updated
        self._instances: OrderedDict[tuple[int, ...], Instance] = OrderedDict()
        self._stages: dict[Hashable, Stages] = {}
        self._bytes = 0
        self._lock = fork_safe(threading.Lock())

    @property
    def executable(self) -> Executable:
        return self.dispatcher.executable

    def twin(self) -> "Executor":
        """One for other state, and so with CUDA graphs of its own."""
        found = copy.copy(self)
        found._instances, found._stages, found._bytes = OrderedDict(), {}, 0
        return found

    def complete(self, steps: Sequence[Step | Choice[Step]]) -> None:
        """Takes the same steps with fewer of them unbuilt. Calls that are under way and CUDA graphs stay valid."""
        dispatcher = Dispatcher(replace(self.executable, steps=tuple(steps)), self.device, self.dispatcher.in_place)
        with self._lock:
            self.dispatcher, self._instances, self._bytes = dispatcher, OrderedDict(), 0

    def read_in_place(self, positions: Collection[int]) -> None:
        """Has CUDA graphs read these inputs where they lie, which suits large ones that seldom move."""
        if not set(positions) <= set(self._in_place):
            self._in_place = sorted({*self._in_place, *positions})
            steady = [self.executable.inputs[position].block for position in self._in_place]
            self.dispatcher = Dispatcher(self.executable, self.device, steady)
            self._instances, self._bytes = OrderedDict(), 0

    def load(self) -> None:
        """Loads all its machine code, which the first call would otherwise wait for."""
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                self.dispatcher.functions()

    def instance_at(self, sizes: Sizes) -> Instance | None:
        """None if these sizes need a step that is not built. The latest instances are kept."""
        with self._lock:
            dispatcher, symbols = self.dispatcher, self.executable.symbols
            key = tuple(map(sizes.__getitem__, symbols))
            if found := self._instances.get(key):
                self._instances.move_to_end(key)
                return found
            values = dispatcher.evaluate(sizes)
            if (tasks := dispatcher.tasks(values)) is None:
                return None
            while self._bytes > MOST_INSTANCE_BYTES:
                self._bytes -= self._instances.popitem(last=False)[1].host_bytes
            found = self._instances[key] = Instance(dispatcher, dict(zip(symbols, key, strict=True)), values, tasks)
            self._bytes += found.host_bytes
            return found

    def instance(self, tensors: Sequence[Tensor] = ()) -> Instance:
        """For these inputs, which matter only if the executable has symbols."""
        sizes = self.sizes_for(tensors) if self.executable.symbols else {}
        if sizes is None or (found := self.instance_at(sizes)) is None:
            raise ArgumentError(f"the executable does not serve inputs of shape {[tuple(x.shape) for x in tensors]}")
        return found

    def conformed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return conformed(tensors, self.instance(tensors).inputs, self.device)

    def call(self, tensors: Sequence[Tensor], state: State, replayer: Replayer) -> list[Tensor]:
        """For inputs with any strides and alignment. Gradients must be off."""
        instance = self.instance(tensors)
        inputs = conformed(tensors, instance.inputs, self.device)
        results = self._run(instance, inputs, state, replayer)
        for position in self._updated:
            if inputs[position] is not tensors[position]:
                tensors[position].copy_(inputs[position])
        return results

    def run(
        self,
        inputs: Sequence[Tensor],
        state: State,
        replayer: Replayer | None = None,
        sizes: Sizes | None = None,
        *,
        for_effects: bool = False,
    ) -> list[Tensor]:
        """The inputs must lie as the executable expects. A caller that knows their `sizes` saves reading them.

        A call that is only `for_effects` on its inputs may give no results, which spares a CUDA graph their copies.
        """
        instance = None if sizes is None else self.instance_at(sizes)
        return self._run(instance or self.instance(inputs), inputs, state, replayer, for_effects=for_effects)

    def consume(self, tensors: list[Tensor], state: State, sizes: Sizes, *, conforms: bool) -> list[Tensor]:
        """As `call`, but with no arena. It empties `tensors`, and lets go of each after its last reader.

        A caller that knows that each of them `conforms` to its layout saves the check.
        """
        instance = self.instance_at(sizes) or self.instance(tensors)
        with self._lock:
            stages = self._stages.pop(kind := Stages.kind_of(instance), None) or Stages(instance)
            self._stages = dict([*self._stages.items(), (kind, stages)][-MOST_STAGED:])
        inputs = tensors.copy() if conforms else conformed(tensors, instance.inputs, self.device)
        copies = [(tensors[k], inputs[k]) for k in self._updated if inputs[k] is not tensors[k]]
        tensors.clear()
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            results = stages.run(instance, inputs, state)
        for tensor, updated in copies:
            tensor.copy_(updated)
        return results

    def _run(
        self,
        instance: Instance,
        inputs: Sequence[Tensor],
        state: State,
        replayer: Replayer | None,
        *,
        for_effects: bool = False,
    ) -> list[Tensor]:
        if self.device.type != "cuda":
            return instance.run(inputs, state)
        with torch.cuda.device(self.device):
            if replayer and instance.is_worth_replaying and may_replay():
                key = self, *instance.sizes.values(), *[inputs[position].data_ptr() for position in self._in_place]
                return replayer.run(key, instance, inputs, state, for_effects=for_effects)
            return instance.run(inputs, state)
