"""`bench` and `explain`, and the figures behind them."""

import re
import runpy
from collections import OrderedDict
from html.parser import HTMLParser

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tilewright.cli import bench, roofline, watching
from tilewright.cli.bench import difference
from tilewright.cli.page import page
from tilewright.cli.runs import runs_of
from tilewright.cli.subjects import Subject, of_kernel

SCRIPT = """
import sys, torch, tilewright as tw, tilewright.language as T

@tw.autotune([{"threads": 32}, {"threads": 64}], warmup=1, rep=1)
@tw.jit
def negate(x, threads=32):
    x: T.Tensor[[64], T.float32]
    y = T.empty((64,), T.float32)
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(64):
            y[i] = -x[i]
    return y

negate(torch.ones(64, device="cuda"))
with torch.no_grad():
    tw.accelerate(torch.nn.Tanh())(torch.ones(3, 5, device="cuda"))
sys.exit(0)
"""


@tw.jit(out_idx=[-1])
def triangle(blocks, by_data=False):
    @T.prim_func
    def triangle(a: T.Tensor((64 * blocks, 64), "float16"), c: T.Tensor((64 * blocks, 64), "float32")):
        with T.Kernel(blocks, threads=128) as row:
            tile = T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)  # <script>alert("&")</script>
            steps = T.cast(a[0, 0], "int32") if by_data else row + 1
            for k in T.serial(steps):
                T.copy(a[64 * k, 0], tile)
                T.gemm(tile, tile, total)
            T.copy(total, c[64 * row, 0])

    return triangle


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, name):
        return sum(tag == name for tag, _ in self.tags)


def test_bench_times_what_the_script_itself_called(command):
    done = command("bench", "script.py", files={"script.py": SCRIPT})
    rows = [line.split() for line in done.stdout.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["negate", "float32[64]"], ["Tanh", "float32[3,"]], done.stderr
    assert float(rows[0][2]) > 0 and rows[0][-1] == "(memory)"


@pytest.mark.parametrize(("by_data", "flops"), [(False, 6 * 2 * 64**3), (True, None)])
def test_work_is_counted_through_loops_that_differ_between_blocks(by_data, flops):
    cost = roofline.cost_of(triangle.with_options(target="cpu")(3, by_data), [torch.ones(192, 64).half()], budget=1)
    assert (cost.flops, cost.bytes) == (flops, 192 * 64 * (2 + 4))
    assert (cost.share is None) == by_data


def test_a_gather_counts_only_the_rows_that_it_can_reach():
    @T.prim_func
    def lookup(table: T.Tensor((5000, 32)), rows: T.Tensor((3,), "int32"), out: T.Tensor((3, 32))):
        with T.Kernel(3, threads=32) as k:
            T.copy(table[rows[k], :], out[k, :])

    kernel = tw.compile(lookup, out_idx=-1, target="sim")
    assert roofline.cost_of(kernel, [torch.ones(5000, 32), torch.zeros(3).int()], budget=1).bytes == 3 * 4 * (
        2 * 32 + 1
    )


def test_a_kernels_page_sets_source_beside_cuda_and_keeps_names_as_text():
    kernel = triangle.with_options(target="cuda -arch=sm_90a")(3)
    shown = Page(page("<img src=x>", [of_kernel(kernel, None)]))
    assert '<script>alert("&")</script>' in shown.text and "<img src=x>" in shown.text
    assert not any(tag in ("script", "link") or "src" in attributes for tag, attributes in shown.tags)
    assert all(line in shown.text for line in kernel.get_kernel_source().splitlines())
    assert re.search(r"T\.gemm\(tile, tile, total\)((?! T\.).)*wgmma", shown.text, re.DOTALL)
    assert "tile, 8.0 KiB" in shown.text
    # In a wgmma accumulator, each thread of a quad holds two neighbouring columns.
    cells = [
        attributes["class"] for tag, attributes in shown.tags if re.fullmatch(r"t\d+", attributes.get("class", ""))
    ]
    assert cells[:10] == ["t0", "t0", "t1", "t1", "t2", "t2", "t3", "t3", "t0", "t0"]


def test_an_engines_page_shows_its_graph_and_memory(command, tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    torch.export.save(torch.export.export(module, (torch.randn(4, 8),)), tmp_path / "model.pt2")
    done = command("explain", "-o", "out/page.html", "model.pt2")
    assert done.returncode == 0, done.stderr
    shown = Page((tmp_path / "out" / "page.html").read_text(encoding="utf-8"))
    assert (shown.count("circle"), shown.count("path"), shown.count("rect")) == (2, 1, 0)
    assert "1 intermediate of" in shown.text
    assert "linear" in shown.text and len(re.findall(r"% of the roofline \((memory|compute)\)", shown.text)) == 2
    assert "in eager PyTorch" in shown.text and [x for tag, x in shown.tags if tag == "input" and "checked" not in x]
    links = {attributes["href"] for tag, attributes in shown.tags if tag == "a"}
    assert links and links <= {f"#{attributes.get('id')}" for _, attributes in shown.tags}


DOORS = """
import torch, transformers, tilewright as tw
from torch import nn

def network():
    return nn.Sequential(nn.Sequential(nn.Linear(8, 16), nn.ReLU()), nn.Linear(16, 8))

with torch.no_grad():
    torch.compile(compiled := network(), backend="tilewright")(torch.randn(4, 8))
torch.compile(trained := network(), backend="tilewright")(torch.randn(5, 8)).sum().backward()
assert [len(tw.engines(each)) for each in (compiled, trained)] == [1, 2]
sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = tw.accelerate(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, eos_token_id=None)).eval())
model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=5)
"""


def test_generate_training_and_torch_compile_are_timed_and_explained_with_their_layers(tmp_path, capsys, monkeypatch):
    (script := tmp_path / "doors.py").write_text(DOORS)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(bench, "BUDGET", 1)
    monkeypatch.setattr(watching, "run_script", lambda *_, **__: runpy.run_path(str(script)))
    subjects = watching.subjects_of(str(script), (), is_module=False)
    monkeypatch.setattr(watching, "_is_the_scripts_own", lambda: pytest.fail("the watcher's own work would be timed"))
    bench.print_times(subjects)
    rows = [re.split(r"\s{2,}", line.strip()) for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == ["a graph of torch.compile", "forward and backward", "LlamaForCausalLM.generate"]
    assert max(float(row[-1]) for row in rows[:2]) < 1e-5 and rows[2][-1] == "0% of tokens"
    assert all(float(row[3]) / float(row[2]) == pytest.approx(float(row[4][:-1]), rel=0.1, abs=0.01) for row in rows)
    [inference], [forward, backward], steps = (runs_of(each.call) for each in subjects)
    assert [step.layer for step in inference.steps] == [step.layer for step in forward.steps] == ["0.0", "1"]
    assert {"0.0", "1"} <= {step.layer for step in backward.steps} and steps[-1].count >= 4
    shown = Page(page("doors", subjects[2:], slowest_first=True))
    times = re.findall(r"([\d.]+) µs", shown.text.partition("Plan 1 of")[2].partition("Memory plan")[0])
    assert len(times) > 3 and [*map(float, times)] == sorted(map(float, times), reverse=True)
    assert "model.layers.0.mlp.down_proj" in shown.text and "float32[16, 32]" in shown.text and shown.count("rect")


def test_bench_fails_on_results_that_are_far_from_pytorchs(monkeypatch):
    monkeypatch.setattr(bench, "BUDGET", 1)
    x = torch.tensor([1.0, float("inf"), float("nan")])
    assert difference([x], [x]) == 0 and difference([x.flip(0)], [x]) > 1 and difference([x > 1], [x > 0]) == 1 / 3
    with pytest.raises(tw.TilewrightError, match="results of halved are far"):
        bench.print_times([Subject("halved", x, "cpu", lambda: x / 2, lambda: x)])


def test_a_saved_engine_is_timed_at_its_examples_shape(tmp_path):
    shapes = {"input": {0: torch.export.Dim("batch", max=64)}}
    engine = tw.compile_model(torch.nn.Embedding(9, 4), (torch.ones(7, 3).long(),), dynamic_shapes=shapes, target="cpu")
    engine.save(tmp_path / "model")
    [subject] = watching.subjects_of(str(tmp_path / "model"), (), is_module=False)
    assert subject.inputs == "int64[7, 3]" and subject.call().shape == (7, 3, 4)
    assert "only machine code" in page("saved", [subject])
    with torch.profiler.profile() as profile:
        subject.call()
    assert "embedding" in {event.name for event in profile.events()}


def test_launches_have_their_layers_names_in_pytorchs_profiler(default_target):
    target, device = default_target
    layers = {name: torch.nn.Linear(8, 8) for name in ("première", "second", "third", "fourth")}
    model, x = tw.accelerate(torch.nn.Sequential(OrderedDict(layers)).to(device), target=target), torch.ones(3, 8)
    with torch.no_grad():
        for _ in range(3):
            model(x.to(device))
        with torch.profiler.profile() as profile:
            model(x.to(device))
    assert {f"{name}: linear" for name in layers} <= {event.name for event in profile.events()}


def test_an_export_is_known_by_its_content(tmp_path):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.randn(3),)), tmp_path / "model.pt2")
    renamed = (tmp_path / "model.pt2").rename(tmp_path / "model.bin")
    [subject] = watching.subjects_of(str(renamed), (), is_module=False)
    assert subject.inputs == "float32[3]"
