"""The kernel object: a compiled tile program that is called like a function."""

from __future__ import annotations

import logging
import operator
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from tilewright.backends.cuda.module import CudaModule
from tilewright.compiler.builds import Builds
from tilewright.compiler.options import Options
from tilewright.compiler.report import KernelReport, Report
from tilewright.compiler.targets import Target, TargetLike
from tilewright.compiler.torch_op import (
    Definition,
    as_operator,
    dispatch_modes,
    enrol,
    is_dynamo_tracing,
    is_script_tracing,
    opaque,
)
from tilewright.compiler.tuning.profiler import Profiler
from tilewright.compiler.tuning.supply import TensorSupplyType
from tilewright.compiler.workers import pool
from tilewright.errors import ArgumentError, TilewrightError, ToolchainError
from tilewright.ir.expr import Buffer, Var
from tilewright.ir.memo import memoised
from tilewright.ir.program import Program
from tilewright.language import PrimFunc
from tilewright.language.types.values import Value, shown
from tilewright.runtime import driver, nvrtc
from tilewright.runtime.cuda import CudaExecutable
from tilewright.runtime.launcher import DeviceKind, Launcher

log = logging.getLogger("tilewright")
_EXECUTION_BACKENDS = (None, "auto", "tvm_ffi", "cython", "nvrtc", "ctypes", "dlpack")


@dataclass(frozen=True)
class KernelParam:
    """A parameter of a kernel. A scalar's shape is empty, and a run-time extent is an expression."""

    name: str
    shape: list[int | Value]
    dtype: torch.dtype

    @staticmethod
    def of(param: Buffer | Var) -> KernelParam:
        extents = param.shape if isinstance(param, Buffer) else ()
        return KernelParam(param.name, list(map(shown, extents)), param.dtype.as_torch())

    def torch_dtype(self) -> torch.dtype:
        return self.dtype


class JITKernel:
    """Compiles `func` at once. A call takes its parameters in order, apart from those that `out_idx` names.

    Without `check_overlap`, the caller promises that no tensor shares an element with another that is written.
    `target_host` and `execution_backend` are accepted for TileLang's sake, and change nothing.
    """

    # The autotuner sets these.
    config: dict[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None

    @opaque
    def __init__(
        self,
        func: PrimFunc,
        out_idx: int | Sequence[int] | None = None,
        *,
        target: TargetLike = "auto",
        pass_configs: Mapping[str, Any] | None = None,
        compile_flags: str | Sequence[str] | None = None,
        check_overlap: bool = True,
        target_host: object = None,
        execution_backend: str | None = None,
        verbose: bool | None = False,
    ) -> None:
        if not isinstance(getattr(func, "program", None), Program):
            raise ArgumentError(
                f"only a @T.prim_func can be compiled, not {func!r:.80}",
                help="call a factory to get its program, or decorate it with @tw.jit",
            )
        if execution_backend not in _EXECUTION_BACKENDS:
            raise ArgumentError(f"unknown execution_backend {execution_backend!r}", help="leave it out")
        started = time.perf_counter()
        self.prim_func, self.program = func, func.program
        self.out_idx = _outputs(self.program, out_idx)
        flags = [compile_flags] if isinstance(compile_flags, str) else compile_flags or ()
        self._configured = PrimFunc(
            self.program, {**func.pass_configs, **(pass_configs or {})}, [*func.compile_flags, *flags]
        )
        options = Options.parse(self._configured.pass_configs, self._configured.compile_flags)
        self._builds = Builds(self.program, options)
        self._builds_for = cache(lambda *sizes: Builds(self.program.with_sizes(sizes), options))
        self._requested = Target.parse(target)
        self._target = self._requested.resolve()
        self._check_overlap = check_overlap
        self._launchers: dict[tuple[DeviceKind, bool], Launcher] = {}
        self._call = self._launcher(self.device_kind).call
        self._handle = enrol(self)
        if not self.program.on_chip_sizes:
            self._builds.executable(self._target)
        seconds = time.perf_counter() - started
        level = logging.WARNING if verbose else logging.INFO
        log.log(level, "compiled `%s` for %s in %.2f s", self.program.name, self._target, seconds)

    @opaque
    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if named:
            message = f"`{self.program.name}` takes its arguments by position, but was given `{next(iter(named))}=`"
            raise ArgumentError(message, self.program.span)
        if is_dynamo_tracing():
            from tilewright.compiler import under_dynamo

            return under_dynamo.call(self._handle, arguments, {}, may_be_a_factory=False)
        return self._operator(*arguments) if dispatch_modes() or is_script_tracing() else self._call(*arguments)

    @memoised
    def _operator(self) -> Callable[..., Any]:
        return as_operator(
            Definition(self._configured, self.out_idx, self._requested), self._launcher(self.device_kind)
        )

    def __deepcopy__(self, memo: object) -> JITKernel:
        """Like a function, a kernel is shared by the copies of a module that holds it."""
        return self

    def __repr__(self) -> str:
        return f"<kernel {self.program.name} for {self.target}>"

    @property
    def target(self) -> str:
        return str(self._target)

    @property
    def device_kind(self) -> DeviceKind:
        """Where the tensors of `target` live."""
        return "cuda" if self._target.kind == "cuda" else "cpu"

    @property
    def params(self) -> list[KernelParam]:
        return [KernelParam.of(param) for param in self.program.params]

    # ---- Launching ----

    def _launcher(self, kind: DeviceKind, poison: bool = False) -> Launcher:
        if (kind, poison) not in self._launchers:
            select, elsewhere = partial(self._select, kind), partial(self._elsewhere, kind, poison)
            self._launchers[kind, poison] = Launcher(
                self.program, self.out_idx, kind, select, elsewhere, poison, self._check_overlap
            )
        return self._launchers[kind, poison]

    def _builds_at(self, *on_chip_sizes: int) -> Builds:
        """A shared buffer's size decides its layout and its offset, so each such size has builds of its own."""
        if not on_chip_sizes:
            return self._builds
        builds = self._builds = self._builds_for(*on_chip_sizes)
        return builds

    def _select(self, kind: DeviceKind, device: int, irregular: frozenset[int]) -> Callable[..., object]:
        target = self._requested.resolve(torch.device(f"cuda:{device}" if kind == "cuda" else "cpu"))

        @cache
        def launch_for(*sizes: int) -> Any:
            executable = self._builds_at(*sizes).runnable(target, irregular)
            return executable.bind(device) if isinstance(executable, CudaExecutable) else executable

        positions = [self.program.arguments.index(size) for size in self.program.on_chip_sizes]
        return (lambda *values: launch_for(*(values[n] for n in positions))(*values)) if positions else launch_for()

    def _elsewhere(self, kind: DeviceKind, poison: bool, given: Sequence[object]) -> object:
        """Answers a call with a tensor that is not where the launcher for `kind` wants it."""
        first = next(value.device.type for value in given if isinstance(value, torch.Tensor))
        arguments = self._launcher(kind).arguments
        if self._requested.kind == "auto" and first in ("cuda", "cpu"):
            kind = "cuda" if first == "cuda" else "cpu"
            if len({value.device for value in given if isinstance(value, torch.Tensor)}) == 1:
                return self._launcher(kind, poison).call(*given)
        elif self._requested.kind == "cuda":
            driver.require_gpu()
        raise arguments.wrong_device(given, kind, self.target)

    # ---- Inspection ----

    def report(self) -> Report:
        """The instructions chosen, the schedule, the resources used, and each fast path that was missed."""
        module = self._builds.module(self._target)
        if module is None:
            return Report(self.program.name, self.target)
        binary = nvrtc.build(module, self._builds.options.flags)
        kernels = tuple(KernelReport.of(launch, binary.usage(launch.name)) for launch in module.launches)
        return Report(self.program.name, self.target, kernels)

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """CUDA C++, or on "cpu" C++."""
        module = self._builds.module(self._target)
        return module.source if module else str(self._builds.executable(self._target).source)

    def get_host_source(self) -> str:
        """The Python that checks a call and launches it."""
        executable, source = self._builds.executable(self._target), self._launcher(self.device_kind).source
        return f"{source}\n{executable.host_source}" if isinstance(executable, CudaExecutable) else source

    def show_source(self, which: str = "kernel") -> None:
        if which not in ("kernel", "host", "both"):
            raise ArgumentError(f'show_source takes "kernel", "host" or "both", not {which!r}')
        if which != "host":
            print(self.get_kernel_source())
        if which != "kernel":
            print(self.get_host_source())

    def export_sources(self, kernel_path: str | Path | None = None, host_path: str | Path | None = None) -> None:
        if kernel_path is None and host_path is None:
            raise ArgumentError("export_sources needs a kernel_path, a host_path, or both")
        if kernel_path is not None:
            _write(kernel_path, self.get_kernel_source())
        if host_path is not None:
            _write(host_path, self.get_host_source())

    def export_ptx(self, path: str | Path) -> None:
        _write(path, nvrtc.ptx(self._cuda_module(), self._builds.options.flags))

    def export_sass(self, path: str | Path) -> None:
        _write(path, _disassemble(nvrtc.build(self._cuda_module(), self._builds.options.flags).cubin))

    def _cuda_module(self) -> CudaModule:
        if module := self._builds.module(self._target):
            return module
        raise ArgumentError(
            f'`{self.program.name}` was compiled for "{self.target}", so it has no GPU code',
            help='target="cuda -arch=sm_90a" compiles without a GPU',
        )

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        return Profiler(self, tensor_supply_type)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """Calls the kernel, or `func`, on generated inputs."""
        return self.get_profiler().run_once(func)


def compile(func: PrimFunc, out_idx: int | Sequence[int] | None = None, **options: Any) -> JITKernel:
    """Compiles a `@T.prim_func`. The options are those of `JITKernel`."""
    return JITKernel(func, out_idx, **options)


def par_compile(
    funcs: Iterable[PrimFunc],
    out_idx: int | Sequence[int] | None = None,
    *,
    num_workers: int | None = None,
    ignore_error: bool = False,
    **options: Any,
) -> list[Any]:
    """Compiles several programs at once, and keeps their order. With `ignore_error`, one that fails gives None."""
    return build_each(lambda func: JITKernel(func, out_idx, **options), funcs, num_workers, ignore_error)


def build_each(
    build: Callable[[Any], JITKernel], items: Iterable[Any], num_workers: int | None, ignore_error: bool
) -> list[Any]:
    def attempt(item: Any) -> JITKernel | None:
        try:
            return build(item)
        except TilewrightError as error:
            if not ignore_error:
                raise
            log.warning("%s was skipped: %s", "a program" if isinstance(item, PrimFunc) else item, error)
            return None

    items, count = list(items), num_workers or pool.worker_count()
    with pool.building(min(len(items), count)), ThreadPoolExecutor(count) as threads:
        return list(threads.map(attempt, items))


def _outputs(program: Program, out_idx: int | Sequence[int] | None) -> list[int]:
    """`out_idx` as a list of positions counted from the front."""
    if out_idx is None:
        return []
    name, count = program.name, len(program.params)
    try:
        named = [operator.index(each) for each in (out_idx if isinstance(out_idx, Sequence) else [out_idx])]
    except TypeError:
        raise ArgumentError(f"out_idx must be an int or a list of ints, not {out_idx!r}", program.span) from None
    if named and program.results:
        raise ArgumentError(f"`{name}` declares its outputs with T.empty, so it takes no out_idx", program.span)
    for index in named:
        if not -count <= index < count:
            raise ArgumentError(f"out_idx {index} is out of range: `{name}` has {count} parameters", program.span)
        if isinstance(param := program.params[index], Var):
            raise ArgumentError(f"out_idx {index} names `{param.name}`, which is not a tensor", program.span)
    positions = [index % count for index in named]
    if len(set(positions)) < len(positions):
        raise ArgumentError(f"out_idx {named} names a parameter of `{name}` twice", program.span)
    return positions


def _write(path: str | Path, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def _disassemble(cubin: bytes) -> str:
    beside_torch = Path(torch.__file__).parents[1] / "nvidia" / "cu13" / "bin"
    tool = shutil.which("nvdisasm") or shutil.which("nvdisasm", path=beside_torch)
    if tool is None:
        raise ToolchainError("nvdisasm was not found", help="pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = subprocess.run([tool, "--print-code", file.name], capture_output=True, text=True, check=False)
    if done.returncode:
        raise ToolchainError("nvdisasm failed", note=done.stderr.strip())
    return done.stdout
