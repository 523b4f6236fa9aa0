"""What the trace of a sharded module holds besides ordinary operators. The collectives stay with torch.distributed."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Foreign, Value
from tilewright.graph.operators.attention import scaled_dot_product_attention
from tilewright.graph.operators.registry import lowers

_COLLECTIVES = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "broadcast")


def _collective(name: str, g: Builder, result: Tensor, x: Value, *options: Any) -> Value:
    """It is waited for at once, since its result is then copied into the arena."""

    def run(tensor: Tensor) -> list[Tensor]:
        operators = torch.ops._c10d_functional
        return [operators.wait_tensor(getattr(operators, name)(tensor.contiguous(), *options))]

    output = Value.new(name, result.shape, result.dtype)
    g.graph.nodes.append(Foreign(name, run, (g.operand(x, "strided"),), (output,), effect="other"))
    return output


for _name in _COLLECTIVES:
    lowers(f"_c10d_functional.{_name}")(partial(_collective, _name))


@lowers("_c10d_functional.wait_tensor")
def wait(g: Builder, result: Tensor, x: Value) -> Value:
    return x


@torch.library.custom_op("tilewright::whole_attention", mutates_args=())
def whole_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    options = attn_mask, dropout_p, is_causal
    return F.scaled_dot_product_attention(query, key, value, *options, scale=scale, enable_gqa=enable_gqa)


@whole_attention.register_fake
def _result(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


lowers("tilewright.whole_attention")(scaled_dot_product_attention)
