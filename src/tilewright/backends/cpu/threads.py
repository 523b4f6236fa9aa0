"""Finds the programs whose meaning depends on individual threads.

The cpu target runs a block as one thread that stands for them all. That is right as long as all threads would hold
the same values. They come to differ through their index, the old value of an atomic, external code, or a local buffer
that a `Parallel` writes: each thread's copy then holds whatever its own last iteration left there.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.ir.expr import Address, Buffer, Const, Expr, Extern, Load, const, static
from tilewright.ir.program import Kernel, Program
from tilewright.ir.simplify import simplify
from tilewright.ir.stmt import Atomic, Block, For, If, Parallel, Stmt, Store, TileOp, While
from tilewright.ir.visit import jumps_out, subexpressions, substitute, variables_in, walk

_LONGEST_FOLLOWED_LOOP = 256


class _ThreadsDiffer(Exception):
    """A statement may read a value that depends on the thread."""


@dataclass(frozen=True)
class _Locals:
    """The local buffers that may differ between threads, and those of their elements that have been set since."""

    differing: frozenset[Buffer] = frozenset()
    settled: frozenset[Load] = frozenset()

    def varying_after(self, block: Iterable[Stmt]) -> "_Locals":
        loops = (stmt for stmt in walk(block) if isinstance(stmt, Parallel))
        written = {buffer for loop in loops for buffer in loop.effects.writes if buffer.scope == "local"}
        return _Locals(self.differing | written, frozenset(e for e in self.settled if e.buffer not in written))

    def settling(self, elements: Iterable[Expr]) -> "_Locals":
        loads = (element for element in map(simplify, elements) if isinstance(element, Load))
        settled = self.settled | {
            load for load in loads if load.buffer in self.differing and not any(i.buffers for i in load.indices)
        }
        fixed = [load.buffer for load in settled if all(isinstance(index, Const) for index in load.indices)]
        whole = {buffer for buffer in set(fixed) if fixed.count(buffer) == math.prod(buffer.sizes)}
        return _Locals(self.differing - whole, frozenset(load for load in settled if load.buffer not in whole))

    def check(self, stmt: Stmt) -> None:
        loads = (expr for expr in subexpressions(*stmt.expressions) if isinstance(expr, Load))
        if self.differing.intersection(stmt.inputs) or any(
            load.buffer in self.differing and simplify(load) not in self.settled for load in loads
        ):
            raise _ThreadsDiffer


def _after_loop(loop: For | While | Parallel, before: _Locals) -> _Locals:
    entry = before.varying_after([loop])
    entry.check(loop)
    end = _after(loop.body, entry)
    if not isinstance(loop, For) or not isinstance(loop.extent, Const) or jumps_out(loop.body):
        return entry
    if not 0 < static(loop.extent) <= _LONGEST_FOLLOWED_LOOP:
        return entry
    rounds = [{loop.var: const(value, loop.var.dtype)} for value in range(static(loop.extent))]
    elements = (substitute(element, values) for element in end.settled - entry.settled for values in rounds)
    return _Locals(end.differing, entry.settled).settling(elements)


def _after(block: Block, state: _Locals) -> _Locals:
    for stmt in block:
        state.check(stmt)
        match stmt:
            case Store(buffer, indices) if buffer in state.differing:
                state = state.settling([Load(buffer, indices)])
            case TileOp(dst) if dst.is_whole:
                state = _Locals(state.differing - {dst.buffer}, state.settled)
            case If(_, body, orelse):
                one, other = _after(body, state), _after(orelse, state)
                state = _Locals(one.differing | other.differing, one.settled & other.settled)
            case For() | While() | Parallel():
                state = _after_loop(stmt, state)
    return state


def _kernel_needs_threads(kernel: Kernel) -> bool:
    statements, used = list(walk(kernel.body)), variables_in(kernel.body)
    expressions = subexpressions(*(expr for stmt in statements for expr in stmt.expressions))
    if kernel.cluster or kernel.thread in used or any(isinstance(expr, Extern | Address) for expr in expressions):
        return True
    shared_out = {inner for stmt in statements if isinstance(stmt, Parallel) for inner in walk(stmt.body)}
    if any(isinstance(stmt, Atomic) and stmt.var in used and stmt not in shared_out for stmt in statements):
        return True
    try:
        _after(kernel.body, _Locals())
    except _ThreadsDiffer:
        return True
    return False


def needs_threads(program: Program) -> bool:
    """Whether the program may tell its threads apart, so that only the simulator can run it on a CPU."""
    return any(map(_kernel_needs_threads, program.kernels))
