"""CUDA text to machine code through NVRTC, and what ptxas says of the result."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from tilewright.backends.cuda.module import INCLUDE, CudaModule
from tilewright.errors import ArgumentError, InternalError, TilewrightError, ToolchainError
from tilewright.ir.locks import delaying_forks
from tilewright.runtime.cache import cached

_SOURCE_NAME = "kernel.cu"
_INCLUDE_FOLDERS = (INCLUDE, INCLUDE.parents[1] / "include")
_FLAGS = ("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v")


@dataclass(frozen=True)
class Usage:
    """What ptxas gave one kernel. `serialised` holds its remarks on wgmma that it serialised, or had to fence."""

    registers: int
    spill_bytes: int
    stack_bytes: int
    serialised: tuple[str, ...]


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    log: str

    def usage(self, kernel: str) -> Usage:
        figures = re.search(
            rf"Function properties for {kernel}\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores, "
            r"(\d+) bytes spill loads.*?Used (\d+) registers",
            self.log,
            re.DOTALL,
        )
        if figures is None:
            raise InternalError(f"ptxas said nothing of `{kernel}`", note=self.log)
        stack, stores, loads, registers = map(int, figures.groups())
        remarks = re.findall(r"\(C75\d\d\).*", self.log)
        ours = [remark for remark in remarks if f"'{kernel}'" in remark or not re.search(r"function '\w+'", remark)]
        return Usage(registers, max(stores, loads), stack, tuple(ours))


@cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc  # Imported on first use, for the sake of start-up time.

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise ToolchainError(
            "NVRTC, NVIDIA's run-time compiler, was not found",
            note=str(error).strip(),
            help="pip install cuda-bindings nvidia-cuda-nvrtc",
        ) from None
    return nvrtc


def _call(name: str, *arguments: object) -> Any:
    status, *values = getattr(_bindings(), name)(*arguments)
    if status:
        raise ToolchainError(f"{name} failed with {status.name}")
    return values[0] if len(values) == 1 else tuple(values)


@cache
def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def capabilities() -> list[tuple[int, int]]:
    """Of the chips that it can compile for."""
    return [divmod(each, 10) for each in _call("nvrtcGetSupportedArchs")]


def release() -> str:
    """Stands for NVRTC's version in the cache, since loading the library takes longer than all the rest of a hit.

    PyTorch's wheels fix the NVRTC that is installed, and the bindings decide which major version is loaded.
    """
    import torch  # Workers compile without it.

    try:
        from cuda.bindings import __version__
    except ImportError:
        return str(version())  # That says what is missing.
    return f"{__version__} {torch.version.cuda}"


@cache
def _headers() -> dict[str, str]:
    paths = (path for folder in _INCLUDE_FOLDERS for path in sorted(folder.glob("*.*h")))
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def _fetch(program: object, product: str) -> bytes:
    content = bytearray(_call(f"nvrtcGet{product}Size", program))
    _call(f"nvrtcGet{product}", program, content)
    return bytes(content)


@delaying_forks()
def _compile(module: CudaModule, flags: Sequence[str], product: Literal["CUBIN", "PTX"]) -> tuple[bytes, str]:
    headers = {**_headers(), "wgmma.cuh": module.wgmma_header}
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    # A hit in NVRTC's own cache, which came with 12.9, would skip ptxas and so its log.
    options = [f"--gpu-architecture={module.arch}", *_FLAGS, *["--no-cache"] * (version() >= (12, 9)), *flags]
    program = _call("nvrtcCreateProgram", module.source.encode(), _SOURCE_NAME.encode(), len(names), texts, names)
    try:
        (status,) = _bindings().nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise _refusal(module, flags, status.name, log.strip())
        return _fetch(program, product), log
    finally:
        _call("nvrtcDestroyProgram", program)


def _refusal(module: CudaModule, flags: Sequence[str], status: str, log: str) -> TilewrightError:
    if status == "NVRTC_ERROR_INVALID_OPTION" or "Unknown option" in log:
        if flags and "gpu-architecture" not in log:
            return ArgumentError(f"NVRTC refuses the compile flags {list(flags)}", note=log)
        return ToolchainError("NVRTC {}.{} cannot compile for {}".format(*version(), module.arch), note=log)
    if status == "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE":
        return ToolchainError("NVRTC is not installed whole", note=log, help="reinstall nvidia-cuda-nvrtc")
    found = re.search(rf"{_SOURCE_NAME}\((\d+)\): error", log)
    line = int(found[1]) if found else 0
    return InternalError(
        "NVRTC rejected the code that Tilewright generated; this is a bug in Tilewright",
        module.spans[line - 1] if 0 < line <= len(module.spans) else None,
        note=log,
    )


def build(module: CudaModule, flags: Sequence[str] = (), compiler: str = "") -> Binary:
    """Compiles through the disk cache. `compiler` is `release()`, for a process that has no PyTorch to ask."""

    def entry() -> bytes:
        cubin, log = _compile(module, flags, "CUBIN")
        return b"\0".join((log.encode(), cubin))

    texts = module.source, module.wgmma_header, *_headers().values()
    key = "cubin", compiler or release(), module.arch, *_FLAGS, *flags, *texts
    log, _, cubin = cached(key, entry).partition(b"\0")
    return Binary(cubin, log.decode())


def ptx(module: CudaModule, flags: Sequence[str] = ()) -> str:
    return _compile(module, flags, "PTX")[0].rstrip(b"\0").decode()
