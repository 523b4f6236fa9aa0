from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def full_precision():
    """PyTorch lets float32 convolutions use TF32 by default, and engines follow it."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield
    torch.backends.cudnn.allow_tf32 = before


def pytest_collection_modifyitems(config, items):
    """Unless it is asked for, the simulated Ampere is left to tests/kernels, since the graphs are the same."""
    if not config.getoption("--targets"):
        here = Path(__file__).parent
        spare = [item for item in items if here in item.path.parents and "sim-sm_80" in item.name]
        config.hook.pytest_deselected(items=spare)
        items[:] = [item for item in items if item not in spare]
