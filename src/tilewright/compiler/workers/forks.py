"""Does jobs in forked processes, which never touch the GPU. Nothing may depend on their getting done.

The processes fork each other, as a tree, so the caller pays for one fork.
"""

import os
import signal
import socket
import threading
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import NoReturn

Job = Callable[[], bytes]
PATIENCE_SECONDS = 30.0  # A fork may inherit a lock that another thread held, and then never finishes.
_NUMBER_BYTES, _LONGEST_MESSAGE = 4, 1 << 17


def forked(jobs: Sequence[Job], processes: int) -> Generator[tuple[int, bytes], None, None]:
    """The position and the result of each job, as it is done. Closing the generator stops the others."""
    news, report = socket.socketpair(type=socket.SOCK_SEQPACKET)
    leader, left = 0, len(jobs)
    try:
        with report, warnings.catch_warnings(), suppress(OSError):
            warnings.simplefilter("ignore")  # Python warns of forking beside threads; see PATIENCE_SECONDS.
            leader = os.fork() or _lead(jobs, processes, report)
            os.setpgid(leader, leader)
        news.settimeout(PATIENCE_SECONDS)
        with suppress(TimeoutError):
            while left and (message := news.recv(_LONGEST_MESSAGE)):
                left -= 1
                yield int.from_bytes(message[:_NUMBER_BYTES]), message[_NUMBER_BYTES:]
    finally:
        news.close()
        if leader and left:
            with suppress(OSError):
                os.killpg(leader, signal.SIGKILL)
        if leader:
            threading.Thread(target=_reap, args=([leader],), daemon=True).start()


def _reap(processes: Sequence[int]) -> None:
    for process in processes:
        with suppress(ChildProcessError):
            os.waitpid(process, 0)


def _lead(jobs: Sequence[Job], processes: int, report: socket.socket) -> NoReturn:
    """Becomes that many processes. A pipe holds the number of the next job, for whichever is free."""
    children: list[int] = []
    try:
        os.setpgid(0, 0)
        report.settimeout(PATIENCE_SECONDS)
        take, put = os.pipe()
        os.write(put, bytes(_NUMBER_BYTES))
        while processes > 1:
            child, half = os.fork(), processes // 2
            children, processes = ([*children, child], processes - half) if child else ([], half)
        while True:
            number = int.from_bytes(label := os.read(take, _NUMBER_BYTES))
            os.write(put, (number + 1).to_bytes(_NUMBER_BYTES))
            if number >= len(jobs):
                break
            if len(message := label + jobs[number]()) <= _LONGEST_MESSAGE:
                report.send(message)
    finally:
        report.close()
        _reap(children)
        os._exit(0)
