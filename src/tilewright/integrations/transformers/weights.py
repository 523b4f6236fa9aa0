"""What `accelerate` does about the weights of transformers' models: it takes over packed ones, and packs others."""

import logging
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tilewright.integrations.quantization.layers import share_orders
from tilewright.integrations.quantization.quantize import quantize
from tilewright.integrations.transformers.adoption import adopt
from tilewright.integrations.transformers.saving import save_packed

log = logging.getLogger("tilewright")
PROBE_SHAPE = (2, 64)


def settle_weights(module: nn.Module, weights: str | None) -> None:
    models = [each for each in module.modules() if isinstance(each, PreTrainedModel)]
    for model in models:
        if getattr(model, "hf_quantizer", None):
            adopt(model)
    share_orders(module)
    if weights is not None:
        heads = [head for model in models for head in _task_heads(model)]
        quantize(module, weights, heads, probe=partial(mean_square_inputs, models[0]) if models else None)
        save_packed(module)


def _task_heads(model: Any) -> list[nn.Module]:
    """A classifier's output layer, which adapters train whole. A packed one would have no parameter to train."""
    has_own_head = model.base_model is not model and model.get_output_embeddings() is None
    others = (each for each in model.children() if each is not model.base_model and has_own_head)
    return [each for each in others if not any(isinstance(x, PreTrainedModel) for x in each.modules())]


def mean_square_inputs(model: Any, layers: Collection[nn.Module]) -> dict[nn.Module, Tensor]:
    """Of each input of those layers, while the model reads random tokens.

    A language model has a few channels that are far larger than the others, whatever the text. So no data is needed
    to find them. Layers that text alone does not reach are left out.
    """
    found: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, args: tuple[Any, ...]) -> None:
        if args:
            found[layer] = args[0].flatten(0, -2).float().square().mean(0) + found.get(layer, 0)

    with ExitStack() as undo:
        for each in model.modules():
            undo.callback(setattr, each, "training", each.training)
            each.training = False
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(note))
        try:
            table = model.get_input_embeddings().weight
            tokens = torch.randint(len(table), PROBE_SHAPE, generator=torch.Generator().manual_seed(0), device="cpu")
            names = ("input_ids", "decoder_input_ids")[: 1 + model.config.is_encoder_decoder]
            type(model).forward(model, **dict.fromkeys(names, tokens.to(table.device)), use_cache=False)
        except Exception as error:  # It takes no tokens, say. The weights are then rounded by their own values.
            log.info("%s cannot be probed with tokens: %r", type(model).__name__, error)
    return found
