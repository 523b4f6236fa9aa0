"""A library's kernels: the files that hold their code, and the C that says how to launch them."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from tilewright.backends.cpu.writer import GEMM_FLAGS, INCLUDE, PROGRAM_FLAGS
from tilewright.backends.cuda.chips import Chip
from tilewright.backends.cuda.module import Launch, TensorMap
from tilewright.errors import ArgumentError
from tilewright.executor.executable import Kernel
from tilewright.executor.library.text import SizeCode, array, braced, function, string, table
from tilewright.ir.dtypes import DType
from tilewright.runtime import driver
from tilewright.runtime.cpu import CpuExecutable
from tilewright.runtime.cuda import GpuKernel, scalar_bits
from tilewright.runtime.gpu_module import release_of

_KERNELS_PER_FILE = 12  # One run of the compiler reads the headers once for all of them.
Own = TypeVar("Own", GpuKernel, CpuExecutable)


class Kernels(ABC, Generic[Own]):
    """Numbers the kernels as the plans ask for them. `source` then fills in the other attributes.

    `files` are by their paths in the source folder, and `flags` has the options of those that are C++ to compile.
    `limits` are macros for the runtime, and `code` is the `tw_code`.
    """

    def __init__(self, name: str, kind: type[Own]) -> None:
        self.files, self.flags = dict[str, bytes](), dict[str, Sequence[str]]()
        self.limits, self.code = {"TW_CUDA": 0}, ""
        self.numbers: dict[Own, int] = {}
        self._name = name
        self._kind: type[Own] = kind

    def number(self, kernel: Kernel) -> tuple[int, Sequence[DType | None]]:
        """With its arguments' types."""
        if not isinstance(kernel, self._kind):
            raise ArgumentError("the engine cannot be exported, because a kernel runs by way of the simulator")
        return self.numbers.setdefault(kernel, len(self.numbers)), kernel.types

    @abstractmethod
    def bits(self, value: float, dtype: DType) -> int:
        """The 64 bits that a kernel reads as this constant."""

    @abstractmethod
    def source(self) -> str:
        """Defines the table `kernels`."""


class GpuKernels(Kernels[GpuKernel]):
    def __init__(self, name: str, chip: Chip) -> None:
        super().__init__(name, GpuKernel)
        self._chip = chip
        self._geometries: dict[tuple[str, ...], str] = {}
        self._maps: dict[str, str] = {}

    def bits(self, value: float, dtype: DType) -> int:
        return scalar_bits(value, dtype)

    def source(self) -> str:
        kernels, launches, cubins = [], list[Launch](), dict[bytes, int]()
        for kernel in self.numbers:
            number = cubins.setdefault(kernel.cubin, len(cubins))
            kernels.append(braced(f"tw_cubin_{number}", len(launches), len(kernel.launches)))
            launches += kernel.launches
        self.files |= {f"kernels/{number}.cubin": cubin for cubin, number in cubins.items()}
        self.limits |= {
            "TW_CUDA": 1,
            "TW_PARAMETERS": max([1, *(len(x.parameters) for x in launches)]),
            "TW_MAPS": max([1, *(sum(isinstance(y, TensorMap) for y in x.parameters) for x in launches)]),
        }
        release, shared = max(map(release_of, cubins), default=0), max((x.shared_bytes for x in launches), default=0)
        self.code = braced(*self._chip.capability, release, shared, len(launches), "launches")
        rows = [*map(self._launch, launches)]
        heading = "bool {}(const int64_t *arguments, int64_t *values)"
        parts = (
            "".join(f'TW_CUBIN(tw_cubin_{k}, "kernels/{k}.cubin");\n' for k in cubins.values()),
            *(function(heading.format(name), lines) for lines, name in self._geometries.items()),
            "".join(f"static const tw_tensor_map {name} = {text};\n" for text, name in self._maps.items()),
            table("tw_launch", "launches", rows),
            table("tw_kernel", "kernels", kernels),
        )
        return "\n".join(parts)

    def _launch(self, launch: Launch) -> str:
        maps = (each for each in launch.parameters if isinstance(each, TensorMap))
        sizes = [launch.blocks, *(size for each in maps for size in (*each.sizes, *each.strides))]
        code = SizeCode({x.name: f"arguments[{x.name[1:]}]" for size in sizes for x in size.variables})
        for size in sizes:
            code.append(code.name(size))
        geometry = self._geometries.setdefault((*code.lines, "return fits;"), f"geometry_{len(self._geometries)}")
        parameters = [
            braced(each, "NULL") if isinstance(each, int) else braced(each.argument, f"&{self._map(each)}")
            for each in launch.parameters
        ]
        resources = launch.threads, launch.shared_bytes, launch.lone_bytes, launch.cluster
        switches = map(bool, (launch.persistent, launch.dependent, launch.may_halve, launch.cooperative))
        listed = len(parameters), array("tw_parameter", parameters)
        return braced(string(launch.name), geometry, *resources, *switches, *listed)

    def _map(self, description: TensorMap) -> str:
        (kind, swizzle), rank, mode = driver.tensor_map_codes(description), len(description.sizes), description.im2col
        walk = (mode.steps, mode.lower, mode.upper) if mode else ([1] * rank, (), ())
        box, steps, lower, upper = (braced(*each) for each in (description.box, *walk))
        text = braced(kind, rank, swizzle, box, steps, mode is not None, lower, upper)
        return self._maps.setdefault(text, f"map_{len(self._maps)}")


class CpuKernels(Kernels[CpuExecutable]):
    """Their C++ is compiled as it was for the engine, but under names that no other kernel or library has."""

    def __init__(self, name: str) -> None:
        super().__init__(name, CpuExecutable)

    def bits(self, value: float, dtype: DType) -> int:
        return int.from_bytes(struct.pack("<d", value), "little") if dtype.is_float else int(value)

    def source(self) -> str:
        modules = [kernel.module for kernel in self.numbers]
        programs = {x: f"{self._name}_kernel_{k}" for k, x in enumerate(dict.fromkeys(x.source for x in modules))}
        sources = dict.fromkeys(source for module in modules for source in module.gemm_sources)
        gemms = {source: f"{self._name}_gemm_{k}" for k, source in enumerate(sources)}
        self.files |= {f"kernels/{x.name}": x.read_bytes() for folder in INCLUDE for x in folder.glob("*.h")}
        for number, (source, symbol) in enumerate(gemms.items()):
            self._add(f"kernels/gemm_{number}.cpp", f"#define multiply {symbol}\n{source}", GEMM_FLAGS)
        for number, start in enumerate(range(0, len(programs), _KERNELS_PER_FILE)):
            batch = [*programs.items()][start : start + _KERNELS_PER_FILE]
            self._add(f"kernels/kernels_{number}.cpp", _joined(batch), PROGRAM_FLAGS)
        self.flags["runtime/processor.cpp"], self.code = PROGRAM_FLAGS, braced(f"{self._name}_missing_feature")
        self.limits["TW_GEMMS"] = max((len(module.gemm_sources) for module in modules), default=0)

        def row(kernel: CpuExecutable) -> str:
            own, faults = [gemms[x] for x in kernel.module.gemm_sources], (string(x) for x, _ in kernel.module.faults)
            listed = len(own), array("tw_gemm_pointer", own), array("char *const", faults)
            return braced(string(kernel.name), programs[kernel.module.source], *listed)

        declarations = (
            f"const char *{self._name}_missing_feature(void);",
            *(f"tw_kernel_function {symbol};" for symbol in programs.values()),
            *(f"void {symbol}(void);" for symbol in gemms.values()),
        )
        return "\n".join((*declarations, "", table("tw_kernel", "kernels", map(row, self.numbers))))

    def _add(self, path: str, source: str, flags: Sequence[str]) -> None:
        self.files[path], self.flags[path] = source.encode(), flags


def _joined(programs: Sequence[tuple[str, str]]) -> str:
    """Each source and the name for its `run`, as one file."""
    includes, bodies = dict[str, None](), []
    for number, (source, symbol) in enumerate(programs):
        lines = source.replace('\nextern "C" int run(', f'\nextern "C" int {symbol}(').split("\n")
        includes |= dict.fromkeys(line for line in lines if line.startswith("#include"))
        bodies += [f"\nnamespace program_{number} {{", *(line for line in lines if line not in includes), "}"]
    return "\n".join((*includes, *bodies, ""))
