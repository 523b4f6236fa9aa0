"""Inclusive scans of tiles."""

from collections.abc import Callable
from typing import Any

from tilewright.ir.stmt import Combiner, Scan
from tilewright.language.core.trace import error, here, whole_block
from tilewright.language.ops.tile_ops import static_on_chip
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
        trace.emit(Scan(target, source, axis % rank, op, bool(reverse), span=span))

    function.__name__ = function.__qualname__ = name
    return function


SCANS = {"cumsum": _scan("cumsum", "+"), "cumprod": _scan("cumprod", "*"), "cummax": _scan("cummax", "max")}
