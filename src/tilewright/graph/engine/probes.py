"""Finds out what a module depends on besides its inputs' shapes, for a saved engine to check.

A live engine traces again when a call's tensors are laid out, or repeated, in a new way. A loaded one cannot, and to
refuse every such call would be needless, as most modules depend on neither. Python's `is` cannot be observed. So a
module that may use it is traced with other arguments, and the traces show what it depends on.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx

from tilewright.errors import ArgumentError
from tilewright.executor.arguments import Call, Returned, tags_of
from tilewright.executor.saved import trees
from tilewright.executor.saved.argument_guards import identities
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.engine.shapes import Extents
from tilewright.graph.frontend.capture import Capture, Contract, Refusal
from tilewright.ir import host
from tilewright.ir.expr import Expr
from tilewright.ir.size import Size

MOST_PROBES = 14  # These cover all the ways in which four tensors can be one another.
_MOST_GAPPED = 2**26  # Elements. The inputs with gaps are allocated, though never touched.
_MAY_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")


@dataclass(frozen=True)
class Tracer:
    """`symbolic` gives new sizes that stand for a call's tensors at some extents, and `trace` takes such sizes."""

    symbolic: Callable[[Call, Extents], Sequence[Sequence[Size]]]
    trace: Callable[[Call, Sequence[Sequence[Size]]], Capture]


def filled(contract: Contract, results: Sequence[Tensor]) -> Any:
    """What the call returns, with its sizes left symbolic."""
    outline = copy(contract.outline)
    outline.sizes = [trees.SymbolicInt.of(size) if isinstance(size, Expr) else size for size in outline.sizes]
    return outline.filled(results)


def blanks(call: Call, extents: Extents) -> list[Tensor]:
    """Enough of tensors for `Plan.serves`."""
    pairs = zip(call.tensors, extents, strict=True)
    return [torch.empty((), dtype=x.dtype, device="meta").expand(tuple(shape)) for x, shape in pairs]


def tagged(tensor: Tensor, tags: dict[str, Any]) -> Tensor:
    vars(tensor).update(tags)
    return tensor


# ---- Tensors that are passed twice ----


def repeating(call: Call, same: Sequence[int]) -> Call:
    tensors = call.tensors
    return call.with_tensors([tensors[first] for first in same])


def _partitions(count: int, may_be_one: Callable[[int, int], bool]) -> Iterator[list[int]]:
    """All the `identities` that so many tensors can have, with the most repeats first and none last."""
    partial: list[list[int]] = [[]]
    while partial:
        same = partial.pop()
        if (k := len(same)) == count:
            yield same
        else:
            partial += [[*same, j] for j in range(k, -1, -1) if j == k or (same[j] == j and may_be_one(j, k))]


def identities_served(call: Call, extents: Extents, plan: Plan, tracer: Tracer) -> list[list[int]] | None:
    """The ways to repeat the call's tensors under which the module does the same, or None if it does under all."""
    views = plan.steps.inputs

    def may_be_one(j: int, k: int) -> bool:
        a, b = views[j], views[k]
        fit = all(x == y or isinstance(x, Expr) or isinstance(y, Expr) for x, y in zip(a.shape, b.shape, strict=False))
        is_updated = not plan.steps.updated.isdisjoint((a.block, b.block))  # Then it may overlap no other.
        return fit and (a.dtype, len(a.shape)) == (b.dtype, len(b.shape)) and not is_updated

    def is_served(same: list[int]) -> bool:
        equal = [extents[first] for first in same]
        if plan.serves(blanks(call, equal)) is None:
            return False
        try:
            repeated, distinct = (traced(each, equal, same) for each in (repeating(call, same), call))
            is_alike = _meaning(repeated, call, same) == _meaning(distinct, call, same)
        except (Refusal, ArgumentError):
            return False
        if repeated.trace.env is None or distinct.trace.env is None:
            return is_alike and not plan.steps.symbols
        return is_alike and set(repeated.trace.env.guards) <= set(distinct.trace.env.guards)

    def traced(arguments: Call, equal: Extents, same: list[int]) -> Capture:
        shapes = tracer.symbolic(call, equal)
        return tracer.trace(arguments, [shapes[first] for first in same])

    probes = list(islice(_partitions(len(call.tensors), may_be_one), MOST_PROBES + 2))[:-1]
    is_exhaustive = len(probes) <= MOST_PROBES
    served = list(filter(is_served, probes if is_exhaustive else probes[:1]))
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
    repeated = repeating(call, same)
    tensors: dict[Hashable, Tensor] = {("input", first): x for first, x in zip(same, repeated.tensors, strict=True)}
    results = [tensors.setdefault(names[node], torch.empty(0, device="meta")) for node in trace.results]
    returned, arguments = filled(captured.contract, results), repeated.arguments
    if isinstance(returned, Returned):
        returned.make_changes(arguments)
        returned = returned.result
    updates = [(names[target], names[value]) for target, value in trace.updates.items()]
    return [*numbers], operations, updates, [*tensors], trees.encode((returned, arguments), [*tensors.values()])


# ---- Strides ----


def strides_needed(call: Call, extents: Extents, contract: Contract, tracer: Tracer) -> list[list[host.Tree] | None]:
    """The strides that each input must have.

    Unless Python reads them, strides only decide whether `contiguous` or `reshape` copies, and so whether a write
    gets through. With gaps between all elements each of those copies, which shows it in the trace.
    """
    tensors = call.tensors
    if contract.layouts is None:
        return [None] * len(tensors)
    matter = [True] * len(tensors)
    if not contract.reads_strides and all(math.prod(size + 1 for size in shape) <= _MOST_GAPPED for shape in extents):
        gapped = [tagged(_with_gaps(x, shape), tags_of(x)) for x, shape in zip(tensors, extents, strict=True)]
        with suppress(Refusal):
            inputs = tracer.trace(repeating(call.with_tensors(gapped), identities(tensors)), extents).trace.inputs
            matter = [_may_be_copied(node) for node in inputs[: len(tensors)]]
    return [
        [host.to_tree(x) if isinstance(x, Expr) else x for x in strides] if matters else None
        for strides, matters in zip(contract.layouts, matter, strict=True)
    ]


def _with_gaps(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """No two of its axes can be merged."""
    strides, reach = [], 2
    for extent in reversed(shape):
        strides.append(reach)
        reach = reach * max(extent, 1) + 1
    return torch.empty_strided(shape, strides[::-1], dtype=tensor.dtype, device=tensor.device)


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
