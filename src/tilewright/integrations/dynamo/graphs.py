"""Makes one of Dynamo's graphs fit for an engine."""

from typing import Any

import torch
from torch import fx

from tilewright.torch_private import amp_enter_autocast, amp_exit_autocast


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
    real: dict[Any, Any] = {amp_enter_autocast: _enter_autocast, amp_exit_autocast: _exit_autocast}
    for node in graph.graph.nodes:
        node.target = real.get(node.target, node.target)
    graph.recompile()
