"""A seeded generator of small graphs, heavy on views around GEMMs, reductions and attention.

python -m tests.graph.random_graphs 0:500 --target sim
python -m tests.graph.random_graphs 0:500 --projections
"""

import argparse
import math
import random
import traceback
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.graph.helpers import reference

SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 40, 64)
LARGEST = 40_000
UNARY = ("relu", "tanh", "sigmoid", "sin", "neg", "abs")


class RandomGraph(nn.Module):
    """Each step is a line of Python, so a failing graph can be read and replayed."""

    def __init__(self, seed):
        super().__init__()
        self.random, self.lines, self.inputs = random.Random(seed), [], []
        torch.manual_seed(seed)
        self.weights = nn.ParameterList()
        self.dtype = self.random.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
        self.shapes = {}
        self.new_input(self.first_shape())
        steps, wanted = self.steps(), self.random.randint(3, 12)
        while len(self.lines) < wanted:
            names = list(self.shapes)
            name = names[-1] if self.random.random() < 0.7 else self.random.choice(names)
            self.add(self.random.choice(steps)(name, list(self.shapes[name])))
        made = [name for name in self.shapes if name.startswith("v")]
        self.results = list(dict.fromkeys([made[-1], *self.random.sample(made, self.random.randint(0, 2))]))

    def first_shape(self):
        return [self.random.choice(SIZES) for _ in range(self.random.randint(2, 4))]

    def steps(self):
        steps = [self.view] * 5 + [self.elementwise] * 4 + [self.gemm] * 3 + [self.reduction] * 3
        return steps + [self.movement] * 2 + [self.image, self.attention, self.update]

    def __str__(self):
        given = [f"# x{k}: {tuple(x.shape)}, strides {x.stride()}" for k, x in enumerate(self.inputs)]
        given += [f"# w[{k}]: {tuple(w.shape)}" for k, w in enumerate(self.weights)]
        return "\n".join([f"# {self.dtype}", *given, *self.lines, f"return {', '.join(self.results)}"])

    def forward(self, *inputs):
        scope = self.evaluate(self.lines, inputs)
        return tuple(scope[name] for name in self.results)

    def evaluate(self, lines, inputs):
        scope = {"torch": torch, "F": F, "w": self.weights, **{f"x{k}": x for k, x in enumerate(inputs)}}
        exec("\n".join(lines), scope)
        return scope

    def add(self, expression):
        if expression is None:
            return
        name = f"v{len(self.lines)}"
        line = f"{name} = {expression}".replace("$", name)
        with torch.no_grad():
            value = self.evaluate([*self.lines, line], self.inputs)[name]
        if 0 < value.numel() <= LARGEST and 1 <= value.dim() <= 5:
            self.lines.append(line)
            self.shapes[name] = value.shape

    def new_input(self, shape):
        while math.prod(shape) > LARGEST:
            shape[shape.index(max(shape))] //= 2
        order = self.random.sample(range(len(shape)), len(shape)) if self.random.random() < 0.3 else range(len(shape))
        self.inputs.append(torch.empty_permuted(shape, list(order)).normal_())
        name = f"x{len(self.inputs) - 1}"
        self.shapes = {name: tuple(shape), **self.shapes}
        return name

    def weight(self, *shape, depth=1):
        self.weights.append(torch.randn(shape) / depth**0.5)
        return f"w[{len(self.weights) - 1}]"

    def like(self, shape):
        """A tensor that broadcasts to `shape`: an earlier one if there is one, else a new one."""
        earlier = [name for name, each in self.shapes.items() if list(each) == shape]
        if earlier and self.random.random() < 0.6:
            return self.random.choice(earlier)
        shape = [size if self.random.random() < 0.7 else 1 for size in shape]
        return (
            self.weight(*shape) if self.random.random() < 0.5 or math.prod(shape) > LARGEST else self.new_input(shape)
        )

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def divisor(self, size):
        return self.random.choice([k for k in range(1, size + 1) if size % k == 0])

    def view(self, x, shape):
        axis, pick = self.axis(shape), self.random
        start, first = pick.randrange(shape[axis]), self.divisor(math.prod(shape))
        return pick.choice(
            [
                f"{x}.permute({pick.sample(range(len(shape)), len(shape))})",
                f"{x}.transpose({axis}, {self.axis(shape)})",
                f"{x}.unflatten({axis}, ({self.divisor(shape[axis])}, -1))",
                f"{x}.flatten({axis}, {min(axis + 1, len(shape) - 1)})",
                f"{x}.reshape({first}, {self.divisor(math.prod(shape) // first)}, -1)",
                f"{x}[{':, ' * axis}{start}::{pick.choice([1, 1, 2])}]",
                f"{x}.select({axis}, {start})",
                f"{x}.unsqueeze({axis}).expand({[*shape[:axis], 3, *shape[axis:]]})",
                f"{x}.contiguous()",
            ]
        )

    def elementwise(self, x, shape):
        pick, axis = self.random, self.axis(shape)
        halves = f"{x}.chunk(2, {axis})"
        return pick.choice(
            [
                lambda: f"{x}.{pick.choice(UNARY)}()",
                lambda: f"F.{pick.choice(['gelu', 'silu'])}({x})",
                lambda: f"{x} * {pick.choice([0.5, -1.25])} + {pick.choice([0, 1])}",
                lambda: f"{x} {pick.choice('+-*')} {self.like(shape)}",
                lambda: f"torch.maximum({x}, {self.like(shape)})",
                lambda: f"torch.where(torch.arange({shape[-1]}, device={x}.device) % 3 > 0, {x}, {self.like(shape)})",
                lambda: f"{halves}[0] * {halves}[1].sigmoid()" if shape[axis] % 2 == 0 else None,
                lambda: f"{x} + {x}.mT" if len(shape) > 1 and shape[-1] == shape[-2] else None,
            ]
        )()

    def gemm(self, x, shape):
        pick, depth, width = self.random, shape[-1], self.random.choice(SIZES)
        return pick.choice(
            [
                lambda: f"F.linear({x}, {self.weight(width, depth, depth=depth)}, {self.weight(width)})",
                lambda: f"{x} @ {self.weight(*shape[:-2], depth, width, depth=depth)}",
                lambda: f"{x} @ {x}.mT / {depth}" if len(shape) > 1 else None,
                lambda: " * ".join(f"({x} @ {self.weight(depth, width, depth=depth)}).tanh()" for _ in range(2)),
                lambda: f"({x} * 0.5) @ ({self.weight(depth, width, depth=depth)} * {self.weight(width)})",
            ]
        )()

    def reduction(self, x, shape):
        pick, axis = self.random, self.axis(shape)
        axes, keep = sorted({axis, self.axis(shape)}), pick.random() < 0.5
        return pick.choice(
            [
                lambda: f"{x}.{pick.choice(['mean', 'amax', 'amin'])}({axes}, {keep})",
                lambda: f"{x} - {x}.mean({axes}, True)",
                lambda: f"{x}.{pick.choice(['softmax', 'log_softmax'])}({axis})",
                lambda: f"F.layer_norm({x}, {shape[-1:]}, {self.weight(shape[-1])}, {self.weight(shape[-1])}, 0.1)",
                lambda: f"{x} * ({x}.pow(2).mean({axis}, True) + 0.1).rsqrt()",
                lambda: (
                    f"F.group_norm({x}, {self.divisor(shape[1])}, eps=0.1)" if min(shape) > 1 < len(shape) else None
                ),
                lambda: f"{x}.cumsum({axis}) / {shape[axis] ** 0.5}",
            ]
        )()

    def movement(self, x, shape):
        pick, axis = self.random, self.axis(shape)
        indices = [pick.randrange(shape[axis]) for _ in range(pick.randint(2, 6))]
        return pick.choice(
            [
                lambda: f"torch.cat([{x}, {self.like(shape)}.expand({shape}), {x} * 2], {axis})",
                lambda: f"F.pad({x}, ({pick.randint(0, 3)}, {pick.randint(0, 3)}), value=0.5)",
                lambda: f"{x}.flip({axis})",
                lambda: f"{x}.roll(1, {axis})",
                lambda: f"{x}.repeat_interleave(2, {axis})",
                lambda: f"{x}.index_select({axis}, torch.tensor({indices}, device={x}.device))",
            ]
        )()

    def image(self, x, shape):
        if len(shape) != 4:
            return None
        pick, groups = self.random, self.divisor(shape[1]) if self.random.random() < 0.4 else 1
        size, inputs = (pick.randint(1, 3), pick.randint(1, 3)), shape[1] // groups
        options = f"{pick.randint(1, 2)}, {(size[0] // 2, size[1] // 2)}, 1, {groups}"
        taps = groups * pick.choice([1, 3, 8]), inputs, *size
        return pick.choice(
            [
                lambda: f"F.conv2d({x}, {self.weight(*taps, depth=inputs * math.prod(size))}, None, {options})",
                lambda: f"F.conv2d({x}, {self.weight(*taps, depth=inputs * math.prod(size))}, None, {options}).relu()",
                lambda: f"F.{pick.choice(['max', 'avg'])}_pool2d({x}, 3, 2, 1)",
                lambda: f"F.interpolate({x}, scale_factor=2.0, mode={pick.choice(['nearest', 'bilinear'])!r})",
            ]
        )()

    def attention(self, x, shape):
        if len(shape) < 3 or math.prod(shape[:-1]) * shape[-2] > 10 * LARGEST:
            return None
        key, value = (f"{self.like(shape)}.expand({shape})" for _ in range(2))
        band = f"torch.ones({shape[-2]}, {shape[-2]}, dtype=torch.bool, device={x}.device).tril(1)"
        return self.random.choice(
            [
                f"F.scaled_dot_product_attention({x}, {key}, {value}, is_causal={self.random.random() < 0.5})",
                f"F.scaled_dot_product_attention({x}, {key}, {value}, {band}.flip(0))",
                f"({x} @ {key}.mT * 0.2).masked_fill(~{band}, -torch.inf).softmax(-1) @ {value}",
            ]
        )

    def update(self, x, shape):
        axis = self.axis(shape)
        part = f"$[{':, ' * axis}{self.random.randrange(shape[axis])}:]"
        return self.random.choice([f"{x}.clone(); $ += {self.like(shape)}", f"{x} * 1.5; {part} *= -2"])


class RandomProjections(RandomGraph):
    """Like a decoder's layers: sibling GEMMs and GEMVs, readers that pair their columns, and scatters."""

    def first_shape(self):
        return [self.random.choice([1, 1, 3, 20, 70]), 256]

    def steps(self):
        return [self.linear] * 5 + [self.paired] * 4 + [self.scatter] * 3 + [self.elementwise, self.reduction]

    def linear(self, x, shape):
        pick = self.random
        x = pick.choice([name for name, each in self.shapes.items() if each[-1] == 256 and name[0] == "v"] + ["x0"])
        n = pick.choice([32, 64, 96, 256])
        return f"F.linear({x}, {self.weight(n, 256, depth=256)}, {self.weight(n) if pick.random() < 0.4 else None})"

    def paired(self, x, shape):
        pick, n = self.random, shape[-1]
        if n % 32:
            return None
        width = pick.choice([16, 32])
        heads, half = f"{x}.unflatten(-1, (-1, {width}))", width // 2
        turned = f"torch.cat([-{heads}[..., {half}:], {heads}[..., :{half}]], -1)"
        return pick.choice(
            [
                lambda: (
                    f"({heads} * {self.weight(*shape[:-1], 1, width)} + {turned} * {self.weight(width)}).flatten(-2)"
                ),
                lambda: f"{heads}[..., :{half}] * {heads}[..., {half}:].sigmoid()",
                lambda: f"{x}[..., {pick.randrange(0, n - 16, 4)}:][..., :16].tanh()",
                lambda: f"sum(each.sin() for each in {x}.chunk({pick.choice([2, 4])}, -1))",
                lambda: f"{x} * {self.like(shape)}",
            ]
        )()

    def scatter(self, x, shape):
        pick, axis = self.random, self.axis(shape)
        larger = [size + 3 * (k == axis) for k, size in enumerate(shape)]
        earlier = [name for name, each in self.shapes.items() if list(each) in (shape, larger)]
        base = pick.choice(earlier) if pick.random() < 0.5 else self.weight(*larger)
        slots = pick.sample(range(self.shapes.get(base, larger)[axis]), shape[axis])
        return f"{base}.index_copy({axis}, torch.tensor({slots}, device={x}.device), {x})"


def check_results(found, eager, wanted, dtype):
    """A result errs by at most twice eager's error, or by a few roundings."""
    for got, same, want in zip(found, eager, wanted, strict=True):
        assert (got.shape, got.dtype) == (same.shape, same.dtype)
        assert torch.equal(got.cpu().isnan(), want.isnan())
        got, same, want = (each.cpu().nan_to_num() for each in (got, same, want))
        if want.numel():
            rounding = max(4 * torch.finfo(dtype).eps, 2e-5) * max(want.abs().max(), 0.1)
            assert (got - want).abs().max() <= max(2 * (same - want).abs().max(), rounding)


def check_graph(seed, target, device="cpu", kind=RandomGraph):
    """Odd seeds leave it to the engine to find which sizes can vary."""
    graph = kind(seed).to(kind(seed).dtype).eval()
    inputs = [x.to(graph.dtype) for x in graph.inputs]
    wanted = reference(graph, inputs)
    with torch.no_grad():
        eager = graph(*inputs)
    inputs = tuple(x.to(device) for x in inputs)
    try:
        shapes = ([[Dim.AUTO] * x.dim() for x in inputs],) if seed % 2 else None
        engine = tw.compile_model(graph.to(device), inputs, target=target, dynamic_shapes=shapes)
        assert not engine.report().fallbacks
        check_results(engine(*inputs), eager, wanted, graph.dtype)
    except Exception as error:
        error.add_note(f"seed {seed} on {target}:\n{graph}")
        raise


def main(description, checks):
    """`checks` has a function of a seed, a target and a device for each option. The first is the default."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("seeds", help="start:stop")
    parser.add_argument("--target", default="cpu")
    for name in list(checks)[1:]:
        parser.add_argument(f"--{name}", dest="kind", action="store_const", const=name)
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    seeds, failed = range(*map(int, options.seeds.split(":"))), []
    for seed in seeds:
        try:
            device = "cuda" if options.target.startswith("cuda") else "cpu"
            checks[options.kind or next(iter(checks))](seed, options.target, device)
        except Exception:
            failed.append(seed)
            print(traceback.format_exc(-3), flush=True)
    print(f"{len(seeds) - len(failed)} of {len(seeds)} graphs are right; failed: {failed}")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main(__doc__, {"plain": check_graph, "projections": partial(check_graph, kind=RandomProjections)})
