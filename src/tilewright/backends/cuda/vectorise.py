"""Lowers a parallel loop to one thread's share of it, with the widest memory accesses that can be proved.

A thread takes its iterations in groups, and each statement runs for a whole group before the next one does, which
is legal because iterations are independent. That puts a group's loads ahead of its stores, and side by side.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial, reduce

from tilewright.backends.cuda.access import Group, MemoryAccess, masked_load
from tilewright.backends.cuda.hoist_divisions import hoist_divisions
from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.pairs import is_unpacked, paired
from tilewright.backends.cuda.thread_ir import invoke, looped, pointer, registers
from tilewright.ir.dtypes import FLOAT8_E4M3, FLOAT32, UINT64
from tilewright.ir.expr import (
    TRUE,
    ZERO,
    Buffer,
    Call,
    Cast,
    Expr,
    Load,
    Var,
    all_of,
    as_expr,
    binary,
    const,
    equal,
    total,
)
from tilewright.ir.loops import guarded
from tilewright.ir.simplify import counter, is_multiple, negated, simplify, variable_for
from tilewright.ir.stmt import Assert, Atomic, Block, Evaluate, For, If, Let, Print, Stmt, Store
from tilewright.ir.visit import (
    eager_operands,
    jumps_out,
    map_exprs,
    rewrite,
    subexpressions,
    substitute,
    substitute_in,
    walk,
)
from tilewright.passes.machine import Spread
from tilewright.passes.vector_width import is_plain_add

MOST_CHUNKS, MOST_ITERATIONS, MOST_UNROLLED_GROUPS = 8, 64, 4
ITERATIONS_PER_TEST = 16  # At least, for a branch around a loop to pay.


def _in_memory(buffer: Buffer) -> bool:
    return buffer.scope in ("global", "shared")


class _Distributor:
    """Loop distribution: rewrites a loop body, statement by statement, for a group of iterations."""

    def __init__(self, group: Group, access: MemoryAccess, prefetch: bool) -> None:
        self.group, self.access, self.prefetch = group, access, prefetch
        self.arrays: dict[Var, Expr] = {}  # Names that differ within the group, and the registers that hold them.
        self.converged = True

    def differs(self, *exprs: Expr) -> list[Var]:
        """The counters of the group that the expressions depend on."""
        return [var for var in self.group.counters if var.high > 0 and any(var in expr.variables for expr in exprs)]

    def block(self, block: Sequence[Stmt], active: Expr) -> Block:
        """`active` says which iterations of the group run the block."""
        return tuple(new for stmt in block for new in self.stmt(self.with_arrays(stmt), active))

    def with_arrays(self, stmt: Stmt) -> Stmt:
        return map_exprs([stmt], lambda e: substitute(e, self.arrays))[0] if self.arrays else stmt

    def nested(self, block: Block, active: Expr, condition: Expr) -> Block:
        outer = self.converged
        self.converged = outer and self.access.is_same_in_warp(condition)
        result = self.block(block, active)
        self.converged = outer
        return result

    def stmt(self, stmt: Stmt, active: Expr) -> Block:
        match stmt:
            case Let(var, value):
                if not self.differs(value) and active is TRUE:
                    return (stmt,)
                before, value = self.hoist(value, active)
                counters = self.differs(value, active)
                held, declare = self.array_for(var, counters)
                store = Store(held.buffer, held.indices, value, span=stmt.span)
                return *before, declare, *looped(counters, guarded(active, [store]))
            case If(condition, body, orelse) if not self.differs(condition) and (
                active is TRUE or not condition.buffers
            ):
                branches = self.nested(body, active, condition), self.nested(orelse, active, condition)
                return (If(condition, *branches, span=stmt.span),)
            case If(condition, body, orelse):
                before = ()
                if condition.buffers:  # The branches may change what it reads.
                    let = Let(variable_for("taken", condition), condition, span=stmt.span)
                    before, condition = self.stmt(let, active), self.arrays[let.var]
                arms = ((body, condition), (orelse, negated(condition)))
                return before + tuple(s for each, taken in arms for s in self.block(each, all_of([active, taken])))
            case For(_, extent, body) if not self.differs(extent) and not extent.buffers and not jumps_out(body):
                return (replace(stmt, body=self.nested(body, active, extent)),)
            case Store():
                return self.store(stmt, active)
            case Atomic(var=Var() as var):
                held, declare = self.array_for(var, self.group.counters)
                keep = Store(held.buffer, held.indices, var)
                return declare, *looped(self.group.counters, guarded(active, [stmt, keep]))
            case Atomic(_, buffer, indices, value) if is_plain_add(stmt):
                terms, declare = registers(f"{buffer.name}_part", self.group.size, value.dtype)
                if adds := self.access.add(Load(buffer, indices), terms, active):
                    before, value = self.hoist(value, active)
                    compute = guarded(active, [Store(terms, (self.group.index,), value, span=stmt.span)])
                    return *before, declare, *looped(self.group.counters, compute), *adds
        return looped(self.group.counters, guarded(active, [stmt]))

    def array_for(self, var: Var, counters: Sequence[Var]) -> tuple[Load, Stmt]:
        sizes = [int(each.high) + 1 for each in counters]
        buffer, declare = registers(var.name, math.prod(sizes), var.dtype)
        held = buffer[simplify(total(each * math.prod(sizes[n + 1 :]) for n, each in enumerate(counters)))]
        self.arrays[var] = held
        return held, declare

    def hoist(self, value: Expr, active: Expr) -> tuple[Block, Expr]:
        """Loads ahead, into registers, what `value` reads from memory and that wide accesses can fetch."""
        before: list[Stmt] = []
        done: dict[Expr, Expr] = {}

        def visit(expr: Expr, lazy: bool) -> Expr:
            if not expr.buffers or expr in done:
                return done.get(expr, expr)
            if unit := masked_load(expr):
                # A global load carries its own bounds check, so it is safe even where it would not have been evaluated.
                load, mask = unit
                if (
                    self.is_same_along_chunk(expr, active)
                    and expr.buffers == {load.buffer}
                    and load.buffer.scope == "global"
                ):
                    buffer, declare = registers(f"{load.buffer.name}_one", self.group.chunks, load.dtype)
                    place = simplify(self.group.chunk)
                    before.extend(
                        (declare, *looped([self.group.chunk], guarded(active, [Store(buffer, (place,), expr)])))
                    )
                    return done.setdefault(expr, buffer[place])
                buffer, declare = registers(f"{load.buffer.name}_part", self.group.size, load.dtype)
                is_safe = not lazy or all(each.scope != "shared" for each in expr.buffers)
                for run in (load, *self.access.runs_around(load, mask, active)) if is_safe else ():
                    if loads := self.access.load(buffer, ZERO, run, mask, active, self.converged):
                        before.extend((declare, *loads))
                        shift = ZERO if run is load else load.indices[0] - run.indices[0]
                        return done.setdefault(expr, buffer[simplify(self.group.index + shift)])
                return done.get(expr, expr)
            eager = len(eager_operands(expr))
            found = expr.with_operands([visit(each, lazy or n >= eager) for n, each in enumerate(expr.operands)])
            match found:  # One instruction converts a pair of e4m3.
                case Cast(Load() as codes, "float32") if codes.dtype == FLOAT8_E4M3 and self.group.size % 2 == 0:
                    if (start := self.group_start(codes)) is not None:
                        wide, declare = registers("widened", self.group.size, FLOAT32)
                        widen = invoke(f"widen<{self.group.size}>", pointer(wide), pointer(codes.buffer, start))
                        before.extend((declare, widen))
                        return done.setdefault(expr, wide[self.group.index])
            return found

        value = visit(value, False)
        return tuple(before), value

    def is_same_along_chunk(self, *exprs: Expr) -> bool:
        """NVRTC would repeat a masked load for each of a chunk's elements."""
        return self.group.lanes > 1 and self.group.lane not in self.differs(*exprs)

    def group_start(self, access: Load) -> Expr | None:
        """Where the group's registers start, if the access runs through them in order."""
        start = simplify(access.indices[0] - self.group.index)
        in_order = not _in_memory(access.buffer) and not self.differs(start) and is_multiple(start, self.group.size)
        return start if in_order else None

    def in_pairs(self, value: Expr, held: Buffer, start: Expr) -> Block:
        """Computes the two halves of each register together. NVRTC would unpack and repack them."""
        if self.group.lanes == 1 or not is_unpacked(value):
            return ()
        lane, pair = self.group.lane, counter("pair", self.group.lanes // 2)
        word = paired(*(simplify(substitute(value, {lane: 2 * pair + n})) for n in range(2)))
        target = pointer(held, start + substitute(self.group.index, {lane: 2 * pair}))
        return () if word is None else looped([self.group.chunk, pair], [invoke("set_word", target, word)])

    def store(self, stmt: Store, active: Expr) -> Block:
        target, unit = Load(stmt.buffer, stmt.indices), masked_load(stmt.value)
        if unit and self.prefetch and (copies := self.access.copy_async(target, *unit, active)):
            return copies
        start = self.group_start(target) if active is TRUE else None
        if unit and start is not None and (loads := self.access.load(stmt.buffer, start, *unit, TRUE, self.converged)):
            return loads
        if start is not None and (words := self.in_pairs(stmt.value, stmt.buffer, start)):
            return words
        before, value = self.hoist(stmt.value, active)
        if not _in_memory(stmt.buffer):
            return *before, *looped(self.group.counters, guarded(active, [replace(stmt, value=value)]))
        if not isinstance(value, Load) or (start := self.group_start(value)) is None:
            held, declare = registers(f"{stmt.buffer.name}_part", self.group.size, value.dtype)
            compute = guarded(active, [Store(held, (self.group.index,), value, span=stmt.span)])
            before, value, start = (
                (*before, declare, *looped(self.group.counters, compute)),
                held[self.group.index],
                ZERO,
            )
        stores = self.access.store(target, value.buffer, start, active, self.converged)
        return *before, *(stores or looped(self.group.counters, guarded(active, [replace(stmt, value=value)])))


def _group_for(loop: Spread, count: int) -> Group:
    """Chunks are runs of neighbouring elements. A loop that carries a variable keeps its iterations apart."""
    carries = any(buffer.scope == "local" for buffer in loop.effects.writes)
    has_pairs = any(isinstance(stmt, Store) and is_unpacked(stmt.value) for stmt in walk(loop.body))
    if carries or not (has_pairs or any(map(_in_memory, loop.effects.touches))):
        return Group(counter("chunk", 1), counter("lane", 1))
    first = loop.layout.registers[0] if loop.layout.registers else None
    lanes = math.gcd(first.extent, count, 16) if first and first.stride == 1 else 1
    choices = [n for n in range(1, MOST_CHUNKS + 1) if count // lanes % n == 0 and n * lanes <= MOST_ITERATIONS]
    return Group(counter("chunk", max(choices, key=lambda n: (math.gcd(n, 4), n))), counter("lane", lanes))


def _once(is_first: Expr) -> Callable[[Stmt], Stmt | Block]:
    def guard(stmt: Stmt) -> Stmt | Block:
        is_visible = isinstance(stmt, Print | Assert) or any(map(_in_memory, stmt.outputs))
        return guarded(is_first, [stmt]) if is_visible else stmt

    return guard


def _has_work(loop: Spread, memory: Memory) -> Expr:
    """Whether a thread has anything to do in a long loop that is all under a test of its few rows. Otherwise true.

    Left to itself, NVRTC would compute every iteration, and select the results.
    """
    layout, register = loop.layout, counter("register", loop.layout.register_count)
    is_long_and_whole = layout.register_count >= ITERATIONS_PER_TEST and layout.padded_shape == layout.shape
    match loop.body:
        case (If(test, _, ()),) if {each.scope for each in test.buffers} == {"fragment"} and is_long_and_whole:
            position = dict(zip(loop.vars, layout.element(memory.thread, register), strict=True))
            test = memory.flatten([Evaluate(substitute(test, position))], spread=True)[0].expressions[0]
            tests = dict.fromkeys(
                simplify(substitute(test, {register: const(n)})) for n in range(layout.register_count)
            )
            if len(tests) * ITERATIONS_PER_TEST <= layout.register_count:
                return reduce(partial(binary, "or"), tests)
    return TRUE


def _draws(loop: Spread) -> bool:
    """Whether it advances a random generator's counter. The draws go to a thread's iterations in ascending order."""
    if not any(buffer.is_variable and buffer.dtype == UINT64 for buffer in loop.effects.writes):
        return False
    nodes = subexpressions(*(expr for stmt in walk(loop.body) for expr in stmt.expressions))
    return any(isinstance(node, Call) and node.name == "philox" for node in nodes)


def lower_spread(
    loop: Spread, memory: Memory, varying: Collection[Var | Buffer], first: Expr = ZERO, count: int = 0
) -> Block:
    """The thread's iterations, or `count` of them from its iteration `first`."""
    layout, thread, count = loop.layout, memory.thread, count or loop.layout.register_count
    layout, group = layout.in_ascending_order() if _draws(loop) else layout, _group_for(loop, count)
    outer = counter("r", count // group.size)
    position = [simplify(index) for index in layout.element(thread, first + outer * group.size + group.index)]
    body, is_first = loop.body, simplify(equal(as_expr(layout.replica(thread)), 0))
    runs = [index < extent for index, extent in zip(position, layout.shape, strict=True)]
    if all(map(_in_memory, loop.effects.writes)):
        runs.insert(0, is_first)
    else:
        body = rewrite(body, _once(is_first))
    body = substitute_in(body, dict(zip(loop.vars, position, strict=True)))
    body = memory.flatten(guarded(all_of(runs), body), spread=True)
    if group.size > 1 or loop.prefetch:
        bound = {var for stmt in walk(body) for var in stmt.binds if isinstance(stmt, Let | Atomic)}
        body = _Distributor(group, MemoryAccess(group, memory, {*varying, *bound}), loop.prefetch).block(body, TRUE)
        body = hoist_divisions(body)
    has_fragments = any(buffer.scope == "fragment" for buffer in loop.effects.touches)
    whole = looped([outer], body, unroll=has_fragments or outer.high < MOST_UNROLLED_GROUPS)
    return guarded(_has_work(loop, memory), whole)
