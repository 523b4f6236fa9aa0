"""Finds where the last bit of a value matters to the backward.

A value that is computed again may differ from the forward's in that bit, since fusion skips roundings. It would then
equal no saved maximum, make another index, or miss a saved log-sum-exp by more than a confident prediction's gradient.
"""

import operator
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.graph.ops.losses import as_stored
from tilewright.graph.training.aten_graphs import inserted, is_map, is_of_backward, is_view, name_of, reached

_COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))
_COMPARE_INSIDE = frozenset(("_segment_reduce_backward", "_cdist_backward", "_pdist_backward"))
_EXTREMA = frozenset(
    (
        "amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "linalg_vector_norm", "norm", "dist",
        "scatter_reduce", "index_reduce", "segment_reduce", "_cdist_forward", "_pdist_forward",
    )
)  # fmt: skip
_TO_WHOLE = frozenset(("floor", "ceil", "round", "trunc", "frac", "remainder", "fmod", "floor_divide"))
_AS_STORED = as_stored._opoverload
_EXPONENTIALS = frozenset(("logsumexp", "exp", "exp2"))
_MOVES = frozenset(("gather", "index_select", "_to_copy"))


def keep_comparisons_exact(graph: fx.Graph) -> None:
    """A forward's comparison is saved, and so is a float that it makes whole, as for an index. For a backward's
    comparison the tensor is saved, and its extremum is found again from that."""
    for node in [node for node in graph.nodes if _compares_tensors(node) or _truncates(node)]:
        if is_of_backward(node):
            _compare_afresh(node)
        else:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def pin_exponents(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """For each exponential or log-sum-exp, the 16-bit tensors behind it, which the backward must get bit for bit.

    The forward now reads them rounded, as they are stored. Attention does so anyway.
    """
    found: dict[fx.Node, list[fx.Node]] = {}
    for node in [node for node in graph.nodes if not is_of_backward(node)]:
        if node.target is torch.ops.tilewright.attention.default:
            found[node] = [_base(each) for each in node.args[:2] if _is_narrow(each)]
        elif node.target is torch.ops.tilewright.softmax_statistics.default or name_of(node) in _EXPONENTIALS:
            readers = reached([node], lambda each: (x for x in each.all_input_nodes if _is_wide_map(x)))
            edges = [(reader, x) for reader in readers for x in reader.all_input_nodes if _is_narrow(x)]
            edges = [(reader, x) for reader, x in edges if _base(x).op == "call_function"]
            for reader, x in (edge for edge in edges if edge[1].target is not _AS_STORED):
                reader.replace_input_with(x, exact := inserted(reader, _AS_STORED, x))
                exact.meta = reader.meta | exact.meta  # It belongs to its reader's checkpoint, if any.
            found[node] = [_base(x) for _, x in edges]
    return found


def _base(node: Any) -> fx.Node:
    return _base(node.all_input_nodes[0]) if is_view(node) or node.target is _AS_STORED else node


def _is_narrow(node: Any) -> bool:
    return _is_float(node) and node.meta["val"].itemsize < 4


def _is_wide_map(node: fx.Node) -> bool:
    return _is_float(node) and not _is_narrow(node) and is_map(node)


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
                _base(operand).meta["recompute"] = CheckpointPolicy.MUST_SAVE
        else:
            moves = is_view(node) or node.target is operator.getitem or name_of(node) in _MOVES
            if not moves or all(afresh(each) is each for each in node.all_input_nodes):
                return node
            given = fx.node.map_arg(given, afresh)
        return inserted(comparison, node.target, *given[0], **given[1])

    comparison.args = fx.node.map_arg(comparison.args, afresh)
