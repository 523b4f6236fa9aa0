"""What diffusion transformers and video models lean on: concatenations by addressing, rotated pairs, causal windows."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilewright as tw
from tests.graph.helpers import Function, agrees, check, compare, randomised, reference
from tilewright.kernels.flash_attention import heuristics

pytestmark = pytest.mark.usefixtures("exact_inference")

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
HEADS, HEAD = 2, 32
WIDTH = HEADS * HEAD


def stacked(x, cos, sin):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-imaginary, real], -1).flatten(-2) * sin


def assigned(x, cos, sin):
    (real, imaginary), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), cos[..., ::2], sin[..., 1::2]
    out = torch.empty_like(x)
    out[..., ::2], out[..., 1::2] = real * cos - imaginary * sin, real * sin + imaginary * cos
    return out.double().to(x.dtype)


class JointAttention(nn.Module):
    def __init__(self, rotated):
        super().__init__()
        self.text, self.image = (nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in "qkvo") for _ in range(2))
        self.norm, self.rotated = nn.RMSNorm(HEAD, eps=1e-6), rotated

    def forward(self, text, image, cos, sin):
        streams = (self.text, text), (self.image, image)
        q, k, v = ([layers[n](x).unflatten(-1, (HEADS, HEAD)) for layers, x in streams] for n in range(3))
        q, k = (self.rotated(torch.cat([self.norm(x) for x in each], 1), cos, sin) for each in (q, k))
        found = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, torch.cat(v, 1))))
        parts = found.transpose(1, 2).flatten(2).split([text.shape[1], image.shape[1]], 1)
        return torch.cat([layers[3](x) for (layers, _), x in zip(streams, parts, strict=True)], 1)


def tokens(batch, text, image, dtype=torch.float32):
    shapes = (batch, text, WIDTH), (batch, image, WIDTH), *[(text + image, 1, HEAD)] * 2
    return [torch.randn(shape).to(dtype) for shape in shapes]


def names(engine):
    return [call.name for call in engine.report().kernels]


def test_two_streams_are_normed_rotated_and_joined_with_no_copy(default_target):
    target, device = default_target
    module = randomised(JointAttention(stacked)).half()
    engine = compare(module, tokens(1, 19, 45, torch.float16), target, device, tolerance=2e-2)
    assert "pointwise" not in names(engine)


@pytest.mark.slow
@pytest.mark.parametrize("rotated", [stacked, assigned])
def test_joined_streams_take_any_lengths(default_target, rotated):
    target, device = default_target
    plain = randomised(JointAttention(rotated))
    fast = tw.accelerate(Function(plain.forward).to(device), target=target)
    for sizes in ((2, 7, 33), (3, 20, 9)):
        args = tokens(*sizes)
        want = reference(plain, args)
        plain.to(device)
        check(fast(*[each.to(device) for each in args]), want)
    assert not tw.engines(fast)[0].report().fallbacks


@pytest.mark.parametrize("width", [12, 32])
def test_slices_that_interleave_are_written_by_one_kernel(target, device, width):
    agrees(assigned, [torch.randn(5, width) for _ in range(3)], target, device, kernels=["pointwise"])


def test_a_part_that_lies_in_its_concatenation_is_still_read_and_overwritten_alone():
    def function(x, w, place):
        a, b = (x @ w).relu(), (x @ w.T).sin()
        whole = torch.cat([a, b]) @ w
        joined = torch.cat([b, a])
        return whole, b[3:] @ w, a.index_fill(0, place, 1.0) @ w, joined.index_fill(0, place, 2.0) @ w, b.sum(0)

    agrees(function, [torch.randn(24, 16), torch.randn(16, 16), torch.tensor([1, 5])])


class Causal(nn.Module):
    """Takes one frame, and then the others with what it remembers of the first."""

    def __init__(self, **options):
        super().__init__()
        self.conv = nn.Conv3d(16, 16, 3, **options)

    def forward(self, video):
        first, rest = (F.silu(F.normalize(each, dim=1)) for each in (video[:, :, :1], video[:, :, 1:]))
        reach = 2 * self.conv.dilation[0]
        chunks = F.pad(first, (1, 1, 1, 1, reach, 0)), F.pad(torch.cat([first, rest], 2), (1, 1, 1, 1, reach - 1, 0))
        return torch.cat([self.conv(each) for each in chunks], 2)


@pytest.mark.parametrize(
    ("frames", "options"),
    [(2, {}), pytest.param(4, {"dilation": (2, 1, 1), "stride": (2, 1, 1)}, marks=pytest.mark.slow)],
)
def test_a_causal_convolution_neither_stores_nor_multiplies_its_padding(target, device, frames, options):
    module = Causal(**options).half().to(memory_format=torch.channels_last_3d)
    video = torch.randn(1, 16, frames, 5, 8).half().to(memory_format=torch.channels_last_3d)
    engine = compare(module, [video], target, device)
    assert not [call for call in engine.report().kernels if "pad" in call.operators or call.name == "pointwise"]


@pytest.mark.parametrize("target", ["sim -arch=sm_90a", *["cuda"] * HAS_HOPPER])
def test_long_attention_shares_its_keys_between_two_blocks(target, device, monkeypatch):
    monkeypatch.setattr(heuristics, "LEAST_MULTICAST_KEYS", 256)
    monkeypatch.setattr(heuristics, "MULTICAST_TIME", 0.01)
    args = [torch.randn(1, 2, 300, width).half() for width in (72, 72, 128)]  # Three tiles of queries, one to spare.
    args[1][:, 0, 200] *= 8  # Some rows' max then changes in the second step, and others' stands.
    engine = compare(Function(F.scaled_dot_product_attention), args, target, device)
    assert "(multicast)" in str(engine.report().kernels[0].kernel.report())
