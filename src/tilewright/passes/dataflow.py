"""Questions about the flow of data that several passes ask."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from functools import partial

from tilewright.ir.expr import Buffer, Const, Var, is_const
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, Break, Continue, Let, Parallel, Stmt, Store, TileOp, effects_of
from tilewright.ir.visit import is_loop, map_blocks, walk


def read_only(kernel: Kernel) -> frozenset[Buffer]:
    """The tensors that the kernel never writes."""
    if kernel.may_overlap:
        return frozenset()
    return frozenset(buffer for buffer in kernel.buffers if buffer.scope == "global") - effects_of(kernel.body).writes


def uses(stmt: Stmt, names: Set[Var | Buffer]) -> bool:
    """Whether the statement's own expressions mention any of `names`."""
    return any(not names.isdisjoint(expr.variables | expr.buffers) for expr in stmt.expressions)


def derived_from(sources: Iterable[Var], block: Block) -> set[Var | Buffer]:
    """The sources, and the names and variables whose values are computed from them."""
    derived: set[Var | Buffer] = set(sources)
    count = -1
    while count != len(derived):
        count = len(derived)
        for stmt in walk(block):
            if isinstance(stmt, Let | Store) and uses(stmt, derived):
                derived.update(stmt.binds, stmt.outputs)
    return derived


def overwrites(stmt: Stmt, buffer: Buffer) -> bool:
    """Whether `stmt` surely stores to every element of an on-chip buffer."""
    match stmt:
        case TileOp(dst):
            return dst.buffer is buffer and dst.is_whole
        case Store(stored):
            return stored is buffer and not buffer.shape
        case Parallel(variables, extents, body):
            extent_of = dict(zip(variables, extents, strict=True))

            def covers(store: Store) -> bool:
                pairs = [pair for pair in zip(store.indices, buffer.shape, strict=True) if not is_const(pair[1], 1)]
                distinct = len({index for index, _ in pairs}) == len(pairs)
                return distinct and all(isinstance(i, Var) and extent_of.get(i) is size for i, size in pairs)

            runs = all(isinstance(extent, Const) and extent.value > 0 for extent in extents)
            return runs and any(isinstance(s, Store) and s.buffer is buffer and covers(s) for s in body)
    return False


def starts_afresh(block: Sequence[Stmt], buffer: Buffer) -> bool:
    """Whether `block` never reads what an earlier run of it left in `buffer`."""
    users = [stmt for stmt in block if buffer in stmt.effects.touches]
    if not users or buffer in users[0].effects.reads:
        return not users
    if overwrites(users[0], buffer):
        return True
    # Or the same fixed parts are written on every run, before anything is read.
    writers = [stmt for stmt in users if buffer in stmt.effects.writes]
    return writers == users[: len(writers)] and all(
        isinstance(stmt, TileOp)
        and buffer not in stmt.effects.reads
        and all(isinstance(expr, Const) for expr in (*stmt.dst.starts, *stmt.dst.shape))
        for stmt in writers
    )


def is_dead_between_rounds(block: Block, buffer: Buffer) -> bool:
    """As `starts_afresh`, but it also looks into a loop or a branch that is the buffer's only user."""
    users = [stmt for stmt in block if buffer in stmt.effects.touches]
    if len(users) == 1 and users[0].blocks and not isinstance(users[0], Parallel):
        return all(is_dead_between_rounds(inner, buffer) for inner in users[0].blocks)
    return starts_afresh(block, buffer)


def backward_slice(block: Block, is_root: Callable[[Stmt], bool], wanted: Collection[Var] = ()) -> Block:
    """The roots, the control flow around them, and all that computes the names and local variables they use."""
    needed: set[Var | Buffer] = set(wanted)

    def need(stmt: Stmt, *, nested: bool) -> Stmt:
        for expr in stmt.expressions:
            needed.update(expr.variables, (buffer for buffer in expr.buffers if buffer.scope == "local"))
        if nested:
            needed.update(buffer for buffer in stmt.effects.reads if buffer.scope == "local")
            for inner in (inner for each in stmt.blocks for inner in each):
                need(inner, nested=True)
        return stmt

    def is_wanted(stmt: Stmt) -> bool:
        return is_root(stmt) or (not stmt.blocks and not needed.isdisjoint((*stmt.binds, *stmt.outputs)))

    def cut(stmts: Block, keep_jumps: bool) -> Iterator[Stmt]:
        for stmt in stmts:
            if is_root(stmt):
                yield need(stmt, nested=True)
            elif stmt.blocks:
                jumps = any(map(is_wanted, walk([stmt]))) if is_loop(stmt) else keep_jumps
                kept = map_blocks(stmt, partial(cut, keep_jumps=jumps))
                if any(kept.blocks):
                    yield need(kept, nested=False)
            elif (keep_jumps and isinstance(stmt, Break | Continue)) or is_wanted(stmt):
                yield need(stmt, nested=False)

    while True:
        count = len(needed)
        result = tuple(cut(block, False))
        if len(needed) == count:
            return result
