"""The interface between the graph compiler and kernels, tried with a template that no pass has heard of."""

from dataclasses import dataclass

import pytest
import torch
from torch import Tensor, nn

import tilewright as tw
import tilewright.language as T
from tests.graph.helpers import agrees
from tests.graph.passes.test_prologues_and_scatters import Chunk
from tilewright.graph import pipeline
from tilewright.graph.ir.printer import text
from tilewright.graph.ops.registry import LOWERINGS
from tilewright.kernels.core.launch import Signature
from tilewright.kernels.core.template import Operand, Prologue, Result, Template
from tilewright.kernels.core.view import View


@torch.library.custom_op("tilewright_tests::accumulate", mutates_args=())
def accumulate(x: Tensor, total: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x * 2, x[::2] + 1, total + x


accumulate.register_fake(lambda x, total: (torch.empty_like(x), x[::2].contiguous(), torch.empty_like(total)))


def accumulate_kernel(types, slot, reads, element, doubled, thinned, length):
    @T.prim_func
    def accumulating(*params: list(types)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(length):
                x = element(reads.point(params, (i,)))
                params[slot][i] += x
                doubled.store(params, (i,), [x * 2])
                if i % 2 == 0:
                    thinned.store(params, (i // 2,), [x + 1])

    return accumulating


@dataclass(frozen=True)
class Accumulate(Template[None]):
    def operands(self, types):
        return [Operand("strided"), Operand("whole", is_mutated=True)]

    def results(self, types):
        [length], dtype = types[0]
        return [Result((length,), dtype, epilogue=0), Result(((length + 1) // 2,), dtype, epilogue=1)]

    def takes_prologue(self, number, operands, machine):
        return number == 0

    def emit(self, queue, arguments, schedule):
        (x, total), signature = arguments.operands, Signature()
        prologue = arguments.prologues.get(0) or Prologue.loading(x)
        parts = (prologue.elementwise, *arguments.epilogues)
        lengths = [result.shape for result in self.results([(x.shape, x.dtype)])]
        reads, *stores = (
            each.declare(signature, n, keep=(0,)) for each, n in zip(parts, [x.shape, *lengths], strict=True)
        )
        slot = signature.tensor(total)
        queue.launch(accumulate_kernel, signature, slot, reads, prologue.element, *stores, x.shape[0])


@pytest.fixture(autouse=True)
def lowering(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "tilewright_tests.accumulate", lambda g, _, x, total: g.call(Accumulate(), x, total))


def test_a_template_gets_its_prologue_and_an_epilogue_for_each_result():
    def model(x, total):
        doubled, thinned, new = accumulate(x.sin(), total.exp())
        return doubled.tanh(), thinned.relu() * 3, new[1:].sum()

    launches = agrees(model, (torch.randn(37), torch.randn(37))).report().kernels
    assert [call.name for call in launches] == ["pointwise", "accumulating", "reduction"]
    assert {"sin", "tanh", "relu"} <= set(launches[1].operators)


def test_a_mutated_operand_is_copied_if_its_old_contents_are_needed():
    def model(x, total):
        old = total.exp()
        return accumulate(x, total)[2], accumulate(x, old)[2] * old, total

    agrees(model, (torch.randn(9), torch.randn(9)))


def test_no_pass_changes_the_graph_that_it_is_given(monkeypatch):
    names, runner = [], pipeline.PassRunner.__call__

    def checked(self, step, graph, *args):
        if not isinstance(graph, pipeline.Graph):
            return runner(self, step, graph, *args)
        before = text(graph), dict(graph.layouts)
        found = runner(self, step, graph, *args)
        assert (text(graph), graph.layouts) == before, step.__name__
        names.append(step.__name__)
        return found

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.chunk, self.convs = Chunk(1, 2, 1, 16), nn.ModuleList(nn.Conv2d(16, 16, 3) for _ in range(2))

        def forward(self, x, angles, slots):
            image = self.chunk(x, angles, angles, slots).reshape(1, 16, 4, 4)
            return torch.cat([conv(image) for conv in self.convs], 1).softmax(1)

    monkeypatch.setattr(pipeline.PassRunner, "__call__", checked)
    tw.compile_model(Model().eval(), (torch.randn(1, 8, 72), torch.randn(8, 16), torch.arange(8)), target="cpu")
    assert {"inline_maps", "form_gemm_segments", "join_in_place", "fuse", "lower"} <= set(names)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mT.narrow(-1, 1, 3),
        lambda x: x.select(1, 2).unsqueeze(1).expand((2, 3, 7, 6)),
        lambda x: x.unflatten(2, (2, 3)).permute((3, 0, 2, 1)),
        lambda x: list(x.view((5, 1, 18)))[3].squeeze(0),
    ],
)
def test_views_follow_pytorch(function):
    tensor = torch.empty(100)[10:].view(3, 5, 6)
    ours, theirs = function(View.of(tensor)), function(tensor)
    assert (ours.shape, ours.strides, ours.offset) == (theirs.shape, theirs.stride(), theirs.storage_offset())
