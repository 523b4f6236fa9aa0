"""Makes an executable of recorded steps. All that a launcher does on every call is done here once.

That is: to check each view against the kernel's signature, to read the run-time sizes, to find room for scratch
tensors, and to choose the variant of the kernel that suits the alignment. What the facts about symbolic sizes leave
open becomes a choice at launch.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from tilewright.errors import InternalError
from tilewright.executor import executable
from tilewright.executor.executable import Block, Choice, HostCall, KernelLaunch, Size, Unbuilt, View
from tilewright.graph.codegen.kernel_set import Built, KernelSet, Variant
from tilewright.graph.codegen.steps import Facts, Launch, Step
from tilewright.ir import host
from tilewright.ir.expr import Binary, Buffer, Call, Const, Expr, Var, binary, select
from tilewright.ir.program import ordinary_range
from tilewright.ir.symbols import Reading, even_sizes, readings
from tilewright.runtime.arguments import limits, span
from tilewright.runtime.launcher import ALIGNMENT

Linked: TypeAlias = executable.Step | Choice[executable.Step]
_Test: TypeAlias = bool | Expr
_UNKNOWN = Facts(-math.inf, math.inf, 1)


@dataclass(frozen=True)
class Wanted(Unbuilt):
    """One that `is_rare` serves only empty or huge tensors."""

    variant: Variant
    is_rare: bool = False


def link(steps: Iterable[Step | Choice[Step]], kernels: KernelSet, skews: Mapping[Block, int]) -> tuple[Linked, ...]:
    """Each block starts at a multiple of `ALIGNMENT` bytes, plus its entry in `skews`."""

    def linked(step: Step | Choice[Step]) -> Linked:
        if isinstance(step, Choice):
            return Choice(step.selector, tuple(tuple(map(linked, case)) for case in step.cases))
        if not isinstance(step, Launch):
            return HostCall(step.node.name, step.node.function, step.inputs, step.outputs, step.sizes)
        if (built := kernels.built.get(step.spec)) is None:
            return Wanted(Variant(step.spec))
        return _Linker(step, built, skews).linked()

    return tuple(map(linked, steps))


def _any(tests: Iterable[_Test]) -> _Test:
    found = [test for test in dict.fromkeys(tests) if test is not False]
    if not found or any(test is True for test in found):
        return bool(found)
    return reduce(lambda a, b: binary("or", a, b), found)


class _Linker:
    """Of one launch. The tests of its arguments are by position, and are true, false or left to the launch."""

    def __init__(self, launch: Launch, built: Built, skews: Mapping[Block, int]) -> None:
        self._launch, self._facts, self._program = launch, launch.facts, built.program
        self._variants, self._values = built.variants, self._read(launch.arguments)
        self._misfits: list[_Test] = []
        self._misaligned: dict[int, _Test] = {}
        self._extreme: dict[int, _Test] = {}
        for position, argument in enumerate(self._program.arguments):
            value = self._values[argument]
            if isinstance(argument, Buffer):
                self._check_tensor(argument, value)
                if (tests := built.irregular_if.get(argument)) is not None:
                    self._test_regularity(position, tests, value, skews.get(value.block, 0))
            elif argument.dtype.is_integer:
                self._require_not(argument, self._is_outside(value, *limits(argument)))
                self._require_not(argument, self._leaves(value, argument.divisor))
                self._extreme[position] = self._is_outside(value, *(ordinary_range(argument) or limits(argument)))

    def linked(self) -> Linked:
        """There are at most three variants: for the best sizes, for misaligned ones, and for all that can occur."""
        arguments = tuple(self._values[argument] for argument in self._program.arguments)
        tests = [*self._misaligned.items(), *self._extreme.items()]
        always = frozenset(position for position, test in tests if test is True)

        def launch(irregular: Iterable[int], is_rare: bool = False) -> Linked:
            variant = Variant(self._launch.spec, always.union(irregular))
            kernel = self._variants.get(variant.irregular)
            return Wanted(variant, is_rare) if kernel is None else KernelLaunch(kernel, arguments, self._launch.label)

        misaligned, extreme = (
            {position: test for position, test in each.items() if test is not False and position not in always}
            for each in (self._misaligned, self._extreme)
        )
        step = launch(())
        if misaligned:
            step = _either(_any(misaligned.values()), step, launch(misaligned))
        if extreme:
            step = _either(_any(extreme.values()), step, launch((*misaligned, *extreme), is_rare=True))
        return _either(_any(self._misfits), step, Unbuilt()) if self._misfits else step

    # ---- The arguments' values ----

    def _read(self, given: Sequence[View | Size]) -> dict[Any, Any]:
        program = self._program
        values: dict[Any, Any] = dict(zip(program.params, given, strict=True))
        for param, view in zip(program.params, given, strict=True):
            if isinstance(param, Buffer):
                self._check_form(param, view)
        found = [(each, values[x]) for x in program.params if isinstance(x, Buffer) for each in readings(x)]
        for reading, view in sorted(found, key=_trust):
            if reading.symbol not in values:
                values[reading.symbol] = reading.solved(
                    (view.strides if reading.is_stride else view.shape)[reading.axis]
                )
        for tensor in (*program.results, *program.scratch):
            shape, strides = (tuple(_value(x, values) for x in sizes) for sizes in (tensor.shape, tensor.strides))
            block = Block(tensor.name, span(shape, strides) * tensor.dtype.bytes)
            values[tensor] = View(block, tensor.dtype.as_torch(), shape, strides, 0)
        return values

    def _check_form(self, param: Buffer, view: View | Size) -> None:
        if not isinstance(view, View) or (view.dtype.itemsize, len(view.shape)) != (
            param.dtype.bytes,
            len(param.shape),
        ):
            raise self._misfit(param, view)

    # ---- Tests ----

    def _check_tensor(self, tensor: Buffer, view: View) -> None:
        for size in even_sizes(tensor):
            self._require_not(tensor, self._leaves(_value(size, self._values), 2))
        for extent, stride, found, step in zip(tensor.shape, tensor.strides, view.shape, view.strides, strict=True):
            self._require_not(tensor, _differ(_value(extent, self._values), found))
            if (
                found != 1
                and 0 not in view.shape
                and (differs := _differ(_value(stride, self._values), step)) is not False
            ):
                self._require_not(tensor, binary("and", found > 1, differs) if isinstance(found, Expr) else differs)

    def _test_regularity(self, position: int, tests: Iterable[Expr], view: View, skew: int) -> None:
        width = view.dtype.itemsize
        misaligned = [bool(skew % width) or self._leaves(view.offset + skew // width, ALIGNMENT // width)]
        empty: list[_Test] = []
        for test in tests:
            match test:
                case Binary("%", stride, Const(period)):
                    misaligned.append(self._leaves(_value(stride, self._values), int(period)))
                case Call("not", (extent,)):
                    empty.append(self._is_outside(_value(extent, self._values), 1, math.inf))
                case _:
                    assert isinstance(test, Const)
                    misaligned.append(bool(test.value))
        self._misaligned[position], self._extreme[position] = _any(misaligned), _any(empty)

    def _is_outside(self, size: Size, low: float, high: float) -> _Test:
        if not isinstance(size, Expr):
            return not low <= size <= high
        facts = self._facts.get(size, _UNKNOWN)
        return _any((facts.low < low and size < low, facts.high > high and size > high))

    def _leaves(self, size: Size, divisor: int) -> _Test:
        """Whether a division leaves a remainder."""
        if not isinstance(size, Expr):
            return bool(size % divisor)
        return self._facts.get(size, _UNKNOWN).divisor % divisor != 0 and binary("!=", size % divisor, 0)

    def _require_not(self, argument: Buffer | Var, test: _Test) -> None:
        if test is True:
            raise self._misfit(argument, self._values[argument])
        self._misfits += [test] * (test is not False)

    def _misfit(self, argument: Buffer | Var, value: object) -> InternalError:
        return InternalError(f"`{self._program.name}` cannot take {value} as `{argument.name}`", self._program.span)


def _trust(found: tuple[Reading, View]) -> tuple[bool, ...]:
    """The least is best. A stride means nothing along an extent of 1."""
    reading, view = found
    return reading.is_stride and view.shape[reading.axis] in (0, 1), reading.is_stride, not reading.is_bare


def _value(size: Expr, values: Mapping[Var, Any]) -> Size:
    return size.value if isinstance(size, Const) else host.substituted(size, values)


def _differ(a: Size, b: Size) -> _Test:
    return a != b and (binary("!=", a, b) if isinstance(a, Expr) or isinstance(b, Expr) else True)


def _either(test: Any, usual: Linked, otherwise: Linked) -> Linked:
    return Choice(select(test, 1, 0), ((usual,), (otherwise,)))
