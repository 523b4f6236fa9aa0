"""Reductions and norms whose rows lie in memory in each of the ways that has a schedule of its own."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.graph.helpers import agrees

pytestmark = pytest.mark.usefixtures("exact_inference")
ONE, SPLIT = ["reduction"], ["split_reduction"] * 2


def images(*shape, last=False):
    x = torch.randn(shape) * 2 + 3
    return x.contiguous(memory_format=torch.channels_last) if last else x


def affine(norm):
    for each in norm.parameters():
        nn.init.normal_(each)
    return norm


@pytest.mark.parametrize(("shape", "last"), [((3, 40, 5, 7), False), ((2, 24, 4, 6), True)])
def test_softmax_over_channels_is_one_kernel(target, device, shape, last):
    """PyTorch's result is contiguous, so that of a channels-last image is transposed on its way out."""
    agrees(nn.Softmax2d(), (images(*shape, last=last).half(),), target, device, ONE)


@pytest.mark.parametrize(
    ("shape", "groups", "last"),
    [((2, 12, 7, 5), 4, False), ((2, 24, 6, 5), 8, True), ((1, 6, 41, 40), 2, True), ((1, 42, 29, 29), 2, False)],
    ids=["odd pixels", "channels last", "long and channels last", "long and odd"],
)
def test_a_group_norm_of_an_input_needs_no_pass_for_its_moments(target, device, shape, groups, last):
    engine = agrees(affine(nn.GroupNorm(groups, shape[1])), (images(*shape, last=last) + 100,), target, device)
    assert {each.name for each in engine.report().kernels} <= {*ONE, *SPLIT}


def test_a_few_long_and_wide_groups_merge_their_moments_apart(target, device):
    kernels = None if target == "cpu" else ["partial_statistics", "moments", "pointwise"]
    agrees(affine(nn.GroupNorm(2, 8)), (images(1, 8, 41, 40, last=True) + 100,), target, device, kernels)


def test_sums_over_one_matrix_share_their_kernels(target, device):
    def weight_gradients(gradient, x, scale):
        return (gradient * x * scale).sum(0), gradient.sum(0)

    args = torch.randn(2500, 24), torch.randn(2500, 24), torch.randn(2500, 1)
    agrees(weight_gradients, args, target, device, SPLIT)


def test_a_row_reduction_of_several_inputs_is_one_kernel():
    def layer_norm_gradient(gradient, x):
        return gradient - gradient.mean(1, keepdim=True) - x * (gradient * x).mean(1, keepdim=True)

    agrees(layer_norm_gradient, (torch.randn(9, 77), torch.randn(9, 77)), kernels=ONE)


def test_a_first_element_that_is_an_outlier_costs_a_variance_no_digits(target, device):
    x = torch.randn(9000, 8) + 100
    x[0] = 1e5
    engine = agrees(lambda x: x.var(0), (x,), target, device)
    torch.testing.assert_close(engine(x.to(device)).cpu().double(), x.double().var(0), rtol=2e-6, atol=0)


def test_batch_statistics_of_a_channels_last_image(default_target):
    agrees(lambda x: F.batch_norm(x, None, None, training=True), (images(5, 16, 30, 30, last=True),), *default_target)


@pytest.mark.parametrize("length", [4099, 17001])
def test_rows_that_start_between_two_vectors(target, device, length):
    """Each row is far from its neighbours, so that any element of theirs would show."""
    x = torch.randn(5, length) + 1000 * torch.tensor([[1], [-1], [2], [0], [3]])
    agrees(lambda x: (x.log_softmax(1), x.var(1), x.argmin(1)), (x,), target, device)


def test_an_output_too_large_to_transpose_in_shared_memory_is_stored_directly():
    x = torch.randint(-99, 99, (16, 1024), dtype=torch.int16)
    agrees(lambda x: (x - x.amax(1, keepdim=True)).long().T.contiguous(), (x,), "sim -arch=sm_86", kernels=ONE)
