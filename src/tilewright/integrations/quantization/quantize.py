"""`weights=`: which layers of a module are quantised, and to what."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.errors import ArgumentError
from tilewright.graph.ir import indexing
from tilewright.integrations.quantization.layers import PackedLayer, is_transposed, weight_names
from tilewright.integrations.quantization.rounding import pack
from tilewright.language.core.formats import WeightFormat

KINDS = ("fp8", "int8", "int4")
GROUPS = (128, 64, 32)


def choose_format(kind: str, k: int) -> WeightFormat:
    if kind == "fp8":
        return WeightFormat(kind, fp8_activations=True)
    return WeightFormat(kind, next(size for size in GROUPS if k % size == 0))


@torch.no_grad()
@torch.inference_mode(False)
def quantize(model: nn.Module, weights: str, spared: Iterable[nn.Module] = ()) -> None:
    """Packs the linear layers and the experts, one by one so that each frees its memory.

    The output layer and the routers are too sensitive. They stay as they are, and so do the modules that are `spared`.
    """
    if weights not in KINDS:
        raise ArgumentError(f'weights must be "fp8", "int8", "int4" or None, not {weights!r}')
    packed = {
        x.format.kind for each in model.modules() if isinstance(each, PackedLayer) for x in each.packings.values()
    }
    if others := packed - {weights}:
        raise ArgumentError(
            f"the weights are {min(others)} already", help="leave `weights` out, or load the model again"
        )
    head = getattr(model, "get_output_embeddings", lambda: None)()
    spared = {each for part in filter(None, (head, *spared)) for each in part.modules()}
    spared |= {*_adapters(model), *_routers(model)}
    unfit = {*spared, *_tied(model)}
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if layer not in unfit and not isinstance(layer, PackedLayer)
        if (own := _weights(layer)) and all(x.numel() and x.shape[-1] % GROUPS[-1] == 0 for x in own.values())
    }
    if not layers and not packed:
        raise ArgumentError(f"the model has no linear layer whose input is a multiple of {GROUPS[-1]} wide to quantise")
    for name, layer in layers.items():
        for weight in _weights(layer).values():
            _check_weight(name, weight)
    for number, layer in enumerate(layers.values()):
        try:
            _pack_layer(layer, weights)
        except torch.OutOfMemoryError as error:
            error.add_note(
                f"{number} of {len(layers)} layers are quantised, and the others are as they were, so the model works. "
                "Free some memory or move the model to the CPU; the same call then goes on from here."
            )
            raise
    _warn_if_most_is_left(model, spared)


def _weights(layer: nn.Module) -> dict[str, Tensor]:
    """As (..., N, K)."""
    weights = {name: layer.get_parameter(name).detach() for name in weight_names(layer)}
    return {name: each.mT if is_transposed(layer) else each for name, each in weights.items()}


def _pack_layer(layer: nn.Module, kind: str) -> None:
    weights = _weights(layer)
    packed = {name: pack(each, choose_format(kind, each.shape[-1])) for name, each in weights.items()}
    PackedLayer.convert(layer, packed, next(iter(weights.values())).dtype)


def _check_weight(name: str, weight: Tensor) -> None:
    if (
        type(weight) is not Tensor
        or weight.is_meta
        or weight.dtype not in (torch.float16, torch.bfloat16, torch.float32)
    ):
        raise ArgumentError(f"`{name}` cannot be quantised: its weight is not a plain tensor of 16- or 32-bit floats")
    if not (weight.amin().isfinite() and weight.amax().isfinite()):
        raise ArgumentError(f"`{name}` cannot be quantised: its weight is not finite")


def _warn_if_most_is_left(model: nn.Module, spared: set[nn.Module]) -> None:
    left, done = Counter[str](), 0
    for layer in model.modules():
        if isinstance(layer, PackedLayer):
            done += sum(layer.packed(name).codes.shape[:-1].numel() * each.k for name, each in layer.packings.items())
        elif layer not in spared and not isinstance(layer, nn.Embedding):
            left[type(layer).__name__] += sum(x.numel() for x in layer.parameters(recurse=False) if x.dim() > 1)
    if left.total() > done:
        warnings.warn(
            f"only {done / (done + left.total()):.0%} of {type(model).__name__}'s weights are quantised; most of the "
            f"rest is in {left.most_common(1)[0][0]} layers. `weights=` takes experts and plain linear layers that are "
            f"not tied and whose input is a multiple of {GROUPS[-1]} wide",
            stacklevel=2,
        )


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that peft has added, which are small, and which it trains and saves."""
    for layer in model.modules():
        for name in getattr(type(layer), "adapter_layer_names", ()):
            if isinstance(adapter := getattr(layer, name, None), nn.Module):
                yield from adapter.modules()


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    """The layers that score the experts beside them, and those that gate a shared expert."""
    for block in model.modules():
        if any("down_proj" in weight_names(each) for each in block.children()):
            for name, child in block.named_children():
                if name.endswith(("gate", "router")):
                    yield from child.modules()


def _tied(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that have memory in common with another."""
    stretches: list[tuple[str, int, Any, nn.Module]] = [
        (str(x.device), x.data_ptr(), x.data_ptr() + indexing.span(x.shape, x.stride()) * x.itemsize, layer)
        for layer in model.modules()
        for x in (*layer._parameters.values(), *layer._buffers.values())
        if x is not None and type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_meta
    ]
    reach, furthest = ("", 0), model
    for device, start, end, layer in sorted(stretches, key=lambda each: each[:3]):
        if (device, start) < reach:
            yield from (layer, furthest)
        if (device, end) > reach:
            reach, furthest = (device, end), layer
