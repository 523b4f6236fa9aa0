"""Recurrent layers run all their steps in one launch."""

import copy

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.graph.helpers import agrees, check, reference

LAYERS = {
    "lstm": (lambda: nn.LSTM(12, 20, num_layers=2, bidirectional=True), (5, 3, 12)),
    "gru": (lambda: nn.GRU(7, 136, batch_first=True, bias=False), (18, 4, 7)),
    "relu": (lambda: nn.RNN(8, 70, nonlinearity="relu"), (3, 8)),
    "lstm_cell": (lambda: nn.LSTMCell(6, 9), (2, 6)),
    "tanh_cell": (lambda: nn.RNNCell(6, 9), (2, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_equals_eager(name, default_target):
    make, shape = LAYERS[name]
    agrees(make(), [torch.randn(shape)], *default_target)


@pytest.mark.parametrize(
    ("width", "dtype", "kernel"),
    [(20, torch.float32, "resident_recurrent"), (44, torch.half, "resident_recurrent"), (168, torch.half, "recurrent")],
)
def test_each_schedule_of_a_gpu(width, dtype, kernel):
    on = ("cuda", "cuda") if torch.cuda.is_available() else ("sim", "cpu")
    x, first = torch.randn(5, 2, 8).to(dtype), torch.randn(2, 2, width).to(dtype)
    engine = agrees(nn.GRU(8, width, bidirectional=True).to(dtype), [x, first], *on)
    assert kernel in [call.name for call in engine.report().kernels]


def test_one_plan_serves_every_length(default_target):
    target, device = default_target
    model = nn.LSTM(8, 16, batch_first=True).eval()
    fast = tw.accelerate(copy.deepcopy(model).to(device), target=target)
    with torch.no_grad():
        for shape in ((2, 30, 8), (70, 3, 8), (5, 200, 8)):
            x = torch.randn(shape)
            (output, (_, cell)), (wanted, (_, wanted_cell)) = fast(x.to(device)), reference(model, [x])
            check(output, wanted)
            check(cell, wanted_cell)
    [engine] = tw.engines(fast)
    assert len(engine._entries) == 1 and not engine.report().fallbacks
