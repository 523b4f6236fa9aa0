"""Puts our differentiable operators into a graph of PyTorch's functions, before autograd takes those apart."""

import torch.nn.functional as F
from torch import fx

from tilewright.graph.ops.attention_operators import scaled_dot_product_attention


def substitute(module: fx.GraphModule) -> None:
    """In place, and in the subgraphs too, such as those of activation checkpointing."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
                node.target = scaled_dot_product_attention
            each.recompile()
