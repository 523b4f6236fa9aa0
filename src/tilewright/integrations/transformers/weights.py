"""Weight-only quantisation: each group of a row's weights becomes a scale, a zero point, and a small code for each.

A layer is packed in place, by changing its class. So its hooks, adapters and other references stay as they are.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tilewright.errors import ArgumentError, ProgramError
from tilewright.graph.ir import indexing
from tilewright.graph.ops.quantized import packed_linear, unpack
from tilewright.integrations.transformers.unpacked_weight import Unpacked, UnpackedWeight
from tilewright.language.core.formats import affine_format
from tilewright.torch_private import TorchDispatchModeKey, get_dispatch_mode

BITS = {"int8": 8, "int4": 4}
GROUPS = (128, 64, 32)
# Each group takes the best of these shares of its range: clipping an outlier often spares the others more error.
SHARES = {8: (1.0,), 4: (1.0, 0.95, 0.9, 0.85)}


def _codes(groups: Tensor, scales_and_zeros: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The nearest codes, and each group's squared error."""
    scales, zeros = scales_and_zeros.float().split(1, dim=2)
    codes = ((groups - zeros) / torch.where(scales > 0, scales, 1)).round_().clamp_(0, 2**bits - 1)
    return codes, torch.addcmul(zeros - groups, codes, scales).square_().sum(2, keepdim=True)


def pack(weight: Tensor, bits: int, group: int) -> tuple[Tensor, Tensor]:
    """An (N, K) weight as packed weights, and scales and zero points. `graph.ops.quantized.unpack` is the inverse."""
    groups, per_word = weight.float().reshape(len(weight), -1, group), affine_format(bits, group).per_word
    low, high = groups.aminmax(dim=2, keepdim=True)
    middle, spread = (low + high) / 2, high - low
    best, least = weight.new_zeros((*groups.shape[:2], 2)), torch.full_like(low, torch.inf)
    for share in SHARES[bits]:
        tried = torch.cat([spread * share / (2**bits - 1), middle - spread * share / 2], dim=2).to(weight.dtype)
        error = _codes(groups, tried, bits)[1]
        best, least = torch.where(error < least, tried, best), torch.minimum(error, least)
    codes = _codes(groups, best, bits)[0].int().view(len(weight), -1, per_word)
    shifts = bits * torch.arange(per_word, dtype=torch.int32, device=weight.device)
    # TMA needs rows that start at multiples of 16 bytes.
    return (codes << shifts).sum(2, dtype=torch.int32), F.pad(best.flatten(1), (0, -2 * groups.shape[1] % 8))


def _save_for_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, packed, scales_and_zeros, ctx.bits, ctx.group = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(packed, scales_and_zeros)


def _gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Only the input has one. The weight is unpacked again, so that training keeps no full-width copy."""
    packed, scales_and_zeros = ctx.saved_tensors
    weight = unpack(packed, scales_and_zeros, ctx.bits, ctx.group)
    return (gradient @ weight.to(gradient.dtype)).to(ctx.dtype), None, None, None, None


packed_linear.register_autograd(_gradient, setup_context=_save_for_gradient)

# The copy of each layer's weight that somebody holds. There is at most one, so that a write is seen by all who read.
_copies: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Unpacked]] = weakref.WeakKeyDictionary()


class PackedLayer(nn.Module):
    """A linear layer whose weight is packed. It runs in PyTorch too, so a call that falls back sees the same weights.

    Its `weight` is unpacked on demand. A write to that makes the layer an ordinary one again, with the written weight:
    packing it anew would round away most of a small change, such as a merged adapter.
    """

    ordinary: type[nn.Module]
    is_transposed = False
    # Checkpoints of release 0.1 and pickled models hold the buffers under these names.
    words: Tensor  # The packed weights.
    ranges: Tensor  # The scales and zero points.
    bias: Tensor | None

    def _pack(self, bits: int, group: int) -> None:
        weight = self._parameters["weight"]
        assert weight is not None
        packed = pack(weight.detach().T if self.is_transposed else weight.detach(), bits, group)
        del self._parameters["weight"]
        self.bits, self.group = bits, group
        for name, tensor in zip(("words", "ranges"), packed, strict=True):
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        found: Tensor = packed_linear(input, self.words, self.ranges, self.bits, self.group)
        return found if self.bias is None else found + self.bias.to(found.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}, group={self.group}"

    def _unpacked(self) -> Tensor:
        weight = unpack(self.words, self.ranges, self.bits, self.group)
        return weight.T.contiguous() if self.is_transposed else weight

    def _held_copy(self) -> Unpacked | None:
        return _copies[self]() if self in _copies else None

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return self._unpacked()
        with torch.inference_mode(False):  # A tensor that is made in that mode does not count its writes.
            if get_dispatch_mode(TorchDispatchModeKey.FAKE) is not None:
                copy = Unpacked(self._unpacked(), _refuse_traced_write)
            else:
                copy = self._held_copy() or Unpacked(self._unpacked(), self._adopt)
                _copies[self] = weakref.ref(copy)
            return UnpackedWeight.of(copy.parameter, copy)

    def _adopt(self, copy: Unpacked) -> None:
        if self._held_copy() is not copy:
            raise ArgumentError(
                "this copy of a quantised layer's weight is from before the layer was moved or given another weight",
                help="write to the layer's `weight` as it is now",
            )
        PackedLayer._become_ordinary(self, copy.parameter)

    def _become_ordinary(self, weight: nn.Parameter | None) -> None:
        _copies.pop(self, None)
        del self.words, self.ranges, self.bits, self.group
        self.__class__ = self.ordinary  # type: ignore[assignment]
        self._parameters = {"weight": weight, **self._parameters}
        warnings.warn(
            "a quantised layer's weight was changed, so it is now held at full width; "
            "`tw.accelerate(model, weights=...)` quantises it again",
            stacklevel=1,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or "words" not in self._buffers:
            return super().__setattr__(name, value)
        if (
            isinstance(value, UnpackedWeight)
            and value.copy is self._held_copy()
            and value.plain is value.copy.parameter
        ):
            return None
        return self.register_parameter(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight" or "words" not in self._buffers:
            return super().register_parameter(name, param)
        if not isinstance(param, nn.Parameter | None):
            raise ArgumentError(
                f"a quantised layer's weight can be set to a Parameter, not to a {type(param).__name__}"
            )
        return self._become_ordinary(param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.type(dtype)` converts integers too, so the packed weights only follow the scales to their device."""

        def spare_packed(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return tensor.to(converted.device) if tensor is words and converted.dtype != words.dtype else converted

        words, ranges = self.words, self.ranges
        super()._apply(spare_packed, recurse)  # type: ignore[no-untyped-call]
        if self.ranges is not ranges:
            _copies.pop(self, None)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A checkpoint is that of an ordinary layer, so any library can load it."""
        destination[prefix + "weight"] = self.weight if keep_vars else self.weight.detach()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Packed weights stay packed: those of another quantised layer, and the codes that release 0.1 stored."""
        weight, own = state_dict.get(prefix + "weight"), {"words": self.words, "ranges": self.ranges}
        packed = {name: state_dict.get(prefix + name) for name in own}
        if isinstance(weight, UnpackedWeight) and (source := _packed_source(weight, self)):
            packed = {name: source.get_buffer(name) for name in own}
        if all(isinstance(each, Tensor) and each.shape == own[name].shape for name, each in packed.items()):
            _copies.pop(self, None)
            with torch.no_grad():
                for name, each in packed.items():
                    own[name].copy_(each)  # type: ignore[arg-type]
            state_dict = {key: x for key, x in state_dict.items() if key.removeprefix(prefix) not in ("weight", *own)}
        elif weight is None:
            _, strict, missing, *_ = rest
            missing += [prefix + "weight"] * strict
        else:
            current = self.weight
            assert isinstance(current, UnpackedWeight)
            self._adopt(current.copy)
            current.copy.is_written = True
        nn.Module._load_from_state_dict(self, state_dict, prefix, *rest)


def _packed_source(weight: UnpackedWeight, like: PackedLayer) -> PackedLayer | None:
    """The layer whose whole weight this still is, if that is packed as `like` is."""
    layer = getattr(weight.copy.on_write, "__self__", None)
    if not isinstance(layer, PackedLayer) or layer._held_copy() is not weight.copy:
        return None
    is_alike = (type(layer), layer.bits, layer.group) == (type(like), like.bits, like.group)
    return layer if is_alike and weight.plain.is_set_to(weight.copy.parameter) else None


def _refuse_traced_write(copy: Unpacked) -> None:
    raise ProgramError("the module writes to the weight of a quantised layer", help="make that change before the call")


class PackedLinear(PackedLayer, nn.Linear):  # type: ignore[misc, override]
    ordinary = nn.Linear

    def __init__(self, weight: Tensor, bias: Tensor | None, bits: int, group: int) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self._parameters |= {"weight": nn.Parameter(weight), "bias": bias}  # type: ignore[dict-item]
        self._pack(bits, group)


class PackedConv1D(PackedLayer, Conv1D):  # type: ignore[misc]
    ordinary, is_transposed = Conv1D, True


_PACKED: dict[type, type[PackedLayer]] = {nn.Linear: PackedLinear, Conv1D: PackedConv1D}


def _in_features(layer: nn.Module) -> int:
    return int(layer.get_parameter("weight").shape[0 if isinstance(layer, Conv1D) else 1])


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that peft has added, which are small, and which it trains and saves."""
    for layer in model.modules():
        for name in getattr(type(layer), "adapter_layer_names", ()):
            if isinstance(adapter := getattr(layer, name, None), nn.Module):
                yield from adapter.modules()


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


@torch.no_grad()
@torch.inference_mode(False)
def quantise(model: nn.Module, weights: str) -> None:
    """Packs the linear layers, one by one so that each frees its memory. The output layer is too sensitive."""
    if weights not in BITS:
        raise ArgumentError(f'weights must be "int8", "int4" or None, not {weights!r}')
    packed = {each.bits for each in model.modules() if isinstance(each, PackedLayer)}
    if packed - {BITS[weights]}:
        raise ArgumentError(f"the weights are int{min(packed)} already", help="load the model again")
    head = model.get_output_embeddings()  # type: ignore[operator]
    spared = {*(() if head is None else head.modules()), *_adapters(model), *_tied(model)}
    layers = {
        name: each
        for name, each in model.named_modules()
        # A pruned or normalised layer has no such parameter, but computes its weight in a hook.
        if type(each) in _PACKED and each not in spared and "weight" in each._parameters
        if _in_features(each) % GROUPS[-1] == 0
    }
    if not layers and not packed:
        raise ArgumentError(f"the model has no linear layer whose input is a multiple of {GROUPS[-1]} wide to quantise")
    for name, layer in layers.items():
        _check_weight(name, layer.get_parameter("weight").detach())
    for layer in layers.values():
        group, kind = next(size for size in GROUPS if _in_features(layer) % size == 0), _PACKED[type(layer)]
        layer.__class__ = kind
        try:
            kind._pack(layer, BITS[weights], group)
        finally:
            if "weight" in layer._parameters:  # Memory ran out, say.
                layer.__class__ = kind.ordinary


def _check_weight(name: str, weight: Tensor) -> None:
    if (
        type(weight) is not Tensor
        or weight.is_meta
        or weight.dtype not in (torch.float16, torch.bfloat16, torch.float32)
    ):
        raise ArgumentError(f"`{name}` cannot be quantised: its weight is not a plain tensor of 16- or 32-bit floats")
    if not weight.isfinite().all():
        raise ArgumentError(f"`{name}` cannot be quantised: its weight is not finite")
