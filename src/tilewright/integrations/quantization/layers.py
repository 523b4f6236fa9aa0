"""Layers whose weights are packed: linear ones, and the experts of a mixture.

A layer is packed in place, by changing its class. So its hooks, adapters and other references stay as they are.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.errors import ArgumentError, ProgramError
from tilewright.graph.ops.quantized import PackedWeight, quantized_linear
from tilewright.integrations.quantization.unpacked_weight import DeferredWeight, Unpacked, UnpackedWeight
from tilewright.language.core.formats import WeightFormat
from tilewright.torch_private import TorchDispatchModeKey, get_dispatch_mode

EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_PARTS = ("codes", "scales", "order")
_PEFT_PREFIX = "base_model.model."
_skips_packed = ContextVar("skips_packed", default=False)


def _save_for_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, ctx.format, ctx.k = inputs
    ctx.save_for_backward(codes, scales)


def _gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Only the input has one. The weight is unpacked again, so that training keeps no full-width copy."""
    codes, scales = ctx.saved_tensors
    weight = PackedWeight(codes, scales, WeightFormat.parse(ctx.format), ctx.k)
    return gradient @ weight.unpack(gradient.dtype), None, None, None, None


quantized_linear.register_autograd(_gradient, setup_context=_save_for_gradient)


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    """The parameters that a layer of this kind can hold packed."""
    if isinstance(layer, PackedLayer):
        return tuple(layer.packings)
    if type(layer) is nn.Linear or _is_conv1d(type(layer)):
        # A pruned or normalised layer has no such parameter, but computes its weight in a hook.
        return ("weight",) * ("weight" in layer._parameters)
    is_experts = hasattr(layer, "has_gate") and hasattr(layer, "is_transposed")  # As transformers marks them.
    return tuple(name for name in EXPERT_WEIGHTS if is_experts and name in layer._parameters)


def _is_conv1d(kind: type) -> bool:
    """GPT-2's linear layer."""
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_transposed(layer: nn.Module) -> bool:
    """Whether its parameters are (..., K, N). Packed weights never are."""
    return any(map(_is_conv1d, type(layer).__mro__)) or getattr(layer, "is_transposed", False)


@contextmanager
def without_packed_weights() -> Iterator[None]:
    """State dicts leave them out meanwhile, and so unpack nothing."""
    token = _skips_packed.set(True)
    try:
        yield
    finally:
        _skips_packed.reset(token)


def share_orders(model: nn.Module) -> None:
    """Siblings that sort their inputs alike get one tensor for that, so a plan gathers once and merges their GEMMs."""
    for parent in model.modules():
        seen: list[Tensor] = []
        for layer in parent.children():
            if (order := layer._buffers.get("weight_order")) is not None:
                seen.append(next((x for x in seen if x.device == order.device and torch.equal(x, order)), order))
                layer._buffers["weight_order"] = seen[-1]


@dataclass(frozen=True)
class _Packing:
    format: WeightFormat
    k: int


# The copy of each layer's weight that somebody holds. There is at most one, so that a write is seen by all who read.
_copies: weakref.WeakKeyDictionary[nn.Module, weakref.WeakValueDictionary[str, Unpacked]] = weakref.WeakKeyDictionary()


class PackedLayer(nn.Module):
    """It runs in PyTorch too, so a call that falls back sees the same weights.

    A parameter such as `weight` gives way to the buffers `weight_codes` and `weight_scales`, and is unpacked on demand.
    A write to it makes the layer an ordinary one again, with the written weight: packing it anew would round away most
    of a small change, such as a merged adapter.
    """

    ordinary: type[nn.Module]
    packings: dict[str, _Packing]
    unpacked_dtype: torch.dtype

    @staticmethod
    def convert(layer: nn.Module, weights: Mapping[str, PackedWeight], dtype: torch.dtype) -> "PackedLayer":
        """Replaces those parameters of an ordinary layer. It allocates nothing, so it cannot fail halfway."""
        for name in weights:
            layer._parameters.pop(name, None)
        ordinary: Any = type(layer)
        layer.__class__ = _packed_class(ordinary, tuple(weights))
        assert isinstance(layer, PackedLayer)
        layer.packings, layer.unpacked_dtype = {}, dtype
        for name, weight in weights.items():
            layer._hold(name, weight)
        return layer

    def _hold(self, name: str, weight: PackedWeight) -> None:
        _copies.pop(self, None)
        self.packings = self.packings | {name: _Packing(weight.format, weight.k)}
        for part in _PARTS:
            self.register_buffer(f"{name}_{part}", getattr(weight, part), persistent=False)

    def packed(self, name: str) -> PackedWeight:
        packing, (codes, scales, order) = self.packings[name], (self._buffers[f"{name}_{part}"] for part in _PARTS)
        assert codes is not None and scales is not None
        return PackedWeight(codes, scales, packing.format, packing.k, order)

    def extra_repr(self) -> str:
        formats = (f"{name}={packing.format}" for name, packing in self.packings.items())
        return ", ".join(filter(None, (super().extra_repr(), *formats)))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.ordinary, tuple(self.packings)), self.__getstate__()  # type: ignore[no-untyped-call]

    def _unpacked(self, name: str) -> Tensor:
        return _as_parameter(self, self.packed(name), self.unpacked_dtype)

    def _held_copy(self, name: str) -> Unpacked | None:
        return _copies[self].get(name) if self in _copies else None

    def _watched(self, name: str) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return self._unpacked(name)
        with torch.inference_mode(False):  # A tensor that is made in that mode does not count its writes.
            if get_dispatch_mode(TorchDispatchModeKey.FAKE) is not None:
                copy = Unpacked(self._unpacked(name), _refuse_traced_write)
            else:
                copy = self._held_copy(name) or Unpacked(self._unpacked(name), partial(PackedLayer._adopt, self, name))
                _copies.setdefault(self, weakref.WeakValueDictionary())[name] = copy
            return UnpackedWeight.of(copy.parameter, copy)

    def _deferred(self, name: str) -> Tensor:
        weight, like = self.packed(name), self.packed(name).scales.new_empty(0, dtype=self.unpacked_dtype)
        *experts, n = weight.codes.shape[:-1]

        def make() -> Tensor:
            is_current = isinstance(self, PackedLayer) and self.packed(name).codes is weight.codes
            values: Tensor = getattr(self, name).detach() if is_current else _as_parameter(self, weight, like.dtype)
            return values

        return DeferredWeight.of(make, (*experts, *((weight.k, n) if is_transposed(self) else (n, weight.k))), like)

    def _adopt(self, name: str, copy: Unpacked) -> None:
        if PackedLayer._held_copy(self, name) is not copy:
            raise ArgumentError(
                "this copy of a quantised layer's weight is from before the layer was moved or given another weight",
                help="write to the layer's weight as it is now",
            )
        self._become_ordinary({name: copy.parameter})

    def _become_ordinary(self, given: dict[str, nn.Parameter | None]) -> None:
        """The layer takes over the copies of its other weights too, so that later writes to them arrive."""
        others = [name for name in self.packings if name not in given]
        copies = {
            name: self._held_copy(name) or Unpacked(self._unpacked(name), _refuse_traced_write) for name in others
        }
        for copy in copies.values():
            copy.is_written = True
        weights = {name: given[name] if name in given else copies[name].parameter for name in self.packings}
        _copies.pop(self, None)
        for name in (f"{name}_{part}" for name in self.packings for part in _PARTS):
            delattr(self, name)
        del self.packings, self.unpacked_dtype
        self.__class__ = self.ordinary  # type: ignore[assignment]
        self._parameters = weights | self._parameters
        warnings.warn(
            "a quantised layer's weight was changed, so it is now held at full width; "
            "`tw.accelerate(model, weights=...)` quantises it again",
            stacklevel=1,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("packings", ()):
            return super().__setattr__(name, value)
        if isinstance(value, UnpackedWeight) and _source(value) == (self, name):
            return None
        return self.register_parameter(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name not in self.packings:
            return super().register_parameter(name, param)
        if not isinstance(param, nn.Parameter | None):
            raise ArgumentError(
                f"a quantised layer's weight can be set to a Parameter, not to a {type(param).__name__}"
            )
        return self._become_ordinary({name: param})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Codes and scales follow the layer to a device, but keep their dtypes."""
        own = [x for name in self.packings for part in _PARTS if (x := self._buffers[f"{name}_{part}"]) is not None]

        def keep_dtype(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in own):
                return fn(tensor)
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        probe = fn(own[0].new_empty(0, dtype=self.unpacked_dtype))
        super()._apply(keep_dtype, recurse)  # type: ignore[no-untyped-call]
        if (probe.dtype, probe.device) != (self.unpacked_dtype, own[0].device):
            self.unpacked_dtype = probe.dtype
            _copies.pop(self, None)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A state dict is that of an ordinary layer, so any library can load it.

        peft takes a whole one just to pick out its adapters, so there a weight is unpacked only if it is used.
        """
        for name in () if _skips_packed.get() else self.packings:
            if prefix.startswith(_PEFT_PREFIX) and not keep_vars:
                destination[prefix + name] = self._deferred(name)
            else:
                destination[prefix + name] = self._watched(name) if keep_vars else self._watched(name).detach()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Packed weights stay packed: those of another quantised layer, and the codes that release 0.1 stored."""
        state_dict, (_, strict, missing, *_) = dict(state_dict), rest
        packed = {name: self._take_packed(state_dict, prefix, name) for name in self.packings}
        for name, weight in packed.items():
            if weight is not None:
                self._hold(name, weight)
        if any(prefix + name in state_dict for name in packed):
            state_dict = {prefix + name: self._unpacked(name) for name in packed if packed[name]} | state_dict
            self._become_ordinary({})
        else:
            missing += [prefix + name for name in packed if strict and packed[name] is None]
        nn.Module._load_from_state_dict(self, state_dict, prefix, *rest)

    def _take_packed(self, state_dict: dict[str, Any], prefix: str, name: str) -> PackedWeight | None:
        own, given = self.packed(name), state_dict.get(prefix + name)
        given = given.make() if isinstance(given, DeferredWeight) else given
        words, ranges = (state_dict.get(prefix + each) for each in ("words", "ranges"))
        if isinstance(given, UnpackedWeight) and (source := _source(given)):
            found, keys = source[0].packed(source[1]), [name]
        elif words is not None and ranges is not None and words.shape == own.codes.shape:
            found, keys = _from_first_release(words, ranges, own), ["words", "ranges"]
        else:
            return None
        if (found.codes.shape, found.k) != (own.codes.shape, own.k):
            return None
        for key in keys:
            del state_dict[prefix + key]
        parts = {part: each for part in _PARTS if (each := getattr(found, part)) is not None}
        return replace(found, **{part: each.to(own.codes.device, copy=True) for part, each in parts.items()})


def _as_parameter(layer: nn.Module, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    return weight.unpack(dtype).mT.contiguous() if is_transposed(layer) else weight.unpack(dtype)


def _from_first_release(words: Tensor, ranges: Tensor, like: PackedWeight) -> PackedWeight:
    """Its words have their codes in plain order, and each group has a scale and a minimum."""
    bits, group = like.format.bits, next(size for size in (128, 64, 32) if like.k % size == 0)
    codes = (words[..., None] >> torch.arange(0, 32, bits, device=words.device) & 2**bits - 1).flatten(1)
    scales, minima = ranges.float().unflatten(1, (-1, 2))[:, : like.k // group].unbind(2)
    codes, scales = codes * (scales > 0).repeat_interleave(group, dim=1), torch.where(scales > 0, scales, 1)
    return PackedWeight.of(WeightFormat(f"int{bits}", group), codes, scales, -minima / scales)


def _source(weight: UnpackedWeight) -> tuple[PackedLayer, str] | None:
    """The layer and the name whose whole weight this still is."""
    layer, name = getattr(weight.copy.on_write, "args", (None, ""))
    if isinstance(layer, PackedLayer) and layer._held_copy(name) is weight.copy:
        return (layer, name) if weight.plain.is_set_to(weight.copy.parameter) else None
    return None


def _refuse_traced_write(copy: Unpacked) -> None:
    raise ProgramError("the module writes to the weight of a quantised layer", help="make that change before the call")


class PackedLinear(PackedLayer):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled(device := input.device.type):
            input = input.to(torch.get_autocast_dtype(device))
        found = self.packed("weight").linear(input)
        return found if self.bias is None else found + self.bias.to(found.dtype)


@cache
def _packed_class(ordinary: Any, names: tuple[str, ...]) -> type[PackedLayer]:
    def getter(name: str) -> property:
        return property(lambda self: self._watched(name))

    bases = (PackedLinear if names == ("weight",) else PackedLayer, ordinary)
    return type(f"Packed{ordinary.__name__}", bases, {"ordinary": ordinary} | {name: getter(name) for name in names})


def _blank(ordinary: Any, names: tuple[str, ...]) -> PackedLayer:
    """For pickle, which cannot find a class that was made at run time."""
    return object.__new__(_packed_class(ordinary, names))
