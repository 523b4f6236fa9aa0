"""Utilities."""

from tilewright.compiler.tuning.comparison import torch_assert_close
from tilewright.compiler.tuning.supply import TensorSupplyType
from tilewright.integrations.tilelang._unsupported import all_the_rest

from . import tensor

__all__ = ["TensorSupplyType", "tensor", "torch_assert_close"]
__getattr__ = all_the_rest(__name__)
