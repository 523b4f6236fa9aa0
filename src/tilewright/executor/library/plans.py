"""An executable as three C functions: its guards, its sizes with the arena's layout, and its steps."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import accumulate
from typing import Any

from tilewright.executor.executable import (
    Block,
    Choice,
    Executable,
    HostCall,
    KernelLaunch,
    RangeCheck,
    Size,
    Step,
    Unbuilt,
    View,
    leaves,
)
from tilewright.executor.library.kernels import Kernels
from tilewright.executor.library.signature import dtype_text
from tilewright.executor.library.text import SizeCode, array, braced, function, string, table
from tilewright.executor.memory_plan import Stacking, lifetimes, needs
from tilewright.executor.size_code import evaluator
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr

_TYPICAL_EXTENT = 128  # Blocks are stacked in the way that suits this value of every symbol.


class PlanSource:
    """`text` defines what `row`, a `tw_plan`, refers to. `buffers` has the number of each block of the state."""

    def __init__(self, name: str, executable: Executable, buffers: Mapping[Block, int], kernels: Kernels[Any]) -> None:
        self._executable, self._kernels, self.most_operands = executable, kernels, 1
        starts = [0, *accumulate(len(view.shape) for view in executable.inputs)]
        variables = {symbol: f"extents[{starts[k] + axis}]" for symbol, (k, axis) in executable.symbols.items()}
        self._code = code = SizeCode(variables)
        ends = [*executable.inputs, *executable.results]
        # Each block's entry in the table of addresses, and the C for its offset from there.
        self._homes = {view.block: (1 + k, "0") for k, view in reversed([*enumerate(ends)])}
        self._homes |= {block: (1 + len(ends) + buffers[block], "0") for block in executable.state}
        workspace = code.position(self._lay_out_arena())
        steps = ["int count = 0;", *self._steps(executable.steps), "return count;"]
        layouts = [self._layout(view, is_result=k >= len(executable.inputs)) for k, view in enumerate(ends)]
        parts = (
            function(f"bool serves_{name}(const int64_t *extents)", self._guards(SizeCode(variables))),
            function(f"bool evaluate_{name}(const int64_t *extents, int64_t *values)", [*code.lines, "return fits;"]),
            function(f"int choose_{name}(const int64_t *values, const tw_step **steps)", steps),
            table("tw_layout", f"tensors_{name}", layouts),
        )
        self.text = "\n".join(parts)
        counts = code.count, sum(1 for _ in leaves(executable.steps)), workspace
        self.row = braced(f"serves_{name}", f"evaluate_{name}", f"choose_{name}", *counts, f"tensors_{name}")

    def _guards(self, code: SizeCode) -> list[str]:
        for guard in self._executable.guards:
            code.lines.append(f"if (!{code.name(guard)}) return false;")
        for position, size in enumerate(size for view in self._executable.inputs for size in view.shape):
            if (extent := code.name(size)) != f"extents[{position}]":
                code.lines.append(f"if (extents[{position}] != {extent}) return false;")
        return [*code.lines, "return fits;"]

    def _lay_out_arena(self) -> str:
        """Gives each intermediate its home, and returns the bytes of them all."""
        code, steps = self._code, self._executable.steps
        room = {block: size for block, size in needs(steps).items() if block not in self._homes}
        numbers = {size: number for number, size in enumerate(dict.fromkeys(room.values()))}
        typical = evaluator(numbers)(dict.fromkeys(self._executable.symbols, _TYPICAL_EXTENT))
        stacking = Stacking.of(lifetimes(steps), {block: numbers[size] for block, size in room.items()}, typical)
        sizes, starts, ends = [*map(code.name, numbers)], list[str](), list[str]()

        def highest(slots: Iterable[int]) -> str:
            return reduce(lambda a, b: code.let(f"MAX({a}, {b})"), [ends[slot] for slot in slots] or ["0"])

        for size, below in stacking.slots:
            starts.append(highest(below))
            ends.append(self._sum(starts[-1], sizes[size]))
        self._homes |= {block: (0, starts[slot]) for block, slot in zip(room, stacking.homes, strict=True)}
        covered = {slot for each in stacking.slots for slot in each.below}
        return highest(slot for slot in range(len(ends)) if slot not in covered)

    def _sum(self, a: str, b: str) -> str:
        return b if a == "0" else a if b == "0" else self._code.let(f"ADD({a}, {b})")

    def _position(self, size: Size) -> int:
        return self._code.position(self._code.name(size))

    def _layout(self, view: View, *, is_result: bool) -> str:
        shape, strides = (array("int32_t", map(self._position, sizes)) for sizes in (view.shape, view.strides))
        is_written = is_result or view.block in self._executable.updated
        size = self._position(view.block.bytes)
        return braced(dtype_text(view.dtype), len(view.shape), size, shape, strides, is_written)

    def _operand(self, argument: View | Size, dtype: DType | None = None) -> str:
        if isinstance(argument, View):
            address, start = self._homes[argument.block]
            offset = self._sum(start, self._code.name(argument.offset * argument.dtype.itemsize))
            return braced(address, self._code.position(offset))
        if dtype is None or isinstance(argument, Expr):
            return braced("SCALAR", self._position(argument))
        bits = self._kernels.bits(argument, dtype) % 2**64
        return braced("SCALAR", self._code.position(str(bits) if bits < 2**63 else f"(int64_t){bits:#x}u"))

    def _steps(self, steps: Iterable[Step | Choice[Step]]) -> Iterator[str]:
        for step in steps:
            match step:
                case Choice(selector, cases):
                    yield f"switch (values[{self._position(selector)}]) {{"
                    for number, case in enumerate(cases):
                        yield f"  case {number}:"
                        yield from (f"    {line}" for line in (*self._steps(case), "break;"))
                    yield "}"
                case KernelLaunch(kernel, arguments):
                    number, types = self._kernels.number(kernel)
                    yield self._step("LAUNCH", number, [*map(self._operand, arguments, types)])
                case HostCall(_, RangeCheck(operator), (view,), _, ends):
                    axes = (size for axis in zip(view.shape, view.strides, strict=True) for size in axis)
                    operands = map(self._operand, (view, view.dtype.itemsize, *ends, *axes))
                    yield self._step("CHECK_RANGE", string(operator), [*operands])
                case _:
                    assert isinstance(step, Unbuilt)
                    yield "return -1;"

    def _step(self, macro: str, first: object, operands: list[str]) -> str:
        self.most_operands = max(self.most_operands, len(operands))
        return f"{macro}({first}, {', '.join(operands or ['{SCALAR, 0}'])});"
