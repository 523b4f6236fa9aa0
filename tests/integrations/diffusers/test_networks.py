"""Networks of many families against eager PyTorch."""

import copy

import pytest
import torch

import tilewright as tw
from tests.integrations.diffusers.tiny_networks import NETWORKS
from tilewright.integrations.diffusers import forward
from tilewright.integrations.diffusers.pipelines import accelerate_networks

pytestmark = pytest.mark.usefixtures("exact_inference")

QUICK = {"z_image"}
WITH_SHAPES_FROM_DATA = {"hidream": "bincount", "mochi": "nonzero"}
# Lumina takes the logarithm of its length. The VAE cuts a video into chunks in Python.
WITH_REGIONS = {"lumina", "cogvideox_vae"}


def compared(name, default_target):
    """A function that calls a network and its accelerated copy at some sizes, and that copy."""
    target, device = default_target
    torch.manual_seed(0)
    with torch.device(device):
        plain, call = NETWORKS[name]()
    for weight in plain.to(device).eval().parameters():
        if not (weight.any() and weight.isfinite().all()):
            weight.detach().normal_(0, 0.1)
    accelerate_networks(fast := copy.deepcopy(plain), target, None)

    def called(network, sizes):
        torch.manual_seed(1)
        with torch.device(device):
            return call(network, *sizes)

    def compare(*sizes):
        torch.testing.assert_close(called(fast, sizes), called(plain, sizes), rtol=1e-3, atol=1e-3)

    return compare, fast


@pytest.mark.filterwarnings("error:.*runs in PyTorch")
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in NETWORKS if x not in WITH_SHAPES_FROM_DATA],
)
def test_a_network_is_right_at_a_second_size_with_no_new_trace(name, default_target, traces, monkeypatch):
    monkeypatch.setattr(forward, "LARGE_BLOCK_BYTES", 0)
    compare, fast = compared(name, default_target)
    compare(2, 3, 5, 7, 9)
    count = len(traces)
    compare(2, 4, 6, 3, 6)
    assert tw.engines(fast) and (len(traces) == count or name in WITH_REGIONS)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "operator"), WITH_SHAPES_FROM_DATA.items())
def test_a_block_whose_shapes_depend_on_data_is_compiled_in_parts(name, operator, default_target):
    compare, fast = compared(name, default_target)
    with pytest.warns(UserWarning, match=operator):
        compare(2, 3, 5, 7, 9)
    assert tw.engines(fast)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*runs in PyTorch")
def test_small_blocks_are_compiled_alone_if_their_network_cannot_be(default_target, traces, monkeypatch):
    monkeypatch.setattr(forward, "_most_joined_bytes", lambda device: 64 << 20)
    compare, fast = compared("lumina2", default_target)
    compare(2, 3, 5, 7, 9)
    compare(2, 4, 6, 3, 6)
    assert traces.count(fast) == 1 and len(tw.engines(fast)) == 6
