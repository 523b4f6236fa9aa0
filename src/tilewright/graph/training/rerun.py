"""Runs a forward again in PyTorch, when its backward is asked for what only autograd's own graph has.

Our gradients have no history, so they have no derivative. And to autograd a compiled graph is one node, so a result
that also leads to another gets none of the gradient that comes that way, as `retain_grad` would show.
"""

import weakref
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from tilewright.compiler.torch_op import opaque
from tilewright.errors import ProgramError
from tilewright.graph.frontend import ambient
from tilewright.graph.training.aten_graphs import reached, results_of
from tilewright.torch_private import keeps_graph

UPDATES_WHAT_IT_READS = "it updates tensors that it reads"


class Owner(Protocol):
    """`plain` is Dynamo's graph. `unrepeatable` says why it cannot be run a second time, if so."""

    plain: fx.GraphModule
    unrepeatable: str
    inner_results: list[int]

    def leave_to_pytorch(self, need: str) -> None: ...


def inner_results(graph: fx.Graph, ignored: Collection[int] = ()) -> list[int]:
    """The positions of the results of Dynamo's graph that another's gradient reaches, unless that is `ignored`."""

    def operands(node: fx.Node) -> list[fx.Node]:
        return node.all_input_nodes if getattr(node.meta.get("example_value"), "requires_grad", True) else []

    results = {k: each for k, each in enumerate(results_of(graph)) if isinstance(each, fx.Node)}
    inner = reached((x for k, each in results.items() if k not in ignored for x in operands(each)), operands)
    return [k for k, each in results.items() if each in inner]


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [each._version for each in tensors]
    except RuntimeError:  # An inference tensor has none, but to ask each tensor first would double the time.
        return [0 if each.is_inference() else each._version for each in tensors]


class Rerun:
    """A hook on the compiled `node` of one call.

    `inputs` are the tensors among its `arguments`, and had the versions `before`. It has changed some `silently`.
    """

    def __init__(
        self,
        owner: Owner,
        node: Any,
        arguments: Sequence[Any],
        inputs: Sequence[Tensor],
        before: Sequence[int],
        silently: Collection[int],
        results: Sequence[Any],
    ) -> None:
        self._owner, self._versions, self._reason = owner, versions_of(inputs), owner.unrepeatable
        self._updated = {k for k, (old, new) in enumerate(zip(before, self._versions, strict=True)) if old != new}
        self._updated.update(silently)
        if any(inputs[position].requires_grad for position in self._updated):
            self._reason = UPDATES_WHAT_IT_READS
        self._arguments = None if self._reason else arguments
        self._slots = {x.output_nr: k for k, x in enumerate(results) if isinstance(x, Tensor) and x.grad_fn is node}
        self._inner = [(k, weakref.ref(results[k])) for k in owner.inner_results if isinstance(results[k], Tensor)]
        self._autocast = ambient.autocast()

    @opaque
    def __call__(self, gradients: Sequence[Any], given: Sequence[Any]) -> tuple[Any, ...] | None:
        arguments, creates_graph = self._arguments, torch.is_grad_enabled()
        self._arguments = arguments if keeps_graph() else None
        retained = self._retained(given)
        if not (creates_graph or retained):
            return None
        need = "a second derivative" if creates_graph else "the gradient of an intermediate result"
        self._owner.leave_to_pytorch(need)
        if reason := self._obstacle(arguments, gradients, given):
            raise ProgramError(
                f"a compiled forward cannot give {need}, because {reason}",
                help="run the step again: this forward runs in PyTorch from now on",
            )
        inputs, results = self._run(arguments or ())
        wanted = [k for k, each in enumerate(gradients) if each is not None and creates_graph]
        if not (sources := [*(inputs[k] for k in wanted), *(results[k] for k in retained)]):
            return None
        weights = {self._slots[slot]: each for slot, each in enumerate(given) if each is not None}
        found = torch.autograd.grad(
            [results[k] for k in weights], sources, [*weights.values()], create_graph=creates_graph, allow_unused=True
        )
        for (position, result), whole in zip(retained.items(), found[len(wanted) :], strict=True):
            if whole is not None:  # Autograd has added the part that came from outside.
                result.grad = (0 if result.grad is None else result.grad) + whole - weights.get(position, 0)
        replaced = {k: each for k, each in zip(wanted, found, strict=False) if each is not None}
        return tuple(replaced.get(k, each) for k, each in enumerate(gradients))

    def _retained(self, given: Sequence[Any]) -> dict[int, Tensor]:
        """The results whose `grad` lacks a part."""
        found = {k: each for k, held in self._inner if (each := held()) is not None and each.retains_grad}
        if not found:
            return found
        ignored = [position for slot, position in self._slots.items() if given[slot] is None]
        return {k: found[k] for k in inner_results(self._owner.plain.graph, ignored) if k in found}

    def _obstacle(self, arguments: Sequence[Any] | None, gradients: Sequence[Any], given: Sequence[Any]) -> str:
        inputs = [each for each in arguments or () if isinstance(each, Tensor)]
        slots = {slot for slot, each in enumerate(given) if each is not None}
        if arguments is None or len(inputs) != len(gradients) or not self._slots.keys() >= slots:
            return self._reason or "its results or its inputs share memory"
        pairs = enumerate(zip(self._versions, versions_of(inputs), strict=True))
        is_changed = any(old != new for k, (old, new) in pairs if k not in self._updated)
        return "one of its inputs has since been changed in place" if is_changed else ""

    @torch.enable_grad()
    def _run(self, arguments: Sequence[Any]) -> tuple[list[Tensor], Sequence[Any]]:
        """Gives the inputs that it used, and the results."""
        inputs = (each for each in arguments if isinstance(each, Tensor))
        # Through an alias, the gradient of one input leaves out its effect on another.
        own = [x.clone() if k in self._updated else x.view_as(x) for k, x in enumerate(inputs)]
        tensors = iter(own)
        with self._autocast():
            return own, self._owner.plain(*(next(tensors) if isinstance(x, Tensor) else x for x in arguments))
