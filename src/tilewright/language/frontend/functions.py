"""Turns Python functions into programs: `@T.prim_func`, `@T.macro`, and the body of an eager `@tw.jit`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NoReturn, TypeVar, cast

import torch

from tilewright.errors import ProgramError, Span
from tilewright.guards import paused
from tilewright.ir.dtypes import INT64, NAMES
from tilewright.ir.expr import AddressParameter, Buffer, Var
from tilewright.ir.limits import refusing_deep_recursion
from tilewright.ir.printer import text
from tilewright.ir.program import Program
from tilewright.language.core.trace import ACTIVE, Trace, Unroll, error
from tilewright.language.frontend.advice import located
from tilewright.language.frontend.ast_rewrite import rewritten, traceable
from tilewright.language.frontend.checks import check_program
from tilewright.language.frontend.source import Namespace, span_of
from tilewright.language.kernel import SignatureKnown
from tilewright.language.ops.pointers import ptr
from tilewright.language.ops.unsupported import Unsupported
from tilewright.language.types.declarations import Tensor, is_symbol
from tilewright.language.types.dtypes import element_type
from tilewright.language.types.tiles import Tile
from tilewright.language.types.values import Value, dtype

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False, repr=False)
class PrimFunc:
    """A traced program, with the options that its body asked for. `tw.compile` makes a kernel of it."""

    program: Program
    pass_configs: dict[Any, Any] = field(default_factory=dict)
    compile_flags: list[str] = field(default_factory=list)

    def script(self) -> str:
        return text(self.program)

    __repr__ = script

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise error(f"the program `{self.program.name}` must be compiled before it is called", help="use tw.compile")


class _Kernelless(PrimFunc):
    """A function that launches nothing may be defined, as in TileLang. What is wrong with it waits for its use."""

    _problem: ProgramError

    def __init__(self, problem: ProgramError) -> None:
        object.__setattr__(self, "_problem", problem)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else self._problem

    def __repr__(self) -> str:
        return "a program with no kernel"


def is_run_time(annotation: object) -> bool:
    """Whether a parameter with this annotation is an argument of the kernel."""
    if isinstance(annotation, tuple | list):
        return all(map(is_run_time, annotation))
    if isinstance(annotation, Value):
        return isinstance(annotation.expr, Var)
    is_named_dtype = isinstance(annotation, str) and annotation in NAMES
    return is_named_dtype or isinstance(annotation, Tensor | dtype | torch.dtype | Unsupported)


class _Undeclared:
    """Stands for a run-time parameter until the body annotates it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: Any) -> NoReturn:
        raise error(f"`{self._name}` is used before its annotation", help=f"write `{self._name}: T.Tensor(...)` first")

    __getitem__ = __getattr__

    def __repr__(self) -> str:
        return f"`{self._name}`, which has no annotation yet"


class Body:
    """A function whose body is a tile program."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise error(f"a tile program must be a Python function, not {function!r}")
        self.function, self.namespace = function, Namespace(function)
        self.signature = inspect.signature(function)
        self.span, self.has_launched = span_of(function.__code__), False

    @property
    def declared(self) -> tuple[str, ...]:
        """The parameters that statements of the body annotate."""
        return rewritten(self.function).declared

    def annotation(self, name: str, values: Mapping[str, Any]) -> Any:
        """A parameter's annotation in the signature. If it is text, it may use `values`."""
        try:
            return self.namespace.evaluate(self.signature.parameters[name].annotation, values)
        except Exception as mistake:
            if (ours := located(mistake, self.span)) is mistake:
                raise
            raise ours from None

    def untyped(self, name: str) -> ProgramError:
        message = f"the parameter `{name}` of `{self.function.__name__}` needs a type"
        return ProgramError(message, self.span, help="annotate it with T.Tensor(shape, dtype) or a dtype")

    def learn(self, values: Mapping[str, Any], types: Mapping[str, Any]) -> Trace:
        """Runs the body with symbols for its constants, until every parameter's type is known."""
        return self._run(values, types, None, frozenset())[0]

    def trace(self, values: Mapping[str, Any], types: Mapping[str, Any], constants: Mapping[str, int]) -> PrimFunc:
        """The program for these compile-time `values`. `types` annotates the run-time parameters of the signature."""
        unrolled: frozenset[Span] = frozenset()
        with refusing_deep_recursion(self.function.__name__, self.span):
            while True:
                try:
                    trace, result = self._run(values, types, dict(constants), unrolled)
                except Unroll as request:
                    unrolled |= request.loops
                else:
                    return result if isinstance(result, PrimFunc) else self._finish(trace, result, values)

    def _run(
        self,
        values: Mapping[str, Any],
        types: Mapping[str, Any],
        constants: dict[str, int] | None,
        unrolled: frozenset[Span],
    ) -> tuple[Trace, Any]:
        waiting = set(self.declared)

        def declare(name: str, annotation: Any) -> Any:
            declared = _parameter(trace, name, annotation) if is_run_time(annotation) else None
            waiting.discard(name)
            if constants is None and not waiting:
                raise SignatureKnown
            return declared

        trace = Trace(self.function.__name__, constants, declare, unrolled)
        token = ACTIVE.set(trace)
        try:
            # Tensors first, so that a scalar that shares a name with one of their sizes becomes that size.
            ordered = sorted(types, key=lambda name: not isinstance(types[name], Tensor))
            given = {**values, **{name: _parameter(trace, name, types[name]) for name in ordered}}
            bound = self.signature.bind_partial()
            bound.arguments.update({name: given.get(name, _Undeclared(name)) for name in self.signature.parameters})
            if constants is None and not waiting:
                return trace, None
            return trace, traceable(self.namespace, is_program=True)(*bound.args, **bound.kwargs)
        except SignatureKnown:
            return trace, None
        except Exception as mistake:
            if (ours := located(mistake, self.span)) is mistake:
                raise
            raise ours from None
        finally:
            self.has_launched |= bool(trace.launch or trace.kernels)
            ACTIVE.reset(token)

    def _finish(self, trace: Trace, result: Any, values: Mapping[str, Any]) -> PrimFunc:
        name = self.function.__name__
        for missing in (each for each in self.signature.parameters if each not in values and each not in trace.params):
            raise self.untyped(missing)
        if not trace.kernels:
            raise ProgramError(f"`{name}` launches no kernel", self.span, help="add `with T.Kernel(...)`")
        returned = () if result is None else result if isinstance(result, tuple | list) else (result,)
        for item in returned:
            if not isinstance(item, Tile) or item.is_slice or trace.storage(item.buffer) not in trace.outputs:
                raise ProgramError(f"`{name}` can only return tensors made by T.empty, not {item!r}", self.span)
        results = tuple(trace.storage(item.buffer) for item in returned)
        for output in trace.outputs:
            if results.count(output) != 1:
                raise ProgramError(f"`{output.name}` is made by T.empty, so it must be returned once", output.span)
        params = tuple(param for each in self.signature.parameters for param in trace.params.get(each, ()))
        program = Program(
            name, params, tuple(trace.kernels), results, tuple(trace.scratch), self.span, tuple(trace.sources)
        )
        paused(check_program, program)
        return PrimFunc(program, trace.pass_configs, trace.compile_flags)


def _parameter(trace: Trace, name: str, annotation: Any) -> Any:
    """Declares a run-time parameter, and gives what the body sees. A list of types declares one for each."""

    def one(name: str, annotation: Any) -> Buffer | Var:
        if isinstance(annotation, Tensor):
            return annotation.declared(name).buffer
        if isinstance(annotation, Value) and isinstance(annotation.expr, Var):
            return annotation.expr
        if isinstance(annotation, Unsupported):
            annotation.refuse()
        if annotation is ptr:
            return AddressParameter(name, INT64)
        tensors = (each for declared in trace.params.values() for each in declared if isinstance(each, Buffer))
        sizes = (var for tensor in tensors for size in (*tensor.shape, *tensor.strides) for var in size.variables)
        to = element_type(annotation)
        return next((var for var in sizes if var.name == name and to.is_integer and is_symbol(var)), Var(name, to))

    is_group = isinstance(annotation, tuple | list)
    params = [one(f"{name}{k}", each) for k, each in enumerate(annotation)] if is_group else [one(name, annotation)]
    trace.params[name] = tuple(trace.storage(param) if isinstance(param, Buffer) else param for param in params)
    seen = tuple(Tile(param) if isinstance(param, Buffer) else Value(param) for param in params)
    return seen if is_group else seen[0]


def prim_func(function: Callable[..., Any]) -> PrimFunc:
    """Traces a function whose parameters are all tensors and scalars, and gives its program."""
    body = Body(function)
    annotations = {name: body.annotation(name, {}) for name in body.signature.parameters}
    types = {
        name: dtype(annotation) if any(annotation is python for python in (bool, int, float)) else annotation
        for name, annotation in annotations.items()
    }
    types = {name: annotation for name, annotation in types.items() if is_run_time(annotation)}
    for name in (name for name in annotations if name not in types and name not in body.declared):
        raise body.untyped(name)
    try:
        return body.trace({}, types, {})
    except ProgramError as problem:
        has_kernel = body.has_launched or any(name.endswith("Kernel") for name in function.__code__.co_names)
        if has_kernel or type(problem) is not ProgramError:  # Programs catch the others while they are traced.
            raise
        return _Kernelless(problem)


def macro(function: F) -> F:
    """Makes a function that is inlined where a kernel calls it, with the same rules as the kernel's own body."""
    if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
        return function
    namespace = Namespace(function)
    twin = functools.cache(lambda: traceable(namespace, is_program=False))

    @functools.wraps(function)
    def inline(*args: Any, **kwargs: Any) -> Any:
        return (function if ACTIVE.get() is None else twin())(*args, **kwargs)

    return cast(F, inline)
