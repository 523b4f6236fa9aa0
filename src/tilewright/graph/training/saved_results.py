"""Notices when a result that is also saved for the backward, as logits are, is changed in place before that.

Autograd does so for most. But AOTAutograd hands out a result that was a view with a version counter of its own.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tilewright.compiler.torch_op import opaque
from tilewright.errors import ProgramError
from tilewright.torch_private import keeps_graph

_SAVED = "_tilewright_saved"


def mark_as_saved(result: Tensor) -> None:
    vars(result.untyped_storage())[_SAVED] = id(result)


def watch_saved_results(node: Any, results: Iterable[Tensor]) -> None:
    """For AOTAutograd's node of a graph, and the results that its caller gets."""
    marked = ((each, vars(each.untyped_storage()).pop(_SAVED, None)) for each in results)
    watched = [(each.detach(), each._version) for each, saved in marked if saved not in (None, id(each))]

    def check(_: object) -> None:
        if any(each._version != version for each, version in watched):
            raise ProgramError(
                "a result of a compiled forward was changed in place, but its backward reads it",
                help="change a `.clone()` of it",
            )
        watched[:] = watched * keeps_graph()

    if watched:
        node.register_prehook(opaque(check))
