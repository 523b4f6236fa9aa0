"""Stand-ins for the functions by which transformers' recurrent layers mix tokens, with their names and arguments.

The originals are Python loops over tokens or chunks, which a trace would unroll for each length. A draft's tokens are
taken one by one, so that they can be taken back, which may leave the chunked form with no token at all.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from tilewright.errors import ProgramError
from tilewright.graph.ops.linear_recurrences import convolution_step, delta_rule, selective_scan, unit_length


def _refuse_packing(options: dict[str, Any]) -> None:
    if options.get("cu_seqlens") is not None or options.get("seq_idx") is not None:
        raise ProgramError("its recurrent layers are given packed sequences")


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **options: Any,
) -> Tensor:
    """A sum of shifted copies, which is one pointwise kernel that keeps the channels last."""
    _refuse_packing(options)
    length, taps = hidden_states.shape[2], weight.shape[1]
    padded = F.pad(hidden_states.mT.float(), (0, 0, (taps - 1) * dilation, 0))
    total = padded[:, :length] * weight[:, 0]
    for tap in range(1, taps):
        total = total + padded.narrow(1, tap * dilation, length) * weight[:, tap]
    total = total if bias is None else total + bias
    found: Tensor = total if activation is None else ACT2FN[activation](total)
    return found.to(hidden_states.dtype).mT


def causal_conv1d_update(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    if hidden_states.shape[2] != 1 or conv_state.shape[2] < weight.shape[1]:
        window = torch.cat([conv_state, hidden_states], dim=-1)
        conv_state.copy_(window[..., -conv_state.shape[2] :])
        return causal_conv1d_fn(window, weight, bias, activation)[..., -hidden_states.shape[2] :]
    has_silu, biases = (
        activation in ("silu", "swish"),
        weight.new_zeros(()).expand(len(weight)) if bias is None else bias,
    )
    found, window = convolution_step(hidden_states[..., 0], weight, biases, conv_state, has_silu)
    conv_state.copy_(window)
    result: Tensor = found if has_silu or activation is None else ACT2FN[activation](found)
    return result[..., None]


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`g` has a decay for each head, or in Kimi's form for each of its channels."""
    _refuse_packing(options)
    (batch, length, heads, width), normalizes = value.shape, use_qk_l2norm_in_kernel
    if normalizes and length != 1:
        query, key, normalizes = unit_length(query).to(query.dtype), unit_length(key).to(query.dtype), False
    if initial_state is None:
        initial_state = value.new_zeros((batch, heads, key.shape[3], width), dtype=torch.float32)
    if length == 0:
        return value.to(query.dtype), initial_state.to(torch.float32, copy=True) if output_final_state else None
    decays = g.float() if g.dim() == 4 else g.float()[..., None]
    found, state = delta_rule(query, key, value, decays, beta, initial_state.float(), normalizes)
    return found.to(query.dtype), state if output_final_state else None


def _time_steps(dt: Tensor, bias: Tensor | None, has_softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return F.softplus(dt) if has_softplus else dt


def _gated(found: Tensor, x: Tensor, skip: Tensor | None, gate: Tensor | None) -> Tensor:
    found = found if skip is None else found + x * skip
    return found if gate is None else found * F.silu(gate)


def selective_state_update(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """One token of Mamba-2, or of Mamba, which has no axis of heads."""
    given = hidden_states, _time_steps(dt, dt_bias, dt_softplus), B, C
    x, steps, write, read = (each[:, None] if state.dim() == 4 else each[:, None, None] for each in given)
    found, new_state = selective_scan(x, steps, A.float() if state.dim() == 4 else A.float()[None], write, read, state)
    state.copy_(new_state)
    return _gated(found.reshape(hidden_states.shape), hidden_states, D, z).to(hidden_states.dtype)


def mamba_selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Its tensors have the tokens last."""
    _refuse_packing(options)
    given = hidden_states.mT, _time_steps(dt.mT, delta_bias, delta_softplus), B.mT, C.mT
    x, steps, write, read = (each[:, :, None] for each in given)
    state = x.new_zeros((x.shape[0], *A.shape), dtype=torch.float32)
    found, state = selective_scan(x, steps, A.float()[None], write, read, state)
    found = _gated(found[:, :, 0].to(x.dtype), hidden_states.mT, D, None if z is None else z.mT).mT
    return (found, state) if return_last_state else found


def mamba2_chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    _refuse_packing(options)
    x, steps = hidden_states, _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    if initial_states is None:
        initial_states = x.new_zeros((x.shape[0], *x.shape[2:], B.shape[3]), dtype=torch.float32)
    if x.shape[1] == 0:
        return (x.float(), initial_states.to(torch.float32, copy=True)) if return_final_states else x.float()
    found, state = selective_scan(x, steps[..., None], A.float()[:, None, None], B, C, initial_states.float())
    found = _gated(found, x.float(), None if D is None else D[..., None], None)
    return (found, state) if return_final_states else found


RECURRENCES: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": causal_conv1d_fn,
    "causal_conv1d_update": causal_conv1d_update,
    "torch_chunk_gated_delta_rule": gated_delta_rule,
    "torch_recurrent_gated_delta_rule": gated_delta_rule,
    "chunk_kimi_delta_attention": gated_delta_rule,
    "recurrent_kimi_delta_attention": gated_delta_rule,
    "mamba_selective_scan": mamba_selective_scan,
    "mamba_selective_state_update": selective_state_update,
    "mamba2_chunk_scan": mamba2_chunk_scan,
    "mamba2_selective_state_update": selective_state_update,
}
