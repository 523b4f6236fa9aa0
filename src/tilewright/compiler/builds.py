"""The executables of one program: one for each target, and for each set of irregular tensors that calls have met."""

import threading
from typing import Any

from tilewright.backends.cpu import needs_threads
from tilewright.backends.cuda.chips import CHIPS, Feature
from tilewright.backends.cuda.module import CudaModule, CudaOptions
from tilewright.compiler import modules
from tilewright.compiler.options import Options
from tilewright.compiler.targets import Target
from tilewright.compiler.workers import pool
from tilewright.errors import ArgumentError, InternalError, ProgramError
from tilewright.ir.limits import refusing_deep_recursion
from tilewright.ir.locks import fork_safe
from tilewright.ir.memo import memoised
from tilewright.ir.program import Program
from tilewright.mistakes import Checker
from tilewright.passes.aliases import merge_aliases
from tilewright.passes.assumptions import assume_regular
from tilewright.passes.divisions import check_divisions
from tilewright.runtime import nvrtc
from tilewright.runtime.cpu import CpuExecutable
from tilewright.runtime.cuda import CudaExecutable
from tilewright.runtime.launcher import always_irregular
from tilewright.runtime.simulated import SimExecutable

# Thread-level code runs on "cpu" by way of the simulator, as the plainest chip with the most shared memory.
_THREADS_ON_CPU = CHIPS["sm_90"]
_CLUSTERS_ON_CPU = CHIPS["sm_90a"].without(Feature.WGMMA | Feature.TMA)


class Builds:
    """Targets are resolved ones. `irregular` is as in `CudaOptions`."""

    def __init__(self, program: Program, options: Options) -> None:
        self.program, self.options = program, options
        self._executables: dict[tuple[Target, frozenset[int]], Any] = {}
        self._lock = fork_safe(threading.Lock())

    @memoised
    def _needs_threads(self) -> bool:
        return needs_threads(self.program)

    @memoised
    def _checker(self) -> Checker:
        checker = Checker(self.program, races=self.options.check_races)
        checker.warn()
        return checker

    def module(self, target: Target, irregular: frozenset[int] = frozenset()) -> CudaModule | None:
        """The CUDA code that `target` runs, if it runs any."""
        options = self._cuda_options(target, irregular)
        return None if options is None else modules.lower(self.program, options)

    def _cuda_options(self, target: Target, irregular: frozenset[int]) -> CudaOptions | None:
        if sizes := self.program.on_chip_sizes:
            raise ArgumentError(f"`{self.program.name}` has no code until a call gives the size `{sizes[0].name}`")
        if target.kind == "cpu" and not self._needs_threads:
            return None
        simulated = _CLUSTERS_ON_CPU if any(kernel.cluster for kernel in self.program.kernels) else _THREADS_ON_CPU
        return self.options.for_cuda(target.chip or simulated, irregular | always_irregular(self.program))

    def takes_any_tensor(self, target: Target) -> bool:
        """Whether one variant serves regular and irregular tensors alike."""
        return target.kind == "cpu" and not self.program.on_chip_sizes and not self._needs_threads

    def executable(self, target: Target, irregular: frozenset[int] = frozenset()) -> Any:
        if self.takes_any_tensor(target):
            key = target, irregular - frozenset(map(self.program.arguments.index, self.program.tensors))
        else:
            key = target, irregular | always_irregular(self.program)
        with self._lock:
            if key not in self._executables:
                with refusing_deep_recursion(self.program.name, self.program.span):
                    self._executables[key] = self._build(*key)
            return self._executables[key]

    def runnable(self, target: Target, irregular: frozenset[int]) -> Any:
        """The executable for a call."""
        self._checker.check_runnable()
        return self.executable(target, irregular)

    def _build(self, target: Target, irregular: frozenset[int]) -> Any:
        checker = self._checker
        program = merge_aliases(self.program, irregular)
        program = program if target.kind == "cuda" else check_divisions(program)
        try:
            if (options := self._cuda_options(target, irregular)) is None:
                return CpuExecutable.of(assume_regular(program, irregular, aligned=False))
            if target.kind == "cuda":
                compiled = pool.call(modules.compiled, program, options, self.options.flags, nvrtc.release())
                return CudaExecutable(self.program, *compiled)
            check = checker.check_call if target.kind == "sim" and checker.suspects else None
            return SimExecutable(self.program, pool.call(modules.lower, program, options), check)
        except InternalError as error:
            if not self.program.sources:
                raise
            message = f"`{self.program.name}` does not compile with the C++ that it imports"
            raise ProgramError(message, error.span or self.program.span, note=error.note or error.message) from None
