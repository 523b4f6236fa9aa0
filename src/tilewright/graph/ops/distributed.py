"""What the trace of a sharded module holds besides ordinary operators. The collectives stay with torch.distributed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.nodes import ExternCall, Fake, Value
from tilewright.graph.ops.registry import lowers

_COLLECTIVES = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "broadcast")


def _collective(name: str, g: Builder, result: Fake, x: Value, *options: Any) -> Value:
    """It is waited for at once, since its result is then copied into the arena."""

    def run(tensor: Tensor) -> list[Tensor]:
        operators = torch.ops._c10d_functional
        return [operators.wait_tensor(getattr(operators, name)(tensor.contiguous(), *options))]

    output = Value.new(name, result.shape, result.dtype)
    g.graph.nodes.append(ExternCall(name, run, (g.operand(x, "strided"),), (output,), effect="other"))
    return output


for _name in _COLLECTIVES:
    lowers(f"_c10d_functional.{_name}")(partial(_collective, _name))


@lowers("_c10d_functional.wait_tensor")
def wait(g: Builder, result: Fake, x: Value) -> Value:
    return x
