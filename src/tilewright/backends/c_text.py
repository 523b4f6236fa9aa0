"""Expressions and scalar statements as C++ text: what the CPU and CUDA back ends have in common."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tilewright.errors import InternalError, Span
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT16, INT32, INT64, UINT32, UINT64, DType
from tilewright.ir.expr import Access, Binary, Bitcast, Buffer, Call, Cast, Const, Expr, Extern, Select, Var, cast
from tilewright.ir.functions import function
from tilewright.ir.printer import Names
from tilewright.ir.simplify import bounds, may_wrap
from tilewright.ir.stmt import Break, Continue, Evaluate, For, If, Let, Print, Stmt, While
from tilewright.ir.visit import subexpressions, walk

INCLUDE = Path(__file__).parent / "include"

C_TYPES = {
    "bool": "bool", "int8": "i8", "int16": "i16", "int32": "int", "int64": "i64", "uint8": "u8", "uint16": "u16",
    "uint32": "u32", "uint64": "u64", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float16": "f16",
    "bfloat16": "bf16", "float32": "float", "float64": "double", "float4_e2m1fn_x2": "u8", "float8_e8m0fnu": "u8",
}  # fmt: skip

# Keywords, and the names that compilers and our headers define.
_RESERVED = """
    alignas alignof and and_eq asm auto bitand bitor break case catch char char8_t char16_t char32_t class compl concept
    const const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default delete do
    dynamic_cast else enum explicit export extern false for friend goto if inline long mutable namespace new noexcept
    not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
    tw main linux unix assert printf NULL threadIdx blockIdx blockDim gridDim warpSize
    TW_COORDINATES TW_INLINE TW_KERNEL TW_LINE TW_OUTLINED TW_PARAMETER
""".split()  # noqa: SIM905

_SYMBOLS = {"//": "/", "and": "&&", "or": "||"}
# Operators that C ranks surprisingly share one level, so that they are always parenthesised when mixed.
_LEVELS = {"*": 6, "/": 6, "//": 6, "%": 6, "+": 5, "-": 5, "<": 3, "<=": 3, "==": 3, "!=": 3, "and": 2, "or": 1}
TIGHTEST, _BITWISE, _LOOSEST = 7, 4, 0


def string_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _literal(value: float, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype.is_integer:
        if dtype.kind == "int" and value == dtype.limits[0]:
            return f"{C_TYPES[dtype]}({value + 1}LL - 1)"
        suffixes = {"int32": "", "int64": "LL", "uint32": "u", "uint64": "ULL"}
        return f"{value}{suffixes[dtype]}" if dtype in suffixes else f"{C_TYPES[dtype]}({value})"
    if not math.isfinite(value):
        text = "tw::nan()" if math.isnan(value) else f"{'-' * (value < 0)}tw::infinity()"
    else:
        text = repr(value) if dtype == FLOAT64 else f"{np.float32(value)}f"
    return text if dtype == FLOAT32 else f"{C_TYPES[dtype]}({text})"


def _overflows_in_c(expr: Expr) -> bool:
    """Whether C would leave the result undefined, as it does for int and all that is promoted to it."""
    match expr:
        case Binary("+" | "-" | "*" | "<<") | Call("neg") if expr.dtype.is_integer:
            return expr.dtype not in (UINT32, UINT64) and may_wrap(expr)
    return False


def _as_unsigned(expr: Expr) -> Expr:
    """The same bits from unsigned arithmetic, which wraps. C converts the right operand by itself."""
    first, *others = expr.operands
    continues = expr.dtype.bits >= 32 and isinstance(first, Binary) and _overflows_in_c(first)
    first = _as_unsigned(first) if continues else cast(first, UINT64 if expr.dtype.bits == 64 else UINT32)
    return Binary(expr.op, first, *others) if isinstance(expr, Binary) else expr.with_operands([first])


class CWriter:
    """Writes lines of C++. A back end says how buffers are accessed, and adds its own statements."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.name = Names((*_RESERVED, *C_TYPES.values(), *reserved))
        self.lines: list[str] = []
        self.spans: list[Span | None] = []  # For each line, the user's line that it came from.
        self._span: Span | None = None
        self._depth = 0

    def access(self, access: Access) -> str:
        """The text of a `Load` or an `Address`, which binds as tightly as a call."""
        raise NotImplementedError

    # ---- Expressions ----

    def expr(self, expr: Expr, level: int = _LOOSEST) -> str:
        """The text of `expr`, in parentheses unless it binds at least as tightly as `level`."""
        text, own_level = self._ranked(expr)
        return text if own_level >= level else f"({text})"

    def _call(self, name: str, *args: Expr) -> str:
        return f"{name}({', '.join(map(self.expr, args))})"

    def _at_address(self, memory: Buffer, address: Expr) -> str:
        return self._call(f"tw::at_address<{C_TYPES[memory.dtype]}>", address)

    def _ranked(self, expr: Expr) -> tuple[str, int]:
        match expr:
            case Const(value, dtype):
                return _literal(value, dtype), TIGHTEST
            case Var():
                return self.name(expr), TIGHTEST
            case Access():
                return self.access(expr), TIGHTEST
            case Extern(name, args):
                return self._call(name, *args), TIGHTEST
            case Bitcast(value, dtype):
                return self._call(f"tw::bitcast<{C_TYPES[dtype]}>", value), TIGHTEST
            case Cast(value, dtype):
                through_float = value.dtype.is_narrow_float or dtype.is_narrow_float
                direct = dtype == FLOAT32 or not through_float
                return self._call(C_TYPES[dtype], value if direct else cast(value, FLOAT32)), TIGHTEST
            case Select(condition, then, otherwise):
                return f"{self.expr(condition, 1)} ? {self.expr(then, 1)} : {self.expr(otherwise, 1)}", _LOOSEST
            case Call(name) if function(name).takes_narrow:
                return self._function(expr)
            case Binary() | Call() if expr.operands[0].dtype.is_narrow_float:
                wide = expr.with_operands([cast(operand, FLOAT32) for operand in expr.operands])
                return self._ranked(cast(wide, expr.dtype))
            case Binary("<<" | ">>" as op, a, b) if bounds(b)[0] < 0 or bounds(b)[1] >= a.dtype.bits:
                return self._call("tw::shift_left" if op == "<<" else "tw::shift_right", a, b), TIGHTEST
            case _ if _overflows_in_c(expr):
                if expr.dtype == INT16:
                    return self._call("tw::wrapped<i16>", _as_unsigned(expr)), TIGHTEST
                return self._ranked(Cast(_as_unsigned(expr), expr.dtype))
            case Binary() | Call():
                text, level = self._binary(expr) if isinstance(expr, Binary) else self._function(expr)
                is_logic = isinstance(expr, Binary) and _LEVELS.get(expr.op, _BITWISE) < _BITWISE
                promoted = expr.dtype.bits < 32 and not is_logic and (isinstance(expr, Binary) or expr.dtype != BOOL)
                return (f"{C_TYPES[expr.dtype]}({text})", TIGHTEST) if promoted else (text, level)
        raise InternalError(f"no C++ form for {expr}")

    def _function(self, expr: Call) -> tuple[str, int]:
        return self._call(function(expr.name).c, *expr.args), TIGHTEST

    def _binary(self, expr: Binary) -> tuple[str, int]:
        op, a, b = expr.op, expr.a, expr.b
        if op in ("min", "max"):
            return self._call(f"tw::{op}", a, b), TIGHTEST
        if op in ("//", "%"):
            by = int(b.value) if isinstance(b, Const) else 0
            if by > 0 and by & (by - 1) == 0 and a.dtype in (INT32, INT64):  # A shift and a mask round down too.
                shift = f">> {by.bit_length() - 1}" if op == "//" else f"& {by - 1}"
                return f"({self.expr(a, TIGHTEST)} {shift})", TIGHTEST
            if min(bounds(a)[0], bounds(b)[0]) < 0:
                return self._call("tw::floor_div" if op == "//" else "tw::floor_mod", a, b), TIGHTEST
            if not by and a.dtype == INT32:  # The C++ compiler does not know the signs, and would correct for them.
                return f"int(u32({self.expr(a)}) {_SYMBOLS.get(op, op)} u32({self.expr(b)}))", TIGHTEST
        if op not in _LEVELS:
            return f"({self.expr(a, TIGHTEST)} {op} {self.expr(b, TIGHTEST)})", TIGHTEST
        level = _LEVELS[op]
        left = level if level > _BITWISE or op == "and" else level + 2 if op == "or" else level + 1
        right = level + 2 if op == "or" else level + 1
        return f"{self.expr(a, left)} {_SYMBOLS.get(op, op)} {self.expr(b, right)}", level

    # ---- Statements ----

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text if text else "")
        self.spans.append(self._span)

    @contextmanager
    def braces(self, heading: str) -> Iterator[None]:
        self.line(f"{heading} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def include(self, first: str, bodies: Iterable[Sequence[Stmt]]) -> None:
        """Includes the back end's own header, and those that the functions in `bodies` need."""
        statements = (stmt for body in bodies for stmt in walk(body))
        nodes = subexpressions(*(expr for stmt in statements for expr in stmt.expressions))
        needed = {function(node.name).header for node in nodes if isinstance(node, Call)}
        for header in (first, *sorted(filter(None, needed))):
            self.line(f'#include "{header}"')

    def block(self, block: Iterable[Stmt]) -> None:
        outer = self._span
        for stmt in block:
            self._span = stmt.span or outer
            self.stmt(stmt)
        self._span = outer

    def stmt(self, stmt: Stmt) -> None:
        match stmt:
            case Let(var, value):
                self.line(f"const {C_TYPES[var.dtype]} {self.name(var)} = {self.expr(value)};")
            case If(condition, body, orelse):
                with self.braces(f"if ({self.expr(condition)})"):
                    self.block(body)
                if orelse:
                    self.lines.pop()
                    self.spans.pop()
                    with self.braces("} else"):
                        self.block(orelse)
            case For(var, extent, body):
                name, stop = self.name(var), self.expr(cast(extent, var.dtype), _BITWISE)
                with self.braces(f"for ({C_TYPES[var.dtype]} {name} = 0; {name} < {stop}; ++{name})"):
                    self.block(body)
            case While(condition, body):
                with self.braces(f"while ({self.expr(condition)})"):
                    self.block(body)
            case Break() | Continue():
                self.line(f"{type(stmt).__name__.lower()};")
            case Evaluate(value):
                self.line(f"{self.expr(value)};")
            case Print(parts):
                self.line(f"tw::print({', '.join(self._print_arguments(parts))});")
            case _:
                raise InternalError(f"no C++ form for {type(stmt).__name__}", stmt.span)

    def _print_arguments(self, parts: Iterable[str | Expr]) -> list[str]:
        pattern, values = "", []
        for part in parts:
            if isinstance(part, str):
                pattern += part.replace("%", "%%")
            else:
                pattern += "%g" if part.dtype.is_float else "%llu" if part.dtype == "uint64" else "%lld"
                wide = FLOAT64 if part.dtype.is_float else part.dtype if part.dtype == "uint64" else INT64
                values.append(self.expr(cast(part, wide)))
        return [string_literal(pattern + "\n"), *values]
