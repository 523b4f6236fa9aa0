"""A forward's writes that bump no version in PyTorch: of running statistics, and through `.data`, as to a codebook.

AOTAutograd takes them for ordinary writes, so a module that is called twice before one backward would fail the check
of autograd.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, fx
from torch.nn import functional

from tilewright.torch_private import get_data_attribute, set_versions

_KEPT = ContextVar[tuple[Sequence[Tensor], Sequence[int]] | None]("kept versions", default=None)


def silent_writes(graph: fx.Graph) -> dict[int, bool]:
    """The positions of the inputs of one of Dynamo's graphs that it may change so, and in no other way.

    Each has True for a write in place, and False for an assignment.
    """
    found = {}
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        writers = [user.target for user in node.users if _may_write_silently(user, node)]
        if writers and not node.meta["example_value"]._version:
            found[position] = Tensor.set_ not in writers
    return found


def _may_write_silently(user: fx.Node, given: fx.Node) -> bool:
    if user.target in (functional.batch_norm, functional.instance_norm):
        return given in user.args[1:3]
    return user.target in (get_data_attribute, Tensor.set_) and given is user.args[0]


def set_assigned_values_apart(module: fx.GraphModule) -> None:
    """After `a.data = b`, the joint graph would have one node for both, though only `a` sees the next assignment."""
    for node in (nodes := module.graph.find_nodes(op="call_function", target=Tensor.set_)):
        value: Any = node.args[1]
        if isinstance(value, fx.Node) and len(value.users) > 1:
            with module.graph.inserting_before(node):
                node.update_arg(1, module.graph.call_method("view_as", (value, value)))
    if nodes:
        module.recompile()


@contextmanager
def keeping_versions(tensors: Sequence[Tensor]) -> Iterator[None]:
    token = _KEPT.set((tensors, [each._version for each in tensors]))
    try:
        yield
    finally:
        restore_versions()
        _KEPT.reset(token)


def restore_versions() -> None:
    """Also for the end of a forward, after which autograd notes the versions of what it saves."""
    if kept := _KEPT.get():
        set_versions(*kept)
