"""Sizes and guards as straight-line Python, in which each distinct subexpression is evaluated once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from tilewright.executor.executable import Executable, Size, Sizes
from tilewright.ir.expr import Binary, Call, Cast, Const, Expr, Select, Var


class _Code:
    """The body of a function. No name from the model enters it but as a string."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Expr, str] = {}

    def name(self, size: Size) -> str:
        """A literal, or a variable that the lines so far have set."""
        if not isinstance(size, Expr) or isinstance(size, Const):
            value = size.value if isinstance(size, Const) else size
            return f"float('{value}')" if isinstance(value, float) else f"({value!r})"
        if size not in self._names:
            text = _text(size, [*map(self.name, size.operands)])
            self._names[size] = f"v{len(self._names)}"
            self.lines.append(f"{self._names[size]} = {text}")
        return self._names[size]

    def names(self, sizes: Iterable[Size]) -> str:
        return "".join(f"{self.name(size)}, " for size in sizes)

    def function(self, parameter: str, **scope: Any) -> Callable[[Any], Any]:
        exec(compile("\n    ".join((f"def run({parameter}):", *self.lines)), "<sizes>", "exec"), scope)
        run: Callable[[Any], Any] = scope["run"]
        return run


def _text(expr: Expr, parts: Sequence[str]) -> str:
    """The arm of a choice that is not taken is evaluated too, so a division by zero must not raise."""
    match expr:
        case Var(name):
            return f"sizes[{name!r}]"
        case Binary("min" | "max" as op):
            return "{0} if {0} {2} {1} else {1}".format(*parts, "<" if op == "min" else ">")
        case Binary("//" | "%" as op, _, divisor) if not isinstance(divisor, Const):
            return f"{parts[1]} and {parts[0]} {op} {parts[1]}"
        case Binary(op):
            return f"{parts[0]} {op} {parts[1]}"
        case Select():
            return f"{parts[1]} if {parts[0]} else {parts[2]}"
        case Cast():
            return f"int({parts[0]})" if expr.dtype.is_integer else parts[0]
        case Call("neg" | "not" | "abs" as function):
            return f"{'-' if function == 'neg' else function}({parts[0]})"
    raise LookupError(expr)


def evaluator(sizes: Iterable[Size]) -> Callable[[Sizes], list[Any]]:
    """A function from the symbols' values to those of `sizes`."""
    code = _Code()
    code.lines.append(f"return [{code.names(sizes)}]")
    return code.function("sizes")


def shape_reader(executable: Executable) -> Callable[[Sequence[Tensor]], dict[str, int] | None]:
    """A function from inputs to the symbols' values. It gives None if the executable does not serve them."""
    code, inputs = _Code(), executable.inputs
    code.lines.append(f"if len(tensors) != {len(inputs)}: return None")
    for k, view in enumerate(inputs):
        code.lines.append(f"shape{k} = tensors[{k}].shape")
        code.lines.append(f"if len(shape{k}) != {len(view.shape)} or tensors[{k}].dtype != dtypes[{k}]: return None")
    readings = (f"{name!r}: shape{k:d}[{axis:d}]" for name, (k, axis) in executable.symbols.items())
    code.lines.append(f"sizes = {{{', '.join(readings)}}}")
    for guard in executable.guards:
        code.lines.append(f"if not {code.name(guard)}: return None")
    for k, view in enumerate(inputs):
        code.lines.append(f"if shape{k} != ({code.names(view.shape)}): return None")
    code.lines.append("return sizes")
    return code.function("tensors", dtypes=[view.dtype for view in inputs])
