"""A function's text, and the names that its annotations may use."""

import __future__

import ast
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from tilewright.errors import ProgramError, Span
from tilewright.ir.dtypes import NAMES


def span_of(code: CodeType) -> Span:
    return Span(code.co_filename, code.co_firstlineno)


def parse(function: FunctionType) -> ast.FunctionDef:
    """The syntax tree of a function, with the line numbers of its file."""
    code = function.__code__
    try:
        file, before = inspect.findsource(function)  # Given only the code, it would search every module for the file.
        lines = inspect.getblock(file[before:])
        is_indented = lines[0][:1].isspace()
        module = ast.parse("\n" * (before - is_indented) + "if 1:\n" * is_indented + "".join(lines))
    except (OSError, SyntaxError) as error:
        help = "define it in a file or a notebook cell, not in a string or at a bare prompt"
        raise ProgramError(f"the source of `{code.co_name}` cannot be read", span_of(code), help=help) from error
    node = next(each for each in ast.walk(module) if not isinstance(each, ast.Module | ast.If | ast.Constant))
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        note = "it must be written with `def`, in a file that has not changed since it was imported"
        raise ProgramError(f"the source of `{code.co_name}` is not where Python says", span_of(code), note=note)
    return node


@lru_cache(maxsize=1024)
def _compiled(text: str) -> CodeType:
    return compile(text.strip(), __file__, "eval")  # Our file's name, so that an error points at the user's line.


class Namespace:
    """The names that are visible where a function is defined.

    A name that only annotations mention is in no closure, so it is taken from the enclosing calls that still run.
    """

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.enclosing: dict[str, Any] = {}
        inner = function.__code__
        is_postponed = inner.co_flags & __future__.annotations.compiler_flag
        has_text = is_postponed or any(type(each) is str for each in function.__annotations__.values())
        frame: FrameType | None = sys._getframe(1) if has_text else None
        while frame is not None and "." in inner.co_qualname:
            if any(each is inner for each in frame.f_code.co_consts):
                self.enclosing = {**frame.f_locals, **self.enclosing}
                inner = frame.f_code
            frame = frame.f_back

    def evaluate(self, annotation: Any, local: Mapping[str, Any]) -> Any:
        """The value of an annotation, which may be text. The name of a dtype stands for itself."""
        if type(annotation) is not str or (annotation in NAMES and annotation != "bool"):
            return annotation
        names = {**self.function.__globals__, **self.enclosing}
        for name, cell in zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is still empty.
                names[name] = cell.cell_contents
        value = eval(_compiled(annotation), {**names, **local})
        is_quoted = annotation[:1] in "'\""
        return self.evaluate(value, local) if is_quoted else value
