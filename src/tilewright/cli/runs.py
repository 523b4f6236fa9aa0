"""The plans that one call runs, and what each of their steps costs."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright.cli.roofline import Cost, cost_of, time_of
from tilewright.cli.subjects import replaced, shapes_text
from tilewright.compiler.kernel import JITKernel
from tilewright.executor.executable import Block, View, leaves
from tilewright.executor.executor import Executor
from tilewright.executor.instance import Instance, State
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.steps import Launch, Step
from tilewright.runtime.launcher import written_by

_STEP_BUDGET = 5  # Milliseconds of timing for each launch.


@dataclass(frozen=True, eq=False)
class Row:
    """A step. `sources` are the numbers of those whose results it reads. PyTorch's has no `kernel` or `cost`."""

    number: int
    layer: str
    operators: str
    shapes: str
    sources: list[int]
    kernel: JITKernel | None
    cost: Cost | None
    time: float | None


@dataclass
class Run:
    """A plan at one shape, which ran `count` times. `inputs` are as they were before the first."""

    plan: Plan
    instance: Instance
    inputs: Sequence[Tensor]
    state: State
    count: int = 0

    @property
    def steps(self) -> list[Step]:
        return list(leaves(self.plan.steps.run, self.instance.sizes))

    def rows(self) -> Iterator[Row]:
        """Runs the steps in order, so that each is timed on what it really gets."""
        instance, writers = self.instance, dict[Block, set[int]]()
        memory = instance.memory([*self.inputs, *instance.new_results()], self.state)
        for number, (step, action) in enumerate(zip(self.steps, instance.actions(memory), strict=True)):
            kernel, cost, time = None, None, None
            if isinstance(step, Launch):
                kernel, layer, operators = self.plan.kernels[step.spec], step.layer, ", ".join(step.operators)
                pairs = zip(kernel.program.params, step.arguments, strict=True)
                written = [x for param, x in pairs if isinstance(x, View) and param in written_by(kernel.program)]
            else:
                written, layer, operators = list(step.outputs), "", step.node.name
                operators += f", because {step.node.reason}" * bool(step.node.reason)
            before = [(x, x.clone()) for x in map(memory.argument, written)]
            if kernel is not None and isinstance(step, Launch):
                cost = cost_of(kernel, [*map(memory.argument, step.arguments)], budget=_STEP_BUDGET)
                time = cost.time
            elif (machine := self.plan.machine).target.kind != "sim":
                time = time_of(action, machine.device.type, _STEP_BUDGET)
            for tensor, old in before:  # The step may update them.
                tensor.copy_(old)
            action()
            read = [view for view in step.views if view not in written]
            shapes = " → ".join(
                shapes_text([x.at(instance.sizes) for x in each], 4) for each in (read, written) if each
            )
            sources = sorted({row for view in read for row in writers.get(view.block, ())})
            yield Row(number, layer, operators, shapes, sources, kernel, cost, time)
            for view in written:
                writers.setdefault(view.block, set()).add(number)


def runs_of(call: Callable[[], object]) -> list[Run]:
    """Makes the call, and gives its runs in the order of their first."""
    found: dict[Instance, Run] = {}
    plans = {each.executor: each for each in gc.get_objects() if type(each) is Plan}
    run, consume = Executor._run, Executor.consume

    def note(executor: Executor, instance: Instance, inputs: Sequence[Tensor], state: State) -> None:
        if instance not in found and (plan := plans.get(executor)):
            views, updated = executor.executable.inputs, executor.executable.updated
            kept = [
                x.detach().clone() if view.block in updated else x.detach()
                for x, view in zip(inputs, views, strict=True)
            ]
            found[instance] = Run(plan, instance, executor.conformed(kept), state)
        if instance in found:
            found[instance].count += 1

    def running(executor: Executor, instance: Instance, inputs: Any, state: State, *args: Any, **kwargs: Any) -> Any:
        note(executor, instance, inputs, state)
        return run(executor, instance, inputs, state, *args, **kwargs)

    def consuming(executor: Executor, tensors: Any, state: State, *args: Any, **kwargs: Any) -> Any:
        note(executor, executor.instance(tensors), tensors, state)
        return consume(executor, tensors, state, *args, **kwargs)

    with replaced(Executor, "_run", running), replaced(Executor, "consume", consuming):
        call()
    return list(found.values())
