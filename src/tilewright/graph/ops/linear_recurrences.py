"""The recurrences of linear attention and of state-space models, as operators that give their next state.

The templates in `kernels/recurrent/` say what the operands are. These definitions serve a graph that runs in PyTorch.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.nodes import Fake, Value
from tilewright.graph.ops.attention import without_repeats
from tilewright.graph.ops.registry import expect, expect_shape, lowers, require
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.size import constant
from tilewright.kernels.recurrent.chunked import WIDEST_KEY, ChunkedScan
from tilewright.kernels.recurrent.state_scans import L2_NORM_EPSILON, ConvolutionStep, DeltaScan, SelectiveScan

WIDEST_STATE = 1024
_HEADS_FIRST = 0, 2, 1, 3


def unit_length(x: Tensor) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + L2_NORM_EPSILON)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x.float().repeat_interleave(heads // x.shape[2], dim=2)


@torch.library.custom_op("tilewright::delta_rule", mutates_args=())
def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, normalizes: bool
) -> tuple[Tensor, Tensor]:
    """As `DeltaScan`. The last axis of `log_decay` may be 1, and the state is float32."""
    query, key = (_for_each_head(unit_length(x) if normalizes else x, value.shape[2]) for x in (query, key))
    outputs = []
    for q, k, v, g, b in zip(*(x.float().unbind(1) for x in (query, key, value, log_decay, beta)), strict=True):
        state = state * g.exp()[..., None]
        state = state + k[..., None] * ((v - (state * k[..., None]).sum(-2)) * b[..., None])[..., None, :]
        outputs.append((state * q[..., None]).sum(-2) * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1).to(value.dtype), state.contiguous()


@torch.library.custom_op("tilewright::selective_scan", mutates_args=())
def selective_scan(
    x: Tensor, time_step: Tensor, rate: Tensor, write: Tensor, read: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """As `SelectiveScan`. Mamba-2 has a `time_step` and a `rate` for each head, and their other axes are then 1."""
    write, read = (_for_each_head(each, x.shape[2]) for each in (write, read))
    current, outputs = state.float().reshape(len(x), *x.shape[2:], -1), []
    for given, dt, b, c in zip(*(each.float().unbind(1) for each in (x, time_step, write, read)), strict=True):
        current = current * (dt[..., None] * rate).exp() + (dt * given)[..., None] * b[:, :, None]
        outputs.append((current * c[:, :, None]).sum(-1))
    return torch.stack(outputs, 1), current.reshape(state.shape).to(state.dtype).contiguous()


@torch.library.custom_op("tilewright::convolution_step", mutates_args=())
def convolution_step(x: Tensor, weight: Tensor, bias: Tensor, window: Tensor, has_silu: bool) -> tuple[Tensor, Tensor]:
    """As `ConvolutionStep`."""
    window = torch.cat([window[..., 1:], x[..., None].to(window.dtype)], dim=-1)
    total = (window[..., -weight.shape[1] :].float() * weight).sum(-1) + bias
    return (F.silu(total) if has_silu else total).to(x.dtype).contiguous(), window.contiguous()


delta_rule.register_fake(lambda q, k, v, g, b, state, _: (v.new_empty(v.shape), state.new_empty(state.shape)))
selective_scan.register_fake(
    lambda x, *rest: (x.new_empty(x.shape, dtype=torch.float32), rest[-1].new_empty(rest[-1].shape))
)
convolution_step.register_fake(lambda x, w, b, window, _: (x.new_empty(x.shape), window.new_empty(window.shape)))


def _require_plain(operands: Sequence[Value], state: Value) -> None:
    require(all(each.dtype == FLOAT32 and each.elements for each in (*operands, state)), "of its dtypes or sizes")
    require(max(map(constant, state.sizes[2:])) <= WIDEST_STATE or len(state.sizes) == 3, "its state is very wide")
    constant(state.sizes[1])


def _expect_heads(pair: Sequence[Value], values: Value, depth: Sequence[int]) -> None:
    for each in pair:
        expect_shape(each.sizes, (*values.sizes[:2], constant(pair[0].sizes[2]), *depth))
    expect(constant(values.sizes[2]) % constant(pair[0].sizes[2]) == 0)


def _without_last(g: Builder, value: Value) -> Value:
    return g.reshape(value, value.sizes[:-1])


@lowers("tilewright.delta_rule")
def _delta_rule(
    g: Builder,
    results: Sequence[Fake],
    query: Value,
    key: Value,
    value: Value,
    log_decay: Value,
    beta: Value,
    state: Value,
    normalizes: bool,
) -> Sequence[Value]:
    _require_plain((query, key, value, log_decay, beta), state)
    (batch, length, heads, width), depth = value.sizes, constant(state.sizes[2])
    _expect_heads((query, key), value, [depth])
    expect_shape(state.sizes, (batch, heads, depth, width))
    expect_shape(beta.sizes, (batch, length, heads))
    expect_shape(log_decay.sizes, (batch, length, heads, depth), broadcasts=True)
    query, key = (
        g.permute(x, _HEADS_FIRST) for x in without_repeats(g, *(g.permute(x, _HEADS_FIRST) for x in (query, key)))
    )
    if length == 1 or normalizes or log_decay.sizes[3] != 1 or depth > WIDEST_KEY or query.stored != key.stored:
        decays = g.expand(log_decay, (batch, length, heads, depth))
        return g.call(DeltaScan(normalizes), query, key, value, decays, beta, state)
    decays = g.expand(_without_last(g, log_decay), beta.sizes)
    return g.call(ChunkedScan(True, depth**-0.5, value.stored), query, key, value, decays, beta, state)


@lowers("tilewright.selective_scan")
def _selective_scan(
    g: Builder,
    results: Sequence[Fake],
    x: Value,
    time_step: Value,
    rate: Value,
    write: Value,
    read: Value,
    state: Value,
) -> Sequence[Value]:
    _require_plain((x, time_step, rate, write, read), state)
    (batch, length, heads, width), size = x.sizes, constant(state.sizes[-1])
    _expect_heads((write, read), x, [size])
    expect_shape(state.sizes, (batch, heads, width, size) if len(state.sizes) == 4 else (batch, heads * width, size))
    expect(len(state.sizes) == 4 or heads == 1)
    expect_shape(time_step.sizes, x.sizes, broadcasts=True)
    expect_shape(rate.sizes, (heads, width, size), broadcasts=True)
    is_by_head = time_step.sizes[3:] == (1,) and rate.sizes[1:] == (1, 1) and len(state.sizes) == 4
    if length == 1 or not is_by_head or size > WIDEST_KEY or write.stored != read.stored:
        steps, rates = g.expand(time_step, x.sizes), g.expand(rate, (heads, width, size))
        return g.call(SelectiveScan(), x, steps, rates, write, read, state)
    steps, rates = g.expand(_without_last(g, time_step), x.sizes[:3]), g.reshape(rate, rate.sizes[:1])
    decays = g.map(steps.sizes, torch.float32, lambda i: g.read(steps, i) * g.element(rates, i))
    found, last = g.call(ChunkedScan(False, 1.0, torch.float32), read, write, x, decays, steps, g.transposed(state))
    return found, g.map(state.sizes, state.stored, lambda i: g.read(last, (*i[:2], i[3], i[2])))


@lowers("tilewright.convolution_step")
def _convolution_step(
    g: Builder, results: Sequence[Fake], x: Value, weight: Value, bias: Value, window: Value, has_silu: bool
) -> Sequence[Value]:
    _require_plain((x, weight, bias), window)
    expect_shape(x.sizes, window.sizes[:2])
    expect_shape((weight.sizes[0], *bias.sizes), [x.sizes[1]] * 2)
    expect(constant(weight.sizes[1]) <= constant(window.sizes[2]))
    return g.call(ConvolutionStep(has_silu), x, weight, bias, window)
