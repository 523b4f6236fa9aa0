"""Which elements an operation between two buffers, slices or points covers."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir.expr import ONE, Expr, is_const, minimum
from tilewright.ir.loops import are_disjoint
from tilewright.ir.printer import text
from tilewright.ir.simplify import proves, simplify
from tilewright.ir.stmt import Region
from tilewright.language.core.trace import error, here
from tilewright.language.types.tiles import Element, Tile, pinned_region, shape_text

_NEARNESS = {"global": 0, "shared": 1, "fragment": 2, "local": 2}


def region_of(operand: Any, what: str) -> Region:
    """The load-free region of a buffer, slice or point. A point has no axes."""
    if isinstance(operand, Tile):
        return pinned_region(operand.region)
    if isinstance(operand, Element):
        return pinned_region(Region(operand.buffer, operand.indices, (), ()))
    note = "a name that was assigned an element holds its value; a macro's parameter keeps the place if it is a T.Ref"
    raise error(f"{what} needs a buffer, a slice or an element, not {operand!r}", note=note)


def keeping(region: Region, kept: Sequence[int]) -> Region:
    return replace(region, axes=tuple(region.axes[k] for k in kept), shape=tuple(region.shape[k] for k in kept))


def squeezed(region: Region) -> Region:
    return keeping(region, [k for k, extent in enumerate(region.shape) if not is_const(extent, 1)])


def with_an_axis(region: Region) -> Region:
    """A single element as a tile of shape (1,)."""
    return region if region.axes else replace(region, axes=(len(region.starts) - 1,), shape=(ONE,))


def may_overlap(src: Region, dst: Region) -> bool:
    """Whether copying in any order could read an element after another position has written it."""
    if src.buffer is not dst.buffer or are_disjoint(src, dst):
        return False
    return src.axes != dst.axes or any(src.starts[axis] is not dst.starts[axis] for axis in src.axes)


def _borrowed(point: Region, other: Region, what: str) -> Region:
    """The region whose low corner is `point`, with the extents of `other` along its last dimensions."""
    extents, rank = dict(zip(other.axes, other.shape, strict=True)), len(point.starts)
    shape = [extents.get(axis, ONE) for axis in range(len(other.starts))]
    while len(shape) > rank:
        unit = next((k for k, extent in enumerate(shape) if is_const(extent, 1)), None)
        if unit is None:
            message = (
                f"{what} cannot fit a tile of shape {shape_text(other.shape)} into the {rank}-D `{point.buffer.name}`"
            )
            raise error(message)
        del shape[unit]
    return replace(point, axes=tuple(range(rank - len(shape), rank)), shape=tuple(shape))


def _extent(src: Region, dst: Region, k: int, what: str) -> Expr:
    """The extent of a pair of axes. The side nearer the registers decides, but no write passes a slice's end."""
    read, written, axis = src.shape[k], dst.shape[k], dst.axes[k]
    if is_const(simplify(read - written), 0):
        return read
    sizes = (
        f"`{src.buffer.name}` gives {text(read)} elements along an axis, and `{dst.buffer.name}` takes {text(written)}"
    )
    if _NEARNESS[dst.buffer.scope] > _NEARNESS[src.buffer.scope]:
        if proves(written < read):
            raise error(f"the source of {what} is longer than its destination", note=sizes)
        return written
    if dst.buffer.scope == "global" and proves(dst.buffer.shape[axis] <= dst.starts[axis] + written):
        return read  # The tensor's own end clips the write.
    if proves(written < read):
        span = here()
        warnings.warn_explicit(f"{what} is clipped to its destination: {sizes}", UserWarning, span.file, span.line)
    return simplify(minimum(read, written))


def paired(source: Any, target: Any, what: str) -> tuple[Region, Region]:
    """The source and the destination as regions of one shape, without axes of extent 1."""
    src, dst = region_of(source, what), region_of(target, what)
    mismatch = f"{what} cannot pair `{src.buffer.name}` and `{dst.buffer.name}`"
    shapes = f"their shapes are {shape_text(src.shape)} and {shape_text(dst.shape)}"
    if isinstance(source, Element):
        src = _borrowed(src, dst, what)
    elif isinstance(target, Element):
        dst = _borrowed(dst, src, what)
    elif not source.is_slice and not target.is_slice:
        same_rank = len(src.shape) == len(dst.shape)
        if not same_rank or any(proves(a < b) or proves(b < a) for a, b in zip(src.shape, dst.shape, strict=True)):
            raise error(f"{mismatch}: {shapes}", help="two whole buffers must have one shape; slice the larger")
    if len(squeezed(src).axes) == len(squeezed(dst).axes):
        src, dst = squeezed(src), squeezed(dst)
    elif len(src.axes) != len(dst.axes):
        raise error(f"{mismatch}: {shapes}")
    shape = tuple(_extent(src, dst, k, what) for k in range(len(src.axes)))
    return squeezed(replace(src, shape=shape)), squeezed(replace(dst, shape=shape))
