"""Runs a compiler's passes, and on request writes out and verifies the IR after each."""

import hashlib
import os
import re
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from tilewright.errors import ArgumentError, InternalError

DUMP_VARIABLE, VERIFY_VARIABLE = "TILEWRIGHT_DUMP_IR", "TILEWRIGHT_VERIFY_IR"
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_dumping() -> bool:
    return bool(os.environ.get(DUMP_VARIABLE))


class PassRunner:
    """The passes of one compilation. Its dumps share a folder, named for `name`, the first IR and the `options`.

    `text` takes whatever a pass returns, and `verify` only IR of the first one's type.
    """

    def __init__(
        self,
        name: str,
        ir: Any,
        options: object,
        text: Callable[[Any], str],
        verify: Callable[[Any], None] | None = None,
    ) -> None:
        self._text, self._kind, self._numbers = text, type(ir), count()
        self._folder: Path | None = None
        self._verify = verify if os.environ.get(VERIFY_VARIABLE, "").lower() not in ("", "0", "false") else None
        if is_dumping():
            digest = hashlib.sha256(f"{text(ir)}{options!r}".encode(errors="surrogatepass")).hexdigest()
            stem = re.sub(r"\W", "_", name)[:40]
            self._folder = Path(os.environ[DUMP_VARIABLE]).expanduser() / f"{stem}-{digest[:8]}"
        self._after("input", ir)

    def __call__(self, step: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """`step` returns the IR, or a tuple of the IR and side tables."""
        result = step(*args, **kwargs)
        self._after(step.__name__, result[0] if isinstance(result, tuple) else result)
        return result

    def dump(self, file_name: str, content: str) -> None:
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"{next(self._numbers):03}-{file_name}"
            path.write_text(f"{content}\n", encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise ArgumentError(f"{DUMP_VARIABLE} names a folder that cannot be written: {error}") from None

    def _after(self, name: str, ir: Any) -> None:
        if self._folder is not None:
            self.dump(f"{name}.txt", self._text(ir))
        if self._verify is not None and isinstance(ir, self._kind):
            try:
                self._verify(ir)
            except InternalError as error:
                raise InternalError(f"after `{name}`, {error.message}", error.span, note=error.note) from None
