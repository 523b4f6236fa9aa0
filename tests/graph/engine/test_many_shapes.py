"""One plan serves a whole region of shapes, and what it gives for one does not depend on the others."""

import copy
import gc
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.graph import symbolic_graphs
from tests.graph.helpers import Function, check, randomised, reference
from tilewright.graph import pipeline, shape_caches
from tilewright.graph.codegen.kernel_set import KernelSet
from tilewright.graph.engine import engine as engines
from tilewright.graph.engine import entries
from tilewright.ir import expr, simplify

pytestmark = pytest.mark.usefixtures("exact_inference")


@pytest.fixture
def traces(monkeypatch):
    """The input shapes of each trace so far."""
    seen, capture = [], engines.capture

    def noting(owner, function, call, *rest):
        seen.append(call.shapes)
        return capture(owner, function, call, *rest)

    monkeypatch.setattr(engines, "capture", noting)
    return seen


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(32, 96), nn.Linear(32, 32), nn.LayerNorm(32)

    def forward(self, x, mask):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])
        y = self.norm(x + self.out(y.transpose(1, 2).reshape(batch, length, -1)))
        return y * y.mean(-1, keepdim=True).softmax(1) * length


def text(batch, length, dtype=torch.float32, device="cpu"):
    x = torch.randn(batch, length, 32, generator=torch.Generator().manual_seed(length))
    return x.to(device, dtype), (torch.arange(length) <= torch.arange(batch)[:, None] * 7).to(device)


class Hourglass(nn.Module):
    """Its sizes come from division and padding, and it branches on whether they divide."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(16, 16, 3, 2, 1), nn.Conv2d(32, 16, 3, padding=1)
        self.norm = nn.GroupNorm(4, 16)

    def forward(self, x):
        small = F.max_pool2d(self.norm(self.down(x)).relu(), 3, 1, 1)
        divides = x.shape[2] % 2 == 0 and x.shape[3] % 2 == 0
        large = F.interpolate(small, scale_factor=2.0) if divides else F.interpolate(small, x.shape[2:])
        return self.up(torch.cat([x, large], 1))


def test_a_new_batch_or_length_is_neither_traced_nor_lowered(target, device, traces):
    model = randomised(Encoder())
    fast = tw.accelerate(copy.deepcopy(model).to(device), target=target)
    for batch, length in [(3, 17), (2, 2), (5, 70), (17, 3), (4, 4)]:
        check(fast(*text(batch, length, device=device)), reference(model, text(batch, length)))
    assert len(traces) == 1 and not tw.engines(fast)[0].report().fallbacks


def test_a_branch_on_a_size_selects_among_a_few_plans(traces):
    model = randomised(Hourglass())
    fast, pick = tw.accelerate(copy.deepcopy(model), target="cpu"), random.Random(0)
    for _ in range(40):
        x = torch.randn(pick.randint(2, 4), 16, pick.randint(5, 30), pick.randint(5, 30))
        check(fast(x), reference(model, [x]))
    assert len(traces) == 3  # An odd height, an even one with an odd width, and both even.


def test_once_many_shapes_have_come_those_between_them_are_built_ahead(traces, tmp_path):
    def model(x):
        return x.sin() if x.shape[0] == 37 else x.cos() if x.shape[1] % 2 else x + 1

    fast = tw.accelerate(Function(model), target="cpu")
    for rows in range(14, 62, 3):
        fast(torch.randn(rows, 4 * rows % 20 + 2))
    assert len(traces) == 3  # No odd width is foreseen, but a batch of 1 is.
    x = torch.randn(37, 6)
    check(fast(x), x.sin())
    check(fast(x[:1]), x[:1] + 1)
    assert len(traces) == 3
    tw.engines(fast)[0].save(tmp_path / "engine")
    check(tw.load_engine(tmp_path / "engine")(x), x.sin())


def test_a_restart_traces_at_once_for_the_regions_met_before(traces, empty_cache):
    def model(x):
        return x.sin() if x.shape[1] % 2 else x + 1

    for count in (1, 4):
        fast = tw.accelerate(Function(model), target="cpu")
        fast(torch.randn(3, 7))
        assert len(traces) == count
        x = torch.randn(5, 2 * count)
        check(fast(x), x + 1)
    assert len(traces) == 4


def test_a_shape_has_the_same_bits_whatever_came_before(target, device):
    model, shapes = randomised(Encoder()).to(device, torch.float16), [(2, 5), (1, 33), (6, 50)]
    results = []
    for order in (shapes, shapes[::-1]):
        fast = tw.accelerate(copy.deepcopy(model), target=target)
        results.append({shape: fast(*text(*shape, torch.float16, device)) for shape in order})
    assert all(torch.equal(results[0][shape], results[1][shape]) for shape in shapes)


def test_a_result_does_not_depend_on_how_earlier_inputs_lay(traces, tmp_path):
    def model(x):
        return x * 2, x.sum((1, 2, 3))

    fast, fresh = (tw.accelerate(Function(model), target="cpu") for _ in range(2))
    last, x = torch.randn(2, 5, 5, 8).permute(0, 3, 1, 2), torch.randn(3, 8, 7, 9)
    fast(last), fast(x), fast(last[:, :4]), fast(x[..., ::2]), fast(x[:1].expand(2, -1, -1, -1))
    assert len(traces) == 2 and torch.equal(fast(x)[1], fresh(x)[1])
    tw.engines(fast)[0].save(tmp_path / "engine")
    loaded = tw.load_engine(tmp_path / "engine")
    for each in (last, x):
        assert fast(each)[0].stride() == loaded(each)[0].stride() == each.stride()
        assert torch.equal(fast(each)[1], loaded(each)[1])


def test_declared_ranges_take_the_examples_layout_with_the_batch_outermost(traces):
    image = torch.randn(5, 6, 3).permute(2, 0, 1).unsqueeze(0)  # The batch has the stride of a pixel.
    axes = {"args": ({0: Dim("batch", min=1, max=8)},)}
    engine = tw.compile_model(Function(lambda x: x * 2), (image,), target="cpu", dynamic_shapes=axes)
    result = engine(x := torch.randn(4, 3, 5, 6))
    assert len(traces) == 2 and torch.equal(result, x * 2) and result.is_contiguous(memory_format=torch.channels_last)


def test_declared_ranges_are_built_before_any_call(traces, monkeypatch):
    model, batch, length = randomised(Encoder()), Dim("batch", min=1, max=9), Dim("length", min=2, max=300)
    engine = tw.compile_model(model, text(1, 20), target="cpu", dynamic_shapes=[{0: batch, 1: length}] * 2)
    assert len(traces) == 2
    monkeypatch.setattr(KernelSet, "build", lambda *_: pytest.fail("a kernel is built"))
    for shape in [(9, 300), (1, 2), (2, 2), (1, 300), (4, 77)]:
        check(engine(*text(*shape)), reference(model, text(*shape)))
    assert len(traces) == 2
    with pytest.raises(tw.TilewrightError, match=r"`length`\) is 301, outside its declared range \[2, 300\]"):
        engine(*text(2, 301))


def test_a_range_needs_no_upper_bound_and_may_be_empty():
    model = randomised(nn.Sequential(nn.Linear(8, 24), nn.Softmax(0)))
    engine = tw.compile_model(model, (torch.randn(3, 8),), target="cpu", dynamic_shapes=({0: Dim("rows")},))
    for rows in (1, 2, 16_385, 300_001):
        x = torch.randn(rows, 8)
        check(engine(x), reference(model, [x]))
    assert engine(torch.randn(0, 8)).shape == (0, 24) and not engine.report().fallbacks


def test_a_size_that_a_kernel_is_built_for_is_pinned_and_the_others_still_vary(traces):
    fast = tw.accelerate(Function(F.scaled_dot_product_attention), target="cpu")
    for batch, keys, width in [(2, 9, 8), (3, 40, 8), (2, 9, 24), (5, 7, 24), (4, 4, 8)]:
        q, k, v = torch.randn(batch, 3, 5, width), *torch.randn(2, batch, 3, keys, width)
        check(fast(q, k, v), F.scaled_dot_product_attention(q.double(), k.double(), v.double()))
    assert len(traces) == 2


def test_a_gemm_may_vary_in_all_its_sizes(target, device, traces):
    fast = tw.accelerate(Function(lambda a, b: (a @ b).relu()), target=target)
    for m, n, k in [(20, 24, 40), (3, 5, 7), (70, 33, 130)]:
        a, b = torch.randn(m, k).half(), torch.randn(k, n).half()
        check(fast(a.to(device), b.to(device)), (a.double() @ b.double()).relu(), torch.float16)
    assert len(traces) == 1


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_at_many_sizes(seed):
    symbolic_graphs.check_graph(seed, "cpu")


def test_random_graphs_on_a_gpu_or_its_simulator(target, device):
    symbolic_graphs.check_graph(sum(map(ord, target)), target, device, range(symbolic_graphs.ORDINARY))


def test_the_kernels_for_huge_tensors_are_right_at_small_sizes(target, device):
    symbolic_graphs.check_wide(1 + sum(map(ord, target)), target, device)


@pytest.mark.slow
def test_a_random_graph_past_two_to_the_31_elements(default_target):
    symbolic_graphs.check_huge(0, default_target, "cuda" if default_target.startswith("cuda") else "cpu")


class Loop(nn.Module):
    """Python counts through a size, so each shape is a region."""

    def forward(self, x):
        return (x.view(2, len(range(x.shape[1])), 4, 4).transpose(1, 2).reshape(2, 4, -1) + 1).relu()


@pytest.mark.slow
def test_no_plan_is_dropped_for_the_number_of_shapes(traces, monkeypatch):
    monkeypatch.setattr(pipeline.Plan, "build_for", lambda *_: None)
    monkeypatch.setattr(engines.BoundCall, "run", lambda _: None)
    fast = tw.accelerate(Loop(), target="cpu")
    for length in [*range(2, 42)] * 2:
        fast(torch.ones(2, length, 16))
    assert len(traces) == 40


def test_objects_do_not_pile_up_with_shapes(monkeypatch):
    monkeypatch.setattr(entries, "MOST_BYTES", 0)
    monkeypatch.setattr(engines, "MOST_EXAMPLES", 1)
    monkeypatch.setattr(shape_caches, "MOST_ENTRIES", 0)
    fast = tw.accelerate(Loop(), target="cpu")

    def objects_after(lengths):
        for length in lengths:
            fast(torch.ones(2, length, 16))
        for each in (*vars(expr).values(), *vars(simplify).values()):
            if hasattr(each, "cache_info"):  # The tile IR's own, which are small.
                assert each.cache_info().maxsize
                each.cache_clear()
        tw.kernels.core.launch.build.cache_clear()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(9, 12))
    assert objects_after(range(12, 18)) - before < 6 * 30
