"""A symbolic size does what its int would, and a trace has no guard that the code did not ask for."""

import collections
import contextlib
import copy
import dataclasses
import decimal
import fractions
import functools
import importlib
import json
import logging
import math
import numbers
import operator
import pickle
import random
import statistics
import struct
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.graph.frontend.replaying import Replayer, assert_identical, symbols_for, traced
from tests.graph.helpers import Function
from tilewright.graph.frontend import capture

SHAPES = [(6, 9), (7, 12), (10, 16), (5, 6), (6, 11), (13, 13)]


def swallowing(function, n):
    try:
        return function(n)
    except Exception:
        return "failed"


def suppressing(n):
    with contextlib.suppress(TypeError):
        return str(decimal.Decimal(n))


def matching(n):
    match n:
        case bool() | float():
            return "other"
        case int():
            return "int"


@functools.singledispatch
def dispatched(n):
    return "other"


@dispatched.register
def _(n: int):
    return "int"


dispatched(0)  # The first call has a side effect, on its own table.


@functools.cache
def table(n):
    return torch.arange(n) * 2


@dataclasses.dataclass
class Grid:
    rows: int
    shape: torch.Size


def writes_through_views(x, n, m):
    y = x.clone()
    y[:, 1:] += y[:, :-1].clone()
    y.t()[0].zero_()
    y[n // 2 :].mul_(m)
    return y


def pads_a_buffer(x, n, m):
    y = x.new_zeros(n + 2, m * 2)
    y[1:-1, :m] = x
    return y


def writes_its_input(x, n, m):
    x[:, 0] = x[:, -1]
    return x.sum(0)


def writes_to_out(x, n, m):
    first, second = x.new_empty(0), x.new_empty(0)
    torch.add(x, 1, out=first), torch.add(x, 1, out=second)
    return first * second.unsqueeze_(0)


# One trace serves every shape.
FREE = {
    "arithmetic": lambda x, n, m: (n + m, 3 - n, n * m, m // 2, n % 3, -n, +n, abs(2 - n), ~n, n**2, divmod(m, n)),
    "bits": lambda x, n, m: (n << 2, m >> 1, n & 3, n + True),
    "instances": lambda x, n, m: [isinstance(k, t) for k in (n, n / 2) for t in (int, float, bool, numbers.Integral)],
    "classes": lambda x, n, m: (type(n) in (int, str), {int: 1}.get(type(n)), type(n).__name__),
    "dispatch": lambda x, n, m: (matching(n), dispatched(n)),
    "comparisons": lambda x, n, m: (n > 0, (m < 1) is False, n == "6", n != None, (n > 1) + (m > 1)),  # noqa: E711
    "rounding": lambda x, n, m: (math.ceil(m / 4), math.floor(n * 1.5), math.trunc(m / n), round(n / 2), round(m)),
    "PyTorch's own": lambda x, n, m: (torch.sym_max(n, m), torch.sym_int(n / 2), torch.sym_sum([n, m, 1])),
    "ratios": lambda x, n, m: (x * (n / m), x.double() + m * 0.5, torch.arange(m) / (n / 3), x.sum() - 1 / n),
    "shapes": lambda x, n, m: (x.shape, x.size()[1:], x.numel(), math.prod(x.shape), sum(x.shape)),
    "objects": lambda x, n, m: (copy.deepcopy([n, x.shape]), dataclasses.astuple(Grid(n, x.shape)), slice(n)),
    "scalars": lambda x, n, m: (x * n, m - x, x / m, torch.full((n, 2), m), torch.arange(m) < n, x.clamp(max=n)),
    "tensor": lambda x, n, m: (torch.tensor(n), torch.tensor([n, m, 3], dtype=torch.float32), x.new_tensor([m])),
    "slices": lambda x, n, m: (
        x[: n // 2],
        x[n - 1],
        x[None, ..., m - 2],
        x[1 - n, m // 2, None],
        x[..., -2:],
        x[1:, ::2],
        x.narrow(1, 1, m - 2),
    ),
    "views": lambda x, n, m: (
        x.t().reshape(-1),
        x.view(m, n),
        x.view(n, 1, m).expand(n, m, m),
        x.flatten().unflatten(0, (m, n)),
    ),
    "interpolation": lambda x, n, m: [F.interpolate(x[None, None], scale_factor=s) for s in (2, 1.5, 0.5)],
    "pooling": lambda x, n, m: (
        F.avg_pool2d(x[None], 2),
        F.max_pool1d(x, 2, 3, 1, ceil_mode=True, return_indices=True),
    ),
    "padding": lambda x, n, m: (F.pad(x, (0, (m + 1) // 2, 1, 0)), F.pad(x[None], (1, 2), "reflect")),
    "joins": lambda x, n, m: (torch.cat([x, x[:, 1:]], 1), torch.stack([x, x]), x.repeat(2, n), x.roll(n, 1)),
    "reductions": lambda x, n, m: (x.mean(), x.var(0), x.softmax(1), x.argmax(1), x.cumsum(0), x.topk(2).values),
    "masks": lambda x, n, m: (torch.ones(m, m).tril(), torch.eye(n), x.masked_fill(x > 0, 0), x @ x.t()),
    **{each.__name__: each for each in (writes_through_views, pads_a_buffer, writes_its_input, writes_to_out)},
}
# These guard, pin, or are traced with ints.
BOUND = {
    "branch": lambda x, n, m: x + 1 if n % 2 else x * 2 if n < m else x,
    "exact class": lambda x, n, m: type(n) is int,
    "same class": lambda x, n, m: type(n) is type(x.dim()),
    "subclass": lambda x, n, m: issubclass(type(n), int),
    "SymInt": lambda x, n, m: isinstance(n, torch.SymInt),
    "conversions": lambda x, n, m: (int(n * 2.0), float(m), bool(n - 6), complex(n), operator.index(m), type(n)("3")),
    "hashes": lambda x, n, m: ({6: "a", 7: "b"}.get(n), m in {9, 12}, {n: 1}, hash(x.shape), collections.Counter([m])),
    "memoised": lambda x, n, m: table(m) + x,
    "text": lambda x, n, m: (str(n), f"{m:03d} {n / 2:.2f} {x.shape}", "%d" % n, repr([n]), hex(m)),  # noqa: UP031
    "sequences": lambda x, n, m: ([x[k] for k in range(n)], [0] * n, "abcdefghijklmn"[n], list(x), sorted([m, n, 7])),
    "NumPy": lambda x, n, m: (np.prod(x.shape), np.sqrt(n), np.ones(2, np.float32) * n, np.array([n, m]), np.arange(m)),
    "NumPy scalars": lambda x, n, m: (n * np.float32(2), np.int8(2) + m, np.zeros((n, 1)).shape, np.isscalar(n)),
    "math": lambda x, n, m: (x / math.sqrt(m), math.gcd(n, m), math.log2(n), math.comb(m, 2), math.isclose(n, 6)),
    "floats": lambda x, n, m: (n * 0.1, math.floor(n * 0.7), m / n, n**-0.5, 2**n, n // 2.5, m % 1.5, (n / 2) * -0.0),
    "float branches": lambda x, n, m: (m / n > 1.5, m / n * 3 >= 4.5, n / 2 == 3, (m / 3).is_integer(), n / 3 + 1),
    "methods": lambda x, n, m: (n.bit_length(), m.to_bytes(2), n.real, m.denominator, round(m, -1), pow(n, 2, 5)),
    "more bits": lambda x, n, m: (n | 8, n ^ m, n & m, 1 << n, n * 2**70, n < 2**70),
    "Size": lambda x, n, m: (x.shape.numel(), x.shape.count(6), x.shape == (6, 9), torch.Size([n]) * 2),
    "other numbers": lambda x, n, m: (fractions.Fraction(n, m), n * 1j, n + fractions.Fraction(1, 2)),
    "statistics": lambda x, n, m: statistics.mean([n, m]),
    "bytes": lambda x, n, m: (pickle.loads(pickle.dumps(n)), struct.pack("i", m)),
    "JSON": lambda x, n, m: json.dumps([n]),
    "swallowed": lambda x, n, m: swallowing(json.dumps, n),
    "suppressed": lambda x, n, m: suppressing(n),
    "by zero": lambda x, n, m: swallowing(lambda k: (m // k, m / k), n - 6),
    "extremes": lambda x, n, m: (max(n, m), max(n, 6.5), min([], default=n), max([n, m], key=operator.neg)),
    "closure": lambda x, n, m: functools.partial(operator.add, n)(m),
    "value": lambda x, n, m: torch.arange(m).sum().item(),
    "padded views": lambda x, n, m: (x[:, 1:].reshape(n, 1, -1), x[1:].reshape(m, -1), x.t().reshape(n, m)),
    "splits": lambda x, n, m: (x.chunk(2, 1), x.split(4, 0), x.unfold(1, 3, 2), x.diagonal()),
    "strides": lambda x, n, m: (x.stride(), x[:, :9].is_contiguous()),
    "cond": lambda x, n, m: torch.ops.higher_order.cond(x.sum() > 0, lambda y: y * n, lambda y: y + m, (x,)),
}


def in_a_module_of_its_own(source):
    """A builtin has a stand-in only where no code could tell, and some of this module's could."""
    exec(source, namespace := {"__name__": "model", "math": math})
    return namespace["f"]


FREE["conversions"] = in_a_module_of_its_own(
    "def f(x, n, m): return int(n), int(m * 1.5), math.ceil(float(n) / 4), int('7'), isinstance(m, int | str)"
)
FREE["len"] = in_a_module_of_its_own("def f(x, n, m): return x.view(len(x), -1) * len(x.t()), len(x.shape)")
FREE["extremes"] = in_a_module_of_its_own(
    "def f(x, n, m): return min(n, m), max(n, 8), max(x.shape), min(k + 1 for k in x.shape)"
)
FREE["two roundings"] = in_a_module_of_its_own("def f(x, n, m): return n * max(n / 3, m / n) > 2**31")
BOUND["builtins as values"] = in_a_module_of_its_own(
    "def f(x, n, m): return int(n), max(n, m), g()\ndef g(known=(int, max)): return (int, max) == known"
)


def run_at_every_shape(function, shapes=SHAPES):
    replayer, generator = Replayer(lambda x: function(x, *x.shape)), torch.Generator().manual_seed(0)
    for shape in shapes:
        x = torch.randn(shape, generator=generator)
        got, want = replayer(ours := x.clone()), function(x, *shape)
        assert_identical((got, ours), (want, x))
    return replayer.captures


@pytest.mark.parametrize("name", FREE)
def test_one_trace_serves_every_shape(name):
    assert len(run_at_every_shape(FREE[name])) == 1


@pytest.mark.parametrize("name", FREE)
def test_the_smallest_shapes_get_traces_of_their_own(name):
    shapes = [(9, 9), (2, 9), (3, 3), (2, 4), (9, 3)]
    assert len(run_at_every_shape(FREE[name], shapes)) <= len(shapes)


@pytest.mark.parametrize("name", BOUND)
def test_a_size_does_what_its_int_would(name):
    run_at_every_shape(BOUND[name])


def test_random_arithmetic_gives_pythons_own_answers():
    binary = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "eq", "ge")]
    unary = [math.floor, math.ceil, math.trunc, round, abs, operator.neg]
    constants = [0, 1, 2, 3, -2, 7, 0.5, 1.5, -0.25, 0.1, 3.0, 0.0]

    def drawn(r, depth):
        if depth == 0:
            number = r.choice(constants)
            return operator.itemgetter(r.randrange(2)) if r.random() < 0.6 else lambda _: number
        function = r.choice([*binary, *binary, *unary, lambda a, b: max(a, b), lambda a, b: min(a, b)])
        parts = [drawn(r, r.randrange(depth)) for _ in range(1 if function in unary else 2)]
        return lambda sizes: function(*[part(sizes) for part in parts])

    r = random.Random(0)
    for _ in range(60):
        formula = drawn(r, 4)
        shapes = [(r.randint(2, 24), r.randint(2, 24)) for _ in range(6)]
        run_at_every_shape(lambda x, n, m, formula=formula: swallowing(formula, (n, m)), shapes)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.shape, self.cache = 6, torch.Size((6, 9)), {}

    def forward(self, x):
        self.rows, self.shape, self.cache["last"] = x.shape[0], x.shape, (x.shape[1], x * 2)
        return x + 1


def test_sizes_that_are_stored_become_ints_and_nothing_of_the_trace_is_left():
    module, before = Remembers(), dict(globals())
    replayer = Replayer(module)
    for shape in SHAPES:
        replayer(x := torch.randn(shape))
        assert_identical([module.rows, *module.shape, module.cache], [shape[0], *shape, {"last": (shape[1], x * 2)}])
    assert all(each.trace.env for each in replayer.captures)
    assert globals().keys() == before.keys() and sys.gettrace() is None


def test_a_cache_of_functools_keeps_no_size():
    kept = functools.cache(lambda n: 1)
    assert traced(Function(lambda x: x * kept(x.size(0))), (torch.randn(3, 4),)).trace.env
    assert kept.cache_info().currsize == 0


def test_a_logged_size_is_that_of_each_call(caplog):
    replayer = Replayer(lambda x: logging.getLogger("model").warning("%s rows", len(x)) or x + 1)
    replayer(torch.randn(3, 2)), replayer(torch.randn(4, 2))
    assert [each.contract.logged[0][2] for each in replayer.captures] == ["3 rows", "4 rows"]


def test_an_input_with_gaps_is_traced_as_a_dense_one_unless_its_strides_matter():
    x = torch.randn(8, 12).t()[:9:2]
    assert traced(Function(lambda x: x + 1), (x,)).trace.env is not None
    replayer = Replayer(lambda x: (x.stride(), x[1:]))
    assert_identical(replayer(x), (x.stride(), x[1:]))
    assert replayer.captures[0].trace.env is None


def test_a_refusal_takes_one_trace_and_an_error_is_that_of_plain_sizes(monkeypatch):
    runs, run = [], capture._Tracer._run
    monkeypatch.setattr(capture._Tracer, "_run", lambda self: runs.append(self) or run(self))
    with pytest.raises(capture.Refusal, match="depends on a tensor's values"):
        traced(Function(lambda x: x if x.sum() > 0 else -x), (torch.randn(3, 4),))
    assert len(runs) == 1
    with pytest.raises(capture.Refusal, match=r"\[5, -1\]' is invalid for input of size 12"):
        traced(Function(lambda x: x.view(5, -1)), (torch.randn(3, 4),))


def image(r, channels, low, high):
    x = torch.empty(r.randint(2, 16), r.randint(low, high), r.randint(low, high), channels, device="meta")
    return x.permute(0, 3, 1, 2)


def tokens(r):
    ids = torch.empty(r.randint(2, 64), r.choice([r.randint(8, 512), 512, 64, 32]), device="meta", dtype=torch.int64)
    return ids, torch.empty_like(ids)


def latents(r):
    x = image(r, 4, 40, 104)
    return x, torch.empty(1, device="meta"), torch.empty(len(x), 77, 32, device="meta")


def unet():
    diffusers = pytest.importorskip("diffusers")
    return diffusers.UNet2DConditionModel(block_out_channels=(32,) * 4, cross_attention_dim=32, layers_per_block=1)


SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
MODELS = {
    "BERT": (lambda: transformers.BertModel(transformers.BertConfig(**SMALL)), tokens, 1),
    "Llama": (lambda: transformers.LlamaModel(transformers.LlamaConfig(**SMALL, num_key_value_heads=2)), tokens, 1),
    "ResNet": (
        lambda: transformers.ResNetModel(transformers.ResNetConfig(depths=[1] * 4, hidden_sizes=[16] * 4)),
        lambda r: (image(r, 3, 160, 640),),
        1,
    ),
    "UNet": (unet, latents, 3),  # It asks whether the height is a multiple of 8, and then whether the width is.
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_only_the_regions_that_its_own_code_makes(name):
    build, draw, count = MODELS[name]
    module, r, captures = build().eval(), random.Random(0), []
    for args in (draw(r) for _ in range(300)):
        if all(symbols_for(each, args) is None for each in captures):
            captures.append(traced(module, [torch.empty_like(each, device="cpu") for each in args]))
            assert len(captures) <= count


KERNELS = """
import tilewright as tw
import tilewright.language as T

@tw.jit
def shift(width):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(x: T.Tensor((rows, max(width, 1)), "float32"), amount: T.int32):
        with T.Kernel(rows, threads=32) as row:
            for column in T.Parallel(width):
                x[row, column] = x[row, column] + amount

    return main

def model(x):
    shift(x.shape[1])(y := x * 2, max(len(x), 6))
    return y[1:]
"""


def test_a_kernel_that_is_built_inside_a_trace_keeps_its_dynamic_sizes(tmp_path, monkeypatch):
    (tmp_path / "shifting.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    replayer = Replayer(importlib.import_module("shifting").model)
    for x in (torch.randn(rows, 8) for rows in (5, 7, 9)):
        assert_identical(replayer(x), x[1:] * 2 + max(len(x), 6))
    assert len(replayer.captures) == 1
