"""Finds a kernel's undefined behaviour in its tile IR: unwritten elements, overruns and racing parallel iterations.

One abstract interpreter does it, at compile time with the arguments unknown, and on `sim` with those of each call.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import KernelFault, ProgramError
from tilewright.ir.expr import Buffer, Var
from tilewright.ir.program import Kernel, Program
from tilewright.ir.simplify import bounds
from tilewright.ir.stmt import effects_of
from tilewright.mistakes import values
from tilewright.mistakes.interpreter import Interpreter
from tilewright.mistakes.memory import Mistake, readable_tensors
from tilewright.mistakes.screening import is_plainly_sound

_PACKAGE = Path(__file__).parents[1]


class Checker:
    """The checks of one program. The library's own programs are spared them."""

    def __init__(self, program: Program, *, races: bool = True) -> None:
        is_ours = program.span is not None and Path(program.span.file).is_relative_to(_PACKAGE)
        self.program, self._races = program, races
        self.suspects = [] if is_ours else [kernel for kernel in program.kernels if not is_plainly_sound(kernel)]

    def _intermediates(self, kernel: Kernel) -> frozenset[Buffer]:
        later = self.program.kernels[self.program.kernels.index(kernel) + 1 :]
        return frozenset(self.program.scratch).union(*(effects_of(each.body).reads for each in later))

    def check_any_call(self) -> None:
        """Raises what goes wrong whatever the arguments are."""
        for kernel in self.suspects:
            given = (each for each in (*self.program.arguments, *kernel.blocks) if isinstance(each, Var))
            names = {var: values.symbol(var, number) for number, var in enumerate(given)}
            for block, extent in zip(kernel.blocks, kernel.grid, strict=True):
                if bounds(extent)[1] <= 1:
                    names[block] = values.constant(0, block.dtype)
            try:
                Interpreter(kernel, names, None, self._intermediates(kernel), self._races).run_block()
            except Mistake as found:
                raise ProgramError(found.message, found.span, note=found.note, help=found.help) from None

    def check_call(self, arguments: Sequence[Any]) -> None:
        """Raises what goes wrong with these values of `program.arguments`, whose tensors are on the CPU."""
        given = dict(zip(self.program.arguments, arguments, strict=True))
        names = {var: values.constant(value, var.dtype) for var, value in given.items() if isinstance(var, Var)}
        tensors = readable_tensors(self.program, given)
        for kernel in self.suspects:
            interpreter = Interpreter(kernel, names, tensors, self._intermediates(kernel), self._races)
            grid = [max(int(interpreter.evaluate(extent).bits), 0) for extent in kernel.grid]
            # Ragged edges are in the last block, so it must come before the interpreter gives up.
            last = [tuple(extent - 1 for extent in grid)] if math.prod(grid) > 1 else []
            for position in itertools.islice(itertools.chain(last, np.ndindex(*grid)), math.prod(grid)):
                for block, index in zip(kernel.blocks, position, strict=True):
                    names[block] = values.constant(index, block.dtype)
                try:
                    if not interpreter.run_each_role():
                        break
                except Mistake as found:
                    note = "\n      ".join(filter(None, (found.note, f"in block {position} of `{kernel.name}`")))
                    raise KernelFault(found.message, found.span, note=note, help=found.help) from None
