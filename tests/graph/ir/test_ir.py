"""The graph IR's printer and verifier, and the dumps of both compilers."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import tilewright as tw
import tilewright.language as T
from tests.graph.helpers import Function, agrees
from tilewright.errors import ArgumentError, InternalError
from tilewright.graph import pipeline
from tilewright.graph.ir.indexing import at, axes
from tilewright.graph.ir.nodes import Graph, Map, StridedLayout, Value
from tilewright.graph.ir.printer import text
from tilewright.graph.ir.verify import verify
from tilewright.ir.expr import ZERO, Load


def doubled_transpose():
    x, y, z = (Value.new(name, sizes, torch.float32) for name, sizes in (("x", (3, 5)), ("y", (5, 3)), ("y", (5, 3))))
    i, j = axes((5, 3))
    nodes = [Map(y, Load(x, (j, i))), Map(z, Load(y, (i, j)) + Load(y, (i, j)))]
    return Graph(nodes, inputs=[x], results=[z], strides={x: (5, 1), z: (3, 1)})


def test_a_graph_prints_a_line_for_each_node_with_distinct_names():
    assert text(doubled_transpose()).splitlines() == [
        "input x: float32[3, 5] strides (5, 1)",
        "y: float32[5, 3] = Map(body=x[i1, i0])",
        "y_1: float32[5, 3] strides (3, 1) = Map(body=(y[i0, i1] + y[i0, i1]))",
        "return y_1",
    ]


def with_first_body(graph, body):
    return replace(graph, nodes=[replace(graph.nodes[0], body=body), *graph.nodes[1:]])


def with_a_view(graph, offset):
    (x,), (first, second) = graph.inputs, graph.nodes
    layouts = {value: StridedLayout(value, strides) for value, strides in graph.strides.items()}
    return replace(graph, nodes=[second], layouts=layouts | {first.output: StridedLayout(x, (1, 5), offset)})


FAULTS = {
    "read before it is defined": lambda graph: replace(graph, nodes=graph.nodes[::-1]),
    "defined twice": lambda graph: replace(graph, nodes=[graph.nodes[0], *graph.nodes]),
    "never defined": lambda graph: replace(graph, nodes=graph.nodes[:1]),
    "no axis of the node": lambda graph: with_first_body(graph, Load(graph.inputs[0], axes((3, 5)))),
    "wrong number of indices": lambda graph: with_first_body(graph, Load(graph.inputs[0], axes((5,)))),
    "lacks a stride": lambda graph: replace(graph, strides={}),
    "cannot update": lambda graph: replace(graph, updates={graph.inputs[0]: graph.results[0]}),
    "reaches outside": lambda graph: with_a_view(graph, offset=1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_verifier_finds_a_planted_fault(fault):
    verify(doubled_transpose())
    verify(with_a_view(doubled_transpose(), offset=0))
    with pytest.raises(InternalError, match=fault):
        verify(FAULTS[fault](doubled_transpose()))


def test_the_tests_verify_after_each_pass(monkeypatch):
    def drop_the_nodes(graph):
        return replace(graph, nodes=[])

    monkeypatch.setattr(pipeline, "inline_maps", drop_the_nodes)
    with pytest.raises(InternalError, match="after `drop_the_nodes`, invalid graph IR"):
        tw.compile_model(Function(torch.sin), (torch.randn(7),), target="cpu")


def dumps(folder):
    return {path.relative_to(folder): path.read_text(encoding="utf-8") for path in sorted(folder.glob("*/*"))}


def test_a_graph_is_dumped_after_each_pass_and_alike_each_time(monkeypatch, tmp_path):
    for name in ("first", "second"):
        monkeypatch.setenv("TILEWRIGHT_DUMP_IR", str(tmp_path / name))
        tw.compile_model(nn.Sequential(nn.Linear(24, 9), nn.Tanh()).eval(), (torch.randn(5, 24),), target="cpu")
    first = dumps(tmp_path / "first")
    assert first == dumps(tmp_path / "second")
    by_pass = {path.stem.partition("-")[2]: content for path, content in first.items()}
    assert by_pass["input"].count("Map(") > by_pass["inline_maps"].count("Map(") > 0
    assert "tanh(" in by_pass["fuse"] and by_pass["lower"].count("Launch(") == 1


@T.prim_func
def negate(x: T.Tensor((70,), "float32"), y: T.Tensor((70,), "float32")):
    with T.Kernel(2, threads=64) as block:
        for i in T.Parallel(64):
            y[block * 64 + i] = -x[block * 64 + i]


def test_a_kernel_is_dumped_after_each_pass_even_if_it_is_in_the_disk_cache(monkeypatch, tmp_path):
    source = tw.compile(negate, target="cuda -arch=sm_90a").get_kernel_source()
    monkeypatch.setenv("TILEWRIGHT_DUMP_IR", str(tmp_path))
    tw.compile(negate, target="cuda -arch=sm_90a")
    by_pass = {path.stem.partition("-")[2]: content for path, content in dumps(tmp_path).items()}
    assert "< 70" not in by_pass["place_barriers"] and "< 70" in by_pass["check_bounds"]
    assert by_pass["source"].strip() == source.strip()


def test_a_folder_that_cannot_be_written_is_refused(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWRIGHT_DUMP_IR", str(tmp_path / "file"))
    with pytest.raises(ArgumentError, match="TILEWRIGHT_DUMP_IR"):
        tw.compile(negate, target="cuda -arch=sm_90a")


def test_an_index_that_folds_down_to_an_axis_is_not_substituted_again():
    i, j = axes((2, 2))
    assert at(i * 2 + j, (2, 2), (ZERO, i)) is i

    def model(x, w):
        rows = (x.view(4, 6) @ w).view(2, 2, 8)
        first, second = rows * rows.sum(2, True)
        return (first * second.sigmoid()) @ w.T

    agrees(model, (torch.randn(2, 2, 6), torch.randn(6, 8)))
