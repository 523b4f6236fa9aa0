"""A compiled module and its eager twin agree, whatever is done to them and whatever they do to themselves."""

import copy
import functools
import gc
import io
import itertools
import logging
import random
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.testing import assert_close

import tilewright as tw
from tests.graph.helpers import Function
from tilewright.graph.engine import engine as engine_module

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("error:.*runs in PyTorch")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def plans(monkeypatch):
    made, make_plan = [], engine_module.make_plan
    monkeypatch.setattr(engine_module, "make_plan", lambda *args: made.append(1) or make_plan(*args))
    return made


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def through(door, module, *args):
    return tw.accelerate(module) if door == "accelerate" else tw.compile_model(module, args)


def make_stateful():
    """Each twin has a class, a closure and a settings object of its own."""
    offset = 0.0

    class Options:
        def __init__(self):
            self.gains, self.table = [1.0, 1.0], np.ones(2)

    class Stateful(nn.Module):
        temperature = 1.0

        def __init__(self):
            super().__init__()
            self.linear, self.options = nn.Linear(4, 4), Options()
            self.heads = nn.ModuleDict({"a": nn.Tanh(), "b": nn.ReLU()})
            self.register_buffer("hidden", torch.zeros(4))
            self.register_buffer("calls", torch.zeros(()))
            self.unread, self.last, self.handles = 0, None, []

        def forward(self, x):
            y = self.linear(x) * self.options.gains[1] + offset + float(self.options.table[0])
            for head in self.heads.values():
                y = head(y - 0.5)
            self.hidden = self.hidden / 2 + y[0]
            self.calls += 1
            self.last = y
            return y / self.temperature + self.hidden + getattr(self, "extra", 0.0) + self.calls * self.training

        def set_offset(self, value):
            nonlocal offset
            offset = value

    return Stateful().to(DEVICE)


def toggle_hook(module, _):
    if module.handles:
        module.handles.pop().remove()
    else:
        module.handles.append(module.linear.register_forward_hook(lambda _, args, out: -out))


EDITS = [
    lambda m, v: m.set_offset(v),
    lambda m, v: setattr(type(m), "temperature", v),
    lambda m, v: setattr(m.options, "gains", [0.0, v]),
    lambda m, v: m.options.table.fill(v),
    lambda m, v: vars(m).pop("extra") if "extra" in vars(m) else setattr(m, "extra", v),
    lambda m, v: m.heads.update({(name := next(iter(m.heads))): m.heads.pop(name)}),
    lambda m, v: m.train(not m.training),
    lambda m, v: m.linear.weight.data.add_(v / 8),
    lambda m, v: setattr(m.linear, "weight", nn.Parameter(m.linear.weight.flip(0) * v)),
    lambda m, v: setattr(m.linear.bias, "data", m.linear.bias + v),
    lambda m, v: setattr(m, "linear", copy.deepcopy(m.linear)),
    lambda m, v: setattr(m, "hidden", torch.full((4,), v, device=DEVICE)),
    lambda m, v: m.last is None or m.last.zero_(),
    lambda m, v: setattr(m, "unread", m.unread + 1),
    lambda m, v: m.load_state_dict({k: x * v for k, x in m.state_dict().items()}, assign=v > 1),
    toggle_hook,
]


@pytest.mark.parametrize(("door", "seed"), [("compile_model", 0), ("accelerate", 1)])
def test_random_changes_between_calls_are_followed(door, seed):
    draw, plain, fast = random.Random(seed), make_stateful(), make_stateful()
    fast.load_state_dict(plain.state_dict())
    run = through(door, fast, randn(3, 4))
    for edit in draw.sample(EDITS * 2, 2 * len(EDITS)):
        value, x = draw.choice([1.0, 2.0]), randn(3, 4)
        edit(plain, value), edit(fast, value)
        assert_close(run(x), plain(x))
        assert_close((fast.state_dict(), fast.last), (plain.state_dict(), plain.last))


def test_switching_back_and_new_tensors_need_no_plan(plans):
    module, x = make_stateful(), randn(3, 4)
    engine = tw.compile_model(module, (x,))
    for offset in (0.0, 0.0, 1.0):
        module.set_offset(offset)
        engine(x)
    made = len(plans)
    for offset in (0.0, 1.0, 0.0):
        module.set_offset(offset)
        module.linear, module.unread = nn.Linear(4, 4).to(DEVICE), module.unread + 1
        engine(x)
    assert len(plans) == made


def test_a_dropped_weight_is_freed_and_its_plan_serves_its_return(plans):
    module, x = nn.Sequential(nn.Linear(4, 3)).to(DEVICE), randn(2, 4)
    engine, old = tw.compile_model(module, (x,)), weakref.ref(module[0].weight.untyped_storage())
    for width in (5, 3):
        module[0] = nn.Linear(4, width).to(DEVICE)
        assert_close(engine(x), module(x))
        gc.collect()
        assert old() is None
    assert len(plans) == 2


class Recurrent(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("state", torch.ones(3))
        self.register_buffer("earlier", torch.zeros(3))

    def forward(self, x):
        oldest = self.earlier
        self.state, self.earlier = self.step(self.state, x), self.state
        return oldest, self.state.sum()


def test_a_replaced_buffer_carries_over_and_the_old_tensor_is_spared(tmp_path):
    fast, plain = (Recurrent(lambda state, x: state * 2 + x) for _ in range(2))
    engine, start = tw.compile_model(fast, (torch.randn(3),), target="cpu"), fast.state
    engine.save(tmp_path / "model.engine")
    loaded = tw.load_engine(tmp_path / "model.engine")
    for x in torch.randn(4, 3):
        assert_close((engine(x), loaded(x)), (plain(x),) * 2)
        assert_close(fast.state_dict(), plain.state_dict())
    assert torch.equal(start, torch.ones(3))


class Lazy(nn.Module):
    """Its first call fills a cache, and with `warm_up` also gives another answer."""

    def __init__(self, warm_up=1):
        super().__init__()
        self.table, self.warm_up = None, warm_up

    def forward(self, x):
        if self.table is None:
            self.table, x = torch.arange(4.0), x * self.warm_up if self.warm_up != 1 else x
        return x + self.table


def test_a_first_call_that_fills_a_cache_does_so_once(tmp_path):
    module, twin, x = Lazy(3), Lazy(3), torch.randn(4)
    engine = tw.compile_model(module, (x,), target="cpu")
    assert module.table is None
    with pytest.raises(tw.TilewrightError, match=r"saved.*Lazy\.table"):
        engine.save(tmp_path / "model.engine")
    for _ in range(3):
        assert_close((engine(x), module.table), (twin(x), twin.table))
    tw.compile_model(Lazy(), (x,), target="cpu").save(tmp_path / "model.engine")
    assert_close(tw.load_engine(tmp_path / "model.engine")(x), twin(x))


def test_a_hook_that_keeps_the_last_features_runs_on_our_kernels():
    model, kept = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(DEVICE), {}
    model[0].register_forward_hook(lambda _, args, out: kept.update(features=out, given=args[0]))
    tw.accelerate(model)
    for x in randn(3, 2, 4):
        assert_close(model(x), kept["features"].tanh())
        assert kept["given"] is x


def advancing(x, counter=SimpleNamespace(seen=0)):  # noqa: B008
    counter.seen += 1
    return x + counter.seen


def seeding(x):
    torch.manual_seed(5)
    return x + torch.rand_like(x)


def catching(x):
    try:
        return x / float(x.max())
    except BaseException:
        return x


def writing_an_array(x, table=np.zeros(1)):  # noqa: B008
    table += 1
    return x * table[0]


IMPURE = {
    "SimpleNamespace.seen": advancing,
    "random number in Python": lambda x: x * random.random(),
    "draws": lambda x: x * np.random.rand(),
    "urandom": lambda x: x * np.random.default_rng().random(),
    "seeds": seeding,
    "tensor's values": catching,
    "time": lambda x: x * time.time(),
    "exact class": lambda x: x * 2 if type(x) is torch.Tensor else x,
    "tensor's exact class": lambda x: x * 2 if (x + 1).__class__ in (list, torch.Tensor) else x,
    "a tensor's exact class": lambda x: [kind := type(x), x * 2 if kind is torch.Tensor else x][1],
    "print": lambda x: print("called") or x,
    "iterator": functools.partial(lambda steps, x: x * next(steps), itertools.count()),
    "writes": writing_an_array,
    "through a tensor": functools.partial(lambda table, x: x * torch.from_numpy(table).add_(1).to(x), np.zeros(1)),
    "writes the attribute": functools.partial(lambda stream, x: x * stream.write("a"), io.StringIO()),
    "`seen` of a tensor": lambda x: setattr(x, "seen", True) or x + 1,
    "default dtype": lambda x: torch.set_default_dtype(torch.float64) or x,
    "changes the": functools.partial(lambda log, x: log.append(x) or x, []),
}


@pytest.mark.parametrize("cause", IMPURE)
def test_what_no_plan_can_repeat_is_refused_and_has_not_happened(cause, capsys):
    x = randn(3)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    with pytest.raises(tw.TilewrightError, match=cause):
        tw.compile_model(Function(IMPURE[cause]), (x,))
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert advancing.__defaults__[0].seen == writing_an_array.__defaults__[0][0] == 0
    assert torch.get_default_dtype() == torch.float32 and not capsys.readouterr().out


def test_a_generator_that_forward_seeds_for_itself_is_a_constant():
    module, x = Function(lambda x: x * random.Random(1).random() + np.random.default_rng(2).random()), randn(3)
    assert_close(tw.compile_model(module, (x,))(x), module(x))


def test_each_call_logs_what_the_module_would(caplog):
    logger = logging.getLogger("a_model")
    once = functools.cache(lambda message: logger.warning(message))
    module, x = Function(lambda x: once("first") or logger.warning("size %d", len(x)) or x + 1), randn(3)
    engine = tw.compile_model(module, (x,))
    engine(x), engine(x)
    assert caplog.messages == ["first", "size 3", "size 3"]


def test_no_fake_outlives_a_trace():
    ramp, table = functools.cache(lambda n: torch.arange(n, device=DEVICE)), {}
    module, x = Function(lambda x: x + ramp(3) + table.setdefault("ones", torch.ones_like(x))), randn(3)
    engine = tw.compile_model(module, (x,))
    assert not table and not isinstance(ramp(3), FakeTensor)
    assert_close(engine(x), module(x))


def test_another_thread_sees_real_weights_and_its_changes_survive():
    class Waiting(nn.Linear):
        gain = 1.0

        def forward(self, x):
            if not gate.locked() and threading.current_thread() is not other:
                gate.acquire(), go.release(), done.acquire()
            return super().forward(x) * self.gain

    def meddle():
        with go:
            seen.extend((type(module.weight), torch.compiler.is_compiling(), module(x).isfinite().all().item()))
            module.load_state_dict(checkpoint, assign=True)
            module.gain = 3.0
        done.release()
        finished.acquire()

    gate, go, done, finished = (threading.Lock() for _ in range(4))
    go.acquire(), done.acquire(), finished.acquire()
    module, checkpoint, x, seen = Waiting(4, 4), nn.Linear(4, 4).state_dict(), torch.randn(2, 4), []
    (other := threading.Thread(target=meddle)).start()
    try:
        engine = tw.compile_model(module, (x,), target="cpu")
    finally:
        finished.release()
    assert seen == [nn.Parameter, False, True]
    assert_close(engine(x), 3 * (x @ checkpoint["weight"].T + checkpoint["bias"]))


def test_objects_among_the_arguments_are_followed_and_changed(plans):
    def model(batch, scale):
        batch.total = batch.x.sum() * scale(batch.gain)
        return batch

    module = tw.accelerate(Function(model))
    for gain in (2.0, 2.0, 3.0, 2.0):
        batch = SimpleNamespace(x=randn(5), gain=gain)
        assert module(batch, lambda number: -number) is batch
        assert_close(batch.total, batch.x.sum() * -gain)
    kept = weakref.ref(batch.x)
    del batch
    assert len(plans) == 2 and kept() is None


def test_the_callers_lists_keep_their_identity():
    def model(x, first, second):
        first.append(x * 2)
        return second

    engine, x, first, second = tw.compile_model(Function(model), (randn(3), [], [])), randn(3), [], []
    assert engine(x, first, second) is second and len(first) == 1
    with pytest.raises(tw.TilewrightError, match="twice"):
        engine(x, second, second)


def test_whether_two_tensors_are_one_is_followed():
    module = Function(lambda a, b: a * 2 if a is b else a + 10 if a is module.held else a - b)
    module.held, a, b = randn(3), randn(3), randn(3)
    engine = tw.compile_model(module, (a, b))
    for args in ((a, a), (a, b), (module.held, b), (b, b), (b, a)):
        assert_close(engine(*args), module(*args))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.contiguous().add_(1) * 2,
        lambda x: x.reshape(-1).mul_(2) + 1,
        lambda x: x * x.stride(0),
        lambda x: x.chunk(3)[1].contiguous().add_(1) * 2,
    ],
    ids=["contiguous", "reshape", "stride", "chunk"],
)
def test_strides_count_where_they_matter(model):
    def make(dense):
        values = torch.arange(12.0, device=DEVICE)
        return values.view(3, 4) if dense else values.view(4, 3).T

    engine = tw.compile_model(Function(model), (make(True),))
    for dense in (False, True):
        ours, theirs = make(dense), make(dense)
        assert_close((engine(ours), ours), (model(theirs), theirs))


UNDECLARED_VIEWS = {
    "dropout": lambda x: nn.functional.dropout(x, training=False),
    "type_as": lambda x: x.type_as(x),
    "einsum": lambda x: torch.einsum("ij->ji", x).T,
    "unsafe_chunk": lambda x: x.unsafe_chunk(2)[0],
    "unsafe_split": lambda x: x.unsafe_split_with_sizes([1, 2], 1)[1],
    "unsafe_view": lambda x: torch.ops.aten._unsafe_view(torch.ops.aten.lift(torch.ops.aten.data(x)), [-1]),
    "flat_buffer": lambda x: torch._utils._unflatten_dense_tensors(torch._utils._flatten_dense_tensors([x]), [x])[0],
}


@pytest.mark.parametrize("alias", UNDECLARED_VIEWS.values(), ids=UNDECLARED_VIEWS)
def test_a_write_through_an_undeclared_view_arrives(alias):
    def model(x):
        y = x + 1
        alias(y).mul_(2)
        return y * 3

    x = randn(2, 3)
    assert_close(tw.compile_model(Function(model), (x,))(x), model(x))


def test_interleaved_views_may_be_updated_but_overlapping_ones_may_not():
    module, pair = Function(lambda x: module.keys.add_(x) + module.values), torch.zeros(3, 2, device=DEVICE)
    module.keys, module.values = pair.unbind(1)
    engine, version = tw.compile_model(module, (randn(3),)), pair._version
    assert_close(engine(torch.ones(3, device=DEVICE)), pair.sum(1))
    assert pair._version > version
    module.values = pair[:, 0]
    with pytest.raises(tw.TilewrightError, match="overlaps"):
        engine(randn(3))


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.turn = nn.Buffer(torch.randn(4, dtype=torch.complex64))

    def forward(self, x):
        return torch.view_as_real(x * self.turn)


def test_a_buffer_that_becomes_its_lazy_conjugate_is_followed():
    module, x = tw.accelerate(Rotation().to(DEVICE)), torch.randn(3, 4, device=DEVICE)
    assert_close(module(x), Rotation.forward(module, x))
    module.turn = module.turn.conj()
    with pytest.warns(UserWarning, match="not an ordinary dense one"):
        assert_close(module(x), Rotation.forward(module, x))


def test_pytorchs_switches_are_followed():
    module = nn.Sequential(nn.Linear(8, 8), Function(lambda x: x @ x.T * (torch.arange(3, device=DEVICE) / 3))).to(
        DEVICE
    )
    x = randn(3, 8)
    engine = tw.compile_model(module, (x,))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_close(engine(x), module(x), atol=5e-2, rtol=2e-2)
    with nn.modules.module.register_module_forward_hook(lambda _, args, out: out * 2):
        assert_close(engine(x), module(x))
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(engine(x), module(x), atol=1e-5, rtol=1e-5)
    finally:
        torch.set_default_dtype(torch.float32)
