"""Thread IR: what one thread runs. It has the scalar statements of the tile IR, on flat and unchecked buffers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tilewright.ir.dtypes import BOOL, INT32, DType
from tilewright.ir.expr import ZERO, Address, Buffer, Expr, ExprLike, Extern, Var, const, exprs, on_chip
from tilewright.ir.program import MOST_THREADS, WARP
from tilewright.ir.simplify import counter, simplify
from tilewright.ir.stmt import Block, Evaluate, For, Stmt

THREAD_INDEX = Extern("tw::thread_index", (), INT32, (0, MOST_THREADS - 1))
WARP_INDEX = Extern("tw::warp_index", (), INT32, (0, MOST_THREADS // WARP - 1))


@dataclass(frozen=True, eq=False)
class Declare(Stmt):
    """Makes room for `count` registers of a fragment or a local buffer. A scalar may be given a first `value`."""

    buffer: Buffer
    count: int
    value: Expr | None = None


def registers(name: str, count: int, dtype: DType) -> tuple[Buffer, Declare]:
    buffer = on_chip(name, [count], dtype, "local")
    return buffer, Declare(buffer, count)


def intrinsic(name: str, *args: ExprLike, dtype: DType = INT32) -> Extern:
    """A function of "ptx.cuh" or "tile.cuh"."""
    return Extern(f"tw::{name}", tuple(map(simplify, exprs(args))), dtype)


def invoke(name: str, *args: ExprLike) -> Evaluate:
    return Evaluate(intrinsic(name, *args))


def pointer(buffer: Buffer, offset: ExprLike = 0) -> Address:
    return Address(buffer, exprs([offset]))


def elected() -> Expr:
    return intrinsic("elect_one", dtype=BOOL)


def looped(variables: Iterable[Var], body: Sequence[Stmt], *, unroll: bool = True) -> Block:
    """`body` for every value of each counter, the first outermost. A counter with one value needs no loop."""
    block = tuple(body)
    for var in reversed(list(variables)):
        if var.high > 0 and block:
            block = (For(var, const(int(var.high) + 1), block, unroll=unroll),)
    return block


def unrolled(name: str, count: int, body: Callable[[Expr], Sequence[Stmt]]) -> Block:
    var = counter(name, count)
    return looped([var], body(var if count > 1 else ZERO))
