"""Turns plans into a manifest. Every size is worked out here, so the file holds numbers and no expression."""

import hashlib
import inspect
import platform
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilewright.backends.cpu.writer import GEMM_FLAGS, INCLUDE, PROGRAM_FLAGS
from tilewright.backends.cuda.module import CudaModule, TensorMap
from tilewright.compiler.kernel import JITKernel
from tilewright.errors import ArgumentError, InternalError
from tilewright.executor.arguments import Call, Returned
from tilewright.executor.executable import Block, View
from tilewright.executor.memory_plan import pack
from tilewright.executor.plan import Plan
from tilewright.executor.saved import changes, file, trees
from tilewright.executor.saved.file import Json
from tilewright.executor.saved.steps import LAUNCH_FIELDS
from tilewright.graph.codegen.steps import ExternStep, Launch
from tilewright.ir import host
from tilewright.kernels.core.launch import dtype_name
from tilewright.runtime import cxx, nvrtc
from tilewright.runtime.launcher import Launcher, written_by

_INDEX_CHECK = "index check"


class _Contents:
    """The code and the state, each piece stored once however many plans use it."""

    def __init__(self) -> None:
        self.code: dict[str, bytes] = {}
        self.state: dict[str, Tensor] = {}
        self.libraries: list[Json] = []
        self._names: dict[Hashable, str] = {}
        self._libraries: dict[Hashable, int] = {}

    def add_code(self, content: bytes) -> str:
        name = self._names.setdefault(content, f"{file.CODE}{len(self.code)}")
        self.code[name] = content
        return name

    def add_state(self, identity: Hashable, name: str, content: Callable[[], Tensor]) -> str:
        if identity not in self._names:
            self._names[identity] = f"{file.STATE}{len(self.state)}/{name}"
            self.state[self._names[identity]] = content()
        return self._names[identity]

    def add_library(self, source: str, flags: Sequence[str]) -> int:
        if (source, flags) not in self._libraries:
            self._libraries[source, flags] = len(self.libraries)
            binary = self.add_code(cxx.library_image(source, include=INCLUDE, flags=flags))
            whole = self.add_code(_with_headers(source, set()).encode())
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


def _bytes_of(tensor: Tensor, block: Block) -> Tensor:
    stretch = tensor.detach().as_strided([block.bytes // tensor.itemsize], [1])
    return stretch.to("cpu", copy=True).view(torch.uint8)


def _dispatched(kernel: JITKernel, step: Launch) -> tuple[frozenset[int], list[Any]]:
    """The irregular arguments and the values of `program.arguments`, as the launcher itself finds them.

    It is given views of memory that is never touched. They are as aligned as the views of a loaded engine.
    """
    found: list[Any] = []

    def select(device: int, irregular: frozenset[int]) -> Callable[..., object]:
        return lambda *values: found.extend((irregular, values))

    program = kernel.program
    if kernel.out_idx or program.results or program.scratch:
        raise InternalError(f"`{program.name}` allocates tensors outside the engine's plan")
    sizes = {view.block: 8 * (view.block.bytes // 8 + 1) for view in step.views}
    memory = {block: torch.empty(size, dtype=torch.uint8, device="cpu") for block, size in sizes.items()}
    given = [each.of(memory) if isinstance(each, View) else each for each in step.arguments]
    Launcher(program, (), "cpu", select, lambda _: None).call(*given)
    return found[0], [*step.arguments, *found[1][len(given) :]]


class _PlanWriter:
    """The inputs and the results lie in the arena too, so that every address is known once the engine is loaded."""

    def __init__(self, plan: Plan, contents: _Contents, *, is_alone: bool) -> None:
        self.plan, self.contents, steps = plan, contents, plan.steps
        ends = {view.block: range(len(steps.run) + 1) for view in (*steps.inputs, *steps.results)}
        self.arena = pack(plan.lives | ends, plan.resident)
        self.places = {block: (file.ARENA, offset) for block, offset in self.arena.offsets.items()}
        for block, tensor in steps.given.items():
            if block in plan.lives:
                identity = tensor.device, tensor.data_ptr(), block.bytes
                self.places[block] = contents.add_state(identity, block.name, partial(_bytes_of, tensor, block)), 0
        written = set() if is_alone else set(self.written())
        for block, tensor in plan.kept.items():
            content = _bytes_of(tensor, block)
            is_own = is_alone or block in written
            key = block if is_own else ("derived", hashlib.sha256(content.numpy().data).digest())
            self.places[block] = contents.add_state(key, block.name, content.contiguous), 0

    def written(self) -> Iterator[Block]:
        for step in self.plan.launches:
            program = self.plan.kernels[step.spec].program
            pairs = zip(program.params, step.arguments, strict=True)
            yield from (view.block for param, view in pairs if isinstance(view, View) and param in written_by(program))

    def place(self, view: View) -> Json:
        buffer, start = self.places[view.block]
        return {"buffer": buffer, "offset": start + view.offset * view.dtype.itemsize}

    def tensor(self, view: View) -> Json:
        return {**self.place(view), "dtype": dtype_name(view.dtype), "shape": view.shape, "strides": view.strides}

    def manifest(self, example: Call) -> Json:
        plan, steps = self.plan, self.plan.steps
        results = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta") for x in steps.results]
        returned = plan.outline.filled(results)
        return {
            "arguments": trees.encode(example.arguments, example.tensors),
            "result": trees.encode(returned.result if isinstance(returned, Returned) else returned, results),
            "changes": changes.encode(plan.outline, example, results),
            "arena_bytes": self.arena.bytes,
            "inputs": [{**self.tensor(view), "updated": view.block in steps.updated} for view in steps.inputs],
            "outputs": [
                {**self.tensor(view), "to_host": device.type != plan.machine.device.type}
                for view, device in zip(steps.results, plan.result_devices, strict=True)
            ],
            "steps": [each for step in steps.run if not _is_idle(step) for each in self.steps(step)],
        }

    def steps(self, step: Launch | ExternStep) -> Iterator[Json]:
        if isinstance(step, ExternStep):
            if self.plan.machine.is_cpu:  # Only checks get here, and a GPU does without them.
                low, end, *_ = step.node.function.args  # type: ignore[attr-defined]
                yield {"kind": "check_range", "tensor": self.tensor(step.inputs[0]), "low": low, "end": end}
            return
        kernel = self.plan.kernels[step.spec]
        irregular, values = _dispatched(kernel, step)
        module = kernel._builds.module(self.plan.machine.target, irregular)
        if not self.plan.machine.is_cpu and module is not None:
            yield from self.gpu_launches(kernel, module, values)
        elif module is None:
            yield self.cpu_call(kernel, irregular, values)
        else:
            raise ArgumentError(f"`{kernel.program.name}` runs by way of the simulator, so it cannot be saved")

    def parameter(self, value: View | int, size: int) -> Json:
        if isinstance(value, View):
            return {"address": self.place(value)}
        if not isinstance(value, int):
            raise InternalError(f"the format has no parameter like {value!r}")
        return {"integer": value, "bytes": size}

    def cpu_call(self, kernel: JITKernel, irregular: frozenset[int], values: Sequence[View | int]) -> Json:
        module, add = kernel._builds.executable(self.plan.machine.target, irregular).module, self.contents.add_library
        gemm_sources = [{"multiply": add(source, GEMM_FLAGS)} for source in module.gemm_sources]
        return {
            "kind": "call",
            "name": kernel.program.name,
            "library": add(module.source, PROGRAM_FLAGS),
            "parameters": [*(self.parameter(value, 8) for value in values), *gemm_sources],
            "faults": [message for message, _ in module.faults],
        }

    def gpu_launches(self, kernel: JITKernel, module: CudaModule, values: Sequence[Any]) -> Iterator[Json]:
        scope = {f"a{index}": value for index, value in enumerate(values)}

        def parameter(each: int | TensorMap) -> Json:
            if isinstance(each, int):
                return self.parameter(values[each], kernel.program.arguments[each].dtype.bytes)
            mode = each.im2col
            description = {
                "address": self.place(values[each.argument]),
                "element_bytes": each.element_bytes,
                "sizes": [host.evaluate(size, scope) for size in each.sizes],
                "strides": [host.evaluate(stride, scope) for stride in each.strides],
                "box": each.box,
                "swizzle": each.swizzle,
                "tf32": each.tf32,
                "im2col": mode and {"lower": mode.lower, "upper": mode.upper, "steps": mode.steps},
            }
            return {"tensor_map": description}

        cubin = self.contents.add_code(nvrtc.build(module, kernel._builds.options.flags).cubin)
        for launch in module.launches:
            if (blocks := host.evaluate(launch.blocks, scope)) > 0:
                yield {
                    "kind": "launch",
                    "name": launch.name,
                    "cubin": cubin,
                    "blocks": blocks,
                    **{name: getattr(launch, name) for name in LAUNCH_FIELDS},
                    "parameters": [*map(parameter, launch.parameters)],
                }


def _is_idle(step: Launch | ExternStep) -> bool:
    """A draw whose result is unused only advances PyTorch's generator, which a saved engine does not follow."""
    return isinstance(step, ExternStep) and step.node.effect == "draws" and not step.node.outputs


def _refuse_pytorch(plan: Plan) -> None:
    names = {step.node.name for step in plan.steps.run if isinstance(step, ExternStep) and not _is_idle(step)} - {
        _INDEX_CHECK
    }
    if names:
        raise ArgumentError(
            f"the engine cannot be saved, because it calls PyTorch for {', '.join(f'`{x}`' for x in sorted(names))}",
            note="a saved engine holds only launches of the graph compiler's kernels",
            help="move that work out of the module, and save the rest",
        )


def save(path: Path, signature: inspect.Signature, plans: Mapping[Plan, Call]) -> None:
    """`plans` are for one machine, each with a call of distinct tensors. Of two for one call, the later is used."""
    for plan in plans:
        _refuse_pytorch(plan)
    contents, chip = _Contents(), next(iter(plans)).machine.target.chip
    written = [_PlanWriter(plan, contents, is_alone=len(plans) == 1).manifest(call) for plan, call in plans.items()]
    target: Json = {"kind": "cpu", "machine": platform.machine(), "features": sorted(cxx.processor_features())}
    if chip is not None:
        target = {"kind": "cuda", "arch": chip.arch, "capability": chip.capability}
    manifest = {
        "target": target,
        "parameters": [{"name": name, "kind": each.kind.name.lower()} for name, each in signature.parameters.items()],
        "libraries": contents.libraries,
        "plans": written,
    }
    file.write(path, manifest, contents.code, contents.state)
