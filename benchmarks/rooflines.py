"""Times three examples against their rooflines and PyTorch, by the yardstick's method: rooflines.py [NAME ...]

A roofline is the longer of two times: that of moving every input and output once, and that of the GEMMs at the
tensor cores' best rate. The rates are those that an H100 SXM sustains.
"""

import argparse
import importlib
import sys
import time
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
import yardstick

sys.path.append(str(Path(__file__).parents[1] / "examples"))

BYTES_PER_US = 3.12e6
FLOPS_PER_US = {16: 790e6, 8: 1580e6}


def gemm_int4(example, x, words, scales):
    weight = example.dequantised(words, scales)
    halves, codes = weight.half(), example.codes_of(words)

    @cache
    def repacked():
        """PyTorch's own int4 GEMM takes only bfloat16, and that shows in its error."""
        packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte().contiguous(), 8)
        return x.bfloat16(), packed, example.GROUP, torch.stack([scales, torch.zeros_like(scales)], -1).bfloat16()

    rivals = {"torch float16": lambda: x @ halves.T, "torch int4": lambda: torch._weight_int4pack_mm(*repacked())}
    return x.float() @ weight.T, 2 * len(x) * weight.numel() / FLOPS_PER_US[16], rivals


def gemm_fp8(example, a, b, scales_a, scales_b):
    wide_a, wide_b = example.dequantised(a, b, scales_a, scales_b)
    short_a, short_b = wide_a.bfloat16(), wide_b.bfloat16()
    rivals = {
        "torch bfloat16": lambda: short_a @ short_b.T,
        "torch fp8": lambda: torch._scaled_mm(a, b.T, scales_a.T, scales_b.T, out_dtype=torch.bfloat16),
    }
    return wide_a @ wide_b.T, 2 * len(a) * b.numel() / FLOPS_PER_US[8], rivals


def decode_mla(example, q, cached, lengths):
    (_, heads, width), latent = q.shape, example.FULL["latent"]
    flops = 2 * heads * lengths.sum().item() * (width + latent)
    keys, used = cached[:, None], torch.arange(cached.shape[1], device=q.device) < lengths[:, None, None, None]
    rivals = {
        "torch unfused": lambda: example.reference(q, cached, lengths, latent),
        "torch sdpa": lambda: F.scaled_dot_product_attention(q[:, None], keys, keys[..., :latent], used)[:, 0],
    }
    return example.reference(q.float(), cached.float(), lengths, latent), flops / FLOPS_PER_US[16], rivals


# Each gives the float32 result, the microseconds of its GEMMs at best, and PyTorch's ways to that result.
CASES = {case.__name__: case for case in (gemm_int4, gemm_fp8, decode_mla)}


def race(name):
    example = importlib.import_module(name)
    inputs, kernel = example.inputs("cuda", **example.FULL), example.make(**example.FULL)
    reference, gemms_us, rivals = CASES[name](example, *inputs)
    entries = {"tilewright": yardstick.Entry(kernel, inputs, time.perf_counter())}
    for rival, runner in rivals.items():
        try:
            entries[rival] = yardstick.Entry(runner, (), time.perf_counter())
        except (RuntimeError, ValueError) as error:  # PyTorch's private operators come and go between releases.
            print(f"{name} {rival} FAILED: {error!r:.400}")
    memory_us = sum(tensor.nbytes for tensor in (*inputs, entries["tilewright"].output)) / BYTES_PER_US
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
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}")
    torch.manual_seed(0)
    for name in names:
        race(name)


if __name__ == "__main__":
    main()
