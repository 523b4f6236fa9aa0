"""Builds tile IR directly, so that the back end is tested apart from the language."""

from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Buffer, Var, dense_strides, exprs, on_chip
from tilewright.ir.program import Kernel, Program
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import Region
from tilewright.runtime.cpu import CpuExecutable

THREAD = Var("thread")
whole = Region.whole


def tensor(name, shape, dtype="float32", strides=None):
    shape = exprs(shape)
    return Buffer(name, shape, DType(dtype), "global", exprs(strides) if strides else dense_strides(shape))


def tile(name, shape, dtype="float32", scope="shared"):
    return on_chip(name, shape, DType(dtype), scope)


def region(buffer, starts, shape, axes=None):
    axes = range(len(starts) - len(shape), len(starts)) if axes is None else axes
    return Region(buffer, exprs(starts), tuple(axes), exprs(shape))


def kernel(body, grid=(1,), threads=128):
    """`body` is a list of statements, or a function from the block's position to one."""
    blocks = tuple(counter("block", extent) for extent in grid)
    statements = body(*blocks) if callable(body) else body
    return Kernel("main", exprs(grid), blocks, threads, THREAD, tuple(statements))


def program(params, *kernels):
    return Program("main", tuple(params), kernels)


class Bench:
    """Collects tensors and kernels, so that many cases share one build."""

    def __init__(self):
        self.values, self.kernels = {}, []

    def tensor(self, value):
        buffer = tensor("data", value.shape, str(value.dtype).removeprefix("torch."), value.stride())
        self.values[buffer] = value
        return buffer

    def add(self, body, grid=(1,), threads=128):
        self.kernels.append(kernel(body, grid, threads))

    def run(self):
        CpuExecutable.of(program(self.values, *self.kernels))(*self.values.values())
