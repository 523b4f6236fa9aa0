"""Has the backward see of each input what PyTorch's would, if that input changes between the two halves.

Autograd notices no write through `.data` or NumPy, nor one of running statistics. Its backward then reads whatever it
has saved, and the joint graph says what that is:

| PyTorch saves | It sees | Our backward reads |
| --- | --- | --- |
| The input itself | Every change | The input |
| A view of it | Writes in place, but not an assignment to `.data` | An *alias*, which the forward makes |
| What was computed from it | No change | That, or a *snapshot* of the input to compute it again from |
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.graph.training.aten_graphs import (
    backward_of,
    elements,
    inserted,
    is_factory,
    is_in_checkpoint,
    is_map,
    is_mutation,
    is_number,
    name_of,
    reached,
    results_of,
    shares_memory,
)

aten = torch.ops.aten
_STANDS_IN = "tilewright_stands_in"


@dataclass(frozen=True)
class Roles:
    """What Dynamo knows of a graph's inputs, by their positions.

    Those that are `fleeting` are one call's activations, indices and masks, which only autograd's check of versions
    watches. The forward changes some `silently`, with no version bumped: True stands for a write in place, and False
    for an assignment.
    """

    parameters: Collection[int]
    fleeting: Collection[int]
    silently: Mapping[int, bool]


def is_alias(node: fx.Node) -> bool:
    return node.meta.get(_STANDS_IN) is aten.alias.default


def stood_for(node: fx.Node) -> fx.Node:
    """The tensor that a snapshot or an alias is of. Any other node stands for itself."""
    return stood_for(node.all_input_nodes[0]) if _STANDS_IN in node.meta else node


def updated_inputs(graph: fx.Graph) -> set[int]:
    """The positions of those that the forward writes."""
    return set(map(_position, _final_values(graph, backward_of(graph))))


def protect_inputs(graph: fx.Graph, roles: Roles) -> None:
    """Puts snapshots and aliases between the inputs and their readers. Only those that are saved come to cost anything.

    The parameters of a norm get no snapshot, since a change to them spoils PyTorch's gradients too.
    The fake mode must be on, and no pass may yet have merged the backward's nodes with the forward's.
    """
    final = _final_values(graph, backward := backward_of(graph))
    roots = (node for node in graph.nodes if _is_root(node) and node not in backward)
    normalised = reached(roots, lambda node: (x for x in node.users if is_map(x) and x not in backward))
    for given in graph.find_nodes(op="placeholder"):
        if given in backward or not isinstance(given.meta.get("val"), Tensor):
            continue
        position = _position(given)
        if given in final:
            readers = [x for x in given.users if not (is_mutation(x) or is_number(x) or x.op == "output")]
            _stand_in(aten.clone.default, given, readers)
            if position in roles.silently:
                _read_as_it_is(given, final[given], backward, through_views=roles.silently[position])
        elif position not in roles.fleeting and not any(map(is_mutation, given.users)):
            if not (position in roles.parameters and _is_of_a_norm(given, normalised)):
                _take_snapshots(given, backward)
            _keep_views(given, backward)


def read_inputs_again(forward: fx.Graph) -> None:
    """Once the halves are apart, a snapshot or an alias is only for saving."""
    for node in [node for node in forward.nodes if _STANDS_IN in node.meta]:
        node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")
        if not node.users:
            forward.erase_node(node)


def _position(given: fx.Node) -> int:
    """Among Dynamo's inputs, or -1 if AOTAutograd has made it. A tensor subclass gives its own to its parts."""
    described = given.meta.get("desc")
    return getattr(getattr(described, "base", described), "idx", -1)


def _final_values(graph: fx.Graph, backward: Collection[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Of the inputs that the forward updates. AOTAutograd itself writes those that need gradients, afterwards."""
    inputs = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    results = zip(graph.output_node().meta["desc"], results_of(graph), strict=True)
    found = {inputs[each.mutated_input]: node for each, node in results if hasattr(each, "mutated_input")}
    writes = (node.all_input_nodes for node in graph.nodes if is_mutation(node) and node not in backward)
    return found | {operands[0]: operands[-1] for operands in writes}


def _is_root(node: fx.Node) -> bool:
    return name_of(node) in ("rsqrt", "sqrt")


def _is_of_a_norm(parameter: fx.Node, normalised: Collection[fx.Node]) -> bool:
    """Whether it scales or shifts what a square root has normalised. A running variance goes into that root instead."""

    def readers(node: fx.Node) -> list[fx.Node]:
        return list(filter(is_map, node.users)) if elements(node) <= elements(parameter) else []

    found = reached([parameter], readers)
    return any(node in normalised for node in found) and not any(map(_is_root, found))


def _stand_in(target: Any, node: fx.Node, readers: Collection[fx.Node]) -> None:
    if readers:
        new = inserted(min(readers), target, node)
        new.meta |= {_STANDS_IN: target, "partitioner_tag": "is_forward", "recompute": CheckpointPolicy.MUST_SAVE}
        for reader in readers:
            reader.replace_input_with(node, new)


def _views(node: fx.Node, backward: Collection[fx.Node]) -> dict[fx.Node, None]:
    """With the node itself. One that repeats elements counts as computed, since its snapshot would be large."""

    def following(base: fx.Node) -> list[fx.Node]:
        views = (x for x in base.users if shares_memory(x) and x not in backward)
        return [x for x in views if elements(x) <= elements(node)]

    return reached([node], following)


def _take_snapshots(given: fx.Node, backward: Collection[fx.Node]) -> None:
    """PyTorch too computes a checkpoint's tensors again from the input as it is."""
    for view in (views := _views(given, backward)):
        maps = (x for x in view.users if is_map(x) and x not in views and x not in backward)
        _stand_in(aten.clone.default, view, [x for x in maps if not (is_factory(x) or is_in_checkpoint(x))])


def _keep_views(given: fx.Node, backward: Collection[fx.Node]) -> None:
    def is_saved(view: fx.Node) -> bool:
        return any(user in backward for each in _views(view, backward) for user in each.users)

    views = (x for x in given.users if shares_memory(x) and x not in backward and not is_in_checkpoint(x))
    _stand_in(aten.alias.default, given, list(filter(is_saved, views)))


def _read_as_it_is(given: fx.Node, value: fx.Node, backward: Collection[fx.Node], *, through_views: bool) -> None:
    """Where the backward reads the `value` that the forward left in an input, a later call may have left another."""
    views = _views(value, backward) if through_views else {value: None}

    def afresh(view: fx.Node, reader: fx.Node) -> fx.Node:
        if view is value:
            return given
        base: Any = view.args[0]
        return inserted(reader, view.target, afresh(base, reader), *view.args[1:], **view.kwargs)

    for view in views:
        for reader in [x for x in view.users if x in backward]:
            reader.replace_input_with(view, afresh(view, reader))
