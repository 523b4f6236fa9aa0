"""Hands a transformers model our experts function while it is traced, and leaves its configuration as it is.

transformers looks the function up on each call. Its own all compute the same thing, but by a loop that reads values,
by a general sort, or by copying weights.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from tilewright.graph.frontend.experts import experts_forward
from tilewright.graph.frontend.recorder import Recorder
from tilewright.torch_private import current_dispatch_mode

_PLAIN = (None, "eager", "auto", "batched_mm", "grouped_mm")


class _Lookup:
    """Stands in for `get_interface` of the registry of experts functions. Outside our traces it changes nothing."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original

    def __call__(self, experts_implementation: str | None, default: Callable[..., Any]) -> Any:
        found = self.original(experts_implementation, default)
        if torch.compiler.is_dynamo_compiling() or not isinstance(current_dispatch_mode(), Recorder):
            return found
        is_plain = experts_implementation in _PLAIN and getattr(found, "__module__", "").startswith("transformers.")
        return experts_forward if is_plain else found


def install_experts_lookup() -> None:
    registry = getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", None)
    if registry is not None and not isinstance(registry.get_interface, _Lookup):
        registry.get_interface = _Lookup(registry.get_interface)
