"""Puts our differentiable operators into a graph of PyTorch's functions, before autograd takes those apart."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from tilewright.graph.ops.attention_operators import scaled_dot_product_attention


@cache
def _multi_head_attention() -> Callable[..., Any]:
    """A twin of PyTorch's function, whose code finds our attention among its globals."""
    original, names = (
        F.multi_head_attention_forward,
        {**vars(F), "scaled_dot_product_attention": scaled_dot_product_attention},
    )
    twin = names[original.__name__] = FunctionType(original.__code__, names, argdefs=original.__defaults__)
    return twin


def multi_head_attention_forward(*args: Any, **kwargs: Any) -> Any:
    """Dynamo records the whole of `nn.MultiheadAttention` as one call."""
    return _multi_head_attention()(*args, **kwargs)


_STAND_INS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention: scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default: scaled_dot_product_attention,
    F.multi_head_attention_forward: multi_head_attention_forward,
}


def substitute(module: fx.GraphModule) -> None:
    """In place, and in the subgraphs too, such as those of activation checkpointing."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.nodes:
                if node.op == "call_function" and node.target in _STAND_INS:
                    node.target = _STAND_INS[node.target]
            each.recompile()
