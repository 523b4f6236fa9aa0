"""IR as text. The text says all that a program means, so it also serves as the program's cache key."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, fields

from tilewright.ir.expr import (
    Access,
    Address,
    Binary,
    Bitcast,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Extent,
    Extern,
    Select,
    Var,
)
from tilewright.ir.program import Kernel, Program
from tilewright.ir.stmt import For, If, Let, Parallel, Region, Stmt, Store, While


class Names:
    """Gives each variable and buffer an ASCII identifier of its own, as close to the user's name as possible."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._names: dict[object, str] = {}

    def __call__(self, named: Var | Buffer) -> str:
        if named not in self._names:
            self._names[named] = self.fresh(named.name)
        return self._names[named]

    def fresh(self, wanted: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        name, count = stem, 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name


def python_text(expr: Expr, names: Mapping[Var, str]) -> str:
    """Integer arithmetic on launch arguments, as a Python expression for the host."""
    parts = [python_text(operand, names) for operand in expr.operands]
    match expr:
        case Const(value):
            return repr(value)
        case Var():
            return names[expr]
        case Binary("min" | "max"):
            return f"{expr.op}({parts[0]}, {parts[1]})"
        case Binary(op):
            return f"({parts[0]} {op} {parts[1]})"
        case Select():
            return f"({parts[1]} if {parts[0]} else {parts[2]})"
        case Cast(value):
            return f"int({parts[0]})" if value.dtype.is_float and expr.dtype.is_integer else parts[0]
        case Call("neg" | "not" | "abs" as name):
            return f"({'-' if name == 'neg' else name}({parts[0]}))"
    raise LookupError(expr)


class Printer:
    def __init__(self) -> None:
        self.name = Names()

    def value(self, value: object) -> str:
        match value:
            case Const(number, dtype):
                return repr(number) if dtype in ("int32", "float32", "bool") else f"{dtype}({number!r})"
            case Extent(size, dtype):
                return f"{dtype}({size})"
            case Var() | Buffer():
                return self.name(value)
            case Binary("min" | "max" as name) | Call(name) | Extern(name):
                return f"{name}({self.values(value.operands)})"
            case Binary(op, a, b):
                return f"({self.value(a)} {op} {self.value(b)})"
            case Cast(inner, dtype) | Bitcast(inner, dtype):
                return f"{'bits_as_' * isinstance(value, Bitcast)}{dtype}({self.value(inner)})"
            case Select(condition, then, otherwise):
                return f"({self.value(then)} if {self.value(condition)} else {self.value(otherwise)})"
            case Access(buffer, indices):
                return f"{'&' * isinstance(value, Address)}{self.name(buffer)}[{self.values(indices)}]"
            case Region(buffer, starts, axes, shape):
                return f"{self.name(buffer)}[{self.values(starts)} : {self.values(shape)} along {list(axes)}]"
            case tuple():
                return f"({self.values(value)})"
        return repr(value)

    def values(self, values: Iterable[object]) -> str:
        return ", ".join(map(self.value, values))

    def declaration(self, named: Var | Buffer) -> str:
        if isinstance(named, Buffer):
            strides = f" strides {self.value(named.strides)}" * bool(named.strides)
            return f"{self.name(named)}: {named.scope} {named.dtype}[{self.values(named.shape)}]{strides}"
        limits = f" in [{named.low}, {named.high}]" * (named.low > -math.inf or named.high < math.inf)
        return f"{self.name(named)}: {named.dtype}{limits}" + f" by {named.divisor}" * (named.divisor > 1)

    def settings(self, node: Stmt | Kernel, shown: Iterable[str] = ()) -> str:
        """The fields of `node` that are not `shown` and not at their defaults."""
        hidden = {"span", "body", "orelse", *shown}
        return ", ".join(
            f"{each.name}={self.value(getattr(node, each.name))}"
            for each in fields(node)
            if each.name not in hidden and (each.default is MISSING or getattr(node, each.name) != each.default)
        )

    def heading(self, stmt: Stmt) -> str:
        match stmt:
            case Let(var, value):
                return f"{self.name(var)} = {self.value(value)}"
            case Store(buffer, indices, value):
                return f"{self.name(buffer)}[{self.values(indices)}] = {self.value(value)}"
            case If(condition) | While(condition):
                return f"{type(stmt).__name__.lower()} {self.value(condition)}"
            case For(var, extent):
                hints = self.settings(stmt, ("var", "extent"))
                return f"for {self.name(var)} in range({self.value(extent)}{', ' * bool(hints)}{hints})"
            case Parallel(variables, extents):
                return f"for {self.values(variables)} in parallel({self.values(extents)})"
        return f"{type(stmt).__name__}({self.settings(stmt)})"

    def block(self, block: Iterable[Stmt], depth: int) -> Iterator[str]:
        for stmt in block:
            yield "    " * depth + self.heading(stmt) + ":" * bool(stmt.blocks)
            for index, inner in enumerate(stmt.blocks):
                if index and inner:
                    yield "    " * depth + "else:"
                yield from self.block(inner, depth + 1)

    def kernel(self, kernel: Kernel, depth: int) -> Iterator[str]:
        yield "    " * depth + f"kernel {self.settings(kernel)}:"
        for buffer in kernel.buffers:
            if buffer.scope != "global" or buffer.absolute:
                yield "    " * (depth + 1) + self.declaration(buffer)
        yield from self.block(kernel.body, depth + 1)

    def program(self, program: Program) -> Iterator[str]:
        yield f"program {program.name}:"
        for role in ("symbols", "params", "results", "scratch"):
            yield from (f"    {role.removesuffix('s')} {self.declaration(each)}" for each in getattr(program, role))
        yield from (f"    source {source!r}" for source in program.sources)
        for kernel in program.kernels:
            yield from self.kernel(kernel, 1)


def text(node: Program | Kernel | Stmt | Expr | tuple[Stmt, ...]) -> str:
    printer = Printer()
    match node:
        case Program():
            return "\n".join(printer.program(node))
        case Kernel():
            return "\n".join(printer.kernel(node, 0))
        case Expr():
            return printer.value(node)
    return "\n".join(printer.block((node,) if isinstance(node, Stmt) else node, 0))
