"""Complex arithmetic runs in our kernels, as pairs."""

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.graph.helpers import Function, build


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(9, 4), torch.randn(9, 4)))

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.turns[: x.shape[1], None]).flatten(3).type_as(x)


def test_a_rotation_by_a_complex_table_is_one_kernel(target, device):
    model, x = Rotary().to(device), torch.randn(2, 7, 3, 8, device=device)
    engine = build(model, [x], target, device)
    assert len(engine.report().kernels) == 1
    for _ in range(2):
        torch.testing.assert_close(engine(x), model(x))
        model.turns.mul_(1j)


def test_arithmetic_takes_and_gives_complex_tensors(default_target):
    def function(a, b, x):
        moved = torch.cat([a.mT.flip(0), b.mT])[torch.tensor([7, 0, 2])].sum(1)
        return (
            *(
                a * b.conj() - 2j,
                a / b,
                1 / b,
                torch.add(a, x, alpha=0.5 - 1j),
                (1 + 2j) - x,
                x * 1j,
                a.exp(),
                -a.square(),
            ),
            *(a.abs(), a.angle(), a.real + b.imag, a == b, torch.where(x > 0, a, 1j), torch.polar(x, x), moved),
            *(torch.complex(x, x + 1).mean(0), a.to(torch.complex128), x.to(torch.complex64), a.split(2)[1]),
        )

    target, device = default_target
    a, b = (torch.randn(3, 5, dtype=torch.complex64, device=device) for _ in "ab")
    b[0] = torch.tensor([a[0, 0], 1e30 + 1e30j, 1e-30j, 3, -1e25])
    x = torch.randn(5, device=device)
    engine = build(Function(function), [a, b, x], target, device)
    for given in ((a, b, x), (a.conj(), b.mT.contiguous().mT, x)):
        torch.testing.assert_close(engine(*given), function(*given))


@pytest.mark.filterwarnings("ignore:`aten.fft")
def test_pytorch_does_the_transforms_around_our_products(default_target):
    def function(x, weight):
        return torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(weight), 16) + 1

    target, device = default_target
    x, weight = torch.randn(3, 16, device=device), torch.randn(9, 2, device=device)
    engine = tw.compile_model(Function(function), (x, weight), target=target)
    torch.testing.assert_close(engine(x, weight), function(x, weight))
    assert engine.report().fallbacks == ("aten.fft_rfft", "aten.fft_irfft")


def test_a_complex_tensor_is_updated_in_place(default_target):
    def function(z, x):
        before = z.real * 1
        z.mul_(x * 1j)
        torch.view_as_real(z)[0] += 1
        return before

    target, device = default_target
    z, x = torch.randn(4, 3, dtype=torch.complex64, device=device), torch.randn(3, device=device)
    ours, theirs = z.clone(), z.clone()
    torch.testing.assert_close(build(Function(function), [z, x], target, device)(ours, x), function(theirs, x))
    torch.testing.assert_close(ours, theirs)
