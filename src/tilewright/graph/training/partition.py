"""Decides what the forward saves, and what the backward computes again: a minimum cut of the joint graph.

Elementwise work fuses into the backward's kernels for nothing, so it is done again wherever that saves bytes. GEMMs,
reductions and random draws are not, unless the user asks for it with `torch.utils.checkpoint`.
The one exception is the output layer of a large vocabulary.
"""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import networkx
import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.graph.passes.linear_cross_entropy import are_large
from tilewright.graph.training.aten_graphs import (
    backward_of,
    elements,
    is_in_checkpoint,
    is_map,
    is_mutation,
    is_number,
    is_of_backward,
    is_ordered_effect,
    is_random,
    is_view,
    name_of,
    reached,
    results_of,
)
from tilewright.graph.training.changing_inputs import Roles, is_alias, protect_inputs, read_inputs_again, stood_for
from tilewright.graph.training.last_bits import keep_comparisons_exact, pin_exponents
from tilewright.graph.training.rewrites import rewrite
from tilewright.torch_private import (
    detect_fake_mode,
    extract_fwd_bwd_modules,
    fx_graph_cse,
    min_cut_partition,
)

aten = torch.ops.aten
_LAST_RESORT = 1000  # Times its bytes: the price of saving a view, or a tensor inside a checkpointed region.
_MOST_SOURCES = 4  # Of a map that is done again. Each is a tensor that the backward's kernels must read.
_AFFINE = frozenset(("_to_copy", "convert_element_type", "add", "sub", "mul", torch.ops.tilewright.as_stored.default))


def partition(
    joint: fx.GraphModule, inputs: Any, roles: Roles, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """AOTAutograd's `partition_fn`. PyTorch's own takes over where effects must be kept in order."""
    fake_mode = detect_fake_mode([node.meta.get("val") for node in joint.graph.find_nodes(op="placeholder")])
    with fake_mode, torch.no_grad():
        protect_inputs(joint.graph, roles)
    if any(map(_has_ordered_effects, joint.graph.nodes)):
        forward, backward = min_cut_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    else:
        joint.graph.eliminate_dead_code()
        graph = joint.graph = fx_graph_cse(joint.graph)
        with fake_mode, torch.no_grad():
            rewrite(graph, num_fwd_outputs)
            keep_comparisons_exact(graph)
            saved = _Cut(graph, num_fwd_outputs).saved()
        tensors, numbers = [x for x in saved if not is_number(x)], [x for x in saved if is_number(x)]
        forward, backward = extract_fwd_bwd_modules(joint, tensors, numbers, num_fwd_outputs=num_fwd_outputs)
    read_inputs_again(forward.graph)
    forward.recompile()
    return forward, backward


def _has_ordered_effects(node: fx.Node) -> bool:
    is_opaque = node.op == "placeholder" and not (is_number(node) or isinstance(node.meta.get("val"), Tensor))
    is_collective = "c10d" in getattr(node.target, "namespace", "")
    return is_opaque or is_collective or is_ordered_effect(node) or (is_mutation(node) and is_of_backward(node))


def _is_checkpointed(node: fx.Node) -> bool:
    """The last tensor of one region is the first of the next, and is saved."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    if not is_in_checkpoint(source) or is_random(source):
        return False
    region = source.meta.get("ac_graph_id")
    return all(is_of_backward(x) or is_number(x) or x.meta.get("ac_graph_id", region) == region for x in node.users)


class _Cut:
    """`sources` has for each of the forward's tensors the large ones, if any, that it would be computed again from."""

    def __init__(self, graph: fx.Graph, count: int) -> None:
        exponents = pin_exponents(graph)
        self.results = {each for each in results_of(graph)[:count] if isinstance(each, fx.Node)}
        self.backward = backward_of(graph)
        self.gradients = [each for each in results_of(graph)[count:] if isinstance(each, fx.Node)]
        unread = reached(filter(self._is_unread_logits, graph.nodes), lambda node: filter(is_map, node.users))
        # What is computed again together with its log-sum-exp agrees with it.
        self.pinned = {x for node, terms in exponents.items() if not _is_checkpointed(node) for x in terms} - {*unread}
        self.sources: dict[fx.Node, frozenset[fx.Node]] = {}
        self.repeatable: set[fx.Node] = set()
        self.graph = graph
        for node in graph.nodes:
            if node not in self.backward and node.op != "output":
                self._classify(node)

    def _classify(self, node: fx.Node) -> None:
        size, operands = elements(node), node.all_input_nodes
        large = [self.sources[x] for x in operands if is_view(node) or 2 * elements(x) >= size]
        sources = frozenset[fx.Node]().union(*large)
        # Each sum of a residual stream would be found again from all the branches before it.
        is_residual = name_of(node) in ("add", "sub") and len(set(filter(None, large))) > 1
        is_free = is_map(node) and not is_residual and len(sources) <= _MOST_SOURCES
        is_kept = node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE or node in self.pinned
        is_wished = _is_checkpointed(node) or self._is_unread_logits(node)
        if node.op == "get_attr" or (not is_kept and (is_wished or (is_free and not self._is_cast(node)))):
            self.repeatable.add(node)
        self.sources[node] = sources if node in self.repeatable else frozenset((node,))

    def _is_unread_logits(self, node: fx.Node) -> bool:
        """Whether it is a large output layer that only a loss reads. The backward computes it again, in chunks."""
        if name_of(node) not in ("mm", "addmm") or not are_large(*node.meta["val"].shape):
            return False

        def readers(each: fx.Node) -> list[fx.Node]:
            return [x for x in each.users if x not in self.backward] if each is node or is_map(each) else []

        found = reached([node], readers)
        # More than a scale or a shift, such as a soft cap, would be too much for the GEMM's epilogue.
        others = {name_of(x) or x.target for x in found if x is not node and not is_view(x)} - _AFFINE
        return others == {torch.ops.tilewright.softmax_statistics.default, "nll_loss_forward"}

    def _is_cast(self, node: fx.Node) -> bool:
        """Whether it is an input converted for one of the backward's GEMMs, as autocast does with a weight. No kernel
        there reads that input, so to convert it again would take a launch."""
        if is_view(node) or not any(stood_for(each).op == "placeholder" for each in node.all_input_nodes):
            return False
        readers = reached(node.users, lambda each: each.users if is_view(each) else ())
        return len(node.all_input_nodes) == 1 and any(x in self.backward and not is_map(x) for x in readers)

    def _price(self, node: fx.Node) -> int | None:
        """None if it cannot be saved. A tensor that the forward would not otherwise store costs a write too."""
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or node.op == "get_attr":
            return None
        size = max(elements(node), 1) * value.itemsize
        if node in self.results:
            return size
        if node in self.repeatable and (is_view(node) or _is_checkpointed(node)):
            return _LAST_RESORT * size
        readers = reached(node.users, lambda each: each.users if is_view(each) else ())
        return size * (1 if any(not (is_map(x) or is_number(x) or x in self.backward) for x in readers) else 2)

    def _is_at_hand(self, node: fx.Node) -> bool:
        return is_number(node) or node.op == "placeholder" or is_alias(node)

    def _operands(self, node: fx.Node) -> Sequence[fx.Node]:
        return node.all_input_nodes if node in self.repeatable and not is_number(node) else ()

    def saved(self) -> list[fx.Node]:
        read = (each for node in self.backward for each in node.all_input_nodes)
        needed = [each for each in dict.fromkeys((*read, *self.gradients)) if each not in self.backward]
        cut = self._minimum_cut([x for x in reached(needed, self._operands) if not self._is_at_hand(x)], needed)
        used = reached(needed, lambda node: () if node in cut else self._operands(node))
        return [node for node in self.graph.nodes if node in used and (node in cut or self._is_at_hand(node))]

    def _minimum_cut(self, nodes: Sequence[fx.Node], needed: Iterable[fx.Node]) -> Collection[fx.Node]:
        """Of equal cuts it is the one nearest to the backward, which computes the least again."""
        flow, numbers = networkx.DiGraph(), {node: 2 * k for k, node in enumerate(nodes)}
        flow.add_nodes_from((source := -1, sink := -2))
        for node, start in numbers.items():
            price = self._price(node)
            flow.add_edge(start, start + 1, **{} if price is None else {"capacity": price})
            operands = [numbers[each] + 1 for each in self._operands(node) if each in numbers]
            flow.add_edges_from((each, start) for each in (operands if node in self.repeatable else [source]))
        flow.add_edges_from((numbers[node] + 1, sink) for node in needed if node in numbers)
        _, (_, after) = networkx.minimum_cut(flow, source, sink)
        return {node for node, start in numbers.items() if start not in after and start + 1 in after}
