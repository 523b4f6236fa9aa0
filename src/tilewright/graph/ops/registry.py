"""The table of the operators that we import."""

from collections.abc import Callable
from typing import Any, TypeVar

from tilewright.graph.ir.builder import Unsupported

Lowering = Callable[..., Any]
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
PRECONDITIONS: dict[str, Callable[..., None]] = {}


def lowers(*names: str) -> Callable[[L], L]:
    """Registers `lowering(builder, result, *the operator's arguments)` for ATen operators, such as "sum" or "max.dim".

    `result` is PyTorch's fake result, which has the shape and the dtype. A lowering that has no parameter for some
    argument is not used, and nor is one that raises `Unsupported`.
    """

    def register(lowering: L) -> L:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def precondition(*names: str) -> Callable[[L], L]:
    """Registers `check(builder, *the operator's arguments)`, for what PyTorch checks but its decomposition does not."""

    def register(check: L) -> L:
        PRECONDITIONS.update(dict.fromkeys(names, check))
        return check

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
