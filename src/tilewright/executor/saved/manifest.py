"""Executables and their kernels as JSON, and back. docs/saved-engines.md describes the fields."""

import ctypes
import platform
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from tilewright.backends.cpu.writer import GEMM_FLAGS, INCLUDE, PROGRAM_FLAGS
from tilewright.backends.cuda.module import Im2colMode, Launch, TensorMap
from tilewright.errors import ArgumentError, ToolchainError
from tilewright.executor.executable import (
    Block,
    Choice,
    Executable,
    HostCall,
    Kernel,
    KernelLaunch,
    RangeCheck,
    Size,
    Step,
    Unbuilt,
    View,
)
from tilewright.executor.saved import file
from tilewright.executor.saved.file import Json
from tilewright.ir import host
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr
from tilewright.runtime import cxx
from tilewright.runtime.cpu import CpuExecutable, CpuKernel
from tilewright.runtime.cuda import GpuKernel

LAUNCH_FIELDS = (
    "name",
    "threads",
    "shared_bytes",
    "lone_bytes",
    "cluster",
    "persistent",
    "dependent",
    "may_halve",
    "cooperative",
)
MAP_FIELDS = ("argument", "element_bytes", "swizzle", "tf32")
_IM2COL_FIELDS = ("lower", "upper", "steps")


class Encoder:
    """Collects the `kernels`, `libraries` and `code` of the executables, each once however many use it."""

    def __init__(self) -> None:
        self.kernels: list[Json] = []
        self.libraries: list[Json] = []
        self.code: dict[str, bytes] = {}
        self._kernels: dict[Kernel, int] = {}
        self._libraries: dict[tuple[str, Sequence[str]], int] = {}
        self._names: dict[bytes, str] = {}

    def executable(self, executable: Executable, buffers: Mapping[Block, str]) -> Json:
        """`buffers` names the tensor of the file that holds each block of the state."""
        numbers = {block: number for number, block in enumerate(executable.state)}
        layouts: dict[tuple[Any, ...], int] = {}
        expressions: dict[Expr, tuple[str, Json]] = {}

        def size(value: Size) -> Json:
            if not (isinstance(value, Expr) and value.operands):
                return _tree(value)
            if value not in expressions:
                tree = host.node_tree(value, [*map(size, value.operands)])
                expressions[value] = f"%{len(expressions)}", tree
            return expressions[value][0]

        def argument(value: View | Size) -> Json:
            if not isinstance(value, View):
                return size(value)
            shape, strides = (tuple(map(size, sizes)) for sizes in (value.shape, value.strides))
            layout = str(value.dtype).removeprefix("torch."), shape, strides, size(value.offset)
            return [numbers.setdefault(value.block, len(numbers)), layouts.setdefault(layout, len(layouts))]

        def step(each: Step | Choice[Step]) -> Json:
            match each:
                case KernelLaunch(kernel, arguments, label):
                    return {"kernel": self._kernel(kernel), "arguments": [*map(argument, arguments)], "label": label}
                case Choice(selector, cases):
                    return {"selector": size(selector), "cases": [[*map(step, case)] for case in cases]}
                case HostCall(_, RangeCheck(operator), (indices,), _, ends):
                    return {"check_range": [*map(size, ends), operator], "tensor": argument(indices)}
            assert isinstance(each, Unbuilt)
            return None

        fields = {
            "symbols": executable.symbols,
            "guards": [*map(size, executable.guards)],
            "inputs": [*map(argument, executable.inputs)],
            "results": [*map(argument, executable.results)],
            "steps": [*map(step, executable.steps)],
        }
        blocks = [
            {"name": block.name, "bytes": size(block.bytes)} | ({"buffer": buffers[block]} if block in buffers else {})
            for block in numbers
        ]
        return fields | {
            "blocks": blocks,
            "updated": [k for block, k in numbers.items() if block in executable.updated],
            "layouts": [*layouts],
            "expressions": dict(expressions.values()),
        }

    def _kernel(self, kernel: Kernel) -> int:
        if kernel not in self._kernels:
            fields: Json
            if isinstance(kernel, GpuKernel):
                fields = {"cubin": self._code(kernel.cubin), "launches": [*map(_encode_launch, kernel.launches)]}
            elif isinstance(kernel, CpuExecutable):
                fields = {
                    "library": self._library(kernel.module.source, PROGRAM_FLAGS),
                    "gemms": [self._library(source, GEMM_FLAGS) for source in kernel.module.gemm_sources],
                    "faults": [message for message, _ in kernel.module.faults],
                }
            else:
                raise ArgumentError("the engine cannot be saved, because a kernel runs by way of the simulator")
            self._kernels[kernel] = len(self.kernels)
            self.kernels.append({"name": kernel.name, "types": kernel.types, **fields})
        return self._kernels[kernel]

    def _code(self, content: bytes) -> str:
        name = self._names.setdefault(content, f"{file.CODE}{len(self.code)}")
        self.code[name] = content
        return name

    def _library(self, source: str, flags: Sequence[str]) -> int:
        if (source, flags) not in self._libraries:
            self._libraries[source, flags] = len(self.libraries)
            binary = self._code(cxx.library_image(source, include=INCLUDE, flags=flags))
            whole = self._code(_with_headers(source, set()).encode())
            self.libraries.append({"binary": binary, "source": whole, "flags": list(flags)})
        return self._libraries[source, flags]


def _with_headers(source: str, included: set[str]) -> str:
    """C++ that stands alone, since a later release has other headers."""
    lines = []
    for line in source.splitlines():
        if not line.startswith('#include "'):
            lines += [line] * (line != "#pragma once")
        elif (name := line.split('"')[1]) not in included:
            included.add(name)
            header = next(folder / name for folder in INCLUDE if (folder / name).exists())
            lines.append(_with_headers(header.read_text(encoding="utf-8"), included))
    return "\n".join(lines)


def _tree(size: Size) -> Json:
    return host.to_tree(size) if isinstance(size, Expr) else size


def _encode_launch(launch: Launch) -> Json:
    def parameter(each: int | TensorMap) -> Json:
        if isinstance(each, int):
            return each
        im2col = each.im2col and {name: getattr(each.im2col, name) for name in _IM2COL_FIELDS}
        shape = {"sizes": [*map(_tree, each.sizes)], "strides": [*map(_tree, each.strides)], "box": each.box}
        return {name: getattr(each, name) for name in MAP_FIELDS} | shape | {"im2col": im2col}

    fields = {name: getattr(launch, name) for name in (*LAUNCH_FIELDS, "constants")}
    return fields | {"blocks": _tree(launch.blocks), "parameters": [*map(parameter, launch.parameters)]}


def _decode_launch(fields: Json) -> Launch:
    def parameter(each: Json) -> int | TensorMap:
        if isinstance(each, int):
            return each
        return TensorMap(
            sizes=tuple(map(host.from_tree, each["sizes"])),
            strides=tuple(map(host.from_tree, each["strides"])),
            box=tuple(each["box"]),
            im2col=each["im2col"] and Im2colMode(*(tuple(each["im2col"][name]) for name in _IM2COL_FIELDS)),
            **{name: each[name] for name in MAP_FIELDS},
        )

    return Launch(
        parameters=tuple(map(parameter, fields["parameters"])),
        blocks=host.from_tree(fields["blocks"]),
        constants=tuple(fields["constants"]),
        **{name: fields[name] for name in LAUNCH_FIELDS},
    )


def _cpu_libraries(manifest: Json, code: Mapping[str, bytes]) -> list[ctypes.CDLL]:
    """The stored binaries if this CPU has all that theirs had. Otherwise the stored source is compiled."""
    target, features = manifest["target"], cxx.processor_features()
    fits = target["machine"] == platform.machine() and bool(features) and features >= {*target["features"]} > set()

    def load(library: Json) -> ctypes.CDLL:
        if fits:
            with suppress(ToolchainError):  # It may need a newer C library.
                return cxx.load_library(code[library["binary"]])
        return cxx.build_library(code[library["source"]].decode(), flags=library["flags"])

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(load, manifest["libraries"]))


def decode_kernels(manifest: Json, code: Mapping[str, bytes]) -> list[Kernel]:
    """Nothing is put on a GPU yet."""
    target = manifest["target"]
    libraries = _cpu_libraries(manifest, code) if target["kind"] == "cpu" else []

    def kernel(fields: Json) -> Kernel:
        name, types = fields["name"], tuple(each and DType(each) for each in fields["types"])
        if target["kind"] == "cpu":
            gemms, faults = [libraries[k] for k in fields["gemms"]], [(text, None) for text in fields["faults"]]
            return CpuKernel(name, libraries[fields["library"]], gemms, types, faults)
        launches = tuple(map(_decode_launch, fields["launches"]))
        return GpuKernel(name, target["arch"], tuple(target["capability"]), code[fields["cubin"]], types, launches)

    return [*map(kernel, manifest["kernels"])]


def decode_executable(fields: Json, kernels: Sequence[Kernel]) -> tuple[Executable, dict[Block, str]]:
    """Also gives the name of the file's tensor for each block of the state."""
    expressions: dict[str, Expr] = {}

    def size(value: Json) -> Size:
        return (expressions[value] if value in expressions else host.symbol(value)) if isinstance(value, str) else value

    for name, (operator, *operands) in fields["expressions"].items():
        expressions[name] = host.from_tree([operator, *(expressions.get(each, each) for each in operands)])
    blocks = [Block(each["name"], size(each["bytes"])) for each in fields["blocks"]]
    buffers = {block: each["buffer"] for block, each in zip(blocks, fields["blocks"], strict=True) if "buffer" in each}
    layouts = [
        (getattr(torch, dtype), tuple(map(size, shape)), tuple(map(size, strides)), size(offset))
        for dtype, shape, strides, offset in fields["layouts"]
    ]

    def argument(each: Json) -> View | Size:
        return View(blocks[each[0]], *layouts[each[1]]) if isinstance(each, list) else size(each)

    def step(each: Json) -> Step | Choice[Step]:
        if each is None:
            return Unbuilt()
        if "kernel" in each:
            return KernelLaunch(kernels[each["kernel"]], tuple(map(argument, each["arguments"])), each.get("label", ""))
        if "selector" in each:
            return Choice(size(each["selector"]), tuple(tuple(map(step, case)) for case in each["cases"]))
        *ends, operator = each["check_range"]
        return HostCall("index check", RangeCheck(operator), (argument(each["tensor"]),), (), tuple(map(size, ends)))

    executable = Executable(
        tuple(map(step, fields["steps"])),
        tuple(map(argument, fields["inputs"])),
        tuple(map(argument, fields["results"])),
        tuple(buffers),
        frozenset(blocks[number] for number in fields["updated"]),
        {name: (position, axis) for name, (position, axis) in fields["symbols"].items()},
        tuple(map(size, fields["guards"])),
    )
    return executable, buffers
