"""Operators drawn at random from those that real models use, beside PyTorch: sweep.py --seed 1 --count 240

A fixed list rewards tuning to the list, so breadth is judged here, on a seed that nobody has tried. Timing is the
yardstick's. `--part I N` takes every Nth draw, for N copies at once; `--summary FILE` reads what `--json` wrote.
"""

import argparse
import fcntl
import json
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
import yardstick
from torch import nn
from workloads import Case, Lambda

Draw = tuple[str, Callable[[], Case]]
WIDTHS = [
    96,
    192,
    320,
    384,
    512,
    640,
    768,
    896,
    1024,
    1152,
    1280,
    1536,
    2048,
    2560,
    3072,
    3584,
    4096,
    5120,
    8192,
    14336,
]
CHANNELS = [16, 24, 32, 48, 64, 96, 128, 144, 192, 256, 320, 384, 512, 672, 768, 1024]
SIDES = [7, 14, 16, 28, 30, 32, 45, 56, 64, 75, 112, 128, 256]
MOST_ELEMENTS = 2**25
R = torch.randn


def spread(r: random.Random, low: int, high: int) -> int:
    return round(math.exp(r.uniform(math.log(low), math.log(high))))


def batch_for(r: random.Random, elements: int, most: int = 128) -> int:
    return max(1, min(most, spread(r, 2**21, MOST_ELEMENTS) // elements))


def of(function: Callable[..., torch.Tensor], *shapes: tuple[int, ...]) -> Callable[[], Case]:
    return lambda: (Lambda(function), tuple(R(shape) for shape in shapes))


def linear(r: random.Random) -> Draw:
    n, k = r.choice(WIDTHS), r.choice(WIDTHS[:-1])
    odd = r.choice(["n", "k"] + [""] * 10)
    n, k = n + (odd == "n") * r.randint(1, 7), k + (odd == "k") * r.randint(1, 7)
    m = spread(r, 1, MOST_ELEMENTS // max(n, k))
    name, after = r.choice([("", lambda y: y), ("gelu", F.gelu), ("relu", F.relu)])
    return f"{m}x{n}x{k} {name}", lambda: (
        Lambda(lambda x, w, b: after(F.linear(x, w, b)), R(n, k) / k**0.5, R(n)),
        (R(m, k),),
    )


def matmul(r: random.Random) -> Draw:
    batch = r.choice([1, 1, 12, 64, 256])
    side = math.isqrt(MOST_ELEMENTS // batch)
    m, n, k = (8 * spread(r, 4, side // 8) for _ in "mnk")
    flip_a, flip_b = r.random() < 0.5, r.random() < 0.5
    shapes = (batch, *((k, m) if flip_a else (m, k))), (batch, *((n, k) if flip_b else (k, n)))
    return f"{batch}x{m}x{n}x{k} {'nt'[flip_a]}{'nt'[flip_b]}", of(
        lambda a, b: (a.mT if flip_a else a) @ (b.mT if flip_b else b), *shapes
    )


def attention(r: random.Random) -> Draw:
    dim, heads = r.choice([32, 64, 64, 72, 80, 96, 128, 128, 256]), r.choice([8, 12, 16, 32])
    kind = r.choice(["self", "causal", "cross", "decode", "masked"])
    keys = spread(r, 48, 16384 if kind == "decode" else 4096)
    queries = {"decode": 1, "cross": spread(r, 48, 4096)}.get(kind, keys)
    shared = r.choice([1, 4]) if kind in ("causal", "decode") else 1
    batch = batch_for(r, 4 * heads * max(keys, queries) * dim // shared)

    def function(q, k, v):
        lengths = keys - torch.arange(batch, device=q.device) * keys // (2 * batch)
        mask = (torch.arange(keys, device=q.device) < lengths[:, None])[:, None, None] if kind == "masked" else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal", enable_gqa=shared > 1)

    stored = (batch, heads // shared, keys, dim)
    return f"{kind} {batch}x{heads}/{shared}x{queries}x{keys}x{dim}", of(
        function, (batch, heads, queries, dim), stored, stored
    )


def on_images(r: random.Random, make: Callable[[], nn.Module], channels: int, widest: int) -> Draw:
    side = r.choice([side for side in SIDES if side * side * widest <= MOST_ELEMENTS])
    shape, last = (batch_for(r, side * side * widest), channels, side, side), r.random() < 0.6
    layout = torch.channels_last if last else torch.contiguous_format
    return f"{shape} {'nhwc' if last else 'nchw'}", lambda: (
        make().to(memory_format=layout),
        (R(shape).contiguous(memory_format=layout),),
    )


def conv(r: random.Random) -> Draw:
    c, out = r.choice([3, *CHANNELS]), r.choice(CHANNELS)
    size, stride, gap = r.choice([1, 1, 3, 3, 3, 5]), r.choice([1, 1, 1, 2]), r.choice([1] * 7 + [2])
    name, build = on_images(r, lambda: nn.Conv2d(c, out, size, stride, gap * (size // 2), gap), c, 2 * max(c, out))
    return f"{name} to {out} k{size} s{stride} d{gap}", build


def grouped_conv(r: random.Random) -> Draw:
    c, width = r.choice(CHANNELS), r.choice([1, 1, 1, 4, 8])
    size, stride = r.choice([3, 5, 7]) if width == 1 else 3, r.choice([1, 1, 2])
    name, build = on_images(r, lambda: nn.Conv2d(c, c, size, stride, size // 2, groups=c // width), c, c)
    return f"{name} width {width} k{size} s{stride}", build


def other_conv(r: random.Random) -> Draw:
    c, out, kind = (
        r.choice(CHANNELS[2:13]),
        r.choice(CHANNELS[2:13]),
        r.choice(["up", "1d", "1d causal depthwise", "1d up", "3d"]),
    )
    if kind == "up":
        size = r.choice([2, 4])
        name, build = on_images(r, lambda: nn.ConvTranspose2d(c, out, size, 2, size // 2 - 1), c, 4 * max(c, out))
        return f"up {name} to {out} k{size}", build
    size, extent = r.choice([3, 7]), (spread(r, 200, 8000),)
    if kind == "3d":
        size, extent = 3, (r.choice([4, 8, 16]), *[r.choice(SIDES[1:7])] * 2)
    shape = (batch_for(r, 4 * max(c, out) * math.prod(extent), 32), c, *extent)
    make = {
        "1d": lambda: nn.Conv1d(c, out, size, padding=size // 2),
        "1d causal depthwise": lambda: nn.Conv1d(c, c, 4, padding=3, groups=c),
        "1d up": lambda: nn.ConvTranspose1d(c, out, 8, 4, 2),
        "3d": lambda: nn.Conv3d(c, out, 3, padding=1),
    }[kind]
    detail = "" if "depthwise" in kind else f" to {out}" + f" k{size}" * (kind == "1d")
    return f"{kind} {shape}{detail}", lambda: (make(), (R(shape),))


def norm(r: random.Random) -> Draw:
    kind = r.choice(["layer", "rms", "softmax", "log_softmax", "group", "instance", "channel softmax"])
    if kind in ("group", "instance", "channel softmax"):
        c = r.choice([c for c in CHANNELS if c % 32 == 0])
        makers = {"group": lambda: nn.GroupNorm(32, c), "instance": lambda: nn.InstanceNorm2d(c, affine=True)}
        name, build = on_images(r, makers.get(kind, nn.Softmax2d), c, c)
        return f"{kind} {name}", build
    width = spread(r, 10, 260000) if "softmax" in kind else r.choice(WIDTHS)
    shape = (spread(r, 1, MOST_ELEMENTS // width), width)
    makers = {"layer": nn.LayerNorm, "rms": lambda n: nn.RMSNorm(n, 1e-6), "softmax": lambda _: nn.Softmax(-1)}
    return f"{kind} {shape}", lambda: (makers.get(kind, lambda _: nn.LogSoftmax(-1))(width), (R(shape),))


def any_shape(r: random.Random) -> tuple[int, ...]:
    middle, last = spread(r, 2, 4096), r.choice([spread(r, 2, 8192), r.choice(WIDTHS[:-1])])
    return batch_for(r, middle * last, 2**16), middle, last


def reduction(r: random.Random) -> Draw:
    shape, axis = any_shape(r), r.choice([0, 1, 2, 2])
    name, function = r.choice(
        [
            ("sum", lambda x: x.sum(axis)),
            ("amax", lambda x: x.amax(axis)),
            ("variance", lambda x: x.var((0, 1))),
            ("norm", lambda x: x.float().norm().view(1)),
            ("cumsum", lambda x: x.float().cumsum(axis)),
            ("topk", lambda x: x.topk(min(8, shape[2])).values),
            ("sort", lambda x: x.sort().values),
        ]
    )
    return f"{name} {shape} axis {axis}", of(function, shape)


def movement(r: random.Random) -> Draw:
    shape, order = any_shape(r), r.choice([(0, 2, 1), (1, 0, 2), (2, 1, 0), (2, 0, 1)])

    def scrambled(x, axis):
        return torch.arange(shape[axis], device=x.device) * 7919 % shape[axis]

    name, function = r.choice(
        [
            (f"permute {order}", lambda x: x.permute(order).clone(memory_format=torch.contiguous_format)),
            ("add transposed", lambda x: x + x.view(shape[0], shape[2], shape[1]).mT),
            ("cat", lambda x: torch.cat([x, x.sin()], -1)),
            ("pad", lambda x: F.pad(x, (1, 1), "reflect")),
            ("roll", lambda x: x.roll((3, 3), (1, 2))),
            ("index rows", lambda x: x[:, scrambled(x, 1)]),
            ("index_add", lambda x: torch.zeros_like(x).index_add(1, scrambled(x, 1) // 2, x)),
        ]
    )
    return f"{name} {shape}", of(function, shape)


def resampling(r: random.Random) -> Draw:
    c = r.choice(CHANNELS)
    kind, make = r.choice(
        [
            ("max_pool", lambda: nn.MaxPool2d(3, 2, 1)),
            ("avg_pool", lambda: nn.AvgPool2d(3, 1, 1)),
            ("global_pool", lambda: nn.AdaptiveAvgPool2d(1)),
            ("nearest", lambda: nn.Upsample(scale_factor=2)),
            ("bilinear", lambda: nn.Upsample(scale_factor=2, mode="bilinear")),
            ("pixel_shuffle", lambda: nn.PixelShuffle(2)),
        ]
    )
    name, build = on_images(r, make, c, 2 * c)
    return f"{kind} {name}", build


FAMILIES = (
    [linear] * 4 + [attention, conv, norm] * 2 + [matmul, grouped_conv, other_conv, reduction, movement, resampling]
)
DTYPES = [torch.float16] * 3 + [torch.bfloat16] * 3 + [torch.float32]


def draw(seed: int, index: int) -> tuple[str, str, Callable[[], Case], torch.dtype]:
    r, family = random.Random(f"{seed} {index}"), FAMILIES[index % len(FAMILIES)]
    return family.__name__, *family(r), r.choice(DTYPES)


def case_of(build: Callable[[], Case], dtype: torch.dtype) -> Case:
    torch.manual_seed(0)
    with torch.device("cuda"):
        module, inputs = build()
    return module.eval().requires_grad_(False).to(dtype), tuple(x.to(dtype) for x in inputs)


def speed(results: dict[str, dict]) -> float:
    """The fastest peer's time over the engine's: 0 if that failed or is wrong, and at most 1 if it falls back."""
    ours = results.get("engine")
    if ours is None or not ours["error"] <= max(2 * results["eager"]["error"], 2e-6):
        return 0.0
    ratio = min(result["us"] for name, result in results.items() if name != "engine") / ours["us"]
    return min(ratio, 1.0) if ours["fallbacks"] else ratio


def summarise(path: Path) -> None:
    groups = defaultdict(list)
    for row in map(json.loads, path.open()):
        for group in ("all", row["dtype"], row["family"]):
            groups[group].append(row["results"])
    for group, rows in groups.items():
        ratios = [ratio for ratio in map(speed, rows) if ratio]
        falling = sum(bool(row.get("engine", {}).get("fallbacks")) for row in rows)
        print(
            f"{group:13} {len(rows):3} draws  geomean {statistics.geometric_mean(ratios or [math.nan]):.2f}x"
            f"  worst {min(ratios, default=0):.2f}x  under 0.9x: {sum(ratio < 0.9 for ratio in ratios):3}"
            f"  fall back: {falling}  failed or wrong: {len(rows) - len(ratios)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=240)
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("I", "N"))
    parser.add_argument("--family", nargs="*", help=", ".join(sorted({family.__name__ for family in FAMILIES})))
    parser.add_argument("--with", dest="contenders", default="eager,inductor,engine")
    parser.add_argument("--json", type=Path, help="append one line per draw to this file")
    parser.add_argument("--summary", type=Path)
    args = parser.parse_args()
    if args.summary:
        return summarise(args.summary)
    draws = [draw(args.seed, index) for index in range(args.count)]
    draws = [one for one in draws if not args.family or one[0] in args.family][args.part[0] :: args.part[1]]
    torch.backends.cudnn.benchmark = True  # TF32 stays at PyTorch's defaults: on for convolutions, off for products.
    with open(yardstick.LOCK, "w") as lock, torch.no_grad():
        fcntl.flock(lock, fcntl.LOCK_SH)
        contenders = args.contenders.split(",")
        prepared = [yardstick.prepare(name, case_of(*how), contenders) for _, name, *how in draws]
        fcntl.flock(lock, fcntl.LOCK_EX)
        for (family, name, _, dtype), (entries, reference, _inputs) in zip(draws, prepared, strict=True):
            results = yardstick.measure(entries, reference)
            row = {"family": family, "name": name, "dtype": str(dtype).removeprefix("torch."), "results": results}
            print(f"{speed(results):.2f}x {family} {name} {row['dtype']}", flush=True)
            if args.json:
                with args.json.open("a") as out:
                    print(json.dumps(row), file=out)


if __name__ == "__main__":
    main()
