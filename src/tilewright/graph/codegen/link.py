"""Makes an executable of recorded steps. All that a launcher does on every call is done here once.

That is: to check each view against the kernel's signature, to read the run-time sizes, to find room for scratch
tensors, and to choose the variant of the kernel that suits the alignment.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.targets import Target
from tilewright.errors import InternalError
from tilewright.executor import executable
from tilewright.executor.executable import Block, HostCall, KernelLaunch, View
from tilewright.graph.codegen.steps import Launch, Step
from tilewright.ir import host
from tilewright.ir.expr import Buffer, Const, Expr, Var
from tilewright.ir.program import ordinary_range
from tilewright.kernels.core.launch import KernelSpec
from tilewright.runtime.arguments import limits, span
from tilewright.runtime.launcher import ALIGNMENT, always_irregular, irregular_if, used_by


def link(
    steps: Iterable[Step], kernels: Mapping[KernelSpec, JITKernel], target: Target, skews: Mapping[Block, int]
) -> tuple[executable.Step, ...]:
    """Each block starts at a multiple of `ALIGNMENT` bytes, plus its entry in `skews`."""
    linkers: dict[KernelSpec, _Linker] = {}

    def linked(step: Step) -> executable.Step:
        if not isinstance(step, Launch):
            return HostCall(step.node.name, step.node.function, step.inputs, step.outputs)
        linker = linkers.get(step.spec) or linkers.setdefault(step.spec, _Linker(kernels[step.spec], target, skews))
        return linker.launch(step.arguments)

    return tuple(map(linked, steps))


def _value(size: Expr, values: Mapping[Var, Any]) -> Any:
    return size.value if isinstance(size, Const) else host.evaluate(size, values)


class _Linker:
    def __init__(self, kernel: JITKernel, target: Target, skews: Mapping[Block, int]) -> None:
        self._kernel, self._target, self._skews = kernel, target, skews
        self._program = program = kernel.program
        self._irregular_if = {tensor: irregular_if(tensor) for tensor in used_by(program)}
        self._always_irregular = always_irregular(program)

    def launch(self, given: Sequence[View | int]) -> KernelLaunch:
        program = self._program
        values: dict[Any, Any] = dict(zip(program.params, given, strict=True))
        for param, view in zip(program.params, given, strict=True):
            if isinstance(param, Buffer):
                self._read_sizes(param, view, values)
        for tensor in (*program.results, *program.scratch):
            shape, strides = (tuple(_value(x, values) for x in sizes) for sizes in (tensor.shape, tensor.strides))
            block = Block(tensor.name, span(shape, strides) * tensor.dtype.bytes)
            values[tensor] = View(block, tensor.dtype.as_torch(), shape, strides, 0)
        found = (k for k, argument in enumerate(program.arguments) if not self._check(argument, values))
        builds = self._kernel._builds_at(*(values[size] for size in program.on_chip_sizes))
        kernel = builds.executable(self._target, self._always_irregular.union(found))
        return KernelLaunch(kernel, tuple(values[argument] for argument in program.arguments))

    def _read_sizes(self, param: Buffer, view: View | int, values: dict[Any, Any]) -> None:
        if not isinstance(view, View) or (view.dtype.itemsize, len(view.shape)) != (
            param.dtype.bytes,
            len(param.shape),
        ):
            raise self._misfit(param, view)
        for extent, stride, found, step in zip(param.shape, param.strides, view.shape, view.strides, strict=True):
            if isinstance(extent, Var):
                values.setdefault(extent, found)
            # A stride means nothing along an extent of 1, so any other reading of its symbol wins.
            if isinstance(stride, Var) and stride not in self._program.params and (found > 1 or stride not in values):
                values[stride] = step

    def _check(self, argument: Buffer | Var, values: Mapping[Any, Any]) -> bool:
        """Raises unless the argument is as declared, and says whether it is regular."""
        value = values[argument]
        if isinstance(argument, Var):
            if not argument.dtype.is_integer:
                return True
            low, high = limits(argument)
            if not low <= value <= high or value % argument.divisor:
                raise self._misfit(argument, value)
            low, high = ordinary_range(argument) or (low, high)
            return bool(low <= value <= high)
        for extent, stride, found, step in zip(
            argument.shape, argument.strides, value.shape, value.strides, strict=True
        ):
            if _value(extent, values) != found or (
                _value(stride, values) != step and found > 1 and 0 not in value.shape
            ):
                raise self._misfit(argument, value)
        if argument not in self._irregular_if:
            return True
        start = self._skews.get(value.block, 0) + value.offset * value.dtype.itemsize
        return not (start % ALIGNMENT or any(_value(test, values) for test in self._irregular_if[argument]))

    def _misfit(self, argument: Buffer | Var, value: object) -> InternalError:
        return InternalError(f"`{self._program.name}` cannot take {value} as `{argument.name}`", self._program.span)
