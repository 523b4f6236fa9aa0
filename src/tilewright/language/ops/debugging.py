"""Printing and assertions in a running kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.ir.expr import TRUE, Expr, as_expr
from tilewright.ir.loops import over, read
from tilewright.ir.simplify import simplify
from tilewright.ir.stmt import Assert, Block, Print
from tilewright.ir.visit import rewrite
from tilewright.language.core.trace import here, in_kernel
from tilewright.language.ops.loops import sequential
from tilewright.language.types.tiles import Tile, pinned_region
from tilewright.language.types.values import condition, operand


def device_assert(cond: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel with an error unless `cond` holds."""
    trace, checked = in_kernel("T.device_assert"), condition(cond)
    if checked is not TRUE:
        trace.emit(Assert(checked, str(msg), span=here()))


def device_print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a scalar, or each element of a buffer on a line of its own, from the running kernel."""
    trace, span = in_kernel("T.print"), here()
    if isinstance(obj, str):
        obj, msg = None, f"{obj} {msg}".strip()
    if obj is None:
        trace.emit(Print((str(msg),), span=span))
        return
    label = f"{msg} " if msg else ""
    if not isinstance(obj, Tile):
        trace.emit(Print((label, simplify(as_expr(operand(obj)))), span=span))
        return
    region = pinned_region(obj.region)

    def line(position: Sequence[Expr]) -> Block:
        indices = [part for index in region.element(position) for part in (", ", simplify(index))][1:]
        return (Print((f"{label}{obj.name}[", *indices, "] = ", read(region, position)), span=span),)

    loop = over(region.shape, line, span)
    is_alone = obj.buffer.scope == "local" or trace.in_parallel or not region.shape
    trace.emit(*rewrite([loop], sequential) if is_alone else [loop])
