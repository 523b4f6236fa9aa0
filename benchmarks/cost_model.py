"""The GEMM cost model's predictions beside measured times, on random linear layers. Needs a GPU.

For each shape it times the model's first few choices as the yardstick does, in a CUDA graph with the L2 cache flushed.
The time of an empty launch, by the same method, is added to each prediction.

With `--sweep FILE` it needs no GPU, and takes the dense GEMMs' times that `sweep.py --json` wrote on Hopper.
"""

import argparse
import json
import math
import random
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.columns import Columns
from tilewright.kernels.gemm.cost_model import SUSTAINED_CLOCK, cycles
from tilewright.kernels.gemm.dense import DenseGemm
from tilewright.kernels.gemm.skinny_heuristics import LARGEST_SKINNY_M
from tilewright.kernels.gemm.template import Gemm
from tilewright.runtime import driver

MOST_ELEMENTS = 2**25
HOPPER_HERTZ, HOPPER_LAUNCH_US, HOPPER_BANDWIDTH = 1.98e9, 3.9, {"H100": 3.35e12, "H200": 4.8e12}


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


def dense_gemm(a, b, machine):
    """With its arguments and its template. `b` has a row for each column of the result."""
    out, segments = a.new_empty((*a.shape[:-1], b.shape[-2])), ((Columns(0, 0, (b.shape[-2],)),),)
    arguments = Arguments([View.of(a), View.of(b)], [Epilogue.storing(View.of(out))])
    return DenseGemm(arguments, segments, a.dtype, None, machine), arguments, Gemm(a.dtype, segments=segments)


def print_errors(errors):
    median, ninth = statistics.median(errors), statistics.quantiles(errors, n=10)[-1]
    print(f"Over {len(errors)} times the median error is {median:.1%}, and nine in ten are within {ninth:.1%}.")


def check_sweep(path, card):
    """Leaves out what the skinny kernel serves, and operands that are padded first. Epilogues are priced as plain."""
    machine, errors = Machine.find("cuda -arch=sm_90a", torch.device("meta")), []
    machine = replace(
        machine, rates=replace(machine.rates, dram_bytes=HOPPER_BANDWIDTH[card] / HOPPER_HERTZ / machine.sms)
    )
    for row in (each for each in map(json.loads, path.open()) if each["family"] in ("linear", "matmul")):
        sizes, _, flips = row["name"].partition(" ")
        (*batch, m, n, k), flips = map(int, sizes.split("x")), flips if row["family"] == "matmul" else "nt"
        if m <= LARGEST_SKINNY_M or n % 8 or k % 8:
            continue
        empty = partial(torch.empty, device="meta", dtype=getattr(torch, row["dtype"]))
        a = empty(*batch, k, m).mT if flips[0] == "t" else empty(*batch, m, k)
        b = empty(*batch, n, k) if flips[1] == "t" else empty(*batch, k, n).mT
        gemm, time = dense_gemm(a, b, machine)[0], row["results"]["engine"]["us"]
        predicted = 1e6 * cycles(gemm.problem, machine, gemm.schedules[:1]).item() / (SUSTAINED_CLOCK * HOPPER_HERTZ)
        errors.append(abs((HOPPER_LAUNCH_US + predicted) / time - 1))
        print(
            f"{row['name']:24}{row['dtype']:9}{HOPPER_LAUNCH_US + predicted:8.1f} /{time:7.1f} us predicted / measured"
        )
    print_errors(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--choices", type=int, default=3)
    parser.add_argument("--sweep", type=Path)
    parser.add_argument("--card", choices=HOPPER_BANDWIDTH, default="H100", help="the one that the sweep ran on")
    args = parser.parse_args()
    if args.sweep:
        return check_sweep(args.sweep, args.card)
    r, machine = random.Random(args.seed), Machine.find("cuda", torch.device("cuda"))
    flush, one = torch.ones(2**26, device="cuda", dtype=torch.int32), torch.ones(1, device="cuda")
    hertz = SUSTAINED_CLOCK * driver.clock_hertz(torch.cuda.current_device())
    launch, errors, losses = microseconds(one.zero_, flush), [], []
    for _ in range(args.count):
        (m, n, k), dtype = random_shape(r), r.choice([torch.float16] * 3 + [torch.float32])
        a, b = (torch.randn(rows, k, device="cuda", dtype=dtype) for rows in (m, n))
        gemm, arguments, template = dense_gemm(a, b, machine)
        choices, emit = gemm.schedules[: args.choices], template.emit
        predicted = launch + 1e6 * cycles(gemm.problem, machine, choices)[:, 0] / hertz
        measured = [microseconds(partial(emit, Queue(machine), arguments, each), flush) for each in choices]
        errors += [abs(guess / time - 1) for guess, time in zip(predicted, measured, strict=True)]
        losses.append(measured[0] / min(measured) - 1)
        cells = (f"{guess:8.1f} /{time:7.1f}" for guess, time in zip(predicted, measured, strict=True))
        print(f"{f'{m}x{n}x{k}':18}{str(dtype)[6:]:9}", *cells, " us predicted / measured", flush=True)
    print_errors(errors)
    print(f"The first choice is {statistics.mean(losses):.1%} slower than the fastest of them, on average.")


if __name__ == "__main__":
    main()
