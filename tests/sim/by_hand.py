"""Launches the hand-written CUDA in kernels/, without the compiler."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from tilewright.backends.cuda.mma.wgmma_header import WgmmaForm, wgmma_header
from tilewright.backends.cuda.module import Allocation, CudaModule, Launch, TensorMap
from tilewright.errors import Span
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Buffer, Var, const, exprs
from tilewright.ir.program import Program
from tilewright.runtime.cuda import CudaExecutable
from tilewright.runtime.simulated import SimExecutable

KERNELS = Path(__file__).parent / "kernels"
TYPES = {"f16": "float16", "bf16": "bfloat16", "float": "float32", "i8": "int8", "e4m3": "float8_e4m3fn",
         "e5m2": "float8_e5m2"}  # fmt: skip


def dtype_of(c_type):
    return DType(TYPES[c_type]).as_torch()


def _forms(source):
    """The wgmma forms that a source asks for, in comments such as `// form: 64 f16 f16 0 0 1`."""
    for n, a, b, *flags in map(str.split, re.findall(r"// form: (.*)", source)):
        yield WgmmaForm(int(n), DType(TYPES[a]), DType(TYPES[b]), *(flag == "1" for flag in flags))


@cache
def module_of(file, instances=""):
    """A module with no launches yet. Each line is its own span. `instances` is text that follows the file's."""
    source = (KERNELS / file).read_text() + instances
    spans = tuple(Span(str(KERNELS / file), number + 1) for number in range(source.count("\n")))
    return CudaModule("sm_90a", source, wgmma_header(_forms(source)), (), spans)


def tiled(argument, tensor, box, swizzle=16):
    """A tensor map of `tensor`, with `box` in PyTorch's order of axes."""
    size = tensor.element_size()
    sizes, strides = reversed(tensor.shape), (stride * size for stride in reversed(tensor.stride()[:-1]))
    return TensorMap(argument, size, exprs(sizes), exprs(strides), tuple(reversed(box)), swizzle)


def _parameter(name, value):
    if isinstance(value, torch.Tensor):
        return Buffer(name, (), DType(str(value.dtype).removeprefix("torch.")), "global")
    return Var(name, DType("float32" if isinstance(value, float) else "int32"))


def _to_gpu(value):
    """A copy with the same strides and the same surroundings."""
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage().cuda()
    return torch.empty(0, dtype=value.dtype, device="cuda").set_(
        storage, value.storage_offset(), value.shape, value.stride()
    )


def run(module, name, arguments, *, on="sim", parameters=None, blocks=1, threads=32, shared_bytes=0, **options):
    """Runs one kernel. `arguments` maps names to CPU tensors and scalars; the tensors are updated in place."""
    parameters = tuple(range(len(arguments))) if parameters is None else tuple(parameters)
    module = replace(module, launches=(Launch(name, parameters, const(blocks), threads, shared_bytes, **options),))
    program = Program(name, tuple(_parameter(*item) for item in arguments.items()), ())
    if on == "sim":
        return SimExecutable(program, module)(*arguments.values())
    copies = [_to_gpu(value) for value in arguments.values()]
    CudaExecutable(program, module)(*copies)
    torch.cuda.synchronize()
    for value, copy in zip(arguments.values(), copies, strict=True):
        if isinstance(value, torch.Tensor):
            value.untyped_storage().copy_(copy.untyped_storage())


def allocations(**places):
    """Buffers by identifier, each with its offset and size. The user's name is the identifier in capitals."""
    return tuple(Allocation(identifier.upper(), identifier, *place) for identifier, place in places.items())


def gemm(planted, *, on="sim", m=300, n=200, k=264):
    """Runs "gemm.cu" with one of the faults that it lists. Returns its result and the right one."""
    module = module_of("gemm.cu")
    faults = re.findall(r"\w+", re.search(r"enum \{(.*?)\}", module.source, re.DOTALL)[1])
    a, b, c = (torch.randint(-2, 3, shape).half() for shape in ((m, k), (n, k), (m, n)))
    run(
        module,
        "gemm",
        {"a": a, "b": b, "c": c, "m": m, "n": n, "k": k, "planted": faults.index(planted)},
        on=on,
        parameters=(tiled(0, a, (128, 64), 128), tiled(1, b, (32, 64), 128), tiled(2, c, (16, 64), 128), 3, 4, 5, 6),
        blocks=2 * -(-m // 256) * -(-n // 64),
        threads=384,
        shared_bytes=65568,
        cluster=2,
        persistent=True,
        allocations=allocations(
            a_tiles=(0, 32768), b_tiles=(32768, 16384), subtiles=(49152, 16384), full=(65536, 16), empty=(65552, 16)
        ),
    )
    return c, (a.float() @ b.float().T).half()
