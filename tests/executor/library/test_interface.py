"""A library does what its engine does, and refuses all else with an error that names the cause."""

import copy
import os
import subprocess
import threading
from ctypes import byref, c_size_t, c_void_p

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.compiler.test_torch_op import accumulator, scale
from tests.executor.library.binding import CPU, CUDA, DLDataType, Failure, Library, dl_tensor
from tests.executor.library.sanitizers import stress
from tilewright.runtime import cxx

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it is about the cpu target")
on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")


class Counter(nn.Module):
    """It has tied weights, one that is not row-major, state, and a constant that the setup computes."""

    def __init__(self):
        super().__init__()
        self.table, self.head, self.mix = nn.Embedding(40, 32), nn.Linear(32, 40), nn.Parameter(torch.randn(32, 32).T)
        self.head.weight = self.table.weight
        self.register_buffer("calls", torch.zeros(40))

    def forward(self, ids, weights):
        self.calls += 1
        x = (self.table(ids) * weights[..., None]) @ self.mix
        ramp = torch.arange(40.0, device=x.device).cumsum(0)
        return {"logits": self.head(x) + self.calls * ramp, "extra": [x.sum(1)]}


def tokens(*shape):
    return torch.randint(40, shape, device=DEVICE), torch.randint(1, 3, shape, device=DEVICE)


def exported(folder, module, *inputs, name=None, **options):
    engine = tw.compile_model(module.to(DEVICE), inputs, **options)
    engine.export_library(folder, name)
    return engine


def assert_same(found, wanted):
    wanted = torch.utils._pytree.tree_leaves(wanted)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    torch.manual_seed(0)
    folder, module = tmp_path_factory.mktemp("libraries") / "counter", Counter()
    sizes = {0: Dim("batch", min=2, max=9), 1: Dim("length", min=2, max=300)}
    return folder, module, exported(folder, module, *tokens(4, 6), dynamic_shapes=(sizes, sizes))


@pytest.fixture
def library(built):
    found = Library(built[0])
    yield found
    found.close()


@pytest.fixture
def module(built):
    before = copy.deepcopy(built[1].state_dict())
    yield built[1]
    built[1].load_state_dict(before)


@pytest.fixture
def engine(built, module):
    return built[2]


def test_a_library_describes_itself(library):
    batch, length = ("batch", 2, 9, 1), ("length", 2, 300, 1)
    assert {name: x.ranges for name, x in library.inputs.items()} == {
        "ids": [batch, length],
        "weights": [batch, length],
    }
    outputs = {"logits": [batch, length, ("", 40, 40, 1)], "extra[0]": [batch, ("", 32, 32, 1)]}
    assert {name: x.ranges for name, x in library.outputs.items()} == outputs
    updated = {name: x.is_updated for name, x in library.weights.items()}
    assert updated == {"mix": 0, "table.weight": 0, "head.weight": 0, "head.bias": 0, "calls": 1}


def test_the_weights_are_an_ordinary_safetensors_file(library, module):
    stored = safetensors.torch.load_file(library.weights_path, device=DEVICE)
    assert torch.equal(stored["table.weight"], module.table.weight) and "head.weight" not in stored


def test_shapes_that_are_new_or_recur_get_the_engines_bits(library, engine):
    for shape in [(2, 2), (9, 300), (3, 17), (5, 64)] * 5:
        inputs = tokens(*shape)
        assert_same(library(*inputs), engine(*inputs))


def test_each_context_has_its_own_state(library, engine):
    inputs, other = tokens(3, 5), library.new_context()
    first, second = engine(*inputs), engine(*inputs)
    assert_same(library(*inputs), first)
    assert_same(library(*inputs, context=other), first)
    assert_same(library(*inputs), second)
    library.call("reset_context", library.context)
    assert_same(library(*inputs), first)
    library.call("free_context", other)


def test_contexts_run_at_once(library, engine):
    inputs, found = tokens(9, 200), []
    wanted = [engine(*inputs) for _ in range(8)]

    def work():
        context, stream = library.new_context(), torch.cuda.Stream() if DEVICE == "cuda" else None
        outputs = [library.prepare(*inputs, device=DEVICE)[0] for _ in wanted]
        for each in outputs:
            library.run(inputs, each, context=context, stream=stream.cuda_stream if stream else 0)
        library.call("free_context", context)
        found.append(outputs)

    torch.get_device_module(DEVICE).synchronize()
    threads = [threading.Thread(target=work) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert len(found) == 3
    for outputs in found:
        assert_same([x for each in outputs for x in each], wanted)


def test_the_caller_may_supply_the_workspace(library, engine):
    inputs = tokens(4, 30)
    outputs, size = library.prepare(*inputs, device=DEVICE)
    workspaces = [torch.full((size,), 255, dtype=torch.uint8, device=DEVICE) for _ in range(2)]
    with pytest.raises(
        Failure, match=f"OUT_OF_MEMORY: the workspace has {size - 1} bytes, but these shapes need {size}"
    ):
        library.run(inputs, outputs, workspace=workspaces[0][:-1])
    for workspace in [*workspaces, None] * 2:
        assert_same(library.run(inputs, outputs, workspace=workspace), engine(*inputs))
    assert (workspaces[1] != 255).any()


@on_gpu
def test_a_run_can_be_captured(library, engine):
    inputs, graph = tokens(4, 30), torch.cuda.CUDAGraph()
    outputs, size = library.prepare(*inputs, device=DEVICE)
    workspace = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    with torch.cuda.graph(graph):
        library.run(inputs, outputs, workspace=workspace, stream=torch.cuda.current_stream().cuda_stream)
    for _ in range(2):
        graph.replay()
        assert_same(outputs, engine(*inputs))


@torch.no_grad()
def test_a_weight_is_replaced_by_name(library, engine, module):
    inputs = tokens(3, 5)
    for _ in range(4):
        assert_same(library(*inputs), engine(*inputs))
    library.set_weight("head.weight", module.table.weight.normal_().detach())
    library.set_weight("mix", module.mix.normal_().detach().cpu().contiguous())
    assert_same(library(*inputs), engine(*inputs))
    with pytest.raises(Failure, match="has no weight `mixture`"):
        library.set_weight("mixture", torch.zeros(32, 32))
    with pytest.raises(Failure, match=r"weight `mix` has shape \(32, 31\), but must have \(32, 32\)"):
        library.set_weight("mix", torch.zeros(32, 31))
    assert_same(library(*inputs), engine(*inputs))


@on_cpu
@torch.no_grad()
def test_a_weight_whose_value_is_compiled_in_cannot_be_replaced(tmp_path):
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.shift = nn.Buffer(torch.tensor(2.0)), nn.Buffer(torch.tensor(1.0))

        def forward(self, x):
            return (x * self.gain + self.shift) * float(self.gain)

    exported(tmp_path / "gain", Gain(), torch.randn(3))
    assert [*Library(tmp_path / "gain", "gain").weights] == ["shift"]


WRONG_TENSORS = [
    (0, {"dtype": DLDataType(0, 32, 1)}, "input `ids` has dtype int32, but must have int64"),
    (2, {"dtype": DLDataType(4, 16, 1)}, "output `logits` has dtype bfloat16, but must have float32"),
    (1, {"ndim": 1}, "input `weights` has rank 1, but must have rank 2"),
    (0, {"shape": (10, 5)}, r"dimension 0 of input `ids` is 10, outside its range \[2, 9\]"),
    (1, {"shape": (3, 4)}, "dimension 1 of input `weights` is 4, but `length` is 5 in input `ids`"),
    (3, {"shape": (3, 31)}, r"output `extra\[0\]` has shape \(3, 31\), but must have \(3, 32\)"),
    (0, {"strides": (1, 3)}, r"input `ids` has strides \(1, 3\), but must have \(5, 1\)"),
    (0, {"device_type": CPU if DEVICE == "cuda" else CUDA}, "input `ids` is on (the CPU|GPU 0), but the model is on"),
    (1, {"data": None}, "the data of input `weights` is a null pointer"),
    (0, {"shape": None}, "the shape of input `ids` is a null pointer"),
    (2, {"byte_offset": 2}, "output `logits` must start at a multiple of"),
]


def test_wrong_arguments_are_named_and_change_nothing(library, engine):
    inputs = tokens(3, 5)
    tensors = [*inputs, *library.prepare(*inputs, device=DEVICE)[0]]
    overlap = 3, {"data": tensors[2].data_ptr()}, r"output `extra\[0\]` overlaps output `logits`"
    on_host = 0, {"data": torch.zeros(3, 5).long().data_ptr()}, "input `ids` does not lie in the memory of the model's"
    for position, fields, message in [*WRONG_TENSORS, overlap, *[on_host] * (DEVICE == "cuda")]:
        given = [dl_tensor(x, **fields) if k == position else x for k, x in enumerate(tensors)]
        with pytest.raises(Failure, match=f"INVALID_ARGUMENT: {message}"):
            library.run(given[:2], given[2:])
        assert_same(library(*inputs), engine(*inputs))
    with pytest.raises(Failure, match="the model has 2 inputs, not 1"):
        library.run(tensors[:1], tensors[2:])
    with pytest.raises(Failure, match="the model has 2 outputs, not 1"):
        library.run(tensors[:2], tensors[3:])


def test_null_pointers_are_refused(library):
    none, two, place = None, c_size_t(2), byref(c_void_p())
    calls = {
        "signature": ("describe", none),
        "weights_path": ("load", 1, none, 0, place),
        "model": ("create_context", none, 0, place),
        "context": ("run", none, none, two, none, two, none, two, none),
        "inputs": ("run", library.context, none, two, none, two, none, two, none),
        "name": ("set_weight", library.model, none, none),
        "value": ("set_weight", library.model, b"mix", none),
    }
    for name, arguments in calls.items():
        with pytest.raises(Failure, match=f"`{name}` is a null pointer"):
            library.call(*arguments)
    library.call("free", none)


@on_cpu
def test_an_index_out_of_range_is_quoted(library, engine):
    ids, weights = tokens(3, 5)
    with pytest.raises(Failure, match="index 40 is out of range in `embedding`, which selects from 40 entries"):
        library(ids.index_fill(1, torch.tensor(4), 40), weights)
    assert_same(library(ids, weights), engine(ids, weights))


def test_a_load_that_fails_names_the_cause(library, module, tmp_path):
    content, path = library.weights_path.read_bytes(), tmp_path / "weights"
    at = content.index(module.head.bias.detach().cpu().numpy().tobytes())
    damaged = {
        content[:-1]: "is truncated",
        b"": "is truncated",
        content + b" ": "is damaged",
        content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]: "is damaged.*`head.bias` does not match",
        content.replace(b"F32", b"I32", 1): "is damaged.*`the header` does not match",
    }
    for wrong, message in damaged.items():
        path.write_bytes(wrong)
        with pytest.raises(Failure, match=f"INVALID_WEIGHTS: {path} {message}"):
            library.load(path)
    os.mkfifo(tmp_path / "pipe")
    for wrong, message in {"absent": "cannot be read: No such file", ".": "is not a file", "pipe": "is not a"}.items():
        with pytest.raises(Failure, match=f"INVALID_WEIGHTS: .* {message}"):
            library.load(tmp_path / wrong)
    with pytest.raises(Failure, match=r"WRONG_DEVICE: .* 99"):
        library.load(device=99)
    with pytest.raises(Failure, match="has version 1 of the interface, not 2"):
        library.load(version=2)


@on_cpu
def test_fuzzed_tensors_and_files_are_refused_under_sanitizers(built, tmp_path):
    stress(built[0], tmp_path, "address,undefined", tensor_rounds=5000, file_rounds=1000)


class Oddities(nn.Module):
    """It calls tile kernels, updates an input, and has a result whose rank varies. Its names try to be C."""

    NAMES = '*/ #error "\\\n??/ %n%s é', "__metadata__"

    def __init__(self):
        super().__init__()
        for name in self.NAMES:
            self.register_buffer(name, torch.randn(8))

    def forward(self, inputs):
        (x, total), (shift, state) = inputs.values(), self.buffers()
        old, signs = accumulator(8)(state, total + shift)
        total += 1
        return {
            self.NAMES[0]: scale(x.T.contiguous().T[:, :8].contiguous(), -2.5, power=2).squeeze(),
            "old": old + signs,
        }


def test_tile_kernels_run_names_stay_data_and_two_models_share_a_process(tmp_path, library, engine):
    name, module = Oddities.NAMES[0], Oddities()
    example = {name: torch.randn(3, 9, device=DEVICE), "total": torch.randn(8, device=DEVICE)}
    sizes = {name: {0: Dim("rows", min=0, max=5)}, "total": None}
    odd = exported(tmp_path / "7 dwarfs", module, example, dynamic_shapes=(sizes,))
    other, eager, inputs = Library(tmp_path / "7 dwarfs", "model_7_dwarfs"), copy.deepcopy(module), tokens(2, 3)
    assert ([*other.outputs], [*other.weights]) == ([name, "old"], [*Oddities.NAMES])
    assert {key: x.is_updated for key, x in other.inputs.items()} == {f"inputs[{name!r}]": 0, "inputs['total']": 1}
    for rows in (5, 0, 1, 2, 2, 2, 2):
        x, totals = torch.randn(rows, 9, device=DEVICE), [example["total"].clone() for _ in range(3)]
        found = other(x, totals[0])
        assert_same([*found, totals[0]], (odd({name: x, "total": totals[1]}), totals[1]))
        torch.testing.assert_close(found, [*eager({name: x, "total": totals[2]}).values()])
        assert_same(library(*inputs), engine(*inputs))
    with pytest.raises(Failure, match="%n%s") as failure:
        other.set_weight(name, torch.zeros(9))
    assert name in str(failure.value)
    other.close()
    (tmp_path / "both.cpp").write_text(f'#include "{library.folder}/counter.h"\n#include "7 dwarfs/model_7_dwarfs.h"\n')
    subprocess.run(["c++", "-Wall", "-pedantic", "-Werror", "-fsyntax-only", "both.cpp"], cwd=tmp_path, check=True)


@on_cpu
def test_too_little_memory_is_an_error(tmp_path):
    class Outer(nn.Module):
        def forward(self, x):
            return (x[:, None] * x).cumsum(0)[-1]

    engine = tw.compile_model(Outer(), (torch.randn(4),), dynamic_shapes=({0: Dim("n", min=2, max=2**24)},))
    engine.export_library(tmp_path, "outer")
    library, x, huge = Library(tmp_path, "outer"), torch.randn(5), torch.empty(2**24)
    assert library.prepare(huge)[1] >= 2**50
    with pytest.raises(Failure, match=r"OUT_OF_MEMORY: there is not enough memory for \d+ bytes of workspace"):
        library(huge)
    assert_same(library(x), engine(x))


@torch.no_grad()
def test_an_accelerated_module_exports_the_regions_that_it_met(tmp_path):
    module = tw.accelerate(nn.Sequential(nn.Tanh()))
    for rows in (1, 4):
        module(torch.randn(rows, 3, device=DEVICE))
    tw.engines(module)[0].export_library(tmp_path, "met")
    library, x = Library(tmp_path, "met"), torch.randn(7, 5, device=DEVICE)
    assert [(name, low) for name, low, *_ in library.inputs["input"].ranges] == [
        ("input.shape[0]", 1),
        ("input.shape[1]", 2),
    ]
    assert_same(library(x), module(x))
    with pytest.raises(Failure, match=r"inputs of shape \(1073741824, 4\) have no plan"):
        library.prepare(dl_tensor(x, shape=(2**30, 4)))


def test_a_weight_that_shares_a_part_of_its_memory_cannot_be_replaced(tmp_path):
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(DEVICE)
    module[0].bias = nn.Parameter(module[0].weight.detach()[1])
    exported(tmp_path, module, torch.randn(2, 4, device=DEVICE), name="shared")
    assert [*Library(tmp_path, "shared", loads=False).weights] == ["1.weight", "1.bias"]


class Scaled(nn.Module):
    def forward(self, x, factor=2):
        return x * factor


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_what_cannot_be_a_library_is_refused_and_nothing_is_written(tmp_path):
    class Inverse(nn.Module):
        def forward(self, x):
            return torch.linalg.matrix_exp(x)

    x = torch.randn(3, 3, device=DEVICE)
    with pytest.raises(tw.TilewrightError, match=r"calls PyTorch for `aten\.linalg_matrix_exp`"):
        exported(tmp_path / "library", Inverse(), x)
    engine = tw.compile_model(Scaled(), (x,))
    with pytest.raises(tw.TilewrightError, match="cannot name a library"):
        engine.export_library(tmp_path / "library", "a; b")
    (tmp_path / "mine_source").mkdir()
    safetensors.torch.save_file({"weight": x}, tmp_path / "model.safetensors")
    for name in ("mine", "model"):
        with pytest.raises(tw.TilewrightError, match="would replace"):
            engine.export_library(tmp_path, name)
    engine(x, 3)
    with pytest.raises(tw.TilewrightError, match="a library is called in one way, but the engine has 2"):
        engine.export_library(tmp_path / "library")
    assert sorted(os.listdir(tmp_path)) == ["mine_source", "model.safetensors"]


def test_an_export_replaces_only_its_own_files_and_only_when_it_succeeds(tmp_path, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    (tmp_path / "notes").write_text("mine")
    engine, before = exported(tmp_path, Scaled(), torch.randn(3, device=DEVICE), name="twice"), files()
    with monkeypatch.context() as patch, pytest.raises(tw.TilewrightError, match="`no-such-cc` does not start"):
        patch.setenv("CC", "no-such-cc")
        engine.export_library(tmp_path, "twice")
    assert files() == before
    (tmp_path / "twice_source" / "model.o").write_text("stale")
    engine.export_library(tmp_path, "twice")
    assert files().keys() == before.keys()


@on_cpu
@pytest.mark.skipif(os.uname().machine != "x86_64" or "fma4" in cxx.processor_features(), reason="it needs no FMA4")
def test_a_cpu_that_lacks_a_feature_is_refused(tmp_path):
    exported(tmp_path, Scaled(), torch.randn(3), name="twice")
    subprocess.run(["make", "-s", "ARCH=-mfma4", "CFLAGS=-O0"], cwd=tmp_path / "twice_source", check=True)
    with pytest.raises(Failure, match="WRONG_DEVICE: the library was built for a CPU with fma4"):
        Library(tmp_path, "twice", binary=tmp_path / "twice_source" / "libtwice.so")
