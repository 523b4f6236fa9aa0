"""What a kernel needs besides its own statements, if the blocks of its clusters reach each other."""

from dataclasses import replace

from tilewright.errors import Span
from tilewright.ir import clusters as calls
from tilewright.ir.dtypes import BOOL, INT32
from tilewright.ir.expr import Extern, const, on_chip
from tilewright.ir.stmt import Block, Evaluate, If, Stmt, Store, Sync, While
from tilewright.ir.visit import is_call, rewrite, walk

_REMOTE = *calls.SENDS, calls.BARRIER_ARRIVE


def needs_cluster(body: Block, cluster: tuple[int, ...]) -> bool:
    """Whether blocks may wait for each other, if only by polling. Otherwise they are independent, on any chip."""
    names = *_REMOTE, calls.ARRIVE, calls.ARRIVE_RELAXED, calls.WAIT
    return any(is_call(stmt, *names) or (isinstance(stmt, While) and max(cluster) > 1) for stmt in walk(body))


def after_setup(barriers: Block, body: Block, span: Span) -> Block:
    """No block is reached before it has initialised its mbarriers, or after it has exited."""
    if not any(is_call(stmt, *_REMOTE) for stmt in walk(body)):
        return *barriers, *[Sync(span=span)] * bool(barriers), *body
    remote = {stmt.expressions[0].operands[0].buffers for stmt in walk(body) if is_call(stmt, calls.BARRIER_ARRIVE)}

    has_arrived = on_chip("has_arrived", (), BOOL, "local", span)  # A program may end between its two halves.

    def completed(stmt: Stmt) -> Stmt | Block:
        match stmt:
            case Evaluate(Extern("tw::barrier_wait", (address, _)) as call) if address.buffers in remote:
                return replace(stmt, value=Extern(calls.BARRIER_WAIT, call.args, INT32))
            case Evaluate(Extern(calls.ARRIVE | calls.ARRIVE_RELAXED | calls.WAIT as name)):
                return stmt, Store(has_arrived, (), const(name != calls.WAIT), span=span)
        return stmt

    def invoke(*names: str) -> Block:
        return tuple(Evaluate(Extern(name, (), INT32), span=span) for name in names)

    body = rewrite((*invoke(calls.ARRIVE, calls.WAIT), *body), completed)
    return *barriers, *body, If(has_arrived[()], invoke(calls.WAIT), span=span), *invoke(calls.ARRIVE, calls.WAIT)
