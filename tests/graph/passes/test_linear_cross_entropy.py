"""An output layer and its loss store neither their logits nor those logits' gradient whole."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tests.graph.helpers import agrees, check
from tilewright.graph.passes import linear_cross_entropy

CLASSES, ROWS = 33_001, 64
pytestmark = pytest.mark.filterwarnings("error:.*runs in PyTorch")


@pytest.fixture(autouse=True)
def small_logits_count(monkeypatch):
    monkeypatch.setattr(linear_cross_entropy, "FEWEST_LOGITS", 1)
    torch.compiler.reset()


class Head(nn.Module):
    def __init__(self, bias=False, cap=None, returns_logits=False, scale=None, **options):
        super().__init__()
        self.scale = scale
        self.linear, self.cap, self.returns_logits, self.options = (
            nn.Linear(8, CLASSES, bias),
            cap,
            returns_logits,
            options,
        )

    def forward(self, x, labels):
        logits = self.linear(x) if self.scale is None else self.linear(x) * self.scale
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, 1)
        wide = wide if self.cap is None else torch.tanh(wide / self.cap) * self.cap
        return F.cross_entropy(wide, labels.flatten(), **self.options), *[logits] * self.returns_logits


def inputs():
    labels = torch.randint(CLASSES, (2, ROWS // 2))
    labels[0, :3] = torch.tensor([0, CLASSES - 1, -100])
    return 3 * torch.randn(2, ROWS // 2, 8), labels


def scratch(engine):
    """As a share of float32 logits."""
    return engine.report().arena_bytes / (ROWS * CLASSES * 4)


def test_a_loss_alone_stores_no_logits():
    assert scratch(agrees(Head(bias=True, reduction="none"), inputs())) < 0.1


@pytest.mark.parametrize(
    ("options", "is_lean"),
    [
        ({"bias": True}, True),
        pytest.param({"cap": 3.0, "reduction": "none"}, True, marks=pytest.mark.slow),
        pytest.param({"returns_logits": True}, True, marks=pytest.mark.slow),
        pytest.param({"label_smoothing": 0.1}, False, marks=pytest.mark.slow),
    ],
    ids=["bias", "soft cap", "returned", "smoothed"],
)
def test_gradients_are_found_a_chunk_at_a_time(options, is_lean):
    module, (x, labels) = Head(**options), inputs()
    fast, exact = tw.accelerate(copy.deepcopy(module)), module.double()
    found = []
    for each, given in ((fast, x.clone().requires_grad_()), (exact, x.double().requires_grad_())):
        loss = each(given, labels)[0]
        saved = [tensor.numel() for tensor in getattr(loss.grad_fn, "saved_tensors", ())]
        found.append([loss, *torch.autograd.grad(loss.square().sum(), [given, *each.parameters()])])
        assert (
            each is exact or not is_lean or saved.count(ROWS * CLASSES) == (module.returns_logits or bool(module.cap))
        )
    for got, want in zip(*found, strict=True):
        check(got, want)
    forward, backward = map(scratch, tw.engines(fast))
    assert not is_lean or (backward < 0.5 and (module.cap or forward < 0.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"scale": 1.3}, {"scale": 1.3, "returns_logits": True}, {"cap": 90.0}], ids=str
)
def test_a_certain_prediction_has_no_gradient_in_16_bits(options):
    """Rounding such a logit in one pass and not in the other would change its probability by several percent."""
    module, (x, labels) = Head(bias=True, **options), inputs()
    with torch.no_grad():
        module.linear.weight[5], module.linear.bias[5] = 3.37, 1.23
    x = (x.abs() + 1).bfloat16().requires_grad_()
    tw.accelerate(module.bfloat16())(x, torch.full_like(labels, 5))[0].backward()
    assert x.grad.abs().max() < 1e-6
