"""Runs one block of a kernel on abstract values, with all the iterations of a parallel loop in lockstep.

It errs on the side of silence. A statement that may or may not be reached can define elements, and is never blamed.
Without a call's tensors it makes two assumptions, and only outside sequential loops: a loop of unknown length runs at
least once, and the first element of a store lies in its tensor. Code that never runs would be of no use.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, reduce

import numpy as np
import torch

from tilewright.errors import Span
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Binary, Bitcast, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from tilewright.ir.loops import as_loop, inside
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import (
    Assert,
    Atomic,
    Block,
    Break,
    Continue,
    Copy,
    Fill,
    For,
    Gemm,
    If,
    Im2col,
    Let,
    Parallel,
    Reduce,
    Region,
    Scan,
    Stmt,
    Store,
    While,
)
from tilewright.mistakes import values
from tilewright.mistakes.memory import Mistake, Shadow, element_text, first, tensor_element
from tilewright.mistakes.races import AccessLog
from tilewright.mistakes.threads import Threads
from tilewright.mistakes.values import DEFINED, KNOWN, MAYBE, NEVER, OPAQUE, SURELY, SYMBOLIC, UNKNOWN, Array, Value

_LONGEST_AT_COMPILE_TIME = 8  # Of a longer loop, only the first iteration is followed exactly.
# A unit of work is one operation on this many elements, or fewer, and takes some tens of microseconds.
_ELEMENTS_PER_UNIT, _WORK_AT_COMPILE_TIME, _WORK_IN_A_CALL = 4096, 3_000, 100_000
_OPERATIONS_PER_LOGGED_ACCESS = 32  # The race check sorts them.
_MOST_ELEMENTS = 1 << 20  # Of one parallel loop, or of the local arrays of its iterations.


class _GiveUp(Exception):
    """The rest of the kernel is too much work, or nothing can be said of it."""


@dataclass
class _Jumps:
    """Whether each iteration of the enclosing parallel loop has left a sequential loop, or its present step."""

    left: Array = NEVER
    skipped: Array = NEVER


class Interpreter:
    """`names` has the scalar arguments and the block's position. `tensors` is None at compile time.

    The `intermediates` are tensors in which one kernel leaves results for another, perhaps with undefined padding.
    """

    def __init__(
        self,
        kernel: Kernel,
        names: dict[Var, Value],
        tensors: Mapping[Buffer, torch.Tensor] | None,
        intermediates: Collection[Buffer],
        finds_races: bool,
    ) -> None:
        self._kernel, self._names, self._tensors = kernel, names, tensors
        self.threads = Threads(kernel)
        self._intermediates, self._finds_races = intermediates, finds_races
        self._work_left: float = _WORK_AT_COMPILE_TIME if tensors is None else _WORK_IN_A_CALL
        self._shadow = Shadow(self.threads.foreign)
        self._as_loop, self._inside, self._constant = cache(as_loop), cache(inside), cache(self._literal)
        self._span: Span | None = None
        self._loops: list[_Jumps] = []
        self._steering: Array = DEFINED  # The poison of the condition that leads here.
        # Inside a parallel loop: each iteration's number, the local buffers that it has a copy of, and its accesses.
        self._iterations: Array = np.int64(0)
        self._private: Sequence[Buffer] = ()
        self._log: AccessLog | None = None
        self._before: dict[Buffer, Value | None] = {}

    def run_block(self) -> bool:
        """Raises the first mistake. Says whether other blocks can still be run."""
        self._shadow = Shadow(self.threads.foreign)
        self.threads.partial.clear()
        try:
            with np.errstate(all="ignore"):
                self._block(self._kernel.body, SURELY)
        except _GiveUp:
            return False
        return True

    def run_each_role(self) -> bool:
        for thread in self.threads.followed:
            self._names[self._kernel.thread] = values.constant(thread, self._kernel.thread.dtype)
            if not self.run_block():
                return False
        return True

    def _spend(self, elements: int) -> None:
        self._work_left -= 1 + elements / _ELEMENTS_PER_UNIT
        if self._work_left < 0:
            raise _GiveUp

    @property
    def _is_in_parallel(self) -> bool:
        return bool(np.ndim(self._iterations))

    @property
    def _may_assume(self) -> bool:
        return self._tensors is None and not self._loops

    # ---- Expressions ----

    @staticmethod
    def _literal(expr: Const) -> Value:
        return values.constant(expr.value, expr.dtype)

    def evaluate(self, expr: Expr, reach: Array = SURELY) -> Value:
        self._spend(self._iterations.size if expr.operands else 0)
        match expr:
            case Const():
                return self._constant(expr)
            case Var():
                if self._log:
                    self._log.use(expr, reach == SURELY)
                return self._names.get(expr, UNKNOWN)
            case Load(buffer, indices):
                return self._load(buffer, indices, reach)
            case Select(condition, then, otherwise):
                test = self.evaluate(condition, reach)
                a = self.evaluate(then, np.minimum(reach, test.truth))
                b = self.evaluate(otherwise, np.minimum(reach, SURELY - test.truth))
                return values.select(expr.dtype, test, a, b)
            case Binary(op, a, b):
                left = self.evaluate(a, reach)
                if op in ("and", "or"):
                    reach = np.minimum(reach, left.truth if op == "and" else SURELY - left.truth)
                return values.binary(op, a.dtype, left, self.evaluate(b, reach))
            case Cast(value, dtype):
                return values.cast(self.evaluate(value, reach), value.dtype, dtype)
            case Bitcast(value):
                return UNKNOWN._replace(poison=self.evaluate(value, reach).poison)
            case Call(name, args):
                return values.call(name, expr.dtype, *(self.evaluate(arg, reach) for arg in args))
        return UNKNOWN

    # ---- Elements ----

    def _place(self, buffer: Buffer, indices: Sequence[Value]) -> tuple[Array, Array]:
        """An on-chip element's offset in the shadow, and whether it exists."""
        offset: Array = self._iterations if buffer in self._private else np.int64(0)
        exists: Array = SURELY
        for index, size in zip(indices, buffer.sizes, strict=True):
            is_inside = (index.bits >= 0) & (index.bits < size)
            exists = np.minimum(exists, np.where(index.level == KNOWN, is_inside * SURELY, MAYBE))
            offset = offset * size + index.bits * is_inside
        return offset, exists

    def _overrun(self, verb: str, buffer: Buffer, indices: Sequence[Value], mask: Array) -> Mistake:
        element = element_text(buffer, indices, mask)
        message = f"out of bounds: this {verb} {element}, outside `{buffer.name}` of shape {buffer.sizes}"
        mistake = Mistake(message, self._span)
        mistake.is_fatal = verb == "writes"  # It may land in any other buffer.
        return mistake

    def _load(self, buffer: Buffer, at: tuple[Expr, ...], reach: Array) -> Value:
        indices = [self.evaluate(index, reach) for index in at]
        if buffer.scope == "global":
            exists = self.evaluate(self._inside(buffer, at), NEVER).truth
            tensor = (self._tensors or {}).get(buffer)
            is_known = reduce(np.logical_and, (index.level == KNOWN for index in indices), np.True_)
            found = tensor_element(buffer, tensor, indices, np.where(is_known, exists, np.minimum(exists, MAYBE)))
        else:
            offset, exists = self._place(buffer, indices)
            found = self._shadow.read(buffer, indices, offset, exists, self._span)
            if (is_outside := (exists == NEVER) & (reach != NEVER)).any():
                overrun = self._overrun("reads", buffer, indices, is_outside)
                poison = self._shadow.poison_for(("overrun", buffer, self._span), overrun)
                found = found._replace(poison=np.where(is_outside, poison, found.poison))
        if self._log and buffer in self._before:
            before = self._before[buffer]
            old = found if before is None else before.map(lambda each: each[offset])
            self._log.add(buffer, indices, old, (reach == SURELY) & (exists != NEVER), False, self._span)
        return found

    def _check_defined(self, stmt: Store | Atomic, indices: Sequence[Value], poison: Array, reach: Array) -> Array:
        """Reports an undefined value that reaches a tensor, and says whether the element exists."""
        test = self.evaluate(self._inside(stmt.buffer, stmt.indices), NEVER)
        poison = reduce(np.maximum, (index.poison for index in indices), poison)
        if poison.any():
            exists = (test.truth == SURELY) | (test.poison != 0)
            if self._may_assume and all(np.size(each.bits) == 1 or np.all(each.level != OPAQUE) for each in indices):
                exists = exists | ((test.truth == MAYBE) & (test.bits == np.ravel(test.bits)[0]))
            is_reached = (reach == SURELY) | ((reach == MAYBE) & (self._steering != 0))
            if (is_stored := is_reached & exists & (poison != 0)).any():
                note = f"the undefined value reaches {element_text(stmt.buffer, indices, is_stored)} at {self._span}"
                mistake = self._shadow.blame(first(is_stored, poison)[0], note)
                is_padding = not poison.all() or mistake.span == self._span
                if not (is_padding and stmt.buffer in self._intermediates):
                    raise mistake
        return test.truth

    def _store(self, stmt: Store | Atomic, reach: Array) -> None:
        buffer, value = stmt.buffer, self.evaluate(stmt.value, reach)
        indices = [self.evaluate(index, reach) for index in stmt.indices]
        value = value._replace(poison=np.maximum(value.poison, self._steering))
        if buffer.scope == "global":
            exists = self._check_defined(stmt, indices, value.poison, reach)
        else:
            self.threads.assign(buffer, stmt.value)
            offset, exists = self._place(buffer, indices)
            if (is_outside := (exists == NEVER) & (reach == SURELY)).any():
                raise self._overrun("writes", buffer, indices, is_outside)
            if isinstance(stmt, Atomic):
                old = UNKNOWN if stmt.op == "=" else self._shadow.read(buffer, indices, offset, exists, self._span)
                value = UNKNOWN._replace(poison=np.maximum(value.poison, old.poison))
            self._shadow.note_store(buffer, self._span)
            self._shadow.write(buffer, offset, value, reach * (exists == SURELY), self._steering != 0)
            if (np.minimum(reach, exists == MAYBE) != NEVER).any():
                self._shadow.forget(buffer)
        is_seen = buffer.scope == "global" or (buffer.scope != "local" and self._is_in_parallel)
        if self.threads.partial and isinstance(stmt, Store) and is_seen and (np.minimum(reach, exists) == SURELY).any():
            self.threads.check_store(stmt, in_parallel=self._is_in_parallel)
        if self._log and buffer in self._before and isinstance(stmt, Store):
            self._log.add(buffer, indices, value, (reach == SURELY) & (exists != NEVER), True, self._span)

    # ---- Tile operations ----

    def _tile(self, region: Region, verb: str, reach: Array) -> tuple[list[Value], Array, Array]:
        """The indices of a static region's elements, their offsets, and whether they exist."""
        self._spend(math.prod(region.sizes))
        indices = [self.evaluate(start) for start in region.starts]
        for axis, steps in zip(region.axes, np.indices(region.sizes, sparse=True), strict=True):
            indices[axis] = indices[axis]._replace(bits=indices[axis].bits + steps)
        offset, exists = self._place(region.buffer, indices)
        if (is_outside := (exists == NEVER) & (reach == SURELY)).any():
            raise self._overrun(verb, region.buffer, indices, is_outside)
        return indices, offset, exists

    def _read_tile(self, region: Region, reach: Array) -> Value:
        found = self._shadow.read(region.buffer, *self._tile(region, "reads", reach), self._span)
        return found.map(lambda each: np.broadcast_to(each, region.sizes))

    def _result(self, op: Gemm | Reduce | Scan, reach: Array) -> Value:
        dtype = op.dst.buffer.dtype
        if isinstance(op, Gemm):
            # Undefined integers may be meeting zeros. Undefined floats may be NaN, which zeros do not absorb.
            rows, columns = (
                values.folded(self._read_tile(operand, reach), axis, dtype, needs_all=dtype.is_float)
                for operand, axis in ((op.a, 1), (op.b, 0))
            )
            if op.metadata is not None:
                places = values.folded(self._read_tile(op.metadata, reach), 1, dtype, needs_all=False)
                rows = values.applied("gemm", dtype, rows, places)
            fresh = values.applied("gemm", dtype, rows, columns)._replace(level=SYMBOLIC if dtype.is_float else OPAQUE)
            carries = self.evaluate(op.accumulate)
        elif isinstance(op, Reduce):
            fresh = values.folded(self._read_tile(op.src, reach), op.axis, dtype).map(lambda x: x.squeeze(op.axis))
            carries = values.constant(op.accumulate, BOOL)
        else:
            order = (slice(None),) * op.axis + (slice(None, None, -1 if op.reverse else 1),)
            poison = np.maximum.accumulate(self._read_tile(op.src, reach).poison[order], op.axis)[order]
            return UNKNOWN._replace(poison=poison)
        if carries.truth == NEVER:
            return fresh
        if self._shadow.is_blank(op.dst.buffer) and np.minimum(reach, carries.truth) == SURELY:
            name = op.dst.buffer.name
            message = f"this accumulates into `{name}`, which has not been given a first value"
            mistake = Mistake(message, self._span, help=f"write T.clear({name}) or T.fill before it")
            mistake.is_fatal = True
            raise mistake
        carried = values.applied("carry", dtype, fresh, self._read_tile(op.dst, reach))
        return values.select(dtype, carries, carried, fresh)

    def _tile_operation(self, op: Gemm | Reduce | Scan, reach: Array) -> None:
        result = self._result(op, reach)
        _, offset, exists = self._tile(op.dst, "writes", reach)
        self._shadow.write(op.dst.buffer, offset, result, reach * (exists == SURELY))
        if (exists == MAYBE).any():
            self._shadow.forget(op.dst.buffer)

    # ---- Control flow ----

    def _parallel(self, loop: Parallel, reach: Array, finds_races: bool) -> None:
        extents = [self.evaluate(extent) for extent in loop.extents]
        shape = tuple(max(int(each.bits), 0) if each.level == KNOWN else 1 for each in extents)
        private = [buffer for buffer in loop.effects.writes if buffer.scope == "local"]
        count = math.prod(shape)
        if count * max((math.prod(buffer.sizes) for buffer in private), default=1) > _MOST_ELEMENTS:
            raise _GiveUp
        if not count:
            return
        for var, extent, steps in zip(loop.vars, extents, np.indices(shape, sparse=True), strict=True):
            self._names[var] = Value(steps, KNOWN) if extent.level == KNOWN else UNKNOWN
            reach = reach if extent.level == KNOWN else np.minimum(reach, MAYBE)
        # An iteration finds in a local buffer whatever its thread's last one left there.
        for buffer in private:
            self._shadow.allocate(buffer, count * math.prod(buffer.sizes))
        self._iterations, self._private = np.arange(count).reshape(shape), private
        if finds_races:
            self._log = AccessLog(loop, self._iterations)
            self._before = {
                buffer: None if buffer.scope == "global" else self._shadow[buffer].map(np.copy)
                for buffer in loop.effects.writes
                if buffer.scope != "local"
            }
        self._block(loop.body, reach)
        if self._log:
            self._spend(_OPERATIONS_PER_LOGGED_ACCESS * self._log.size)
            self._log.check()
        self._iterations, self._private, self._log = np.int64(0), (), None
        for buffer in private:
            if self._tensors is not None and reach == SURELY:
                self.threads.note_copies(buffer, self._shadow[buffer], loop.span)
            self._shadow.allocate(buffer, math.prod(buffer.sizes))

    def _branch(self, stmt: If, reach: Array) -> None:
        test, outer = self.evaluate(stmt.condition, reach), self._steering
        self._steering = np.where(test.level == KNOWN, outer, np.where(reach == SURELY, test.poison, DEFINED))
        self._block(stmt.body, np.minimum(reach, test.truth))
        self._block(stmt.orelse, np.minimum(reach, SURELY - test.truth))
        self._steering = outer
        if not self._is_in_parallel and test.level == KNOWN and self.threads.uniformity.diverges(stmt):
            self.threads.leave_to_others(stmt.orelse if test.bits else stmt.body, self._shadow)

    def _goes_on(self, loop: For | While, step: int, reach: Array) -> Array:
        bound = self.evaluate(loop.condition, reach) if isinstance(loop, While) else self.evaluate(loop.extent)
        if not self._is_in_parallel and reach == SURELY and bound.poison:
            raise self._shadow.blame(bound.poison, f"the undefined value decides when the loop at {loop.span} ends")
        if isinstance(loop, While):
            return bound.truth
        self._names[loop.var] = Value(np.int64(step), KNOWN)
        return np.where(bound.level == KNOWN, (step < bound.bits) * SURELY, MAYBE)

    def _loop(self, loop: For | While, reach: Array) -> None:
        jumps, exact_steps, is_entered = _Jumps(), math.inf, False
        if self._tensors is None:
            extent = self.evaluate(loop.extent) if isinstance(loop, For) else UNKNOWN
            is_short = ((extent.level == KNOWN) & (extent.bits <= _LONGEST_AT_COMPILE_TIME)).all()
            exact_steps = math.inf if is_short else 1
            is_uniform = isinstance(loop, For) and not np.ndim(extent.bits)
            is_entered = self._may_assume and is_uniform and extent.level != KNOWN
        self._loops.append(jumps)
        for step in itertools.count():
            reach = np.minimum(reach, SURELY - jumps.left)
            goes_on = self._goes_on(loop, step, reach)
            reach = reach if is_entered and not step else np.minimum(reach, goes_on)
            if step >= exact_steps or not (reach == SURELY).any():
                break
            jumps.skipped = NEVER
            self._block(loop.body, reach)
        if reach.any():
            self._any_more_steps(loop, np.minimum(reach, MAYBE))
        self._loops.pop()

    def _any_more_steps(self, loop: For | While, reach: Array) -> None:
        """Leaves undefined only what no number of steps would define."""
        written = [buffer for buffer in loop.effects.writes if buffer.scope != "global"]
        for buffer in written:
            self._shadow[buffer].level[:] = OPAQUE
        self._names.update(dict.fromkeys(loop.binds, UNKNOWN))
        outer, self._steering, before = self._steering, DEFINED, math.inf
        while 0 < (undefined := sum(map(self._shadow.count_undefined, written))) < before:
            before, self._loops[-1] = undefined, _Jumps()
            self._block(loop.body, reach)
        self._steering = outer

    def _block(self, block: Block, reach: Array) -> None:
        for stmt in block:
            if self._loops:
                reach = np.minimum(reach, SURELY - np.maximum(self._loops[-1].left, self._loops[-1].skipped))
            if not reach.any():
                return
            self._span = stmt.span or self._span
            self._statement(stmt, reach)

    def _statement(self, stmt: Stmt, reach: Array) -> None:
        match stmt:
            case Let(var, value):
                with self._log.naming(var) if self._log else nullcontext():
                    self._names[var] = self.evaluate(value, reach)
                self.threads.assign(var, value)
            case Store(buffer, indices, Select(test, a, b)) if Load(buffer, indices) in (a, b):
                arms = (() if arm is Load(buffer, indices) else (replace(stmt, value=arm),) for arm in (a, b))
                self._branch(If(test, *arms), reach)
            case Store() | Atomic():
                self._store(stmt, reach)
            case If():
                self._branch(stmt, reach)
            case For() | While():
                self._loop(stmt, reach)
            case Break():
                self._loops[-1].left = np.maximum(self._loops[-1].left, reach)
            case Continue():
                self._loops[-1].skipped = np.maximum(self._loops[-1].skipped, reach)
            case Parallel():
                with self.threads.sharing_out(self._names, self._shadow):
                    self._parallel(stmt, reach, self._finds_races)
            case Fill() | Copy() | Im2col():
                with self.threads.sharing_out(self._names, self._shadow):
                    self._parallel(self._as_loop(stmt), reach, finds_races=False)
            case Gemm() | Reduce() | Scan():
                with self.threads.sharing_out(self._names, self._shadow):
                    self._tile_operation(stmt, reach)
            case Assert(condition) if ((self.evaluate(condition, NEVER).truth == NEVER) & (reach == SURELY)).any():
                raise _GiveUp  # The kernel stops here, and says why.
            case _:
                for buffer in stmt.effects.writes:
                    if buffer.scope != "global":
                        self._shadow.forget(buffer)
