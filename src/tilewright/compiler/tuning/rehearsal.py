"""Tries a kernel in another process first, if it could take this one down.

A fault on a GPU ends the process's use of it, external code may end the process, and an endless loop keeps its
device. The compiler masks every global access, so most programs can do none of that, and need no other process.
"""

import io
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from tilewright.compiler.kernel import JITKernel
from tilewright.ir.expr import TRUE, Access, Buffer, Expr, Extern
from tilewright.ir.loops import inside
from tilewright.ir.pickling import pickled
from tilewright.ir.program import Program
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import Assert, Atomic, Region, Stmt, Store, While
from tilewright.ir.visit import subexpressions, walk


def _accesses(stmt: Stmt) -> Iterator[tuple[Buffer, Sequence[Expr]]]:
    for each in (stmt, *subexpressions(*stmt.expressions)):
        if isinstance(each, Access | Store | Atomic):
            yield each.buffer, each.indices
    for region in (each for each in vars(stmt).values() if isinstance(each, Region)):
        yield region.buffer, region.element([counter("i", extent) for extent in region.shape])


def may_crash(program: Program) -> bool:
    """Whether it has an assertion, a `while`, external code, a raw address or an unproved on-chip index."""
    return any(
        isinstance(stmt, Assert | While)
        or any(isinstance(expr, Extern) for expr in subexpressions(*stmt.expressions))
        or any(buffer.absolute for buffer in stmt.effects.touches)
        or any(buffer.scope != "global" and inside(buffer, index) is not TRUE for buffer, index in _accesses(stmt))
        for kernel in program.kernels
        for stmt in walk(kernel.body)
    )


class Rehearsal:
    """The other process, which is started when it is first needed, and again after each crash."""

    def __init__(self, timeout: float, gpu: int | None) -> None:
        self._timeout, self._gpu = timeout, gpu
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def close(self) -> None:
        if self._child is not None:
            (process, channel), self._child = self._child, None
            process.kill()
            process.wait()
            channel.close()

    def failure(self, kernel: JITKernel, options: Mapping[str, Any], inputs: Sequence[Any]) -> str:
        """How the kernel, compiled with `options`, crashes or overruns. The caller will meet lesser failures itself."""
        if kernel.target.startswith("sim") or not may_crash(kernel.program):
            return ""
        process, channel = self._child = self._child or _start()
        job, tensors = pickled((kernel.prim_func, {**options, "target": kernel.target})), io.BytesIO()
        torch.save(list(inputs), tensors)
        try:
            channel.send((job, tensors.getvalue(), self._gpu))
            channel.recv()
        except (EOFError, OSError):  # It cannot get as far as the launch, as when a GPU serves only one process.
            self.close()
            return ""
        try:
            reason: str = channel.recv() if channel.poll(self._timeout) else f"it took more than {self._timeout} s"
        except EOFError:
            reason = f"it ended its process with status {process.wait()}"
        if reason:
            self.close()
        return reason


def _start() -> tuple["subprocess.Popen[bytes]", Connection]:
    """`multiprocessing` would run the user's script again, and a fork cannot use the GPU."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-c", f"from {__name__} import _serve; _serve({theirs.fileno()})"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment, stdout=subprocess.DEVNULL)
    return process, Connection(ours.detach())


def _serve(descriptor: int) -> None:
    """Answers each job twice: when the kernel is built, and when it has run."""
    channel = Connection(descriptor)
    with suppress(EOFError):
        while True:
            job, tensors, gpu = channel.recv()
            if gpu is not None:
                torch.cuda.set_device(gpu)
            (func, options), inputs = pickle.loads(job), torch.load(io.BytesIO(tensors), weights_only=False)
            kernel = JITKernel(func, **options)
            channel.send("")
            with suppress(Exception):
                kernel(*inputs)
            try:
                if gpu is not None:
                    torch.cuda.synchronize()
                channel.send("")
            except RuntimeError as error:
                channel.send(f"it faulted on the GPU: {str(error).splitlines()[0]}")
