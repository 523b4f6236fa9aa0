import pytest
import torch


@pytest.fixture(autouse=True)
def full_precision():
    """PyTorch lets float32 convolutions use TF32 by default, and engines follow it."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield
    torch.backends.cudnn.allow_tf32 = before
