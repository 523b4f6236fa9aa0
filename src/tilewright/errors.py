"""The errors and remarks that Tilewright gives, and the source positions that they point at."""

import linecache
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True, slots=True)
class Span:
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


@dataclass(frozen=True)
class Remark:
    """A fast path that was missed, or a choice that the author may not expect, and the reason."""

    message: str
    span: Span | None = None


class TilewrightError(Exception):
    """Base of every error that Tilewright raises."""

    def __init__(self, message: str, span: Span | None = None, *, note: str = "", help: str = "") -> None:
        super().__init__(message)
        self.message, self.span, self.note, self.help = message, span, note, help

    def __str__(self) -> str:
        lines = [self.message]
        if self.span is not None:
            lines.append(f"  --> {self.span}")
            if self.span.text:
                lines.append(f"{self.span.line} | {self.span.text}")
        lines += [f"{label}: {text}" for label, text in (("note", self.note), ("help", self.help)) if text]
        return "\n".join(lines)


class ProgramError(TilewrightError):
    """The tile program is invalid, or uses a construct that is not supported."""


class ArgumentError(TilewrightError):
    """A call's arguments or options do not fit."""


class ResourceError(TilewrightError):
    """The kernel needs more than the chip has."""


class ToolchainError(TilewrightError):
    """A compiler, the driver or the GPU is missing, or failed."""


class KernelFault(TilewrightError):
    """A running kernel broke a rule: a failed assertion, or a check of the simulator."""


class InternalError(TilewrightError):
    """The compiler broke one of its own invariants. This is a bug in Tilewright."""


@cache
def also(ours: type[TilewrightError], builtin: type[Exception]) -> type[TilewrightError]:
    """Our error, where TileLang's programs expect to catch one of Python's."""
    return type(ours.__name__, (ours, builtin), {"__module__": __name__})
