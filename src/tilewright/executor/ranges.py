"""The declared shapes of an engine's inputs, against which live and loaded engines check a call."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from tilewright.errors import ArgumentError


@dataclass(frozen=True)
class Varying:
    """An extent from `low` to `high`. With a `root`, it is `scale * root + offset`, and is called `name`."""

    low: int = 0
    high: float = math.inf
    name: str = ""
    root: str = ""
    scale: int = 1
    offset: int = 0


Rule: TypeAlias = Varying | None  # None is for a fixed extent.


class Declared(NamedTuple):
    """An input's dtype, its example's shape, and a rule for each axis."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    rules: list[Rule]


def check_ranges(inputs: Iterable[tuple[str, Tensor, Declared]]) -> None:
    """Each input comes with its name."""
    roots: dict[str, tuple[int, str]] = {}
    for name, tensor, (dtype, shape, rules) in inputs:
        if tensor.dtype != dtype:
            raise ArgumentError(f"input `{name}` has dtype {tensor.dtype}, but the engine was compiled for {dtype}")
        given = tuple(tensor.shape)
        if len(given) != len(shape) or any(a != b and r is None for a, b, r in zip(given, shape, rules, strict=True)):
            sizes = ", ".join(str(n) if r is None else r.name or "any" for n, r in zip(shape, rules, strict=True))
            raise ArgumentError(
                f"input `{name}` has shape {given}, but the engine was compiled for ({sizes})",
                help="name the sizes that vary in dynamic_shapes, or use tw.accelerate, which takes any shape",
            )
        for axis, (size, rule) in enumerate(zip(given, rules, strict=True)):
            if rule is not None:
                _check_size(f"dimension {axis} of input `{name}`", size, rule, roots)


def _check_size(what: str, size: int, rule: Varying, roots: dict[str, tuple[int, str]]) -> None:
    """`roots` has the value of each named size so far, and where it came from."""
    label = f"{what} (`{rule.name}`)" if rule.name else what
    if not rule.low <= size <= rule.high:
        raise ArgumentError(f"{label} is {size}, outside its declared range [{rule.low}, {rule.high}]")
    if rule.root:
        value, rest = divmod(size - rule.offset, rule.scale)
        if rest:
            raise ArgumentError(f"{label} is {size}, which no whole `{rule.root}` gives")
        earlier, origin = roots.setdefault(rule.root, (value, what))
        if earlier != value:
            raise ArgumentError(f"{label} is {size}, but `{rule.root}` is {earlier} in {origin}")
