"""What a saved engine takes, for people and programs to read."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

import torch

from tilewright.executor.executable import Executable
from tilewright.executor.ranges import Declared, Varying
from tilewright.executor.saved import trees
from tilewright.executor.saved.file import Json
from tilewright.executor.saved.manifest import decode_executable
from tilewright.ir import host
from tilewright.ir.expr import Binary, Const, Var
from tilewright.ir.printer import python_text

_CONDITIONS_SHOWN = 4


class TensorForm(NamedTuple):
    """An extent that varies is given by its name."""

    dtype: torch.dtype
    shape: tuple[int | str, ...]

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Signature:
    """One way to call an engine. `arguments` are by name, with a `TensorForm` for each tensor.

    `ranges` has the least and the greatest value of each named extent, and `conditions` all else that they must meet.
    """

    arguments: dict[str, Any]
    ranges: dict[str, tuple[int, float]] = field(default_factory=dict)
    conditions: tuple[str, ...] = ()

    def __str__(self) -> str:
        ranges = self.ranges.items()
        terms = [
            f"{name} >= {low}" if high == math.inf else f"{low} <= {name} <= {high}" for name, (low, high) in ranges
        ]
        terms += self.conditions[:_CONDITIONS_SHOWN]
        terms += [f"and {len(hidden)} more" for hidden in [self.conditions[_CONDITIONS_SHOWN:]] if hidden]
        listed = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"({listed})" + f" for {', '.join(terms)}" * bool(terms)


def encode_declared(inputs: Sequence[Declared] | None) -> Json:
    def extent(size: int, rule: Varying | None) -> Json:
        return size if rule is None else [None if each == math.inf else each for each in astuple(rule)]

    return None if inputs is None else [[*map(extent, each.shape, each.rules)] for each in inputs]


def decode_declared(shapes: Json, executable: Executable) -> list[Declared] | None:
    def declared(dtype: torch.dtype, shape: Json) -> Declared:
        rules = [None if type(x) is int else Varying(x[0], math.inf if x[1] is None else x[1], *x[2:]) for x in shape]
        return Declared(dtype, tuple(x if type(x) is int else x[0] for x in shape), rules)

    return None if shapes is None else [*map(declared, (view.dtype for view in executable.inputs), shapes)]


def signatures_of(manifest: Json) -> tuple[Signature, ...]:
    """The declared ranges if there are any, and otherwise the region of each plan."""
    found = {}
    for plan in manifest["plans"]:
        executable, _ = decode_executable(plan["executable"] | {"steps": []}, ())
        declared = decode_declared(plan["declared"], executable)
        names = names_of(plan["arguments"], len(executable.inputs))
        forms, *limits = region_of(executable, names) if declared is None else _of_ranges(declared, names)
        signature = Signature(trees.decode(plan["arguments"], forms), *limits)
        found[repr(signature)] = signature
    return tuple(found.values())


def description_of(manifest: Json, signatures: Sequence[Signature]) -> str:
    target, count = manifest["target"], len(manifest["kernels"])
    heading = f"An engine for {target.get('arch', 'the CPU')} with {count} kernel{'s' * (count != 1)}, which takes"
    return "\n  ".join((heading, *map(str, signatures)))


def names_of(arguments: Json, count: int) -> list[str]:
    marks = [object() for _ in range(count)]
    paths = {id(part): path for path, part in trees.walk(trees.decode(arguments, marks))}
    return [first + "".join(f"[{key!r}]" for key in rest) for first, *rest in (paths[id(mark)] for mark in marks)]


def _of_ranges(inputs: Sequence[Declared], names: Sequence[str]) -> tuple[Any, ...]:
    ranges: dict[str, tuple[int, float]] = {}

    def extent(unnamed: str, size: int, rule: Varying | None) -> int | str:
        if rule is None:
            return size
        ranges[rule.name or unnamed] = rule.low, rule.high
        return rule.name or unnamed

    forms = [
        TensorForm(x.dtype, tuple(extent(f"{name}.shape[{k}]", x.shape[k], rule) for k, rule in enumerate(x.rules)))
        for name, x in zip(names, inputs, strict=True)
    ]
    return forms, ranges


def region_of(executable: Executable, names: Sequence[str]) -> tuple[Any, ...]:
    """The form of each input, and the `ranges` and `conditions` of a `Signature`."""
    symbols = {place: host.symbol(name) for name, place in executable.symbols.items()}
    labels: dict[Any, str] = {symbol: f"{names[number]}.shape[{axis}]" for (number, axis), symbol in symbols.items()}
    shapes: list[list[Any]] = [
        [size if isinstance(size, int | Var) else symbols[number, axis] for axis, size in enumerate(view.shape)]
        for number, view in enumerate(executable.inputs)
    ]
    ranges = {size: [0, math.inf] for shape in shapes for size in shape if isinstance(size, Var)}
    conditions = []
    for guard in (guard for guard in executable.guards if guard.variables <= ranges.keys()):
        match guard:
            case Binary("<=", Const(low), Var() as symbol):
                ranges[symbol][0] = low
            case Binary("<=", Var() as symbol, Const(high)):
                ranges[symbol][1] = high
            case _:
                conditions.append(python_text(guard, labels))
    pairs = zip(executable.inputs, shapes, strict=True)
    forms = [TensorForm(view.dtype, tuple(labels.get(size, size) for size in shape)) for view, shape in pairs]
    return forms, {labels[symbol]: tuple(ends) for symbol, ends in ranges.items()}, tuple(conditions)
