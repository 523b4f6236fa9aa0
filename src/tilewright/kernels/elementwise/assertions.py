"""A kernel that does nothing but assert conditions on data, such as that indices are in range."""

from collections.abc import Sequence
from dataclasses import dataclass

import tilewright.language as T
from tilewright.ir.size import ceil_div, maximum, product
from tilewright.kernels.core.epilogue import Declared, Epilogue, Function
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, index_type, start_of

THREADS = 256


@dataclass(frozen=True)
class Assertion:
    """`condition` must hold at every position of `epilogue`, which has no outputs."""

    epilogue: Epilogue
    condition: Function
    message: str


def assertions_kernel(
    types: Params,
    declared: Sequence[tuple[Declared, SizeParam, Function, str]],
    blocks: SizeParam,
    tile: int,
    index: str,
) -> Traced:
    @T.prim_func
    def assertions(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(extent_of(params, blocks), threads=THREADS) as block:
            for epilogue, count, condition, message in declared:
                for i in T.Parallel(tile):
                    position = start_of(block, blocks, tile, index) + i
                    if position < extent_of(params, count):
                        T.device_assert(condition(epilogue.point(params, (position, 0))), message)

    return assertions


def run_assertions(queue: Queue, assertions: Sequence[Assertion]) -> None:
    """One launch serves them all, whatever their shapes."""
    signature, counts = Signature(), [product(each.epilogue.shape) for each in assertions]
    declared = tuple(
        (each.epilogue.declare(signature, (count, 1), keep=()), signature.size(count), each.condition, each.message)
        for each, count in zip(assertions, counts, strict=True)
    )
    tile = 4096 if queue.machine.is_cpu else THREADS
    blocks = signature.size(ceil_div(maximum(*counts), tile))
    queue.launch(assertions_kernel, signature, declared, blocks, tile, index_type(*counts))
