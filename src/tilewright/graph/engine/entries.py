"""An engine's entries, indexed for the search before each call, and bounded by the memory that they hold."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence

from tilewright.graph.engine.entry import Entry

MOST_BYTES = 512 << 20
MOST_STATES = 32  # For one set of arguments. A call that matches none must check them all.


class Entries:
    """It iterates from the one that was used longest ago."""

    def __init__(self) -> None:
        self._all: OrderedDict[Entry, None] = OrderedDict()
        self._alike: dict[Hashable, list[Entry]] = {}  # With the last used first.
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._all)

    @property
    def latest(self) -> Entry:
        return next(reversed(self._all))

    def candidates(self, key: Hashable, shapes: Hashable) -> Sequence[Entry]:
        """Those for just these shapes, and those with symbolic sizes."""
        return [*self._alike.get((key, shapes), ()), *self._alike.get((key, None), ())]

    def use(self, entry: Entry) -> None:
        self._all.move_to_end(entry)
        if (alike := self._alike[entry.key, entry.shapes])[0] is not entry:
            alike.remove(entry)
            alike.insert(0, entry)

    def add(self, entry: Entry) -> None:
        alike = self._alike.setdefault((entry.key, entry.shapes), [])
        alike.insert(0, entry)
        self._all[entry] = None
        self._bytes += entry.bytes
        for stale in [each for each in alike if each.region == entry.region][MOST_STATES:]:
            self._remove(stale)
        while self._bytes > MOST_BYTES and len(self._all) > 1:
            self._remove(next(iter(self._all)))

    def _remove(self, entry: Entry) -> None:
        entry.forget_graphs()
        del self._all[entry]
        self._bytes -= entry.bytes
        self._alike[entry.key, entry.shapes].remove(entry)
        if not self._alike[entry.key, entry.shapes]:
            del self._alike[entry.key, entry.shapes]

    def clear(self) -> None:
        for entry in list(self._all):
            self._remove(entry)
