"""Stops a trace whose attention would be masked where that of the real call is not.

For a text with no padding, transformers builds no causal mask and leaves that to the `is_causal` of each attention
module. A trace cannot look at the padding, so it always gets the mask. The two differ if `is_causal` has been turned
off, as it is to make an encoder of a decoder.
"""

import sys
from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tilewright.graph.frontend.recorder import ON_VALUES, Recorder
from tilewright.torch_private import current_dispatch_mode

_implied: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # Traced masks that a real call may not build.


def _makers(rule: Any) -> set[str]:
    """The names of the functions that put a mask's rule together, out of closures."""
    if isinstance(rule, tuple):
        return set().union(*map(_makers, rule))
    if not isinstance(rule, FunctionType):
        return set()
    return {rule.__qualname__.partition(".")[0]} | _makers(tuple(x.cell_contents for x in rule.__closure__ or ()))


def _note_mask(recorder: Recorder, mask: Tensor | None, *args: Any, **options: Any) -> None:
    """A trace also takes any text for packed sequences. Another overlay than theirs always needs its mask."""
    makers = set() if options.get("use_vmap") else _makers(options.get("mask_function"))
    is_only_packed = {"causal_mask_function", "packed_sequence_mask_function"} <= makers and "or_masks" not in makers
    if mask is not None and (is_only_packed or options.get("allow_is_causal_skip", True)):
        _implied[id(mask)] = mask


def _check_attention(recorder: Recorder, result: Any, *args: Any, **options: Any) -> None:
    given = dict(zip(("module", "query", "key", "value", "attention_mask"), args, strict=False)) | options
    # A causal module may pass False just because it has a mask.
    is_causal = getattr(given["module"], "is_causal", True) or given.get("is_causal")
    if id(given["attention_mask"]) in _implied and not is_causal and given["query"].shape[2] > 1:
        recorder.watch.stop(f"its attention is causal only if the text is padded or packed, {ON_VALUES}")


class _Observed:
    """A function of transformers. In our traces, `observer` is given its result and its arguments."""

    def __init__(self, function: Callable[..., Any], observer: Callable[..., None]) -> None:
        update_wrapper(self, function)
        self._function, self._observer = function, observer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._function(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and isinstance(mode := current_dispatch_mode(), Recorder):
            self._observer(mode, result, *args, **kwargs)
        return result


def observe_implied_masks() -> None:
    for module, name, observer in (
        ("transformers.masking_utils", "ALL_MASK_ATTENTION_FUNCTIONS", _note_mask),
        ("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS", _check_attention),
    ):
        registry: Any = getattr(sys.modules.get(module), name, None)
        function = registry and registry["sdpa"]
        if isinstance(function, FunctionType) and function.__module__.startswith("transformers."):
            registry.register("sdpa", _Observed(function, observer))
