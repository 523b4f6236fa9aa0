"""Builds for the ranges that an engine was declared for, or has seen, before any call needs it."""

import json
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import starmap
from weakref import WeakKeyDictionary

from tilewright.errors import ArgumentError
from tilewright.executor.ranges import Rule, Varying
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.engine.coverage import Extents, cover
from tilewright.runtime import cache

MOST_PLANS_AHEAD = 8
LIKELY_FACTOR, LIKELY_SIZE = 4, 1024  # A range with no end is searched to that many times the example, or to this size.


def observed_rules(seen: Collection[Extents]) -> list[list[Rule]]:
    """The ranges that some calls span. Extents that were always equal, or always a multiple of something, stay so.

    A batch that varies widely will sooner or later be the least, and a batch of 1 has a plan of its own.
    """

    def rule(axis: int, values: tuple[int, ...]) -> Rule:
        if len({*values}) == 1:
            return None
        low, high, step = min(values), max(values), math.gcd(*values)
        is_wide_batch = axis == 0 and high >= LIKELY_FACTOR * low
        return Varying(min(step, low) if is_wide_batch else low, high, root=str(values), scale=step)

    return [list(starmap(rule, enumerate(zip(*shapes, strict=True)))) for shapes in zip(*seen, strict=True)]


def _likely(rule: Rule, size: int, low: int) -> Rule:
    """`Dim.AUTO` declares no range. An empty or a huge shape is rare enough to wait for its plan."""
    if rule is None or not (rule.root or rule.high < math.inf):
        return None
    high = max(LIKELY_FACTOR * size, LIKELY_SIZE) if rule.high == math.inf else rule.high
    return replace(rule, low=max(rule.low, min(low, size)), high=high)


class Regions:
    """The regions that one kind of call has had plans for, in this process or an earlier one, each by a shape in it.

    A trace cannot be skipped, so a restarted server traces them all before its first answer, and none later.
    They `cover_traffic` once the shapes between many calls have been built for.
    """

    def __init__(self) -> None:
        self._shapes, self.cover_traffic = WeakKeyDictionary[Plan, Extents](), False

    @staticmethod
    def _name(plan: Plan) -> tuple[str, ...]:
        return "regions", cache.package_digest(), str(plan.key)

    def add(self, plan: Plan, extents: Sequence[Sequence[int]]) -> list[Extents]:
        """If it is the first plan, gives the shapes of those that it had beside it before."""
        if plan.key is None or not plan.steps.symbols or len(self._shapes) == MOST_PLANS_AHEAD:
            return []
        self._shapes[plan] = tuple(map(tuple, extents))
        if len(self._shapes) > 1:
            self.store()
        elif content := cache.load(self._name(plan)):
            self.cover_traffic, shapes = json.loads(content)
            return [tuple(map(tuple, each)) for each in shapes]
        return []

    def store(self) -> None:
        content = json.dumps([self.cover_traffic, [*dict.fromkeys(self._shapes.values())]]).encode()
        for plan in self._shapes:
            cache.store(self._name(plan), content)


def build_whole(plan: Plan) -> None:
    if plan.machine.target.kind != "sim":  # Its kernels are slow to build, and it has no speed to gain.
        plan.build_all()
        plan.executor.load()


def build_ahead(
    example: Sequence[Sequence[int]], rules: Sequence[Sequence[Rule]], plan_for: Callable[[Extents], Plan | None]
) -> None:
    """Images and texts near the example's size come first. A model that halves tiny ones has many regions for those."""
    plans: set[Plan] = set()

    def built(extents: Extents) -> Plan | None:
        if len(plans) < MOST_PLANS_AHEAD and (plan := plan_for(extents)):
            build_whole(plan)
            plans.add(plan)
            return plan
        return None

    for is_near in (True, False):
        narrowed = [
            [
                _likely(rule, size, max(size // LIKELY_FACTOR, 2) if is_near and axis else 1)
                for axis, (size, rule) in enumerate(zip(shape, own, strict=True))
            ]
            for shape, own in zip(example, rules, strict=True)
        ]
        with suppress(ArgumentError):  # The module cannot be traced with symbols, so each shape is a region.
            cover(example, narrowed, built)
