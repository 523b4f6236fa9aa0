"""Prepares an engine's plans for a file.

A live engine traces again when a call's tensors are laid out, or repeated, in a new way. A loaded one cannot, and to
refuse every such call would be needless, as most modules depend on neither. Python's `is` cannot be observed. So a
module that may use it is traced with other arguments, and the traces show what it depends on.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx

from tilewright.compiler.targets import Target
from tilewright.errors import ArgumentError
from tilewright.executor.arguments import Call, Returned, tags_of
from tilewright.executor.executable import Block, View, leaves
from tilewright.executor.saved import trees
from tilewright.executor.saved.argument_guards import ArgumentGuards, identities, tags_in_words
from tilewright.executor.saved.writer import SavedPlan
from tilewright.graph.codegen.kernel_set import KernelSet
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.steps import ExternStep, Launch
from tilewright.graph.frontend.capture import Capture, Contract, Refusal

MOST_PROBES = 14  # These cover all the ways in which four tensors can be one another.
_MAY_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")
Tracer: TypeAlias = Callable[[Call], Capture]
Planner: TypeAlias = Callable[[Call], tuple[Plan, Contract]]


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
        return self._call.with_tensors([*map(_tagged, blanks, self._tags)])


def _tagged(tensor: Tensor, tags: dict[str, Any]) -> Tensor:
    vars(tensor).update(tags)
    return tensor


def saved_plans(examples: Sequence[Example], plan_for: Planner, trace: Tracer) -> Iterator[SavedPlan]:
    """A plan for each example. One that repeats a tensor also gets one for distinct tensors, if it can."""
    done: set[Plan] = set()
    for example in examples:
        call = example.call()
        distinct = [*range(len(call.tensors))]
        for same in [distinct] if example.same == distinct else [distinct, example.same]:
            traced = _repeating(call, same)
            try:
                plan, contract = plan_for(traced)
            except Refusal as refusal:
                if same != example.same:
                    continue
                raise ArgumentError(f"the engine cannot be saved, because {refusal.reason}", refusal.span) from None
            if plan not in done:
                done.add(plan)
                also: list[list[int]] | None = []
                if same == distinct:
                    also = _identities_served(call, plan, trace) if contract.may_compare else None
                strides, offsets = _layouts_needed(traced, contract, trace)
                guards = ArgumentGuards(same, also, strides, offsets, [*map(tags_in_words, traced.tensors)])
                yield _saved(plan, contract, call, guards)


def _saved(plan: Plan, contract: Contract, call: Call, guards: ArgumentGuards) -> SavedPlan:
    steps, chip = plan.steps, plan.machine.target.chip
    kernels = KernelSet(Target("cuda", chip)) if plan.machine.target.kind == "sim" else plan.kernels
    executable = plan.executable(kernels)
    # A draw whose result is unused only advances PyTorch's generator, which a saved engine does not follow.
    is_idle = (isinstance(x, ExternStep) and x.node.effect == "draws" and not x.outputs for x in steps.run)
    needed = tuple(step for step, idle in zip(executable.steps, is_idle, strict=True) if not idle)
    results = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta") for x in steps.results]
    return SavedPlan(
        replace(executable, steps=needed),
        plan.residents(),
        plan.kept.keys() - set(_written(plan, kernels)),
        call,
        None,
        guards,
        contract.outline.filled(results),
        results,
        [device.type != plan.machine.device.type for device in plan.result_devices],
    )


def _written(plan: Plan, kernels: KernelSet) -> Iterator[Block]:
    for step in (step for step in leaves(plan.steps.run) if isinstance(step, Launch)):
        built = kernels.built[step.spec]
        pairs = zip(built.program.params, step.arguments, strict=True)
        yield from (view.block for param, view in pairs if isinstance(view, View) and param in built.written)


# ---- Tensors that are passed twice ----


def _repeating(call: Call, same: Sequence[int]) -> Call:
    tensors = call.tensors
    return call.with_tensors([tensors[first] for first in same])


def _partitions(forms: Sequence[Hashable]) -> Iterator[list[int]]:
    """All the `identities` that tensors of these forms can have, with the most repeats first and none last."""
    partial: list[list[int]] = [[]]
    while partial:
        same = partial.pop()
        if (k := len(same)) == len(forms):
            yield same
        else:
            partial += [[*same, j] for j in range(k, -1, -1) if j == k or (same[j] == j and forms[j] == forms[k])]


def _identities_served(call: Call, plan: Plan, trace: Tracer) -> list[list[int]] | None:
    """The ways to repeat the call's tensors under which the module does the same, or None if it does under all."""
    # An input that is updated may overlap no other.
    updated = [view.block in plan.steps.updated for view in plan.steps.inputs]
    forms = [k if updated[k] else (x.shape, x.dtype) for k, x in enumerate(call.tensors)]
    probes = list(islice(_partitions(forms), MOST_PROBES + 2))[:-1]
    if not probes:
        return None
    is_exhaustive = len(probes) <= MOST_PROBES
    probes = probes if is_exhaustive else probes[:1]
    reference = trace(call)

    def is_served(same: list[int]) -> bool:
        try:
            return _meaning(trace(_repeating(call, same)), call, same) == _meaning(reference, call, same)
        except (Refusal, ArgumentError):
            return False

    served = list(filter(is_served, probes))
    return None if is_exhaustive and served == probes else served


def _meaning(captured: Capture, call: Call, same: Sequence[int]) -> object:
    """What a trace does for the call with these identities, in a form that can be compared."""
    trace = captured.trace
    names: dict[fx.Node, Any] = {node: ("input", first) for node, first in zip(trace.inputs, same, strict=False)}
    for node, (name, tensor) in trace.state.items():
        is_weight = id(tensor) in captured.weights
        content = id(tensor) if is_weight else tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        names[node] = name, tensor.shape, tensor.dtype, content
    numbers: dict[str, int] = {}
    operations = []
    for node in (node for node in trace.graph.nodes if node.op == "call_function"):
        text = repr((node.target, fx.node.map_arg((node.args, node.kwargs), names.__getitem__)))
        names[node] = numbers.setdefault(text, len(numbers))
        operations.append(names[node])
    repeated = _repeating(call, same)
    tensors: dict[Hashable, Tensor] = {("input", first): x for first, x in zip(same, repeated.tensors, strict=True)}
    results = [tensors.setdefault(names[node], torch.empty(0, device="meta")) for node in trace.results]
    returned, arguments = captured.contract.outline.filled(results), repeated.arguments
    if isinstance(returned, Returned):
        returned.make_changes(arguments)
        returned = returned.result
    updates = [(names[target], names[value]) for target, value in trace.updates.items()]
    return [*numbers], operations, updates, [*tensors], trees.encode((returned, arguments), [*tensors.values()])


# ---- Strides ----


def _layouts_needed(call: Call, contract: Contract, trace: Tracer) -> tuple[list[list[int] | None], bool]:
    """The strides that each input must have, and whether offsets matter.

    Unless Python reads them, strides only decide whether `contiguous` or `reshape` copies, and so whether a write
    gets through. With gaps between all elements each of those copies, which shows it in the trace.
    """
    tensors = call.tensors
    if contract.layouts is None:
        return [None] * len(tensors), False
    matter = [True] * len(tensors)
    if not contract.reads_strides:
        gapped = call.with_tensors([_tagged(_with_gaps(tensor), tags_of(tensor)) for tensor in tensors])
        try:
            inputs = trace(_repeating(gapped, identities(tensors))).trace.inputs
            matter = [_may_be_copied(node) for node in inputs[: len(tensors)]]
        except Refusal:
            pass
    return [
        [*x.stride()] if matters else None for x, matters in zip(tensors, matter, strict=True)
    ], contract.reads_offsets


def _with_gaps(tensor: Tensor) -> Tensor:
    """No two of its axes can be merged."""
    strides, reach = [], 2
    for extent in reversed(tensor.shape):
        strides.append(reach)
        reach = reach * max(extent, 1) + 1
    return torch.empty_strided(tensor.shape, strides[::-1], dtype=tensor.dtype, device=tensor.device)


def _may_be_copied(node: fx.Node) -> bool:
    """Whether the tensor, or a view of it, meets an operator that copies or not, depending on the strides."""
    for user in node.users:
        target: Any = user.target
        name, is_alias = getattr(target, "_opname", "getitem"), user.args[:1] == (node,)
        if name in _MAY_COPY or user.kwargs.get("memory_format") not in (None, torch.preserve_format):
            return True
        is_alias &= name == "getitem" or target.is_view or target._schema.is_mutable
        if is_alias and user.op != "output" and _may_be_copied(user):
            return True
    return False
