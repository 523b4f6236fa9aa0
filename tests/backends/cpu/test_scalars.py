"""Conversions and scalar functions, against torch."""

import math

import pytest
import torch

from tests.backends.cpu.programs import Bench
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import binary, call, cast
from tilewright.ir.functions import FUNCTIONS
from tilewright.ir.loops import over
from tilewright.ir.stmt import Store

NARROW = list(map(DType, ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")))
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-40, 1e-20, 88.5, -100.0, 1e30, -1e30, math.inf, -math.inf, math.nan]


def mapped(bench, function, *inputs, stride=1):
    """Adds a kernel that applies `function` to each element, and returns the tensor that it will fill."""
    buffers, count = [bench.tensor(each) for each in inputs], len(inputs[0])
    dtype = function(*(buffer[0] for buffer in buffers)).dtype
    result = torch.empty(count, stride, dtype=dtype.as_torch())[:, 0]
    out = bench.tensor(result)
    bench.add([over([count], lambda i: (Store(out, i, function(*(buffer[i] for buffer in buffers))),))])
    return result


def every_value(dtype):
    codes = torch.arange(1 << dtype.bits).to(torch.int16 if dtype.bits == 16 else torch.int8)
    return codes.view(dtype.as_torch())


def assert_same_floats(actual, expected):
    actual, expected = actual.float(), expected.float()
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(actual[~actual.isnan()].view(torch.int32), expected[~actual.isnan()].view(torch.int32))


@pytest.mark.parametrize("dtype", NARROW)
def test_conversions_match_torch_at_every_value_and_every_tie(dtype):
    values = every_value(dtype)
    ordered = values.double()[values.float().isfinite()].sort().values
    beyond = ordered[-1:] + (ordered[-1] - ordered[-2]) / 2
    ties = torch.cat([(ordered[1:] + ordered[:-1]) / 2, beyond, -beyond]).float()
    around = [ties.nextafter(torch.tensor(limit)) for limit in (-math.inf, math.inf)]
    anything = torch.randint(-(2**31), 2**31, (100_000,), dtype=torch.int32).view(torch.float32)
    odd_nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    floats = torch.cat([values.float(), ties, *around, anything, odd_nans, torch.tensor(SPECIAL)])
    largest = torch.finfo(dtype.as_torch()).max if dtype.bits == 8 else math.inf

    bench = Bench()  # Consecutive elements take the row copy, and the others the scalar form.
    widened = [mapped(bench, lambda x: cast(x, DType("float32")), values, stride=stride) for stride in (1, 2)]
    narrowed = [mapped(bench, lambda x: cast(x, dtype), floats, stride=stride) for stride in (1, 2)]
    bench.run()
    for wide, narrow in zip(widened, narrowed, strict=True):
        assert_same_floats(wide, values)
        saturated = torch.where(floats.isinf() & (dtype == "float8_e5m2"), floats, floats.clamp(-largest, largest))
        assert_same_floats(narrow, saturated.to(dtype.as_torch()))


def test_nextafter_steps_through_every_narrow_value():
    bench, cases = Bench(), []
    for dtype in NARROW:
        ordered = every_value(dtype).float()
        ordered = ordered[~ordered.isnan()].unique()
        for start, expected in ((ordered[:-1], ordered[1:]), (ordered.flip(0)[:-1], ordered.flip(0)[1:])):
            operands = [each.to(dtype.as_torch()) for each in (start, expected[-1].expand_as(start))]
            cases.append((mapped(bench, lambda a, b: call("nextafter", a, b), *operands), expected))
    bench.run()
    for actual, expected in cases:
        assert torch.equal(actual.float(), expected)


REFERENCES = {
    "exp10": lambda x: 10**x,
    "fast_exp": torch.exp,
    "fast_sigmoid": torch.sigmoid,
    "nearbyint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "ldexp": lambda x, power: torch.where(x.isinf() | (x == 0), x + 0 * power.clamp(-1, 1), x * 2**power),
    "logb": lambda x: torch.where(x.isfinite() & (x != 0), x.frexp().exponent - 1, x.abs().log2()),
    "fma": lambda a, b, c: a * b + c,
    "min": torch.fmin,
    "max": torch.fmax,
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_every_float_function_matches_torch(dtype):
    special = torch.tensor(SPECIAL)
    firsts, seconds = torch.cartesian_prod(special, special).T
    x, y = (torch.cat([each, torch.randn(500) * 3]).to(dtype) for each in (firsts, seconds))
    bench, inputs = Bench(), (x, y, x.flip(0))
    results = {op: (mapped(bench, lambda a, b, op=op: binary(op, a, b), x, y), 2) for op in ("min", "max")}
    for name, function in FUNCTIONS.items():
        if function.takes in ("float", "number"):
            result = mapped(bench, lambda *args, name=name: call(name, *args), *inputs[: function.arity])
            results[name] = result, function.arity
    bench.run()
    for name, (actual, arity) in results.items():
        operands = [each if name == "nextafter" else each.double() for each in inputs[:arity]]
        expected = (REFERENCES.get(name) or getattr(torch, name))(*operands).to(actual.dtype)
        limits = torch.finfo(dtype)
        tolerance = {"rtol": (1 if dtype == torch.float16 else 4) * limits.eps, "atol": 2 * limits.tiny * limits.eps}
        if name == "fma":  # The reference rounds twice.
            tolerance["atol"] = 1e-14
        torch.testing.assert_close(
            actual, expected, equal_nan=True, msg=lambda text, n=name: f"{n}: {text}", **tolerance
        )


def test_the_inlined_functions_are_within_3_ulps():
    x = torch.arange(-(2**31), 2**31, 2039).to(torch.int32).view(torch.float32)
    x = x[x.isfinite()]
    bench = Bench()
    names = ("exp", "exp2", "log", "sigmoid", "tanh", "erf")
    results = {name: mapped(bench, lambda value, name=name: call(name, value), x) for name in names}
    bench.run()
    for name, actual in results.items():
        exact = getattr(torch, name)(x.double())
        finite = exact.float().isfinite()
        torch.testing.assert_close(actual[~finite], exact.float()[~finite], rtol=0, atol=0, equal_nan=True)
        ulp = 2.0 ** (exact.abs().log2().floor().clamp(min=-126) - 23)
        assert ((actual - exact).abs() / ulp)[finite].max() <= 3, name


def test_integer_functions_match_python_at_every_width():
    bench, cases = Bench(), []
    for dtype in map(DType, INTEGERS):
        (low, high), bits = dtype.limits, dtype.bits
        values = [value for value in (low, low + 1, -7, -1, 0, 1, 3, 7, 100, high) if value >= low]
        pairs = [(a, b) for a in values for b in values]
        operands = [torch.tensor(each, dtype=dtype.as_torch()) for each in zip(*pairs, strict=True)]
        functions = [
            (lambda a, b: a // b, lambda a, b, high=high: a // b if b and a // b <= high else None),
            (lambda a, b: a % b, lambda a, b: a % b if b else None),
            (lambda a, b: call("popcount", a), lambda a, b, bits=bits: (a % 2**bits).bit_count()),
            (lambda a, b: call("clz", a), lambda a, b, bits=bits: bits - (a % 2**bits).bit_length()),
            (lambda a, b: call("abs", a), lambda a, b, high=high: abs(a) if abs(a) <= high else None),
        ]
        cases += [(mapped(bench, ours, *operands), [python(*pair) for pair in pairs]) for ours, python in functions]
    bench.run()  # It also divides by zero, and the least integer by -1.
    for actual, expected in cases:
        assert [None if e is None else a for a, e in zip(actual.tolist(), expected, strict=True)] == expected
