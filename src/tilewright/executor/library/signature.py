"""The one way in which a library is called: its tensors in order, with their names, dtypes and ranges."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewright.errors import ArgumentError
from tilewright.executor.arguments import Returned
from tilewright.executor.library.text import array, braced, integer, string
from tilewright.executor.ranges import Declared, Rule
from tilewright.executor.saved import trees
from tilewright.executor.saved.signatures import region_of
from tilewright.executor.saved.writer import SavedPlan

# DLDataTypeCode, by how a dtype's name begins. The first that fits counts.
_DTYPE_CODES = {
    "float8_e4m3fnuz": 11, "float8_e4m3fn": 10, "float8_e5m2fnuz": 13, "float8_e5m2": 12, "float8_e8m0fnu": 14,
    "float4": 1, "int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6,
}  # fmt: skip


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_text(dtype: torch.dtype) -> str:
    """A `DLDataType`. Pairs of float4 count as bytes."""
    code = next(code for name, code in _DTYPE_CODES.items() if dtype_name(dtype).startswith(name))
    return braced(code, 8 * dtype.itemsize, 1)


class Axis(NamedTuple):
    low: int
    high: float
    name: str = ""
    step: int = 1

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else self.name or "any"


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: torch.dtype
    axes: tuple[Axis, ...]
    is_updated: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {dtype_name(self.dtype)}[{', '.join(map(str, self.axes))}]"

    def text(self) -> str:
        axes = (braced(string(x.name), x.low, integer(x.high), x.step) for x in self.axes)
        return braced(
            string(self.name), dtype_text(self.dtype), len(self.axes), array("tw_axis", axes), self.is_updated
        )


def plans_for_c(plans: Sequence[SavedPlan]) -> list[SavedPlan]:
    """In order of preference. C has no identity of tensors, so each input counts as one of its own."""
    distinct = [plan for plan in reversed(plans) if len(set(plan.guards.same)) == len(plan.guards.same)]
    if not distinct:
        raise ArgumentError("a library takes distinct tensors, but the module works only if it is given one twice")
    if any(isinstance(plan.returned, Returned) for plan in distinct):
        raise ArgumentError(
            "a library takes only tensors, but the module changes a list or a dict that it is given",
            help="wrap the module in one that returns the new items",
        )
    if (count := len({*map(_form, distinct)})) > 1:
        raise ArgumentError(
            f"a library is called in one way, but the engine has {count}",
            note="they differ in plain arguments, or in their inputs' number, dtypes or ranks, or in their results",
            help="export an engine for each, straight from compile_model",
        )
    return distinct


def _form(plan: SavedPlan) -> str:
    inputs = [(str(view.dtype), len(view.shape)) for view in plan.executable.inputs]
    arguments = trees.encode(plan.call.arguments, plan.call.tensors)
    return json.dumps([arguments, inputs, plan.guards.tags, _output_names(plan)])


def _output_names(plan: SavedPlan) -> list[str]:
    """Such as `output`, `output[1]`, `logits` or `hidden_states[0]`."""
    trees.encode(plan.returned, plan.results)  # It refuses objects that may hide tensors.
    paths = {id(part): path for path, part in reversed([*trees.walk(plan.returned)])}

    def name(*path: object) -> str:
        first, *rest = path if path and isinstance(path[0], str) else ("output", *path)
        return str(first) + "".join(f"[{key!r}]" for key in rest)

    return [name(*paths[id(result)]) for result in plan.results]


def _declared_axes(name: str, declared: Declared) -> tuple[Axis, ...]:
    def axis(number: int, size: int, rule: Rule) -> Axis:
        if rule is None:
            return Axis(size, size)
        low = rule.low + (rule.offset - rule.low) % rule.scale
        return Axis(low, rule.high, rule.name or f"{name}.shape[{number}]", rule.scale)

    return tuple(map(axis, range(len(declared.shape)), declared.shape, declared.rules))


def _met_axes(plans: Sequence[SavedPlan], names: Sequence[str]) -> list[tuple[Axis, ...]]:
    """The least ranges that hold all the plans' regions."""
    regions = [region_of(plan.executable, names)[:2] for plan in plans]

    def axis(number: int, position: int) -> Axis:
        extents = ((forms[number].shape[position], ranges) for forms, ranges in regions)
        lows, highs = zip(*(ranges.get(extent, (extent, extent)) for extent, ranges in extents), strict=True)
        return Axis(min(lows), max(highs), f"{names[number]}.shape[{position}]" * (min(lows) != max(highs)))

    return [tuple(axis(k, j) for j in range(len(view.shape))) for k, view in enumerate(plans[0].executable.inputs)]


def inputs_of(plans: Sequence[SavedPlan]) -> list[TensorInfo]:
    names, declared = plans[0].call.tensor_names, plans[0].declared
    axes = _met_axes(plans, names) if declared is None else [*map(_declared_axes, names, declared)]
    executables = [plan.executable for plan in plans]
    return [
        TensorInfo(
            name, executables[0].inputs[k].dtype, axes[k], any(x.inputs[k].block in x.updated for x in executables)
        )
        for k, name in enumerate(names)
    ]


def outputs_of(plans: Sequence[SavedPlan], inputs: Sequence[TensorInfo]) -> list[TensorInfo]:
    """An axis that always has the extent of an input's is described as that one is."""
    executables = [plan.executable for plan in plans]
    known = {
        tuple(x.inputs[number].shape[position] for x in executables): axis
        for number, info in reversed([*enumerate(inputs)])
        for position, axis in enumerate(info.axes)
    }

    def output(number: int, name: str) -> TensorInfo:
        views = [x.results[number] for x in executables]
        rank = max(len(view.shape) for view in views)
        columns = zip(*(view.shape if len(view.shape) == rank else [None] * rank for view in views), strict=True)
        axes = (
            Axis(x[0], x[0]) if isinstance(x[0], int) and len({*x}) == 1 else known.get(x, Axis(0, math.inf))
            for x in columns
        )
        return TensorInfo(name, views[0].dtype, tuple(axes))

    return [output(*each) for each in enumerate(_output_names(plans[0]))]
