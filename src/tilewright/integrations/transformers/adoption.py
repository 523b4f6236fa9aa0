"""Takes over the layers of a model that transformers' own quantiser has loaded, with the format's library.

Each layer stays the same object, with its hooks, but becomes a packed one.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tilewright.errors import ArgumentError
from tilewright.integrations.quantization.layers import PackedLayer, PackedLinear
from tilewright.integrations.quantization.schemes import schemes_of
from tilewright.integrations.transformers.checkpoints import PendingLayer, finish, load
from tilewright.integrations.transformers.quantized_weights import by_layer, find_weights

AGREEMENT = 0.03  # A library's kernel may round to bfloat16. Another rounding of the same weight is off by 0.1.


def adopt(model: Any) -> None:
    """If that cannot be done, it warns, and the model goes on with the layers that it has."""
    published = model.hf_quantizer.quantization_config.to_dict()
    live = {name.replace(".base_layer", ""): each for name, each in model.named_modules()}  # peft wraps layers.
    try:
        schemes_of(published)
        if any(each.is_meta for each in (*model.parameters(), *model.buffers())):
            raise ArgumentError("it is offloaded")
        is_rearranged = published["quant_method"] not in ("fp8", "compressed-tensors")
        layers = _from_files(model, live) if is_rearranged else _from_memory(model, live, published)
        for name, packed in layers:
            kept = {key: x for key, x in vars(live[name]).items() if "hook" in key or key == "training"}
            live[name].__class__, live[name].__dict__ = type(packed), vars(packed) | kept
    except ArgumentError as error:
        warnings.warn(
            f"{type(model).__name__}'s quantised layers run in PyTorch, because {error.message}; "
            "`tw.from_pretrained` loads fp8, compressed-tensors, GPTQ, AWQ and MXFP4 for Tilewright's kernels",
            stacklevel=5,
        )
        return
    if hook := vars(model).pop("ct_decompress_hook", None):
        hook.remove()
    finish(model)


def _from_memory(model: Any, live: dict[str, nn.Module], published: dict[str, Any]) -> Iterator[tuple[str, nn.Module]]:
    """These layers hold the checkpoint's tensors as they are. They are read one by one, so each frees its memory."""
    with torch.device("meta"):
        plain = type(model)(model.config).to(model.config.dtype or model.dtype)
    tensors = {key.replace(".base_layer", ""): each for key, each in model.state_dict().items()}
    try:
        found = by_layer(plain, find_weights(plain, tensors, schemes_of(published)))
    except ArgumentError:
        raise ArgumentError("its library has unpacked or rearranged its weights") from None
    del tensors
    while found:
        name, weights = found.popitem()
        layer = PendingLayer.of(plain.get_submodule(name), weights)
        packed = layer.read(next(live[name].parameters()).device)
        layer.module._parameters = {x: getattr(live[name], x) for x in layer.module._parameters if x not in packed}
        layer.fill(packed)
        yield name, layer.module


@torch.no_grad()
def _from_files(model: Any, live: dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each kernel of these libraries rearranges the weights in a way of its own. So the checkpoint is read again, and
    no layer is replaced unless all are seen to compute what they do now."""
    options = {"revision": getattr(model.config, "_commit_hash", None) or "main", "local_files_only": True}
    try:
        again = load(type(model), model.name_or_path, options | {"dtype": model.dtype})
    except (OSError, ValueError):
        raise ArgumentError("its library has rearranged its weights, and its checkpoint is not at hand") from None
    layers = {name: each for name, each in again.named_modules() if isinstance(each, PackedLayer)}
    devices, generator = {}, torch.Generator().manual_seed(0)
    for name, layer in layers.items():
        if not isinstance(layer, PackedLinear) or name not in live:
            raise ArgumentError(f"its library has rearranged `{name}`")
        devices[name] = next(iter((*live[name].buffers(), *live[name].parameters()))).device
        x = torch.randn(2, layer.packings["weight"].k, generator=generator, device="cpu").to(devices[name], model.dtype)
        theirs, ours = live[name].forward(x).float(), layer.to(x.device)(x).float()
        layer.cpu()
        if not (theirs - ours).norm() <= AGREEMENT * theirs.norm():
            raise ArgumentError(f"`{name}` differs from the checkpoint")
    for name, layer in layers.items():
        yield name, layer.to(devices[name])
