"""Inputs made from a program's signature, for the profiler and the autotuner."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

import torch

from tilewright.errors import ArgumentError
from tilewright.ir import host
from tilewright.ir.expr import Buffer, Expr, Var, dense_strides
from tilewright.ir.program import Program
from tilewright.runtime.arguments import span


class TensorSupplyType(Enum):
    """How generated tensors are filled."""

    Integer = 1  # Whole numbers from -2 to 2, or from 0 if the type is unsigned.
    Uniform = 2  # From -1 to 1.
    Normal = 3  # Mean -1 and deviation 1, as in TileLang.
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7  # Uniform for floats, else Integer.


def random_tensor(shape: Sequence[int], dtype: torch.dtype, supply: TensorSupplyType, device: str) -> torch.Tensor:
    if dtype is torch.float4_e2m1fn_x2:  # PyTorch cannot convert to it. Every byte is a pair of finite values.
        low, high = {TensorSupplyType.Zero: (0, 0), TensorSupplyType.One: (0x22, 0x22)}.get(supply, (0, 0xFF))
        return torch.randint(low, high + 1, tuple(shape), dtype=torch.uint8, device=device).view(dtype)
    values = torch.empty(shape, dtype=torch.float32, device=device)
    if supply in (TensorSupplyType.Zero, TensorSupplyType.One):
        values.fill_(supply is TensorSupplyType.One)
    elif supply is TensorSupplyType.Integer or not dtype.is_floating_point:
        values.random_(-2 if dtype.is_signed else 0, 2 if dtype is torch.bool else 3)
    elif supply in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        values.normal_(-1 if supply is TensorSupplyType.Normal else 0)
    else:
        values.uniform_(-1, 1)
    return values.to(dtype)


def make_inputs(
    program: Program, outputs: Sequence[int], supply: TensorSupplyType, device: str, known: Mapping[str, Any]
) -> list[Any]:
    """Arguments for a call. `known` gives run-time sizes and scalars by name; any other scalar is 1."""

    def evaluate(sizes: Iterable[Expr]) -> list[int]:
        try:
            return [host.evaluate(size, known) for size in sizes]
        except KeyError as error:
            name = error.args[0]
            raise ArgumentError(
                f"inputs for `{program.name}` cannot be made up, because `{name}` is only known at run time",
                program.span,
                help=f'pass input_tensors, or dynamic_symbolic_constraints={{"{name}": ...}}; '
                "when tuning, pass supply_prog or use set_autotune_inputs",
            ) from None

    def tensor(param: Buffer) -> torch.Tensor:
        shape = evaluate(param.shape)
        pairs = zip(param.strides, dense_strides(param.shape), strict=True)
        strides = evaluate([dense if isinstance(own, Var) and own.name not in known else own for own, dense in pairs])
        return random_tensor([span(shape, strides)], param.dtype.as_torch(), supply, device).as_strided(shape, strides)

    inputs = (param for index, param in enumerate(program.params) if index not in outputs)
    return [tensor(param) if isinstance(param, Buffer) else known.get(param.name, 1) for param in inputs]


def copies(values: Iterable[Any]) -> list[Any]:
    """The values with each tensor copied, strides and all."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        stretch = tensor.detach().as_strided([span(tensor.shape, tensor.stride())], [1])
        return stretch.clone().as_strided(tensor.shape, tensor.stride())

    return [copy(value) if isinstance(value, torch.Tensor) else value for value in values]
