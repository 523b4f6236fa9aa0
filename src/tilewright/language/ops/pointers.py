"""Raw addresses, and the tensors that are made of them."""

from typing import Any

from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Buffer, Expr
from tilewright.language.core.let_binding import pinned
from tilewright.language.core.trace import current, error
from tilewright.language.core.views import Indices, View
from tilewright.language.types.declarations import StridedTensor, Tensor, listed, view_of
from tilewright.language.types.tiles import Tile
from tilewright.language.types.values import Value, dtype, integer, operand, shown

_FIRST_PAGE = 4096  # Nothing lies below this address.


class _AddressType(dtype):
    """An int64 that is an address. A parameter of this type also takes a tensor."""

    def __call__(self, value: object = None) -> Any:
        return self if value is None else super().__call__(value)


ptr = _AddressType(INT64)


def _as_they_are_now(sizes: Any, what: str) -> list[Any]:
    return [shown(pinned(integer(size, f"each item of {what}"))) for size in listed(sizes)]


def make_tensor(ptr: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> Tile:
    """The tensor that starts at an address. Its sizes may be any run-time values, and a null address makes it empty."""
    trace = current("T.make_tensor")
    if isinstance(ptr, Tile) and strides is None:
        return view_of(ptr, shape, dtype)
    if not isinstance(ptr, int) and not (isinstance(ptr, Value) and ptr.dtype in ("int64", "uint64")):
        raise error(f"T.make_tensor needs a T.ptr or a 64-bit integer, not {ptr!r}")
    start, sizes = pinned(ir.cast(operand(ptr), INT64)), _as_they_are_now(shape, "a shape")
    kind = (
        Tensor(sizes, dtype)
        if strides is None
        else StridedTensor(sizes, _as_they_are_now(strides, "the strides"), dtype)
    )
    tile = kind.declared("tensor")
    stored = trace.storage(trace.anonymous(tile.buffer))

    def address(indices: Indices) -> Expr:
        steps = (index * stride for index, stride in zip(indices, stored.strides, strict=True))
        return start + ir.total(steps) * stored.dtype.bytes

    memory = Buffer(
        "memory", ir.exprs([INT64.limits[1]]), stored.dtype, "global", (ir.ONE,), stored.span, absolute=True
    )
    trace.views = {stored: View(stored, memory, address, present=start >= _FIRST_PAGE), **trace.views}
    trace.may_overlap = True
    return tile
