"""The operators that AOTAutograd and export leave in a graph compile to the same kernels as their composites."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.graph.helpers import agrees, build, check, randomised, reference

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
