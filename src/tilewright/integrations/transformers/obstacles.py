"""The states of a model in which its calls with a cache are left to PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.torch_private import global_forward_hooks, global_forward_pre_hooks


def _is_users(hook: object) -> bool:
    """A hook would see padded chunks, and steps that nobody asked for. Those that shard a module do not mind."""
    return not str(getattr(hook, "__module__", "")).startswith(("torch.distributed.", "transformers."))


def _has_own_attention(config: Any) -> bool:
    """Only a mask hides the unused part of the cache, and transformers' own functions are known to take one."""
    name = config._attn_implementation
    functions = ALL_ATTENTION_FUNCTIONS.get(name), ALL_MASK_ATTENTION_FUNCTIONS.get(name)
    modules = (getattr(each, "__module__", "transformers.") for each in functions if each is not None)
    return name in ("sdpa", "eager") and all(str(each).startswith("transformers.") for each in modules)


def obstacle_in(model: Any, modules: Sequence[Any]) -> str:
    """Why no call with a cache can be compiled, if so."""
    if model.training:
        return "it is in training mode; call `.eval()` on it"
    devices = {each.device for module in modules for each in module._parameters.values() if each is not None}
    if getattr(model, "hf_quantizer", None) or len(devices) != 1 or model.device.type not in ("cpu", "cuda"):
        return "it is quantised by another library, or is not on one GPU or on the CPU"
    hooks = [x for each in modules[1:] for x in (each._forward_hooks, each._forward_pre_hooks) if x]
    if global_forward_hooks or global_forward_pre_hooks or any(_is_users(x) for each in hooks for x in each.values()):
        return "a submodule has a forward hook"
    if not _has_own_attention(config := getattr(model.get_decoder(), "config", model.config)):
        return f"its attention function, {config._attn_implementation!r}, is not transformers' sdpa or eager"
    return "autocast is on" if torch.is_autocast_enabled(model.device.type) else ""
