"""Finds two iterations of one `T.Parallel` whose order would change the result. Stores of one value do not race."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tilewright.errors import Span
from tilewright.ir.expr import Buffer, Var
from tilewright.ir.stmt import Parallel
from tilewright.mistakes import values
from tilewright.mistakes.memory import Mistake, element_text
from tilewright.mistakes.values import KNOWN, OPAQUE, Array, Value

_MOST_EXAMINED = 16  # Contested elements of one buffer, and first and last stores to one of them.


@dataclass(frozen=True)
class _Site:
    """One execution of a load or a store, by all the iterations."""

    buffer: Buffer
    indices: Sequence[Value]
    value: Value
    is_store: bool
    span: Span | None


@dataclass(frozen=True)
class _Touch:
    """One iteration's access. A load has the value from before the loop."""

    iteration: int
    bits: int
    level: int
    site: _Site


def _differ(a: _Touch, b: _Touch, buffer: Buffer) -> bool:
    return (
        a.bits != b.bits and a.level == b.level and (a.level != OPAQUE if buffer.dtype.is_float else a.level == KNOWN)
    )


def _conflicts(touches: Sequence[_Touch], buffer: Buffer) -> Iterator[tuple[_Touch, _Touch]]:
    """Among the accesses of one element, in program order: an access, and another iteration's store."""
    stores = [touch for touch in touches if touch.site.is_store]
    rivals = stores[:_MOST_EXAMINED] + stores[_MOST_EXAMINED:][-_MOST_EXAMINED:]
    latest: dict[int, _Touch] = {}
    for touch in touches:
        if touch.site.is_store:
            latest[touch.iteration] = touch
            continue
        own = latest.get(touch.iteration)
        for rival in rivals:
            if rival.iteration != touch.iteration and (
                _differ(own, rival, buffer) if own else rival.bits != touch.bits
            ):
                yield touch, rival
    one, *others = latest.values()
    yield from ((other, one) for other in others if _differ(one, other, buffer))


class AccessLog:
    """The accesses that one run of a loop surely makes, to the buffers that it stores to.

    A load counts only in the iterations that use its value: in a compare-and-swap, half of them load and do nothing.
    """

    def __init__(self, loop: Parallel, iterations: Array) -> None:
        self.loop, self.iterations = loop, iterations
        self._sites: list[_Site] = []
        self._counting: dict[int, Array] = {}  # For each site, in which iterations.
        self._behind: dict[Var, dict[int, Array]] = {}  # The loads that would count if a name were used.

    @property
    def size(self) -> int:
        return len(self._counting) * int(self.iterations.size)

    def add(
        self, buffer: Buffer, indices: Sequence[Value], value: Value, happens: Array, is_store: bool, span: Span | None
    ) -> None:
        for index in indices:
            happens = happens & (index.level != OPAQUE)
        self._counting[len(self._sites)] = happens
        self._sites.append(_Site(buffer, indices, value, is_store, span))

    @contextmanager
    def naming(self, var: Var) -> Iterator[None]:
        outer, self._counting = self._counting, {}
        yield
        self._behind[var], self._counting = self._counting, outer

    def use(self, var: Var, happens: Array) -> None:
        for site, loaded in self._behind.get(var, {}).items():
            self._counting[site] = self._counting.get(site, False) | (loaded & happens)

    def _accesses(self) -> dict[Buffer, list[Array]]:
        """For each site, in program order, the rows: element, iteration, bits, level and site."""
        found = defaultdict(list)
        for number in sorted(self._counting):
            site = self._sites[number]
            element = values.hashed("element", *(index.bits for index in site.indices))
            counts, *rows = np.broadcast_arrays(
                self._counting[number], element, self.iterations, site.value.bits, site.value.level, number
            )
            found[site.buffer].append(np.stack([row[counts] for row in rows]))
        return found

    def check(self) -> None:
        is_store = np.array([site.is_store for site in self._sites])
        for buffer, parts in self._accesses().items():
            rows = np.concatenate(parts, axis=1)
            rows = rows[:, np.argsort(rows[0], kind="stable")]
            element, iteration, bits, _, site = rows
            if not element.size:
                continue
            starts = np.flatnonzero(np.r_[True, element[1:] != element[:-1]])
            is_contested = np.logical_or.reduceat(is_store[site], starts)
            for column in (iteration, bits):
                is_contested &= np.minimum.reduceat(column, starts) != np.maximum.reduceat(column, starts)
            ends = np.r_[starts[1:], element.size]
            for group in sorted(np.flatnonzero(is_contested), key=lambda k: iteration[starts[k]])[:_MOST_EXAMINED]:
                accesses = rows[1:, starts[group] : ends[group]].T.tolist()
                touches = [_Touch(who, held, level, self._sites[where]) for who, held, level, where in accesses]
                for touch, store in _conflicts(touches, buffer):
                    raise self._report(buffer, touch, store)

    def _name(self, touch: _Touch) -> str:
        position = np.unravel_index(touch.iteration, self.iterations.shape)
        return ", ".join(f"{var.name}={index}" for var, index in zip(self.loop.vars, position, strict=True))

    def _report(self, buffer: Buffer, touch: _Touch, store: _Touch) -> Mistake:
        element = element_text(buffer, store.site.indices, self.iterations == store.iteration)
        if touch.site.is_store:
            what = f"iterations ({self._name(store)}) and ({self._name(touch)}) store different values to {element}"
            help = "use a T.reduce function or an atomic, or give each iteration an element of its own"
        else:
            what = f"iteration ({self._name(touch)}) reads {element}, which iteration ({self._name(store)}) writes"
            help = "write the results to another buffer, or split the loop in two"
        note = "" if store.site.span == touch.site.span else f"the other store is at {store.site.span}"
        return Mistake(f"race in T.Parallel: {what}", touch.site.span, note=note, help=help)
