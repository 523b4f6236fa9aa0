"""Making and comparing tensors."""

from tilewright.compiler.tuning.comparison import torch_assert_close
from tilewright.compiler.tuning.supply import TensorSupplyType

__all__ = ["TensorSupplyType", "torch_assert_close"]
