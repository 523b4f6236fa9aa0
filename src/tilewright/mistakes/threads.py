"""What differs between the threads of a block, of which the interpreter follows one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilewright.errors import Span
from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.program import WARPGROUP, Kernel
from tilewright.ir.stmt import Block, Evaluate, Store, effects_of
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import variables_in, walk
from tilewright.mistakes.memory import Mistake, Shadow, addressed
from tilewright.mistakes.values import UNKNOWN, Value


class _Part(NamedTuple):
    """A variable that a parallel loop has written. It is `merged` if a thread had several of the iterations."""

    buffer: Buffer
    loop: Span | None
    merged: bool


class Threads:
    """`followed` are the threads to run in a call: one of each role, and the last, which meets the ragged edges."""

    def __init__(self, kernel: Kernel) -> None:
        self.uniformity = Uniformity(kernel)
        is_named = kernel.thread in variables_in(kernel.body)
        self.followed = sorted({*range(0, kernel.threads, WARPGROUP), kernel.threads - 1}) if is_named else [0]
        # Roles and external code reach shared memory in another order than the text's. The simulator checks that.
        is_explicit = is_named or any(isinstance(stmt, Evaluate) for stmt in walk(kernel.body))
        shared = (buffer for buffer in kernel.buffers if buffer.scope == "shared" and is_explicit)
        self.foreign = frozenset((*shared, *addressed(kernel.body)))
        self._count, self._may_disagree = kernel.threads, kernel.threads > 1 and not is_explicit
        # The variables that hold each thread's part of a parallel loop's work.
        self.partial: dict[Var | Buffer, _Part] = {}

    @contextmanager
    def sharing_out(self, names: dict[Var, Value], shadow: Shadow) -> Iterator[None]:
        """Any thread may take an element of a tile, so what the followed one holds says nothing there."""
        own = {var: value for var, value in names.items() if var in self.uniformity.varying}
        names.update(dict.fromkeys(own, UNKNOWN))
        for buffer in self.uniformity.varying:
            if isinstance(buffer, Buffer):
                shadow.forget(buffer)
        yield
        names.update(own)

    def leave_to_others(self, block: Block, shadow: Shadow) -> None:
        for buffer in effects_of(block).writes:
            if buffer.scope == "fragment":
                shadow.forget(buffer)

    def note_copies(self, buffer: Buffer, copies: Value, span: Span | None) -> None:
        """Takes what each iteration of a parallel loop has left in a local buffer."""
        if self._may_disagree and buffer.is_variable and np.ptp(copies.bits):
            self.partial[buffer] = _Part(buffer, span, copies.bits.size > self._count)

    def _parts_in(self, value: Expr) -> list[_Part]:
        return [self.partial[each] for each in (*value.variables, *value.buffers) if each in self.partial]

    def assign(self, target: Var | Buffer, value: Expr) -> None:
        """Follows a thread's part into a name or another local buffer."""
        sources = self._parts_in(value)
        self.partial.pop(target, None)
        if sources and (isinstance(target, Var) or target.is_variable):
            self.partial[target] = sources[0]

    def check_store(self, stmt: Store, *, in_parallel: bool) -> None:
        """Of a store that surely happens: to one element of a tensor by every thread, or in a parallel loop."""
        for buffer, loop, merged in self._parts_in(stmt.value):
            if in_parallel and not merged:  # Each thread may just be keeping its one iteration's value.
                continue
            raise Mistake(
                f"race: what this stores to `{stmt.buffer.name}` depends on which thread's `{buffer.name}` it gets"
                if in_parallel
                else f"race: every thread stores its own `{buffer.name}` to one element of `{stmt.buffer.name}`",
                stmt.span,
                note=f"a thread's `{buffer.name}` has only that thread's iterations of the T.Parallel at {loop}",
                help="combine them with a T.reduce function, T.alloc_reducer or T.atomic_add",
            )
