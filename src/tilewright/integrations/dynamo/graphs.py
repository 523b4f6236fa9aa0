"""Makes one of Dynamo's graphs fit for an engine."""

from typing import Any

import torch
from torch import Tensor, fx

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


def varying_axes(node: fx.Node) -> tuple[bool, ...]:
    """Those of an input that Dynamo has symbols for."""
    example = node.meta.get("example_value")
    return tuple(_expression(each) is not None for each in example.shape) if isinstance(example, Tensor) else ()


def _expression(size: object) -> object:
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else None


def read_sizes_from_tensors(graph: fx.GraphModule) -> tuple[list[int], list[int]]:
    """A plan is for one value of each int that it is given, but for all extents of a tensor.

    So an int that varies is read from an input that has it as an extent, or else from a `carrier`. Gives the positions
    of the ints that the graph no longer reads, and of those that may be carriers.
    """
    inputs, unread, carried = placeholders(graph), list[int](), list[int]()
    examples = [node.meta.get("example_value") for node in inputs]
    tensors = [(node, each) for node, each in zip(inputs, examples, strict=True) if isinstance(each, Tensor)]
    extents = {_expression(size): (node, axis) for node, each in tensors for axis, size in enumerate(each.shape)}
    for position, (node, example) in enumerate(zip(inputs, examples, strict=True)):
        if (expression := _expression(example)) is not None:
            with graph.graph.inserting_after(inputs[-1]):
                read = graph.graph.call_function(_extent, extents.get(expression, (node, 1)))
            node.replace_all_uses_with(read, lambda user, read=read: user is not read)  # type: ignore[misc]
            (carried if read.users and expression not in extents else unread).append(position)
            if not read.users:
                graph.graph.erase_node(read)
    graph.recompile()
    return unread, carried


def carrier(number: int, device: torch.device) -> Tensor | int:
    """An empty tensor that has the number as an extent, if that could be a symbol."""
    return torch.empty((0, number), device=device) if 1 < number < 2**30 else number


def _extent(source: Tensor | int, axis: int) -> int:
    return source.size(axis) if isinstance(source, Tensor) else source


def _enter_autocast(*options: Any) -> torch.autocast:
    context = torch.autocast(*options)
    context.__enter__()
    return context


def _exit_autocast(context: torch.autocast) -> None:
    context.__exit__(None, None, None)


def use_real_autocast(graph: fx.GraphModule) -> None:
    """A trace would see Dynamo's own calls without autocast being switched on by them, and find the wrong dtypes."""
    real: dict[Any, Any] = {amp_enter_autocast: _enter_autocast, amp_exit_autocast: _exit_autocast}
    for node in graph.graph.nodes:
        node.target = real.get(node.target, node.target)
    graph.recompile()
