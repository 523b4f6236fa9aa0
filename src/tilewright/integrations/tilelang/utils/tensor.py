"""Making and comparing tensors."""

from collections.abc import Callable

import torch

from tilewright.compiler.kernel import KernelParam
from tilewright.compiler.targets import Target
from tilewright.compiler.tuning.comparison import torch_assert_close
from tilewright.compiler.tuning.supply import TensorSupplyType, random_tensor
from tilewright.errors import ArgumentError, also

__all__ = ["TensorSupplyType", "get_tensor_supply", "torch_assert_close"]


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Integer,
) -> Callable[[KernelParam], torch.Tensor]:
    """A function that draws a tensor for one of `kernel.params`, as the profiler does."""

    def supply(param: KernelParam) -> torch.Tensor:
        shape = [extent for extent in param.shape if isinstance(extent, int)]
        if len(shape) < len(param.shape):
            raise also(ArgumentError, ValueError)(f"`{param.name}` has a shape that is only known at run time")
        device = "cuda" if Target.parse("auto").resolve().kind == "cuda" else "cpu"
        return random_tensor(shape, param.dtype, supply_type, device)

    return supply
