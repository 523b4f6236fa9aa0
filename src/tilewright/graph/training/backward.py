"""Fits a backward graph to the gradients that a call really has, and orders its work for fusion and for memory."""

import heapq
import operator
from bisect import bisect_right
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from tilewright.graph.training.aten_graphs import (
    copied,
    descendants,
    elements,
    has_form_of,
    is_map,
    is_number,
    is_of_backward,
    is_tangent,
    is_view,
    name_of,
    reached,
    results_of,
)

_LONGEST_WAIT = 12  # GEMMs that a weight's gradient may be put off by. Its operands stay in memory meanwhile.
_GEMMS = ("mm", "bmm", "convolution_backward", "summed_gemms", "swapped_mm")
_LINEAR = frozenset(
    (
        "add", "sub", "mul", "div", "neg", "_to_copy", "convert_element_type", "mm", "bmm", "sum", "mean", "cat",
        "stack", "flip", "roll", "cumsum", "gather", "index", "index_select", "new_zeros", "_softmax_backward_data",
        "_log_softmax_backward_data",
    )
)  # fmt: skip
_WITH_ZERO_FILL = frozenset(("where", "masked_fill", "constant_pad_nd", "index_put", "scatter", "scatter_add"))


def _is_zero(operand: Any) -> bool:
    if not isinstance(operand, fx.Node):
        return bool(operand == 0)
    is_zero_scalar = name_of(operand) == "scalar_tensor" and _is_zero(operand.args[0])
    return is_zero_scalar or name_of(operand) in ("zeros", "new_zeros", "zeros_like")


def _gives_zero(node: fx.Node, absent: Collection[fx.Node]) -> bool:
    """For a node that is given no gradient but absent ones. A user's own backward need not be linear."""
    name, args = name_of(node), node.args
    if name in ("add", "sub"):
        return all(each in absent for each in args[:2])
    if name in ("cat", "stack"):
        return all(each in absent for each in node.all_input_nodes if not is_number(each))
    if name in _WITH_ZERO_FILL:
        filled = {"where": args[1:], "masked_fill": args[::2], "index_put": args[:3:2], "constant_pad_nd": args[::2]}
        return all(each in absent or _is_zero(each) for each in filled.get(name, args[::3]))
    is_backward = "_backward" in getattr(node.target, "__name__", "") and node.target is not operator.getitem
    is_linear = name in _LINEAR and (name != "div" or args[0] in absent)
    return is_view(node) or is_linear or node.target is operator.getitem or (is_backward and args[0] in absent)


def without_gradients(graph: fx.Graph, missing: Collection[int]) -> fx.Graph:
    """A copy for calls whose inputs at those positions are None, as for results that the loss does not depend on.

    As in PyTorch, what only they lead to is not computed, and an input that only they reach gets no gradient.
    """
    copy = copied(graph)
    inputs = copy.find_nodes(op="placeholder")
    absent = {inputs[position]: None for position in missing}
    present = descendants(node for node in inputs if is_tangent(node) and node not in absent)
    for node in copy.nodes if absent else ():
        if node.op != "call_function" or not any(each in absent for each in node.all_input_nodes):
            continue
        if node not in present and _gives_zero(node, absent):
            absent[node] = None
        elif name_of(node) == "add" and not node.kwargs:
            other: Any = node.args[node.args[0] in absent]
            if isinstance(other, fx.Node) and has_form_of(other, node):
                node.replace_all_uses_with(other)
    copy.output_node().args = ([None if each in absent else each for each in results_of(copy)],)
    for node in absent:
        if isinstance(fake := node.meta["val"], Tensor):
            with copy.inserting_after(inputs[-1] if node.op == "placeholder" else node):
                options: Any = {"dtype": fake.dtype, "device": fake.device}
                zeros = copy.call_function(torch.ops.aten.zeros.default, ([],), options)
            zeros.args = (list(fake.shape),)  # `translation` reads symbolic sizes, of which `call_function` would warn.
            zeros.meta.update(node.meta)
            node.replace_all_uses_with(zeros)
    return copy


def recomputed(graph: fx.Graph) -> frozenset[fx.Node]:
    """The maps that read no gradient."""
    gradients = descendants(filter(is_tangent, graph.nodes))
    return frozenset(node for node in graph.nodes if node not in gradients and is_map(node))


def ordered(graph: fx.Graph) -> list[fx.Node]:
    """The calls of a graph with no dead code. What is computed again stands just before its first reader."""
    effects = set(filter(has_effect, graph.nodes))
    gradients = descendants(filter(is_tangent, graph.nodes))
    main = [node for node in graph.nodes if node in gradients or node in effects]
    found: dict[fx.Node, None] = {}
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for node in (*_with_weight_gradients_put_off(main), graph.output_node()):
        operands = reached([node], lambda each: [x for x in each.all_input_nodes if x not in found])
        found.update(dict.fromkeys(sorted(operands, key=positions.__getitem__)))
    return [node for node in found if node.op not in ("placeholder", "output")]


def has_effect(node: fx.Node) -> bool:
    """The partition leaves copies of the forward's checks and draws in the backward. Those do not count."""
    return node.op == "call_function" and is_of_backward(node) and node.is_impure(impure_random=False)


def _with_weight_gradients_put_off(nodes: list[fx.Node]) -> list[fx.Node]:
    """A GEMM whose operand is computed again waits for the kernel that reads the same saved tensor, and can store that
    operand as it goes: the backward of the activation or the norm that made it."""
    positions = {node: position for position, node in enumerate(nodes)}

    def saved_behind(node: fx.Node) -> list[fx.Node]:
        """The saved tensors that it reads through maps."""
        behind = reached([node], lambda x: [] if x is not node and not is_map(x) else _outside(x, positions))
        return [x for x in behind if x.op == "placeholder"]

    gemms = [node for node in nodes if getattr(node.target, "_opname", "") in _GEMMS]
    starts, keys = [positions[node] for node in gemms], {node: float(k) for node, k in positions.items()}
    last_reader = {x: node for node in nodes if node not in gemms and node.op != "output" for x in saved_behind(node)}
    for number, node in enumerate(gemms):
        stored = reached([node], lambda x: _outside(x, positions) if x is node or is_view(x) else [])  # noqa: B023
        maps = [x for x in stored if x is not node and is_map(x) and not is_view(x)]
        large = (x for each in maps for x in saved_behind(each) if elements(x) == elements(each) and x in last_reader)
        if (latest := max((positions[last_reader[x]] for x in large), default=0)) > positions[node]:
            following = bisect_right(starts, latest)
            if following - number <= _LONGEST_WAIT:
                keys[node] = (starts[following] if following < len(starts) else len(nodes)) - 1 / (number + 2)

    waiting = {node: sum(each in positions for each in node.all_input_nodes) for node in nodes}
    ready, found = [(keys[node], positions[node]) for node in nodes if not waiting[node]], []
    while ready:
        found.append(node := nodes[heapq.heappop(ready)[1]])
        for user in (user for user in node.users if user in positions):
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, (keys[user], positions[user]))
    return [node for node in found if node.op != "output"]


def _outside(node: fx.Node, gradients: Collection[fx.Node]) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if each not in gradients]
