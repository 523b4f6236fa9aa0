"""Stand-ins for the code of vision-language models that reads sizes from tensors, where a mask does as well."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tilewright.errors import ProgramError


def deepstack(module: nn.Module, hidden_states: Tensor, visual_pos_masks: Tensor, visual_embeds: Tensor) -> Tensor:
    """Adds a row of `visual_embeds` to each token that is part of an image."""
    rows = (visual_pos_masks.flatten().cumsum(0) - 1).clamp(min=0).view_as(visual_pos_masks)
    added = hidden_states + visual_embeds.to(hidden_states.dtype)[rows]
    return torch.where(visual_pos_masks[..., None], added, hidden_states)


class _OneSequence:
    """Passes for `cu_seqlens` in `(cu_seqlens[1:] - cu_seqlens[:-1]).tolist()`, and in nothing else."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __getitem__(self, _: slice) -> "_OneSequence":
        return self

    def __sub__(self, _: "_OneSequence") -> "_OneSequence":
        return self

    def tolist(self) -> list[int]:
        return [self._length]


class _Masking(TorchFunctionMode):
    def __init__(self, mask: Tensor) -> None:
        self.mask, self.count = mask, 0

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3 and kwargs.get("attn_mask") is None:
            kwargs, self.count = kwargs | {"attn_mask": self.mask}, self.count + 1
        return func(*args, **kwargs)


def attends_by_image(forward: Any) -> bool:
    """Whether it splits its tokens by `cu_seqlens`, and calls attention once for each image or window."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or not {"hidden_states", "cu_seqlens"} <= set(code.co_varnames[: code.co_argcount]):
        return False
    return any("tolist" in each.co_names for each in (code, *filter(inspect.iscode, code.co_consts)))


def with_one_attention(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Attends once, under a block-diagonal mask. The kernel skips the blocks that it hides."""
    signature = inspect.signature(forward)

    def masked(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        starts, length = bound.arguments["cu_seqlens"], bound.arguments["hidden_states"].shape[-2]
        tokens = torch.arange(length, dtype=starts.dtype, device=starts.device)
        segments = torch.searchsorted(starts, tokens, right=True, out_int32=True)
        bound.arguments["cu_seqlens"] = _OneSequence(length)
        with _Masking(segments[:, None] == segments) as masking:
            found = forward(*bound.args, **bound.kwargs)
        if masking.count != 1:
            raise ProgramError("it attends to each image apart, and not by `sdpa`")
        return found

    return masked
