"""What lowering records: launches of kernel specs, on views of blocks. `link.py` makes an `Executable` of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from torch import Tensor

from tilewright.executor.executable import Block, Choice, Size, View
from tilewright.graph.ir.nodes import ExternCall
from tilewright.ir.expr import Expr
from tilewright.ir.size import host_expr, resolved
from tilewright.kernels.core.launch import KernelSpec


class Facts(NamedTuple):
    """What has been proved of a size: its bounds, and a number that divides it."""

    low: float
    high: float
    divisor: int


@dataclass(frozen=True)
class Launch:
    """The kernel does the work of `operators`, in the submodule `layer`. `facts` has the arguments' symbolic sizes."""

    spec: KernelSpec
    arguments: tuple[View | Size, ...]
    operators: tuple[str, ...] = ()
    facts: Mapping[Expr, Facts] = field(default_factory=dict, compare=False, repr=False)
    layer: str = ""

    @property
    def label(self) -> str:
        return f"{self.layer}: " * bool(self.layer) + ", ".join(self.operators)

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

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(host_expr(resolved(size)) for size in self.node.sizes)


Step: TypeAlias = Launch | ExternStep


@dataclass
class Steps:
    """`setup` runs once, and reads only constants; `run` is a call. `given` are the blocks that the module holds.

    `derived` names the weights that each call rearranges, and `updated` what a call changes. `symbols` and `guards`
    are as in an `Executable`. The setup has no symbolic size.
    """

    setup: list[Step | Choice[Step]] = field(default_factory=list)
    run: list[Step | Choice[Step]] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    results: list[View] = field(default_factory=list)
    given: dict[Block, Tensor] = field(default_factory=dict)
    derived: list[str] = field(default_factory=list)
    updated: set[Block] = field(default_factory=set)
    symbols: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    guards: tuple[Expr, ...] = ()
