"""`tw.jit`: compiles a function's program when it is first needed, and keeps the kernel for each set of arguments."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, overload

import numpy as np
import torch

from tilewright.compiler.kernel import JITKernel, build_each
from tilewright.compiler.torch_op import dispatch_modes, enrol, is_dynamo_tracing, opaque, specialised
from tilewright.errors import ArgumentError, ProgramError, Span
from tilewright.guards import Guards, Watch, depend_on
from tilewright.ir.expr import Buffer
from tilewright.ir.memo import memoised
from tilewright.ir.symbols import readings
from tilewright.language import PrimFunc, StridedTensor, Tensor, Value
from tilewright.language.frontend.functions import Body, is_run_time
from tilewright.language.types.declarations import type_of_tensor
from tilewright.runtime.arguments import as_tensor, is_array
from tilewright.torch_private import disable_current_modes

Values = tuple[Any, ...]
MOST_STATES = 16
_ABSENT: Any = object()
_PLAIN = frozenset((int, str, type(None)))
_OPTIONS = frozenset(inspect.signature(JITKernel).parameters) - {"func"}


def exact(value: Any) -> object:
    """A key that two compile-time values share only if they have the same type and content."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)
    if isinstance(value, tuple | list):
        return kind, *map(exact, value)
    if isinstance(value, Mapping):
        return kind, *map(exact, value.items())
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(exact, value))
    if isinstance(value, Value):
        return kind, value.expr
    if isinstance(value, Tensor):
        return kind, exact((value.shape, value.strides, value.dtype))
    if isinstance(value, np.ndarray):
        return kind, value.shape, value.dtype, value.tobytes()
    if isinstance(value, torch.Tensor):
        help = "annotate the parameter with T.Tensor(shape, dtype), or pass the tensor's shape instead"
        raise ArgumentError("a tensor cannot be a compile-time argument", help=help)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, *(exact(getattr(value, each.name)) for each in dataclasses.fields(value))
    attributes = {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})
    if isinstance(value, Hashable):  # It may have changed since the last call, under the same hash.
        settings = ((name, each) for name, each in attributes.items() if isinstance(each, int | float | str))
        return kind, value, *map(exact, settings)
    if not attributes:
        raise ArgumentError(f"a {kind.__name__} cannot be a compile-time argument, as it has no hash or attributes")
    return kind, exact(attributes)


def _holds_a_program(code: CodeType) -> bool:
    nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    return (bool(nested) and "prim_func" in code.co_names) or any(map(_holds_a_program, nested))


def _binder(signature: inspect.Signature) -> Callable[..., Values]:
    """A function that gives a call's values in the order of the parameters, at the speed of a plain call."""
    parameters = signature.parameters.values()
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in parameters]
    names: dict[str, Any] = {}
    exec(f"def call{inspect.Signature(bare)}: return ({''.join(f'{each.name}, ' for each in bare)})", names)
    function: FunctionType = names["call"]
    optional = [each for each in parameters if each.default is not each.empty]
    function.__defaults__ = tuple(each.default for each in optional if each.kind != each.KEYWORD_ONLY)
    function.__kwdefaults__ = {each.name: each.default for each in optional if each.kind == each.KEYWORD_ONLY}
    return function


@dataclass(frozen=True)
class _Roles:
    """The positions of the parameters that the kernel takes, and of those that it is compiled for.

    `inferred` are annotated with a bare `T.Tensor`, so the kernel is compiled for their shape and dtype.
    """

    run_time: tuple[int, ...]
    compile_time: tuple[int, ...]
    inferred: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Place:
    """A size or stride of an argument, which for a packed tensor counts `scale` elements."""

    position: int
    axis: int
    is_stride: bool
    scale: int

    def of(self, values: Values) -> Any:
        value = values[self.position]
        found = value.stride(self.axis) if self.is_stride else value.shape[self.axis]
        return found if self.scale == 1 or isinstance(value, Tensor) else found * self.scale


@dataclass
class _Family:
    """What one set of compile-time arguments leads to: kernels for each set of `T.const` values.

    Each has the guards for the globals, closures and objects that its trace read.
    """

    types: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, list[_Place]] = field(default_factory=dict)
    kernels: dict[tuple[int, ...], list[tuple[Guards, JITKernel]]] = field(default_factory=dict)


class JITFunction:
    """A function decorated with `tw.jit`.

    Calling a factory gives a kernel. Calling an eager function launches its kernel and gives the outputs.
    """

    def __init__(self, func: Callable[..., Any], options: Mapping[str, Any]) -> None:
        if isinstance(func, PrimFunc) or not callable(func):
            raise ArgumentError("@tw.jit decorates a Python function", help="tw.compile takes a @T.prim_func")
        for name in options.keys() - _OPTIONS - {"debug_root_path"}:
            raise ArgumentError(f"tw.jit has no option `{name}`", note=f"its options are {', '.join(sorted(_OPTIONS))}")
        functools.update_wrapper(self, func)
        self.func, self.options, self.signature = func, dict(options), inspect.signature(func)
        self.name = getattr(func, "__name__", type(func).__name__)
        self._names, self._bind = tuple(self.signature.parameters), _binder(self.signature)
        is_plain = isinstance(func, FunctionType) and self.name != "<lambda>" and not hasattr(func, "__wrapped__")
        self._body = Body(func) if is_plain and not _holds_a_program(func.__code__) else None
        self._roles: _Roles | None = None
        self._families: dict[object, _Family] = {}
        self._handle = enrol(self)

    def __repr__(self) -> str:
        return f"<jit function {self.name}>"

    def __deepcopy__(self, memo: object) -> JITFunction:
        return self

    def with_options(self, **options: Any) -> JITFunction:
        """The same function with some of its options replaced, and a cache of its own."""
        other = JITFunction(self.func, {**self.options, **options})
        other._body = self._body
        return other

    @memoised
    def _span(self) -> Span | None:
        code = getattr(self.func, "__code__", None)
        return None if code is None else Span(code.co_filename, code.co_firstlineno)

    # ---- Calling ----

    @opaque
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_tracing():
            from tilewright.compiler import under_dynamo

            return under_dynamo.call(self._handle, args, kwargs, may_be_a_factory=True)
        try:
            values = self._bind(*args, **kwargs)
        except TypeError as mistake:
            raise ArgumentError(f"`{self.name}`{str(mistake).removeprefix('call()')}", self._span) from None
        kernel = self._kernel_while_tracing(values) if dispatch_modes() else self._kernel(values, {})
        roles = self._roles
        assert roles is not None
        if roles.run_time or (self._body is not None and kernel.program.span is self._body.span):
            return kernel(*[values[position] for position in roles.run_time])
        return kernel

    @opaque
    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for a call, without launching it. It takes only the run-time arguments.

        A tensor may be replaced by its `T.Tensor` type, or left out if the `T.const` sizes are given by name.
        """
        return self._kernel(*self._partial(args, kwargs))

    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        """The program for a call. It takes the arguments of `compile`."""
        values, named = self._partial(args, kwargs)
        return self._trace(values, named)[-1]

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def run_time_arguments(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Those arguments of a call that its kernel takes, in order. A factory has none."""
        values, _ = self._partial(args, kwargs)
        positions = self._learn_roles(values).run_time
        return {self._names[each]: values[each] for each in positions if values[each] is not _ABSENT}

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[Any]:
        """The kernels for several dicts or tuples of arguments. With `ignore_error`, one that fails gives None."""

        def build(config: Any) -> JITKernel:
            return self.compile(**config) if isinstance(config, Mapping) else self.compile(*config)

        return build_each(build, configs, num_workers, ignore_error)

    def _partial(self, args: Values, kwargs: dict[str, Any]) -> tuple[Values, dict[str, Any]]:
        """The values of a call that may leave some out, and the keywords that name no parameter."""
        takes_any = any(each.kind == each.VAR_KEYWORD for each in self.signature.parameters.values())
        named = {} if takes_any else {name: value for name, value in kwargs.items() if name not in self._names}
        try:
            bound = self.signature.bind_partial(*args, **{k: v for k, v in kwargs.items() if k not in named})
        except TypeError as mistake:
            raise ArgumentError(f"`{self.name}`: {mistake}", self._span) from None
        bound.apply_defaults()
        return tuple(bound.arguments.get(name, _ABSENT) for name in self._names), named

    # ---- The cache ----

    def _kernel(self, values: Values, named: Mapping[str, Any]) -> JITKernel:
        family = self._family(values)
        known = family.kernels.get(self._constants(family, values, named), ())
        for guards, kernel in known:
            if guards.holds():
                depend_on(guards)
                return kernel
        guards, learned, constants, program = self._trace(values, named)
        kernel = self._build(program)
        family.types, family.constants = learned.types, learned.constants
        family.kernels[constants] = [(guards, kernel), *family.kernels.get(constants, ())][:MOST_STATES]
        depend_on(guards)
        return kernel

    def _trace(self, values: Values, named: Mapping[str, Any]) -> tuple[Guards, _Family, tuple[int, ...], PrimFunc]:
        """What the function does to Python's objects happens once for each trace, and is not guarded."""
        roles = self._learn_roles(values)

        def trace() -> tuple[_Family, tuple[int, ...], PrimFunc]:
            family = self._learn_family(values, roles)
            constants = self._constants(family, values, named)
            return family, constants, self._program(values, family, constants)

        watch = Watch([self.func, *(values[position] for position in roles.compile_time)], strict=False)
        traced = watch.run(trace)
        return watch.guards([change for change, _ in watch.changes(lambda _: False)[0]]), *traced

    def _kernel_while_tracing(self, values: Values) -> JITKernel:
        run_time = self._roles.run_time if self._roles else ()
        with disable_current_modes():
            return self._kernel(tuple(x if k in run_time else specialised(x) for k, x in enumerate(values)), {})

    def _family(self, values: Values) -> _Family:
        roles = self._roles or self._learn_roles(values)
        key = tuple([exact(values[position]) for position in roles.compile_time])
        if roles.inferred:
            key += tuple([exact(self._type_of(values, position)) for position in roles.inferred])
        family = self._families.get(key)
        return family or self._families.setdefault(key, self._learn_family(values, roles))

    def _constants(self, family: _Family, values: Values, named: Mapping[str, Any]) -> tuple[int, ...]:
        if not named:
            try:
                found = tuple([places[0].of(values) for places in family.constants.values()])
                if all(type(each) is int for each in found):
                    return found
            except (AttributeError, IndexError, TypeError):
                pass
        for name in named.keys() - family.constants.keys():
            raise ArgumentError(f"`{self.name}` has no parameter or T.const called `{name}`", self._span)
        return tuple(self._constant(name, places, values, named) for name, places in family.constants.items())

    def _constant(self, name: str, places: list[_Place], values: Values, named: Mapping[str, Any]) -> int:
        place = next((each for each in places if values[each.position] is not None), places[0])
        tensor, parameter = as_tensor(values[place.position]), self._names[place.position]
        if name in named:
            found = named[name]
        elif not isinstance(tensor, torch.Tensor | Tensor):
            given = "missing" if tensor is _ABSENT else f"a {type(tensor).__name__}"
            message = f"`{self.name}` reads `{name}` from the tensor `{parameter}`, which is {given}"
            raise ArgumentError(message, self._span, help=f"pass a tensor, or give .compile `{name}=`")
        elif place.axis >= len(tensor.shape):
            message = f"`{parameter}` has the shape {tuple(tensor.shape)}, whose rank is too low"
            raise ArgumentError(message, self._span, note=f"`{name}` is read from its dimension {place.axis}")
        else:
            found = specialised(place.of((*values[: place.position], tensor)))
        if not isinstance(found, int | np.integer) or found < 0:
            raise ArgumentError(f"T.const({name!r}) must be an int of 0 or more, not {found!r}", self._span)
        return int(found)

    # ---- Tracing ----

    def _given(self, values: Values, positions: Iterable[int]) -> dict[str, Any]:
        return {self._names[each]: values[each] for each in positions if values[each] is not _ABSENT}

    def _annotations(self, values: Values) -> dict[str, Any]:
        """The annotations of the signature that mark run-time parameters."""
        assert self._body is not None
        given, found = self._given(values, range(len(values))), {}
        for name, parameter in self.signature.parameters.items():
            try:
                found[name] = self._body.annotation(name, given)
            except ProgramError:
                if "Tensor" in str(parameter.annotation):  # Any other may be a name that only type checkers import.
                    raise
        return {name: each for name, each in found.items() if is_run_time(each) or _is_bare(each)}

    def _learn_roles(self, values: Values) -> _Roles:
        if self._roles is not None:
            return self._roles
        everything = range(len(values))
        if self._body is None:
            self._roles = _Roles((), tuple(everything))
            return self._roles
        marked, declared = self._annotations(values), self._body.declared
        if any(isinstance(each, tuple | list) for each in marked.values()):
            raise ProgramError("only a @T.prim_func can annotate a parameter with a list of types", self._span)
        inferred = tuple(k for k, name in enumerate(self._names) if _is_bare(marked.get(name)) and name not in declared)
        others = [k for k, name in enumerate(self._names) if name not in marked]
        is_tensor = [isinstance(value, Tensor) or is_array(value) for value in values]
        plain = [k for k in others if not is_tensor[k] or self._names[k] not in declared]
        trace = self._body.learn(self._given(values, plain), self._types(values, inferred))
        run_time = tuple(k for k, name in enumerate(self._names) if name in trace.params)
        if run_time and self.options.get("out_idx") is not None:
            message = f"`{self.name}` is an eager function, so it takes no out_idx"
            raise ArgumentError(message, self._span, help="declare the outputs with T.empty, and return them")
        self._roles = _Roles(run_time, tuple(k for k in everything if k not in run_time), inferred)
        return self._roles

    def _type_of(self, values: Values, position: int) -> Tensor:
        value = as_tensor(values[position])
        if not isinstance(value, torch.Tensor | Tensor):
            raise ArgumentError(f"`{self._names[position]}` of `{self.name}` must be a tensor", self._span)
        if isinstance(value, Tensor):
            return value
        strides = None if value.is_contiguous() else specialised(value.stride())
        return type_of_tensor(specialised(value.shape), strides, value.dtype)

    def _types(self, values: Values, inferred: Iterable[int]) -> dict[str, Any]:
        types = {name: each for name, each in self._annotations(values).items() if not _is_bare(each)}
        return types | {self._names[position]: self._type_of(values, position) for position in inferred}

    def _learn_family(self, values: Values, roles: _Roles) -> _Family:
        for position in (each for each in roles.compile_time if values[each] is _ABSENT):
            raise ArgumentError(f"`{self.name}` needs the argument `{self._names[position]}`", self._span)
        if self._body is None:
            return _Family()
        family = _Family(self._types(values, roles.inferred))
        trace = self._body.learn(self._given(values, roles.compile_time), family.types)
        tensors = {k: param for k in roles.run_time for param in trace.params.get(self._names[k], ())}
        for name, placeholder in trace.placeholders.items():
            family.constants[name] = [
                _Place(position, each.axis, is_stride, each.scale)
                for is_stride in (False, True)
                for position, tensor in tensors.items()
                if isinstance(tensor, Buffer)
                for each in readings(tensor)
                if each.symbol is placeholder and each.is_bare and each.is_stride == is_stride
            ]
            if not family.constants[name]:
                note = "it must stand by itself as a dimension or stride of some tensor argument"
                raise ProgramError(f"no argument gives the value of T.const({name!r})", self._span, note=note)
        return family

    def _program(self, values: Values, family: _Family, constants: tuple[int, ...]) -> PrimFunc:
        given = self._given(values, self._learn_roles(values).compile_time)
        if self._body is not None:
            return self._body.trace(given, family.types, dict(zip(family.constants, constants, strict=True)))
        bound = self.signature.bind_partial()
        bound.arguments.update(given)
        program = self.func(*bound.args, **bound.kwargs)
        if not isinstance(program, PrimFunc):
            raise ProgramError(f"`{self.name}` must return a @T.prim_func, not {program!r:.80}", self._span)
        return program

    def _build(self, program: PrimFunc) -> JITKernel:
        options = dict(self.options)
        folder = options.pop("debug_root_path", None)
        kernel = JITKernel(program, **options)
        if folder is not None:
            kernel.export_sources(Path(folder, f"{self.name}_kernel.c"))
            Path(folder, f"{self.name}_program.txt").write_text(program.script(), encoding="utf-8")
        return kernel


def _is_bare(annotation: object) -> bool:
    return annotation is Tensor or annotation is StridedTensor


@overload
def jit(func: Callable[..., Any], /, **options: Any) -> JITFunction: ...


@overload
def jit(out_idx: Any = None, /, **options: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...


def jit(func: Any = None, /, **options: Any) -> Any:
    """Decorates a factory of programs or an eager function. The options are those of `JITKernel`."""
    if callable(func):
        return JITFunction(func, options)
    return functools.partial(JITFunction, options=options if func is None else {"out_idx": func, **options})
