"""Records library calls once for symbolic sizes, and runs them at sizes that between them reach every kernel."""

import itertools
import math
import random
from dataclasses import replace

import torch

from tilewright.executor.executable import leaves
from tilewright.executor.replay import Replayer
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.recorder import Recorder
from tilewright.graph.codegen.steps import Steps
from tilewright.ir.shape_env import ShapeEnv
from tilewright.ir.size import value_at
from tilewright.kernels.core.device import Machine

FEW_SMS = 4  # Small sizes then fill the machine, and so reach the schedules for large ones.


class Symbolic(Recorder):
    """Each of `choices` is a symbol, with the values to try. It may be 1, and at most the last of them if `bounded`."""

    def __init__(self, target, device, *, bounded=False, sms=FEW_SMS, **choices):
        super().__init__(replace(Machine.find(target, torch.device(device)), sms=sms))
        self.env, self.choices, self.inputs, self.results = ShapeEnv(), choices, [], []
        self.symbols = [
            self.env.symbol(name, values[-1], min(values), values[-1] if bounded else math.inf)
            for name, values in choices.items()
        ]

    def input(self, *shape, dtype=torch.float16, is_weight=False):
        for name, symbol in zip(self.choices, self.symbols, strict=True):
            if symbol in shape:
                self.env.sources.setdefault(name, (len(self.inputs), shape.index(symbol)))
        self.inputs.append(replace(self.empty(shape, dtype), is_weight=is_weight))
        return self.inputs[-1]

    def result(self, *shape, dtype=torch.float16):
        self.results.append(self.empty(shape, dtype))
        return self.results[-1]

    def kernels(self, sizes=None):
        return {step.spec for step in leaves(self.steps, sizes)}

    def covering_sizes(self, extra):
        """The smallest sizes that reach each kernel, and some `extra` small ones."""
        every = [dict(zip(self.choices, x, strict=True)) for x in itertools.product(*self.choices.values())]
        every.sort(key=lambda sizes: math.prod(sizes.values()))
        left, chosen = self.kernels(), []
        for sizes in every:
            if left & self.kernels(sizes):
                left -= self.kernels(sizes)
                chosen.append(sizes)
        assert not left, f"no size reaches {len(left)} of the kernels: {[spec.options[-1] for spec in left]}"
        small = every[: max(len(every) // 2, 1)]
        return chosen + random.Random(0).sample(small, min(extra, len(small)))

    def calls(self, extra=2):
        """The random inputs and the results of each call."""
        ends = ([self.view(each) for each in views] for views in (self.inputs, self.results))
        steps = Steps([], self.steps, *ends, symbols=self.env.sources, guards=self.env.guards)
        plan = Plan(steps, self.machine, [self.machine.device] * len(self.results))
        for sizes in self.covering_sizes(extra):
            inputs = [_random([value_at(x, sizes) for x in each.shape], each.dtype) for each in self.inputs]
            inputs = [each.to(self.machine.device) for each in inputs]
            assert plan.serves(inputs) == sizes
            plan.build_for(sizes)
            yield inputs, plan.executor.call(inputs, {}, Replayer())


def _random(shape, dtype):
    return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.randint(100, shape).to(dtype)
