"""Weight-only quantisation: each group of a row's weights becomes a scale, a minimum, and a small code for each."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tilewright.errors import ArgumentError
from tilewright.graph.operators.packed import packed_linear, unpack
from tilewright.kernels.few_row_schedules import WORD_BITS

BITS = {"int8": 8, "int4": 4}
GROUPS = (128, 64, 32)
# Each group takes the best of these shares of its range: clipping an outlier often spares the others more error.
SHARES = {8: (1.0,), 4: (1.0, 0.95, 0.9, 0.85)}


def _codes(groups: Tensor, ranges: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The nearest codes, and each group's squared error."""
    scales, minima = ranges.float().split(1, dim=2)
    codes = ((groups - minima) / torch.where(scales > 0, scales, 1)).round_().clamp_(0, 2**bits - 1)
    return codes, torch.addcmul(minima - groups, codes, scales).square_().sum(2, keepdim=True)


def pack(weight: Tensor, bits: int, group: int) -> tuple[Tensor, Tensor]:
    """The words and the ranges of a (columns, depth) weight. `graph.operators.packed.unpack` is the inverse."""
    groups = weight.float().reshape(len(weight), -1, group)
    low, high = groups.aminmax(dim=2, keepdim=True)
    middle, spread = (low + high) / 2, high - low
    ranges, least = weight.new_zeros((*groups.shape[:2], 2)), torch.full_like(low, torch.inf)
    for share in SHARES[bits]:
        tried = torch.cat([spread * share / (2**bits - 1), middle - spread * share / 2], dim=2).to(weight.dtype)
        error = _codes(groups, tried, bits)[1]
        ranges, least = torch.where(error < least, tried, ranges), torch.minimum(error, least)
    codes = _codes(groups, ranges, bits)[0].int().view(len(weight), -1, WORD_BITS // bits)
    words = (codes << torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=weight.device)).sum(
        2, dtype=torch.int32
    )
    # Bulk copies need rows that start at multiples of 16 bytes.
    return words, F.pad(ranges.flatten(1), (0, -2 * groups.shape[1] % 8))


class PackedLinear(nn.Module):
    """Stands in for a linear layer. It runs in PyTorch too, so that a call which falls back sees the same weights."""

    words: Tensor
    ranges: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None, bits: int, group: int) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bits, self.group, self.bias = bits, group, bias
        for name, tensor in zip(("words", "ranges"), pack(weight, bits, group), strict=True):
            self.register_buffer(name, tensor)

    @property
    def weight(self) -> Tensor:
        """A copy, for the models that look at a layer's weight themselves."""
        return unpack(self.words, self.ranges, self.bits, self.group)

    def forward(self, x: Tensor) -> Tensor:
        found: Tensor = packed_linear(x, self.words, self.ranges, self.bits, self.group)
        return found if self.bias is None else found + self.bias

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bits={self.bits}, group={self.group}"


def _matrix(layer: nn.Module) -> Tensor:
    weight: Tensor = layer.get_parameter("weight").detach()
    return weight.T if isinstance(layer, Conv1D) else weight


@torch.no_grad()
@torch.inference_mode(False)
def quantise(model: nn.Module, weights: str) -> None:
    """Replaces the linear layers, one by one so that each frees its memory. The output layer is too sensitive."""
    if weights not in BITS:
        raise ArgumentError(f'weights must be "int8", "int4" or None, not {weights!r}')
    if packed := {each.bits for each in model.modules() if isinstance(each, PackedLinear)}:
        if packed != {BITS[weights]}:
            raise ArgumentError(f"the weights are int{min(packed)} already", help="load the model again")
        return
    head = model.get_output_embeddings()  # type: ignore[operator]
    names = [
        name
        for name, each in model.named_modules()
        if type(each) in (nn.Linear, Conv1D) and each is not head and _matrix(each).shape[1] % GROUPS[-1] == 0
    ]
    if not names:
        raise ArgumentError(f"the model has no linear layer whose input is a multiple of {GROUPS[-1]} wide to quantise")
    for name in names:
        weight = _matrix(model.get_submodule(name))
        if (
            type(weight) is not Tensor
            or weight.is_meta
            or weight.dtype not in (torch.float16, torch.bfloat16, torch.float32)
        ):
            raise ArgumentError(
                f"`{name}` cannot be quantised: its weight is not a plain tensor of 16- or 32-bit floats"
            )
        if not weight.isfinite().all():
            raise ArgumentError(f"`{name}` cannot be quantised: its weight is not finite")
    for name in names:
        layer = model.get_submodule(name)
        group = next(size for size in GROUPS if _matrix(layer).shape[1] % size == 0)
        stand_in = PackedLinear(_matrix(layer), layer._parameters.get("bias"), BITS[weights], group)
        model.set_submodule(name, stand_in.train(layer.training))
