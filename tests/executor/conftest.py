from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def streams(monkeypatch):
    """PyTorch's streams and events, for tensors in the host's memory that stand in for a GPU's."""
    stream = SimpleNamespace(cuda_stream=0, wait_event=lambda event: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "Event", lambda: SimpleNamespace(record=id, synchronize=list))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
