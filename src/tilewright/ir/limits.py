"""How large a program may be. Each limit is far above real use, and keeps compiling from taking minutes."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.errors import ProgramError, Span
from tilewright.ir.expr import Expr

MOST_STATEMENTS = 20_000
DEEPEST_BLOCK = 64
DEEPEST_EXPRESSION = 160
LARGEST_EXPRESSION = 100_000  # Nodes, as it is written out.
MOST_UNROLLED_STATEMENTS = 1 << 14  # Past this, the hint to unroll a loop is dropped.
LARGEST_FRAGMENT_SHARE = 1 << 14  # Elements a thread. Every loop over a fragment is unrolled.
LARGEST_LOCAL_BYTES = 512 << 10  # CUDA's limit on a thread's local memory.

_HELP = "keep partial results in a T.alloc_var, or use a run-time loop"


def check_expression(expr: Expr, span: Span | None) -> None:
    depth, size = expr.dimensions
    if depth > DEEPEST_EXPRESSION:
        raise ProgramError(f"an expression is nested {depth} deep; the limit is {DEEPEST_EXPRESSION}", span, help=_HELP)
    if size > LARGEST_EXPRESSION:
        raise ProgramError(f"an expression has {size} parts; the limit is {LARGEST_EXPRESSION}", span, help=_HELP)


@contextmanager
def refusing_deep_recursion(name: str, span: Span | None) -> Iterator[None]:
    """Python's stack may run out before a limit has been checked."""
    try:
        yield
    except RecursionError:
        note = f"the limit is {DEEPEST_BLOCK} for blocks and {DEEPEST_EXPRESSION} for expressions; recursion must end"
        raise ProgramError(f"`{name}` is nested too deeply to compile", span, note=note, help=_HELP) from None
