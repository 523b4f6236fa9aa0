"""Our sizes as PyTorch's symbolic numbers.

A `torch.SymInt` leaves all work to its node, whose methods are those of `torch.fx.experimental.sym_node.SymNode`.
PyTorch's own nodes take ten times as long, and assume what they do not check. Ours give out a value only by a guard.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial, partialmethod
from typing import Any

import torch

from tilewright.ir.size import (
    Condition,
    Size,
    SymbolicSize,
    Truth,
    constant,
    equal,
    guard,
    maximum,
    minimum,
    negation,
    resolved,
    where,
)

aten = torch.ops.aten
_TAKE_RATIOS = frozenset((aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor))
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_EXACT = 2**50  # Ratios whose cross products are smaller round to different floats, unless they are equal.
_FINEST = 2**16  # A multiple of its reciprocal, such as 0.5 or 8.0, scales a size without pinning it.
_NEAR = 1024  # Positive numbers that differ by one part in this many keep their order, however often they are rounded.
_COMPARISONS: dict[str, Callable[[Size, Size], Truth]] = {
    "eq": equal,
    "ne": lambda a, b: negation(equal(a, b)),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


class _Prover:
    """What `statically_known_true` and `guard_or_false` ask of a node's environment."""

    def _maybe_evaluate_static(self, node: BoolNode) -> bool | None:
        return None if isinstance(truth := resolved(node.truth), Condition) else truth

    def evaluate_sym_node(self, node: Node, *_: object, **__: object) -> Any:
        return node.pinned()


class Node:
    """It is also its own `expr`, as far as PyTorch asks of one whether it has symbols."""

    shape_env, pytype = _Prover(), object
    is_Symbol, is_Boolean, args, free_symbols = False, False, (), frozenset[None]()

    def pinned(self, *_: object) -> Any:
        """The traced call's value, by a guard."""
        raise NotImplementedError

    def _pin(self, *_: object) -> Any:
        return self.pinned()

    int_ = guard_int = guard_float = guard_bool = require_hint = _pin
    expect_true = guard_size_oblivious = guard_or_false = guard_or_true = _pin
    hint = _hint = property(_pin)

    def bool_(self) -> bool:
        return bool(self.pinned())

    def _graph_repr(self) -> str:
        return repr(self.pinned())

    @property
    def expr(self) -> Node:
        return self

    @property
    def is_number(self) -> bool:
        return self.is_constant()

    def clone(self) -> Node:
        return self

    def is_int(self) -> bool:
        return self.pytype is int

    def is_float(self) -> bool:
        return self.pytype is float

    def is_bool(self) -> bool:
        return self.pytype is bool

    def is_constant(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def _wrap(self, value: Any) -> Node:
        return node_of(value)

    wrap_int = wrap_float = wrap_bool = _wrap

    def _on_values(self, function: Callable[..., Any], *others: Node) -> Node:
        return node_of(function(self.pinned(), *(each.pinned() for each in others)))

    def __getattr__(self, name: str) -> Callable[..., Node]:
        """What has no symbolic form is done on the values."""
        if name not in _ON_VALUES:
            raise AttributeError(name)
        return lambda *others: self._on_values(_ON_VALUES[name], *others)

    str = _graph_repr


_ON_VALUES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("mod", "pow", "lshift", "rshift")},
    **{f"bitwise_{name}": getattr(operator, f"__{name}__") for name in ("and", "or", "xor")},
    **{f"sym_{name}": getattr(math, name) for name in "sqrt cos cosh sin sinh tan tanh asin acos atan log2".split()},  # noqa: SIM905
    "float_pow": operator.pow,
}


class BoolNode(Node):
    pytype, _hint = bool, None

    def __init__(self, truth: Truth) -> None:
        self.truth = truth

    def pinned(self, *_: object) -> bool:
        self.truth = guard(self.truth)
        return self.truth

    def is_constant(self) -> bool:
        return isinstance(self.truth, bool)

    def statically_known_true(self, *_: object) -> bool:
        return resolved(self.truth) is True

    def sym_and(self, other: BoolNode) -> BoolNode:
        return BoolNode(self.truth & other.truth)

    def sym_or(self, other: BoolNode) -> BoolNode:
        return BoolNode(self.truth | other.truth)

    def sym_not(self) -> BoolNode:
        return BoolNode(negation(self.truth))

    def eq(self, other: Node) -> Node:
        return self._on_values(operator.eq, other)

    def sym_float(self) -> Node:
        return self._on_values(float)

    def sym_ite(self, then: Node, otherwise: Node) -> Node:
        return then if self.pinned() else otherwise


class IntNode(Node):
    """A size has one node, which remembers its arithmetic: PyTorch works out the same strides again and again."""

    pytype = int

    def __init__(self, size: Size) -> None:
        self.size = size
        self._known: dict[object, Any] = {}

    def pinned(self, *_: object) -> int:
        return constant(self.size)

    def maybe_as_int(self) -> int | None:
        return size if type(size := resolved(self.size)) is int else None

    def is_constant(self) -> bool:
        return type(resolved(self.size)) is int

    def _with(self, function: Callable[[Any, Any], Any], other: IntNode) -> Any:
        known = other._known if type(self.size) is int else self._known
        if (found := known.get(key := (function, self.size, other.size))) is None:
            found = known[key] = node_of(function(resolved(self.size), resolved(other.size)))
        return found

    add, sub, mul = (
        partialmethod(_with, operator.add),
        partialmethod(_with, operator.sub),
        partialmethod(_with, operator.mul),
    )
    floordiv = int_floordiv = partialmethod(_with, operator.floordiv)
    mod, sym_min, sym_max = (
        partialmethod(_with, operator.mod),
        partialmethod(_with, minimum),
        partialmethod(_with, maximum),
    )
    eq, ne, lt, le, gt, ge = map(partialmethod, [_with] * 6, _COMPARISONS.values())

    def neg(self) -> Node:
        return node_of(-self.size)

    def abs(self) -> Node:
        return node_of(maximum(self.size, -self.size))

    pos = floor = ceil = trunc = sym_int = Node.clone

    def pow_by_natural(self, other: IntNode) -> Node:
        exponent = other.pinned()
        return node_of(math.prod([self.size] * exponent) if exponent <= 4 else self.pinned() ** exponent)

    def sym_float(self) -> FloatNode:
        return FloatNode.ratio(self.size, 1) or FloatNode(float(self.pinned()))

    def int_truediv(self, other: IntNode) -> Node:
        return FloatNode.ratio(self.size, other.size) or self._on_values(operator.truediv, other)

    truediv = int_truediv

    def sym_sum(self, terms: Iterable[IntNode]) -> Node:
        return node_of(sum(each.size for each in terms))


class FloatNode(Node):
    """A plain `value`, or else the float that is nearest to `numerator / denominator`, which is not zero.

    It is only near that if it has been rounded twice, and then it has a way to `compute` it. A question is answered
    symbolically only where Python's floats are sure to give that answer too.
    """

    pytype = float

    def __init__(
        self, value: float | None, numerator: Size = 0, denominator: Size = 1, compute: Callable[[], Node] | None = None
    ) -> None:
        self.value, self.numerator, self.denominator, self.compute = value, numerator, denominator, compute

    @staticmethod
    def ratio(numerator: Size, denominator: Size) -> FloatNode | None:
        numerator, denominator = resolved(numerator), resolved(denominator)
        if isinstance(numerator, int) and isinstance(denominator, int):
            return FloatNode(numerator / denominator)
        if 0 < denominator < _EXACT and numerator and -_EXACT < numerator < _EXACT:
            return FloatNode(None, numerator, denominator)
        return None

    def pinned(self, *_: object) -> Any:
        if self.compute is not None:
            return self.compute().pinned()
        return constant(self.numerator) / constant(self.denominator) if self.value is None else self.value

    def bool_(self) -> bool:
        return self.value is None or bool(self.value)

    @property
    def _is_exact(self) -> bool:
        return self.compute is None and isinstance(self.denominator, int) and self.denominator.bit_count() == 1

    def _fractions(self, other: FloatNode) -> tuple[Size, ...]:
        """Both numerators and denominators. Nothing if both are plain, or one is a plain float such as 0.1."""
        found: list[Size] = []
        for each in (self, other):
            if each.value is None:
                found += each.numerator, each.denominator
            elif abs(each.value) < _EXACT and (each.value * _FINEST).is_integer():
                found += each.value.as_integer_ratio()
        return tuple(found) if len(found) == 4 and None in (self.value, other.value) else ()

    def _with(self, function: Callable[..., Any], rule: Callable[..., tuple[Size, Size]], other: FloatNode) -> Node:
        on_values, parts = partial(self._on_values, function, other), self._fractions(other)
        if parts and self._is_exact and other._is_exact:
            return FloatNode.ratio(*rule(*parts)) or on_values()
        if parts and function in (min, max) and self.compute is other.compute is None:  # Rounding keeps the order.
            return FloatNode.ratio(*rule(*parts)) or on_values()
        if parts and function in (operator.mul, operator.truediv) and parts[0] > 0 and parts[2] > 0:
            return FloatNode(None, *rule(*parts), compute=on_values)
        return on_values()

    add = partialmethod(_with, operator.add, lambda a, b, c, d: (a * d + c * b, b * d))
    sub = partialmethod(_with, operator.sub, lambda a, b, c, d: (a * d - c * b, b * d))
    mul = partialmethod(_with, operator.mul, lambda a, b, c, d: (a * c, b * d))
    truediv = float_truediv = partialmethod(_with, operator.truediv, lambda a, b, c, d: (a * d, b * c))
    sym_min = partialmethod(_with, min, lambda a, b, c, d: (minimum(a * d, c * b), b * d))
    sym_max = partialmethod(_with, max, lambda a, b, c, d: (maximum(a * d, c * b), b * d))

    def _compared(self, name: str, other: FloatNode) -> Node:
        if parts := self._fractions(other):
            left, right = parts[0] * parts[3], parts[2] * parts[1]
            if self.compute is other.compute is None:
                if -_EXACT < left < _EXACT and -_EXACT < right < _EXACT:
                    return BoolNode(_COMPARISONS[name](left, right))
            elif (is_less := bool(left * (_NEAR + 1) < right * _NEAR)) or left * _NEAR > right * (_NEAR + 1):
                return BoolNode(getattr(operator, name)(not is_less, is_less))
        return self._on_values(getattr(operator, name), other)

    eq, ne, lt, le, gt, ge = map(partialmethod, [_compared] * 6, _COMPARISONS)

    def _whole(self, function: Callable[[float], Any], rule: Callable[[Size, Size], Any]) -> Node:
        is_ratio = self.value is None and self.compute is None
        return node_of(rule(self.numerator, self.denominator)) if is_ratio else self._on_values(function)

    floor = partialmethod(_whole, math.floor, operator.floordiv)
    ceil = partialmethod(_whole, math.ceil, lambda a, b: (a + b - 1) // b)
    trunc = sym_int = partialmethod(_whole, math.trunc, lambda a, b: a // b if a >= 0 else -(-a // b))
    is_integer = partialmethod(_whole, float.is_integer, lambda a, b: equal(a % b, 0))

    def round(self, digits: int | None = None) -> Node:
        def to_even(a: Size, b: Size) -> Size:
            nearest = (2 * a + b) // (2 * b)
            return where(equal((2 * a + b) % (4 * b), 2 * b), nearest - 1, nearest)

        return self._whole(round, to_even) if digits is None else node_of(round(self.pinned(), digits))

    def neg(self) -> Node:
        negated: Node = self.mul(FloatNode(-1.0))
        return negated

    def abs(self) -> Node:
        return self._on_values(abs) if self.value is not None else self if self.numerator > 0 else self.neg()

    pos = sym_float = Node.clone


def node_of(value: Size | Truth | float) -> Node:
    if isinstance(value, SymbolicSize):
        found: Node = vars(value).get("node") or vars(value).setdefault("node", IntNode(value))
        return found
    if isinstance(value, bool | Condition):
        return BoolNode(value)
    return IntNode(value) if isinstance(value, int) else FloatNode(value)


def sym_int(size: Size) -> Any:
    """The size as PyTorch takes it."""
    return size if type(size := resolved(size)) is int else torch.SymInt(node_of(size))


def size_of(number: Any) -> Size:
    """The size that an int or a `SymInt` stands for."""
    return number if type(number) is int else resolved(number.node.size)


def sizes_of(numbers: Sequence[Any]) -> tuple[Size, ...]:
    return tuple([each if type(each) is int else resolved(each.node.size) for each in numbers])


def scaled(size: Size, factor: float) -> Size:
    """`int(size * factor)`."""
    return size_of(torch.sym_int(sym_int(size) * float(factor)))


def with_ratio_as_tensor(operation: Any, args: Any, mode: Any) -> Any:
    """A ratio of sizes that scales or shifts a tensor is not pinned, but computed by operators under `mode`."""
    if len(args) < 2 or not isinstance(args[1], torch.SymFloat) or operation not in _TAKE_RATIOS:
        return args
    x, node = args[0], args[1].node
    if node.value is not None or node.compute is not None or not isinstance(x, torch.Tensor):
        return args
    dtype = x.dtype.to_real() if x.is_floating_point() or x.is_complex() else torch.get_default_dtype()
    if dtype.itemsize < 4:
        return args
    with mode:
        numerator = aten.full.default((), sym_int(node.numerator), dtype=dtype, device=x.device)
        return x, aten.div.Tensor(numerator, sym_int(node.denominator)), *args[2:]


def mapped(function: Callable[[Any], Any], arguments: Any) -> Any:
    """An operator's arguments, with `function` of each one and of each item of a list."""
    return torch.fx.node.map_aggregate(arguments, function)


def recorded(argument: Any) -> Any:
    """An operator's argument as a trace holds it: a size stays symbolic, and any other number is pinned."""
    if not isinstance(argument, SYMBOLIC):
        return argument
    return size_of(argument) if isinstance(argument, torch.SymInt) else argument.node.pinned()


def replayed(argument: Any) -> Any:
    return sym_int(argument) if isinstance(argument, SymbolicSize) else argument
