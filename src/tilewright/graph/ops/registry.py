"""The table of the operators that we import."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

from tilewright.graph.ir.builder import Invalid, Unsupported
from tilewright.ir.size import Size, SymbolicSize, constant, equal

Lowering = Callable[..., Any]
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
PRECONDITIONS: dict[str, Callable[..., None]] = {}


def _sizes_in(argument: Any) -> list[SymbolicSize]:
    items = argument if isinstance(argument, list | tuple) else (argument,)
    return [each for each in items if isinstance(each, SymbolicSize)]


def _with_constants(lowering: Lowering) -> Lowering:
    """Pins the sizes that are given for an `int`, such as a window's. The import then starts again, with constants."""

    @wraps(lowering)
    def pinning(*args: Any, **kwargs: Any) -> Any:
        if any(map(_sizes_in, (*args, *kwargs.values()))):
            signature = inspect.signature(lowering)
            for name, argument in signature.bind(*args, **kwargs).arguments.items():
                annotation = repr(signature.parameters[name].annotation)
                for size in () if SymbolicSize.__name__ in annotation or "Any" in annotation else _sizes_in(argument):
                    constant(size)
        return lowering(*args, **kwargs)

    return pinning


def lowers(*names: str) -> Callable[[L], L]:
    """Registers `lowering(builder, result, *the operator's arguments)` for ATen operators, such as "sum" or "max.dim".

    `result` is a `Fake`, which has the shape and the dtype. A lowering that has no parameter for some argument is not
    used, and nor is one that raises `Unsupported`. A parameter gets a symbolic size only if its annotation admits one.
    """

    def register(lowering: L) -> L:
        LOWERINGS.update(dict.fromkeys(names, _with_constants(lowering)))
        return lowering

    return register


def precondition(*names: str) -> Callable[[L], L]:
    """Registers `check(builder, *the operator's arguments)`, for what PyTorch checks but its decomposition does not."""

    def register(check: L) -> L:
        PRECONDITIONS.update(dict.fromkeys(names, _with_constants(check)))
        return check

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def expect(condition: object) -> None:
    """For what only PyTorch's kernel checks. Of symbolic sizes it is a guard, so no plan serves a shape that fails."""
    if not condition:
        raise Invalid("its arguments do not fit")


def expect_shape(found: Sequence[Size], wanted: Sequence[Size], *, broadcasts: bool = False) -> None:
    if broadcasts:
        found = [*(1 for _ in wanted[len(found) :]), *found]
        wanted = [*(1 for _ in found[len(wanted) :]), *wanted]
    expect(len(found) == len(wanted))
    expect(all((broadcasts and a == 1) or equal(a, b) for a, b in zip(found, wanted, strict=True)))
