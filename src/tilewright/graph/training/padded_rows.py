"""Gradients of logits that pass from one graph to another, as they do after a graph break before the loss.

A vocabulary may be odd, and TMA needs rows that start at multiples of 16 bytes. So a loss returns such a gradient with
padded rows. AOTAutograd would copy it to make it contiguous, and is therefore handed a stand-in.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.compiler.torch_op import opaque
from tilewright.errors import InternalError
from tilewright.graph.frontend.layouts import padded_strides

SHORTEST_ROW = 1024
_REAL = "_tilewright_padded"


def gains_from_padding(shape: Sequence[Any], dtype: torch.dtype) -> bool:
    length = shape[-1] if len(shape) > 1 else 0
    return isinstance(length, int) and length >= SHORTEST_ROW and dtype.itemsize == 2 and length % 8 != 0


def is_padded(tensor: Tensor) -> bool:
    return gains_from_padding(tensor.shape, tensor.dtype) and tensor.stride() == padded_strides(tensor.shape)


def real_gradient(given: Any) -> Any:
    """The tensor that `given` stands in for, if any."""
    return vars(given).pop(_REAL, given) if isinstance(given, Tensor) else given


def pass_padded_gradients(node: Any) -> None:
    """For AOTAutograd's node of a graph whose backward asks for each `real_gradient`."""
    pending: list[dict[str, Any]] = []  # The attributes of each stand-in, which must not itself be kept alive.

    def stand_in(gradient: Tensor | None) -> Tensor | None:
        if type(gradient) is not Tensor or not is_padded(gradient) or torch.is_grad_enabled():
            return gradient
        found = gradient.as_strided((gradient.numel(),), (1,)).view(gradient.shape)
        pending.append(vars(found))
        pending[-1][_REAL] = gradient
        return found

    def check(*_: object) -> None:
        is_missed = any(_REAL in each for each in pending)
        pending.clear()
        if is_missed:
            raise InternalError("a backward was given a copy of a padded gradient; this is a bug in Tilewright")

    node.register_prehook(opaque(lambda gradients: tuple(map(stand_in, gradients))))
    node.register_hook(opaque(check))
