"""Times examples against their rooflines and their rivals, by the yardstick's method: rooflines.py [NAME ...]

A roofline is the longer of two times: that of moving every input and output once, and that of the GEMMs at the
tensor cores' best rate. The rates are those that an H100 SXM sustains, or an H200, whose memory is faster.
"""

import argparse
import importlib
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import yardstick
from generate import BANDWIDTH

sys.path.append(str(Path(__file__).parents[1] / "examples"))

FLOPS_PER_US = {16: 790e6, 8: 1580e6}


class Case(NamedTuple):
    """The float32 result, the microseconds of its GEMMs at best, and other ways to it. No way needs `unused_bytes`."""

    reference: torch.Tensor
    gemms_us: float
    rivals: dict[str, Callable[[], torch.Tensor]]
    unused_bytes: int = 0


def gemm_int4(example, x, words, scales):
    weight = example.dequantised(words, scales)
    halves, codes = weight.half(), example.codes_of(words)

    @cache
    def repacked():
        """PyTorch's own int4 GEMM takes only bfloat16, and that shows in its error."""
        packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte().contiguous(), 8)
        return x.bfloat16(), packed, example.GROUP, torch.stack([scales, torch.zeros_like(scales)], -1).bfloat16()

    rivals = {"torch float16": lambda: x @ halves.T, "torch int4": lambda: torch._weight_int4pack_mm(*repacked())}
    return Case(x.float() @ weight.T, 2 * len(x) * weight.numel() / FLOPS_PER_US[16], rivals)


def gemm_fp8(example, a, b, scales_a, scales_b):
    wide_a, wide_b = example.dequantised(a, b, scales_a, scales_b)
    short_a, short_b = wide_a.bfloat16(), wide_b.bfloat16()
    rivals = {
        "torch bfloat16": lambda: short_a @ short_b.T,
        "torch fp8": lambda: torch._scaled_mm(a, b.T, scales_a.T, scales_b.T, out_dtype=torch.bfloat16),
    }
    return Case(wide_a @ wide_b.T, 2 * len(a) * b.numel() / FLOPS_PER_US[8], rivals)


def decode_mla(example, q, cached, lengths):
    (_, heads, width), latent = q.shape, example.FULL["latent"]
    flops = 2 * heads * lengths.sum().item() * (width + latent)
    keys, used = cached[:, None], torch.arange(cached.shape[1], device=q.device) < lengths[:, None, None, None]
    rivals = {
        "torch unfused": lambda: example.reference(q, cached, lengths, latent),
        "torch sdpa": lambda: F.scaled_dot_product_attention(q[:, None], keys, keys[..., :latent], used)[:, 0],
    }
    return Case(example.reference(q.float(), cached.float(), lengths, latent), flops / FLOPS_PER_US[16], rivals)


def decode_paged(example, q, k, v, table, lengths):
    """PyTorch is given its keys and values gathered already."""
    keys, values = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (k, v))
    used = torch.arange(keys.shape[2], device=q.device) < lengths[:, None, None, None]
    rivals = {"torch sdpa": lambda: F.scaled_dot_product_attention(q, keys, values, used)}
    reference = F.scaled_dot_product_attention(q.float(), keys.float(), values.float(), used)
    tokens = lengths.sum().item()
    unused_bytes = k.nbytes + v.nbytes - 2 * tokens * k[0, 0].nbytes
    return Case(reference, 4 * tokens * q[0].numel() / FLOPS_PER_US[16], rivals, unused_bytes)


def gemm_sparse(example, kept, places, b):
    pairs = kept.unflatten(1, (-1, 2))
    at = places.T[..., None] >> torch.arange(0, 16, 2, device=kept.device) & 3
    a = kept.new_zeros(*pairs.shape[:2], 4).scatter(2, at.reshape(pairs.shape), pairs).flatten(1)
    dense = importlib.import_module("gemm").make(**example.FULL)
    rivals = {"dense example": lambda: dense(a, b), "torch dense": lambda: a @ b}
    return Case(a.float() @ b.float(), 2 * kept.numel() * b.shape[1] / FLOPS_PER_US[16], rivals)


CASES = {case.__name__: case for case in (gemm_int4, gemm_fp8, gemm_sparse, decode_mla, decode_paged)}


def race(name, bandwidth):
    example = importlib.import_module(name)
    inputs, kernel = example.inputs("cuda", **example.FULL), example.make(**example.FULL)
    reference, gemms_us, rivals, unused_bytes = CASES[name](example, *inputs)
    entries = {"tilewright": yardstick.Entry(kernel, inputs, time.perf_counter())}
    for rival, runner in rivals.items():
        try:
            entries[rival] = yardstick.Entry(runner, (), time.perf_counter())
        except (RuntimeError, ValueError) as error:  # PyTorch's private operators come and go between releases.
            print(f"{name} {rival} FAILED: {error!r:.400}")
    moved = sum(tensor.nbytes for tensor in (*inputs, entries["tilewright"].output)) - unused_bytes
    memory_us = 1e6 * moved / bandwidth
    roofline = max(memory_us, gemms_us)
    print(f"{name} {example.FULL}: memory {memory_us:.1f} us, GEMMs {gemms_us:.1f} us")
    for contender, result in yardstick.measure(entries, reference).items():
        share = roofline / result["us"]
        print(f"  {contender:16}{result['us']:8.1f} us {share:5.0%} of the roofline   error {result['error']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    names = parser.parse_args().names or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no {', '.join(sorted(unknown))}; the names are {', '.join(CASES)}")
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    if not (bandwidth := next((rate for each, rate in BANDWIDTH.items() if each in card), None)):
        parser.error(f"this needs an {' or an '.join(BANDWIDTH)}")
    print(f"torch {torch.__version__}, {card}")
    torch.manual_seed(0)
    for name in names:
        race(name, bandwidth)


if __name__ == "__main__":
    main()
