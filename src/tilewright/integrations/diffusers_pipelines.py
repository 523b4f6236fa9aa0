"""`accelerate` for diffusers: each network of a pipeline gets an engine, and all of them share one arena.

LoRA tools write weights through `.data`, which nothing can notice. So these engines keep no copy of any weight, and the
numbers that people turn like dials reach the kernels as tensors.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch
from diffusers.utils.peft_utils import scale_lora_layers, unscale_lora_layers
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from tilewright.errors import ArgumentError
from tilewright.graph.calls import Call
from tilewright.graph.capture import MODULE_LOCK
from tilewright.graph.engine import Engine, _Entry
from tilewright.graph.pipeline import Settings
from tilewright.graph.plan import Memory
from tilewright.graph.replay import Replayer
from tilewright.integrations.modules import _Forward

_COMPONENTS = ("text_encoder", "text_encoder_2", "controlnet", "unet", "vae")
_VAE_PARTS = ("encoder", "quant_conv", "post_quant_conv", "decoder")
_DIALS = ("timestep", "conditioning_scale")
_OPTIONS = "cross_attention_kwargs"


class _Strengths:
    """The strength of each LoRA in each layer. peft keeps them as Python numbers, which a trace would build in."""

    def __init__(self) -> None:
        self.layers: list[Any] = []
        self._tensor = torch.empty(0)
        self._sent: list[float] | None = []

    def _values(self) -> list[float]:
        return [value for layer in self.layers for value in layer.scaling.values()]

    def find(self, module: nn.Module, device: torch.device) -> bool:
        """Gets ready for a trace, and says whether that took a new tensor, which earlier plans do not read."""
        self.layers = [x for x in module.modules() if hasattr(x, "lora_A") and isinstance(vars(x).get("scaling"), dict)]
        if is_new := (len(self._tensor), self._tensor.device) != (len(self._values()), device):
            self._tensor, self._sent = torch.empty(len(self._values()), dtype=torch.float32, device=device), None
        for layer in self.layers:
            if layer.disable_adapters and layer.merged:
                layer.unmerge()  # Its forward would, and in a trace that would change only the stand-ins of weights.
        return is_new

    def send(self) -> None:
        if (values := self._values()) != self._sent:
            self._tensor.copy_(torch.tensor(values, dtype=torch.float32))
            self._sent = values

    def traced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def with_tensors(*args: Any, **kwargs: Any) -> Any:
            tables, numbers = [layer.scaling for layer in self.layers], iter(range(len(self._tensor)))
            try:
                for layer in self.layers:
                    layer.scaling = {name: self._tensor[next(numbers)] for name in layer.scaling}
                return function(*args, **kwargs)
            finally:
                for layer, table in zip(self.layers, tables, strict=True):
                    layer.scaling = table

        return with_tensors


class _NetworkEngine(Engine):
    def __init__(self, module: nn.Module, function: Callable[..., Any], target: str, replayer: Replayer) -> None:
        self._strengths, settings = _Strengths(), Settings(target, generic=True)
        super().__init__(module, self._strengths.traced(function), inspect.signature(function), settings, replayer)

    def _prepare(self, call: Call) -> tuple[_Entry, Memory]:
        with self._lock:
            prepared = super()._prepare(call)
            self._strengths.send()
            return prepared

    def _unwatched(self) -> Iterable[object]:
        return [layer.scaling for layer in self._strengths.layers]

    @torch.inference_mode(False)
    def _compile(self, call: Call, device: torch.device) -> _Entry:
        with MODULE_LOCK, torch.no_grad():
            _refuse_offloading(self._module)
            if self._strengths.find(self._module, device):
                self._discard_plans()
            _lay_out_filters(self._module)
        return super()._compile(call, device)


def _refuse_offloading(module: nn.Module) -> None:
    if any("_hf_hook" in vars(each) or "_diffusers_hook" in vars(each) for each in module.modules()):
        raise ArgumentError(
            f"{type(module).__name__} is offloaded or spread over devices by hooks, which an engine cannot follow",
            help='keep the pipeline on one device: call pipe.remove_all_hooks(), then pipe.to("cuda")',
        )


def _lay_out_filters(module: nn.Module) -> None:
    """Convolution kernels can read a weight where it lies only if it is channels-last."""
    for weight in module.parameters():
        if weight.dim() == 4 and not weight.is_contiguous(memory_format=torch.channels_last):
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)


class _NetworkForward(_Forward):
    def __init__(self, module: nn.Module, original: Callable[..., Any] | None, target: str, replayer: Replayer) -> None:
        super().__init__(module, original, target)
        self.replayer, self.engine = replayer, _NetworkEngine(module, self.__wrapped__, target, replayer)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = next((each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        named = zip(self.__signature__.parameters, args, strict=False)
        args = (*(_dialled(name, each, device) for name, each in named), *args[len(self.__signature__.parameters) :])
        kwargs = {name: _dialled(name, each, device) for name, each in kwargs.items()}
        scale = 1.0
        if kwargs.get(_OPTIONS) is not None:
            options = dict(kwargs[_OPTIONS])
            scale, kwargs[_OPTIONS] = options.pop("scale", 1.0), options or None
        # The network would apply this scale to its LoRAs itself, and so inside the trace.
        if scale == 1.0 or not hasattr(self.module, "peft_config"):
            return self.engine(*args, **kwargs)
        scale_lora_layers(self.module, scale)
        try:
            return self.engine(*args, **kwargs)
        finally:
            unscale_lora_layers(self.module, scale)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*super().__reduce__()[1], self.replayer)


def _dialled(name: str, argument: Any, device: torch.device | None) -> Any:
    def lifted(number: Any) -> Tensor:
        dtype = torch.int64 if name == "timestep" and isinstance(number, Integral) else torch.float32
        return torch.full((), number, dtype=dtype, device=device)

    return pytree.tree_map_only((int, float, np.number), lifted, argument) if name in _DIALS else argument


def networks(obj: Any) -> Iterator[nn.Module]:
    """The modules whose `forward` really runs. Pipelines call `vae.decode` and `vae.encode`, and never the VAE."""
    if not isinstance(obj, nn.Module):
        for name in _COMPONENTS:
            if isinstance(component := getattr(obj, name, None), nn.Module):
                yield from networks(component)
    elif hasattr(obj, "encode") and hasattr(obj, "decode") and hasattr(obj, "decoder"):
        yield from (part for name in _VAE_PARTS if isinstance(part := getattr(obj, name, None), nn.Module))
    else:
        yield from obj.nets if isinstance(getattr(obj, "nets", None), nn.ModuleList) else (obj,)  # type: ignore[misc]


def accelerate_networks(obj: Any, target: str) -> None:
    """`obj` is a pipeline, or one of diffusers' modules. Networks that another pipeline has had keep their engines."""
    if not isinstance(obj, nn.Module) and not isinstance(getattr(obj, "unet", None), nn.Module):
        raise ArgumentError(
            f"accelerate takes the pipelines that have a `unet`, which {type(obj).__name__} has not",
            help="its networks can be given to accelerate one by one",
        )
    modules = list(networks(obj))
    for module in modules:
        _refuse_offloading(module)
    forwards = [module.forward for module in modules]
    replayer = next((each.replayer for each in forwards if isinstance(each, _NetworkForward)), None) or Replayer()
    for module, current in zip(modules, forwards, strict=True):
        if not (isinstance(current, _NetworkForward) and (current.target, current.replayer) == (target, replayer)):
            module.forward = _NetworkForward(module, current, target, replayer)
