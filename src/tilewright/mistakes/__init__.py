"""Finds a kernel's undefined behaviour in its tile IR: unwritten elements, overruns and racing parallel iterations.

One abstract interpreter does it, at compile time with the arguments unknown, and on `sim` with those of each call.
No mistake stops a compile, since a program may never run. Only `sim` stops a call for all of them, since a caller
may ignore the results that are spoilt.
"""

import itertools
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import KernelFault
from tilewright.ir.expr import Buffer, Var
from tilewright.ir.memo import memoised
from tilewright.ir.program import Kernel, Program
from tilewright.ir.simplify import bounds
from tilewright.ir.stmt import effects_of
from tilewright.mistakes import values
from tilewright.mistakes.interpreter import Interpreter
from tilewright.mistakes.memory import Mistake, readable_tensors
from tilewright.mistakes.screening import is_plainly_sound

_PACKAGE = Path(__file__).parents[1]
_WARNED: dict[Any, Any] = {}  # The candidates of an autotuner share their mistakes.


def _fault(mistake: Mistake, *notes: str) -> KernelFault:
    note = "\n      ".join(filter(None, (mistake.note, *notes)))
    return KernelFault(mistake.message, mistake.span, note=note, help=mistake.help)


class Checker:
    """The checks of one program. The library's own programs are spared them."""

    def __init__(self, program: Program, *, races: bool = True) -> None:
        is_ours = program.span is not None and Path(program.span.file).is_relative_to(_PACKAGE)
        self.program, self._races = program, races
        self.suspects = [] if is_ours else [kernel for kernel in program.kernels if not is_plainly_sound(kernel)]

    def _intermediates(self, kernel: Kernel) -> frozenset[Buffer]:
        later = self.program.kernels[self.program.kernels.index(kernel) + 1 :]
        return frozenset(self.program.scratch).union(*(effects_of(each.body).reads for each in later))

    @memoised
    def sure_mistake(self) -> Mistake | None:
        """The first that no arguments could avoid."""
        for kernel in self.suspects:
            given = (each for each in (*self.program.arguments, *kernel.blocks) if isinstance(each, Var))
            names = {var: values.symbol(var, number) for number, var in enumerate(given)}
            for block, extent in zip(kernel.blocks, kernel.grid, strict=True):
                if bounds(extent)[1] <= 1:
                    names[block] = values.constant(0, block.dtype)
            try:
                Interpreter(kernel, names, None, self._intermediates(kernel), self._races).run_block()
            except Mistake as found:
                return found.with_traceback(None)
            except Exception as error:  # A failure of these checks must not cost the user a valid program.
                return Mistake(
                    f"`{kernel.name}` was not checked for mistakes, because of a bug in Tilewright: {error!r}",
                    kernel.span,
                )
        return None

    def warn(self) -> None:
        if found := self.sure_mistake:
            text = str(Mistake(found.message, note=found.note, help=found.help))  # Python adds the line.
            file, line = (found.span.file, found.span.line) if found.span else (self.program.name, 0)
            warnings.warn_explicit(text, UserWarning, file, line, registry=_WARNED)

    def check_runnable(self) -> None:
        """Raises a sure mistake that is fatal."""
        if self.sure_mistake and self.sure_mistake.is_fatal:
            raise _fault(self.sure_mistake)

    def check_call(self, arguments: Sequence[Any]) -> None:
        """Raises what goes wrong with these values of `program.arguments`, whose tensors are on the CPU."""
        if self.sure_mistake:
            raise _fault(self.sure_mistake)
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
                    raise _fault(found, f"in block {position} of `{kernel.name}`") from None
