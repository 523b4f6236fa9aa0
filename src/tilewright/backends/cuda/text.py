"""Writes thread IR as CUDA C++, and describes how to launch it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.backends.c_text import C_TYPES, CWriter, string_literal
from tilewright.backends.cuda.access import is_speculable, masked_load, without_branches
from tilewright.backends.cuda.chips import Chip, Feature
from tilewright.backends.cuda.lower import ThreadKernel
from tilewright.backends.cuda.mma.wgmma_header import wgmma_header
from tilewright.backends.cuda.module import Allocation, CudaModule, Launch, TensorMap
from tilewright.backends.cuda.schedule import Schedule
from tilewright.backends.cuda.thread_ir import Declare, intrinsic, pointer
from tilewright.errors import Remark
from tilewright.ir import host
from tilewright.ir.expr import TRUE, ZERO, Access, Address, Buffer, Expr, Extern, Var
from tilewright.ir.program import Program
from tilewright.ir.stmt import Assert, Atomic, Evaluate, For, Let, Stmt, Store
from tilewright.ir.visit import buffers_in, subexpressions, variables_in, walk
from tilewright.layouts.registers import Layout

_ATOMICS = {"+": "add", "min": "min", "max": "max", "&": "and", "|": "or", "^": "xor", "=": "exchange"}
# NVRTC has no headers. "external.cuh" stands in for these.
_REPLACED_INCLUDE = re.compile(r'#[ \t]*include[ \t]*[<"](cuda(_fp16|_bf16|_runtime)?\.h|stdint\.h|cstdint)[>"]')
_INSTRUCTIONS = {
    "tma_load": "TMA load", "tma_load_evict_first": "TMA load",
    "tma_multicast": "TMA multicast", "tma_im2col": "TMA im2col", "tma_store": "TMA store",
    "tma_add": "TMA reduction",
    "copy_async": "cp.async", "load_matrices": "ldmatrix", "store_matrices": "stmatrix", "mma": "mma.sync",
    "mma_sparse": "mma.sp", "shuffle_xor": "shuffle", "load_vector": "vector load", "load_vector_if": "vector load",
    "store_vector": "vector store",
}  # fmt: skip


@dataclass(frozen=True)
class LoweredKernel:
    threads: ThreadKernel
    schedule: Schedule
    blocks: Expr
    notes: tuple[str, ...]
    remarks: tuple[Remark, ...]
    constants: tuple[Buffer, ...]
    layouts: Mapping[Buffer, Layout]


class _CudaWriter(CWriter):
    has_wgmma = False  # Of the kernel that is being written.

    def access(self, access: Access) -> str:
        buffer, (offset,) = access.buffer, access.indices
        name = self.name(buffer)
        if isinstance(access, Address) and buffer.absolute:
            return self._at_address(buffer, offset)
        if isinstance(access, Address):
            return name if offset is ZERO else f"&{name}[{self.expr(offset)}]"
        if buffer.scope in ("global", "shared"):
            return f"tw::load({self.access(Address(buffer, access.indices))})"
        return name if buffer.scope == "local" and not buffer.shape else f"{name}[{self.expr(offset)}]"

    def _ranked(self, expr: Expr) -> tuple[str, int]:
        load, mask = masked_load(expr) or (None, TRUE)
        if load is not None and mask is not TRUE and load.buffer.scope == "global" and is_speculable(load.indices[0]):
            expr = Extern("tw::load_if", (Address(load.buffer, load.indices), without_branches(mask)), load.dtype)
        return super()._ranked(expr)

    def stmt(self, stmt: Stmt) -> None:
        match stmt:
            case Declare(buffer, count, first):
                is_array = buffer.scope == "fragment" or buffer.shape
                declaration = f"{C_TYPES[buffer.dtype]} {self.name(buffer)}"
                declaration += "" if first is None else f" = {self.expr(first)}"
                self.line(f"alignas(16) {declaration}[{count}];" if is_array else f"{declaration};")
            case Store(Buffer(scope="global" | "shared") as buffer, (offset,), value):
                self.line(f"tw::store({self.expr(pointer(buffer, offset))}, {self.expr(value)});")
            case Store(buffer, indices, value):
                self.line(f"{self.expr(buffer[indices])} = {self.expr(value)};")
            case Atomic(op, buffer, (offset,), value, order, var):
                update = Extern(f"tw::atomic_{_ATOMICS[op]}", (pointer(buffer, offset), value), buffer.dtype)
                fence = Evaluate(intrinsic("fence_device"))
                releases, acquires = order not in ("relaxed", "acquire"), order not in ("relaxed", "release")
                self.block(
                    [fence] * releases + [Evaluate(update) if var is None else Let(var, update)] + [fence] * acquires
                )
            case Evaluate(value, _, Buffer() as result):
                self.stmt(Store(result, (ZERO,), value))
            case Assert(condition, message):
                where = f"{stmt.span}: " if stmt.span else ""
                stop = "trap" if stmt.terse and self.has_wgmma else "fail"
                report = string_literal(f"{where}assertion failed: {message}")
                self.line(f"if (!({self.expr(condition)})) tw::{stop}({report});")
            case For():
                if stmt.unroll or stmt.stages:
                    self.line("#pragma unroll" if stmt.unroll else "#pragma unroll 1")
                super().stmt(stmt)
            case _:
                super().stmt(stmt)

    def kernel(self, program: Program, lowered: LoweredKernel, chip: Chip) -> Launch:
        kernel, schedule = lowered.threads, lowered.schedule
        self.has_wgmma = bool(kernel.wgmma_forms)
        names = {each: f"a{index}" for index, each in enumerate(program.arguments) if isinstance(each, Var)}
        used = {*buffers_in(kernel.body), *variables_in(kernel.body)}
        written = {buffer for each in program.kernels for stmt in each.body for buffer in stmt.effects.writes}
        parameters: dict[int | TensorMap, str] = {}
        for spec, var in kernel.maps.items():
            parameters[spec.describe(program.arguments.index(spec.tensor), names)] = (
                f"TW_PARAMETER tw::TensorMap {self.name(var)}"
            )
        for index, argument in enumerate(program.arguments):
            if argument in used:
                kind = C_TYPES[argument.dtype]
                # A pointer is not __restrict__: that lets ptxas lift a load above the wait for the previous kernel.
                if isinstance(argument, Buffer):
                    kind = f"{kind}*" if argument in written else f"const {kind}*"
                parameters[index] = f"{kind} {self.name(argument)}"
        name = self.name.fresh(f"{kernel.name}_kernel")
        self.line("")
        self.line(f"TW_KERNEL({kernel.threads}, {kernel.min_blocks})")
        with self.braces(f"{name}({', '.join(parameters.values())})"):
            for buffer, place in kernel.shared.items():
                self.line(f"auto* const {self.name(buffer)} = tw::shared<{C_TYPES[buffer.dtype]}>({place.start});")
            self.block(kernel.body)
        return Launch(
            name,
            tuple(parameters),
            host.renamed(lowered.blocks, names),
            kernel.threads,
            schedule.shared_bytes,
            schedule.scheduler.cluster,
            schedule.scheduler.persistent or schedule.scheduler.cooperative,
            chip.has(Feature.DEPENDENT_LAUNCH) and not schedule.scheduler.cooperative,
            tuple(Allocation(b.name, self.name(b), place.start, len(place)) for b, place in kernel.shared.items()),
            _instructions(kernel),
            lowered.notes,
            lowered.remarks,
            tuple(map(program.arguments.index, lowered.constants)),
            schedule.may_halve,
            schedule.scheduler.cooperative,
            schedule.lone_bytes,
        )


def _instructions(kernel: ThreadKernel) -> tuple[str, ...]:
    calls = subexpressions(*(stmt.value for stmt in walk(kernel.body) if isinstance(stmt, Evaluate | Let)))
    names = (call.name.removeprefix("tw::").partition("<")[0] for call in calls if isinstance(call, Extern))
    gemms = (
        f"wgmma{'.sp' * form.sparse} {form.shape}" + " (A in registers)" * form.a_in_registers
        for form in kernel.wgmma_forms
    )
    return tuple(dict.fromkeys((*gemms, *(_INSTRUCTIONS[name] for name in names if name in _INSTRUCTIONS))))


def write_module(program: Program, kernels: Sequence[LoweredKernel], chip: Chip) -> CudaModule:
    # No name of ours may hide one of the user's own C++.
    writer = _CudaWriter(re.findall(r"[A-Za-z_]\w*", " ".join(program.sources)))
    if program.sources:
        writer.line("#define TW_EXPLICIT")
    if not chip.has(Feature.BF16):
        writer.line("#define TW_WITHOUT_BF16")
    writer.include("tile.cuh", (kernel.threads.body for kernel in kernels))
    for source in program.sources:
        for line in ('#include "external.cuh"', *_REPLACED_INCLUDE.sub("", source).splitlines()):
            writer.line(line)
    launches = tuple(writer.kernel(program, kernel, chip) for kernel in kernels)
    header = wgmma_header(form for kernel in kernels for form in kernel.threads.wgmma_forms)
    return CudaModule(chip.arch, "\n".join(writer.lines) + "\n", header, launches, tuple(writer.spans))
