"""How the library asks for work to be done.

A library routine is ordinary host code: it makes views, allocates scratch tensors and launches kernels, all through
a `Queue`. The plain queue does each thing at once. The graph compiler's queue takes meta tensors and only records.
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
from tilewright.kernels.core.device import Machine

Traced: TypeAlias = Any  # A scalar, a buffer or a slice of a program that is being traced.
Params: TypeAlias = Sequence[Traced]
Schedule = TypeVar("Schedule", bound=Hashable)


@dataclass(frozen=True)
class Slot:
    """A size that is passed at launch, as the parameter at `position`."""

    position: int


Size: TypeAlias = int | Slot


def value_of(params: Params, size: Size) -> Traced:
    return params[size.position] if isinstance(size, Slot) else size


def extent_of(params: Params, size: Size) -> Traced:
    """The value of a size that is positive. Saying so spares the compiler the signed forms of `//` and `%`."""
    return T.max(params[size.position], 1) if isinstance(size, Slot) else size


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

    A `generic` signature leaves to the launch whatever is marked as varying, so one kernel serves many sizes.
    """

    def __init__(self, generic: bool) -> None:
        self.generic = generic
        self.types: list[TensorType | str] = []
        self.arguments: list[Tensor | int] = []

    def size(self, value: int, varies: bool = True) -> Size:
        if not (self.generic and varies):
            return value
        return Slot(self._add("int32" if abs(value) < 2**30 else "int64", value))

    def tensor(self, tensor: Tensor, varies: Sequence[bool]) -> int:
        """Adds a tensor, and gives its position. A stride varies if an axis that it steps over does."""
        varies = [self.generic and each for each in varies]
        strides = tensor.stride()
        innermost = min((stride for stride, each in zip(strides, varies, strict=True) if each and stride), default=None)
        declared = TensorType(
            tuple(None if each else extent for extent, each in zip(tensor.shape, varies, strict=True)),
            tuple(None if innermost is not None and stride > innermost else stride for stride in strides),
            dtype_name(tensor.dtype),
            "int32" if max((*tensor.shape, *strides), default=0) < 2**31 else "int64",
        )
        return self._add(declared, tensor)

    def fixed_tensor(self, tensor: Tensor) -> int:
        return self.tensor(tensor, [False] * tensor.dim())

    def _add(self, declared: TensorType | str, argument: Tensor | int) -> int:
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
    return _in_use.get(key) or _in_use.setdefault(key, JITKernel(spec.program(), target=target))


def is_built(spec: KernelSpec, target: Target) -> bool:
    return (spec, target) in _in_use


class Queue:
    """Does what it is asked at once, on real tensors."""

    def __init__(self, machine: Machine, *, generic: bool) -> None:
        self.machine, self.generic = machine, generic

    def signature(self) -> Signature:
        return Signature(self.generic)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self.machine.device)

    def launch(self, factory: Callable[..., Traced], signature: Signature, *options: Hashable) -> None:
        self.run(KernelSpec(factory, tuple(signature.types), options), signature.arguments)

    def run(self, spec: KernelSpec, arguments: Sequence[Tensor | int]) -> None:
        build(spec, self.machine.target)(*arguments)

    def familiar(
        self, family: Hashable, schedules: Sequence[Schedule], cycles: Callable[[Schedule], float]
    ) -> Sequence[Schedule]:
        """`schedules`, or one that this queue has used before for other sizes of the `family` and that is as good."""
        return schedules

    def choose(self, schedules: Sequence[Schedule], issue: Callable[["Queue", Schedule], None]) -> None:
        """Issues the work under one of `schedules`, which all give the same result and come best first."""
        issue(self, schedules[0])

    def shared(self, compute: Callable[..., Tensor], source: Tensor, *options: Hashable) -> Tensor:
        """`compute(queue, source, *options)`. A queue that knows `source` to be unchanged may reuse the result."""
        return compute(self, source, *options)
