"""Recording a module gives the trace that export would, or else leaves the work to export."""

import inspect
import logging

import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright.graph import capture
from tilewright.graph.calls import Call


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.table, self.seen = function, nn.Linear(8, 8), torch.randn(8), []
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return self.function(self, x)


def operators(trace):
    calls = (node for node in trace.graph.nodes if node.op == "call_function" and "assert" not in node.name)
    return [(node.target, getattr(node.meta.get("val"), "shape", None)) for node in calls]


def captured(module, x):
    return capture.capture(module, module, Call.of(inspect.signature(module.forward), (x,), {})).trace


def through_a_view(self, x):
    y = x * 2
    y[:, 0] = self.table
    return y


def with_new_memory(self, x):
    y = x * 2
    y.data = x * 3
    return y + 1


def under_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return self.linear(x).float()


def remembering(self, x):
    self.seen.append(x.shape)
    return x + 1


PLAIN = {
    "layers": lambda self, x: self.block(self.linear(x)),
    "constants": lambda self, x: x * self.table + torch.tensor([2.0]) * torch.tensor(3).item(),
    "several_results": lambda self, x: x.chunk(2, dim=2)[1].max(1)[0],
    "buffer": lambda self, x: x + self.total.add_(x.sum((0, 1))),
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_module_is_recorded_and_computes_the_same(name, monkeypatch):
    module, x = Layer(PLAIN[name]), torch.randn(2, 5, 8)
    monkeypatch.setattr(torch.export, "export", None)
    found = tw.compile_model(module, (x,), target="cpu")(x)
    module.total.zero_()
    with torch.no_grad():
        torch.testing.assert_close(found, module(x))


def test_layers_are_recorded_as_they_are_exported(monkeypatch):
    module, x = Layer(PLAIN["layers"]), torch.randn(2, 5, 8)
    recorded = captured(module, x)
    monkeypatch.setattr(capture, "_recorded", lambda *_: None)
    exported = captured(module, x)
    assert operators(recorded) == operators(exported)
    assert {name for name, _ in recorded.state.values()} == {name for name, _ in module.named_parameters()}


@pytest.mark.parametrize("function", [through_a_view, under_autocast, remembering])
def test_what_recording_cannot_follow_is_exported(function, caplog):
    module, x = Layer(function), torch.randn(2, 5, 8)
    with caplog.at_level(logging.INFO, "tilewright"):
        engine = tw.compile_model(module, (x,), target="cpu")
    assert "traced by torch.export" in caplog.text
    assert module.seen == [] and type(module.linear.weight) is nn.Parameter
    with torch.no_grad():
        torch.testing.assert_close(engine(x), module(x), atol=2e-2 * (function is under_autocast) + 1e-5, rtol=0)


def test_a_tensor_that_is_given_other_memory_is_refused():
    with pytest.raises(tw.TilewrightError, match=r"\.data"):
        tw.compile_model(Layer(with_new_memory), (torch.randn(2, 5, 8),), target="cpu")


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy])
def test_a_tensor_whose_values_python_reads_is_followed(read):
    module, x = Layer(lambda self, x: x * float(read(self.table)[0])), torch.randn(2, 5, 8)
    engine = tw.compile_model(module, (x,), target="cpu")
    module.table.data[0] = 3
    torch.testing.assert_close(engine(x), x * 3)
