"""The fork server, a script that `pool.py` runs. It has one thread and never touches a GPU, so it is safe to fork.

It imports the lowering and NVRTC but not PyTorch, which would take five times as long. When the client's end of the
control socket closes, for whatever reason, it kills its workers and exits.
"""

import gc
import os
import pickle
import signal
import socket
import sys
import types
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

START, STOP = b"+", b"-"
NUMBER_BYTES = 8


def serve(control: socket.socket) -> None:
    """Greets with the digest of the source that it has imported.

    A request is `START` or `STOP`, and a worker's number. `START` brings its socket, and `STOP` gets its status.
    """
    workers: dict[bytes, int] = {}
    try:
        control.sendall(import_module("tilewright.runtime.cache").package_digest().encode())
        while (request := socket.recv_fds(control, 1 + NUMBER_BYTES, 1))[0]:
            message, descriptors = request[:2]
            if message.startswith(START):
                workers[message[1:]] = os.fork() or _work(control, descriptors[0])
                os.close(descriptors[0])
            else:
                control.send(_stop(workers.pop(message[1:])).to_bytes(NUMBER_BYTES, signed=True))
    finally:
        for worker in workers.values():
            _stop(worker)


def _stop(worker: int) -> int:
    os.kill(worker, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


def _work(control: socket.socket, descriptor: int) -> NoReturn:
    """Takes on the client's environment. Then answers each call with its result, or with nothing if it raises."""
    try:
        control.close()
        channel = Connection(descriptor)
        environment, sys.path[:], has_cache = channel.recv()
        os.environ.clear()
        os.environ.update(environment)
        cache, pickling = import_module("tilewright.runtime.cache"), import_module("tilewright.ir.pickling")
        (cache.enable_cache if has_cache else cache.disable_cache)()
        while True:
            job, answer = channel.recv_bytes(), b""
            with suppress(Exception):
                function, arguments = pickle.loads(job)
                answer = pickling.pickled(function(*arguments))
            channel.send_bytes(answer)
    finally:
        os._exit(0)


def _preload() -> None:
    package = types.ModuleType("tilewright")  # Its own `__init__` would import everything.
    package.__path__ = [str(Path(__file__).parents[2])]
    sys.modules.setdefault("tilewright", package)
    import_module("tilewright.compiler.modules")
    import_module("tilewright.ir.pickling")
    with suppress(Exception):  # The client says what is wrong, if it needs NVRTC.
        import_module("tilewright.runtime.nvrtc").version()


if __name__ == "__main__":
    gc.disable()  # Workers are short-lived, and the collector would copy the pages that they share.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The client may ignore it, and then no status could be read.
    _preload()
    with suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
