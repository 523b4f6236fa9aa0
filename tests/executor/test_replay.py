"""Which shapes get CUDA graphs, and that a graph launches what a plain call would."""

import ctypes
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tilewright.backends.cuda.module import Launch
from tilewright.executor import replay
from tilewright.executor.executable import Block, Executable, KernelLaunch, View
from tilewright.executor.executor import Executor
from tilewright.executor.replay import PRICE, Replayer
from tilewright.ir import host
from tilewright.ir.dtypes import INT64
from tilewright.runtime.cuda import GpuKernel

LAUNCHES = 4


@pytest.fixture
def server(gpu, streams):
    """Serves a length through a chain of launches, each of which reads what the one before it wrote."""
    n, launch = host.symbol("n"), Launch("step", (0, 1, 2), host.argument(2), 32, 0)
    kernel = GpuKernel("step", "sm_90a", (9, 0), b"\x7fELF", (None, None, INT64), (launch,))
    views = [View(Block(str(k), n * 4), torch.float32, (n,), (1,), 0) for k in range(LAUNCHES + 1)]
    steps = tuple(KernelLaunch(kernel, (views[k], views[k + 1], n)) for k in range(LAUNCHES))
    executable = Executable(steps, (views[0],), (views[-1],), symbols={"n": (0, 0)})
    executor, replayer = Executor(executable, torch.device("cpu")), Replayer()
    gpu.parameter_types = [ctypes.c_int64] * 3

    def serve(*lengths):
        """Gives how many graphs were built, and how many were launched."""
        gpu.calls.clear()
        for length in lengths:
            gpu.launches.clear()
            inputs = [torch.ones(length)]
            [result] = replayer.run((executor, length), executor.instance(inputs), inputs, {})
            read, written, sizes = zip(*(each.parameters for each in gpu.launches), strict=True)
            assert read[1:] == written[:-1] and sizes == (length,) * LAUNCHES and result.shape == (length,)
            assert all(abs(a - b) >= 4 * length for a, b in zip(read, written, strict=True))
        return gpu.calls.count("cuGraphCreate"), gpu.calls.count("cuGraphLaunch")

    return SimpleNamespace(serve=serve, replayer=replayer, executor=executor)


def test_a_first_shape_gets_its_graph_at_once_and_later_ones_earn_theirs(server):
    assert [server.serve(500) for _ in range(3)] == [(0, 0), (1, 1), (0, 1)]
    assert server.serve(*[7] * (PRICE - 1)) == (0, 0)
    assert server.serve(7, 500, 7) == (1, 3)


def test_shapes_that_recur_by_chance_build_few_graphs(server):
    draw = random.Random(0)
    lengths = [draw.randint(2, 400) for _ in range(400)]
    assert len(lengths) - len(set(lengths)) > 100 and server.serve(*lengths)[0] < 5


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_cycle_of_more_shapes_than_fit_keeps_its_graphs_until_it_ends(server, monkeypatch, repeats):
    monkeypatch.setattr(replay, "MOST_GRAPH_BYTES", 40 * LAUNCHES * replay.BYTES_PER_NODE)
    cycle = [length for length in range(100, 50, -1) for _ in range(repeats)]
    assert server.serve(*cycle * PRICE)[0] == 40
    assert server.serve(*cycle * 3) == (0, 40 * 3 * repeats)
    assert server.serve(*[5, 6] * (PRICE + 1)) == (2, 4) and len(server.replayer._recordings) == 40


def test_the_arena_grows_seldom_and_only_for_shapes_that_recur(server):
    server.serve(1000, 1000)
    assert server.serve(100_000, 1000) == (0, 1) and server.replayer._arena[0].numel() < 20_000
    sizes = set()
    for length in range(1000, 11_000, 100):
        server.serve(*[length] * PRICE)
        sizes.add(server.replayer._arena[0].numel())
    assert len(sizes) < 8


def test_what_is_remembered_of_shapes_is_bounded(server, monkeypatch):
    monkeypatch.setattr(replay, "MOST_VISIT_BYTES", 10 * replay.BYTES_PER_VISITOR)
    server.serve(*range(2, 100))
    assert len(server.replayer._visits) == 10
    server.replayer.forget(server.executor)
    assert not server.replayer._visits and server.replayer._arena is None


def test_graphs_outlast_the_building_of_more_cases(server):
    server.serve(9, 9)
    server.executor.complete([replace(step) for step in server.executor.executable.steps])
    assert server.serve(9) == (0, 1)
