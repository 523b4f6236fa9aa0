"""Inputs that change between a forward and its backward, with no version bumped. The right answer is PyTorch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilewright as tw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
slow = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("error:.*runs in PyTorch")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def agree(module, *changes, shape=(5, 6)):
    """For each change: a forward, the change, another forward, and one backward of both."""
    plain = module.to(DEVICE)
    fast = tw.accelerate(copy.deepcopy(plain))
    torch.autograd.graph.increment_version([*fast.parameters(), *fast.buffers()])  # As an earlier step would have.
    for change in changes or [lambda *_: None]:
        found = []
        for each in (fast, plain):
            torch.manual_seed(1)
            each.zero_grad()
            first = each(x := torch.randn(shape, device=DEVICE))
            change(each, x)
            (first * each(torch.randn(shape, device=DEVICE))).sum().backward()
            found.append((first, [x.grad for x in each.parameters()], each.state_dict()))
        assert_close(*found, rtol=1e-4, atol=1e-4)


class EveryRead(nn.Module):
    """PyTorch saves `table` itself, a view of it, and what is computed from it and from the input."""

    def __init__(self, hold):
        super().__init__()
        self.linear, self.table = nn.Linear(6, 6), hold(torch.rand(6, 6))

    def forward(self, x):
        hidden = self.linear(x / 3)
        hidden = (hidden * self.table[0]).sin() + hidden * self.table[1].exp() + hidden * self.table[2].clone()
        return (hidden @ self.table.t()).tanh() @ self.table


def write(module, x):
    module.table.data.mul_(0.5)
    x.data.add_(1)


def assign(module, x):
    module.table.data, x.data = module.table.data + 0.25, x + 1


@pytest.mark.parametrize(
    "hold",
    [
        nn.Buffer,
        pytest.param(nn.Parameter, marks=slow),
        pytest.param(lambda x: nn.Parameter(x, requires_grad=False), marks=slow, id="frozen"),
    ],
)
def test_a_change_through_data_reaches_the_backward_only_where_pytorchs_sees_it(hold):
    agree(EveryRead(hold), write, assign)


@slow
def test_an_input_that_pytorch_would_not_have_saved_can_be_refilled():
    agree(EveryRead(nn.Buffer), lambda _, x: x.normal_())


@slow
def test_running_statistics_may_move_before_the_backward_of_an_evaluation():
    def train_once(module, x):
        module.train()(x + 3)
        module.eval()

    agree(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 6)).eval(), train_once)


class Standardised(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.mean, self.variance = (nn.Parameter(torch.rand(6) + 1, requires_grad=False) for _ in range(2))

    def forward(self, x):
        return super().forward(((super().forward(x) - self.mean) / (self.variance + 1e-5).sqrt()).sin())


@slow
def test_running_statistics_may_be_frozen_parameters():
    agree(Standardised(), lambda module, _: (module.mean.data.add_(1), module.variance.data.mul_(2)))


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.codes = nn.Linear(6, 6), nn.Buffer(torch.randn(4, 6))

    def forward(self, x):
        hidden = self.encoder(x)
        weights = (hidden @ self.codes.t()).softmax(-1)
        self.codes.data.lerp_(weights.detach().t() @ hidden.detach(), 0.2)
        return weights


class MaskedConv(nn.Conv1d):
    def __init__(self):
        super().__init__(2, 2, 3)
        self.mask = nn.Buffer(torch.tensor([1, 0.5, 0]))

    def forward(self, x):
        self.weight.data.mul_(self.mask)
        return super().forward(super().forward(x))


class SpectralNorm(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.u, self.v = (nn.Parameter(torch.randn(6), requires_grad=False) for _ in "uv")

    def forward(self, x):
        self.v.data = F.normalize(self.weight.data.t() @ self.u.data, dim=0)
        self.u.data = u = F.normalize(self.weight.data @ self.v.data, dim=0)
        return F.linear(x, self.weight / self.u.dot(self.weight @ self.v)) * u


@slow
def test_a_codebook_that_its_forward_updates_is_called_twice():
    agree(Codebook())


@slow
def test_a_weight_that_its_forward_masks_is_trained():
    agree(MaskedConv(), shape=(3, 2, 9))


@slow
def test_a_spectral_norm_that_assigns_its_vectors_is_called_twice():
    with pytest.warns(UserWarning, match="writes in place"):
        agree(SpectralNorm())


@slow
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_pytorchs_spectral_norms_are_called_twice(norm):
    agree(nn.Sequential(norm(nn.Linear(6, 6)), nn.Tanh(), norm(nn.Linear(6, 6))))
