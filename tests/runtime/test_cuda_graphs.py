"""Our CUDA graphs and modules beside other threads, the garbage collector and the user's own captures."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import tilewright as tw
import tilewright.language as T
from tilewright.graph.codegen.plan import Plan
from tilewright.runtime import gpu_module
from tilewright.runtime.cuda_graph import CudaGraph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def adder(amount=1):
    @T.prim_func
    def add(x: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(1):
                x[i] += amount

    return tw.compile(add, target="cuda")


def zero():
    return torch.zeros(1, device="cuda")


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def counts_to_two_around(work):
    add, x = adder(), zero()
    graph = CudaGraph([lambda: add(x), work, lambda: add(x)], 0)
    assert x.item() == 0
    graph()
    assert x.item() == 2


@contextmanager
def users_capture():
    """`torch.cuda.graph` would collect garbage first."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            yield graph
        finally:
            graph.capture_end()


def network():
    layers = (each for _ in range(3) for each in (nn.Linear(256, 256), nn.LayerNorm(256)))
    return nn.Sequential(*layers).cuda().half().requires_grad_(False), torch.randn(200, 256, device="cuda").half()


def test_a_graph_takes_no_work_from_another_threads_streams():
    add, y = adder(), zero()

    def work():
        for _ in range(32):  # PyTorch's whole pool.
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                add(y.add_(1))
            stream.synchronize()

    torch.cuda.synchronize()
    counts_to_two_around(lambda: in_another_thread(work))
    assert y.item() == 64


@pytest.mark.parametrize("work", [torch.cuda.synchronize, lambda: torch.randn(4, device="cuda")], ids=["sync", "randn"])
def test_another_thread_may_do_what_a_capture_forbids(work):
    counts_to_two_around(lambda: in_another_thread(work))


def drop_a_graph_in_a_cycle(amount):
    x = zero()
    dead = [x, CudaGraph([lambda: adder(amount)(x)], 0)]
    dead[1]()
    dead.append(dead)


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


def test_a_graph_may_be_collected_while_another_is_built(no_collection):
    drop_a_graph_in_a_cycle(3)
    counts_to_two_around(gc.collect)


@pytest.mark.parametrize("where", [lambda work: work(), in_another_thread], ids=["same thread", "another"])
def test_destroying_graphs_and_modules_spares_the_users_capture(no_collection, where):
    x = zero().add_(0)
    drop_a_graph_in_a_cycle(4)
    with users_capture() as graph:
        x.add_(1)
        gc.collect()
        assert {name for name, *_ in gpu_module._retired[0]} >= {"cuGraphExecDestroy"}
        kept = where(lambda: CudaGraph([], 0))
        assert kept and not gpu_module._retired[0]
        x.add_(1)
    graph.replay()
    assert x.item() == 2


@pytest.mark.parametrize("in_a_graph", [False, True])
def test_a_kernel_that_is_still_queued_survives_its_owner(in_a_graph):
    x, add = zero(), adder(5)
    add(x)
    graph = CudaGraph([lambda add=add: add(x)], 0)
    torch.cuda._sleep(2_000_000_000)
    graph() if in_a_graph else add(x)
    del add, graph
    gc.collect()
    adder(6)(x)
    assert not gpu_module._retired[0] and x.item() == 16


def test_the_users_graph_outlives_the_kernel_that_it_captured():
    x, add = zero(), adder(7)
    with users_capture() as graph:
        add(x)
    del add
    gc.collect()
    adder(8)(x)
    graph.replay()
    assert x.item() == 15


def test_equal_cubins_with_two_sizes_of_shared_memory():
    def reverse(room):
        @T.prim_func
        def main(x: T.Tensor((128,), "float32"), y: T.Tensor((128,), "float32")):
            with T.Kernel(1, threads=128):
                s = T.alloc_shared((room,), "float32")
                for i in T.Parallel(128):
                    s[i] = x[i]
                for i in T.Parallel(128):
                    y[i] = s[127 - i]

        return tw.compile(main, out_idx=[-1], target="cuda")

    x, large, small = torch.arange(128.0, device="cuda"), reverse(20000), reverse(128)
    assert all(torch.equal(kernel(x), x.flip(0)) for kernel in (large, small, large))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_engine_runs_inside_and_beside_the_users_capture(is_loaded, tmp_path):
    module, x = network()
    engine = tw.compile_model(module, (x,))
    if is_loaded:
        engine.save(tmp_path / "engine")
        engine = tw.load_engine(tmp_path / "engine")
    wanted = engine(x)
    with users_capture() as graph:
        inside = engine(x)
        beside = in_another_thread(lambda: [engine(x) for _ in range(3)])  # The first of them builds our graph.
    torch.cuda.synchronize()
    graph.replay()
    assert all(torch.equal(each, wanted) for each in (inside, *beside))
    torch.testing.assert_close(wanted, module(x), atol=2e-2, rtol=2e-2)


def test_timing_captures_nothing():
    x = zero()

    def work():
        assert not torch.cuda.is_current_stream_capturing()
        in_another_thread(lambda: torch.randn(4, device="cuda"))
        x.add_(1)

    assert tw.profiler.do_bench(work, _n_repeat=3, backend="cudagraph") > 0


class AddsConstants(nn.Module):
    def forward(self, x):
        return x + torch.arange(1.0, 257.0, device=x.device).cumsum(0)


def test_a_stream_reads_no_constants_that_another_has_yet_to_set_up(monkeypatch):
    def late(plan, set_up=Plan.set_up):
        for each in plan.kept.values():
            each.zero_()
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        return set_up(plan)

    module, x = AddsConstants(), torch.randn(3, 256, device="cuda")
    want, engine = module(x), tw.compile_model(module, (x,))
    engine(x)  # The setup's kernels are now loaded, which might have waited for the GPU.
    engine.refresh()
    monkeypatch.setattr(Plan, "set_up", late)
    results = []
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            results.append(engine(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, [want, want])
