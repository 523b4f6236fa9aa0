"""The rounding modes of `T.cast`, against a search of each type's values."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.language.helpers import check, run
from tests.language.types.test_views import E2M1


def values_of(dtype):
    if dtype == "float4_e2m1fn":
        return E2M1.double().unique()
    to = getattr(torch, dtype)
    found = torch.arange(256**to.itemsize).to(torch.int16 if to.itemsize == 2 else torch.uint8).view(to).double()
    return found[found.isfinite() if to.itemsize == 1 else ~found.isnan()].unique()


@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        "float8_e5m2",
        "float4_e2m1fn",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("float16", "float8_e4m3fn")),
    ],
)
def test_a_directed_cast_gives_the_neighbour_on_its_side(target, dtype):
    @T.prim_func
    def main(X: T.Tensor(512), Y: T.Tensor((5, 512))):
        with T.Kernel(1):
            for i in T.Parallel(512):
                for row, mode in enumerate(("rm", "rp", "rz")):
                    Y[row, i] = T.cast(X[i], dtype, mode)
                Y[3, i], Y[4, i] = (T.cast(X[i], dtype, "rs", rbits=bits) for bits in (0, 2**32 - 1))

    x, known = torch.randn(512) * 4.0 ** torch.randint(-7, 10, (512,)), values_of(dtype)
    x[:8] = known[torch.randint(1, len(known) - 1, (8,))]
    below = known[(torch.searchsorted(known, x.double(), right=True) - 1).clamp(min=0)]
    above = known[torch.searchsorted(known, x.double()).clamp(max=len(known) - 1)]
    got, is_finite = run(main, target, x)["Y"], (above - below).isfinite()
    check(got[:3], torch.stack([below, above, torch.where(x < 0, above, below)]))
    check(got[3:, is_finite], torch.stack([below, above])[:, is_finite])
    if dtype == "float16":
        check(got[3:, ~is_finite], x[~is_finite].half().expand(2, -1))


def test_a_scale_is_rounded_to_the_power_of_two_on_its_side(target):
    @T.prim_func
    def main(X: T.Tensor(8), Y: T.Tensor((2, 8), "float8_e8m0fnu")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                Y[0, i], Y[1, i] = (T.cast(X[i], "float8_e8m0fnu", mode) for mode in ("rz", "rp"))

    x = torch.tensor([0, 1e-40, 1.5 * 2.0**-127, 0.3, 1, 1.01, 7.9, 3e38])
    exponents = x.double().log2().clamp(-127, 127)
    check(run(main, target, x)["Y"].view(torch.uint8), torch.stack([exponents.floor(), exponents.ceil()]) + 127)


def test_stochastic_rounding_is_unbiased_and_integers_round_as_asked(target):
    @T.prim_func
    def main(X: T.Tensor(1), Y: T.Tensor(256), Z: T.Tensor(4, "int32")):
        with T.Kernel(1):
            for i in T.Parallel(256):
                Y[i] = T.cast(X[0], "bfloat16", "rs", rbits=T.uint32(i) << 24)
            for k, mode in enumerate(("rn", "rz", "rp", "rm")):
                Z[k] = T.cast(X[0], "int32", mode)

    got = run(main, target, torch.tensor([x := -2.5 - 37 / 2**14]))
    assert got["Y"].double().mean() == x and got["Z"].tolist() == [-3, -2, -2, -3]


@pytest.mark.parametrize("options", [{"round": "up"}, {"sat": 1}, {"sat": None}, {"round": "rs"}, {"rbits": 5}])
def test_wrong_options_are_value_errors_too(options):
    with pytest.raises(ValueError, match=r"T\.cast") as caught:
        T.cast(1.5, "float16", **options)
    assert isinstance(caught.value, tw.TilewrightError)


def test_only_types_that_have_an_infinity_give_one(target):
    @T.prim_func
    def main(Y: T.Tensor(32, "float8_e5m2")):
        with T.Kernel(1):
            T.fill(Y, T.infinity("float8_e5m2"))

    assert run(main, target)["Y"].view(torch.uint8).tolist() == [0x7C] * 32
    with pytest.raises(tw.TilewrightError, match="no infinity"):
        T.infinity("float8_e4m3fn")
