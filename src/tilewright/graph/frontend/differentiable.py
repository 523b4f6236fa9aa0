"""Puts our differentiable operators into a graph of PyTorch's functions, before autograd takes those apart."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from tilewright.graph.ops.attention_operators import scaled_dot_product_attention
from tilewright.graph.ops.resizing_backward import interpolate
from tilewright.torch_private import FakeTensor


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
    F.interpolate: interpolate,
    F.multi_head_attention_forward: multi_head_attention_forward,
}


def _before_repeating(node: Any) -> fx.Node | None:
    """The (batch, heads, 1, length, width) tensor that `node` is expanded and reshaped from, as by `repeat_kv`."""
    if node.op != "call_method" or node.target != "reshape" or (expanded := node.args[0]).target != "expand":
        return None
    given, spread, found = (each.meta.get("example_value") for each in (expanded.args[0], expanded, node))
    if not all(type(each) is FakeTensor and each._version == 0 for each in (given, spread, found)) or given.dim() != 5:
        return None
    batch, heads, copies, *rest = spread.shape
    is_repeated = given.shape == (batch, heads, 1, *rest) and found.shape == (batch, heads * copies, *rest)
    return expanded.args[0] if is_repeated else None


def _group_heads(call: fx.Node) -> None:
    """Passes repeated keys and values as grouped heads, so that the backward kernel adds up their gradients."""
    if not 3 <= len(call.args) <= 7 or not all(isinstance(each, fx.Node) for each in call.args[:3]):
        return
    sources = list(filter(None, map(_before_repeating, call.args[1:3])))
    if len(sources) < 2:
        return
    query, key, value = (each.meta["example_value"] for each in call.args[:3])  # type: ignore[union-attr]
    if query.dim() == 4 and query.shape[1] == key.shape[1] == value.shape[1]:
        with call.graph.inserting_before(call):
            for position, source in enumerate(sources, 1):
                call.update_arg(position, call.graph.call_method("squeeze", (source, 2)))
        call.update_kwarg("enable_gqa", True)


def substitute(module: fx.GraphModule) -> None:
    """In place, and in the subgraphs too, such as those of activation checkpointing."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.nodes:
                if node.op == "call_function" and node.target in _STAND_INS:
                    node.target = _STAND_INS[node.target]
                    if node.target is scaled_dot_product_attention:
                        _group_heads(node)
            each.recompile()
