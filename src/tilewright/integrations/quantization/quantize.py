"""`weights=`: which layers of a module are quantised, and to what."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from tilewright.errors import ArgumentError
from tilewright.graph.ir import indexing
from tilewright.integrations.quantization.layers import PackedLayer, is_transposed, weight_names
from tilewright.integrations.quantization.rounding import pack
from tilewright.integrations.quantization.schemes import FLOATS
from tilewright.language.core.formats import WeightFormat

KINDS = ("fp8", "int8", "int4")
GROUPS, GROUPS_ACROSS = (128, 64, 32), 32
Probe: TypeAlias = Callable[[Collection[nn.Module]], Mapping[nn.Module, Tensor]]


def choose_format(kind: str, k: int, width: int) -> WeightFormat:
    """For a layer of `k` inputs, in a model most of whose layers have `width`.

    A narrow model loses more to int4, and its step waits less for its weights. So it gets smaller groups.
    """
    if kind == "fp8":
        return WeightFormat(kind, fp8_activations=True)
    largest = max(width // GROUPS_ACROSS, GROUPS[-1]) if kind == "int4" else GROUPS[0]
    return WeightFormat(kind, next(size for size in GROUPS if k % size == 0 and size <= largest))


@torch.inference_mode(False)
@torch.no_grad()
def quantize(model: nn.Module, weights: str, spared: Iterable[nn.Module] = (), probe: Probe | None = None) -> None:
    """Packs the linear layers and the experts, one by one so that each frees its memory.

    The output layer and the routers are too sensitive. They stay as they are, and so do the modules that are `spared`.
    `probe` may tell the mean square of each input of some layers, so that int4 spares the columns of large ones.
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
        raise ArgumentError(f"the model has no plain `nn.Linear` to quantise whose input is a multiple of {GROUPS[-1]}")
    for name, layer in layers.items():
        _check_weights(name, layer)
    widths = Counter(x.k for each in model.modules() if isinstance(each, PackedLayer) for x in each.packings.values())
    widths.update(x.shape[-1] for layer in layers.values() for x in _weights(layer).values())
    inputs = probe(layers.values()) if probe and layers and weights == "int4" else {}
    for number, layer in enumerate(layers.values()):
        try:
            _pack_layer(layer, weights, max(widths, key=lambda k: (widths[k], k)), inputs.get(layer))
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


def _importance(mean_squares: Tensor | None) -> Tensor | None:
    """An input that the probe found small may not be so in real text."""
    if mean_squares is None or not (mean_squares.isfinite().all() and mean_squares.any()):
        return None
    shares = mean_squares / mean_squares.amax()
    return shares + (0.1 * shares.median()).clamp(min=1e-8)


def _pack_layer(layer: nn.Module, kind: str, width: int, mean_squares: Tensor | None) -> None:
    weights, packed = _weights(layer), {}
    for name, weight in weights.items():
        k, is_first = weight.shape[-1], name != "down_proj"  # The layer's input is not that of its second GEMM.
        packed[name] = pack(weight, choose_format(kind, k, width), _importance(mean_squares) if is_first else None)
    PackedLayer.convert(layer, packed, next(iter(weights.values())).dtype)


def _check_weights(name: str, layer: nn.Module) -> None:
    for weight in _weights(layer).values():
        if type(weight) is not Tensor or weight.is_meta or weight.dtype not in FLOATS:
            raise ArgumentError(f"`{name}` cannot be quantised: its weight is no plain tensor of 16- or 32-bit floats")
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
