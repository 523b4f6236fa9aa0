"""The system's C++ compiler: source text in, a loaded library out."""

import _ctypes
import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tilewright.errors import InternalError, ToolchainError
from tilewright.runtime.cache import cached

# Generic tuning keeps GCC from using gather instructions. GCC 12 gives one a wrong mask, so that it loads nothing,
# when the load's condition is the same for the whole loop.
_PROCESSOR = ("-march=native", "-mtune=generic")
FLAGS = ("-std=c++17", "-O2", *_PROCESSOR, "-fPIC", "-fno-strict-aliasing", "-fno-math-errno", "-pipe", "-w")
_HELP = "install g++ or clang++, or set CXX to the compiler's path"


def find_compiler() -> tuple[str, ...]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]) is None:
            raise ToolchainError(f"CXX names the C++ compiler `{chosen[0]}`, which was not found", help=_HELP)
        return tuple(chosen)
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return (path,)
    raise ToolchainError("the cpu and sim targets need a C++ compiler, and there is none on PATH", help=_HELP)


def _run(command: Sequence[str], source: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ToolchainError(f"the C++ compiler `{command[0]}` does not start: {error}", help=_HELP) from None


@cache
def _identity(compiler: tuple[str, ...]) -> str:
    """The predefined macros, which give the compiler's version and every feature of this processor that it uses."""
    result = _run([*compiler, *FLAGS, "-x", "c++", "-E", "-dM", "-"], "")
    if result.returncode or "__cplusplus" not in result.stdout:
        raise ToolchainError(f"`{shlex.join(compiler)}` does not compile C++17", note=result.stderr.strip(), help=_HELP)
    return "\n".join(sorted(result.stdout.splitlines()))


def _compile(compiler: Sequence[str], source: str, flags: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        output = Path(folder) / "library.so"
        command = [*compiler, *FLAGS, "-shared", "-o", str(output), "-x", "c++", "-", "-x", "none"]
        result = _run([*command, *flags], source)
        if result.returncode == 0:
            return output.read_bytes()
        if _run(command, "").returncode:  # The source is not to blame: there may be no linker, or no room on disk.
            message = f"`{shlex.join(compiler)}` cannot build a shared library"
            raise ToolchainError(message, note=result.stderr.strip()[-4000:], help=_HELP)
        raise InternalError("the generated C++ does not compile", note=result.stderr.strip()[:4000])


@cache
def processor_features() -> frozenset[str]:
    """What Linux says of the processor, such as "avx2". It is known without a compiler."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return frozenset(
        next((line.partition(":")[2] for line in lines if line.startswith(("flags", "Features"))), "").split()
    )


def build_library(source: str, *, include: Sequence[Path] = (), flags: Sequence[str] = ()) -> ctypes.CDLL:
    return load_library(library_image(source, include=include, flags=flags))


def library_image(source: str, *, include: Sequence[Path] = (), flags: Sequence[str] = ()) -> bytes:
    """Compiles `source` for this processor, or finds it in the disk cache.

    `include` lists folders of headers. `flags` come last, so they override ours.
    """
    compiler = find_compiler()
    headers = [path for folder in include for path in sorted(folder.iterdir()) if path.is_file()]
    texts = [text for path in headers for text in (path.name, path.read_text(encoding="utf-8"))]
    key = ["c++", _identity(compiler), shlex.join([*compiler[1:], *FLAGS, *flags]), *texts, source]
    return cached(key, lambda: _compile(compiler, source, [*(f"-I{folder}" for folder in include), *flags]))


def load_library(image: bytes) -> ctypes.CDLL:
    """Each call loads a copy of its own, which lasts as long as the result or any function taken from it.

    A process may map only some 65,000 areas of memory, and each library takes five.
    """
    with tempfile.NamedTemporaryFile(prefix="tilewright-", suffix=".so") as file:
        file.write(image)
        file.flush()
        try:
            library = ctypes.CDLL(file.name)
        except OSError as error:
            if "undefined symbol" in str(error):
                raise InternalError(f"the generated library does not load: {error}") from None
            hint = "set TMPDIR to a folder from which programs may run"
            raise ToolchainError(f"a compiled kernel does not load: {error}", help=hint) from None
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def address(library: ctypes.CDLL, function: str) -> int:
    """It is good only while the caller keeps `library`."""
    return ctypes.c_void_p.from_buffer_copy(library[function]).value or 0
