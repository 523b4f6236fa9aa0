"""What a saved plan requires of a call's tensors besides their shapes, because the module's Python depended on it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tilewright.executor.arguments import tags_of
from tilewright.executor.executable import Sizes
from tilewright.ir import host


def identities(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, the position of the first that is the same object."""
    first: dict[int, int] = {}
    return [first.setdefault(id(tensor), position) for position, tensor in enumerate(tensors)]


def tags_in_words(tensor: Tensor) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in sorted(tags_of(tensor).items()))


@dataclass(frozen=True)
class ArgumentGuards:
    """`same` has the `identities` that were traced, and `also` the others that are served, or None for all.

    `strides` has those that an input must have, or None if any will do. With `offsets`, each input must start where
    its storage does. `tags` has the attributes of each input, as `tags_in_words` gives them, or is None if any will do.
    """

    same: list[int]
    also: list[list[int]] | None
    strides: list[list[host.Tree] | None]
    offsets: bool
    tags: list[str] | None

    def serves(self, same: list[int]) -> bool:
        return same == self.same or self.also is None or same in self.also

    def misfit(self, tensors: Sequence[Tensor], sizes: Sizes) -> tuple[int, str] | None:
        """The position of an input that is not as it must be, and how it should be."""
        for position, (tensor, trees) in enumerate(zip(tensors, self.strides, strict=True)):
            strides = trees and tuple(host.evaluate(host.from_tree(tree), sizes) for tree in trees)
            if strides and tensor.stride() != strides:
                return position, f"have the strides {strides}, not {tensor.stride()}"
            if self.offsets and tensor.storage_offset():
                return position, "start where its storage does"
            if self.tags is not None and (found := tags_in_words(tensor)) != self.tags[position]:
                return position, f"have the attributes ({self.tags[position]}), not ({found})"
        return None
