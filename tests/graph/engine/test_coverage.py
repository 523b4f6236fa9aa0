"""The search finds a plan for each region of the declared shapes, with few traces."""

import math
from types import SimpleNamespace

import pytest

import tilewright as tw
from tilewright.executor.ranges import Varying
from tilewright.graph.engine.coverage import cover
from tilewright.graph.engine.shapes import symbolic_shapes
from tilewright.ir.size import SymbolicSize, constant, equal, host_expr


def regions(model, example, rules):
    """What `model` returns in each region that is found, and the number of traces. It gives None to fail."""
    traces = []

    def plan_for(extents):
        traces.append(extents)
        shapes = symbolic_shapes(extents, rules)
        if (name := model(*(size for shape in shapes for size in shape))) is None:
            return None
        env = next((size.env for shape in shapes for size in shape if isinstance(size, SymbolicSize)), None)
        inputs = [SimpleNamespace(shape=tuple(map(host_expr, shape))) for shape in shapes]
        steps = SimpleNamespace(symbols=env.sources if env else {}, guards=env.guards if env else (), inputs=inputs)
        return SimpleNamespace(name=name, steps=steps)

    return sorted(plan.name for plan in cover(example, rules, plan_for).values()), len(traces)


def test_zero_and_one_are_regions_of_their_own():
    found, traces = regions(lambda m, _, n: "x", [(4, 3, 9)], [(Varying(), None, Varying(1, 500))])
    assert len(found) == traces == 3 * 2


@pytest.mark.parametrize("high", [200, math.inf])
def test_thin_regions_remainders_and_huge_tensors_are_found(high):
    def model(h, w):
        if h * w >= 2**31:
            return "huge"
        return "odd" if h % 8 or w % 8 else "large" if w > 160 else "very one" if equal(w, 136) else "even"

    found, _ = regions(model, [(9, 9)], [(Varying(2, high), Varying(2, high))])
    assert set(found) == {"odd", "large", "very one", "even"} | ({"huge"} if high == math.inf else set())


def test_shapes_that_fail_cost_few_traces_and_hide_no_region():
    def model(n, m):
        return None if not equal(n, m) or n > 4000 else "short" if n < 17 else None if n % 4 else "long"

    found, traces = regions(model, [(8,), (8,)], [(Varying(2),), (Varying(2),)])
    assert found == ["long", "short"] and traces < 40


@pytest.mark.parametrize("high", [100, 3000])
def test_the_least_images_that_work_are_found_beside_those_that_fail(high):
    def side(size):
        return None if size < 13 else "one" if size < 17 else "two" if size < 19 else "many"

    found, _ = regions(
        lambda *sizes: None if None in (x := [*map(side, sizes)]) else str(x), [(50, 60)], [[Varying(2, high)] * 2]
    )
    assert len(found) == 3 * 3


def test_derived_extents_move_together():
    rules = [(Varying(4, 10**6, "a", "n", 2),), (Varying(7, 10**6, "b", "n", 3, 1),)]
    assert regions(lambda a, b: str(bool(b > 3000)), [(10,), (16,)], rules) == (["False", "True"], 2)


def test_a_plan_for_each_size_is_refused_with_advice():
    with pytest.raises(tw.TilewrightError, match=r"(?s)more than 64 plans.*Dim\(min=, max=\)"):
        regions(constant, [(8,)], [(Varying(2, 100),)])
