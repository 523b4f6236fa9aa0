"""The state of one run of a program's body: the blocks that are open, and the statements emitted so far."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, TypeVar

from tilewright.errors import ProgramError, Span, TilewrightError, also
from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.limits import DEEPEST_BLOCK, MOST_STATEMENTS, check_expression
from tilewright.ir.program import Kernel, TileOrder
from tilewright.ir.stmt import Block, Combiner, Let, Stmt
from tilewright.language.core.views import View

FrameKind = Literal["program", "kernel", "branch", "loop", "parallel"]
Named = TypeVar("Named", Var, Buffer)

_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
tick = itertools.count().__next__  # Orders the reads, bindings and blocks of a trace.


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((_FOLDER, contextlib.__file__))


def here() -> Span:
    """The line of the user's code that is running."""
    frame = sys._getframe(1)
    while is_ours(frame) and frame.f_back is not None:
        frame = frame.f_back
    return Span(frame.f_code.co_filename, frame.f_lineno)


def error(message: str, *, note: str = "", help: str = "", caught_as: Any = None) -> TilewrightError:
    return (also(ProgramError, caught_as) if caught_as else ProgramError)(message, here(), note=note, help=help)


class Unroll(BaseException):
    """Python needs the value of these loops' variables, so the body must run again with them unrolled."""

    def __init__(self, loops: Iterable[Span]) -> None:
        self.loops = frozenset(loops)


@dataclass(eq=False)
class Frame:
    """A block under construction, with the time of each statement. What follows once it has `jumped` is unreachable.

    The body of a loop that Python could run instead is `unrollable`, which says where that loop stands.
    """

    kind: FrameKind
    opened: int = field(default_factory=tick)
    body: list[Stmt] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    is_open: bool = True
    jumped: bool = False
    unrollable: Span | None = None

    def insert(self, stmt: Stmt, time: int) -> None:
        position = bisect.bisect(self.times, time)
        self.body.insert(position, stmt)
        self.times.insert(position, time)


@dataclass(eq=False)
class Launch:
    """The kernel under construction. `entry` holds the statements that go before its body."""

    grid: tuple[Expr, ...]
    blocks: tuple[Var, ...]
    threads: tuple[int, ...]
    thread: Var
    cluster: tuple[int, ...]
    entry: list[Stmt] = field(default_factory=list)
    allocated: set[Buffer] = field(default_factory=set)
    order: TileOrder | None = None
    min_blocks: int | None = None
    constants: list[Buffer] = field(default_factory=list)
    annotated: dict[Buffer, View] = field(default_factory=dict)  # Tensors with a layout or a safe value.
    shared_layouts: dict[Buffer, Any] = field(default_factory=dict)  # They count only where an address is taken.
    reducers: dict[Buffer, Combiner] = field(default_factory=dict)
    barriers: dict[Buffer, Block] = field(default_factory=dict)  # With the statements that initialise each.
    combiners: list[Callable[[Any, Any], Any]] = field(default_factory=list)
    generator: Any = None  # The state of `T.rng_init`.
    reloaded: dict[Buffer, Span] = field(default_factory=dict)  # Tensors that place another block's tile.
    workers: Var | None = None


@dataclass(eq=False)
class Trace:
    """A program under construction.

    `constants` gives the values of `T.const`, and is None in the run that only learns an eager function's signature.
    `declare` turns an annotation in the body into a parameter. `unrolled` names the loops that run in Python.
    """

    name: str
    constants: dict[str, int] | None
    declare: Callable[[str, Any], Any]
    unrolled: frozenset[Span] = frozenset()
    frames: list[Frame] = field(default_factory=lambda: [Frame("program")])
    launch: Launch | None = None
    kernels: list[Kernel] = field(default_factory=list)
    params: dict[str, tuple[Buffer | Var, ...]] = field(default_factory=dict)
    placeholders: dict[str, Var] = field(default_factory=dict)
    outputs: list[Buffer] = field(default_factory=list)
    scratch: list[Buffer] = field(default_factory=list)
    pass_configs: dict[Any, Any] = field(default_factory=dict)
    compile_flags: list[str] = field(default_factory=list)
    may_overlap: bool = False
    views: dict[Buffer, View] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)
    # The counters of sequential loops with static bounds, and where each loop stands.
    unrollable: dict[Var, Span] = field(default_factory=dict)
    # The variables that hold these expressions, for as long as nothing is written.
    known: dict[Expr, Var] = field(default_factory=dict)
    last_written: dict[Buffer, int] = field(default_factory=dict)
    statement_count: int = 0
    unnamed: set[Var | Buffer] = field(default_factory=set)

    @property
    def in_parallel(self) -> bool:
        return any(frame.kind == "parallel" for frame in self.frames)

    def open(self, kind: FrameKind) -> Frame:
        if len(self.frames) > DEEPEST_BLOCK:
            raise error(f"run-time loops and branches are nested more than {DEEPEST_BLOCK} deep")
        self.known.clear()
        self.frames.append(Frame(kind))
        return self.frames[-1]

    def close(self, frame: Frame) -> Block:
        if self.frames.pop() is not frame:
            raise error("an exception was caught in the middle of a run-time `if` or loop")
        self.known.clear()
        frame.is_open = False
        return tuple(frame.body)

    def emit(self, *statements: Stmt) -> None:
        frame = self.frames[-1]
        self.statement_count += len(statements)
        if self.statement_count > MOST_STATEMENTS:
            message = f"`{self.name}` has more than {MOST_STATEMENTS} statements"
            raise error(message, help="Python unrolls its own loops; write a run-time one with T.serial")
        for stmt in statements:
            for expr in stmt.expressions:
                check_expression(expr, stmt.span)
            if not isinstance(stmt, Let):
                self.known.clear()
                self.last_written.update(dict.fromkeys(self.aliases(stmt.effects.writes), tick()))
            if not frame.jumped:
                frame.insert(stmt, tick())

    def storage(self, buffer: Buffer) -> Buffer:
        return self.storage(self.views[buffer].base) if buffer in self.views else buffer

    def aliases(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        """Every name for the storage of these buffers."""
        stored = list(map(self.storage, buffers))
        return stored + [view for view in self.views if self.storage(view) in stored]

    def anonymous(self, named: Named) -> Named:
        """Lets a new variable or buffer take the first name that the user assigns it to."""
        self.unnamed.add(named)
        return named

    def christen(self, named: Var | Buffer, name: str) -> None:
        if named in self.unnamed:
            self.unnamed.remove(named)
            object.__setattr__(named, "name", name)  # A name is only a label, and the node has not left the trace.


ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current(what: str = "this") -> Trace:
    trace = ACTIVE.get()
    if trace is None:
        raise error(f"{what} can only be used in a function decorated with @T.prim_func or @tw.jit")
    return trace


def launch(what: str) -> Launch:
    found = current(what).launch
    if found is None:
        raise error(f"{what} can only be used inside `with T.Kernel(...)`")
    return found


def in_kernel(what: str) -> Trace:
    launch(what)
    return current()


def whole_block(what: str) -> Trace:
    """The trace, for a statement that all the threads of a block carry out together."""
    trace = in_kernel(what)
    if trace.in_parallel:
        raise error(f"{what} cannot stand inside a T.Parallel loop", note="it is an operation of the whole block")
    return trace
