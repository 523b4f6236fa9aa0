"""Changes to the joint graph that let the partition save less."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tilewright.graph.ops.losses import softmax_statistics
from tilewright.graph.training.aten_graphs import (
    inserted,
    is_of_backward,
    name_of,
    results_of,
    shape_of,
)
from tilewright.torch_private import decomposition_table

aten = torch.ops.aten
_NORMS = (
    aten.native_layer_norm.default,
    aten._fused_rms_norm.default,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
    aten._batch_norm_with_update_functional.default,
    aten.native_batch_norm.default,
)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
# The position of the operand that these read only the shape of.
_SHAPE_ONLY = dict.fromkeys(
    (
        "nll_loss_backward", "nll_loss2d_backward", "max_pool2d_with_indices_backward", "avg_pool2d_backward",
        "max_pool3d_with_indices_backward", "avg_pool3d_backward", "_adaptive_avg_pool2d_backward",
        "adaptive_max_pool2d_backward", "reflection_pad1d_backward", "reflection_pad2d_backward",
    ),
    1,
)  # fmt: skip


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not (x.dim() and x.numel()):
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    row_max, row_sum = softmax_statistics(wide, dim)
    return (wide - row_max - row_sum.log()).to(wide.dtype if half_to_float else x.dtype).contiguous()


def _weight_norm_backward(gradient: Tensor, direction: Tensor, gain: Tensor, norms: Tensor, dim: int) -> Any:
    unit, others = direction / norms, [axis for axis in range(direction.dim()) if axis != dim]
    along = (gradient * unit).sum(others, keepdim=True) if others else gradient * unit
    return ((gradient - unit * along) * (gain / norms)).to(direction.dtype).contiguous(), along.to(gain.dtype)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """These split an operator into its statistics, which are small, and elementwise work, which can be done again."""
    own: Any = {
        aten._log_softmax.default: _log_softmax,
        aten._weight_norm_interface_backward.default: _weight_norm_backward,
    }
    return {**{each: decomposition_table[each] for each in _NORMS}, **own}


def rewrite(graph: fx.Graph, count: int) -> None:
    """The graph's first `count` results are the forward's. The fake mode must be on."""
    _read_results_in_place([each for each in results_of(graph)[:count] if isinstance(each, fx.Node)])
    for node in [node for node in graph.nodes if is_of_backward(node)]:
        name = name_of(node)
        if name == "convolution_backward":
            _split_convolution(node)
        elif name == "native_batch_norm_backward" and node.args[7]:  # In training it ignores the running statistics.
            node.args = (*node.args[:3], None, None, *node.args[5:])
        elif name in _SHAPE_ONLY:
            _forget_elements(node, _SHAPE_ONLY[name])
        if name == "max_pool2d_with_indices_backward":
            _narrow_indices(node)


def _read_results_in_place(results: Sequence[fx.Node]) -> None:
    """A result that is a reshaped tensor, as logits are, stands for that tensor too, so only one of them is saved."""
    for result in (each for each in results if each.target in _RESHAPES):
        base = result.all_input_nodes[0]
        later = [user for user in base.users if user > result and user.op != "output"]
        if later and base.meta["val"].is_contiguous():
            same = inserted(first := result.next, aten.view.default, result, shape_of(base, first))
            for user in later:
                user.replace_input_with(base, same)


def _forget_elements(node: fx.Node, position: int) -> None:
    operand: Any = node.args[position]
    fake = operand.meta["val"]
    is_channels_last = fake.dim() == 4 and fake.is_contiguous(memory_format=torch.channels_last)
    order = torch.channels_last if is_channels_last else torch.contiguous_format
    options = {"dtype": fake.dtype, "device": fake.device, "memory_format": order}
    node.update_arg(position, inserted(node, aten.empty.memory_format, shape_of(operand, node), **options))


def _split_convolution(node: fx.Node) -> None:
    """The image's gradient gets a call of its own, which needs no image, and which the weight's does not hold up."""
    given: Any = node.args
    *operands, (of_image, of_weight, of_bias) = given
    if not of_weight:
        _forget_elements(node, 1)
    elif of_image:
        first = inserted(node, node.target, *operands, [True, False, False])
        _forget_elements(first, 1)
        for user in [user for user in node.users if user.args[1] == 0]:
            user.replace_input_with(node, first)
            first.append(user)
        node.args, node.meta["val"] = (*operands, [False, True, of_bias]), (None, *node.meta["val"][1:])


def _narrow_indices(node: fx.Node) -> None:
    """A pixel's position takes 8 bytes, which is four times the pooled image."""
    image, indices = node.all_input_nodes[1].meta["val"], node.all_input_nodes[-1]
    pixels = image.shape[-2] * image.shape[-1]
    narrow = torch.int16 if isinstance(pixels, int) and pixels < 2**15 else torch.int32
    if narrow is torch.int16 or pixels < 2**31:
        saved = inserted(indices.next, aten._to_copy.default, indices, dtype=narrow)
        saved.meta["partitioner_tag"] = indices.meta.get("partitioner_tag")
        node.replace_input_with(indices, inserted(node, aten._to_copy.default, saved, dtype=torch.int64))
