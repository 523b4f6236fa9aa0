"""The `T.ieee_*` functions, against exact fractions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.language.helpers import run

MODES = ("rn", "rz", "ru", "rd")
DTYPES = ("float16", "bfloat16", "float32", "float64")


def root(x):
    """A fraction that rounds as the square root of `x` does."""
    scale = 1 << 1300
    whole = math.isqrt(int(x * scale**2))
    return Fraction(2 * whole + (whole**2 != x * scale**2), 2 * scale)


EXACT = {
    "add": (2, lambda a, b: a + b),
    "sub": (2, lambda a, b: a - b),
    "mul": (2, lambda a, b: a * b),
    "fdiv": (2, lambda a, b: a / b),
    "fmaf": (3, lambda a, b, c: a * b + c),
    "frcp": (1, lambda a: 1 / a),
    "fsqrt": (1, lambda a: root(abs(a))),
    "frsqrt": (1, lambda a: root(1 / abs(a))),
}
CASES = [*itertools.product(list(EXACT)[:-1], MODES), ("frsqrt", "rn")]
COUNT = 160


def rounded(x, mode, dtype):
    limits, size = torch.finfo(dtype), abs(x)
    if size == 0:
        return -0.0 if mode == "rd" else 0.0
    power = Fraction(2) ** (size.numerator.bit_length() - size.denominator.bit_length())
    step = max(power if power <= size else power / 2, Fraction(limits.tiny)) * Fraction(limits.eps)
    is_outward = mode == ("ru" if x > 0 else "rd")
    size = (round if mode == "rn" else math.ceil if is_outward else math.floor)(size / step) * step
    size = float(size) if size <= limits.max else math.inf if is_outward or mode == "rn" else limits.max
    return size if x > 0 else -size


def every_case(dtypes=DTYPES):
    tensors = [T.Tensor((rows, COUNT), dtype) for rows in (3, len(CASES)) for dtype in dtypes]

    @T.prim_func
    def main(*tensors: tensors):
        with T.Kernel(1, threads=COUNT):
            for X, Y in zip(tensors[: len(dtypes)], tensors[len(dtypes) :], strict=True):
                for i in T.Parallel(COUNT):
                    for row, (name, mode) in enumerate(CASES):
                        operands = [T.abs(X[0, i])] if "sqrt" in name else [X[0, i], X[1, i], X[2, i]]
                        modes = () if name == "frsqrt" else (mode,)
                        Y[row, i] = getattr(T, f"ieee_{name}")(*operands[: EXACT[name][0]], *modes)

    return main


def operands(dtype):
    """Finite and not 0: of any size, of like sizes, the extremes, and a product that falls on a midpoint."""
    limits = torch.finfo(dtype)
    anything = torch.randint(0, 256, (3, 64 * dtype.itemsize), dtype=torch.uint8).view(dtype).double()
    ends = [limits.max, -limits.max, limits.tiny * limits.eps, -limits.tiny, 1.0, 4.0, 1 - limits.eps, 1 + limits.eps]
    pairs = torch.tensor([(a, b, -a) for a in ends for b in ends], dtype=torch.float64).T
    tie = torch.tensor([[1.5, 1.5], [1 + limits.eps, 1 + 3 * limits.eps], [-1, 1]], dtype=torch.float64)
    tie[2] *= limits.tiny * limits.eps
    values = torch.cat([anything, pairs, tie, torch.randn(3, COUNT - 130, dtype=torch.float64)], 1).to(dtype)
    return torch.where(values.isfinite() & (values != 0), values, 3)


def test_each_result_is_the_exact_one_rounded_once(target):
    if target == "sim -arch=sm_80":
        pytest.skip("the simulator does this arithmetic alike for every chip")
    inputs = [operands(getattr(torch, name)) for name in DTYPES]
    results = list(run(every_case(), target, *inputs).values())[len(DTYPES) :]
    for x, y in zip(inputs, results, strict=True):
        columns = [list(map(Fraction, column)) for column in x.T.tolist()]
        for (name, mode), got in zip(CASES, y.tolist(), strict=True):
            arity, exact = EXACT[name]
            want = [rounded(exact(*column[:arity]), mode, x.dtype) for column in columns]
            assert list(map(repr, got)) == list(map(repr, want)), (x.dtype, name, mode)


def test_zeros_infinities_and_nans_follow_the_standard(target):
    special = [0.0, -0.0, 1.0, -4.0, math.inf, -math.inf, math.nan]
    a, b = torch.cartesian_prod(*[torch.tensor(special)] * 2).T.contiguous()

    @T.prim_func
    def main(A: T.Tensor(49), B: T.Tensor(49), Y: T.Tensor((3, 4, 49))):
        with T.Kernel(1):
            for i in T.Parallel(49):
                for n, dtype in enumerate(("float16", "float32", "float64")):
                    x, y = T.cast(A[i], dtype), T.cast(B[i], dtype)
                    Y[n, 0, i], Y[n, 1, i] = T.ieee_fdiv(x, y, rounding_mode="rz"), T.ieee_add(x, y)
                    Y[n, 2, i], Y[n, 3, i] = T.ieee_fsqrt(x, "ru"), T.ieee_frsqrt(x)

    for got in run(main, target, a, b)["Y"]:
        assert repr(got.tolist()) == repr(torch.stack([a / b, a + b, a.sqrt(), a.rsqrt()]).tolist())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_reciprocal_root_of_every_significand_is_the_nearest(dtype):
    bits = -int(math.log2(torch.finfo(dtype).eps))
    significands = np.arange(1 << bits, 2 << bits)
    whole = np.concatenate([significands, 2 * significands])

    @T.prim_func
    def main(X: T.Tensor(len(whole), dtype), Y: T.Tensor(len(whole), dtype)):
        with T.Kernel(len(whole) // 256) as block:
            for i in T.Parallel(256):
                Y[block * 256 + i] = T.ieee_frsqrt(X[block * 256 + i])

    y = run(main, "cpu", torch.from_numpy(whole / 2**bits).to(dtype))["Y"]
    twice = (y.double().numpy() * 2 ** (bits + 2)).astype(np.int64)
    # x times the square of the midpoint on each side, less 1. In 64 bits the difference is right though its terms wrap.
    one = (1 << 3 * bits + 4) % 2**64
    assert (whole * (twice - 1) ** 2 - one < 0).all() and (whole * (twice + 1) ** 2 - one > 0).all()


@pytest.mark.parametrize("arch, dtypes", [("sm_90a", DTYPES[1:]), ("sm_80", DTYPES[2:])])
def test_the_gpu_has_an_instruction_for_each_mode_even_with_fast_math(arch, dtypes, tmp_path):
    kernel = tw.compile(every_case(dtypes), target=f"cuda -arch={arch}", compile_flags="--use_fast_math")
    kernel.export_ptx(tmp_path / "kernel.ptx")
    ptx = (tmp_path / "kernel.ptx").read_text()
    for form in itertools.product(("add", "sub", "mul", "div", "fma", "rcp", "sqrt"), ("rn", "rz", "rp", "rm")):
        assert all(f"{'.'.join(form)}.{kind} " in ptx for kind in ("f32", "f64")), form
