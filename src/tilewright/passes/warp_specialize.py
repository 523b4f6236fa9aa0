"""Explicit warp specialisation: splits a kernel into one ordinary kernel for each range of threads, or *role*."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tilewright.errors import ProgramError
from tilewright.ir.expr import FALSE, TRUE, Buffer, Expr, Extern, all_of, equal, parts_of
from tilewright.ir.loops import as_loop, guarded, nest, without_pipelining
from tilewright.ir.program import WARP, Kernel
from tilewright.ir.simplify import bounds, counter, evaluate, simplify
from tilewright.ir.stmt import BarrierCopy, Block, Copy, Evaluate, Fill, If, Im2col, Parallel, Stmt, Sync, TileOp
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.visit import instantiate, is_call, map_blocks, private_fragments, substitute, walk
from tilewright.passes.machine import IssueLoad, SyncRoles
from tilewright.passes.normalise import for_each_thread, simplify_all

Threads = frozenset[int]
_SIGNALS = ("tw::barrier_arrive", "tw::cluster_barrier_arrive", "tw::arrive_named", "tw::sync_named")
_WAITS = ("tw::barrier_wait", "tw::cluster_barrier_wait", "tw::sync_named")


@dataclass(frozen=True)
class Role:
    """What the threads from `first` on do, as a kernel of their own. Its barriers use the named barrier `barrier`."""

    kernel: Kernel
    first: int
    barrier: int


def _calls(block: Block | list[Stmt], *names: str) -> list[Expr]:
    return [stmt.expressions[0] for stmt in walk(block) if is_call(stmt, *names)]


def _is_collective(stmt: Stmt) -> bool:
    return isinstance(stmt, TileOp | Parallel | Sync)


def _fragments(stmt: Stmt) -> set[Buffer]:
    return {buffer for buffer in stmt.effects.touches if buffer.scope == "fragment"}


def _writes_memory(stmt: Stmt) -> bool:
    return any(buffer.scope in ("global", "shared") for buffer in stmt.effects.writes)


def _passing(kernel: Kernel, test: Expr) -> Threads | None:
    """The threads for which a test holds, if it depends on nothing else."""
    try:
        holds = evaluate(test, {kernel.thread: np.arange(kernel.threads)})
    except LookupError:
        return None
    return frozenset(np.flatnonzero(np.broadcast_to(holds, kernel.threads)).tolist())


def _reach(kernel: Kernel, block: Block, threads: Threads) -> Iterator[tuple[Stmt, Threads]]:
    """Each statement outside parallel loops, with the threads that conditions on their number let through to it."""

    for stmt in block:
        yield stmt, threads
        if isinstance(stmt, If):
            tests = [_passing(kernel, part) for part in parts_of(stmt.condition, "and")]
            taken = threads.intersection(*(test for test in tests if test is not None))
            yield from _reach(kernel, stmt.body, taken)
            yield from _reach(kernel, stmt.orelse, threads if None in tests else threads - taken)
        elif not isinstance(stmt, Parallel):
            for inner in stmt.blocks:
                yield from _reach(kernel, inner, threads)


def _ranges(reach: dict[Stmt, Threads], count: int) -> list[range]:
    """Whole warps that do tile operations together, those with fragments first, and the ranges between them."""
    chosen: list[range] = []
    wanted = [(stmt, threads) for stmt, threads in reach.items() if _is_collective(stmt) and 0 < len(threads) < count]
    for _, threads in sorted(wanted, key=lambda each: (not _fragments(each[0]), -len(each[1]))):
        span = range(min(threads), max(threads) + 1)
        is_warps = len(span) == len(threads) and span.start % WARP == span.stop % WARP == count % WARP == 0
        if is_warps and all(threads.isdisjoint(other) for other in chosen):
            chosen.append(span)
    cuts = sorted({0, count, *(end for each in chosen for end in (each.start, each.stop))})
    return [range(start, stop) for start, stop in pairwise(cuts)]


def _sequential(stmt: Stmt) -> Block:
    loop = as_loop(stmt) if isinstance(stmt, Copy | Fill | Im2col) else stmt
    if not isinstance(loop, Parallel) or _fragments(loop):
        message = "this operation is under a condition that leaves it other threads than whole, consecutive warps"
        raise ProgramError(message, stmt.span, note="the ranges of threads that use fragments must not overlap either")
    return nest(loop.vars, loop.extents, loop.body, stmt.span)


class _Splitter:
    def __init__(self, kernel: Kernel, reach: dict[Stmt, Threads], can_issue: Callable[[Copy], bool]) -> None:
        self.kernel, self.reach, self.can_issue = kernel, reach, can_issue
        self.ranges, self.uniformity = _ranges(reach, kernel.threads), Uniformity(kernel)
        self.is_explicit = bool(_calls(kernel.body, *_SIGNALS, *_WAITS))
        # A statement of the whole block goes to the roles that use its fragments, here or by way of another such.
        self.users: dict[Buffer, set[range]] = {buffer: set() for buffer in kernel.buffers}
        leaves = [stmt for stmt in reach if _fragments(stmt) and (isinstance(stmt, Parallel) or not stmt.blocks)]
        for stmt in leaves * len(leaves):
            is_shared_out = _is_collective(stmt) and self.is_for_all(stmt)
            roles = self.users_of(stmt) if is_shared_out else self.reached_by(stmt)
            for buffer in _fragments(stmt):
                self.users[buffer] |= roles
        if len(self.ranges) > 1:
            self.check_fragments_stay_in_roles(leaves)

    def check_fragments_stay_in_roles(self, leaves: list[Stmt]) -> None:
        """Each role has its own copy of a fragment, so none can read what only others wrote there."""
        writers: dict[Buffer, set[range]] = {buffer: set() for buffer in self.users}
        private = private_fragments(self.kernel.body)

        def sources(stmt: Stmt) -> list[Buffer]:
            return [buffer for buffer in writers if writers[buffer] and buffer in stmt.effects.reads]

        def holders(stmt: Stmt) -> set[range]:
            if _is_collective(stmt) and self.is_for_all(stmt):
                return set().union(*(writers[buffer] for buffer in sources(stmt)))
            return self.reached_by(stmt)

        for stmt in leaves * len(leaves):
            for buffer in (_fragments(stmt) & stmt.effects.writes) - private:
                writers[buffer] |= holders(stmt)
        for stmt in leaves:
            # Only one role stores for the whole block.
            gathers = _is_collective(stmt) and self.is_for_all(stmt) and _writes_memory(stmt) and len(holders(stmt)) > 1
            for buffer in sources(stmt):
                if gathers or not holders(stmt) <= writers[buffer]:
                    message = f"`{buffer.name}` is read here by other threads than those that hold it in registers"
                    raise ProgramError(message, stmt.span, help="pass it between roles in a shared buffer")

    def reached_by(self, stmt: Stmt) -> set[range]:
        return {role for role in self.ranges if not self.reach[stmt].isdisjoint(role)}

    def is_for_all(self, stmt: Stmt) -> bool:
        return len(self.reach[stmt]) == self.kernel.threads

    def users_of(self, stmt: Stmt) -> set[range]:
        return set().union(*(self.users[buffer] for buffer in _fragments(stmt)))

    def is_one_load(self, op: Copy, threads: Threads) -> bool:
        """Whether TMA can do it for all these threads, whose numbers must not give them different destinations."""
        offset = counter("offset", max(threads) - min(threads) + 1)
        starts = (simplify(substitute(start, {self.kernel.thread: offset + min(threads)})) for start in op.dst.starts)
        return self.can_issue(op) and not any(offset in start.variables for start in starts)

    def collective(self, stmt: Stmt, role: range) -> Block:
        threads = self.reach[stmt]
        if isinstance(stmt, Sync) and self.is_for_all(stmt):
            return (SyncRoles(span=stmt.span),)
        if self.is_for_all(stmt):
            roles = sorted(self.users_of(stmt), key=lambda each: each.start) or [max(self.ranges, key=len)]
            if role not in roles[: 1 if _writes_memory(stmt) else None]:
                return ()
            threads = frozenset(role)
        if threads.isdisjoint(role):
            return ()
        is_first = equal(self.kernel.thread, min(threads))
        if isinstance(stmt, BarrierCopy) and threads <= set(role) and self.is_one_load(stmt, threads):
            return guarded(is_first, [IssueLoad(stmt.dst, stmt.src, stmt.barrier, span=stmt.span)], stmt.span)
        if threads == set(role):
            return (Copy(stmt.dst, stmt.src, span=stmt.span) if isinstance(stmt, BarrierCopy) else stmt,)
        own = for_each_thread(stmt, self.uniformity) if len(threads) > 1 else ()
        return own or guarded(is_first, _sequential(stmt), stmt.span)

    def decided(self, stmt: Stmt, role: range) -> Stmt:
        """A branch without the tests on which the whole role agrees."""
        if not isinstance(stmt, If):
            return stmt
        tests = ((part, _passing(self.kernel, part)) for part in parts_of(stmt.condition, "and"))
        open_tests = (
            part if passed is None else FALSE if passed.isdisjoint(role) else TRUE if passed >= set(role) else part
            for part, passed in tests
        )
        return replace(stmt, condition=all_of(open_tests))

    def project(self, block: Block, role: range) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            inner = [each for nested in stmt.blocks for each in nested if each in self.reach]
            narrows = any(self.reach[each] != self.reach[stmt] for each in inner)
            has_structure = any(map(_is_collective, walk(inner))) or bool(_calls(inner, *_SIGNALS, *_WAITS))
            own = self.collective(stmt, role) if _is_collective(stmt) else (stmt,)
            if has_structure:
                own = (self.decided(map_blocks(stmt, lambda nested: self.project(nested, role)), role),)
            # Where only some of a role signal or wait, they do so for the others.
            if self.reach[stmt] >= set(role) and any(
                set() < self.reach[each] & set(role) < set(role) for each in inner
            ):
                own = (*[Sync()] * bool(_calls(inner, *_SIGNALS)), *own, *[Sync()] * bool(_calls(inner, *_WAITS)))
            # Shared memory passes between roles at a barrier of the block, unless the program orders it by itself.
            is_tile = (buffer.scope == "shared" and not isinstance(stmt, Evaluate) for buffer in stmt.effects.touches)
            is_unit = not has_structure or (narrows and not self.is_explicit)
            if len(self.ranges) > 1 and self.is_for_all(stmt) and is_unit and any(is_tile):
                own = (*[SyncRoles()] * (not result or not isinstance(result[-1], SyncRoles)), *own, SyncRoles())
            result += own
        return tuple(result)


def split_roles(kernel: Kernel, can_issue: Callable[[Copy], bool]) -> list[Role]:
    """The kernel's roles, or none if it leaves all of that to the compiler. `can_issue` says what TMA can load."""
    if not kernel.cluster and not any(
        kernel.thread in expr.variables or isinstance(expr, Extern) for s in walk(kernel.body) for expr in s.expressions
    ):
        return []
    reach = dict(_reach(kernel, kernel.body, frozenset(range(kernel.threads))))
    splitter = _Splitter(kernel, reach, can_issue)
    is_plain = all(splitter.is_for_all(stmt) for stmt in reach if _is_collective(stmt))
    if is_plain and not (splitter.is_explicit or kernel.cluster):
        return []
    taken = [bounds(call.operands[0]) for call in _calls(kernel.body, "tw::sync_named", "tw::arrive_named")]
    free = [number for number in range(15, 0, -1) if not any(low <= number <= high for low, high in taken)]
    if len(free) < len(splitter.ranges):
        raise ProgramError(
            f"the program leaves no named barrier for each of its {len(splitter.ranges)} roles", kernel.span
        )
    roles = []
    for threads, barrier in zip(splitter.ranges, free, strict=False):
        thread = counter(kernel.thread.name, len(threads))
        body = instantiate(
            without_pipelining(splitter.project(kernel.body, threads)),
            {kernel.thread: thread + threads.start},
        )
        own = replace(kernel, threads=len(threads), thread=thread, body=body, constants=(), all_threads=kernel.threads)
        roles.append(Role(simplify_all(own), threads.start, barrier))
    return roles
