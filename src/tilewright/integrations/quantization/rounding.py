"""Rounds a weight to a format, with no calibration data."""

import torch
from torch import Tensor

from tilewright.graph.ops.quantized import PackedWeight
from tilewright.ir.dtypes import FLOAT8_E4M3
from tilewright.language.core.formats import WeightFormat

# Each group takes the best of these shares of its range: clipping an outlier often spares the others more error.
SHARES = {8: (1.0,), 4: (1.0, 0.95, 0.9, 0.85)}
CPU_CHUNK, GPU_CHUNK = 1 << 19, 1 << 23  # Weights that are rounded at once: a CPU's stay in its cache.


def pack(weight: Tensor, format: WeightFormat) -> PackedWeight:
    """A weight of (..., N, K), some rows at a time, so that it takes little more memory than its result."""
    assert format.rows == 1 and format.kind != "mxfp4"
    *leading, n, k = weight.shape
    rows = max((CPU_CHUNK if weight.is_cpu else GPU_CHUNK) // k, 1)
    rounding = _round_to_fp8 if format.kind == "fp8" else _round_to_integers
    whole, start = [], 0
    for chunk in (chunk for matrix in weight.view(-1, n, k) for chunk in matrix.split(rows)):
        groups = chunk.float().reshape(len(chunk), -1, format.group or k)
        codes, *blocks = rounding(groups, format.bits, weight.dtype)
        part = PackedWeight.of(format, codes.flatten(1), *(each.squeeze(2) for each in blocks))
        whole = whole or [each.new_empty((weight.numel() // k, each.shape[1])) for each in (part.codes, part.scales)]
        for target, source in zip(whole, (part.codes, part.scales), strict=True):
            target[start : start + len(chunk)] = source
        start += len(chunk)
    codes, scales = (each.view(*leading, n, -1) for each in whole)
    return PackedWeight(codes, scales, format, k)


def _round_to_fp8(groups: Tensor, bits: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    largest = FLOAT8_E4M3.largest
    scales = (groups.abs().amax(2, keepdim=True) / largest).clamp_(min=torch.finfo(torch.float32).tiny)
    return (groups / scales).clamp_(-largest, largest).to(torch.float8_e4m3fn), scales


def _round_to_integers(groups: Tensor, bits: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Zero points are integers, and scales have the weight's `dtype`, as in checkpoints."""
    most, info = 2**bits - 1, torch.finfo(dtype)
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)

    def steps(scales: Tensor, zeros: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(-zeros, most - zeros)

    best, least = torch.ones(2, *low.shape, device=low.device), torch.full_like(low, torch.inf)
    for share in SHARES[bits]:
        scales = ((high - low) * (share / most)).clamp_(min=info.tiny * max(info.eps, 2**-10)).to(dtype).float()
        zeros = (most / 2 - (low + high) / 2 / scales).round_().clamp_(0, most)
        error = steps(scales, zeros).mul_(scales).sub_(groups).square_().sum(2, keepdim=True)
        best, least = torch.where(error < least, torch.stack([scales, zeros]), best), torch.minimum(error, least)
    scales, zeros = best
    return steps(scales, zeros).add_(zeros).to(torch.uint8), scales.to(dtype), zeros
