"""A program as C++: one function for a block of each kernel, and `run`, which launches them in order."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilewright.backends import c_text
from tilewright.backends.c_text import C_TYPES, TIGHTEST, CWriter
from tilewright.backends.cpu.lowering import lower
from tilewright.backends.cpu.threads import needs_threads
from tilewright.backends.cpu.vectorise import Interval, Scope, vectorise
from tilewright.errors import InternalError, Span
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, promote
from tilewright.ir.expr import (
    ONE,
    Access,
    Binary,
    Bitcast,
    Buffer,
    Call,
    Cast,
    Expr,
    Load,
    Select,
    Var,
    binary,
    cast,
    dense_strides,
    on_chip,
    static,
    total,
)
from tilewright.ir.program import Kernel, Program
from tilewright.ir.simplify import bounds, linear, simplify
from tilewright.ir.stmt import Assert, Atomic, Block, For, Gemm, Parallel, Print, Region, Stmt, Store, While
from tilewright.ir.visit import buffers_in, substitute, walk
from tilewright.passes.grid_barriers import with_one_worker

INCLUDE = (c_text.INCLUDE, Path(__file__).parent / "include")
_VECTORISE = ("-ftree-vectorize", "-fno-trapping-math", "-fwrapv", "-fno-exceptions", "-fvisibility-inlines-hidden")
# The user's arithmetic is rounded as it was written. Only the GEMM fuses its multiplications and additions.
PROGRAM_FLAGS = (*_VECTORISE, "-ffp-contract=off")
GEMM_FLAGS = (*_VECTORISE, "-ffp-contract=fast")

# The functions of vector_math.h.
_INLINED = ("exp", "fast_exp", "exp2", "log", "sigmoid", "fast_sigmoid", "tanh", "erf")
_LARGEST_ON_STACK = 256  # Bytes. The compiler can keep such a buffer in registers.
_WORTH_THREADS = 1 << 15  # Elements. Less work than this takes less time than waking the other threads.
_OWN_NAMES = ("run", "team", "arguments", "arena", "fault", "TW_INDEPENDENT", "TW_BUILTIN")


@dataclass(frozen=True)
class CpuModule:
    """The source of `int run(team, arguments)`, which returns 0, or -1 if memory ran out, or a fault.

    `arguments` has 8 bytes for each of the program's, and then the address of the function `multiply` of each library
    in `gemm_sources`. Fault `n` is `faults[n - 1]`.
    """

    source: str
    gemm_sources: tuple[str, ...]
    faults: tuple[tuple[str, Span | None], ...]


def _bytes(buffer: Buffer) -> int:
    return max(math.prod(buffer.sizes), 1) * buffer.dtype.bytes


def _strides(buffer: Buffer) -> tuple[Expr, ...]:
    return buffer.strides or dense_strides(buffer.shape)


def _offset(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    return simplify(total(cast(i, INT64) * stride for i, stride in zip(indices, _strides(buffer), strict=True)))


def _is_consecutive(buffer: Buffer, indices: Sequence[Expr], var: Var) -> bool:
    return linear(_offset(buffer, indices)).partition([var])[0].terms == {var: 1}


def _sum_type(gemm: Gemm) -> DType:
    dtype = promote(promote(gemm.a.buffer.dtype, gemm.b.buffer.dtype), gemm.dst.buffer.dtype)
    if dtype.is_float:
        return FLOAT64 if dtype.bits == 64 else FLOAT32
    return INT64 if dtype.bits == 64 else INT32


def _gemm_source(gemm: Gemm) -> str:
    dtypes = (_sum_type(gemm), gemm.a.buffer.dtype, gemm.b.buffer.dtype, gemm.dst.buffer.dtype)
    return f'#include "gemm.h"\nTW_GEMM({", ".join(C_TYPES[dtype] for dtype in dtypes)})\n'


def _workspace(gemm: Gemm) -> int:
    """The bytes of working memory that `multiply` in gemm.h asks for."""
    (m, k), (_, n) = gemm.a.sizes, gemm.b.sizes
    return (k * 64 + m * (n + 16) + m * k + k * n) * _sum_type(gemm).bytes


def _work(block: Block) -> float:
    """About how many elements a block handles, at most."""
    work = 0.0
    for stmt in block:
        extents = stmt.extents if isinstance(stmt, Parallel) else (stmt.extent,) if isinstance(stmt, For) else ()
        rounds = math.inf if isinstance(stmt, While) else math.prod(max(bounds(extent)[1], 1) for extent in extents)
        own = math.prod(stmt.a.sizes) * stmt.b.sizes[1] // 16 if isinstance(stmt, Gemm) else 1
        work += rounds * max(own, sum(map(_work, stmt.blocks)))
    return work


class _Writer(CWriter):
    def __init__(self, program: Program) -> None:
        super().__init__(_OWN_NAMES)
        self.program = program
        gemms = (stmt for kernel in program.kernels for stmt in walk(kernel.body) if isinstance(stmt, Gemm))
        self.gemm_sources = {source: self.name.fresh("multiply") for source in dict.fromkeys(map(_gemm_source, gemms))}
        self.faults: list[tuple[str, Span | None]] = []
        self._workspace = on_chip("workspace", (), DType("uint8"), "shared")

    # ---- Expressions ----

    def _element(self, buffer: Buffer, indices: Sequence[Expr]) -> str:
        if buffer.absolute:
            return f"{self._at_address(buffer, *indices)}[0]"
        return f"{self.name(buffer)}[{self.expr(_offset(buffer, indices))}]"

    def access(self, access: Access) -> str:
        return self._element(access.buffer, access.indices)

    def _ranked(self, expr: Expr) -> tuple[str, int]:
        if isinstance(expr, Select) and expr.dtype.is_narrow_float:  # A choice between structs would not vectorise.
            bits = DType(f"uint{expr.dtype.bits}")
            chosen = Select(expr.condition, Bitcast(expr.then, bits), Bitcast(expr.otherwise, bits))
            expr = Bitcast(chosen, expr.dtype)
        return super()._ranked(expr)

    def _function(self, expr: Call) -> tuple[str, int]:
        text, level = super()._function(expr)
        is_inlined = expr.name in _INLINED and expr.dtype == FLOAT32
        return text.replace("tw::", "tw::inlined::", 1) if is_inlined else text, level

    def _binary(self, expr: Binary) -> tuple[str, int]:
        if expr.op in ("//", "%") and bounds(expr.b)[0] <= 0:  # These give some value where the instruction would trap.
            return self._call("tw::floor_div" if expr.op == "//" else "tw::floor_mod", expr.a, expr.b), TIGHTEST
        return super()._binary(expr)

    # ---- Statements ----

    def stmt(self, stmt: Stmt) -> None:
        match stmt:
            case Store(buffer, indices, value):
                self.line(f"{self._element(buffer, indices)} = {self.expr(value)};")
            case Scope(body):
                if any(inner.binds for inner in body):
                    with self.braces(""):
                        self.block(body)
                else:
                    self.block(body)
            case Interval():
                self._interval(stmt)
            case Atomic():
                self._atomic(stmt)
            case Gemm():
                self._gemm(stmt)
            case Assert(condition, message):
                self.faults.append((message or "an assertion failed", self._span))
                self.line(f"if (!({self.expr(condition)})) return {len(self.faults)};")
            case _:
                super().stmt(stmt)

    def _interval(self, loop: Interval) -> None:
        var = loop.var
        match loop.body:
            case [Store(to, at, Load() as load)] | [Store(to, at, Cast(Load() as load))] if (
                loop.independent and _is_consecutive(to, at, var) and _is_consecutive(load.buffer, load.indices, var)
            ):
                first = {var: loop.start}
                target, source = (self.expr(substitute(each, first)) for each in (Load(to, at), load))
                self.line(f"tw::copy_row(&{target}, &{source}, {self.expr(loop.stop - loop.start)});")
                return
        if loop.independent:
            self.line("TW_INDEPENDENT")
        name = self.name(var)
        with self.braces(
            f"for ({C_TYPES[var.dtype]} {name} = {self.expr(loop.start)}; {self.expr(var < loop.stop)}; ++{name})"
        ):
            self.block(loop.body)

    def _atomic(self, atomic: Atomic) -> None:
        dtype = atomic.buffer.dtype
        old = Var("old", dtype)
        new = atomic.value if atomic.op == "=" else cast(binary(atomic.op, old, atomic.value), dtype)
        change = f"[&]({C_TYPES[dtype]} {self.name(old)}) -> {C_TYPES[dtype]} {{ return {self.expr(new)}; }}"
        update = f"tw::update_atomically<u{dtype.bits}>" if atomic.buffer.scope == "global" else "tw::update"
        result = "" if atomic.var is None else f"const {C_TYPES[dtype]} {self.name(atomic.var)} = "
        self.line(f"{result}{update}(&{self._element(atomic.buffer, atomic.indices)}, {change});")

    def _matrix(self, region: Region) -> str:
        row_stride, column_stride = (static(_strides(region.buffer)[axis]) for axis in region.axes)
        return f"&{self._element(region.buffer, region.starts)}, {row_stride}, {column_stride}"

    def _gemm(self, gemm: Gemm) -> None:
        (m, k), (_, n) = gemm.a.sizes, gemm.b.sizes
        matrices = ", ".join(map(self._matrix, (gemm.a, gemm.b, gemm.dst)))
        overlaps = str(gemm.dst.buffer in (gemm.a.buffer, gemm.b.buffer)).lower()
        options = f"{self.expr(gemm.accumulate)}, {overlaps}, {self.name(self._workspace)}"
        self.line(f"{self.gemm_sources[_gemm_source(gemm)]}({m}, {n}, {k}, {matrices}, {options});")

    # ---- Functions ----

    def _declaration(self, named: Var | Buffer) -> str:
        pointer = "" if isinstance(named, Var) else "*" if named.scope == "global" else "* __restrict"
        return f"{C_TYPES[named.dtype]}{pointer} {self.name(named)}"

    def _kernel(self, kernel: Kernel) -> str:
        """Writes the function for one block, and returns the expression that launches it."""
        checked = lower(kernel)
        sizes = {buffer: _bytes(buffer) for buffer in buffers_in(checked) if buffer.scope != "global"}
        on_stack = [buffer for buffer, size in sizes.items() if size <= _LARGEST_ON_STACK]
        in_arena = {buffer: size for buffer, size in sizes.items() if size > _LARGEST_ON_STACK}
        if workspaces := [_workspace(stmt) for stmt in walk(checked) if isinstance(stmt, Gemm)]:
            in_arena[self._workspace] = max(workspaces)

        arguments = [each for each in self.program.arguments if isinstance(each, Var) or each in kernel.buffers]
        function = self.name.fresh(f"{kernel.name}_block")
        parameters = [self._declaration(each) for each in (*arguments, *in_arena, *kernel.blocks)]
        parameters += [f"tw::Gemm {name}" for name in self.gemm_sources.values()]
        with self.braces(f"static int {function}({', '.join(parameters)})"):
            for buffer in on_stack:
                self.line(
                    f"{C_TYPES[buffer.dtype]} {self.name(buffer)}[{_bytes(buffer) // buffer.dtype.bytes}] = {{}};"
                )
            tensors = (buffer for buffer in kernel.buffers if buffer.scope == "global")
            self.block(vectorise(checked, frozenset(tensors if kernel.may_overlap else ())))
            self.line("return 0;")
        self.line("")

        values, used = list(map(self.name, arguments)), 0
        for buffer, size in in_arena.items():
            values.append(f"({C_TYPES[buffer.dtype]}*)(arena + {used})")
            used += size + -size % 64
        position = [self.name(var) for var in kernel.blocks]
        axes = [*(f"i64 {name}" for name in position), "i64", "i64", "i64"][:3]
        call = f"{function}({', '.join([*values, *position, *self.gemm_sources.values()])})"
        grid = ", ".join(self.expr(cast(extent, INT64)) for extent in (*kernel.grid, ONE, ONE, ONE)[:3])
        prints = any(isinstance(stmt, Print) for stmt in walk(checked))  # One thread keeps the lines in order.
        least = 2**62 if prints else max(int(_WORTH_THREADS / max(_work(checked), 1)), 2)
        return (
            f"tw::launch(team, {{{grid}}}, {least}, {used}, [&](char* arena, {', '.join(axes)}) {{ return {call}; }})"
        )

    def _unpack(self, arguments: Iterable[Var | Buffer]) -> None:
        for slot, argument in enumerate(arguments):
            ctype = C_TYPES[argument.dtype]
            if isinstance(argument, Buffer):
                value = f"({ctype}*)arguments[{slot}].pointer"
            else:
                value = f"{ctype}(arguments[{slot}].{'real' if argument.dtype.is_float else 'integer'})"
            self.line(f"{self._declaration(argument)} = {value};")
        for slot, name in enumerate(self.gemm_sources.values(), len(self.program.arguments)):
            self.line(f"tw::Gemm {name} = (tw::Gemm)arguments[{slot}].pointer;")

    def module(self) -> CpuModule:
        self.include("kernel.h", (kernel.body for kernel in self.program.kernels))
        self.line("")
        launches = [self._kernel(kernel) for kernel in self.program.kernels]
        with self.braces('extern "C" int run(tw::Team team, const tw::Argument* arguments)'):
            self._unpack(self.program.arguments)
            for launch in launches:
                self.line(f"if (int fault = {launch}) return fault;")
            self.line("return 0;")
        return CpuModule("\n".join(self.lines) + "\n", tuple(self.gemm_sources), tuple(self.faults))


def lower_for_cpu(program: Program) -> CpuModule:
    """The C++ for a program that does not tell its threads apart."""
    if needs_threads(program):
        raise InternalError(f"`{program.name}` depends on individual threads, so it needs the simulator", program.span)
    return _Writer(replace(program, kernels=tuple(map(with_one_worker, program.kernels)))).module()
