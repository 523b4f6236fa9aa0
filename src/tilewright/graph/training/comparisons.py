"""Keeps exact the comparisons of a tensor with its own elements, such as with its maximum.

A value that the backward computes again may differ from the forward's in its last bit, since fusion skips roundings.
It would then equal no saved maximum, whose gradient would go nowhere, or be divided by a count of 0.
"""

import operator
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.graph.training.aten_graphs import inserted, is_of_backward, is_view, name_of

_COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))
_COMPARE_INSIDE = frozenset(("_segment_reduce_backward", "_cdist_backward", "_pdist_backward"))
_EXTREMA = frozenset(
    (
        "amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "linalg_vector_norm", "norm", "dist",
        "scatter_reduce", "index_reduce", "segment_reduce", "_cdist_forward", "_pdist_forward",
    )
)  # fmt: skip
_TO_WHOLE = frozenset(("floor", "ceil", "round", "trunc", "frac", "remainder", "fmod", "floor_divide"))
_MOVES = frozenset(("gather", "index_select", "_to_copy"))


def keep_comparisons_exact(graph: fx.Graph) -> None:
    """A forward's comparison is saved, and so is a float that it makes whole, as for an index. For a backward's
    comparison the tensor is saved, and its extremum is found again from that."""
    for node in [node for node in graph.nodes if _compares_tensors(node) or _truncates(node)]:
        if is_of_backward(node):
            _compare_afresh(node)
        else:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_float(node: fx.Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and value.is_floating_point()


def _compares_tensors(node: fx.Node) -> bool:
    name = name_of(node)
    return name in _COMPARE_INSIDE or (name in _COMPARISONS and sum(map(_is_float, node.all_input_nodes)) > 1)


def _truncates(node: fx.Node) -> bool:
    name = name_of(node)
    jumps = name in _TO_WHOLE or (name == "_to_copy" and node.meta["val"].dtype in (torch.int32, torch.int64))
    return jumps and any(map(_is_float, node.all_input_nodes)) and not is_of_backward(node)


def _compare_afresh(comparison: fx.Node) -> None:
    @cache
    def afresh(node: fx.Node) -> fx.Node:
        given: Any = node.args, node.kwargs
        if name_of(node) in _EXTREMA and not is_of_backward(node):
            for operand in filter(_is_float, node.all_input_nodes):
                while is_view(operand):
                    operand = operand.all_input_nodes[0]
                operand.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        else:
            moves = is_view(node) or node.target is operator.getitem or name_of(node) in _MOVES
            if not moves or all(afresh(each) is each for each in node.all_input_nodes):
                return node
            given = fx.node.map_arg(given, afresh)
        return inserted(comparison, node.target, *given[0], **given[1])

    comparison.args = fx.node.map_arg(comparison.args, afresh)
