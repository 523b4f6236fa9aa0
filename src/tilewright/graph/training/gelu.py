"""Finds GELU's tanh form where a model writes it out. Autograd would differentiate each of its eight operators apart,
which is too much arithmetic for a GEMM's epilogue."""

import math
import operator
from collections import defaultdict
from functools import cache
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tilewright.graph.training.aten_graphs import reached

Polynomial: TypeAlias = dict[tuple[int, int], float]  # By the powers of x and of the tanh.
_SLOPE = math.sqrt(2 / math.pi)
_INSIDE, _OUTSIDE = {(1, 0): _SLOPE, (3, 0): 0.044715 * _SLOPE}, {(1, 0): 0.5, (1, 1): 0.5}
_FUNCTIONS: dict[Any, str] = {getattr(each, x): x for each in (operator, torch) for x in ("add", "mul", "pow")}
_FUNCTIONS[torch.tanh] = "tanh"
_MOST_OPERATORS = 12


def fold_gelus(module: fx.GraphModule) -> None:
    """In place, in one of Dynamo's graphs and in its subgraphs. Any order of the terms and the factors will do."""
    for graph in (each.graph for each in module.modules() if isinstance(each, fx.GraphModule)):
        for tanh in [node for node in graph.nodes if _name(node) == "tanh"]:
            inner = reached(tanh.all_input_nodes, lambda node: node.all_input_nodes if _is_arithmetic(node) else ())
            any(_try_to_fold(x, tanh) for x in sorted(inner, reverse=True)[:_MOST_OPERATORS])


def _name(node: fx.Node) -> str:
    name = _FUNCTIONS.get(node.target) if node.op == "call_function" else node.op == "call_method" and node.target
    return name if isinstance(name, str) and not node.kwargs else ""


def _is_arithmetic(node: fx.Node) -> bool:
    return _name(node) in ("add", "mul", "pow") and len(node.args) == 2


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    found: Polynomial = defaultdict(float)
    for (i, j), first in a.items():
        for (k, n), second in b.items():
            found[i + k, j + n] += first * second
    return found


def _are_equal(a: Polynomial | None, b: Polynomial) -> bool:
    return a is not None and a.keys() == b.keys() and all(math.isclose(a[k], b[k], rel_tol=1e-7) for k in b)


def _try_to_fold(x: fx.Node, tanh: fx.Node) -> bool:
    @cache
    def polynomial(term: Any) -> Polynomial | None:
        if term is x or term is tanh:
            return {(term is x, term is tanh): 1.0}
        if not isinstance(term, fx.Node):
            return {(0, 0): term} if isinstance(term, int | float) else None
        if term < x or not _is_arithmetic(term):
            return None
        a, b = map(polynomial, term.args)  # type: ignore[arg-type]
        if a is None or b is None:
            return None
        if _name(term) == "pow":
            return _times(a, a) if term.args[1] == 2 else _times(a, _times(a, a)) if term.args[1] == 3 else None
        return _times(a, b) if _name(term) == "mul" else {k: a.get(k, 0) + b.get(k, 0) for k in a | b}

    if not _are_equal(polynomial(tanh.all_input_nodes[0]), _INSIDE):
        return False
    later = reached([tanh], lambda node: filter(polynomial, node.users))
    if (result := next((node for node in later if _are_equal(polynomial(node), _OUTSIDE)), None)) is None:
        return False
    parts = reached([result], lambda node: [each for each in node.all_input_nodes if each is not x])
    given, found = x.meta.get("example_value"), result.meta.get("example_value")
    is_private = all(parts.keys() >= node.users.keys() for node in parts if node is not result)
    if not (is_private and isinstance(given, Tensor) and isinstance(found, Tensor) and given.is_floating_point()):
        return False
    # Between its operators nothing else may happen, such as a write to x or a change of autograd's mode.
    between = reached([min(parts)], lambda node: [node.next] * (node is not result))
    if between.keys() != parts.keys():
        return False
    with x.graph.inserting_before(result):
        wide = x.graph.call_method("to", (x, found.dtype))  # Autocast may have widened the power.
    result.op, result.target, result.args, result.kwargs = "call_function", F.gelu, (wide,), {"approximate": "tanh"}
    for node in sorted(parts, reverse=True)[1:]:
        x.graph.erase_node(node)
    return True
