"""Types, operators and math functions."""

import math
import pickle

import numpy as np
import pytest
import torch

import tilewright.language as T
from tests.language.helpers import check, run
from tilewright.ir.dtypes import NAMES
from tilewright.ir.functions import FUNCTIONS

FLOATS = [name for name in NAMES if T.dtype(name).is_float]
ON_FLOATS = [name for name, function in FUNCTIONS.items() if function.takes in ("float", "number")]
REFERENCES = {
    "exp10": lambda x: 10**x,
    "fast_exp": torch.exp,
    "fast_sigmoid": torch.sigmoid,
    "nearbyint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "ldexp": lambda x, power: x * 2**power,
    "logb": lambda x: x.abs().log2().floor(),
    "fma": lambda a, b, c: a * b + c,
}
SPELLINGS = {"neg": lambda x: -x, "round": lambda x: T.round(x, "ties-away-from-zero")}
DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt", "rsqrt", "pow"), (0.125, 6)),
    **dict.fromkeys(("asin", "acos", "atanh", "log1p"), (-0.75, 0.75)),
    "acosh": (1, 9),
    "lgamma": (2.5, 9),
    "logb": (0.125, 6),
    "tan": (-1.25, 1.25),
}


def neighbour(x, toward):
    """The next value of `x`'s type in the direction of `toward`."""
    if x.element_size() > 1:
        return torch.nextafter(x, toward).double()
    values = torch.arange(256).to(torch.uint8).view(x.dtype).double()
    values = values[values.isfinite()].unique()
    return values[torch.searchsorted(values, x.double()) + (toward.double() - x.double()).sign().long()]


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_math_function_agrees_with_float64(target, dtype):
    shape, kind = (len(ON_FLOATS), 128), T.dtype(dtype).as_torch()

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Y: T.Tensor(shape, dtype), Out: T.Tensor(shape, dtype)):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                for row, name in enumerate(ON_FLOATS):
                    operands = (X[row, i], Y[row, i], X[row, i])[: FUNCTIONS[name].arity]
                    result = (SPELLINGS.get(name) or getattr(T, name))(*operands)
                    assert result.dtype == ("bool" if FUNCTIONS[name].gives_bool else dtype)
                    Out[row, i] = result

    x = torch.stack([torch.linspace(*DOMAINS.get(name, (-4, 4)), 128, dtype=torch.float64) for name in ON_FLOATS])
    x[:, 64:66] = torch.where(x[:, :1] == -4, torch.tensor([0.5, -2.5]), x[:, 64:66])  # Ties, for the roundings.
    for name in ("isnan", "isinf", "isfinite"):
        x[ON_FLOATS.index(name), :3] = torch.tensor([math.nan, math.inf, -math.inf])
    x, y = x.to(kind), torch.tensor([-2.0, 1.0, 2.0, 3.0]).repeat(len(ON_FLOATS), 32).to(kind)
    got, limits = run(main, target, x, y)["Out"].double(), torch.finfo(kind)
    for row, name in enumerate(ON_FLOATS):
        if name == "nextafter":
            assert torch.equal(got[row], neighbour(x[row], y[row]))
            continue
        operands = (x[row].double(), y[row].double(), x[row].double())[: FUNCTIONS[name].arity]
        want = (REFERENCES.get(name) or getattr(torch, name))(*operands).double().clamp(limits.min, limits.max)
        units = 1 if limits.bits < 32 else 5  # CUDA documents up to 5 units in the last place for these.
        allowed = units * limits.eps * want.abs().clamp(min=limits.tiny)
        assert ((got[row] - want).abs() <= allowed).all(), name


def test_integer_operators_follow_python(target):
    cases = {
        "floordiv": (lambda a, b: a // b,) * 2,
        "floormod": (lambda a, b: a % b,) * 2,
        "by a constant": (lambda a, b: a // 4 * 100 + a % 4,) * 2,
        "truncdiv": (T.truncdiv, lambda a, b: math.trunc(a / b)),
        "truncmod": (T.truncmod, lambda a, b: int(math.fmod(a, b))),
        "ceildiv": (lambda a, b: T.ceildiv(a, abs(b)), lambda a, b: math.ceil(a / abs(b))),
        "bits": (lambda a, b: (a & b) + (a | 5) * 3 + (~a ^ b) * 7 + (a >> 1) + (abs(a) << abs(b)),) * 2,
        "powers": (lambda a, b: a**3 + 2 ** abs(b) + b ** abs(b),) * 2,
        "powers wrap": (lambda a, b: a ** (b + 40), lambda a, b: (a ** (b + 40) + 2**31) % 2**32 - 2**31),
        "gcd": (T.gcd, math.gcd),
        "bools": (lambda a, b: (a > 0) + (b > 0) + ((a > 0) ^ (b > 0)) * 4 - (a == b),) * 2,
        "uint8 wraps": (lambda a, b: T.uint8(a) << 4, lambda a, b: (a << 4) % 256),
        "uint8 widens": (lambda a, b: T.uint8(a) + 250, lambda a, b: a % 256 + 250),
        "truncation": (lambda a, b: T.int32(a / T.float32(4)), lambda a, b: math.trunc(a / 4)),
        "popcount": (lambda a, b: T.popcount(T.uint32(a)), lambda a, b: (a % 2**32).bit_count()),
        "clz": (lambda a, b: T.clz(abs(a)), lambda a, b: 32 - a.bit_length()),
        "clamp": (lambda a, b: T.clamp(a, -2, 3), lambda a, b: max(-2, min(3, a))),
        "reinterpret": (lambda a, b: T.reinterpret(T.float32(a), "int32"), lambda a, b: np.float32(a).view(np.int32)),
    }
    pairs = [(a, b) for a in range(-9, 10) for b in (-4, -3, -1, 1, 2, 5)]

    @T.prim_func
    def main(X: T.Tensor((len(pairs), 2), "int32"), Out: T.Tensor((len(cases), len(pairs)), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(len(pairs)):
                for row, (ours, _) in enumerate(cases.values()):
                    Out[row, i] = ours(X[i, 0], X[i, 1])

    got = run(main, target, torch.tensor(pairs, dtype=torch.int32))["Out"]
    for values, (name, (_, python)) in zip(got.tolist(), cases.items(), strict=True):
        assert values == [python(a, b) for a, b in pairs], name


def test_float_rules(target):
    @T.prim_func
    def main(X: T.Tensor((2,), "float64"), Out: T.Tensor((7,), "float64")):
        with T.Kernel(1, threads=32):
            for _ in T.Parallel(1):
                one, nan = X[0], T.float32(X[1])
                Out[0] = one * 0.1
                Out[1] = T.max(nan, 2.0) + T.min(3.0, nan)
                Out[2] = T.float16(one * 2049)
                Out[3] = T.cast(one * 1000, "float8_e4m3")
                Out[4] = T.round(one * 2.5)
                Out[5] = T.max(-T.infinity("float16"), T.min_value("float16"))
                Out[6] = T.ldexp(T.bfloat16(one * 2.0**-120), T.int32(one) * 241)

    got = run(main, target, torch.tensor([1.0, math.nan], dtype=torch.float64))["Out"]
    check(got, torch.tensor([0.1, 5, 2048, 448, 2, -65504, 2.0**121], dtype=torch.float64))


def of(dtype):
    return T.dynamic("x").astype(dtype)


@pytest.mark.parametrize(
    "value, dtype",
    [
        (of("float16") * 0.5, "float32"),
        (T.max(of("float16"), 1e-4), "float32"),
        (of("float16") * 2, "float16"),
        (of("float16") / 70000, "float32"),
        (of("float16") + of("int64"), "float16"),
        (of("float16") + of("bfloat16"), "float32"),
        (of("float64") * 0.5, "float64"),
        (of("uint8") + 1, "int32"),
        (of("uint8") >> 4, "uint8"),
        (of("uint8") | 0x100, "int32"),
        (of("int32") + 2**40, "int64"),
        (of("int32") + of("uint32"), "uint32"),
        (np.float32(2) * of("int32"), "float32"),
        (T.if_then_else(of("int32") > 0, of("float16"), 0), "float16"),
        (T.if_then_else(True, of("float16"), 0.0), "float32"),
        (T.exp(of("int32")), "float32"),
    ],
    ids=str,
)
def test_result_types(value, dtype):
    assert value.dtype == dtype


def test_every_spelling_of_a_dtype_is_the_same_dtype():
    assert T.float16 == "float16" == T.half == T.dtype(torch.float16) == T.dtype("half") == T.dtype(T.float16)
    assert [T.float, T.int, T.uint, T.short, T.long, T.double] == [
        "float32", "int32", "uint32", "int16", "int64", "float64",
    ]  # fmt: skip
    assert (T.dtype(int), T.dtype(float), T.tfloat32, T.float8_e4m3) == ("int32", "float32", "float32", "float8_e4m3fn")
    assert (T.bfloat16.bits, T.bfloat16.bytes, T.bfloat16.as_torch()) == (16, 2, torch.bfloat16)
    assert (
        {"int8": 1}[T.int8] == 1 and f"{T.int8}" == "int8" and isinstance(pickle.loads(pickle.dumps(T.int8)), T.dtype)
    )


def test_functions_of_constants_serve_as_python_numbers():
    assert list(range(T.ceildiv(10, 4))) == [0, 1, 2] and T.ceildiv(-5, 2) == -2
    assert (T.min(3, 5), T.max(3, 5.0), T.truncdiv(-7, 2), T.truncmod(-7, 2), T.floormod(-7, 2)) == (3, 5.0, -3, -1, 1)
    assert "abcd"[T.int32(2)] == "c" and float(T.max_value("float16")) == 65504
    assert T.index_to_coordinates(17, (2, 3, 4)) == [1, 1, 1]
