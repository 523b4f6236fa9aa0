"""What the CUDA driver does before a kernel starts: checks the launch, and encodes its arguments.

The limits are those of `cuLaunchKernelEx`, `cuTensorMapEncodeTiled` and `cuTensorMapEncodeIm2col`.
"""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewright.backends.cuda.chips import CHIPS
from tilewright.backends.cuda.module import Launch, TensorMap
from tilewright.errors import KernelFault
from tilewright.ir import host
from tilewright.ir.expr import Buffer, Expr, Var, const
from tilewright.sim import abi


def check_launch(launch: Launch, arch: str, blocks: int) -> None:
    chip = CHIPS[arch]
    most_in_cluster = 16 if chip.capability >= (9, 0) else 1
    rules = {
        f"a block has 1 to 1024 threads, not {launch.threads}": 1 <= launch.threads <= 1024,
        f"a cluster on {arch} cannot have {launch.cluster} blocks": 1 <= launch.cluster <= most_in_cluster,
        f"{blocks} blocks do not make whole clusters of {launch.cluster}": blocks % max(launch.cluster, 1) == 0,
        f"a grid has fewer than 2^31 blocks, not {blocks}": blocks < 1 << 31,
        f"{arch} does not have {launch.shared_bytes} bytes of shared memory": launch.shared_bytes <= chip.shared_bytes,
    }
    for rule, holds in rules.items():
        if not holds:
            raise KernelFault(f"illegal launch of `{launch.name}`: {rule}")


def _encode_tensor(name: str, tensor: torch.Tensor) -> abi.Tensor:
    size = tensor.element_size()
    axes = [(stride * size, extent) for stride, extent in zip(tensor.stride(), tensor.shape, strict=True)]
    axes = sorted((stride, extent) for stride, extent in axes if stride and extent > 1)
    span, has_gaps, overlaps = size, False, False
    for stride, extent in axes:
        has_gaps |= stride > span
        overlaps |= stride < span
        span += stride * (extent - 1)
    # Where axes overlap, an offset does not tell the indices, so only the span is checked.
    if overlaps or not has_gaps:
        axes = []
    strides, sizes = ((ctypes.c_int64 * len(axes))(*(axis[part] for axis in reversed(axes))) for part in (0, 1))
    return abi.Tensor(name.encode(), tensor.data_ptr(), span if tensor.numel() else 0, size, len(axes), sizes, strides)


def _broken_rules(spec: TensorMap, address: int, sizes: list[int], strides: list[int]) -> Iterator[str]:
    rank, row_bytes = len(sizes), spec.box[0] * spec.element_bytes
    if not 1 <= rank <= 5 or len(strides) != rank - 1 or len(spec.box) != (2 if spec.im2col else rank):
        yield f"the rank must be 1 to 5, and sizes {sizes}, strides {strides} and box {spec.box} must agree on it"
    if spec.element_bytes not in (1, 2, 4, 8) or spec.swizzle not in (16, 32, 64, 128):
        yield f"there are no elements of {spec.element_bytes} bytes with a swizzle of {spec.swizzle}"
    if spec.tf32 and spec.element_bytes != 4:
        yield "only elements of 4 bytes can be rounded to TF32"
    if address % 16:
        yield "the tensor must start at a multiple of 16 bytes"
    if any(stride % 16 or not 0 <= stride < 1 << 40 for stride in strides):
        yield f"strides must be multiples of 16 bytes below 2^40, not {strides}"
    if any(not 1 <= size <= 1 << 32 for size in sizes):
        yield f"sizes must be 1 to 2^32, not {sizes}"
    limits = (256, 1024) if spec.im2col else (256,) * 5
    if any(not 1 <= side <= limit for side, limit in zip(spec.box, limits, strict=False)):
        yield f"the box {spec.box} exceeds {limits[: len(spec.box)]}"
    if row_bytes % 16:
        yield f"a row of the box must be a multiple of 16 bytes, not {row_bytes}"
    if spec.swizzle > 16 and row_bytes > spec.swizzle:
        yield f"a row of the box has {row_bytes} bytes, more than the swizzle span of {spec.swizzle}"
    if spec.swizzle > 16 and row_bytes < spec.swizzle:
        yield f"a row of {row_bytes} bytes under a swizzle span of {spec.swizzle} is not simulated"
    if mode := spec.im2col:
        if rank < 3 or (len(mode.lower), len(mode.upper), len(mode.steps)) != (rank - 2, rank - 2, rank):
            yield "im2col mode takes three to five dimensions, a step for each, and corners for all but C and N"
        limit = {3: 32768, 4: 128, 5: 16}[rank]
        if any(not -limit <= corner < limit for corner in (*mode.lower, *mode.upper)):
            yield f"corners must be {-limit} to {limit - 1}, not {mode.lower} and {mode.upper}"
        if any(not 1 <= step <= 8 for step in mode.steps) or mode.steps[0] != 1 or mode.steps[-1] != 1:
            yield f"steps must be 1 to 8 for W, H and D, and 1 for C and N, not {mode.steps}"
        if any(size + upper <= lower for size, lower, upper in zip(sizes[1:-1], mode.lower, mode.upper, strict=True)):
            yield f"the corners {mode.lower} and {mode.upper} enclose no pixel"


def _encode_map(spec: TensorMap, tensor: abi.Tensor, sizes: list[int], strides: list[int]) -> abi.Map:
    for rule in _broken_rules(spec, tensor.data or 0, sizes, strides):
        raise KernelFault(f"illegal tensor map of `{tensor.name.decode()}`: {rule}")
    head = (spec.argument, spec.element_bytes, len(sizes), spec.swizzle, spec.im2col is not None, spec.tf32)
    shape = (tuple(sizes), (spec.element_bytes, *strides))
    if mode := spec.im2col:
        walk = tuple(mode.lower), tuple(mode.upper), tuple(mode.steps[1:-1])
        return abi.Map(*head, *shape, (*spec.box, 1, 1, 1), *walk)
    return abi.Map(*head, *shape, tuple(spec.box))


class Arguments:
    """The values of one call, as the core takes them. `tensors` has an entry for each, which is empty for a scalar."""

    def __init__(self, declared: Sequence[Buffer | Var], values: Sequence[Any]) -> None:
        self._declared, self._values = declared, values
        self._names = {f"a{position}": value for position, value in enumerate(values)}
        self._kept: list[object] = []  # What the addresses that were handed out point at.
        self.tensors = (abi.Tensor * len(values))()
        for position, (argument, value) in enumerate(zip(declared, values, strict=True)):
            elements = value if isinstance(argument, Buffer) else torch.empty(0, device="cpu")
            self.tensors[position] = _encode_tensor(argument.name, elements)

    def evaluate(self, expr: Expr) -> int:
        return int(host.evaluate(expr, self._names))

    def address(self, parameter: int | TensorMap) -> int:
        """Where the value of a kernel's parameter lies, for as long as this object lives."""
        if isinstance(parameter, TensorMap):
            sizes, strides = (list(map(self.evaluate, part)) for part in (parameter.sizes, parameter.strides))
            handle = ctypes.pointer(_encode_map(parameter, self.tensors[parameter.argument], sizes, strides))
            self._kept.append(handle)
            return ctypes.addressof(handle)
        argument = self._declared[parameter]
        if isinstance(argument, Buffer):
            return ctypes.addressof(self.tensors[parameter]) + abi.Tensor.address.offset
        rounded = const(self._values[parameter], argument.dtype).value
        scalar = torch.tensor(rounded, dtype=argument.dtype.as_torch(), device="cpu")
        self._kept.append(scalar)
        return scalar.data_ptr()
