"""Index arithmetic with symbolic extents, against enumeration of every index at several sizes."""

import itertools
import random

import numpy as np
import pytest

from tilewright.graph.ir import indexing
from tilewright.graph.ir.indexing import Digits, axes
from tilewright.ir import host
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import PYTHON_OPERATORS, TRUE, Binary, Invariant, Select, Var, as_expr, binary, cast, select
from tilewright.ir.shape_env import ShapeEnv
from tilewright.ir.simplify import bounds, simplify
from tilewright.ir.size import value_at


def symbols(*, wide=False):
    env = ShapeEnv()
    env.is_wide = wide
    return env, env.symbol("m", 5), env.symbol("n", 7)


def by_the_book(expr, values, at):
    operands = [by_the_book(operand, values, at) for operand in expr.operands]
    match expr:
        case Var():
            return values[expr]
        case Invariant(value):
            return value_at(value, at)
        case Binary("min" | "max" as op):
            return getattr(np, f"{op}imum")(*operands)
        case Binary(op):
            return PYTHON_OPERATORS[op](*operands)
        case Select():
            return np.where(*operands)
    return operands[0]


def draw(pick, index, sizes, depth):
    if not depth or pick.random() < 0.1:
        return pick.choice(index) if pick.random() < 0.8 else as_expr(pick.choice([-1, *sizes]))
    a, b, size = draw(pick, index, sizes, depth - 1), draw(pick, index, sizes, depth - 1), pick.choice(sizes)
    flat = indexing.offset(index, list(map(indexing.extent, index)))
    digits = [a * size + b, a // size, a % size, a // size * size + a % size, flat // size, flat % size]
    clamped = binary(pick.choice(["min", "max"]), a, size - 1)
    return pick.choice([*digits, a + b, a - b, size - 1 - a, clamped, select(a < size, a, b), cast(a, INT64)])


@pytest.mark.parametrize("seeds", [range(150)], ids=str)
def test_simplifying_keeps_every_value_within_the_claimed_range(seeds):
    for seed in seeds:
        pick, (env, m, n) = random.Random(seed), symbols(wide=seed % 5 == 0)
        sizes = [2, 3, 4, m, n, n - 1, 2 * n, m * n, (n + 1) // 2, 4 * m]
        extents = [pick.choice(sizes) for _ in range(3)]
        index = axes(extents)
        a, b = (draw(pick, index, [*sizes, *extents, extents[1] * extents[2]], 3) for _ in range(2))
        exprs = [a, b, binary(pick.choice(["<", "<=", "=="]), a, b)]
        simple, (low, high) = list(map(simplify, exprs)), bounds(a)
        for at in (dict(zip("mn", point, strict=True)) for point in itertools.product((2, 3, 5), (2, 3, 4, 7))):
            assert all(host.evaluate(each, at) for each in env.guards), "only an index's width may be guarded"
            values = dict(zip(index, np.ix_(*(range(value_at(each, at)) for each in extents)), strict=True))
            for old, new in zip(exprs, simple, strict=True):
                assert np.all(by_the_book(old, values, at) == by_the_book(new, values, at)), seed
            found = by_the_book(a, values, at)
            assert value_at(low, at) <= np.min(found) and np.max(found) <= value_at(high, at), seed


@pytest.mark.parametrize("wide", [False, True])
def test_flattening_is_undone(wide):
    _, m, n = symbols(wide=wide)
    sizes = m, (n + 1) // 2, 12, n - 1
    index = axes(sizes)
    again = indexing.unflatten(indexing.offset(index, sizes), sizes)
    assert [simplify(a - b).value for a, b in zip(again, index, strict=True)] == [0] * 4
    [flat] = axes([indexing.elements(index)])
    assert simplify(indexing.offset(indexing.unflatten(flat, sizes), sizes) - flat).value == 0
    assert simplify(index[3] < n) is TRUE and simplify(index[3] < m) is not TRUE


def test_an_axis_is_cut_at_a_symbolic_unit():
    _, m, n = symbols()
    [row] = axes([m * n])
    position = simplify(row % n * m + row // n)
    digits = Digits.of([row]).straightened(position)
    assert list(map(indexing.extent, digits.order)) == [m, n]
    assert indexing.as_strides(digits(position), digits.order) == (0, (1, m))
