"""Gathers the plans that an engine's file needs, and makes them ready for it."""

from collections.abc import Callable, Hashable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch

from tilewright.compiler.targets import Target
from tilewright.errors import ArgumentError, TilewrightError
from tilewright.executor.arguments import Call, tags_of
from tilewright.executor.executable import Block, View, leaves
from tilewright.executor.saved.argument_guards import ArgumentGuards, identities, tags_in_words
from tilewright.executor.saved.writer import SavedPlan, refuse_pytorch
from tilewright.graph.codegen.kernel_set import KernelSet
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.steps import ExternStep, Launch
from tilewright.graph.engine import probes
from tilewright.graph.engine.coverage import cover
from tilewright.graph.engine.shapes import Extents, Shapes
from tilewright.graph.frontend.capture import Contract, Refusal

Planner: TypeAlias = Callable[[Call, Extents], tuple[Plan, Contract]]


class Example:
    """What is needed to trace a call again, without its data."""

    def __init__(self, call: Call) -> None:
        self._forms = [(x.shape, x.stride(), x.dtype, x.device) for x in call.tensors]
        self._tags = deepcopy([*map(tags_of, call.tensors)])
        self._unsaved = [type(each).__name__ for each in call.objects]
        self._call = None if self._unsaved else call.with_tensors([torch.empty(0, device="meta")] * len(self._forms))
        self.same = identities(call.tensors)

    def call(self) -> Call:
        """With distinct tensors."""
        if self._call is None:
            raise ArgumentError(f"a saved engine cannot take a {self._unsaved[0]}")
        blanks = [torch.empty_strided(shape, strides, dtype=to, device=on) for shape, strides, to, on in self._forms]
        return self._call.with_tensors([*map(probes.tagged, blanks, self._tags)])


class Saver:
    """`plans` has one for each example, and with declared `shapes` all that it takes to cover those."""

    def __init__(self, plan_for: Planner, tracer: probes.Tracer, shapes: Shapes | None) -> None:
        self.plans: list[SavedPlan] = []
        self._plan_for, self._tracer, self._shapes = plan_for, tracer, shapes
        self._made: dict[Hashable, list[tuple[Plan, Contract]]] = {}  # By all that a call has but shapes and strides.

    def add(self, example: Example) -> None:
        """One that repeats a tensor also gets plans for distinct tensors, if it can."""
        call = example.call()
        distinct = [*range(len(call.tensors))]
        for same in [distinct] if example.same == distinct else [distinct, example.same]:
            traced = probes.repeating(call, same)
            orders = call.orders if self._shapes is None else None  # As in the live engine.
            is_new = (key := (str(call.structure), traced.traits, orders)) not in self._made
            made = self._made.setdefault(key, [])
            try:
                if not any(_serves(*each, traced) for each in made):
                    made.append(self._new(call, same, call.shapes))
            except Refusal as refusal:
                if same == example.same:
                    raise ArgumentError(f"the engine cannot be saved, because {refusal.reason}", refusal.span) from None
                continue
            if self._shapes is not None and is_new:
                cover(call.shapes, self._shapes.rules(call), partial(self._probe, call, same, made))

    def _probe(self, call: Call, same: list[int], made: list[tuple[Plan, Contract]], extents: Extents) -> Plan | None:
        if any(extents[first] != shape for first, shape in zip(same, extents, strict=True)):
            return None
        blanks = probes.blanks(call, extents)
        if found := next((plan for plan, _ in made if plan.serves(blanks) is not None), None):
            return found
        try:
            made.append(self._new(call, same, extents))
        except TilewrightError as error:
            is_refusal, cause = isinstance(error, Refusal), error.__cause__
            if is_refusal and cause is not None and not isinstance(cause, TilewrightError):
                return None
            raise ArgumentError(
                f"the engine cannot be saved for inputs of shape {', '.join(map(str, extents))}",
                error.span,
                note=error.message,
                help="leave those out of the ranges in dynamic_shapes, with Dim(min=, max=)",
            ) from None
        return made[-1][0]

    def _new(self, call: Call, same: list[int], extents: Extents) -> tuple[Plan, Contract]:
        traced = probes.repeating(call, same)
        plan, contract = self._plan_for(traced, extents)
        also: list[list[int]] | None = []
        if same == sorted(set(same)):
            also = probes.identities_served(call, extents, plan, self._tracer) if contract.may_compare else None
        strides = probes.strides_needed(traced, extents, contract, self._tracer)
        offsets = contract.layouts is not None and contract.reads_offsets
        guards = ArgumentGuards(same, also, strides, offsets, [*map(tags_in_words, traced.tensors)])
        self.plans.append(self._saved(plan, contract, call, guards))
        return plan, contract

    def _saved(self, plan: Plan, contract: Contract, call: Call, guards: ArgumentGuards) -> SavedPlan:
        steps, target = plan.steps, plan.machine.target
        kernels = KernelSet(Target("cuda", target.chip)) if target.kind == "sim" else plan.kernels
        executable = plan.executable(kernels)
        # A draw whose result is unused only advances PyTorch's generator, which a saved engine does not follow.
        is_idle = (isinstance(x, ExternStep) and x.node.effect == "draws" and not x.outputs for x in steps.run)
        needed = tuple(step for step, idle in zip(executable.steps, is_idle, strict=True) if not idle)
        refuse_pytorch(executable := replace(executable, steps=needed))
        results = [torch.empty(0, device="meta") for _ in steps.results]
        written = {*_written(plan, kernels), *steps.updated}
        return SavedPlan(
            executable,
            plan.residents(),
            plan.kept.keys() - written,
            written,
            [part.value for part in contract.guards.tensors if part.content is not None],
            call,
            None if self._shapes is None else [self._shapes.declared[name] for name in call.tensor_names],
            guards,
            probes.filled(contract, results),
            results,
            [device.type != plan.machine.device.type for device in plan.result_devices],
        )


def _serves(plan: Plan, contract: Contract, call: Call) -> bool:
    return (sizes := plan.serves(call.tensors)) is not None and contract.fits_layouts(call.tensors, sizes)


def _written(plan: Plan, kernels: KernelSet) -> Iterator[Block]:
    for step in (step for step in leaves(plan.steps.run) if isinstance(step, Launch)):
        built = kernels.built[step.spec]
        pairs = zip(built.program.params, step.arguments, strict=True)
        yield from (view.block for param, view in pairs if isinstance(view, View) and param in built.written)
