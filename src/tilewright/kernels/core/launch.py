"""How the library asks for work to be done.

A library routine is ordinary host code: it makes views, allocates scratch tensors and launches kernels, all through
a `Queue`. The plain queue does each thing at once. The graph compiler's queue only records.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

import tilewright.language as T
from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.targets import Target
from tilewright.ir.size import Size, ceil_div, constant, is_narrow, proves
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.view import View

Traced: TypeAlias = Any  # A scalar, a buffer or a slice of a program that is being traced.
Params: TypeAlias = Sequence[Traced]
Schedule = TypeVar("Schedule", bound=Hashable)


@dataclass(frozen=True)
class Slot:
    """A size that is passed at launch, as the parameter at `position`."""

    position: int
    is_positive: bool


SizeParam: TypeAlias = int | Slot


def value_of(params: Params, size: SizeParam) -> Traced:
    return params[size.position] if isinstance(size, Slot) and not size.is_positive else extent_of(params, size)


def extent_of(params: Params, size: SizeParam) -> Traced:
    """The value of a size that is positive. Saying so spares the compiler the signed forms of `//` and `%`."""
    return T.max(params[size.position], 1) if isinstance(size, Slot) else size


def index_type(*sizes: Size) -> str:
    """The type in which a kernel counts up to any of `sizes`."""
    return "int32" if all(map(is_narrow, sizes)) else "int64"


def start_of(piece: Traced, pieces: SizeParam, size: int, index: str) -> Traced:
    """Where one of so many `pieces` of `size` positions starts.

    The clamp changes nothing, given `index_type`. It proves that no position wraps, which spares the signed divisions.
    """
    piece, most = T.cast(piece, index), ceil_div(2 ** (T.dtype(index).bits - 2), size)
    return (T.min(piece, most) if isinstance(pieces, Slot) else piece) * size


def spread_blocks() -> None:
    """For a kernel whose few blocks each have work for a whole SM. It leaves the next kernel less room to start in."""
    T.annotate_pass_configs({"tw.schedule": {"spread": 1}})


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class TensorType:
    """An extent or a stride of `None` is read from the tensor at launch, as an `index` integer."""

    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    dtype: str
    index: str

    def annotation(self, name: str) -> Traced:
        shape, strides = (
            tuple(T.dynamic(f"{name}_{what}{axis}", self.index) if n is None else n for axis, n in enumerate(sizes))
            for what, sizes in (("extent", self.shape), ("stride", self.strides))
        )
        return T.StridedTensor(shape, strides, self.dtype)


class Signature:
    """Collects a kernel's parameters, and the arguments of one launch.

    A size, an extent or a stride is passed at launch if it is symbolic. Otherwise the kernel is built for it.
    """

    def __init__(self, *tensors: View) -> None:
        self.types: list[TensorType | str] = []
        self.arguments: list[View | Size] = []
        self._factors: dict[Size, SizeParam] = {}
        for each in tensors:
            self.tensor(each)

    def copy(self) -> "Signature":
        """One with the same parameters, to which a launch can add its own."""
        other = Signature()
        other.types, other.arguments, other._factors = [*self.types], [*self.arguments], {**self._factors}
        return other

    def size(self, value: Size) -> SizeParam:
        return value if isinstance(value, int) else Slot(self._add(index_type(value), value), proves(value > 0))

    def factor(self, value: Size) -> SizeParam:
        """A size in index arithmetic. Equal ones are one parameter, so that `x // n` and `x % n` share a division."""
        if value not in self._factors:
            self._factors[value] = self.size(value)
        return self._factors[value]

    def tensor(self, tensor: View, *, any_batch: bool = False) -> int:
        """Adds a tensor, and gives its position.

        A batch of 1 is a region of shapes by itself. With `any_batch`, that region shares the kernel with the others.
        """
        shape, strides = (tuple(x if isinstance(x, int) else None for x in xs) for xs in (tensor.shape, tensor.strides))
        shape = (None, *shape[1:]) if any_batch and None in shape else shape
        index = "int32" if all(is_narrow(each, 2**31) for each in (*tensor.shape, *tensor.strides)) else "int64"
        return self._add(TensorType(shape, strides, dtype_name(tensor.dtype), index), tensor)

    def _add(self, declared: TensorType | str, argument: View | Size) -> int:
        self.types.append(declared)
        self.arguments.append(argument)
        return len(self.types) - 1


@dataclass(frozen=True)
class KernelSpec:
    """All that decides a kernel. `factory(annotations, *options)` gives its program, if not `traced` already."""

    factory: Callable[..., Traced]
    types: tuple[TensorType | str, ...]
    options: tuple[Hashable, ...]
    traced: Traced = field(default=None, compare=False)

    def program(self) -> Traced:
        annotations = tuple(
            T.dtype(each) if isinstance(each, str) else each.annotation(f"tensor{position}")
            for position, each in enumerate(self.types)
        )
        return self.traced or self.factory(annotations, *self.options)


_in_use: WeakValueDictionary[tuple[KernelSpec, Target], JITKernel] = WeakValueDictionary()


@lru_cache(maxsize=256)
def build(spec: KernelSpec, target: Target) -> JITKernel:
    """A kernel is shared for as long as a plan holds it, or it is among the latest. Then its code is unloaded."""
    key = spec, target
    return _in_use.get(key) or _in_use.setdefault(key, JITKernel(spec.program(), target=target, check_overlap=False))


def is_built(spec: KernelSpec, target: Target) -> bool:
    return (spec, target) in _in_use


def _tensor(view: View) -> Tensor:
    assert isinstance(view.buffer, Tensor)
    shape, strides = (tuple(map(constant, each)) for each in (view.shape, view.strides))
    return view.buffer.as_strided(shape, strides, constant(view.offset))


class Queue:
    """Does what it is asked at once, on real tensors.

    If it `preloads`, even small kernels read weights before their predecessors end. That costs a plan one launch.
    """

    preloads = False

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def empty(self, shape: Sequence[Size], dtype: torch.dtype) -> View:
        return View.of(torch.empty(tuple(map(constant, shape)), dtype=dtype, device=self.machine.device))

    def launch(self, factory: Callable[..., Traced], signature: Signature, *options: Hashable) -> None:
        self.run(KernelSpec(factory, tuple(signature.types), options), tuple(signature.arguments))

    def run(self, spec: KernelSpec, arguments: Sequence[View | Size]) -> None:
        build(spec, self.machine.target)(*(_tensor(x) if isinstance(x, View) else x for x in arguments))

    def switch(self, selector: Size, cases: Sequence[Callable[["Queue"], None]]) -> None:
        """Does `cases[selector]`. Scratch that a case allocates is its own."""
        cases[constant(selector)](self)

    def choose(self, schedules: Sequence[Schedule], issue: Callable[["Queue", Schedule], None]) -> None:
        """Issues the work under one of `schedules`, which all give the same result and come best first."""
        issue(self, schedules[0])

    def shared(self, compute: Callable[..., View], sources: Sequence[View], *options: Hashable) -> View:
        """`compute(queue, sources, *options)`. A queue that knows the sources to be unchanged may reuse the result."""
        return compute(self, sources, *options)
