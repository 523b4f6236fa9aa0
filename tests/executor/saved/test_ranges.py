"""A saved engine takes every shape in its ranges, and says what it takes."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.executor.saved.test_engines import DEVICE, Function
from tilewright.executor.saved import file

pytestmark = pytest.mark.usefixtures("exact_inference")


@pytest.fixture
def through_a_file(tmp_path):
    def loaded(function, *inputs, axes):
        tw.compile_model(Function(function), inputs, dynamic_shapes={"args": axes}).save(tmp_path / "engine")
        return tw.load_engine(tmp_path / "engine")

    return loaded


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def test_a_range_with_no_end_takes_every_branch_and_returns_its_sizes(through_a_file):
    def function(x):
        return x * 2 if len(x) % 3 else x - 1, x.shape, {"twice": 2 * len(x)}

    loaded = through_a_file(function, randn(4, 2), axes=({0: Dim("n")},))
    for x in (randn(n, 2) for n in (0, 1, 2, 3, 5, 999, 1000)):
        (found, *sizes), (wanted, *plain) = loaded(x), function(x)
        assert torch.equal(found, wanted) and sizes == plain
    [signature] = loaded.signatures
    assert signature.arguments == {"args": ((torch.float32, ("n", 2)),)} and signature.ranges == {"n": (0, math.inf)}
    assert str(loaded).endswith("which takes\n  (args=(float32[n, 2],)) for n >= 0")
    for n in (2**28 + 1, 2**29 - 1, 2**29, 2**30 + 1, 3 * 2**30):
        sizes = ((x.executor, x.executor.sizes_for([torch.empty(n, 2, device="meta")])) for x in loaded._plans)
        assert any(executor.instance_at(found) for executor, found in sizes if found is not None)


def test_shapes_at_which_pytorch_fails_are_left_out(through_a_file):
    loaded = through_a_file(lambda x: x.view(-1, 4).sum(1), randn(8), axes=({0: Dim("n", min=2, max=100)},))
    for x in (randn(4), randn(100)):
        torch.testing.assert_close(loaded(x), x.view(-1, 4).sum(1))
    with pytest.raises(tw.TilewrightError, match=r"(?s)no plan for the arguments .*\[6\].* fails in PyTorch"):
        loaded(randn(6))


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_a_range_that_cannot_be_saved_whole_is_refused(through_a_file):
    def function(x):
        return x + 1 if len(x) < 50 else torch.linalg.inv(x)

    with pytest.raises(tw.TilewrightError, match=r"(?s)inputs of shape \(50, 2, 2\).*linalg_inv.*Dim\(min=, max=\)"):
        through_a_file(function, randn(4, 2, 2), axes=({0: Dim("n", min=2, max=60)},))


def test_tensors_that_are_one_only_at_other_shapes_are_told_apart(through_a_file):
    axes = {0: Dim("m", min=2, max=9)}, {0: Dim("n", min=2, max=9)}
    x, y = randn(3), randn(5)
    loaded = through_a_file(lambda x, y: x[:, None] * (2 if x is y and len(x) > 4 else y), x, y, axes=axes)
    assert torch.equal(loaded(y, x), y[:, None] * x)
    with pytest.raises(tw.TilewrightError, match=r"`args\[1\]` is `args\[0\]`"):
        loaded(y, y)
    loaded = through_a_file(lambda x, y: x[:, None] * (2 if x is Ellipsis else y), x, y, axes=axes)
    assert torch.equal(loaded(y, y), y[:, None] * y)


def test_strides_that_matter_follow_the_sizes(through_a_file):
    def function(x):
        return x.contiguous().add_(1) * 2

    loaded = through_a_file(function, randn(3, 4), axes=({1: Dim("n", min=2, max=9)},))
    x = randn(3, 7)
    wanted = x + 1
    assert torch.equal(loaded(x), wanted * 2) and torch.equal(x, wanted)
    with pytest.raises(tw.TilewrightError, match=r"must have the strides \(7, 1\), not \(1, 3\)"):
        loaded(randn(7, 3).t())


def test_an_accelerated_module_is_saved_for_the_regions_that_it_has_met(tmp_path):
    module = tw.accelerate(nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(DEVICE).eval())
    module(randn(300, 8))
    [engine] = tw.engines(module)
    engine.save(tmp_path / "engine")
    loaded, x = tw.load_engine(tmp_path / "engine"), randn(777, 8)
    assert torch.equal(loaded(x), module(x))
    with pytest.raises(tw.TilewrightError, match=r"float32\[input.shape\[0\], 8\]\) for 2 <= input.shape\[0\] <= "):
        loaded(randn(1, 8))


# ---- A file of format 2. It is never to be written again. ----


class Frozen(nn.Module):
    """The model in format_2/. Its numbers are small and whole, so that every target gives exactly one answer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(12.0).view(4, 3))

    def forward(self, tokens):
        return self.table[tokens].sum(1), tokens.shape[1] + 1


def test_format_2_still_loads():
    """It names a processor that does not exist, so everywhere it is built from the source that it holds."""
    path = Path(__file__).parent / "format_2" / "cpu.engine"
    loaded = tw.load_engine(path)
    assert str(loaded.signatures[0]) == "(tokens=int64[batch, length]) for 1 <= batch <= 4, 2 <= length <= 100000"
    for shape in ((1, 2), (3, 77), (4, 100_000)):
        torch.testing.assert_close(loaded(tokens := torch.randint(4, shape)), Frozen()(tokens), rtol=0, atol=0)
    with file.read(path) as (manifest, _, _):
        assert any("selector" in step for plan in manifest["plans"] for step in plan["executable"]["steps"])


def test_a_guard_whose_bound_exceeds_int64_holds_in_the_search_and_in_the_file(through_a_file):
    loaded = through_a_file(lambda x: x[-3:] * 2, randn(5), axes=({0: Dim("n")},))
    assert torch.equal(loaded(x := randn(9)), x[-3:] * 2)
    huge = torch.empty(2**35, device="meta")
    assert any(plan.executor.sizes_for([huge]) is not None for plan in loaded._plans)
