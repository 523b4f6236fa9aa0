"""Polynomials with integer coefficients, over atoms that are known only by their numbers.

A monomial lists its atoms from the highest number down, with repeats. A polynomial has no coefficient of zero.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import reduce
from operator import and_
from typing import Any, TypeAlias

Monomial: TypeAlias = tuple[int, ...]
Polynomial: TypeAlias = Mapping[Monomial, int]


def rank(monomial: Monomial) -> tuple[int, Monomial]:
    """The graded lexicographic order, which multiplication keeps."""
    return len(monomial), monomial


def leading(p: Polynomial) -> tuple[Monomial, int]:
    monomial = max(p, key=rank)
    return monomial, p[monomial]


def add(p: Polynomial, q: Polynomial, times: int = 1) -> Polynomial:
    """`p + q * times`."""
    found = dict(p)
    for monomial, c in q.items():
        if total := found.pop(monomial, 0) + c * times:
            found[monomial] = total
    return found


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    found: dict[Monomial, int] = {}
    for a, c in p.items():
        for b, d in q.items():
            monomial = tuple(sorted(a + b, reverse=True))
            found[monomial] = found.get(monomial, 0) + c * d
    return {monomial: c for monomial, c in found.items() if c}


def _without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def divide(p: Polynomial, q: Polynomial) -> tuple[Polynomial, Polynomial]:
    """`(whole, rest)` with `p == whole * q + rest`, by long division. `rest` is empty if `q` is a factor."""
    (lead, unit), whole, rest = leading(q), dict[Monomial, int](), dict[Monomial, int]()
    while p:
        monomial, c = leading(p)
        if c % unit == 0 and (factor := _without(monomial, lead)) is not None:
            whole[factor] = c // unit
            p = add(p, multiply(q, {factor: c // unit}), -1)
        else:
            rest[monomial] = c
            p = add(p, {monomial: c}, -1)
    return whole, rest


def common_factor(*polynomials: Polynomial) -> tuple[Monomial, int]:
    """The greatest monomial and number that divide every term."""
    atoms = reduce(and_, (Counter(monomial) for p in polynomials for monomial in p))
    return tuple(sorted(atoms.elements(), reverse=True)), math.gcd(*(c for p in polynomials for c in p.values()))


def evaluate(p: Polynomial, value: Callable[[int], Any]) -> Any:
    """`value` gives each atom's, in any type that has arithmetic. The order of the terms is fixed."""
    terms = (math.prod(map(value, monomial)) * p[monomial] for monomial in sorted(p, key=rank, reverse=True))
    return sum(terms)
