"""The graph rewrites that image models lean on, each on a module of its own."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilewright as tw
from tilewright import kernels
from tilewright.graph.passes import upsampled_conv
from tilewright.kernels.core.launch import build
from tilewright.kernels.gemm import dense
from tilewright.kernels.gemm.schedule import GemmSchedule

pytestmark = pytest.mark.usefixtures("exact_inference")

GPU = ["cuda"] * torch.cuda.is_available()


def error(module, args, got):
    """The worst error against float64, as a share of a typical result."""
    want = copy.deepcopy(module).cpu().double()(*[each.cpu().double() for each in args])
    pairs = zip(got, want, strict=True) if isinstance(got, list) else [(got, want)]
    return max(((a.cpu() - b).abs().max() / b.square().mean().sqrt()).item() for a, b in pairs)


def names(engine):
    assert not engine.report().fallbacks
    return [call.name for call in engine.report().kernels]


def norm(groups, channels):
    module = nn.Sequential(nn.GroupNorm(groups, channels), nn.SiLU())
    module[0].weight.uniform_(0.5, 1.5)
    module[0].bias.normal_()
    return module


def image(*shape, device, dtype=torch.float16):
    return torch.randn(shape).to(device, dtype, memory_format=torch.channels_last)


def test_group_norm_is_right_at_every_small_size(default_target):
    target, device = default_target
    module = norm(4, 40)
    weight, bias = (each.to(device).half() for each in module.parameters())
    for height in range(1, 13):
        for width in range(1, 13):
            x = image(2, 40, height, width, device=device)
            got = kernels.group_norm(x, 4, weight, bias, target=target)
            want = F.group_norm(x.cpu().double(), 4, weight.cpu().double(), bias.cpu().double())
            torch.testing.assert_close(got.cpu().double(), want, rtol=2e-3, atol=2e-3)


@pytest.mark.slow
def test_an_accelerated_group_norm_takes_every_small_size_with_few_kernels(default_target):
    target, device = default_target
    module = norm(32, 1280).to(device)
    fast, built = tw.accelerate(copy.deepcopy(module), target=target), build.cache_info().misses
    for height in range(1, 13):
        for width in range(1, 13):
            x = image(2, 1280, height, width, device=device, dtype=torch.float32)
            assert error(module, [x], fast(x)) < 1e-5, (height, width)
    assert build.cache_info().misses - built <= 6


@pytest.mark.parametrize("size", [(6, 10), (50, 51)], ids=["whole groups", "stretches"])
@pytest.mark.parametrize("target", ["sim", *GPU])
def test_group_norm_keeps_its_digits_under_a_large_mean(target, device, size):
    module, x = norm(2, 80).to(device), image(2, 80, *size, device=device, dtype=torch.float32) + 300
    assert error(module, [x], tw.accelerate(copy.deepcopy(module), target=target)(x)) < 1e-3


class Upsample(nn.Module):
    def __init__(self, size=None, channels=24):
        super().__init__()
        self.size, self.conv = size, nn.Conv2d(64, channels, 3, padding=1)

    def forward(self, x):
        return self.conv(F.interpolate(x, self.size, None if self.size else 2.0)).relu()


@pytest.mark.parametrize("target", ["sim", "sim -arch=sm_80", *GPU])
def test_a_doubled_image_is_never_stored(target, device, monkeypatch):
    monkeypatch.setattr(upsampled_conv, "FEWEST_PIXELS", 1)
    module = Upsample().to(device, torch.float16, memory_format=torch.channels_last)
    fast = tw.accelerate(copy.deepcopy(module), target=target)
    for size in ((5, 7), (7, 4)):
        x = image(2, 64, *size, device=device)
        assert error(module, [x], fast(x)) < 1e-2
        report = tw.engines(fast)[0].report()
        assert (report.arena_bytes, report.derived) == (16 * 64 * 24 * 2, ())  # Only the summed taps.


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=["NHWC", "NCHW"])
@pytest.mark.parametrize("target", ["sim", *GPU])
def test_a_large_tile_of_a_doubled_image_is_stored_through_shared_memory(target, device, layout, monkeypatch):
    monkeypatch.setattr(upsampled_conv, "FEWEST_PIXELS", 1)
    monkeypatch.setattr(dense, "gemm_schedules", lambda *_: [GemmSchedule(128, 160, 64)])
    module = Upsample(channels=168).to(device, torch.float16, memory_format=layout)
    fast, x = tw.accelerate(copy.deepcopy(module), target=target), image(2, 64, 37, 31, device=device)
    x = x.contiguous(memory_format=layout)
    assert fast(x).stride() == module(x).stride()
    assert error(module, [x], fast(x)) < 1e-2
    [gemm] = [call for call in tw.engines(fast)[0].report().kernels if call.name == "gemm"]
    assert "subtile" in gemm.kernel.get_kernel_source()


def test_an_image_that_is_not_quite_doubled_is_padded_where_it_ends(monkeypatch):
    monkeypatch.setattr(upsampled_conv, "FEWEST_PIXELS", 1)
    module, x = Upsample((10, 13)).half(), image(1, 64, 5, 7, device="cpu")
    assert error(module, [x], tw.compile_model(module, (x,), target="sim")(x)) < 1e-2


class Projections(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(72, width, bias=False) for width in widths)

    def forward(self, x):
        return [torch.cat([layer(F.silu(x)) for layer in self.layers], -1)]


@pytest.mark.parametrize(
    ("target", "rows", "dtype"),
    [
        ("cpu", 2, torch.float32),
        ("sim -arch=sm_80", 2, torch.float16),
        *((x, 170, torch.float16) for x in ("sim", *GPU)),
    ],
)
def test_many_projections_of_one_input_are_one_kernel_that_reads_live_weights(target, device, rows, dtype):
    module = Projections([64, 4, 130, 40, 1, 64, 96, 8, 200]).to(device, dtype)
    x = torch.randn(rows, 72).to(device, dtype)
    engine = tw.compile_model(module, (x,), target=target)
    module.layers[2].weight.data.neg_()
    assert error(module, [x], engine(x)) < (1e-5 if dtype == torch.float32 else 1e-2)
    assert names(engine).count("grouped_gemm") == 1


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 24, 1)
        self.norm, self.shortcut = norm(4, 40), nn.Conv2d(40, 40, 1)

    def forward(self, x):
        skip = self.down(x)
        both = torch.cat([self.middle(skip), skip], 1)
        return self.shortcut(both) + self.norm(both)


@pytest.mark.parametrize("target", ["cpu", "sim", *GPU])
def test_the_parts_of_a_concatenation_are_written_where_they_belong(target, device):
    module, x = Skip().to(device, torch.float16, memory_format=torch.channels_last), image(2, 16, 5, 7, device=device)
    fast = tw.accelerate(copy.deepcopy(module), target=target)
    assert error(module, [x], fast(x)) < 1e-2
    assert sorted(names(tw.engines(fast)[0])) == ["gemm", "gemm", "gemm", "moments"]


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(64, 8)

    def forward(self, x):
        return self.out(F.scaled_dot_product_attention(x, x, x).transpose(1, 2).flatten(2))


def test_attention_of_one_long_sequence_stores_its_heads_side_by_side():
    x = torch.randn(1, 4, 256, 16)
    engine = tw.compile_model(Attend(), (x,), target="cpu")
    [entry] = engine._entries
    left = entry.plan.launches[-1].views[0]
    assert (left.shape, left.strides) == ((256, 64), (64, 1))
