"""The same elementwise work on many tensors in one launch: an optimiser's step, or autocast's copies of the weights.

A block takes a chunk of one tensor. Only its loads and its stores depend on which, so the arithmetic stands once.
Every load comes before every store, and so an output may be one of the operands.
"""

from collections.abc import Hashable, Sequence
from functools import partial

import tilewright.language as T
from tilewright.ir.size import ceil_div, constant, is_narrow, is_symbolic, product
from tilewright.kernels.core.epilogue import Epilogue, Function, Point
from tilewright.kernels.core.launch import Params, Queue, Signature, Traced
from tilewright.kernels.core.tiles import Tiles, dispatch
from tilewright.kernels.core.view import View, contiguous_strides, same_strides
from tilewright.kernels.elementwise.pointwise import run_pointwise

THREADS, CHUNK = 256, 2048
MOST_TENSORS, MOST_PARAMS = 64, 240  # Of a launch. All its code is unrolled, and its parameters must fit in 4 KiB.


def multi_tensor_kernel(
    types: Params,
    functions: Sequence[Function],
    are_scalars: Sequence[bool],
    slots: Sequence[Sequence[int]],
    counts: Sequence[int],
) -> Traced:
    """Each row of `slots` has one epilogue's operands and then its outputs, which take `counts` blocks."""
    first = len(are_scalars)

    @T.macro
    def load(chunks: Params, tensors: Params, chunk: Traced) -> None:
        for held, tensor, is_scalar in zip(chunks, tensors, are_scalars, strict=False):
            if is_scalar:
                held[0] = tensor[0]
            else:
                for i in T.Parallel(CHUNK):
                    held[i] = tensor[chunk * CHUNK + i]

    @T.macro
    def store(chunks: Params, tensors: Params, chunk: Traced) -> None:
        for held, tensor in zip(chunks[first:], tensors[first:], strict=True):
            for i in T.Parallel(CHUNK):
                tensor[chunk * CHUNK + i] = held[i]

    def allocated(tensor: Traced, is_scalar: bool) -> Traced:
        return T.alloc_local((1,), tensor.dtype) if is_scalar else T.alloc_fragment((CHUNK,), tensor.dtype)

    @T.prim_func
    def multi_tensor(*params: list(types)) -> None:  # type: ignore[valid-type]
        rows = [[params[slot] for slot in row] for row in slots]
        with T.Kernel(sum(counts), threads=THREADS) as block:
            chunks = list(map(allocated, rows[0], (*are_scalars, *(False for _ in functions))))
            dispatch([Tiles(n, partial(load, chunks, row)) for n, row in zip(counts, rows, strict=True)], block)
            for i in T.Parallel(CHUNK):
                operands = [x[0] if is_scalar else x[i] for x, is_scalar in zip(chunks, are_scalars, strict=False)]
                for held, function in zip(chunks[first:], functions, strict=True):
                    held[i] = function(Point((), operands, (), ()))
            dispatch([Tiles(n, partial(store, chunks, row)) for n, row in zip(counts, rows, strict=True)], block)

    return multi_tensor


def _is_scalar(view: View) -> bool:
    return all(size == 1 or stride == 0 for size, stride in zip(view.shape, view.strides, strict=True))


def is_flat(epilogue: Epilogue) -> bool:
    """Whether all its tensors are contiguous or scalars, of sizes that are known."""
    shape, dense = epilogue.shape, contiguous_strides(epilogue.shape)
    if epilogue.tables or epilogue.counted or epilogue.scatters or epilogue.sizes or is_symbolic(*shape):
        return False
    whole = (*epilogue.outputs, *(each for each in epilogue.operands if not _is_scalar(each)))
    are_dense = all(same_strides(shape, view.strides, dense) for view in whole)
    return are_dense and 0 not in shape and is_narrow(product(shape))


def run_multi_tensor(queue: Queue, epilogues: Sequence[Epilogue]) -> None:
    """Evaluates epilogues that do not depend on each other. Only one that `is_flat` may overwrite its operands."""
    alike: dict[Hashable, list[Epilogue]] = {}
    for each in epilogues:
        if is_flat(each):
            views = (*each.operands, *each.outputs)
            kind = each.functions, tuple(map(_is_scalar, each.operands)), tuple(view.dtype for view in views)
            alike.setdefault(kind, []).append(each)
        else:
            run_pointwise(queue, each)
    for batch in alike.values():
        most = min(MOST_TENSORS, MOST_PARAMS // (len(batch[0].operands) + len(batch[0].outputs)))
        share = ceil_div(len(batch), ceil_div(len(batch), most))
        for start in range(0, len(batch), share):
            _launch(queue, batch[start : start + share])


def _launch(queue: Queue, epilogues: Sequence[Epilogue]) -> None:
    signature, known = Signature(), dict[Hashable, int]()

    def slot(view: View) -> int:
        flat = view.as_strided((1 if _is_scalar(view) else product(view.shape),), (1,), view.offset)
        if (key := (flat.buffer, flat.offset, flat.shape)) not in known:
            known[key] = signature.tensor(flat)
        return known[key]

    slots = tuple(tuple(map(slot, (*each.operands, *each.outputs))) for each in epilogues)
    counts = tuple(ceil_div(constant(product(each.shape)), CHUNK) for each in epilogues)
    are_scalars = tuple(map(_is_scalar, epilogues[0].operands))
    queue.launch(multi_tensor_kernel, signature, epilogues[0].functions, are_scalars, slots, counts)
