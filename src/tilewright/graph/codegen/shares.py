"""Guesses what share of a plan's time each kind of call takes, which says how large its closed set may be."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import median

from tilewright.graph.ir.nodes import TemplateCall, types_of
from tilewright.graph.passes.groups import Group
from tilewright.ir.size import hint

LEAST_WORK, MOST_WORK = 1 / 2, 16  # Against the median call's. Hints are too rough to tell more.
TIME_POWER = 0.7  # A short call's time is partly latency.


def _likeness(call: TemplateCall, group: Group) -> Hashable:
    """Roughly, calls that agree on this share their kernels."""
    constants = (size for each in call.operands for size in each.sizes if isinstance(size, int) and size != 1)
    return call.template, *constants, len(group.members), len(group.partials)


def shares_of_time(groups: Sequence[Group]) -> dict[Group, float]:
    """For each group that calls a template: the share of all the calls like it."""
    calls = {group: call for group in groups for call in group.anchors if isinstance(call, TemplateCall)}
    work = {group: hint(call.template.multiply_adds(types_of(call.operands))) for group, call in calls.items()}
    kinds = {group: _likeness(call, group) for group, call in calls.items()}
    typical, times = median([each for each in work.values() if each > 0] or [1]), defaultdict[Hashable, float](float)
    for group, kind in kinds.items():
        times[kind] += min(max(work[group] / typical, LEAST_WORK), MOST_WORK) ** TIME_POWER
    total = sum(times.values())
    return {group: times[kind] / total for group, kind in kinds.items()}
