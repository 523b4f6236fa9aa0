"""Long chains and long lists cost work in proportion to their length."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.graph.helpers import Function, agrees
from tilewright.graph.frontend import importer


def repeated(step, count):
    def model(x):
        for _ in range(count):
            x = step(x)
        return x

    return model


def code_size(engine):
    return sum(len(each.kernel.get_kernel_source()) for each in engine.report().kernels)


@pytest.mark.parametrize("dim", [0, -1])
def test_a_concatenation_of_hundreds_of_tensors(target, device, dim):
    parts = [*torch.randn(299, 3, 3), torch.randn(3, 3).half()]
    engine = agrees(lambda *parts: torch.cat(parts, dim) * 2, parts, target, device)
    assert len(engine.report().kernels) < 15


STEPS = {
    "transposes": lambda x: x.reshape(6, 10).T.reshape(60),
    "reflections": lambda x: F.pad(x[None], (1, 2), mode="reflect")[0, 3:],
    "hashes": lambda x: (x * 7 + x // 3) % 1001,
}


@pytest.mark.parametrize("name", STEPS)
def test_code_grows_linearly_with_a_chain(name):
    short, long = (code_size(agrees(repeated(STEPS[name], count), (torch.arange(60),))) for count in (10, 40))
    assert long < 8 * short


def test_a_chain_deeper_than_the_stack():
    agrees(repeated(lambda x: x + 1, 1200), (torch.randn(8),))


def test_too_many_operators_are_refused(monkeypatch):
    monkeypatch.setattr(importer, "MOST_OPERATORS", 100)
    with pytest.raises(tw.TilewrightError, match="the limit is 100"):
        tw.compile_model(Function(repeated(torch.sin, 101)), (torch.randn(8),))
