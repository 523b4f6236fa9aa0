"""Top-k of a few short rows, such as a router's for one token, where only latency counts.

Each thread counts the entries that beat its own, which gives it its place with no round waiting for another. A block
has a whole row, so it can compute that row too, as a softmax of it.
"""

import tilewright.language as T
from tilewright.ir.size import constant, lower_bound, product, round_up
from tilewright.kernels.core.combiners import Statistic, assign
from tilewright.kernels.core.epilogue import Declared, Function, Point
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, dtype_name, extent_of
from tilewright.kernels.core.template import Arguments, Prologue
from tilewright.kernels.core.view import View
from tilewright.kernels.sorting.entries import Order

LONGEST_RANKED_ROW, MOST_RANKED_ROWS = 256, 128


def may_be_ranked(x: View) -> bool:
    """Whether its rows are short, and some launch may have few enough of them."""
    is_short = isinstance(x.shape[-1], int) and x.shape[-1] <= LONGEST_RANKED_ROW and x.itemsize <= 4
    return is_short and lower_bound(product(x.shape[:-1])) <= MOST_RANKED_ROWS


def ranking_kernel(
    types: Params,
    order: Order,
    prologue: tuple[Declared, tuple[Statistic, ...], Function],
    epilogue: Declared,
    rows: SizeParam,
    k: int,
) -> Traced:
    (elementwise, statistics, element), length, [word] = prologue, order.capacity, order.words

    @T.prim_func
    def topk(*params: list(types)) -> None:  # type: ignore[valid-type]
        with T.Kernel(extent_of(params, rows), threads=round_up(length, 32)) as row:
            results = [each.fragments((1,)) for each in statistics]
            values, entries = T.alloc_fragment((length,), dtype_name(order.dtype)), T.alloc_shared((length,), word)

            def point(column: Traced) -> Point:
                return elementwise.point(params, (row, column), [field[0] for result in results for field in result])

            for statistic, result in zip(statistics, results, strict=True):
                states = statistic.fragments((1, length))
                for column in T.Parallel(length):
                    assign(states, (0, column), statistic.state(point(column), column < length))
                statistic.combiner.reduce(states, result, 1)
            for column in T.Parallel(length):
                values[column] = element(point(column))
                entries[column] = order.entry(values[column], column, True)[0]
            for column in T.Parallel(length):
                own, place = entries[column], T.alloc_var("int32", 0)
                for other in T.unroll(length):
                    place += T.cast(entries[other] > own, "int32")
                if place < k:
                    epilogue.store(params, (row, place), (values[column], column))

    return topk


def emit_ranking(queue: Queue, arguments: Arguments, k: int, largest: bool) -> None:
    [x], [epilogue], signature = arguments.operands, arguments.epilogues, Signature()
    rows, length = product(x.shape[:-1]), constant(x.shape[-1])
    prologue = arguments.prologues.get(0) or Prologue.loading(x)
    source = prologue.elementwise.declare(signature, (rows, length), keep=()), prologue.statistics, prologue.element
    declared = epilogue.declare(signature, (rows, k), keep=(0, 1))
    queue.launch(ranking_kernel, signature, Order(x.dtype, length, largest), source, declared, signature.size(rows), k)
