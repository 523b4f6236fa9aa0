"""Store-to-load forwarding: the masks and indices of loads are read from their tensor, not from an on-chip copy.

A producer warp can follow only what it can load by itself, so this lets it run ahead in a sparse loop.
"""

from dataclasses import replace

from tilewright.ir.expr import Expr, Load, Var, cast, const
from tilewright.ir.loops import as_loop
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Block, Copy, Let, Parallel, Stmt, Store, effects_of
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import map_exprs, rewrite_blocks, rewriter, splice, substitute, walk
from tilewright.passes.dataflow import backward_slice, overwrites, read_only
from tilewright.passes.multibuffering import is_transfer


def _defining_store(stmt: Stmt, kernel: Kernel) -> Store | None:
    """The store of any one element, if `stmt` alone writes a buffer, and fills all of it from read-only tensors."""
    loop = as_loop(stmt) if isinstance(stmt, Copy) else stmt
    match loop:
        case Parallel(variables, _, (Store(buffer, indices, value) as store,)) if buffer.scope != "global":
            first = substitute(value, {index: const(0, index.dtype) for index in indices if index in variables})
            if (
                overwrites(loop, buffer)
                and value.buffers <= read_only(kernel)
                and buffer not in effects_of(splice(kernel.body, {stmt: ()})).writes
                and not Uniformity(kernel).varies(first)
            ):
                return store
    return None


def _forwarded(let: Stmt, store: Store) -> Block:
    def forward(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.buffer is not store.buffer:
            return expr
        pairs = zip(store.indices, expr.indices, strict=True)
        return substitute(store.value, {var: cast(at, var.dtype) for var, at in pairs if isinstance(var, Var)})

    return map_exprs([let], rewriter(forward))


def forward_load_controls(kernel: Kernel) -> Kernel:
    """Needs normalised thread-level code, in which a name holds whatever a condition reads."""
    controls = {stmt for stmt in walk(backward_slice(kernel.body, is_transfer)) if isinstance(stmt, Let)}
    wanted = {buffer for let in controls for buffer in let.effects.reads if buffer.scope in ("fragment", "shared")}
    changes: dict[Stmt, Block] = {}
    fills: list[Stmt] = []

    def find(block: Block) -> Block:
        for index, stmt in enumerate(block):
            if stmt.effects.writes & wanted and (store := _defining_store(stmt, kernel)):
                fills.append(stmt)
                for let in controls.intersection(walk(block[index + 1 :])):
                    changes[let] = _forwarded(changes.get(let, (let,))[0], store)
        return block

    rewrite_blocks(kernel.body, find)
    body = splice(kernel.body, changes)
    unread = (fill for fill in fills if fill.effects.writes.isdisjoint(effects_of(body).reads))
    return replace(kernel, body=splice(body, dict.fromkeys(unread, ())))
