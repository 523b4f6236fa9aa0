"""Plans and kernels as bytes for the disk cache.

A pickle names a function and does not hold it. So it means the same in another process only if the cache's key covers
that function's code, as it does ours and PyTorch's.
"""

import io
import pickle
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from tilewright.ir.pass_runner import is_dumping
from tilewright.ir.pickling import Pickler
from tilewright.ir.size import SymbolicSize
from tilewright.runtime.cache import is_cache_enabled

_KEYED = frozenset(("tilewright", "torch", "builtins", "collections", "copyreg", "functools", "operator", "_operator"))
_BITS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}


def is_storing() -> bool:
    """A hit would run no pass, so there would be nothing to dump."""
    return is_cache_enabled() and not is_dumping()


def is_keyed(code: object) -> bool:
    """Whether a function, a class or an object is of a package that every key stands for."""
    if isinstance(code, partial):
        return all(is_keyed(each) for each in (code.func, *code.args, *code.keywords.values()) if callable(each))
    named = getattr(code, "__module__", None) or type(code).__module__
    # `functools.wraps` copies `__module__`, but not the globals.
    home = code.__globals__.get("__name__", "") if isinstance(code, FunctionType) else named
    return named.partition(".")[0] in _KEYED and home.partition(".")[0] in _KEYED


class _KeyedOnly(Pickler):
    def reducer_override(self, part: Any) -> Any:
        if not is_keyed(part) or isinstance(part, SymbolicSize):
            raise pickle.PicklingError(type(part))
        if isinstance(part, Tensor) and (bits := _BITS.get(part.itemsize, part.dtype)) != part.dtype:
            return Tensor.view, (part.view(bits), part.dtype)  # PyTorch cannot unpickle float8 or uint16.
        return super().reducer_override(part)


def stored(value: object) -> bytes | None:
    """None if it cannot be stored."""
    try:
        _KeyedOnly(stream := io.BytesIO()).dump(value)
    except (pickle.PickleError, AttributeError, TypeError, RecursionError):
        return None
    return stream.getvalue()
