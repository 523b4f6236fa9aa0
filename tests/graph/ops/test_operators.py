"""Each imported operator against PyTorch. Results of one shape are stacked, which keeps the number of kernels down."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.graph.helpers import Function, agrees, build, randomised

SPECIAL = torch.tensor([0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -3.0, 80.0, -80.0, math.inf, -math.inf, math.nan])


def test_functions_of_one_float():
    inside = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh atanh erf"
    names = [*inside.split(), "erfc", "sigmoid", "neg", "abs", "square", "reciprocal"]
    agrees(lambda x: torch.stack([getattr(torch, name)(x) for name in names]), (torch.rand(50) * 0.9 + 0.05,))


def test_activations_and_roundings_keep_nan_and_infinity():
    functions = [
        F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.hardswish, F.hardsigmoid, F.elu, F.softplus, torch.floor,
        torch.ceil, torch.trunc, torch.round, torch.nan_to_num, lambda x: x.clamp(min=-1, max=2), lambda x: x**2,
        lambda x: x**-1, lambda x: torch.maximum(x, x.flip(0)), lambda x: torch.minimum(x.flip(0), x),
    ]  # fmt: skip
    agrees(lambda x: (torch.stack([f(x) for f in functions]), x.isnan() | x.isinf() & (x > 0)), (SPECIAL,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_gelu_is_exact_to_its_rounding(dtype):
    x = torch.linspace(-9, 9, 4001).to(dtype)
    engine = agrees(lambda x: torch.stack([F.gelu(x), F.gelu(x, approximate="tanh")]), (x,))
    wanted = torch.stack([F.gelu(x.double()), F.gelu(x.double(), approximate="tanh")])
    torch.testing.assert_close(engine(x).double(), wanted, rtol=torch.finfo(dtype).eps * 0.6 + 1e-6, atol=4e-6)


def test_integer_arithmetic_follows_pythons_and_cs_signs():
    def model(a, b):
        quotients = a // b, a % b, torch.div(a, b, rounding_mode="trunc"), torch.fmod(a, b)
        others = a & b, a | b, a ^ b, ~a, a**3, a.abs(), a.sign(), 5 - a, torch.add(a, b, alpha=3), a.clamp(-2, 2)
        return (
            torch.stack([*quotients, *others]),
            a / b,
            a.to(torch.uint8) + 250,
            a.to(torch.uint8) == -1,
            a.clone().logical_not_(),
        )

    a, b = torch.cartesian_prod(torch.arange(-7, 8), torch.tensor([-3, -1, 2, 5])).T
    agrees(model, (a.contiguous(), b.contiguous()))


def test_a_comparison_sees_the_rounded_values_that_eager_does():
    def model(x, y):
        product = x * y
        return product == product.amax(-1, keepdim=True)

    x, y = torch.randn(40, 300).half(), torch.randn(300).half()
    agrees(model, (x, y))


def test_a_written_cast_rounds():
    x = torch.randn(100)
    engine = build(Function(lambda x: x.bfloat16().float() - x), (x,), "cpu", "cpu")
    assert torch.equal(engine(x), x.bfloat16().float() - x)


def test_views_and_padding():
    def model(x):
        padded = [F.pad(x, (2, 1, 1, 2), mode) for mode in ("constant", "reflect", "replicate", "circular")]
        cut = x.unfold(3, 3, 2).diagonal(1, 1, 2), x[1, :, ::2].repeat(2, 1, 2), F.pad(x, (-1, 2)), x.tril(-1)
        return torch.stack(padded), *cut, torch.cat([x[:, :0], x.flip(1, 3).roll(2, 2), x[:, 1:]], 1)

    agrees(model, (torch.randn(2, 3, 5, 7),))


def test_indexing_by_tensors():
    def model(x, i, j):
        taken = x[:, i, :, j], x[i, j], x[:, -i], x.gather(3, j.expand(4, 5, 2, 3)), F.embedding(i, x[0, :, 0])
        written = x.index_copy(1, j, x[:, :3] * 2), x.index_put((j, j), x[0, :3] + 1)
        return *taken, *written

    agrees(model, (torch.randn(4, 5, 2, 6), torch.tensor([[3], [1]]), torch.tensor([2, 0, 3])))


def test_writing_under_a_mask_and_scattering():
    def model(x, mask, i):
        filled, rows = x * 1, x * 2
        filled[mask] = 0.5
        rows[:, mask[0]] = x[:, :1] + 1
        return torch.stack([filled, rows, x.scatter(1, i, 7.0), x.scatter(-2, i, x * 3)])

    agrees(model, (torch.randn(3, 5, 4), torch.rand(3, 5) < 0.5, torch.rand(2, 5, 3).argsort(1)[:, :2]))


def test_reductions_over_any_axes():
    def model(x):
        extremes = x.max(), *x.min(1), x.argmax(), x.amax((0, 2), True)
        return x.sum((0, 2)), x.var(1), x.logsumexp(2), x.norm(dim=0), (x > 1).any(2), (x > -1).sum(), *extremes

    agrees(model, (torch.randn(3, 70, 9),))


def test_extremes_propagate_nan_and_pick_the_first():
    x = torch.tensor([[1, 5, 5, 0], [2, math.nan, 9, math.nan], [-math.inf] * 4])
    agrees(lambda x: (*x.max(1), F.max_pool1d(x, 2)), (x,))


def test_running_sums_longer_than_a_block():
    agrees(lambda x: x.cumsum(1), (torch.randint(-9, 9, (2, 4500)),))


@pytest.mark.parametrize("shape", [(3, 20_000), (2, 300_000)], ids=["streamed", "split"])
def test_long_rows_with_a_large_mean(target, device, shape):
    agrees(lambda x: F.layer_norm(x, shape[1:]), (torch.randn(shape) + 100,), target, device)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=["nhwc", "nchw"])
def test_group_norm_of_a_large_image_with_a_large_mean(target, device, layout):
    """The layout of a padded image is not known when the norm is lowered, so its moments get kernels of their own."""
    x = (torch.randn(2, 30, 51, 49) + 100).contiguous(memory_format=layout)
    module = randomised(nn.Sequential(nn.ReflectionPad2d(1), nn.GroupNorm(3, 30), nn.SiLU()))
    agrees(module, (x,), target, device, kernels=["pointwise", "partial_statistics", "moments", "pointwise"])


def test_pooling():
    def model(x):
        maxima = F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, 1, 1, 2), F.max_pool2d(x, 6, 3)
        means = F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, (2, 3), None, 1, True)
        return *maxima, *means, F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_avg_pool2d(x, 1)

    agrees(model, (torch.randn(2, 3, 10, 13),))


def test_resizing():
    def model(x):
        nearest = [
            F.interpolate(x, size, mode=mode) for size, mode in [((12, 19), "nearest"), ((4, 7), "nearest-exact")]
        ]
        linear = [F.interpolate(x, (9, 7), mode="bilinear", align_corners=each) for each in (False, True)]
        return *nearest, torch.stack(linear), F.interpolate(x, scale_factor=1.7, mode="bilinear")

    agrees(model, (torch.randn(2, 3, 6, 10),))


def test_sampling_on_a_grid():
    def model(x, grid):
        options = [(padding, corners) for padding in ("zeros", "border") for corners in (False, True)]
        return torch.stack([F.grid_sample(x, grid, "bilinear", *each) for each in options])

    grid = torch.randn(2, 5, 9, 2)
    grid[0, 0, :2] = torch.tensor([[1e20, 0.1], [-1, 1]])
    agrees(model, (torch.randn(2, 3, 4, 7), grid))


@pytest.mark.parametrize(
    "module, shape",
    [
        (nn.Conv1d(6, 10, 4, padding="same", dilation=1), (6, 21)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2), (2, 4, 5, 6)),
        (nn.Sequential(nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True), nn.RMSNorm(6, 1e-3)), (2, 4, 5, 6)),
    ],
    ids=["conv1d", "transposed", "norms"],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_modules(module, shape):
    agrees(randomised(module), (torch.randn(shape),))


def test_operators_that_decompose_into_known_ones():
    def model(a, b):
        return (
            torch.einsum("bij,bkj->bki", a, b),
            F.normalize(a),
            F.glu(a),
            torch.outer(a[0, 0], b[0, 0]),
            a[0] @ b[0, 0],
        )

    agrees(model, (torch.randn(2, 5, 6), torch.randn(2, 7, 6)))


def test_tensors_with_no_axes_or_no_elements():
    agrees(
        lambda x, t: (
            x * t,
            x[:0] + 1,
            x[:0] @ x[:0],
            x[:0, None] @ x[None],
            t.sum(),
            torch.full((2,), 3.5) + torch.tensor([1, 2]),
        ),
        (torch.randn(3), torch.tensor(2.0)),
    )
