"""Compiles a library's source folder, and writes the Makefile that does the same."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tilewright.errors import ToolchainError
from tilewright.runtime import cxx

_SHARED = ("-fPIC", "-fvisibility=hidden")
# The generated C runs once for each shape, and its functions are long: optimising it would only cost time.
_C_FILES = {"runtime/library.c": ("-std=gnu11", "-O2", "-pthread"), "model.c": ("-std=gnu11", "-O0")}
_LIBRARIES = ("-pthread", "-Wl,--as-needed", "-ldl", "-lm")
_NATIVE = "-march=native"
_HELP = "install gcc or clang, or set CC to the compiler's path"


def _units(kernel_flags: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """The options of each file to compile."""
    units = {path: (*cxx.FLAGS, *flags) for path, flags in kernel_flags.items()} | _C_FILES
    return {path: [*dict.fromkeys((*flags, *_SHARED))] for path, flags in units.items()}


def _object(path: str) -> str:
    return f"{os.path.splitext(path)[0]}.o"


def makefile(name: str, kernel_flags: Mapping[str, Sequence[str]]) -> str:
    units = _units(kernel_flags)
    lines = [
        f"# Builds lib{name}.so. To link the model into a program instead, link the objects.",
        *[f"ARCH ?= {_NATIVE}"] * bool(kernel_flags),
        f"OBJECTS = {' '.join(map(_object, units))}",
        f"\nlib{name}.so: $(OBJECTS)",
        f"\t$(CC) -shared -Wl,-soname,$@ $(LDFLAGS) -o $@ $^ {' '.join(_LIBRARIES)}",
    ]
    for path, flags in units.items():
        compiler, more = ("$(CC)", "$(CFLAGS)") if path in _C_FILES else ("$(CXX)", "$(CXXFLAGS)")
        options = " ".join(flags).replace(_NATIVE, "$(ARCH)")
        lines += [f"\n{_object(path)}: {path}", f"\t{compiler} {options} {more} -c -o $@ $<"]
    return "\n".join((*lines, ""))


def build(folder: Path, library: Path, kernel_flags: Mapping[str, Sequence[str]]) -> None:
    """It leaves no object behind."""
    units, c_compiler = _units(kernel_flags), shlex.split(os.environ.get("CC") or "cc")

    def run(*command: str) -> None:
        try:
            result = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
        except OSError as error:
            raise ToolchainError(f"the compiler `{command[0]}` does not start: {error.strerror}", help=_HELP) from None
        if result.returncode:
            raise ToolchainError(f"`{command[0]}` cannot build the library", note=result.stderr.strip()[:4000])

    def compiled(path: str) -> str:
        run(*(c_compiler if path in _C_FILES else cxx.find_compiler()), *units[path], "-c", "-o", _object(path), path)
        return _object(path)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compiled, units))
    run(*c_compiler, "-shared", f"-Wl,-soname,{library.name}", "-o", str(library), *objects, *_LIBRARIES)
    for each in objects:
        (folder / each).unlink()
