"""A plan comes back from the disk cache only for the very trace that it was made from."""

import inspect
import pickle
from functools import wraps

import pytest
import torch
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.executor.saved.test_engines import Function
from tilewright.executor.arguments import Call
from tilewright.graph import pipeline
from tilewright.graph.codegen import kernel_set
from tilewright.graph.codegen.storing import stored
from tilewright.graph.engine.engine import Engine
from tilewright.graph.engine.shapes import Shapes
from tilewright.graph.ops import LOWERINGS
from tilewright.kernels.core.launch import KernelSpec, build

pytestmark = pytest.mark.usefixtures("empty_cache", "exact_inference")


@pytest.fixture
def imports(monkeypatch):
    made, import_program = [], pipeline.import_program
    monkeypatch.setattr(pipeline, "import_program", lambda *args: made.append(1) or import_program(*args))
    return made


def check(module, *inputs, **options):
    engine = tw.compile_model(module, inputs, target="cpu", **options)
    torch.testing.assert_close(engine(*inputs), module(*inputs))
    return engine


def test_a_hit_takes_the_new_weights_and_traces_no_kernel(imports, monkeypatch):
    def model():
        return nn.Sequential(nn.Embedding(9, 24), nn.Linear(24, 40), nn.GELU(), nn.LayerNorm(40))

    tokens = torch.randint(9, (3, 7))
    report = str(check(model(), tokens).report())
    kernel_set._in_use.clear()
    build.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(KernelSpec, "program", None)
        patch.setattr(kernel_set, "build_all", lambda specs, *_, **__: dict.fromkeys(specs))
        engine = check(model(), tokens)
        assert str(engine.report()) == report and len(imports) == 1
    assert "run" in engine.report().kernels[0].kernel.get_kernel_source()
    with pytest.raises(tw.TilewrightError, match="index 9 is out of range"):
        engine(tokens * 0 + 9)


def test_traces_that_differ_in_any_way_have_plans_of_their_own(imports):
    x, y = torch.randn(2, 4, 4).unbind()
    calls = [
        (lambda x, y: x - 2 * y, x, y),
        (lambda x, y: y - 2 * x, x, y),
        (lambda x, y: x - 3 * y, x, y),
        (lambda x, y: x - 2 * y, x.t(), y),
        (lambda x, y: x - 2 * y, x.double(), y),
        (lambda x, y: x - 2 * y, x[:1], y),
        (lambda x, y: 1 / (x * 0.0), x, y),
        (lambda x, y: 1 / (x * -0.0), x, y),
        (lambda x, y: x * torch.tensor([1.0, 2.0, 3.0, 4.0]), x, y),
        (lambda x, y: x * torch.tensor([1.0, 2.0, 3.0, 5.0]), x, y),
        (lambda x, y: x * torch.tensor(2.0), x, y),
        (lambda x, y: x * torch.tensor(3.0), x, y),
    ]
    for function, *inputs in calls * 2:
        check(Function(function), *inputs)
    assert len(imports) == len(calls)


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_code_that_no_key_stands_for_is_never_cached(imports, monkeypatch):
    x = torch.eye(3) * 2
    for _ in range(2):
        check(Function(torch.linalg.inv), x)
    for factor in (2, 3):
        with torch.library._scoped_library("elsewhere", "FRAGMENT") as library:
            library.define("scale(Tensor x) -> Tensor")
            library.impl("scale", lambda x, factor=factor: x * factor, "CompositeImplicitAutograd")
            check(Function(torch.ops.elsewhere.scale), x)
    check(Function(torch.neg), x)
    monkeypatch.setitem(LOWERINGS, "neg", wraps(LOWERINGS["neg"])(lambda *args: LOWERINGS["abs"](*args)))
    assert torch.equal(tw.compile_model(Function(torch.neg), (x,), target="cpu")(x), x)
    assert len(imports) == 6


def test_one_trace_has_a_plan_for_each_set_of_guards_that_lowering_adds(imports):
    """An attention kernel is built for one head width."""
    module = Function(lambda x: nn.functional.scaled_dot_product_attention(x, x, x, scale=0.5))
    axes = {"args": ({2: Dim("length", min=2, max=9), 3: Dim("width", min=2, max=99)},)}
    for length, width, is_new in ((3, 8, True), (5, 8, False), (3, 16, True), (7, 16, False), (9, 8, False)):
        imports.clear()
        engine = Engine(module, module, inspect.signature(module.forward), pipeline.Settings("cpu"))
        engine._shapes = Shapes(Call.of(engine._signature, [x := torch.randn(1, 1, length, width)], {}), axes)
        for each in (x, x[:, :, :2]):
            torch.testing.assert_close(engine(each), module(each))
        assert bool(imports) == is_new and len(list(engine._entries)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.uint16, torch.float8_e4m3fn, torch.complex128])
def test_a_literal_of_any_dtype_comes_back(dtype):
    """A plan for a GPU holds the copies of its literals."""
    literal = torch.arange(6).view(2, 3).to(dtype).t()
    found = pickle.loads(stored(literal))
    assert (found.dtype, found.stride(), found.tolist()) == (dtype, literal.stride(), literal.tolist())
