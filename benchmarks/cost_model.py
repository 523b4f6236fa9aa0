"""The GEMM cost model's predictions beside measured times, on random linear layers. Needs a GPU.

For each shape it times the model's first few choices as the yardstick does, in a CUDA graph with the L2 cache flushed.
The time of an empty launch, by the same method, is added to each prediction.
"""

import argparse
import math
import random
import statistics
from functools import partial

import torch

from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.columns import Columns
from tilewright.kernels.gemm.cost_model import SUSTAINED_CLOCK, cycles
from tilewright.kernels.gemm.dense import DenseGemm
from tilewright.kernels.gemm.template import Gemm
from tilewright.runtime import driver

MOST_ELEMENTS = 2**25


def microseconds(function, flush):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(11)]
    for start, end in pairs:
        flush.max()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * start.elapsed_time(end) for start, end in pairs)


def random_shape(r):
    def spread(low, high):
        return round(math.exp(r.uniform(math.log(low), math.log(high))))

    n, k = 64 * spread(2, 128), 64 * spread(2, 64)
    return spread(2, MOST_ELEMENTS // max(n, k)), n, k


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--choices", type=int, default=3)
    args = parser.parse_args()
    r, machine = random.Random(args.seed), Machine.find("cuda", torch.device("cuda"))
    flush, one = torch.ones(2**26, device="cuda", dtype=torch.int32), torch.ones(1, device="cuda")
    hertz = SUSTAINED_CLOCK * driver.clock_hertz(torch.cuda.current_device())
    launch, errors, losses = microseconds(one.zero_, flush), [], []
    for _ in range(args.count):
        (m, n, k), dtype = random_shape(r), r.choice([torch.float16] * 3 + [torch.float32])
        a, b, out = (View.of(torch.randn(shape, device="cuda", dtype=dtype)) for shape in ((m, k), (n, k), (m, n)))
        arguments, segments = Arguments([a, b], [Epilogue.storing(out)]), ((Columns(0, 0, (n,)),),)
        gemm, emit = DenseGemm(arguments, segments, dtype, None, machine), Gemm(dtype, segments=segments).emit
        choices = gemm.schedules[: args.choices]
        predicted = launch + 1e6 * cycles(gemm.problem, machine, choices)[:, 0] / hertz
        measured = [microseconds(partial(emit, Queue(machine), arguments, each), flush) for each in choices]
        errors += [abs(guess / time - 1) for guess, time in zip(predicted, measured, strict=True)]
        losses.append(measured[0] / min(measured) - 1)
        cells = (f"{guess:8.1f} /{time:7.1f}" for guess, time in zip(predicted, measured, strict=True))
        print(f"{f'{m}x{n}x{k}':18}{str(dtype)[6:]:9}", *cells, " us predicted / measured", flush=True)
    median, ninth = statistics.median(errors), statistics.quantiles(errors, n=10)[-1]
    print(f"The median error is {median:.1%}, and nine in ten are within {ninth:.1%}.")
    print(f"The first choice is {statistics.mean(losses):.1%} slower than the fastest of them, on average.")


if __name__ == "__main__":
    main()
