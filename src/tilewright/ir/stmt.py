"""Statements, and what each reads and writes.

A block runs its statements in order. `Parallel` and the tile operations are shared out among its threads;
any other statement outside a `Parallel` runs on every thread.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import ClassVar, Literal, TypeAlias

from tilewright.errors import Span
from tilewright.ir.expr import FALSE, ONE, TRUE, ZERO, Buffer, Expr, Var, all_of, maximum, static
from tilewright.ir.memo import memoised

Block: TypeAlias = tuple["Stmt", ...]
Combiner = Literal["+", "*", "min", "max", "&", "|", "^"]
Update = Combiner | Literal["="]
MemoryOrder = Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"]


@dataclass(frozen=True)
class Region:
    """A tile of `shape` whose low corner is `starts`. Its axis `k` runs along dimension `axes[k]` of the buffer.

    `starts` and `shape` hold no loads.
    """

    buffer: Buffer
    starts: tuple[Expr, ...]
    axes: tuple[int, ...]
    shape: tuple[Expr, ...]

    @staticmethod
    def whole(buffer: Buffer) -> Region:
        rank = len(buffer.shape)
        return Region(buffer, (ZERO,) * rank, tuple(range(rank)), buffer.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(static, self.shape))

    @property
    def is_whole(self) -> bool:
        extents = dict(zip(self.axes, self.shape, strict=True))
        return all(
            start is ZERO and extents.get(axis, ONE) is size
            for axis, (start, size) in enumerate(zip(self.starts, self.buffer.shape, strict=True))
        )

    @property
    def ends(self) -> tuple[Expr, ...]:
        """The buffer's indices for the tile's last position."""
        return self.element([extent - 1 for extent in self.shape])

    def element(self, position: Sequence[Expr | int]) -> tuple[Expr, ...]:
        """The buffer's indices for a position in the tile."""
        offsets = dict(zip(self.axes, position, strict=True))
        return tuple(start + offsets.get(axis, 0) for axis, start in enumerate(self.starts))


@dataclass(frozen=True)
class Effects:
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()

    def __or__(self, other: Effects) -> Effects:
        return Effects(self.reads | other.reads, self.writes | other.writes)

    @property
    def touches(self) -> frozenset[Buffer]:
        return self.reads | self.writes

    def conflicts(self, other: Effects) -> frozenset[Buffer]:
        """The buffers that forbid swapping the two."""
        return (self.writes & other.touches) | (self.reads & other.writes)


@dataclass(frozen=True, eq=False)
class Stmt:
    """A statement. Two are equal only if they are the same object, so analyses can key side tables on them."""

    span: Span | None = field(default=None, kw_only=True)

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The statements nested directly in this one."""
        return ()

    @property
    def binds(self) -> tuple[Var, ...]:
        return ()

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        """The buffers read other than through a `Load`."""
        return ()

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return ()

    @memoised
    def expressions(self) -> tuple[Expr, ...]:
        """The expressions that this statement itself evaluates."""
        values = (getattr(self, each.name) for each in fields(self) if each.name not in ("var", "vars"))
        return tuple(expr for value in values for expr in _expressions_in(value))

    @memoised
    def effects(self) -> Effects:
        """What it reads and writes, nested statements included."""
        loaded = frozenset(self.inputs).union(*(expr.buffers for expr in self.expressions))
        return effects_of([stmt for block in self.blocks for stmt in block]) | Effects(loaded, frozenset(self.outputs))


def effects_of(block: Sequence[Stmt]) -> Effects:
    return sum_effects([stmt.effects for stmt in block])


def sum_effects(parts: Sequence[Effects]) -> Effects:
    nothing: frozenset[Buffer] = frozenset()
    return Effects(nothing.union(*(part.reads for part in parts)), nothing.union(*(part.writes for part in parts)))


def _expressions_in(value: object) -> Iterator[Expr]:
    match value:
        case Expr():
            yield value
        case Region():
            yield from (*value.starts, *value.shape)
        case tuple():
            for item in value:
                yield from _expressions_in(item)


# ---- Scalar statements ----


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    """Evaluates `value` now, and names it for the rest of the enclosing block."""

    var: Var
    value: Expr

    @property
    def binds(self) -> tuple[Var, ...]:
        return (self.var,)


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """Writes a value of the buffer's type. A store outside a global buffer is skipped."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.buffer,)


@dataclass(frozen=True, eq=False)
class Atomic(Stmt):
    """Atomically updates a global or shared element with `value`, and binds `var`, if given, to the old value.

    Outside a global buffer it is skipped, and the old value is 0.
    """

    op: Update
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    order: MemoryOrder = "relaxed"
    var: Var | None = None

    @property
    def binds(self) -> tuple[Var, ...]:
        return () if self.var is None else (self.var,)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return () if self.var is None else (self.buffer,)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.buffer,)


@dataclass(frozen=True, eq=False)
class Evaluate(Stmt):
    """Evaluates an `Extern` for its effect. It may write the buffers in `written`, and its value goes to `result`."""

    value: Expr
    written: tuple[Buffer, ...] = ()
    result: Buffer | None = None

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.written if self.result is None else (*self.written, self.result)


@dataclass(frozen=True, eq=False)
class Print(Stmt):
    """Prints the texts and values as one line. Outside a `Parallel`, a line that all threads agree on appears once."""

    parts: tuple[str | Expr, ...]


@dataclass(frozen=True, eq=False)
class Assert(Stmt):
    """A `terse` one may stop a GPU without its message, where being able to print that would slow the kernel."""

    condition: Expr
    message: str
    terse: bool = False


@dataclass(frozen=True, eq=False)
class Sync(Stmt):
    """A barrier for the threads of the block."""


@dataclass(frozen=True, eq=False)
class SyncGrid(Stmt):
    """A barrier for all the threads of the grid. It keeps its `count` in a uint64 tensor, which starts at 0."""

    DISAGREE: ClassVar[str] = "the blocks disagree on whether to reach T.sync_grid"

    count: Buffer

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.count,)


# ---- Control flow ----


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    body: Block
    orelse: Block = ()

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.body, self.orelse


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """Runs `body` for `var` from 0 up to `extent`, which holds no loads and may be 0 or less.

    The other fields are hints. `stages` asks for loads to run ahead, through that many pipeline stages.
    `split` asks for split-K: a loop that only accumulates GEMMs is divided among that many blocks of a cluster.
    """

    var: Var
    extent: Expr
    body: Block
    unroll: bool = False
    stages: int = 0
    split: int = 1

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    @property
    def binds(self) -> tuple[Var, ...]:
        return (self.var,)


@dataclass(frozen=True, eq=False)
class While(Stmt):
    condition: Expr
    body: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Break(Stmt):
    """Leaves the innermost `For` or `While`, and never a `Parallel`."""


@dataclass(frozen=True, eq=False)
class Continue(Stmt):
    """Ends this iteration of the innermost `For` or `While`, and never of a `Parallel`."""


@dataclass(frozen=True, eq=False)
class Parallel(Stmt):
    """Runs `body` once for each point of a box, in any order. `extents` hold no loads.

    The body holds no tile operation, `Sync` or other `Parallel`. A loop that the language has made of a tile operation
    keeps the `corner` of its destination, and the expressions of its `source`, until it is known whether the threads
    agree on them.
    """

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    corner: tuple[Expr, ...] = field(default=(), kw_only=True)
    source: tuple[Expr, ...] = field(default=(), kw_only=True)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    @property
    def binds(self) -> tuple[Var, ...]:
        return self.vars


# ---- Tile operations ----


@dataclass(frozen=True, eq=False)
class TileOp(Stmt):
    """An operation of the whole block that writes the region `dst`."""

    dst: Region

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.dst.buffer,)


@dataclass(frozen=True, eq=False)
class Fill(TileOp):
    """Sets the part of `dst` that lies inside its buffer to a load-free value of the buffer's type."""

    value: Expr


@dataclass(frozen=True, eq=False)
class Copy(TileOp):
    """Copies and converts between regions of one shape. What lies outside either buffer reads 0 and is not written.

    `evict_first` is a hint: the source will not be read again soon, so L2 should drop it before anything else.
    """

    src: Region
    evict_first: bool = field(default=False, kw_only=True)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.src.buffer,)


@dataclass(frozen=True, eq=False)
class BarrierCopy(Copy):
    """A copy that may finish as late as the end of the present phase of the mbarrier at `barrier`."""

    barrier: Expr


@dataclass(frozen=True)
class Window:
    """A convolution's window along one axis of an image, with the padding before and after the image."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def positions(self, extent: Expr) -> Expr:
        return (extent + (self.before + self.after - self.dilation * (self.size - 1) - 1)) // self.stride + 1


@dataclass(frozen=True)
class PatchElement:
    """Where an element of a patch matrix comes from: its window's low `corner`, and its tap's `offsets` from there."""

    image: Expr
    corner: tuple[Expr, ...]
    offsets: tuple[Expr, ...]
    channel: Expr
    has_tap: Expr


@dataclass(frozen=True, eq=False)
class Im2col(TileOp):
    """Copies a 2-D tile, whose low corner is `(row, column)`, of the patch matrix of a global `(N, ..., C)` image.

    A row of that matrix is an output pixel `(n, y, x)`, and a column a tap and channel `(u, v, c)`, for two `windows`.
    Each tap has as many `channels` as that says, from `first_channel` on.
    The padding, and whatever lies outside the matrix or the image, reads 0.
    """

    image: Buffer
    row: Expr
    column: Expr
    windows: tuple[Window, ...]
    first_channel: Expr
    channels: Expr

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.image,)

    def element(self, position: Sequence[Expr]) -> PatchElement:
        """At a position of the tile."""
        pixel, column = self.row + position[0], self.column + position[1]
        tap, corner, offsets = column // self.channels, list[Expr](), list[Expr]()
        has_tap = all_of([tap >= 0, tap < math.prod(each.size for each in self.windows)])
        for window, extent in zip(self.windows[::-1], self.image.shape[-2:0:-1], strict=True):
            positions = maximum(window.positions(extent), 1)
            corner.insert(0, pixel % positions * window.stride - window.before)
            offsets.insert(0, tap % window.size * window.dilation)
            pixel, tap = pixel // positions, tap // window.size
        return PatchElement(pixel, tuple(corner), tuple(offsets), self.first_channel + column % self.channels, has_tap)


@dataclass(frozen=True, eq=False)
class Gemm(TileOp):
    """`dst += a @ b`, or `dst = a @ b` where the load-free condition `accumulate` is false.

    All three are static 2-D regions inside on-chip buffers, and `dst` is in a fragment. `a` is (M, K) and `b` is
    (K, N): a transposed operand has its `axes` in falling order. Unless `exact`, float32 may be rounded to TF32.

    With `metadata` the GEMM is sparse: `a` is (M, K / 2), and `passes/sparsity.py` says where its elements belong.
    """

    a: Region
    b: Region
    accumulate: Expr = TRUE
    exact: bool = False
    metadata: Region | None = None

    @property
    def operands(self) -> tuple[Region, ...]:
        return (self.a, self.b) if self.metadata is None else (self.a, self.b, self.metadata)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        carried = () if self.accumulate is FALSE else (self.dst.buffer,)
        return *(operand.buffer for operand in self.operands), *carried


@dataclass(frozen=True, eq=False)
class Reduce(TileOp):
    """Combines `src` along `axis` into `dst`, whose shape lacks that axis. Both are static and on-chip.

    Elements are first converted to `dst`'s type, and lose their sign if `absolute`. Narrow floats are combined
    in float32 and rounded once. With `accumulate`, the old `dst` is combined in as well.
    """

    src: Region
    axis: int
    op: Combiner
    absolute: bool = False
    accumulate: bool = False
    propagate_nan: bool = False

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.src.buffer, self.dst.buffer) if self.accumulate else (self.src.buffer,)


@dataclass(frozen=True, eq=False)
class Scan(TileOp):
    """Sets each element of `dst` to the combination of `src` along `axis`, up to and including that position.

    With `reverse` it starts from the far end. The regions are static, on-chip and of one shape, and may overlap.
    Narrow floats are combined in float32 and rounded once.
    """

    src: Region
    axis: int
    op: Combiner
    reverse: bool = False

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.src.buffer,)
