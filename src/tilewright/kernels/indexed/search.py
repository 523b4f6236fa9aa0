"""Binary search in sorted rows, with a thread for each value. Neighbours share their first probes, which L1 serves."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import tilewright.language as T
from tilewright.ir.size import ceil_div
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, index_type
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type

THREADS = 256


def search_kernel(
    types: Params, rows: Access, values: Access, epilogue: Declared, sizes: Sequence[SizeParam], index: str, right: bool
) -> Traced:
    @T.prim_func
    def search(*params: list(types)) -> None:  # type: ignore[valid-type]
        blocks, total, count, length = (extent_of(params, each) for each in sizes)
        with T.Kernel(blocks, threads=THREADS) as block:
            for thread in T.Parallel(THREADS):
                position = T.cast(block, index) * THREADS + thread
                if position < total:
                    row, column = position // count, position % count
                    value = values.load(params, (row, column))
                    low, high = T.alloc_var(index, 0), T.alloc_var(index, length)
                    while low < high:
                        middle = low + (high - low) // 2
                        probe = rows.load(params, (row, middle))
                        if probe > value if right else probe >= value:
                            high = middle
                        else:
                            low = middle + 1
                    epilogue.store(params, (row, column), [low])

    return search


@dataclass(frozen=True)
class Search(Template[None]):
    """Takes sorted (rows, length) and (rows, count) values of one dtype. Gives each value the first place in its row
    whose element is no less, or with `right` is greater. As in PyTorch, a NaN's place is the row's end."""

    right: bool

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("strided"), Operand("strided")]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        return [Result(types[1].shape, torch.int64, epilogue=0)]

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        (rows, values), [epilogue], signature = arguments.operands, arguments.epilogues, Signature()
        accesses = [Space(signature, each.shape, each.shape).access(each) for each in (rows, values)]
        total, declared = values.numel(), epilogue.declare(signature, values.shape, keep=(0, 1))
        sizes = tuple(map(signature.size, (ceil_div(total, THREADS), total, values.shape[1], rows.shape[1])))
        queue.launch(search_kernel, signature, *accesses, declared, sizes, index_type(total, rows.shape[1]), self.right)
