"""TVM's scalar expressions."""

from typing import Any

import tilewright.language as T
from tilewright.integrations.tilelang._unsupported import all_the_rest

from . import expr
from .expr import Var

__all__ = ["Cast", "Max", "Min", "PrimExpr", "Select", "Var", "const", "expr", "reinterpret"]
__getattr__ = all_the_rest(__name__)

reinterpret, Cast, Select, Min, Max, PrimExpr = T.reinterpret, T.Cast, T.if_then_else, T.min, T.max, T.Value


def const(value: Any, dtype: Any = None) -> Any:
    return value if dtype is None else T.cast(value, dtype)
