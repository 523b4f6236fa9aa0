"""Keys and values that a linear layer expands from one narrow head."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.graph.helpers import compare

HEADS, OWN, VALUES, KEYS = 3, 24, 40, 70


class Latent(nn.Module):
    def __init__(self, rank, shared, how):
        super().__init__()
        self.expand, self.shared, self.how = nn.Linear(rank, HEADS * (OWN + VALUES), bias=False), shared, how

    def forward(self, query, latent, rotated, mask):
        expanded = self.expand(latent).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        own, value = expanded.split([OWN, VALUES], dim=-1)
        rest = rotated[:, None, :, : self.shared].expand(-1, HEADS, -1, -1)
        if self.how == "by head":
            rest = rotated.unflatten(-1, (HEADS, -1)).transpose(1, 2)
        if self.how == "written":
            key = own.new_empty((*own.shape[:-1], OWN + self.shared))
            key[..., :OWN], key[..., OWN:] = own, rest
        else:
            key = torch.cat([rest, own] if self.how == "swapped" else [own, rest], dim=-1)
        return F.scaled_dot_product_attention(query, key, value, mask)


def is_absorbed(how, batch, queries, shared, rank, dtype, target, device):
    shapes = (batch, HEADS, queries, OWN + shared), (batch, KEYS, rank), (batch, KEYS, HEADS * 8)
    args = *(torch.randn(shape).to(dtype) for shape in shapes), torch.rand(batch, 1, queries, KEYS) > 0.3
    engine = compare(Latent(rank, shared, how).to(dtype), args, target, device)
    return not any("linear" in call.operators for call in engine.report().kernels)


@pytest.mark.parametrize(
    ("how", "batch", "queries", "shared", "expected"),
    [
        ("written", 2, 1, 8, True),
        ("by head", 2, 1, 8, False),
        pytest.param("joined", 1, 3, 8, True, marks=pytest.mark.slow),
        pytest.param("joined", 2, 1, 0, True, marks=pytest.mark.slow),
        pytest.param("swapped", 2, 1, 8, False, marks=pytest.mark.slow),
        pytest.param("joined", 1, 40, 8, False, marks=pytest.mark.slow),
    ],
)
def test_a_few_queries_absorb_the_expansion(how, batch, queries, shared, expected, default_target):
    assert is_absorbed(how, batch, queries, shared, 16, torch.float32, *default_target) == expected


@pytest.mark.slow
def test_a_latent_of_the_published_width(target, device):
    assert is_absorbed("written", 2, 1, 8, 512, torch.float16, target, device)
