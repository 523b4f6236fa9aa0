"""What the operators build the graph with. It composes views at once, and never defines the same value twice."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise, zip_longest
from operator import mul
from typing import Any, TypeAlias

import torch

from tilewright.graph.ir import indexing
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import (
    Check,
    ExternCall,
    Graph,
    Joined,
    Map,
    Node,
    Pairs,
    Reduce,
    Scatter,
    TemplateCall,
    Value,
    is_supported,
    position_type,
    source_of,
    stored_type,
    types_of,
    working_type,
)
from tilewright.ir.dtypes import BOOL, INT32, DType
from tilewright.ir.expr import TRUE, ZERO, Cast, Expr, Load, Var, as_expr, binary, cast, const
from tilewright.ir.simplify import simplify
from tilewright.ir.size import Size, product
from tilewright.ir.visit import rewriter, subexpressions
from tilewright.kernels.core.combiners import COMBINERS, CombinerName
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.template import LayoutConstraint, Template

Operand: TypeAlias = Value | bool | Size | float
LARGEST_CLOSED_FORM = 48
DEEPEST_PROOF = 3  # How many maps are looked into, to see whether a check must pass.


class Unsupported(Exception):
    """An operator declines its arguments. The message says why."""


class Invalid(Unsupported):
    """PyTorch's kernel rejects these arguments, though its trace did not. It is left to raise its own error."""


def converted(expr: Expr, dtype: DType) -> Expr:
    """As in PyTorch, a float becomes a narrow integer by way of a wide one, and so wraps."""
    if dtype == BOOL and expr.dtype != BOOL:
        return binary("!=", expr, const(0, expr.dtype))
    return cast(cast(expr, INT32) if expr.dtype.is_float and dtype.is_integer and dtype.bits < 32 else expr, dtype)


def rounded(expr: Expr, dtype: torch.dtype) -> Expr:
    """`expr` as a tensor of `dtype` would hold it, in the working type."""
    return cast(converted(expr, stored_type(dtype)), working_type(dtype))


def is_view(body: Expr) -> bool:
    return isinstance(body, Load) and not any(index.buffers for index in body.indices)


def _is_free(body: Expr) -> bool:
    """Whether an element costs nothing to find again: it is a view, even if rounded as it is stored, or a little
    arithmetic on its index."""
    match body:
        case Cast(Cast(Load() as load)) if body is rounded(load, source_of(load).stored):
            body = load
    is_closed = not body.buffers and sum(1 for _ in subexpressions(body)) <= LARGEST_CLOSED_FORM
    return (is_view(body) or is_closed) and indexing.is_compact(body)


class Builder:
    """`name` is that of the operator being imported, which the values that it defines go by in reports."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.graph, self.name = Graph(), ""
        self.definitions: dict[Value, Node] = {}
        self._free: dict[Value, Expr] = {}
        self._known: dict[Hashable, Value] = {}

    def define(self, kind: Callable[..., Node], sizes: Sequence[Size], dtype: torch.dtype, *fields: Hashable) -> Value:
        key = (kind, tuple(sizes), dtype, fields)
        if key not in self._known:
            value = self._known[key] = Value.new(self.name, sizes, dtype)
            self.definitions[value] = kind(value, *fields)
            self.graph.nodes.append(self.definitions[value])
        return self._known[key]

    def add(self, node: Node | ExternCall) -> None:
        """Takes over a node of another graph, for a pass that goes on building from it."""
        self.graph.nodes.append(node)
        if isinstance(node, Node):
            self.definitions.update(dict.fromkeys(node.outputs, node))
        if isinstance(node, TemplateCall):
            self._known[node.template, node.operands] = node.output
        elif isinstance(node, Map) and node.constraint not in ("copy", "saved"):
            fields = (node.body,) if node.constraint is None else (node.body, node.constraint)
            self._known.setdefault((Map, node.output.sizes, node.output.stored, fields), node.output)
            if node.constraint is None and _is_free(node.body):
                self._free[node.output] = node.body

    # ---- Elements ----

    def read(self, value: Value, index: Sequence[Expr]) -> Expr:
        index = tuple(ZERO if size == 1 else simplify(i) for i, size in zip(index, value.sizes, strict=True))
        return indexing.at(self._free[value], value.sizes, index) if value in self._free else Load(value, index)

    def element(self, operand: Operand, index: Sequence[Expr], dtype: DType | None = None) -> Expr:
        """The element of a tensor or a number that is broadcast to `index`."""
        if not isinstance(operand, Value):
            return as_expr(operand) if dtype is None else cast(operand, dtype)
        found = self.read(operand, index[len(index) - len(operand.sizes) :])
        return found if dtype is None else converted(found, dtype)

    def exact(self, value: Value, index: Sequence[Expr]) -> Expr:
        """An element as PyTorch would hold it. A fused value skips its rounding, and so an overflow, even if it has
        been widened since. A function with jumps would magnify that."""
        found = self.read(value, index[len(index) - len(value.sizes) :])
        if isinstance(found, Load) and source_of(found).stored != value.stored:
            found = rounded(found, source_of(found).stored)
        return rounded(found, value.stored)

    def opened(self, expr: Expr) -> Expr:
        """`expr`, or the expression behind it if it is an element of a map."""
        if isinstance(expr, Load) and isinstance(expr.buffer, Value):
            node = self.definitions.get(expr.buffer)
            if isinstance(node, Map):
                return indexing.at(node.body, node.output.sizes, expr.indices)
        return expr

    # ---- Nodes ----

    def map(self, sizes: Sequence[Size], dtype: torch.dtype, element: Callable[[Index], Expr]) -> Value:
        sizes, index = tuple(sizes), axes(sizes)
        body = const(0, working_type(dtype)) if 0 in sizes else simplify(converted(element(index), working_type(dtype)))
        used = tuple(size if i in body.variables else 1 for i, size in zip(index, sizes, strict=True))
        if not _is_free(body) and used != sizes:
            body = self.read(self.define(Map, used, dtype, body), index)
        value = self.define(Map, sizes, dtype, body)
        if _is_free(body):
            self._free[value] = body
        return value

    def reduce(
        self,
        combiner: CombinerName,
        sizes: Sequence[Size],
        extents: Sequence[Size],
        term: Callable[[Index, Index], Expr],
        field: int = 0,
    ) -> Value:
        """Combines `term(index, position)` over the positions of `extents`, and gives a field of the state.

        That has the term's type, unless it is an index, which counts the positions in row-major order.
        """
        if 0 in extents and combiner not in ("sum", "prod", "welford", "max", "min"):
            raise Unsupported("it reduces over no elements")
        index = axes((*sizes, *extents))
        body = simplify(term(index[: len(sizes)], index[len(sizes) :]))
        dtype = DType(COMBINERS[combiner].dtypes(body.dtype, position_type(extents))[field])
        if 0 in extents:  # A row's max is then read nowhere, or is that of `any`. Its min is that of `all`.
            return self.map(sizes, dtype.as_torch(), lambda _: const(combiner in ("min", "prod"), dtype))
        if product(extents) == 1:
            terms = (body, ZERO) if COMBINERS[combiner].is_indexed else (body,)
            only = COMBINERS[combiner].start(*terms)[field]
            return self.map(sizes, dtype.as_torch(), lambda _: only if isinstance(only, Expr) else const(only, dtype))
        return self.define(Reduce, sizes, dtype.as_torch(), body, combiner, tuple(extents), field)

    def scatter(self, base: Value, source: Value, place: Callable[[Index], Sequence[Expr]]) -> Value:
        """`base`, with each element of `source` written to `place(its index)`."""
        index = axes(source.sizes)
        if not source.elements:
            return base
        body, where = self.element(source, index, base.dtype), tuple(map(simplify, place(index)))
        return self.define(Scatter, base.sizes, base.stored, body, self.operand(base, "whole"), where, source.sizes)

    def call(self, template: Template[Any], *operands: Value) -> tuple[Value, ...]:
        """The template's results, and then the new contents of each operand that it mutates."""
        needs = template.operands(types_of(operands))
        stored = tuple(self.operand(value, each.constraint) for value, each in zip(operands, needs, strict=True))
        if (key := (template, stored)) not in self._known:
            node = TemplateCall.new(self.name, template, stored)
            self._known[key] = node.output
            self.definitions.update(dict.fromkeys(node.outputs, node))
            self.graph.nodes.append(node)
        return self.definitions[self._known[key]].outputs

    def check(self, sizes: Sequence[Size], condition: Callable[[Index], Expr], message: str) -> None:
        """Makes a call fail unless `condition` holds at every index, whichever of those elements are ever used."""
        index = axes(sizes)
        if 0 not in sizes and not self.proves(body := simplify(condition(index))):
            used = [size if i in body.variables else 1 for i, size in zip(index, sizes, strict=True)]
            self.define(Check, used, torch.bool, body, message)

    def proves(self, condition: Expr) -> bool:
        """Whether it holds for any data, as a test of the range of a remainder does."""
        for _ in range(DEEPEST_PROOF):
            condition = simplify(rewriter(self.opened)(condition))
        return condition is TRUE

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes back the nodes of a lowering that declines, since checks and effects would outlive their readers."""
        nodes, known = len(self.graph.nodes), len(self._known)
        try:
            yield
        except Unsupported:
            del self.graph.nodes[nodes:]
            while len(self._known) > known:
                self._known.popitem()
            raise

    def operand(self, value: Value, constraint: LayoutConstraint) -> Value:
        """`value` for a node that needs it in memory."""
        body = self.read(value, axes(value.sizes)) if value.elements else const(0, value.dtype)
        return self.define(Map, value.sizes, value.stored, body, constraint)

    def copy(self, value: Value, strides: tuple[Size, ...]) -> Value:
        """`value` in memory of its own. Two copies that are equal are still two tensors."""
        copy = Value.new(value.name, value.sizes, value.stored)
        self.graph.strides[copy] = strides
        if is_supported(value.stored):
            self.definitions[copy] = Map(copy, self.read(value, axes(value.sizes)), "copy")
            self.graph.nodes.append(self.definitions[copy])
        elif value.stored.is_complex:
            self._store_pairs(copy, self.pairs_of(value))
        else:
            self.graph.nodes.append(ExternCall("copy", lambda tensor: [tensor], (value,), (copy,)))
        return copy

    def saved(self, value: Value) -> Value:
        """`value` as a result whose strides are left open."""
        saved = Value.new(value.name, value.sizes, value.stored)
        body = self.read(value, axes(value.sizes)) if value.elements else const(0, value.dtype)
        self.graph.nodes.append(Map(saved, body, "saved"))
        return saved

    def join(self, parts: Sequence[Value], axis: int) -> Value:
        """A concatenation in memory, into which each part is written by a kernel of its own."""
        *starts, end = accumulate((part.sizes[axis] for part in parts), initial=0)
        whole = Value.new(self.name, replaced(parts[0].sizes, axis, end), parts[0].stored)
        strides = self.graph.strides[whole] = indexing.dense_strides(whole.sizes)
        offsets = {self.copy(part, strides): start * strides[axis] for part, start in zip(parts, starts, strict=True)}
        self.definitions[whole] = Joined(whole, offsets)
        self.graph.nodes.append(self.definitions[whole])
        return whole

    # ---- Complex values ----

    def pairs_of(self, value: Value) -> Value:
        """As `torch.view_as_real`. Only a complex value that PyTorch or the caller needs ever exists in memory."""
        if isinstance(node := self.definitions.get(value), Joined):
            [stored] = node.parts
            return self.map(stored.sizes, stored.stored, lambda index: self.opened(Load(stored, tuple(index))))
        pairs = self.define(Pairs, (*value.sizes, 2), value.stored.to_real(), value)
        self.graph.strides[pairs] = self._strides_of_pairs(value)
        return pairs

    def complex_of(self, pairs: Value) -> Value:
        """As `torch.view_as_complex`."""
        value = Value.new(self.name, pairs.sizes[:-1], pairs.stored.to_complex())
        self._store_pairs(value, pairs)
        return value

    def _strides_of_pairs(self, value: Value) -> tuple[Size, ...]:
        return *(2 * stride for stride in self.graph.strides.setdefault(value, indexing.dense_strides(value.sizes))), 1

    def _store_pairs(self, value: Value, pairs: Value) -> None:
        stored = self.copy(pairs, self._strides_of_pairs(value))
        self.definitions[value] = Joined(value, {stored: 0})
        self.graph.nodes.append(self.definitions[value])

    # ---- Views ----

    def reshape(self, value: Value, sizes: Sequence[Size]) -> Value:
        if tuple(sizes) == value.sizes:
            return value

        def source(index: Index) -> Iterator[Expr]:
            for new, old in _matching_runs(sizes, value.sizes):
                yield from indexing.unflatten(indexing.offset(index[new], sizes[new]), value.sizes[old])

        return self.view(value, sizes, lambda index: list(source(index)))

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        back = sorted(range(len(order)), key=lambda axis: order[axis])
        return self.view(value, [value.sizes[axis] for axis in order], lambda index: [index[axis] for axis in back])

    def transposed(self, value: Value) -> Value:
        rank = len(value.sizes)
        return self.permute(value, (*range(rank - 2), rank - 1, rank - 2))

    def expand(self, value: Value, sizes: Sequence[Size]) -> Value:
        return self.map(sizes, value.stored, lambda index: self.element(value, index))

    def view(self, value: Value, sizes: Sequence[Size], source: Callable[[Index], Sequence[Expr]]) -> Value:
        return self.map(sizes, value.stored, lambda index: self.read(value, source(index)))

    def distinct(self, value: Value) -> Value:
        """`value` without its repeats: the axes along which it is broadcast have size 1."""
        index = axes(value.sizes)
        used: frozenset[Var] = self.read(value, index).variables
        return self.view(value, [size if i in used else 1 for i, size in zip(index, value.sizes, strict=True)], tuple)


def _matching_runs(a: Sequence[Size], b: Sequence[Size]) -> Iterator[tuple[slice, slice]]:
    """Cuts two shapes into runs of axes with equal numbers of elements. A reshape mixes only the axes of one run."""
    in_a, in_b = ({size: k for k, size in enumerate(accumulate(each, mul, initial=1))} for each in (a, b))
    cuts = [(0, 0), *((k, in_b[size]) for size, k in in_a.items() if size in in_b), (len(a), len(b))]
    return ((slice(i, k), slice(j, m)) for (i, j), (k, m) in pairwise(cuts))


def broadcast(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    """For shapes that PyTorch has found to fit."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    axis %= len(items)
    return (*items[:axis], item, *items[axis + 1 :])
