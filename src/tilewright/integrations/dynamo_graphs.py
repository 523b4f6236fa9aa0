"""Makes one of Dynamo's graphs fit for an engine, which takes plain numbers and gives tensors that share no memory."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx

from tilewright.graph.traces import storages


def placeholders(graph: fx.GraphModule) -> list[fx.Node]:
    return list(graph.graph.find_nodes(op="placeholder"))


def unwrap_numbers(graph: fx.GraphModule) -> list[bool]:
    """Dynamo wraps a float that varies in a tensor. The graph now takes the number; says for which of its inputs."""
    unwrapped = []
    for node in placeholders(graph):
        reads = [user for user in node.users if (user.op, user.target) == ("call_method", "item")]
        unwrapped.append(0 < len(reads) == len(node.users))
        for read in reads if unwrapped[-1] else ():
            read.replace_all_uses_with(node)
            graph.graph.erase_node(read)
    graph.recompile()
    return unwrapped


def _enter_autocast(*options: Any) -> torch.autocast:
    context = torch.autocast(*options)
    context.__enter__()
    return context


def _exit_autocast(context: torch.autocast) -> None:
    context.__exit__(None, None, None)


def use_real_autocast(graph: fx.GraphModule) -> None:
    """Export records Dynamo's own calls but does not switch autocast on for them, and so finds the wrong dtypes."""
    real: dict[Any, Any] = {torch.amp._enter_autocast: _enter_autocast, torch.amp._exit_autocast: _exit_autocast}  # type: ignore[attr-defined]
    for node in graph.graph.nodes:
        node.target = real.get(node.target, node.target)
    graph.recompile()


def _storages(node: fx.Node) -> set[int]:
    return set(storages(node.meta.get("example_value")))


def _placement(node: fx.Node) -> str:
    """As text, since comparing symbolic sizes would add guards."""
    x = node.meta["example_value"]
    return str((x.shape, x.stride(), x.storage_offset(), x.dtype, x.is_conj()) if isinstance(x, Tensor) else node)


def split_off_views(graph: fx.GraphModule) -> fx.GraphModule:
    """Results that share memory with an input or with each other must go on doing so: code after a break may write one.

    `graph` now gives what they are views of. The second graph takes the inputs and that, and gives the real results.
    """
    output, inputs, tail = graph.graph.output_node(), placeholders(graph), fx.Graph()
    holders = Counter(storage for node in {*inputs, *output.all_input_nodes} for storage in _storages(node))
    late: dict[fx.Node, fx.Node] = {node: tail.placeholder(node.name) for node in inputs}
    computed, bases = fx.Proxy(tail.placeholder("computed")), list[fx.Node]()

    def in_tail(node: fx.Node) -> fx.Node:
        if node not in late:
            shared = {storage for storage in _storages(node) if holders[storage] > 1}
            sources = [each for each in node.all_input_nodes if shared & _storages(each)]
            if not sources:
                late[node] = computed[len(bases)].node  # type: ignore[index]
                bases.append(node)
            elif same := [each for each in sources if _placement(each) == _placement(node)]:
                late[node] = in_tail(same[0])  # The node may work in place, and must not run twice.
            else:
                late[node] = tail.node_copy(node, in_tail)
        return late[node]

    tail.output(fx.node.map_arg(output.args[0], in_tail))
    output.args = (tuple(bases),)
    graph.recompile()
    return fx.GraphModule(graph, tail)
