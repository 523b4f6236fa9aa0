"""Target `sim`: builds a CUDA module for the host, and runs it on the simulator's core."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from tilewright.backends.cuda.module import CudaModule
from tilewright.errors import ArgumentError
from tilewright.ir.locks import delaying_forks, fork_safe
from tilewright.ir.program import Program
from tilewright.runtime.cxx import build_library
from tilewright.sim import abi, driver, sources
from tilewright.sim.lines import KernelLines

_RESIDENT_CLUSTERS = 3  # Few, so that a persistent kernel's loop over tiles really loops.
_ONE_AT_A_TIME = fork_safe(threading.Lock())  # The core has one machine, and borrows the process's signal handlers.


def _build(source: sources.Source) -> ctypes.CDLL:
    return build_library(source.text, include=source.include, flags=source.flags)


@cache
def _core() -> ctypes.CDLL:
    core = _build(sources.core_source())
    core.tw_resume.restype = ctypes.POINTER(abi.Outcome)
    return core


def _seed() -> int:
    text = os.environ.get("TILEWRIGHT_SIM_SEED") or "0"
    if not text.isdecimal():
        raise ArgumentError(f"TILEWRIGHT_SIM_SEED must be a whole number, not {text!r}")
    return int(text)


def _run(launch: abi.Launch, lines: KernelLines) -> None:
    """The core returns every few milliseconds, which lets Ctrl-C through."""
    with _ONE_AT_A_TIME:
        core = _core()
        with delaying_forks():
            core.tw_start(ctypes.byref(launch))
        while True:
            with delaying_forks():
                outcome = core.tw_resume().contents
            if outcome.printed:
                print(outcome.printed.decode(errors="replace"), end="", file=sys.stdout, flush=True)
            if outcome.state == abi.FINISHED:
                return
            if outcome.state == abi.FAULTED:
                raise lines.fault(outcome.line, outcome.message.decode(), outcome.note.decode())


class SimExecutable:
    """Called with the values of `program.arguments`: CPU tensors and Python scalars, already checked.

    `check` sees the same values first, and raises what the CUDA text cannot show.
    """

    def __init__(
        self, program: Program, module: CudaModule, check: Callable[[Sequence[Any]], None] | None = None
    ) -> None:
        self.program, self.module, self._check = program, module, check
        with ThreadPoolExecutor(1) as pool:  # The first time, the core builds meanwhile.
            library = pool.submit(_build, sources.kernel_source(module))
            _core()
            self._library = library.result()
        self._lines = [KernelLines(module, launch) for launch in module.launches]

    @property
    def source(self) -> str:
        return self.module.source

    def __call__(self, *values: Any) -> None:
        if self._check:
            self._check(values)
        arguments = driver.Arguments(self.program.arguments, values)
        for launch, lines in zip(self.module.launches, self._lines, strict=True):
            blocks = arguments.evaluate(launch.blocks)
            if blocks <= 0:
                continue
            driver.check_launch(launch, self.module.arch, blocks)
            for index, tensor in enumerate(arguments.tensors):
                tensor.is_constant = index in launch.constants
            blocks = min(blocks, _RESIDENT_CLUSTERS * launch.cluster) if launch.persistent else blocks
            buffers = [
                abi.Allocation(each.name.encode(), each.offset, each.bytes, lines.declaration(each))
                for each in launch.allocations
            ]
            description = abi.Launch(
                entry=ctypes.cast(self._library[sources.entry_name(launch)], ctypes.c_void_p),
                parameters=(ctypes.c_void_p * len(launch.parameters))(*map(arguments.address, launch.parameters)),
                tensors=arguments.tensors,
                tensor_count=len(values),
                allocations=(abi.Allocation * len(buffers))(*buffers),
                allocation_count=len(buffers),
                blocks=blocks,
                threads=launch.threads,
                cluster=blocks if launch.cooperative else launch.cluster,  # The blocks that run together.
                shared_bytes=launch.shared_bytes,
                min_blocks=lines.min_blocks,
                dependent=launch.dependent,
                seed=_seed(),
            )
            _run(description, lines)
