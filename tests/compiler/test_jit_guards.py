"""A `tw.jit` function follows the Python state that its trace read."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
import tilewright.language as T
from tests.graph.helpers import Function

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GAIN, SETTINGS, TRACES = 1.0, SimpleNamespace(offsets=[0.0]), []


@T.macro
def shifted(x):
    return x + SETTINGS.offsets[0]


@tw.jit
def eager(A):
    A: T.Tensor[[4], T.float32]
    B = T.empty((4,), T.float32)
    with T.Kernel(1, threads=32):
        for i in T.Parallel(4):
            B[i] = shifted(A[i] * GAIN)
    return B


@tw.jit(out_idx=[1])
def factory(n, function=None):
    TRACES.append(n)

    @T.prim_func
    def main(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                B[i] = shifted(A[i] * GAIN) if function is None else function(A[i])

    return main


def through_the_factory(x):
    return factory(4)(x)


DOORS = {
    "direct": lambda function, _: function,
    "engine": lambda function, x: tw.compile_model(Function(function), (x,)),
    "torch.compile": lambda function, _: torch.compile(function, backend="tilewright", fullgraph=True),
    "another back end": lambda function, _: torch.compile(function, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("function", [lambda x: eager(x), through_the_factory], ids=["eager", "factory"])
def test_globals_and_objects_are_followed(function, door, monkeypatch):
    torch.compiler.reset()
    x = torch.randn(4, device=DEVICE)
    run = DOORS[door](function, x)
    for gain, offset in ((1.0, 0.0), (3.0, 0.0), (3.0, 2.0), (1.0, 0.0)):
        monkeypatch.setitem(globals(), "GAIN", gain)
        monkeypatch.setattr(SETTINGS, "offsets", [offset])
        assert_close(run(x), x * gain + offset)


def test_an_earlier_state_and_the_functions_own_effects_cost_no_trace(monkeypatch):
    kernels = factory(5), factory(6)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "GAIN", 2.0)
        assert factory(5) is not kernels[0]
    TRACES.clear()
    assert (factory(5), factory(6)) == kernels and not TRACES


def test_the_closure_of_an_argument_is_followed():
    def function(x):
        return x * gain

    x = torch.randn(4, device=DEVICE)
    for gain in (2.0, 3.0):
        assert_close(factory(4, function)(x), x * gain)
