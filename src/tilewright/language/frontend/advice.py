"""Turns an exception from a program's body into our error, with the user's line and what they may have meant."""

import inspect
import itertools
import linecache
import re
import sys
from functools import reduce
from types import TracebackType
from typing import Any

from tilewright.errors import ProgramError, Span, TilewrightError
from tilewright.language.core.spelling import counterpart, nearest
from tilewright.language.core.trace import is_ours
from tilewright.language.types.tiles import Tile
from tilewright.language.types.values import Value

_MISTAKES = (TypeError, NameError, AttributeError, LookupError, ArithmeticError, ValueError)
_DOCUMENTED = {"shape", "dtype", "strides", "astype"}  # Attributes of buffers and scalars.
_OUR_KEYWORDS = {"axis": "dim", "stages": "num_stages"}
_OUR_ATTRIBUTES = {"size": "shape", "ndim": "shape", "numel": "shape"}
_EXTREMES = ("max", "min")
_OTHER_LIBRARIES = ("torch", "numpy", "math")
_TRACED = re.compile(r"\b(Value|Element|Variable|Unfrozen|Tile)\b|known only at run time")


def _names_in_t() -> list[str]:
    return dir(sys.modules["tilewright.language"])


def _failed_call(entry: TracebackType) -> tuple[str, Any, Any]:
    """If a call such as `torch.exp(x)` failed there: its dotted name, and what the first and last parts stand for."""
    frame = entry.tb_frame
    line, _, column, _ = next(itertools.islice(frame.f_code.co_positions(), entry.tb_lasti // 2, None))
    source = linecache.getline(frame.f_code.co_filename, line or 0).encode()[column:].decode(errors="replace")
    if not (written := re.match(r"[\w.]+(?=\()", source)):
        return "", None, None
    head, *attributes = written[0].split(".")
    root = frame.f_locals.get(head, frame.f_globals.get(head))
    return written[0], root, reduce(lambda owner, name: getattr(owner, name, None), attributes, root)


def _library_of(thing: Any) -> str:
    module = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
    return str(module).partition(".")[0]


def _two_meanings(name: str) -> str:
    return f"T.{name} for two values, or T.reduce_{name} along an axis"


def _foreign_call(mistake: Exception, entry: TracebackType) -> ProgramError | None:
    written, root, _ = _failed_call(entry)
    if _library_of(root) not in _OTHER_LIBRARIES or not _TRACED.search(str(mistake)):
        return None
    name = written.rpartition(".")[2]
    ours = _two_meanings(name) if name in _EXTREMES else counterpart(name, _names_in_t())
    return ProgramError(
        f"`{written}` runs in Python while the kernel is traced, so it cannot take the kernel's values",
        _span(entry),
        help=f"use {ours or 'the functions of T, on single elements in a T.Parallel loop'}",
    )


def _suggestion(mistake: Exception, entry: TracebackType) -> str:
    frame = entry.tb_frame
    if isinstance(mistake, NameError) and mistake.name:
        if mistake.name in _names_in_t():
            return f"did you mean `T.{mistake.name}`?"
        found = nearest(mistake.name, (*frame.f_locals, *frame.f_globals))
    elif isinstance(mistake, AttributeError) and isinstance(mistake.obj, Tile | Value) and mistake.name:
        is_reduction = isinstance(mistake.obj, Tile) and mistake.name in _EXTREMES
        own = nearest(_OUR_ATTRIBUTES.get(mistake.name, mistake.name), {*dir(mistake.obj)} & _DOCUMENTED)
        found = f".{own}" if own else counterpart("reduce_" * is_reduction + mistake.name, _names_in_t())
    elif isinstance(mistake, TypeError) and (called := _failed_call(entry)[0]) in ("T.max", "T.min"):
        return f"use {_two_meanings(called.removeprefix('T.'))}"
    elif keyword := re.search(r"unexpected keyword argument '(\w+)'", str(mistake)):
        written, _, function = _failed_call(entry)
        if not (inspect.isfunction(function) or inspect.isclass(function)):
            return ""
        parameters = inspect.signature(function).parameters
        if not (found := nearest(_OUR_KEYWORDS.get(keyword[1], keyword[1]), parameters)):
            return f"the parameters of `{written}` are {', '.join(parameters)}"
        found += "="
    else:
        return ""
    return f"did you mean `{found}`?" if found else ""


def _span(entry: TracebackType) -> Span:
    return Span(entry.tb_frame.f_code.co_filename, entry.tb_lineno)


def located(mistake: Exception, fallback: Span) -> Exception:
    """Our error for a mistake that Python or another library noticed. The user's own `raise` is kept."""
    entries, entry = [], mistake.__traceback__
    while entry is not None:
        entries += [] if is_ours(entry.tb_frame) else [entry]
        entry = entry.tb_next
    for entry in entries:
        if foreign := _foreign_call(mistake, entry):
            return foreign.with_traceback(mistake.__traceback__)
    span = _span(entries[-1]) if entries else fallback
    if isinstance(mistake, TilewrightError) or not isinstance(mistake, _MISTAKES) or span.text.startswith("raise "):
        return mistake
    help = _suggestion(mistake, entries[-1]) if entries else ""
    return ProgramError(f"{type(mistake).__name__}: {mistake}", span, help=help).with_traceback(mistake.__traceback__)
