"""The tile operations: copies, fills, GEMMs and reductions."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import Span
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import FLOAT32, DType
from tilewright.ir.expr import Const, Expr
from tilewright.ir.loops import combine, identity, inside, on_each_thread, read, write
from tilewright.ir.simplify import negated, proves
from tilewright.ir.stmt import (
    Block,
    Combiner,
    Copy,
    Fill,
    Gemm,
    Im2col,
    Reduce,
    Region,
    Sync,
    Window,
)
from tilewright.language.core.let_binding import pinned, without_loads
from tilewright.language.core.trace import current, error, here, in_kernel, launch, whole_block
from tilewright.language.types.declarations import alloc_fragment, alloc_local, alloc_var
from tilewright.language.types.regions import keeping, may_overlap, paired, region_of, squeezed, with_an_axis
from tilewright.language.types.tiles import Tile, shape_text
from tilewright.language.types.values import condition, converted, integer, static_int


def _is_for_one_thread(what: str, *regions: Region) -> bool:
    """Whether each thread carries out the operation by itself: on its own array, or on its own element."""
    thread = launch(what).thread
    if any(region.buffer.scope == "local" or not region.starts for region in regions):
        return True
    is_own = current().in_parallel or any(thread in start.variables for region in regions for start in region.starts)
    return is_own and not regions[0].axes


def move(what: str, src: Region, dst: Region, *, evict_first: bool = False) -> None:
    span = here()
    if may_overlap(src, dst) or (src.buffer is not dst.buffer and src.buffer in current().aliases([dst.buffer])):
        _move_through_registers(what, src, dst)
    elif _is_for_one_thread(what, src, dst):
        current().emit(*on_each_thread(dst.shape, lambda at: write(dst, at, read(src, at), span), span))
    elif not any(ir.is_const(extent, 0) for extent in dst.shape):
        whole_block(what).emit(Copy(with_an_axis(dst), with_an_axis(src), evict_first=evict_first, span=span))


def _move_through_registers(what: str, src: Region, dst: Region) -> None:
    if not all(isinstance(extent, Const) for extent in dst.shape):
        raise error(f"{what} between parts of `{dst.buffer.name}` that may overlap needs a static shape")
    allocate = alloc_local if dst.buffer.scope == "local" else alloc_fragment
    held = allocate(dst.sizes, dst.buffer.dtype).region
    current().christen(held.buffer, f"{dst.buffer.name}_held")
    move(what, src, held)
    if dst.buffer.scope == "global":
        current().emit(Sync(span=here()))
    move(what, held, dst)


def copy(
    src: Any,
    dst: Any,
    coalesced_width: Any = None,
    disable_tma: bool = False,
    eviction_policy: Any = None,
    *,
    prefer_instruction: Any = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """Copies and converts between buffers, slices or points. Outside a buffer it reads 0 and writes nothing."""
    in_kernel("T.copy")
    move("T.copy", *paired(src, dst, "T.copy"), evict_first=eviction_policy == "evict_first")


def transpose(src: Any, dst: Any) -> None:
    """Copies a tile with its last two axes swapped."""
    in_kernel("T.transpose")
    source, target = region_of(src, "T.transpose"), region_of(dst, "T.transpose")
    rank = len(source.axes)
    swapped = keeping(source, [*range(rank - 2), rank - 1, rank - 2]) if rank >= 2 else None
    if swapped is None or swapped.shape != target.shape:
        shapes = f"{shape_text(source.shape)} into {shape_text(target.shape)}"
        raise error(f"T.transpose swaps the last two axes, so it cannot turn {shapes}")
    move("T.transpose", squeezed(swapped), squeezed(target))


def fill(buffer: Any, value: Any) -> None:
    """Sets a buffer or a slice to one value."""
    trace, span = in_kernel("T.fill"), here()
    dst = region_of(buffer, "T.fill")
    filler = without_loads(converted(value, dst.buffer.dtype))
    if _is_for_one_thread("T.fill", dst):
        trace.emit(*on_each_thread(dst.shape, lambda at: write(dst, at, filler, span), span))
    elif not any(ir.is_const(extent, 0) for extent in dst.shape):
        whole_block("T.fill").emit(Fill(with_an_axis(dst), filler, span=span))


def clear(buffer: Any) -> None:
    fill(buffer, 0)


def _each(value: Any, count: int, what: str) -> Sequence[Any]:
    if not isinstance(value, tuple | list):
        return [value] * count
    if len(value) != count:
        raise error(f"{what} must be one number or {'a pair' if count == 2 else f'a list of {count}'}, not {value!r}")
    return value


def im2col(
    img: Any,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: Any,
    stride: Any,
    dilation: Any,
    pad: Any,
    eviction_policy: Any = None,
    *,
    channels: Any = None,
) -> None:
    """Loads tile `(nhw_step, c_step)` of the patch matrix of an `(N, ..., C)` image, of one to three axes, into `col`.

    With `channels=(first, count)`, each tap has only those. Any that lie past the image's last are 0.
    """
    trace = whole_block("T.im2col")
    if not isinstance(img, Tile) or img.is_slice or img.buffer.scope != "global" or not 3 <= len(img.shape) <= 5:
        raise error(f"T.im2col needs a whole global tensor (N, W, C), (N, H, W, C) or (N, D, H, W, C), not {img!r}")
    dst, extents = _matrix(col, "the destination of T.im2col"), img.buffer.shape[1:-1]
    windows = []
    settings = {"kernel": kernel, "stride": stride, "dilation": dilation, "pad": pad}
    for *sizes, padding in zip(*(_each(value, len(extents), name) for name, value in settings.items()), strict=True):
        numbers = [static_int(each, "the window of T.im2col") for each in (*sizes, *_each(padding, 2, "pad"))]
        if min(numbers[:3]) < 1 or min(numbers[3:]) < 0:
            raise error("T.im2col needs a positive kernel, stride and dilation, and a pad of 0 or more")
        windows.append(Window(*numbers))
    for window, extent in zip(windows, extents, strict=True):
        if proves(window.positions(extent) < 1):
            raise error(f"the window of T.im2col is larger than the padded image `{img.name}`")
    if channels is not None and not (isinstance(channels, tuple | list) and len(channels) == 2):
        raise error(f"the channels of T.im2col must be a pair (first, count), not {channels!r}")
    first, count = (pinned(integer(each, "the channels of T.im2col")) for each in channels or (0, img.shape[-1]))
    if channels and proves(count < 1):
        raise error("T.im2col needs a positive count of channels")
    row, column = (pinned(integer(step, "a step") * n) for step, n in zip((nhw_step, c_step), dst.shape, strict=True))
    trace.emit(Im2col(dst, img.buffer, row, column, tuple(windows), first, count, span=here()))


# ---- GEMMs ----


class GemmWarpPolicy(enum.IntEnum):
    """A hint for how warps divide a GEMM. The compiler chooses from how the result is used."""

    Square = 0
    FullRow = 1
    FullCol = 2


_ACCUMULATORS = {
    "float16": ("float32", "float16"), "bfloat16": ("float32",), "float8_e4m3fn": ("float32",),
    "float8_e5m2": ("float32",), "float32": ("float32",), "float64": ("float64",), "int8": ("int32",),
    "uint8": ("int32",),
}  # fmt: skip


def static_on_chip(region: Region, what: str) -> Region:
    buffer = region.buffer
    if buffer.scope == "global":
        raise error(f"{what} must be on the chip, but `{buffer.name}` is global", help="T.copy it into a tile first")
    if not all(isinstance(extent, Const) and extent.value > 0 for extent in region.shape):
        raise error(f"{what} needs a static shape that is not empty, but has {shape_text(region.shape)}")
    for corner in (region.starts, region.ends):
        if inside(buffer, corner) is ir.FALSE:
            raise error(f"{what} reaches outside `{buffer.name}`, whose shape is {shape_text(buffer.shape)}")
    return region


def _matrix(operand: Any, what: str, transposed: Any = False) -> Region:
    region = static_on_chip(region_of(operand, what), what)
    if region.buffer.scope == "local":
        raise error(f"{what} must be shared or a fragment, but `{region.buffer.name}` is local")
    rank = len(region.axes)
    if rank < 2 or any(size != 1 for size in region.sizes[:-2]):
        raise error(f"{what} must be a matrix, but has shape {shape_text(region.shape)}")
    return keeping(region, (rank - 1, rank - 2) if transposed else (rank - 2, rank - 1))


def _check_product(what: str, a: Region, b: Region, dst: Region, note: str, sparsity: int = 1) -> None:
    if dst.buffer.scope != "fragment":
        raise error(f"{what} accumulates into a fragment, but `{dst.buffer.name}` is {dst.buffer.scope}")
    if dst.buffer in (a.buffer, b.buffer):
        raise error(f"`{dst.buffer.name}` cannot be both an operand and the result of {what}")
    (m, k), (depth, n) = a.sizes, b.sizes
    if k * sparsity != depth or dst.sizes != (m, n):
        raise error(f"the shapes of {what} do not fit: {a.sizes} @ {b.sizes} into {dst.sizes}", note=note)
    left, right, total = a.buffer.dtype, b.buffer.dtype, dst.buffer.dtype
    if left != right and not all(each.is_float and each.bits == 8 for each in (left, right)):
        raise error(f"the operands of {what} must have one dtype, not {left} and {right}")
    if total not in _ACCUMULATORS.get(left, ()):
        allowed = "; ".join(f"{source} into {' or '.join(sums)}" for source, sums in _ACCUMULATORS.items())
        raise error(f"{what} cannot accumulate {left} into {total}", note=f"it takes {allowed}")


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: Any = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    mbar: Any = None,
    annotations: Any = None,
    *,
    exact: bool = False,
) -> None:
    """`C += A @ B`, or `C = A @ B` where `clear_accum` holds. Unless `exact`, float32 is rounded to TF32."""
    trace = whole_block("T.gemm")
    a, b = _matrix(A, "A of T.gemm", transpose_A), _matrix(B, "B of T.gemm", transpose_B)
    dst = _matrix(C, "C of T.gemm")
    if mbar is not None:
        raise error("T.gemm does not support `mbar=`")
    note = f"these are the shapes after transpose_A={transpose_A} and transpose_B={transpose_B}"
    _check_product("T.gemm", a, b, dst, note)
    accumulate = pinned(negated(condition(clear_accum)))
    trace.emit(Gemm(dst, a, b, accumulate, bool(exact) and a.buffer.dtype == FLOAT32, span=here()))


def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: Any = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: Any = None,
) -> None:
    """`T.gemm` with a 2:4 sparse A: `A_sparse` has the half of its columns that are kept, and `E` their places."""
    trace = whole_block("T.gemm_sp")
    a, b = _matrix(A_sparse, "A_sparse of T.gemm_sp", transpose_A), _matrix(B, "B of T.gemm_sp", transpose_B)
    metadata, dst = _matrix(E, "E of T.gemm_sp", transpose_E), _matrix(C, "C of T.gemm_sp")
    note = f"these are the shapes after {transpose_A=}, {transpose_E=} and {transpose_B=}"
    _check_product("T.gemm_sp", a, b, dst, f"{note}; A_sparse has half of K", sparsity=2)
    values, places = a.buffer.dtype, metadata.buffer.dtype
    if values.bits > 32:
        raise error(f"T.gemm_sp has no sparse format for {values}")
    if places.kind not in ("int", "uint") or places.bits not in (8, 16, 32):
        raise error(f"E of T.gemm_sp must hold integers of 8, 16 or 32 bits, not {places}")
    if metadata.buffer is dst.buffer:
        raise error(f"`{dst.buffer.name}` cannot be both an operand and the result of T.gemm_sp")
    covered, (m, k) = places.bits // (2 if values == FLOAT32 else 1), (a.sizes[0], b.sizes[0])
    if (metadata.sizes[0], metadata.sizes[1] * covered) != (m, k):
        rule = f"an element of {places} covers {covered} columns of {values}"
        raise error(f"E of T.gemm_sp has shape {metadata.sizes}, but the dense A is {m}x{k}, and {rule}", note=note)
    trace.emit(Gemm(dst, a, b, pinned(negated(condition(clear_accum))), metadata=metadata, span=here()))


# ---- Reductions ----

_REDUCTIONS: dict[str, Combiner] = {
    "sum": "+", "max": "max", "min": "min", "abssum": "+", "absmax": "max", "bitand": "&", "bitor": "|", "bitxor": "^",
    "prod": "*",
}  # fmt: skip


def _reduce_on_each_thread(op: Reduce, span: Span) -> Block:
    result = op.dst.buffer.dtype
    total = alloc_var(result.wide)
    current().christen(total.buffer, "total")
    wide: DType = total.buffer.dtype
    cell = Region.whole(total.buffer)

    def one_result(kept: Sequence[Expr]) -> Block:
        def step(along: Sequence[Expr]) -> Block:
            item = ir.cast(ir.cast(read(op.src, [*kept[: op.axis], *along, *kept[op.axis :]]), result), wide)
            return write(cell, (), combine(op, total.expr, ir.call("abs", item) if op.absolute else item), span)

        first = write(cell, (), read(op.dst, kept) if op.accumulate else identity(op.op, wide), span)
        return *first, *on_each_thread([op.src.shape[op.axis]], step, span), *write(op.dst, kept, total.expr, span)

    return on_each_thread(op.dst.shape, one_result, span)


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
) -> None:
    """Combines `buffer` along `dim` into `out`. Without `clear`, the old `out` is combined in as well."""
    what, span = f"T.reduce_{reduce_type}", here()
    in_kernel(what)
    if reduce_type not in _REDUCTIONS:
        raise error(f"there is no reduction {reduce_type!r}", note=f"the kinds are {', '.join(_REDUCTIONS)}")
    src = static_on_chip(region_of(buffer, what), f"the input of {what}")
    dst = static_on_chip(region_of(out, what), f"the output of {what}")
    rank, axis, op = len(src.axes), static_int(dim, "dim"), _REDUCTIONS[reduce_type]
    if not -rank <= axis < rank:
        raise error(f"dim={axis} is no axis of `{src.buffer.name}`, whose shape is {src.sizes}")
    axis %= rank
    others = [k for k in range(rank) if k != axis]
    if len(dst.axes) == rank and dst.sizes[axis] == 1:
        dst = keeping(dst, others)
    wanted = keeping(src, others).sizes
    if dst.sizes != wanted:
        raise error(f"{what} of shape {src.sizes} along dim {axis} needs an output of shape {wanted or (1,)}")
    if op in "&|^" and dst.buffer.dtype.is_float:
        raise error(f"{what} needs integers, not {dst.buffer.dtype}")
    absolute = reduce_type.startswith("abs") and dst.buffer.dtype.kind in ("int", "float")
    stmt = Reduce(dst, src, axis, op, absolute, not clear, bool(nan_propagate), span=span)
    match [region.buffer.scope == "local" for region in (src, dst)]:
        case [True, True]:
            current().emit(*_reduce_on_each_thread(stmt, span))
        case [False, False]:
            whole_block(what).emit(stmt)
        case _:
            raise error(f"{what} cannot combine a local buffer with one that the block shares")


def _reduction(kind: str) -> Callable[..., None]:
    def function(
        buffer: Any, out: Any, dim: int = -1, clear: bool = True, batch: int = 1, nan_propagate: bool = False
    ) -> None:
        reduce(buffer, out, kind, dim, clear, batch, nan_propagate)

    function.__name__ = function.__qualname__ = f"reduce_{kind}"
    function.__doc__ = reduce.__doc__
    return function


REDUCTIONS = {f"reduce_{kind}": _reduction(kind) for kind in _REDUCTIONS}
