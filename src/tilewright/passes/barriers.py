"""Places barriers wherever one thread may touch memory that another touched, and one of the two writes.

Global memory is ordered too, except between accesses that the program itself gives to individual threads.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.ir.clusters import SENDS, WAITS
from tilewright.ir.expr import Buffer
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Atomic, Block, Combiner, If, Parallel, Stmt, Store, Sync
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import is_call, is_loop, jumps_out, map_blocks, walk
from tilewright.passes.machine import (
    AsyncGemm,
    AwaitPrefetches,
    ClusterGather,
    ClusterSum,
    IssueLoad,
    ProxyFence,
    Receive,
    Spread,
    SubtileStore,
    TileLoop,
)
from tilewright.passes.smem_alloc import Packing

# Two accesses of one buffer, both of the same kind other than "write", need no order. An atomic's kind is its operator.
Kind = Literal["read", "write", "own part"] | Combiner
Accesses = frozenset[tuple[Buffer, Kind]]
NOTHING: Accesses = frozenset()


@dataclass(frozen=True)
class _Summary:
    """A statement, what it may touch before its first barrier and after its last, and whether it surely has one."""

    stmt: Stmt
    entry: Accesses = NOTHING
    exit: Accesses = NOTHING
    synchronises: bool = False


class _Placer:
    def __init__(self, kernel: Kernel, packing: Packing, everywhere: bool) -> None:
        self.packing, self.everywhere = packing, everywhere
        self.tensors_overlap = kernel.may_overlap
        self.uniformity = Uniformity(kernel)

    def clash(self, earlier: Accesses, later: Accesses) -> bool:
        return any(
            (self.packing.overlap(a, b) or (self.tensors_overlap and a.scope == b.scope == "global"))
            and not (a_kind == b_kind and (a_kind == "read" or (a is b and a_kind != "write")))
            and (self.everywhere or not (a.scope == "global" or (a is b and a.authored)))
            for a, a_kind in earlier
            for b, b_kind in later
        )

    def accesses(self, stmt: Stmt) -> Accesses:
        found: set[tuple[Buffer, Kind]] = {(buffer, "read") for buffer in stmt.effects.reads}
        for inner in walk([stmt]):
            found |= {
                (buffer, inner.op if isinstance(inner, Atomic) and inner.op != "=" else "write")
                for buffer in inner.outputs
            }
        if isinstance(stmt, SubtileStore):
            found = found - {(stmt.subtiles, "write")} | {(stmt.subtiles, "own part")}
            found = found - {(stmt.dst.buffer, "write")} | {(stmt.dst.buffer, "+" if stmt.adds else "write")}
        by_thread = not isinstance(stmt, Parallel) and any(
            isinstance(inner, Store | Atomic) and self.uniformity.varies(*inner.indices) for inner in walk([stmt])
        )
        return frozenset(
            each for each in found if each[0].scope == "shared" or (each[0].scope == "global" and not by_thread)
        )

    def summarise(self, stmt: Stmt) -> _Summary:
        match stmt:
            case Sync() | ClusterSum():
                return _Summary(stmt, synchronises=True, exit=self.accesses(stmt))
            case ClusterGather(opens=False):
                return _Summary(stmt, self.accesses(stmt), synchronises=True)
            case Receive() | ClusterGather():
                return _Summary(stmt)
            case AwaitPrefetches():
                return _Summary(stmt, exit=self.accesses(stmt))
            case Spread(prefetch=True):
                reads = frozenset(each for each in self.accesses(stmt) if each[1] == "read")
                return _Summary(stmt, self.accesses(stmt), reads)
            case _ if isinstance(stmt, Parallel) or not stmt.blocks or self.uniformity.diverges(stmt):
                return _Summary(stmt, self.accesses(stmt), self.accesses(stmt))
        branches = [self.sequence(map(self.summarise, block)) for block in stmt.blocks]
        if is_loop(stmt):
            carried = self.loop_exit(branches[0])
            if isinstance(stmt, TileLoop):
                carried = frozenset(each for each in carried if each[0].scope == "shared")
            branches = [self.sequence(branches[0], carried)]
        bodies = iter(tuple(each.stmt for each in branch) for branch in branches)
        return _Summary(
            map_blocks(stmt, lambda _: next(bodies)),
            NOTHING.union(*(_until_barrier(branch, "entry") for branch in branches)),
            NOTHING.union(*(self.loop_exit(branch) for branch in branches)),
            isinstance(stmt, If) and all(any(each.synchronises for each in branch) for branch in branches),
        )

    def loop_exit(self, block: Sequence[_Summary]) -> Accesses:
        """What may be unordered when control leaves the block, at its end or by a jump."""
        ends = [index + 1 for index, each in enumerate(block) if jumps_out([each.stmt])] + [len(block)]
        return NOTHING.union(*(_until_barrier(block[:end][::-1], "exit") for end in ends))

    def sequence(self, block: Iterable[_Summary], pending: Accesses = NOTHING) -> list[_Summary]:
        result = []
        for each in block:
            if self.clash(pending, each.entry):
                result.append(_Summary(Sync(span=each.stmt.span), synchronises=True))
                pending = NOTHING
            pending = each.exit if each.synchronises else pending | each.exit
            result.append(each)
        return result


def _until_barrier(block: Sequence[_Summary], side: Literal["entry", "exit"]) -> Accesses:
    found = NOTHING
    for each in block:
        found |= each.entry if side == "entry" else each.exit
        if each.synchronises:
            break
    return found


def place_barriers(kernel: Kernel, packing: Packing, *, everywhere: bool) -> Kernel:
    """No barrier goes where threads may have diverged: such a branch or loop counts as one access.

    Unless they go `everywhere`, the program orders its own buffers, and only what it cannot know of is ordered here.
    """
    placer = _Placer(kernel, packing, everywhere)
    return replace(kernel, body=tuple(each.stmt for each in placer.sequence(map(placer.summarise, kernel.body))))


def read_by_threads(block: Block) -> frozenset[Buffer]:
    """The buffers that ordinary loads read. Unless those are fenced, a later TMA load can overtake them."""
    return frozenset().union(*(expr.buffers for stmt in walk(block) for expr in stmt.expressions))


def place_proxy_fences(kernel: Kernel, whole: Kernel) -> Kernel:
    """Fences each ordinary write to a buffer that wgmma reads in the `whole` kernel, ahead of the next barrier.

    So too each ordinary read of a buffer that the program's own TMA loads fill. A block can fence only its own shared
    memory, so it does that for the rest of its cluster whenever it has waited for them.
    """
    refilled = {stmt.dst.buffer for stmt in walk(whole.body) if isinstance(stmt, IssueLoad)}
    gemms = [stmt for stmt in walk(whole.body) if isinstance(stmt, AsyncGemm)]
    operands = {region.buffer for gemm in gemms for region in (gemm.a, gemm.b) if region.buffer.scope == "shared"}
    sent = {buffer for stmt in walk(whole.body) if is_call(stmt, *SENDS) for buffer in stmt.effects.touches}
    fenced_waits = WAITS if sent & (operands | refilled) else ()

    def visit(block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Receive | IssueLoad) or (isinstance(stmt, Spread) and stmt.prefetch):
                result.append(stmt)
            elif stmt.blocks and not isinstance(stmt, Parallel):
                result.append(map_blocks(stmt, visit))
            else:
                needs_fence = operands & stmt.effects.writes or (refilled and refilled & read_by_threads((stmt,)))
                result += [stmt, ProxyFence(span=stmt.span)] if needs_fence or is_call(stmt, *fenced_waits) else [stmt]
        return tuple(result)

    return replace(kernel, body=visit(kernel.body))
