"""Spares a half of a training step the terms of its sums: a layer and its LoRA, or the gradients of a shared tensor."""

from collections.abc import Iterator
from functools import partial
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tilewright.graph.ops.gradients import add_embedding_gradient
from tilewright.graph.ops.summed_gemms import summed_gemms, swapped_mm
from tilewright.graph.training.aten_graphs import elements, has_form_of, is_view, name_of, reached

aten = torch.ops.aten
MOST_TERMS = 6
FEWEST_ELEMENTS = 2**19  # Of a result. A smaller one leaves SMs idle unless its K is split, which a sum's cannot be.
SHORTEST_SHARER, LARGEST_SHARER = 256, 2**21  # A side of a result, and its elements.
LONGEST_SCALED_K = 256  # A term's scale moves to its left operand, which must be small for that.


class _Term(NamedTuple):
    gemm: fx.Node
    scale: float

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.gemm.args[-2:]

    @property
    def k(self) -> Any:
        return self.operands[0].meta["val"].shape[1]


def scale_results(graph: fx.Graph) -> None:
    """A tensor that is stored anyway is not stored again times a number for GEMMs alone. They scale instead.

    That is not done in float16, whose range their results might leave before they are scaled.
    """
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        operand, factor = node.args
        if node.meta["val"].dtype == torch.float16:
            continue
        if not (isinstance(factor, int | float) and len(operand.users) > 1 and has_form_of(operand, node)):
            continue
        views = reached([node], lambda each: filter(is_view, each.users))
        readers = dict.fromkeys(user for each in views for user in each.users if user not in views)
        if all(each.target is aten.mm.default and sum(x in views for x in each.args) == 1 for each in readers):
            node.replace_all_uses_with(operand)
            for gemm in readers:
                with graph.inserting_after(gemm):
                    scaled = graph.call_function(aten.mul.Tensor, (gemm, factor))
                scaled.meta.update(gemm.meta)
                gemm.replace_all_uses_with(scaled, partial(is_not, scaled))


def join_gemms(graph: fx.Graph) -> None:
    """Each sum whose terms nothing else reads becomes one call. The graph must have no dead code, and gets some."""
    inside: set[fx.Node] = set()
    for root in [node for node in reversed(graph.nodes) if _is_sum(node)]:
        if root in inside:
            continue
        terms = {each: _term(each, root) for each in _addends(root, inside)}
        first = next(filter(None, terms.values()), None)
        joined = {node: x for node, x in terms.items() if x and first and has_form_of(x.gemm, first.gemm)}
        if 2 <= len(joined) <= MOST_TERMS:
            chosen = sorted(joined.values(), key=lambda each: -each.k)
            biases = [each.gemm.args[0] for each in chosen if name_of(each.gemm) == "addmm"]
            lefts, rights = map(list, zip(*(each.operands for each in chosen), strict=True))
            root.target = summed_gemms._opoverload
            root.args = lefts, rights, [x.scale for x in chosen], [*biases, *(x for x in terms if x not in joined)]


def share_right_operands(graph: fx.Graph) -> None:
    """The weights' gradients of layers that read one input are each too small to fill the GPU, and together may."""
    siblings: dict[Any, list[fx.Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        fake = node.meta["val"]
        if (
            fake.itemsize == 2
            and all(isinstance(x, int) and x >= SHORTEST_SHARER for x in fake.shape)
            and elements(node) <= LARGEST_SHARER
        ):
            siblings.setdefault(node.args[1], []).append(node)
    for node in (node for family in siblings.values() if len(family) > 1 for node in family):
        node.target = swapped_mm._opoverload


def join_embeddings(graph: fx.Graph) -> None:
    """A tied embedding adds its few rows into the output layer's gradient, and makes no table of its own."""
    for node in graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        gradient, indices, _, padding, by_frequency = node.args
        if len(node.users) == 1 and _is_sum(total := next(iter(node.users))) and not by_frequency:
            other = total.args[total.args[0] is node]
            total.target, total.args = add_embedding_gradient._opoverload, (other, gradient, indices, padding)


def _is_sum(node: fx.Node) -> bool:
    is_plain = name_of(node) == "add" and not node.kwargs and len(node.args) == len(node.all_input_nodes) == 2
    return is_plain and all(has_form_of(each, node) for each in node.all_input_nodes)


def _addends(total: fx.Node, inside: set[fx.Node]) -> list[fx.Node]:
    """Through the sums that only it reads, unless that would give one addend twice."""
    found = list(total.all_input_nodes)
    for _ in range(2 * MOST_TERMS):
        sums = (x for x in found if _is_sum(x) and len(x.users) == 1 and not set(x.all_input_nodes) & set(found))
        if (inner := next(sums, None)) is None:
            break
        inside.add(inner)
        found = [*(each for each in found if each is not inner), *inner.all_input_nodes]
    return found


def _chain(node: fx.Node) -> Iterator[fx.Node]:
    """The node and its first operands, for as long as nothing else reads them."""
    while len(node.users) == 1 and node.all_input_nodes:
        yield node
        node = node.all_input_nodes[0]


def _term(addend: fx.Node, root: fx.Node) -> _Term | None:
    """The GEMM that it is, but for reshapes, scales and casts that lose nothing."""
    scale, dtypes = 1.0, set[torch.dtype]()
    for node in _chain(addend):
        name, fake = name_of(node), node.meta["val"]
        if not isinstance(fake, Tensor):
            return None
        dtypes.add(fake.dtype)
        if name in ("mm", "addmm"):
            term = _Term(node, scale)
            is_narrow = fake.dtype in (torch.float16, torch.bfloat16) and dtypes <= {fake.dtype, torch.float32}
            is_plain = not node.kwargs and all(x.meta["val"].dtype == fake.dtype for x in node.all_input_nodes)
            is_sized = all(isinstance(x, int) and x > 0 and x % 8 == 0 for x in (term.k, fake.shape[1]))
            if not (is_narrow and is_plain and is_sized and elements(node) >= FEWEST_ELEMENTS):
                return None
            if name == "addmm":
                is_bias = (
                    node.all_input_nodes[0].meta["val"].dim() == 1 and root.meta["val"].shape[-1:] == fake.shape[1:]
                )
                return term if is_bias and scale == 1 else None
            return term if scale == 1 or (term.k <= LONGEST_SCALED_K and fake.dtype is torch.bfloat16) else None
        if name == "mul" and isinstance(factor := node.args[1], int | float):
            scale *= factor
        elif name not in ("view", "_unsafe_view", "_to_copy") or node.target is aten.view.dtype:
            return None
    return None
