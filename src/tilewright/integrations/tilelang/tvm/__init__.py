"""The few names of TVM's that tile programs use."""

import sys

import tilewright.language as T
from tilewright.integrations.tilelang._unsupported import all_the_rest

from . import tirx

__all__ = ["DataType", "tir", "tirx"]
__getattr__ = all_the_rest(__name__)

DataType = T.dtype
tir = sys.modules[f"{__name__}.tir"] = tirx  # Its older name.
sys.modules[f"{__name__}.tir.expr"] = tirx.expr
