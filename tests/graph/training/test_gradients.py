"""The gradients of random graphs and of PyTorch's samples are those of float64."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.graph.random_graphs import RandomProjections
from tests.graph.training.architectures import faults
from tests.graph.training.random_graphs import check_gradients

pytestmark = pytest.mark.slow
# Those whose backward has a lowering of its own.
OPERATORS = (
    "max_pool2d max_pool3d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d layer_norm batch_norm rms_norm "
    "cross_entropy nll_loss log_softmax embedding gelu silu relu select __getitem__"
)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed, target, device):
    check_gradients(seed, target, device)


@pytest.mark.parametrize("seed", range(4))
def test_random_projections(seed):
    check_gradients(seed, "cpu", kind=RandomProjections)


@pytest.mark.parametrize("name", ["qwen3", "t5", "convnext", "torch_layers"])
def test_architectures(name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert faults(name, device, device, deterministic=True) == ([], [])


@pytest.mark.parametrize("options", [f"--only {OPERATORS}", "--every 10"], ids=["our backwards", "a slice"])
def test_pytorchs_samples(options):
    command = [sys.executable, "-m", "tests.graph.training.samples", *options.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert not [each for each in found if each["status"].startswith(("wrong", "raised"))]
    assert sum(each["status"] == "native" for each in found) > 0.8 * len(found)
