"""Does jobs in forked processes, for what they leave in the disk cache. Nothing may depend on their getting done.

The processes never touch the GPU. They fork each other, as a tree, so the caller pays for one fork and carries on.
"""

import os
import select
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

Job = Callable[[], object]
PATIENCE_SECONDS = 30.0  # A fork may inherit a lock that another thread held, and then never finishes.
_NUMBER_BYTES = 4


@contextmanager
def forked(jobs: Sequence[Job], processes: int) -> Iterator[Iterator[int]]:
    """Starts the jobs at once, and gives the position of each as it is done. Leaving early stops the others."""
    news, report = os.pipe()
    leader, left = 0, set(range(len(jobs)))

    def finished() -> Iterator[int]:
        waiting = select.poll()
        waiting.register(news)
        while left and waiting.poll(1000 * PATIENCE_SECONDS) and (number := _receive(news)) is not None:
            left.remove(number)
            yield number

    try:
        with warnings.catch_warnings(), suppress(OSError):
            warnings.simplefilter("ignore")  # Python warns of forking beside threads; see PATIENCE_SECONDS.
            leader = os.fork() or _lead(jobs, processes, report)
            os.setpgid(leader, leader)
        os.close(report)
        yield finished()
    finally:
        os.close(news)
        if leader and left:
            with suppress(OSError):
                os.killpg(leader, signal.SIGKILL)
        if leader:
            threading.Thread(target=_reap, args=([leader],), daemon=True).start()


def _send(pipe: int, number: int) -> None:
    os.write(pipe, number.to_bytes(_NUMBER_BYTES))


def _receive(pipe: int) -> int | None:
    return int.from_bytes(data) if (data := os.read(pipe, _NUMBER_BYTES)) else None


def _reap(processes: Sequence[int]) -> None:
    for process in processes:
        with suppress(ChildProcessError):
            os.waitpid(process, 0)


def _lead(jobs: Sequence[Job], processes: int, report: int) -> NoReturn:
    """Becomes that many processes. A pipe holds the number of the next job, for whichever is free."""
    children: list[int] = []
    try:
        os.setpgid(0, 0)
        take, put = os.pipe()
        _send(put, 0)
        while processes > 1:
            child, half = os.fork(), processes // 2
            children, processes = ([*children, child], processes - half) if child else ([], half)
        while (number := _receive(take)) is not None:
            _send(put, number + 1)
            if number >= len(jobs):
                break
            jobs[number]()
            _send(report, number)
    finally:
        os.close(report)
        _reap(children)
        os._exit(0)
