"""Names, numbers and sizes as C. No name from the model enters the source but through `string`."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

from tilewright.executor.executable import Size
from tilewright.ir.expr import Binary, Call, Cast, Const, Expr, Select, Var

INT64_MAX = 2**63 - 1
_PLAIN = frozenset(b" !#$%&'()*+,-.:;<=>@[]^_`{|}~")  # No slash, question mark, quote or backslash.
_ON_INTEGERS = {"+": "ADD", "-": "SUBTRACT", "*": "MULTIPLY", "//": "tw_divide", "%": "tw_modulo"}


def encodable(text: str) -> str:
    """With what neither UTF-8 nor a C string can hold spelled out."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace").decode()


def string(text: str) -> str:
    """A literal, which is safe in a comment too."""
    kept = (chr(x) if x in _PLAIN or bytes([x]).isalnum() else f"\\{x:03o}" for x in encodable(text).encode())
    return f'"{"".join(kept)}"'


def integer(value: float) -> str:
    """A bound beyond int64 is as good as its limit, since any size that passes that is refused."""
    return str(int(max(min(value, INT64_MAX), -INT64_MAX)))


def braced(*fields: object) -> str:
    return "{" + ", ".join(str(x).lower() if isinstance(x, bool) else str(x) for x in fields or [0]) + "}"


def array(element: str, items: Iterable[object]) -> str:
    """A compound literal. C has no empty one."""
    return f"(const {element}[]){braced(*listed)}" if (listed := list(items)) else "NULL"


def table(element: str, name: str, rows: Iterable[str]) -> str:
    return (
        "\n    ".join((f"static const {element} {name}[] = {{", *(f"{row}," for row in [*rows] or ["{0}"]))) + "\n};\n"
    )


def function(heading: str, lines: Iterable[str]) -> str:
    return "\n  ".join((f"static {heading} {{", *lines)) + "\n}\n"


class SizeCode:
    """Straight-line C, in which each distinct subexpression is evaluated once. `variables` has the text for each name.

    It stores some sizes among the `values`.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.lines, self.count = ["bool fits = true;", "int64_t checked __attribute__((unused));"], 0
        self._variables, self._names, self._positions = variables, dict[Hashable, str](), dict[str, int]()

    def name(self, size: Size) -> str:
        """A literal, or a variable that the lines so far have set."""
        match size:
            case Const(value):
                return self.name(value)
            case float():
                return f"({size.hex()})" if math.isfinite(size) else f'__builtin_strtod("{size}", NULL)'
            case int():
                return integer(size) if size >= 0 else f"({integer(size)})"
            case Var(name):
                return self._variables[name]
        if size not in self._names:
            kind = "double" if size.dtype.is_float else "int64_t"
            self._names[size] = self.let(_text(size, [*map(self.name, size.operands)]), kind)
        return self._names[size]

    def let(self, text: str, kind: str = "int64_t") -> str:
        if text not in self._names:
            self._names[text] = f"s{len(self.lines) - 2}"
            self.lines.append(f"const {kind} {self._names[text]} = {text};")
        return self._names[text]

    def append(self, name: str) -> int:
        """Stores it as the next of the values."""
        self.lines.append(f"values[{self.count}] = {name};")
        self.count += 1
        return self.count - 1

    def position(self, name: str) -> int:
        if name not in self._positions:
            self._positions[name] = self.append(name)
        return self._positions[name]


def _text(expr: Expr, parts: Sequence[str]) -> str:
    """As `host.evaluate` does it."""
    match expr:
        case Binary("min" | "max" as op):
            return f"{op.upper()}({parts[0]}, {parts[1]})"
        case Binary("/"):
            return f"(double){parts[0]} / {parts[1]}"
        case Binary("//") if expr.dtype.is_float:
            return f"__builtin_floor({parts[0]} / {parts[1]})"
        case Binary("%") if expr.dtype.is_float:
            return "{0} - __builtin_floor({0} / {1}) * {1}".format(*parts)
        case Binary(op) if op in _ON_INTEGERS and not expr.dtype.is_float:
            return f"{_ON_INTEGERS[op]}({parts[0]}, {parts[1]})"
        case Binary("<<"):
            return f"MULTIPLY({parts[0]}, INT64_C(1) << MIN(MAX({parts[1]}, 0), 62))"
        case Binary(">>"):
            return f"(int64_t){parts[0]} >> MIN(MAX({parts[1]}, 0), 63)"
        case Binary(op):
            return f"{parts[0]} {({'and': '&&', 'or': '||'}).get(op, op)} {parts[1]}"
        case Select():
            return "{} ? {} : {}".format(*parts)
        case Cast():
            return parts[0]
        case Call("not"):
            return f"!{parts[0]}"
        case Call("neg"):
            return f"-{parts[0]}"
        case Call("abs"):
            return f"MAX({parts[0]}, -{parts[0]})"
    raise LookupError(expr)
