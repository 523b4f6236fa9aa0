"""Plans in the disk cache, so that a later process neither imports nor lowers the same trace again.

Lowering adds guards of its own, so one trace may have several plans. They lie in numbered entries.
"""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from tilewright.executor.executable import Choice, Sizes
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.steps import Launch, Step, Steps
from tilewright.graph.codegen.storing import stored
from tilewright.ir import host
from tilewright.ir.pickling import pickled
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import KernelSpec
from tilewright.runtime import cache


@dataclass(frozen=True)
class PlanEntry:
    """`key` stands for all that decides the plan but lowering's guards. Without one, nothing is loaded or stored.

    `state` has the trace's own tensors, of which a stored plan has only the positions. It holds no other tensor but a
    literal's copy on the device.
    """

    key: str | None
    sizes: Sizes
    state: Sequence[Tensor]
    machine: Machine

    def _name(self, number: int) -> tuple[str, ...]:
        return "plan", cache.package_digest(), torch.__version__, str(self.key), str(number)

    def _find(self) -> tuple[int, bytes | None]:
        """The entry whose guards hold, or else the first that is free."""
        for number in count():
            if (content := cache.load(self._name(number))) is None:
                break
            guards, rest = pickle.loads(content)
            if all(host.evaluate(guard, self.sizes) for guard in guards):
                return number, rest
        return number, None

    def load(self) -> Plan | None:
        if self.key is None or (content := self._find()[1]) is None:
            return None
        steps, pickles, result_devices = pickle.loads(content)
        specs = [*map(pickle.loads, pickles)]
        steps = _translated(steps, specs.__getitem__, lambda x: self.state[x] if isinstance(x, int) else x)
        return Plan(steps, self.machine, result_devices, dict(zip(specs, pickles, strict=True)), self.key)

    def new(self, steps: Steps, result_devices: Sequence[torch.device]) -> Plan:
        """The plan is stored, unless it holds code that no key stands for."""
        if self.key is None:
            return Plan(steps, self.machine, result_devices)
        numbers: dict[KernelSpec, int] = {}
        positions = {id(tensor): position for position, tensor in enumerate(self.state)}
        named = _translated(steps, lambda x: numbers.setdefault(x, len(numbers)), lambda x: positions.get(id(x), x))
        pickles = {spec: content for spec in numbers if (content := stored(spec))}
        if len(pickles) == len(numbers) and (content := stored((named, [*pickles.values()], result_devices))):
            cache.store(self._name(self._find()[0]), pickled((steps.guards, content)))
        return Plan(steps, self.machine, result_devices, pickles, self.key)


def _translated(steps: Steps, spec: Callable[[Any], Any], tensor: Callable[[Any], Any]) -> Steps:
    """With other names for the specs and the tensors, and with nothing of the graph IR."""

    def translated(step: Step | Choice[Step]) -> Step | Choice[Step]:
        if isinstance(step, Choice):
            return Choice(step.selector, tuple(tuple(map(translated, case)) for case in step.cases))
        if isinstance(step, Launch):
            return Launch(spec(step.spec), step.arguments, step.operators, step.facts, step.layer)
        return replace(step, node=replace(step.node, inputs=(), outputs=(), sizes=step.sizes))

    given = {block: tensor(each) for block, each in steps.given.items()}
    return replace(steps, setup=[*map(translated, steps.setup)], run=[*map(translated, steps.run)], given=given)
