"""Calls of the user's own CUDA C++, and the pointers that they take."""

from dataclasses import dataclass
from typing import Any

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Address, Expr, Extern
from tilewright.ir.stmt import Evaluate, Region
from tilewright.language.core.trace import current, error, here, in_kernel
from tilewright.language.types.declarations import alloc_var
from tilewright.language.types.dtypes import is_dtype
from tilewright.language.types.regions import region_of
from tilewright.language.types.tiles import Tile
from tilewright.language.types.values import Value, operand

_NO_VALUE = ("handle", "void", "", None)


@dataclass(frozen=True)
class Pointer:
    """The address of the low corner of `region`."""

    region: Region
    is_written: bool


def access_ptr(base: Any, access_type: Any = "rw", *extents: Any, **ignored: Any) -> Pointer:
    """A pointer to a buffer's first element, or to the one given, and whether the callee writes through it."""
    if access_type not in ("r", "w", "rw", 1, 2, 3):
        raise error(f"the access of T.access_ptr is 'r', 'w' or 'rw', not {access_type!r}")
    if ignored.get("offset"):
        raise error("T.access_ptr takes no offset", help="pass the element itself")
    return Pointer(region_of(base, "T.access_ptr"), access_type not in ("r", 1))


def address_of(element: Any) -> Pointer:
    return access_ptr(element)


def import_source(source: str | None) -> None:
    """Puts C++ before the program's kernels."""
    sources = current("T.import_source").sources
    if source and source not in sources:
        sources.append(source)


def call_extern(*args: Any, dtype: Any = None) -> Value | None:
    """Calls a function of the imported source: `(return type, name, *arguments)`, or with the type as `dtype=`."""
    trace = in_kernel("T.call_extern")
    if len(args) > 1 and isinstance(args[1], str):
        dtype, *_ = args
        args = args[1:]
    if not args or not isinstance(args[0], str) or not (dtype in _NO_VALUE or is_dtype(dtype)):
        raise error("T.call_extern needs a return type and the function's name")
    given = [access_ptr(each) if isinstance(each, Tile) else each for each in args[1:]]
    pointers = [each for each in given if isinstance(each, Pointer)]
    for buffer in (each.region.buffer for each in pointers if each.region.buffer.scope == "fragment"):
        raise error(
            f"`{buffer.name}` is a fragment, which has no address", help="T.copy it to a local or shared buffer"
        )

    def argument(value: Any) -> Expr:
        return (
            Address(value.region.buffer, value.region.starts)
            if isinstance(value, Pointer)
            else ir.as_expr(operand(value))
        )

    result = None if dtype in _NO_VALUE else alloc_var(dtype)
    call = Extern(args[0], tuple(map(argument, given)), INT32 if result is None else result.buffer.dtype)
    written = tuple(each.region.buffer for each in pointers if each.is_written)
    trace.emit(Evaluate(call, written, None if result is None else result.buffer, span=here()))
    return None if result is None else Value(result.expr)


def evaluate(value: Any) -> None:
    """A call takes effect where it stands, so there is nothing left to do."""


EXTERNAL: dict[str, Any] = {
    **{each.__name__: each for each in (access_ptr, address_of, import_source, call_extern, evaluate)},
    "call_pure_extern": call_extern,
}
