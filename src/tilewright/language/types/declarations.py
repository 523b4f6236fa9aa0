"""Tensor types, symbolic sizes and allocations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INT32, INT64, DType
from tilewright.ir.expr import Buffer, Expr, Scope, Var
from tilewright.ir.simplify import bounds, is_index, is_multiple, linear, proves, simplify
from tilewright.ir.stmt import Region, Store
from tilewright.language.core.formats import DECLARED, format_of
from tilewright.language.core.trace import ACTIVE, current, error, here, launch
from tilewright.language.core.views import View
from tilewright.language.types.dtypes import element_type, is_dtype
from tilewright.language.types.tiles import Element, Tile, Variable, shape_text
from tilewright.language.types.values import Value, dtype, integer, is_scalar, shown, static_int

_SYMBOLS: dict[tuple[str, DType], Var] = {}
_SCOPES: dict[str, Scope] = {
    "shared": "shared", "shared.dyn": "shared", "local.fragment": "fragment", "fragment": "fragment", "local": "local",
}  # fmt: skip


def listed(sizes: Any) -> tuple[Any, ...]:
    return tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)


def _sizes(sizes: Any, what: str) -> tuple[Expr, ...]:
    found = tuple(simplify(integer(size, f"each item of {what}")) for size in listed(sizes))
    if any(bounds(size)[1] < 0 for size in found):
        raise error(f"{what} cannot be negative: {shape_text(found)}")
    return found


def _divided(size: Expr, by: int) -> Expr:
    whole, rest = linear(size).divide(by)
    return simplify(size // by) if rest.terms else whole.expr(size.dtype)


class Tensor:
    """The type of a dense, row-major tensor: `T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`."""

    def __new__(cls, shape: Any = (), dtype: Any = "float32", data: Any = None, scope: str = "global") -> Any:
        """With `data=other.data`, it is no type but a view of that buffer. `scope` only informs the reader."""
        return super().__new__(cls) if data is None else view_of(data, shape, dtype)

    def __init__(self, shape: Any, dtype: Any = "float32", data: Any = None, scope: str = "global") -> None:
        self._shape, self._dtype, self._format = _sizes(shape, "a shape"), element_type(dtype), format_of(dtype)
        self._strides = ir.dense_strides(self._shape)

    def __class_getitem__(cls, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if items and isinstance(items[0], tuple | list):
            return cls(*items)
        if items and not is_scalar(items[-1]):
            return cls(items[:-1], items[-1])
        return cls(items)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(shown, self._shape))

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(map(shown, self._strides))

    @property
    def dtype(self) -> dtype:
        return dtype(self._format.name if self._format else self._dtype)

    def stride(self, dim: int) -> Any:
        return self.strides[dim]

    def declared(self, name: str) -> Tile:
        """A tensor of this type. One of a packed type is a view of its storage, which `Trace.storage` gives."""
        buffer, format = Buffer(name, self._shape, self._dtype, "global", self._strides, here()), self._format
        if format is not None:
            run = 8 // format.bits
            shape, strides = self._shape, self._strides
            if run > 1:
                halved = *shape[-1:], *strides[:-1]
                are_whole = all(each.variables or is_multiple(each, run) for each in halved)
                if not (shape and ir.is_const(strides[-1], 1) and are_whole):
                    raise error(
                        f"the rows of a tensor of {format.name} must be contiguous, and be whole bytes long and apart"
                    )
                length, *pitches = (_divided(each, run) for each in halved)
                shape = *shape[:-1], length
                strides = (
                    ir.dense_strides(shape) if strides == ir.dense_strides(self._shape) else (*pitches, strides[-1])
                )
            storage = replace(
                buffer, shape=shape, dtype=format.storage, strides=strides, unpacked=buffer if run > 1 else None
            )
            DECLARED[buffer], current().views[buffer] = format, View(buffer, storage, format=format)
        return Tile(buffer)

    def __repr__(self) -> str:
        return f"T.{type(self).__name__}({shape_text(self._shape)}, {self._dtype!r})"


class StridedTensor(Tensor):
    """The type of a tensor with the given strides, in elements."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls)

    def __init__(self, shape: Any, strides: Any, dtype: Any = "float32") -> None:
        super().__init__(shape, dtype)
        self._strides = _sizes(strides, "the strides")
        if len(self._strides) != len(self._shape):
            raise error(f"the shape {shape_text(self._shape)} needs {len(self._shape)} strides")


def type_of_tensor(shape: Sequence[int], strides: Sequence[int] | None, stored: torch.dtype) -> Tensor:
    """The declaration that a PyTorch tensor fits. It has no `strides` if it is dense."""
    element: object = stored
    if stored == torch.float4_e2m1fn_x2 and shape:
        shape, element = (*shape[:-1], 2 * shape[-1]), "float4_e2m1fn"
        strides = strides and (*(2 * each for each in strides[:-1]), strides[-1])
    return Tensor(shape, element) if strides is None else StridedTensor(shape, strides, element)


class Unchecked:
    """An annotation of a macro's parameter that only informs the reader, such as `T.SharedBuffer(shape, dtype)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __class_getitem__(cls, key: Any) -> Any:
        return cls


class Ref(Unchecked):
    """Marks a macro's parameter as another name for the variable or element that is passed."""


def _names(names: str) -> list[str]:
    found = names.replace(",", " ").split() if isinstance(names, str) else []
    if not found:
        raise error(f"a name is needed here, not {names!r}")
    return found


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def is_symbol(var: Var) -> bool:
    return _SYMBOLS.get((var.name, var.dtype)) is var


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that is read from the arguments at each launch. Several names give a tuple."""
    to, trace = element_type(dtype), ACTIVE.get()
    if not is_index(to):
        raise error(f"a T.dynamic size is int32 or int64, not {to}")

    def symbol(name: str) -> Var:
        match trace.params.get(name) if trace is not None else None:
            case (Var() as param,):
                return param
        return _SYMBOLS.setdefault((name, to), Var(name, to, low=0))

    return _one_or_all([Value(symbol(each)) for each in _names(name)])


class _IsName(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Value) and not isinstance(value, Element) and isinstance(value.expr, Var)


class Symbol(metaclass=_IsName):
    """`T.Var`. Its instances are the values that are a name alone, and calling it makes one."""

    def __new__(cls, name: str, dtype: Any = "int32") -> Any:
        return dynamic(name, dtype) if is_index(element_type(dtype)) else Value(Var(name, element_type(dtype)))


def const(name: str, dtype: Any = "int32") -> Any:
    """A size that an eager function reads from its arguments, and is compiled for. Several names give a tuple."""
    trace = current("T.const")
    if trace.constants is None:
        found = [Value(trace.placeholders.setdefault(each, Var(each, INT32, low=0))) for each in _names(name)]
        return _one_or_all(found)
    for each in _names(name):
        if each not in trace.constants:
            help = (
                "in an eager @tw.jit function, declare it before the annotations that use it; elsewhere use T.dynamic"
            )
            raise error(f"no argument gives the value of T.const({each!r})", help=help)
    return _one_or_all([trace.constants[each] for each in _names(name)])


def _tensor(what: str, shape: Any, dtype: Any, among: list[Buffer]) -> Tile:
    trace = current()
    if trace.launch is not None:
        raise error(f"{what} must stand outside `with T.Kernel(...)`")
    tile = Tensor(shape, dtype).declared("tensor")
    among.append(trace.storage(trace.anonymous(tile.buffer)))
    return tile


def empty(*shape: Any, dtype: Any = "float32") -> Tile:
    """An uninitialised tensor that each call allocates. The function must return it."""
    if len(shape) > 1 and is_dtype(shape[-1]):
        shape, dtype = shape[:-1], shape[-1]
    return _tensor("T.empty", shape[0] if len(shape) == 1 else shape, dtype, current("T.empty").outputs)


def alloc_global(shape: Any, dtype: Any = "float32", scope: str = "global") -> Tile:
    """Uninitialised scratch that the kernels of one call share."""
    if scope != "global":
        return _on_chip("T.alloc_buffer", shape, dtype, scope)
    return _tensor("T.alloc_global", shape, dtype, current("T.alloc_global").scratch)


def _allocate(what: str, sizes: tuple[Expr, ...], dtype: Any, scope: Scope, authored: bool = False) -> Buffer:
    kernel = launch(what)
    buffer = current().anonymous(Buffer(scope, sizes, element_type(dtype), scope, span=here(), authored=authored))
    kernel.allocated.add(buffer)
    if format := format_of(dtype):
        DECLARED[buffer] = format
    return buffer


def temporary(name: str, sizes: Sequence[int], dtype: DType, scope: Scope) -> Region:
    """An on-chip buffer that an operation of the language needs for itself."""
    buffer = _allocate(f"`{name}`", ir.exprs(sizes), dtype, scope)
    current().christen(buffer, name)
    return Region.whole(buffer)


def view_of(source: Any, shape: Any, spelling: Any) -> Tile:
    """The bits of a whole, dense buffer with another shape or type."""
    trace = current("a view")
    if not isinstance(source, Tile) or source.is_slice:
        raise error(f"a view needs a whole buffer, not {source!r}")
    base, to = source.buffer, source.dtype if spelling is None else dtype(spelling)
    sizes = base.shape if shape is None else _sizes(shape, "the shape of a view")
    if shape is None and to.bits != source.dtype.bits:
        sizes = (*sizes[:-1], _divided(sizes[-1] * source.dtype.bits, to.bits))
    ours, theirs = (
        ir.product((ir.const(bits, INT64), *each)) for bits, each in ((to.bits, sizes), (source.dtype.bits, base.shape))
    )
    if proves(ours < theirs) or proves(theirs < ours):
        shapes = f"{source.dtype} {shape_text(base.shape)} as {to} {shape_text(sizes)}"
        raise error(f"a view keeps the number of bits, so it cannot show {shapes}", caught_as=AssertionError)
    if base in DECLARED and base in trace.views:
        base = trace.views[base].base
    if base.scope == "global" and base.strides != ir.dense_strides(base.shape):
        raise error(f"a view needs a dense tensor, but `{base.name}` has other strides")
    strides = ir.dense_strides(sizes) * (base.scope == "global")
    buffer = trace.anonymous(Buffer(f"{base.name}_view", sizes, element_type(to), base.scope, strides, here()))
    trace.views[buffer] = View(buffer, base, format=format_of(to))
    if format := format_of(to):
        DECLARED[buffer] = format
    return Tile(buffer)


def _on_chip(what: str, shape: Any, dtype: Any, scope: str) -> Tile:
    if scope not in _SCOPES:
        raise error(f"{what} does not support the scope {scope!r}", note=f"the scopes are {', '.join(_SCOPES)}")
    sizes = _sizes(shape, f"the shape of a {_SCOPES[scope]} buffer")
    for size in sizes if _SCOPES[scope] != "shared" else ():
        static_int(shown(size), f"the shape of a {_SCOPES[scope]} buffer")
    if not sizes or any(bounds(size)[1] < 1 for size in sizes):
        raise error(f"{what} needs a shape of one or more positive sizes, not {shape_text(sizes)}")
    return Tile(_allocate(what, sizes, dtype, _SCOPES[scope], authored=_SCOPES[scope] == "shared"))


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Tile:
    """A tile in the block's shared memory."""
    return _on_chip("T.alloc_shared", shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Tile:
    """A tile that is spread over the registers of the block's threads."""
    return _on_chip("T.alloc_fragment", shape, dtype, scope)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Tile:
    """An array that each thread has for itself."""
    return _on_chip("T.alloc_local", shape, dtype, scope)


def alloc_var(dtype: Any, *given: Any, init: Any = None, scope: str = "local.var") -> Any:
    """A mutable scalar of each thread. `init` is stored here; without it, the variable is 0 when the kernel starts."""
    variable = Variable(_allocate("T.alloc_var", (), dtype, "local"), ())
    init = next((each for each in given if not isinstance(each, str)), init)  # A string there is the scope.
    if init is None:
        zero = ir.const(0, variable.buffer.dtype)
        launch("T.alloc_var").entry.append(Store(variable.buffer, (), zero, span=here()))
    else:
        variable.store(init)
    return variable
