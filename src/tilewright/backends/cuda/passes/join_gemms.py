"""Joins two GEMMs that share A into one with twice the N, so that A is read once."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.backends.cuda.mma.wgmma import LARGEST_N
from tilewright.ir.expr import Buffer, Expr, on_chip
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, Copy, Gemm, Reduce, Region, Scan, Stmt, TileOp
from tilewright.ir.visit import relocate, splice, walk


def _neighbours(block: Block) -> Iterator[tuple[Gemm, Gemm]]:
    """Pairs of GEMMs between which there is nothing that the first could not be moved past."""
    for index, first in enumerate(block):
        for inner in first.blocks:
            yield from _neighbours(inner)
        if isinstance(first, Gemm):
            for stmt in block[index + 1 :]:
                if isinstance(stmt, Gemm):
                    yield first, stmt
                if not isinstance(stmt, Copy) or stmt.effects.conflicts(first.effects):
                    break


def _regions(stmt: Stmt) -> tuple[Region, ...]:
    match stmt:
        case Copy(dst, src) | Reduce(dst, src) | Scan(dst, src):
            return dst, src
        case TileOp(dst):
            return (dst,)
    return ()


def _can_join(body: Block, first: Gemm, second: Gemm) -> bool:
    parts = (first.b, second.b, first.dst, second.dst)
    buffers = {part.buffer for part in parts}
    others = [stmt for stmt in walk(body) if stmt not in (first, second)]
    return (
        (first.a, first.accumulate, first.exact) == (second.a, second.accumulate, second.exact)
        and first.metadata is second.metadata is None
        and len(buffers | {first.a.buffer}) == 5
        and all(part.is_whole and len(part.buffer.shape) == 2 for part in parts)
        and all(
            (a.axes, a.shape, a.buffer.dtype, a.buffer.scope) == (b.axes, b.shape, b.buffer.dtype, b.buffer.scope)
            for a, b in (parts[:2], parts[2:])
        )
        and first.dst.sizes[1] % 32 == 0
        and 2 * first.dst.sizes[1] <= LARGEST_N
        and not any(isinstance(stmt, Gemm) and buffers & stmt.effects.touches for stmt in others)
        and all(region.is_whole for stmt in others for region in _regions(stmt) if region.buffer in buffers)
    )


def _side_by_side(left: Region, right: Region) -> Region:
    axis, (rows, columns) = left.axes[1], left.shape
    sizes = [size * 2 if index == axis else size for index, size in enumerate(left.buffer.sizes)]
    name = f"{left.buffer.name}_{right.buffer.name}"
    joint = on_chip(name, sizes, left.buffer.dtype, left.buffer.scope, left.buffer.span)
    return Region(joint, left.starts, left.axes, (rows, columns * 2))


def _move_in(body: Block, left: Buffer, right: Buffer, joint: Region) -> Block:
    axis = joint.axes[1]

    def shifted(indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(index + left.shape[axis] if each == axis else index for each, index in enumerate(indices))

    return relocate(relocate(body, left, joint.buffer), right, joint.buffer, shifted)


def join_gemms(kernel: Kernel, pays: Callable[[Gemm], bool]) -> Kernel:
    """The two B operands, and the two accumulators, become the halves of one buffer each."""
    for first, second in _neighbours(kernel.body):
        if _can_join(kernel.body, first, second):
            joint = replace(second, dst=_side_by_side(first.dst, second.dst), b=_side_by_side(first.b, second.b))
            if pays(joint):
                body = splice(kernel.body, {first: (), second: (joint,)})
                body = _move_in(body, first.b.buffer, second.b.buffer, joint.b)
                body = _move_in(body, first.dst.buffer, second.dst.buffer, joint.dst)
                return join_gemms(replace(kernel, body=body), pays)
    return kernel
