"""What the recorder makes of writes, autocast, control flow, and tensors that Python reads."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright.executor.arguments import Call
from tilewright.graph.frontend import capture


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.table = function, nn.Linear(8, 8), torch.randn(8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        self.count = torch.tensor(2)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return self.function(self, x)


def captured(module, x):
    return capture.capture(module, module, Call.of(inspect.signature(module.forward), (x,), {}), x.device, "engine")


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


def test_a_write_through_a_view_is_functionalised():
    module, x = Layer(through_a_view), torch.randn(2, 5, 8)
    torch.testing.assert_close(tw.compile_model(module, (x,), target="cpu")(x), module(x))


def test_autocast_inside_forward_runs_on_our_kernels():
    module, x = Layer(under_autocast), torch.randn(2, 5, 8)
    engine = tw.compile_model(module, (x,), target="cpu")
    assert not engine.report().fallbacks
    with torch.no_grad():
        torch.testing.assert_close(engine(x), module(x), atol=2e-2, rtol=0)


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_torch_cond_chooses_on_each_call():
    def branching(self, x):
        y = x + self.table
        return torch.cond(x.sum() > 0, lambda z: z * y, lambda z: z - y, (x,)) + 1

    module, x = Layer(branching), torch.rand(2, 5, 8)
    engine = tw.compile_model(module, (x,), target="cpu")
    torch.testing.assert_close((engine(x), engine(-x)), (x * (x + module.table) + 1, -module.table + 1 + 0 * x))


def test_a_tensor_that_is_given_other_memory_is_refused():
    with pytest.raises(tw.TilewrightError, match=r"\.data"):
        tw.compile_model(Layer(with_new_memory), (torch.randn(2, 5, 8),), target="cpu")


READS = {
    "tolist": lambda self, x: x * self.count.tolist(),
    "numpy": lambda self, x: x * float(self.count.numpy()),
    "dlpack": lambda self, x: x * float(np.from_dlpack(self.count)),
    "item": lambda self, x: x * self.count.item(),
    "branch": lambda self, x: x * 2 if self.count else x * 3,
    "range": lambda self, x: sum((x for _ in range(self.count)), x),
    "slice": lambda self, x: x[:, self.count :].sum(1),
    "scalar_argument": lambda self, x: torch.add(x, x, alpha=self.count),
    "in_a_literal": lambda self, x: x * torch.tensor([self.count, 1]).sum(),
    "in_an_index": lambda self, x: x[:, [1, self.count]],
    "equal": lambda self, x: x * (2 if torch.equal(self.count, torch.tensor(2)) else 3),
    "folded": lambda self, x: x * (self.count * torch.tensor(2)).item(),
}


@pytest.mark.parametrize("name", READS)
def test_a_tensor_whose_values_python_reads_is_followed(name):
    module, x = Layer(READS[name]), torch.randn(2, 5, 8)
    engine, before = tw.compile_model(module, (x,), target="cpu"), module(x)
    torch.testing.assert_close(engine(x), before)
    module.count.data.zero_()
    assert not torch.equal(module(x), before)
    torch.testing.assert_close(engine(x), module(x))


def test_a_tensor_that_only_operators_read_is_not_watched():
    module, x = Layer(lambda self, x: under_autocast(self, x * self.table * self.count)), torch.randn(2, 5, 8)
    assert all(part.content is None for part in captured(module, x).weights.values())


@pytest.mark.parametrize("step", [1, torch.tensor(1)])
def test_compiling_does_not_update_an_unregistered_tensor(step):
    module, x = Layer(lambda self, x: x * self.count.add_(step)), torch.randn(2, 5, 8)
    engine = tw.compile_model(module, (x,), target="cpu")
    for count in (3, 4):
        torch.testing.assert_close(engine(x), x * count)
        assert module.count == count


def test_a_tensor_that_is_both_updated_and_read_by_python_is_refused():
    module = Layer(lambda self, x: x * self.count.item() + self.count.add_(1))
    with pytest.raises(tw.TilewrightError, match="both updates"):
        tw.compile_model(module, (torch.randn(2, 5, 8),), target="cpu")
    assert module.count == 2


def test_memory_that_another_library_would_read_is_refused():
    module = Layer(lambda self, x: x * self.total.data_ptr())
    with pytest.raises(tw.TilewrightError, match="another library"):
        tw.compile_model(module, (torch.randn(2, 5, 8),), target="cpu")


def test_a_ratio_of_sizes_has_the_precision_of_a_complex_tensor():
    module, x = Layer(lambda self, x: x * (x.shape[0] / 3)), torch.randn(7, 8, dtype=torch.complex128)
    engine = tw.compile_model(module, (x,), target="cpu", dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.testing.assert_close(engine(x), module(x), rtol=1e-14, atol=0)
