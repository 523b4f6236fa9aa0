"""What an engine requires of the tensors that it is given, and what it does with those that are laid out otherwise."""

import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.executor.arguments import Call
from tilewright.runtime.arguments import may_share_memory, overlaps_itself, span
from tilewright.runtime.launcher import ALIGNMENT


class OverlapError(ArgumentError):
    """Raised before the call has had any effect."""


def refuse_gradients(call: Call) -> None:
    for position, tensor in enumerate(call.tensors):
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"input `{call.tensor_names[position]}` requires gradients, but an engine only does inference",
                help="call it under torch.no_grad(), or pass `.detach()` of the tensor",
            )


def check_placement(call: Call, position: int, device: torch.device) -> None:
    tensor = call.tensors[position]
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ArgumentError(f"input `{call.tensor_names[position]}` is not an ordinary dense tensor")
    if tensor.device != device and (tensor.dim() or tensor.device.type != "cpu"):
        raise ArgumentError(
            f"input `{call.tensor_names[position]}` is on device {tensor.device}, but the engine runs on {device}"
        )


def conformed(
    tensors: Sequence[Tensor], layouts: Sequence[tuple[Sequence[int], Sequence[int]]], device: torch.device
) -> list[Tensor]:
    """The tensors, or copies of those that do not lie as they should. A layout is a shape and its strides."""
    return [
        x if lies_as(x, layout, device) else torch.empty_strided(*layout, dtype=x.dtype, device=device).copy_(x)
        for x, layout in zip(tensors, layouts, strict=True)
    ]


def lies_as(tensor: Tensor, layout: tuple[Sequence[int], Sequence[int]], device: torch.device) -> bool:
    (shape, strides), found = layout, tensor.stride()
    return (
        (found == strides or all(a == b or size == 1 for a, b, size in zip(found, strides, shape, strict=True)))
        and tensor.device == device
        and not (tensor.data_ptr() % ALIGNMENT or tensor.is_neg() or tensor.is_conj())
    )


def are_aligned(tensors: Iterable[Tensor]) -> bool:
    return math.gcd(ALIGNMENT, *map(Tensor.data_ptr, tensors)) == ALIGNMENT


class Footprint(NamedTuple):
    """The bytes that a tensor reaches over."""

    start: int
    end: int
    tensor: Tensor
    is_updated: bool

    @staticmethod
    def of(tensor: Tensor, is_updated: bool) -> "Footprint":
        start = tensor.data_ptr()
        return Footprint(start, start + span(tensor.shape, tensor.stride()) * tensor.itemsize, tensor, is_updated)


def overlapping(footprints: Iterable[Footprint]) -> Tensor | None:
    """One of two tensors that share an element while one of them is updated, or one that is updated and has it twice.

    An executable takes its tensors to be distinct, which matters as soon as it writes to one.
    """
    reaching: list[Footprint] = []
    for each in sorted((each for each in footprints if each.end > each.start), key=itemgetter(0)):
        if each.is_updated and overlaps_itself(each.tensor.shape, each.tensor.stride()):
            return each.tensor
        reaching = [other for other in reaching if other.end > each.start]
        for other in reaching:
            if (each.is_updated or other.is_updated) and may_share_memory(each.tensor, other.tensor):
                return other.tensor if each.is_updated else each.tensor
        reaching.append(each)
    return None


def refuse_overlap(call: Call, footprints: Iterable[Footprint]) -> None:
    if (tensor := overlapping(footprints)) is not None:
        names = [name for name, each in zip(call.tensor_names, call.tensors, strict=True) if each is tensor]
        raise OverlapError(
            f"{f'input `{names[0]}`' if names else 'a tensor of the module'} overlaps memory that is updated in place",
            help="use `.clone()` of it",
        )
