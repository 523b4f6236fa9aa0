"""One pool of worker processes, for lowering, for NVRTC, and for trying kernels that might crash.

Threads are not enough for a large build, since lowering holds the GIL. This process is never forked: it may have
threads and a CUDA context. Nor is `multiprocessing` used, which would run the user's script again, and refuses
daemonic processes. The workers are forks of `server.py`, which is spawned once.
"""

import atexit
import itertools
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tilewright.compiler.workers import server
from tilewright.ir.pickling import pickled
from tilewright.runtime.cache import is_cache_enabled, package_digest

Result = TypeVar("Result")
FEWEST_WORKERS, MOST_WORKERS = 4, 32
_POLL_SECONDS = 0.01


def worker_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class JobError(Exception):
    """The job gave no result. `status` is its process's, if that ended."""

    def __init__(self, status: int | None = None) -> None:
        super().__init__(status)
        self.status = status


class _Server:
    def __init__(self) -> None:
        self.control, theirs = socket.socketpair()
        self.control.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        theirs.setblocking(True)
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self.has_greeted = self._has_forked = False
        # NumPy's BLAS would start threads. In a session of its own, the server does not get the terminal's Ctrl-C.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", server.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )

    @property
    def has_died(self) -> bool:
        return self.has_greeted and self.process.poll() is not None

    def is_ready(self, seconds: float) -> bool:
        """Raises `OSError` if it never will be."""
        if not self.has_greeted:
            poll = select.poll()
            poll.register(self.control, select.POLLIN)
            if poll.poll(1000 * seconds):
                with self._lock:
                    self._await_greeting()
        return self.has_greeted

    def _await_greeting(self) -> None:
        if not self.has_greeted and self.control.recv(len(package_digest())) != package_digest().encode():
            self.control.shutdown(socket.SHUT_RDWR)
            raise ConnectionError("the fork server did not start, or the source has changed since it was imported here")
        self.has_greeted = True

    def fork(self, channel: socket.socket) -> bytes:
        self._has_forked = True
        number = next(self._numbers).to_bytes(server.NUMBER_BYTES)
        socket.send_fds(self.control, [server.START + number], [channel.fileno()])
        return number

    def stop(self, number: bytes) -> int | None:
        with self._lock, suppress(OSError):
            self._await_greeting()
            self.control.send(server.STOP + number)
            if status := self.control.recv(server.NUMBER_BYTES):
                return int.from_bytes(status, signed=True)
        return None

    def close(self) -> None:
        self.control.close()
        if not self._has_forked:  # It may still be importing.
            self.process.kill()
        self.process.wait()


class Worker:
    """A process that serves one thread at a time, until it is closed. Making one may raise `OSError`."""

    def __init__(self) -> None:
        self._server = _pool.server()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(True)
            theirs.setblocking(True)
            self._number: bytes | None = self._server.fork(theirs)
            self._channel = Connection(ours.detach())
        self._channel.send((dict(os.environ), sys.path, is_cache_enabled()))

    def run(self, job: bytes, timeout: float | None = None) -> Any:
        """`job` is a pickled function and its arguments. After a crash or a `TimeoutError`, the worker is closed."""
        try:
            self._channel.send_bytes(job)
            answer = self._channel.recv_bytes() if self._channel.poll(timeout) else None
        except (EOFError, OSError):
            raise JobError(self.close()) from None
        if answer is None:
            self.close()
            raise TimeoutError
        if not answer:
            raise JobError
        return pickle.loads(answer)

    def close(self) -> int | None:
        """Ends the process, whatever it is doing, and gives its status."""
        number, self._number = self._number, None
        status = None if number is None else self._server.stop(number)
        self._channel.close()
        return status


class _Pool:
    """It has workers only while some thread is `building`."""

    def __init__(self) -> None:
        self._lock, self._working_here = threading.Lock(), threading.Lock()
        self._slots = threading.Semaphore(min(worker_count(), MOST_WORKERS))
        self._server: _Server | None = None
        self._idle: list[Worker] = []
        self.builds = 0

    def server(self) -> _Server:
        with self._lock:
            # One that could not start is not tried again.
            if self._server is not None and self._server.has_died:
                self._server.close()
                self._server = None
            if self._server is None:
                if getattr(sys, "frozen", False) or not sys.executable:  # It would be the application itself.
                    raise FileNotFoundError("there is no Python to run")
                self._server = _Server()
            return self._server

    def count_builds(self, change: int) -> None:
        with self._lock:
            self.builds += change
            idle, self._idle = ([], self._idle) if self.builds else (self._idle, [])
        if idle:  # Each takes some milliseconds to end, which the build need not wait for.
            threading.Thread(target=lambda: [worker.close() for worker in idle], daemon=True).start()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        while not self._is_ready():  # Meanwhile one job at a time is done here. More would only share the GIL.
            if self._working_here.acquire(blocking=False):
                try:
                    return function(*arguments)
                finally:
                    self._working_here.release()
        with suppress(JobError, OSError, RecursionError, pickle.PicklingError, AttributeError):
            result: Result = self._run(pickled((function, arguments)))
            return result
        return function(*arguments)

    def _is_ready(self) -> bool:
        if self._server is not None and self._server.has_greeted:
            return True
        with suppress(OSError):
            return self.server().is_ready(_POLL_SECONDS if self._working_here.locked() else 0)
        return True  # To fail at once.

    def _run(self, job: bytes) -> Any:
        with self._slots:
            with self._lock:
                worker = self._idle.pop() if self._idle else None
            worker = worker or Worker()
            try:
                result = worker.run(job)
            except BaseException:
                worker.close()
                raise
            with self._lock:
                self._idle.append(worker)
        self.count_builds(0)
        return result

    def close(self) -> None:
        if self._server is not None:
            self._server.close()


_pool = _Pool()


def _after_fork() -> None:
    """A child gets a server of its own, and must not keep its parent's alive."""
    global _pool
    if _pool._server is not None:
        _pool._server.control.close()
        _pool._server.process.returncode = 0  # It is not this process's to wait for.
    _pool = _Pool()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(lambda: _pool.close())


def is_worth_workers(programs: int) -> bool:
    return min(worker_count(), programs) >= FEWEST_WORKERS


def start_early(programs: int) -> None:
    """Lets the server import while the caller prepares a build of about this many programs. It returns at once."""
    if is_worth_workers(programs):
        with suppress(OSError):
            _pool.server()


@contextmanager
def building(programs: int) -> Iterator[None]:
    """Threads are about to compile this many programs. If that is enough, `call` uses workers meanwhile."""
    pool, change = _pool, int(is_worth_workers(programs))
    pool.count_builds(change)
    try:
        yield
    finally:
        pool.count_builds(-change)


def call(function: Callable[..., Result], *arguments: object) -> Result:
    """`function(*arguments)`, which has no side effect. A job that fails or crashes in a worker is done again here."""
    return _pool.call(function, *arguments) if _pool.builds else function(*arguments)
