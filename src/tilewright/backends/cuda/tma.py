"""What TMA can move, and in which boxes (CUDA driver API, `cuTensorMapEncodeTiled`)."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from tilewright.backends.cuda.module import Im2colMode, TensorMap
from tilewright.backends.cuda.resources import LONGEST_SIDE
from tilewright.ir import host
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expr import Buffer, Const, Expr, Var, all_of, cast, const, is_const, maximum, minimum, select
from tilewright.ir.loops import inside
from tilewright.ir.simplify import bounds, is_multiple, proves, simplify
from tilewright.ir.stmt import Copy, Im2col, Region, Stmt
from tilewright.layouts.shared import SharedLayout

HIGHEST_RANK = 5
IM2COL_BITS = 16  # The axes of an im2col corner, or of a tap's offsets, share so many.
LONGEST_STEP = 8


@dataclass(frozen=True)
class MapSpec:
    """A tensor map, still in terms of the IR. `box` goes outermost first, or is (pixels, channels) for im2col."""

    tensor: Buffer
    box: tuple[int, ...]
    span: int
    im2col: Im2colMode | None = None
    tf32: bool = False

    def describe(self, argument: int, names: Mapping[Var, str]) -> TensorMap:
        tensor, size = self.tensor, self.tensor.dtype.bytes
        # The stride of an axis of extent 1 is never used, but must still look valid.
        strides = [
            const(16) if is_const(n, 1) else cast(stride, INT64) * size
            for n, stride in zip(tensor.shape, tensor.strides, strict=True)
        ]
        sizes, steps = (
            tuple(host.renamed(each, names) for each in reversed(part)) for part in (tensor.shape, strides[:-1])
        )
        return TensorMap(argument, size, sizes, steps, self.box[::-1], self.span, self.im2col, self.tf32)


@dataclass(frozen=True)
class Box:
    """One instruction: where in the shared buffer, through which map, and the coordinates, innermost first."""

    offset: Expr
    map: MapSpec
    coordinates: tuple[Expr, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.map.box) * self.map.tensor.dtype.bytes


MapOf = Callable[[Box], Expr]


def tensor_obstacle(tensor: Buffer, unaligned: Collection[Buffer]) -> str | None:
    size, outer = tensor.dtype.bytes, zip(tensor.shape[:-1], tensor.strides, strict=False)
    if tensor in unaligned or any(is_const(extent, 0) for extent in tensor.shape):
        return f"`{tensor.name}` is empty, or its address or a stride is not a multiple of 16 bytes"
    if not 1 <= len(tensor.shape) <= HIGHEST_RANK or not is_const(tensor.strides[-1], 1):
        return f"`{tensor.name}` has more than {HIGHEST_RANK} axes, or its last is not contiguous"
    if not all(is_const(n, 1) or (is_multiple(stride * size, 16) and not is_const(stride, 0)) for n, stride in outer):
        return f"the rows of `{tensor.name}` do not all start at multiples of 16 bytes"
    if any(isinstance(extent, Const) and extent.value >= 2**31 for extent in tensor.shape):
        return f"an axis of `{tensor.name}` is 2^31 or longer"
    return None


def region_obstacle(region: Region, unaligned: Collection[Buffer]) -> str | None:
    tensor = region.buffer
    if reason := tensor_obstacle(tensor, unaligned):
        return reason
    if region.axes[-1:] != (len(tensor.shape) - 1,):
        return f"the tile does not run along the last axis of `{tensor.name}`"
    if not is_multiple(region.starts[-1], 16 // tensor.dtype.bytes):
        return f"its first column in `{tensor.name}` may not be at a multiple of 16 bytes"
    return None


def _coordinate(index: Expr) -> Expr:
    """Coordinates have 32 bits. One that is clamped still lies outside the tensor."""
    if index.dtype != INT32 and max(map(abs, bounds(index))) >= 2**31:
        index = maximum(minimum(index, 2**31 - 4096), -(2**30))
    return simplify(cast(index, INT32))


def tiled_box(region: Region, position: tuple[Expr, ...], sizes: tuple[int, ...], offset: Expr, span: int) -> Box:
    """The box of `sizes` at `position` of a region of a tensor."""
    extents = dict(zip(region.axes, sizes, strict=True))
    spec = MapSpec(region.buffer, tuple(extents.get(axis, 1) for axis in range(len(region.starts))), span)
    return Box(offset, spec, tuple(map(_coordinate, reversed(region.element(position)))))


def _im2col_mode(op: Im2col) -> Im2colMode:
    windows = op.windows[::-1]
    return Im2colMode(
        lower=tuple(-each.before for each in windows),
        upper=tuple(each.after - each.dilation * (each.size - 1) for each in windows),
        steps=(1, *(each.stride for each in windows), 1),
    )


def _im2col_box(op: Im2col, position: tuple[Expr, ...], sizes: tuple[int, ...], offset: Expr, span: int) -> Box:
    at, beyond = op.element(position), (op.image.shape[-1] + 15) // 16 * 16
    coordinates = select(simplify(at.has_tap), at.channel, beyond), *at.corner[::-1], at.image, *at.offsets[::-1]
    return Box(offset, MapSpec(op.image, sizes, span, _im2col_mode(op)), tuple(map(_coordinate, coordinates)))


def _im2col_obstacle(op: Im2col, width: int, unaligned: Collection[Buffer]) -> str | None:
    if len(op.dst.axes) != 2 or not is_multiple(op.channels, width) or not is_multiple(op.column, width):
        return f"the channels of `{op.image.name}` may not be a multiple of {width}"
    if not is_multiple(op.first_channel, 16 // op.image.dtype.bytes):
        return f"its first channel in `{op.image.name}` may not be at a multiple of 16 bytes"
    mode, limit = _im2col_mode(op), 2 ** (IM2COL_BITS // len(op.windows))
    fits = all(-limit <= 2 * corner < limit for corner in (*mode.lower, *mode.upper))
    if not fits or any(w.stride > LONGEST_STEP or w.dilation * (w.size - 1) >= limit for w in op.windows):
        return f"the window's stride is over {LONGEST_STEP}, its padding over {limit // 2} or its reach over {limit}"
    return tensor_obstacle(op.image, unaligned)


def _longest_part(extent: int, unit: int, parts: int = 1) -> int | None:
    """The longest side that divides `extent`, and that is a multiple of `unit` unless it is all of it.

    The number of pieces is a multiple of `parts`.
    """
    sides = (side for side in range(min(extent, LONGEST_SIDE), 0, -1) if extent % side == 0)
    return next((s for s in sides if (s % unit == 0 or s == extent) and extent // s % parts == 0), None)


def boxes_of(op: Stmt, layout: SharedLayout, unaligned: Collection[Buffer], parts: int = 1) -> list[Box] | str:
    """The instructions of a transfer to shared memory, in a multiple of `parts`, or why there are none."""
    if not isinstance(op, Copy | Im2col):
        return "its rows are gathered"
    dst, rank, size = op.dst, len(op.dst.buffer.shape), op.dst.buffer.dtype.bytes
    if op.inputs[0].dtype != dst.buffer.dtype:
        return "the copy converts its elements"
    if not all(isinstance(each, Const) for each in (*dst.starts[-2:], *dst.shape)):
        return "the part that is filled is not fixed"
    is_inside = proves(all_of(inside(dst.buffer, at) for at in (dst.starts, dst.ends)))
    if dst.axes not in ((rank - 1,), (rank - 2, rank - 1)) or not is_inside:
        return "the part that is filled is not a matrix or a row inside it"
    rows, columns = (1, *dst.sizes)[-2:]
    width = layout.width if rows > 1 or layout.swizzled else _longest_part(math.gcd(columns, layout.width), 128 // size)
    if (
        not width
        or width > LONGEST_SIDE
        or width * size % 16
        or columns % width
        or not is_multiple(dst.starts[-1], width)
    ):
        return "its rows cannot be cut into boxes of a multiple of 16 bytes"
    height = _longest_part(rows, 8, parts // math.gcd(parts, columns // width))
    if height is None:
        return "its rows cannot be cut into equal boxes"
    if reason := region_obstacle(op.src, unaligned) if isinstance(op, Copy) else _im2col_obstacle(op, width, unaligned):
        return reason
    boxes = []
    for column in range(0, columns, width):
        for row in range(0, rows, height):
            position, sizes = (const(row), const(column))[-len(dst.axes) :], (height, width)[-len(dst.axes) :]
            offset = simplify(layout.origin(dst.element(position)))
            if not is_multiple(offset * size, layout.alignment):
                return f"the part that is filled does not start at a multiple of {layout.alignment} bytes"
            place = position, sizes, offset, layout.span
            box = tiled_box(op.src, *place) if isinstance(op, Copy) else _im2col_box(op, *place)
            boxes.append(replace(box, map=replace(box.map, tf32=dst.buffer.tf32)))
    return boxes
