"""Decides which loads go by TMA."""

from dataclasses import replace

from tilewright.backends.cuda.chips import Feature
from tilewright.backends.cuda.gather import find_gathers
from tilewright.backends.cuda.module import CudaOptions
from tilewright.backends.cuda.passes.tma_pipeline import choose_tma_buffers
from tilewright.backends.cuda.resources import SPARE_REGISTERS, consumer_register_limit, register_limit
from tilewright.backends.cuda.shared_layouts import shared_layouts
from tilewright.backends.cuda.tma import boxes_of
from tilewright.errors import Remark
from tilewright.ir.expr import Buffer, Const
from tilewright.ir.program import MOST_THREADS, WARP, Kernel
from tilewright.ir.stmt import Copy, For, Stmt, TileOp
from tilewright.ir.visit import splice, walk
from tilewright.layouts.shared import shared_layout
from tilewright.passes.dataflow import read_only
from tilewright.passes.machine import AsyncGemm, GatherRows
from tilewright.passes.multibuffering import is_transfer

MOST_BOXES = 32


def can_issue(load: Copy, kernel: Kernel, options: CudaOptions, unaligned: frozenset[Buffer]) -> bool:
    """Whether TMA can do a copy that the program itself ties to a barrier, whatever then reads the buffer."""
    if not (options.chip.has(Feature.TMA) and is_transfer(load) and load.src.buffer in read_only(kernel)):
        return False
    layout = shared_layout(load.dst.buffer)
    return layout == shared_layout(load.dst.buffer, for_wgmma=True) and not isinstance(
        boxes_of(load, layout, unaligned), str
    )


def choose_tma_loads(
    kernel: Kernel, options: CudaOptions, unaligned: frozenset[Buffer], remarks: list[Remark]
) -> frozenset[Buffer]:
    """A producer pays for itself only in a kernel that has a pipelined loop or a wgmma."""
    pays = any(isinstance(stmt, AsyncGemm) or (isinstance(stmt, For) and stmt.stages) for stmt in walk(kernel.body))
    if not (pays and options.chip.has(Feature.TMA) and options.insert_barriers):
        return frozenset()
    layouts = shared_layouts(kernel)
    accumulators = (stmt.grid.accumulator() for stmt in walk(kernel.body) if isinstance(stmt, AsyncGemm))
    registers = SPARE_REGISTERS + max((layout.register_count for layout in accumulators), default=0)

    def obstacle(load: Stmt) -> str | None:
        if kernel.threads % WARP or kernel.threads + WARP > MOST_THREADS:
            return f"no producer warp can be added to {kernel.threads} threads"
        if consumer_register_limit(options.chip, kernel.threads) < registers <= register_limit(kernel.threads):
            return "a producer warp would take registers that an accumulator needs"
        if isinstance(load, GatherRows):
            return None
        if isinstance(load, TileOp) and not all(isinstance(start, Const) for start in load.dst.starts):
            return "the part that is filled is not fixed"
        boxes = boxes_of(load, layouts[load.outputs[0]], unaligned)
        return boxes if isinstance(boxes, str) else "it would take too many boxes" if len(boxes) > MOST_BOXES else None

    return choose_tma_buffers(kernel, obstacle, remarks)


def hand_gathers_to_producer(kernel: Kernel, options: CudaOptions, unaligned: frozenset[Buffer]) -> Kernel:
    """Turns the loops that gather rows into `GatherRows`, where the kernel has a producer that can run them."""
    if not (gathers := find_gathers(kernel, unaligned)):
        return kernel
    tried = replace(kernel, body=splice(kernel.body, {loop: (op,) for loop, op in gathers.items()}))
    by_producer, gathered = choose_tma_loads(tried, options, unaligned, []), {op.dst.buffer for op in gathers.values()}
    return tried if gathered < by_producer else kernel
