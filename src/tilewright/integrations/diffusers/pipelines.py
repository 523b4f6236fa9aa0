"""`accelerate` for diffusers: each network of a pipeline gets an engine, and all of them share one arena.

The numbers that people turn like dials reach the kernels as tensors, so that turning one needs no new plan.
"""

import inspect
import threading
from collections.abc import Callable, Collection, Iterator, MutableMapping
from itertools import accumulate
from numbers import Integral
from typing import Any

import numpy as np
import torch
from diffusers.utils.peft_utils import scale_lora_layers, unscale_lora_layers
from torch import Tensor, nn

from tilewright.errors import ArgumentError
from tilewright.executor.arguments import Call
from tilewright.executor.replay import Replayer
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.engine.entry import BoundCall
from tilewright.graph.engine.shapes import Extents
from tilewright.graph.frontend.capture import Capture, Door
from tilewright.graph.pipeline import Settings
from tilewright.integrations.accelerate.drop_in import DropInEngine, Forward, InPyTorch, Original
from tilewright.integrations.accelerate.patching import install
from tilewright.torch_private import pytree, storage_use_count

_COMPONENTS = ("text_encoder", "text_encoder_2", "controlnet", "unet", "vae")
_VAE_PARTS = ("encoder", "quant_conv", "post_quant_conv", "decoder")
_DIALS = ("timestep", "conditioning_scale")
_OPTIONS = "cross_attention_kwargs"


class _TracedTable(MutableMapping[str, Any]):
    """Stands for a layer's strengths during a trace. Only the tracing thread finds tensors in it."""

    def __init__(self, table: dict[str, float], tensor: Tensor, first: int) -> None:
        self.table, self._tensor, self._thread = table, tensor, threading.get_ident()
        self._positions = {name: first + number for number, name in enumerate(table)}

    def __getitem__(self, name: str) -> Any:
        return self._tensor[self._positions[name]] if threading.get_ident() == self._thread else self.table[name]

    def __setitem__(self, name: str, value: float) -> None:
        if threading.get_ident() == self._thread:
            raise NotImplementedError("it changes the strength of a LoRA")
        self.table[name] = value

    def __delitem__(self, name: str) -> None:
        del self.table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table)


class _Strengths:
    """The strength of each LoRA in each layer. peft keeps them as Python numbers, which a trace would build in."""

    original: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        self.original = function
        self.tables: list[dict[str, float]] = []
        self._layers: list[Any] = []
        self._names: list[object] = []
        self._tensor = torch.empty(0)
        self._sent: list[float] | None = []

    def find(self, module: nn.Module, device: torch.device) -> bool:
        """Gets ready for a trace, and says whether that took a new tensor, which earlier plans do not read."""
        self._layers = [x for x in module.modules() if hasattr(x, "lora_A") and type(vars(x).get("scaling")) is dict]
        self.tables = [layer.scaling for layer in self._layers]
        names: list[object] = [(id(table), name, device) for table in self.tables for name in table]
        if is_new := names != self._names:
            self._names, self._sent = names, None
            with torch.inference_mode(False):
                self._tensor = torch.empty(len(names), dtype=torch.float32, device=device)
        for layer in self._layers:
            if layer.disable_adapters and layer.merged:
                layer.unmerge()  # Its forward would, and a plan for doing that once is not worth building.
        return is_new

    def send(self) -> None:
        if (values := [value for table in self.tables for value in table.values()]) != self._sent:
            self._tensor.copy_(torch.tensor(values, dtype=torch.float32))
            self._sent = values

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            for layer, table, first in zip(
                self._layers, self.tables, accumulate(map(len, self.tables), initial=0), strict=False
            ):
                vars(layer)["scaling"] = _TracedTable(table, self._tensor, first)
            return self.original(*args, **kwargs)
        finally:
            for layer, table in zip(self._layers, self.tables, strict=True):
                vars(layer)["scaling"] = table


class _NetworkEngine(DropInEngine):
    def __init__(self, module: nn.Module, function: Original, settings: Settings, replayer: Replayer) -> None:
        self._strengths = _Strengths(function)
        super().__init__(module, self._strengths, inspect.signature(function), settings, replayer)

    def _prepare(self, call: Call) -> BoundCall:
        with self._lock:
            prepared = super()._prepare(call)
            self._strengths.send()
            return prepared

    def _opaque(self) -> Collection[object]:
        return self._strengths.tables

    def _compile(self, call: Call, door: Door, extents: Extents | None = None) -> tuple[Plan, Capture]:
        if _is_offloaded(self._module):
            raise InPyTorch("it is offloaded or spread over devices by hooks")
        with torch.no_grad():
            if self._strengths.find(self._module, self._device_of(call)):
                self.refresh()
            self._strengths.send()
            _lay_out_filters(self._module)
        return super()._compile(call, door, extents)


def _is_offloaded(module: nn.Module) -> bool:
    return any("_hf_hook" in vars(each) or "_diffusers_hook" in vars(each) for each in module.modules())


def _lay_out_filters(module: nn.Module) -> None:
    """Convolution kernels can read a weight where it lies only if it is channels-last.

    One whose memory somebody else holds, as a kept `state_dict` does, must stay. Each call then rearranges it.
    """
    for weight in module.parameters():
        if (
            type(weight) is nn.Parameter
            and weight.dim() == 4
            and not weight.is_contiguous(memory_format=torch.channels_last)
        ):
            storage = weight.untyped_storage()
            if storage_use_count(storage._cdata) == 2:  # The weight's, and that of `storage`.
                with torch.inference_mode(weight.is_inference()):
                    weight.data = weight.data.contiguous(memory_format=torch.channels_last)


class _NetworkForward(Forward):
    def __init__(self, module: nn.Module, original: Callable[..., Any] | None, target: str, replayer: Replayer) -> None:
        self.replayer = replayer
        super().__init__(module, original, target)

    def _new_engine(self, settings: Settings) -> DropInEngine:
        return _NetworkEngine(self.module, self.plain, settings, self.replayer)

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
            return super()._run(args, kwargs)
        scale_lora_layers(self.module, scale)
        try:
            return super()._run(args, kwargs)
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
    for module in filter(_is_offloaded, modules):
        raise ArgumentError(
            f"{type(module).__name__} is offloaded or spread over devices by hooks, which an engine cannot follow",
            help='keep the pipeline on one device: call pipe.remove_all_hooks(), then pipe.to("cuda")',
        )
    forwards = [module.forward for module in modules]
    replayer = next((each.replayer for each in forwards if isinstance(each, _NetworkForward)), None) or Replayer()
    for module, current in zip(modules, forwards, strict=True):
        if not (isinstance(current, _NetworkForward) and (current.target, current.replayer) == (target, replayer)):
            install(module, "forward", _NetworkForward(module, current, target, replayer))
            _lay_out_filters(module)
