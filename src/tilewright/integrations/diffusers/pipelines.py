"""`accelerate` for diffusers: each network of a pipeline gets an engine, and all of them share one arena."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from tilewright.errors import ArgumentError
from tilewright.integrations.accelerate import hooks
from tilewright.integrations.accelerate.drop_in import require_module
from tilewright.integrations.accelerate.patching import install_innermost
from tilewright.integrations.diffusers.engine import Shared
from tilewright.integrations.diffusers.forward import NetworkForward
from tilewright.integrations.quantization.layers import PackedLayer
from tilewright.integrations.quantization.quantize import GROUPS, quantize

_CODEC_PARTS = ("encoder", "quant_conv", "post_quant_conv", "decoder")


def _components(obj: Any) -> dict[str, nn.Module]:
    """A safety checker decides in NumPy, so it is left alone."""
    if isinstance(obj, nn.Module) or not isinstance(found := getattr(obj, "components", None), dict):
        return {"": require_module(obj, "accelerate")}
    return {name: each for name, each in found.items() if isinstance(each, nn.Module) and name != "safety_checker"}


def _is_autoencoder(module: nn.Module) -> bool:
    return hasattr(module, "decode") and any(name.startswith(_CODEC_PARTS) for name, _ in module.named_children())


def _networks(component: nn.Module) -> Iterator[nn.Module]:
    """The modules whose `forward` really runs. Pipelines call `vae.decode` and `vae.encode`, and never the VAE."""
    if _is_autoencoder(component):
        yield from (part for name, part in component.named_children() if name.startswith(_CODEC_PARTS))
    else:
        yield from nets if isinstance(nets := getattr(component, "nets", None), nn.ModuleList) else (component,)


def _quantize(components: dict[str, nn.Module], weights: str) -> None:
    """Only the layers in blocks, which have nearly all the weights. Embeddings and images are too sensitive."""
    chosen: dict[nn.Module, list[nn.Module]] = {}
    for name, component in components.items():
        inside = {x for each in component.modules() if isinstance(each, nn.ModuleList) for x in each.modules()}
        layers = (
            x
            for x in inside
            if isinstance(x, PackedLayer) or (type(x) is nn.Linear and x.in_features % GROUPS[-1] == 0)
        )
        if _is_autoencoder(component) or name.startswith("image_encoder") or not any(True for _ in layers):
            continue
        if any(map(hooks.holds_weights, component.modules())):
            raise ArgumentError(
                f"{type(component).__name__} cannot be quantised, because hooks offload or cast its layers' weights",
                help="call accelerate first, and enable the offloading afterwards",
            )
        chosen[component] = [x for x in component.modules() if isinstance(x, nn.Linear) and x not in inside]
    if not chosen:
        raise ArgumentError("there is no denoiser or text encoder with linear layers to quantise")
    for component, spared in chosen.items():
        quantize(component, weights, spared=spared)


def accelerate_networks(obj: Any, target: str, weights: str | None) -> None:
    """`obj` is a pipeline, or one of diffusers' modules. Networks that another pipeline has had keep their engines."""
    components = _components(obj)
    networks = {network: component for component in components.values() for network in _networks(component)}
    forwards = {network: hooks.innermost_forward(network) for network in networks}
    shared = next((each.shared for each in forwards.values() if isinstance(each, NetworkForward)), None) or Shared()
    new = [
        NetworkForward(network, current, target, shared, networks[network])
        for network, current in forwards.items()
        if not (isinstance(current, NetworkForward) and current.target == target and current.shared is shared)
    ]
    if weights is not None:
        _quantize(components, weights)
    for forward in new:
        install_innermost(forward.module, forward)
