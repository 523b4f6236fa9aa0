"""Tries a kernel in another process first, if it could take this one down.

A fault on a GPU ends the process's use of it, external code may end the process, and an endless loop keeps its
device. The compiler masks every global access, so most programs can do none of that, and need no other process.
"""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.workers.pool import JobError, Worker
from tilewright.ir.expr import TRUE, Access, Buffer, Expr, Extern
from tilewright.ir.loops import inside
from tilewright.ir.pickling import pickled
from tilewright.ir.program import Program
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import Assert, Atomic, Region, Stmt, Store, While
from tilewright.ir.visit import subexpressions, walk
from tilewright.language import PrimFunc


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
    """Takes a worker when one is first needed, and another after each crash."""

    def __init__(self, timeout: float, gpu: int | None) -> None:
        self._timeout, self._gpu = timeout, gpu
        self._worker: Worker | None = None

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def failure(self, kernel: JITKernel, options: Mapping[str, Any], inputs: Sequence[Any]) -> str:
        """How the kernel, compiled with `options`, crashes or overruns. The caller will meet lesser failures itself."""
        if kernel.target.startswith("sim") or not may_crash(kernel.program):
            return ""
        tensors = io.BytesIO()
        torch.save(list(inputs), tensors)
        job = kernel.prim_func, {**options, "target": kernel.target}, tensors.getvalue(), self._gpu
        try:
            worker = self._worker = self._worker or Worker()
            worker.run(pickled((_prepare, job)))
        except (JobError, OSError):  # It cannot get as far as the launch, as when a GPU serves only one process.
            self.close()
            return ""
        try:
            reason: str = worker.run(pickled((_launch, (self._gpu,))), self._timeout)
        except TimeoutError:
            reason = f"it took more than {self._timeout} s"
        except JobError as error:
            reason = f"it ended its process with status {error.status}"
        if reason:
            self.close()
        return reason


_prepared: list[Callable[[], object]] = []  # In the worker.


def _prepare(func: PrimFunc, options: Mapping[str, Any], tensors: bytes, gpu: int | None) -> None:
    if gpu is not None:
        torch.cuda.set_device(gpu)
    _prepared.append(partial(JITKernel(func, **options), *torch.load(io.BytesIO(tensors), weights_only=False)))


def _launch(gpu: int | None) -> str:
    call = _prepared.pop()
    with suppress(Exception):
        call()
    try:
        if gpu is not None:
            torch.cuda.synchronize()
    except RuntimeError as error:
        return f"it faulted on the GPU: {str(error).splitlines()[0]}"
    return ""
