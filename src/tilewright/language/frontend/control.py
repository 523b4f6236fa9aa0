"""Python's control flow, on operands that may be known only at run time."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

from tilewright.errors import ProgramError
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import FALSE, TRUE, Const, Expr
from tilewright.ir.simplify import counter, negated
from tilewright.ir.stmt import Assert, Block, Break, Continue, If, Store, While
from tilewright.ir.visit import map_blocks, rewrite
from tilewright.language.core.let_binding import compact
from tilewright.language.core.trace import Frame, current, error, here, in_kernel
from tilewright.language.ops import loops, scalars
from tilewright.language.types.declarations import alloc_var
from tilewright.language.types.values import Unfrozen, Value, common_format, condition, is_scalar, promoted

Lazy = Callable[[], Any]
_MOST_PYTHON_ROUNDS = 1024


class FailedAssertion(ProgramError, AssertionError):
    """An `assert` in a program's body failed while it was traced."""


def truth(value: Any) -> Expr:
    """A condition, which is a constant if Python or the simplifier can decide it."""
    return condition(value) if isinstance(value, Value) else ir.const(bool(value))


# ---- Expressions ----


def _arm(evaluate: Lazy) -> tuple[Any, Block]:
    """The value of an operand that may be skipped, and the statements that computing it takes."""
    trace = current()
    frame = trace.open("branch")
    value = evaluate()
    if isinstance(value, Value):  # What the other arm stores cannot reach this one.
        value = Unfrozen(value.expr, value.format)
    return value, trace.close(frame)


def _selected(cond: Expr, then: tuple[Any, Block], otherwise: tuple[Any, Block]) -> Any:
    (a, before_a), (b, before_b) = then, otherwise
    format = common_format(a, b)
    if not before_a and not before_b:
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            return tuple(_selected(cond, (x, ()), (y, ())) for x, y in zip(a, b, strict=True))
        return Value(ir.select(cond, *promoted(a, b)), format)
    a, b = promoted(a, b)
    trace, span = in_kernel("a run-time choice between two calls"), here()
    if isinstance(cond, Const):
        trace.emit(*(before_a if cond is TRUE else before_b))
        return Value(a if cond is TRUE else b, format)
    result = alloc_var(a.dtype)
    trace.christen(result.buffer, "chosen")
    arms = [(*before, Store(result.buffer, (), value, span=span)) for value, before in ((a, before_a), (b, before_b))]
    trace.emit(If(cond, *arms, span=span))
    return Value(result.expr, format)


def choose(cond: Any, then: Lazy, otherwise: Lazy) -> Any:
    """`then() if cond else otherwise()`."""
    if not isinstance(cond, Value):
        return then() if cond else otherwise()
    return _selected(condition(cond), _arm(then), _arm(otherwise))


def call_lazily(function: Any, cond: Any, then: Lazy, otherwise: Lazy) -> Any:
    """A call of something named `if_then_else`. Ours does not run a macro in the arm that is not chosen."""
    if function is not scalars.if_then_else:
        return function(cond, then(), otherwise())
    return _selected(condition(cond), _arm(then), _arm(otherwise))


def _boolean(value: Any, op: str) -> Expr:
    if isinstance(value, Value) and value.expr.dtype != BOOL:
        raise error(f"`{op}` needs boolean operands, but `{value}` is {value.dtype}", help="compare it with 0")
    return value.expr if isinstance(value, Value) else truth(value)


def logical(op: ir.Operator, first: Any, *rest: Lazy) -> Any:
    """`first and rest[0]() and ...`, or the same with `or`."""
    if not rest:
        return first

    def others() -> Any:
        return logical(op, rest[0](), *rest[1:])

    if not isinstance(first, Value):
        return others() if bool(first) == (op == "and") else first
    left, (value, before) = _boolean(first, op), _arm(others)
    right = _boolean(value, op)
    if not before:
        return Value(ir.binary(op, left, right))
    arms = (Value(right), before), (op == "or", ())
    return _selected(condition(first), *(arms if op == "and" else arms[::-1]))


def negate(value: Any) -> Any:
    return scalars.logical_not(value) if isinstance(value, Value) else not value


def _contains(item: Any, among: Any) -> Any:
    if isinstance(item, Value):
        return scalars.logical_or(*(item == each for each in among))
    return item in among


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge, "Eq": operator.eq,
    "NotEq": operator.ne, "Is": operator.is_, "IsNot": operator.is_not, "In": _contains,
    "NotIn": lambda item, among: negate(_contains(item, among)),
}  # fmt: skip


def compare(left: Any, op: str, evaluate: Lazy, *rest: Any) -> Any:
    """A chain of comparisons. `rest` holds more operators and operands in turn."""
    right = evaluate()
    result = _COMPARISONS[op](left, right)
    return logical("and", result, lambda: compare(right, *rest)) if rest else result


def _over_values(python: Callable[..., Any], ours: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    def either(*args: Any, **kwargs: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else list(args)
        is_ours = not kwargs and all(map(is_scalar, items)) and any(isinstance(item, Value) for item in items)
        return ours(items) if is_ours else python(items, **kwargs)

    return either


def _converter(python: type) -> Callable[..., Any]:
    def either(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Value) and not isinstance(args[0].expr, Const):
            return args[0] if python is int and args[0].dtype.is_integer else args[0].astype(python)
        return python(*args, **kwargs)

    return either


BUILTINS: dict[str, Callable[..., Any]] = {
    "range": loops.python_range,
    "min": _over_values(min, lambda items: reduce(scalars.minimum, items)),
    "max": _over_values(max, lambda items: reduce(scalars.maximum, items)),
    "all": _over_values(all, lambda items: scalars.logical_and(*items)),
    "any": _over_values(any, lambda items: scalars.logical_or(*items)),
    **{python.__name__: _converter(python) for python in (int, float, bool)},
}


def builtin(name: str, found: Any) -> Any:
    """What to call for `name`: a version that takes run-time values, unless the user has hidden the built-in."""
    return BUILTINS[name] if found is getattr(builtins, name) else found


# ---- Statements ----


def check(cond: Any, message: Lazy) -> None:
    """An `assert`. One that Python cannot decide is checked when the kernel runs."""
    decided = truth(cond)
    if decided is FALSE:
        raise FailedAssertion(f"assertion failed: {message()}", here())
    if decided is not TRUE:
        current().emit(Assert(decided, str(message()), span=here()))


class Rounds:
    """A running `for` or `while`. A run-time loop has a `frame`, and its body is traced once."""

    def __init__(self) -> None:
        self.trace, self.span = current(), here()
        self.outside = self.trace.frames[-1]
        self.frame: Frame | None = None
        self.is_parallel = self.has_break = False

    def jump(self, is_break: bool) -> bool:
        """Handles `break` or `continue`, and says whether Python should carry it out as well."""
        word, innermost = "break" if is_break else "continue", self.trace.frames[-1]
        if self.frame is None:
            if innermost is not self.outside:
                raise error(f"a run-time condition cannot `{word}` a loop that Python unrolls", help="use T.serial")
            return True
        if is_break and self.is_parallel:
            raise error("`break` cannot leave a T.Parallel loop, whose iterations have no order")
        self.has_break |= is_break
        if is_break or innermost is not self.frame:
            self.trace.emit(Break(span=here()) if is_break else Continue(span=here()))
        innermost.jumped = True
        return innermost is self.frame

    def otherwise(self) -> None:
        if self.has_break:
            raise error("a run-time loop with a `break` cannot have an `else`")

    def end(self) -> None:
        raise NotImplementedError


class ForRounds(Rounds):
    def __init__(self, iterable: Any) -> None:
        super().__init__()
        trace = self.trace
        in_python = trace.launch is None or self.span in trace.unrolled
        if isinstance(iterable, range) and not in_python:
            iterable = loops.serial(iterable.start, iterable.stop, iterable.step)
        self.items: Iterable[Any] = iterable
        if not isinstance(iterable, loops.Loop):
            return
        self.loop, self.is_parallel = iterable, iterable.is_parallel
        if iterable.is_empty or (in_python and iterable.is_static and not iterable.is_parallel):
            self.items = () if iterable.is_empty else iterable.unrolled()
            return
        in_kernel("a run-time loop")
        self.variables = tuple(trace.anonymous(counter("step", extent)) for extent in iterable.extents)
        self.frame = trace.open("parallel" if iterable.is_parallel else "loop")
        if iterable.is_static and not iterable.is_parallel and iterable.rounds <= _MOST_PYTHON_ROUNDS:
            trace.unrollable.update(dict.fromkeys(self.variables, self.span))
            self.frame.unrollable = self.span
        self.items = [iterable.target(map(Value, self.variables))]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def end(self) -> None:
        if self.frame is None:
            return
        body = self.trace.close(self.frame)
        in_parallel = self.trace.in_parallel
        statements = self.loop.statements(self.variables, body, self.span, in_parallel)
        if self.is_parallel and not in_parallel:
            statements = tuple(map_blocks(stmt, lambda inner: rewrite(inner, loops.sequential)) for stmt in statements)
        self.trace.emit(*statements)


class WhileRounds(Rounds):
    """A `while` runs in Python for as long as Python decides its condition. `while True` is a run-time loop."""

    def __init__(self, test: Lazy, is_literal: bool) -> None:
        super().__init__()
        self.test, self.is_literal = test, is_literal

    def __iter__(self) -> Iterator[None]:
        trace = self.trace
        for _ in range(_MOST_PYTHON_ROUNDS):
            frame = trace.open("loop")
            value = self.test()
            if isinstance(value, Value) or (value and self.is_literal and trace.launch is not None):
                in_kernel("a run-time loop")
                self.frame, self.cond = frame, compact(truth(value))
                if frame.body:  # The condition takes statements, which must run in each iteration.
                    trace.emit(If(negated(self.cond), (Break(span=self.span),), span=self.span))
                    self.cond, self.has_break = TRUE, True
                yield
                return
            trace.emit(*trace.close(frame))
            if not value:
                return
            yield
        raise self._endless()

    def _endless(self) -> ProgramError:
        return ProgramError("the condition of this `while` is always true, so it never ends", self.span)

    def end(self) -> None:
        if self.frame is not None:
            body = self.trace.close(self.frame)
            if self.cond is TRUE and not self.has_break:
                raise self._endless()
            self.trace.emit(While(self.cond, body, span=self.span))
