"""Runs a CUDA module on a GPU.

All that a launch needs is built once: the configuration, a cell for each argument, the tensor maps, and the table of
their addresses. The function that launches is generated, and only stores what has changed since the last call.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

import torch

from tilewright.backends.cuda.chips import CHIPS
from tilewright.backends.cuda.module import CudaModule, Launch, TensorMap
from tilewright.errors import ResourceError, Span, ToolchainError
from tilewright.ir import host
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import const
from tilewright.ir.memo import memoised
from tilewright.ir.program import Program
from tilewright.runtime import cuda_graph, driver, nvrtc
from tilewright.runtime.arguments import types_of
from tilewright.runtime.gpu_module import GpuModule

MAX_BLOCKS = 2**31 - 1


@dataclass(eq=False)
class GpuKernel:
    """A program's machine code, and how to launch it. `types` has each scalar argument's, and None for a tensor."""

    name: str
    arch: str
    capability: tuple[int, int]
    cubin: bytes = field(repr=False)
    types: tuple[DType | None, ...]
    launches: tuple[Launch, ...]
    span: Span | None = None
    _modules: dict[int, GpuModule] = field(default_factory=dict, init=False)  # They stay loaded while this lives.

    def __reduce__(self) -> tuple[object, ...]:
        return GpuKernel, (self.name, self.arch, self.capability, self.cubin, self.types, self.launches, self.span)

    def load(self, device: int) -> GpuModule:
        """Does the slow part of `bind`. `device` must be the current one."""
        driver.enter_context(device)
        if device not in self._modules:
            self._check_chip(device)
            self._code  # noqa: B018
            self._modules[device] = GpuModule.load(self.cubin, self.launches, device)
        return self._modules[device]

    def bind(self, device: int) -> Callable[..., None]:
        """A function that launches, given an address for each tensor argument, and the scalars.

        It has a parameter block of its own. It is for this thread alone, while `device` is the current one, as now.
        """
        loaded, cells = self.load(device), [_cell(dtype) for dtype in self.types]
        scope: dict[str, Any] = {
            "DEVICE": device,
            "current_stream": driver.current_stream,
            "module": loaded,
            "builders": cuda_graph.builders,
            "launch_function": cuda_graph.launch_function,
            "cuLaunchKernelEx": driver.entry("cuLaunchKernelEx"),
            "replace_address": driver.entry("cuTensorMapReplaceAddress"),
            "failure": driver.failure,
            "too_many": self._too_many,
            "bits_of": _bits_of,
            **{f"cell{index}": cell for index, cell in enumerate(cells)},
        }
        for number, launch in enumerate(self.launches):
            scope |= {f"{name}_{number}": value for name, value in self._prepare(launch, cells, loaded).items()}
        exec(self._code, scope)
        run: Callable[..., None] = scope["run"]
        return run

    def _prepare(self, launch: Launch, cells: Sequence[Any], loaded: GpuModule) -> dict[str, object]:
        config, resident = loaded.configure(launch)
        state: dict[str, object] = {"function": loaded.functions[launch.name], "resident": resident}
        state |= {"config": config, "config_pointer": ctypes.pointer(config)}
        if launch.lone_bytes:
            state["sms"] = driver.multiprocessors(loaded.device)
        if launch.may_halve:
            state["halving"], halved = loaded.halved(launch)
            state["configs"] = [(each, ctypes.pointer(each)) for each in (config, halved)]
        table = (c_void_p * len(launch.parameters))()
        for position, parameter in enumerate(launch.parameters):
            if isinstance(parameter, TensorMap):
                slot = driver.TensorMapSlot(parameter)
                table[position] = slot.pointer.value
                state |= {f"map{position}": slot.pointer, f"encode{position}": slot.encode}
                state |= {f"address{position}": None, f"shape{position}": None}
            else:
                table[position] = ctypes.addressof(cells[parameter])
        return state | {"table": table if launch.parameters else None}

    def _check_chip(self, device: int) -> None:
        major, minor = driver.capability(device)
        if not driver.runs_code_for(self.capability, device):
            raise ToolchainError(
                f"`{self.name}` was compiled for {self.arch}, but GPU {device} is an sm_{major}{minor}",
                help=f'target="cuda" compiles for the GPU at hand, and target="sim -arch={self.arch}" runs this code',
            )

    def _too_many(self, blocks: int) -> ResourceError:
        message = f"`{self.name}` needs a grid of {blocks} blocks; a GPU allows {MAX_BLOCKS}"
        return ResourceError(message, self.span, help="give each block a larger tile")

    @memoised
    def host_source(self) -> str:
        lines = [
            "stream = current_stream(DEVICE)",
            "launch_kernel = launch_function(module, stream) if stream or builders else cuLaunchKernelEx",
        ]
        for index, dtype in enumerate(self.types):
            narrow = dtype is not None and dtype.is_narrow_float
            lines.append(f"cell{index}.value = " + (f"bits_of(a{index}, {dtype!r})" if narrow else f"a{index}"))
        for number, launch in enumerate(self.launches):
            lines += [
                f"blocks = {host.text(launch.blocks)}",
                "if blocks > 0:",
                *(f"    {line}" for line in _lines(launch, number)),
            ]
        heading = f"def run({', '.join(f'a{index}' for index in range(len(self.types)))}):"
        return "\n    ".join((heading, *lines)) + "\n"

    @memoised
    def _code(self) -> CodeType:
        return _compiled(self.host_source, self.name)


@lru_cache(maxsize=512)  # Kernels that differ only in their tiles or epilogues are launched by the same text.
def _compiled(source: str, name: str) -> CodeType:
    return compile(source, f"<launch of {name}>", "exec")


class CudaExecutable(GpuKernel):
    """Called with the values of `program.arguments`, already checked, it launches on PyTorch's current stream."""

    def __init__(self, program: Program, module: CudaModule, binary: nvrtc.Binary | None = None) -> None:
        cubin, capability = (binary or nvrtc.build(module)).cubin, CHIPS[module.arch].capability
        super().__init__(program.name, module.arch, capability, cubin, types_of(program), module.launches, program.span)

    def __call__(self, *values: Any) -> None:
        driver.require_gpu()
        tensors = (value for value in values if isinstance(value, torch.Tensor) and value.is_cuda)
        device = next((tensor.get_device() for tensor in tensors), driver.current_device())
        with torch.cuda.device(device):
            self.bind(device)(*(value.data_ptr() if isinstance(value, torch.Tensor) else value for value in values))


def _lines(launch: Launch, number: int) -> list[str]:
    """The statements that launch one kernel on `blocks` blocks."""
    lines = [f"if blocks > {MAX_BLOCKS}: raise too_many(blocks)"]
    for position, parameter in enumerate(launch.parameters):
        if isinstance(parameter, TensorMap):
            tensor, tag = parameter.argument, f"{position}_{number}"
            sizes, strides = (
                "".join(f"{host.text(each)}, " for each in part) for part in (parameter.sizes, parameter.strides)
            )
            lines += [
                f"global shape{tag}, address{tag}",
                f"shape = ({sizes}), ({strides})",
                f"if shape != shape{tag}:",
                f"    shape{tag} = None",  # A failed encoding may leave the map half written.
                f"    encode{tag}(a{tensor}, *shape)",
                f"    shape{tag}, address{tag} = shape, a{tensor}",
                f"elif a{tensor} != address{tag}:",
                f"    if status := replace_address(map{tag}, cell{tensor}):",
                "        raise failure(status, 'moving a tensor map')",
                f"    address{tag} = a{tensor}",
            ]
    resident = f" if blocks < resident_{number} else resident_{number}" * launch.persistent
    if launch.may_halve:
        lines.append(f"config_{number}, config_pointer_{number} = configs_{number}[blocks in halving_{number}]")
    if launch.lone_bytes:
        shared = f"{launch.lone_bytes} if blocks <= sms_{number} else {launch.shared_bytes}"
        lines.append(f"config_{number}.shared_bytes = {shared}")
    return [
        *lines,
        f"config_{number}.blocks = blocks{resident}",
        f"config_{number}.stream = stream",
        f"if status := launch_kernel(config_pointer_{number}, function_{number}, table_{number}, None):",
        f"    raise failure(status, 'launching `{launch.name}`')",
    ]


def _cell(dtype: DType | None) -> Any:
    """Storage for a kernel's parameter. Integers of either sign are stored as their bits."""
    if dtype is None:
        return c_void_p()
    if dtype.is_float and not dtype.is_narrow_float:
        return ctypes.c_float() if dtype.bits == 32 else ctypes.c_double()
    return getattr(ctypes, f"c_uint{dtype.bits}")()


def scalar_bits(value: float, dtype: DType) -> int:
    """What a kernel is passed for a scalar."""
    cell = _cell(dtype)
    cell.value = _bits_of(value, dtype) if dtype.is_narrow_float else value
    return int.from_bytes(bytes(cell), "little")


def _bits_of(value: float, name: str) -> int:
    dtype = DType(name)
    rounded = torch.tensor(const(value, dtype).value, dtype=dtype.as_torch(), device="cpu")
    return int(rounded.view(torch.int16 if dtype.bits == 16 else torch.int8))
