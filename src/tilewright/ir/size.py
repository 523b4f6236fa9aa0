"""Sizes: integers, or polynomials over the extents of a call's inputs that are known only at launch.

A symbolic size has no `__index__`, so specialising on one by accident raises. Code that compiles may:

- do arithmetic on sizes. Two are `==` only if they are the same polynomial;
- compare them. That gives a `bool` if the answer holds for every value, and otherwise a `Condition`. `proves` takes
  that for no. `guard`, and so `if`, answers for the traced call, and the plan then serves only calls that agree;
- read `hint(size)` in a heuristic, where any answer gives a correct kernel;
- ask for `constant(size)`, where a kernel is built for one value, such as a head's width.

Nothing else tells of the traced call. So every call that a plan serves would have made that very plan.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce, wraps
from operator import add, mul
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from tilewright.ir import host, polynomial
from tilewright.ir.dtypes import INT32, INT64, DType
from tilewright.ir.expr import Const, Expr, Extent, Symbolic, binary, call, select
from tilewright.ir.memo import memoised
from tilewright.ir.polynomial import Polynomial

Operation: TypeAlias = Literal["symbol", "//", "min", "max", "where", "lookup"]
Number = TypeVar("Number")
Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(eq=False)
class Atom:
    """A symbol, whose one operand is its name, or an operation that is no polynomial of its operands."""

    operation: Operation
    operands: tuple[Any, ...]
    example: int

    @memoised
    def host_expr(self) -> Expr:
        match self.operation, self.operands:
            case "symbol", (name,):
                return host.symbol(name)
            case "where", (condition, a, b):
                return select(condition.host_expr, _wide(a), _wide(b))
            case "lookup", (key, limits, values):
                return _bisection(_wide(key), limits, values)
        return binary(self.operation, *map(_wide, self.operands))  # type: ignore[arg-type]

    def __str__(self) -> str:
        if self.operation == "//":
            return "({} // {})".format(*(f"({x})" if " " in str(x) else x for x in self.operands))
        return self.operands[0] if self.operation == "symbol" else f"{self.operation}{self.operands}"


class Environment(Protocol):
    """See `shape_env.ShapeEnv`."""

    atoms: list[Atom]
    is_wide: bool

    def size(self, terms: Polynomial) -> Size: ...
    def atom(self, operation: Operation, operands: tuple[Any, ...], example: int) -> Size: ...
    def resolved(self, size: SymbolicSize) -> Size: ...
    def least(self, size: SymbolicSize) -> float: ...
    def nominal(self, size: SymbolicSize) -> int: ...
    def is_nonnegative(self, size: SymbolicSize) -> bool: ...
    def is_nonzero(self, size: SymbolicSize) -> bool: ...
    def assume(self, relation: Literal[">=", "=="], size: SymbolicSize) -> bool: ...
    def pin(self, size: SymbolicSize) -> int: ...


def _remembered(method: Method) -> Method:
    """For an operator of a size. A model repeats its sizes, and only an open question can get another answer later."""
    numbers = (int, float) if method.__name__ in ("__ge__", "__le__", "__lt__", "__gt__") else int

    @wraps(method)
    def operator(self: SymbolicSize, other: object) -> Any:
        if type(other) is not SymbolicSize and not isinstance(other, numbers):
            return NotImplemented
        if (found := self.results.get((method, other))) is None:
            found = method(self, other)
            if not isinstance(found, Condition):
                self.results[method, other] = found
        return found

    return operator  # type: ignore[return-value]


class SymbolicSize(Symbolic):
    """Its environment interns it, so equal polynomials are one object."""

    def __init__(self, env: Environment, terms: Polynomial) -> None:
        self.env, self.terms = env, terms
        self.results: dict[Hashable, Any] = {}
        self.example: int = polynomial.evaluate(terms, lambda number: env.atoms[number].example)

    @memoised
    def host_expr(self) -> Expr:
        def term(monomial: polynomial.Monomial) -> Expr:
            return reduce(
                mul, [*(self.env.atoms[number].host_expr for number in monomial), _wide(self.terms[monomial])]
            )

        return reduce(add, map(term, sorted(self.terms, key=polynomial.rank, reverse=True)))

    def as_expr(self, dtype: DType | None = None) -> Expr:
        return Extent(self, dtype if dtype in (INT32, INT64) else INT32 if is_narrow(self, 2**31) else INT64)

    @_remembered
    def __add__(self, other: Size) -> Size:
        return self.env.size(polynomial.add(self.terms, terms_of(other)))

    @_remembered
    def __sub__(self, other: Size) -> Size:
        return self.env.size(polynomial.add(self.terms, terms_of(other), -1))

    @_remembered
    def __mul__(self, other: Size) -> Size:
        return self.env.size(polynomial.multiply(self.terms, terms_of(other)))

    def __radd__(self, other: int) -> Size:
        return self.__add__(other)

    def __rsub__(self, other: int) -> Size:
        return (-self).__add__(other)

    def __rmul__(self, other: int) -> Size:
        return self.__mul__(other)

    def __neg__(self) -> SymbolicSize:
        return self._negated

    @memoised
    def _negated(self) -> SymbolicSize:
        return self * -1  # type: ignore[return-value]

    def __floordiv__(self, other: Size) -> Size:
        return _floor_quotient(self, other) if isinstance(other, int | SymbolicSize) else NotImplemented

    def __rfloordiv__(self, other: int) -> Size:
        return _floor_quotient(other, self) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: Size) -> Size:
        return _remainder(self, other) if isinstance(other, int | SymbolicSize) else NotImplemented

    def __rmod__(self, other: int) -> Size:
        return _remainder(other, self) if isinstance(other, int) else NotImplemented

    @_remembered
    def __ge__(self, other: Size | float) -> Any:
        return _at_least(self, other)

    @_remembered
    def __le__(self, other: Size | float) -> Any:
        return _at_least(-self, -other)

    @_remembered
    def __lt__(self, other: Size | float) -> Any:
        return negation(self >= other)

    @_remembered
    def __gt__(self, other: Size | float) -> Any:
        return negation(self <= other)

    def __bool__(self) -> bool:
        return (self > 0) is True or not equal(self, 0)

    def __deepcopy__(self, memo: object) -> SymbolicSize:
        return self

    def __repr__(self) -> str:
        def term(monomial: polynomial.Monomial) -> str:
            factors, c = [str(self.env.atoms[number]) for number in reversed(monomial)], self.terms[monomial]
            return "+-"[c < 0] + " " + "*".join([str(abs(c))] * (abs(c) != 1 or not factors) + factors)

        return " ".join(map(term, sorted(self.terms, key=polynomial.rank, reverse=True))).removeprefix("+ ")


Size: TypeAlias = int | SymbolicSize


@dataclass(frozen=True)
class Condition:
    """A question that the known facts leave open. ">=" and "==" compare their one operand with zero."""

    relation: Literal[">=", "==", "not", "and", "or"]
    operands: tuple[Any, ...]

    def folded(self, comparison: Callable[[Literal[">=", "=="], SymbolicSize], Truth]) -> Truth:
        """The condition with `comparison` in place of each of its comparisons, left to right and lazily."""
        first = self.operands[0]
        if self.relation in (">=", "=="):
            return comparison(self.relation, first)
        found: Truth = first.folded(comparison)
        if self.relation == "not":
            return negation(found)
        if found is (self.relation == "or"):
            return found
        second: Truth = self.operands[1].folded(comparison)
        return found | second if self.relation == "or" else found & second

    @property
    def host_expr(self) -> Expr:
        first, *others = (each.host_expr for each in self.operands)
        if self.relation in (">=", "=="):
            return first >= 0 if self.relation == ">=" else binary("==", first, 0)
        return call("not", first) if self.relation == "not" else binary(self.relation, first, *others)

    def __bool__(self) -> bool:
        return self.folded(lambda relation, size: size.env.assume(relation, size)) is True

    def __and__(self, other: Truth) -> Truth:
        return Condition("and", (self, other)) if isinstance(other, Condition) else other and self

    def __or__(self, other: Truth) -> Truth:
        return Condition("or", (self, other)) if isinstance(other, Condition) else other or self

    __rand__, __ror__ = __and__, __or__


Truth: TypeAlias = bool | Condition


def terms_of(size: Size) -> Polynomial:
    return size.terms if isinstance(size, SymbolicSize) else {(): int(size)} if size else {}


def _env_of(*sizes: Size) -> Environment:
    return next(each.env for each in sizes if isinstance(each, SymbolicSize))


def is_symbolic(*sizes: object) -> bool:
    return SymbolicSize in map(type, sizes)


# ---- Conditions ----


def compared(relation: Literal[">=", "=="], size: Size) -> Truth:
    """`size >= 0` or `size == 0`."""
    if not isinstance(size := resolved(size), SymbolicSize):
        return size >= 0 if relation == ">=" else size == 0
    env = size.env
    if relation == "==":
        return (
            False
            if env.is_nonzero(size)
            else (lower_bound(size), lower_bound(-size)) == (0, 0) or Condition("==", (size,))
        )
    below = -size - 1
    assert isinstance(below, SymbolicSize)
    return env.is_nonnegative(size) or (not env.is_nonnegative(below) and Condition(">=", (size,)))


def _at_least(a: SymbolicSize, b: Size | float) -> Truth:
    if isinstance(b, float):
        return b < 0 if math.isinf(b) else compared(">=", a - math.ceil(b))
    return compared(">=", a - b)


def equal(a: Size, b: Size) -> Truth:
    return a == b or compared("==", a - b)


def negation(truth: Truth) -> Truth:
    if isinstance(truth, Condition):
        return truth.operands[0] if truth.relation == "not" else Condition("not", (truth,))
    return not truth


def proves(truth: Truth) -> bool:
    """Whether it holds for every call that the plan will serve."""
    return truth is True


def guard(truth: Truth) -> bool:
    """Whether it holds for the traced call. The plan will serve only calls with the same answer."""
    return bool(truth)


def holds(dtype: DType, low: Any, high: Any) -> bool:
    """Whether the type has room for a range. If that is open, it is guarded as in `is_narrow`, or for int64 always."""
    least, greatest = dtype.limits
    if not (isinstance(low, SymbolicSize) or isinstance(high, SymbolicSize)):
        return bool(least <= low and high <= greatest)
    is_wide = (low if isinstance(low, SymbolicSize) else high).env.is_wide
    is_data = dtype == INT64 and max(abs(hint(low)), abs(hint(high))) >= 2**62  # It has the range of what was loaded.
    answer = guard if (dtype == INT64 and not is_data) or (dtype == INT32 and not is_wide) else proves
    return answer(least <= low) and answer(high <= greatest)


def is_narrow(size: Size, limit: int = 2**30) -> bool:
    """Whether `size` is under `limit` in magnitude, so that int32 may hold it.

    Each such question would cut off another range of huge shapes. So where some tensor is huge, only proof counts.
    """
    if (is_known := -limit < lower_bound(size) and upper_bound(size) < limit) or not isinstance(size, SymbolicSize):
        return bool(is_known)
    answer = proves if size.env.is_wide else guard
    return answer(size < limit) and answer(size > -limit)


# ---- Values ----


def resolved(size: Number) -> Number:
    """The size or the condition, given the equalities that guards have shown since it was made."""
    if isinstance(size, Condition):
        return size.folded(compared)  # type: ignore[return-value]
    return size.env.resolved(size) if isinstance(size, SymbolicSize) else size  # type: ignore[return-value]


def hint(size: Size) -> int:
    """A typical value, for heuristics. It is not the traced call's, and legality never reads it."""
    return size.env.nominal(size) if isinstance(size, SymbolicSize) else size


def constant(size: Size) -> int:
    """The traced call's value, to which a guard then holds the size."""
    return size.env.pin(size) if isinstance(size, SymbolicSize) else size


def example(size: Size | Truth) -> int:
    """The traced call's value, with no guard. It is for checks and messages, and must not shape a plan."""
    if isinstance(size, Condition):
        return size.folded(lambda relation, each: compared(relation, each.example)) is True
    return size.example if isinstance(size, SymbolicSize) else size


def lower_bound(size: Size) -> Any:
    """An int, or minus infinity."""
    return size.env.least(size) if isinstance(size, SymbolicSize) else size


def upper_bound(size: Size) -> Any:
    """An int, or infinity."""
    return -lower_bound(-size)


def host_expr(size: Size | Truth) -> Any:
    """An int or a bool, or a host expression over the symbols."""
    return size.host_expr if isinstance(size, SymbolicSize | Condition) else size


def value_at(size: Size | Truth, symbols: Mapping[str, int]) -> int:
    found: int = host.evaluate(size.host_expr, symbols) if isinstance(size, SymbolicSize | Condition) else size
    return found


def _wide(size: Size) -> Expr:
    """A bound on what int64 data can come to may exceed int64, and must not wrap."""
    return size.host_expr if isinstance(size, SymbolicSize) else Const(size, INT64)


def _bisection(key: Expr, limits: Sequence[int], values: Sequence[Size]) -> Expr:
    if not limits:
        return _wide(values[0])
    half = len(limits) // 2
    low, high = _bisection(key, limits[:half], values), _bisection(key, limits[half + 1 :], values[half + 1 :])
    return select(key <= _wide(limits[half]), low, high)


# ---- Arithmetic ----


def product(sizes: Iterable[Size]) -> Size:
    one: Size = 1
    return reduce(mul, sizes, one)


def split(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`(whole, rest)` with `size == whole * divisor + rest`, where `whole` takes what plainly divides."""
    if isinstance(size, int) and isinstance(divisor, int):
        return divmod(size, divisor)
    if not isinstance(size, SymbolicSize):
        return 0, size
    if (found := size.results.get((split, divisor))) is None:
        whole, rest = polynomial.divide(size.terms, terms_of(divisor))
        carry = rest.get((), 0) // divisor if isinstance(divisor, int) else 0
        found = size.results[split, divisor] = size.env.size(whole) + carry, size.env.size(rest) - carry * divisor
    return found


def divides(divisor: Size, size: Size) -> bool:
    """Whether the quotient is a polynomial."""
    return divisor != 0 and split(size, divisor)[1] == 0


def content(size: Size) -> int:
    """A number that divides the size."""
    return math.gcd(*size.terms.values()) if isinstance(size, SymbolicSize) else abs(size)


def gcd(a: Size, b: Size) -> Size:
    """A common factor, which is the greatest if one of the two is a factor of the other, or a product of atoms."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    for factor, other in ((a, b), (b, a)):
        if divides(factor, other):
            return factor if hint(factor) >= 0 else -factor
    monomial, number = polynomial.common_factor(terms_of(a), terms_of(b))
    return _env_of(a, b).size({monomial: number})


def _remainder(size: Size, divisor: Size) -> Size:
    return resolved(size) - _floor_quotient(size, divisor) * resolved(divisor)


def _floor_quotient(size: Size, divisor: Size) -> Size:
    size, divisor = resolved(size), resolved(divisor)
    if not divisor:
        raise ZeroDivisionError("integer division or modulo by zero")
    whole, rest = split(size, divisor)
    if rest == 0 or not is_symbolic(size, divisor):
        return whole
    env = _env_of(size, divisor)
    if divisor < 0:
        return _floor_quotient(-size, -divisor)
    if isinstance(divisor, int):
        return whole + _by_number(env, rest, divisor)
    if (unit := gcd(size, divisor)) != 1 and proves(unit > 0):
        return _floor_quotient(split(size, unit)[0], split(divisor, unit)[0])
    for carry in (0, -1):
        if proves(carry * divisor <= rest) and proves(rest < (carry + 1) * divisor):
            return whole + carry
    return env.atom("//", (size, divisor), example(size) // example(divisor))


def _by_number(env: Environment, size: Size, divisor: int) -> Size:
    """For a size that is the rest of a `split`. Quotients have one form, so that equal ones are the same atom."""
    if not isinstance(size, SymbolicSize):
        return size // divisor
    low, high = lower_bound(size), upper_bound(size)
    if high - low < divisor and low // divisor == high // divisor:
        return int(low // divisor)
    offset, (monomial, lead) = size.terms.get((), 0), polynomial.leading(size.terms)
    if lead < 0:
        return -((divisor - 1 - size) // divisor)
    if (unit := math.gcd(content(size - offset), divisor)) > 1:
        return split(size, unit)[0] // (divisor // unit)
    inner = env.atoms[monomial[0]]
    if terms_of(size - offset) == {monomial[:1]: 1} and inner.operation == "//" and isinstance(inner.operands[1], int):
        dividend, first = inner.operands
        if resolved(dividend) is dividend:
            return (dividend + offset * first) // (first * divisor)  # type: ignore[no-any-return]
    return env.atom("//", (size, divisor), size.example // divisor)


def ceil_div(size: Any, divisor: Any) -> Any:
    """Ints give an int."""
    return (size + divisor - 1) // divisor


def round_up(size: Any, unit: Any) -> Any:
    return ceil_div(size, unit) * unit


def _extreme(operation: Literal["min", "max"], sizes: Sequence[Size]) -> Size:
    choose, sign = (min, 1) if operation == "min" else (max, -1)
    if not is_symbolic(*sizes):
        return choose(sizes)

    def of_two(a: Size, b: Size) -> Size:
        if proves(sign * a <= sign * b) or proves(sign * b <= sign * a):
            return a if proves(sign * a <= sign * b) else b
        pair = sorted((a, b), key=lambda size: sorted(terms_of(size).items()))
        return _env_of(a, b).atom(operation, tuple(pair), choose(example(a), example(b)))

    return reduce(of_two, dict.fromkeys(map(resolved, sizes)))


def minimum(*sizes: Any) -> Any:
    return _extreme("min", sizes)


def maximum(*sizes: Any) -> Any:
    return _extreme("max", sizes)


def where(truth: Truth, a: Size, b: Size) -> Size:
    if not isinstance(truth := resolved(truth), Condition) or a == b:
        return a if a == b or truth else b
    first = truth.operands[0]
    while isinstance(first, Condition):
        first = first.operands[0]
    found: Size = first.env.atom("where", (truth, a, b), example(a if example(truth) else b))
    return found


def lookup(key: Size, limits: Sequence[int], values: Sequence[Size]) -> Size:
    """The value for the first of the ascending `limits` that `key` does not exceed, or else the one more value."""
    first, last = (bisect_left(limits, bound(key)) for bound in (lower_bound, upper_bound))
    steps = [k for k in range(first, last) if values[k] != values[k + 1]]
    if not steps or not isinstance(key := resolved(key), SymbolicSize):
        return values[first]
    table = tuple(limits[k] for k in steps), (*(values[k] for k in steps), values[last])
    return key.env.atom("lookup", (key, *table), example(values[bisect_left(limits, key.example)]))


def applied(operation: Operation, operands: Sequence[Any]) -> Size:
    """What an atom stands for, given other operands."""
    functions: dict[Operation, Callable[..., Size]] = {
        "//": _floor_quotient,
        "min": minimum,
        "max": maximum,
        "where": where,
        "lookup": lookup,
    }
    return functions[operation](*operands)
