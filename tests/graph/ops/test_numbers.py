"""Fusion changes no integer, and no float by enough to cross a threshold that the exact value lies on."""

import pytest
import torch
import torch.nn.functional as F

from tests.graph.helpers import Function, agrees, build


def same(function, args, target, device):
    args = [each.to(device) for each in args]
    got = build(Function(function), args, target, device)(*args)
    torch.testing.assert_close(got, function(*args), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers_wrap(target, device, dtype):
    def model(a, b):
        counted = torch.arange(len(a), device=a.device).to(dtype)
        results = [a + b, a * b > 0, (a * 113 + 45) % 100, a * 4 // 2, a + 1 > a, a.abs(), a**3, (a << 3) >> 3]
        results += [a << (b & 7), counted * (info.max // 3) % 7, (a * b).sum(dtype=dtype).expand(len(a))]
        return torch.stack([each.long() for each in results])

    info = torch.iinfo(dtype)
    ends = torch.tensor([info.min, info.max, info.max // 2 + 1, 0, 1, 7], dtype=dtype)
    same(model, torch.cartesian_prod(ends, ends).unbind(1), target, device)


def test_the_least_integer_over_minus_one_wraps(target, device):
    a, b = torch.tensor([-(2**31), 7], dtype=torch.int32), torch.tensor([-1, -1], dtype=torch.int32)
    engine = build(Function(lambda a, b: (a // b, a % b)), (a, b), target, device)
    assert [each.tolist() for each in engine(a.to(device), b.to(device))] == [[-(2**31), -7], [0, 0]]


def test_a_float_wraps_into_a_byte(target, device):
    same(lambda x: x.to(torch.uint8), [torch.tensor([-1.5, 255.9, 300.0, -200.0])], target, device)


def test_statistics_of_equal_values_are_exact(target, device):
    def model(x):
        pooled = F.adaptive_avg_pool1d(x, 1)[:, 0], F.avg_pool1d(x, 41)[:, 0]
        return torch.stack([x.mean(-1), x.sum(-1) / 41, *pooled]), x.var(-1), F.layer_norm(x, (41,), eps=1e-12)

    levels = torch.arange(1.0, 9.0, device=device)
    x = levels[:, None].repeat(1, 41)
    means, variance, normed = build(Function(model), (x,), target, device)(x)
    assert (means == levels).all() and not variance.any() and not normed.any()


def test_a_fused_overflow_is_seen(target, device):
    def model(x):
        y = x * x
        wide = y.float()
        return y.nan_to_num(), wide.nan_to_num(), y.isinf(), wide.isfinite(), wide.clamp(max=1e5), wide > 1e5

    same(model, [torch.tensor([3.0, 300.0, torch.nan]).half()], target, device)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
@pytest.mark.parametrize(
    ("size", "layout"), [(20, "contiguous_format"), (70, "contiguous_format"), (70, "channels_last")]
)
def test_a_scale_that_is_lost_in_rounding_the_size(target, device, mode, size, layout):
    """Whether PyTorch goes by the size or by the scale depends on its kernel, and so on the device and the layout."""

    def model(x):
        return [F.interpolate(x, scale_factor=(1 + 0.9 / size, wide + 0.9 / size), mode=mode) for wide in (1, 2)]

    x = torch.randn(1, 4, size, size).to(device, memory_format=getattr(torch, layout))
    torch.testing.assert_close(build(Function(model), (x,), target, device)(x), model(x), rtol=1e-4, atol=1e-4)


def test_roll_is_a_view(target, device):
    agrees(lambda x: x.roll((2, -9, 1), (0, 1, 0)) + x.roll(7), (torch.randn(5, 6),), target, device, ["pointwise"])
