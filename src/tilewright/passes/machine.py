"""The statements that passes add to a kernel as they decide how it runs. Each still speaks for the whole block."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.stmt import Block, For, Gemm, Parallel, Reduce, Region, Scan, Stmt, Sync, TileOp
from tilewright.ir.visit import walk
from tilewright.layouts.registers import Layout
from tilewright.layouts.tensor_core import WarpGrid

# ---- Loops ----


@dataclass(frozen=True, eq=False)
class Prefetch(Parallel):
    """A cp.async loop from global to shared memory. It may finish as late as the next `AwaitPrefetches`."""


@dataclass(frozen=True, eq=False)
class Spread(Parallel):
    """A static parallel loop whose iterations `layout` gives to threads."""

    layout: Layout
    prefetch: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class SubtileStore(Spread):
    """A loop whose last statement fills `subtiles`, from where each warp sends its own rows to `dst` by TMA.

    `subtiles` has shape (count, 16, width). `slot` stands for the one that the warp is filling, and `place` for where
    that lies in the tile, counted in subtiles. `dst` is the box that it goes to, or that it `adds` to atomically.
    """

    subtiles: Buffer
    slot: Var
    place: tuple[Var, Var]
    dst: Region
    adds: bool = False

    @property
    def binds(self) -> tuple[Var, ...]:
        return *self.vars, self.slot, *self.place

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.dst.buffer,)


@dataclass(frozen=True, eq=False)
class TileLoop(For):
    """The loop of a persistent block over its tiles. Iterations share nothing but the block's on-chip storage."""


# ---- GEMMs and reductions ----


@dataclass(frozen=True, eq=False, kw_only=True)
class WarpGemm(Gemm):
    """One step of mma.sync, on fragments in the layouts of `grid`. Any `metadata` is in the hardware's words."""

    grid: WarpGrid


@dataclass(frozen=True, eq=False, kw_only=True)
class AsyncGemm(Gemm):
    """A GEMM by wgmma instructions of N = `n`. Once waits are placed, it is in flight until an `AwaitGemms`.

    Any `metadata` is a fragment of the hardware's words.
    """

    grid: WarpGrid
    n: int


def has_async_gemm(block: Sequence[Stmt]) -> bool:
    return any(isinstance(stmt, AsyncGemm) for stmt in walk(block))


@dataclass(frozen=True, eq=False)
class WordCopy(TileOp):
    """Copies a fragment to one of the same layout, in whole registers. Once anything reads single 16-bit elements of
    a GEMM's operand, ptxas keeps and converts all of them singly, so such a reader takes a copy."""

    src: Region

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.src.buffer,)


@dataclass(frozen=True, eq=False)
class AwaitGemms(Stmt):
    """Waits until only the last `pending` GEMMs are in flight. That frees `operands` and completes `results`."""

    pending: int
    operands: tuple[Buffer, ...] = ()
    results: tuple[Buffer, ...] = ()

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.operands

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.results


@dataclass(frozen=True, eq=False)
class ThreadReduce(Reduce):
    """Reduces the part of a whole fragment that each thread holds."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LaneReduce(Reduce):
    """Combines a fragment, in place, with that of the lanes which differ from this one by each XOR mask in `masks`."""

    masks: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class ScanLevel(Scan):
    """An exclusive scan of whole fragments, in groups of `extent`, that also gives each group's total."""

    totals: Buffer
    weight: int
    extent: int

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.dst.buffer, self.totals


@dataclass(frozen=True, eq=False)
class ThreadScan(ScanLevel):
    """A group is some of a thread's registers, `weight` apart."""


@dataclass(frozen=True, eq=False)
class LaneScan(ScanLevel):
    """A group is one register of some lanes of a warp, `weight` apart. Both numbers are powers of two."""


@dataclass(frozen=True, eq=False)
class ClusterSum(Stmt):
    """Leaves in the first block of a cluster of `ranks` the sum of all their `fragment`s, in a fixed order.

    With `shares`, block `r` instead gets the sum of the columns `shares[r]`: a reduce-scatter.
    """

    fragment: Buffer
    ranks: int
    shares: tuple[range, ...] = ()
    scratch: tuple[Buffer, ...] = ()

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.fragment,)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.fragment, *self.scratch


@dataclass(frozen=True, eq=False)
class ClusterGather(Stmt):
    """Block `r` of a cluster has filled `buffer[r]` of each shared buffer. Afterwards the first block has them all.

    One that only `opens` comes earlier, and says that the block's buffers are ready for the others' slices.
    """

    buffers: tuple[Buffer, ...]
    opens: bool = False

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.buffers

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.buffers


# ---- Synchronisation ----


@dataclass(frozen=True, eq=False)
class TmaPipeline:
    """Shared buffers that the producer warp fills together. `stages` is how many the program asks for."""

    buffers: tuple[Buffer, ...]
    stages: int


@dataclass(frozen=True, eq=False)
class GatherRows(TileOp):
    """A copy of `src` whose row `i` is the tensor's row `rows[i]`. What lies outside either tensor reads 0."""

    src: Region
    rows: Region

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.src.buffer, self.rows.buffer


@dataclass(frozen=True, eq=False)
class Receive(Stmt):
    """The producer runs the loads in `body` into the pipeline's next stage; the other threads wait for it.

    The first filling of each stage finds the buffers in `preloaded` in flight already.
    """

    pipeline: TmaPipeline
    body: Block
    preloaded: frozenset[Buffer] = frozenset()

    @property
    def gathers(self) -> list[GatherRows]:
        return [load for load in self.body if isinstance(load, GatherRows)]

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Preload(Stmt):
    """The producer starts the loads in `body` for the first filling of a stage, which a `Receive` will complete."""

    pipeline: TmaPipeline
    stage: Expr
    body: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Release(Stmt):
    """Frees the stage that was received last, or `lag` stages before it, for the producer to refill.

    If it `is_fenced`, a `ProxyFence` has followed the threads' own reads of that stage already.
    """

    pipeline: TmaPipeline
    lag: int = 0
    is_fenced: bool = False


@dataclass(frozen=True, eq=False)
class IssueLoad(Stmt):
    """One thread starts a copy by TMA, and makes the present phase of the program's own `barrier` wait for it."""

    dst: Region
    src: Region
    barrier: Expr

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (self.src.buffer,)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.dst.buffer,)


@dataclass(frozen=True, eq=False)
class SyncRoles(Sync):
    """A barrier for all the roles that a program gives its threads, where a plain `Sync` is for one."""


@dataclass(frozen=True, eq=False)
class CommitPrefetches(Stmt):
    """Closes a group of `Prefetch` loops."""


@dataclass(frozen=True, eq=False)
class AwaitPrefetches(Stmt):
    """Waits until only this thread's last `pending` groups are in flight. The others have then written `buffers`."""

    pending: int
    buffers: tuple[Buffer, ...]

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.buffers


@dataclass(frozen=True, eq=False)
class ProxyFence(Stmt):
    """Orders this thread's accesses of shared memory before those of wgmma and TMA."""


@dataclass(frozen=True, eq=False)
class AwaitPreviousKernel(Stmt):
    """Programmatic dependent launch: waits until the kernels launched before this one have finished."""


@dataclass(frozen=True, eq=False)
class PingPongWait(Stmt):
    """Waits until the previous ping-pong peer, a consumer or a warpgroup, has issued its GEMMs."""


@dataclass(frozen=True, eq=False)
class PingPongArrive(Stmt):
    """Lets the next ping-pong peer issue its GEMMs."""
