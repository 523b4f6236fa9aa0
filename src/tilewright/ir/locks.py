"""Locks for processes that fork. Only the forking thread lives on in the child, so nobody would release the others'."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

Lock = TypeVar("Lock")
_locks: WeakSet[Any] = WeakSet()


def fork_safe(lock: Lock) -> Lock:
    """A `threading.Lock` or `RLock`, which from now on is free in a forked child.

    What it guards must be usable whenever the holder is interrupted. The forking thread keeps its own `RLock`s.
    """
    _locks.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if not (hasattr(lock, "_is_owned") and lock._is_owned()):
            lock._at_fork_reinit()


class _ForkGate:
    """Any number of threads may be inside. A fork waits for them to leave, and meanwhile no other may enter."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._door, self._changed = threading.RLock(), threading.Condition()
        self._inside: set[int] = set()

    @contextmanager
    def entered(self) -> Iterator[None]:
        try:
            with self._door, self._changed:
                self._inside.add(threading.get_ident())
            yield
        finally:
            with self._changed:
                self._inside.discard(threading.get_ident())
                self._changed.notify_all()

    def close(self) -> None:
        self._door.acquire()
        with self._changed:
            self._changed.wait_for(lambda: self._inside <= {threading.get_ident()})

    def open(self) -> None:
        self._door.release()


_gate = _ForkGate()
# For a call of native code that releases the GIL, and whose own locks and state a child could not recover.
delaying_forks = _gate.entered

os.register_at_fork(after_in_child=_free_locks)
os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)
