"""Rounds a weight to a format, with no calibration data."""

import torch
from torch import Tensor

from tilewright.graph.ops.quantized import PackedWeight
from tilewright.ir.dtypes import FLOAT8_E4M3
from tilewright.language.core.formats import WeightFormat

# A group of int4 tries these shares of its range: clipping an outlier often spares the others more error, and a wider
# grid may happen to fit better.
SHARES = (1.06, 1.03, 1.0, 0.97, 0.94, 0.91, 0.88, 0.85)
CPU_CHUNK, GPU_CHUNK = 1 << 19, 1 << 23  # Weights that are rounded at once: a CPU's stay in its cache.


def pack(weight: Tensor, format: WeightFormat, importance: Tensor | None = None) -> PackedWeight:
    """A weight of (..., N, K), some rows at a time, so that it takes little more memory than its result.

    `importance` weighs the squared error of each of the K columns.
    """
    assert format.rows == 1 and format.kind != "mxfp4"
    *leading, n, k = weight.shape
    rows = max((CPU_CHUNK if weight.is_cpu else GPU_CHUNK) // k, 1)
    importance = weight.new_ones(k, dtype=torch.float32) if importance is None else importance.to(weight.device)
    whole: list[Tensor] = []
    start = 0
    for chunk in (chunk for matrix in weight.view(-1, n, k) for chunk in matrix.split(rows)):
        groups = chunk.float().reshape(len(chunk), -1, format.group or k)
        if format.kind == "fp8":
            codes, *blocks = _round_to_fp8(groups)
        else:
            codes, *blocks = _round_to_integers(groups, importance.view(groups.shape[1:]), format.bits, weight.dtype)
        part = PackedWeight.of(format, codes.flatten(1), *(each.squeeze(2) for each in blocks))
        whole = whole or [each.new_empty((weight.numel() // k, each.shape[1])) for each in (part.codes, part.scales)]
        for target, source in zip(whole, (part.codes, part.scales), strict=True):
            target[start : start + len(chunk)] = source
        start += len(chunk)
    codes, scales = (each.view(*leading, n, -1) for each in whole)
    return PackedWeight(codes, scales, format, k)


def _round_to_fp8(groups: Tensor) -> tuple[Tensor, ...]:
    largest = FLOAT8_E4M3.largest
    scales = (groups.abs().amax(2, keepdim=True) / largest).clamp_(min=torch.finfo(torch.float32).tiny)
    return (groups / scales).clamp_(-largest, largest).to(torch.float8_e4m3fn), scales


def _round_to_integers(groups: Tensor, importance: Tensor, bits: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Zero points are integers, and scales have the weight's `dtype`, as in checkpoints.

    Each range that is tried gives codes, and the scale is then fitted to those by weighted least squares. A large
    weight counts for more, since it tends to meet a large input.
    """
    most, largest = 2**bits - 1, groups.abs().amax(2, keepdim=True)
    unit = torch.where(largest > 0, largest, 1)
    values = groups / unit  # So that no square overflows or vanishes.
    low, high = values.amin(2, keepdim=True).clamp_(max=0), values.amax(2, keepdim=True).clamp_(min=0)
    spread = (high - low).clamp_(min=1)
    costs = (values.abs() + values.square().mean(2, keepdim=True).sqrt_()).mul_(importance)
    best, best_gain = torch.stack([spread / most, (-low * most / spread).round_()]), torch.zeros_like(low)
    for share in SHARES if bits == 4 else ():
        scales = spread * (share / most)
        zeros = (most / 2 - (low + high) / 2 / scales).round_().clamp_(0, most)
        steps = (values / scales).round_().clamp_(-zeros, most - zeros)
        weighted = steps * costs
        along, norm = (torch.linalg.vecdot(weighted, each).unsqueeze_(2) for each in (values, steps))
        gain = along.square() / norm  # By how much the error is less than that of all zeros.
        is_better = gain > best_gain
        best, best_gain = torch.where(is_better, torch.stack([along / norm, zeros]), best), gain.fmax(best_gain)
    info, zeros = torch.finfo(dtype), best[1]
    scales = (best[0] * unit).clamp_(min=info.tiny * max(info.eps, 2**-10)).to(dtype)
    return (groups / scales).round_().add_(zeros).clamp_(0, most).to(torch.uint8), scales, zeros
