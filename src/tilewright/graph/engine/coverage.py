"""Finds plans for all the shapes in an engine's declared ranges.

A plan serves the shapes that pass its guards. So the search tests many shapes against the plans so far, which takes
microseconds, and compiles for one that none serves. It tests every shape if there are few. Otherwise it tests the
corners, a fixed sample of the rest, and from each plan's own shape both sides of each guard.
"""

import logging
import math
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, product
from typing import Any, TypeAlias

from tilewright.errors import ArgumentError
from tilewright.executor.ranges import Rule
from tilewright.executor.size_code import evaluator
from tilewright.graph.codegen.plan import Plan
from tilewright.ir import host
from tilewright.ir.expr import COMPARISONS, Binary, Expr, binary
from tilewright.torch_private import FakeTensor

MOST_REGIONS = 64
_MOST_STATIC = 8  # After so many plans for one shape each, the rest of a large range will be no better.
MOST_ELEMENTS = 2**36  # Of an input. No GPU holds more.
_ALL_SHAPES, _CORNERS, _SAMPLES = 2**16, 2**12, 2**12
_TRIES = 3
_NEARBY = 64  # So many consecutive sizes show each remainder that a model is likely to test.

Extents: TypeAlias = tuple[tuple[int, ...], ...]  # The shape of each input.
_Point: TypeAlias = tuple[int, ...]  # The value of each size that may vary by itself.


@contextmanager
def _failing_quietly() -> Iterator[None]:
    """PyTorch logs each operator that fails on fake tensors, and here that is no news."""
    logger, thread = logging.getLogger(FakeTensor.__module__), threading.get_ident()
    logger.addFilter(is_anothers := lambda record: record.thread != thread)
    try:
        yield
    finally:
        logger.removeFilter(is_anothers)


@_failing_quietly()
def cover(
    example: Sequence[Sequence[int]], rules: Sequence[Sequence[Rule]], plan_for: Callable[[Extents], Plan | None]
) -> dict[Extents, Plan]:
    """Each plan, by the shapes that it was asked for. `plan_for` gives None where PyTorch itself fails."""
    space = _Space(example, rules)
    plans, regions, served, failed = dict[Extents, Plan](), list[list[Expr]](), set[_Point](), set[_Point]()
    waiting, probes, static = dict.fromkeys(space.survey()), [space.example], 0
    while probes:
        for point in probes:
            if point in failed or (plan := plan_for(extents := space.extents(point))) is None:
                failed.add(point)
                continue
            plans[extents] = plan
            static += max(point, default=0) > 1 and not plan.steps.symbols
            if len(plans) > MOST_REGIONS or (space.is_large and static > _MOST_STATIC):
                raise _too_many(extents, is_static=not plan.steps.symbols)
            regions.append(space.region(plan))
            waiting |= dict.fromkeys(space.around(point, regions[-1]))
            served.add(point)
            break
        cells = space.unserved((point for point in waiting if point not in served), regions)
        before, waiting = waiting, dict.fromkeys(point for cell in cells for point in cell)
        served |= before.keys() - waiting.keys()
        probes = [point for cell in cells for point in _frontier(cell, served, failed)]
        probes += [point for cell in cells for point in _representatives(cell, failed)]
    return plans


def _too_many(extents: Extents, *, is_static: bool) -> ArgumentError:
    last = ", ".join(map(str, extents))
    return ArgumentError(
        f"the ranges in dynamic_shapes need more than {MOST_REGIONS} plans",
        note=f"the module cannot be traced with symbolic sizes at {last}" if is_static else f"the last was for {last}",
        help="narrow the ranges with Dim(min=, max=): sizes 0 and 1, also inside the model, and tensors of 2**30 "
        "elements have plans of their own. Declare a size that must divide by 8 as 8 * Dim(...), and fix any that the "
        "module loops over",
    )


def _frontier(cell: Sequence[_Point], served: set[_Point], failed: set[_Point]) -> Iterator[_Point]:
    """One point from each side on which the cell touches served shapes. An image may be just large enough there."""
    for axis, step in product(range(len(cell[0])), (-1, 1)):
        side = [point for point in cell if (*point[:axis], point[axis] + step, *point[axis + 1 :]) in served]
        if side and failed.isdisjoint(side):
            yield side[len(side) // 2]


def _representatives(cell: Sequence[_Point], failed: set[_Point]) -> list[_Point]:
    """No guard so far tells these apart. So if PyTorch fails at a few unlike ones, it is taken to fail at all."""
    ordered = sorted(cell, key=lambda point: (math.prod(size + 1 for size in point), point))
    roundest = max(ordered, key=lambda point: math.prod(math.gcd(size, 960) for size in point))
    chosen = dict.fromkeys((ordered[0], roundest, ordered[len(ordered) // 2], *ordered[1:3]))
    return [point for point in chosen if point not in failed][: max(_TRIES - len(failed.intersection(cell)), 0)]


class _Space:
    """The shapes that the rules allow. Extents with one root have one coordinate."""

    def __init__(self, example: Sequence[Sequence[int]], rules: Sequence[Sequence[Rule]]) -> None:
        ranges: dict[str, range] = {}
        values: dict[str, int] = {}

        def extent(place: tuple[int, int], size: int, rule: Rule) -> Any:
            if rule is None:
                return size
            name = rule.root or str(place)
            low = -((rule.offset - rule.low) // rule.scale)
            end = (int(min(rule.high, MOST_ELEMENTS)) - rule.offset) // rule.scale + 1
            known = ranges.get(name, range(low, end))
            ranges[name] = range(max(known.start, low), min(known.stop, end))
            values[name] = (size - rule.offset) // rule.scale
            return host.symbol(name) * rule.scale + rule.offset

        self._shapes = [
            [extent((number, axis), *pair) for axis, pair in enumerate(zip(shape, own, strict=True))]
            for number, (shape, own) in enumerate(zip(example, rules, strict=True))
        ]
        self._names, self._ranges, self.example = list(ranges), list(ranges.values()), tuple(values.values())
        self._evaluators = [*map(evaluator, self._shapes)]
        self._count = math.prod(map(len, self._ranges))
        self.is_large = self._count > MOST_REGIONS

    def _sizes(self, point: _Point) -> dict[str, int]:
        return dict(zip(self._names, point, strict=True))

    def extents(self, point: _Point) -> Extents:
        sizes = self._sizes(point)
        return tuple(tuple(shape(sizes)) for shape in self._evaluators)

    def _holds(self, point: _Point) -> bool:
        is_inside = all(size in allowed for size, allowed in zip(point, self._ranges, strict=True))
        return is_inside and all(math.prod(filter(None, shape)) <= MOST_ELEMENTS for shape in self.extents(point))

    def region(self, plan: Plan) -> list[Expr]:
        """The tests of the coordinates that the plan's shapes pass."""
        steps, shapes = plan.steps, self._shapes
        by_name = {name: shapes[number][axis] for name, (number, axis) in steps.symbols.items()}

        def placed(size: Any) -> Any:
            is_symbolic = isinstance(size, Expr)
            return host.substituted(size, {x: by_name[x.name] for x in size.variables}) if is_symbolic else size

        pairs = (
            pair
            for view, shape in zip(steps.inputs, shapes, strict=False)
            for pair in zip(view.shape, shape, strict=True)
        )
        tests = (*map(placed, steps.guards), *(binary("==", placed(a), b) for a, b in pairs))
        return [test for test in tests if isinstance(test, Expr)]

    def unserved(self, points: Iterable[_Point], regions: Sequence[Sequence[Expr]]) -> list[list[_Point]]:
        """The points outside all regions, grouped by which tests they pass."""
        numbers = {test: number for number, test in enumerate(dict.fromkeys(x for tests in regions for x in tests))}
        evaluate, cells = evaluator(numbers), dict[tuple[Any, ...], list[_Point]]()
        for point in points:
            cells.setdefault(tuple(evaluate(self._sizes(point))), []).append(point)
        return [x for passed, x in cells.items() if not any(all(passed[numbers[t]] for t in each) for each in regions)]

    # ---- Shapes to test ----

    def survey(self) -> Iterator[_Point]:
        if self._count <= _ALL_SHAPES:
            return filter(self._holds, product(*self._ranges))
        pairs = zip(self._ranges, self.example, strict=True)
        corners = product(*(dict.fromkeys((size, *allowed[:3], allowed[-1])) for allowed, size in pairs))
        draw = random.Random(0)

        def sample(allowed: range) -> int:
            size = round(math.exp(draw.uniform(0, math.log(len(allowed))))) - 1 + allowed.start
            return size - size % draw.choice((1, 1, 2, 8, 64))

        samples = (tuple(map(sample, self._ranges)) for _ in range(_SAMPLES))
        return filter(self._holds, (*islice(corners, _CORNERS), *samples))

    def around(self, point: _Point, tests: Sequence[Expr]) -> Iterator[_Point]:
        """Points that differ from this one along a line: one coordinate, or several that are equal."""
        if self._count <= _ALL_SHAPES:
            return
        differences = [evaluator([x.a - x.b]) for x in dict.fromkeys(y for x in tests for y in _comparisons(x))]
        alike = (tuple(k for k, other in enumerate(point) if other == size) for size in point)
        for axes in dict.fromkeys((*((axis,) for axis in range(len(point))), *alike)):
            allowed, start = self._ranges[axes[0]], point[axes[0]]

            def at(size: int, axes: Sequence[int] = axes) -> _Point:
                return tuple(size if axis in axes else own for axis, own in enumerate(point))

            sizes = [*allowed[:_NEARBY], *allowed[-2:], *range(start - _NEARBY, start + _NEARBY), *point]
            sizes += [2**bits for bits in range(MOST_ELEMENTS.bit_length())]
            for difference, end in product(differences, (allowed[0], allowed[-1])):
                edge = _sign_change(lambda size, f=difference: f(self._sizes(at(size)))[0], start, end)  # type: ignore[misc]
                sizes += range(edge - 2, edge + 3)
            yield from filter(self._holds, map(at, dict.fromkeys(sizes)))


def _comparisons(test: Expr) -> Iterator[Binary]:
    if isinstance(test, Binary) and test.op in COMPARISONS:
        yield test
    else:
        for operand in test.operands:
            yield from _comparisons(operand)


def _sign_change(function: Callable[[int], int], start: int, end: int) -> int:
    """By bisection, a place where the function's sign ceases to be that at `start`, or else `end`."""
    sign = (function(start) > 0) - (function(start) < 0)
    while abs(end - start) > 1:
        value = function(middle := (start + end) // 2)
        start, end = (middle, end) if (value > 0) - (value < 0) == sign else (start, middle)
    return end
