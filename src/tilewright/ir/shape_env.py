"""The shape environment: a trace's symbols, what is known of them, and the guards by which that is known."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any, Literal

from tilewright.ir import polynomial
from tilewright.ir import size as sizes
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Const, Expr, binary
from tilewright.ir.polynomial import Monomial, Polynomial
from tilewright.ir.size import Atom, Condition, Operation, Size, SymbolicSize, compared, lower_bound, upper_bound

NOMINAL = 128  # What heuristics take a symbol to be.
LEAST_WIDE_TENSOR, LARGEST_REAL_TENSOR = 2**30, 2**35  # Elements. The second is 64 GB of float16.

Range = tuple[float, float]
_ANY: Range = -math.inf, math.inf


class SizesChanged(BaseException):
    """A guard has shown an equality, so the graph that was being built has one size in two forms."""


def _times(a: Range, b: Range) -> Range:
    ends = [x * y if x and y else 0 for x in a for y in b]
    return min(ends), max(ends)


def _within(a: Range, b: Range) -> Range:
    return max(a[0], b[0]), min(a[1], b[1])


def _floor(value: float, divisor: float) -> float:
    return value if math.isinf(value) else -(value < 0) if math.isinf(divisor) else value // divisor


def _mapped(function: Callable[[Any], Any], operands: Any) -> Any:
    return tuple(_mapped(function, each) for each in operands) if isinstance(operands, tuple) else function(operands)


def _sizes_in(operands: Any) -> Iterator[SymbolicSize]:
    if isinstance(operands, SymbolicSize):
        yield operands
    elif isinstance(operands, tuple | Condition):
        for each in operands.operands if isinstance(operands, Condition) else operands:
            yield from _sizes_in(each)


class ShapeEnv:
    """`sources` has the input and the axis that each symbol is the extent of.

    A fact is a range of a *primitive*: a polynomial with no constant or common factor, that leads with a positive term.
    An equality is solved for one of its atoms, which `resolved` then replaces. Given `h % 8 == 0`, `h` becomes
    `8 * (h // 8)`, and that quotient counts as a symbol from then on.

    It `is_wide` if some tensor is too large for int32 indices.
    """

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.sources: dict[str, tuple[int, int]] = {}
        self.is_wide = False
        self._interned: dict[object, SymbolicSize] = {}
        self._guarded: dict[Any, Range] = {}
        self._facts: dict[SymbolicSize, Range] = {}
        self._nonzero: dict[SymbolicSize, None] = {}
        self._replacements: dict[Atom, Size] = {}
        self._free: dict[Atom, int] = {}  # Those that count as symbols, each with its nominal value.
        self._nonnegative: set[SymbolicSize] = set()
        self._resolved: dict[object, Size] = {}  # These last until the next replacement, and the others the next fact.
        self._least: dict[SymbolicSize, float] = {}
        self._ranges: dict[int, Range] = {}
        self._nominal: dict[object, int] = {}
        self._is_settled = False

    def symbol(
        self, name: str, example: int, low: int = 2, high: float = math.inf, source: tuple[int, int] | None = None
    ) -> Size:
        assert low <= example <= high
        found = self.atom("symbol", (name,), example)
        assert isinstance(found, SymbolicSize)
        self._free[self.atoms[-1]] = NOMINAL
        self._facts[found] = self._guarded[found] = low, high
        if source is not None:
            self.sources[name] = source
        return found

    @property
    def examples(self) -> dict[str, int]:
        """The traced call's value of each symbol, with no guard."""
        return {atom.operands[0]: atom.example for atom in self.atoms if atom.operation == "symbol"}

    @property
    def guards(self) -> tuple[Expr, ...]:
        """Host expressions. One may divide by what an earlier one shows to be positive."""

        found: list[Expr] = []
        for guarded, (low, high) in self._guarded.items():
            expr = guarded.host_expr
            if isinstance(guarded, Condition) or low == high:
                found.append(expr if isinstance(guarded, Condition) else binary("==", expr, Const(int(low), INT64)))
                continue
            if low > -math.inf:
                found.append(expr >= Const(int(low), INT64))
            if high < math.inf:
                found.append(expr <= Const(int(high), INT64))
        return tuple(found)

    def choose_index_width(self, elements: Iterable[Size]) -> None:
        """Given the sizes of all the tensors. If wide, a looser bound still proves that a GEMM's M fits in int32."""
        largest = sizes.maximum(0, *sorted(set(elements), key=lambda size: (-sizes.hint(size), str(size))))
        self.is_wide = sizes.guard(largest >= LEAST_WIDE_TENSOR)
        sizes.guard(largest < LARGEST_REAL_TENSOR)

    @contextmanager
    def settled(self) -> Iterator[None]:
        """For work that keeps sizes without resolving them. An equality then raises `SizesChanged`."""
        self._is_settled = True
        try:
            yield
        finally:
            self._is_settled = False

    # ---- Making sizes ----

    def size(self, terms: Polynomial) -> Size:
        if len(terms) == (() in terms):
            return terms.get((), 0)
        if (found := self._interned.get(key := frozenset(terms.items()))) is None:
            found = self._interned[key] = SymbolicSize(self, terms)
        return found

    def atom(self, operation: Operation, operands: tuple[Any, ...], example: int) -> Size:
        if (key := (operation, operands)) not in self._interned:
            self.atoms.append(Atom(operation, operands, example))
            self._interned[key] = self._alone(len(self.atoms) - 1)
        return self.resolved(self._interned[key])

    def _alone(self, *monomial: int) -> SymbolicSize:
        return self.size({monomial: 1})  # type: ignore[return-value]

    def resolved(self, size: SymbolicSize) -> Size:
        if not self._replacements:
            return size
        if size not in self._resolved:
            self._resolved[size] = polynomial.evaluate(size.terms, self._resolved_atom)
        return self._resolved[size]

    def _resolved_atom(self, number: int) -> Size:
        if (atom := self.atoms[number]) in self._replacements:
            return sizes.resolved(self._replacements[atom])
        if atom not in self._free and (operands := _mapped(sizes.resolved, atom.operands)) != atom.operands:
            return sizes.applied(atom.operation, operands)
        return self._alone(number)

    def nominal(self, size: SymbolicSize) -> int:
        if size not in self._nominal:
            found = self.resolved(size)
            if isinstance(found, SymbolicSize):
                found = int(max(polynomial.evaluate(found.terms, self._nominal_atom), self._interval(found)[0]))
            self._nominal[size] = found
        return self._nominal[size]

    def _nominal_atom(self, number: int) -> int:
        def nominal(operand: Size | Condition) -> Any:
            if isinstance(operand, Condition):
                return operand.folded(lambda relation, size: compared(relation, self.nominal(size)))
            return sizes.hint(operand)

        atom, (low, high) = self.atoms[number], self._range(number)
        if atom in self._free or (atom.operation == "//" and not nominal(atom.operands[1])):
            return int(max(min(self._free.get(atom, NOMINAL), high), low))
        found: Any = sizes.applied(atom.operation, _mapped(nominal, atom.operands))
        return int(max(min(found, high), low))

    # ---- Proofs ----

    def _primitive(self, size: SymbolicSize) -> tuple[SymbolicSize, int, int]:
        """`size` is the first times the second, plus the third."""
        terms = {monomial: c for monomial, c in size.terms.items() if monomial}
        unit = math.gcd(*terms.values()) * (1 if polynomial.leading(terms)[1] > 0 else -1)
        primitive = self.size({monomial: c // unit for monomial, c in terms.items()})
        assert isinstance(primitive, SymbolicSize)
        return primitive, unit, size.terms.get((), 0)

    def _range(self, number: int) -> Range:
        if number not in self._ranges:
            atom, found = self.atoms[number], self._facts.get(self._alone(number), _ANY)
            if atom not in self._free:
                found = _within(found, self._derived_range(atom))
            self._ranges[number] = found
        return self._ranges[number]

    def _derived_range(self, atom: Atom) -> Range:
        ends = [(lower_bound(each), upper_bound(each)) for each in self._values(atom)]
        lows, highs = zip(*ends, strict=True)
        if atom.operation == "//":
            quotients = [_floor(end, by) for end in ends[0] for by in (max(lows[1], 1), highs[1])]
            is_positive = lows[0] > 0 and lower_bound(atom.operands[0] - atom.operands[1]) >= 0
            return max(min(quotients), 1 if is_positive else -math.inf), max(quotients)
        return (max if atom.operation == "max" else min)(lows), (min if atom.operation == "min" else max)(highs)

    def _values(self, atom: Atom) -> tuple[Size, ...]:
        """Its operands, or for a choice those that it may equal."""
        return atom.operands[2] if atom.operation == "lookup" else atom.operands[atom.operation == "where" :]

    def _interval(self, size: SymbolicSize) -> Range:
        """By interval arithmetic, and the facts about the whole and about each of its monomials."""
        low: float = 0
        high: float = 0
        for monomial, c in size.terms.items():
            term: Range = 1, 1
            for number in monomial:
                term = _times(term, self._range(number))
            if len(monomial) > 1:
                term = _within(term, self._facts.get(self._alone(*monomial), _ANY))
            term = _times(term, (c, c))
            low, high = low + term[0], high + term[1]
        primitive, unit, offset = self._primitive(size)
        known = _times(self._facts.get(primitive, _ANY), (unit, unit))
        return _within((low, high), (known[0] + offset, known[1] + offset))

    def _least_shifted(self, size: SymbolicSize) -> float:
        """With each atom counted from its least value, terms that are sure to cancel do, as in `a*b - b`."""
        ranges = {number: self._range(number) for monomial in size.terms for number in monomial}
        if any(low == -math.inf for low, _ in ranges.values()):
            return -math.inf
        shifted: Polynomial = {}
        for monomial, c in size.terms.items():
            term: Polynomial = {(): c}
            for number in monomial:
                term = polynomial.multiply(term, {(number,): 1, (): int(ranges[number][0])})
            shifted = polynomial.add(shifted, term)
        negative = ((c, [ranges[x][1] - ranges[x][0] for x in each]) for each, c in shifted.items() if each and c < 0)
        return shifted.get((), 0) + sum(c * math.prod(widths) for c, widths in negative if 0 not in widths)

    def _least_unfolded(self, size: SymbolicSize) -> float:
        """By what the latest of its derived atoms stands for, as in `h - 2*(h // 2)`."""
        number = max((x for monomial in size.terms for x in monomial if self.atoms[x] not in self._free), default=None)
        if number is None or any(monomial.count(number) > 1 for monomial in size.terms):
            return -math.inf
        atom, (factor, rest) = self.atoms[number], sizes.split(size, self._alone(number))
        if not (is_rising := lower_bound(factor) >= 0) and lower_bound(-factor) < 0:
            return -math.inf
        if atom.operation != "//":
            needs_one = atom.operation == ("max" if is_rising else "min")
            ends: list[float] = [lower_bound(factor * each + rest) for each in self._values(atom)]
            return (max if needs_one else min)(ends)
        dividend, divisor = atom.operands
        scaled = factor * (dividend - (divisor - 1) * is_rising) + rest * divisor  # At most `size * divisor`.
        if isinstance(divisor, int):
            return -_floor(-lower_bound(scaled), divisor)
        return 0 if lower_bound(scaled + divisor - 1) >= 0 else -math.inf

    def least(self, size: SymbolicSize) -> float:
        if size not in self._least:
            if not isinstance(found := self.resolved(size), SymbolicSize):
                return found
            self._least[size] = low = self._interval(found)[0]
            if len(found.terms) - (() in found.terms) > 1:
                self._least[size] = max(low, self._least_shifted(found), self._least_unfolded(found))
        return self._least[size]

    def _without_positive_factors(self, size: SymbolicSize) -> Size:
        """It has the same sign."""
        monomial: Monomial = tuple(x for x in polynomial.common_factor(size.terms)[0] if self._range(x)[0] > 0)
        return self.size(polynomial.divide(size.terms, {monomial: 1})[0]) if monomial else size

    def is_nonnegative(self, size: SymbolicSize) -> bool:
        if size in self._nonnegative or size.example < 0:  # No proof would be found, so the example only saves time.
            return size.example >= 0
        found = self._interval(size)[0] >= 0 or self.least(size) >= 0
        if not found and () not in size.terms:
            found = lower_bound(self._without_positive_factors(size)) >= 0
        elif not found and size.terms[()] == -1:
            found = lower_bound(self._without_positive_factors(size + 1)) >= 1  # type: ignore[arg-type]
        if found:
            self._nonnegative.add(size)
        return found

    def is_nonzero(self, size: SymbolicSize) -> bool:
        if size.example == 0:
            return False
        if not isinstance(core := self._without_positive_factors(size), SymbolicSize):
            return True
        primitive, unit, offset = self._primitive(core)
        if offset % unit or primitive + offset // unit in self._nonzero:
            return True
        return self.is_nonnegative((core if core.example > 0 else -core) - 1)  # type: ignore[arg-type]

    # ---- Guards ----

    def assume(self, relation: Literal[">=", "=="], size: SymbolicSize) -> bool:
        if not isinstance(question := compared(relation, size), Condition):
            return question
        replacements = len(self._replacements)
        core = self._without_positive_factors(question.operands[0])
        assert isinstance(core, SymbolicSize)
        holds = core.example >= 0 if relation == ">=" else core.example == 0
        if relation == ">=":
            self._bound(core, (0, math.inf) if holds else (-math.inf, -1), guarded=True)
        elif holds:
            self._bound(core, (0, 0), guarded=True)
        else:
            self._exclude_zero(core, guarded=True)
        if self._is_settled and len(self._replacements) > replacements:
            raise SizesChanged
        return holds

    def pin(self, size: SymbolicSize) -> int:
        sizes.guard(sizes.equal(size, size.example))
        while isinstance(left := self.resolved(size), SymbolicSize):
            replacements = len(self._replacements)
            self._pin_an_atom(left)
            if self._is_settled and len(self._replacements) > replacements:
                raise SizesChanged
        return size.example

    def _pin_an_atom(self, size: SymbolicSize) -> None:
        atom = self._alone(max(number for monomial in size.terms for number in monomial))
        self._guarded[atom] = atom.example, atom.example
        self._solve(atom - atom.example)  # type: ignore[arg-type]

    def _exclude_zero(self, size: SymbolicSize, *, guarded: bool) -> None:
        positive = size if size.example > 0 else -size
        if self.least(positive) >= 0:
            return self._bound(positive, (1, math.inf), guarded=guarded)
        primitive, unit, offset = self._primitive(size)
        self._nonzero[primitive + offset // unit] = None  # type: ignore[index]
        if guarded:
            self._guarded[Condition("not", (Condition("==", (size,)),))] = _ANY

    def _bound(self, size: Size, ends: Range, *, guarded: bool) -> None:
        """Learns that `size` lies in a range."""
        if not isinstance(size := sizes.resolved(size), SymbolicSize) or ends == _ANY:
            return
        primitive, unit, offset = self._primitive(size)
        low, high = sorted((end - offset) * (1 if unit > 0 else -1) for end in ends)
        low, high = -_floor(-low, abs(unit)), _floor(high, abs(unit))
        monomial = next(iter(primitive.terms)) if len(primitive.terms) == 1 else ()
        atom = self.atoms[monomial[0]] if len(monomial) == 1 else None
        is_derived = atom is not None and atom not in self._free
        if is_derived and atom and (atom.operation, math.isinf(low), math.isinf(high)) in _DISTRIBUTES:
            for operand in atom.operands:
                self._bound(operand, (low, high), guarded=guarded)
            return
        if guarded:
            self._guarded[primitive] = _within(self._guarded.get(primitive, _ANY), (low, high))
        self._learn(primitive, (low, high))
        if is_derived and atom and atom.operation == "//" and isinstance(divisor := atom.operands[1], int):
            self._bound(atom.operands[0], (low * divisor, high * divisor + divisor - 1), guarded=False)
        elif len(monomial) > 1 and high < math.inf and all(self._range(number)[0] > 0 for number in monomial):
            lows = {number: self._range(number)[0] for number in monomial}
            for part in (part for count in range(1, len(monomial)) for part in combinations(monomial, count)):
                others = math.prod(map(lows.__getitem__, monomial)) // math.prod(map(lows.__getitem__, part))
                self._learn(self._alone(*part), (-math.inf, high // others))
        if isinstance(left := self.resolved(primitive), SymbolicSize) and self.least(left) == -self.least(-left):
            self._solve(left - left.example)  # type: ignore[arg-type]

    def _learn(self, primitive: SymbolicSize, ends: Range) -> None:
        self._facts[primitive] = _within(self._facts.get(primitive, _ANY), ends)
        self._least, self._ranges, self._nominal = {}, {}, {}

    def _solve(self, zero: SymbolicSize) -> None:
        """Replaces an atom by what the equation makes it: the latest choice, or else symbol, or else quotient.

        A choice goes first because `n == 64 - max(0, 64 - n)` says which way it went, and nothing new of `n`.
        """
        primitive, unit, offset = self._primitive(zero)
        zero = primitive + offset // unit  # type: ignore[assignment]
        numbers = [number for monomial in zero.terms for number in monomial]
        lone = [x for x in numbers if numbers.count(x) == 1 and abs(zero.terms.get((x,), 0)) == 1]
        if not lone:
            # That a product is a multiple of something can stay a fact. Any other equality must show in the sizes.
            if all(self.atoms[number] in self._free for number in numbers):
                self._pin_an_atom(zero)
            return
        number = max(
            lone, key=lambda x: (1 if self.atoms[x] in self._free else 2 * (self.atoms[x].operation != "//"), x)
        )
        atom, value = self.atoms[number], self._alone(number) - zero * zero.terms[number,]
        known = {self._alone(number): self._range(number)}
        for other in dict.fromkeys(numbers):
            if other != number and self._depends_on(other, number):
                known[self._alone(other)] = self._facts[self._alone(other)] = self._range(other)
                self._free[self.atoms[other]] = self._nominal_atom(other)
        self._replacements[atom], self._resolved = value, {}
        self._least, self._ranges, self._nominal = {}, {}, {}
        for size, ends in (*known.items(), *self._facts.items()):
            if self.resolved(size) is not size:
                self._facts.pop(size, None)
                self._bound(size, ends, guarded=False)
        for size in list(self._nonzero):
            if (now := self.resolved(size)) is not size and isinstance(now, SymbolicSize) and not self.is_nonzero(now):
                self._exclude_zero(now, guarded=False)

    def _depends_on(self, number: int, other: int) -> bool:
        atom = self.atoms[number]
        parts = () if atom in self._free else _sizes_in(atom.operands)
        return number == other or any(self._depends_on(x, other) for p in parts for each in p.terms for x in each)


# A bound on these atoms is that bound on each operand. Each has whether the low and the high end are open.
_DISTRIBUTES = (("max", True, False), ("min", False, True))
