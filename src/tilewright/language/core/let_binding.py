"""Evaluating an expression at one point of a kernel, so that later stores cannot change it."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from tilewright.ir.expr import Binary, Bitcast, Cast, Const, Expr, Load, Var
from tilewright.ir.simplify import bounds, simplify, variable_for
from tilewright.ir.stmt import Let
from tilewright.ir.visit import eager_operands, subexpressions
from tilewright.language.core.trace import ACTIVE, Frame, Trace, current, error, here

# Index arithmetic of up to this many nodes stays inline, where the simplifier sees through it.
_INLINE_NODES = 64


def _tree(expr: Expr, limit: int) -> Iterator[Expr]:
    """Up to `limit` nodes of the expression as it is written out, where a load counts as one."""
    pending = [expr]
    while pending and limit:
        node = pending.pop()
        yield node
        limit -= 1
        pending += () if isinstance(node, Load) else node.operands


@lru_cache(maxsize=1 << 12)
def _is_large(expr: Expr) -> bool:
    return sum(1 for _ in _tree(expr, _INLINE_NODES + 1)) > _INLINE_NODES


@lru_cache(maxsize=1 << 12)
def _stays_inline(expr: Expr) -> bool:
    return not _is_large(expr) and not any(
        node.dtype.is_float or any(lazy.buffers for lazy in node.operands[len(eager_operands(node)) :])
        for node in _tree(expr, _INLINE_NODES)
    )


def _let(trace: Trace, expr: Expr) -> Expr:
    if expr not in trace.known:
        value = simplify(expr)
        if isinstance(value, Var | Const):
            return value
        var = trace.anonymous(variable_for("value", value))
        trace.emit(Let(var, value, span=here()))
        trace.known[expr] = var
    return trace.known[expr]


def _with_loads_bound(trace: Trace, expr: Expr) -> Expr:
    if isinstance(expr, Load):
        return _let(trace, expr)
    if not expr.buffers:
        return expr
    return expr.with_operands([_with_loads_bound(trace, operand) for operand in expr.operands])


def without_loads(expr: Expr) -> Expr:
    """An expression for the value that `expr` has now."""
    if not expr.buffers:
        return expr
    trace = current()
    return _with_loads_bound(trace, expr) if _stays_inline(expr) else _let(trace, compact(expr))


def preserved(expr: Expr, frame: Frame, time: int) -> Expr:
    """The value that `expr` had at an earlier `time`, when `frame` was the innermost block.

    Plain Python keeps values where we cannot see it: in a helper's own names, in lists, halfway through an expression.
    If a store may have come between then and now, the loads are put back where Python made them.
    """
    trace = ACTIVE.get()
    if trace is None:
        return expr
    in_a_later_loop = any(each.opened > time and each.kind != "branch" for each in trace.frames)
    watched = set(expr.buffers)
    if frame.is_open and any(buffer.scope == "global" for buffer in watched):  # A call may pass one tensor twice.
        watched.update(buffer for buffer in trace.last_written if buffer.scope == "global")
    if not in_a_later_loop and all(trace.last_written.get(buffer, 0) < time for buffer in watched):
        return expr
    if not frame.is_open:
        raise error("a value is used after the end of the run-time block that loaded it", help="use T.alloc_var")
    value = simplify(expr)
    var = trace.anonymous(variable_for("earlier", value))
    frame.insert(Let(var, value, span=here()), time)
    return var


def pinned(expr: Expr) -> Expr:
    """`without_loads`, simplified: the form in which the IR takes extents and offsets."""
    return simplify(without_loads(simplify(expr)))


def evaluated(expr: Expr) -> Expr:
    """What a name stands for once `expr` is assigned to it."""
    trace = current()
    if trace.launch is None or _stays_inline(expr):
        return without_loads(expr)
    if isinstance(expr, Binary) and expr.dtype.is_integer and isinstance(expr.b, Const) and expr.a in trace.known:
        return expr.with_operands((trace.known[expr.a], expr.b))  # The far end of a slice keeps its distance.
    return _bound_whole(trace, expr)


def _bound_whole(trace: Trace, expr: Expr) -> Expr:
    result = _let(trace, compact(expr))
    if isinstance(result, Var):
        trace.known[expr] = result
    return result


def compact(expr: Expr) -> Expr:
    """`expr`, with its long and its repeated parts evaluated ahead, if it is large.

    A plain Python function that uses its values twice builds an expression whose text doubles with each step.
    """
    trace = current()
    if trace.launch is None or not _is_large(expr):
        return expr
    nodes = list(subexpressions(expr))
    uses = Counter(operand for node in nodes for operand in node.operands)
    always = set(subexpressions(expr, eager=True))
    halves = {part for node in nodes for part in _taking_half_a_word(node)}
    done: dict[Expr, Expr] = {}
    pending = [expr]
    while pending:  # Operands first, without recursion: the expression may be deeper than Python's stack.
        node = pending[-1]
        if waiting := [operand for operand in node.operands if operand not in done]:
            pending += reversed(waiting)
        elif pending.pop() not in done:
            new = node.with_operands([done[operand] for operand in node.operands])
            is_repeated = uses[node] > 1 and not (_stays_inline(new) or isinstance(new, Load))
            wants_a_name = is_repeated or (node is not expr and node not in halves and _is_large(new))
            done[node] = _let(trace, new) if wants_a_name and (node in always or _is_harmless(new)) else new
    return done[expr]


def _taking_half_a_word(expr: Expr) -> tuple[Expr, ...]:
    """The steps that do so. They stay together, since the vectoriser keeps a word whole if it sees all of them."""
    match expr:
        case Bitcast(Cast(Binary(">>") as shifted, half) as narrowed) if half.bits == 16:
            return narrowed, shifted
    return ()


def _is_harmless(expr: Expr) -> bool:
    """Whether evaluating it cannot fault, even where the program would not have."""
    return all(buffer.scope == "global" for buffer in expr.buffers) and not any(
        isinstance(node, Binary) and node.op in ("//", "%") and not _is_safe_divisor(node.b)
        for node in subexpressions(expr)
    )


def _is_safe_divisor(divisor: Expr) -> bool:
    return isinstance(divisor, Const) or (divisor.dtype.is_integer and bounds(divisor)[0] > 0)
