"""The launcher's slow paths: what to accept when a quick test of an argument fails, and what to say otherwise."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.utils.dlpack

from tilewright.errors import ArgumentError
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.printer import python_text
from tilewright.ir.program import Program
from tilewright.passes.aliases import alias_number, alias_obstacle

_MOST_OVERLAP_WORK = 1000  # Beyond this, two interleaved views are taken to overlap.


def limits(var: Var) -> tuple[int, int]:
    """The least and the greatest value of an integer argument."""
    low, high = var.dtype.limits
    return int(max(low, var.low)), int(min(high, var.high))


def types_of(program: Program) -> tuple[DType | None, ...]:
    """The type of each scalar among the program's arguments, and None for each tensor."""
    return tuple(argument.dtype if isinstance(argument, Var) else None for argument in program.arguments)


def span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory a view reaches over."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def overlaps_itself(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements of a view may be one in memory: some stride does not step over all the smaller ones."""
    reach = 0
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in sizes
        reach += stride * (size - 1)
    return False


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def as_tensor(value: Any) -> Any:
    """Another library's array as a tensor over the same memory. Anything else is returned as it is."""
    if isinstance(value, torch.Tensor) or not is_array(value):
        return value
    kind = f"{type(value).__module__}.{type(value).__name__}"
    if any(stride < 0 for stride in getattr(value, "strides", ())):  # PyTorch would end the process.
        raise ArgumentError(f"a kernel cannot take a {kind} with negative strides", help="pass a copy of it")
    try:
        return torch.utils.dlpack.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"a {kind} cannot be shared through DLPack", note=str(error)) from None


def is_read_only(array: Any) -> bool:
    """NumPy has a flag for that. JAX has none, and says it by offering `.at` for updates."""
    return not array.flags.writeable if isinstance(array, np.ndarray) else hasattr(array, "at")


def may_share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors may have an element in common. Different columns of one matrix do not."""

    def unread_array(tensor: torch.Tensor) -> Any:
        strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
        form = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"|V{tensor.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=form | {"data": (tensor.data_ptr(), True)}))

    if a.device != b.device or not (a.numel() and b.numel()):
        return False
    return np.may_share_memory(unread_array(a), unread_array(b), _MOST_OVERLAP_WORK)  # type: ignore[arg-type]


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    strides = [stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True) if extent > 1]
    return tensor.data_ptr(), tensor.itemsize, tensor.shape, strides


class Arguments:
    """The rules for the arguments of one program. An `index` is a position in `program.arguments`.

    `origins` names the tensor that each run-time size is read from.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Buffer | Var],
        origins: Mapping[Var, Buffer],
        written: Collection[Buffer],
    ) -> None:
        self._program, self._inputs, self._origins, self._written = program, inputs, origins, written
        self._obstacles: dict[tuple[int, int], str | None] = {}

    def _error(self, index: int, problem: str, **extras: str) -> ArgumentError:
        argument = self._program.arguments[index]
        span = (argument.span if isinstance(argument, Buffer) else None) or self._program.span
        role = "argument" if argument in self._inputs else "size" if isinstance(argument, Var) else "output"
        return ArgumentError(f"{role} `{argument.name}` of `{self._program.name}` {problem}", span, **extras)

    def _tensor(self, index: int) -> Buffer:
        tensor = self._program.arguments[index]
        assert isinstance(tensor, Buffer)
        return tensor

    def _declared(self, sizes: Sequence[Expr], values: Sequence[int]) -> tuple[str, str]:
        """A declared shape or strides in words, and where its symbols got their values."""
        symbols = sorted({var for size in sizes for var in size.variables}, key=lambda var: var.name)
        if not symbols:
            return str(tuple(values)), ""
        texts = ", ".join(python_text(size, {var: var.name for var in symbols}) for size in sizes)
        origins = [f"`{var.name}` is read from `{self._origins[var].name}`" for var in symbols if var in self._origins]
        return f"({texts}), which is {tuple(values)} in this call", ", ".join(origins)

    def wrong_count(self, given: Sequence[object]) -> ArgumentError:
        names = ", ".join(argument.name for argument in self._inputs)
        outputs = ", ".join(param.name for param in self._program.params if param not in self._inputs)
        return ArgumentError(
            f"`{self._program.name}` takes {len(self._inputs)} argument(s) ({names}), but was given {len(given)}",
            self._program.span,
            note=f"out_idx has the kernel allocate and return {outputs}" * bool(outputs),
        )

    def with_tensor(self, index: int, given: Sequence[Any]) -> list[Any]:
        """The arguments of a call, one of which is no torch.Tensor, with a tensor in its place."""
        argument = self._program.arguments[index]
        position = self._inputs.index(argument)
        value = given[position]
        if value is None:
            raise self._error(index, "is None, but the kernel uses it")
        if not is_array(value):
            raise self._error(index, f"must be a torch.Tensor or a DLPack array, not {type(value).__name__}")
        if argument in self._written and is_read_only(value):
            raise self._error(index, "is written, but is a read-only array", help="make it an output, with out_idx")
        return [*given[:position], as_tensor(value), *given[position + 1 :]]

    def wrong_dtype(self, index: int, value: torch.Tensor) -> ArgumentError:
        given = str(value.dtype).removeprefix("torch.")
        return self._error(index, f"has dtype {given}, but is declared {self._tensor(index).dtype}")

    def wrong_device(self, given: Sequence[object], kind: str, target: str) -> ArgumentError:
        pairs = zip(self._inputs, given, strict=True)
        devices = {argument: value.device for argument, value in pairs if isinstance(value, torch.Tensor)}
        home = next((argument for argument, device in devices.items() if device.type == kind), None)
        stray = next(argument for argument, device in devices.items() if home is None or device != devices[home])
        reason = f'target "{target}" takes {kind} tensors' if home is None else f"`{home.name}` is on {devices[home]}"
        return self._error(self._program.arguments.index(stray), f"is on device {devices[stray]}, but {reason}")

    def wrong_rank(self, index: int, value: torch.Tensor) -> ArgumentError:
        rank = len(self._tensor(index).shape)
        return self._error(
            index, f"has shape {tuple(value.shape)}, of rank {value.dim()}, but is declared of rank {rank}"
        )

    def wrong_shape(self, index: int, value: torch.Tensor, expected: Sequence[int]) -> ArgumentError:
        declared, note = self._declared(self._tensor(index).shape, expected)
        return self._error(index, f"has shape {tuple(value.shape)}, but is declared {declared}", note=note)

    def negative_shape(self, index: int, shape: Sequence[int]) -> ArgumentError:
        declared, note = self._declared(self._tensor(index).shape, shape)
        return self._error(index, f"would have a negative extent: its shape is {declared}", note=note)

    def odd_size(self, index: int, size: int) -> ArgumentError:
        return self._error(index, f"has two elements in each byte, so its rows cannot be {size} long or apart")

    def too_long(self, index: int) -> ArgumentError:
        help = 'declare its sizes with T.dynamic(name, "int64")'
        return self._error(index, "has an extent or a stride that does not fit int32", help=help)

    def not_contiguous(self, index: int, value: torch.Tensor) -> ArgumentError:
        return self._error(
            index,
            f"is not contiguous: its shape is {tuple(value.shape)} and its strides are {value.stride()}",
            help="pass `.contiguous()` of it, or declare it a T.StridedTensor",
        )

    def check_strides(self, index: int, value: torch.Tensor, expected: Sequence[int]) -> None:
        """A stride means nothing along an extent of 1 or in an empty tensor, and PyTorch leaves any number there."""
        axes = zip(value.shape, value.stride(), expected, strict=True)
        if value.numel() and any(extent > 1 and stride != wanted for extent, stride, wanted in axes):
            declared, note = self._declared(self._tensor(index).strides, expected)
            raise self._error(index, f"has strides {value.stride()}, but is declared with {declared}", note=note)

    def check_writable(self, index: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        if overlaps_itself(shape, strides):
            raise self._error(
                index,
                f"is written, but its elements may overlap: its shape is {tuple(shape)} and its strides {strides}",
                help="pass `.contiguous()` of it",
            )

    def overlap(self, index: int, other: int, value: torch.Tensor, other_value: torch.Tensor) -> int:
        """For two tensors whose stretches of memory meet: the launcher's bit for their being one tensor, or else 0."""
        name = self._tensor(other).name
        if _layout(value) != _layout(other_value):
            if not may_share_memory(value, other_value):
                return 0
            reason = "two arguments may be the same tensor, but may not share a part of their memory"
        else:
            if (index, other) not in self._obstacles:
                self._obstacles[index, other] = alias_obstacle(self._program, self._tensor(index), self._tensor(other))
            if (obstacle := self._obstacles[index, other]) is None or not value.numel():
                return 1 << alias_number(self._program, index, other)
            reason = obstacle
        problem = f"overlaps `{name}`, and the kernel writes one of them"
        raise self._error(index, problem, note=reason, help="pass `.clone()` of the one that is read")

    def negated_view(self, index: int) -> ArgumentError:
        return self._error(index, "is a lazily negated view", help="pass `.resolve_neg()` of it")

    def unreadable(self, error: Exception) -> ArgumentError:
        message = f"`{self._program.name}` takes only ordinary tensors, with strides and storage"
        return ArgumentError(message, self._program.span, note=str(error))

    def scalar(self, index: int, value: Any) -> int | float:
        """A number of another class, such as NumPy's, as a plain one."""
        dtype = self._program.arguments[index].dtype
        whole = isinstance(value, numbers.Integral | np.bool_)
        if dtype.is_float and (whole or isinstance(value, numbers.Real)):
            try:
                return float(value)
            except OverflowError:
                return math.inf if value > 0 else -math.inf
        if whole and (dtype.is_integer or value in (0, 1)):
            return int(value) if dtype.is_integer else bool(value)
        given = "a tensor" if isinstance(value, torch.Tensor) else f"{value!r:.40}"
        raise self._error(index, f"must be a Python number of type {dtype}, not {given}")

    def out_of_range(self, index: int, value: int) -> ArgumentError:
        var = self._program.arguments[index]
        assert isinstance(var, Var)
        low, high = limits(var)
        note = f"it is read from `{self._origins[var].name}`" if var in self._origins else ""
        if low <= value <= high:
            return self._error(index, f"is {value}, but must be a multiple of {var.divisor}", note=note)
        wider = f'declare it as T.dynamic("{var.name}", "int64")' * (bool(note) and value > var.dtype.limits[1])
        return self._error(index, f"is {value}, outside its {var.dtype} range [{low}, {high}]", note=note, help=wider)

    def absent(self, index: int) -> int:
        var = self._program.arguments[index]
        assert isinstance(var, Var)
        raise self._error(index, f"is read from `{self._origins[var].name}`, which therefore cannot be None")
