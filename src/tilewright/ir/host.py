"""Expressions that the host evaluates before a launch: grids, tensor map extents and run-time sizes.

Their variables are known by name, and all their integers are int64, which no size overflows. So one means the same
in any process, and can be stored as JSON, evaluated, or printed as Python or C.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

from tilewright.ir.dtypes import FLOAT64, INT64, DType
from tilewright.ir.expr import (
    PYTHON_OPERATORS,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Select,
    Var,
    binary,
    call,
    cast,
    const,
    select,
)
from tilewright.ir.printer import python_text

Tree: TypeAlias = Any  # A number, a variable's name, or a list of an operator and its operands.
_UNARY: dict[str, Callable[[Any], Any]] = {"neg": lambda x: -x, "not": lambda x: not x, "abs": abs}


@cache
def _symbol(name: str, dtype: DType) -> Var:
    return Var(name, dtype)


def symbol(name: str) -> Var:
    """The one integer variable of this name."""
    return _symbol(name, INT64)


def argument(position: int) -> Var:
    """Stands for the value of a kernel's integer argument."""
    return symbol(f"a{position}")


def renamed(expr: Expr, names: Mapping[Var, str]) -> Expr:
    """Any arithmetic on the variables in `names`, as a host expression."""
    return from_tree(to_tree(expr, names.__getitem__))


def substituted(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """Its value if the variables' are numbers, and otherwise a host expression over those of their expressions."""
    if isinstance(expr, Var):
        return values[expr]
    if not any(isinstance(values[var], Expr) for var in expr.variables):
        return evaluate(expr, values)
    return from_tree(to_tree(expr, values.__getitem__))


def to_tree(expr: Expr, name: Callable[[Var], Tree] = lambda var: var.name) -> Tree:
    match expr:
        case Const(value):
            return value
        case Var():
            return name(expr) if expr.dtype.is_integer else ["variable", name(expr), str(expr.dtype)]
        case Cast(value) if value.dtype.is_integer and expr.dtype.is_integer:
            return to_tree(value, name)
    return node_tree(expr, [to_tree(operand, name) for operand in expr.operands])


def node_tree(expr: Expr, parts: Sequence[Tree]) -> Tree:
    """An operation, with `parts` for its operands."""
    match expr:
        case Cast():
            return ["cast", parts[0], str(INT64 if expr.dtype.is_integer else expr.dtype)]
        case Select():
            return ["select", *parts]
        case Binary(op):
            return [op, *parts]
        case Call(function) if function in _UNARY:
            return [function, *parts]
    raise LookupError(expr)


def from_tree(tree: Tree) -> Expr:
    match tree:
        case Expr():
            return tree
        case bool():
            return const(tree)
        case int():  # A guard's bound may exceed int64, and must not wrap.
            return Const(tree, INT64)
        case float():
            return const(tree, FLOAT64)
        case str():
            return symbol(tree)
        case ["variable", name, dtype]:
            return _symbol(name, DType(dtype))
        case ["cast", value, dtype]:
            return cast(from_tree(value), DType(dtype))
        case ["select", *operands]:
            return select(*map(from_tree, operands))
        case [function, operand]:
            return call(function, from_tree(operand))
    op, a, b = tree
    return binary(op, from_tree(a), from_tree(b))


def evaluate(expr: Expr, values: Mapping[Any, Any]) -> Any:
    """What `text(expr)` gives: nothing wraps. `values` has each variable, or else its name."""
    match expr:
        case Const(value):
            return value
        case Var(name):
            return values[expr if expr in values else name]
        case Binary("and", a, b):
            return evaluate(a, values) and evaluate(b, values)
        case Binary("or", a, b):
            return evaluate(a, values) or evaluate(b, values)
        case Binary(op, a, b):
            return PYTHON_OPERATORS[op](evaluate(a, values), evaluate(b, values))
        case Cast(inner):
            return int(evaluate(inner, values)) if expr.dtype.is_integer else evaluate(inner, values)
        case Select(condition, then, otherwise):
            return evaluate(then if evaluate(condition, values) else otherwise, values)
        case Call(function, (operand,)) if function in _UNARY:
            return _UNARY[function](evaluate(operand, values))
    raise LookupError(expr)


def text(expr: Expr) -> str:
    """As Python."""
    return python_text(expr, {var: var.name for var in expr.variables})
