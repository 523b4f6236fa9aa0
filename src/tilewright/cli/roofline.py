"""The least time that a launch could take: that of its GEMMs or of its memory traffic, on this device."""

import math
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.tuning.timing import do_bench
from tilewright.ir.expr import Access, Buffer, Expr, Load, Var
from tilewright.ir.program import Program
from tilewright.ir.simplify import bounds, evaluate
from tilewright.ir.stmt import Block, For, Gemm, If, Let, Parallel, Stmt, TileOp, While
from tilewright.ir.visit import subexpressions, walk, with_ancestors
from tilewright.kernels import matmul
from tilewright.runtime.launcher import describer, used_by
from tilewright.torch_private import DisableTorchFunction

_SAMPLES = 16


@dataclass(frozen=True)
class Cost:
    """Times are in milliseconds, and None in the simulator. `flops` is None if it depends on the tensors' values."""

    flops: float | None
    bytes: int
    time: float | None = None
    least: float | None = None
    bound: str = ""

    @property
    def share(self) -> float | None:
        return self.least / self.time if self.least and self.time else None


def _gemms_in(block: Block) -> list[Gemm]:
    return [stmt for stmt in walk(block) if isinstance(stmt, Gemm)]


def _over(loops: Sequence[tuple[Var, Expr]], body: Block, values: Mapping[Var, Any]) -> float:
    """A loop that steers nothing is counted once and multiplied. Any other is sampled at a few points."""
    if not loops:
        return _flops(body, dict(values))
    (var, extent), *inner = loops
    trips = max(evaluate(extent, values), 0)
    steering = [stmt for stmt in walk(body) if isinstance(stmt, For | If | Let)]
    steers = any(var in expr.variables for stmt in steering for expr in stmt.expressions)
    count = min(trips, _SAMPLES if steers else 1)
    points = [(2 * k + 1) * trips // (2 * count) for k in range(count)]
    return float(trips * statistics.fmean([_over(inner, body, {**values, var: point}) for point in points] or [0]))


def _flops(block: Block, values: dict[Var, Any]) -> float:
    total = 0.0
    for stmt in block:
        if isinstance(stmt, Let):
            try:
                values[stmt.var] = evaluate(stmt.value, values)
            except (LookupError, ZeroDivisionError):
                values.pop(stmt.var, None)
        elif isinstance(stmt, Gemm):
            total += 2 * math.prod(stmt.dst.sizes) * stmt.a.sizes[1]
        elif not _gemms_in((stmt,)):
            continue
        elif isinstance(stmt, For):
            total += _over([(stmt.var, stmt.extent)], stmt.body, values)
        elif isinstance(stmt, If):
            total += _flops(stmt.body if evaluate(stmt.condition, values) else stmt.orelse, values)
        else:
            raise LookupError(stmt)
    return total


def _most_elements(program: Program, values: Mapping[Var, Any]) -> Counter[Buffer]:
    """At most how many of each tensor's elements are moved, which for a gather or a cache is far fewer than all."""

    def longest(extent: Expr) -> Any:
        try:
            return max(evaluate(extent, values), 0)
        except (LookupError, ZeroDivisionError):
            return max(bounds(extent)[1], 0)

    def trips(stmt: Stmt) -> Any:
        extents = stmt.extents if isinstance(stmt, Parallel) else [stmt.extent] if isinstance(stmt, For) else []
        return sys.maxsize if isinstance(stmt, While) else math.prod(map(longest, extents))

    found = Counter[Buffer]()
    for kernel in program.kernels:
        for stmt, around in with_ancestors(kernel.body):
            times = math.prod(map(longest, kernel.grid)) * math.prod(map(trips, around))
            if not any(isinstance(each, Parallel) for each in around):
                times *= math.prod(map(longest, stmt.dst.shape)) if isinstance(stmt, TileOp) else kernel.threads
            for access in (each for each in subexpressions(*stmt.expressions) if isinstance(each, Access)):
                found[access.buffer] += times if isinstance(access, Load) else sys.maxsize
            found.update(dict.fromkeys((*stmt.inputs, *stmt.outputs), times))
    return found


def time_of(function: Callable[[], object], device: str, budget: float, summary: str = "median") -> float:
    with DisableTorchFunction():  # The CPU's stand-in for a GPU would be timed too.
        return float(do_bench(function, warmup=budget / 4, rep=budget, return_mode=summary, device=device))


@cache
def bytes_per_ms(device: str) -> float:
    source = torch.ones(1 << 30 if device == "cuda" else 1 << 26, dtype=torch.uint8, device=device)
    copy = source.clone()
    return 2 * source.numel() / time_of(lambda: copy.copy_(source), device, 100, "min")


@cache
def flops_per_ms(device: str, element_bytes: int) -> float:
    """Tensor cores' rate halves with each doubling of the width. The cpu target multiplies every type in float32."""
    size, dtype = (4096, torch.float16) if device == "cuda" else (768, torch.float32)
    a = torch.randn(size, size, dtype=dtype, device=device)
    gemms = [lambda: a @ a, *[lambda: matmul(a, a, target="cpu")] * (device == "cpu")]  # MKL is slow on some CPUs.
    least = min(time_of(each, device, 100, "min") for each in gemms)
    return 2 * size**3 / least * (2 / element_bytes if device == "cuda" else 1)


def cost_of(kernel: JITKernel, arguments: Sequence[Any], *, budget: float) -> Cost:
    """No element of a tensor counts twice, and each `T.gemm` with its padding. Timing takes `budget` milliseconds."""
    program = kernel.program
    described = describer(program, kernel.out_idx)(_meta, *arguments)
    values = dict(zip(program.arguments, described, strict=True))
    scalars = {var: value for var, value in values.items() if isinstance(var, Var)}
    most = _most_elements(program, scalars)
    traffic = sum(min(_distinct_bytes(values[each]), most[each] * each.dtype.bytes) for each in used_by(program))
    try:
        flops = sum(_over([*zip(each.blocks, each.grid, strict=True)], each.body, scalars) for each in program.kernels)
    except (LookupError, ZeroDivisionError):
        flops = None
    if kernel.target.startswith("sim"):
        return Cost(flops, traffic)
    device = next((each.device.type for each in arguments if isinstance(each, torch.Tensor)), kernel.device_kind)
    with torch.inference_mode():
        time = time_of(lambda: kernel(*arguments), device, budget)
    if flops is None:
        return Cost(flops, traffic, time)
    widths = [gemm.a.buffer.dtype.bytes for each in program.kernels for gemm in _gemms_in(each.body)]
    for_gemms = flops / flops_per_ms(device, min(widths)) if widths else 0.0
    least, bound = max((for_gemms, "compute"), (traffic / bytes_per_ms(device), "memory"))
    return Cost(flops, traffic, time, least, bound)


def _meta(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _distinct_bytes(tensor: torch.Tensor) -> int:
    extents = (
        extent if stride else min(extent, 1) for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return math.prod(extents) * tensor.itemsize
