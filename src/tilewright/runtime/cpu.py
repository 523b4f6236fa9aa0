"""Builds and runs programs for the cpu target."""

import ctypes
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from tilewright.backends.cpu import CpuModule, lower_for_cpu
from tilewright.backends.cpu.writer import GEMM_FLAGS, INCLUDE, PROGRAM_FLAGS
from tilewright.errors import KernelFault, ResourceError, Span
from tilewright.ir.dtypes import DType
from tilewright.ir.program import Program
from tilewright.runtime.arguments import types_of
from tilewright.runtime.cxx import address, build_library

# Blocks run on torch's own OpenMP threads. A second pool would compete with them while they spin after each operator.
_TORCH = ctypes.CDLL(torch._C.__file__)
_PARALLEL = address(_TORCH, "GOMP_parallel") if hasattr(_TORCH, "GOMP_parallel") else None
_PAUSE_SOFT = 1  # omp_pause_resource_t
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags of proc_pid_stat(5)
_gemm_libraries: WeakValueDictionary[str, ctypes.CDLL] = WeakValueDictionary()


def _run_serially() -> None:
    global _PARALLEL
    _PARALLEL = None


def _is_a_fork() -> bool:
    status = Path("/proc/self/stat")
    return not status.exists() or bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


# GNU OpenMP would wait for ever, in a forked child, for the threads of its parent's pool. So the forking thread ends
# its pool, and each process starts another when it needs one. That takes OpenMP 5, and would itself wait for ever in a
# process that was forked before this import.
if hasattr(_TORCH, "omp_pause_resource_all") and not _is_a_fork():
    os.register_at_fork(before=lambda: _TORCH.omp_pause_resource_all(_PAUSE_SOFT))
else:
    os.register_at_fork(after_in_child=_run_serially)


class _Team(ctypes.Structure):
    _fields_ = (("run", ctypes.c_void_p), ("threads", ctypes.c_int))


def _gemm_library(source: str) -> ctypes.CDLL:
    """Programs with the same GEMM share one."""
    found = _gemm_libraries.get(source)
    return found or _gemm_libraries.setdefault(source, build_library(source, include=INCLUDE, flags=GEMM_FLAGS))


def _slot(dtype: DType | None) -> str:
    if dtype is None or dtype.kind == "uint":
        return "Q"
    return "d" if dtype.is_float else "q"


class CpuKernel:
    """A library's `run`, as `CpuModule` describes it. Saved engines rely on that function's signature.

    `types` has each scalar argument's, and None for a tensor. Several threads may call it at once.
    """

    def __init__(
        self,
        name: str,
        library: ctypes.CDLL,
        gemm_libraries: Sequence[ctypes.CDLL],
        types: Sequence[DType | None],
        faults: Sequence[tuple[str, Span | None]],
        span: Span | None = None,
    ) -> None:
        self.name, self.types, self._faults, self._span = name, types, faults, span
        self._run = library["run"]
        self._run.argtypes = (_Team, ctypes.c_char_p)
        self._gemm_libraries, self._gemms = gemm_libraries, [address(each, "multiply") for each in gemm_libraries]
        self._slots = struct.Struct("".join(map(_slot, types)) + "Q" * len(self._gemms))

    def run(self, *values: int | float) -> None:
        """Takes an address for each tensor."""
        status = self._run(_Team(_PARALLEL, torch.get_num_threads()), self._slots.pack(*values, *self._gemms))
        if status < 0:
            raise ResourceError(f"there is not enough memory for the tiles of `{self.name}`", self._span)
        if status > 0:
            raise KernelFault(*self._faults[status - 1])


class CpuExecutable(CpuKernel):
    """A module, compiled for this CPU."""

    def __init__(self, name: str, module: CpuModule, types: Sequence[DType | None], span: Span | None) -> None:
        self.module, self.source = module, module.source
        library = build_library(module.source, include=INCLUDE, flags=PROGRAM_FLAGS)
        gemm_libraries = [_gemm_library(source) for source in module.gemm_sources]
        super().__init__(name, library, gemm_libraries, types, module.faults, span)

    @staticmethod
    def of(program: Program) -> "CpuExecutable":
        return CpuExecutable(program.name, lower_for_cpu(program), types_of(program), program.span)

    def __reduce__(self) -> tuple[object, ...]:
        return CpuExecutable, (self.name, self.module, self.types, self._span)

    def __call__(self, *arguments: torch.Tensor | int | float) -> None:
        """Runs the kernels on the values of `program.arguments`, which the caller has checked."""
        self.run(*[value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments])
