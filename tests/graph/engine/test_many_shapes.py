"""An engine keeps next to nothing for a shape once its plan is gone."""

import gc

import torch
from torch import nn

import tilewright as tw
from tilewright.graph import shape_caches
from tilewright.graph.engine import engine as engines
from tilewright.ir import expr, simplify


def test_objects_do_not_pile_up_with_shapes(monkeypatch, exact_inference):
    monkeypatch.setattr(engines, "MOST_PLANS", 2)
    monkeypatch.setattr(shape_caches, "MOST_ENTRIES", 0)

    class Model(nn.Module):
        def forward(self, x):
            return (x.view(2, -1, 4, 4).transpose(1, 2).reshape(2, 4, -1) + 1).relu()

    x = torch.ones(2, 8, 16)
    engine = tw.compile_model(Model(), (x,), target="cpu", dynamic_shapes=({1: torch.export.Dim("n")},))

    def objects_after(lengths):
        for length in lengths:
            engine(torch.ones(2, length, 16))
        for each in (*vars(expr).values(), *vars(simplify).values()):
            if hasattr(each, "cache_info"):  # The tile IR's own, which are small.
                assert each.cache_info().maxsize
                each.cache_clear()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(9, 14))
    assert objects_after(range(14, 24)) - before < 10 * 30  # Each new extent leaves an axis variable.
