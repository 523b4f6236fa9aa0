"""The stand-ins for recurrent layers, compiled, against transformers' own functions in float32."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.mamba import modeling_mamba as mamba
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from tests.graph.helpers import Function, build, check
from tilewright.integrations.transformers.recurrences import RECURRENCES

SLOW = pytest.mark.slow


def assert_stands_in(home, name, call, args, target, device, kernels):
    """`call(function, *args)` gives tensors, among them any that the function updates."""
    expected = call(getattr(home, name), *(x.float().clone() for x in args))
    engine = build(Function(lambda *given: call(RECURRENCES[name], *given)), args, target, device)
    found = engine(*(x.clone().to(device) for x in args))
    for got, want in zip(found, expected, strict=True):
        check(got.to(args[0].dtype), want, args[0].dtype)
    assert set(kernels) <= {each.name for each in engine.report().kernels}


def delta_rule(function, q, k, v, g, beta, state):
    if function is not RECURRENCES["torch_chunk_gated_delta_rule"]:  # Older releases have no shared heads.
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    return function(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)


@pytest.mark.parametrize(
    ("length", "depth", "width", "dtype"),
    [
        (1, 24, 40, torch.float32),
        (70, 32, 40, torch.bfloat16),
        pytest.param(37, 24, 12, torch.float32, marks=SLOW),
        pytest.param(33, 16, 16, torch.float16, marks=SLOW),
        pytest.param(1, 128, 128, torch.bfloat16, marks=SLOW),
    ],
)
def test_the_gated_delta_rule(length, depth, width, dtype, target, device):
    q, k = torch.randn(2, 2, length, 1, depth).to(dtype)
    v, beta = torch.randn(2, length, 2, width).to(dtype), torch.rand(2, length, 2).to(dtype)
    args = q, k, v, -0.1 * torch.rand(2, length, 2), beta, torch.randn(2, 2, depth, width)
    kernels = ["delta_scan"] if length == 1 else ["chunk_inverse", "chunk_scan"]
    assert_stands_in(qwen, "torch_chunk_gated_delta_rule", delta_rule, args, target, device, kernels)


def test_the_delta_rule_stays_accurate_when_every_key_is_the_same():
    k, ones = torch.randn(1, 1, 1, 8).repeat(1, 64, 1, 1), torch.ones(1, 64, 1)
    args = k.clone(), k, torch.randn(1, 64, 1, 8), 0 * ones, ones, torch.randn(1, 1, 8, 8)
    assert_stands_in(qwen, "torch_recurrent_gated_delta_rule", delta_rule, args, "cpu", "cpu", ["chunk_inverse"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=SLOW)])
def test_a_prompt_of_mamba_2(dtype, target, device):
    def call(function, x, dt, a, b, c, d, state):
        return function(x, dt, a, b, c, 16, D=d, initial_states=state, dt_softplus=True, return_final_states=True)

    x, (b, c) = torch.randn(1, 67, 4, 24).to(dtype), torch.randn(2, 1, 67, 2, 16).to(dtype)
    args = x, torch.randn(1, 67, 4), -0.1 * torch.rand(4), b, c, torch.randn(4), torch.randn(1, 4, 24, 16)
    assert_stands_in(mamba2, "mamba2_chunk_scan", call, args, target, device, ["chunk_scan"])


def test_a_step_of_mamba_2(target, device):
    def call(function, x, dt, a, b, c, state):
        return function(state, x, dt, a, b, c, dt_softplus=True), state

    x, dt, b, c = *torch.randn(2, 3, 4, 20), *torch.randn(2, 3, 2, 12)
    args = x, dt, -torch.rand(4, 20, 12), b, c, torch.randn(3, 4, 20, 12)
    assert_stands_in(mamba2, "mamba2_selective_state_update", call, args, target, device, ["selective_scan"])


@SLOW
def test_a_prompt_of_mamba(target, device):
    def call(function, x, dt, a, b, c, d, z):
        return function(x, dt, a, b, c, D=d, z=z, return_last_state=True)

    (x, dt, z), (b, c) = torch.randn(3, 2, 44, 9), torch.randn(2, 2, 16, 9)
    args = x, F.softplus(dt), -torch.rand(44, 16), b, c, torch.randn(44), z
    assert_stands_in(mamba, "mamba_selective_scan", call, args, target, device, ["selective_scan"])


@pytest.mark.parametrize(("kept", "activation"), [(4, "silu"), pytest.param(5, "gelu", marks=SLOW)])
def test_a_step_of_a_convolution(kept, activation, target, device):
    def call(function, x, window, weight, bias):
        return function(x, window, weight, bias, activation), window

    args = torch.randn(3, 130, 1), torch.randn(3, 130, kept), torch.randn(130, 4), torch.randn(130)
    assert_stands_in(mamba2, "causal_conv1d_update", call, args, target, device, ["convolution_step"])
