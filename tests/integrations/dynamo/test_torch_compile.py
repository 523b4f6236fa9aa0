"""The back end of `torch.compile`, on the graphs that Dynamo really makes."""

import copy
import gc
import importlib
import io
import tomllib
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright.graph.engine import engine

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]

pytestmark = pytest.mark.filterwarnings("error:.*runs in PyTorch")


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """The plans that are made."""
    made, make_plan = [], engine.make_plan
    monkeypatch.setattr(engine, "make_plan", lambda *args: made.append(1) or make_plan(*args))
    torch.compiler.reset()
    with torch.no_grad():
        yield made


def compiled(function, **options):
    place, name = PROJECT["entry-points"]["torch_dynamo_backends"]["tilewright"].split(":")
    return torch.compile(function, backend=getattr(importlib.import_module(place), name), **options)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.LeakyReLU(0.2)).to(DEVICE)


def test_modules_of_one_class_read_their_own_weights_at_any_size(plans):
    for module in (mlp(), mlp()):
        function = compiled(module, dynamic=True)
        for x in (randn(200, 16), randn(210, 16), randn(200, 16)):
            torch.testing.assert_close(function(x), module(x))
    assert len(plans) == 2


def folds(x, count):
    rows, width = x.shape
    doubled = torch.cat([x, x]).view(rows, 2, width) / rows
    torch._dynamo.graph_break()
    return doubled.reshape(rows, -1) + count, torch.arange(count + 9, device=x.device), rows // 2


@pytest.mark.parametrize(("dynamic", "count"), [(True, 2), (None, 4)])
def test_one_plan_serves_all_values_of_dynamos_symbols(plans, dynamic, count):
    function = compiled(folds, dynamic=dynamic)
    for x, number in ((randn(5, 7), 3), (randn(6, 9), 4), (randn(30, 4), 11), (randn(8, 8), 2)):
        torch.testing.assert_close(function(x, number), folds(x, number))
    assert len(plans) == count
    for number in (1, 0, -3):
        torch.testing.assert_close(function(x, number), folds(x, number))


def test_a_pure_graph_has_no_side_effect_to_repeat():
    compiled(module := mlp())(randn(4, 16))
    assert not tw.engines(module)[0]._entries.latest.contract.has_effects


def test_an_axis_that_dynamo_holds_fixed_is_a_constant(monkeypatch):
    traces, make_plan = [], engine.make_plan
    monkeypatch.setattr(engine, "make_plan", lambda found, *args: traces.append(found) or make_plan(found, *args))
    function = compiled(lambda x: x.softmax(1))
    for rows in (5, 6, 7):
        torch.testing.assert_close(function(x := randn(rows, 8)), x.softmax(1))
    assert [trace.env and list(trace.env.sources.values()) for trace in traces] == [None, [(0, 0)]]


def test_a_float_may_vary():
    function, x = compiled(lambda x, gain: x * gain), randn(5)
    for gain in (0.5, 0.7, 0.9):
        torch.testing.assert_close(function(x, gain), x * gain)


def writes_a_view_of_a_result(x):
    doubled = x * 2
    row = doubled[0].add_(1)
    torch._dynamo.graph_break()
    row.add_(1)
    return doubled


def writes_views_of_an_input(x):
    same, (_, column) = x.add_(1), x.t().split([2, 1])
    torch._dynamo.graph_break()
    same.mul_(3)
    column.neg_()
    return x * 2


@pytest.mark.parametrize("function", [writes_a_view_of_a_result, writes_views_of_an_input])
def test_tensors_still_share_memory_after_a_graph_break(function):
    x = randn(3, 3)
    twin = x.clone()
    with pytest.warns(UserWarning, match="overlaps"):
        torch.testing.assert_close((compiled(function)(x), x), (function(twin), twin))


def test_a_graph_that_cannot_be_planned_runs_in_pytorch_with_one_warning():
    function = compiled(lambda x: x[x > 0] * 2, fullgraph=True)
    with pytest.warns(UserWarning, match="depends on a tensor's values") as caught:
        for x in (randn(9), randn(9)):
            torch.testing.assert_close(function(x), x[x > 0] * 2)
    assert len(caught) == 1


def test_autocast_inside_a_graph_decides_the_dtype():
    def product(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return x @ x

    x = randn(4, 4)
    with warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(compiled(product)(x), product(x))


def test_a_buffer_that_each_call_replaces_is_not_compiled_each_time(plans):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", randn(5))

        def forward(self, x):
            self.total = self.total * 2 + x
            return self.total

    module, x = Running(), randn(5)
    function, twin = compiled(module), copy.deepcopy(module)
    for _ in range(5):
        torch.testing.assert_close(function(x), twin(x))
    assert len(plans) == 2


def test_a_modules_weights_can_be_saved_and_are_freed_with_it():
    module, file = mlp(), io.BytesIO()
    compiled(module)(randn(200, 16))
    torch.save(list(module.parameters()), file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file), list(module.parameters()))
    weight = weakref.ref(module[0].weight)
    del module
    gc.collect()
    assert weight() is None
