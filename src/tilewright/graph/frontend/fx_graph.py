"""What a module was seen to do, as a graph of PyTorch's operators, and how to read its in-place ones."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from tilewright.graph.frontend.fakes import Fakes
from tilewright.ir.shape_env import ShapeEnv
from tilewright.torch_private import OpOverload, has_storage, pytree


@dataclass(frozen=True)
class Trace:
    """Each node has a fake of its result as `meta["val"]`. A placeholder is one of the `inputs`, or is in `state`.

    `state` has a name and the tensor itself. `updates` has the new values that no in-place operator stands for.
    The nodes' arguments hold sizes as they are, and `env` has their symbols and guards. Without it, all are ints.

    In training, the results that are `saved` for a backward may have any layout, and the `recomputed` nodes of a
    backward are done again by each kernel that reads them.
    """

    graph: fx.Graph
    inputs: list[fx.Node]
    state: dict[fx.Node, tuple[str, Any]]
    results: list[fx.Node]
    updates: dict[fx.Node, fx.Node]
    fakes: Fakes
    env: ShapeEnv | None
    saved: frozenset[fx.Node] = frozenset()
    recomputed: frozenset[fx.Node] = frozenset()


def written_arguments(operation: Any) -> list[int]:
    if not (isinstance(operation, OpOverload) and operation._schema.is_mutable):
        return []
    return [k for k, each in enumerate(operation._schema.arguments) if each.alias_info and each.alias_info.is_write]


def written_nodes(node: fx.Node) -> list[fx.Node]:
    """The operands that an operator writes."""
    positions, found = written_arguments(node.target), list[fx.Node]()
    for position in positions if node.target is not torch.ops.aten.detach_.default else ():
        name = node.target._schema.arguments[position].name  # type: ignore[union-attr]
        fx.node.map_arg(node.args[position] if position < len(node.args) else node.kwargs.get(name), found.append)
    return found


def storages(value: object) -> list[int]:
    """What identifies the memory of each tensor in `value`."""
    leaves = pytree.tree_leaves(value)
    return [x.untyped_storage()._cdata for x in leaves if isinstance(x, Tensor) and has_storage(x)]


def has_plain_updates(graph: fx.Graph) -> bool:
    """Whether each in-place operator can be read as making a new value, because no other view shows its effect.

    Otherwise PyTorch must rewrite the graph without them, which takes longer than the trace itself.
    """
    position = {node: place for place, node in enumerate(graph.nodes)}
    views: dict[int, list[fx.Node]] = {}
    for node in graph.nodes:
        if written := written_arguments(node.target):
            target = node.args[0] if node.args else None
            if written != [0] or not isinstance(target, fx.Node) or not isinstance(node.meta.get("val"), Tensor):
                return False
            if node.target._schema.returns[0].alias_info is None:  # It returns something other than what it wrote.
                return False
            if torch.Tag.inplace_view in node.target.tags and node.target is not torch.ops.aten.detach_.default:
                return False
            aliases = views.get(storages(target.meta["val"])[0], [])
            if any(position[user] > position[node] for alias in aliases for user in alias.users):
                return False
            if aliases and aliases[0].op == "placeholder" and updated_placeholder(node) is None:
                return False
        for storage in storages(node.meta.get("val")):
            views.setdefault(storage, []).append(node)
    return True


def updated_placeholder(node: fx.Node) -> fx.Node | None:
    """The input whose whole value an in-place operator changes, if any."""
    while written_arguments(node.target) and isinstance(node.args[0], fx.Node):
        node = node.args[0]
    return node if node.op == "placeholder" else None
