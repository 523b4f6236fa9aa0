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
            return f"({size.value if isinstance(size, Const) else size!r})"
        if size not in self._names:
            text = _text(size, [*map(self.name, size.operands)])
            self._names[size] = f"v{len(self._names)}"
            self.lines.append(f"{self._names[size]} = {text}")
        return self._names[size]

    def names(self, sizes: Iterable[Size]) -> str:
        return "".join(f"{self.name(size)}, " for size in sizes)

    def function(self, parameter: str, **scope: object) -> Any:
        exec(compile("\n    ".join((f"def run({parameter}):", *self.lines)), "<sizes>", "exec"), scope)
        return scope["run"]


def _text(expr: Expr, parts: Sequence[str]) -> str:
    """The arm of a choice that is not taken is evaluated too, so a division by zero must not raise."""
    match expr, *parts:
        case (Var(name),):
            return f"sizes[{name!r}]"
        case Binary("min" | "max" as op), a, b:
            return f"{a} if {a} {'<' if op == 'min' else '>'} {b} else {b}"
        case Binary("//" | "%" as op, _, divisor), a, b if not isinstance(divisor, Const):
            return f"{b} and {a} {op} {b}"
        case Binary(op), a, b:
            return f"{a} {op} {b}"
        case Select(), condition, then, otherwise:
            return f"{then} if {condition} else {otherwise}"
        case Cast(), value:
            return f"int({value})" if expr.dtype.is_integer else value
        case Call("neg" | "not" | "abs" as function), value:
            return f"{'-' if function == 'neg' else function}({value})"
    raise LookupError(expr)


def evaluator(sizes: Iterable[Size]) -> Callable[[Sizes], list[Any]]:
    """A function from the symbols' values to those of `sizes`."""
    code = _Code()
    code.lines.append(f"return [{code.names(sizes)}]")
    function: Callable[[Sizes], list[Any]] = code.function("sizes")
    return function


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
    function: Callable[[Sequence[Tensor]], dict[str, int] | None]
    function = code.function("tensors", dtypes=[view.dtype for view in inputs])
    return function
