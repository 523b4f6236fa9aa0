"""Questions about the nodes of AOTAutograd's graphs, each of which has a fake of its result as `meta["val"]`."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.graph.ops.resizing_backward import resize
from tilewright.torch_private import HigherOrderOperator, OpOverload

aten = torch.ops.aten
_UNCHECKED_VIEWS = frozenset(("_unsafe_view", "unsafe_split", "clone"))  # To us a copy is as free as a view.
_FACTORIES = frozenset(("arange", "full", "ones", "zeros", "empty", "scalar_tensor", "iota", "new_ones"))
_ELEMENTWISE = frozenset(("_to_copy", "convert_element_type", "gelu", "where", "constant_pad_nd", "tril", "triu"))


def name_of(node: fx.Node) -> str:
    """That of PyTorch's own operator, without its overload."""
    target = node.target
    return target._opname if isinstance(target, OpOverload) and target.namespace in ("aten", "prims") else ""


def tags_of(node: fx.Node) -> Iterable[torch.Tag]:
    return node.target.tags if isinstance(node.target, OpOverload) else ()


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return bool(name_of(node)) and (node.target.is_view or name_of(node) in _UNCHECKED_VIEWS)  # type: ignore[union-attr]


def shares_memory(node: fx.Node) -> bool:
    """Whether it is a view to PyTorch too."""
    if node.target is operator.getitem:
        return shares_memory(node.all_input_nodes[0])
    return is_view(node) and name_of(node) != "clone"


def is_factory(node: fx.Node) -> bool:
    return name_of(node) in _FACTORIES


def is_random(node: fx.Node) -> bool:
    """An attention operator has the tag whether or not it has dropout."""
    if torch.Tag.nondeterministic_seeded not in tags_of(node):
        return False
    names = [each.name for each in node.target._schema.arguments]  # type: ignore[union-attr]
    return "dropout_p" not in names or bool((dict(zip(names, node.args, strict=False)) | node.kwargs).get("dropout_p"))


def is_mutation(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_ordered_effect(node: fx.Node) -> bool:
    """Whether a token keeps it in order, as one does the checks of `torch.linalg`."""
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "with_effects"


def is_map(node: fx.Node) -> bool:
    """Whether each of its elements is an expression, which fuses into any reader."""
    is_elementwise = torch.Tag.pointwise in tags_of(node) or name_of(node) in _ELEMENTWISE | _FACTORIES
    is_elementwise |= node.target is resize._opoverload
    # Positions that are looked up, as for a mask. If they were saved, attention could not see that it is causal.
    if name_of(node) == "index" and not node.meta["val"].is_floating_point():
        indices: Any = node.args[1]
        return all(each is None or each.meta["val"].itemsize > 1 for each in indices)
    return is_view(node) or (is_elementwise and not is_random(node) and not is_mutation(node))


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def is_tangent(node: fx.Node) -> bool:
    """Whether it is the gradient of one of the forward's results."""
    return node.op == "placeholder" and node.name.startswith("tangents")


def is_of_backward(node: fx.Node) -> bool:
    """Whether autograd, and not the module, called it."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_in_checkpoint(node: fx.Node) -> bool:
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def elements(node: fx.Node) -> int:
    """In the traced call. A size that depends on data counts as large."""
    value: Any = node.meta.get("val")
    if not isinstance(value, Tensor):
        return 0
    hints = (size.node.hint if isinstance(size, torch.SymInt) else size for size in value.shape)
    return math.prod(4096 if each is None else each for each in hints)


def has_form_of(a: fx.Node, b: fx.Node) -> bool:
    """Whether both are tensors of one dtype, and of one shape in every call."""
    x, y = a.meta.get("val"), b.meta.get("val")
    return isinstance(x, Tensor) and isinstance(y, Tensor) and (x.dtype, str(x.shape)) == (y.dtype, str(y.shape))


def copied(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def drop_dead_code(graph: fx.Graph, has_effect: Callable[[fx.Node], bool]) -> None:
    for node in reversed(graph.nodes):
        if node.op not in ("placeholder", "output") and not node.users and not has_effect(node):
            graph.erase_node(node)


def results_of(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def reached(starts: Iterable[fx.Node], following: Callable[[fx.Node], Iterable[fx.Node]]) -> dict[fx.Node, None]:
    """The starts, and all that `following` leads to."""
    found = dict.fromkeys(starts)
    pending = list(found)
    while pending:
        fresh = [each for each in following(pending.pop()) if each not in found]
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return found


def descendants(starts: Iterable[fx.Node]) -> dict[fx.Node, None]:
    return reached(starts, lambda node: node.users)


def backward_of(joint: fx.Graph) -> dict[fx.Node, None]:
    """The nodes that only the backward can hold."""
    found = descendants(node for node in joint.nodes if is_tangent(node) or is_of_backward(node))
    found.pop(joint.output_node(), None)
    return found


def inserted(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new call, which belongs to the half that `before` does. The fake mode must be on."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    given: Any = fx.node.map_arg((args, kwargs), lambda each: each.meta["val"])
    node.meta.update(val=target(*given[0], **given[1]), partitioner_tag="is_backward" * is_of_backward(before))
    return node


def shape_of(node: fx.Node, before: fx.Node) -> list[Any]:
    """As an operator's argument."""
    sizes = enumerate(node.meta["val"].shape)
    found = [size if isinstance(size, int) else inserted(before, aten.sym_size.int, node, axis) for axis, size in sizes]
    for each in (each for each in found if isinstance(each, fx.Node)):
        each.meta["partitioner_tag"] = node.meta.get("partitioner_tag")
    return found
