"""Runs an executable, for live and loaded engines alike."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.executor.boundary import conformed
from tilewright.executor.executable import Executable
from tilewright.executor.instance import Instance, State
from tilewright.executor.replay import Replayer, is_worth_replaying
from tilewright.ir.locks import fork_safe

MOST_SHAPES = 32


class Executor:
    """It keeps an `Instance`, and with it the tensor maps, for each of the latest shapes.

    The CUDA graphs are kept by the caller's `Replayer`, which several executors may share. They have the addresses of
    the `state` built in, so whoever moves that must have the replayer `forget` this executor.
    """

    def __init__(self, executable: Executable, device: torch.device) -> None:
        self.executable, self.device = executable, device
        self._updated = [k for k, view in enumerate(executable.inputs) if view.block in executable.updated]
        self._shapes: OrderedDict[tuple[int, ...], tuple[Instance, bool]] = OrderedDict()
        self._lock = fork_safe(threading.Lock())
        if not executable.symbols:
            self._shapes[()] = self._instantiate(())

    def _instantiate(self, sizes: Sequence[int]) -> tuple[Instance, bool]:
        instance = Instance(self.executable.at(sizes), self.device)
        return instance, is_worth_replaying(instance)

    def _find(self, tensors: Sequence[Tensor]) -> tuple[Instance, bool]:
        if not self.executable.symbols:
            return self._shapes[()]
        if (sizes := self.executable.sizes_for(tensors)) is None:
            raise ArgumentError(f"the executable does not serve inputs of shape {[tuple(x.shape) for x in tensors]}")
        with self._lock:
            found = self._shapes[sizes] = self._shapes.get(sizes) or self._instantiate(sizes)
            self._shapes.move_to_end(sizes)
            if len(self._shapes) > MOST_SHAPES:
                self._shapes.popitem(last=False)
            return found

    def instance(self, tensors: Sequence[Tensor] = ()) -> Instance:
        """For these inputs, which matter only if the executable has symbols."""
        return self._find(tensors)[0]

    def conformed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return conformed(tensors, self.instance(tensors).executable.inputs, self.device)

    def call(self, tensors: Sequence[Tensor], state: State, replayer: Replayer) -> list[Tensor]:
        """For inputs with any strides and alignment. Gradients must be off."""
        inputs = self.conformed(tensors)
        results = self.run(inputs, state, replayer)
        for position in self._updated:
            if inputs[position] is not tensors[position]:
                tensors[position].copy_(inputs[position])
        return results

    def run(self, inputs: Sequence[Tensor], state: State, replayer: Replayer | None = None) -> list[Tensor]:
        """The inputs must lie as the executable expects."""
        instance, is_replayed = self._find(inputs)
        if self.device.type != "cuda":
            return instance.run(inputs, state)
        with torch.cuda.device(self.device):
            if is_replayed and replayer and not torch.cuda.is_current_stream_capturing():
                key = self, instance, *[inputs[position].data_ptr() for position in self._updated]
                return replayer.run(key, instance, inputs, state)
            return instance.run(inputs, state)
