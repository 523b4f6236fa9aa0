"""What lowering records: launches of kernel specs, on views of blocks. `link.py` makes an `Executable` of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from torch import Tensor

from tilewright.executor.executable import Block, View
from tilewright.graph.ir.nodes import ExternCall
from tilewright.kernels.core.launch import KernelSpec


@dataclass(frozen=True)
class Launch:
    """`operators` names the work of the module that the kernel does."""

    spec: KernelSpec
    arguments: tuple[View | int, ...]
    operators: tuple[str, ...] = ()

    @property
    def views(self) -> list[View]:
        return [each for each in self.arguments if isinstance(each, View)]

    def arguments_in(self, memory: Mapping[Block, Tensor]) -> list[Tensor | int]:
        return [each.of(memory) if isinstance(each, View) else each for each in self.arguments]


@dataclass(frozen=True)
class ExternStep:
    node: ExternCall
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    @property
    def views(self) -> list[View]:
        return [*self.inputs, *self.outputs]


Step: TypeAlias = Launch | ExternStep


@dataclass
class Steps:
    """`setup` runs once, and reads only constants; `run` is a call. `given` are the blocks that the module holds.

    `derived` names the weights that each call rearranges, and `updated` what a call changes.
    """

    setup: list[Step] = field(default_factory=list)
    run: list[Step] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    results: list[View] = field(default_factory=list)
    given: dict[Block, Tensor] = field(default_factory=dict)
    derived: list[str] = field(default_factory=list)
    updated: set[Block] = field(default_factory=set)
