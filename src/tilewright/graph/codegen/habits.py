"""Steers a new shape towards the schedules of earlier ones, whose kernels are built already."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tilewright.kernels.core.launch import Schedule

Result = TypeVar("Result")
MOST_LOSS = 0.08  # A plan may take this much longer than with the best schedules, by the cost model.
# The kernels of a few new schedules take about as long to build as the plan took to make. For more than that, the loss
# must be larger, and is measured against the engine's longest plan.
FEW_NEW, LOSS_FOR_MANY = 12, 0.15
LAUNCH_CYCLES = 4000.0  # What the model leaves out of a launch, and of the small kernels that come with it.


class Habits:
    """The schedules that one engine has used. A `family` is a piece of work without the sizes that vary."""

    def __init__(self) -> None:
        self._known: dict[Hashable, dict[Any, None]] = {}
        self._settled: dict[tuple[Hashable, ...], Any] = {}  # Work that is planned again gets the same kernel.
        self._chosen: dict[tuple[Hashable, ...], Any] = {}
        self._losses: Counter[tuple[Hashable, Any]] = Counter()
        self._least_cycles = self._longest = 0.0

    def choose(self, family: Hashable, best: Schedule, cycles: Callable[[Schedule], float]) -> Schedule:
        least = cycles(best)
        work = family, best, least
        chosen: Schedule = self._settled.get(work) or min(self._known.get(family, (best,)), key=cycles)
        self._chosen[work] = chosen
        self._least_cycles += least + LAUNCH_CYCLES
        if work not in self._settled:
            self._losses[family, best] += round(cycles(chosen) - least)
        return chosen

    def settle(self, plan: Callable[[], Result]) -> Result:
        """Runs `plan`, which calls `choose`. If known schedules lose too much, it runs again with a few new ones.

        Choices do not bind the rest of their own plan, so an engine's first plan is the best that it knows.
        """
        self._chosen, self._losses, self._least_cycles = {}, Counter(), 0.0
        result = plan()
        self._longest = max(self._longest, self._least_cycles)
        if (left := self._losses.total()) > MOST_LOSS * self._least_cycles:
            for number, ((family, best), loss) in enumerate(self._losses.most_common()):
                if left > (MOST_LOSS * self._least_cycles if number < FEW_NEW else LOSS_FOR_MANY * self._longest):
                    self._known[family][best] = None
                    left -= loss
            result = plan()
        self._settled |= self._chosen
        for (family, *_), schedule in self._chosen.items():
            self._known.setdefault(family, {})[schedule] = None
        return result
