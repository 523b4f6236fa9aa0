"""Attention as one differentiable operator, for training.

PyTorch's own operators differ by device, release and dtype, and each keeps dropout's state in a form that only its own
backward operator reads. Ours takes a seed. The definitions here serve a graph that runs in PyTorch, and drop the very
weights that the kernels do, so either pass may run either way.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product, zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.kernels.flash_attention.scores import WIDEST_HEAD

SEEDS = 2**62
_FLOATS = torch.float16, torch.bfloat16, torch.float32
_WORD = 2**32 - 1


def _mixed(bits: Any) -> Any:
    once = (bits ^ bits >> 16) * 0x85EBCA6B & _WORD
    twice = (once ^ once >> 13) * 0xC2B2AE35 & _WORD
    return twice ^ twice >> 16


def _dropout_factors(seed: Tensor, head: int, queries: int, keys: int, dropout: float) -> Tensor:
    """As `Scores.is_kept` decides."""
    query, key = torch.arange(queries, device=seed.device)[:, None], torch.arange(keys, device=seed.device)
    state = _mixed(_mixed(seed & _WORD ^ _mixed(head)) ^ seed >> 32 & _WORD)
    state = _mixed(_mixed(state + query & _WORD) ^ key * 0x9E3779B1 & _WORD)
    factors: Tensor = (state >> 8 >= round(dropout * 2**24)) * (1 / (1 - dropout) if dropout < 1 else 0.0)
    return factors


def _heads(
    query: Tensor, key: Tensor, mask: Tensor | None, seed: Tensor | None, dropout: float, is_causal: bool, scale: float
) -> Iterator[tuple[tuple[int, int], tuple[int, int], Tensor, Tensor | float]]:
    """For each head, its index, that of its keys, its scores, and dropout's factors."""
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    for number, own in enumerate(product(range(batch), range(heads))):
        shared = own[0], own[1] * key.shape[1] // heads
        scores = query[own].float() @ key[shared].float().T * scale
        if mask is not None:
            part = mask.expand(batch, heads, queries, keys)[own]
            scores = scores.where(part, -math.inf) if mask.dtype == torch.bool else scores + part
        if is_causal:
            scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
        yield own, shared, scores, 1.0 if seed is None else _dropout_factors(seed, number, queries, keys, dropout)


def _weights(scores: Tensor, log_sum_exp: Tensor) -> Tensor:
    return (scores - log_sum_exp).exp().where(log_sum_exp != -math.inf, 0)


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[3] ** -0.5 if scale is None else scale


def _in_order_of(x: Tensor, width: int) -> Tensor:
    """Heads that were cut from the rows of a projection stay so, and joining them again is only a view."""
    batch, heads, length, _ = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty(batch, length, heads, width).transpose(1, 2)
    return x.new_empty(batch, heads, length, width)


def _forward_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _in_order_of(query, value.shape[3]), query.new_empty((*query.shape[:3], 1), dtype=torch.float32)


def _backward_results(d_out: Tensor, out: Tensor, log_sum_exp: Tensor, *given: Any) -> list[Tensor]:
    query, key, value, *_, of_mask = given
    d_scores = [query.new_empty((*query.shape[:3], key.shape[2]))] if of_mask else []
    return [*(_in_order_of(x, x.shape[3]) for x in (query, key, value)), *d_scores]


@torch.library.custom_op("tilewright::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp, for (batch, heads, length, width) operands. Dropout needs a `seed`."""
    out, log_sum_exp = _forward_results(query, key, value)
    with torch.autocast(query.device.type, enabled=False):
        for own, shared, scores, kept in _heads(query, key, mask, seed, dropout, is_causal, _scale(query, scale)):
            log_sum_exp[own] = scores.logsumexp(1, keepdim=True)
            weights = scores.softmax(1).where(log_sum_exp[own] != -math.inf, 0)
            out[own] = weights * kept @ value[shared].float()
    return out, log_sum_exp


@torch.library.custom_op("tilewright::attention_backward", mutates_args=())
def attention_backward(
    d_out: Tensor,
    out: Tensor,
    log_sum_exp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    of_mask: bool,
) -> list[Tensor]:
    """The gradients of the query, the key and the value, and with `of_mask` that of the scores."""
    d_query, d_key, d_value, *d_mask = _backward_results(d_out, out, log_sum_exp, query, key, value, of_mask)
    key_sums, value_sums = (torch.zeros_like(x, dtype=torch.float32) for x in (key, value))
    scale = _scale(query, scale)
    with torch.autocast(query.device.type, enabled=False):
        for own, shared, scores, kept in _heads(query, key, mask, seed, dropout, is_causal, scale):
            weights, slope = _weights(scores, log_sum_exp[own]), d_out[own].float()
            d_scores = weights * (slope @ value[shared].float().T * kept - (slope * out[own]).sum(1, keepdim=True))
            d_query[own] = d_scores @ key[shared].float() * scale
            key_sums[shared] += d_scores.T @ query[own].float() * scale
            value_sums[shared] += (weights * kept).T @ slope
            for each in d_mask:
                each[own] = d_scores
    return [d_query, d_key.copy_(key_sums), d_value.copy_(value_sums), *d_mask]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[5:]


def _gradients(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved, of_mask = ctx.saved_tensors, ctx.needs_input_grad[3]
    found, mask = attention_backward(d_out, *saved, *ctx.options, of_mask), saved[5]
    d_mask = found[3].to(mask.dtype).sum_to_size(mask.shape) if of_mask else None
    return *found[:3], d_mask, None, None, None, None


attention.register_fake(_forward_results)
attention_backward.register_fake(_backward_results)
attention.register_autograd(_gradients, setup_context=_save)


def _leading_axes(operands: Sequence[Tensor], mask: Tensor | None, enable_gqa: bool) -> list[int] | None:
    """Those of the result, of which the last counts heads. None if the kernels or PyTorch would not take the call."""
    (query, key, value), tensors = operands, [*operands, *([] if mask is None else [mask])]
    if any(x.is_nested or x.dim() < 2 or x.device != query.device or x.numel() == 0 for x in tensors):
        return None
    if query.dtype not in _FLOATS or any(x.dtype != query.dtype or x.shape[-1] > WIDEST_HEAD for x in operands):
        return None
    if key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
        return None
    shapes = [list(x.shape[:-2]) for x in operands]
    if enable_gqa:
        if not all(each and shapes[0][-1] % each[-1] == 0 for each in shapes):
            return None
        shapes = [[*each[:-1], shapes[0][-1]] for each in shapes]
    columns = list(zip_longest(*map(reversed, shapes), fillvalue=1))[::-1]
    leading = [next((size for size in column if size != 1), 1) for column in columns]
    fits = all(_broadcasts(each, leading) for each in shapes)
    if mask is not None:
        scores = [*leading, query.shape[-2], key.shape[-2]]
        fits = fits and mask.dtype in (torch.bool, torch.float32, query.dtype) and _broadcasts(mask.shape, scores)
    return leading if fits else None


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(n == 1 or n == m for n, m in zip(shape[::-1], to[::-1], strict=False))


def _autocast(x: Tensor) -> Tensor:
    """`x` as an operator that autocast runs in 16 bits would get it."""
    is_cast = x.is_floating_point() and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function of this name, by way of our operator wherever that fits."""
    operands, mask = [_autocast(x) for x in (query, key, value)], None if attn_mask is None else _autocast(attn_mask)
    leading = _leading_axes(operands, mask, enable_gqa)
    if leading is None or not 0 <= dropout_p <= 1:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    *outer, heads = [1] * (2 - len(leading)) + leading

    def batched(x: Tensor) -> Tensor:
        return x.expand(*outer, *(1, *x.shape)[-3:]).flatten(0, -4)

    q, k, v = map(batched, operands)
    if k.shape[1] != v.shape[1]:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    mask = batched(mask) if mask is not None and len(outer) > 1 and mask.dim() > 3 else mask
    seed = torch.randint(SEEDS, (1,), device=query.device) if dropout_p else None
    out: Tensor = attention(q.expand(-1, heads, -1, -1), k, v, mask, seed, dropout_p, is_causal, scale)[0]
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])
