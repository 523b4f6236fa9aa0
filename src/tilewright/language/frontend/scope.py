"""The names of one call of a rewritten function. Rewritten code reaches the language through this object.

A name is bound once and hidden by the next assignment, so it cannot carry a value around a run-time loop or out of
a run-time `if`. Where Python would carry one, the program is refused.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import Span
from tilewright.ir.expr import TRUE, Const
from tilewright.ir.stmt import Block, If
from tilewright.language.core.let_binding import compact
from tilewright.language.core.trace import Frame, current, error, here, in_kernel, tick
from tilewright.language.frontend import control
from tilewright.language.frontend.source import Namespace
from tilewright.language.types.tiles import Element, Variable, name_after, reference, snapshot
from tilewright.language.types.values import Value, dtype, is_scalar

_USE_A_VARIABLE = "make it a variable first: `{name} = T.alloc_var(dtype, init)`"


@dataclass(eq=False, slots=True)
class _Binding:
    """`lasts` says whether the name may be read once its frame has closed."""

    value: Any
    frame: Frame
    lasts: bool
    span: Span
    bound: int = field(default_factory=tick)
    last_read: int = -1
    last_hidden: int = -1


def _refuse_carrying(name: str, binding: _Binding) -> None:
    """Refuses a loop that both reads a name from outside it and assigns that name."""
    both = min(binding.last_read, binding.last_hidden)
    if both > 0 and any(frame.kind == "loop" and binding.bound < frame.opened < both for frame in current().frames):
        raise error(
            f"`{name}` is read and assigned in a run-time loop, but cannot carry a value to the next iteration",
            note=f"it was first assigned on line {binding.span.line}",
            help=_USE_A_VARIABLE.format(name=name) + ", or give the new value another name",
        )


def _is_new_variable(value: object) -> bool:
    return isinstance(value, Variable) and value.buffer in current().unnamed


class _Container:
    """A list or dict whose item is being assigned. Its items follow the same rules as names."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, key: Any) -> Any:
        return self.items[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        old = self.items.get(key) if isinstance(self.items, dict) else self.items[key]
        if isinstance(old, Variable) and not _is_new_variable(value):
            old.store(value)
        else:
            self.items[key] = snapshot(value)


class Branch:
    """An `if` statement. With a run-time condition both arms are traced, each from the same bindings."""

    def __init__(self, scope: Scope, cond: Any) -> None:
        self.scope, self.cond = scope, control.truth(cond)
        self.frame: Frame | None = None

    def then(self) -> bool:
        if isinstance(self.cond, Const):
            return self.cond is TRUE
        self.trace, self.span = in_kernel("an `if` on a run-time value"), here()
        self.cond, self.before = compact(self.cond), dict(self.scope.bindings)
        self.frame = self.trace.open("branch")
        return True

    def otherwise(self) -> bool:
        if self.frame is None:
            return self.cond is not TRUE
        self.body: Block = self.trace.close(self.frame)
        self.bound = {name: new for name, new in self.scope.bindings.items() if new is not self.before.get(name)}
        self.scope.bindings = dict(self.before)
        self.frame = self.trace.open("branch")
        return True

    def end(self) -> None:
        if self.frame is None:
            return
        orelse, bindings = self.trace.close(self.frame), self.scope.bindings
        for name, binding in self.bound.items():
            binding.lasts &= name not in bindings
            bindings[name] = binding
        if self.body or orelse:
            self.trace.emit(If(self.cond, self.body, orelse, span=self.span))


class Scope:
    choose = staticmethod(control.choose)
    call_lazily = staticmethod(control.call_lazily)
    logical = staticmethod(control.logical)
    negate = staticmethod(control.negate)
    compare = staticmethod(control.compare)
    builtin = staticmethod(control.builtin)
    check = staticmethod(control.check)
    snapshot = staticmethod(snapshot)

    def __init__(self, namespace: Namespace, is_program: bool) -> None:
        self.namespace, self.is_program = namespace, is_program
        self.bindings: dict[str, _Binding] = {}
        self.depth = len(current().frames)

    # ---- Names ----

    def read(self, name: str) -> Any:
        binding = self.bindings.get(name)
        if binding is None:
            raise error(f"`{name}` is read before it is assigned")
        if not (binding.frame.is_open or binding.lasts):
            raise error(
                f"`{name}` is read after the end of the run-time block that assigned it",
                note=f"it was assigned on line {binding.span.line}",
                help=_USE_A_VARIABLE.format(name=name),
            )
        binding.last_read = tick()
        _refuse_carrying(name, binding)
        return binding.value

    def assign(self, name: str, value: Any) -> Any:
        """`name = value`, which is a store if the name stands for a variable."""
        old = self.bindings.get(name)
        if old is not None and isinstance(old.value, Variable) and old.frame.is_open and not _is_new_variable(value):
            old.value.store(value)
            return old.value
        return self.define(name, value)

    def define(self, name: str, value: Any) -> Any:
        return self._bind(name, snapshot(value))

    def alias(self, name: str, value: Any) -> Any:
        """Binds a parameter that is annotated `T.Ref`."""
        if not isinstance(value, Element):
            raise error(f"`{name}` is a T.Ref, so it needs a variable or a buffer's element, not {value!r}")
        return self._bind(name, reference(value))

    def _bind(self, name: str, value: Any) -> Any:
        frames, old = current().frames, self.bindings.get(name)
        if old is not None and old.frame.is_open and old.value is value:
            return value
        if old is not None:
            old.last_hidden = tick()
            _refuse_carrying(name, old)
        name_after(value, name)
        is_certain = old is None or frames[-1].kind in ("program", "kernel")
        lasts = is_certain and (isinstance(value, Variable) or not isinstance(value, Value))
        self.bindings[name] = _Binding(value, frames[-1], lasts, here())
        return value

    def place(self, target: Any) -> Any:
        return _Container(target) if type(target) in (list, dict) else target

    def _annotation(self, text: str) -> Any:
        return self.namespace.evaluate(text, {name: binding.value for name, binding in self.bindings.items()})

    def declare(self, name: str, annotation: str) -> Any:
        """`name: annotation`, for a parameter."""
        declared = current().declare(name, self._annotation(annotation)) if self.is_program else None
        return self.read(name) if declared is None else self._bind(name, declared)

    def typed(self, value: Any, annotation: str) -> Any:
        """The value of `name: annotation = value`: a dtype converts it."""
        try:
            wanted = self._annotation(annotation) if is_scalar(value) else None
        except NameError:  # A name that only type checkers import.
            return value
        return wanted(value) if isinstance(wanted, dtype) and not _is_new_variable(value) else value

    # ---- Control flow ----

    def branch(self, cond: Any) -> Branch:
        return Branch(self, cond)

    def loop(self, iterable: Any) -> control.Rounds:
        return control.ForRounds(iterable)

    def repeat(self, test: control.Lazy, is_literal: bool) -> control.Rounds:
        return control.WhileRounds(test, is_literal)

    def leave(self, value: Any) -> Any:
        """`return value`."""
        if any(frame.kind != "kernel" for frame in current().frames[self.depth :]):
            raise error("`return` cannot stand inside a run-time `if` or loop", help="put the rest under an `else`")
        return value if self.is_program else snapshot(value)
