"""Rotary embeddings whose frequencies follow the length of the text.

Such a module tests its positions in Python and replaces its buffers, which no plan can do. So it runs once before each
call, in PyTorch, and what is traced is only the rest of its `forward`.
"""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_steady: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def rescaled_kinds(module: nn.Module) -> list[str | None]:
    """The types of layer whose frequencies it rescales. None stands for all."""
    kinds = vars(module).get("rope_type", ())
    pairs = kinds.items() if isinstance(kinds, dict) else [(None, kinds)]
    return [layer for layer, kind in pairs if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope")]


class Rescaling:
    """Those of some modules that rescale. After an `update`, they stay as they are for `steady_for` more tokens."""

    def __init__(self, modules: Iterable[Any]) -> None:
        self._modules = [each for each in modules if "rope_type" in vars(each) and rescaled_kinds(each)]
        self.steady_for = math.inf

    def update(self, positions: Tensor | None) -> bool:
        """Says whether a buffer may have been replaced, so that plans must look for it again."""
        if positions is None or not self._modules:
            return False
        reached, self.steady_for = int(positions.max()) + 1, math.inf
        for module in self._modules:
            for kind in rescaled_kinds(module):
                options = {} if kind is None else {"layer_type": kind}
                last = torch.full((*positions.shape[:-1], 1), reached - 1, device=positions.device)
                module.forward(last.float(), last, **options)
                _keep_in_place(module, "inv_freq" if kind is None else f"{kind}_inv_freq")
                self.steady_for = min(self.steady_for, _steady_for(module, kind, reached))
        return True


def _keep_in_place(module: Any, name: str) -> None:
    """New frequencies go where the last were, so that CUDA graphs stay valid."""
    kept, latest = _steady.setdefault(module, {}), getattr(module, name)
    own = kept.get(name)
    if own is None or (own.shape, own.dtype, own.device) != (latest.shape, latest.dtype, latest.device):
        with torch.inference_mode(False):
            own = kept[name] = torch.empty(latest.shape, dtype=latest.dtype, device=latest.device)
    module.register_buffer(name, own.copy_(latest), persistent=False)


def _steady_for(module: Any, kind: str | None, reached: int) -> float:
    parameters = module.config.rope_parameters if kind is None else module.config.rope_parameters[kind]
    if parameters["rope_type"] != "longrope":
        return max(int(module.original_max_seq_len) - reached, 0)
    threshold: int = parameters["original_max_position_embeddings"]
    return threshold - reached if reached <= threshold else math.inf
