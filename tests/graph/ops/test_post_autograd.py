"""The operators that AOTAutograd and export leave in a graph compile to the same kernels as their composites."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.graph.helpers import agrees

aten = torch.ops.aten


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (2, 3), "padding": 1, "dilation": 2, "ceil_mode": True},
        {"kernel_size": 6, "stride": 3, "padding": 2, "ceil_mode": True},
    ],
    ids=["small", "dilated", "large"],
)
def test_max_pooling_gives_the_first_maximum_or_the_last_nan(options):
    x = torch.randint(4, (2, 3, 11, 14)).float()
    x[0, 0], x[1, 1, 2:5, 3:5] = -math.inf, math.nan
    agrees(lambda x: F.max_pool2d(x, **options, return_indices=True), (x,))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x, w, b: aten.native_layer_norm(x.mT, [6], w, b, 1e-3), (3, 6, 5)),
        (lambda x, w, b: aten._fused_rms_norm(x.mT, [6], w, 1e-3), (3, 6, 5)),
        (lambda x, w, b: aten.native_group_norm(x, w, b, 3, 6, 20, 2, 1e-3), (3, 6, 4, 5)),
        (lambda x, w, b: aten.native_group_norm(x, w, None, 2, 6, 9000, 3, 1e-3), (2, 6, 90, 100)),
        (lambda x, w, b: aten._native_batch_norm_legit_no_training(x, w, b, b, w * w, 0.1, 1e-3), (3, 6, 5)),
    ],
    ids=["layer", "rms", "small groups", "large groups", "batch"],
)
def test_norms_give_the_statistics_that_their_backward_operators_take(function, shape):
    agrees(function, (torch.randn(shape) + 2, torch.randn(6), torch.randn(6)))
