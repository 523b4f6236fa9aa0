"""`doctor`, `cache`, `compile` and `demo`."""

import os

import pytest
import torch
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli.main import app
from tilewright.runtime import cache
from tilewright.torch_private import pytree


def invoke(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False)


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_the_version_is_printed():
    assert invoke("--version").output == f"{tw.__version__}\n"


def test_the_demo_checks_a_kernel_and_a_model():
    assert invoke("demo").output.count("matches PyTorch") == 2


def test_the_doctor_finds_the_targets_that_work():
    result = invoke("doctor")
    assert result.exit_code == 0 and result.output.endswith("cpu, sim\n") and "ok  NVRTC" in result.output
    assert tw.is_cache_enabled()


def test_the_doctor_says_how_to_mend_what_is_missing(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    output = invoke("doctor").output
    assert "no  C++ compiler" in output and "install g++" in output and "set TILEWRIGHT_CACHE_DIR" in output
    assert "cpu" not in output.splitlines()[-1]


def test_an_export_is_compiled_to_an_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "")  # The command sets it, and this puts it back.
    module, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8)), torch.randn(4, 8)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "model.pt2")
    assert "2 launches" in invoke("compile", str(tmp_path / "model.pt2")).output
    got = tw.load_engine(tmp_path / "model.engine")(x.to("cuda" if torch.cuda.is_available() else "cpu"))
    torch.testing.assert_close(got.cpu(), module(x))
    whole = (tmp_path / "model.pt2").read_bytes()
    for content, message in [(whole[:500], "not a whole file"), (whole.replace(b'{"graph', b"{graph "), "cannot load")]:
        (tmp_path / "model.pt2").write_bytes(content)
        with pytest.raises(tw.TilewrightError, match=message):
            invoke("compile", str(tmp_path / "model.pt2"))
    with pytest.raises(tw.TilewrightError, match="not a whole file"):
        invoke("compile", ".")


def test_an_export_keeps_its_ranges(tmp_path, monkeypatch):
    class Model(torch.nn.Module):
        def forward(self, x, *, more):
            return x[:, ::2] + more["bias"]

    monkeypatch.setenv("TILEWRIGHT_TARGET", "")
    rows, half = torch.export.Dim("rows", min=2, max=50), torch.export.Dim("half", min=2, max=30)
    shapes = {"x": {0: rows, 1: 2 * half}, "more": {"bias": {0: half}}}
    program = torch.export.export(
        Model(), (torch.ones(4, 6),), {"more": {"bias": torch.ones(3)}}, dynamic_shapes=shapes
    )
    torch.export.save(program, tmp_path / "model.pt2")
    takes = "(x=float32[x_0, 2*x_1], more={'bias': float32[x_1]}) for 2 <= x_0 <= 50, 4 <= 2*x_1 <= 60, 2 <= x_1 <= 30"
    assert takes in invoke("compile", str(tmp_path / "model.pt2")).output
    assert takes in invoke("show", str(tmp_path / "model.engine")).output
    x, bias = (torch.randn(shape, device="cuda" if torch.cuda.is_available() else "cpu") for shape in ((50, 22), 11))
    assert torch.equal(tw.load_engine(tmp_path / "model.engine")(x, more={"bias": bias}), x[:, ::2] + bias)


@pytest.mark.parametrize(
    ("home", "name", "field"),
    [
        ("transformers.modeling_outputs", "BaseModelOutput", "last_hidden_state"),
        ("diffusers.models.modeling_outputs", "Transformer2DModelOutput", "sample"),
    ],
)
def test_an_export_compiles_where_its_output_class_is_unknown(home, name, field, tmp_path, monkeypatch):
    kind = getattr(pytest.importorskip(home), name)

    class Model(torch.nn.Module):
        def forward(self, x):
            return kind(x + 1)

    monkeypatch.setenv("TILEWRIGHT_TARGET", "")
    x = torch.randn(3, device="cuda" if torch.cuda.is_available() else "cpu")
    torch.export.save(torch.export.export(Model(), (x,)), tmp_path / "model.pt2")
    monkeypatch.delitem(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE, f"{home}.{name}")
    invoke("compile", str(tmp_path / "model.pt2"))
    assert torch.equal(getattr(tw.load_engine(tmp_path / "model.engine")(x), field), x + 1)


def test_a_machine_builds_for_a_chip_that_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "")
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.randn(3),)), "model.pt2")
    output = invoke(
        "compile", "model.pt2", "--library", "out", "--name", "relu", "-o", "engine", "--target", "cuda -arch=sm_89"
    ).output
    assert "An engine for sm_89" in output and b"sm_89" in (tmp_path / "out" / "librelu.so").read_bytes()
    assert sorted(os.listdir("out")) == ["librelu.so", "relu.h", "relu.safetensors", "relu_source"]


def test_an_export_that_takes_keywords_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "")
    a, b = (torch.randn(3, device="cuda" if torch.cuda.is_available() else "cpu") for _ in range(2))
    torch.export.save(torch.export.export(torch.nn.L1Loss(), (a,), {"target": b}), tmp_path / "model.pt2")
    invoke("compile", str(tmp_path / "model.pt2"))
    torch.testing.assert_close(tw.load_engine(tmp_path / "model.engine")(a, target=b), (a - b).abs().mean())


@pytest.mark.parametrize(
    "words",
    [
        "explain -o script.py script.py",
        "explain -o link.html script.py",
        "explain -o script.py -m script",
        "explain -o model.pt2 script.py",
        "explain -o data.html script.py --input=data.html",
        "compile -o link.html script.py",
        "compile -o ./model.pt2 model.pt2",
    ],
)
def test_no_output_overwrites_an_input(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("script.py", "model.pt2", "data.html"):
        (tmp_path / name).write_text("precious")
    (tmp_path / "link.html").hardlink_to(tmp_path / "script.py")
    with pytest.raises(tw.TilewrightError, match="would overwrite"):
        invoke(*words.split())
    assert {path.read_text() for path in tmp_path.iterdir()} == {"precious"}


def test_clearing_the_cache_spares_other_files(folder):
    cache.cached(["key"], lambda: bytes(1 << 20))
    (folder / "ab").mkdir(exist_ok=True)
    (folder / "ab" / "notes.txt").touch()
    assert "1 entries, 1.0 of 2048 MiB" in invoke("cache").output
    assert "0 entries" in invoke("cache", "--clear").output
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["notes.txt"]


def test_the_cache_keeps_to_its_limit_and_keeps_what_is_used(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "1")
    cache.store(["used"], b"often")
    for number in range(200):
        cache.store([str(number)], os.urandom(20_000))
        assert cache.load(["used"]) == b"often"
    assert 0.9 < sum(status.st_size for status in cache.entries().values()) / 2**20 < 1.2
    assert cache.load(["0"]) is None and cache.load(["199"]) is not None
