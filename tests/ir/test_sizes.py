"""The algebra of symbolic sizes, against enumeration."""

import itertools
import operator
import random

import pytest

from tilewright.ir import host
from tilewright.ir import size as sizes
from tilewright.ir.shape_env import ShapeEnv, SizesChanged
from tilewright.ir.size import Condition, constant, equal, guard, hint, proves, resolved, value_at

NAMES, LOW, HIGH = "abc", 2, 11
POINTS = [dict(zip(NAMES, point, strict=True)) for point in itertools.product(range(LOW, HIGH + 1), repeat=3)]
RELATIONS = [operator.lt, operator.le, operator.ge, equal, equal]


def symbols(*examples, high=float("inf")):
    env = ShapeEnv()
    return env, *(env.symbol(name, value, high=high) for name, value in zip(NAMES, examples, strict=False))


def draw(pick, depth):
    """A function that does the same arithmetic on ints and on sizes."""
    if not depth or pick.random() < 0.15:
        name, number = pick.choice(NAMES), pick.randint(-2, 6)
        return (lambda at: at[name]) if pick.random() < 0.8 else (lambda at: number)
    f, g, k, name = draw(pick, depth - 1), draw(pick, depth - 1), pick.choice([2, 2, 3, 4, 8, -2]), pick.choice(NAMES)
    return pick.choice(
        [
            lambda at: f(at) + g(at),
            lambda at: f(at) - g(at),
            lambda at: f(at) * g(at),
            lambda at: f(at) * k + 1,
            lambda at: f(at) // k,
            lambda at: f(at) % k,
            lambda at: f(at) // at[name],
            lambda at: f(at) % (at[name] - 1),
            lambda at: sizes.minimum(f(at), g(at)),
            lambda at: sizes.maximum(f(at), g(at)),
            lambda at: sizes.where(f(at) < g(at), k, at[name]),
            lambda at: sizes.lookup(f(at), [3, 9], [k, at[name], 5]),
        ]
    )


def session(seed, example):
    """Guards on some drawn conditions, and gives all that the environment then says of some drawn sizes."""
    pick = random.Random(seed)
    env, *own = symbols(*example.values(), high=pick.choice([HIGH, float("inf")]))
    at, terms, claims = dict(zip(NAMES, own, strict=True)), [], []
    for _ in range(6):
        f, g, relation = draw(pick, 3), draw(pick, 2), pick.choice(RELATIONS)
        truth, guards = relation(f(at), g(at)), pick.random() < 0.4
        terms += [(f, f(at)), (g, g(at))]
        if guards or not isinstance(truth, Condition):
            claims.append((f, g, relation, guard(truth)))
    return env, [(f, resolved(size)) for f, size in terms], claims


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 60), marks=pytest.mark.slow)], ids=str)
def test_all_that_is_said_of_sizes_holds_wherever_the_guards_do(seeds):
    for seed in seeds:
        example = random.Random(-seed).choice(POINTS)
        env, terms, claims = session(seed, example)
        guards = env.guards
        region = [at for at in POINTS if all(host.evaluate(each, at) for each in guards)]
        assert example in region, seed
        for at in random.Random(seed).sample(region, min(len(region), 40)):
            for f, size in terms:
                assert sizes.lower_bound(size) <= f(at) == value_at(size, at) <= sizes.upper_bound(size), (seed, size)
            assert all(relation(f(at), g(at)) == answer for f, g, relation, answer in claims), seed
        other, again, _ = session(seed, region[-1])
        assert other.guards == guards, seed
        assert [(str(x), hint(x)) for _, x in again] == [(str(x), hint(x)) for _, x in terms], seed


def test_an_image_that_is_halved_and_doubled_has_its_size_again_once_it_is_known_to_divide():
    _, h = symbols(40)
    small = ((h - 1) // 2 + 1 - 1) // 2 + 1
    assert small == (h + 3) // 4 and 4 * small != h
    assert guard(equal(h % 4, 0))
    assert resolved(4 * small) == resolved(h)


def test_products_are_compared_and_divided_with_no_guard():
    env, b, n = symbols(3, 50)
    before = env.guards
    assert proves(b * n - 1 >= n) and proves(n % 8 < 8) and proves(2 * (n // 2) <= n)
    assert (b * (n + 1) * 768) // (12 * n + 12) == 64 * b and (b * n - 1) // n == b - 1
    assert not proves(b < n) and not proves(b >= n)
    assert env.guards == before


def test_a_size_is_specialised_only_on_request():
    env, n = symbols(7)
    with pytest.raises(TypeError):
        range(n)
    assert hint(n) != 7
    with env.settled(), pytest.raises(SizesChanged):
        constant(n + 1)
    assert resolved(2 * n) == 14
    assert not all(host.evaluate(each, {"a": 8}) for each in env.guards)


def test_an_equality_with_a_choice_settles_the_choice_and_keeps_the_symbol():
    _, n = symbols(7)
    tail = 64 - sizes.maximum(0, 64 - n)
    assert guard(equal(tail, n))
    assert resolved(n) is n and resolved(tail) is n and proves(n <= 64)
