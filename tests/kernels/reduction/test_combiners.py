"""Tuple-valued combiners, in resident, streamed and split reductions."""

import math

import pytest
import torch
from torch.nn import functional as F

from tests.graph.helpers import agrees
from tilewright.graph.codegen.recorder import Recorder
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.reduction import rowwise

pytestmark = pytest.mark.usefixtures("exact_inference")
SPLIT = ["split_reduction"] * 2


def awkward_rows(length):
    """Ties, NaNs and infinities, far enough apart to lie in different blocks."""
    x = torch.randint(-50, 50, (6, length)).float()
    x[1, [length // 3, length - 1]] = math.nan
    x[2] = -math.inf
    x[3, [length // 2, length - 2]] = math.inf
    x[4, : length - 2] = -math.inf
    x[5, length - 1] = 99
    return x


@pytest.mark.parametrize(("length", "kernels"), [(37, ["reduction"]), (32003, SPLIT)])
def test_the_first_nan_wins_or_else_the_first_extreme(target, device, length, kernels):
    def extremes(x):
        return *x.max(1), x.argmin(1), x.amin(1)

    agrees(extremes, (awkward_rows(length).half(),), target, device, kernels)


def test_an_index_counts_in_logical_order_whatever_the_strides():
    def positions(x):
        return (
            x.mT.argmax(),
            x.permute(2, 0, 1).flatten(1).argmin(1),
            x.argmax(0),
            x[:, :1].argmax(1),
            x[0, 0, 0].argmax(),
        )

    agrees(positions, (torch.randint(0, 4, (9, 5, 12)),))


def test_the_extremes_of_an_integer_type_are_found():
    x = torch.full((2, 20000), torch.iinfo(torch.int64).min)
    x[1] = torch.iinfo(torch.int64).max
    agrees(lambda x: (*x.max(1), *x.min(1)), (x,))


@pytest.mark.parametrize("rows", [1, 8, 64])
@pytest.mark.parametrize("vocabulary", [32000, 128256, 256000])
def test_a_vocabulary_argmax_is_split_over_the_gpu(rows, vocabulary):
    queue = Recorder(Machine.find("cuda -arch=sm_90a", torch.device("meta")))
    logits = queue.empty((rows, vocabulary), torch.float16)
    epilogue = Epilogue(logits.shape, (), (), (logits,))
    rowwise.run_reduction(queue, epilogue, [rowwise.Statistic("argmax", id, position=id)], vocabulary)
    tiling = queue.steps[0].spec.options[0].tiling
    assert rows * tiling.splits >= min(queue.machine.sms, rows * vocabulary // 1024)


def test_online_softmax_reads_a_long_row_twice(target, device):
    x = awkward_rows(20001) / 8
    agrees(lambda x: (x.softmax(1), x.log_softmax(1)), (x,), target, device, SPLIT)


def test_welford_loses_no_digits_to_a_large_mean(target, device):
    x = torch.randn(3, 70001) + 1000
    engine = agrees(lambda x: (x.var(1), x.std(1, correction=0)), (x,), target, device, SPLIT)
    assert engine(torch.full_like(x, 3.0).to(device))[0].eq(0).all()


def test_many_long_rows_are_streamed_by_one_kernel():
    x = torch.randn(40, 17000) * 3 + 5
    agrees(lambda x: F.layer_norm(x, x.shape[1:]), (x,), kernels=["reduction"])
    agrees(lambda x: (x.T.softmax(0), x.argmax(1)), (x,))
