"""Picks the widest instruction that moves a group of a thread's iterations to or from memory."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from tilewright.backends.cuda.chips import Feature
from tilewright.backends.cuda.memory import Memory
from tilewright.backends.cuda.thread_ir import invoke, looped, pointer, unrolled
from tilewright.ir.expr import (
    TRUE,
    ZERO,
    Binary,
    Buffer,
    Const,
    Expr,
    Extern,
    Load,
    Select,
    Var,
    all_of,
    const,
    is_const,
    parts_of,
    select,
)
from tilewright.ir.loops import guarded
from tilewright.ir.program import MOST_THREADS, WARP
from tilewright.ir.simplify import bounds, counter, exact, is_index, is_multiple, linear, proves, simplify
from tilewright.ir.stmt import Atomic, Block, If, Stmt, Store
from tilewright.ir.visit import subexpressions, substitute
from tilewright.passes.vector_width import WIDEST_BYTES

_MEMORY = "global", "shared"


def masked_load(expr: Expr) -> tuple[Load, Expr] | None:
    """`(load, mask)` for a load from memory that gives 0 where the mask is false."""
    match expr:
        case Load(buffer) if buffer.scope in _MEMORY:
            return expr, TRUE
        case Select(mask, Load(buffer) as load, Const(zero)) if buffer.scope in _MEMORY and repr(float(zero)) == "0.0":
            return load, mask
    return None


def is_speculable(index: Expr) -> bool:
    """Whether it can be worked out where a mask would have skipped it."""
    divisors = (each.b for each in subexpressions(index) if isinstance(each, Binary) and each.op in ("//", "%"))
    return not index.buffers and all(bounds(each)[0] > 0 for each in divisors)


def without_branches(mask: Expr) -> Expr:
    tests = tuple(dict.fromkeys(parts_of(mask, "and")))
    return Extern("tw::all", tests, mask.dtype) if len(tests) > 1 and is_speculable(mask) else mask


@dataclass(frozen=True)
class Group:
    """Iterations that a thread takes together: some chunks, each of neighbouring elements."""

    chunk: Var
    lane: Var

    @property
    def counters(self) -> tuple[Var, Var]:
        return self.chunk, self.lane

    @property
    def chunks(self) -> int:
        return int(self.chunk.high) + 1

    @property
    def lanes(self) -> int:
        return int(self.lane.high) + 1

    @property
    def size(self) -> int:
        return self.chunks * self.lanes

    @property
    def index(self) -> Expr:
        return simplify(self.chunk * self.lanes + self.lane)


@dataclass(frozen=True)
class _Vectors:
    """A chunk as `piece`s of `width` elements, which `element` numbers."""

    group: Group
    width: int
    piece: Var
    element: Var

    def each(self, expr: Expr) -> Expr:
        return simplify(substitute(expr, {self.group.lane: self.piece * self.width + self.element}))

    def at(self, expr: Expr, element: int = 0) -> Expr:
        return simplify(substitute(expr, {self.group.lane: self.piece * self.width + element}))

    def is_run(self, offset: Expr) -> bool:
        start = simplify(self.each(offset) - self.element)
        return self.element not in start.variables and is_multiple(start, self.width)

    def throughout(self, condition: Expr) -> Expr | None:
        """Whether `condition` holds for a whole vector, if its two ends decide that."""

        def is_convex(part: Expr) -> bool:
            match part:
                case _ if self.element not in part.variables:
                    return True
                case Binary("and", a, b):
                    return is_convex(a) and is_convex(b)
                case Binary("<" | "<=", a, b) if is_index(a.dtype):
                    return set((exact(a) - exact(b)).partition([self.element])[0].terms) <= {self.element}
            return False

        if not is_convex(self.each(condition)):
            return None
        return simplify(all_of(dict.fromkeys([self.at(condition), self.at(condition, self.width - 1)])))

    def emit(self, whole: Expr, vector: Stmt, scalar: Block) -> Block:
        """`vector` where `whole` holds, and else `scalar` for each element."""
        body: Block = (vector,) if whole is TRUE else (If(whole, (vector,), looped([self.element], scalar)),)
        return looped([self.group.chunk, self.piece], body)


@dataclass(frozen=True)
class MemoryAccess:
    """Each method returns nothing if no instruction does better than one element at a time."""

    group: Group
    memory: Memory
    varying: Collection[Var | Buffer]

    @property
    def thread(self) -> Var:
        return self.memory.thread

    def is_same_in_warp(self, expr: Expr) -> bool:
        in_warp = counter("in_warp", WARP)
        expr = simplify(substitute(expr, {self.thread: counter("warp", MOST_THREADS // WARP) * WARP + in_warp}))
        return in_warp not in expr.variables and self._is_plain(expr)

    def _is_plain(self, expr: Expr) -> bool:
        """Whether only the thread's number makes the value differ between threads."""
        is_counter = all(buffer.scope == "local" and not buffer.shape for buffer in expr.buffers)
        return is_counter and not any(each in self.varying for each in (expr.variables | expr.buffers) - {self.thread})

    def _vectors(self, *accesses: Load, narrowest: int = 2) -> Iterator[_Vectors]:
        """The ways to cut a chunk in which every access is an aligned run, widest first."""
        width = min(self.group.lanes, WIDEST_BYTES // accesses[0].dtype.bytes)
        while width >= narrowest and not any(access.buffer in self.memory.unaligned for access in accesses):
            vectors = _Vectors(self.group, width, counter("piece", self.group.lanes // width), counter("e", width))
            if all(vectors.is_run(access.indices[0]) for access in accesses):
                yield vectors
            width //= 2

    def _matrices(self, access: Load, instruction: Callable[[str, Expr, Expr], Stmt]) -> Block:
        """ldmatrix or stmatrix, if each chunk is a register of an 8-row matrix whose rows are 16 aligned bytes."""
        group, (offset,), packed = self.group, access.indices, 4 // access.dtype.bytes
        count = 4 if group.chunks % 4 == 0 else 2
        is_shaped = group.lanes == packed and group.chunks % count == 0
        if not (
            is_shaped
            and access.buffer.scope == "shared"
            and self.thread.high % WARP == WARP - 1
            and self._is_plain(offset)
        ):
            return ()
        warp, row, quad = counter("warp", int(self.thread.high + 1) // WARP), counter("row", 8), counter("quad", 4)
        offset = substitute(offset, {self.thread: warp * WARP + row * 4 + quad})
        line = self.thread % 8
        forms = [(False, quad * packed + group.lane, {row: line})]
        if packed == 2:
            forms.append((True, row, {quad: line // 2, group.lane: line % 2}))
        for transposed, along, place in forms:
            start = simplify(offset - along)
            if not (start.variables & along.variables) and is_multiple(start, 4 * packed):
                name = f"<{count}, {str(transposed).lower()}>"

                def issue(n: Expr, start: Expr = start, place: dict[Var, Expr] = place, name: str = name) -> Block:
                    given = {**place, warp: self.thread // WARP, group.chunk: n * count + self.thread // 8 % count}
                    return (instruction(name, n * (count * packed), pointer(access.buffer, substitute(start, given))),)

                return unrolled("matrices", group.chunks // count, issue)
        return ()

    def load(self, held: Buffer, start: Expr, load: Load, mask: Expr, active: Expr, converged: bool) -> Block:
        """Fills `held`, from register `start`, with `load`, or with 0 where `mask` is false."""
        condition, index = all_of([active, mask]), start + self.group.index

        def ldmatrix(form: str, register: Expr, row: Expr) -> Stmt:
            return invoke(f"load_matrices{form}", pointer(held, start + register), row)

        has_ldmatrix = self.memory.chip.has(Feature.LDMATRIX)
        if condition is TRUE and converged and has_ldmatrix and (matrices := self._matrices(load, ldmatrix)):
            return matrices
        for vectors in self._vectors(load):
            if (whole := vectors.throughout(condition)) is not None:
                source, zero = pointer(load.buffer, vectors.at(load.indices[0])), const(0, load.dtype)
                is_ragged = vectors.element in vectors.each(condition).variables
                if not (is_ragged or whole is TRUE) and is_speculable(load.indices[0]):
                    name, to = f"load_vector_if<{vectors.width}>", pointer(held, vectors.at(index))
                    return vectors.emit(TRUE, invoke(name, to, source, without_branches(whole)), ())
                rest = vectors.each(select(condition, load, zero)) if is_ragged else zero
                vector = invoke(f"load_vector<{vectors.width}>", pointer(held, vectors.at(index)), source)
                return vectors.emit(whole, vector, (Store(held, (vectors.each(index),), rest),))
        return ()

    def runs_around(self, load: Load, *conditions: Expr) -> list[Load]:
        """The aligned run of a tensor that a chunk only shuffles, as `x[j // 2 * 2]` does. It is inside the tensor."""
        lane, lanes, tensor, (offset,) = self.group.lane, self.group.lanes, load.buffer, load.indices
        if (
            lanes == 1
            or tensor.scope != "global"
            or lane not in offset.variables
            or any(lane in simplify(x).variables for x in conditions)
        ):
            return []
        start = simplify(substitute(offset, {lane: ZERO}))
        start = simplify(start - linear(start).constant % lanes)
        within = simplify(offset - start)
        is_shuffle = within.variables == {lane} and not within.buffers and proves(all_of([within >= 0, within < lanes]))
        steps = start, tensor.shape[-1], *tensor.strides[:-1]
        is_inside = is_const(tensor.strides[-1], 1) and all(is_multiple(each, lanes) for each in steps)
        return [Load(tensor, (simplify(start + lane),))] if is_shuffle and is_inside else []

    def add(self, target: Load, held: Buffer, active: Expr) -> Block:
        """Adds the registers of `held` atomically, where `active`."""

        def scalar(offset: Expr, value: Expr) -> Stmt:
            return Atomic("+", target.buffer, (offset,), value)

        has_vectors = self.memory.chip.has(Feature.VECTOR_ATOMICS)
        return self._write("add_vector", scalar, target, held, self.group.index, active) if has_vectors else ()

    def store(self, target: Load, held: Buffer, start: Expr, active: Expr, converged: bool) -> Block:
        """Stores the registers of `held`, from `start`, where `active`."""
        index = start + self.group.index

        def stmatrix(form: str, register: Expr, row: Expr) -> Stmt:
            return invoke(f"store_matrices{form}", row, pointer(held, start + register))

        has_stmatrix = self.memory.chip.has(Feature.STMATRIX)
        if active is TRUE and converged and has_stmatrix and (matrices := self._matrices(target, stmatrix)):
            return matrices

        def scalar(offset: Expr, value: Expr) -> Stmt:
            return Store(target.buffer, (offset,), value)

        return self._write("store_vector", scalar, target, held, index, active)

    def _write(
        self, name: str, write_one: Callable[[Expr, Expr], Stmt], target: Load, held: Buffer, index: Expr, active: Expr
    ) -> Block:
        for vectors in self._vectors(target):
            if (whole := vectors.throughout(active)) is not None:
                (offset,), is_ragged = target.indices, vectors.element in vectors.each(active).variables
                scalar = write_one(vectors.each(offset), held[vectors.each(index)])
                to = pointer(target.buffer, vectors.at(offset))
                vector = invoke(f"{name}<{vectors.width}>", to, pointer(held, vectors.at(index)))
                return vectors.emit(whole, vector, guarded(vectors.each(active), [scalar]) if is_ragged else ())
        return ()

    def copy_async(self, target: Load, load: Load, mask: Expr, active: Expr) -> Block:
        if not self.memory.chip.has(Feature.CP_ASYNC):
            return ()
        for vectors in self._vectors(target, load, narrowest=max(1, 4 // load.dtype.bytes)):
            if vectors.element not in vectors.each(all_of([active, mask])).variables:
                to, source = (pointer(each.buffer, vectors.at(each.indices[0])) for each in (target, load))
                copy = invoke(f"copy_async<{vectors.width * load.dtype.bytes}>", to, source, vectors.at(mask))
                return looped([self.group.chunk, vectors.piece], guarded(vectors.at(active), [copy]))
        return ()
