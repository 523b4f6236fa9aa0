"""The graph IR: a list of nodes that each define values, once.

There are few kinds. Everything elementwise, and every view, is a `Map`: a scalar expression of the tile IR that says
what one element is, in terms of elements of earlier values. Fusing is then only substitution.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

import torch

from tilewright.ir.dtypes import FLOAT32, INT32, INT64, NAMES, DType
from tilewright.ir.expr import Buffer, Expr, Invariant, Load, exprs
from tilewright.ir.memo import memoised
from tilewright.ir.size import Size, guard, is_narrow, is_symbolic, product
from tilewright.kernels.core.combiners import CombinerName
from tilewright.kernels.core.launch import dtype_name
from tilewright.kernels.core.template import LayoutConstraint, Operand, Result, Template, Type
from tilewright.kernels.core.view import Shaped, View

MANY_UPDATES = 4


def is_supported(dtype: torch.dtype) -> bool:
    """Whether kernels take it. PyTorch's casts to 8-bit floats overflow where ours saturate, so those stay with it."""
    return dtype_name(dtype) in NAMES and not (dtype.is_floating_point and dtype.itemsize == 1)


def stored_type(dtype: torch.dtype) -> DType:
    return DType(dtype_name(dtype))


def working_type(dtype: torch.dtype) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return stored_type(dtype).wide if is_supported(dtype) else FLOAT32


def position_type(extents: Sequence[Size]) -> DType:
    """The type in which a reduction counts the positions of `extents`."""
    return INT32 if is_narrow(product(extents)) else INT64


@dataclass(frozen=True)
class Fake(Shaped):
    """What PyTorch says of an operator's result."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    strides: tuple[Size, ...]
    device: torch.device

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


class Operator(str):
    """The name of the operator that defines a value. `layer` is the submodule that called it."""

    layer: str

    def __new__(cls, name: str, layer: str = "") -> Self:
        self = super().__new__(cls, name)
        self.layer = layer
        return self


@dataclass(frozen=True, eq=False)
class Value(Buffer):
    """A tensor. Its `dtype` is the working type, and it is rounded to `stored` only if it ends up in memory."""

    stored: torch.dtype = torch.float32

    @staticmethod
    def new(name: str, sizes: Sequence[Size], stored: torch.dtype) -> Value:
        for size in sizes if is_symbolic(*sizes) else ():  # An extent of 0 is pinned, so that emptiness shows.
            guard(size > 0 or not size)
        return Value(name, exprs(sizes), working_type(stored), "global", stored=stored)

    @memoised
    def sizes(self) -> tuple[Size, ...]:  # type: ignore[override]
        return tuple(each.value for each in self.shape if isinstance(each, Invariant))

    @memoised
    def elements(self) -> Size:
        return product(self.sizes)


def loads_of(*roots: Expr) -> list[Load]:
    """Each distinct load once, parents first."""
    loads, seen, pending = [], set(), list(reversed(roots))
    while pending:
        if (expr := pending.pop()).buffers and expr not in seen:
            seen.add(expr)
            loads += [expr] if isinstance(expr, Load) else []
            pending += reversed(expr.operands)
    return loads


def source_of(load: Load) -> Value:
    assert isinstance(load.buffer, Value)
    return load.buffer


def values_in(*roots: Expr) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(map(source_of, loads_of(*roots))))


@dataclass(eq=False)
class Node:
    output: Value

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (self.output,)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The values that it reads."""
        return tuple(each for name, each in vars(self).items() if isinstance(each, Value) and name != "output")


@dataclass(eq=False)
class Elementwise(Node):
    """A node that evaluates `body` at every position of `domain`, whose indices are `indexing.axes(domain)`."""

    body: Expr
    inlined: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def domain(self) -> tuple[Size, ...]:
        return self.output.sizes

    @property
    def operators(self) -> tuple[str, ...]:
        """The module's operators whose work this is, for reports."""
        return (*self.inlined, self.output.name)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.body,)

    @property
    def inputs(self) -> tuple[Value, ...]:
        return values_in(*self.expressions)

    def loads(self, value: Value) -> list[Load]:
        return [load for load in loads_of(*self.expressions) if load.buffer is value]

    def rewritten(self, function: Callable[[Expr], Expr]) -> Self:
        """A copy with `function` of each of its expressions."""
        return replace(self, body=function(self.body))


@dataclass(eq=False)
class Map(Elementwise):
    constraint: LayoutConstraint | None = None

    @property
    def operators(self) -> tuple[str, ...]:
        return self.inlined if self.constraint else super().operators


@dataclass(eq=False)
class Reduce(Elementwise):
    """Combines `body` over the further axes `extents`, and gives one `field` of the combiner's state.

    Nodes that differ only in their field share one reduction when they are fused.
    """

    combiner: CombinerName
    extents: tuple[Size, ...]
    field: int = 0

    @property
    def domain(self) -> tuple[Size, ...]:
        return (*self.output.sizes, *self.extents)


Write: TypeAlias = tuple[tuple[Expr, ...], Expr]


@dataclass(eq=False)
class Scatter(Elementwise):
    """`base`, with the element at `index` replaced by `body` for every position of `extents`.

    Each position also does the `further_writes`, which are (index, body) pairs. Without a `base`, all is written.
    """

    base: Value | None
    index: tuple[Expr, ...]
    extents: tuple[Size, ...]
    further_writes: tuple[Write, ...] = ()

    @property
    def domain(self) -> tuple[Size, ...]:
        return self.extents

    @property
    def writes(self) -> tuple[Write, ...]:
        return (self.index, self.body), *self.further_writes

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(each for index, body in self.writes for each in (body, *index))

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (*([self.base] if self.base else ()), *super().inputs)

    def rewritten(self, function: Callable[[Expr], Expr]) -> Self:
        (index, body), *further = ((tuple(map(function, index)), function(body)) for index, body in self.writes)
        return replace(self, body=body, index=index, further_writes=tuple(further))


@dataclass(eq=False)
class Check(Elementwise):
    """Fails the call unless `body` holds at every position. Its `output` only gives it a name and a domain."""

    message: str

    @property
    def outputs(self) -> tuple[Value, ...]:
        return ()


@dataclass(eq=False)
class TemplateCall(Node):
    """A kernel that is not elementwise. Its outputs are the template's results, then its mutated operands' contents."""

    template: Template[Any]
    operands: tuple[Value, ...]
    further_outputs: tuple[Value, ...] = ()

    @staticmethod
    def new(name: str, template: Template[Any], operands: Sequence[Value]) -> TemplateCall:
        types = types_of(operands)
        mutated = (each for each, needs in zip(types, template.operands(types), strict=True) if needs.is_mutated)
        found = (*(Type(each.shape, each.dtype) for each in template.results(types)), *mutated)
        first, *further = (Value.new(name, each.shape, each.dtype) for each in found)
        return TemplateCall(first, template, tuple(operands), tuple(further))

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.output, *self.further_outputs

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.operands

    @property
    def needs(self) -> Sequence[Operand]:
        """What the template needs of each operand."""
        return self.template.operands(types_of(self.operands))

    @property
    def results(self) -> dict[Value, Result]:
        return dict(zip(self.outputs, self.template.results(types_of(self.operands)), strict=False))

    @property
    def mutations(self) -> dict[Value, Value]:
        """The operand whose memory each of the last outputs takes over."""
        mutated = [value for value, needs in zip(self.operands, self.needs, strict=True) if needs.is_mutated]
        return dict(zip(self.outputs[len(self.outputs) - len(mutated) :], mutated, strict=True))

    @property
    def epilogues(self) -> list[list[Value]]:
        """For each epilogue, the results that it is handed."""
        found: dict[int, list[Value]] = {}
        for value, result in self.results.items():
            if result.epilogue is not None:
                found.setdefault(result.epilogue, []).append(value)
        return [found[number] for number in range(len(found))]


def types_of(values: Iterable[Value]) -> list[Type]:
    return [Type(value.sizes, value.stored) for value in values]


def epilogue_results(node: Node | ExternCall) -> list[Value]:
    """The node's outputs whose elementwise readers can run in its own kernel."""
    return [value for values in node.epilogues for value in values] if isinstance(node, TemplateCall) else []


@dataclass(eq=False)
class Joined(Node):
    """No work: each of `parts` is stored in the output's memory, from the offset given.

    A complex output has one part, its pairs: a real value with a further axis of 2.
    """

    parts: dict[Value, Size]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(self.parts)


@dataclass(eq=False)
class Pairs(Node):
    """No work: the output is the memory of the complex `source`, as a real value with a further axis of 2."""

    source: Value


Effect: TypeAlias = Literal["draws", "other"]


@dataclass(eq=False)
class ExternCall:
    """Work that PyTorch does. It is a fallback if it has a `reason`, and otherwise bookkeeping of our own.

    One with an `effect` runs even if nothing reads its outputs: it draws random numbers, or may do anything else.
    The function is given the inputs, and then the values of `sizes`.
    """

    name: str
    function: Callable[..., Sequence[torch.Tensor]]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    reason: str = ""
    effect: Effect | None = None
    sizes: tuple[Size, ...] = ()


@dataclass(frozen=True)
class StridedLayout:
    """A value's elements lie in the memory of `owner`, and have its dtype. Offsets and strides count elements."""

    owner: Value
    strides: tuple[Size, ...]
    offset: Size = 0


StridedLayouts = dict[Value, StridedLayout]


@dataclass
class Graph:
    """`strides` are those that the inputs, weights, constants and results have. `updates` maps an input or a weight
    to its value after the call. `layouts` is empty until layouts are chosen. The maps of `recomputed` are
    computed by each of their readers, whatever they cost, from the large tensors given."""

    nodes: list[Node | ExternCall] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    weights: dict[Value, torch.Tensor] = field(default_factory=dict)
    constants: dict[Value, torch.Tensor] = field(default_factory=dict)
    results: list[Value] = field(default_factory=list)
    updates: dict[Value, Value] = field(default_factory=dict)
    strides: dict[Value, tuple[Size, ...]] = field(default_factory=dict)
    layouts: StridedLayouts = field(default_factory=dict)
    recomputed: dict[Value, frozenset[Value]] = field(default_factory=dict)

    @property
    def wanted(self) -> list[Value]:
        """What a call leaves behind. Once layouts are chosen, the values that own its memory."""
        values = (*self.results, *self.updates.values())
        return [self.layouts[each].owner if each in self.layouts else each for each in values]

    def many_updates(self) -> set[Value]:
        """The new values that maps compute for whole tensors, if there are many, as in an optimiser's step."""
        values = set(self.updates.values())
        found = {node.output for node in self.nodes if isinstance(node, Map) and node.output in values}
        return found if len(found) >= MANY_UPDATES else set()

    def is_weight(self, value: Value) -> bool:
        """Whether it is a weight that no kernel writes."""
        return value in self.weights and value not in self.updates

    def view(self, value: Value) -> View:
        """A value as a template would see it, once layouts are chosen."""
        layout, owner = self.layouts[value], self.layouts[value].owner
        return View(owner, owner.stored, value.sizes, layout.strides, layout.offset, self.is_weight(owner))


def overwritten(node: Node | ExternCall) -> dict[Value, Value | None]:
    """The outputs that may take over another value's memory."""
    if isinstance(node, Scatter):
        return {node.output: node.base}
    return dict(node.mutations) if isinstance(node, TemplateCall) else {}
