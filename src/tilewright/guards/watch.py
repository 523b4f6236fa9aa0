"""Runs a trace under `sys.setprofile`, to learn which code ran and which builtins it called."""

import builtins
import ctypes
import logging
import os
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tilewright.errors import Span
from tilewright.guards import objects
from tilewright.guards.check import Guards, Probe
from tilewright.guards.objects import ABSENT, MEMOISED, cached_results, content_of, dict_of, form_of, kind_of
from tilewright.guards.origins import Names, Origin, asks_for_a_constant_name, codes_of, names_in, only_calls, origin_of
from tilewright.guards.reach import Change, Part, Reach

Result = TypeVar("Result")
_DEPENDENCIES: ContextVar[dict[Guards, None] | None] = ContextVar("dependencies", default=None)
_this_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_enter_tracing = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))
_leave_tracing = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_LeaveTracing", ctypes.pythonapi))

_BY_NAME = frozenset((getattr, hasattr, setattr, delattr, vars, dir))
_MUTATORS = frozenset((
    "add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end", "pop", "popitem", "popleft",
    "remove", "reverse", "rotate", "setdefault", "sort", "update",
))  # fmt: skip
# Builtins whose result or effect no guard can stand for, by the module that has them or the type of their owner.
_IMPURE_MODULES = frozenset(("time", "posix", "io", "_io", "_queue", "_socket", "_posixsubprocess", "select"))
_IMPURE_NAMES = frozenset(("print", "input", "datetime.now", "datetime.today", "date.today", "start_new_thread"))
_HARMLESS = frozenset(("sleep", "fspath", "getpid", "cpu_count"))
_BY_IDENTITY = frozenset(("id", "is_", "is_not", "is_set_to"))
_SEEDING = frozenset(("manual_seed", "seed", "set_state", "initial_seed"))
_TORCH_GETTERS = ("_get_", "get_", "is_inference_mode_enabled")
_BUILTINS = dict(vars(builtins))
_MODULE_GLOBALS = vars(nn.modules.module)
_SKIPPED_PACKAGES = ("importlib", "_frozen_importlib", "warnings", "torch._dynamo.convert_frame")


class Obstacle(BaseException):
    """The code does what no plan can repeat. Its own `except Exception` must not catch this."""

    def __init__(self, reason: str, *, help: str = "") -> None:
        super().__init__(reason)
        self.reason, self.help, self.span = reason, help, users_line(sys._getframe(1))


class NeedsConstants(Obstacle):
    """The code may not treat a symbolic size as it would an int. So it must be traced with ints."""


class ExpectedError(TypeError):
    """A symbolic size raises it for a library that knows of such sizes, and catches it."""


def users_line(frame: FrameType | None) -> Span | None:
    """The innermost line that is neither Python's, PyTorch's nor ours."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if origin_of(module) is Origin.USER and not module.startswith("torch.") and frame.f_code.co_filename[0] != "<":
            return Span(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


@dataclass
class _Code:
    """A code object that has run. It is kept, so that its identity stays its own."""

    code: CodeType
    globals: dict[str, Any]
    origin: Origin
    names: Names | None = None
    on_call: Callable[[FrameType], object] | None = None
    on_return: Callable[[FrameType], object] | None = None


class Watch:
    """Follows one run of a trace, which starts from the objects in `roots` and `arguments`.

    Each later call brings `arguments` of its own. A `strict` watch stops the trace at an `Obstacle`, which stays in
    `obstacle` even if it is caught. The contexts in `around` are entered whenever their functions run.

    A symbolic trace has `stand_ins`, which the user's code calls for those builtins. The watch then also stops code
    that could tell a symbolic size from an int.
    """

    def __init__(
        self,
        roots: Iterable[object],
        arguments: Sequence[object] = (),
        *,
        strict: bool,
        stand_ins: Mapping[str, Callable[..., Any]] | None = None,
        opaque: Iterable[object] = (),
        around: Mapping[Callable[..., Any], Callable[[], AbstractContextManager[Any]]] | None = None,
    ) -> None:
        self.obstacle: BaseException | None = None
        self.is_symbolic, self._stand_ins = stand_ins is not None, stand_ins or {}
        objects.stand_ins.update({id(each): each for each in self._stand_ins.values()})
        self._shadowed: dict[tuple[int, str], dict[str, Any]] = {}
        self.logged: list[tuple[logging.Logger, int, str]] = []
        self._strict, self._reach, self._was_alone = strict, Reach(opaque), threading.active_count() == 1
        generators = (random.random, np.random.random_sample) if strict else ()
        self._roots = [self._reach.root(each) for each in (*roots, *(x.__self__ for x in generators))]  # type: ignore[attr-defined]
        self._arguments = [self._reach.root(each) for each in arguments]
        self._codes: dict[int, _Code] = {}
        self._skipped: FrameType | None = None
        # A kernel that is built during a model's trace has guards of its own.
        self._skipped_packages = (*_SKIPPED_PACKAGES, *["tilewright.compiler."] * strict)
        self._probes: dict[Hashable, Probe] = {}
        self._getters: set[Callable[[], object]] = set()
        self._loose: set[str] = set()
        self._explored: set[tuple[int, Part, bool]] = set()
        self._stored: set[str] = set()
        self._writable: set[Part] = set()
        self._uses_identity = False
        self.may_compare = False  # Whether the code could tell one object, given twice, from two.
        self.minds_requires_grad = torch.is_grad_enabled()
        self._contexts: list[AbstractContextManager[Any]] = []
        self._around = {id(function.__code__): context for function, context in (around or {}).items()}
        self._hooks: dict[int, Callable[[FrameType], object]] = {
            id(type(os.environ).__getitem__.__code__): self._read_environment,
            id(type(os.environ).__iter__.__code__): self._list_environment,
            id(logging.Logger.isEnabledFor.__code__): self._read_log_level,
            id(logging.Logger.findCaller.__code__): self._skip,
            id(logging.Logger.makeRecord.__code__): self._skip,
            id(logging.Logger.handle.__code__): self._log,
            id(threading.current_thread.__code__): self._read_thread,
            id(Tensor.__hash__.__code__): lambda _: setattr(self, "may_compare", True),
            id(random.Random.seed.__code__): self._seed,
        }

    @staticmethod
    def current() -> "Watch | None":
        owner = getattr(sys.getprofile(), "__self__", None)
        return owner if isinstance(owner, Watch) else None

    def run(self, function: Callable[[], Result]) -> Result:
        def watched() -> Result:
            previous = sys.getprofile()
            if self.is_symbolic and sys.gettrace() is None:  # A debugger keeps its place.
                sys.settrace(self._follow_errors)
            sys.setprofile(self._event)
            try:
                result = function()
                is_complete = Watch.current() is self
            finally:
                sys.setprofile(None)
                if sys.gettrace() == self._follow_errors:
                    sys.settrace(None)
                for (_, name), namespace in self._shadowed.items():
                    self._unshadow(namespace, name)
                self._codes, self._hooks = {}, {}  # They refer back to the watch, which would outlive its use.
                # cProfile is not a function that Python can put back.
                previous.enable() if hasattr(previous, "enable") else sys.setprofile(previous)  # type: ignore[union-attr]
            if self.obstacle is not None:
                raise self.obstacle
            if not is_complete and self._strict:
                self.stop("it replaces Python's profiler, by which Tilewright learns what it reads")
            return result

        outer = Watch.current()
        with dependencies() as used, outer._without_stand_ins() if outer else nullcontext():
            try:
                return sys.call_tracing(watched, ())  # Events would otherwise stay off at a debugger's prompt.
            finally:
                self._probes.update({guards: (guards.holds, True) for guards in used})

    def stop(self, reason: str, *, help: str = "") -> NoReturn:
        self.obstacle = self.obstacle or Obstacle(reason, help=help)
        raise self.obstacle

    def needs_constants(self, reason: str) -> NoReturn:
        self.obstacle = self.obstacle or NeedsConstants(reason)
        raise self.obstacle

    def probe(self, key: Hashable, question: Callable[[], object]) -> None:
        """The trace holds only while `question` has the answer that it has now."""
        if key not in self._probes:
            self._probes[key] = question, question()

    # ---- Events ----

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._skipped is not None:
            if frame is self._skipped and event == "return":
                self._skipped = None
        elif event == "call":
            known = self._codes.get(id(frame.f_code))
            if known is None or known.globals is not frame.f_globals:
                known = self._codes[id(frame.f_code)] = self._learn(frame)
            if known.on_call is not None:
                known.on_call(frame)
        elif event == "return":
            if (known := self._codes.get(id(frame.f_code))) and known.on_return is not None:
                known.on_return(frame)
        elif event == "c_call" and (known := self._codes.get(id(frame.f_code))):
            self._builtin(frame, known, argument)

    def _follow_errors(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Native code that insists on a real int raises `TypeError`, which a handler would then hide."""
        if event == "call":
            if self._skipped is not None or not frame.f_code.co_exceptiontable:
                return None
            frame.f_trace_lines = False
        elif event == "exception" and issubclass(argument[0], TypeError) and argument[0] is not ExpectedError:
            known = self._codes.get(id(frame.f_code))
            if known is not None and known.origin is not Origin.MACHINERY and _is_asked_by_user(frame):
                self.obstacle = self.obstacle or NeedsConstants(f"it meets {argument[1]!r}")
        return self._follow_errors

    def _learn(self, frame: FrameType) -> _Code:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        known = _Code(code, frame.f_globals, origin_of(module), on_call=self._hooks.get(id(code)))
        if id(code) in self._around:
            known.on_call, known.on_return = self._enter, self._leave
        elif known.origin is not Origin.USER and module.startswith(self._skipped_packages):
            known.on_call = self._skip
        elif known.origin is not Origin.MACHINERY and known.on_call is None:
            known.names = names = names_in(code)
            self._stored |= names.stored
            self._reach.add_names(names.attributes)
            if known.origin is Origin.USER:
                self.may_compare |= names.compares_identity or not _BY_IDENTITY.isdisjoint(names.attributes)
                self._follow_globals(frame, names)
                if self._strict and names.tests_tensor_class and not module.startswith("torch."):
                    # What is traced is a subclass, and no event tells of a call of `type`.
                    self.stop("it tests a tensor's exact class", help="use `isinstance`")
                if self.is_symbolic and not module.startswith("torch."):
                    self._prepare_for_sizes(frame, names)
            if names.is_reflective and frame.f_globals is not _MODULE_GLOBALS:
                known.on_call = known.on_return = self._reflect
            elif names.stores_items:
                known.on_return = self._may_write
        if self._strict and self._reach.unwatchable:
            self.stop(f"it uses {self._reach.unwatchable[0]}, whose state cannot be followed")
        return known

    def _prepare_for_sizes(self, frame: FrameType, names: Names) -> None:
        """A stand-in is a global of the code's module while the trace lasts, where other threads find it too.

        So a module gets one only if none of its code could tell it from the builtin.
        """
        if names.tests_number_class:
            self.needs_constants(f"`{frame.f_code.co_qualname}` tests a number's exact class")
        namespace = frame.f_globals
        for name in names.globals & self._stand_ins.keys():
            is_builtin = name not in namespace and frame.f_builtins.get(name) is _BUILTINS[name]
            is_new = is_builtin and (id(namespace), name) not in self._shadowed
            if not only_calls(frame.f_code, name):
                self._unshadow(namespace, name)
            elif is_new and all(only_calls(code, name) for code in codes_of(namespace)):
                namespace[name] = self._stand_ins[name]
            self._shadowed[id(namespace), name] = namespace

    def _unshadow(self, namespace: dict[str, Any], name: str) -> None:
        if namespace.get(name) is self._stand_ins[name]:
            del namespace[name]

    @contextmanager
    def _without_stand_ins(self) -> Iterator[None]:
        """For a kernel that is traced meanwhile, whose guards must still hold afterwards."""
        present = [
            (names, name) for (_, name), names in self._shadowed.items() if names.get(name) is self._stand_ins[name]
        ]
        for namespace, name in present:
            del namespace[name]
        try:
            yield
        finally:
            for namespace, name in present:
                namespace.setdefault(name, self._stand_ins[name])

    def _follow_globals(self, frame: FrameType, names: Names) -> None:
        reach, values = self._reach, list[object]()
        if frame.f_code.co_name != "<module>":
            namespace = reach.namespace(frame.f_globals)
            for name in names.globals | (self._loose & frame.f_globals.keys()):
                values.append(value := reach.add_global(namespace, name))
                values += [reach.add_global(reach.namespace(frame.f_builtins), name)] if value is ABSENT else []
        self._loose |= names.loose
        for namespace in list(reach.namespaces.values()) if names.loose else ():
            values += [reach.add_global(namespace, name) for name in names.loose & namespace.value.keys()]
        values += [frame.f_locals.get(name) for name in frame.f_code.co_freevars]
        values += [sys.modules.get(name) for name in names.imports]
        seen: set[int] = set()
        while values:
            module = values.pop()
            if issubclass(type(module), ModuleType) and id(module) not in seen and not _is_ours(module):
                seen.add(id(module))
                reach.root(module)
                namespace, wanted = reach.namespace(vars(module)), names.attributes & vars(module).keys()
                if origin_of(vars(module).get("__name__")) is Origin.USER:
                    wanted |= names.constants | names.stored  # It may ask for, or add, a name that is not there yet.
                values += [reach.add_global(namespace, name) for name in wanted]

    def _builtin(self, frame: FrameType, known: _Code, function: Any) -> None:
        name, owner = function.__name__, function.__self__
        module = function.__module__ or type(owner).__module__
        if known.names is not None:
            if module == "builtins" and function in _BY_NAME:
                if function in (vars, dir) or not asks_for_a_constant_name(frame.f_code, frame.f_lasti):
                    self._reflect(frame)
                elif function in (setattr, delattr):
                    self._stored |= known.names.constants
            elif name in _MUTATORS and id(owner) in self._reach.parts:
                self._writable.add(self._reach.parts[id(owner)])
            elif known.origin is Origin.USER and function is globals:
                self._reach.widen(self._reach.namespace(frame.f_globals))
            elif known.origin is Origin.USER and function is threading.get_ident:
                self._read_thread(frame)
            elif known.origin is Origin.USER and function is id:
                self._uses_identity = True
        if module.startswith("torch"):
            if isinstance(owner, torch.Generator) and name in _SEEDING and self._strict:
                self.stop("it seeds or resets a generator of random numbers", help="move that out of `forward`")
            elif name.startswith(_TORCH_GETTERS) and not isinstance(owner, Tensor) and _is_asked_by_user(frame):
                self._getters.add(function)
        elif known.origin is not Origin.MACHINERY and name not in _HARMLESS:
            is_impure = module in _IMPURE_MODULES and type(owner).__name__ not in ("StringIO", "BytesIO")
            if is_impure or function.__qualname__ in _IMPURE_NAMES:
                self._refuse(frame, f"it calls `{function.__qualname__}`, which would have to happen on every call")

    def _refuse(self, frame: FrameType, reason: str) -> None:
        if self._strict and _is_asked_by_user(frame) and not self._is_memoised(frame):
            self.stop(reason, help="move that out of `forward`")

    def _is_memoised(self, frame: FrameType | None) -> bool:
        """Whether it runs for a function under `functools.cache`, and so would not run on the next call anyway."""
        wrapped = (part.value.__wrapped__ for part in self._reach.parts.values() if part.cls is MEMOISED)
        codes = {id(getattr(each, "__code__", None)) for each in wrapped}
        while frame is not None and id(frame.f_code) in self._codes:
            if id(frame.f_code) in codes:
                return True
            frame = frame.f_back
        return False

    def _skip(self, frame: FrameType) -> None:
        self._skipped = frame

    def _enter(self, frame: FrameType) -> None:
        self._contexts.append(self._around[id(frame.f_code)]())
        self._contexts[-1].__enter__()

    def _leave(self, frame: FrameType) -> None:
        self._contexts.pop().__exit__(None, None, None)

    def _read_environment(self, frame: FrameType) -> None:
        if _is_asked_by_user(frame):
            self.probe(("environment", key := frame.f_locals["key"]), partial(frame.f_locals["self"].get, key))

    def _list_environment(self, frame: FrameType) -> None:
        if _is_asked_by_user(frame):
            self.probe("environment", partial(list, frame.f_locals["self"]))

    def _read_thread(self, frame: FrameType) -> None:
        if _is_asked_by_user(frame):
            self.probe("thread", lambda: (threading.get_ident(), threading.current_thread().name))

    def _read_log_level(self, frame: FrameType) -> None:
        if self._strict and _is_asked_by_user(frame):
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            self.probe((logger, level), partial(logger.isEnabledFor, level))
        self._skip(frame)

    def _log(self, frame: FrameType) -> None:
        """The message is kept for each call to give, and its level is put below that of every handler."""
        logger, record = frame.f_locals["self"], frame.f_locals["record"]
        if self._strict and _is_asked_by_user(frame):
            self.logged.append((logger, record.levelno, record.getMessage()))
            record.levelno = -1
        self._skip(frame)

    def _seed(self, frame: FrameType) -> None:
        if frame.f_locals["a"] is None:
            self._refuse(frame, "it draws a random number in Python")

    def _nameable(self, frame: FrameType, *, for_reflection: bool) -> Iterator[Part]:
        """The parts that an expression of this frame can stand for. Each is given once for each purpose."""
        reach, code = self._reach, frame.f_code
        names = names_in(code)
        values = [*frame.f_locals.values(), *map(frame.f_globals.get, names.globals)]
        values += [each for value in values if type(value) is tuple and len(value) < 16 for each in value]
        if for_reflection:
            reach.add_names(each for each in values if type(each) is str and each.isidentifier())
        modules = (id(vars(each)) for each in values if issubclass(type(each), ModuleType))
        pending = [*map(reach.parts.get, map(id, values)), *map(reach.namespaces.get, modules)]
        while pending:
            part = pending.pop()
            if type(part) is Part and (id(code), part, for_reflection) not in self._explored:
                self._explored.add((id(code), part, for_reflection))
                yield part
                pending += [part.attributes.get(name) for name in names.attributes & part.attributes.keys()]
                pending += part.items if issubclass(part.cls, list | tuple | dict) else ()
                if issubclass(part.cls, nn.Module):
                    held = {**part.value._modules, **part.value._parameters, **part.value._buffers}
                    is_indexed = hasattr(part.cls, "__getitem__")
                    pending += [reach.parts.get(id(x)) for k, x in held.items() if is_indexed or k in names.attributes]

    def _reflect(self, frame: FrameType) -> None:
        if frame.f_globals is _MODULE_GLOBALS:  # `Module.__getattr__` and its like are given the name.
            return self._reach.add_names(each for each in frame.f_locals.values() if type(each) is str)
        for part in self._nameable(frame, for_reflection=True):
            if not part.is_namespace or origin_of(part.value.get("__name__")) is Origin.USER:
                self._reach.widen(part)
            if not {"setattr", "delattr", "__dict__", "vars"}.isdisjoint(frame.f_code.co_names):
                self._writable.add(part)

    def _may_write(self, frame: FrameType) -> None:
        parts = self._nameable(frame, for_reflection=False)
        self._writable.update(part for part in parts if issubclass(part.cls, list | dict | set))

    # ---- Tensors ----

    def touch(self, tensor: Tensor) -> None:
        """The trace has looked at the tensor, so its form counts if it was there before."""
        if (part := self._reach.parts.get(id(tensor))) and part.form is None:
            part.form = form_of(tensor)

    def part_of(self, tensor: Tensor) -> Part:
        """For a tensor that was there before. One that native code held is reached by nothing, and stays as it is."""
        if id(tensor) not in self._reach.parts:
            self._roots.append(self._reach.root(tensor))
        self.touch(tensor)
        return self._reach.parts[id(tensor)]

    def find(self, value: object) -> Part | None:
        return self._reach.parts.get(id(value))

    def shares_an_array(self, tensor: Tensor) -> bool:
        """Whether a tensor that the trace made is a view of an array that was there before."""
        arrays = [part.value for part in self._reach.parts.values() if issubclass(part.cls, np.ndarray)]
        return any(np.may_share_memory(each, tensor.numpy()) for each in arrays)

    def has_leaf(self, value: object) -> bool:
        return id(value) in self._reach.leaves

    # ---- Afterwards ----

    def changes(self, is_traced: Callable[[object], bool]) -> tuple[list[tuple[Change, Change]], bool]:
        """The trace's side effects, each with its undoing; and whether another thread changed what the trace read.

        A change is the trace's if it stores a value that `is_traced`, or if code that ran could have made it.
        """
        own, is_disturbed, is_alone = [], False, self._was_alone and threading.active_count() == 1
        for change, undo in self._reach.changes():
            part, values = change.part, [*change.attributes.values(), *(change.items or ())]
            may_be_own = part in self._writable or not self._stored.isdisjoint(change.attributes)
            is_variable = part.kind is not None and not issubclass(part.cls, list | dict | set) and change.items
            if is_alone or may_be_own or is_variable or is_traced(values):
                own.append((change, undo))
            else:
                is_disturbed |= change.items is not None or not self._reach.names.isdisjoint(change.attributes)
        return own, is_disturbed

    def restore_states(self) -> list[Part]:
        """Puts back the arrays that the trace wrote and the generators that it drew from, and gives them."""
        changed = self._reach.changed_states()
        for part in changed:
            assert part.kind is not None and part.kind.restore is not None
            part.kind.restore(part.value, part.state)
        return changed

    def forget_traced(self, is_traced: Callable[[object], bool]) -> None:
        """Empties each `functools.cache` in which the trace has left one of its own values."""
        for part in self._reach.parts.values():
            if part.cls is MEMOISED and is_traced(cached_results(part.value, with_keys=True)):
                part.value.cache_clear()
                part.items = []

    def guards(self, ignored: Iterable[Change] = ()) -> Guards:
        """For the state as it was before the trace, but for the places that the `ignored` changes were made to."""
        probes = list(self._probes.values())
        for getter in self._getters:
            with suppress(TypeError, RuntimeError):  # It takes arguments, so it is no global switch.
                probes += [(getter, answer)] if kind_of(answer := getter()) is None and answer == getter() else []
        reach = self._reach
        for part in (part for part in reach.parts.values() if issubclass(part.cls, Tensor) and not self._strict):
            # Nothing has told which of them Python read.
            part.form, part.content = form_of(part.value), None if part.value.is_meta else content_of(part.value)
        for part in (part for part in reach.parts.values() if not self.minds_requires_grad):
            part.form = part.form and part.form[:-1]
        for part in reach.namespaces.values():
            part.state = frozenset(part.value) if part.is_wide else None
        if self._strict:  # Programs patch this class, whose own code is not followed.
            methods, named = dict_of(Tensor), [*reach.names.intersection(dir(Tensor))]
            probes.append((lambda: [*map(methods.get, named)], [*map(methods.get, named)]))
        classes = [part for part in reach.parts.values() if issubclass(part.cls, type)]
        roots = [*(each for each in self._roots if type(each) is Part), *classes, *reach.namespaces.values()]
        return Guards(roots, self._arguments, reach.names, probes, ignored, by_identity=self._uses_identity)


def _is_ours(module: object) -> bool:
    return str(vars(module).get("__name__")).partition(".")[0] == "tilewright"


def paused(function: Callable[..., Result], *args: Any) -> Result:
    """Calls what runs none of the user's code with no events, as Python calls the profiler itself.

    From Python 3.12 on, `sys.setprofile` instruments all running code anew, which would double the time of a trace.
    """
    _enter_tracing(thread := _this_thread())
    try:
        return function(*args)
    finally:
        _leave_tracing(thread)


def resumed(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Calls what may run the user's code, from inside `paused`."""
    return sys.call_tracing(lambda: function(*args, **kwargs), ())


@contextmanager
def dependencies() -> Iterator[dict[Guards, None]]:
    """Collects the guards of the earlier traces whose results the code inside uses."""
    token = _DEPENDENCIES.set(found := dict[Guards, None]())
    try:
        yield found
    finally:
        _DEPENDENCIES.reset(token)
        for guards in found:
            depend_on(guards)


def depend_on(guards: Guards) -> None:
    if (found := _DEPENDENCIES.get()) is not None:
        found[guards] = None


def _is_asked_by_user(frame: FrameType) -> bool:
    """Whether the user's code made this call, itself or through Python's library or one of PyTorch's own wrappers."""
    caller: FrameType | None = frame
    if origin_of(frame.f_globals.get("__name__")) is Origin.MACHINERY:
        caller = frame.f_back
    while caller is not None and origin_of(caller.f_globals.get("__name__")) is Origin.STANDARD:
        caller = caller.f_back
    return caller is not None and origin_of(caller.f_globals.get("__name__")) is Origin.USER
