"""How a launch finds a program's run-time sizes in the shapes and strides of its tensors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright.ir.expr import Binary, Buffer, Const, Expr, Var


class Reading(NamedTuple):
    """`scale` times a tensor's extent or stride along `axis` is `factor * symbol + shift`."""

    symbol: Var
    axis: int
    is_stride: bool
    scale: int
    factor: int
    shift: int

    @property
    def is_bare(self) -> bool:
        return (self.factor, self.shift) == (1, 0)

    def solved(self, found: Any) -> Any:
        """The symbol's value. If there is none, the sizes that follow from this one will not be the tensor's."""
        found = found * self.scale if self.scale > 1 else found
        return found if self.is_bare else (found - self.shift) // self.factor


def _affine(size: Expr, factor: int = 1, shift: int = 0) -> tuple[Var, int, int] | None:
    """`factor * size + shift` in the same form, with a symbol for the size."""
    match size:
        case Var():
            return size, factor, shift
        case Binary("+", inner, Const(number)) | Binary("+", Const(number), inner):
            return _affine(inner, factor, shift + factor * int(number))
        case Binary("-", inner, Const(number)):
            return _affine(inner, factor, shift - factor * int(number))
        case Binary("-", Const(number), inner):
            return _affine(inner, -factor, shift + factor * int(number))
        case Binary("*", inner, Const(number)) | Binary("*", Const(number), inner) if number:
            return _affine(inner, factor * int(number), shift)
    return None


def readings(tensor: Buffer) -> Iterator[Reading]:
    declared, last = tensor.unpacked or tensor, len(tensor.shape) - 1
    for is_stride, sizes in enumerate((declared.shape, declared.strides)):
        for axis, size in enumerate(sizes):
            if form := _affine(size):
                scale = 2 if tensor.unpacked and (axis < last if is_stride else axis == last) else 1
                yield Reading(form[0], axis, bool(is_stride), scale, *form[1:])


def even_sizes(tensor: Buffer) -> list[Expr]:
    """The run-time sizes that must be even, for a packed tensor's rows to be whole bytes long and apart."""
    declared = tensor.unpacked
    return [] if declared is None else [x for x in (declared.shape[-1], *declared.strides[:-1]) if x.variables]
