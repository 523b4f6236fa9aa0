"""Inclusive scans, in as many doubling steps as the axis has bits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.ir import expr as ir
from tilewright.ir.expr import Expr
from tilewright.ir.loops import guarded, over, write
from tilewright.ir.stmt import Block, Combiner, Copy
from tilewright.language.core.trace import error, here, whole_block
from tilewright.language.ops.tile_ops import static_on_chip
from tilewright.language.types.declarations import temporary
from tilewright.language.types.regions import region_of
from tilewright.language.types.tiles import shape_text
from tilewright.language.types.values import static_int


def _scan(name: str, op: Combiner) -> Callable[..., None]:
    def function(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False) -> None:
        """The running combination along `dim`, in place if there is no `dst`, and from the far end with `reverse`."""
        what, span = f"T.{name}", here()
        trace = whole_block(what)
        source, target = (
            static_on_chip(region_of(each, what), f"a tile of {what}") for each in (src, src if dst is None else dst)
        )
        rank, axis = len(source.axes), static_int(dim, "dim")
        if (
            source.shape != target.shape
            or not -rank <= axis < rank
            or "local" in (source.buffer.scope, target.buffer.scope)
        ):
            shapes = f"{shape_text(source.shape)} and {shape_text(target.shape)}"
            raise error(f"{what} needs shared or fragment tiles of one shape with an axis {axis}, not {shapes}")
        dtype = target.buffer.dtype.wide
        own = temporary(f"{source.buffer.name}_scan", source.sizes, dtype, "fragment")
        seen = temporary(f"{source.buffer.name}_seen", source.sizes, dtype, "shared")
        length = source.sizes[axis]

        def step(distance: int, position: Sequence[Expr]) -> Block:
            other = list(position)
            other[axis] = position[axis] + (distance if reverse else -distance)
            combined = write(own, position, ir.binary(op, seen.buffer[other], own.buffer[position]), span)
            return guarded(other[axis] < length if reverse else other[axis] >= 0, combined, span)

        trace.emit(Copy(own, source, span=span))
        for bit in range((length - 1).bit_length()):
            trace.emit(Copy(seen, own, span=span), over(own.shape, partial(step, 1 << bit), span))
        trace.emit(Copy(target, own, span=span))

    function.__name__ = function.__qualname__ = name
    return function


SCANS = {"cumsum": _scan("cumsum", "+"), "cummax": _scan("cummax", "max")}
