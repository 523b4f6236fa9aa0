"""The numbers that the traced code gets for symbolic sizes. Each does just what its int or float would.

PyTorch's own differ from those in many ways: they are no instances of `int`, have no hash, and compare to no `bool`.
"""

import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from types import GeneratorType
from typing import Any, ClassVar

import numpy as np
import torch

from tilewright.graph.frontend.symbols import SYMBOLIC, FloatNode, IntNode, Node, node_of
from tilewright.guards import ExpectedError, NeedsConstants, paused
from tilewright.ir.size import resolved
from tilewright.torch_private import FakeTensor, pytree

_BY_NODE = {"add", "sub", "mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")


class _Likeness(type):
    """Makes `type(n) == int` hold, and with it `type(n) in (int, float)` and `table[type(n)]`."""

    plain: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.plain

    def __hash__(cls) -> int:
        return hash(cls.plain)

    def __getattribute__(cls, name: str) -> Any:
        return getattr(cls.plain, name) if name in ("__name__", "__qualname__") else super().__getattribute__(name)

    def __repr__(cls) -> str:
        return repr(cls.plain)

    def __call__(cls, *args: Any) -> Any:
        """Code that converts to a number's class has often asked `issubclass` first, and been misled."""
        raise NeedsConstants("it calls a size's class")


class Number(metaclass=_Likeness):
    plain: ClassVar[type] = object
    node: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.plain

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.plain, name):
            raise AttributeError(f"{self.plain.__name__!r} object has no attribute {name!r}")
        return getattr(pinned(self), name)

    def __hash__(self) -> int:
        # einops keeps its recipes by shape. It takes a size with no hash for a symbol, and then keeps none.
        if sys._getframe(1).f_globals.get("__name__") == "einops.einops":
            raise ExpectedError("a symbolic size has no hash")
        return hash(pinned(self))

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __int__(self) -> int:
        return int(pinned(math.trunc(self)))

    def __float__(self) -> float:
        return float(pinned(self))

    def __repr__(self) -> str:
        return repr(pinned(self))

    def __format__(self, spec: str) -> str:
        return format(pinned(self), spec)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.plain, (pinned(self),)

    def __deepcopy__(self, memo: object = None) -> "Number":
        return self

    __copy__ = __deepcopy__

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.array(pinned(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map(pinned, (args, kwargs))
        return function(*args, **kwargs)


class Int(Number, torch.SymInt):
    plain = int

    def __index__(self) -> int:
        return pinned(self)  # type: ignore[no-any-return]

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(pinned(self), digits)

    def __invert__(self) -> Any:
        return -1 - self


class Float(Number, torch.SymFloat):
    plain = float

    def __round__(self, digits: int | None = None) -> Any:
        return _given(paused(self.node.round, pinned(digits)))

    def is_integer(self) -> bool:
        return _given(paused(self.node.is_integer))  # type: ignore[no-any-return]


def pinned(value: Any) -> Any:
    return paused(value.node.pinned) if isinstance(value, SYMBOLIC) else value


def _given(node: Node) -> Any:
    """A size has one object, so that a guard can see that an attribute still holds it."""
    if isinstance(node, IntNode):
        if isinstance(size := resolved(node.size), int):
            return size
        node = node_of(size)
    elif not (isinstance(node, FloatNode) and node.value is None):
        return node.pinned()
    if "given" not in vars(node):
        number = vars(node)["given"] = object.__new__(Int if isinstance(node, IntNode) else Float)
        number.node = node
    return vars(node)["given"]


def for_python(value: Any) -> Any:
    """What one of PyTorch's functions has returned, with these numbers for its own."""
    if isinstance(value, SYMBOLIC):
        return _given(value.node)
    if type(value) in (torch.Size, tuple, list) and any(isinstance(each, SYMBOLIC) for each in value):
        return type(value)(map(for_python, value))
    return value


def _binary(name: str, a: Any, b: Any) -> Any:
    x, y = (each.node if isinstance(each, SYMBOLIC) else node_of(each + 0) for each in (a, b))
    if name in _BY_NODE:
        x, y = (x, y) if type(x) is type(y) else (x.sym_float(), y.sym_float())
        return _given(getattr(x, name)(y))
    if isinstance(x, IntNode) and isinstance(y, IntNode):
        if name in ("floordiv", "mod"):
            return _given(getattr(x, name)(y))
        if name == "pow" and y.pinned() >= 0:
            return _given(x.pow_by_natural(y))
        if name in ("lshift", "rshift") and 0 <= y.pinned() < 32:
            return _binary("mul" if name == "lshift" else "floordiv", a, 1 << y.pinned())
        if name == "and" and type(b) is int and 0 <= b < 2**32 and b & (b + 1) == 0:
            return _binary("mod", a, b + 1)
    return getattr(operator, f"__{name}__")(x.pinned(), y.pinned())


def _operator(name: str, *, is_reflected: bool) -> Callable[..., Any]:
    def method(self: Number, other: Any, *modulus: Any) -> Any:
        a, b = (other, self) if is_reflected else (self, other)
        if modulus:
            return pow(pinned(a), pinned(b), pinned(*modulus))
        if isinstance(other, SYMBOLIC) or type(other) in (bool, float) or (type(other) is int and abs(other) < 2**40):
            return paused(_binary, name, a, b)
        if name in _COMPARISONS and type(other) is int and isinstance(self, Int):
            return paused(_binary, name, a, b)
        if isinstance(other, numbers.Number):
            return getattr(operator, f"__{name}__")(pinned(a), pinned(b))
        return NotImplemented

    return method


def _unary(name: str) -> Callable[..., Any]:
    return lambda self: _given(paused(getattr(self.node, name)))


def _of_nodes(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """`min` or `max` of ints, or of floats."""
    nodes = (each.node if isinstance(each, SYMBOLIC) else node_of(each) for each in values)
    return _given(reduce(lambda a, b: getattr(a, f"sym_{function.__name__}")(b), nodes))


def _sym_extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        is_float = isinstance(self, float) or isinstance(other, float | torch.SymFloat)
        return paused(_of_nodes, function, [torch.sym_float(x) if is_float else x for x in (self, other)])

    return method


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is GeneratorType and not kwargs:
            args = (list(args[0]),)
        values = args[0] if len(args) == 1 else args
        has_sizes = type(values) in (tuple, list, torch.Size) and any(isinstance(each, Number) for each in values)
        if has_sizes and not kwargs and {each.__class__ for each in values} in ({int}, {float}):
            return paused(_of_nodes, function, values)
        return function(*args, **kwargs)

    return stand_in


def _length(value: Any, /) -> Any:
    return value.shape[0] if type(value) is FakeTensor and value.dim() else len(value)


class _Conversion:
    """Stands for `int` or `float` where it is called, or is given to `isinstance`."""

    def __init__(self, plain: type, symbolically: Callable[[Any], Any]) -> None:
        self._plain, self._symbolically = plain, symbolically

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_size = len(args) == 1 and not kwargs and isinstance(args[0], Number)
        return self._symbolically(args[0]) if is_size else self._plain(*args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._plain)

    def __or__(self, other: Any) -> Any:
        return self._plain | getattr(other, "_plain", other)

    __ror__ = __or__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)


STAND_INS: dict[str, Callable[..., Any]] = {
    "len": _length,
    "min": _extreme(min),
    "max": _extreme(max),
    "int": _Conversion(int, math.trunc),
    "float": _Conversion(float, operator.methodcaller("__sym_float__")),
}
"""For the builtins, which would pin a size, or ask which of two is larger."""

for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(Number, f"__{_name}__", _operator(_name, is_reflected=False))
for _name in _ARITHMETIC:
    setattr(Number, f"__r{_name}__", _operator(_name, is_reflected=True))
for _name in ("neg", "pos", "abs", "floor", "ceil", "trunc", "sym_float"):
    setattr(Number, f"__{_name}__", _unary(_name))
for _function in (min, max):
    setattr(Number, f"__sym_{_function.__name__}__", _sym_extreme(_function))
