"""Products, running extremes, medians and special functions."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.graph.helpers import Function, agrees


@pytest.mark.parametrize("length", [9, 30001])
def test_running_products_and_extremes(length, target, device):
    def model(x, whole):
        near_one = 1 + x[0] / 1000
        return (
            near_one.cumprod(0),
            near_one.prod(),
            whole.cumprod(1),
            whole.prod(1),
            x.cummax(1).indices,
            *whole.cummin(1),
        )

    x, whole = torch.randn(2, length).round(decimals=1), torch.randint(-length, length, (2, length)) * 2 + 1
    x[1, length // 2 :: 4] = torch.nan
    agrees(model, (x, whole), target, device)


def test_medians_and_moments(default_target):
    def model(x, holes):
        return *x.median(1), x.median(), *holes.median(0), *holes.nanmedian(1), *torch.std_mean(x, 0), x.var(1, False)

    x = torch.randint(9, (6, 20)).float()
    agrees(model, (x, x.where(x > 0, torch.nan)), *default_target)


def test_products_of_integers_wrap(default_target):
    def model(a, b, image, taps):
        return (
            a @ b,
            a.to(torch.int8) @ b.to(torch.int8),
            F.conv2d(image, taps, padding=1),
            a ** (b.T[:1] % 70),
            a.gcd(b.T[:1]),
            (a % 9).lcm(b.T[:1] % 7 - 3),
        )

    a, b = torch.randint(-(2**40), 2**40, (5, 37)), torch.randint(-(2**40), 2**40, (37, 6))
    agrees(model, (a, b, torch.randint(-9, 9, (2, 9, 5, 5)), torch.randint(-9, 9, (3, 9, 3, 3))), *default_target)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-6), (torch.float64, 1e-13)])
def test_special_functions_keep_their_digits(dtype, tolerance, default_target):
    def model(x, unit):
        return x.digamma(), x.lgamma(), x.i0(), unit.erfinv(), *x.frexp()

    x = torch.cat([torch.arange(-500, 500) / 16 + 0.02, torch.tensor([0, -0.0, -3, 1e-30, torch.nan])]).to(dtype)
    unit = torch.cat([torch.linspace(-1, 1, 1001), 1 - torch.logspace(-7, -1, 30), torch.logspace(-30, -1, 30)]).to(
        dtype
    )
    found = agrees(model, (x, unit), *default_target)(*(each.to(default_target[1]) for each in (x, unit)))
    for k, (got, want) in enumerate(zip(found, model(x.double(), unit.double()), strict=True)):
        torch.testing.assert_close(
            got.cpu().double(), want.double(), rtol=tolerance, atol=tolerance * (k < 2), equal_nan=True
        )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_samples(padding, default_target):
    def model(volume, grid):
        image, flat = volume[:, :, 0], grid[:, 0, ..., :2]
        return [
            *(
                F.grid_sample(image, flat, mode, padding, corners)
                for mode, corners in (("bicubic", False), ("nearest", True))
            ),
            F.grid_sample(volume, grid, "bilinear", padding, False),
        ]

    agrees(model, (torch.randn(2, 3, 4, 5, 6), torch.randn(2, 2, 4, 7, 3) * 1.5), *default_target)


def test_spaces_between_tensors(default_target):
    def model(x):
        ends = ((x[0], x[1], 9), (x[1], 3, 1), (-1, x[0], 2))
        return [f(*each, dtype=x.dtype, device=x.device) for f in (torch.linspace, torch.logspace) for each in ends]

    agrees(model, (torch.tensor([0.3, -2.5]),), *default_target)


def test_adaptive_maxima_and_distances(default_target):
    def model(x):
        pooled = (each for size in ((3, 4), (1, 2)) for each in F.adaptive_max_pool2d(x, size, return_indices=True))
        return (
            *pooled,
            torch.cdist(x, x[0], p=1),
            torch.cdist(x, x[:, :2], p=3),
            F.pad(x[None], (-2, 3, 1, -1), "circular"),
        )

    agrees(model, (torch.randn(2, 7, 10),), *default_target)


def test_evenly_spaced_integers_are_cut_as_in_pytorch(default_target):
    def function(x):
        return x + torch.linspace(0, 7, 50, dtype=torch.int64, device=x.device)

    target, device = default_target
    x = torch.zeros(50, dtype=torch.int64, device=device)
    with pytest.warns(UserWarning, match="linspace"):
        engine = tw.compile_model(Function(function), (x,), target=target)
    assert torch.equal(engine(x), function(x))
