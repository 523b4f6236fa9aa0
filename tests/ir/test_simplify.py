"""The simplifier, the ranges and the divisors, against plain evaluation at every point."""

import contextlib
import os
import random

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tilewright.errors import InternalError
from tilewright.ir.dtypes import FLOAT16, INT32, INT64
from tilewright.ir.expr import (
    PYTHON_OPERATORS,
    TRUE,
    Binary,
    Call,
    Const,
    Select,
    Var,
    binary,
    call,
    cast,
    const,
    on_chip,
    select,
)
from tilewright.ir.printer import text
from tilewright.ir.program import Kernel
from tilewright.ir.simplify import bounds, counter, divisor, evaluate, is_multiple, simplify
from tilewright.ir.stmt import Break, Let, Store
from tilewright.ir.verify import verify

THREAD, LANE, SIGNED, SIZE = counter("thread", 24), counter("lane", 4), Var("signed"), Var("size", low=0, divisor=8)
POINTS = dict(
    zip((THREAD, LANE, SIGNED, SIZE), np.ix_(range(24), range(4), (-37, -8, -1, 0, 5, 64), (8, 24, 40)), strict=True)
)
FACTORS = st.sampled_from([1, 2, 3, 4, 6, 8, 16, 24])


def grown(terms):
    return st.one_of(
        st.builds(binary, st.sampled_from(["+", "+", "-", "min", "max"]), terms, terms),
        st.builds(binary, st.sampled_from(["*", "//", "%"]), terms, FACTORS),
        st.builds(binary, st.sampled_from(["//", "%"]), terms, st.just(SIZE)),
        st.builds(binary, st.sampled_from([">>", "&", "^"]), terms, st.integers(0, 3)),
        st.builds(lambda x, n: x // n * n + x % n, terms, FACTORS),
        st.builds(lambda x: cast(x, INT64), terms),
        st.builds(lambda a, b, c: select(a < b, c, b), terms, terms, terms),
    )


INTEGERS = st.recursive(st.sampled_from(list(POINTS)) | st.integers(-9, 33).map(const), grown, max_leaves=8)


@seed(1)
@settings(max_examples=600, deadline=None, database=None)
@given(INTEGERS, INTEGERS, st.sampled_from(["<", "<=", "==", "!="]))
def test_simplifying_keeps_every_value_within_the_claimed_range_and_divisor(a, b, op):
    for expr in (a, b, binary(op, a, b)):
        assert np.all(evaluate(simplify(expr), POINTS) == evaluate(expr, POINTS))
    for expr in (a, simplify(a)):
        values, (low, high) = evaluate(expr, POINTS), bounds(expr)
        assert np.all((low <= values) & (values <= high))
        assert np.all(values % divisor(expr) == 0 if divisor(expr) else values == 0)
        assert all(np.all(values % n == 0) for n in (2, 4, 8) if is_multiple(expr, n))


WORD, LONG, PAGE = Var("word"), Var("long", INT64), Var("page", low=0, high=2**31 - 1)
EDGES = {
    LANE: range(4),
    WORD: (-(2**31), -(2**31) + 2, -77_777, -1, 0, 5, 2**30 + 5, 2**31 - 3, 2**31 - 1),
    PAGE: (0, 3, 2**25, 2**31 - 1),
    LONG: (-(2**63), -3, 2**32 + 1, 2**63 - 2),
}
LARGE = [1103515245, 2**16, 2**30, 3 * 2**29, 2**31 - 1, -(2**31), 6364136223846793005]


def by_the_book(expr, values):
    """Python's arithmetic, with each result cut to its type. It shares nothing with the code under test."""
    operands = [by_the_book(operand, values) for operand in expr.operands]
    match expr:
        case Var():
            return values[expr]
        case Const(value):
            return value
        case Binary(op):
            result = PYTHON_OPERATORS[op](*operands)
        case Select():
            result = operands[1] if operands[0] else operands[2]
        case _:
            result = -operands[0] if isinstance(expr, Call) else operands[0]
    bits = expr.dtype.bits
    return result if expr.dtype == "bool" else (result + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def overflowing(rng, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice([*EDGES, LANE, WORD, PAGE, const(rng.randint(-9, 33)), const(rng.choice(LARGE))])
    a, b, n = overflowing(rng, depth - 1), overflowing(rng, depth - 1), rng.choice([2, 3, 4, 6, 8, 64, 96, 1000, 2**30])
    return rng.choice([
        a + b, a + b, a - b, a * b, a * n, a * n + LANE, a * rng.choice(LARGE), a + rng.randint(-9, 9), a // n, a % n,
        a // n * n + a % n, a // n % 3 * n + a % n, a // (PAGE % 5 * 4 + 4), a % (PAGE % 5 * 6 + 6), call("neg", a),
        binary(rng.choice(["min", "max", "&", "|", "^"]), a, b), binary(rng.choice(["<<", ">>"]), a, rng.randrange(31)),
        cast(a, INT64), cast(a, INT32), select(a < b, a, b),
    ])  # fmt: skip


@pytest.mark.parametrize("number", range(int(os.environ.get("TW_ALGEBRA_SEEDS", "3"))))
def test_the_algebra_holds_where_integers_wrap(number):
    rng = random.Random(number)
    for _ in range(300):
        a, b = overflowing(rng, rng.randint(1, 4)), overflowing(rng, rng.randint(0, 2))
        test = binary(rng.choice(["<", "<=", "==", "!="]), a, b)
        for _ in range(12):
            values = {var: rng.choice(choices) for var, choices in EDGES.items()}
            for expr in (a, test):
                wanted = by_the_book(expr, values)
                assert by_the_book(simplify(expr), values) == wanted, (text(expr), text(simplify(expr)), values)
            for expr in (a, simplify(a)):
                value, (low, high) = by_the_book(expr, values), bounds(expr)
                assert expr.dtype == a.dtype and low <= value <= high, (text(expr), values)
                assert value % divisor(expr) == 0 if divisor(expr) else value == 0, (text(expr), values)
                with contextlib.suppress(LookupError):
                    assert evaluate(expr, values) == value, (text(expr), values)


def test_digits_of_a_number_are_joined_again():
    assert simplify(THREAD % 2 + THREAD // 2 % 3 * 2 + THREAD // 6 * 6) is THREAD


def test_a_vectors_bounds_check_does_not_depend_on_its_lane():
    assert LANE not in simplify(SIGNED * 64 + THREAD * 4 + LANE < SIZE).variables
    assert LANE not in simplify(WORD * 96 + THREAD * 4 + LANE < SIZE).variables
    assert LANE in simplify(SIGNED * 64 + THREAD * 3 + LANE < SIZE).variables
    assert simplify(THREAD * 4 + LANE < 96) is TRUE


def test_constants_keep_the_sign_of_zero_and_round_to_their_type():
    assert const(0.0) is not const(-0.0)
    assert const(0.1, FLOAT16).value == float(np.float16(0.1))


@pytest.mark.parametrize(
    "stmt, fault",
    [
        (Let(Var("x"), SIGNED + 1), "`signed` is not bound"),
        (Store(on_chip("tile", [4], FLOAT16, "shared"), (THREAD,), const(1.0)), "do not suit"),
        (Break(), "no loop"),
    ],
)
def test_the_verifier_refuses_broken_ir(stmt, fault):
    with pytest.raises(InternalError, match=fault):
        verify(Kernel("broken", (const(1),), (counter("block", 1),), 24, THREAD, (stmt,)), ())


def test_the_least_int32_stays_an_int32():
    assert simplify(const(-(2**31))).dtype == simplify(THREAD + const(-(2**31))).dtype == "int32"


def test_rounding_down_gives_a_multiple():
    rounded = THREAD * 5834 - THREAD * 5834 % 8
    assert is_multiple(rounded, 8) and not is_multiple(rounded, 16) and not is_multiple(rounded + LANE % 2, 2)
