"""Traces what PyTorch would break an operator into."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from tilewright.graph.frontend.capture import TRACING_LOCK
from tilewright.graph.frontend.fakes import Fakes
from tilewright.graph.frontend.fx_graph import has_plain_updates, written_arguments
from tilewright.graph.frontend.layouts import Form
from tilewright.graph.frontend.symbols import replayed
from tilewright.graph.frontend.tape import Tape
from tilewright.ir.size import SymbolicSize, constant, example, resolved
from tilewright.torch_private import DispatchKey, OpOverload, decomposition_table, python_dispatcher, pytree

_META = torch.device("meta")
_PLAIN_FORMS = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def _for_each(target: OpOverload) -> Callable[..., Any] | None:
    """A `foreach` operator as its plain form on each tensor of its lists."""
    if (name := target._opname.removeprefix("_foreach_")) == target._opname or written_arguments(target):
        return None
    plain = getattr(torch.ops.aten, _PLAIN_FORMS.get(name, name), None)

    def each_in_turn(*args: Any, **kwargs: Any) -> list[Tensor]:
        count = next(len(each) for each in args if isinstance(each, list | tuple))
        calls = ([each[k] if isinstance(each, list | tuple) else each for each in args] for k in range(count))
        if name in ("addcmul", "addcdiv"):
            return [plain(*given[:3], value=next(iter(given[3:]), 1)) for given in calls]  # type: ignore[misc]
        return [plain(*given, **kwargs) for given in calls]  # type: ignore[misc]

    return plain and each_in_turn


class Decompositions:
    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._known: dict[Hashable, fx.Graph | None] = {}

    def of(self, node: fx.Node) -> fx.Graph | None:
        """A graph whose placeholders are the node's operands, in order."""
        target = node.target
        if not isinstance(target, OpOverload) or torch.Tag.nondeterministic_seeded in target.tags:
            return None
        given = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
        leaves, structure = pytree.tree_flatten(given)
        leaves = [Form.of(each) if isinstance(each, Tensor) else resolved(each) for each in leaves]
        if (key := repr((target, structure, leaves))) not in self._known:
            with TRACING_LOCK:
                self._known[key] = self._found(target, leaves, structure)
        return self._known[key]

    def _found(self, target: OpOverload, leaves: Sequence[Any], structure: pytree.TreeSpec) -> fx.Graph | None:
        is_composite = target.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
        function = target.decompose if is_composite else _for_each(target) or decomposition_table.get(target)
        if function is None:
            return None

        def traced(leaves: Sequence[Any], dispatcher: Callable[[], AbstractContextManager[Any]]) -> fx.Graph | None:
            tape = Tape(self._fakes)
            given = [tape.placeholder(x, _META) if isinstance(x, Form) else replayed(x) for x in leaves]
            args, kwargs = pytree.tree_unflatten(given, structure)
            try:
                with tape.recording(), dispatcher():
                    args = (args[0].clone(), *args[1:]) if written_arguments(target) else args
                    tape.graph.output(results := tape.nodes(function(*args, **kwargs)))
            except Exception:  # Whatever PyTorch cannot trace, it can still run.
                return None
            return tape.graph if results is not NotImplemented and has_plain_updates(tape.graph) else None

        sizes = [size for each in leaves for size in (each.sizes if isinstance(each, Form) else [each])]
        if (found := traced(leaves, nullcontext)) or not any(isinstance(each, SymbolicSize) for each in sizes):
            return found
        # Some of its native code takes only ints. Its Python may do instead; or else our kernels are worth a guard.
        examples = [each.example() if isinstance(each, Form) else example(each) for each in leaves]
        if (found := traced(leaves, python_dispatcher)) is None and (found := traced(examples, nullcontext)):
            for size in sizes:
                constant(size)
        return found
