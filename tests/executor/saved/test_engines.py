"""An engine that is saved and loaded gives the same bits, and what cannot be stored or read is refused."""

import copy
import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import tilewright as tw
from tilewright.executor.saved import file

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32
FORMAT_1 = Path(__file__).parent / "format_1"
Pair = namedtuple("Pair", "low high")


class Output(OrderedDict):
    """Like the output classes of diffusers and transformers."""


@dataclass
class Extras:
    pair: Pair
    note: str


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(10, 16), nn.Conv2d(16, 16, 3, padding=1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, image, *, tokens, scale=1.0):
        self.calls += 1
        y = self.conv(image + self.table(tokens)[:, :, None, None]) * scale + self.calls
        return Output(sample=y, rest=[Extras(Pair(y, None), "text"), {"scale": scale}])


def arguments(batch, seed=0):
    torch.manual_seed(seed)
    image = torch.randn(batch, 16, 6, 5, dtype=DTYPE, device=DEVICE)
    return (image,), {"tokens": torch.randint(10, (batch,), device=DEVICE), "scale": 0.5}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """An engine for a range of batch sizes, its module, and its file."""
    module, path = Net().to(DEVICE, DTYPE), tmp_path_factory.mktemp("saved") / "net.engine"
    batch = {0: torch.export.Dim("batch", min=1, max=16)}
    engine = tw.compile_model(module, *arguments(2), dynamic_shapes={"image": batch, "tokens": batch})
    engine.save(path)
    return engine, module, path


def test_a_loaded_engine_gives_the_same_bits_and_carries_its_state_across_shapes(saved):
    engine, module, path = saved
    module.calls.zero_()
    loaded, pairs = tw.load_engine(path), []
    for seed, batch in enumerate([2, 3, 1, 2, 16, 2]):
        args, kwargs = arguments(batch, seed)
        pairs.append((loaded(*args, **kwargs), engine(*args, **kwargs)))
    assert all(torch.equal(got.sample, wanted["sample"]) for got, wanted in pairs)
    got = pairs[0][0]
    extras, options = got["rest"]
    assert got[0] is got.sample is extras.pair.low and extras.pair[1] is None
    assert (extras.note, options) == ("text", {"scale": 0.5})


def test_weights_are_stored_once_and_only_in_the_form_that_is_read(saved):
    with file.read(saved[2]) as (manifest, _, state):
        stored = sum(tensor.numel() for tensor in state.values())
    assert len(manifest["plans"]) == 2 and stored == sum(each.nbytes for each in saved[1].state_dict().values())


def test_a_new_process_needs_neither_the_model_nor_a_compiler(saved, tmp_path):
    args, kwargs = arguments(2)
    wanted = tw.load_engine(saved[2])(*args, **kwargs).sample
    safetensors.torch.save_file({"x": args[0], "tokens": kwargs["tokens"], "y": wanted.contiguous()}, tmp_path / "io")
    script = f"""
import sys, safetensors.torch, torch, tilewright as tw
tw.runtime.nvrtc._compile = None
io = safetensors.torch.load_file("io", device="{DEVICE}")
assert torch.equal(tw.load_engine(sys.argv[1])(io["x"], scale=0.5, tokens=io["tokens"]).sample, io["y"])
assert "torch._dynamo" not in sys.modules  # It takes seconds to import.
"""
    environment = os.environ | {"CXX": "no-such-compiler", "TILEWRIGHT_DISABLE_CACHE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # The script runs in another folder.
    subprocess.run([sys.executable, "-c", script, saved[2]], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda image, kwargs: (image[:1], kwargs), r"`tokens` \(`batch`\) is 2, but `batch` is 1"),
        (lambda image, kwargs: (image.repeat(9, 1, 1, 1), kwargs), r"is 18, outside its declared range \[1, 16\]"),
        (lambda image, kwargs: (image[..., :4], kwargs), r"compiled for \(batch, 16, 6, 5\)"),
        (lambda image, kwargs: (image.double(), kwargs), "has dtype torch.float64"),
        (lambda image, kwargs: (image, kwargs | {"scale": 0.25}), r"saved for .*\[batch, 16.* given .*scale=0.25"),
        (lambda image, kwargs: (image, kwargs | {"other": 1}), "do not fit"),
        (lambda image, kwargs: (image.to("meta"), kwargs), "is on device meta"),
        (lambda image, kwargs: (image.requires_grad_(), kwargs), "requires gradients"),
    ],
)
def test_a_call_that_was_not_saved_is_refused(saved, change, message):
    (image,), kwargs = arguments(2)
    image, kwargs = change(image, kwargs)
    with pytest.raises(tw.TilewrightError, match=message):
        tw.load_engine(saved[2])(image, **kwargs)


@pytest.mark.skipif(DEVICE == "cuda", reason="only the cpu target checks indices")
def test_an_index_out_of_range_is_still_refused(saved):
    args, kwargs = arguments(2)
    with pytest.raises(tw.TilewrightError, match="index 10 is out of range"):
        tw.load_engine(saved[2])(*args, **kwargs | {"tokens": torch.tensor([0, 10])})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data.replace(b'engine_format":"2"', b'engine_format":"3"'), "has format 3"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "does not match its checksum"),
        (lambda data: data[:-1].replace(b'format":"2"', b'format":"1"') + bytes([data[-1] ^ 1]), "its checksum"),
        (lambda data: data.replace(b'kernel\\":0', b'kernel\\":1'), "is damaged"),
        (lambda data: data.replace(b"\x7fELF", b"\x7fELG"), "is damaged"),
        (lambda data: data.replace(b',"state/0/', b',"state/9/'), "lacks `state/0/"),
        (lambda data: safetensors.torch.save({"x": torch.ones(1)}), "not a saved engine"),
    ],
)
def test_a_bad_file_is_refused(saved, tmp_path, damage, message):
    (tmp_path / "bad").write_bytes(damage(saved[2].read_bytes()))
    with pytest.raises(tw.TilewrightError, match=message):
        tw.load_engine(tmp_path / "bad")


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(saved, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "old").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(tw.TilewrightError, match="No space left"):
        saved[0].save(tmp_path / "old")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_every_chunk_of_a_weight_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "CHUNK_BYTES", 100)
    path, weight = tmp_path / "engine", torch.randint(256, (1000,), dtype=torch.uint8)
    file.write(path, {}, {}, {"state/empty": weight[:0], "state/weight": weight})
    with file.read(path) as (_, _, state):
        assert torch.equal(state["state/weight"], weight)
    whole = path.read_bytes()
    for back in range(2, 1000, 99):
        path.write_bytes(whole[:-back] + bytes([whole[-back] ^ 0x40]) + whole[1 - back :])
        with pytest.raises(tw.TilewrightError, match="`state/weight` does not match"), file.read(path):
            pass


@pytest.fixture(params=["unnamed drafts", "named drafts"])
def has_unnamed_drafts(request, monkeypatch, tmp_path):
    if request.param == "named drafts":
        monkeypatch.setattr(os, "O_TMPFILE", 0)  # Opening then fails, as on a file system without the feature.
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        return False
    return True


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_save_follows_a_link_and_keeps_the_permissions(saved, tmp_path, has_unnamed_drafts, mode):
    link, real, plain = tmp_path / "link", tmp_path / "real", tmp_path / "plain"
    link.symlink_to("real")
    plain.touch()
    saved[0].save(link)
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(mode)
    os.utime(real, (0, 0))
    saved[0].save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == mode and real.stat().st_mtime > 0
    assert sorted(tmp_path.iterdir()) == [link, plain, real] and tw.load_engine(link)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        file.write(pipe, {}, {"code/0": b"text"}, {})
        assert reader.read().endswith(b"text") and pipe.is_fifo()


def test_a_killed_save_leaves_no_draft(tmp_path, has_unnamed_drafts):
    def save():
        file.write(tmp_path / "engine", {}, {"code/0": bytes(1 << 16)}, {})

    def die_while_saving():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        save()

    writer = multiprocessing.get_context("fork").Process(target=die_while_saving)
    writer.start()
    writer.join(60)
    assert writer.exitcode == -signal.SIGXFSZ and len(list(tmp_path.iterdir())) == (not has_unnamed_drafts)
    save()
    assert list(tmp_path.iterdir()) == [tmp_path / "engine"]


def test_a_dropped_engine_gives_back_its_code(tmp_path):
    def libraries():
        gc.collect()
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "/tilewright-" in line}

    x = torch.randn(40, 64)
    tw.compile_model(nn.Linear(64, 64), (x,), target="cpu").save(tmp_path / "engine")
    before, loaded = libraries(), tw.load_engine(tmp_path / "engine")
    assert libraries() > before and loaded(x).shape == x.shape
    del loaded
    assert libraries() == before


def test_a_save_holds_the_weights_as_they_are_now(saved, tmp_path):
    engine, module, _ = saved
    with torch.no_grad():
        module.conv.weight.mul_(2)
    engine.save(tmp_path / "new")
    args, kwargs = arguments(2)
    assert torch.equal(tw.load_engine(tmp_path / "new")(*args, **kwargs).sample, engine(*args, **kwargs)["sample"])
    with torch.no_grad():
        module.conv.weight.div_(2)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def test_keywords_come_in_any_order_and_a_field_may_have_a_methods_name(tmp_path):
    a, b = torch.randn(2, 3, device=DEVICE)
    module = Function(lambda *, values, keys: Output(values=values + 1, items=keys))
    tw.compile_model(module, (), {"values": a, "keys": a}).save(tmp_path / "engine")
    found = tw.load_engine(tmp_path / "engine")(keys=b, values=a)
    torch.testing.assert_close((found.values, copy.copy(found).items, found[1]), (a + 1, b, b))
    assert repr(found).startswith("Record({'values': tensor(")


def test_an_input_is_updated_in_place_and_views_may_lie_anywhere(tmp_path):
    x, total = torch.randn(7, 9, device=DEVICE), torch.zeros(8, device=DEVICE)
    module = Function(lambda x, total: (total.add_(x[3, 1:]) * 2, x[:0]))
    tw.compile_model(module, (x, total)).save(tmp_path / "engine")
    loaded, x = tw.load_engine(tmp_path / "engine"), torch.randn(9, 7, device=DEVICE).t()
    for calls in (1, 2, 3):
        torch.testing.assert_close((*loaded(x, total), total), (2 * calls * x[3, 1:], x[:0], calls * x[3, 1:]))


class Foreign:
    """An array of some other library."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_numpy_and_dlpack_arrays_stand_for_tensors(tmp_path):
    x, total = torch.randn(2, 8, device=DEVICE).unbind()
    tw.compile_model(Function(lambda x, total: total.add_(x) * 2), (x.clone(), total.clone())).save(tmp_path / "engine")
    loaded, plain = tw.load_engine(tmp_path / "engine"), x.cpu().numpy()
    frozen = np.frombuffer(plain.tobytes(), np.float32)
    for array in (plain, frozen, plain[::-1].copy()[::-1], plain.astype(">f4"), Foreign(x)):
        total = np.ones(8, np.float32)
        assert torch.equal(loaded(array, total), (x + 1) * 2) and np.array_equal(total, plain + 1)
    with pytest.raises(tw.TilewrightError, match="is updated in place, but cannot be written"):
        loaded(plain, frozen)
    with pytest.raises(tw.TilewrightError, match="cannot be shared through DLPack"):
        loaded(plain.astype(object), total)


def test_an_update_is_counted_and_may_not_overlap_another_input(tmp_path):
    x, total = torch.randn(2, 8, device=DEVICE).unbind()
    tw.compile_model(Function(lambda x, total: total.add_(x) + x), (x.clone(), total.clone())).save(tmp_path / "engine")
    loaded, total = tw.load_engine(tmp_path / "engine"), total.clone()
    version = total._version
    loaded(x, total)
    assert total._version > version
    with pytest.raises(tw.TilewrightError, match="overlaps"):
        loaded(total, total)


def test_lists_and_dicts_are_changed_as_the_module_changes_them(tmp_path):
    def step(x, state, *, window):
        state["total"] = state["total"] + x
        state["inner"][1][:] = reversed(state["inner"][1])
        state["flag"] = (state.pop("flag")[0], 0.5)
        window.append(x)
        return window.pop(0) + state["total"]

    def start():
        x, y, z = (torch.full((3,), value, device=DEVICE) for value in (1.0, 2.0, 3.0))
        return {"total": x, "inner": [None, [y, z]], "flag": (True, 0.5)}, [x * 4, x * 5]

    (state, window), (eager_state, eager_window) = start(), start()
    tw.compile_model(Function(step), (window[0] * 2, state), {"window": window}).save(tmp_path / "engine")
    loaded, inner = tw.load_engine(tmp_path / "engine"), state["inner"][1]
    for x in torch.randn(3, 3, device=DEVICE):
        found, wanted = loaded(x, state, window=window), step(x, eager_state, window=eager_window)
        torch.testing.assert_close((found, state["total"], window), (wanted, eager_state["total"], eager_window))
        torch.testing.assert_close(inner, eager_state["inner"][1])
        assert window[-1] is x and state["inner"][1] is inner and state["flag"] == (True, 0.5)


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.linalg.inv, "calls PyTorch for `aten.linalg_inv"),
        (lambda x: slice(x, None), "cannot take or return a slice"),
    ],
)
def test_what_cannot_be_stored_is_refused(function, message, tmp_path):
    engine = tw.compile_model(Function(function), (torch.eye(2, device=DEVICE),))
    with pytest.raises(tw.TilewrightError, match=message):
        engine.save(tmp_path / "engine")
    assert not list(tmp_path.iterdir())


def test_a_module_is_saved_as_it_is_now(tmp_path):
    module = Function(torch.neg)
    engine = tw.compile_model(module, (torch.eye(2, device=DEVICE),))
    module.function = torch.abs
    engine.save(tmp_path / "engine")
    assert tw.load_engine(tmp_path / "engine")(-torch.ones(2, 2, device=DEVICE)).sum() == 4


# ---- Files that release 0.1 wrote. They are never to be written again. ----


class Frozen(nn.Module):
    """The model in format_1/. Its numbers are small and whole, so that every target gives exactly one answer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(4 * 64).remainder(3).view(4, 64).half())
        self.register_buffer("weight", (torch.arange(64 * 64).remainder(5).view(64, 64) - 2).half())
        self.register_buffer("total", torch.ones(64, 64))

    def forward(self, tokens, x, shift=0.0):
        self.total += nn.functional.linear(x + nn.functional.embedding(tokens, self.table), self.weight)
        return Output(total=self.total + shift, rest=(None, [1, "a"], {"pair": Pair(x + 1, True)}))


def frozen_inputs(device):
    return torch.arange(64, device=device) % 4, torch.eye(64, device=device).half()


@pytest.mark.parametrize("name", ["cpu", "sm_80", "sm_90a"])
def test_format_1_still_loads(name):
    """The cpu engine names a processor that does not exist, so everywhere it is built from the source that it holds."""
    major = torch.cuda.get_device_capability()[0] if DEVICE == "cuda" else None
    if name != "cpu" and name[3] != str(major):
        with pytest.raises(tw.TilewrightError, match=f"saved for {name}" if major else "driver|GPU"):
            tw.load_engine(FORMAT_1 / f"{name}.engine")
        return
    loaded, module = tw.load_engine(FORMAT_1 / f"{name}.engine"), Frozen()
    for _ in range(3):
        got = loaded(*frozen_inputs("cpu" if name == "cpu" else "cuda"), shift=0.5)
        wanted = module(*frozen_inputs("cpu"), shift=0.5)
        assert torch.equal(got.total.cpu(), wanted["total"]) and got.rest[:2] == wanted["rest"][:2]
        assert torch.equal(got.rest[2]["pair"].low.cpu(), wanted["rest"][2]["pair"].low)
