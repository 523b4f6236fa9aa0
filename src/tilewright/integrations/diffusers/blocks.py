"""Finds the blocks that a network repeats."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import chain

from torch import Tensor, nn


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())


def weight_bytes(module: nn.Module) -> int:
    return sum(each.nbytes for each in _tensors(module))


def is_compound(module: nn.Module) -> bool:
    """Whether it has layers with weights, and so something to fuse. A layer with a LoRA is still one layer."""
    return not hasattr(module, "base_layer") and any(next(_tensors(x), None) is not None for x in module.children())


def listed(module: nn.Module) -> list[nn.Module]:
    """The members of its own lists that have submodules."""
    return [
        x for each in module.children() if isinstance(each, nn.ModuleList) for x in each if x is not None and x._modules
    ]


def has_stack(module: nn.Module) -> bool:
    """Whether blocks of one class follow each other anywhere inside it."""
    lists = (each for each in module.modules() if isinstance(each, nn.ModuleList) and len(each) > 1)
    return any(type(each[0]) is type(each[1]) and each[0] is not None and is_compound(each[0]) for each in lists)


def names_its_blocks(module: nn.Module) -> bool:
    """Whether it asks for them to be compiled one by one. What lies around them may then be Python of any kind."""
    return any(type(each).__name__ in getattr(module, "_repeated_blocks", ()) for each in listed(module))


def repeated_bytes(module: nn.Module) -> int:
    """The mean size of the blocks that it repeats, as a transformer does, or 0 if most of it is something else."""
    alike = defaultdict[Hashable, list[int]](list)
    for block in listed(module):
        alike[type(block), *(each.shape for each in _tensors(block))].append(weight_bytes(block))
    sizes = [size for each in alike.values() if len(each) > 1 for size in each]
    return sum(sizes) // len(sizes) if 2 * sum(sizes) > weight_bytes(module) else 0
