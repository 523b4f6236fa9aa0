"""Closed sets of schedules, from which a launch picks by its sizes alone.

A set is a `Table`: a decision tree over symbolic sizes, with schedules at its leaves. Where sizes are integers, or
their bounds leave one entry, the functions here give that entry itself. So one heuristic serves both kinds of size.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from tilewright.ir.size import Size, lookup, lower_bound, upper_bound
from tilewright.kernels.core.launch import Queue, Schedule

Leaf = TypeVar("Leaf", bound=Hashable, covariant=True)


@dataclass(frozen=True)
class Table(Generic[Leaf]):
    """The entry for the first of the ascending `limits` that `key` does not exceed, or else the one more entry."""

    key: Size
    limits: tuple[int, ...]
    entries: tuple["Leaf | Table[Leaf]", ...]


Schedules: TypeAlias = Schedule | Table[Schedule]


def _between(key: Size, low: float, high: float, limits: Sequence[int], entry: Callable[[int], Any]) -> Any:
    """The table for a `key` that lies from `low` to `high`, without the entries that no launch can reach."""
    first, last = bisect_left(limits, low), bisect_left(limits, high)
    ends = low - 1, *limits[first:last], high
    entries = [_knowing(entry(first + k), key, ends[k] + 1, ends[k + 1]) for k in range(last - first + 1)]
    steps = [k for k in range(last - first) if entries[k] != entries[k + 1]]
    kept = tuple(entries[k] for k in (*steps, -1))
    return Table(key, tuple(limits[first + k] for k in steps), kept) if steps else kept[0]


def _knowing(schedules: object, key: Size, low: float, high: float) -> Any:
    if isinstance(schedules, Table) and schedules.key == key:
        return _between(key, low, high, schedules.limits, schedules.entries.__getitem__)
    if isinstance(schedules, Table) and any(isinstance(each, Table) for each in schedules.entries):
        entries = [_knowing(each, key, low, high) for each in schedules.entries]
        return _between(schedules.key, -math.inf, math.inf, schedules.limits, entries.__getitem__)
    return schedules


def table(key: Size, limits: Sequence[int], entry: Callable[[int], Schedules[Schedule]]) -> Schedules[Schedule]:
    """`entry(k)` is for the `k`-th range of `key`. It is asked only about those that `key` can lie in."""
    found: Schedules[Schedule] = _between(key, lower_bound(key), upper_bound(key), limits, entry)
    return found


def up_to(key: Size, limit: int, within: Schedules[Schedule], beyond: Schedules[Schedule]) -> Schedules[Schedule]:
    return table(key, (limit,), (within, beyond).__getitem__)


def by_class(key: Size, limits: Sequence[int], rule: Callable[[int], Schedules[Schedule]]) -> Schedules[Schedule]:
    """`rule` of the largest value in each class of `key`. Twice its start stands for the last, which has no end."""
    if isinstance(key, int):
        return rule(key)
    ends, most = (*limits, 2 * limits[-1]), upper_bound(key)
    return table(key, limits, lambda k: rule(min(ends[k], most)))


def mapped(schedules: Schedules[Schedule], rule: Callable[[Any], Any]) -> Any:
    """The set with `rule` of each schedule in its place, which may be a set too."""
    if not isinstance(schedules, Table):
        return rule(schedules)
    entries = schedules.entries
    return table(schedules.key, schedules.limits, lambda k: mapped(entries[k], rule))


def _leaves(schedules: object) -> Iterator[Any]:
    if isinstance(schedules, Table):
        for each in schedules.entries:
            yield from _leaves(each)
    else:
        yield schedules


def cases(schedules: Schedules[Schedule]) -> list[Schedule]:
    """The distinct schedules of a set."""
    return list(dict.fromkeys(_leaves(schedules)))


def picked(schedules: Schedules[Schedule], size: Callable[[Any], Size]) -> Size:
    """That `size` of whichever schedule the launch picks."""
    if not isinstance(schedules, Table):
        return size(schedules)
    return lookup(schedules.key, schedules.limits, [picked(each, size) for each in schedules.entries])


def switch(queue: Queue, schedules: Schedules[Schedule], emit: Callable[[Queue, Schedule], None]) -> None:
    """Issues the work under whichever schedule the launch picks."""
    if not isinstance(schedules, Table):
        return emit(queue, schedules)
    numbers = {each: number for number, each in enumerate(cases(schedules))}
    issues = [lambda queue, each=each: emit(queue, each) for each in numbers]
    return queue.switch(picked(schedules, numbers.__getitem__), issues)
